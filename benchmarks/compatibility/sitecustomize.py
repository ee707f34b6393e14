"""Adds the newer APIs that the project uses to Python 3.12 and torch 2.11, which GPU hosts may have.

For measurement only. On those versions, gpu_check.py puts this directory on PYTHONPATH, so that each process that it
starts imports this module first. It does not help with syntax: the source must already parse on that Python.
"""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch

original_batched = itertools.batched
original_compile = torch.compile


def make_batches(iterable: Iterable[Any], size: int, *, strict: bool = False) -> Iterator[tuple[Any, ...]]:
    """itertools.batched with `strict`, from Python 3.13."""
    for batch in original_batched(iterable, size):
        if strict and len(batch) != size:
            raise ValueError(f"the last batch has {len(batch)} items, expected {size}")
        yield batch


def map_with_buffer(
    executor: Executor, function: Callable[..., Any], *iterables: Iterable[Any], buffersize: int | None = None
) -> Iterator[Any]:
    """Executor.map with `buffersize`, from Python 3.14."""
    futures: Iterator[Future[Any]] = (executor.submit(function, *job) for job in zip(*iterables, strict=False))
    pending = deque(itertools.islice(futures, buffersize))

    def iterate_results() -> Iterator[Any]:
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()

    return iterate_results()


def compile_with_limit(*arguments: Any, recompile_limit: int | None = None, **options: Any) -> Any:
    """torch.compile with `recompile_limit`, which is a global setting in torch 2.11."""
    compiled = original_compile(*arguments, **options)
    if recompile_limit:
        torch._dynamo.config.recompile_limit = recompile_limit
    return compiled


if sys.version_info < (3, 14):  # noqa: UP036
    itertools.batched = make_batches
    os.process_cpu_count = os.cpu_count
    ThreadPoolExecutor.map = map_with_buffer
if not hasattr(torch, "foreach"):
    names = [name for name in dir(torch) if name.startswith("_foreach_")]
    vars(torch).update(
        foreach=SimpleNamespace(**{name.removeprefix("_foreach_"): getattr(torch, name) for name in names}),
        compile=compile_with_limit,
    )
