"""Runs a checkpoint's model on states in physical units.

Axes: B forecasts in a batch, M fields, H latitudes, W longitudes.
"""

import hashlib
import inspect
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

import nanoweather
from nanoweather import checkpoint, cli, data, distributed, registry, sources
from nanoweather.ingest import regrid

NOISE_EPOCH = np.datetime64("0001-01-01T00:00")  # starts are counted from here, since seeds cannot be negative


class GriddedFields(Protocol):
    """A model, a store or a source."""

    fields: list[str]
    units: list[str]
    latitudes: np.ndarray
    longitudes: np.ndarray


def has_same_grid(first: GriddedFields, second: GriddedFields) -> bool:
    """Return whether the latitudes and longitudes of `first` and `second` agree."""
    return all(
        len(a) == len(b) and np.allclose(a, b, rtol=0, atol=regrid.COORDINATE_TOLERANCE)
        for a, b in [(first.latitudes, second.latitudes), (first.longitudes, second.longitudes)]
    )


def check_units(expected: GriddedFields, actual: GriddedFields, expected_name: str, actual_name: str) -> None:
    """Raise InputError if a field has different units in `expected` and `actual`."""
    units_by_field = dict(zip(expected.fields, expected.units, strict=True))
    for field, units in zip(actual.fields, actual.units, strict=True):
        expected_units = units_by_field.get(field, units)
        if sources.normalize_units(units) != sources.normalize_units(expected_units):
            raise data.InputError(
                f"{field} is in '{expected_units}' in {expected_name}, but '{units}' in {actual_name}. Convert it"
            )


def check_grid_and_units(expected: GriddedFields, actual: GriddedFields, expected_name: str, actual_name: str) -> None:
    """Raise InputError if `actual` is on another grid than `expected`, or has a field in other units."""
    if not has_same_grid(expected, actual):
        raise data.InputError(
            f"the grid of {expected_name} has {sources.describe_grid(expected.latitudes, expected.longitudes)}, but "
            f"{actual_name} has {sources.describe_grid(actual.latitudes, actual.longitudes)}. "
            "Use data on the first grid: see --resolution and --region of prepare.py"
        )
    check_units(expected, actual, expected_name, actual_name)


def draw_noise(seed: int, start: np.datetime64, member: int, steps: int, noise_dim: int) -> np.ndarray:
    """Return standard normal noise [steps, noise_dim]. Each step's depends only on `seed`, `start` and `member`."""
    start_minutes = (start.astype("M8[m]") - NOISE_EPOCH).astype(int)
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(start_minutes), int(member))))
    return generator.standard_normal((steps, noise_dim), np.float32)


