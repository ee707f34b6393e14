"""The field table, the prepared store, and the sample windows that training and scoring read. Needs only NumPy.

A store is a directory. Arrays are float32 in physical units, with latitude and longitude increasing:
    manifest.json           the attributes of `Manifest`
    values.npy              [times, M, H, W], memory-mapped, so that all ranks and threads share its pages
    static.npy              [2, H, W], land-sea mask and orography in metres; zero where the source had none
    climatology.npy         [366 or 1, hours of day or 1, M, H, W], from the training split
    time_mean.npy           [M, H, W], the mean over the training times
    surface_pressure.npy    [times, H, W] in Pa, if the source had it
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

FORMAT_VERSION = 1
LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa
UPPER_AIR = {"z": "m2 s-2", "t": "K", "q": "kg kg-1", "u": "m s-1", "v": "m s-1"}
SURFACE = {"t2m": "K", "u10": "m s-1", "v10": "m s-1", "msl": "Pa"}
UNITS = UPPER_AIR | SURFACE
UPPER_AIR_FIELDS = tuple(f"{variable}{level}" for variable in UPPER_AIR for level in LEVELS)
FIELDS = (*UPPER_AIR_FIELDS, *SURFACE)
LONG_NAMES = {  # WeatherBench 2's
    "z": "geopotential",
    "t": "temperature",
    "q": "specific_humidity",
    "u": "u_component_of_wind",
    "v": "v_component_of_wind",
    "t2m": "2m_temperature",
    "u10": "10m_u_component_of_wind",
    "v10": "10m_v_component_of_wind",
    "msl": "mean_sea_level_pressure",
    "sp": "surface_pressure",
}
ALIASES = {long_name: name for name, long_name in LONG_NAMES.items()}
ALIASES |= {"2t": "t2m", "10u": "u10", "10v": "v10", "u10m": "u10", "v10m": "v10", "mslp": "msl"}
SPLITS = ("train", "val", "test")
HOUR = np.timedelta64(3600, "s")
MAX_STEP_HOURS = 366 * 24
MAX_MANIFEST_BYTES = 64 * 2**20

type Splits = dict[str, list[str] | None]  # the first and last time of each of SPLITS; None if it is empty


class InputError(Exception):
    """Invalid user input. The message names the cause and the remedy."""


# ---- Fields and grids


def parse_field_name(field: str) -> tuple[str, int]:
    """Return ("z", 500) for "z500". A surface field, such as "u10", has level 0; wind at 10 hPa is "u10hPa"."""
    match = None if field in SURFACE else re.fullmatch(r"(.*\D)(\d+)(?:hPa)?", field)
    return (match[1], int(match[2])) if match else (field, 0)


def parse_field_selection(names: str | Sequence[str]) -> list[str]:
    """Return the field or variable names in "Z500, 2t" or ["Z500", "2t"], in lower case and with ALIASES resolved."""
    text = names if isinstance(names, str) else " ".join(names)
    return [ALIASES.get(name, name) for name in text.lower().replace(",", " ").split()]


def match_fields(name: str, fields: Sequence[str]) -> list[str]:
    """Return the `fields` that one lower-case name selects: "t500" selects itself, and "t" all its levels."""
    return [field for field in fields if name in (field.lower(), parse_field_name(field)[0].lower())]


def select_fields(names: str | Sequence[str] | None, fields: Sequence[str], owner: str) -> list[str]:
    """Return the `fields` of `owner` that `names` select, in the order of `fields`. None selects all."""
    matches = {name: match_fields(name, fields) for name in parse_field_selection(names or ())}
    if unknown := [name for name in matches if not matches[name]]:
        raise InputError(f"{owner} has no {','.join(unknown)}. Choose --fields from {','.join(fields)}")
    selected = set().union(*matches.values())
    return [field for field in fields if field in selected or not matches]


def compute_area_weights(latitudes: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the cell area of each row, with mean 1. Edge rows extend half a cell outwards, but not past a pole."""
    centers = np.radians(np.asarray(latitudes, np.float64))
    if len(centers) == 1:
        return np.ones(1)
    padded = np.pad(centers, 1, "reflect", reflect_type="odd")
    edges = np.clip((padded[1:] + padded[:-1]) / 2, -np.pi / 2, np.pi / 2)
    area = np.abs(np.diff(np.sin(edges)))
    return area / area.mean()


