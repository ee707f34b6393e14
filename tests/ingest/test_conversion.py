"""Bad frames, --exclude, resuming and --overwrite: no wrong value is stored, and no finished work is lost."""

import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from ingest_helpers import (
    LATITUDES,
    LONGITUDES,
    TIMES,
    make_dataset,
    make_times,
    prepare_store,
    read_files,
    stack_fields,
    write_weatherbench2,
)

from nanoweather import data, prepare, sources
from nanoweather.ingest import conversion, store_writer, synthetic


@pytest.fixture
def small_blocks(monkeypatch):
    """Convert one chunk at a time, and record the progress after each."""
    monkeypatch.setattr(conversion, "MIN_BLOCK_BYTES", 1)
    monkeypatch.setattr(conversion, "SAVE_INTERVAL_SECONDS", 0)


@pytest.fixture
def read_times(monkeypatch):
    """The set of times at which values have been read from any source."""
    times = set()
    read = sources.Source.read

    def record_read(source, time_indices, fields=None):
        times.update(source.times[time_indices].tolist())
        return read(source, time_indices, fields)

    monkeypatch.setattr(sources.Source, "read", record_read)
    return times


# ---- Bad frames


@pytest.fixture
def long_dataset():
    dataset = make_dataset(make_times(40), latitudes=np.arange(-80.0, 81, 20), longitudes=np.arange(0.0, 360, 20))
    return dataset[["t2m", "msl", "sp"]]


def flip_frames(values):
    return values[:, ::-1]


@pytest.mark.parametrize(
    ("first", "last", "corrupt"),
    [
        (10, 10, flip_frames),
        (10, 13, flip_frames),
        (0, 0, flip_frames),
        (39, 39, flip_frames),
        (28, 39, flip_frames),
        (20, 21, lambda values: values + 40),
        (39, 39, lambda values: values + 40),
        (20, 20, lambda values: np.full_like(values, 273.15)),
    ],
)
def test_bad_frames_are_refused_and_then_excluded_without_reading_again(long_dataset, read_times, first, last, corrupt):
    long_dataset.t2m[first : last + 1] = corrupt(long_dataset.t2m.values[first : last + 1].copy())
    long_dataset.to_netcdf("in/a.nc")
    period = "/".join(map(str, long_dataset.time.values[[first, last]].astype("M8[s]")))
    with pytest.raises(data.InputError, match=f"implausible jump: t2m .* --exclude {period}$"):
        prepare_store()
    read_times.clear()
    store = prepare_store("--exclude", period)
    assert not read_times
    expected = long_dataset.drop_isel(time=range(first, last + 1))
    np.testing.assert_array_equal(store.values, np.stack([expected.t2m, expected.msl], 1))
    np.testing.assert_array_equal(store.surface_pressure, expected.sp)


def test_flipped_surface_pressure_is_left_out(long_dataset):
    long_dataset.sp[5] = long_dataset.sp.values[5, ::-1].copy()
    long_dataset.to_netcdf("in/a.nc")
    assert prepare_store().surface_pressure is None


def test_change_across_a_gap_and_intermittent_rain_are_not_jumps(long_dataset):
    rain = np.random.default_rng(0).exponential(1e-5, long_dataset.msl.shape)
    rain[20] *= 1000
    later = long_dataset.time >= long_dataset.time[30]
    long_dataset["t2m"] = long_dataset.t2m.where(~later, long_dataset.t2m.values[:, ::-1])
    long_dataset.assign(tp=(long_dataset.msl.dims, rain)).drop_isel(time=29).to_netcdf("in/a.nc")
    assert len(prepare_store("--fields", "t2m,tp").times) == 39


@pytest.mark.parametrize(
    ("path", "name", "time_index"), [("europe-6h/era5-1987.nc", "t2m", 700), ("global-6h/msl.zarr", "msl", 100)]
)
def test_flipped_frame_of_real_data_is_refused(real_data_directory, path, name, time_index):
    array = xr.open_dataset(real_data_directory / path)[name].load().drop_encoding()
    array[time_index] = array.values[time_index, ::-1].copy()
    array.to_netcdf("in/a.nc")
    time = array[array.dims[0]].values[time_index].astype("M8[s]")
    with pytest.raises(data.InputError, match=f"upside down.* --exclude {time}/{time}$"):
        prepare_store()


