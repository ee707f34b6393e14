"""Training settings: a model's Config and recipe, and their changes by `--set KEY=VALUE`."""

import contextlib
import dataclasses
import math
import reprlib
import textwrap
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType, NoneType
from typing import Any, Literal

import numpy as np

from nanoweather import cli, data, registry
from nanoweather.data import InputError

GRID_KEYS = ("fields", "latitudes", "longitudes")
STORE_KEYS = (*GRID_KEYS, "mean", "std", "change_std", "max_abs")  # the Config fields that the store determines


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The recipe keys that train.py reads, with the values that apply where a model's recipe omits them.

    In a model file's recipe, a tuple holds one value for each stage, and a list is one value.
    """

    leads: int = 1  # targets in a training sample
    epochs: float = 1.0
    batch_size: int = 1  # on each rank
    accumulate: int = 1
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float = 1e-3
    lr_factors: bool = True  # whether the model's LR_FACTORS apply
    warmup_epochs: float = 0.0
    weight_decay: float = 0.0
    betas: list[float] = dataclasses.field(default_factory=lambda: [0.9, 0.999])
    clip: float = 1.0  # maximum gradient norm; 0 disables clipping
    patience: int = 0  # validations without improvement that end a stage; 0 disables early stopping
    loss: Literal["huber", "mse", "mae", "crps"] = "mse"
    members: int = 1  # ensemble members of each sample, for loss=crps
    error_scale: Literal["std", "change"] = "std"  # the unit of each field's error: its std or its change_std
    field_weights: str = ""  # such as "t2m:3,q:0.5"
    level_weights: str = ""  # such as "50:0.1,100:0.3", or "pressure"
    mask_below_ground: bool = False
    validate_every: int = 0  # steps between validations; 0 chooses automatically
    validation_samples: int = 0  # the most samples in one validation; 0 chooses automatically


RECIPE = dataclasses.asdict(Recipe())
RECIPE_RANGES = dict(
    leads=(1, 1000),
    epochs=(0, 100_000),
    batch_size=(1, 4096),
    accumulate=(1, 4096),
    members=(1, 64),
)
MAX_STAGE_COUNT = 100
# --recipe fast, for a model that defines none of its own
FAST_RECIPE = dict(optimizer="muon", error_scale="change", lr_factors=False)
FAST_LR_FACTOR = 5


# ---- Defaults


def get_named_recipe(module: ModuleType, recipe_name: str, size: str) -> dict[str, Any]:
    """Return the model file's NAMED_RECIPES[recipe_name][size], or an empty dictionary."""
    return getattr(module, "NAMED_RECIPES", {}).get(recipe_name, {}).get(size, {})


def get_default_recipe(module: ModuleType, size: str) -> str:
    """Return the recipe name that applies without --recipe: below paper size, the model's own fast recipe."""
    return "fast" if size != "paper" and get_named_recipe(module, "fast", size) else "paper"


def get_stage_values(value: Any) -> tuple[Any, ...]:
    """Return a recipe's value as a tuple with one value for each stage, or with one value for all stages."""
    return value if isinstance(value, tuple) else (value,)


