"""The results of one evaluation, and the directory that stores them.

record.json lists, under `files`, every file that evaluate.py or plots.py wrote to the directory. Only those files are
ever replaced or removed.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from nanoweather import filesystem
from nanoweather.data import InputError
from nanoweather.scoring.table_formats import format_csv_rows, unescape_csv

DEFAULT_BASELINES = ("persistence", "climatology")
SEASONAL_CLIMATOLOGY = "day of year and hour"  # the value of Manifest.climatology that has an annual cycle
DATA_FILES = ("record.json", "scores.csv", "comparisons.csv", "spectra.nc", "rank_histograms.nc", "example.nc")
OUTPUT_FILE_PATTERN = r"(tables/)?[\w%.~-]+\.(csv|json|md|nc|png|tex)"
# What was written before record.json had `files`.
UNLISTED_FILE_PATTERN = (
    r"record\.json|(scores|comparisons)\.csv|(spectra|example)\.nc|(skill|scorecard|spectra|maps|diagnostics-\d+)\.png"
)


@dataclass(frozen=True)
class Results:
    """The contents of DATA_FILES. docs/evaluation.md describes them."""

    scores: pd.DataFrame
    comparisons: pd.DataFrame
    spectra: xr.Dataset
    rank_histograms: xr.Dataset | None
    example: xr.Dataset | None
    record: dict[str, Any]

    @cached_property
    def models(self) -> list[str]:
        """All forecasters: runs, files, then baselines."""
        return list(self.scores.model.unique())

    @cached_property
    def units(self) -> dict[str, str]:
        """The units of each scored field, in the order of the store."""
        units = dict(zip(self.scores.field, self.scores.units, strict=True))
        return {field: units[field] for field in self.spectra.field.values.tolist() if field in units}

    @cached_property
    def leads(self) -> list[int]:
        """All scored leads, in hours."""
        return sorted(self.scores.lead_hours.unique().tolist())

    @cached_property
    def indexed_scores(self) -> pd.DataFrame:
        """`scores`, indexed by (model, field, lead_hours)."""
        return self.scores.set_index(["model", "field", "lead_hours"])

    @property
    def acc_column(self) -> str:
        """The anomaly correlation to display: acc needs a seasonal climatology."""
        return "acc" if self.record["climatology"]["kind"] == SEASONAL_CLIMATOLOGY else "acc_time_mean"

    @property
    def acc_label(self) -> str:
        """The heading of `acc_column`."""
        return "ACC" if self.acc_column == "acc" else self.acc_column

    def is_baseline(self, model: str) -> bool:
        """Return whether `model` is neither a run nor a forecast file."""
        return self.record["models"][model] == "baseline"

    def compare_with(self, reference: str) -> pd.DataFrame:
        """Return each other model's RMSE minus that of `reference`, in percent of the latter.

        The index is (model, field, lead_hours). The columns are `change` and the `half_width` of its 95% interval.
        """
        pairs = self.comparisons
        forward = pairs[pairs.reference == reference]
        backward = pairs[pairs.model == reference]
        backward = backward.assign(model=backward.reference, rmse_difference=-backward.rmse_difference)
        reference_rmse = self.scores.loc[self.scores.model == reference, ["field", "lead_hours", "rmse"]]
        rows = pd.concat([forward, backward]).merge(reference_rmse).set_index(["model", "field", "lead_hours"])
        differences = pd.DataFrame(dict(change=rows.rmse_difference, half_width=(rows.high - rows.low) / 2))
        return 100 * differences.div(rows.rmse, axis=0)


# ---- The directory


def list_written_files(directory: Path) -> list[str]:
    """Return the files in `directory` that an evaluation or its report wrote, as relative paths."""
    try:
        record = json.loads((directory / "record.json").read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError, RecursionError:
        return []
    if not isinstance(record, dict) or not {"definitions", "models", "starts"} <= record.keys():
        return []
    if not isinstance(record.get("files"), list):
        return [path.name for path in directory.iterdir() if re.fullmatch(UNLISTED_FILE_PATTERN, path.name)]
    return [name for name in map(str, record["files"]) if re.fullmatch(OUTPUT_FILE_PATTERN, name)]


def check_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise InputError if one of `names` exists in `directory` and was written by someone else."""
    written = list_written_files(directory)
    for name in names:
        if name not in written and (directory / name).exists():
            raise InputError(f"{directory / name} was not written by evaluate.py. Move it, or choose another --out")


def prepare_directory(directory: Path) -> None:
    """Create `directory`. Refuse before scoring if the results would replace someone else's files."""
    directory.mkdir(parents=True, exist_ok=True)
    check_replaceable(directory, [*DATA_FILES, "report.md", "report.tex"])


def replace_files(directory: Path, record: dict[str, Any], names: list[str], kept: Iterable[str] = ()) -> None:
    """Remove the files of the previous evaluation, except `kept`, and write record.json, which announces `names`."""
    check_replaceable(directory, names)
    files = list(names)
    for name in list_written_files(directory):
        if name in kept:
            files.append(name)
        elif name != "record.json":
            (directory / name).unlink(missing_ok=True)
    write_text(directory / "record.json", json.dumps(record | dict(files=files), indent=1))


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically."""
    with filesystem.atomic_write(path) as file:
        file.write(text.encode())


def write_results(directory: Path, results: Results) -> None:
    """Write DATA_FILES, and remove everything that a previous evaluation wrote."""
    tables = {"scores.csv": results.scores, "comparisons.csv": results.comparisons}
    optional = {"rank_histograms.nc": results.rank_histograms, "example.nc": results.example}
    datasets = {"spectra.nc": results.spectra} | {name: item for name, item in optional.items() if item is not None}
    replace_files(directory, results.record, ["record.json", *tables, *datasets])
    for name, table in tables.items():
        write_text(directory / name, format_csv_rows([table.columns, *table.itertuples(index=False)]))
    for name, dataset in datasets.items():
        with filesystem.atomic_write(directory / name) as file:
            file.write(dataset.to_netcdf(engine="netcdf4"))


def read_results(directory: Path) -> Results:
    """Read what `write_results` wrote."""
    written = list_written_files(directory)
    if not written:
        raise InputError(f"{directory} has no record.json that evaluate.py wrote")
    converters = dict.fromkeys(("model", "reference", "field", "units"), unescape_csv)
    try:
        record = json.loads((directory / "record.json").read_bytes())
        scores = pd.read_csv(directory / "scores.csv", converters=converters)
        comparisons = pd.read_csv(directory / "comparisons.csv", converters=converters)
        datasets = {
            name: xr.load_dataset(directory / name, engine="netcdf4") for name in written if name.endswith(".nc")
        }
        if "persistence" not in set(scores.model) or scores.synthetic.dtype != bool:
            raise ValueError("scores.csv is incomplete")
        if len(comparisons) and comparisons.synthetic.dtype != bool:
            raise ValueError("comparisons.csv is incomplete")
        if record["climatology"]["kind"] != SEASONAL_CLIMATOLOGY:
            scores["acc"] = np.nan
        example = datasets.get("example.nc")
        if example is not None and "field" in example.attrs:  # it holds one field at one lead
            axes = {name: [example.attrs[name]] for name in ("lead_hours", "field")}
            example["state"] = example.state.expand_dims(axes, axis=(1, 2))
        return Results(scores, comparisons, datasets["spectra.nc"], datasets.get("rank_histograms.nc"), example, record)
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(f"the scores in {directory} are damaged ({error}). Run evaluate.py again") from None