@pytest.mark.parametrize("options", ["", "--step-hours 24", "--region=45,55,0,5", "--period 1987-10"])
def test_three_years_of_real_weather_have_no_bad_frame(real_data_directory, options):
    assert prepare_store(*options.split(), source=real_data_directory / "europe-6h").fields == ["t2m", "msl"]


# ---- Excluding and resuming


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("excluded", ["2001-01-02T12", "2001-01-01T06, 2001-01-02T12/2001-01-02T18"])
def test_excluding_a_nan_period_keeps_the_converted_times(dataset, read_times, excluded):
    dataset.t[6, 1, 2, 2] = np.nan
    write_weatherbench2(dataset, times_per_chunk=2)
    with pytest.raises(data.InputError, match="--exclude 2001-01-02T12:00:00/2001-01-02T12:00:00"):
        prepare_store()
    read_times.clear()
    store = prepare_store("--exclude", excluded)
    assert min(read_times) > TIMES[6].astype("M8[s]").item()
    np.testing.assert_array_equal(store.values, stack_fields(dataset.sel(time=store.times)))
    prepare_store("--exclude", excluded, output="uninterrupted")
    assert read_files("store") == read_files("uninterrupted")


def test_period_is_excluded_from_a_finished_store():
    original = synthetic.write_store(Path("demo"), ["t850", "u10hPa", "u10"], LATITUDES, LONGITUDES, 6, 30)
    store = prepare_store("--exclude", "2001-01-02", "--overwrite", source="demo", output="demo")
    assert store.fields == ["t850", "u10hPa", "u10"]
    assert store.synthetic
    assert store.manifest.splits == original.manifest.splits
    np.testing.assert_array_equal(store.values, np.delete(original.values, range(4, 8), 0))
    np.testing.assert_array_equal(store.static, original.static)


KILLED_CONVERSION = """
import itertools, os, signal, time
from nanoweather import prepare, sources
from nanoweather.ingest import conversion

conversion.MIN_BLOCK_BYTES = 1
conversion.SAVE_INTERVAL_SECONDS = 0
read = sources.Source.read
call_counter = itertools.count()

def read_or_kill(*arguments):
    if next(call_counter) == 20:
        while not os.path.exists("store.partial/progress.json"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return read(*arguments)

sources.Source.read = read_or_kill
prepare.main(["in", "--out", "store", "--workers", "1"])
"""


def test_resume_after_sigkill_is_bitwise_identical(dataset, monkeypatch, capsys):
    write_weatherbench2(dataset, times_per_chunk=2)
    environment = os.environ | dict(PYTHONPATH=str(Path(__file__).parents[2]))
    process = subprocess.run([sys.executable, "-c", KILLED_CONVERSION], env=environment, timeout=120)
    assert process.returncode == -signal.SIGKILL
    for path in "store", "store.partial":
        with pytest.raises(data.InputError, match="not a prepared store"):
            data.Store(path)
    shutil.copytree("store.partial", "changed.partial")
    prepare_store("--workers", "1", output="uninterrupted")
    monkeypatch.setattr(conversion, "MIN_BLOCK_BYTES", 1)
    prepare_store("--workers", "3")
    assert "Resuming at block" in capsys.readouterr().out
    assert read_files("store") == read_files("uninterrupted")
    assert not Path("store.partial").exists()

    shutil.rmtree("in/era5.zarr")
    dataset.z[:] += 1
    write_weatherbench2(dataset, times_per_chunk=2)
    np.testing.assert_array_equal(prepare_store(output="changed").values, stack_fields(dataset))


