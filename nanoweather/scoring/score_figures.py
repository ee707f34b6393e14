"""Figures of scores. Each function writes one PNG file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib import colormaps

from nanoweather import data
from nanoweather.scoring import drawing, tables
from nanoweather.scoring.results import DEFAULT_BASELINES, Results

MAX_MAP_COLUMNS = 4
ERROR_QUANTILE = 0.995  # of the absolute errors, at which their color scale ends


def format_title(results: Results, title: str) -> str:
    """Return `title`, labeled if the data are synthetic."""
    return title + (drawing.SYNTHETIC_NOTE if results.record["synthetic"] else "")


def select_example_leads(leads: Sequence[int]) -> list[int]:
    """Return the first, middle and last of `leads`."""
    return sorted({leads[0], leads[len(leads) // 2], leads[-1]})


def draw_by_lead(axes: Any, results: Results, scores: pd.DataFrame, column: str, label: str) -> None:
    """Draw one curve for each model from `scores`, which has one row for each model and lead."""
    by_model = {model: scores[scores.model == model] for model in results.models}
    curves = {model: (rows.lead_hours, rows[column]) for model, rows in by_model.items()}
    drawing.draw_curves(axes, curves, "lead (h)", label, marker="." if len(results.leads) <= 20 else "")
    axes.locator_params("x", nbins=6, integer=True, steps=[1, 1.2, 2.4, 3, 4.8, 6, 10])


def limit_error_axis(axes: Any, scores: pd.DataFrame, column: str) -> None:
    """Start the y axis at 0, and cut off a diverging forecast, which would flatten all other curves."""
    finite = scores[np.isfinite(scores[column])]
    top = min(finite[column].max(), 2.5 * finite[column][finite.model.isin(DEFAULT_BASELINES)].max())
    axes.set_ylim(0, 1.05 * top if top > 0 else None)


def plot_skill(path: Path, results: Results, fields: Sequence[str]) -> None:
    """RMSE and ACC by lead: the hybrid paper's Figures 5 and 11."""
    with drawing.open_grid(path, format_title(results, "Skill by lead"), (2, len(fields)), (3.3, 2.6)) as grid:
        for (rmse_axes, acc_axes), field in zip(grid.T, fields, strict=True):
            scores = results.scores[results.scores.field == field]
            draw_by_lead(rmse_axes, results, scores, "rmse", f"RMSE ({results.units[field]})")
            limit_error_axis(rmse_axes, scores, "rmse")
            rmse_axes.set_title(field)
            draw_by_lead(acc_axes, results, scores, results.acc_column, results.acc_label)
            acc_axes.set_visible(bool(acc_axes.lines))  # a wind speed has no ACC
        drawing.add_legend(grid)


def group_upper_air_fields(results: Results) -> dict[str, list[str]]:
    """Return the scored levels of z, t, q, u and the wind speed."""
    groups = {variable: data.match_fields(variable, list(results.units)) for variable in ("z", "t", "q", "u", "ws")}
    groups["ws"] = [field for field in groups["ws"] if field != "ws10"]
    return {variable: fields for variable, fields in groups.items() if fields}


def plot_variable_skill(path: Path, results: Results) -> None:
    """Normalized RMSE by lead, averaged over each variable's levels: the hybrid paper's Figures 1, 2, 6 and 7."""
    groups = group_upper_air_fields(results)
    with drawing.open_grid(path, format_title(results, "Error by variable"), (1, len(groups)), (3.3, 2.8)) as grid:
        for axes, (variable, fields) in zip(grid[0], groups.items(), strict=True):
            common = tables.select_common_scores(results, fields)
            means = common.groupby(["model", "lead_hours"], as_index=False).nrmse.mean(skipna=False)
            draw_by_lead(axes, results, means, "nrmse", "normalized RMSE")
            limit_error_axis(axes, means, "nrmse")
            axes.set_title(f"{variable} (levels: {common.field.nunique()})")
        drawing.add_legend(grid)


