"""Creates the plan of a new run from the command line, and schedules its stages."""

import argparse
import dataclasses
import math
import platform
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from nanoweather import __version__, checkpoint, cli, data, distributed, registry
from nanoweather.data import InputError
from nanoweather.ingest import synthetic
from nanoweather.training import fine_tuning, statistics
from nanoweather.training.config import (
    GRID_KEYS,
    STORE_KEYS,
    apply_overrides,
    compute_loss_weights,
    get_default_recipe,
    get_default_settings,
    split_assignments,
)
from nanoweather.training.plan import Plan, Stage, Statistics

MAX_GLOBAL_BATCH = 2**16
# A forward pass costs at most a third of a training step, so this many validation samples per training sample keep
# validation under a tenth of a stage.
VALIDATION_RATIO = 0.25
VALIDATIONS_PER_STAGE = 4  # besides that of its initial weights; more if it has more epochs
VALIDATIONS_PER_RUN = 16  # a stage with a small fraction of the steps validates less often, on more samples
MIN_VALIDATION_SAMPLES = 8


def get_default_store_path(name: str) -> Path:
    """Return the store that a model uses without --data, if it exists."""
    return Path("stores", getattr(registry.load_model_module(name), "STORE", Path(name).stem))


def find_store_path(args: argparse.Namespace, name: str) -> Path | None:
    """Return the store that the options select, or None for the demo atmosphere."""
    if args.data:
        return Path(args.data)
    default_path = get_default_store_path(name)
    return default_path if default_path.exists() and not args.demo else None


def get_output_directory(args: argparse.Namespace) -> Path:
    """Return --out, or its default."""
    if args.out:
        return Path(args.out)
    name = registry.resolve_model_name(args.model)
    label = Path(name).stem
    return Path("runs", label if find_store_path(args, name) else f"{label}-demo")


def create_plan(args: argparse.Namespace) -> Plan:
    """Return the plan of a new run. Nothing is written, except the demo store."""
    if not args.model:
        raise InputError(f"{args.out} holds no run to resume. Name a model, such as --model veincast")
    name = registry.resolve_model_name(args.model)
    module = registry.load_model_module(name)
    store_path = find_store_path(args, name)
    parent = fine_tuning.load_parent(args.init_from, name, args.size) if args.init_from else {}
    size = args.size or parent.get("size") or ("paper" if store_path else "tiny")
    recipe_name = args.recipe or parent.get("recipe") or get_default_recipe(module, size)

    settings, recipe = get_default_settings(name, size, recipe_name)
    if parent:
        settings, recipe = fine_tuning.inherit_settings(module, parent, recipe_name, recipe)
    settings, stage_recipes = apply_overrides(module, settings, recipe, args.set)
    overrides = split_assignments(args.set)
    for key in overrides:
        if key in STORE_KEYS and (store_path or key not in GRID_KEYS):
            raise InputError(f"the store decides {key}. Choose fields and region with {cli.format_command('prepare')}")

    config = registry.build_config(module, settings)
    store = data.Store(store_path) if store_path else open_demo_store(name, size, config)
    if config.step_hours % store.step_hours:
        raise InputError(
            f"{Path(name).stem} steps {config.step_hours} h, but the times in {store.path} are {store.step_hours} h "
            f"apart. Use finer data, or --set step_hours={store.step_hours}"
        )
    if parent:
        fine_tuning.check_fields(args.init_from, parent, store)
    is_paper_run = name in registry.MODELS and size == "paper" and recipe_name == "paper" and not args.max_steps
    stages = schedule_stages(stage_recipes, store, config, args.max_steps, is_paper_run)
    for stage in stages:
        check_loss_settings(stage, store, config)
    field_statistics = get_statistics(store, config.step_hours, parent)
    return Plan(
        model=name,
        size=size,
        config=add_store_settings(module, settings, store, field_statistics, parent),
        stages=stages,
        seed=args.seed or 0,
        max_steps=args.max_steps,
        init_from=str(Path(args.init_from).resolve()) if parent else None,
        statistics=field_statistics,
        data={key: value for key, value in dataclasses.asdict(store.manifest).items() if key != "source"},
        store=str(store.path.resolve()),
        out=str(get_output_directory(args)),
        versions=dict(python=platform.python_version(), torch=str(torch.__version__), numpy=np.__version__),
        version=__version__,
        recipe=recipe_name,
        overrides=overrides,
        model_sha256=registry.hash_model_file(name),
        store_fingerprint=store.fingerprint,
        training_periods=checkpoint.merge_periods(
            [*parent.get("training_periods", []), store.manifest.splits["train"]]
        ),
    )


def open_demo_store(name: str, size: str, config: Any) -> data.Store:
    """Announce that the data is synthetic, and return the demo store for the fields, grid and step of `config`."""
    source = get_default_store_path(name).name if name in registry.MODELS else "SOURCE --out STORE"
    distributed.print_rank_zero(f"Training the {size} size on the SYNTHETIC demo atmosphere, not on real weather.")
    distributed.print_rank_zero(f"To get real data: {cli.format_command('prepare')} {source}")
    return synthetic.get_demo_store(config.fields, config.latitudes, config.longitudes, config.step_hours)


def get_statistics(store: data.Store, step_hours: int, parent: Mapping[str, Any]) -> Statistics:
    """Return the store's statistics, except for those that the weights of `parent` depend on."""
    source = parent or vars(store.manifest)
    parent_config = parent.get("config", {})
    if parent_config.get("change_std") and parent_config["step_hours"] == step_hours:
        change_std = list(parent_config["change_std"])
    else:
        change_std = statistics.compute_change_std(store, step_hours)
    return Statistics(list(source["mean"]), list(source["std"]), change_std)


