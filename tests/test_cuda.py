"""The models and commands on a GPU.

These tests are skipped without one. `make bench` sets NANOWEATHER_REHEARSAL, which runs them on a CPU at tiny size.
"""

import contextlib
import os

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from torch.nn.attention import SDPBackend, sdpa_kernel
from training_helpers import DETERMINISTIC_ARGS, MINIMAL_VEINCAST_ARGS, read_log_column

from nanoweather import distributed, registry, veincast
from nanoweather.training import optim
from nanoweather.training.config import apply_overrides, get_default_settings

HAS_GPU = torch.cuda.is_available()
FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]

pytestmark = pytest.mark.skipif(not HAS_GPU and "NANOWEATHER_REHEARSAL" not in os.environ, reason="needs a GPU")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Return cached memory after each test, because `make bench` shares the GPU between processes."""
    yield
    torch.cuda.empty_cache()


@contextlib.contextmanager
def forbid_slow_paths():
    """On a GPU, make unfused attention and host-device synchronization raise errors."""
    with contextlib.ExitStack() as stack:
        if HAS_GPU:
            stack.enter_context(sdpa_kernel(FUSED_ATTENTION))
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
        yield


@pytest.mark.parametrize("name", registry.MODELS)
def test_paper_batch_uses_fused_attention_never_synchronizes_and_fits_40_gb(name):
    module = registry.load_model_module(name)
    settings, stages = apply_overrides(module, *get_default_settings(name, "paper" if HAS_GPU else "tiny"), [])
    stage = stages[0]
    config = module.Config(**settings)
    model = module.Model(config).to(distributed.get_device())
    optimizer = optim.build_optimizer(model, stage, {})
    state_shape = (len(config.fields), len(config.latitudes), len(config.longitudes))
    with distributed.get_device():
        batch = dict(
            history=torch.randn(stage["batch_size"], config.frames, *state_shape),
            targets=torch.randn(stage["batch_size"], stage["leads"], *state_shape),
            static=torch.randn(2, *state_shape[1:]),
            calendar=torch.ones(stage["batch_size"], stage["leads"], 2),
        )

    def compute_loss(prediction, lead_index):
        return F.mse_loss(prediction, batch["targets"][:, lead_index])

    def run_training_step():
        model.zero_grad()
        with distributed.autocast(distributed.get_fastest_precision()):
            loss = sum(module.rollout(model, config, batch, compute_loss, stage))
        loss.backward()
        optimizer.step()

    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    run_training_step()  # creates the optimizer state, which synchronizes
    with forbid_slow_paths():
        run_training_step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert torch.cuda.max_memory_allocated() < 40e9


def test_commands_match_cpu_results(run_command, run_torchrun, store, tmp_path, disable_figures):
    pytest.importorskip("netCDF4")

    def run_on_cpu(command, *arguments):
        run_torchrun(1, f"{command}.py", *arguments)

    gpu_run = tmp_path / "gpu"
    cpu_run = tmp_path / "cpu"
    settings = [*MINIMAL_VEINCAST_ARGS, *DETERMINISTIC_ARGS, "leads=1,2", "epochs=1", "accumulate=2"]
    for run, directory in ((run_command, gpu_run), (run_on_cpu, cpu_run)):
        run("train", *settings, "--recipe", "paper", "--max-steps", 4, "--data", store.path, "--out", directory)
        run("evaluate", directory, "--leads", "6,12", "--batch-size", 2, "--no-figures")
        run("forecast", directory, "--input", store.path, "--hours", 18, "--out", directory / "f.nc", "--no-figures")

    assert read_log_column(gpu_run, "loss") == pytest.approx(read_log_column(cpu_run, "loss"), rel=1e-3)
    gpu_rmse = pd.read_csv(gpu_run / "scores/scores.csv").rmse
    cpu_rmse = pd.read_csv(cpu_run / "scores/scores.csv").rmse
    assert list(gpu_rmse) == pytest.approx(list(cpu_rmse), rel=1e-3)
    gpu_forecast = xr.load_dataset(gpu_run / "f.nc")
    cpu_forecast = xr.load_dataset(cpu_run / "f.nc")
    xr.testing.assert_allclose(gpu_forecast, cpu_forecast, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.02)])
@pytest.mark.parametrize(("query_count", "key_count", "bias_shape"), [(32, 32, (1, 6)), (69, 69, (5, 1)), (69, 4, ())])
def test_compiled_attention_matches_the_formula(precision, tolerance, query_count, key_count, bias_shape):
    torch.manual_seed(0)
    with distributed.get_device():
        # [batch, tokens, 3 locations, 2 heads x 24 channels]
        inputs = [torch.randn(5, token_count, 3, 48) for token_count in (query_count, key_count, key_count)]
        if bias_shape:
            inputs.append(torch.randn(*bias_shape, query_count, key_count))
        grad_output = torch.randn_like(inputs[0])
    inputs = [tensor.to(distributed.PRECISIONS[precision]).requires_grad_() for tensor in inputs]
    query, key, value, *bias = inputs
    actual = torch.compile(veincast.apply_attention, fullgraph=True, dynamic=False)(query, key, value, 2, *bias)

    query, key, value = (tensor.double().view(5, -1, 6, 24) for tensor in (query, key, value))
    weights = (torch.einsum("bihd,bjhd->bhij", query, key) / 24**0.5 + sum(bias)).softmax(-1)
    expected = torch.einsum("bhij,bjhd->bihd", weights, value).reshape(actual.shape)
    assert (actual - expected).norm() < tolerance * expected.norm()

    actual_gradients = torch.autograd.grad(actual, inputs, grad_output.to(actual))
    expected_gradients = torch.autograd.grad(expected, inputs, grad_output.to(expected))
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()
