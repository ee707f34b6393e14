import hashlib
import os
import resource
import shlex
import shutil
import signal
import subprocess
import weakref
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from forecast_helpers import convert_store_to_dataset, refine_grid

import nanoweather
from nanoweather import data, forecast_file, inference
from nanoweather.data import InputError
from nanoweather.forecast import ForecastJob, forecast
from nanoweather.ingest import synthetic

TOY = Path(__file__).with_name("toy.py")
TOY_ENSEMBLE = Path(__file__).with_name("toy_ensemble.py")
VEINCAST_ARGS = ["--model", "veincast", "--size", "tiny", "--max-steps", 3, "--set", "dim=8", "latent_dim=8"]
MSL = "mean_sea_level_pressure"
FIELDS = "z500", "z850", "t850", "t2m", "u10", "msl"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """60 six-hourly times of a synthetic globe of 6 x 16 cells."""
    grid = [-75.0 + 30 * row for row in range(6)], [22.5 * column for column in range(16)]
    return synthetic.write_store(tmp_path_factory.mktemp("store"), FIELDS, *grid, 6, 60)


@pytest.fixture(scope="module")
def dataset(store):
    return convert_store_to_dataset(store)


@pytest.fixture(scope="module")
def train_run(run_command, store, tmp_path_factory):
    def train(*arguments, store_path=store.path):
        run_directory = tmp_path_factory.mktemp("runs") / "run"
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("nanoweather.cli.has_matplotlib", lambda: False)
            run_command("train", "--data", store_path, "--out", run_directory, *arguments)
        return run_directory

    return train


@pytest.fixture(scope="module")
def veincast_run(train_run):
    return train_run(*VEINCAST_ARGS)


@pytest.fixture(scope="module")
def toy_run(train_run):
    """A deterministic custom model that needs two frames."""
    return train_run("--model", TOY, "--max-steps", 4, "--set", "frames=2")


@pytest.fixture(scope="module")
def ensemble_run(train_run):
    return train_run("--model", TOY_ENSEMBLE, "--max-steps", 1)


@pytest.fixture
def forecast_toy(ensemble_run, store):
    """Forecast with toy_ensemble.py from Python."""

    def run(source=store.path, hours=6, **options):
        return forecast(ensemble_run, source, hours, model_file=TOY_ENSEMBLE, **options)

    return run


@pytest.fixture
def write_toy_forecast(run_command, ensemble_run, store):
    """Forecast with toy_ensemble.py through the command."""

    def run(output_path, *options):
        common = ensemble_run, "--model", TOY_ENSEMBLE, "--input", store.path, "--hours", 12, "--no-figures"
        run_command("forecast", *common, "--out", output_path, *options)
        return output_path

    return run


def load_forecast(path):
    return xr.load_dataset(path, decode_timedelta=True)


# ---- Inputs


def test_previous_time_is_used_when_present(forecast_toy, dataset, capsys):
    result = forecast_toy(dataset)
    previous, state = dataset[MSL].values[-2:]
    np.testing.assert_allclose(result[MSL][0, 0], state + (state - previous) / 2, rtol=1e-6)
    assert "short_history" not in result.attrs
    assert "single time" not in capsys.readouterr().err


@pytest.mark.parametrize("time_indices", [[-1], [-3, -1]], ids=["one time", "gap"])
def test_single_time_is_enough_and_is_reported(forecast_toy, dataset, capsys, time_indices):
    result = forecast_toy(dataset.isel(time=time_indices))
    np.testing.assert_allclose(result[MSL][0, 0], dataset[MSL][-1], rtol=1e-6)
    assert "from a single time" in result.short_history
    assert "from a single time" in capsys.readouterr().err


def test_history_length_is_chosen_per_start(forecast_toy):
    result = forecast_toy(time="2001-01-01/2001-01-01T06")
    assert result.short_history.startswith("1 of 2 starts")
    xr.testing.assert_equal(result.isel(time=[1]), forecast_toy(time="2001-01-01T06"))


def test_missing_fields_are_refused_by_default(veincast_run, dataset):
    with pytest.raises(InputError, match=r"no t850.*--allow-missing"):
        forecast(veincast_run, dataset.drop_vars("temperature"), 6)


