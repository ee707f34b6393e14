"""Time the commands: their overhead beside the model's own work, and the common jobs from start to end.

    python benchmarks/commands.py veincast --tables overhead
    python benchmarks/commands.py veincast --size small --grid 32 64 --steps 100

Each command runs in a new process on the synthetic atmosphere. There are two tables:

overhead  Timers surround the model's work: its forecast, or its rollout with the backward pass and the optimizer.
          The overhead is the time between those intervals, relative to them, so drift in the machine's speed cancels.
          The fixed time is the rest: imports, compilation, warm-up, validation and saving.
jobs      The wall time of evaluate.py on a year of starts, with and without the report's figures; of prepare.py and
          forecast.py on 0.25-degree input, which they regrid; and of ensembles, if the model has an ensemble recipe.
"""

import argparse
import contextlib
import importlib
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, registry
from nanoweather.ingest import synthetic
from nanoweather.training import optim

MEMBER_COUNT = 8


def record_timestamp() -> Any:
    """Return the time, or a CUDA event. Synchronizing would remove the overlap that is being measured."""
    if torch.cuda.is_available():
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return time.perf_counter()


def get_elapsed_seconds(start: Any, end: Any) -> float:
    """Return the time between two results of `record_timestamp`."""
    return start.elapsed_time(end) / 1000 if torch.cuda.is_available() else end - start


