"""A store's statistics, time mean and climatology, from one pass in float64 over the training times."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from nanoweather import data
from nanoweather.ingest.array_file import ArrayFile, map_parallel

ACCUMULATION_BLOCK_SIZE = 2**16  # values that are summed at once, so that they stay in the CPU's cache
SMOOTHING_BLOCK_SIZE = 2**13  # values of each day that are smoothed at once
WINDOW_HALF_WIDTH = 30  # days; WeatherBench 2's triangular window has 61 days, and its end weights are zero


@dataclass(frozen=True)
class Statistics:
    """The attributes of data.Manifest that are computed from the values."""

    mean: list[float]
    std: list[float]
    change_std: list[float]
    climatology: str
    climatology_hours: list[int]


def get_climatology_shape(times: np.ndarray, training_period: Sequence[str] | None) -> tuple[int, int]:
    """Return the climatology's number of days (366 or 1) and of hours of day.

    It has seasons if every hour of day has training times on 350 days of the year, and hours if each has 7 times.
    """
    hours = np.unique(data.get_hour_of_day(times))
    training_times = times[data.is_in_period(times, training_period)]
    training_hours = data.get_hour_of_day(training_times)
    days_by_hour = [data.get_day_of_year(training_times[training_hours == hour]) for hour in hours]
    if min(map(len, days_by_hour)) < 7:
        return 1, 1
    has_seasons = min(len(np.unique(days)) for days in days_by_hour) >= 350
    return 366 if has_seasons else 1, len(hours)


class Accumulator:
    """Sums the training times by day of the year, and writes each day's mean for each hour to climatology.npy.

    A block is one day and a few fields. All sums are of differences from `origin`, which preserves their precision.
    """

    def __init__(self, directory: Path, times: np.ndarray, period: Sequence[str] | None, step_hours: int) -> None:
        self.values = ArrayFile(directory / "values.npy")
        self.field_count, *self.grid_shape = self.values.shape[1:]
        self.grid_size = self.values.state_size // self.field_count
        self.fields_per_block = max(ACCUMULATION_BLOCK_SIZE // self.grid_size, 1)
        self.day_count, self.hour_count = get_climatology_shape(times, period)
        shape = (self.day_count, self.hour_count, *self.values.shape[1:])
        self.climatology = ArrayFile.create(directory / "climatology.npy", shape)

        self.training = np.flatnonzero(data.is_in_period(times, period))  # time indices
        self.hours_of_day = np.unique(data.get_hour_of_day(times))
        self.days = data.get_day_of_year(times) % self.day_count  # the climatology's indices for each time
        self.hours = np.searchsorted(self.hours_of_day, data.get_hour_of_day(times)) % self.hour_count
        self.has_predecessor = np.zeros(len(times), bool)  # in the training split, one step earlier
        self.has_predecessor[self.training[1:]] = np.diff(times[self.training]) == step_hours * data.HOUR
        # The changes in a contiguous range sum to its last state (sign +1) minus its first (sign -1).
        self.endpoint_signs = -np.diff(self.has_predecessor.astype(int), append=0)
        self.times_by_day = [self.training[self.days[self.training] == day] for day in range(self.day_count)]
        if self.day_count > 1:  # 31 December of a common year also counts for day 366
            self.times_by_day[365] = self.training[data.get_day_of_year(times[self.training] + 24 * data.HOUR) == 0]
        self.counts = np.array(  # [days, hours]
            [np.bincount(self.hours[indices], minlength=self.hour_count) for indices in self.times_by_day]
        )
        first_index = int(self.training[0])
        self.origin = self.values.read_states(first_index, first_index + 1)[0].mean((1, 2), np.float64)
        self.sums = np.zeros((self.day_count, 2, self.field_count))  # of the state and of its change
        self.square_sums = np.zeros_like(self.sums)

    def accumulate(self, block: tuple[int, int]) -> np.ndarray:
        """Process one (day, first field). Return the sum of that day's states, [fields, H, W]."""
        day, first_field = block
        fields = slice(first_field, first_field + self.fields_per_block)
        origin = self.origin[fields, None, None]
        day_indices = self.times_by_day[day]
        time_indices = np.union1d(day_indices, day_indices[self.has_predecessor[day_indices]] - 1)
        state, previous, repeated_sum = np.zeros((3, len(origin), *self.grid_shape))
        hourly_sums = np.zeros((self.hour_count, *state.shape))
        squares, products = np.zeros((2, len(time_indices), *state.shape[:2]))  # x_t . x_t and x_t . x_(t-1), by row

        starts = time_indices * self.values.state_size + first_field * self.grid_size
        frames = self.values.read(starts, np.empty(state.shape, np.float32))
        is_in_day = np.isin(time_indices, day_indices)
        for index, (time_index, frame) in enumerate(zip(time_indices, frames, strict=True)):
            state, previous = previous, state
            state[...] = frame
            state -= origin
            np.vecdot(state, state, out=squares[index])
            np.vecdot(state, previous, out=products[index])
            if not is_in_day[index]:
                continue
            hourly_sums[self.hours[time_index]] += state
            if self.days[time_index] != day:  # 31 December again, which the statistics must count only once
                repeated_sum += state
            elif self.endpoint_signs[time_index]:
                self.sums[day, 1, fields] += self.endpoint_signs[time_index] * state.sum((1, 2))

        is_own_day = self.days[time_indices] == day
        total = hourly_sums.sum(0) - repeated_sum
        later = np.flatnonzero(is_own_day & self.has_predecessor[time_indices])
        self.sums[day, 0, fields] = total.sum((1, 2))
        self.square_sums[day, 0, fields] = squares[is_own_day].sum((0, 2))
        self.square_sums[day, 1, fields] = (squares[later] + squares[later - 1] - 2 * products[later]).sum((0, 2))
        means = (sums / max(count, 1) + origin for sums, count in zip(hourly_sums, self.counts[day], strict=True))
        state_indices = day * self.hour_count + np.arange(self.hour_count)
        self.climatology.write(state_indices * self.values.state_size + first_field * self.grid_size, means)
        return total

    def smooth(self, block: tuple[int, int]) -> None:
        """Apply the triangular window, which wraps at New Year, to one (hour, first flat index) of all days."""
        hour, first_index = block
        days = np.arange(self.day_count)
        distances = (days[:, None] - days + self.day_count // 2) % self.day_count - self.day_count // 2
        weights = (WINDOW_HALF_WIDTH - np.abs(distances)).clip(0) * self.counts[:, hour]  # [days, days]
        starts = (days * self.hour_count + hour) * self.values.state_size + first_index
        daily_means = np.empty((self.day_count, min(SMOOTHING_BLOCK_SIZE, self.values.state_size - first_index)))
        for day, means in enumerate(self.climatology.read(starts, np.empty(daily_means.shape[1], np.float32))):
            daily_means[day] = means
        self.climatology.write(starts, weights / weights.sum(1, keepdims=True) @ daily_means)


def compute_statistics(
    directory: Path, times: np.ndarray, training_period: Sequence[str] | None, step_hours: int, workers: int
) -> Statistics:
    """Write climatology.npy and time_mean.npy from values.npy in `directory`, and return the statistics.

    The climatology is WeatherBench 2's: for each hour of day, a mean over years and a 61-day triangular window.
    """
    accumulator = Accumulator(directory, times, training_period, step_hours)
    first_fields = range(0, accumulator.field_count, accumulator.fields_per_block)
    blocks = list(product(range(accumulator.day_count), first_fields))
    total = np.zeros(accumulator.values.shape[1:])
    block_sums = map_parallel(accumulator.accumulate, blocks, workers, "Statistics")
    for (_, first_field), block_sum in zip(blocks, block_sums, strict=True):
        total[first_field : first_field + len(block_sum)] += block_sum
    time_mean = total / len(accumulator.training) + accumulator.origin[:, None, None]
    np.save(directory / "time_mean.npy", time_mean.astype(np.float32))

    climatology = "mean by hour of day" if accumulator.hour_count > 1 else "mean"
    if accumulator.day_count > 1:
        climatology = "day of year and hour"
        first_indices = range(0, accumulator.values.state_size, SMOOTHING_BLOCK_SIZE)
        blocks = list(product(range(accumulator.hour_count), first_indices))
        list(map_parallel(accumulator.smooth, blocks, workers, "Climatology"))

    time_counts = np.array([len(accumulator.training), max(accumulator.has_predecessor.sum(), 1)])
    sample_counts = time_counts[:, None] * accumulator.grid_size
    means = accumulator.sums.sum(0) / sample_counts  # [2, M]: of the state and of its change
    std, change_std = np.sqrt((accumulator.square_sums.sum(0) / sample_counts - means**2).clip(0))
    std = np.where(std > 0, std, 1.0)  # a constant field standardizes to zero
    return Statistics(
        mean=(accumulator.origin + means[0]).tolist(),
        std=std.tolist(),
        change_std=np.where(change_std > 0, change_std, std).tolist(),
        climatology=climatology,
        climatology_hours=accumulator.hours_of_day.tolist(),
    )
