"""The store, its windows, statistics and climatology, each against an independent computation."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr

from nanoweather import data
from nanoweather.ingest import statistics, store_writer


def make_times(start, count):
    return np.datetime64(start, "s") + np.arange(count) * 6 * data.HOUR


def make_store(directory, times, splits=None, values=None, workers=2):
    if values is None:  # as large as z50, and as small as q50
        noise = np.random.default_rng(0).normal(size=(len(times), 3, 2, 3))
        season = np.cos(data.get_day_of_year(times) / 58)[:, None, None, None]
        values = (noise + 3 * season) * np.array([50, 1, 1e-8])[:, None, None] + np.array([2e5, 0, 3e-6])[:, None, None]
    directory.mkdir(exist_ok=True)
    np.save(directory / "values.npy", values.astype("f4"))
    np.save(directory / "static.npy", np.array([np.ones((2, 3)), np.arange(6).reshape(2, 3)], "f4"))
    description = data.StoreDescription(
        fields=["z50", "u50", "q50"],
        units=["m2 s-2", "m s-1", "kg kg-1"],
        latitudes=[0, 10],
        longitudes=[0, 10, 20],
        step_hours=6,
        splits=splits or store_writer.split_chronologically(times),
        static=[],
        synthetic=True,
        source=[str(directory.parent)],
    )
    store_writer.finalize_store(directory, times, description, workers)
    return data.Store(directory)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(statistics, "ACCUMULATION_BLOCK_SIZE", 12)
    monkeypatch.setattr(statistics, "SMOOTHING_BLOCK_SIZE", 7)


# ---- Fields, grids and times


def test_field_names_split_into_variable_and_level():
    expected = dict(z500=("z", 500), u100=("u", 100), u10=("u10", 0), u10hPa=("u", 10))
    expected |= dict(t2m=("t2m", 0), u100m=("u100m", 0))
    assert {name: data.parse_field_name(name) for name in expected} == expected


@pytest.mark.parametrize("names", ["2T, u", ["u_component_of_wind", "t2m"], ["u850,u500", "2m_temperature"]])
def test_selection_keeps_the_order_of_the_fields_and_resolves_aliases(names):
    assert data.select_fields(names, ["u500", "u850", "u10", "t2m"], "the store") == ["u500", "u850", "t2m"]


def test_selection_of_an_absent_field_is_refused():
    with pytest.raises(data.InputError, match=r"the store has no t\. Choose --fields from t2m"):
        data.select_fields("t", ["t2m"], "the store")


def test_area_weights_are_cell_areas():
    latitudes = np.linspace(-87.1875, 87.1875, 32)
    cosines = np.cos(np.radians(latitudes))
    np.testing.assert_allclose(data.compute_area_weights(latitudes), cosines / cosines.mean())
    with_poles = data.compute_area_weights(np.linspace(-90, 90, 121))
    assert with_poles[0] / with_poles.sum() == pytest.approx((1 - np.cos(np.radians(0.75))) / 2)  # a spherical cap
    regional = data.compute_area_weights(latitudes[3:9])
    np.testing.assert_allclose(regional, data.compute_area_weights(latitudes[3:9][::-1])[::-1])
    assert np.ptp(regional / cosines[3:9]) < 1e-12


@pytest.mark.parametrize(
    ("longitudes", "expected"),
    [(range(0, 360, 30), True), (range(150, -210, -30), True), (range(0, 330, 30), False), ([0], False)],
)
def test_periodicity_does_not_depend_on_origin_or_direction(longitudes, expected):
    assert data.is_periodic(longitudes) is expected


def test_calendar_has_month_hour_and_day_of_year():
    times = np.array(["1959-12-31T23", "2020-02-29T06"], "M8[s]")
    assert data.encode_calendar(times).tolist() == [[12, 23], [2, 6]]
    assert data.get_day_of_year(times).tolist() == [364, 59]


@pytest.mark.parametrize(("count", "sizes"), [(2, [2, 0, 0]), (3, [3, 0, 0]), (4, [2, 1, 1]), (100, [80, 10, 10])])
def test_default_splits_keep_two_training_times(count, sizes):
    times = make_times("2001", count)
    periods = store_writer.split_chronologically(times).values()
    assert [data.is_in_period(times, period).sum() for period in periods] == sizes


@pytest.mark.parametrize("seed", range(8))
def test_windows_are_all_sequences_without_a_missing_time(tmp_path, seed):
    rng = np.random.default_rng(seed)
    times = make_times("2001", 150)[rng.random(150) > 0.08]
    store = make_store(tmp_path, times)
    frames, leads = rng.integers(1, 4, 2)
    step_hours = 6 * rng.integers(1, 3)
    for split in data.SPLITS:
        split_times = set(times[store.get_split_mask(split)])
        expected = []
        for first in times:
            window = [first + index * step_hours * data.HOUR for index in range(frames + leads)]
            if set(window) <= set(times) and set(window[0 if split == "train" else frames :]) <= split_times:
                expected.append([list(times).index(time) for time in window])
        windows = data.Windows(store, split, frames, leads, step_hours)
        assert windows.index.tolist() == expected
        assert len(windows) == len(expected) > 0
        batch = windows[[0, len(windows) - 1]]
        np.testing.assert_array_equal(batch["history"][1], store.values[expected[-1][:frames]])
        np.testing.assert_array_equal(batch["targets"][1], store.values[expected[-1][frames:]])
        np.testing.assert_array_equal(batch["calendar"][1], data.encode_calendar(times[expected[-1][frames:]]))


# ---- Statistics


@pytest.mark.parametrize("count", [12, 200, 4000])
def test_statistics_equal_numpys_over_the_training_split(tmp_path, count):
    times = np.delete(make_times("2003", count), [3, 4, 7])
    store = make_store(tmp_path, times)
    is_training = store.get_split_mask("train")
    values = store.values[is_training].astype("f8")
    changes = np.diff(values, axis=0)[np.diff(times[is_training]) == 6 * data.HOUR]
    np.testing.assert_allclose(store.mean, values.mean((0, 2, 3)), 1e-11)
    np.testing.assert_allclose(store.std, values.std((0, 2, 3)), 1e-11)
    np.testing.assert_allclose(store.manifest.change_std, changes.std((0, 2, 3)), 1e-11)
    np.testing.assert_allclose(store.time_mean, values.mean(0), 1e-7)


def test_constant_field_standardizes_to_zero(tmp_path):
    store = make_store(tmp_path, make_times("2001", 10), values=np.full((10, 3, 2, 3), 273.15))
    assert (store.std == 1).all()
    assert (store.mean == np.float32(273.15)).all()
    assert not store.standardize_static()[0].any()
    assert store.standardize_static()[1].std() == pytest.approx(1)


def test_climatology_is_weatherbench2s_and_ignores_other_splits(tmp_path):
    times = make_times("2003", 4 * (365 + 366 + 365 + 30))
    splits = dict(train=["2003-01-01", "2005-12-31T18"], val=None, test=["2006-01-01", "2007-01-01"])
    store = make_store(tmp_path / "original", times, splits)
    series = xr.DataArray(store.values.astype("f8"), dict(time=times), ("time", "field", "y", "x"))
    triangle = xr.DataArray(np.concatenate([np.linspace(0, 1, 31), np.linspace(1, 0, 31)[1:]]), dims="window")
    for hour_index, (_, at_hour) in enumerate(series.sel(time=slice("2005")).groupby("time.hour")):
        years = [year.assign_coords(time=year.time.dt.dayofyear) for _, year in at_hour.groupby("time.year")]
        table = xr.concat(years, "year", join="outer")
        table = table.fillna(table.sel(time=365)).pad(time=30, mode="wrap")
        windows = table.rolling(time=61, center=True).construct("window").isel(time=slice(30, -30))
        expected = windows.weighted(triangle).mean(["year", "window"])
        tolerance = 2e-7 * abs(expected).max(["time", "y", "x"])
        assert (abs(store.climatology[:, hour_index] - expected) <= tolerance).all()
    np.testing.assert_array_equal(store.get_climatology(np.datetime64("2006-01-03T12")), store.climatology[2, 2])

    changed_values = store.values + store.get_split_mask("test")[:, None, None, None]
    changed = make_store(tmp_path / "changed", times, splits, changed_values, workers=1)
    assert changed.manifest == store.manifest
    np.testing.assert_array_equal(changed.climatology, store.climatology)
    np.testing.assert_array_equal(changed.time_mean, store.time_mean)
    assert changed.fingerprint != store.fingerprint


def test_climatology_of_less_than_a_year_has_no_seasons(tmp_path):
    store = make_store(tmp_path / "months", make_times("2001", 200))
    np.testing.assert_allclose(store.get_climatology(store.times[-1]), store.values[3:160:4].mean(0, "f8"), 1e-7)
    store = make_store(tmp_path / "days", make_times("2001", 10))
    np.testing.assert_allclose(store.get_climatology(store.times[-1]), store.values[:8].mean(0, "f8"), 1e-7)


# ---- Opening a store


@pytest.fixture
def small_store(tmp_path):
    return make_store(tmp_path / "store", make_times("2001", 10))


def rewrite_manifest(store, encoding="utf-8", **changes):
    contents = {key: value for key, value in (vars(store.manifest) | changes).items() if value is not ...}
    (store.path / "manifest.json").write_text(json.dumps(contents), encoding)


def test_store_values_are_a_read_only_memory_map(small_store):
    assert isinstance(small_store.values.base, np.memmap)
    assert not small_store.values.flags.writeable


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_fingerprint_does_not_depend_on_path_source_or_text_encoding(small_store, tmp_path, encoding):
    rewrite_manifest(small_store, encoding, source=["elsewhere"])
    assert data.Store(shutil.copytree(small_store.path, tmp_path / "copy")).fingerprint == small_store.fingerprint


def test_newer_format_is_refused(small_store):
    rewrite_manifest(small_store, format_version=2)
    with pytest.raises(data.InputError, match="format version 2"):
        data.Store(small_store.path)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        (dict(std=...), "lacks the key std"),
        (dict(comment="mine"), "unknown key comment"),
        (dict(mean=[0, 0]), "mean has 2 items for 3"),
        (dict(fields=["z50", "z50", "q50"]), "2 distinct fields"),
        (dict(std=[1, 0, 1]), "must be positive"),
        (dict(change_std=[1, float("nan"), 1]), "change_std must be a list of finite numbers"),
        (dict(step_hours=10**30), "step_hours must be"),
        (dict(latitudes=[0, 10, 20]), r"values.npy has the shape \(10, 3, 2, 3\)"),
        (dict(times=[["2001-01-01", "9001-01-01"]]), "values.npy has the shape"),
        (dict(times=[["2001-01-01", "2001-02-30"]]), "each range in times must be"),
        (dict(times=[["2001-01-02", "2001-01-03"], ["2001-01-01", "2001-01-02"]]), "must increase"),
        (dict(splits=dict(train=["2001-01-01", "2001-01-02"])), "must have train, val and test"),
        (dict(splits=dict(train=["20010101", "20010102"], val=None, test=None)), "splits.train must be"),
        (dict(splits=dict(train=["2001-01-01", "NaT"], val=None, test=None)), "splits.train must be"),
        (dict(splits=dict(train=["2001-01-01"] * 2, val=None, test=["2001-01-01"] * 2)), "splits overlap"),
        (dict(climatology="day of year and hour"), "climatology.npy has the shape"),
        (dict(climatology_hours=[0]), "climatology_hours must be"),
        (dict(surface_pressure=True), "surface_pressure.npy"),
    ],
)
def test_invalid_manifest_is_refused_with_its_key(small_store, changes, pattern):
    rewrite_manifest(small_store, **changes)
    with pytest.raises(data.InputError, match=f"damaged .*{pattern}"):
        data.Store(small_store.path)


def test_every_manifest_key_refuses_values_of_other_types(small_store):
    for key in vars(small_store.manifest):
        for value in ..., None, "text", -1.5, [None], [[]], {"key": []}, [10**400]:
            rewrite_manifest(small_store, **{key: value})
            with pytest.raises(data.InputError, match="damaged"):
                data.Store(small_store.path)


@pytest.mark.parametrize("contents", [b"", b"[]", b'{"format_version": 1', b"[" * 10**6, b"\xff\xfe\xfd"], ids=len)
def test_manifest_that_is_not_a_json_object_is_refused(small_store, contents):
    (small_store.path / "manifest.json").write_bytes(contents)
    with pytest.raises(data.InputError, match=r"damaged \(manifest.json"):
        data.Store(small_store.path)


@pytest.mark.parametrize("name", ["values", "static", "climatology", "time_mean"])
def test_truncated_array_or_wrong_shape_or_dtype_is_refused(small_store, name):
    path = small_store.path / f"{name}.npy"
    array = np.load(path)
    for write in [
        lambda: path.write_bytes(path.read_bytes()[:-4]),
        lambda: path.write_bytes(b""),
        lambda: np.save(path, array[..., 1:]),
        lambda: np.save(path, array.astype("f8")),
        lambda: np.save(path, array.astype(object)),
    ]:
        write()
        with pytest.raises(data.InputError, match=rf"damaged \({name}.npy"):
            data.Store(small_store.path)