def test_allowed_missing_fields_are_masked_and_named(veincast_run, dataset, capsys):
    masked = forecast(veincast_run, dataset.drop_vars("temperature"), leads=[12], fields=["msl"], allow_missing=True)
    assert "t850" in capsys.readouterr().err
    assert masked.masked_inputs == "t850"
    assert "level" not in masked.dims
    difference = masked - forecast(veincast_run, dataset, leads=[12], fields=["msl"])
    assert 0 < abs(difference[MSL]).max() < 100


def test_masked_fields_are_not_written(veincast_run, dataset):
    result = forecast(veincast_run, dataset.drop_vars("2m_temperature").sel(level=[850]), 6, allow_missing=True)
    assert "2m_temperature" not in result
    assert result.level.values.tolist() == [850]


def test_allow_missing_is_refused_without_a_mask_or_without_output(veincast_run, toy_run, dataset):
    source = dataset.drop_vars("temperature")
    with pytest.raises(InputError, match="no t850"):
        forecast(toy_run, source, 6, model_file=TOY, allow_missing=True)
    with pytest.raises(InputError, match="no t850"):
        forecast(veincast_run, source, 6, fields="t850", allow_missing=True)


def test_multi_step_forecast_starts_from_its_analysis(forecast_toy, dataset):
    steps = dataset.isel(time=slice(4, 8))
    start = steps.time.values[0]
    steps = steps.rename(time="step").assign_coords(step=steps.time.values - start, time=start)
    xr.testing.assert_equal(forecast_toy(steps), forecast_toy(dataset.isel(time=[4])))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("layout", forecast_file.LAYOUTS)
def test_own_forecast_as_input_needs_a_time(forecast_toy, write_toy_forecast, tmp_path, layout, suffix):
    path = write_toy_forecast(tmp_path / f"first{suffix}", "--layout", layout)
    with pytest.raises(InputError, match=r"forecast from 2001-01-15T18.*--time"):
        forecast_toy(path)
    continued = forecast_toy(path, time="2001-01-16T06")
    for name, expected in forecast_toy(leads=[18], hours=None).drop_vars("land_sea_mask").items():
        np.testing.assert_allclose(continued[name], expected, rtol=1e-6, atol=1e-4)


def test_finer_input_is_regridded_and_reported(forecast_toy, dataset, capsys):
    result = forecast_toy(refine_grid(dataset))
    xr.testing.assert_allclose(result, forecast_toy(dataset), rtol=1e-6, atol=1e-4)
    assert "12 x 32" in result.regridding
    assert result.regridding in capsys.readouterr().err


def test_finer_store_is_regridded(run_command, forecast_toy, dataset, tmp_path):
    refine_grid(dataset.sel(level=[500, 850])).to_netcdf(tmp_path / "fine.nc")
    run_command("prepare", tmp_path / "fine.nc", "--fields", ",".join(FIELDS), "--out", tmp_path / "fine")
    result = forecast_toy(tmp_path / "fine")
    xr.testing.assert_allclose(result, forecast_toy(dataset), rtol=1e-6, atol=1e-4)
    assert "conservative" in result.regridding


def test_option_spellings_select_the_same_forecast(forecast_toy, write_toy_forecast, tmp_path):
    options = shlex.split("--hours 1d --leads '12h, 1d' --time 2001010506/20010105 --every 12h --fields 2t")
    actual = load_forecast(write_toy_forecast(tmp_path / "f.nc", *options))
    expected = forecast_toy(hours=24, leads=[12, 24], time="2001-01-05T06/2001-01-05T18", every=12, fields=["t2m"])
    assert actual["2m_temperature"].shape == (2, 2, 6, 16)
    xr.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("convert_time", [np.datetime64, pd.Timestamp, lambda text: np.datetime64(text, "ns")])
