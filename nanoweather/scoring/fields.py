"""The fields that are scored and displayed: the store's, and the wind speeds derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nanoweather import data

HEADLINE_FIELDS = ("z500", "t850", "msl", "t2m", "u500", "q700")
MAX_STD_TIMES = 256  # training times from which a wind speed's standard deviation is estimated


def select_headline_fields(fields: Sequence[str]) -> list[str]:
    """Return up to four fields to display by default: HEADLINE_FIELDS, then the last level of each other variable."""
    headline = [field for field in HEADLINE_FIELDS if field in fields]
    headline_variables = {data.parse_field_name(field)[0] for field in headline}
    last_levels = {data.parse_field_name(field)[0]: field for field in fields}
    others = [field for variable, field in last_levels.items() if variable not in headline_variables]
    return [*headline, *others][:4]


def find_wind_speeds(fields: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return the wind speeds that can be derived from `fields`, with their components: {"ws500": ("u500", "v500")}."""
    suffixes = [field[1:] for field in fields if data.parse_field_name(field)[0] in ("u", "u10")]
    return {
        f"ws{suffix}": (f"u{suffix}", f"v{suffix}")
        for suffix in suffixes
        if f"v{suffix}" in fields and f"ws{suffix}" not in fields
    }


def extract_fields(state: Tensor, available: list[str], requested: list[str]) -> Tensor:
    """Map a state [..., available, H, W] to [..., requested, H, W]. A field that cannot be derived is NaN."""
    if available == requested:
        return state
    planes = dict(zip(available, state.unbind(-3), strict=True))
    for field, (u, v) in find_wind_speeds(available).items():
        if field in requested:
            planes[field] = torch.hypot(planes[u], planes[v])
    missing = torch.full_like(state[..., 0, :, :], torch.nan)
    return torch.stack([planes.get(field, missing) for field in requested], -3)


@dataclass(frozen=True)
class ScoredFields:
    """A selection of a store's fields and wind speeds."""

    store: data.Store
    names: list[str]

    @property
    def wind_speeds(self) -> dict[str, tuple[str, str]]:
        """The derived fields among `names`, with their components."""
        return {field: pair for field, pair in find_wind_speeds(self.store.fields).items() if field in self.names}

    @property
    def inputs(self) -> list[str]:
        """The store's fields that must be read to compute `names`."""
        required = set(self.names).union(*self.wind_speeds.values())
        return [field for field in self.store.fields if field in required]

    @property
    def units(self) -> list[str]:
        """The units of each field. A wind speed has those of its components."""
        units = dict(zip(self.store.fields, self.store.units, strict=True))
        units |= {field: units[u] for field, (u, _) in self.wind_speeds.items()}
        return [units[field] for field in self.names]

    def compute_std(self) -> np.ndarray:
        """Return the standard deviation [M] over the training split. A wind speed's is estimated from a sample."""
        store = self.store
        std = dict(zip(store.fields, store.std, strict=True))
        indices = np.flatnonzero(store.get_split_mask("train"))
        sample = np.sort(np.random.default_rng(0).permutation(indices)[:MAX_STD_TIMES])
        for field, pair in self.wind_speeds.items():
            u, v = (store.values[sample, store.fields.index(component)] for component in pair)
            std[field] = np.hypot(u, v).std(dtype=np.float64)
        return np.array([std[field] for field in self.names])
