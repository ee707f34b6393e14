"""Builds the tables of the two papers from results. table_formats.py formats them."""

import math
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from nanoweather.scoring import papers
from nanoweather.scoring.results import Results
from nanoweather.scoring.table_formats import Cell, Table

LONG_RANGE_HOURS = 168
EMPHASIS_NOTE = "The best is bold, and the second best is underlined."

type Formatter = Callable[[float], str]


def format_error(value: float) -> str:
    """Return four significant digits."""
    return f"{value:#.4g}".removesuffix(".")


def format_ratio(value: float) -> str:
    """Return three decimals, for values near 1."""
    return f"{value:.3f}" if abs(value) < 1000 else format_error(value)


def format_percent(value: float) -> str:
    """Return a signed whole percentage."""
    return f"{value:+.0f}%" if abs(value) < 1e5 else f"{value:+.1e}%"


def format_change(change: float, half_width: float) -> str:
    """Return a percentage, with the half-width of its interval if there is one."""
    if not math.isfinite(change):
        return ""
    if abs(change) >= 1e3:
        return f"{change:+.0e}"
    decimals = 1 if abs(change) < 10 else 0
    interval = f" ±{half_width:.{1 if half_width < 10 else 0}f}" if math.isfinite(half_width) else ""
    return f"{change:+.{decimals}f}{interval}"


def create_cell(value: float | None, formatter: Formatter, rank: int | None = None) -> Cell:
    """Return a cell. It is empty for None, which means that the model has no such forecast."""
    if value is None:
        return Cell()
    return Cell("NaN" if math.isnan(value) else formatter(value), float(value), rank)


def create_ranked_cells(values: Sequence[float | None], formatter: Formatter, is_higher_better: bool) -> list[Cell]:
    """Return cells in which the two best finite values are marked. Equal values share a rank."""
    sign = -1 if is_higher_better else 1
    finite = sorted(sign * value for value in values if value is not None and math.isfinite(value))
    ranks = {sign * loss: 1 + finite.index(loss) for loss in finite[:2]}
    return [create_cell(value, formatter, None if value is None else ranks.get(value)) for value in values]


def interleave(*cell_lists: Sequence[Cell]) -> list[Cell]:
    """Return the first cell of each list, then the second of each, and so on."""
    return [cell for cells in zip(*cell_lists, strict=True) for cell in cells]


def label_field(results: Results, field: str) -> str:
    """Return "z500 (m2 s-2)"."""
    return f"{field} ({results.units[field]})"


def select_common_scores(results: Results, fields: Iterable[str] | None = None) -> pd.DataFrame:
    """Return the scores of the fields and leads that every model forecasts, so that their averages are comparable.

    By default the fields are the store's, without wind speeds. With `fields`, models that have none are left out.
    """
    scores = results.scores
    if fields is None:
        fields = set(results.units) - set(results.record.get("derived_fields", ()))
    scores = scores[scores.field.isin(list(fields))]
    model_counts = scores.groupby(["field", "lead_hours"]).model.transform("size")
    return scores[model_counts == scores.model.nunique()]


# ---- The VeinCast paper


def build_score_table(results: Results, fields: Sequence[str], leads: Sequence[int], published: bool) -> Table:
    """Tables 2, 7 and 8: each model's RMSE and ACC by field and lead."""
    rmse = results.indexed_scores.rmse.to_dict()
    acc = results.indexed_scores[results.acc_column].to_dict()
    columns = [(model, name) for model in results.models for name in ("RMSE", results.acc_label)]
    published_scores = papers.read_veincast_scores().to_dict("index") if published else {}
    published_models = list(dict.fromkeys(model for model, _, _ in published_scores))
    columns += [(f"{model} (published)", name) for model in published_models for name in ("RMSE", "ACC")]
    rows = []
    for field in fields:
        for lead in leads:
            keys = [(model, field, lead) for model in results.models]
            cells = interleave(
                create_ranked_cells([rmse.get(key) for key in keys], format_error, is_higher_better=False),
                create_ranked_cells([acc.get(key) for key in keys], format_ratio, is_higher_better=True),
            )
            for model in published_models:
                values = published_scores.get((model, field, lead), {})
                cells += [create_cell(values.get("rmse"), "{:g}".format), create_cell(values.get("acc"), format_ratio)]
            rows.append(([label_field(results, field), str(lead)], cells))
    caption = f"RMSE and {results.acc_label} by field and lead. {EMPHASIS_NOTE}"
    return Table(caption, ["field", "lead (h)"], columns, rows)