def test_python_accepts_a_field_name_and_datetimes(forecast_toy, convert_time):
    actual = forecast_toy(fields="msl", time=convert_time("2001-01-05T06"), hours=None, leads=np.array([6, 12]))
    xr.testing.assert_identical(actual, forecast_toy(fields=["msl"], time="2001-01-05T06", hours=12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(hours=7), "cannot forecast 7 h"),
        (dict(hours=10**6), "give --hours"),
        (dict(hours=6, leads=[12]), "--leads must be from 6 to --hours 6, got 12"),
        (dict(hours=6, time="1999"), "no time 1999"),
        (dict(hours=6, time="01/02/2001"), "not a period"),
        (dict(hours=6, time="2001-01-01"), "has no 2000-12-31T18"),
        (dict(hours=6, time="2001-01-02/2001-01-05", every=4), "--every must be a multiple of the input's 6 h step"),
        (dict(hours=6, members=1001), "--members must be from 1 to 1000"),
        (dict(hours=6, time="2001-01-02/2001-01-02", layout="valid-time"), "one start.*got 4 starts"),
    ],
    ids=str,
)
def test_invalid_request_is_refused(toy_run, dataset, options, message):
    with pytest.raises(InputError, match=message):
        forecast(toy_run, dataset, model_file=TOY, **options)


def test_coarser_or_smaller_input_is_refused(forecast_toy, dataset):
    with pytest.raises(InputError, match="grid is coarser"):
        forecast_toy(dataset.isel(longitude=slice(None, None, 2)))
    with pytest.raises(InputError, match="grid does not cover"):
        forecast_toy(dataset.isel(latitude=slice(1, None)))


def test_cds_files_give_the_same_forecast_and_later_times_are_not_read(
    run_command, train_run, real_data_directory, tmp_path
):
    cds_directory = real_data_directory / "norway-6h"
    run_command("prepare", cds_directory, "--fields", "z,t850,t2m,msl", "--region=60,64,8,13", "--out", tmp_path / "s")
    store = data.Store(tmp_path / "s")
    run = train_run(*VEINCAST_ARGS, store_path=store.path)
    start = np.datetime64("2025-06-04T06")
    values = np.where((store.times > start)[:, None, None, None], np.nan, store.values)
    transposed = convert_store_to_dataset(store, values).transpose("time", "level", "longitude", "latitude")
    transposed.to_netcdf(tmp_path / "transposed.nc")
    expected = forecast(run, cds_directory, 12, time=start)
    expected.attrs.pop("regridding", None)
    assert expected.time.values == start
    assert expected.geopotential.shape == (1, 2, 4, 17, 21)
    for source in tmp_path / "transposed.nc", store.path:
        xr.testing.assert_identical(forecast(run, source, 12, time=start), expected)
    assert forecast(run, cds_directory, 6).time.values == store.times[-1]


@pytest.mark.parametrize("source", ["layouts/gfs-2p5deg.grib2", "norway-6h"])
def test_coarse_veincast_forecasts_from_downloaded_files(train_run, real_data_directory, tmp_path, source):
    grid = [60.0, 63.0], [6.0, 9.0, 12.0]
    store = synthetic.write_store(tmp_path, ["z700", "t850", "t2m", "u10", "msl"], *grid, 6, 30)
    result = forecast(train_run(*VEINCAST_ARGS, store_path=store.path), real_data_directory / source, 6)
    assert "conservative" in result.regridding
    assert result[MSL].shape == (1, 1, 2, 3)
    np.testing.assert_allclose(result[MSL], 100000, rtol=0.05)
    np.testing.assert_allclose(result.geopotential.sel(level=700), 28000, rtol=0.1)


# ---- Model files


def test_custom_code_is_imported_only_when_named(toy_run, store, tmp_path):
    model_path = tmp_path / "received.py"
    model_path.write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\n{TOY.read_text()}")
    saved = torch.load(toy_run / "best.pt")
    saved |= dict(model=str(model_path), model_sha256=hashlib.sha256(model_path.read_bytes()).hexdigest())
    torch.save(saved, tmp_path / "received.pt")
    with pytest.raises(InputError, match="--model"):
        forecast(tmp_path / "received.pt", store.path, 6)
    assert not (tmp_path / "executed").exists()
    forecast(tmp_path / "received.pt", store.path, 6, model_file=model_path)
    assert (tmp_path / "executed").exists()


def test_each_run_gets_its_own_model_file(toy_run, ensemble_run):
    models = inference.load_models([toy_run, ensemble_run], [str(TOY_ENSEMBLE), str(TOY)])
    assert [Path(model.module.__file__).name for model in models] == [TOY.name, TOY_ENSEMBLE.name]


