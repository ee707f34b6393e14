"""`--init-from`: what a new run inherits from its parent's checkpoint."""

import dataclasses
import textwrap
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanoweather import checkpoint, data, distributed, registry
from nanoweather.data import InputError
from nanoweather.training.config import get_named_recipe, get_stage_values
from nanoweather.training.plan import Plan

STATIC_FIELDS = ("land-sea mask", "orography")  # the channels of Store.static, as the manifest names them


def load_parent(run: str, model_name: str, size: str | None) -> dict[str, Any]:
    """Load the checkpoint of `run`. Refuse a --model or --size that contradicts it."""
    parent = checkpoint.load_checkpoint(run)
    if parent["model"] in registry.MODELS and model_name in registry.MODELS and parent["model"] != model_name:
        raise InputError(f"{run} is a {parent['model']} model, not {model_name}. Use --model {parent['model']}")
    if size and size != parent.get("size"):
        raise InputError(f"the weights of {run} have size {parent.get('size')}, not {size}. Omit --size")
    return parent


def inherit_settings(
    module: ModuleType, parent: Mapping[str, Any], recipe_name: str, recipe: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parent's Config as a dictionary, and `recipe` adapted to it.

    Fields that the parent predates take the defaults of `Config`, which are the earlier behavior. Only the ensemble
    recipe changes the architecture, and only that of a deterministic parent.
    """
    settings = dataclasses.asdict(registry.build_config(module, parent["config"]))
    if recipe_name == "ensemble" and not settings.get("noise_dim"):
        changes = get_named_recipe(module, "ensemble", parent["size"])
        settings |= {key: value for key, value in changes.items() if key in settings and key not in recipe}
    if "leads" in settings and settings["leads"] != max(get_stage_values(recipe["leads"])):
        recipe = recipe | dict(leads=settings["leads"])  # Config.leads follows the recipe, and can shape the weights
    return settings, recipe


def check_fields(run: str, parent: Mapping[str, Any], store: data.Store) -> None:
    """Refuse a store whose fields or units differ from the parent's."""
    if list(parent["fields"]) != store.fields:
        raise InputError(f"{run} was trained on {','.join(parent['fields'])}. Prepare those --fields")
    for field, parent_units, units in zip(store.fields, parent["units"], store.units, strict=True):
        if parent_units != units:
            raise InputError(f"{field} is in {parent_units!r} in {run}, but in {units!r} in {store.path}. Convert it")


def has_same_grid(parent: Mapping[str, Any], store: data.Store) -> bool:
    """Return whether the parent's coordinates are the store's, within the rounding of float32 degrees."""
    return all(
        len(parent[axis]) == len(getattr(store, axis)) and np.allclose(parent[axis], getattr(store, axis), 0, 1e-3)
        for axis in ("latitudes", "longitudes")
    )


def describe_region(grid: Mapping[str, Any]) -> str:
    """Return the shape and extent of the `latitudes` and `longitudes` in `grid`."""
    latitudes = grid["latitudes"]
    longitudes = grid["longitudes"]
    return (
        f"{len(latitudes)} x {len(longitudes)} points at latitudes {latitudes[0]:g} to {latitudes[-1]:g}, "
        f"longitudes {longitudes[0]:g} to {longitudes[-1]:g}"
    )


def get_static_fields(store: data.Store, parent: Mapping[str, Any]) -> dict[str, Tensor | None]:
    """Return the checkpoint's `static` and `land_sea_mask`. A field that the store lacks comes from the parent."""
    static = torch.from_numpy(store.standardize_static())
    land_sea_mask = torch.tensor(store.static[0]) if STATIC_FIELDS[0] in store.manifest.static else None
    for index, name in enumerate(STATIC_FIELDS):
        if not parent or name in store.manifest.static or not parent["static"][index].any():
            continue
        if not has_same_grid(parent, store):
            raise InputError(
                f"the weights of --init-from were trained with a {name} field, but {store.path} has none and is on "
                "another grid. Prepare it from files that include that field"
            )
        distributed.print_rank_zero(f"{store.path} has no {name}: keeping that of --init-from.")
        static[index] = parent["static"][index]
        if index == 0:
            land_sea_mask = parent.get("land_sea_mask")
    return dict(static=static, land_sea_mask=land_sea_mask)


def transfer_weights(model: nn.Module, parent: Mapping[str, Any], plan: Plan, store: data.Store) -> None:
    """Load the parent's weights into `model`, and name those that keep their initial values.

    All must fit, unless the region differs or the model gains the parameters of its noise input.
    """
    is_same_grid = has_same_grid(parent, store)
    initial_weights = model.state_dict()
    weights = dict(parent["weights"])
    if not is_same_grid:
        distributed.print_rank_zero(
            f"Fine-tuning on another region: {describe_region(plan.data)}, not {describe_region(parent)}."
        )
        weights = {
            name: weight
            for name, weight in weights.items()
            if name in initial_weights and weight.shape == initial_weights[name].shape
        }
    gains_noise = plan.config.get("noise_dim") and not parent["config"].get("noise_dim")
    checkpoint.restore_weights(model, initial_weights | weights if gains_noise or not is_same_grid else weights)
    for description, names in (
        ("Initialized anew", initial_weights.keys() - weights.keys()),
        ("Dropped", parent["weights"].keys() - initial_weights.keys()),
    ):
        if names:
            message = f"{description} ({len(names)} weights): {', '.join(sorted(names))}"
            distributed.print_rank_zero(textwrap.fill(message, 120, subsequent_indent="  ", break_long_words=False))