def run_command(command: str, arguments: list[object]) -> None:
    """Run a command in this process, without its standard output."""
    with mock.patch.object(sys, "argv", [command, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()):
        importlib.import_module(f"nanoweather.{command}").main()


def run_with_model_timers(command: str, arguments: list[object], model_name: str) -> list[tuple[float, float]]:
    """Run a command, and return the start and end, in seconds, of each interval of the model's work."""
    module = registry.load_model_module(registry.resolve_model_name(model_name))
    original_rollout = module.rollout
    original_forecast = module.forecast
    intervals = []

    @contextlib.contextmanager
    def record_interval() -> Iterator[None]:
        start = record_timestamp()
        yield
        intervals.append((start, record_timestamp()))

    def time_rollout(model: torch.nn.Module, *rollout_arguments: Any) -> Iterator[torch.Tensor]:
        with record_interval() if model.training else contextlib.nullcontext():
            yield from original_rollout(model, *rollout_arguments)

    def time_forecast(model: torch.nn.Module, history: torch.Tensor, steps: int, **options: Any) -> Iterator[Any]:
        states = original_forecast(model, history, steps, **options)
        for _ in range(steps):
            with record_interval():
                state = next(states)
            yield state

    with (
        mock.patch.multiple(module, rollout=time_rollout, forecast=time_forecast),
        mock.patch.object(registry, "load_model_module", return_value=module),
        mock.patch.object(optim.Optimizer, "step", record_interval()(optim.Optimizer.step)),
    ):
        run_command(command, arguments)
    workload.read_clock()  # waits for the CUDA events
    origin, _ = intervals[0]
    return [(get_elapsed_seconds(origin, start), get_elapsed_seconds(origin, end)) for start, end in intervals]


def time_in_new_process(function: Any, *arguments: object) -> tuple[float, Any]:
    """Return the wall time of `function` in a new process, with its imports, and its result."""
    start = time.perf_counter()
    with workload.create_worker_process() as worker:
        result = worker.submit(function, *arguments).result()
    return time.perf_counter() - start, result


class CommandBenchmark:
    """One model's stores and runs, in a temporary directory."""

    def __init__(self, model: str, args: argparse.Namespace, directory: Path) -> None:
        self.model = model
        self.args = args
        self.directory = directory
        self.module, settings, stage = workload.load_settings(model, args)
        self.config = registry.build_config(self.module, settings)
        self.leads = stage["leads"]
        self.run = directory / "run"
        self.inference_options: list[object] = ["--precision", args.precision]
        if model.endswith(".py"):
            self.inference_options += ["--model", model]
        self.time_count = 10 * (self.config.frames + self.leads + 4) + 2 * args.steps * args.batch
        self.store = self.write_store("store", self.config.latitudes, self.config.longitudes, self.time_count)

    def write_store(self, name: str, latitudes: Any, longitudes: Any, time_count: int) -> Path:
        path = self.directory / name
        synthetic.write_store(path, self.config.fields, latitudes, longitudes, self.config.step_hours, time_count)
        return path

    def get_training_arguments(self) -> list[object]:
        args = self.args
        arguments: list[object] = ["--model", self.model, "--size", args.size, "--data", self.store, "--out", self.run]
        arguments += ["--recipe", args.recipe] if args.recipe else []
        arguments += ["--max-steps", args.steps, "--precision", args.precision, "--set"]
        arguments += [item for item in args.set if not item.startswith("fields=")]  # the store supplies the fields
        return [*arguments, f"leads={self.leads}", f"batch_size={args.batch}", "accumulate=1", "epochs=1"]

    def report_overhead(self) -> None:
        """Print the overhead of train.py, evaluate.py and forecast.py."""
        lead_hours = self.leads * self.config.step_hours
        start_interval = self.time_count // (self.args.steps * self.args.batch) * self.config.step_hours
        common = [self.run, "--no-figures", *self.inference_options]
        starts = ["--split", "all", "--every", start_interval, "--batch-size", self.args.batch]
        files = ["--input", self.store, "--out", self.directory / "forecast.nc"]
        jobs = dict(
            train=self.get_training_arguments(),
            evaluate=[*common, *starts, "--leads", lead_hours],
            forecast=[*common, *files, "--hours", self.args.steps * lead_hours],
        )
        workload.print_header("Model", "Command", "In the model, s", "Overhead", "Fixed, s")
        for command, arguments in jobs.items():
            wall_seconds, intervals = time_in_new_process(run_with_model_timers, command, arguments, self.model)
            intervals = intervals[len(intervals) // 4 :]  # the first calls warm up and compile
            first_start, _ = intervals[0]
            last_start, last_end = intervals[-1]
            model_seconds = sum(end - start for start, end in intervals[:-1])
            workload.print_row(
                Path(self.model).name,
                f"{command}.py",
                f"{model_seconds:.3g}",
                f"{(last_start - first_start) / model_seconds - 1:+.1%}",
                f"{wall_seconds - (last_end - first_start):.1f}",
            )

    def report_job(self, description: str, command: str, *arguments: object) -> None:
        seconds, _ = time_in_new_process(run_command, command, list(arguments))
        workload.print_row(Path(self.model).name, f"{command}.py", description, f"{seconds:.1f}")

    def report_jobs(self) -> None:
        """Print the wall time of each common job."""
        if not self.run.exists():
            time_in_new_process(run_command, "train", self.get_training_arguments())
        workload.print_header("Model", "Command", "Job", "Wall time, s")
        self.report_evaluation()
        self.report_regridding()
        if self.args.size in getattr(self.module, "NAMED_RECIPES", {}).get("ensemble", {}):
            self.report_ensembles()

    def get_leads_option(self) -> list[str]:
        """Return --leads for 1, 2 and 4 model steps."""
        return ["--leads", ",".join(str(step_count * self.config.step_hours) for step_count in (1, 2, 4))]

    def report_evaluation(self) -> None:
        time_count = self.time_count + self.args.days * 24 // self.config.step_hours
        truth = self.write_store("truth", self.config.latitudes, self.config.longitudes, time_count)
        arguments = [self.run, "--data", truth, "--split", "all", "--every", 12, *self.get_leads_option()]
        arguments += ["--out", self.directory / "scores", *self.inference_options]
        description = f"{self.args.days} days of starts, every 12 h, 3 leads"
        self.report_job(f"{description}, no figures", "evaluate", *arguments, "--no-figures")
        self.report_job(f"{description}, with the report's figures", "evaluate", *arguments)

    def report_regridding(self) -> None:
        resolution = self.args.input_resolution
        latitudes = np.linspace(-90, 90, round(180 / resolution) + 1).tolist()
        longitudes = np.arange(0, 360, resolution).tolist()
        time_count = max(self.config.frames, 10)
        source = self.write_store("fine", latitudes, longitudes, time_count)
        description = f"{time_count} times from {resolution} to 1.5 degrees"
        self.report_job(description, "prepare", source, "--resolution", 1.5, "--out", self.directory / "regridded")
        self.report_forecast(f"from {resolution} degrees", self.run, source)

    def report_ensembles(self) -> None:
        run = self.directory / "ensemble"
        arguments = ["--model", self.model, "--init-from", self.run, "--recipe", "ensemble", "--data", self.store]
        arguments += ["--out", run, "--max-steps", self.args.steps, "--precision", self.args.precision]
        self.report_job(f"{self.args.steps} steps of ensemble fine-tuning", "train", *arguments)
        arguments = [run, "--members", MEMBER_COUNT, *self.get_leads_option(), "--no-figures", *self.inference_options]
        test_time_count = self.time_count // 10
        self.report_job(f"{MEMBER_COUNT} members, {test_time_count} test times, 3 leads", "evaluate", *arguments)
        self.report_forecast(f"{MEMBER_COUNT} members", run, self.store, "--members", MEMBER_COUNT)

    def report_forecast(self, description: str, run: Path, source: Path, *options: object) -> None:
        hours = 4 * self.config.step_hours
        arguments = [run, "--input", source, "--hours", hours, "--out", self.directory / "forecast.nc", "--overwrite"]
        self.report_job(
            f"{hours} h, {description}", "forecast", *arguments, "--no-figures", *self.inference_options, *options
        )


def main() -> None:
    parser = workload.build_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a name or a model file")
    add("--tables", nargs="+", choices=("overhead", "jobs"), default=("overhead", "jobs"))
    add("--steps", type=cli.parse_positive_int, default=6, help="model calls in each command of the overhead table")
    add("--days", type=cli.parse_positive_int, default=365, help="of starts to evaluate (default: %(default)s)")
    add("--input-resolution", type=float, default=0.25, metavar="DEGREES", help="of the input to regrid")
    args = parser.parse_args()
    print(workload.describe_device(args.precision))
    for model in args.models:
        with tempfile.TemporaryDirectory() as directory:
            benchmark = CommandBenchmark(model, args, Path(directory))
            if "overhead" in args.tables:
                print()
                benchmark.report_overhead()
            if "jobs" in args.tables:
                print()
                benchmark.report_jobs()


if __name__ == "__main__":
    cli.run_command(main)
