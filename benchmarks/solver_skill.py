"""The tables of docs/solver.md: the error and cost of each scheme, and the damping of grid-scale waves.

    python benchmarks/solver_skill.py STORE... [--leads 1,6,24] [--starts 9]

Errors are RMSE over persistence's, pooled over levels and starts and weighted by area, between 70S and 70N.
"""

import argparse
import sys
import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, data, pde

SCHEMES = {
    "old": pde.ORIGINAL,
    "old, exact f": replace(pde.ORIGINAL, coriolis="sine"),
    "new, beta-plane": pde.Scheme(coriolis="beta"),
    "new, 300 s": pde.Scheme(step_seconds=300),
    "new": pde.Scheme(),
}


def compute_relative_errors(
    store: data.Store, solver: pde.Solver, leads: Sequence[int], start_count: int
) -> dict[int, dict[str, float]]:
    """Return each variable's RMSE over persistence's at each lead that the store verifies, from spaced starts."""
    weights = data.compute_area_weights(store.latitudes) * (np.abs(store.latitudes) <= 70)
    squared_errors = {lead: np.zeros((2, len(store.fields))) for lead in leads}  # of the solver, and of persistence
    for start in np.unique(np.linspace(0, len(store.times) - 2, start_count).round().astype(int)):
        state = torch.tensor(store.values[start])[None]
        elapsed_hours = 0
        for lead in sorted(leads):
            (valid_index,) = np.nonzero(store.times == store.times[start] + lead * data.HOUR)
            if len(valid_index):
                state = solver(state, 3600 * (lead - elapsed_hours))
                elapsed_hours = lead
                errors = np.stack([state[0].numpy(), store.values[start]]) - store.values[valid_index]
                squared_errors[lead] += np.square(errors, dtype=float).sum(-1) @ weights

    parsed_fields = map(data.parse_field_name, store.fields)
    variables = np.array([variable if level in solver.levels else "" for variable, level in parsed_fields])
    return {
        lead: {
            variable: float(np.sqrt(totals[0, variables == variable].sum() / totals[1, variables == variable].sum()))
            for variable in "ztquv"
            if variable in variables
        }
        for lead, totals in squared_errors.items()
        if totals.any()
    }


def measure_damping(wind_speed: float, wavelength_cells: int) -> float:
    """Return the dB that a small wave in v loses in an hour, in a west wind at the equator of the paper's grid."""
    longitudes = 1.40625 * torch.arange(256)
    solver = pde.Solver(["z500", "t500", "u500", "v500"], longitudes[:17] - 11.25, longitudes)
    state = torch.tensor([55000.0, 250.0, wind_speed, 0.0]).view(1, 4, 1, 1).repeat(1, 1, 17, 256)
    state[0, 3] = 0.1 * torch.cos(2 * torch.pi * torch.arange(256) / wavelength_cells)
    before, after = (torch.fft.rfft(x[0, 3, 8])[256 // wavelength_cells].abs() for x in (state, solver(state, 3600)))
    return float(20 * torch.log10(before / after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", nargs="*", metavar="STORE")
    parser.add_argument("--leads", type=cli.parse_hours_list, default=[1, 6, 24], metavar="HOURS")
    parser.add_argument("--starts", type=int, default=9, help="at most this many; 0 measures only the cost")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for path in args.stores:
        store = data.Store(path)
        print(f"{path} (synthetic)" if store.synthetic else path)
        for name, scheme in SCHEMES.items():
            solver = pde.Solver(store.fields, store.latitudes, store.longitudes, scheme)
            seconds = min(timeit.repeat(partial(solver, torch.tensor(store.values[:1]), 3600), number=1, repeat=2))
            print(f"  {name}: steps of up to {solver.grid.step_seconds:.0f} s, {1000 * seconds:.0f} ms per hour")
            for lead, errors in compute_relative_errors(store, solver, args.leads, args.starts).items():
                print(f"    {lead:2} h  " + "  ".join(f"{variable} {error:.3f}" for variable, error in errors.items()))
    for wind_speed in (0, 20, 50):
        damping = ", ".join(f"{measure_damping(wind_speed, cells):.2f} at {cells} cells" for cells in (2, 4, 8))
        print(f"Damping in dB per hour, in a wind of {wind_speed} m/s: {damping}")


if __name__ == "__main__":
    cli.run_command(main)
