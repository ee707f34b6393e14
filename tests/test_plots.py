"""The figures that the commands draw, and plots.py."""

import csv
import json
import shutil

import numpy as np
import pytest
import xarray as xr
from scoring_helpers import TOY_ENSEMBLE, read_record, write_similar_store

from nanoweather.data import InputError
from nanoweather.scoring import drawing

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("matplotlib")

SPECIAL_NAME = "=1+1,$x^^{$"


@pytest.fixture(scope="module")
def run(run_command, store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / SPECIAL_NAME
    options = "--model veincast --size tiny --recipe paper --max-steps 3 --set dim=8 latent_dim=8"
    run_command("train", *options.split(), "--data", store.path, "--out", directory)
    return directory


@pytest.fixture(scope="module")
def scores_directory(run_command, run):
    run_command("evaluate", run, "--fields", "z500,msl", "--leads", "6,12")
    return run / "scores"


@pytest.fixture
def figures(monkeypatch):
    """The figures that are saved, by file name. They are not rendered, which takes most of the time."""
    saved = {}

    def record_figure(canvas, file, **options):
        saved[file.name.rsplit("/")[-1]] = canvas.figure

    monkeypatch.setattr("matplotlib.backends.backend_agg.FigureCanvasAgg.print_png", record_figure)
    return saved


def get_titles(figure):
    return [axes.get_title() for axes in figure.axes if axes.get_title()]


def get_curves(axes):
    return {line.get_gid(): line.get_ydata() for line in axes.lines if line.get_gid()}


# ---- Scores


def test_commands_draw_their_figures_and_names_stay_text(run, scores_directory):
    with (scores_directory / "scores.csv").open() as file:
        assert next(csv.DictReader(file))["model"] == f"'{SPECIAL_NAME}"
    paths = [scores_directory / f"{name}.png" for name in ("skill", "scorecard", "spectra", "maps", "diagnostics-1")]
    for path in *paths, run / "loss.png":
        assert np.asarray(Image.open(path)).std() > 10, path


def test_no_figures_option_removes_earlier_figures(run_command, run, scores_directory, tmp_path):
    directory = shutil.copytree(scores_directory, tmp_path / "scores")
    run_command("evaluate", run, "--split", "val", "--leads", 6, "--no-figures", "--out", directory)
    assert not list(directory.glob("*.png"))


def test_figures_follow_the_chosen_fields_start_and_leads(run_command, store, tmp_path, figures):
    maps = ["--map-fields", "t850,msl", "--map-leads", "12", "--map-start", "2001-01-03T12"]
    options = ["--fields", "z500,z850,t850,msl", "--split", "all", "--leads", "6,12"]
    run_command("evaluate", "--data", store.path, *options, *maps, "--out", tmp_path)
    assert get_titles(figures["skill.png"]) == ["z500", "z850", "t850", "msl"]
    assert get_titles(figures["spectra.png"])[::4] == ["z500, 6 h", "z500, 12 h"]
    assert "maps-t850-12h.png" in figures
    truth_axes, forecast_axes, colorbar_axes, error_axes, _ = figures["maps-msl-12h.png"].axes
    start, valid = store.values[[10, 12], store.fields.index("msl")] / 100
    np.testing.assert_allclose(truth_axes.images[0].get_array(), valid, rtol=1e-6)
    np.testing.assert_allclose(forecast_axes.images[0].get_array(), start, rtol=1e-6)
    np.testing.assert_allclose(error_axes.images[0].get_array(), start - valid, atol=1e-3)
    assert colorbar_axes.get_ylabel() == "msl (hPa)"


@pytest.mark.parametrize(
    ("field", "units", "stored", "displayed"),
    [("z500", "m2 s-2", 54917.24, 560), ("t2m", "K", 273.15, 0), ("q850", "kg kg-1", 0.004, 4), ("tp", "m", 0.5, 0.5)],
)
def test_maps_use_customary_units(field, units, stored, displayed):
    assert drawing.get_map_style(field, units).convert(np.array(stored)) == pytest.approx(displayed, abs=1e-4)


def test_maps_mark_clipped_and_nan_values():
    painter = drawing.MapPainter(np.array([0.0]), np.arange(3.0))
    with drawing.open_grid(None, "", (1, 1), (1, 1)) as grid:
        image = painter.draw(grid[0, 0], np.array([[-1, 2, np.nan]]), "viridis", (0, 1))
    np.testing.assert_allclose(image.to_rgba(image.get_array())[0, :, :3], [[0, 1, 0], [1, 0, 1], [0.5, 0.5, 0.5]])


def test_plots_redraws_the_report_with_another_reference(run_command, scores_directory, tmp_path, figures):
    directory = shutil.copytree(scores_directory, tmp_path / "scores")
    run_command("plots", directory, "--reference", "climatology", "--fields", "msl")
    assert get_titles(figures["skill.png"]) == ["msl"]
    assert read_record(directory)["report"]["reference"] == "climatology"
    with (directory / "scores.csv").open() as file:
        rmse = [float(row["rmse"]) for row in csv.DictReader(file)]  # 4 rows for each of the 3 models
    expected = 100 * (np.array(rmse[:4]) / rmse[8:] - 1)
    np.testing.assert_allclose(figures["scorecard.png"].axes[0].images[0].get_array().ravel(), expected)
    assert get_titles(figures["scorecard.png"]) == [SPECIAL_NAME]


def test_ensemble_and_paper_figures_are_drawn(run_command, store, tmp_path, figures):
    run_command("train", "--model", TOY_ENSEMBLE, "--data", store.path, "--out", tmp_path / "run")
    options = ["--members", 3, "--fields", "z500", "--leads", "6,12", "--paper", "veincast"]
    run_command("evaluate", tmp_path / "run", "--model", TOY_ENSEMBLE, *options)
    frequencies = xr.load_dataarray(tmp_path / "run/scores/rank_histograms.nc")[0, 0, 0]
    np.testing.assert_allclose(get_curves(figures["rank-histograms.png"].axes[0])["run"][:4], 4 * frequencies)
    assert set(get_curves(figures["spread.png"].axes[2])) == {"run"}
    assert set(get_curves(figures["rankings.png"].axes[0])) == {"best", "best or second"}
    run_command("plots", tmp_path / "run/scores", "--paper", "hybrids")
    assert get_titles(figures["variables.png"]) == ["z (levels: 1)"]


def test_single_model_has_no_scorecard(run_command, store, tmp_path, figures):
    winds = write_similar_store(tmp_path / "winds", store, fields=["u10", "v10"])
    run_command("evaluate", "--data", winds.path, "--fields", "ws10", "--leads", 6, "--out", tmp_path / "scores")
    assert set(figures) == {"skill.png", "spectra.png", "maps.png"}
    run_command("plots", tmp_path / "scores")


def test_plots_reads_scores_with_a_single_field_example(run_command, scores_directory, tmp_path, figures):
    """Earlier releases wrote no list of files, and one field at one lead into example.nc."""
    for name in "scores.csv", "comparisons.csv", "spectra.nc":
        shutil.copy(scores_directory / name, tmp_path)
    record = read_record(scores_directory)
    new_keys = {"files", "report", "runs", "derived_fields", "samples_excluded_for_training_period"}
    (tmp_path / "record.json").write_text(json.dumps({key: record[key] for key in record.keys() - new_keys}))
    example = xr.load_dataset(scores_directory / "example.nc").squeeze(["field", "lead_hours"], drop=True)
    example.assign_attrs(field="z500", lead_hours=12).to_netcdf(tmp_path / "example.nc")
    run_command("plots", tmp_path)
    assert figures["maps.png"].get_suptitle().startswith("z500, 12 h")


@pytest.mark.parametrize("name", ["scores.csv", "comparisons.csv", "spectra.nc", "record.json"])
@pytest.mark.parametrize("size", [0, 150])
def test_plots_refuses_truncated_scores(run_command, scores_directory, tmp_path, name, size):
    directory = shutil.copytree(scores_directory, tmp_path / "scores")
    (directory / name).write_bytes((directory / name).read_bytes()[:size])
    with pytest.raises(InputError, match=r"damaged|no record\.json"):
        run_command("plots", directory)


# ---- Training logs


def write_run(directory, losses, loss_name="mse"):
    """Write the config.json and log.jsonl of a one-stage run."""
    directory.mkdir()
    stages = [dict(leads=2, loss=loss_name)]
    config = dict(model="toy.py", data=dict(synthetic=True), config=dict(step_hours=6), stages=stages)
    (directory / "config.json").write_text(json.dumps(config))
    records = [dict(kind="val", step=0, stage=1, loss=9.0, persistence=None)]
    records += [dict(kind="train", step=step, stage=1, loss=loss) for step, loss in enumerate(losses, 1)]
    (directory / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return directory


def test_plots_overlays_runs(run_command, tmp_path, figures):
    runs = write_run(tmp_path / "first", [3, 2]), write_run(tmp_path / "second", [4, 1, 0.5])
    run_command("plots", *runs, "--out", tmp_path / "both.png")
    curves = get_curves(figures["both.png"].axes[0])
    assert {name: list(losses) for name, losses in curves.items()} == dict(first=[3, 2], second=[4, 1, 0.5])


def test_overlay_labels_losses_with_different_definitions(run_command, tmp_path, figures):
    runs = write_run(tmp_path / "first", [3, 2]), write_run(tmp_path / "second", [4, 1], "mae")
    run_command("plots", *runs, "--out", tmp_path / "both.png")
    assert list(get_curves(figures["both.png"].axes[0])) == ["first (loss=mse)", "second (loss=mae)"]


def test_unterminated_last_log_line_is_ignored(run_command, tmp_path, figures):
    log_path = write_run(tmp_path / "run", [3, 2, 1]) / "log.jsonl"
    log_path.write_bytes(log_path.read_bytes()[:-9])
    run_command("plots", log_path.parent)
    assert list(get_curves(figures["loss.png"].axes[0])["training"]) == [3, 2]


@pytest.mark.parametrize("losses", [[], [0.0, 0.0], [float("nan"), float("inf")]], ids=str)
def test_log_without_positive_training_losses_is_drawn(run_command, tmp_path, losses):
    run_command("plots", write_run(tmp_path / "run", losses))
    assert (tmp_path / "run/loss.png").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.jsonl", ""),
        ("log.jsonl", '{"epoch": 1}\n'),
        ("log.jsonl", "[1]\n3\n"),
        ("log.jsonl", "text\n"),
        ("log.jsonl", '{"kind": "train", "step": 1, "stage": 7, "loss": 1}\n'),
        ("config.json", "[]"),
        ("config.json", '{"model": '),
    ],
)
def test_plots_refuses_a_foreign_log(run_command, tmp_path, name, text):
    (write_run(tmp_path / "run", [1]) / name).write_text(text)
    with pytest.raises(InputError, match=r"log\.jsonl"):
        run_command("plots", tmp_path / "run")


# ---- Forecast files


@pytest.mark.parametrize("options", [[], ["--layout", "valid-time"]], ids=str)
def test_animation_has_one_frame_per_lead(run_command, run, store, tmp_path, options):
    run_command("forecast", run, "--input", store.path, "--hours", 18, "--out", tmp_path / "forecast.nc", *options)
    with Image.open(tmp_path / "forecast.nc.gif") as animation:
        assert animation.n_frames == 3


def test_plots_refuses_a_foreign_file(run_command, tmp_path):
    (tmp_path / "text.nc").write_text("text")
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "empty.zarr").mkdir()
    xr.Dataset(dict(a=("x", [1]))).to_netcdf(tmp_path / "other.nc")
    for name in "text.nc", "notes.txt", "empty.zarr", "other.nc", "absent":
        with pytest.raises(InputError, match=name):
            run_command("plots", tmp_path / name)
