"""Selects the starts and leads on which all forecasters are scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nanoweather import data
from nanoweather.data import InputError
from nanoweather.scoring.forecasters import Forecaster, TrainedRun

HOURLY_LEADS = (1, 3, 6, 12, 24, 60)  # the hybrid paper's
SIX_HOURLY_LEADS = (6, 12, 24, 72, 120, 168, 240, 336)  # the VeinCast paper's, and the first day
HELD_OUT_SPLITS = ("val", "test")


@dataclass(frozen=True)
class Samples:
    """The scored pairs of start and lead."""

    split: str
    every_hours: int
    starts: np.ndarray  # [S] store indices
    leads: list[int]  # [L] hours, increasing
    valid_indices: np.ndarray  # [L, S] store indices of the valid times; -1 where a pair is not scored
    excluded_count: int  # pairs left out because the valid time is in a training period


def select_samples(
    store: data.Store,
    forecasters: Sequence[Forecaster],
    split: str,
    every_hours: int | None = None,
    leads: Sequence[int] | None = None,
    default_leads: Sequence[int] = (),
) -> Samples:
    """Return the samples that all `forecasters` share.

    Each of `leads` must be possible. Without `leads`, the possible ones of `default_leads`, or of the papers', are
    used. If no start has the runs' full history, their `frames` are reduced to `min_frames`.
    """
    runs = [forecaster for forecaster in forecasters if isinstance(forecaster, TrainedRun)]
    try:
        starts, every = select_starts(store, forecasters, split, every_hours)
        return select_leads(store, forecasters, split, every, starts, leads, default_leads)
    except InputError:
        if all(run.frames == run.model.min_frames for run in runs):
            raise
    for run in runs:
        run.frames = run.model.min_frames
    return select_samples(store, forecasters, split, every_hours, leads, default_leads)


def select_starts(
    store: data.Store, forecasters: Sequence[Forecaster], split: str, every_hours: int | None
) -> tuple[np.ndarray, int]:
    """Return the store indices in `split` from which every forecaster can start, and the hours between them."""
    is_usable = store.get_split_mask(split)
    if not is_usable.any():
        raise InputError(f"the {split} split of {store.path} is empty. Choose another --split")
    for forecaster in forecasters:
        is_usable &= forecaster.get_start_mask()
        if not is_usable.any():
            raise InputError(
                f"{forecaster.name} has no start in the {split} split: it needs {forecaster.start_requirement}"
            )
    hours = store.times.astype("M8[h]").astype(int)
    hours -= hours[0] % store.step_hours  # counted from midnight, or from the store's first time of day
    if every_hours is None:  # WeatherBench 2 starts at 00 and 12 UTC
        has_synoptic_start = (is_usable & (hours % 12 == 0))[:-1].any()
        every_hours = 12 if store.step_hours == 6 and has_synoptic_start else store.step_hours
    starts = np.flatnonzero(is_usable & (hours % every_hours == 0))
    if every_hours % store.step_hours or not len(starts):
        raise InputError(f"--every {every_hours} must be a multiple of {store.step_hours} h that leaves a start")
    return starts, every_hours


def get_training_mask(store: data.Store, periods: Sequence[Sequence[str] | None]) -> np.ndarray:
    """Return which of the store's times lie in any of `periods`."""
    mask = np.zeros(len(store.times), bool)
    for period in periods:
        mask |= data.is_in_period(store.times, period)
    return mask


def select_leads(
    store: data.Store,
    forecasters: Sequence[Forecaster],
    split: str,
    every_hours: int,
    starts: np.ndarray,
    requested_leads: Sequence[int] | None,
    default_leads: Sequence[int],
) -> Samples:
    """Return the samples of `starts`. In a held-out split, no valid time lies in a training period."""
    runs = [forecaster for forecaster in forecasters if isinstance(forecaster, TrainedRun)]
    models = [forecaster for forecaster in forecasters if forecaster.origin != "baseline"] or forecasters
    step_hours = math.lcm(store.step_hours, *(run.model.step_hours for run in runs))
    default_leads = default_leads or (HOURLY_LEADS if step_hours < 6 else SIX_HOURLY_LEADS)
    # The store's own training split counts too: the climatology and the statistics come from it.
    periods = [store.manifest.splits["train"], *(p for run in runs for p in run.model.saved["training_periods"])]
    is_excluded = get_training_mask(store, periods if split in HELD_OUT_SPLITS else [])

    valid_indices = {}
    problems = []
    excluded_count = 0
    for lead in sorted(set(requested_leads or (step_hours, *default_leads))):
        indices = store.find_time_indices(store.times[starts] + lead * data.HOUR)
        is_in_store = indices >= 0
        is_scored = is_in_store & ~is_excluded[indices]
        if lead % step_hours:
            problems.append(f"the lead of {lead} h is not a multiple of the {step_hours} h step")
        elif not any(model.has_lead(lead) for model in models):
            problems.append(f"the lead of {lead} h is in none of the forecast files")
        elif not is_in_store.any():
            problems.append(
                f"the lead of {lead} h has no start whose valid time is in the store, which ends at {store.times[-1]}"
            )
        else:
            excluded_count += int((is_in_store & ~is_scored).sum())
            if is_scored.any():
                valid_indices[lead] = np.where(is_scored, indices, -1)
            else:
                spans = ", ".join(dict.fromkeys("/".join(period) for period in periods if period))
                problems.append(
                    f"at the lead of {lead} h, every valid time of the {split} split is in a training period ({spans})"
                )
    if problems and (requested_leads or not valid_indices):
        raise InputError(f"{problems[0]}. Choose other --leads, or another --split")

    table = np.stack(list(valid_indices.values()))
    has_lead = (table >= 0).any(0)
    return Samples(split, every_hours, starts[has_lead], list(valid_indices), table[:, has_lead], excluded_count)
