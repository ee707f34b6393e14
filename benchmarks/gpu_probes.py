"""The measurements of gpu_check.py that run in its worker processes."""

import argparse
import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from workload import Variant, Workload, read_clock

TOP_KERNEL_COUNT = 8


def call_and_free_memory[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with its own peak-memory count, then return its GPU memory to the other processes."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        torch.backends.cudnn.allow_tf32 = False  # as in train.py
    result = function(*arguments)
    gc.collect()
    torch.cuda.empty_cache()
    return result


def compile_graphs(variant: Variant, args: argparse.Namespace, training: bool = True) -> None:
    """Compile the forecast's graphs and, if `training`, those of the gradient comparison and the training step."""
    # Other processes share the GPU at this time. After an out-of-memory error, the first measurement compiles the rest.
    with contextlib.suppress(torch.OutOfMemoryError):
        if training:
            Workload(variant, args, dropout=False).run_backward()
            gc.collect()
            Workload(variant, args).run_backward()
            gc.collect()
            torch.cuda.empty_cache()
        Workload(variant, args).run_forecast()


def compute_gradients(variant: Variant, args: argparse.Namespace) -> dict[str, Tensor]:
    """Return each parameter's gradient for seeded weights and inputs."""
    workload = Workload(variant, args, dropout=False)
    workload.run_backward()  # CUDA graphs are recorded here, and must then follow the changed weights and inputs
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in workload.model.parameters():  # a zero-initialized output layer would block every gradient
            parameter.add_(0.01 * torch.randn_like(parameter))
    workload.batch = workload.make_batch()
    workload.run_backward()
    parameters = workload.model.named_parameters()
    return {name: parameter.grad.clone() for name, parameter in parameters if parameter.grad is not None}


@dataclass
class GradientComparison:
    """Errors relative to the norm of the eager fp32 gradient."""

    error: float
    eager_error: float  # of eager execution at the same precision
    mismatched_parameters: list[str]


def compare_gradients(variant: Variant, args: argparse.Namespace) -> GradientComparison:
    """Compare the gradients of `variant` and of eager execution with the eager fp32 gradient.

    A parameter mismatches if its error exceeds 3 times the eager error plus 2% of its gradient's norm. That norm counts
    as at least 0.1% of the whole gradient's, because some gradients are zero except for rounding.
    """
    # Activation checkpointing keeps the fp32 reference within the memory of the 16-bit runs.
    expected = call_and_free_memory(compute_gradients, Variant(variant.model, ("fp32", "recompute")), args)
    total_norm = float(torch.nn.utils.get_total_norm(list(expected.values())))

    def measure_errors(measured_variant: Variant) -> Tensor:
        gradients = call_and_free_memory(compute_gradients, measured_variant, args)
        return torch.stack([(gradients[name] - expected[name]).norm() for name in expected]) / total_norm

    eager_errors = measure_errors(Variant(variant.model))
    errors = measure_errors(variant)
    norms = torch.stack([gradient.norm() for gradient in expected.values()]) / total_norm
    matches = errors <= 3 * eager_errors + 0.02 * norms.clamp_min(1e-3)
    return GradientComparison(
        error=float(errors.norm()),
        eager_error=float(eager_errors.norm()),
        mismatched_parameters=[name for name, match in zip(expected, matches.tolist(), strict=True) if not match],
    )


def profile_kernels(variant: Variant, args: argparse.Namespace) -> str:
    """Return a table of the kernels that take most of one training step. On a CPU it lists operators."""
    workload = Workload(variant, args)
    workload.run_training_step()
    read_clock()
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        workload.run_training_step()
        read_clock()
    kernels = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    total_microseconds = sum(microseconds for microseconds, _, _ in kernels)
    total_calls = sum(call_count for _, call_count, _ in kernels)
    lines = [f"{variant}: {total_microseconds / 1000:.0f} ms in {total_calls} calls"]
    for microseconds, call_count, name in sorted(kernels, reverse=True)[:TOP_KERNEL_COUNT]:
        lines.append(f"  {microseconds / total_microseconds:4.0%} {call_count:6} calls  {name[:90]}")
    return "\n".join(lines)