@pytest.mark.usefixtures("small_blocks")
def test_conversion_by_version_0_1_with_its_period_resumes(read_times, monkeypatch):
    """That version hashed the repr of its blocks, and counted the finished ones. Here it finished 3 of 4."""
    times = np.datetime64("2020-12-30", "s") + np.arange(12) * 6 * data.HOUR
    dataset = make_dataset(times)[["msl"]]
    store_name = prepare.NAMED_SOURCES["global-64x32"][0]
    dataset.to_zarr(f"in/{store_name}", encoding=dict(msl=dict(chunks=(2, 6, 8))))
    monkeypatch.setattr(prepare, "BUCKET", "in")

    paths = [path.resolve() for path in sorted(Path("in", store_name).rglob("*")) if path.is_file()]
    file_states = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    blocks = ", ".join(
        f"Block(array='values', start={start}, stop={start + 2}, fields=['msl'])" for start in (0, 2, 4, 6)
    )
    text = f"(['msl'], [{blocks}], {file_states}, [])"
    digest = hashlib.sha256(text.encode() + times[:8].tobytes() + LATITUDES.tobytes() + LONGITUDES.tobytes())
    Path("store.partial").mkdir()
    Path("store.partial/progress.json").write_text(json.dumps(dict(conversion=digest.hexdigest(), blocks=3)))
    np.save("store.partial/values.npy", dataset.msl.where(dataset.time < times[6], 0).values[:8, None])

    store = prepare_store("--fields", "msl", source="global-64x32")
    assert read_times == set(times[6:].tolist())
    np.testing.assert_array_equal(store.values[:, 0], dataset.msl)


# ---- Overwriting


def test_only_a_store_is_overwritten_and_only_by_a_complete_one(dataset):
    dataset.to_netcdf("in/a.nc")
    dataset.where(dataset.time != TIMES[3]).to_netcdf("bad.nc")
    prepare_store()
    store_files = read_files("store")
    input_files = read_files("in")
    for pattern, options, paths in [
        ("already a store", [], {}),
        ("not a store's", ["--overwrite"], dict(output="in")),
        ("is a file", ["--overwrite"], dict(output="in/a.nc")),
        ("NaN", ["--overwrite"], dict(source="bad.nc")),
    ]:
        with pytest.raises(data.InputError, match=pattern):
            prepare_store(*options, **paths)
    with store_writer.build_store(Path("other").resolve(), False), pytest.raises(data.InputError, match="another conv"):
        prepare_store(output="other")
    assert read_files("store") == store_files
    assert read_files("in") == input_files
    assert prepare_store("--overwrite", "--fields", "msl").fields == ["msl"]


def test_kill_at_any_step_of_overwriting_leaves_a_readable_store(dataset, monkeypatch):
    """A copy of the directory, taken before a rename or a deletion, is what SIGKILL at that moment would leave."""
    dataset[["t2m", "msl"]].to_netcdf("in/a.nc")
    Path("work").mkdir()
    prepare_store("--fields", "t2m", output="work/store")
    snapshot_indices = itertools.count()

    def take_snapshot_before(operation):
        def wrapper(*args, **kwargs):
            if not Path("work/store.partial").exists() or Path("work/store.partial/manifest.json").exists():
                shutil.copytree("work", f"snapshots/{next(snapshot_indices)}")
            return operation(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "unlink":
            patch.setattr(os, name, take_snapshot_before(getattr(os, name)))
        prepare_store("--fields", "msl", "--overwrite", output="work/store")

    outcomes = set()
    for snapshot in Path("snapshots").iterdir():
        with pytest.raises(data.InputError, match="already a store"):
            prepare_store(output=f"{snapshot}/store")
        (field,) = data.Store(snapshot / "store").fields
        np.testing.assert_array_equal(data.Store(snapshot / "store").values[:, 0], dataset[field])
        outcomes.add(field)
        assert prepare_store("--fields", "msl", "--overwrite", output=f"{snapshot}/store").fields == ["msl"]
        assert os.listdir(snapshot) == ["store"]
    assert outcomes == {"t2m", "msl"}
