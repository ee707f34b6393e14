"""Everything that can be scored against a store: trained runs, forecast files and baselines.

Starts are indices into the store's times, and leads are in hours. States are in physical units.
"""

import abc
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoweather import checkpoint, cli, data, distributed, inference, pde, sources
from nanoweather.data import InputError
from nanoweather.scoring.fields import extract_fields, find_wind_speeds
from nanoweather.scoring.results import SEASONAL_CLIMATOLOGY

BASELINES = ("persistence", "climatology", "anomaly_persistence", "extrapolation", "pde", "pde_original")
CLIMATOLOGY_CACHE_SIZE = 64  # states; enough for all 6-hourly valid times of a 14-day forecast


def read_states(store: data.Store, indices: np.ndarray, fields: list[str]) -> Tensor:
    """Return the store's states [*indices.shape, fields, H, W] on the device."""
    columns = [store.fields.index(field) for field in fields]
    return distributed.to_device(store.values[indices[..., None], columns])


class Forecaster(abc.ABC):
    """A source of forecasts on a store's grid."""

    origin = "baseline"  # or the path of the run or file
    start_requirement = ""  # completes the message "... has no start: it needs"
    member_count = 1

    def __init__(self, name: str, store: data.Store, fields: list[str]) -> None:
        self.name = name
        self.store = store
        self.fields = fields

    def get_start_mask(self) -> np.ndarray:
        """Return which of the store's times this forecaster can start from."""
        return np.ones(len(self.store.times), bool)

    def has_lead(self, lead: int) -> bool:
        """Return whether there is a forecast at `lead`."""
        return True

    def has_field(self, field: str) -> bool:
        """Return whether `field` is forecast, or can be derived from the forecast."""
        return field in self.fields or field in find_wind_speeds(self.fields)

    @abc.abstractmethod
    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor | None]:
        """Yield the members [B, N, self.fields, H, W] at each of the increasing `leads`, or None for an absent lead."""

    def forecast_fields(self, starts: np.ndarray, leads: Sequence[int], fields: list[str]) -> Iterator[Tensor | None]:
        """Like `forecast`, for the given `fields`. Those that this forecaster lacks are NaN."""
        for members in self.forecast(starts, leads):
            yield None if members is None else extract_fields(members, self.fields, fields)


# ---- Baselines


class Persistence(Forecaster):
    """The state at the start."""

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        state = read_states(self.store, starts, self.fields)
        for _ in leads:
            yield state[:, None]


class Climatology(Forecaster):
    """The climatological state at the valid time, which is also the reference of the ACC."""

    def __init__(self, store: data.Store, fields: list[str], path: str | None = None) -> None:
        """Use the store's own climatology, or the one at `path`: another store, or a file as WeatherBench 2's."""
        super().__init__("climatology", store, fields)
        source: Any = store
        if path and Path(path, "manifest.json").is_file():
            source = data.Store(path)
            check_climatology_store(store, source)
        elif path:
            source = sources.open_climatology(path, fields, (store.latitudes, store.longitudes))
            check_regridded_source(store, source, path)
        if missing := [field for field in fields if field not in source.fields]:
            raise InputError(f"--climatology {path} has no {','.join(missing)}. Choose other --fields")
        self.columns = [source.fields.index(field) for field in fields]
        if isinstance(source, data.Store):
            self.read_state = source.get_climatology
            self.description = dict(kind=source.manifest.climatology, period=source.manifest.splits["train"], path=path)
        else:
            self.read_state = functools.lru_cache(CLIMATOLOGY_CACHE_SIZE)(source.get_climatology)
            self.description = dict(kind=SEASONAL_CLIMATOLOGY, period=None, path=path)

    def has_field(self, field: str) -> bool:
        return field in self.fields  # the speed of the mean wind is not the mean wind speed

    def read_states(self, starts: np.ndarray, lead: int) -> Tensor:
        """Return the climatology [B, fields, H, W] at the valid times. One outside the store gets the start's."""
        indices = self.store.find_time_indices(self.store.times[starts] + lead * data.HOUR)
        valid_times = self.store.times[np.where(indices >= 0, indices, starts)]
        return distributed.to_device(np.stack([self.read_state(time)[self.columns] for time in valid_times]))

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        for lead in leads:
            yield self.read_states(starts, lead)[:, None]


