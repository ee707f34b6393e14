"""Checkpoints: plain dictionaries that load with `weights_only=True` and hold everything that a forecast needs.

    format_version, version                   of this layout, and of the project that wrote it
    model, model_sha256                       a built-in name or the path of a model file, and that file's hash
    size, recipe, config, weights             `Model(Config(**config))` takes `weights`
    fields, units, latitudes, longitudes      the model's inputs and outputs
    mean, std, change_std, static             their standardization, and the standardized static fields
    land_sea_mask                             in physical units, or None
    store, store_fingerprint                  the path and hash of the store that it was trained on
    splits, synthetic                         from that store's manifest
    training_periods                          [first, last] times trained on, by this run and by its ancestors
    stages                                    the recipe of each stage

A run's last.pt also has `progress`, `optimizer` and `scaler`, to resume from.
"""

import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanoweather import data, filesystem

FORMAT_VERSION = 1
MANIFEST_KEYS = ("fields", "units", "latitudes", "longitudes", "splits", "synthetic")  # copied from the store
PLAN_KEYS = (  # copied from config.json
    "model",
    "model_sha256",
    "size",
    "recipe",
    "config",
    "stages",
    "store",
    "store_fingerprint",
    "training_periods",
)
STATISTICS_KEYS = ("mean", "std", "change_std")


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    """Write `contents` to `path` atomically."""
    with filesystem.atomic_write(path) as file:
        torch.save(dict(format_version=FORMAT_VERSION, **contents), file)


def find_checkpoint(run: str | Path) -> Path:
    """Return the checkpoint file that `run` names: the file itself, or best.pt in a run directory."""
    path = Path(run, "best.pt") if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise data.InputError(f"there is no checkpoint {path}. Give a .pt file, or a run that has saved one")
    return path


def load_checkpoint(run: str | Path) -> dict[str, Any]:
    """Load and validate a checkpoint file, or the best checkpoint of a run directory."""
    path = find_checkpoint(run)
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:  # torch.load does not verify the CRCs
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise ValueError("it is compressed")
                if member_name := archive.testzip():
                    raise ValueError(f"the CRC of {member_name!r} does not match")
            file.seek(0)
            saved = torch.load(file, "cpu", weights_only=True)
            if not isinstance(saved, dict):
                raise ValueError("it is not a dictionary")
            if saved["format_version"] > FORMAT_VERSION:
                raise data.InputError(f"{path} has format version {saved['format_version']}. Upgrade nanoweather")
            if "training_periods" not in saved:
                saved = recover_provenance(saved, path.parent) | saved
            validate_contents(saved)
        except pickle.UnpicklingError:
            cause = "it holds objects other than tensors and plain values"
        except KeyError as error:
            cause = f"it has no key {error}"
        except (zipfile.BadZipFile, RuntimeError, EOFError, OSError, IndexError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
        else:
            return saved
    raise data.InputError(f"{path} is damaged, or is not a checkpoint that train.py wrote: {cause}")


def validate_contents(saved: Mapping[str, Any]) -> None:
    """Raise KeyError, TypeError or ValueError unless the entries that a forecast reads are consistent."""
    for key, expected_type in dict(model=str, config=dict, weights=dict, splits=dict, static=Tensor).items():
        if not isinstance(saved[key], expected_type):
            raise TypeError(f"{key} must be a {expected_type.__name__}, got {type(saved[key]).__name__}")
    for key in "units", *STATISTICS_KEYS:
        if len(saved[key]) != len(saved["fields"]):
            raise ValueError(f"{key} has {len(saved[key])} values for {len(saved['fields'])} fields")
    if not all(isinstance(name, str) for name in (*saved["fields"], *saved["units"], *saved["weights"])):
        raise TypeError("fields, units and the keys of weights must be strings")
    mean, std, change_std = np.array([saved[key] for key in STATISTICS_KEYS], float)
    if not np.isfinite([mean, std, change_std]).all() or (std <= 0).any():
        raise ValueError("mean, std and change_std must be finite, and std > 0")
    grid_shape = len(saved["latitudes"]), len(saved["longitudes"])
    if saved["static"].shape[1:] != grid_shape:
        raise ValueError(f"static has shape {tuple(saved['static'].shape)} on a grid of {grid_shape}")
    np.array(saved["training_periods"], "M8[s]").reshape(len(saved["training_periods"]), 2)


def recover_provenance(saved: Mapping[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return the keys that early checkpoints lack. The config.json of a fine-tuned run and of its ancestors, where
    they still exist, give the ancestors' training periods and the statistics of the run's own store."""
    periods = [saved["splits"]["train"]]
    store_manifests = []
    visited = set()
    while run_directory not in visited:
        visited.add(run_directory)
        try:
            plan = json.loads((run_directory / "config.json").read_bytes())
            if plan["statistics"]["mean"] != list(saved["mean"]):  # a run inherits its parent's mean
                break
            periods.append(plan["data"]["splits"]["train"])
            store_manifests.append({key: plan["data"][key] for key in ("mean", "std")})
            parent = Path(plan["init_from"] or run_directory)
        except OSError, ValueError, KeyError, TypeError:
            break
        run_directory = parent.parent if parent.suffix == ".pt" else parent
    return dict(
        version=None,
        recipe=None,
        model_sha256=None,
        store_fingerprint=None,
        store_statistics=store_manifests[0] if store_manifests else None,
        training_periods=merge_periods(periods),
    )


def merge_periods(periods: list[list[str] | None]) -> list[list[str]]:
    """Return the distinct non-empty `periods`, sorted."""
    return [list(period) for period in sorted({tuple(period) for period in periods if period})]


def check_store(saved: Mapping[str, Any], store: data.Store) -> None:
    """Refuse a store at the checkpoint's recorded path that no longer holds the data that it was trained on."""
    if str(store.path.resolve()) != saved.get("store"):
        return
    if saved["store_fingerprint"]:
        is_unchanged = saved["store_fingerprint"] == store.fingerprint
    else:
        recorded = dict(saved) | (saved.get("store_statistics") or {})
        is_unchanged = all(recorded[key] == getattr(store.manifest, key) for key in (*MANIFEST_KEYS, "mean", "std"))
    if not is_unchanged:
        raise data.InputError(
            f"the store {store.path} has been overwritten with other data since this model was trained on it. "
            "Restore it; or, to use the new data, move it to another path and name that with --data"
        )


def restore_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load `weights` into `model`. Every name and shape must match."""
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()
        raise data.InputError(f"the weights do not fit the model: {first_mismatch[:300]}") from None
