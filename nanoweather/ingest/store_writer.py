"""Completing a store, and moving it to its path so that no incomplete store can ever be opened."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nanoweather import data, filesystem
from nanoweather.ingest import statistics

PROGRESS_FILE = "progress.json"
STORE_FILES = {"manifest.json", PROGRESS_FILE} | {
    f"{name}.npy" for name in ("values", "static", "climatology", "time_mean", "surface_pressure")
}


def split_chronologically(times: np.ndarray) -> data.Splits:
    """Return 80% of `times` for training, then 10% each for validation and testing. Training gets at least two."""
    holdout_count = min(max(round(len(times) / 10), 1), (len(times) - 2) // 2)
    parts = np.split(times, [len(times) - 2 * holdout_count, len(times) - holdout_count])
    periods = [[str(part[0]), str(part[-1])] if len(part) else None for part in parts]
    return dict(zip(data.SPLITS, periods, strict=True))


def list_time_ranges(times: np.ndarray, step_hours: int) -> list[list[str]]:
    """Return the first and last time of each contiguous range: the inverse of data.expand_time_ranges."""
    ranges = np.split(times, np.flatnonzero(np.diff(times) != step_hours * data.HOUR) + 1)
    return [[str(time_range[0]), str(time_range[-1])] for time_range in ranges]


def commit_json(path: Path, record: Any) -> None:
    """Flush the arrays in the directory of `path` to the disk, then write the dataclass `record` atomically."""
    for array_path in path.parent.glob("*.npy"):
        filesystem.sync_file(array_path)
    with filesystem.atomic_write(path) as file:
        file.write(json.dumps(asdict(record), indent=1).encode())


def finalize_store(directory: Path, times: np.ndarray, description: data.StoreDescription, workers: int = 1) -> None:
    """Make a store of a directory that holds values.npy and static.npy. The manifest is written last."""
    step_hours = description.step_hours
    computed = statistics.compute_statistics(directory, times, description.splits["train"], step_hours, workers)
    manifest = data.Manifest(
        **asdict(description),
        **asdict(computed),
        format_version=data.FORMAT_VERSION,
        times=list_time_ranges(times, step_hours),
        surface_pressure=(directory / "surface_pressure.npy").exists(),
    )
    commit_json(directory / "manifest.json", manifest)


def get_partial_path(path: Path) -> Path:
    """Return the directory in which the store at `path` is built."""
    return path.with_name(f"{path.name}.partial")


def has_only_store_files(directory: Path) -> bool:
    """Return whether every entry is a store's file, or the temporary file of a write that was killed."""
    entries = (
        path.name.removeprefix(".").removesuffix(".staging").removesuffix(".new") for path in directory.iterdir()
    )
    return STORE_FILES.issuperset(entries)


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise InputError unless `path` is new, an empty directory or, with `overwrite`, a store and nothing else."""
    if path.exists() and not path.is_dir():
        raise data.InputError(f"{path} is a file. Give --out a new directory")
    if os.path.ismount(path) or path == Path.cwd():
        raise data.InputError(f"{path} cannot be replaced by the finished store. Give --out a new directory inside it")
    if not path.exists() or not any(path.iterdir()):
        return
    has_manifest = (path / "manifest.json").exists() and (path / "values.npy").exists()
    has_replacement = (get_partial_path(path) / "manifest.json").exists()  # this store was being deleted
    if not has_only_store_files(path) or not (has_manifest or has_replacement):
        raise data.InputError(f"{path} holds files that are not a store's. Give --out a new directory")
    if not overwrite:
        raise data.InputError(f"{path} is already a store. Choose another --out, or replace it with --overwrite")


def restore_replaced_store(path: Path) -> None:
    """If a process was killed while it replaced the store at `path`, put the earlier store back."""
    if path.parent.is_dir():
        with filesystem.hold_staging_directory(path) as staging_directory:
            filesystem.roll_back_write(path, staging_directory)


@contextmanager
def build_store(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a locked directory that replaces `path` if the block succeeds, and is kept if it has work to resume."""
    directory = get_partial_path(path)
    directory.mkdir(parents=True, exist_ok=True)
    with filesystem.hold_lock(directory, f"another conversion is writing {path}. Wait for it, or choose another --out"):
        if not has_only_store_files(directory):
            raise data.InputError(f"{directory} holds files that are not a store's. Move it, or choose another --out")
        try:
            yield directory
            check_output_path(path, overwrite)
        except BaseException:
            if (directory / PROGRESS_FILE).exists():
                print(f"The work so far stays in {directory}. Run the command again to resume, or delete it")
            else:
                shutil.rmtree(directory)
            raise
        with filesystem.atomic_path(path) as temporary_path:
            directory.rename(temporary_path)
            for entry in temporary_path.iterdir():
                if entry.name == PROGRESS_FILE or entry.suffix == ".new":
                    entry.unlink()