def check_climatology_store(store: data.Store, other: data.Store) -> None:
    """Raise InputError unless the climatology of `other` has the grid, units and hours of day of `store`."""
    inference.check_grid_and_units(store, other, str(store.path), f"--climatology {other.path}")
    missing_hours = sorted(set(store.manifest.climatology_hours) - set(other.manifest.climatology_hours))
    if missing_hours:
        raise InputError(f"--climatology {other.path} has no climatology at {missing_hours[0]:02d} UTC")


def check_regridded_source(store: data.Store, source: Any, path: str) -> None:
    """Raise InputError if the units of `source` are not those of `store`, and report any regridding."""
    inference.check_grid_and_units(store, source, str(store.path), path)
    if source.regridding:
        distributed.print_rank_zero(f"{path}: {source.regridding}")


class AnomalyPersistence(Forecaster):
    """The state at the start plus the change of the climatology."""

    def __init__(self, name: str, climatology: Climatology) -> None:
        super().__init__(name, climatology.store, climatology.fields)
        self.climatology = climatology

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        anomaly = read_states(self.store, starts, self.fields) - self.climatology.read_states(starts, 0)
        for lead in leads:
            yield (anomaly + self.climatology.read_states(starts, lead))[:, None]


class Extrapolation(Forecaster):
    """Linear extrapolation from the start and the store's previous time."""

    start_requirement = "the time before the start"

    def get_start_mask(self) -> np.ndarray:
        return self.store.find_time_indices(self.store.times - self.store.step_hours * data.HOUR) >= 0

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        state = read_states(self.store, starts, self.fields)
        change = state - read_states(self.store, starts - 1, self.fields)
        for lead in leads:
            yield (state + change * (lead / self.store.step_hours))[:, None]


class SolverBaseline(Forecaster):
    """The PDE solver without a network, on the levels that have z, t, u and v."""

    def __init__(self, name: str, store: data.Store, scheme: pde.Scheme) -> None:
        fields = {data.parse_field_name(field): field for field in store.fields}
        levels = {level for _, level in fields if level and all((variable, level) in fields for variable in "ztuv")}
        solved = [
            field for (variable, level), field in fields.items() if variable in data.UPPER_AIR and level in levels
        ]
        super().__init__(name, store, solved)
        try:
            solver = pde.Solver(solved, store.latitudes.tolist(), store.longitudes.tolist(), scheme)
        except ValueError as error:
            raise InputError(f"the {name} baseline does not support {store.path}: {error}") from None
        self.solver = solver.to(distributed.get_device())

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        state = read_states(self.store, starts, self.fields)
        step_hours = self.store.step_hours
        for hours in range(step_hours, leads[-1] + 1, step_hours):
            state = self.solver(state, 3600 * step_hours)
            if hours in leads:
                yield state[:, None]


def create_baseline(name: str, climatology: Climatology) -> Forecaster:
    """Return the baseline `name`, for the store and fields of `climatology`."""
    store = climatology.store
    match name:
        case "persistence":
            return Persistence(name, store, climatology.fields)
        case "climatology":
            return climatology
        case "anomaly_persistence":
            return AnomalyPersistence(name, climatology)
        case "extrapolation":
            return Extrapolation(name, store, climatology.fields)
        case "pde":
            return SolverBaseline(name, store, pde.Scheme())
        case "pde_original":
            return SolverBaseline(name, store, pde.ORIGINAL)
    raise InputError(f"there is no baseline {name}. {cli.suggest_name(name, BASELINES)}")


# ---- Runs and files


