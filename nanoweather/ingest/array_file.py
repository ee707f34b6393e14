"""Parallel access to .npy files that are larger than memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap, write_array_header_1_0
from tqdm import tqdm

ITEM_BYTES = 4  # float32


class ArrayFile:
    """Reads and writes a float32 .npy file by flat index, from any thread. Unlike mmap, it keeps no page resident."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            self.shape: tuple[int, ...] = np.lib.format.read_array_header_1_0(file)[0]
            self.header_bytes = file.tell()
        self.path = path
        self.state_size = prod(self.shape[1:])  # values for each index along the first axis

    @classmethod
    def create(cls, path: Path, shape: tuple[int, ...]) -> ArrayFile:
        """Create a sparse file of zeros."""
        open_memmap(path, "w+", np.float32, shape)
        return cls(path)

    def resize(self, length: int) -> None:
        """Truncate or extend the first axis. NumPy pads the header so that its size does not depend on `length`."""
        self.shape = (length, *self.shape[1:])
        with self.path.open("r+b") as file:
            write_array_header_1_0(file, dict(descr=np.dtype(np.float32).str, fortran_order=False, shape=self.shape))
            file.truncate(self.header_bytes + ITEM_BYTES * length * self.state_size)

    def read(self, starts: Iterable[int], buffer: np.ndarray) -> Iterator[np.ndarray]:
        """Fill `buffer` from each flat index in `starts`, and yield it each time."""
        with self.path.open("rb") as file:
            for start in starts:
                file.seek(self.header_bytes + ITEM_BYTES * start)
                file.readinto(buffer.data)
                yield buffer

    def read_states(self, start: int, stop: int) -> np.ndarray:
        """Return the indices from `start` to `stop` along the first axis."""
        return next(self.read([start * self.state_size], np.empty((stop - start, *self.shape[1:]), np.float32)))

    def write(self, starts: Iterable[int], arrays: Iterable[np.ndarray]) -> None:
        """Write each of `arrays` at its flat index in `starts`."""
        with self.path.open("r+b") as file:
            for start, array in zip(starts, arrays, strict=True):
                file.seek(self.header_bytes + ITEM_BYTES * start)
                file.write(np.ascontiguousarray(array, np.float32).data)


def map_parallel[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int, title: str
) -> Iterator[Result]:
    """Yield each job's result, in order, under a progress bar. An exception cancels the jobs that have not begun."""
    executor = ThreadPoolExecutor(workers)
    try:
        results = executor.map(function, jobs, buffersize=4 * workers)
        yield from tqdm(results, title, len(jobs), leave=False, unit="block", disable=None, delay=1)
    finally:
        executor.shutdown(cancel_futures=True)
