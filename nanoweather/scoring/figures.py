"""Figures of training logs and of forecast files. score_figures.py has those of scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from PIL import Image

from nanoweather import data, filesystem
from nanoweather.data import InputError
from nanoweather.scoring import drawing
from nanoweather.scoring.fields import select_headline_fields
lazy from nanoweather import forecast_file

MAX_CURVE_POINTS = 50  # the training loss of a stage is averaged down to this many points
MAX_ANIMATION_FRAMES = 60
LOSS_SETTINGS = ("loss", "error_scale", "mask_below_ground", "field_weights", "level_weights")


# ---- Training


@dataclass(frozen=True)
class TrainingLog:
    """The part of a run's config.json and log.jsonl that the figures show."""

    model: str
    is_synthetic: bool
    loss_definition: str  # losses are comparable only between runs that share it
    records: pd.DataFrame  # kind, step, stage, horizon_hours, loss, persistence


def read_training_log(run_directory: Path) -> TrainingLog:
    """Read a run's log. An unterminated last line, which a running or killed job leaves, is ignored."""
    try:
        config = json.loads((run_directory / "config.json").read_bytes())
        lines = (run_directory / "log.jsonl").read_bytes().split(b"\n")[:-1]
        columns = dict(kind=str, step=int, stage=int, loss=float, persistence=float)
        records = pd.DataFrame(map(json.loads, lines), columns=list(columns)).astype(columns)
        horizons = [stage["leads"] * config["config"]["step_hours"] for stage in config["stages"]]
        records["horizon_hours"] = [horizons[stage - 1] for stage in records.stage]
        first_stage = config["stages"][0]
        definition = ", ".join(f"{key}={first_stage[key]}" for key in LOSS_SETTINGS if first_stage.get(key))
        log = TrainingLog(Path(config["model"]).stem, config["data"]["synthetic"], definition, records)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{run_directory} has no config.json and log.jsonl as train.py writes them ({error})"
        ) from None
    if records.empty:
        raise InputError(f"{run_directory / 'log.jsonl'} has no record yet")
    return log


def get_loss_curve(records: pd.DataFrame, kind: str, column: str = "loss") -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the values of `column` in the records of `kind`, which is "train" or "val"."""
    points = records.loc[records.kind == kind, ["step", column]]
    if kind == "train":
        points = points.groupby(np.arange(len(points)) * MAX_CURVE_POINTS // max(len(points), 1)).mean()
    return points.step.to_numpy(), points[column].to_numpy()


def draw_loss_curves(axes: Any, curves: dict[str, tuple[np.ndarray, np.ndarray]], label: str, title: str) -> None:
    """Draw losses by optimizer step, on a logarithmic scale."""
    drawing.draw_curves(axes, curves, "optimizer step", label, marker=".")
    drawing.set_log_scale(axes, "y")
    axes.locator_params("x", nbins=5, integer=True)
    axes.set_title(title)


def plot_training_curves(run_directory: Path) -> None:
    """Write loss.png, with one panel for each stage, since each stage's loss covers other leads."""
    log = read_training_log(run_directory)
    title = log.model + (drawing.SYNTHETIC_NOTE if log.is_synthetic else "")
    stages = log.records.groupby(["stage", "horizon_hours"])
    with drawing.open_grid(run_directory / "loss.png", title, (1, len(stages)), (3.8, 3)) as grid:
        for axes, ((stage, hours), records) in zip(grid[0], stages, strict=True):
            curves = dict(
                training=get_loss_curve(records, "train"),
                validation=get_loss_curve(records, "val"),
                persistence=get_loss_curve(records, "val", "persistence"),
            )
            draw_loss_curves(axes, curves, "loss (standardized units)", f"stage {stage}: {hours} h ahead")
        drawing.add_legend(grid)


def plot_run_comparison(path: Path, run_directories: Sequence[Path], names: Sequence[str]) -> None:
    """Overlay the runs' losses, with one column for each rollout length. With gammas, the hybrid paper's Figure 8."""
    logs = list(map(read_training_log, run_directories))
    title = "Loss by run"
    if len({log.loss_definition for log in logs}) > 1:
        title += ": the definitions of the loss differ"
        names = [f"{name} ({log.loss_definition})" for name, log in zip(names, logs, strict=True)]
    if any(log.is_synthetic for log in logs):
        title += drawing.SYNTHETIC_NOTE
    horizons = sorted({hours for log in logs for hours in log.records.horizon_hours})
    with drawing.open_grid(path, title, (2, len(horizons)), (3.8, 2.8)) as grid:
        for column, hours in zip(grid.T, horizons, strict=True):
            for axes, kind, label in zip(column, ("train", "val"), ("training loss", "validation loss"), strict=True):
                curves = {
                    name: get_loss_curve(log.records[log.records.horizon_hours == hours], kind)
                    for name, log in zip(names, logs, strict=True)
                }
                draw_loss_curves(axes, curves, label, f"{hours} h ahead")
        drawing.add_legend(grid)


# ---- Forecasts


def write_animation(path: Path) -> None:
    """Write PATH.gif: one field of a forecast file, from its first start and member."""
    with forecast_file.open_first_rollout(path) as dataset:
        fields = {}
        for variable in dataset.data_vars.values():
            if "prediction_timedelta" in variable.dims and "short_name" in variable.attrs:
                for level in variable.level.values if "level" in variable.dims else [None]:
                    states = variable if level is None else variable.sel(level=level)
                    if states[0].notnull().any():  # a level that the model lacks is NaN
                        fields[f"{variable.short_name}{level or ''}"] = states
        if not fields:
            raise InputError(f"{path} has no finite field that forecast.py wrote")
        field = select_headline_fields(list(fields))[0]
        stride = -(-dataset.prediction_timedelta.size // MAX_ANIMATION_FRAMES)
        states = fields[field][::stride].load()
        land_sea_mask = dataset.land_sea_mask.values if "land_sea_mask" in dataset else None
        note = drawing.SYNTHETIC_NOTE if "synthetic" in dataset.attrs else ""

    style = drawing.get_map_style(field, states.units)
    values = style.convert(states.values)
    painter = drawing.MapPainter(states.latitude.values, states.longitude.values, land_sea_mask)
    title = f"{field} from {states.time.dt.strftime('%Y-%m-%d %H:%M').item()} UTC{note}"
    frames = []
    with drawing.open_grid(None, title, (1, 1), (7, 3.1)) as grid:
        axes = grid[0, 0]
        image = painter.draw(axes, values[0], style.colormap, style.get_limits(values))
        drawing.label_map_axes(axes)
        axes.figure.colorbar(image, ax=axes, label=f"{field} ({style.units})")
        for lead, state in zip(states.prediction_timedelta.values // data.HOUR, values, strict=True):
            image.remove()
            image = painter.draw(axes, state, style.colormap, image.get_clim())
            axes.set_title(f"+{lead} h")
            axes.figure.canvas.draw()
            axes.figure.set_layout_engine("none")  # the first frame's layout applies to all frames
            frames.append(Image.fromarray(np.asarray(axes.figure.canvas.buffer_rgba())).convert("RGB"))
    palette = frames[0].quantize()
    first_frame, *other_frames = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    with filesystem.atomic_write(Path(f"{path}.gif")) as file:
        first_frame.save(file, "GIF", save_all=True, append_images=other_frames, duration=250, loop=0, optimize=False)
