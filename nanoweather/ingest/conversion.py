"""Copying a source's values into a store's arrays, block by block, in a way that can be resumed.

progress.json records, for each field, how many of the leading times are on the disk. A later run keeps those values
even if its times differ, as they do after --exclude.
"""

import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanoweather import data, sources
from nanoweather.ingest import jumps, store_writer
from nanoweather.ingest.array_file import ITEM_BYTES, ArrayFile, map_parallel
from nanoweather.ingest.store_writer import PROGRESS_FILE
from nanoweather.ingest.validation import InvalidValuesError

MIN_BLOCK_BYTES = 8e6  # decoded by one worker at once
MAX_BLOCK_BYTES = 128e6
SAVE_INTERVAL_SECONDS = 0.1


class Block(NamedTuple):
    """The times from `start` to `stop` of some fields of the array "values" or "surface_pressure"."""

    array: str
    start: int
    stop: int
    fields: list[str]


@dataclass(frozen=True)
class Progress:
    """The contents of progress.json."""

    conversion: str  # a hash of everything that determines the values, except the times
    step_hours: int
    times: list[list[str]]  # the first and last time of each contiguous range
    time_counts: dict[str, dict[str, int]]  # by array and field


def group_fields(source: sources.Source) -> list[list[str]]:
    """Return the groups of fields whose levels are stored in the same chunks."""
    groups = defaultdict(list)
    for field, (series, *_) in source.series_by_field.items():
        variable = series.variable
        levels_per_chunk = variable.get_chunk_size(variable.level_dimension, len(variable.fields))
        groups[variable, variable.fields.index(field) // levels_per_chunk].append(field)
    return list(groups.values())


def plan_array(array: str, source: sources.Source) -> Iterator[Block]:
    """Yield blocks that follow the source's files and chunks, so that a chunk is decoded once unless it is huge."""
    for fields in group_fields(source):
        chunk_ids = np.zeros(len(source.times), int)
        for series_index, series in enumerate(source.series_by_field[fields[0]]):
            variable = series.variable
            sizes = variable.coordinates["valid_time"].sizes
            times_per_chunk = variable.get_chunk_size(max(sizes, key=sizes.__getitem__, default=None))
            time_indices = data.find_time_indices(source.times, series.times)
            found = np.flatnonzero(time_indices >= 0)
            chunk_ids[time_indices[found]] = (series_index << 32) + found // times_per_chunk
        # For each time: the bytes of the whole grid, and of the box around the points that are used.
        decoded_bytes = ITEM_BYTES * len(fields) * len(variable.latitudes) * len(variable.longitudes)
        box_bytes = ITEM_BYTES * len(fields) * (np.ptp(series.mapping.rows) + 1) * (np.ptp(series.mapping.columns) + 1)
        max_length = max(int(MAX_BLOCK_BYTES // (decoded_bytes if series.mapping.regridder else box_bytes)), 1)
        start = 0
        for stop in [*(np.flatnonzero(np.diff(chunk_ids)) + 1).tolist(), len(chunk_ids)]:
            if (stop - start) * decoded_bytes >= MIN_BLOCK_BYTES or stop == len(chunk_ids):
                for first in range(start, stop, max_length):
                    yield Block(array, first, min(first + max_length, stop), fields)
                start = stop


def plan_blocks(arrays: Mapping[str, sources.Source]) -> list[Block]:
    """Return the blocks of all arrays, in time order."""
    blocks = (block for array, source in arrays.items() for block in plan_array(array, source))
    return sorted(blocks, key=lambda block: block.start)


def estimate_decoded_bytes(source: sources.Source) -> int:
    """Return the uncompressed size of the chunks that hold the source's fields, ignoring their extent in time."""
    total = 0
    for fields in group_fields(source):
        series = source.series_by_field[fields[0]][0]
        variable = series.variable
        size = variable.get_chunk_size(variable.level_dimension, len(fields))
        for dimension, indices in zip(
            variable.grid_dimensions, (series.mapping.rows, series.mapping.columns), strict=True
        ):
            chunk_size = variable.get_chunk_size(dimension)
            size *= chunk_size * int(indices.max() // chunk_size - indices.min() // chunk_size + 1)
        total += ITEM_BYTES * size * len(source.times)
    return total


def hash_conversion(settings: tuple, locations: Sequence[str], axes: Sequence[np.ndarray]) -> str:
    """Return a hash of `settings`, of the path, size and modification time of every source file, and of `axes`."""
    files = [file for path in map(Path, locations) for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    file_states = [(str(file.resolve()), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
    urls = [location for location in locations if "://" in location]
    digest = hashlib.sha256(repr((*settings, file_states, urls)).encode())
    for axis in axes:
        digest.update(axis.tobytes())
    return digest.hexdigest()


def read_progress(directory: Path) -> dict:
    """Return the contents of progress.json in `directory`, or an empty dictionary."""
    path = directory / PROGRESS_FILE
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise data.InputError(f"{path} is damaged ({error}). Delete {directory} to start again") from None


class Conversion:
    """Writes ARRAY.npy in `directory` from each source in `arrays`: "values", and optionally "surface_pressure"."""

    def __init__(
        self, directory: Path, arrays: Mapping[str, sources.Source], locations: Sequence[str], step_hours: int
    ) -> None:
        self.directory = directory
        self.arrays = dict(arrays)
        self.locations = locations
        self.step_hours = step_hours
        self.source = source = arrays["values"]
        self.grid_shape = len(source.latitudes), len(source.longitudes)
        self.blocks = plan_blocks(arrays)
        self.identity = hash_conversion((source.fields,), locations, [source.latitudes, source.longitudes])
        self.time_ranges = store_writer.list_time_ranges(source.times, step_hours)
        self.time_counts = {array: dict.fromkeys(source.fields, 0) for array, source in arrays.items()}
        self.files: dict[str, ArrayFile] = {}
        self.pressure_error: InvalidValuesError | None = None

    def get_progress(self) -> Progress:
        """Return a snapshot of the progress."""
        time_counts = {array: dict(counts) for array, counts in self.time_counts.items()}
        return Progress(self.identity, self.step_hours, self.time_ranges, time_counts)

    def save_progress(self, progress: Progress) -> None:
        """Flush the arrays, then record `progress`."""
        store_writer.commit_json(self.directory / PROGRESS_FILE, progress)

    def record_block(self, block: Block) -> None:
        """Count `block` as written. All earlier blocks must have been."""
        self.time_counts[block.array].update(dict.fromkeys(block.fields, block.stop))

    def upgrade_progress(self) -> None:
        """Rewrite a progress.json that counts blocks, as version 0.1's does, if it is that of this conversion."""
        earlier = read_progress(self.directory)
        axes = [self.source.times, self.source.latitudes, self.source.longitudes]
        if earlier["conversion"] == hash_conversion((self.source.fields, self.blocks), self.locations, axes):
            for block in self.blocks[: earlier["blocks"]]:
                self.record_block(block)
            self.save_progress(self.get_progress())

    def reuse_values(self, earlier: Progress) -> None:
        """Keep what `earlier` wrote for the leading times of this conversion, and move it to those times' indices."""
        time_count = len(self.source.times)
        earlier_times = data.expand_time_ranges(earlier.times, earlier.step_hours)
        earlier_indices = data.find_time_indices(earlier_times, self.source.times)  # never below the new indices
        for array in self.arrays.keys() & earlier.time_counts.keys():
            if (path := self.directory / f"{array}.npy").exists():
                self.files[array] = ArrayFile(path)
                for field, count in earlier.time_counts[array].items():
                    is_reusable = (earlier_indices >= 0) & (earlier_indices < count)
                    self.time_counts[array][field] = int(np.append(is_reusable, False).argmin())

        # Until the move is complete, record only the values that it does not touch.
        unmoved_count = int(np.append(earlier_indices == np.arange(time_count), False).argmin())
        unmoved = {
            array: {field: min(count, unmoved_count) for field, count in counts.items()}
            for array, counts in self.time_counts.items()
        }
        self.save_progress(replace(self.get_progress(), time_counts=unmoved))
        for array, file in self.files.items():
            indices = np.arange(unmoved_count, max(self.time_counts[array].values()))
            states = file.read(earlier_indices[indices] * file.state_size, np.empty(file.state_size, np.float32))
            file.write(indices * file.state_size, states)
            file.resize(time_count)
        self.save_progress(self.get_progress())

    def open_files(self) -> None:
        """Reuse the arrays of an earlier run of this conversion, delete all other files, and create the rest."""
        earlier = read_progress(self.directory)
        is_resumable = earlier.get("conversion") == self.identity
        if earlier and not is_resumable:
            print("Starting again: the source's files, the fields or the grid changed")
        (self.directory / "manifest.json").unlink(missing_ok=True)
        if is_resumable:
            self.reuse_values(Progress(**earlier))
        else:
            (self.directory / PROGRESS_FILE).unlink(missing_ok=True)
        for path in self.directory.glob("*.npy"):
            if path.stem not in self.files:
                path.unlink()
        for array, source in self.arrays.items():
            if array not in self.files:
                field_axis = [len(source.fields)] if array == "values" else []
                shape = (len(source.times), *field_axis, *self.grid_shape)
                self.files[array] = ArrayFile.create(self.directory / f"{array}.npy", shape)

    def check_free_space(self, store_bytes: int) -> None:
        """Raise InputError if the disk cannot hold the part of `store_bytes` that is not yet written."""
        frame_count = sum(count for counts in self.time_counts.values() for count in counts.values())
        required = store_bytes - ITEM_BYTES * frame_count * self.grid_shape[0] * self.grid_shape[1]
        if required > (free := shutil.disk_usage(self.directory).free):
            raise data.InputError(
                f"the store needs {required / 1e9:.3g} GB more and {self.directory.parent} has {free / 1e9:.3g} GB "
                "free. Choose another --out, or narrow --period, --fields or --region"
            )

    def write_block(self, block: Block) -> bool:
        """Read, check and write one block. Return False if it is surface pressure that has to be left out."""
        is_optional = block.array == "surface_pressure"
        if is_optional and self.pressure_error:
            return False
        source = self.arrays[block.array]
        try:
            values = source.read(slice(block.start, block.stop), block.fields)
        except InvalidValuesError as error:
            if not is_optional:
                raise
            self.pressure_error = error
            return False
        file = self.files[block.array]
        field_indices = np.array([source.fields.index(field) for field in block.fields])
        state_starts = np.arange(block.start, block.stop) * file.state_size
        for run in np.split(np.arange(len(field_indices)), np.flatnonzero(np.diff(field_indices) != 1) + 1):
            field_start = field_indices[run[0]] * self.grid_shape[0] * self.grid_shape[1]
            file.write(state_starts + field_start, values[:, run[0] : run[-1] + 1])  # adjacent fields in one write
        return True

    def write_blocks(self, blocks: Sequence[Block], workers: int) -> None:
        """Write `blocks` in parallel, while another thread flushes the files and records the progress."""
        failed_arrays = set()
        start_time = last_save_time = time.monotonic()
        saving: Future | None = None
        try:
            with ThreadPoolExecutor(1) as saver:
                results = map_parallel(self.write_block, blocks, workers, "Converting")
                for is_written, block in zip(results, blocks, strict=True):
                    if not is_written:
                        failed_arrays.add(block.array)
                    if block.array not in failed_arrays:
                        self.record_block(block)
                    if (not saving or saving.done()) and time.monotonic() > last_save_time + SAVE_INTERVAL_SECONDS:
                        if saving:
                            saving.result()
                        saving = saver.submit(self.save_progress, self.get_progress())
                        last_save_time = time.monotonic()
            if saving:
                saving.result()
        except data.InputError, KeyboardInterrupt:
            if time.monotonic() > start_time + SAVE_INTERVAL_SECONDS:
                self.save_progress(self.get_progress())
            raise
        self.save_progress(self.get_progress())

    def run(self, store_bytes: int, workers: int) -> None:
        """Write and check all values. Invalid surface pressure is left out, because it was not requested."""
        self.open_files()
        self.check_free_space(store_bytes)
        pending = [
            block
            for block in self.blocks
            if any(self.time_counts[block.array][field] < block.stop for field in block.fields)
        ]
        if len(pending) < len(self.blocks):
            print(f"Resuming at block {len(self.blocks) - len(pending)} of {len(self.blocks)}", flush=True)
        self.write_blocks(pending, workers)

        jumps.check_jumps(self.files["values"].path, self.source, self.step_hours, workers)
        if "surface_pressure" in self.files and not self.pressure_error:
            try:
                path = self.files["surface_pressure"].path
                jumps.check_jumps(path, self.arrays["surface_pressure"], self.step_hours, workers)
            except InvalidValuesError as error:
                self.pressure_error = error
        if self.pressure_error:
            print(f"Surface pressure is left out, and with it the below-ground mask: {self.pressure_error}")
            del self.time_counts["surface_pressure"]
            self.save_progress(self.get_progress())
            self.files.pop("surface_pressure").path.unlink()
