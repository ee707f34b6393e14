"""The three hybrids and their baselines, against the paper's sizes and against literal forms of their equations."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_case import FIELDS, ModelCase, StoreCase, assert_close, write_model_store

from nanoweather import data, pde, pi_iam4vp, pi_predformer, registry, weathergft_single
from nanoweather.baselines import predrnn
from nanoweather.training.config import apply_overrides, get_default_settings

TABLE_3_MILLIONS = dict(
    weathergft=256,
    weathergft_single=99,
    predformer=108,
    pi_predformer=108,
    iam4vp=12,
    pi_iam4vp=12,
    predrnn=41,
    simvp=5,
)
HYBRIDS = ("weathergft_single", "weathergft", "pi_predformer", "pi_iam4vp")
for_each_hybrid = pytest.mark.parametrize("name", HYBRIDS)
for_each_regional_model = pytest.mark.parametrize("name", TABLE_3_MILLIONS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_model_store(tmp_path_factory.mktemp("store"), "pi_iam4vp", count=20)


def build_case(name, store, recipe="paper", **changes):
    """Return a model with two frames and two leads, and a history from `store`."""
    return StoreCase(name, store, recipe, **dict(frames=2, leads=2) | changes)


def build_solver(store):
    return pde.Solver(FIELDS, store.latitudes.tolist(), store.longitudes.tolist())


@for_each_regional_model
def test_parameter_count_matches_table_3(name):
    module = registry.load_model_module(name)
    settings, _ = get_default_settings(name, "paper")
    if "physics" in settings:
        settings["physics"] = False  # the solver has no parameters, and cannot be built on the meta device
    with torch.device("meta"):
        model = module.Model(module.Config(**settings))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert parameter_count == pytest.approx(TABLE_3_MILLIONS[name] * 1e6, rel=0.05)


@for_each_regional_model
def test_untrained_paper_model_is_persistence(name):
    case = ModelCase(name, "paper")
    batch = case.make_batch(leads=4, size=1)
    assert torch.equal(case.forecast(batch), batch["history"][:, -1:].expand_as(batch["targets"]))


@for_each_regional_model
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(leads=0), "leads must be >= 1, got 0"),
        (dict(dim=0), "dim must be >= 1, got 0"),
        (dict(mean=(0.0,) * 10, std=(1.0,)), r"std must have one value for each field \(10\), got 1"),
    ],
)
def test_invalid_setting_is_refused_with_its_name_and_value(name, changes, message):
    with pytest.raises(ValueError, match=message):
        ModelCase(name, **changes)


# ---- The coupling to the solver


@pytest.mark.parametrize(
    ("name", "recipe"), [*((name, "paper") for name in HYBRIDS), ("pi_predformer", "fast"), ("pi_iam4vp", "fast")]
)
@torch.no_grad()
def test_physics_changes_every_lead_and_only_through_the_tendency(name, recipe, store, monkeypatch):
    case = build_case(name, store, recipe).perturb_weights()
    baseline = build_case(name, store, recipe, physics=False).model
    baseline.load_state_dict({key: value for key, value in case.model.state_dict().items() if key != "shortcut.weight"})
    states = case.model(case.history)
    baseline_states = baseline(case.history)
    physics_effect = (states - baseline_states).abs().mean((0, 2, 3, 4))
    predicted_change = (states - case.history[:, -1:]).abs().mean((0, 2, 3, 4))
    assert (physics_effect / predicted_change).min() > 0.005

    monkeypatch.setattr(pde.Solver, "tendency", lambda self, state: torch.zeros_like(state))
    torch.testing.assert_close(case.model(case.history), baseline_states)


@for_each_hybrid
def test_gradients_pass_through_the_solver(name, store, monkeypatch):
    case = build_case(name, store).perturb_weights()

    def compute_gradient():
        gradients = torch.autograd.grad(case.model(case.history)[:, -1].std(), list(case.model.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients])

    full_gradient = compute_gradient()
    tendency = pde.Solver.tendency
    monkeypatch.setattr(pde.Solver, "tendency", lambda self, state: tendency(self, state).detach())
    assert (compute_gradient() - full_gradient).norm() > 1e-4 * full_gradient.norm()


@pytest.mark.parametrize(
    ("name", "expected_calls"),  # the batch size and the seconds of each call
    [
        ("weathergft_single", [(1, 600)] * 12),
        ("weathergft", [(1, 600)] * 12),
        ("pi_predformer", [(2, 3600)]),
        ("pi_iam4vp", [(1, 3600)] * 2),
    ],
)
@torch.no_grad()
def test_solver_gets_si_units_and_cell_coordinates_and_integrates_each_hour_once(name, expected_calls, store):
    case = build_case(name, store, kernels=3)
    calls = []
    case.model.physics.solver.register_forward_hook(lambda _, inputs, output: calls.append((*inputs, output)))
    case.model(case.history)
    assert [(len(state), seconds) for state, seconds, _ in calls] == expected_calls

    state, seconds, output = calls[0]
    cell_means = case.physical_history[:, -1].unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).mean((3, 5))
    torch.testing.assert_close(state[:1], cell_means)

    cell_centers = (axis.reshape(-1, 4).mean(1).tolist() for axis in (store.latitudes, store.longitudes))
    solver = pde.Solver(FIELDS, *cell_centers, pde.ORIGINAL if name == "weathergft" else pde.Scheme())
    torch.testing.assert_close(output, solver(state, seconds))


@torch.no_grad()
def test_merge_weight_of_one_selects_the_physical_forecast(store):
    case = build_case("pi_predformer", store, coarsen=1)
    case.model.merge.weight.fill_(1)
    expected = build_solver(store)(case.physical_history[:, -1], 3600)
    assert_close(case.model(case.history)[:, 0], case.standardize(expected))


@pytest.mark.parametrize(
    ("name", "seconds"), [("weathergft_single", 1800), ("pi_predformer", 3600), ("pi_iam4vp", 3600)]
)
@torch.no_grad()
def test_shortcut_fraction_of_one_sums_the_solver_increments(name, seconds, store):
    case = build_case(name, store, coarsen=1, gamma=0.0)
    case.model.shortcut.weight.fill_(1 / 20)
    solver = build_solver(store)
    last_frame = case.physical_history[:, -1]
    expected = last_frame
    for state in case.model(case.history).unbind(1):
        for _ in range(3600 // seconds):
            start = last_frame if name == "pi_predformer" else expected  # its untrained neural frames are persistence
            expected = expected + (solver(start, seconds) - start)
        assert_close(state, case.standardize(expected))


@pytest.mark.parametrize("amplitude", [0.1, 2.0, 100.0])
@torch.no_grad()
def test_fast_predformer_bounds_the_increments_that_reach_the_forecast(amplitude, monkeypatch):
    case = ModelCase("pi_predformer", leads=1)
    case.model.shortcut.weight.fill_(1 / 20)
    scale = case.model.change_scale
    monkeypatch.setattr(case.model.physics, "compute_increment", lambda state, _: state + amplitude * scale)
    change = case.model(torch.zeros(1, case.config.frames, *case.shape)) / scale
    expected = {0.1: 0.0998, 2.0: 1.0, 100.0: 0.04}[amplitude]
    assert_close(change, torch.full_like(change, expected))


@for_each_hybrid
@pytest.mark.parametrize("shortcut", [False, True])
def test_explicit_shortcut_setting_is_respected(name, shortcut):
    assert (ModelCase(name, shortcut=shortcut).model.shortcut is not None) == shortcut


@pytest.mark.parametrize("spacing", [2.0, 11.25], ids=["region", "globe"])
def test_only_the_increment_is_interpolated(spacing, monkeypatch):
    physics = ModelCase("pi_predformer", latitudes=range(20, 39), longitudes=spacing * np.arange(32)).model.physics
    coarse_increment = torch.arange(8.0).expand(1, len(FIELDS), 4, 8)  # each cell's column index
    monkeypatch.setattr(physics, "forward", lambda coarse, seconds: coarse_increment)
    expected = (torch.arange(32) - 1.5) / 4  # the fractional cell index of each grid column
    expected[[0, 1, 30, 31]] = torch.tensor([0.0, 0, 7, 7] if spacing == 2 else [21 / 8, 7 / 8, 49 / 8, 35 / 8])
    state = torch.randn(1, len(FIELDS), 19, 32)
    assert_close(physics.compute_increment(state, 3600), expected.expand_as(state))


# ---- WeatherGFT


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("spacing", [1.0, 11.25, -11.25], ids=["region", "globe", "descending globe"])
def test_window_attention_equals_masked_global_attention(shifted, spacing):
    config = ModelCase("weathergft_single", physics=False, longitudes=spacing * np.arange(32)).config
    layer = weathergft_single.WindowAttention(config, token_size=4, dim=16, heads=2, shifted=shifted)
    torch.nn.init.normal_(layer.qkv.weight)
    x = torch.randn(2, 4, 8, 16)

    height, width = config.window
    row, column = torch.cartesian_prod(torch.arange(4), torch.arange(8)).T
    if shifted:
        row = row + height // 2
        column = column + width // 2
    if abs(spacing) > 1:
        column = column % 8
    window_index = 100 * (row // height) + column // width
    position = row % height * width + column % width
    query, key, value = layer.qkv(layer.norm(x)).view(2, 32, 2, 3, -1).unbind(3)
    logits = torch.einsum("bihd,bjhd->bhij", query, key) / math.sqrt(config.head_dim)
    logits = logits + layer.bias[position][:, position]
    weights = logits.masked_fill(window_index[:, None] != window_index, -math.inf).softmax(-1)
    expected = layer.out(torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2))
    assert_close(layer(x), expected.view_as(x))


@pytest.mark.parametrize("count", [1, 31, 32, 33])
@pytest.mark.parametrize("spacing", [11.25, -11.25, 2.0])
def test_periodicity_agrees_with_the_data_module(count, spacing):
    longitudes = spacing * np.arange(count)
    assert weathergft_single.Config(longitudes=longitudes).is_periodic == data.is_periodic(longitudes)


@pytest.mark.parametrize(
    ("name", "block_count", "supervised_leads"),
    [("weathergft_single", 1, (1, 2, 3, 4, 5, 6)), ("weathergft", 6, (1, 3, 6))],
)
def test_block_count_and_supervised_leads_follow_section_4_1(name, block_count, supervised_leads):
    case = ModelCase(name, leads=6)
    assert len(case.model.steps) == block_count
    assert case.config.supervised_leads == supervised_leads


@torch.no_grad()
def test_single_block_accepts_leads_beyond_training():
    case = ModelCase("weathergft_single", leads=6).perturb_weights()
    history = case.make_batch(leads=1, size=1)["history"]
    assert_close(case.model(history, (2, 7))[:, 0], case.model(history, (1, 2))[:, 1])


def test_chain_refuses_leads_beyond_its_last_block():
    case = ModelCase("weathergft", leads=6)
    with pytest.raises(ValueError, match="leads must be <= 6 with chain=True, got 7"):
        case.model(case.make_batch(leads=1, size=1)["history"], (7,))


def test_setting_chain_gives_the_original_weathergft():
    settings, recipe = get_default_settings("weathergft_single", "tiny")
    settings, _ = apply_overrides(weathergft_single, settings, recipe, ["chain=true"])
    actual = ModelCase("weathergft_single", **settings | dict(fields=FIELDS)).perturb_weights()
    expected = ModelCase("weathergft", leads=settings["leads"]).perturb_weights()
    batch = expected.make_batch(leads=2, size=1)
    assert actual.model.shortcut is None
    assert torch.equal(actual.forecast(batch), expected.forecast(batch))


@pytest.mark.parametrize("coarsen", [1, 2, 4])
def test_gamma_is_learned_per_block_field_and_location(coarsen, store):
    case = build_case("weathergft_single", store, learn_gamma=True, coarsen=coarsen, leads=1)
    gammas = [parameter for name, parameter in case.model.named_parameters() if name.endswith("gamma")]
    assert [gamma.shape for gamma in gammas] == [(len(FIELDS), 16 // coarsen, 32 // coarsen)] * 2

    for gamma in gammas:
        gamma.data[2:4] = 0.6  # the two levels of t
    (by_location,), (by_variable, labels) = weathergft_single.diagnostics(case.model, case.history).values()
    means = dict(zip(labels, by_variable.tolist(), strict=True))
    assert means == pytest.approx(dict(z=0.1, t=0.6, q=0.1, u=0.1, v=0.1))
    assert_close(by_location, torch.full(gammas[0].shape[1:], 0.2))

    case.perturb_weights().model(case.history).std().backward()
    assert all(gamma.grad.any(0).all() for gamma in gammas)


def test_pde_kernel_advances_the_blend_of_equation_1():
    kernel = ModelCase("weathergft_single").perturb_weights().model.steps[0].blocks[0].kernels[0]
    tokens = torch.randn(2, 4, 8, kernel.to_state.in_channels)
    physical_state = torch.randn(2, len(FIELDS), 4, 8)
    neural_state = kernel.to_state(F.layer_norm(tokens, tokens.shape[3:]).permute(0, 3, 1, 2))
    _, actual = kernel(tokens, physical_state, 0.1, torch.sin)
    assert_close(actual, torch.sin(0.1 * physical_state + 0.9 * neural_state))


# ---- PredFormer, IAM4VP and PredRNN


def test_predformer_layer_attends_along_time_then_space_then_time():
    config = ModelCase("predformer").config
    layer = pi_predformer.PredFormerLayer(config)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def attend_along_axis_2(group, x):
        block, norm = group
        query, key, value = block.qkv(block.attention_norm(x)).unflatten(-1, (config.heads, 3, -1)).unbind(-2)
        weights = (torch.einsum("bpihd,bpjhd->bphij", query, key) / math.sqrt(config.head_dim)).softmax(-1)
        x = x + block.out(torch.einsum("bphij,bpjhd->bpihd", weights, value).flatten(3))
        return norm(x + block.down(F.silu(block.gate(block.mlp_norm(x))) * block.up(block.mlp_norm(x))))

    tokens = torch.randn(2, 3, 5, config.dim)  # [B, T, N, d]
    expected = attend_along_axis_2(layer.before, tokens.transpose(1, 2)).transpose(1, 2)
    expected = attend_along_axis_2(layer.spatial, expected)
    expected = attend_along_axis_2(layer.after, expected.transpose(1, 2)).transpose(1, 2)
    assert_close(layer(tokens), expected)


@torch.no_grad()
def test_iam4vp_encodes_each_frame_and_prediction_once():
    case = ModelCase("pi_iam4vp", frames=4, leads=6).perturb_weights()
    inputs = {module: [] for module in case.model.modules() if isinstance(module, pi_iam4vp.SpatialEncoder)}
    for encoder in inputs:
        encoder.register_forward_pre_hook(lambda module, args: inputs[module].append(args[0][:, : len(FIELDS)]))
    history = case.make_batch(leads=1, size=1)["history"]
    states = case.model(history)
    frames, queue, physical_forecasts = map(torch.cat, inputs.values())

    assert_close(frames, history[0])
    assert_close(queue, torch.cat([history[0, -1:], states[0, :-1]]))
    assert_close(physical_forecasts, queue + case.model.physics.compute_increment(queue, 3600))  # at the target hours


def test_predrnn_cell_follows_the_st_lstm_equations():
    layer = predrnn.SpatiotemporalLSTMCell(4, 4, (5, 6))
    x, h, c, m = torch.randn(4, 2, 4, 5, 6)
    xs = layer.input(x).split(4, 1)
    hs = layer.hidden(h).split(4, 1)
    ms = layer.memory(m).split(4, 1)
    next_c = (xs[1] + hs[1] + 1).sigmoid() * c + (xs[0] + hs[0]).sigmoid() * (xs[2] + hs[2]).tanh()
    next_m = (xs[4] + ms[1] + 1).sigmoid() * m + (xs[3] + ms[0]).sigmoid() * (xs[5] + ms[2]).tanh()
    memories = torch.cat([next_c, next_m], 1)
    next_h = (xs[6] + hs[3] + layer.output(memories)).sigmoid() * layer.fuse(memories).tanh()
    assert_close(layer(x, h, c, m), (next_h, next_c, next_m))


# ---- Real weather


@for_each_hybrid
@pytest.mark.usefixtures("disable_figures")
def test_training_lowers_the_loss_on_hourly_era5(name, real_data_directory, tmp_path, run_command):
    store = tmp_path / "store"
    run_directory = tmp_path / "run"
    run_command("prepare", real_data_directory / "global-hourly", "--out", store, "--region=-60,-20,170,250")
    settings = ["leads=1", "batch_size=4"] if "gft" in name else ["leads=1", "batch_size=4", "frames=2"]
    options = ["--size", "tiny", "--max-steps", 20, "--set", *settings]
    run_command("train", "--model", name, "--data", store, "--out", run_directory, *options)

    records = map(json.loads, (run_directory / "log.jsonl").read_text().splitlines())
    last_validation = [record for record in records if record["kind"] == "val"][-1]
    assert last_validation["loss"] < 0.99 * last_validation["persistence"]