class TrainedModel:
    """The model of a run or checkpoint file, with inputs and outputs in physical units.

    Custom code is imported only from `model_files`, which the user names, never from a path in the checkpoint.
    """

    def __init__(
        self, run: str | Path, model_files: Sequence[str] = (), precision: str = "fp32", compiled: bool = False
    ) -> None:
        if precision not in cli.PRECISIONS:
            raise data.InputError(f"precision must be one of {', '.join(cli.PRECISIONS)}, got {precision!r}")
        self.path = run
        self.precision = precision
        self.saved = saved = checkpoint.load_checkpoint(run)
        self.model_name = registry.match_model_file(saved, model_files)
        self.module = registry.load_model_module(self.model_name)
        with checkpoint.find_checkpoint(run).open("rb") as file:
            self.identity = dict(
                checkpoint_sha256=hashlib.file_digest(file, "sha256").hexdigest(),
                model_sha256=registry.hash_model_file(self.model_name),
                version=nanoweather.__version__,
            )

        config = registry.build_config(self.module, saved["config"])
        self.model = registry.build_model(self.module, config).eval()
        checkpoint.restore_weights(self.model, saved.pop("weights"))
        saved.pop("optimizer", None)  # frees its memory
        self.model.to(distributed.get_device())
        registry.wrap_blocks(self.module, self.model, compiled, recomputed=False)

        self.fields: list[str] = list(saved["fields"])
        self.units: list[str] = list(saved["units"])
        self.latitudes = np.array(saved["latitudes"])
        self.longitudes = np.array(saved["longitudes"])
        self.step_hours: int = config.step_hours
        self.frames: int = config.frames
        self.min_frames: int = getattr(config, "min_frames", None) or config.frames
        self.noise_dim: int = getattr(config, "noise_dim", 0)
        self.is_stochastic = self.noise_dim > 0
        self.takes_mask = "present" in inspect.signature(self.module.forecast).parameters
        self.mean = distributed.to_field_tensor(saved["mean"])  # [M, 1, 1]
        self.std = distributed.to_field_tensor(saved["std"])
        self.static = saved["static"].to(distributed.get_device())  # [2, H, W], standardized

    def require_stochastic(self) -> None:
        """Raise InputError, with the command that trains an ensemble model, unless this model takes noise."""
        if self.is_stochastic:
            return
        options = ["--model", self.model_name, "--data", self.saved["store"], "--init-from", str(self.path)]
        options += ["--recipe", "ensemble", "--out", f"{Path(self.path).resolve()}-ensemble"]
        command = f"{cli.format_command('train')} {shlex.join(options)}"
        if "ensemble" in getattr(self.module, "NAMED_RECIPES", {}):
            remedy = "Fine-tune an ensemble model from it"
        else:
            remedy = f"{self.model_name} has no ensemble recipe. Use veincast, or add one (docs/own-model.md) and run"
        raise data.InputError(
            f"--members needs a stochastic model, and {self.path} is deterministic. {remedy}: {command}"
        )

    def get_input_times(self, starts: np.ndarray) -> np.ndarray:
        """Return the times [B, frames] of the full history of each of `starts`. The last is the start."""
        return starts[:, None] + np.arange(1 - self.frames, 1) * self.step_hours * data.HOUR

    def prepare_inputs(self, history: Tensor, starts: np.ndarray, steps: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the standardized `history`, and the keywords of the model file's `forecast` for `steps` steps."""
        valid_times = starts[:, None] + np.arange(1, steps + 1) * self.step_hours * data.HOUR  # [B, steps]
        keywords = dict(static=self.static, calendar=distributed.to_device(data.encode_calendar(valid_times)))
        return (history.to(distributed.get_device()) - self.mean) / self.std, keywords

    def __call__(
        self,
        history: Tensor,
        starts: np.ndarray,
        leads: Sequence[int],
        present: Tensor | None = None,
        members: Sequence[int] | np.ndarray | None = None,
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """Yield the state [B, M, H, W] at each of the increasing `leads`, in hours.

        history: [B, min_frames to frames, M, H, W], ending at `starts` [B].
        present: [B, M], False for a field that the model must mask.
        members: [B], the ensemble member index of each row. Without it, a stochastic model gets no noise.
        """
        steps = leads[-1] // self.step_hours
        history, keywords = self.prepare_inputs(history, starts, steps)
        if present is not None:
            keywords["present"] = present.to(distributed.get_device())
        if members is not None:
            self.require_stochastic()
            rows = zip(starts, members, strict=True)
            noise = np.stack([draw_noise(seed, start, member, steps, self.noise_dim) for start, member in rows])
            keywords["noise"] = distributed.to_device(noise)  # [B, steps, noise_dim]
        states = self.module.forecast(self.model, history, steps, **keywords)
        for step in range(1, steps + 1):
            with torch.no_grad(), distributed.autocast(self.precision):  # not active in the caller, between yields
                state = next(states)
            if step * self.step_hours in leads:
                yield torch.addcmul(self.mean, state, self.std)


def load_models(
    runs: Sequence[str | Path], model_files: Sequence[str] = (), precision: str = "fp32", compiled: bool = False
) -> list[TrainedModel]:
    """Load each run with its own model file. Raise InputError if one of `model_files` belongs to none of the runs."""
    models = [TrainedModel(run, model_files, precision, compiled) for run in runs]
    used_hashes = {model.identity["model_sha256"] for model in models}
    for model_file in model_files:
        if registry.hash_model_file(model_file) not in used_hashes:
            raise data.InputError(f"no run uses --model {model_file}. Remove that option, or add the run")
    return models
