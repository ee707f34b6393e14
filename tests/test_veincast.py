"""The paper's VeinCast: its equations, masks, geometry and rollout."""

import math
import shutil
import subprocess
import sys
import textwrap
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from literal_veincast import compute_literal_forward, get_relation_type
from torch import nn
from veincast_helpers import MIXED_FIELDS, NARROW, RecordingModel, build_perturbed_model, make_grid

from nanoweather import veincast
from nanoweather.veincast import ABLATIONS, FIELDS, SIZES, Config, TokenGrid, VeinCast, Windows


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


CASES = {name: make_grid(9, 19) | dict(ablation=name) for name in ABLATIONS}
CASES["region"] = make_grid(11, 21, longitude_span=90)
CASES["whole windows"] = make_grid(8, 16) | dict(fields=MIXED_FIELDS[2:7], step_hours=3)
CASES["paper's windows"] = make_grid(18, 58) | dict(window=(4, 8), fields=MIXED_FIELDS[:4], patch=3)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_equal_the_literal_equations(float64, monkeypatch, case):
    model = build_perturbed_model(**CASES[case])
    if case == "region":
        monkeypatch.setattr(veincast, "CHUNK_ELEMENTS", 500)  # chunk and checkpoint, as at paper size
    shape = len(model.config.fields), len(model.config.latitudes), len(model.config.longitudes)
    x = torch.randn(2, *shape, requires_grad=True)
    static = torch.randn(2, *shape[1:])
    grad_output = torch.randn(2, *shape)
    present = torch.ones(2, shape[0], dtype=torch.bool)
    present[1, [1, 3]] = False
    calendar = torch.tensor([[7.0, 18], [0, 6]])
    actual = model(x, static=static, present=present, calendar=calendar)
    expected = compute_literal_forward(model, x, static, present, calendar)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)
    gradients = [torch.autograd.grad(output, [x, *model.parameters()], grad_output) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-10)


def test_relation_registry_has_the_edge_counts_of_table_6():
    edges = {pair: veincast.get_relation(*map(veincast.parse_field, pair)) for pair in product(FIELDS, repeat=2)}
    assert [Counter(edges.values())[relation] for relation in range(6)] == [69, 780, 204, 102, 204, 80]
    assert edges == {pair: get_relation_type(*pair) for pair in edges}


def test_paper_size_has_the_shapes_of_table_5_and_85_million_parameters():
    expected_shapes = {
        "high_blocks.1": (69, 31 * 60, 96),
        "low_blocks.3": (69, 16 * 30, 192),
        "pool": (4, 16 * 30, 384),
        "backbone.bottleneck": (4, 8 * 15, 768),
        "decoder": (69, 31 * 60, 96),
    }
    with torch.device("meta"):
        model = VeinCast(Config())
        x = torch.empty(1, 69, 121, 240)
    shapes = {}
    for name in expected_shapes:
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, __, output, name=name: shapes.update({name: output.shape[1:]}))
    assert model(x).shape == x.shape
    assert shapes == expected_shapes
    assert count_parameters(model) == 85_304_978


@pytest.mark.parametrize("size", SIZES)
def test_wide_ablation_has_the_full_models_parameter_count(size):
    with torch.device("meta"):
        full = VeinCast(Config(**SIZES[size]))
        wide = VeinCast(Config(**SIZES[size], ablation="wide"))
    assert count_parameters(wide) == pytest.approx(count_parameters(full), rel=0.05)


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_every_parameter_has_a_gradient(float64, ablation):
    model = build_perturbed_model(**make_grid(9, 19), ablation=ablation)
    present = torch.tensor([[True] * 9, [False, False] + [True] * 7])
    calendar = torch.tensor([[3, 6], [math.nan, 0]])
    output = model(torch.randn(2, 9, 9, 19), static=torch.randn(2, 9, 19), present=present, calendar=calendar)
    output.square().sum().backward()
    unused = [name for name, parameter in model.named_parameters() if parameter.grad.abs().max() < 1e-12]
    # The missing-field tokens reach the output only through the centrality of eq. 44.
    assert unused == ([] if model.is_graph_conditioned else ["stems.0.missing", "stems.1.missing"])


