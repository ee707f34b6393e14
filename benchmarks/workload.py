"""A model on random inputs, and the measurements that speed.py, gpu_check.py and commands.py take of it."""

import argparse
import math
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, data, distributed, registry
from nanoweather.training import cuda_graphs, optim
from nanoweather.training.config import apply_overrides, get_default_settings

VARIANT_OPTIONS = ("compile", "replay", "recompute", "forward", *distributed.PRECISIONS)


@dataclass(frozen=True)
class Variant:
    """A model's name or file, and how to run it. On a command line: veincast+compile+fp32."""

    model: str
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "+".join([Path(self.model).name, *self.options])


def parse_variant(text: str) -> Variant:
    """Parse MODEL+OPTION+OPTION."""
    model, *options = text.split("+")
    for option in options:
        if option not in VARIANT_OPTIONS:
            raise argparse.ArgumentTypeError(f"+{option} is not an option. {cli.suggest_name(option, VARIANT_OPTIONS)}")
    return Variant(model, tuple(options))


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that define a workload."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--size", default="paper", help="default: %(default)s")
    add("--recipe", help="as for train.py")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as for train.py")
    add("--grid", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="replaces the model's grid")
    add("--region", type=float, nargs=4, default=(-90, 90, 0, 360), metavar=tuple("SNWE"), help="the extent of --grid")
    add("--batch", type=cli.parse_positive_int, default=1, help="samples in each call")
    add("--precision", choices=distributed.PRECISIONS, default=distributed.get_fastest_precision())
    add("--repeats", type=cli.parse_positive_int, default=3, help="timed calls after the warm-up call")
    return parser


def load_settings(model: str, args: argparse.Namespace) -> tuple[ModuleType, dict[str, Any], dict[str, Any]]:
    """Return the module of `model`, the arguments of its Config, and its first training stage."""
    name = registry.resolve_model_name(model)
    module = registry.load_model_module(name)
    settings, stages = apply_overrides(module, *get_default_settings(name, args.size, args.recipe), args.set)
    if args.grid:
        row_count, column_count = args.grid
        south, north, west, east = args.region
        settings["latitudes"] = tuple(south + (north - south) * (row + 0.5) / row_count for row in range(row_count))
        settings["longitudes"] = tuple(west + (east - west) * column / column_count for column in range(column_count))
    return module, settings, stages[0]


class Workload:
    """A model with its optimizer and one random batch. Equal arguments give equal weights and inputs."""

    def __init__(self, variant: Variant, args: argparse.Namespace, dropout: bool = True) -> None:
        """`dropout=False` turns off dropout and stochastic depth, whose random numbers change under torch.compile."""
        self.module, settings, self.stage = load_settings(variant.model, args)
        if not dropout:
            settings |= {key: 0.0 for key in settings if "drop" in key}
        self.config = registry.build_config(self.module, settings)
        self.precision = next((name for name in variant.options if name in distributed.PRECISIONS), args.precision)
        self.batch_size = args.batch or self.stage["batch_size"]

        torch.manual_seed(0)
        self.model = registry.build_model(self.module, self.config).to(distributed.get_device())
        self.batch = self.make_batch()
        self.optimizer = optim.build_optimizer(self.model, self.stage, {})
        registry.wrap_blocks(self.module, self.model, "compile" in variant.options, "recompute" in variant.options)
        self.training_model: nn.Module = self.model
        if "replay" in variant.options:
            if not torch.cuda.is_available():
                raise data.InputError(f"{variant} needs a GPU")
            self.training_model = cuda_graphs.GraphedModel(self.model)

    def make_batch(self) -> dict[str, Tensor]:
        """Return standard normal inputs and targets for the first training stage."""
        grid_shape = (len(self.config.latitudes), len(self.config.longitudes))
        state_shape = (len(self.config.fields), *grid_shape)
        with distributed.get_device():
            return dict(
                history=torch.randn(self.batch_size, self.config.frames, *state_shape),
                targets=torch.randn(self.batch_size, self.stage["leads"], *state_shape),
                static=torch.randn(2, *grid_shape),
                calendar=torch.ones(self.batch_size, self.stage["leads"], 2),
            )

    def compute_loss(self, prediction: Tensor, lead_index: int) -> Tensor:
        """Return the mean squared error at one lead."""
        return F.mse_loss(prediction.float(), self.batch["targets"][:, lead_index])

    def run_forecast(self) -> None:
        """Forecast as many leads as the first stage trains on."""
        self.model.eval()
        conditioning = {key: self.batch[key] for key in ("static", "calendar")}
        with torch.no_grad(), distributed.autocast(self.precision):
            list(self.module.forecast(self.model, self.batch["history"], self.stage["leads"], **conditioning))

    def run_backward(self) -> None:
        """Run the model's training rollout, with autocast on the forward passes only, as train.py does."""
        self.model.train()
        self.model.zero_grad()
        rollout = self.module.rollout(self.training_model, self.config, self.batch, self.compute_loss, self.stage)
        get_next_loss = distributed.autocast(self.precision)(lambda: next(rollout, None))
        for loss in iter(get_next_loss, None):
            loss.backward()
            del loss  # frees the graph before the next forward pass

    def run_training_step(self) -> None:
        """Run the rollout, its backward pass and the optimizer."""
        self.run_backward()
        self.optimizer.step()


