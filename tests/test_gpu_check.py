"""The measurements of benchmarks/gpu_check.py, on a CPU."""

import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(("gradient_factor", "expect_mismatch"), [(1.0, False), (1.1, True)])
def test_gradient_comparison_detects_a_wrong_backward_pass(
    import_benchmark, monkeypatch, gradient_factor, expect_mismatch
):
    def compile_with_scaled_gradient(function, **options):
        def call(*args, **kwargs):
            output = function(*args, **kwargs)
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(lambda gradient: gradient_factor * gradient)
            return output

        return call

    monkeypatch.setattr(torch, "compile", compile_with_scaled_gradient)
    workload = import_benchmark("workload")
    args = workload.build_parser(None).parse_args(["--size", "tiny", "--grid", "8", "16", "--precision", "fp32"])
    result = import_benchmark("gpu_probes").compare_gradients(workload.parse_variant("veincast+compile"), args)
    assert bool(result.mismatched_parameters) == expect_mismatch


def test_speedup_is_per_sample_and_forecast_hour(import_benchmark, capsys):
    workload = import_benchmark("workload")
    other_figures = dict(first_forward_seconds=1, first_step_seconds=1, peak_bytes=1, matmul_seconds=1)
    timing = workload.Timing(batch_size=2, forecast_hours=12, forward_seconds=1, step_seconds=4, **other_figures)
    reference = workload.Timing(batch_size=1, forecast_hours=6, forward_seconds=2, step_seconds=3, **other_figures)
    workload.print_timing(workload.Variant("veincast"), timing, reference)
    assert "8.00x, 3.00x" in capsys.readouterr().out


def test_failure_is_recorded_and_not_raised(import_benchmark):
    runner = import_benchmark("gpu_check").Runner(minutes=1)
    with runner.record_failure("first"):
        runner.run_python("-S", "-c", "raise SystemExit(3)")
    with runner.record_failure("second"):
        runner.run_python("-S", "-c", "pass")
    assert runner.failures == ["first"]


def test_no_task_starts_after_the_time_limit(import_benchmark):
    gpu_check = import_benchmark("gpu_check")
    with pytest.raises(gpu_check.CheckError, match="not run"):
        gpu_check.Runner(minutes=0).run_python("-c", "pass")