def test_model_file_of_no_run_is_refused(veincast_run, store):
    with pytest.raises(InputError, match="no run uses --model"):
        forecast(veincast_run, store.path, 6, model_file=TOY)


# ---- Ensembles


def test_member_depends_only_on_seed_start_and_index(forecast_toy):
    small = forecast_toy(members=2, seed=5, time="2001-01-03T06")
    large = forecast_toy(members=4, seed=5, time="2001-01-03/2001-01-03", hours=18)
    assert large[MSL].dims == ("time", "number", "prediction_timedelta", "latitude", "longitude")
    xr.testing.assert_equal(large.isel(time=[1], number=[0, 1], prediction_timedelta=[0]), small)


def test_noise_is_standard_normal_and_differs_by_seed_start_and_member(forecast_toy, store):
    period = "2001-01-03/2001-01-04"
    control = forecast_toy(time=period, fields="msl")[MSL]
    ensembles = [forecast_toy(time=period, fields="msl", members=25, seed=seed)[MSL] for seed in (0, 1)]
    noise = (xr.concat(ensembles, "seed") - control).mean(["latitude", "longitude"]) * 10 / store.std[-1]
    assert abs(noise.mean()) < 0.15
    for dimension in "seed", "time", "number":
        assert noise.var(dimension, ddof=1).mean() == pytest.approx(1, abs=0.25)


def test_member_is_independent_of_the_batch(ensemble_run, store):
    model = inference.TrainedModel(ensemble_run, [str(TOY_ENSEMBLE)])
    time_indices = np.array([3, 9, 9])
    members = np.array([2, 0, 7])
    history = torch.from_numpy(store.values[time_indices, None])
    starts = store.times[time_indices]
    batched = next(model(history, starts, [12], members=members, seed=1))
    rows = [next(model(history[[row]], starts[[row]], [12], members=members[[row]], seed=1)) for row in range(3)]
    torch.testing.assert_close(batched, torch.cat(rows), rtol=0, atol=0)


def test_members_are_independent_of_the_rank_count(run_torchrun, forecast_toy, ensemble_run, store, tmp_path):
    options = "--input", store.path, "--hours", 12, "--members", 3, "--seed", 4, "--no-figures"
    run_torchrun(2, "forecast.py", ensemble_run, "--model", TOY_ENSEMBLE, *options, "--out", tmp_path / "f.zarr")
    xr.testing.assert_equal(load_forecast(tmp_path / "f.zarr"), forecast_toy(hours=12, members=3, seed=4))


def test_members_of_a_deterministic_model_are_refused_with_a_working_command(run_command, veincast_run, store):
    with pytest.raises(InputError, match="--recipe ensemble") as error:
        forecast(veincast_run, store.path, 6, members=2)
    arguments = shlex.split(str(error.value).partition("train.py ")[2])
    run_command("train", *arguments, "--max-steps", 2)
    members = forecast(arguments[-1], store.path, 6, members=2)[MSL]
    assert not members.isel(number=0, drop=True).equals(members.isel(number=1, drop=True))


def test_states_are_released_as_they_are_written(ensemble_run, store):
    job = ForecastJob(ensemble_run, store.path, 60, members=10, model_file=TOY_ENSEMBLE)
    state_references = []

    def write_state(index, state):
        state_references.append(weakref.ref(state))
        assert sum(reference() is not None for reference in state_references) <= 3

    job.run(write_state)
    assert len(state_references) == 100


# ---- Output files


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_exported_forecast_scores_as_its_run_does(run_command, toy_run, store, tmp_path, suffix, disable_figures):
    path = tmp_path / f"export{suffix}"
    period = "2001-01-10/2001-01-15"
    run_command(
        "forecast", toy_run, "--model", TOY, "--input", store.path, "--time", period, "--hours", 18, "--out", path
    )
    options = "--split", "all", "--leads", "6,18,24", "--fields", "z,msl", "--out", tmp_path / "scores"
    run_command("evaluate", toy_run, "--model", TOY, "--forecast", path, *options)
    table = pd.read_csv(tmp_path / "scores/scores.csv", index_col=["model", "field", "lead_hours"]).sort_index()
    table = table.select_dtypes("number")
    assert len(table.loc[path.name]) == 6
    assert table.loc[path.name, "msl", 6].starts == 12
    pd.testing.assert_frame_equal(table.loc[path.name], table.loc["run"].drop(24, level=1), rtol=1e-4)
    file = load_forecast(path)
    assert file.geopotential.dims == ("time", "prediction_timedelta", "level", "latitude", "longitude")
    assert file[MSL].units == "Pa"
    assert "synthetic" in file.attrs
    xr.testing.assert_equal(file, forecast(toy_run, store.path, 18, time=period, model_file=TOY))