def build_average_table(results: Results, published: bool) -> Table:
    """Tables 3 and 4: normalized RMSE and ACC, averaged over fields and leads, and over the long-range leads."""
    scores = select_common_scores(results)
    models = list(scores.model.unique())
    lead_ranges = {"all leads": scores, f"from {LONG_RANGE_HOURS} h": scores[scores.lead_hours >= LONG_RANGE_HOURS]}
    if not published:
        lead_ranges = {group: subset for group, subset in lead_ranges.items() if len(subset)}
    columns = []
    column_cells = []
    for group, subset in lead_ranges.items():
        for column, label in ("nrmse", "nRMSE"), (results.acc_column, results.acc_label):
            means = subset.groupby("model")[column].mean(skipna=False).to_dict()
            values = [means.get(model) for model in models]
            column_cells.append(create_ranked_cells(values, format_ratio, is_higher_better=column != "nrmse"))
            columns.append((group, label))
    rows = [([model], list(cells)) for model, *cells in zip(models, *column_cells, strict=True)]
    if published and rows:
        for model, *values in papers.read_veincast_ablations().itertuples():
            rows.append(([f"{model} (published)"], [create_cell(value, "{:g}".format) for value in values]))
    caption = (
        f"Normalized RMSE (nRMSE) and {results.acc_label}, averaged over the {scores.field.nunique()} fields and "
        f"{scores.lead_hours.nunique()} leads that all models forecast. {EMPHASIS_NOTE}"
    )
    return Table(caption, ["model"], columns, rows)


def count_rankings(results: Results, column: str) -> pd.DataFrame:
    """Return on how many fields each (model, lead_hours) has the best `column` (`first`), or is in the `top_two`."""
    scores = select_common_scores(results)
    ranks = scores.groupby(["field", "lead_hours"])[column].rank("min", ascending=column == "nrmse")
    is_ranked = pd.DataFrame(dict(first=ranks == 1, top_two=ranks <= 2))
    return is_ranked.groupby([scores.model, scores.lead_hours], sort=False).sum()


def build_ranking_table(results: Results, leads: Sequence[int]) -> Table:
    """The counts of Figure 3, for every model."""
    by_error = count_rankings(results, "nrmse")
    counts = by_error.join(count_rankings(results, results.acc_column), suffixes=("", "_acc"))
    columns = [(group, name) for group in ("nRMSE", results.acc_label) for name in ("best", "best or second")]
    rows = [
        ([model, str(lead)], [Cell(str(count), count) for count in values])
        for (model, lead), *values in counts.itertuples()
        if lead in leads
    ]
    field_count = select_common_scores(results).field.nunique()
    caption = f"On how many of {field_count} fields each model ranks first, and first or second."
    return Table(caption, ["model", "lead (h)"], columns, rows)


# ---- The hybrid paper


def create_percent_cells(errors: Sequence[float | None]) -> tuple[list[Cell], Cell]:
    """Return each error in percent above the lowest, and a cell with the lowest. The best model's text is its error."""
    lowest = min((error for error in errors if error is not None and math.isfinite(error)), default=None)
    cells = []
    for error in errors:
        if error is None or lowest is None:
            cells.append(create_cell(error, format_error))
        elif error == lowest:
            cells.append(Cell(format_error(error), 0.0, rank=1))
        else:
            cells.append(create_cell(100 * (error / lowest - 1) if lowest else error * math.inf, format_percent))
    return cells, create_cell(lowest, format_error)


def build_percent_table(results: Results, fields: Sequence[str], leads: Sequence[int], published: bool) -> Table:
    """Tables 1, 2 and 4: the best RMSE of each field and lead, and each other model's percentage above it."""
    common = select_common_scores(results)
    rmse = results.indexed_scores.rmse.to_dict()
    average = common.groupby(["model", "lead_hours"]).nrmse.mean(skipna=False).to_dict()
    errors = {
        (label_field(results, field), f"{lead} h"): [rmse.get((model, field, lead)) for model in results.models]
        for field in fields
        for lead in leads
    }
    errors |= {("scaled average", f"{h} h"): [average.get((model, h)) for model in results.models] for h in leads}
    column_cells, lowest_cells = zip(*map(create_percent_cells, errors.values()), strict=True)
    rows = [([model], list(cells)) for model, *cells in zip(results.models, *column_cells, strict=True)]
    rows.append((["lowest RMSE"], list(lowest_cells)))
    if published:
        rows += build_published_percent_rows([(field, lead) for field in (*fields, "average") for lead in leads])
    caption = (
        "The lowest RMSE of each column in bold, and the percentage by which each other model exceeds it. "
        f"The scaled average is the mean normalized RMSE of {common.field.nunique()} fields, which all models forecast."
    )
    return Table(caption, ["model"], list(errors), rows)