# ---- Timing


def read_clock() -> float:
    """Return the time in seconds, after the GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(function: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Return the seconds of a first call, which warms up and compiles, and the minimum over `repeats` more calls."""
    durations = []
    for _ in range(repeats + 1):
        start = read_clock()
        function()
        durations.append(read_clock() - start)
    return durations[0], min(durations[1:])


def create_worker_process() -> ProcessPoolExecutor:
    """Return an executor with one new process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure_matmul_flops(precision: str) -> float:
    """Return the FLOP/s of one large matmul on this device."""
    size = 8192 if torch.cuda.is_available() else 2048
    matrix = torch.randn(size, size, device=distributed.get_device(), dtype=distributed.PRECISIONS[precision])
    _, seconds = time_calls(lambda: matrix @ matrix, 3)
    return 2 * size**3 / seconds


@dataclass
class Timing:
    """The speed and memory of one variant."""

    batch_size: int
    forecast_hours: int
    forward_seconds: float
    step_seconds: float
    first_forward_seconds: float
    first_step_seconds: float
    peak_bytes: int
    matmul_seconds: float  # the time of the forward pass's FLOPs at the speed of one large matmul


def measure_speed(variant: Variant, args: argparse.Namespace) -> Timing:
    """Time the training step, and then the forecast.

    The order matters on a CPU: until training steps have grown the heap, page faults can double a forecast's time.
    """
    workload = Workload(variant, args)
    first_step_seconds = step_seconds = math.nan
    if "forward" not in variant.options:
        first_step_seconds, step_seconds = time_calls(workload.run_training_step, args.repeats)
    first_forward_seconds, forward_seconds = time_calls(workload.run_forecast, args.repeats)
    peak_bytes = distributed.get_peak_memory()
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as flop_counter:
        workload.run_forecast()
    return Timing(
        batch_size=workload.batch_size,
        forecast_hours=workload.stage["leads"] * workload.config.step_hours,
        forward_seconds=forward_seconds,
        step_seconds=step_seconds,
        first_forward_seconds=first_forward_seconds,
        first_step_seconds=first_step_seconds,
        peak_bytes=peak_bytes,
        matmul_seconds=flop_counter.get_total_flops() / measure_matmul_flops(workload.precision),
    )


# ---- Markdown tables


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns: str) -> None:
    """Print the header of a Markdown table."""
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_timing_header() -> None:
    """Print the header for `print_timing`."""
    print_header(
        "Model",
        "Batch",
        "Hours",
        "Forward, s",
        "Of matmul FLOP/s",
        "Step, s",
        "Peak, GB",
        "First forward and step, s",
        "Forward and step speedup",
    )


def print_timing(variant: Variant, timing: Timing, reference: Timing | None) -> None:
    """Print one variant's row. Its speedup over `reference` is per sample and forecast hour."""
    speedup = ""
    if reference:
        work_ratio = timing.batch_size * timing.forecast_hours / (reference.batch_size * reference.forecast_hours)
        forward_speedup = work_ratio * reference.forward_seconds / timing.forward_seconds
        step_speedup = work_ratio * reference.step_seconds / timing.step_seconds
        speedup = f"{forward_speedup:.2f}x, {step_speedup:.2f}x"
    print_row(
        variant,
        timing.batch_size,
        timing.forecast_hours,
        f"{timing.forward_seconds:.3g}",
        f"{timing.matmul_seconds / timing.forward_seconds:.0%}",
        f"{timing.step_seconds:.3g}",
        f"{timing.peak_bytes / 1e9:.1f}",
        f"{timing.first_forward_seconds:.3g}, {timing.first_step_seconds:.3g}",
        speedup,
    )


def describe_device(precision: str) -> str:
    """Return the software and hardware that the figures come from."""
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    return f"Python {sys.version.split()[0]}, torch {torch.__version__}, {device}, {precision}"
