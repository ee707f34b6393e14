"""Statistics of a store's training split that depend on the model, and evenly spread subsets of samples."""

from collections.abc import Sequence

import numpy as np

from nanoweather import data

CHANGE_STD_VALUES = 2**27  # change_std is estimated from about this many values,
CHANGE_STD_MIN_PAIRS = 96  # and from at least this many pairs of states
SCAN_VALUES = 2**22  # values read at once


def select_evenly(times: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` increasing indices into `times`, spread over the period and over the hours of day.

    A constant stride would alias with the daily cycle, so successive indices take the hours of day in turn.
    """
    if count >= len(times):
        return np.arange(len(times))
    hours = data.get_hour_of_day(times)
    indices_by_hour = [np.flatnonzero(hours == hour) for hour in np.unique(hours)]
    cycle_length = min(count, len(indices_by_hour))
    selected = []
    for position in range(count):
        candidates = indices_by_hour[position % cycle_length * len(indices_by_hour) // cycle_length]
        selected.append(candidates[int((position + 0.5) / count * len(candidates))])
    return np.unique(selected)


def compute_change_std(store: data.Store, step_hours: int) -> list[float]:
    """Return each field's standard deviation of the change over `step_hours`, in the training split."""
    if step_hours == store.step_hours:
        return store.manifest.change_std
    pairs = data.Windows(store, "train", 1, 1, step_hours).index
    if not len(pairs):
        raise data.InputError(f"the train split of {store.path} has no two times {step_hours} h apart")
    pair_count = max(CHANGE_STD_VALUES // store.values[0].size, CHANGE_STD_MIN_PAIRS)
    pairs = pairs[select_evenly(store.times[pairs[:, 0]], pair_count)]
    moments = np.zeros((2, len(store.fields)))
    for earlier, later in pairs:
        change = np.subtract(store.values[later], store.values[earlier], dtype=np.float64)  # [M, H, W]
        moments += change.mean((1, 2)), np.square(change).mean((1, 2))
    mean, mean_square = moments / len(pairs)
    change_std = np.sqrt((mean_square - mean**2).clip(0))
    return np.where(change_std > 0, change_std, store.std).tolist()  # as in the manifest, for a constant field


def compute_max_abs(store: data.Store, mean: Sequence[float], std: Sequence[float]) -> list[float]:
    """Return each field's largest |standardized value| in the training split; 0 for the fields of data.FIELDS."""
    time_indices = np.flatnonzero(store.get_split_mask("train"))
    chunk_length = max(SCAN_VALUES // store.values[0, 0].size, 1)
    max_abs = [0.0] * len(store.fields)
    for index, field in enumerate(store.fields):
        if field in data.FIELDS:
            continue
        for start in range(0, len(time_indices), chunk_length):
            values = store.values[time_indices[start : start + chunk_length], index]
            deviation = max(float(values.max()) - mean[index], mean[index] - float(values.min()))
            max_abs[index] = max(max_abs[index], deviation / std[index])
    return max_abs