def build_published_percent_rows(columns: Sequence[tuple[str, int]]) -> list[tuple[list[str], list[Cell]]]:
    """Return the hybrid paper's rows for the (field, lead) `columns`. Cells that it does not print are empty."""
    published = papers.read_hybrid_scores()
    texts = published.stack().to_dict()  # by (model, lead_hours, field)
    lowest_cells = [Cell()] * len(columns)
    rows = []
    for model in published.index.unique("model"):
        cells = []
        for index, (field, lead) in enumerate(columns):
            text = texts.get((model, lead, field))
            if text is None:
                cells.append(Cell())
            elif text.endswith("%"):
                cells.append(Cell(text, float(text.removesuffix("%"))))
            else:
                cells.append(Cell(text, 0.0))
                lowest_cells[index] = Cell(text, float(text))
        rows.append(([f"{model} (published)"], cells))
    return [*rows, (["lowest RMSE (published)"], lowest_cells)]


# ---- Intervals, ensembles and the terminal


def build_interval_table(results: Results, fields: Sequence[str], leads: Sequence[int], reference: str) -> Table:
    """Each model's RMSE relative to that of `reference`, with the bounds of the 95% confidence interval."""
    changes = results.compare_with(reference).to_dict("index")
    models = [model for model in results.models if model != reference]
    rows = []
    for field in fields:
        for lead in leads:
            cells = []
            for model in models:
                values = [None] * 3
                if row := changes.get((model, field, lead)):
                    values = [row["change"], row["change"] - row["half_width"], row["change"] + row["half_width"]]
                cells += [create_cell(value, "{:+.1f}".format) for value in values]
            rows.append(([field, str(lead)], cells))
    caption = (
        f"RMSE minus that of {reference}, in percent of the latter, with the 95% confidence interval from low to high. "
        "Negative is better. The interval is NaN where the starts span too short a period."
    )
    columns = [(model, name) for model in models for name in ("change", "low", "high")]
    return Table(caption, ["field", "lead (h)"], columns, rows)


def build_ensemble_table(results: Results, fields: Sequence[str], leads: Sequence[int]) -> Table:
    """Each model's CRPS, and each ensemble's spread/skill ratio."""
    crps = results.indexed_scores.crps.to_dict()
    spread_skill = results.indexed_scores.spread_skill.to_dict()
    ensembles = list(results.scores.model[results.scores.members > 1].unique())
    rows = []
    for field in fields:
        for lead in leads:
            values = [crps.get((model, field, lead)) for model in results.models]
            cells = create_ranked_cells(values, format_error, is_higher_better=False)
            cells += [create_cell(spread_skill.get((model, field, lead)), format_ratio) for model in ensembles]
            rows.append(([label_field(results, field), str(lead)], cells))
    columns = [*(("CRPS", model) for model in results.models), *(("spread/skill", model) for model in ensembles)]
    caption = (
        "Fair CRPS, which is the mean absolute error of a deterministic forecast, and the spread/skill ratio, which is "
        f"1 for a calibrated ensemble. {EMPHASIS_NOTE}"
    )
    return Table(caption, ["field", "lead (h)"], columns, rows)


def build_terminal_tables(results: Results, fields: Sequence[str], leads: Sequence[int], reference: str) -> list[Table]:
    """The tables that evaluate.py prints: one row for each field and model, and one column for each lead."""

    def build_table(heading: str, texts: dict[tuple[str, str, int], str], labels: dict[str, str]) -> Table:
        rows = [
            ([label, model], [Cell(texts.get((model, field, lead), "")) for lead in leads])
            for field, label in labels.items()
            for model in results.models
        ]
        rows = [row for row in rows if any(cell.text for cell in row[1])]
        return Table("", [heading, ""], [("", f"{lead} h") for lead in leads], rows)

    def format_pairs(first: str, second: str) -> dict[tuple[str, str, int], str]:
        return {
            key: f"{error:.4g}" if math.isnan(ratio) else f"{error:.4g} ({ratio:.3f})"
            for key, error, ratio in results.indexed_scores[[first, second]].itertuples()
        }

    labels = {field: f"{field}, {results.units[field]}" for field in fields}
    texts = format_pairs("rmse", results.acc_column)
    average_label = {}
    common = select_common_scores(results)
    if (field_count := common.field.nunique()) > 1:
        averages = common.groupby(["model", "lead_hours"]).nrmse.mean(skipna=False)
        texts |= {(model, "", lead): f"{value:.4f}" for (model, lead), value in averages.items()}
        average_label = {"": f"nrmse, {field_count} fields"}
    tables = [build_table(f"RMSE ({results.acc_label})", texts, labels | average_label)]
    if "crps" in results.scores:
        tables.append(build_table("CRPS (spread/skill)", format_pairs("crps", "spread_skill"), labels))
    changes = results.compare_with(reference).drop("climatology", level="model", errors="ignore")
    if changes.half_width.notna().any():
        texts = {key: format_change(change, half_width) for key, change, half_width in changes.itertuples()}
        tables.append(build_table(f"RMSE vs {reference}, % ±95%", texts, {field: field for field in fields}))
    return tables
