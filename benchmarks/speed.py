"""Time models on random inputs: a training step, then a forecast, and the peak memory of both.

    python benchmarks/speed.py veincast veincast+compile veincast+recompute path/to/another.py+fp32

The models alternate, each run in a new process, and the minimum of each figure counts. Speedups are over the last
model. A training step is the model's rollout for its first stage, the backward pass and the optimizer.

    +compile     torch.compile each block, as train.py does by default on a GPU
    +replay      CUDA graphs; skipped without a GPU
    +recompute   activation checkpointing
    +forward     no training step, so that on a CPU the forecast includes the page faults of a new heap
    +bf16, +fp16, +fp32     overrides --precision
"""

import os
import sys
import tempfile
from dataclasses import astuple, replace
from pathlib import Path

import torch
import workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli


def combine_runs(timings: list[workload.Timing]) -> workload.Timing:
    """Return the minimum of each figure. The first calls are those of the first run, which has no compile cache."""
    minimum = workload.Timing(*map(min, zip(*map(astuple, timings), strict=True)))
    return replace(
        minimum,
        first_forward_seconds=timings[0].first_forward_seconds,
        first_step_seconds=timings[0].first_step_seconds,
    )


def main() -> None:
    parser = workload.build_parser(__doc__)
    parser.add_argument("models", nargs="+", type=workload.parse_variant, metavar="MODEL", help="NAME[+OPTION...]")
    parser.add_argument("--turns", type=cli.parse_positive_int, default=2, help="runs of each model")
    parser.add_argument("--cached", action="store_true", help="use torch's compiled kernels from earlier commands")
    args = parser.parse_args()

    runs: dict[workload.Variant, list[workload.Timing]] = {}
    for variant in args.models:
        if "replay" in variant.options and not torch.cuda.is_available():
            print(f"Skipped {variant}: CUDA graphs need a GPU.")
        else:
            runs[variant] = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for _ in range(args.turns):
            for index, variant in enumerate(runs):
                if not args.cached:
                    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache_directory}/{index}"
                with workload.create_worker_process() as worker:
                    runs[variant].append(worker.submit(workload.measure_speed, variant, args).result())

    matmul_flops = workload.measure_matmul_flops(args.precision)
    print(f"{workload.describe_device(args.precision)}; matmul at {matmul_flops / 1e9:.0f} GFLOP/s")
    workload.print_timing_header()
    timings = {variant: combine_runs(variant_runs) for variant, variant_runs in runs.items()}
    for variant, timing in timings.items():
        workload.print_timing(variant, timing, reference=timings.get(args.models[-1]))


if __name__ == "__main__":
    cli.run_command(main)