def add_store_settings(
    module: ModuleType,
    settings: dict[str, Any],
    store: data.Store,
    field_statistics: Statistics,
    parent: Mapping[str, Any],
) -> dict[str, Any]:
    """Return `settings` with the store's values for those STORE_KEYS that the model's Config has."""
    values = vars(store.manifest) | vars(field_statistics)
    if "max_abs" in settings:
        max_abs = statistics.compute_max_abs(store, field_statistics.mean, field_statistics.std)
        values["max_abs"] = np.maximum(max_abs, parent.get("config", {}).get("max_abs") or 0).tolist()
    settings = settings | {key: tuple(values[key]) for key in STORE_KEYS if key in settings}
    registry.build_config(module, settings)
    return settings


def check_loss_settings(stage: Stage, store: data.Store, config: Any) -> None:
    """Refuse a loss that the store or the model does not support."""
    compute_loss_weights(store.fields, stage)
    if stage.mask_below_ground and store.surface_pressure is None:
        raise InputError(f"mask_below_ground needs surface pressure, and the source of {store.path} had none")
    if stage.loss == "crps" and not getattr(config, "noise_dim", 0):
        raise InputError("loss=crps needs a stochastic model, with Config.noise_dim > 0. Use --recipe ensemble")
    if (stage.loss == "crps") != (stage.members > 1):
        raise InputError(
            f"members must be at least 2 with loss=crps and 1 otherwise, got members={stage.members} loss={stage.loss}"
        )


# ---- The schedule


def count_windows(store: data.Store, split: str, config: Any, leads: int) -> int:
    """Return the number of samples with `leads` targets in `split`. Refuse a split that has none."""
    is_long_enough = config.frames + leads <= len(store.times)
    if is_long_enough and (count := len(data.Windows(store, split, config.frames, leads, config.step_hours))):
        return count
    raise InputError(
        f"the {split} split of {store.path} has {store.get_split_mask(split).sum()} times and no sample of "
        f"{config.frames} inputs and {leads} targets {config.step_hours} h apart. "
        f"Prepare a longer --{split} period, or shorten the sample with --set (leads, step_hours, frames)"
    )


def schedule_stages(
    recipes: list[dict[str, Any]], store: data.Store, config: Any, max_steps: int | None, is_paper_run: bool
) -> list[Stage]:
    """Convert each stage's epochs into optimizer steps, scaled to a total of `max_steps` if that is given."""
    recipes = [recipe for recipe in recipes if recipe["epochs"] > 0][:max_steps]
    if not recipes:
        raise InputError("epochs is 0 in every stage, so there is nothing to train")
    global_batches = [recipe["batch_size"] * recipe["accumulate"] * distributed.WORLD_SIZE for recipe in recipes]
    if max(global_batches) > MAX_GLOBAL_BATCH:
        raise InputError(
            f"batch_size x accumulate x ranks must be at most {MAX_GLOBAL_BATCH}, got {max(global_batches)}"
        )
    epoch_lengths = [
        math.ceil(count_windows(store, "train", config, recipe["leads"]) / global_batch)
        for recipe, global_batch in zip(recipes, global_batches, strict=True)
    ]
    validation_count = count_windows(store, "val", config, 1)
    step_counts = [math.ceil(recipe["epochs"] * length) for recipe, length in zip(recipes, epoch_lengths, strict=True)]
    if max_steps:  # one step for each stage, and the remainder in proportion
        cumulative = np.cumsum([0, *step_counts], dtype=object)
        step_counts = (np.diff(cumulative * (max_steps - len(recipes)) // cumulative[-1]) + 1).tolist()

    stages = []
    for recipe, global_batch, epoch_length, steps in zip(
        recipes, global_batches, epoch_lengths, step_counts, strict=True
    ):
        warmup_steps = round(min(recipe["warmup_epochs"] / recipe["epochs"], 0.5) * steps)
        stage = Stage.from_dict(recipe | dict(global_batch=global_batch, steps=steps, warmup_steps=warmup_steps))
        stages.append(schedule_validation(stage, epoch_length, sum(step_counts), validation_count, is_paper_run))
    return stages


def schedule_validation(
    stage: Stage, epoch_length: int, total_steps: int, validation_count: int, is_paper_run: bool
) -> Stage:
    """Resolve `validate_every` and `validation_samples`. The paper's runs validate each epoch on every sample."""
    interval = max(epoch_length, math.ceil(stage.steps / math.ceil(stage.epochs)))
    sample_count = validation_count
    if not is_paper_run:
        sample_budget = int(VALIDATION_RATIO * stage.steps * stage.global_batch)
        affordable_count = sample_budget // MIN_VALIDATION_SAMPLES - 1
        proportional_count = VALIDATIONS_PER_RUN * stage.steps // total_steps
        count = max(min(VALIDATIONS_PER_STAGE, affordable_count, proportional_count), 1)
        interval = min(interval, math.ceil(stage.steps / count))
        total_validations = math.ceil(stage.steps / (stage.validate_every or interval)) + 1
        sample_count = min(max(sample_budget // total_validations, MIN_VALIDATION_SAMPLES), validation_count)
    return dataclasses.replace(
        stage,
        validate_every=stage.validate_every or interval,
        validation_samples=stage.validation_samples or sample_count,
    )
