"""Time the solver's tendency with its backward pass, eager and compiled, on 65 fields of the synthetic atmosphere.

Usage: python benchmarks/solver_speed.py
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import data, distributed, pde
from nanoweather.ingest import synthetic


def report_speed(batch_size: int, row_count: int, column_count: int) -> None:
    """Print one row of the table, for a region of 45 degrees of latitude."""
    fields = data.FIELDS[:65]
    spacing = 45 / row_count
    latitudes = [-39 + spacing * row for row in range(row_count)]
    longitudes = [175 + spacing * column for column in range(column_count)]
    with tempfile.TemporaryDirectory() as directory:
        store = synthetic.write_store(Path(directory) / "store", fields, latitudes, longitudes, 1, 20)
        state = torch.tensor(store.values[:batch_size], device=distributed.get_device(), requires_grad=True)
    solver = pde.Solver(fields, latitudes, longitudes).to(distributed.get_device())
    compiled_tendency = torch.compile(solver.tendency, fullgraph=True, dynamic=False)
    grad_output = torch.randn_like(state)

    def time_tendency(tendency: Callable[[torch.Tensor], torch.Tensor]) -> tuple[float, float]:
        return workload.time_calls(lambda: tendency(state).backward(grad_output), 30)

    eager_runs = []
    compiled_runs = []
    for _ in range(2):
        eager_runs.append(time_tendency(solver.tendency))
        compiled_runs.append(time_tendency(compiled_tendency))
    eager_seconds = min(seconds for _, seconds in eager_runs)
    compiled_seconds = min(seconds for _, seconds in compiled_runs)
    compilation_seconds, _ = compiled_runs[0]
    workload.print_row(
        f"{batch_size} x 65 x {row_count} x {column_count}",
        f"{1000 * eager_seconds:.3g}",
        f"{1000 * compiled_seconds:.3g}",
        f"{eager_seconds / compiled_seconds:.1f}x",
        f"{compilation_seconds:.0f}",
    )


if __name__ == "__main__":
    workload.print_header("State", "Eager, ms", "Compiled, ms", "Speedup", "Compilation, s")
    report_speed(1, 32, 64)
    report_speed(12, 8, 16)  # PI-PredFormer's call