def test_file_has_valid_times_heights_and_identity(write_toy_forecast, ensemble_run, tmp_path):
    path = write_toy_forecast(tmp_path / "f.nc")
    file = load_forecast(path)
    np.testing.assert_array_equal(file.valid_time, np.array([["2001-01-16T00", "2001-01-16T06"]], "M8[s]"))
    assert file.checkpoint_sha256 == hashlib.sha256((ensemble_run / "best.pt").read_bytes()).hexdigest()
    assert file.model_sha256 == hashlib.sha256(TOY_ENSEMBLE.read_bytes()).hexdigest()
    assert file.version == nanoweather.__version__
    with netCDF4.Dataset(path) as raw:
        heights = {
            name: raw[coordinate][:].item()
            for name in file
            for coordinate in getattr(raw[name], "coordinates", "").split()
            if raw[coordinate].standard_name == "height"
        }
    assert heights == {"2m_temperature": 2, "10m_u_component_of_wind": 10}


def test_level_that_the_model_lacks_is_nan(forecast_toy):
    is_nan = forecast_toy().temperature.isnull().mean(["time", "prediction_timedelta", "latitude", "longitude"])
    assert is_nan.to_series().to_dict() == {500: 1, 850: 0}


def test_valid_time_layout_has_the_same_values(write_toy_forecast, tmp_path):
    default_path = write_toy_forecast(tmp_path / "default.nc")
    valid_time_path = write_toy_forecast(tmp_path / "valid.nc", "--layout", "valid-time")
    file = load_forecast(valid_time_path)
    assert file.geopotential.dims == ("time", "level", "latitude", "longitude")
    np.testing.assert_array_equal(file.time, np.array(["2001-01-16T00", "2001-01-16T06"], "M8[s]"))
    with (
        forecast_file.open_first_rollout(default_path) as expected,
        forecast_file.open_first_rollout(valid_time_path) as actual,
    ):
        xr.testing.assert_equal(actual, expected)


@pytest.mark.skipif(not shutil.which("cdo"), reason="CDO is not installed")
def test_cdo_reads_every_variable_of_the_valid_time_layout(write_toy_forecast, tmp_path):
    path = write_toy_forecast(tmp_path / "f.nc", "--layout", "valid-time")
    result = subprocess.run(["cdo", "-s", "copy", path, tmp_path / "copy.nc"], capture_output=True, check=True)
    assert b"warning" not in result.stderr.lower()
    copy = load_forecast(tmp_path / "copy.nc")
    for name, expected in load_forecast(path).variables.items():
        if name == "time" or "latitude" in expected.dims:
            np.testing.assert_array_equal(copy[name], expected)


def test_land_sea_mask_keeps_its_fractions(run_command, train_run, dataset, tmp_path):
    mask = np.zeros((6, 16), np.float32)
    mask[2, 3:5] = 0.02, 0.05
    dataset[[MSL]].assign(lsm=(("latitude", "longitude"), mask)).to_netcdf(tmp_path / "coast.nc")
    run_command("prepare", tmp_path / "coast.nc", "--out", tmp_path / "store")
    run = train_run("--model", TOY, "--max-steps", 1, store_path=tmp_path / "store")
    np.testing.assert_array_equal(forecast(run, dataset, 6, model_file=TOY).land_sea_mask, mask)


def test_checkpoint_without_the_physical_mask_exports_none(toy_run, store, tmp_path):
    saved = torch.load(toy_run / "best.pt")
    del saved["land_sea_mask"]
    torch.save(saved, tmp_path / "early.pt")
    assert "land_sea_mask" not in forecast(tmp_path / "early.pt", store.path, 6, model_file=TOY)