class TrainedRun(Forecaster):
    """A trained model. With `member_count`, a stochastic one forecasts an ensemble; without it, it gets zero noise."""

    def __init__(
        self,
        name: str,
        store: data.Store,
        model: inference.TrainedModel,
        batch_size: int,
        member_count: int | None = None,
        seed: int = 0,
    ) -> None:
        """The model is called with at most `batch_size` rows, where a row is one member of one start."""
        super().__init__(name, store, model.fields)
        checkpoint.check_store(model.saved, store)
        inference.check_grid_and_units(model, store, name, str(store.path))
        if missing := [field for field in model.fields if field not in store.fields]:
            raise InputError(f"{name} needs {','.join(missing)}, which {store.path} does not have. Use another --data")
        self.model = model
        self.origin = str(model.path)
        self.frames = model.frames
        self.batch_size = batch_size
        self.seed = seed
        self.has_noise = bool(member_count and model.is_stochastic)
        if member_count and self.has_noise:
            self.member_count = member_count
        self.start_requirement = f"{model.min_frames} consecutive times, {model.step_hours} h apart"

    def find_history_indices(self, starts: np.ndarray) -> np.ndarray:
        """Return the store indices [B, frames] of the inputs, or -1 where a time is absent."""
        offsets = np.arange(1 - self.frames, 1) * self.model.step_hours * data.HOUR
        return self.store.find_time_indices(self.store.times[starts, None] + offsets)

    def get_start_mask(self) -> np.ndarray:
        return (self.find_history_indices(np.arange(len(self.store.times))) >= 0).all(1)

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor]:
        # The CRPS needs all members at one lead, so the rollouts of all batches of members advance together.
        row_starts = np.repeat(starts, self.member_count)
        row_members = np.tile(np.arange(self.member_count), len(starts))
        rollouts = []
        for first_row in range(0, len(row_starts), self.batch_size):
            rows = slice(first_row, first_row + self.batch_size)
            history = read_states(self.store, self.find_history_indices(row_starts[rows]), self.fields)
            members = row_members[rows] if self.has_noise else None
            start_times = self.store.times[row_starts[rows]]
            rollouts.append(self.model(history, start_times, leads, members=members, seed=self.seed))
        for states in zip(*rollouts, strict=True):
            yield torch.cat(states).unflatten(0, (len(starts), self.member_count))

    @torch.no_grad()
    def compute_diagnostics(self, starts: np.ndarray) -> dict[str, list[Any]]:
        """Return the panels of the model file's `diagnostics`, as [values, *labels], averaged over `starts`."""
        if not hasattr(self.model.module, "diagnostics"):
            return {}
        results = []
        for start in starts[:, None]:
            history = read_states(self.store, self.find_history_indices(start), self.fields)
            history, keywords = self.model.prepare_inputs(history, self.store.times[start], 1)
            results.append(self.model.module.diagnostics(self.model.model, history, **keywords))
        return {
            title: [torch.stack([result[title][0] for result in results]).mean(0).tolist(), *labels]
            for title, (_, *labels) in results[0].items()
        }


class ForecastFile(Forecaster):
    """Forecasts that any program wrote. Of an ensemble, the first `max_members` members are used."""

    start_requirement = "a start time that is also one of the store's times"

    def __init__(
        self,
        name: str,
        store: data.Store,
        path: str,
        fields: list[str],
        leads: Sequence[int] | None = None,
        max_members: int | None = None,
    ) -> None:
        self.source = sources.open_forecast(path, fields, (store.latitudes, store.longitudes), leads)
        check_regridded_source(store, self.source, path)
        for note in self.source.notes:
            distributed.print_rank_zero(f"{path}: {note}")
        super().__init__(name, store, list(self.source.fields))
        self.origin = path
        self.is_ensemble = self.source.member_count is not None
        available_members = self.source.member_count or 1
        self.member_count = min(available_members, max_members or available_members)

    def get_start_mask(self) -> np.ndarray:
        return np.isin(self.store.times, self.source.starts)

    def has_lead(self, lead: int) -> bool:
        return lead in self.source.leads

    def forecast(self, starts: np.ndarray, leads: Sequence[int]) -> Iterator[Tensor | None]:
        indices = data.find_time_indices(self.source.starts, self.store.times[starts])
        for lead in leads:
            if not self.has_lead(lead):
                yield None
                continue
            values = self.source.read(indices, lead)
            members = values[:, : self.member_count] if self.is_ensemble else values[:, None]
            yield distributed.to_device(members)


def assign_names(paths: Sequence[str]) -> list[str]:
    """Name each run or file by the shortest suffix of its path that distinguishes them all."""
    reserved = {*BASELINES, "truth"}
    components = []
    for path in paths:
        parts = (Path(path) if "://" in path else Path(path).resolve()).parts
        if parts[-1].endswith(".pt"):  # best.pt alone does not identify a run
            parts = (*parts[:-2], f"{parts[-2]}/{parts[-1]}")
        components.append(parts)
    for depth in range(1, max(map(len, components), default=1) + 1):
        names = ["/".join(parts[-depth:]) for parts in components]
        if len(set(names) - reserved) == len(names):
            return names
    raise InputError(f"a run or forecast file is named twice in {', '.join(paths)}. Name each once")
