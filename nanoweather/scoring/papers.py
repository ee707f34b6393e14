"""The fields and leads of each paper's tables and figures, and the numbers that the papers publish.

published/ holds the tables as printed: the VeinCast paper's Tables 2, 7 and 8 (veincast_scores.csv) and 3 and 4
(veincast_ablations.csv), and the hybrid paper's Tables 1, 2 and 4 (hybrids.csv).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Paper:
    """Defaults of a report. An empty attribute leaves the general default."""

    scored_leads: tuple[int, ...] = ()
    table_leads: tuple[int, ...] = ()
    score_tables: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the fields of each table, by name
    percent_tables: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the leads of each table, by name
    percent_fields: tuple[str, ...] = ()
    curve_fields: tuple[str, ...] = ()
    map_fields: tuple[str, ...] = ()
    map_leads: tuple[int, ...] = ()
    has_wind_speed: bool = False
    caveats: tuple[str, ...] = ()  # on comparing the published numbers with a user's


PAPERS = dict(
    veincast=Paper(
        table_leads=(72, 120, 168, 240, 336),
        score_tables={
            "veincast-table-2": ("t2m", "u10", "v10", "q500", "t850", "z700"),
            "veincast-table-7": ("msl", "z300", "t300", "q300", "u300", "v300", "z500", "t500", "u500", "v500"),
            "veincast-table-8": ("z850", "q850", "u850", "v850"),
        },
        map_fields=("msl", "t2m", "u10", "v10", *(f"{name}{level}" for level in (500, 850) for name in "ztquv")),
        map_leads=(72,),
        caveats=(
            "Published numbers are the VeinCast paper's, on global 1.5-degree ERA5 for 2020, and are not ranked.",
            "Its authors' code subtracts one number per field for the ACC, so the contrast between equator and pole "
            "counts as skill: the published ACC is higher than, and not comparable with, an anomaly correlation.",
            "Its baselines were retrained by its authors: they are not the released models that WeatherBench 2 scores.",
            "Its q500, which is evidently in g/kg, is converted to kg/kg. Its averages are over 69 fields and over "
            "leads that it does not list.",
        ),
    ),
    hybrids=Paper(
        scored_leads=tuple(range(1, 61)),
        table_leads=(1, 3, 6, 12, 24, 60),
        percent_tables={"hybrids-table-1": (1, 3), "hybrids-table-2": (6, 12), "hybrids-table-4": (24, 60)},
        percent_fields=("z150", "t150", "u500", "q1000"),
        curve_fields=("q850", "u700", "v50", "t500"),
        map_fields=("u150", "q1000"),
        map_leads=(6, 12),
        has_wind_speed=True,
        caveats=(
            "Published rows are the hybrid paper's, as printed, on WeatherBench's South Pacific region for 2004; "
            "their percentages refer to the best published model. Its authors trained all eight models.",
            "Its q1000 cannot be in kg/kg as labeled, so compare only the percentages of that field. It does not "
            "define its scaled average.",
        ),
    ),
)


def read_published_table(file_name: str, **options: Any) -> pd.DataFrame:
    """Read one file of published/."""
    with resources.files("nanoweather.scoring").joinpath("published", file_name).open("rb") as file:
        return pd.read_csv(file, **options)


def read_veincast_scores() -> pd.DataFrame:
    """Return Tables 2, 7 and 8 in SI units, with the index (model, field, lead_hours) and the columns rmse and acc."""
    table = read_published_table("veincast_scores.csv", index_col=["field", "lead_hours"])
    table.columns = pd.MultiIndex.from_tuples([name.split() for name in table.columns], names=["model", None])
    scores = table.stack("model").reorder_levels(["model", "field", "lead_hours"])
    scores.loc[scores.index.get_level_values("field") == "q500", "rmse"] /= 1000
    return scores


def read_veincast_ablations() -> pd.DataFrame:
    """Return Tables 3 and 4, indexed by model: nrmse and acc over all leads, then from 168 h."""
    return read_published_table("veincast_ablations.csv", index_col="model").drop(columns="table")


def read_hybrid_scores() -> pd.DataFrame:
    """Return Tables 1, 2 and 4 as text, indexed by (model, lead_hours): the best RMSE, or a percentage above it."""
    table = read_published_table("hybrids.csv", dtype=str)
    return table.astype(dict(lead_hours=int)).set_index(["model", "lead_hours"])