def test_values_of_a_masked_field_do_not_affect_the_output():
    model = build_perturbed_model(**make_grid(9, 19))
    x = torch.randn(1, 9, 9, 19)
    present = torch.arange(9)[None] % 4 != 1
    for value in (1e30, math.nan, math.inf):
        corrupted = x.masked_fill(~present[..., None, None], value)
        assert torch.equal(model(corrupted, present=present), model(x, present=present))
    assert not torch.allclose(model(x, present=present)[:, 0], model(x)[:, 0])


def compute_sensitivity(model, rows, columns):
    """Return the gradient norm [H, W] of some output points. GroupNorm, which couples all locations, is removed."""
    for stem in model.stems:
        stem.group_norm = nn.Identity()
    config = model.config
    x = torch.randn(1, len(config.fields), len(config.latitudes), len(config.longitudes), requires_grad=True)
    output = model(x)[..., rows, columns]
    return torch.autograd.grad(output, x, torch.randn_like(output))[0].square().sum((0, 1)).sqrt()


@pytest.mark.parametrize("side", [-1, 1])
def test_information_crosses_greenwich_like_any_other_meridian(side):
    torch.manual_seed(0)
    settings = dict(fields=MIXED_FIELDS[:2], latitudes=tuple(range(-8, 8)), depths=(2, 4), latent_depths=(3, 4, 2))
    model = VeinCast(Config(**NARROW, **settings)).eval()  # the paper's 240 columns, patches and windows

    def compute_sensitivity_across(column):
        """From 15 to 45 degrees on one side of a meridian to 6 degrees on the other."""
        sensitivity = compute_sensitivity(model, slice(None), (column - 4 * side) % 240)
        return sensitivity[:, (column + side * torch.arange(6, 26)) % 240].mean()

    elsewhere = torch.stack([compute_sensitivity_across(column) for column in (32, 64, 96, 128, 160)])
    assert elsewhere.min() / 3 < compute_sensitivity_across(0) < elsewhere.max() * 3


DEEP_PIXEL_MODEL = dict(fields=MIXED_FIELDS[:2], patch=1, depths=(2, 2), latent_depths=(2, 2, 2))


def test_information_does_not_wrap_from_pole_to_pole():
    sensitivity = compute_sensitivity(build_perturbed_model(**make_grid(75, 8), **DEEP_PIXEL_MODEL), 0, slice(None))
    assert sensitivity[1].min() > 0
    assert sensitivity[-8:].max() == 0


def test_information_wraps_in_longitude_only_on_a_globe():
    region = build_perturbed_model(**make_grid(4, 150, longitude_span=300), **DEEP_PIXEL_MODEL)
    sensitivity = compute_sensitivity(region, slice(None), -1)
    assert sensitivity[:, -2].min() > 0
    assert sensitivity[:, :8].max() == 0
    globe = build_perturbed_model(**make_grid(4, 150), **DEEP_PIXEL_MODEL)
    assert compute_sensitivity(globe, slice(None), -1)[:, :8].min() > 0


def test_window_reverse_inverts_window_partition_on_any_grid():
    generator = torch.Generator().manual_seed(0)
    for height, width, *window in torch.randint(1, 12, (100, 4), generator=generator).tolist():
        tokens = torch.arange(height * width).view(1, 1, -1, 1)
        for is_periodic, shifted in product((False, True), repeat=2):
            windows = Windows(TokenGrid(height, width, is_periodic), window, shifted)
            restored = windows.window_reverse(windows.window_partition(tokens))
            assert torch.equal(restored, tokens), (height, width, window, is_periodic, shifted)


