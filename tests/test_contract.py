"""The model contract of docs/own-model.md, on which train.py and evaluate.py rely, for every built-in model."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from model_case import HISTORY_MODEL_FILES, REGIONAL_MODEL_FILES, ModelCase, StoreCase, assert_close, write_model_store

from nanoweather import inference, pde, registry

# These files have another architecture under the paper's recipe than under the fast one.
PAPER_CASES = [(name, "paper") for name in ("veincast", *HISTORY_MODEL_FILES)]
for_each_model = pytest.mark.parametrize("name", registry.MODELS)
for_each_model_file = pytest.mark.parametrize("name", ["veincast", *REGIONAL_MODEL_FILES])
for_each_architecture = pytest.mark.parametrize(
    ("name", "recipe"), [*((name, "fast") for name in registry.MODELS), *PAPER_CASES]
)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

DETERMINISTIC_STAGE = dict(teacher_forcing=0, input_dropout=0)
ABSENT_INPUT_PARAMETERS = (".missing", ".unknown_time")  # VeinCast's embeddings of inputs that these batches have


def has_finite_gradients(model):
    return all(parameter.grad.isfinite().all() for parameter in model.parameters())


# ---- Training and forecasting agree


@for_each_architecture
def test_rollout_scores_the_forecast_of_each_lead_against_its_target(name, recipe):
    case = ModelCase(name, recipe).perturb_weights()
    batch = case.make_batch(leads=5)  # more than one call returns
    states = case.forecast(batch)  # has no access to the targets
    predictions = {}
    with torch.no_grad():
        total_loss = sum(case.rollout(batch, predictions, **DETERMINISTIC_STAGE))
    indices = list(predictions)

    assert states.shape == batch["targets"].shape
    assert states.dtype == torch.float32
    assert indices == ([0, 2, 3] if name == "weathergft" else [0, 1, 2, 3, 4])
    assert states.diff(dim=1).abs().mean((0, 2, 3, 4)).min() > 1e-3  # the leads are distinguishable
    assert_close(torch.stack(list(predictions.values()), 1), states[:, indices])
    assert_close(total_loss, F.mse_loss(states[:, indices], batch["targets"][:, indices]))


@pytest.mark.parametrize(
    ("name", "recipe"), [*((name, "fast") for name in ("veincast", "weathergft", *REGIONAL_MODEL_FILES)), *PAPER_CASES]
)
def test_lead_k_is_k_steps_after_the_last_input(name, recipe):
    """Every field increases by 0.1 per step, so the value of a forecast identifies its valid time."""
    changes = dict(latitudes=tuple(range(20, 36, 2)), longitudes=tuple(range(0, 32, 2)), leads=2, physics=False)
    if name in HISTORY_MODEL_FILES:
        changes["frames"] = 3
    case = ModelCase(name, recipe, fields=("z500", "t500"), **changes)
    frames = case.config.frames

    def make_linear_batch(leads):
        batch = case.make_batch(leads)
        states = batch["history"][:, :1] + 0.1 * torch.arange(frames + leads).view(-1, 1, 1, 1)
        calendar = torch.ones_like(batch["calendar"])  # or a model that reads the hour would meet untrained hours
        return batch | dict(history=states[:, :frames], targets=states[:, frames:], calendar=calendar)

    optimizer = torch.optim.Adam(case.model.parameters(), betas=(0.5, 0.9))
    for step in range(30):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 30)
        optimizer.zero_grad()
        sum(case.rollout(make_linear_batch(2), **DETERMINISTIC_STAGE)).backward()
        optimizer.step()

    batch = make_linear_batch(5)
    elapsed_steps = (case.forecast(batch) - batch["history"][:, -1:]).mean((0, 2, 3, 4)) / 0.1
    assert elapsed_steps.tolist() == pytest.approx([1, 2, 3, 4, 5], abs=0.4)


@for_each_architecture
def test_forecast_is_independent_of_other_samples_and_of_its_length(name, recipe):
    case = ModelCase(name, recipe).perturb_weights()
    batch = case.make_batch(leads=4)
    batch["history"][0] *= 3
    states = case.forecast(batch)

    assert_close(case.forecast(batch, slice(1, 2)), states[1:])
    assert_close(case.forecast(batch | dict(targets=batch["targets"][:, :2])), states[:, :2])
    assert not any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in case.model.modules())


@for_each_architecture
def test_each_loss_term_is_one_call_and_reaches_every_parameter(name, recipe):
    case = ModelCase(name, recipe)
    hook = mock.Mock(return_value=None)
    case.model.train().register_forward_hook(hook)
    optimizer = torch.optim.Adam(case.model.parameters(), 1e-3)
    for leads in (1, 3):  # a zero-initialized head passes no gradient until after the first step
        hook.reset_mock()
        nonzero_gradients = set()
        for term_count, term in enumerate(case.rollout(case.make_batch(leads), input_dropout=0), 1):
            optimizer.zero_grad()
            term.backward()
            assert hook.call_count == term_count
            assert all(parameter.grad is not None for parameter in case.model.parameters())
            nonzero_gradients |= {key for key, parameter in case.model.named_parameters() if parameter.grad.any()}
        optimizer.step()

    zero_gradients = dict(case.model.named_parameters()).keys() - nonzero_gradients
    assert not {key for key in zero_gradients if not key.endswith(ABSENT_INPUT_PARAMETERS)}


@for_each_model
def test_reloaded_checkpoint_reproduces_the_forecast(name, tmp_path):
    case = StoreCase(name, write_model_store(tmp_path / "store", name, count=12)).perturb_weights()
    hours = [case.config.step_hours, 2 * case.config.step_hours]
    batch = case.make_batch(leads=2, size=1) | dict(history=case.history)
    batch["calendar"][0, :, 1] = torch.tensor(hours)
    case.save_checkpoint(tmp_path / "best.pt", batch["static"])

    states = inference.TrainedModel(tmp_path)(case.physical_history, np.array(["2001-01-01T00"], "M8[s]"), hours)
    assert_close(case.standardize(torch.stack(list(states), 1).cpu()), case.forecast(batch))


# ---- Fields, grids and input shapes


@for_each_model
@pytest.mark.parametrize(
    ("fields", "latitudes", "longitudes"),
    [
        (("v300", "t2m", "u300", "t300", "z300"), np.linspace(30, 48, 19), np.linspace(-20, 2, 23)),
        (("z500", "t500", "u500", "v500", "msl"), np.linspace(-90, 90, 17), np.arange(0, 360, 11.25)),
    ],
    ids=["odd region", "globe"],
)
def test_model_trains_on_other_fields_and_grids(name, fields, latitudes, longitudes):
    case = ModelCase(name, fields=fields, latitudes=latitudes, longitudes=longitudes, frames=2, leads=1)
    batch = case.perturb_weights().make_batch(leads=1, size=1)
    sum(case.rollout(batch)).backward()

    assert case.forecast(batch).shape == batch["targets"].shape
    assert has_finite_gradients(case.model)


@for_each_model_file
@pytest.mark.parametrize("convert", [list, np.array, xr.DataArray])
def test_config_converts_arrays_to_tuples_of_python_values(name, convert):
    values = dict(
        fields=("z500", "t500", "u500", "v500"),
        latitudes=tuple(20.0 + row for row in range(16)),
        longitudes=tuple(0.5 * column for column in range(32)),
        mean=(55000.0, 250.0, 10.0, 0.0),
        std=(500.0, 3.0, 5.0, 5.0),
        change_std=(50.0, 0.5, 1.0, 1.0),
    )
    expected = ModelCase(name, **values).config
    case = ModelCase(name, **{key: convert(list(value)) for key, value in values.items()})

    assert repr(dataclasses.asdict(case.config)) == repr(dataclasses.asdict(expected))  # repr shows NumPy scalars
    assert case.forecast(case.make_batch(leads=1, size=1)).dtype == torch.float32


@for_each_model
@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(fields=("msl", "vo850")), "z, t, u"), (dict(latitudes=(10, 11, 12), longitudes=(0, 1, 2)), "coarsen")],
)
def test_only_models_with_a_solver_refuse_fields_or_grids(name, changes, message):
    if getattr(ModelCase(name).config, "physics", False):
        with pytest.raises(ValueError, match=message):
            ModelCase(name, **changes)
    else:
        case = ModelCase(name, **changes).perturb_weights()
        assert case.forecast(case.make_batch(leads=1)).isfinite().all()


@for_each_model
def test_history_of_the_wrong_shape_is_refused(name):
    case = ModelCase(name)
    batch = case.make_batch(leads=1)
    with pytest.raises(ValueError, match="this model takes"):
        case.forecast(batch | dict(history=batch["history"][:, :, 1:]))


# ---- PyTorch's transforms


@for_each_model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_mixed_precision_preserves_the_predicted_change(name, device):
    case = ModelCase(name, leads=2, frames=2).perturb_weights()
    batch = case.make_batch(leads=2, size=1)
    expected = case.forecast(batch)
    change = expected - batch["history"][:, -1:]
    case.model.to(device)
    batch = {key: tensor.to(device) for key, tensor in batch.items()}
    with torch.autocast(device, torch.bfloat16):
        actual = case.forecast(batch).cpu()
        total_loss = sum(case.rollout(batch))
    total_loss.backward()

    assert actual.dtype == torch.float32
    assert (actual - expected).norm() < 0.05 * change.norm()
    assert has_finite_gradients(case.model)


@for_each_model
def test_training_step_needs_no_device_synchronization(name):
    case = ModelCase(name, leads=1)
    case.model.to("meta").train()  # meta tensors have no values, so reading one on the host raises
    batch = {key: tensor.to("meta") for key, tensor in case.make_batch(leads=1, size=1).items()}
    with mock.patch("torch.autocast"):
        sum(case.rollout(batch)).backward()
    assert all(parameter.grad.is_meta for parameter in case.model.parameters())


@pytest.mark.parametrize("name", REGIONAL_MODEL_FILES)
def test_model_compiles_as_one_graph(name, monkeypatch):
    monkeypatch.setattr(pde.Solver, "tendency", lambda self, state: 1e-4 * state.cos())  # the solver has its own test
    case = ModelCase(name, leads=1, frames=3).perturb_weights()
    history = case.make_batch(leads=1, size=1)["history"]
    compiled = torch.compile(case.model.train(), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(history), case.model(history))


@for_each_model
def test_func_grad_matches_autograd(name):
    case = ModelCase(name, leads=1).perturb_weights()
    batch = case.make_batch(leads=1, size=1)

    def compute_loss(parameters):
        def call_model(*args, **kwargs):
            return torch.func.functional_call(case.model, parameters, args, kwargs)

        def compute_mse(prediction, index):
            return F.mse_loss(prediction, batch["targets"][:, index])

        call_model.training = False
        return sum(case.module.rollout(call_model, case.config, batch, compute_mse, case.stage))

    actual = torch.func.grad(compute_loss)({key: value.detach() for key, value in case.model.named_parameters()})
    sum(case.rollout(batch)).backward()
    torch.testing.assert_close(actual, {key: parameter.grad for key, parameter in case.model.named_parameters()})


@for_each_model
def test_activation_checkpointing_gives_the_same_gradients_with_less_memory(name):
    def run_step(recomputed):
        case = ModelCase(name, leads=2, frames=2).perturb_weights()
        registry.wrap_blocks(case.module, case.model.train(), compiled=False, recomputed=recomputed)
        saved_sizes = []

        def record_size(tensor):
            saved_sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            total_loss = sum(case.rollout(case.make_batch(leads=2)))
        total_loss.backward()
        return sum(saved_sizes), [parameter.grad for parameter in case.model.parameters()]

    full_size, expected = run_step(recomputed=False)
    checkpointed_size, actual = run_step(recomputed=True)

    assert checkpointed_size < 0.6 * full_size
    torch.testing.assert_close(actual, expected)
