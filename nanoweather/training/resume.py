"""Resuming a run: its recorded plan supplies the defaults, and explicit options must agree with it."""

import argparse
import dataclasses
import reprlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from nanoweather import checkpoint, data, distributed, registry
from nanoweather.data import InputError
from nanoweather.ingest import synthetic
from nanoweather.training import planner
from nanoweather.training.config import (
    FAST_RECIPE,
    GRID_KEYS,
    RECIPE,
    get_stage_values,
    parse_overrides,
    split_assignments,
    validate_stage,
)
from nanoweather.training.plan import Plan, Stage

DATA_KEYS = (*GRID_KEYS, "units", "step_hours", "times", "splits", "static", "synthetic", "mean", "std")
BATCH_KEYS = ("batch_size", "accumulate")
MAX_REPORTED_CONFLICTS = 12

type Comparison = tuple[str, Any, Any]  # a setting's name, its recorded value and its requested value


def resume_plan(args: argparse.Namespace, recorded: Plan, run_directory: Path) -> Plan:
    """Return `recorded` with today's paths. Refuse if an explicit option or the store contradicts it."""
    name = find_model(args.model, recorded, run_directory)
    module = registry.load_model_module(name)
    config = registry.build_config(module, recorded.config)
    store = find_store(args, recorded, name, config)

    settings = dataclasses.asdict(config)
    recipe = RECIPE | module.RECIPES.get(recorded.size, {}) | recorded.stages[0].model_settings
    config_changes, recipe_changes = parse_overrides(module, settings, recipe, args.set)
    stage_changes = align_stage_changes(recipe_changes, recorded, recipe)
    stages = resize_batches(recorded.stages, stage_changes)

    comparisons = [*compare_options(args, recorded, module), *compare_store(store, recorded)]
    texts = split_assignments(args.set)
    new_keys = [key for key, text in texts.items() if recorded.overrides.get(key) != text]
    for key in new_keys:
        if key in config_changes:
            comparisons.append((f"config {key}", settings[key], config_changes[key]))
        elif len(stage_changes[key]) != len(stages):
            comparisons.append((f"number of stages in {key}", len(stages), len(stage_changes[key])))
        else:
            for number, (stage, value) in enumerate(zip(stages, stage_changes[key], strict=True), 1):
                comparisons.append((f"stage {number} {key}", stage.to_dict().get(key), value))
    refuse_conflicts(comparisons, run_directory)

    training_periods = recorded.training_periods
    if not training_periods:
        description = dict(splits=recorded.data["splits"], mean=recorded.statistics.mean)
        training_periods = checkpoint.recover_provenance(description, run_directory)["training_periods"]
    return dataclasses.replace(
        recorded,
        model=name,
        model_sha256=registry.hash_model_file(name),
        stages=stages,
        store=str(store.path.resolve()),
        store_fingerprint=store.fingerprint,
        training_periods=training_periods,
        out=str(run_directory),
    )


def refuse_conflicts(comparisons: list[Comparison], run_directory: Path) -> None:
    """Raise InputError if any requested value differs from the recorded one."""
    conflicts = [
        f"  {name}: {reprlib.repr(recorded)} in the run, {reprlib.repr(requested)} now"
        for name, recorded, requested in comparisons
        if recorded != requested
    ]
    if conflicts:
        lines = "\n".join(conflicts[:MAX_REPORTED_CONFLICTS])
        raise InputError(f"{run_directory} holds another run. Choose another --out, or undo the change:\n{lines}")


def find_model(requested: str | None, recorded: Plan, run_directory: Path) -> str:
    """Return the run's built-in model name, or the model file that --model names if it is the run's."""
    names = [registry.resolve_model_name(requested)] if requested else []
    if names and (names[0] in registry.MODELS or recorded.model in registry.MODELS):
        refuse_conflicts([("--model", recorded.model, names[0])], run_directory)
    try:
        return registry.match_model_file(vars(recorded), names)
    except InputError as error:
        raise InputError(f"cannot resume {run_directory}: {error}") from None


