"""Time prepare.py and the store on a synthetic source with the grid and chunks of WeatherBench 2 at 1.5 degrees.

    python benchmarks/intake.py --gigabytes 1 10 --folder /scratch

Needs Linux, the zarr extra, and free disk space of twice the largest size. Everything that it writes is removed.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import data, filesystem, prepare
from nanoweather.ingest import synthetic
from nanoweather.ingest.array_file import ArrayFile

LATITUDES = np.linspace(-90, 90, 121)
LONGITUDES = np.arange(240) * 1.5
TIMES_PER_CHUNK = 8
STATE_BYTES = 69 * 121 * 240 * 4
START = np.datetime64("1979-01-01", "s")
SPAWN_CONTEXT = multiprocessing.get_context("spawn")


def make_chunk() -> xr.Dataset:
    """Return eight times of the demo atmosphere. Its low bits are noise, as those of regridded ERA5 are."""
    atmosphere = synthetic.Atmosphere(LATITUDES.tolist(), LONGITUDES.tolist())
    seconds = np.arange(TIMES_PER_CHUNK) * 21600.0
    states = [atmosphere.compute_level(level, seconds) for level in data.LEVELS]
    grid = ("latitude", "longitude")
    surface = atmosphere.compute_surface(seconds)
    arrays: dict[str, Any] = {name: (("time", *grid), values) for name, values in surface.items()}
    for name in data.UPPER_AIR:
        arrays[name] = ("time", "level", *grid), np.stack([state[name] for state in states], 1)
    times = START + np.arange(TIMES_PER_CHUNK) * 6 * data.HOUR
    dataset = xr.Dataset(arrays, dict(time=times, level=list(data.LEVELS), latitude=LATITUDES, longitude=LONGITUDES))
    return dataset.astype(np.float32).rename({name: data.LONG_NAMES[name] for name in arrays})


def write_source(path: Path, chunk: xr.Dataset, chunk_count: int) -> None:
    """Write a zarr store of `chunk_count` chunks in time, each a copy of `chunk`."""
    chunk = chunk.transpose("time", "level", "longitude", "latitude")
    encoding: dict[Any, Any] = {name: dict(chunks=array.shape) for name, array in chunk.items()}
    chunk.to_zarr(path, zarr_format=2, encoding=encoding | dict(time=dict(units="hours since 1979-01-01")))
    time_count = chunk_count * TIMES_PER_CHUNK
    for name, array in zarr.open_group(path, use_consolidated=False).arrays():
        if name == "time":
            array.resize((time_count,))
            array[:] = 6 * np.arange(time_count)
        elif name in chunk.data_vars:
            array.resize((time_count, *array.shape[1:]))
            suffix = ".0" * (array.ndim - 1)
            for index in range(1, chunk_count):
                shutil.copyfile(path / name / f"0{suffix}", path / name / f"{index}{suffix}")
    zarr.consolidate_metadata(path)


def evict_from_page_cache(source: Path) -> None:
    """Make the next read come from the disk, as it does for a source of real size."""
    for path in source.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode_source(source: Path, workers: int) -> None:
    """Decode each chunk with xarray, and do nothing else."""
    dataset = xr.open_dataset(source, engine="zarr", cache=False)
    starts = range(0, dataset.sizes["time"], TIMES_PER_CHUNK)
    chunks = [array.variable[start : start + TIMES_PER_CHUNK] for start in starts for array in dataset.values()]
    with ThreadPoolExecutor(workers) as executor:
        list(executor.map(lambda chunk: chunk.values.size, chunks))


def convert_source(source: Path, output_path: Path, workers: int) -> None:
    """Run prepare.py without its output."""
    with contextlib.redirect_stdout(io.StringIO()):
        prepare.main([str(source), "--out", str(output_path), "--workers", str(workers)])


def write_random_states(path: Path, state_count: int) -> None:
    """Write and flush as many bytes as a store has."""
    state = np.random.default_rng(0).bytes(STATE_BYTES)
    with path.open("wb") as file:
        for _ in range(state_count):
            file.write(state)
    filesystem.sync_file(path)


def read_process_gigabytes(file_name: str, key: str) -> float:
    """Return a memory figure of this process from /proc."""
    return int(Path("/proc/self", file_name).read_text().split(f"\n{key}:")[1].split()[0]) * 1024 / 1e9


def measure_call(function: Callable, *arguments: Any) -> tuple[float, float]:
    """Return the seconds that a call takes, and the peak resident gigabytes of the process."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, read_process_gigabytes("status", "VmHWM")


def measure_in_subprocess(function: Callable, *arguments: Any) -> tuple[float, float]:
    """Run measure_call in a new process. Its imports are not timed."""
    with ProcessPoolExecutor(1, SPAWN_CONTEXT) as executor:
        return executor.submit(measure_call, function, *arguments).result()


