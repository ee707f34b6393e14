"""Ridge regression, a linear benchmark for forecasts on a small store. See docs/results.md.

    python benchmarks/ridge.py stores/europe --leads 6,24

For each lead, one linear map takes the whole state, the change over the last step and the hour of day to the change
of the whole state. It is fitted on the training split, and each field's penalty is chosen on the validation split.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, data

PENALTIES = np.logspace(-1, 6, 15)


def load_samples(store: data.Store, split: str, lead_hours: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the features [samples, features] and the standardized change [samples, M, H, W] of every start."""
    starts = store.times[store.get_split_mask(split)]
    offsets = np.array([-store.step_hours, 0, lead_hours]) * data.HOUR
    indices = store.find_time_indices(starts[:, None] + offsets)
    is_usable = (indices >= 0).all(1)
    if split == "train":
        is_usable &= store.get_split_mask(split)[indices].all(1)
    states = (store.values[indices[is_usable]] - store.mean[:, None, None]) / store.std[:, None, None]
    previous, current, target = states.swapaxes(0, 1)
    change_scale = (store.manifest.change_std / store.std)[:, None, None]
    last_change = (current - previous) / change_scale
    hour_indicators = 10.0 * np.eye(24)[data.get_hour_of_day(starts[is_usable])]  # scaled, to escape the penalty
    features = [part.reshape(len(states), -1) for part in (current, last_change, hour_indicators)]
    return np.concatenate(features, 1), target - current


def compute_rmse(errors: np.ndarray, store: data.Store) -> np.ndarray:
    """Return the area-weighted RMSE [M] of errors [samples, M, H, W]."""
    return np.sqrt((errors**2 * data.compute_area_weights(store.latitudes)[:, None]).mean((0, 2, 3)))


def score_ridge(store: data.Store, lead_hours: int) -> dict[str, np.ndarray]:
    """Return the RMSE over persistence's [M] on the validation and test splits."""
    features, changes = load_samples(store, "train", lead_hours)
    left, singular_values, right = np.linalg.svd(features, full_matrices=False)
    projected_changes = left.T @ changes.reshape(len(changes), -1)
    ratios = {}
    for split in ("val", "test"):
        features, changes = load_samples(store, split, lead_hours)
        projected_features = features @ right.T
        errors = []
        for penalty in PENALTIES:
            shrinkage = singular_values / (singular_values**2 + penalty)
            prediction = (projected_features * shrinkage) @ projected_changes
            errors.append(compute_rmse(prediction.reshape(changes.shape) - changes, store))
        ratios[split] = np.stack(errors) / compute_rmse(changes, store)  # [penalties, M]
    best_penalties = ratios["val"].argmin(0, keepdims=True)
    return {split: np.take_along_axis(ratio, best_penalties, 0)[0] for split, ratio in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--leads", type=cli.parse_hours_list, default=[6, 24], metavar="HOURS")
    args = parser.parse_args()
    store = data.Store(args.store)
    print("| Lead | Field | Validation RMSE over persistence's | Test |\n|---|---|---|---|")
    for lead_hours in args.leads:
        ratios = score_ridge(store, lead_hours)
        for field, validation, test in zip(store.fields, ratios["val"], ratios["test"], strict=True):
            print(f"| {lead_hours} h | {field} | {validation:.3f} | {test:.3f} |")


if __name__ == "__main__":
    cli.run_command(main)