def is_periodic(longitudes: Sequence[float] | np.ndarray) -> bool:
    """Return whether evenly spaced `longitudes` circle the globe, so that the last column neighbors the first."""
    step = abs(longitudes[-1] - longitudes[0]) / max(len(longitudes) - 1, 1)
    return bool(abs(len(longitudes) * step - 360) < step / 2)


# ---- Times


def get_day_of_year(times: np.ndarray) -> np.ndarray:
    """Return the day of the year, counted from 0 on 1 January."""
    return (times.astype("M8[D]") - times.astype("M8[Y]")).astype(int)


def get_hour_of_day(times: np.ndarray) -> np.ndarray:
    """Return the UTC hour, 0 to 23."""
    return (times - times.astype("M8[D]")) // HOUR


def encode_calendar(times: np.ndarray) -> np.ndarray:
    """Return the month (1 to 12) and the UTC hour, on a new last axis."""
    months = times.astype("M8[M]").astype(int) % 12 + 1
    return np.stack([months, get_hour_of_day(times)], -1).astype(np.float32)


def is_in_period(times: np.ndarray, period: Sequence[str] | None) -> np.ndarray:
    """Return which `times` lie in the closed interval `period`. None is the empty period."""
    if period is None:
        return np.zeros(times.shape, bool)
    return (times >= np.datetime64(period[0])) & (times <= np.datetime64(period[1]))


def find_time_indices(times: np.ndarray, requested: np.ndarray) -> np.ndarray:
    """Return the index of each `requested` time in the increasing `times`, or -1 where it is absent."""
    indices = np.searchsorted(times, requested).clip(max=len(times) - 1)
    return np.where(times[indices] == requested, indices, -1)


def expand_time_ranges(ranges: Sequence[Sequence[str]], step_hours: int) -> np.ndarray:
    """Return the times, `step_hours` apart, from the first to the last time of each of `ranges`."""
    step = step_hours * HOUR
    return np.concatenate([np.arange(first, last + step, step) for first, last in np.array(ranges, "M8[s]")])


# ---- The store


@dataclass(frozen=True)
class StoreDescription:
    """The keys of manifest.json that are known before the values are written."""

    fields: list[str]
    units: list[str]
    latitudes: list[float]
    longitudes: list[float]
    step_hours: int
    splits: Splits
    static: list[str]  # the static fields that the source had
    synthetic: bool
    source: list[str]


@dataclass(frozen=True)
class Manifest(StoreDescription):
    """The contents of manifest.json."""

    format_version: int
    times: list[list[str]]  # the first and last time of each contiguous range
    mean: list[float]  # per field, over the training split
    std: list[float]
    change_std: list[float]  # standard deviation of the change over step_hours
    climatology: str  # "day of year and hour", "mean by hour of day" or "mean"
    climatology_hours: list[int]
    surface_pressure: bool


def require(condition: bool | np.bool_, message: str) -> None:
    """Raise ValueError(message) unless `condition` holds."""
    if not condition:
        raise ValueError(message)


def is_list_of(value: object, *item_types: type) -> bool:
    """Return whether `value` is a list whose items each have one of `item_types`."""
    return isinstance(value, list) and all(type(item) in item_types for item in value)


def parse_manifest_period(period: list[str], key: str) -> np.ndarray:
    """Return the [first, last] times of the manifest's `key` as datetime64[s]."""
    message = f"{key} must be a first and a last time, such as 2020-01-31T18:00:00, got {str(period)[:80]}"
    try:
        first, last = map(datetime.fromisoformat, period)
        require(first.tzinfo is None and last.tzinfo is None and first <= last, message)
        times = np.array(period, "M8[s]")
        require(times.tolist() == [first, last], message)  # NumPy reads 20200131 as a year
    except ValueError, TypeError:
        raise ValueError(message) from None
    return times


