"""The ranks of one job, under torchrun or plain python: devices, collectives, progress output and prefetching."""

import atexit
import contextlib
import functools
import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from nanoweather.data import InputError

RANK = int(os.getenv("RANK", "0"))
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", "0"))
PRECISIONS = dict(bf16=torch.bfloat16, fp16=torch.float16, fp32=torch.float32)
COLLECTIVE_TIMEOUT = timedelta(hours=1)


# ---- Devices


def get_device() -> torch.device:
    """Return this rank's GPU, or the CPU."""
    return torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")


@contextlib.contextmanager
def use_device(remedy: str) -> Iterator[None]:
    """Select this rank's device. Running out of memory raises an InputError that advises `remedy`."""
    if torch.cuda.is_available():
        if torch.cuda.device_count() <= LOCAL_RANK:
            raise InputError(f"this machine has {torch.cuda.device_count()} GPUs. Set --nproc_per_node to that number")
        torch.cuda.set_device(get_device())
        torch.backends.cudnn.allow_tf32 = False  # TF32 would leave fp32 convolutions a 10-bit mantissa
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise InputError(f"out of memory. Try {remedy}") from None
        raise


def get_fastest_precision() -> str:
    """Return the fastest of PRECISIONS that the device supports in hardware."""
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def autocast(precision: str) -> torch.autocast:
    """Return the mixed-precision context for a key of PRECISIONS."""
    is_mixed = precision != "fp32"
    return torch.autocast(get_device().type, PRECISIONS[precision] if is_mixed else None, enabled=is_mixed)


def get_peak_memory() -> int:
    """Return this rank's peak memory in bytes: allocated on the GPU, or else the resident set of the process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def get_micro_batch_size(values: int) -> int:
    """Return the batch size, 1 to 64, that saturates the device when one input has `values` elements."""
    saturating_values = 2**23 if torch.cuda.is_available() else 2**19
    return int(np.clip(saturating_values // values, 1, 64))


@functools.cache
def get_copy_stream() -> torch.cuda.Stream:
    """Return the CUDA stream for host-to-device copies."""
    return torch.cuda.Stream(get_device())


def to_device(array: np.ndarray) -> Tensor:
    """Return `array` as a tensor on the device. A GPU copies on a separate stream, which does not wait for kernels."""
    if not torch.cuda.is_available():
        return torch.from_numpy(array)
    with torch.cuda.device(get_device()), torch.cuda.stream(get_copy_stream()):  # a new thread defaults to GPU 0
        tensor = torch.from_numpy(array).pin_memory().to(get_device())
    tensor.record_stream(torch.cuda.default_stream(get_device()))
    return tensor


def to_field_tensor(values: Any) -> Tensor:
    """Return one value per field as a tensor [M, 1, 1], which broadcasts over [..., M, H, W]."""
    return torch.tensor(values, dtype=torch.float32, device=get_device())[:, None, None]


def prefetch[T](function: Callable[[Any], T], jobs: Iterable[Any], workers: int) -> Iterator[T]:
    """Like `map`, with `workers` threads running ahead. Copying from a memory map releases the GIL."""
    if not workers:
        yield from map(function, jobs)
        return
    with ThreadPoolExecutor(workers) as executor:
        yield from executor.map(function, jobs, buffersize=workers)


# ---- The process group


@contextlib.contextmanager
def start_job(remedy: str) -> Iterator[None]:
    """Run a command on this rank's device, in the process group. NCCL carries GPU tensors, and gloo the rest."""
    with use_device(remedy):
        if WORLD_SIZE > 1:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
        yield
        if WORLD_SIZE > 1:
            all_reduce_sum(torch.zeros(1))  # a barrier: no rank closes its connections while another uses them
            dist.destroy_process_group()


def exit_rank() -> None:
    """End a rank's process. A gloo thread that frees a tensor during interpreter shutdown would abort it."""
    if WORLD_SIZE > 1:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and broadcast its result. If it raises InputError or OSError, all ranks exit."""
    if WORLD_SIZE == 1:
        return function()
    results = [run_on_all_ranks(function if RANK == 0 else lambda: None)]
    dist.broadcast_object_list(results, device=torch.device("cpu"))
    return results[0]  # type: ignore[return-value]


def run_on_all_ranks[T](function: Callable[[], T]) -> T:
    """Call `function` on every rank. If any raises InputError or OSError, the lowest prints it and all ranks exit."""
    if WORLD_SIZE == 1:
        return function()
    has_failed = torch.zeros(WORLD_SIZE)
    try:
        result = function()
    except (InputError, OSError) as error:
        has_failed[RANK] = 1
        message = f"error: {error}"
    if all_reduce_sum(has_failed).any():
        if has_failed.nonzero()[0] == RANK:
            print(message, file=sys.stderr, flush=True)
        all_reduce_sum(has_failed)  # a barrier: torchrun terminates the other ranks as soon as one exits
        sys.exit(1)
    return result


def abort_all_ranks(message: str) -> None:
    """End the job with one error message. Every rank must call it."""

    def raise_error() -> None:
        raise InputError(message)

    run_on_all_ranks(raise_error)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over the ranks, in place."""
    if WORLD_SIZE > 1:
        dist.all_reduce(values)
    return values


def all_reduce_gradients(parameters: Sequence[Tensor], scalars: Tensor) -> Tensor:
    """Sum the gradients of `parameters` in place, and return the sum of `scalars`, in a single all-reduce.

    A parameter that has no gradient on any rank keeps None, so the update does not depend on the number of ranks.
    """
    if WORLD_SIZE == 1:
        return scalars
    has_gradient = scalars.new_tensor([parameter.grad is not None for parameter in parameters])
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    tensors = [*gradients, has_gradient, scalars]
    buffer = all_reduce_sum(torch.cat([tensor.flatten() for tensor in tensors]))
    sums = buffer.split([tensor.numel() for tensor in tensors])
    torch.foreach.copy_(tensors, [total.view(tensor.shape) for total, tensor in zip(sums, tensors, strict=True)])
    for parameter, gradient, rank_count in zip(parameters, gradients, has_gradient.tolist(), strict=True):
        parameter.grad = gradient if rank_count else None
    return scalars


# ---- Output


def print_rank_zero(message: str) -> None:
    """Print on rank 0, above any progress bar."""
    if RANK == 0:
        with tqdm.external_write_mode() if sys.stderr.isatty() else contextlib.nullcontext():
            print(message, flush=True)


class ProgressBar(tqdm):
    """Rank 0's progress: a bar on a terminal, or a plain line every 30 s in a log file."""

    def __init__(self, description: str, total: int, unit: str, initial: int = 0) -> None:
        self.is_terminal = sys.stderr.isatty()
        bar = "|{bar}|" if self.is_terminal else ""
        intervals = dict(mininterval=0.2) if self.is_terminal else dict(mininterval=30, maxinterval=3600, delay=1e-9)
        super().__init__(
            desc=description,
            total=total,
            initial=initial,
            unit=f" {unit}",
            bar_format="{desc} {percentage:3.0f}%" + bar + " {rate_noinv_fmt}, {remaining} left{postfix}",
            smoothing=0.05,
            miniters=1,
            leave=False,
            disable=RANK > 0,
            **intervals,
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.is_terminal:
            return super().display(msg, pos)
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if self.is_terminal:
            super().clear(nolock)