def get_default_settings(name: str, size: str, recipe: str | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a model's Config as a dictionary, and its training settings, under the recipe named `recipe`."""
    module = registry.load_model_module(name)
    if size not in module.SIZES or size not in module.RECIPES:
        raise InputError(f"{name} has no size {size}. Choose from {', '.join(module.SIZES)} with --size")
    recipe = recipe or get_default_recipe(module, size)
    training = RECIPE | module.RECIPES[size]
    changes: dict[str, Any] = {}
    if recipe != "paper":
        fast_rates = tuple(round(FAST_LR_FACTOR * rate, 12) for rate in get_stage_values(training["lr"]))
        changes |= get_named_recipe(module, "fast", size) or FAST_RECIPE | dict(lr=fast_rates)
    if recipe == "ensemble":
        if not get_named_recipe(module, "ensemble", size):
            raise InputError(
                f"{name} has no ensemble recipe at size {size}. It needs Config.noise_dim and "
                f'NAMED_RECIPES["ensemble"]["{size}"]: see docs/own-model.md'
            )
        changes |= get_named_recipe(module, "ensemble", size)
    config_keys = {field.name for field in dataclasses.fields(module.Config)} - training.keys()
    architecture = module.SIZES[size] | {key: value for key, value in changes.items() if key in config_keys}
    if name in registry.MODELS:
        architecture |= registry.MODELS[name][1]
    training |= {key: value for key, value in changes.items() if key not in config_keys}
    return dataclasses.asdict(registry.build_config(module, architecture)), training


def format_settings(name: str, size: str, recipe: str | None) -> str:
    """Return a model's default settings as text for --help."""

    def format_value(value: Any) -> str:
        if isinstance(value, tuple | list):
            return ",".join(map(str, value)) if len(value) < 20 else reprlib.repr(value)
        return str(value)

    config, training = get_default_settings(name, size, recipe)
    assignments = [
        f"{key}={format_value(value)}" for key, value in (config | training).items() if key not in STORE_KEYS
    ]
    lines = textwrap.fill(" ".join(assignments), 110, initial_indent="  ", subsequent_indent="  ")
    return f"{name}, {size} size:\n{lines}"


# ---- Parsing --set


def infer_type(value: Any) -> Any:
    """Return a type hint for a setting that has none, from its default value."""
    if isinstance(value, tuple):
        return tuple[infer_item_type(value), ...]  # type: ignore[misc]
    if isinstance(value, list):
        return list[infer_item_type(value)]  # type: ignore[misc]
    return float | None if value is None else type(value)


def infer_item_type(values: Sequence[Any]) -> Any:
    """Return the type hint of the items of `values`. Integers beside floats count as floats."""
    return float if not values or any(isinstance(value, float) for value in values) else infer_type(values[0])


def parse_value(key: str, text: str, hint: Any) -> Any:
    """Parse the value of `--set key=text` as the type `hint`."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    text = text.strip("'\" ")
    if origin is typing.Union:
        for alternative in sorted(arguments, key=lambda argument: argument is not NoneType):
            with contextlib.suppress(InputError):
                return parse_value(key, text, alternative)
    elif origin in (tuple, list, Sequence):
        items = text.strip("()[] ").rstrip(",").split(",")
        item_hints = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(items)
        if len(items) != len(item_hints):
            raise InputError(f"{key} takes {len(item_hints)} values with commas between them, got {text!r}")
        values = [parse_value(key, item, item_hint) for item, item_hint in zip(items, item_hints, strict=True)]
        return values if origin is list else tuple(values)
    elif hint is str:
        return text
    elif hint in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(hint(text)):
                return hint(text)
    else:
        spellings: dict[Any, dict[str, Any]] = {
            bool: {"true": True, "1": True, "false": False, "0": False},
            NoneType: {"none": None},
        }
        choices = (
            {str(choice).lower(): choice for choice in arguments} if origin is Literal else spellings.get(hint, {})
        )
        if text.lower() in choices:
            return choices[text.lower()]
    raise InputError(f"{key} takes {describe_type(hint)}, got {text!r}")


def describe_type(hint: Any) -> str:
    """Return the values that a type hint accepts, for an error message."""
    if typing.get_origin(hint) is typing.Union:
        return " or ".join(map(describe_type, typing.get_args(hint)))
    if typing.get_origin(hint) is Literal:
        return " or ".join(map(str, typing.get_args(hint)))
    return {bool: "true or false", int: "an integer", float: "a number", NoneType: "none"}.get(hint, str(hint))


def split_assignments(assignments: Sequence[str]) -> dict[str, str]:
    """Return the text of each KEY=VALUE by its key. The last assignment to a key wins."""
    texts = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set takes key=value, got {assignment!r}")
        texts[key.strip()] = text.strip()
    return texts


def parse_overrides(
    module: ModuleType, config: Mapping[str, Any], recipe: Mapping[str, Any], assignments: Sequence[str]
) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """Return the changes that `assignments` make to `config`, and to `recipe` as tuples of per-stage values."""
    config_hints = typing.get_type_hints(module.Config)
    recipe_hints = typing.get_type_hints(Recipe)
    config_changes = {}
    recipe_changes = {}
    for key, text in split_assignments(assignments).items():
        if key in recipe:
            defaults = get_stage_values(recipe[key])
            hint = recipe_hints.get(key) or infer_item_type(defaults)
            if isinstance(defaults[0], list) or key in ("field_weights", "level_weights"):  # one value, with commas
                recipe_changes[key] = (parse_value(key, text, hint),)
            else:
                recipe_changes[key] = parse_value(key, text, tuple[hint, ...])  # type: ignore[valid-type]
        elif key in config:
            hint = infer_type(config[key]) if config_hints[key] in (Any, object, tuple, list) else config_hints[key]
            config_changes[key] = parse_value(key, text, hint)
        else:
            raise InputError(f"there is no setting {key}. {cli.suggest_name(key, [*config, *recipe])}")
    return config_changes, recipe_changes


def apply_overrides(
    module: ModuleType, config: Mapping[str, Any], recipe: Mapping[str, Any], assignments: Sequence[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the Config's settings and each stage's recipe after `--set`. There is one stage per value of `leads`."""
    config_changes, recipe_changes = parse_overrides(module, config, recipe, assignments)
    config = dict(config) | config_changes
    values_by_key = {key: get_stage_values(value) for key, value in recipe.items()} | recipe_changes
    stage_count = len(values_by_key["leads"])
    if stage_count > MAX_STAGE_COUNT:
        raise InputError(f"leads must have at most {MAX_STAGE_COUNT} values, got {stage_count}")
    for key, values in recipe_changes.items():
        if len(values) not in (1, stage_count):
            raise InputError(
                f"{key} has {len(values)} values for {stage_count} stages. Give one value, or one for each stage"
            )
    stages = [
        {key: values[min(index, len(values) - 1)] for key, values in values_by_key.items()}
        for index in range(stage_count)
    ]
    for stage in stages:
        validate_stage(stage)
    if "leads" in config:  # a model that forecasts several steps in one call outputs as many as it is trained on
        config["leads"] = max(values_by_key["leads"])
    return config, stages


def validate_stage(stage: Mapping[str, Any]) -> None:
    """Refuse a stage whose values for the keys of `Recipe` are out of range."""
    for key, hint in typing.get_type_hints(Recipe).items():
        value = stage.get(key, RECIPE[key])
        minimum, maximum = RECIPE_RANGES.get(key, (0, math.inf))
        if typing.get_origin(hint) is Literal and value not in typing.get_args(hint):
            raise InputError(f"{key} must be {describe_type(hint)}, got {value!r}")
        if hint in (int, float) and value < minimum:
            raise InputError(f"{key} must be at least {minimum}, got {value}")
        if hint in (int, float) and value > maximum:
            raise InputError(f"{key} must be at most {maximum}, got {value}")
        if key == "betas" and not (len(value) == 2 and all(0 <= beta < 1 for beta in value)):
            raise InputError(f"betas must be two values that are at least 0 and below 1, got {value}")


# ---- Loss weights


def parse_weights(key: str, text: str) -> dict[str, float]:
    """Parse "NAME:WEIGHT,NAME:WEIGHT"."""
    weights = {}
    for item in cli.parse_list(text):
        name, separator, weight = item.partition(":")
        if not separator:
            raise InputError(f"{key} takes NAME:WEIGHT pairs with commas between them, got {item!r}")
        weights[name] = parse_value(key, weight, float)
        if weights[name] < 0:
            raise InputError(f"{key} must be at least 0, got {item}")
    return weights


def compute_loss_weights(fields: Sequence[str], recipe: Recipe) -> np.ndarray:
    """Return each field's weight in the loss: its field weight times its level weight, normalized to mean 1."""

    def refuse_name(key: str, name: str, known_names: Collection[str]) -> InputError:
        return InputError(f"{key} names {name}, which the store does not have. {cli.suggest_name(name, known_names)}")

    weights = np.ones(len(fields))
    matches = []
    for name, weight in parse_weights("field_weights", recipe.field_weights).items():
        selected = [field for alias in data.parse_field_selection(name) for field in data.match_fields(alias, fields)]
        if not selected:
            raise refuse_name("field_weights", name, fields)
        matches.append((np.isin(fields, selected), weight))
    for is_selected, weight in sorted(matches, key=lambda match: -match[0].sum()):  # t850 overrides t
        weights[is_selected] = weight

    levels = np.array([data.parse_field_name(field)[1] for field in fields])
    if recipe.level_weights != "pressure":
        for name, weight in parse_weights("level_weights", recipe.level_weights).items():
            if name not in levels.astype(str):
                raise refuse_name("level_weights", name, np.unique(levels).astype(str).tolist())
            weights[levels == int(name)] *= weight
    elif levels.any():
        weights[levels > 0] *= levels[levels > 0] / levels[levels > 0].mean()

    if not 0 < weights.sum() < math.inf:
        raise InputError(f"field_weights and level_weights must have a finite sum above 0, got {weights.sum()}")
    return weights / weights.mean()