def check_manifest(manifest: Manifest) -> None:
    """Raise ValueError, naming the key, unless every key has the right type and length and the periods are disjoint."""
    for key in "fields", "units", "static", "source":
        require(is_list_of(getattr(manifest, key), str), f"{key} must be a list of strings")
    for key in "latitudes", "longitudes", "mean", "std", "change_std", "climatology_hours":
        values = getattr(manifest, key)
        is_valid = is_list_of(values, int, float) and len(values) > 0 and all(map(math.isfinite, values))
        require(is_valid, f"{key} must be a list of finite numbers")
    for key in "synthetic", "surface_pressure":
        require(isinstance(getattr(manifest, key), bool), f"{key} must be true or false")
    field_count = len(set(manifest.fields))
    for key in "fields", "units", "mean", "std", "change_std":
        length = len(getattr(manifest, key))
        require(length == field_count, f"{key} has {length} items for {field_count} distinct fields")
    require(min(manifest.std + manifest.change_std) > 0, "std and change_std must be positive")
    require(max(map(abs, manifest.latitudes)) <= 90.01, "latitudes must be from -90 to 90")
    is_valid_step = type(manifest.step_hours) is int and 1 <= manifest.step_hours <= MAX_STEP_HOURS
    require(is_valid_step, f"step_hours must be a whole number from 1 to {MAX_STEP_HOURS}")

    require(is_list_of(manifest.times, list) and len(manifest.times) > 0, "times must be a list of ranges")
    ranges = np.array([parse_manifest_period(period, "each range in times") for period in manifest.times])
    require((ranges[1:, 0] > ranges[:-1, 1]).all(), "the ranges in times must increase and must not overlap")
    offsets = (ranges - ranges[0, 0]).astype(int)
    require(not (offsets % (3600 * manifest.step_hours)).any(), "times must be multiples of step_hours apart")

    has_all_splits = isinstance(manifest.splits, dict) and set(manifest.splits) == set(SPLITS)
    require(has_all_splits and manifest.splits["train"] is not None, "splits must have train, val and test")
    periods = {name: period for name, period in manifest.splits.items() if period is not None}
    ordered = sorted((*parse_manifest_period(period, f"splits.{name}"), name) for name, period in periods.items())
    for (_, earlier_end, earlier), (later_start, _, later) in pairwise(ordered):
        require(earlier_end < later_start, f"the {earlier} and {later} splits overlap from {later_start}")


def read_manifest(path: Path) -> Manifest:
    """Read and check manifest.json. Raise ValueError if it is invalid."""
    require(path.stat().st_size <= MAX_MANIFEST_BYTES, f"{path.name} is larger than {MAX_MANIFEST_BYTES} bytes")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{path.name} is nested too deeply") from None
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{path.name} has no valid format_version")
    if version > FORMAT_VERSION:
        raise InputError(f"{path.parent} has format version {version}. Upgrade nanoweather to read it")
    keys = set(Manifest.__dataclass_fields__)
    require(keys <= set(contents), f"{path.name} lacks the key {', '.join(sorted(keys - set(contents)))}")
    require(keys >= set(contents), f"{path.name} has the unknown key {min(set(contents) - keys, default='')[:80]}")
    manifest = Manifest(**contents)
    check_manifest(manifest)
    return manifest