def test_window_partition_has_the_values_and_gradient_of_indexing():
    torch.manual_seed(0)
    for height, width, *window in torch.randint(1, 8, (30, 4)).tolist():
        windows = Windows(TokenGrid(height, width, True), window, shifted=True)
        x = torch.randn(2, 3, height * width, 2, requires_grad=True)
        actual = windows.window_partition(x).flatten(2, 3)
        expected = x[:, :, windows.partition_index]
        grad_output = torch.randn_like(expected)
        assert torch.equal(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(output, x, grad_output) for output in (actual, expected)))


def test_attention_launches_stay_within_cuda_limits_at_a_quarter_degree(monkeypatch):
    launches = []
    attention = F.scaled_dot_product_attention

    def record_launch(query, *arguments):
        launches.append(query.shape[:2])
        return attention(query, *arguments)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_launch)
    with torch.device("meta"):
        model = VeinCast(Config(latitudes=np.linspace(-90, 90, 721), longitudes=np.arange(1440) / 4))
        model(torch.empty(1, 69, 721, 1440)).sum().backward()
    assert 60_000 < max(map(max, launches)) <= 65_535


@pytest.mark.parametrize("bias_shape", [None, (1, 6), (5, 1), (5, 6)])
def test_split_attention_equals_the_plain_formula(monkeypatch, bias_shape):
    monkeypatch.setattr(veincast, "MAX_LAUNCH_SIZE", 2)
    query, key, value = torch.randn(3, 5, 6, 7, 4, generator=torch.Generator().manual_seed(0))
    bias = torch.randn(*bias_shape, 7, 7) if bias_shape else None
    expected = (query @ key.mT / 2 + (0 if bias is None else bias)).softmax(-1) @ value
    torch.testing.assert_close(veincast.compute_attention(query, key, value, bias), expected)


def test_only_fields_outside_the_papers_69_get_a_wider_clamp():
    config = Config(**NARROW, **make_grid(8, 16), fields=("msl", "vo850"), max_abs=(21, 21))
    output = VeinCast(config).eval()(torch.full((1, 2, 8, 16), 21.0))
    assert output[0, 0].mean().item() == pytest.approx(12 * math.tanh(21 / 12), rel=1e-3)  # eq. 61
    assert output[0, 1].mean().item() == pytest.approx(21, rel=0.01)


def run_recorded_rollout(stage, training=True, sample_count=4000):
    """Roll a RecordingModel out for two steps from 0 toward targets of 9, and return its terms and calls."""
    torch.manual_seed(0)
    model = RecordingModel().train(training)
    batch = dict(
        history=torch.zeros(sample_count, 1, 69, 1, 1),
        targets=torch.full((sample_count, 2, 69, 1, 1), 9.0),
        static=None,
        calendar=torch.arange(4.0).view(2, 2).expand(sample_count, 2, 2),
    )
    terms = list(veincast.rollout(model, Config(), batch, lambda prediction, step: prediction.mean(), stage))
    return terms, model.calls


def test_rollout_averages_detached_steps_and_advances_the_calendar():
    terms, (_, second) = run_recorded_rollout(dict(teacher_forcing=0.25, input_dropout=0.15))
    assert terms[0].item() == 0.5
    assert not second["x"].requires_grad
    assert second["present"] is None
    assert second["calendar"][0].tolist() == [2, 3]


def test_rollout_applies_teacher_forcing_per_sample():
    _, (_, second) = run_recorded_rollout(dict(teacher_forcing=0.25))
    assert set(second["x"].mean(1).unique().tolist()) == {1, 9}
    assert (second["x"] == 9).float().mean() == pytest.approx(0.25, abs=0.02)


def test_rollout_of_the_paper_recipe_drops_whole_variables_and_some_calendars():
    _, (first, _) = run_recorded_rollout(veincast.RECIPES["paper"])
    levels = first["present"][:, :65].view(-1, 5, 13)
    assert (levels == levels[..., :1]).all()
    assert 1 - levels.float().mean() == pytest.approx(0.15, abs=0.01)
    assert first["calendar"].isnan().float().mean() == pytest.approx(0.02, abs=0.007)


