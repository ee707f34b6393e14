"""The demo atmosphere has realistic magnitudes, balances and cycles."""

import numpy as np
import pandas as pd
import pytest

from nanoweather import data
from nanoweather.ingest import synthetic

GLOBAL_GRID = [-84.375 + 11.25 * row for row in range(16)], [11.25 * column for column in range(32)]


def test_magnitudes_are_those_of_era5(real_data_directory, tmp_path):
    store = synthetic.write_store(tmp_path, data.FIELDS, *GLOBAL_GRID, 30, 365)
    era5 = pd.read_csv(real_data_directory / "era5-statistics.csv", index_col="field").loc[store.fields]
    assert (abs(store.mean - era5["mean"]) / era5["std"]).max() < 2.5
    assert (store.std / era5["std"]).between(1 / 3, 3).all()


def test_balance_is_hydrostatic_and_approximately_geostrophic():
    latitudes = np.arange(30, 60.1, 0.25)
    atmosphere = synthetic.Atmosphere(latitudes, np.arange(0, 60.1, 0.25))
    above, middle, below = (atmosphere.compute_level(level, np.array([4e6])) for level in (495, 500, 505))
    np.testing.assert_allclose(above["z"] - below["z"], 287.05 * middle["t"] * np.log(505 / 495), rtol=1e-4)
    latitude = np.radians(latitudes)[:, None]
    coriolis = 2 * 7.292e-5 * np.sin(latitude)
    dz_dy, dz_dx = np.gradient(middle["z"][0], 6.371e6 * np.radians(0.25))
    assert np.abs(dz_dx / np.cos(latitude) / coriolis - middle["v"][0]).mean() < 0.01 * middle["v"].std()
    assert np.abs(-dz_dy / coriolis - middle["u"][0]).mean() < 0.25 * middle["u"].std()


@pytest.fixture
def midlatitudes():
    return synthetic.Atmosphere([-45, 45], np.arange(0, 360, 2))


def test_seasons_are_opposite_in_the_hemispheres(midlatitudes):
    january, july = midlatitudes.compute_surface(np.array([15, 196]) * 86400.0)["t2m"].mean(-1)
    assert july[1] > january[1] + 3
    assert july[0] < january[0] - 3


def test_greenwich_is_warmest_at_12_utc(midlatitudes):
    temperatures = midlatitudes.compute_surface(np.arange(240) * 21600.0)["t2m"][:, 1, 0]
    assert temperatures.reshape(-1, 4).mean(0).argmax() == 2


def test_waves_travel_eastward(midlatitudes):
    earlier, later = midlatitudes.compute_level(500, np.array([0, 21600.0]))["v"]
    assert 0 < min(range(-5, 6), key=lambda shift: np.abs(np.roll(earlier, shift, 1) - later).sum()) < 4


def test_values_do_not_depend_on_the_grid_or_step(tmp_path):
    fine = synthetic.write_store(tmp_path / "fine", ["q850", "msl"], range(-90, 91, 15), range(0, 360, 30), 1, 13)
    coarse = synthetic.write_store(tmp_path / "coarse", ["msl", "q850"], [0, 30], [60, 120], 6, 3)
    np.testing.assert_allclose(coarse.values, fine.values[::6, ::-1, 6:9:2, 2:5:2], rtol=1e-6)


def test_unknown_field_is_refused(tmp_path):
    with pytest.raises(data.InputError, match="no field vo850"):
        synthetic.write_store(tmp_path, ["vo850"], [0], [0], 6, 3)


@pytest.mark.usefixtures("disable_figures")
def test_training_without_data_first_says_that_it_is_synthetic(run_command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = "fields=z500,msl", "dim=4", "latent_dim=4", "batch_size=50"
    run_command("train", "--model", "veincast", "--max-steps", 1, "--set", *settings)
    first_line, second_line, *_ = capsys.readouterr().out.splitlines()
    assert "SYNTHETIC" in first_line
    assert second_line.endswith("python prepare.py global-1.5deg")
    assert (tmp_path / "runs/veincast-demo/best.pt").exists()
