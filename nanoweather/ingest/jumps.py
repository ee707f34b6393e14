"""Finding bad frames, such as one that is upside down, from the changes between consecutive times.

Every limit is relative to the field's own changes, because those vary far more in a small region than on the globe.
"""

from pathlib import Path

import numpy as np

from nanoweather import data, sources
from nanoweather.ingest import names
from nanoweather.ingest.array_file import ITEM_BYTES, ArrayFile, map_parallel
from nanoweather.ingest.validation import InvalidValuesError

SAMPLE_SIZE = 24  # the approximate number of rows, and of columns, at which frames are compared
BLOCK_BYTES = 32e6
MIN_CHANGE_COUNT = 5  # fewer changes do not show what is typical
MIN_POINT_COUNT = 25  # one front can change fewer points by any multiple of their usual change
MIN_FLIP_LATITUDE_SPAN = 10  # degrees; across less, a passing cyclone can reverse a field's north-south gradient
MIN_FLIP_RATIO = 1.7  # of a change to the same change with one frame flipped
MAX_USUAL_FLIP_RATIO = 0.65
MAX_BAD_DURATION = 31 * 24 * data.HOUR  # two jumps that are closer than this enclose a run of bad frames


def measure_changes(states: np.ndarray) -> np.ndarray:
    """Return three RMS differences between consecutive `states` [T, M, H, W], as [3, T - 1, M].

    They are of the values, of the patterns (the values minus their spatial mean), and of the patterns with the later
    frame turned upside down.
    """
    height, width = states.shape[-2:]
    rows = np.arange(0, (height + 1) // 2, max(height // SAMPLE_SIZE, 1))
    rows = np.union1d(rows, height - 1 - rows)  # symmetric, so that reversing them turns the frame upside down
    samples = states[..., rows, :: max(width // SAMPLE_SIZE, 1)].astype(np.float64)
    changes = samples[1:] - samples[:-1]
    flipped_changes = samples[1:, :, ::-1] - samples[:-1]
    return np.stack([np.sqrt(np.square(changes).mean((2, 3))), changes.std((2, 3)), flipped_changes.std((2, 3))])


def get_upper_quantile(values: np.ndarray) -> float:
    """Return the 95th percentile, but at most the third largest value: one bad frame causes two large changes."""
    return float(np.sort(values)[-max(len(values) // 20, 3)])


def compute_excess(values: np.ndarray) -> np.ndarray:
    """Return `values` divided by their plausible limit, which is a multiple of their upper quantile.

    The multiple is 3, or more for a short series, or (upper quantile / median)^3 if that is larger. For a log-normal
    distribution, the last puts the limit 6.6 standard deviations above the median.
    """
    upper = get_upper_quantile(values)
    median = np.median(values)
    if median == 0:
        return np.zeros(len(values))
    return values / (upper * max(3 * (1 + 12 / len(values)), (upper / median) ** 3))


def find_flips(changes: np.ndarray) -> np.ndarray:
    """Return which of one field's `changes` [3, N] would be much smaller with one frame turned upside down."""
    _, pattern, flipped = changes
    ratios = pattern / np.maximum(flipped, 1e-3 * pattern + np.finfo(float).tiny)
    usual_ratio = get_upper_quantile(ratios)
    if usual_ratio > MAX_USUAL_FLIP_RATIO:  # consecutive frames of this field are too different to tell
        return np.zeros(len(ratios), bool)
    is_large = ratios > MIN_FLIP_RATIO * (1 + 6 / len(ratios))
    has_large_neighbor = np.convolve(is_large, [1, 0, 1], "same") > 0  # the change into one frame, and that out of it
    return is_large & (has_large_neighbor | (ratios > 6 * usual_ratio))


def find_jumps(changes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return which of one field's `changes` [3, N] are implausibly large. `times` [N] are their later times.

    A single uniform shift is accepted, because it occurs where an archive changes from one analysis to another.
    """
    total, pattern, _ = changes
    large = np.flatnonzero(compute_excess(total) > 1)
    is_close = np.diff(times[large]) <= MAX_BAD_DURATION
    at_ends = np.intersect1d(large, [0, len(times) - 1])  # a bad first or last frame causes only one jump
    is_jump = compute_excess(pattern) > 2
    is_jump[np.concatenate([large[:-1][is_close], large[1:][is_close], at_ends])] = True
    return is_jump


def suggest_period(jump_times: np.ndarray, times: np.ndarray, step: np.timedelta64) -> str:
    """Return the START/END of the frames between the first two jumps, or of the shorter side of a single jump."""
    if len(jump_times) > 1:
        return f"{jump_times[0]}/{jump_times[1] - step}"
    if jump_times[0] - times[0] <= times[-1] - jump_times[0]:
        return f"{times[0]}/{jump_times[0] - step}"
    return f"{jump_times[0]}/{times[-1]}"


def check_jumps(path: Path, source: sources.Source, step_hours: int, workers: int) -> None:
    """Raise InvalidValuesError at the earliest implausible change in the values of `source`, which are at `path`."""
    fields = source.fields
    times = source.times
    step = step_hours * data.HOUR
    is_consecutive = np.diff(times) == step
    if is_consecutive.sum() < MIN_CHANGE_COUNT or len(source.latitudes) * len(source.longitudes) < MIN_POINT_COUNT:
        return
    file = ArrayFile(path)
    block_length = max(int(BLOCK_BYTES // (ITEM_BYTES * file.state_size)), 1)

    def measure_block(start: int) -> np.ndarray:
        states = file.read_states(start, min(start + block_length + 1, len(times)))
        return measure_changes(states.reshape(len(states), len(fields), *file.shape[-2:]))

    starts = range(0, len(times) - 1, block_length)
    changes = np.concatenate(list(map_parallel(measure_block, starts, workers, "Checking")), 1)
    changes = changes[:, is_consecutive]
    later_times = times[1:][is_consecutive]

    errors = []
    for index, field in enumerate(fields):
        is_flip = find_flips(changes[:, :, index]) & (np.ptp(source.latitudes) >= MIN_FLIP_LATITUDE_SPAN)
        is_jump = is_flip
        if data.parse_field_name(field)[0] in names.UNITS:  # others, such as precipitation, may be intermittent
            is_jump = is_flip | find_jumps(changes[:, :, index], later_times)
        if not is_jump.any():
            continue
        first = is_jump.argmax()
        jump_times = later_times[is_jump]
        sizes = changes[0, :, index]
        message = f"{field} changes by {sizes[first]:.3g} (RMS) from {jump_times[0] - step} to {jump_times[0]}"
        message += f", and its median change is {np.median(sizes):.3g}"
        if is_flip[first]:
            message += ": one of the two frames is upside down"
        period = suggest_period(jump_times, times, step)
        errors.append((jump_times[0], InvalidValuesError(f"implausible jump: {message}. Check the source", period)))
    if errors:
        raise min(errors, key=lambda error: error[0])[1]