def test_rollout_is_deterministic_in_eval_mode():
    _, (first, second) = run_recorded_rollout(dict(teacher_forcing=0.25, input_dropout=0.15), training=False)
    assert first["present"].all()
    assert (second["x"] == 1).all()


def test_paper_recipe_trains_the_unknown_time_embedding():
    model = build_perturbed_model(**make_grid(4, 8), fields=MIXED_FIELDS[:2]).train()
    states = torch.randn(200, 1, 2, 4, 8)
    batch = dict(history=states, targets=states, static=None, calendar=torch.ones(200, 1, 2))
    sum(
        veincast.rollout(model, model.config, batch, lambda x, step: x.square().sum(), veincast.PAPER_RECIPE)
    ).backward()
    assert model.start.unknown_time.grad.any()


def test_diagnostics_are_shares_of_the_graphs_weight():
    model = build_perturbed_model(**make_grid(9, 19))
    with torch.no_grad():
        panels = veincast.diagnostics(model, torch.randn(1, 1, 9, 9, 19))
    (adjacency, groups, _), (type_shares, _), (alpha, _), (beta, _) = panels.values()
    assert groups == ["z", "surface", "t", "q", "u", "v"]
    torch.testing.assert_close(adjacency.sum(1), torch.ones(6))
    assert type_shares.sum() == pytest.approx(1)
    assert 0 < alpha.min() < alpha.max() < 0.25
    assert 0 < beta.min() < beta.max() < 0.5


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bf16_stays_close_to_fp32(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = build_perturbed_model(**make_grid(9, 19), top_k=9)
    x = torch.randn(2, 9, 9, 19)
    present = torch.arange(18).view(2, 9) != 3
    expected = model(x, present=present)
    with torch.autocast(device, torch.bfloat16):
        output = model.to(device)(x.to(device), present=present.to(device))
    output.square().mean().backward()
    assert output.dtype == torch.float32
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert (output.cpu() - expected).std() < 0.05 * (expected - x).std()


def test_func_grad_equals_autograd_where_activations_are_checkpointed(monkeypatch):
    monkeypatch.setattr(veincast, "CHUNK_ELEMENTS", 500)
    model = build_perturbed_model(**make_grid(9, 19))
    x = torch.randn(1, 9, 9, 19, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: model(x).square().sum())(x), expected)


@pytest.mark.parametrize("convert", [np.array, xr.DataArray])
def test_config_accepts_array_coordinates(convert):
    settings = make_grid(5, 9) | dict(fields=MIXED_FIELDS)
    config = Config(**NARROW, **{key: convert(list(values)) for key, values in settings.items()})
    assert config == Config(**NARROW, **settings)
    assert VeinCast(config)(torch.randn(1, 9, 5, 9)).dtype == torch.float32


def test_copied_file_runs_the_example_in_its_header(tmp_path):
    shutil.copy(veincast.__file__, tmp_path)
    example = textwrap.dedent(veincast.__doc__.split("Example:\n")[1])
    shrink_config = (
        "import veincast\nveincast.Config = lambda c=veincast.Config: c(dim=4, latent_dim=12, depths=(1, 1), patch=8)\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", shrink_config + example], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.startswith("torch.Size([1, 69, 121, 240])"), result.stderr
    assert result.stdout.count("tensor(") == 2


@pytest.mark.parametrize("chunk_elements", [veincast.CHUNK_ELEMENTS, 2])
def test_model_compiles_as_one_graph(monkeypatch, chunk_elements):
    monkeypatch.setattr(veincast, "CHUNK_ELEMENTS", chunk_elements)
    depths = (
        dict(depths=(1, 2), latent_depths=(0, 1, 0)) if chunk_elements > 2 else dict(depths=(1, 1), ablation="wide")
    )
    model = build_perturbed_model(**make_grid(5, 9), **depths, decoder_depth=0)
    x = torch.randn(1, 9, 5, 9)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
