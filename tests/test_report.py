"""The report's tables, its text formats and its files."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scoring_helpers import compute_cell_areas, convert_store_to_array, make_forecast, read_record, write_similar_store

from nanoweather.data import InputError
from nanoweather.scoring import papers, table_formats, tables

FIELDS = ["z150", "t850", "q500", "t2m"]
LEADS = [6, 72, 168, 240]
# Each model's constant error, and so its RMSE, by [lead, field]: a factor per lead times a scale per field.
SCALES = np.array([1.0, 0.01, 1e-6, 0.01])
ERRORS = {
    "a.nc": np.outer([1, 2, 3, 4], SCALES),
    "b.nc": np.outer([1.5, 3, 2, 8], SCALES * [1, 1, 1, 0.1]),
}
SPECIAL_NAME = "=1+1,$x^^{$ a_b _c_ *d* <b>&amp; [e](f) `g` |%#~--\"'é中"


@pytest.fixture(scope="module")
def truth_store(store, tmp_path_factory):
    return write_similar_store(tmp_path_factory.mktemp("truth") / "store", store, fields=FIELDS, count=120)


@pytest.fixture(scope="module")
def forecast_arguments(truth_store, tmp_path_factory):
    """The arguments of evaluate.py that score the forecasts with ERRORS."""
    directory = tmp_path_factory.mktemp("forecasts")
    arguments = ["--data", truth_store.path, "--split", "all", "--leads", ",".join(map(str, LEADS)), "--no-figures"]
    for name, errors in ERRORS.items():
        make_forecast(truth_store, LEADS, 80, errors).to_netcdf(directory / name)
        arguments += ["--forecast", directory / name]
    return arguments


@pytest.fixture(scope="module")
def report_directory(run_command, forecast_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    run_command(
        "evaluate", *forecast_arguments, "--fields", ",".join(FIELDS), "--reference", "a.nc", "--out", directory
    )
    return directory


def read_table(directory, name, label_count):
    return pd.read_csv(directory / "tables" / f"{name}.csv", index_col=list(range(label_count)))


def read_markdown_row(directory, section, *labels):
    """Return the cells after `labels` in one table of report.md."""
    text = (directory / "report.md").read_text().split(f"## {section}\n")[1]
    prefix = f"| {' | '.join(labels)} | "
    return next(line for line in text.splitlines() if line.startswith(prefix))[len(prefix) : -2].split(" | ")


def compute_acc(store, lead, error):
    """Return acc_time_mean [fields] of the truth plus a constant `error`, for the starts of the forecast files."""
    values = convert_store_to_array(store)
    y = (values - values[:96].mean("time"))[lead // 6 :][:80:2]
    x = y + error[:, None, None]
    xy, xx, yy = (
        p.weighted(compute_cell_areas(y)).sum(["time", "latitude", "longitude"]) for p in (x * y, x * x, y * y)
    )
    return (xy / np.sqrt(xx * yy)).values


# ---- Table values


def test_score_table_has_the_known_errors(report_directory, truth_store):
    table = read_table(report_directory, "rmse-acc", 2)
    for name, errors in ERRORS.items():
        acc = np.array([compute_acc(truth_store, lead, error) for lead, error in zip(LEADS, errors, strict=True)])
        np.testing.assert_allclose(table[f"{name} RMSE"], errors.T.ravel(), rtol=0.02)  # float32 rounding
        np.testing.assert_allclose(1 - table[f"{name} acc_time_mean"], 1 - acc.T.ravel(), rtol=0.05)


def test_best_is_bold_and_second_best_is_underlined(report_directory):
    assert read_markdown_row(report_directory, "rmse-acc", "z150 (m2 s-2)", "72")[0:4:2] == [
        "**2.000**",
        "<u>3.000</u>",
    ]
    assert read_markdown_row(report_directory, "rmse-acc", "z150 (m2 s-2)", "168")[0:4:2] == [
        "<u>3.000</u>",
        "**2.000**",
    ]
    latex = (report_directory / "tables/rmse-acc.tex").read_text()
    assert re.search(r"z150 \(m2 s-2\) & 72 & \\textbf\{2.000\} & \S+ & \\underline\{3.000\}", latex)


def test_ranked_cells_share_ties_and_skip_nan():
    cells = tables.create_ranked_cells([0.5, np.nan, 0.9, None, 0.9], str, is_higher_better=True)
    assert [cell.rank for cell in cells] == [None, None, 1, None, 1]


def test_average_table_has_the_mean_normalized_error(report_directory, truth_store):
    table = read_table(report_directory, "averages", 1)
    std = convert_store_to_array(truth_store)[:96].std(["time", "latitude", "longitude"]).values
    for name, errors in ERRORS.items():
        acc = np.array([compute_acc(truth_store, lead, error) for lead, error in zip(LEADS, errors, strict=True)])
        assert table.loc[name, "all leads nRMSE"] == pytest.approx((errors / std).mean(), rel=2e-3)
        assert table.loc[name, "from 168 h nRMSE"] == pytest.approx((errors / std)[2:].mean(), rel=2e-3)
        assert 1 - table.loc[name, "from 168 h acc_time_mean"] == pytest.approx(1 - acc[2:].mean(), rel=0.01)


def test_ranking_table_counts_the_best_fields(report_directory):
    table = read_table(report_directory, "rankings", 2)
    assert table.loc["a.nc", "nRMSE best"].to_dict() == {6: 3, 72: 3, 168: 0, 240: 3}
    assert table.loc["b.nc", "acc_time_mean best"].to_dict() == {6: 1, 72: 1, 168: 4, 240: 1}
    assert set(table.loc["a.nc", "nRMSE best or second"]) == {4}
    assert set(table.loc["persistence", "nRMSE best or second"]) == {0}


def test_percent_table_has_the_excess_over_the_best(report_directory, truth_store):
    table = read_table(report_directory, "percent-168-240h", 1)
    columns = ["z150 (m2 s-2) 168 h", "z150 (m2 s-2) 240 h"]
    np.testing.assert_allclose(
        table.loc[["a.nc", "b.nc", "lowest RMSE"], columns], [[50, 0], [0, 100], [2, 4]], atol=0.01
    )
    first, second = ((errors[3] / truth_store.std).mean() for errors in ERRORS.values())
    assert table.loc["b.nc", "scaled average 240 h"] == pytest.approx(100 * (second / first - 1), abs=0.2)
    assert read_markdown_row(report_directory, "percent-168-240h", "a.nc")[:2] == ["+50%", "**4.000**"]


def test_interval_table_is_relative_to_the_reference(report_directory):
    row = read_table(report_directory, "intervals", 2).loc["z150", 72]
    np.testing.assert_allclose(row[["b.nc change", "b.nc low", "b.nc high"]], 50, atol=0.01)  # constant errors
    pair = pd.read_csv(report_directory / "comparisons.csv", index_col=[0, 1, 2, 4]).loc[
        "a.nc", "persistence", "z150", 72
    ]
    np.testing.assert_allclose(
        row[["persistence low", "persistence high"]], [-50 * pair.high, -50 * pair.low], rtol=1e-3
    )


def test_terminal_table_shows_the_intervals(run_command, forecast_arguments, tmp_path, capsys):
    run_command("evaluate", *forecast_arguments, "--reference", forecast_arguments[-3], "--out", tmp_path)
    # From 168 h, the 20 days of starts make fewer than 4 blocks, so there is no interval.
    assert re.search(r"RMSE vs a.nc.*\n(.*\n)*z150 +b.nc +\+50 ±0.0 +\+50 ±0.0 +-33 +\+100\n", capsys.readouterr().out)


def test_averages_cover_only_the_fields_of_all_models(run_command, forecast_arguments, truth_store, tmp_path):
    make_forecast(truth_store, LEADS, 80, 0.5)[["2m_temperature"]].to_netcdf(tmp_path / "t2m.nc")
    run_command("evaluate", *forecast_arguments, "--forecast", tmp_path / "t2m.nc", "--out", tmp_path)
    average = read_table(tmp_path, "averages", 1).loc["a.nc", "all leads nRMSE"]
    assert average == pytest.approx(0.025 / truth_store.std[3], rel=2e-3)


# ---- Published numbers


def test_published_numbers_match_the_papers():
    scores = papers.read_veincast_scores()
    assert scores.shape == (6 * 20 * 5, 2)
    assert scores.loc["VeinCast", "t850", 336].tolist() == [4.59, 0.918]
    assert scores.loc["FuXi", "q300", 72].tolist() == [1.46e-4, 0.783]
    assert scores.loc["GraphCast", "q500", 336].rmse == pytest.approx(1.40e-3)
    assert set(scores.index.unique("field")) == set().union(*papers.PAPERS["veincast"].score_tables.values())
    assert papers.read_veincast_ablations().loc["Wide Baseline"].tolist() == [0.69, 0.754, 0.94, 0.638]
    assert papers.read_hybrid_scores().loc["PredFormer", 60].tolist() == ["457.50", "1.73", "5.70", "7.58", "0.40"]


def test_veincast_tables_label_the_published_numbers(run_command, forecast_arguments, tmp_path):
    run_command("evaluate", *forecast_arguments, "--paper", "veincast", "--published", "--out", tmp_path)
    table = read_table(tmp_path, "veincast-table-2", 2)
    assert list(table.index.unique(0)) == ["t2m (K)", "q500 (kg kg-1)", "t850 (K)"]
    assert table.loc[("t2m (K)", 72), "VeinCast (published) RMSE"] == 2.17
    assert np.isnan(table.loc[("t2m (K)", 6), "VeinCast (published) RMSE"])
    assert read_table(tmp_path, "averages", 1).loc["VeinCast (Stage 1) (published)", "all leads nRMSE"] == 0.64
    for name in "report.md", "tables/veincast-table-2.tex", "tables/averages.tex":
        assert "baselines were retrained" in (tmp_path / name).read_text()


def test_hybrid_tables_label_the_published_numbers(run_command, forecast_arguments, tmp_path):
    run_command("evaluate", *forecast_arguments, "--paper", "hybrids", "--published", "--out", tmp_path)
    assert read_markdown_row(tmp_path, "hybrids-table-2", "PI-IAM4VP (published)") == ["97.17", "0.15"]
    assert read_markdown_row(tmp_path, "hybrids-table-2", "SimVP (published)") == ["+101%", "+67%"]


# ---- Names stay text


@pytest.fixture(scope="module")
def special_report(run_command, forecast_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("special")
    path = shutil.copy(forecast_arguments[-1], directory / f"{SPECIAL_NAME}.nc")
    options = ["--forecast", path, "--paper", "veincast", "--published", "--out", directory]
    run_command("evaluate", *forecast_arguments, *options)
    return directory


def test_no_csv_cell_is_a_formula(special_report):
    cells = [
        cell
        for path in special_report.rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert f"'{SPECIAL_NAME}.nc" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


@pytest.mark.parametrize("text", ["=a", " +a", "-a", "@a", "'a", "''=a", "a", ""])
def test_csv_escaping_is_invertible(text):
    assert table_formats.unescape_csv(table_formats.escape_csv(text)) == text


def test_markdown_escaping_leaves_no_markup():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text = "".join(rng.choice(list("ab_*`[]()<>|\\$~&@:/\n"), 8))
        plain = re.sub(r"\\[\\`*\[\]|_]|&#?\w+;|(?<=[ab])_(?=[ab])", "", table_formats.escape_markdown(text))
        assert not set(plain) & set("_*`[]<>|\\$~&@\n"), text


def test_special_name_is_one_markdown_cell(special_report):
    label = table_formats.escape_markdown(f"{SPECIAL_NAME}.nc")
    assert len(read_markdown_row(special_report, "averages", label)) == 4


def test_latex_escaping_disables_commands():
    assert table_formats.escape_latex(r"\input{a}_1 50%") == r"\textbackslash{}input\{a\}\_1 50\%"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_report_compiles(special_report):
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "report.tex"]
    result = subprocess.run(command, cwd=special_report, capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stdout[-2000:]


# ---- The output directory


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_stale_files_are_removed_and_other_files_are_kept(run_command, report_directory, store, tmp_path):
    directory = shutil.copytree(report_directory, tmp_path / "scores")
    user_files = {"notes.png", "skill-mine.png", "tables/mine.csv"}
    for name in user_files:
        (directory / name).write_text("mine")
    run_command("evaluate", "--data", store.path, "--leads", 6, "--no-figures", "--out", directory)
    assert not (directory / "tables/percent-168-240h.csv").exists()
    assert list_files(directory) == user_files | set(read_record(directory)["files"])


def test_figures_of_a_record_without_a_file_list_are_removed(run_command, store, tmp_path):
    (tmp_path / "record.json").write_text(json.dumps(dict(definitions={}, models={}, starts={})))
    for name in "scores.csv", "skill.png", "diagnostics-2.png", "example.nc", "mine.png":
        (tmp_path / name).write_text("old")
    run_command("evaluate", "--data", store.path, "--leads", 6, "--no-figures", "--out", tmp_path)
    assert list_files(tmp_path) - set(read_record(tmp_path)["files"]) == {"mine.png"}


def test_record_cannot_remove_files_outside_the_directory(run_command, report_directory, store, tmp_path):
    directory = shutil.copytree(report_directory, tmp_path / "scores")
    outside = tmp_path / "outside.csv"
    outside.write_text("mine")
    record = read_record(directory)
    record["files"] += ["../outside.csv", str(outside)]
    (directory / "record.json").write_text(json.dumps(record))
    run_command("evaluate", "--data", store.path, "--leads", 6, "--no-figures", "--out", directory)
    assert outside.exists()


@pytest.mark.parametrize("name", ["report.md", "scores.csv", "record.json"])
def test_foreign_file_is_not_overwritten(run_command, store, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="was not written by evaluate"):
        run_command("evaluate", "--data", store.path, "--no-figures", "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"
