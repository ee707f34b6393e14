"""Loads this rank's training and validation batches. Samples and their noise depend only on the seed and the step."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoweather import data, distributed
from nanoweather.training.plan import Plan
from nanoweather.training.statistics import select_evenly

type Batch = dict[str, Tensor]


class Sample(NamedTuple):
    """A window to load, and the entropy of its ensemble noise."""

    window_index: int
    noise_seed: tuple[int, ...]


def iterate_sample_order(sample_count: int, seed: list[int], position: int) -> Iterator[int]:
    """Yield one permutation of the samples after another, from `position` on. Batches span epochs: none is partial."""
    epochs = itertools.count(position // sample_count)
    permutations = (np.random.default_rng([*seed, epoch]).permutation(sample_count) for epoch in epochs)
    return itertools.islice(itertools.chain.from_iterable(permutations), position % sample_count, None)


class BatchLoader:
    """The standardized batches of one stage, as a model's rollout takes them.

    With `members` > 1, each sample fills that many consecutive rows, which differ only in batch["noise"].
    """

    def __init__(self, store: data.Store, plan: Plan, stage_index: int, config: Any, static: Tensor, workers: int):
        self.stage = stage = plan.stages[stage_index]
        self.seed = [plan.seed, stage_index]
        self.noise_dim = getattr(config, "noise_dim", 0)
        self.workers = workers
        self.mean = distributed.to_field_tensor(plan.statistics.mean)
        self.std = distributed.to_field_tensor(plan.statistics.std)
        self.static = static.to(distributed.get_device())

        self.training_windows = data.Windows(store, "train", config.frames, stage.leads, config.step_hours)
        for leads in range(stage.leads, 0, -1):  # the longest rollout that fits in the validation split
            self.validation_windows = data.Windows(store, "val", config.frames, leads, config.step_hours)
            if len(self.validation_windows):
                break
        start_times = store.times[self.validation_windows.index[:, config.frames - 1]]
        self.validation_indices = select_evenly(start_times, stage.validation_samples or len(start_times))

        self.training_batch_size = self.validation_batch_size = stage.batch_size
        if not torch.cuda.is_available():  # on a CPU the size of the input, not batch_size, decides what is efficient
            cpu_batch_size = distributed.get_micro_batch_size(stage.members * config.frames * store.values[0].size)
            self.training_batch_size = min(stage.batch_size, cpu_batch_size)
            self.validation_batch_size = cpu_batch_size
        local_sample_count = len(range(distributed.RANK, stage.global_batch, distributed.WORLD_SIZE))
        self.batches_per_step = math.ceil(local_sample_count / self.training_batch_size)

    def iterate_training_batches(self, first_step: int) -> Iterator[Batch]:
        """Yield `batches_per_step` micro-batches for each step from `first_step` to the end of the stage."""
        first_position = first_step * self.stage.global_batch
        order = iterate_sample_order(len(self.training_windows), self.seed, first_position)
        positions = range(first_position, self.stage.steps * self.stage.global_batch)
        samples = (Sample(index, (*self.seed, 1, position)) for position, index in zip(positions, order, strict=False))
        micro_batches = (
            micro_batch
            for global_batch in itertools.batched(samples, self.stage.global_batch, strict=True)
            for micro_batch in split_local_samples(global_batch, self.training_batch_size)
        )
        return self.load_batches(self.training_windows, micro_batches)

    def iterate_validation_batches(self) -> Iterator[Batch]:
        """Yield this rank's part of the validation samples. Their noise is the same in every validation."""
        samples = [Sample(index, (*self.seed, 2, index)) for index in self.validation_indices]
        return self.load_batches(self.validation_windows, split_local_samples(samples, self.validation_batch_size))

    def load_batches(self, windows: data.Windows, micro_batches: Iterable[Sequence[Sample]]) -> Iterator[Batch]:
        """Read batches ahead in threads, and standardize them on the device."""
        for batch in distributed.prefetch(lambda samples: self.read(windows, samples), micro_batches, self.workers):
            for key in "history", "targets":
                batch[key].sub_(self.mean).div_(self.std)
            yield batch | dict(static=self.static)

    def read(self, windows: data.Windows, samples: Sequence[Sample]) -> Batch:
        """Read one batch in physical units."""
        members = self.stage.members
        arrays = windows[[sample.window_index for sample in samples for _ in range(members)]]
        if members > 1:
            shape = members, arrays["targets"].shape[1], self.noise_dim
            noise = [np.random.default_rng(sample.noise_seed).standard_normal(shape, np.float32) for sample in samples]
            arrays["noise"] = np.concatenate(noise)  # [B x members, leads, noise_dim]
        return {key: distributed.to_device(array) for key, array in arrays.items()}

    def count_samples(self, batch: Batch) -> int:
        """Return the number of distinct samples in `batch`."""
        return len(batch["history"]) // self.stage.members


def split_local_samples(samples: Sequence[Sample], batch_size: int) -> Iterator[Sequence[Sample]]:
    """Return this rank's share of `samples`, in micro-batches."""
    return itertools.batched(samples[distributed.RANK :: distributed.WORLD_SIZE], batch_size, strict=False)