def plot_scorecard(path: Path, results: Results, leads: Sequence[int], reference: str) -> None:
    """Each model's RMSE relative to that of `reference`, for every field and lead, with its confidence interval."""
    others = [model for model in results.models if model != reference]
    models = [model for model in others if model not in DEFAULT_BASELINES] or others
    fields = list(results.units)
    cells = results.compare_with(reference).reindex(pd.MultiIndex.from_product([models, fields, leads]))
    changes, half_widths = cells.to_numpy().T.reshape(2, len(models), len(fields), len(leads))
    finite = np.abs(changes[np.isfinite(changes)])
    limit = float(np.clip(np.quantile(finite, 0.95), 1, 100)) if finite.size else 100
    is_inconclusive = np.abs(changes) <= half_widths

    # The layout is computed here, in inches: an automatic one would measure thousands of texts.
    column_count = min(len(models), 3)
    row_count = math.ceil(len(models) / column_count)
    panel_size = (max(0.66 * len(leads), 2.0), max(0.17 * len(fields), 0.5))
    cell_size = (panel_size[0] + 0.8, panel_size[1] + 0.8)
    size = (max(column_count * cell_size[0] + 0.2, 7), row_count * cell_size[1] + 1.2)
    title = format_title(results, f"RMSE relative to {reference}")
    with drawing.open_figure(path, title, size, layout=None) as figure:
        for index, model in enumerate(models):
            row, column = divmod(index, column_count)
            left = (size[0] - column_count * cell_size[0]) / 2 + 0.65 + column * cell_size[0]
            axes = add_axes(figure, left, 0.65 + row * cell_size[1], *panel_size)
            colors = np.where(is_inconclusive[index], np.nan, changes[index])
            colormap = colormaps["RdBu_r"].with_extremes(bad="0.85")
            image = axes.imshow(colors, colormap, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
            texts = np.vectorize(tables.format_change, otypes=[object])(changes[index], half_widths[index])
            drawing.draw_cell_texts(axes, texts, is_white=np.abs(colors) > 0.6 * limit)
            axes.set_xticks(range(len(leads)), map(str, leads))
            axes.set_yticks(range(len(fields)), fields, size=7)
            axes.set_title(model, y=1)
            axes.set_xlabel("lead (h)")
        label = "change in RMSE (%) ± 95% confidence interval; gray where the interval includes 0"
        colorbar_axes = add_axes(figure, size[0] / 2 - 2, size[1] - 0.65, 4, 0.12)
        figure.colorbar(image, colorbar_axes, orientation="horizontal", extend="both", label=label)


def add_axes(figure: Any, left: float, top: float, width: float, height: float) -> Any:
    """Add axes at a position in inches from the figure's upper left corner."""
    figure_width, figure_height = figure.get_size_inches()
    bottom = figure_height - top - height
    return figure.add_axes((left / figure_width, bottom / figure_height, width / figure_width, height / figure_height))


def plot_rankings(path: Path, results: Results, leads: Sequence[int]) -> None:
    """On how many fields the first model ranks first, and first or second: the VeinCast paper's Figure 3."""
    model = results.models[0]
    field_count = tables.select_common_scores(results).field.nunique()
    title = format_title(results, f"Rank of {model} among {len(results.models)} models, on {field_count} fields")
    angles = np.linspace(0, 2 * np.pi, len(leads) + 1)
    scores = {"nrmse": "normalized RMSE", results.acc_column: results.acc_label}
    with drawing.open_grid(path, title, (1, 2), (4.2, 3.5), projection="polar") as grid:
        for axes, (column, label) in zip(grid[0], scores.items(), strict=True):
            counts = tables.count_rankings(results, column)
            counts = counts.reindex([(model, lead) for lead in (*leads, leads[0])])  # closes the polygon
            curves = {"best or second": (angles, counts.top_two), "best": (angles, counts["first"])}
            drawing.draw_curves(axes, curves, "", "", marker="o", clip_on=False)
            for line in axes.lines:
                axes.fill(*line.get_data(), color=line.get_color(), alpha=0.15)
            axes.set(xlabel=label, ylim=(0, field_count), theta_zero_location="N", theta_direction=-1)
            axes.set_xticks(angles[:-1], [f"{lead} h" for lead in leads])
            axes.set_yticks(np.unique(np.linspace(0, field_count, 4).round())[1:])
        drawing.add_legend(grid)


def plot_spectra(path: Path, results: Results, fields: Sequence[str], leads: Sequence[int]) -> None:
    """Zonal power spectra at up to three leads. A blurred forecast falls below the truth at high wavenumbers."""
    leads = select_example_leads(leads)
    title = format_title(results, "Zonal power spectra")
    with drawing.open_grid(path, title, (len(leads), len(fields)), (3.3, 2.4)) as grid:
        for (row, column), axes in np.ndenumerate(grid):
            power = results.spectra.power.sel(lead_hours=leads[row], field=fields[column])
            is_drawn = (power.values > 0) & (power.model.values != "persistence")[:, None]  # it repeats the truth's
            curves = {
                model: (power.wavenumber.values, values)
                for model, values in zip(power.model.values.tolist(), np.where(is_drawn, power, np.nan), strict=True)
            }
            drawing.draw_curves(axes, curves, "waves across the grid", f"power (({results.units[fields[column]]})²)")
            drawing.set_log_scale(axes, "x")
            drawing.set_log_scale(axes, "y")
            axes.set_title(f"{fields[column]}, {leads[row]} h")
        drawing.add_legend(grid)


def choose_error_limit(errors: np.ndarray) -> float:
    """Return the end of the color scale for errors [models, H, W]. The median over models ignores a diverged one."""
    finite_errors = [np.abs(error[np.isfinite(error)]) for error in errors]
    quantiles = [np.quantile(error, ERROR_QUANTILE) for error in finite_errors if error.any()]
    return float(np.quantile(quantiles, 0.5, method="lower")) if quantiles else 1.0


def plot_maps(path: Path, results: Results, field: str, lead: int) -> None:
    """The truth and each model's forecast, then their errors: VeinCast's Figures 5 to 18, the hybrids' Figure 12."""
    example = results.example
    assert example is not None
    selected = example.state.sel(field=field, lead_hours=lead)
    names = [name for name in selected.model.values.tolist() if (name, field, lead) in results.indexed_scores.index]
    style = drawing.get_map_style(field, results.units[field])
    states = style.convert(selected.sel(model=["truth", *names]).values)
    errors = states[1:] - states[0]
    error_limit = choose_error_limit(errors)
    painter = drawing.MapPainter(example.latitude.values, example.longitude.values, example.land_sea_mask.values)

    # Two blocks of the same shape, laid out in inches. Each error is at the position of its forecast.
    row_count = math.ceil(len(states) / MAX_MAP_COLUMNS)
    column_count = math.ceil(len(states) / row_count)
    panel_size = (3.4, 3.4 * painter.aspect_ratio)
    cell_size = (panel_size[0] + 0.15, panel_size[1] + 0.35)
    block_height = row_count * cell_size[1] + 0.2
    size = (column_count * cell_size[0] + 1.9, 2 * block_height + 0.7)
    title = format_title(results, f"{field}, {lead} h from {example.start[:16].replace('T', ' ')} UTC")
    error_titles = [f"{name} minus truth" for name in names]
    blocks = [
        (0, states, ["truth", *names], style.colormap, style.get_limits(states[0]), f"{field} ({style.units})"),
        (1, errors, error_titles, "RdBu_r", (-error_limit, error_limit), f"error ({style.units})"),
    ]
    with drawing.open_figure(path, title, size, layout=None) as figure:
        for block_index, maps, titles, colormap, limits, label in blocks[: 2 if names else 1]:
            top = 0.65 + block_index * block_height
            for position, (values, panel_title) in enumerate(zip(maps, titles, strict=True), block_index):
                row, column = divmod(position, column_count)
                axes = add_axes(figure, 0.7 + column * cell_size[0], top + row * cell_size[1], *panel_size)
                image = painter.draw(axes, values, colormap, limits)
                axes.set_title(panel_title, y=1, pad=4)
                if position:
                    axes.set(xticks=[], yticks=[])
                else:  # the truth's ticks apply to all panels
                    axes.locator_params(nbins=4)
                    axes.xaxis.set_major_formatter("{x:g}°E")
                    axes.yaxis.set_major_formatter("{x:g}°N")
                    axes.tick_params(labelsize=7, pad=1, length=2)
            colorbar_axes = add_axes(figure, size[0] - 1.15, top, 0.15, row_count * cell_size[1] - 0.35)
            figure.colorbar(image, colorbar_axes, extend="both", label=label)
        figure.text(
            0.5, 0.1 / size[1], "Magenta is above the color scale, lime is below it, gray is not finite.", ha="center"
        )


def plot_spread(path: Path, results: Results, fields: Sequence[str]) -> None:
    """CRPS, each ensemble's spread beside the RMSE of its mean, and the spread/skill ratio."""
    with drawing.open_grid(path, format_title(results, "Ensemble scores"), (3, len(fields)), (3.3, 2.4)) as grid:
        for (crps_axes, spread_axes, ratio_axes), field in zip(grid.T, fields, strict=True):
            scores = results.scores[results.scores.field == field]
            ensembles = scores[scores.members > 1]
            units = results.units[field]
            draw_by_lead(crps_axes, results, scores, "crps", f"CRPS ({units})")
            limit_error_axis(crps_axes, scores, "crps")
            crps_axes.set_title(field)
            draw_by_lead(spread_axes, results, ensembles, "spread", "")
            for line in spread_axes.lines:
                line.set(linestyle="--", gid=None)
            draw_by_lead(spread_axes, results, ensembles, "rmse", f"RMSE, spread dashed ({units})")
            spread_axes.set_ylim(0, None)
            draw_by_lead(ratio_axes, results, ensembles, "spread_skill", "spread/skill")
            ratio_axes.axhline(1, color="black", linewidth=0.8)
            ratio_axes.set_ylim(0, 1.1 * ratio_axes.get_ylim()[1])
        drawing.add_legend(grid)


def plot_rank_histograms(path: Path, results: Results, fields: Sequence[str], leads: Sequence[int]) -> None:
    """How often the truth has each rank among the members. A calibrated ensemble's histogram is flat."""
    assert results.rank_histograms is not None
    leads = select_example_leads(leads)
    title = format_title(results, "Rank histograms")
    with drawing.open_grid(path, title, (len(leads), len(fields)), (3.3, 2.2)) as grid:
        for (row, column), axes in np.ndenumerate(grid):
            frequencies = results.rank_histograms.frequency.sel(lead_hours=leads[row], field=fields[column])
            curves = {}
            for model, values in zip(results.models, frequencies.reindex(model=results.models).values, strict=True):
                values = values[np.isfinite(values)]
                curves[model] = (np.linspace(0, 1, len(values) + 1), len(values) * np.append(values, values[-1:]))
            drawing.draw_curves(
                axes, curves, "rank of the truth, scaled to 1", "frequency / uniform", drawstyle="steps-post"
            )
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set(title=f"{fields[column]}, {leads[row]} h", ylim=(0, 1.1 * axes.get_ylim()[1]))
        drawing.add_legend(grid)


def plot_diagnostics(path: Path, results: Results, model: str) -> None:
    """A model file's panels, named "title: quantity": bars with one list of labels, a matrix with two, or a map."""
    panels = results.record["diagnostics"][model]
    with drawing.open_grid(path, format_title(results, model), (1, len(panels)), (4.2, 3)) as grid:
        for axes, (name, (nested_values, *labels)) in zip(grid[0], panels.items(), strict=True):
            values = np.array(nested_values)
            heading, _, quantity = name.partition(": ")
            axes.set_title(heading)
            if len(labels) == 1:
                axes.barh(labels[0][::-1], values[::-1])
                axes.set_xlabel(quantity)
            elif labels:
                axes.figure.colorbar(axes.imshow(values, aspect="auto"), ax=axes, label=quantity)
                axes.set_yticks(range(len(values)), labels[0])
                axes.set_xticks(range(values.shape[1]), labels[1])
            else:  # the map may be coarser than the grid
                latitudes, longitudes = (
                    np.array([cell.mean() for cell in np.array_split(results.record["grid"][axis], size)])
                    for axis, size in zip(("latitudes", "longitudes"), values.shape, strict=True)
                )
                image = drawing.MapPainter(latitudes, longitudes).draw(
                    axes, values, "viridis", (values.min(), values.max())
                )
                drawing.label_map_axes(axes)
                axes.figure.colorbar(image, ax=axes, label=quantity)