def find_store(args: argparse.Namespace, recorded: Plan, name: str, config: Any) -> data.Store:
    """Return the store that --data or --demo names; else the recorded one, or its default location if it has moved."""
    if args.data:
        return data.Store(args.data)
    recorded_path = Path(recorded.store)
    was_demo = recorded.data["synthetic"] and recorded_path.name.startswith("demo-")
    if recorded_path.exists() and (was_demo or not args.demo):
        return data.Store(recorded_path)
    if was_demo:
        return synthetic.get_demo_store(config.fields, config.latitudes, config.longitudes, config.step_hours)
    if args.demo:
        raise InputError(f"the run was trained on {recorded_path}. Omit --demo, or choose another --out")
    if not (store_path := planner.find_store_path(args, name)):
        raise InputError(f"the run's store {recorded_path} no longer exists. Give its current path with --data")
    return data.Store(store_path)


def compare_store(store: data.Store, recorded: Plan) -> Iterator[Comparison]:
    """Compare the store's contents with those that the run began on."""
    for key in DATA_KEYS:
        yield f"data {key}", recorded.data[key], getattr(store.manifest, key)
    if recorded.store_fingerprint:
        yield "data fingerprint", recorded.store_fingerprint, store.fingerprint


def compare_options(args: argparse.Namespace, recorded: Plan, module: ModuleType) -> Iterator[Comparison]:
    """Compare the options that were given explicitly, except --set and those that name files."""
    if args.size:
        yield "--size", recorded.size, args.size
    if args.seed is not None:
        yield "--seed", recorded.seed, args.seed
    if args.max_steps:
        yield "--max-steps", recorded.max_steps, args.max_steps
    if args.init_from:
        yield "--init-from", recorded.init_from, str(Path(args.init_from).resolve())
    if args.recipe and (recorded.recipe or args.recipe == "ensemble"):
        yield "--recipe", recorded.recipe, args.recipe
    elif args.recipe:  # early runs record no recipe name, but their two recipes differ in the keys of FAST_RECIPE
        expected = FAST_RECIPE if args.recipe == "fast" else RECIPE | module.RECIPES[recorded.size]
        for key in sorted(FAST_RECIPE.keys() - split_assignments(args.set).keys()):
            if len(set(values := get_stage_values(expected[key]))) == 1:
                yield f"--recipe {args.recipe} {key}", getattr(recorded.stages[0], key), values[0]


def align_stage_changes(
    recipe_changes: dict[str, tuple[Any, ...]], recorded: Plan, recipe: dict[str, Any]
) -> dict[str, list[Any]]:
    """Return each changed key's value in each stage that would run: not those with 0 epochs or beyond --max-steps."""
    epochs = recipe_changes.get("epochs") or get_stage_values(recipe["epochs"])
    aligned = {}
    for key, values in recipe_changes.items():
        if len(values) == 1 and key != "leads":  # leads determines the number of stages
            aligned[key] = list(values) * len(recorded.stages)
        else:
            trained = [value for index, value in enumerate(values) if epochs[min(index, len(epochs) - 1)] > 0]
            aligned[key] = trained[: recorded.max_steps]
    return aligned


def resize_batches(stages: list[Stage], stage_changes: dict[str, list[Any]]) -> list[Stage]:
    """Apply changes of batch_size and accumulate to each stage whose global batch they preserve."""
    resized_stages = []
    for index, stage in enumerate(stages):
        changes = {key: stage_changes[key][index] for key in BATCH_KEYS if index < len(stage_changes.get(key, ()))}
        resized = dataclasses.replace(stage, **changes)
        validate_stage(resized.to_dict())
        is_preserved = resized.batch_size * resized.accumulate * distributed.WORLD_SIZE == stage.global_batch
        resized_stages.append(resized if is_preserved else stage)
    return resized_stages