@pytest.mark.parametrize("directory_name", ["run#1", "run?a=1", "a::b", "50%20"])
def test_zarr_path_is_not_parsed_as_a_url(write_toy_forecast, tmp_path, directory_name):
    path = tmp_path / directory_name / "f.zarr"
    for _ in range(2):
        write_toy_forecast(path, "--overwrite")
    assert os.listdir(tmp_path) == [directory_name]
    assert forecast_file.open_first_rollout(path)[MSL].notnull().all()


def test_overwrite_replaces_only_an_earlier_forecast(write_toy_forecast, dataset, tmp_path):
    source_path = tmp_path / "era5.nc"
    dataset.expand_dims(prediction_timedelta=[np.timedelta64(6, "h")]).to_netcdf(source_path)
    original = source_path.read_bytes()
    with pytest.raises(InputError, match="exists"):
        write_toy_forecast(source_path, "--overwrite")
    assert source_path.read_bytes() == original

    path = write_toy_forecast(tmp_path / "f.zarr", "--hours", 6, "--overwrite")
    (tmp_path / "f.zarr.gif").touch()
    with pytest.raises(InputError, match="exists"):
        write_toy_forecast(path)
    write_toy_forecast(path, "--overwrite")
    assert load_forecast(path).prediction_timedelta.size == 2
    assert sorted(os.listdir(tmp_path)) == ["era5.nc", "f.zarr"]


def test_concurrent_forecast_into_the_same_path_is_refused(write_toy_forecast, tmp_path, monkeypatch):
    run_job = ForecastJob.run

    def start_second_forecast(job, write_state):
        monkeypatch.setattr(ForecastJob, "run", run_job)
        with pytest.raises(InputError, match="another process is writing"):
            write_toy_forecast(tmp_path / "f.nc", "--hours", 6, "--overwrite")
        run_job(job, write_state)

    monkeypatch.setattr(ForecastJob, "run", start_second_forecast)
    assert load_forecast(write_toy_forecast(tmp_path / "f.nc")).prediction_timedelta.size == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_the_partial_output(write_toy_forecast, tmp_path, monkeypatch, signal_number):
    monkeypatch.setattr(ForecastJob, "run", lambda job, write_state: signal.raise_signal(signal_number))
    previous_handler = signal.signal(signal_number, lambda number, frame: None)
    try:
        with pytest.raises(SystemExit, match=str(128 + signal_number)):
            write_toy_forecast(tmp_path / "f.nc")
    finally:
        signal.signal(signal_number, previous_handler)
    assert not os.listdir(tmp_path)


def test_rerun_removes_the_partial_output_of_a_killed_forecast(write_toy_forecast, tmp_path, monkeypatch):
    def copy_partial_output(job, write_state):
        shutil.copytree(tmp_path / "running", tmp_path / "killed")  # the files that SIGKILL would leave

    with monkeypatch.context() as patch:
        patch.setattr(ForecastJob, "run", copy_partial_output)
        write_toy_forecast(tmp_path / "running/f.nc")
    assert len(list(tmp_path.glob("killed/.*/**/f.nc"))) == 1
    write_toy_forecast(tmp_path / "killed/f.nc")
    assert os.listdir(tmp_path / "killed") == ["f.nc"]


@pytest.mark.parametrize(("name", "limit_bytes"), [("f.nc", 1000), ("f.nc", 60000), ("f.zarr", 500)])
def test_failed_write_is_reported_and_keeps_the_earlier_forecast(
    write_toy_forecast, tmp_path, capsys, name, limit_bytes
):
    path = write_toy_forecast(tmp_path / name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limits[1]))  # capsys keeps the output in memory
    try:
        with pytest.raises(InputError, match=f"could not write {path}"):
            write_toy_forecast(path, "--hours", 600, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [name]
    assert load_forecast(path).prediction_timedelta.size == 2


@pytest.mark.parametrize("options", [[], ["--members", 2], ["--layout", "valid-time"]], ids=str)
def test_animation_has_one_frame_per_lead(run_command, ensemble_run, store, tmp_path, options):
    image = pytest.importorskip("PIL.Image")
    common = ensemble_run, "--model", TOY_ENSEMBLE, "--input", store.path, "--hours", 18
    run_command("forecast", *common, "--out", tmp_path / "f.nc", *options)
    assert image.open(tmp_path / "f.nc.gif").n_frames == 3
