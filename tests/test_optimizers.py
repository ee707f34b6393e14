"""The combined AdamW and Muon optimizer, and its parameter groups."""

import copy

import pytest
import torch
from torch import nn

from nanoweather import distributed, veincast
from nanoweather.training import optim
from nanoweather.training.config import RECIPE

MUON_STAGE = RECIPE | dict(optimizer="muon", lr=0.01, weight_decay=0.1)


def build_network():
    """Tall, square and wide matrices, of which two are each other's transpose in shape."""
    torch.manual_seed(0)
    shapes = [(8, 24), (24, 24), (24, 24), (24, 8), (8, 6)]
    return nn.Sequential(*(nn.Linear(*shape) for shape in shapes), nn.LayerNorm(6))


def apply_random_gradients(model, seeds, *optimizers):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_step_matches_torch_muon_on_matrices_and_adamw_elsewhere(precision, monkeypatch):
    monkeypatch.setattr(distributed, "get_fastest_precision", lambda: precision)
    model = build_network()
    apply_random_gradients(model, range(5), optim.build_optimizer(model, MUON_STAGE, {}))
    reference = build_network()
    matrices = [parameter for parameter in reference.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in reference.parameters() if parameter.ndim == 1]
    muon = torch.optim.Muon(matrices, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    apply_random_gradients(reference, range(5), muon, torch.optim.AdamW(vectors, 0.01, weight_decay=0))
    parameters = zip(build_network().parameters(), model.parameters(), reference.parameters(), strict=True)
    for initial, actual, expected in parameters:
        tolerance = 0.04 if initial.ndim == 2 else 1e-4  # torch's Muon rounds to bf16
        assert (actual - expected).norm() < tolerance * (expected - initial).norm()


def test_convolution_is_one_matrix_in_channels_last_layout():
    convolution = nn.Conv2d(4, 6, 3, bias=False).to(memory_format=torch.channels_last)
    linear = nn.Linear(36, 6, bias=False)
    for layer in convolution, linear:
        nn.init.zeros_(layer.weight)
        apply_random_gradients(layer, range(2), optim.build_optimizer(layer, MUON_STAGE, {}))
    assert linear.weight.norm() > 0.01
    torch.testing.assert_close(convolution.weight.flatten(1), linear.weight)


def test_restored_state_gives_identical_steps():
    model = build_network()
    optimizer = optim.build_optimizer(model, MUON_STAGE, {})
    apply_random_gradients(model, range(2), optimizer)
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = optim.build_optimizer(resumed_model, MUON_STAGE, {})
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    apply_random_gradients(model, range(2, 4), optimizer)
    apply_random_gradients(resumed_model, range(2, 4), resumed_optimizer)
    assert all(map(torch.equal, model.parameters(), resumed_model.parameters(), strict=True))


@pytest.mark.parametrize(
    ("name", "weight_decay", "factor"),
    [
        ("high_blocks.0.query.weight", 0.1, 1),
        ("recovery.project.weight", 0.1, 0.25),
        ("high_blocks.0.query.bias", 0, 1),
        ("high_blocks.0.norm.weight", 0, 1),
        ("high_blocks.0.latitude_bias", 0, 1),
        ("low_query.metadata.variable.weight", 0, 1),
    ],
)
def test_only_layer_weights_decay_and_lr_factors_apply_by_prefix(name, weight_decay, factor):
    model = veincast.Model(veincast.Config(fields=("z500", "msl"), **veincast.SIZES["tiny"]))
    optimizer = optim.build_optimizer(model, RECIPE | dict(weight_decay=0.1), veincast.LR_FACTORS)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    group = groups[model.get_parameter(name)]
    assert (group["weight_decay"], group["factor"]) == (weight_decay, factor)