def benchmark_windows(store: data.Store, chunk: xr.Dataset, directory: Path) -> None:
    """Time random pairs of states from the store, and field by field from an open, uncompressed NetCDF file."""
    chunk.to_netcdf(directory / "era5.nc")
    rng = np.random.default_rng(0)
    windows = data.Windows(store, "train", 1, 1, 6)
    with xr.open_dataset(directory / "era5.nc", cache=False) as dataset:

        def read_state(time_index: int) -> np.ndarray:
            frames = []
            for variable, level in map(data.parse_field_name, data.FIELDS):
                array = dataset[data.LONG_NAMES[variable]]
                frames.append((array.sel(level=level) if level else array).isel(time=time_index).values)
            return np.stack(frames)

        def read_pair(time_index: int) -> list[np.ndarray]:
            return [read_state(time_index), read_state(time_index + 1)]

        assert (read_state(3) == store.values[3]).all()
        time_indices = rng.integers(TIMES_PER_CHUNK - 1, size=20)
        netcdf_seconds = np.median([measure_call(read_pair, index)[0] for index in time_indices])
    window_indices = rng.integers(len(windows), size=100)
    store_seconds = np.median([measure_call(windows.__getitem__, [index])[0] for index in window_indices])
    print(
        f"  a window: {store_seconds * 1e3:.1f} ms from the store, {netcdf_seconds * 1e3:.0f} ms from NetCDF "
        f"({netcdf_seconds / store_seconds:.0f} times)"
    )


def report_memory_after_reading(store_path: Path, barrier: Any, results: Any) -> None:
    """Read 100 states, and put this process's Rss and Pss in `results` while all readers are alive."""
    store = data.Store(store_path)
    store.values[:100].max()
    barrier.wait()
    results.put([read_process_gigabytes("smaps_rollup", key) for key in ("Rss", "Pss")])
    barrier.wait()


def benchmark_shared_memory(store: data.Store, process_count: int = 4) -> None:
    """Measure the memory of several readers. Pss divides each page among the processes that map it."""
    results = SPAWN_CONTEXT.Queue()
    arguments = store.path, SPAWN_CONTEXT.Barrier(process_count), results
    processes = [
        SPAWN_CONTEXT.Process(target=report_memory_after_reading, args=arguments) for _ in range(process_count)
    ]
    for process in processes:
        process.start()
    mapped, used = np.sum([results.get() for _ in processes], 0)
    for process in processes:
        process.join()
    read_gigabytes = store.values[:100].nbytes / 1e9
    print(f"  {process_count} readers of the same {read_gigabytes:.1f} GB map {mapped:.2f} GB and use {used:.2f} GB")


def benchmark_opening(store: data.Store, directory: Path) -> None:
    """Time opening a 39-year store. Its files are sparse, because opening reads no values."""
    times = np.arange(START, np.datetime64("2018"), 6 * data.HOUR)
    directory.mkdir()
    for name, shape in dict(values=(len(times), 69), climatology=(366, 4, 69), static=(2,), time_mean=(69,)).items():
        ArrayFile.create(directory / f"{name}.npy", (*shape, 121, 240))
    period = [str(times[0]), str(times[-1])]
    splits = dict(train=period, val=None, test=None)
    manifest = replace(store.manifest, times=[period], splits=splits, climatology="day of year and hour")
    (directory / "manifest.json").write_text(json.dumps(asdict(manifest)))
    seconds, _ = measure_call(lambda: data.Windows(data.Store(directory), "train", 1, 12, 6))
    print(f"  opening 39 years ({len(times) * STATE_BYTES / 1e9:.0f} GB) and listing its windows: {seconds:.3f} s")


def benchmark_conversion(chunk: xr.Dataset, chunk_count: int, directory: Path, workers: int) -> data.Store:
    """Time prepare.py, and the decoding and writing that it cannot avoid. Return its store."""
    source = directory / "era5.zarr"
    write_source(source, chunk, chunk_count)
    gigabytes = chunk_count * TIMES_PER_CHUNK * STATE_BYTES / 1e9
    write_seconds, _ = measure_in_subprocess(write_random_states, directory / "bytes", chunk_count * TIMES_PER_CHUNK)
    (directory / "bytes").unlink()
    evict_from_page_cache(source)
    cold_seconds, _ = measure_in_subprocess(decode_source, source, workers)
    warm_seconds, _ = measure_in_subprocess(decode_source, source, workers)
    evict_from_page_cache(source)
    seconds, peak = measure_in_subprocess(convert_source, source, directory / "store", workers)
    print(f"{gigabytes:.2f} GB from disk: {seconds:.2f} s, {seconds / gigabytes:.2f} s/GB, peak {peak:.2f} GB")
    print(f"  decoding alone, from disk: {cold_seconds:.2f} s, so {cold_seconds / seconds:.2f} of its speed")
    print(f"  decoding alone, from the page cache: {warm_seconds:.2f} s, so {warm_seconds / seconds:.2f} of its speed")
    print(f"  writing alone: {write_seconds:.2f} s")
    return data.Store(directory / "store")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--folder", metavar="DIRECTORY", help="a directory on the disk to measure")
    parser.add_argument("--workers", type=int, default=prepare.DEFAULT_WORKERS)
    args = parser.parse_args()
    chunk = make_chunk()
    for index, gigabytes in enumerate(args.gigabytes):
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            directory = Path(name)
            chunk_count = max(round(gigabytes * 1e9 / STATE_BYTES / TIMES_PER_CHUNK), 2)
            store = benchmark_conversion(chunk, chunk_count, directory, args.workers)
            if index == 0:
                benchmark_windows(store, chunk, directory)
                benchmark_shared_memory(store)
                benchmark_opening(store, directory / "long")


if __name__ == "__main__":
    main()