class Store:
    """A prepared store, opened read-only. Its arrays are memory-mapped."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not (self.path / "manifest.json").is_file():
            raise InputError(f"{path} is not a prepared store. Create one with prepare.py SOURCE --out STORE")
        try:
            self.manifest = manifest = read_manifest(self.path / "manifest.json")
            self.fields = manifest.fields
            self.units = manifest.units
            self.step_hours = manifest.step_hours
            self.synthetic = manifest.synthetic
            self.latitudes = np.array(manifest.latitudes)
            self.longitudes = np.array(manifest.longitudes)
            self.mean = np.array(manifest.mean)
            self.std = np.array(manifest.std)

            grid_shape = (len(self.latitudes), len(self.longitudes))
            state_shape = (len(self.fields), *grid_shape)
            range_lengths = np.diff(np.array(manifest.times, "M8[s]")) // (self.step_hours * HOUR) + 1
            time_count = int(range_lengths.sum())
            self.values = self.map_array("values", (time_count, *state_shape))
            self.times = expand_time_ranges(manifest.times, self.step_hours)  # now known to be no longer than values
            hours = np.unique(get_hour_of_day(self.times)).tolist()
            require(manifest.climatology_hours == hours, f"climatology_hours must be the times' hours, {hours}")
            shapes = {"day of year and hour": (366, len(hours)), "mean by hour of day": (1, len(hours)), "mean": (1, 1)}
            require(manifest.climatology in list(shapes), f"climatology must be one of {list(shapes)}")
            self.climatology = self.map_array("climatology", (*shapes[manifest.climatology], *state_shape))
            self.static = self.map_array("static", (2, *grid_shape))
            self.time_mean = self.map_array("time_mean", state_shape)
            pressure_shape = (time_count, *grid_shape)
            self.surface_pressure = (
                self.map_array("surface_pressure", pressure_shape) if manifest.surface_pressure else None
            )
        except PermissionError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        except (FileNotFoundError, ValueError, OverflowError) as error:
            raise InputError(f"the store {path} is damaged ({error}). Copy or prepare it again") from None

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the manifest and of a sample of the values. It does not depend on the path or on `source`."""
        digest = hashlib.sha256(json.dumps(asdict(self.manifest) | {"source": None}, sort_keys=True).encode())
        for array in self.values, self.static:
            digest.update(array.flat[np.linspace(0, array.size - 1, 256, dtype=np.int64)].tobytes())
        return digest.hexdigest()

    def map_array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Memory-map NAME.npy. Raise ValueError unless it is float32 and has `shape`."""
        try:
            array = np.lib.format.open_memmap(self.path / f"{name}.npy", "r")
        except ValueError as error:
            raise ValueError(f"{name}.npy is incomplete or not a NumPy array: {error}") from None
        require(array.shape == shape, f"{name}.npy has the shape {array.shape}, and the manifest gives {shape}")
        require(array.dtype == np.float32, f"{name}.npy has the dtype {array.dtype}, not float32")
        return np.asarray(array)

    def get_split_mask(self, split: str) -> np.ndarray:
        """Return which times belong to `split`: one of SPLITS, or "all"."""
        if split == "all":
            return np.ones(len(self.times), bool)
        return is_in_period(self.times, self.manifest.splits[split])

    def find_time_indices(self, times: np.ndarray) -> np.ndarray:
        """Return the index of each of `times` in the store, or -1 where it is absent."""
        return find_time_indices(self.times, times)

    def get_climatology(self, time: np.datetime64) -> np.ndarray:
        """Return the climatological state [M, H, W] at one of the store's times."""
        day_count, hour_count = self.climatology.shape[:2]
        day = get_day_of_year(np.asarray(time)) if day_count > 1 else 0
        hour = self.manifest.climatology_hours.index(int(get_hour_of_day(np.asarray(time)))) if hour_count > 1 else 0
        return self.climatology[day, hour]

    def standardize_static(self) -> np.ndarray:
        """Return the static fields with mean 0 and standard deviation 1. A constant field becomes zero."""
        static = self.static.astype(np.float64)
        std = static.std((1, 2), keepdims=True)
        anomaly = static - static.mean((1, 2), keepdims=True)
        return (anomaly / np.where(std > 1e-6, std, np.inf)).astype(np.float32)


class Windows:
    """Every sequence of `frames` inputs and then `leads` targets, `step_hours` apart, with no missing time.

    The targets lie in `split`. In the training split the inputs do too; in other splits they may precede it.
    Indexing with a list of window indices returns a batch in physical units.
    """

    def __init__(self, store: Store, split: str, frames: int, leads: int, step_hours: int) -> None:
        self.store = store
        self.frames = frames
        in_split = store.get_split_mask(split)
        offsets = np.arange(-frames, leads) * step_hours * HOUR
        index = store.find_time_indices(store.times[in_split, None] + offsets)
        first_in_split = 0 if split == "train" else frames
        is_usable = (index >= 0).all(1) & in_split[index[:, first_in_split:]].all(1)
        self.index = index[is_usable]  # [windows, frames + leads], indices into store.times

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, window_indices: Sequence[int]) -> dict[str, np.ndarray]:
        store = self.store
        history, targets = np.split(self.index[window_indices], [self.frames], 1)
        batch = dict(history=store.values[history], targets=store.values[targets])
        if store.surface_pressure is not None:
            batch["surface_pressure"] = store.surface_pressure[targets]
        return batch | dict(calendar=encode_calendar(store.times[targets]))
