"""Check and time the GPU paths in one run, sized for 10 minutes on one GPU and 16 cores. `make bench` runs this.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --sections gradients speed --models veincast --reference path/to/another.py

The sections print as they finish, in this order:

    tests             the tests that need CUDA
    gradients         compiled against eager gradients
    speed             step time, forward time and peak memory, compiled and eager
    kernels           the most expensive kernels of each compiled step
    graphs            CUDA graphs against eager gradients, and their speed
    ranks             two compiled NCCL ranks on one GPU against one eager process
    train             train.py from start to end with the first model, on a synthetic store
    compiled-graphs   as graphs, with compiled blocks

Compilation and the ranks run in parallel processes from the start. Timing begins when they have finished, one
measurement at a time. A failure does not stop the run, but sets the exit status to 1.

Without a GPU this is a rehearsal at tiny size, with gloo for NCCL and with emulated CUDA graphs. Its figures mean
nothing.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import gpu_probes
import torch
import workload
from workload import Variant

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, data, registry
from nanoweather.ingest import synthetic

ROOT = Path(__file__).parents[1]
HAS_GPU = torch.cuda.is_available()
SECTIONS = ("tests", "gradients", "speed", "kernels", "graphs", "ranks", "train", "compiled-graphs")
COMPILED_SECTIONS = {"gradients", "speed", "kernels", "compiled-graphs"}
DEFAULT_MODELS = ("veincast", "weathergft_single", "pi_predformer", "pi_iam4vp")
# Timeouts as fractions of --minutes, so that one hung process leaves time for the other sections.
BACKGROUND_TIMEOUT = 0.65  # counted from the start of the run
TASK_TIMEOUT = 0.4


class CheckError(Exception):
    """A failure that its message explains without a traceback."""


def read_training_log(run_directory: Path, key: str) -> list[float]:
    """Return the value of `key` at each training step of a run."""
    records = map(json.loads, (run_directory / "log.jsonl").read_text().splitlines())
    return [record[key] for record in records if record["kind"] == "train"]


class Runner:
    """Runs functions in worker processes and commands in subprocesses, within the time limit, and records failures."""

    def __init__(self, minutes: float) -> None:
        self.start_time = time.monotonic()
        self.time_limit = 60 * minutes
        self.workers: dict[str, ProcessPoolExecutor] = {}
        self.failures: list[str] = []

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_timeout(self, in_background: bool = False) -> float:
        """Return the seconds that a task which starts now may take."""
        deadline = self.time_limit * (BACKGROUND_TIMEOUT if in_background else 1)
        remaining = deadline - self.get_elapsed_seconds()
        if remaining <= 0:
            raise CheckError(f"not run, because {deadline:.0f} s have passed")
        return remaining if in_background else min(remaining, TASK_TIMEOUT * self.time_limit)

    def call_worker[T](self, name: str, function: Callable[..., T], *arguments: Any, in_background: bool = False) -> T:
        """Call `function` in the process `name`, which keeps its compiled graphs between calls."""
        timeout = self.get_timeout(in_background)
        if name not in self.workers:
            self.workers[name] = workload.create_worker_process()
        try:
            return self.workers[name].submit(gpu_probes.call_and_free_memory, function, *arguments).result(timeout)
        except Exception:
            self.stop_worker(name)  # it may still be running, or hold a CUDA context that an error has invalidated
            raise

    def stop_worker(self, name: str) -> None:
        worker = self.workers.pop(name)
        for process in list(worker._processes.values()):  # GPU hosts may predate kill_workers() of Python 3.14
            process.kill()
        worker.shutdown()

    def run_python(self, *arguments: object, environment: Mapping[str, str] = {}, in_background: bool = False) -> str:
        """Run Python in the repository root, and return its output."""
        command = [sys.executable, *map(str, arguments)]
        try:
            return subprocess.check_output(
                command,
                cwd=ROOT,
                env={**os.environ, **environment},
                stderr=subprocess.STDOUT,
                timeout=self.get_timeout(in_background),
            ).decode()
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            raise CheckError(f"{error}\n{(error.output or b'').decode()[-4000:]}") from None

    @contextlib.contextmanager
    def record_failure(self, label: str) -> Iterator[None]:
        """Print and record an exception in place of raising it."""
        try:
            yield
        except Exception as error:
            self.failures.append(label)
            detail = str(error) if isinstance(error, CheckError | data.InputError) else traceback.format_exc()[-3000:]
            print(f"FAILED {label}: {detail}", flush=True)


class GpuCheck:
    """The sections, and the background tasks that prepare them."""

    def __init__(self, args: argparse.Namespace, runner: Runner, work_directory: Path) -> None:
        self.args = args
        self.runner = runner
        self.work_directory = work_directory
        self.background_tasks: dict[str, Future[Any]] = {}
        self.reference_timing: workload.Timing | None = None

    # ---- Background tasks

    def start_background_tasks(self, pool: ThreadPoolExecutor) -> None:
        sections = set(self.args.sections)
        compiled_variants = []
        if sections & COMPILED_SECTIONS:
            compiled_variants += [Variant(model, ("compile",)) for model in self.args.models]
        if "speed" in sections:
            compiled_variants += [variant for variant in self.args.reference if "compile" in variant.options]
        for variant in compiled_variants:
            self.background_tasks[str(variant)] = pool.submit(self.compile_variant, variant)
        if "ranks" in sections:
            self.background_tasks["ranks"] = pool.submit(self.train_on_two_ranks)
        if "train" in sections:
            self.background_tasks["store"] = pool.submit(self.write_store, self.args.models[0], self.args, "store")
        if self.args.jobs > len(self.background_tasks):
            for variant in compiled_variants:
                self.background_tasks[f"{variant} forecast"] = pool.submit(self.cache_forecast_kernels, variant)

    def compile_variant(self, variant: Variant) -> None:
        args = self.get_workload_args(variant)
        self.runner.call_worker(variant.model, gpu_probes.compile_graphs, variant, args, in_background=True)

    def cache_forecast_kernels(self, variant: Variant) -> None:
        """Fill inductor's disk cache from another process, while the model's worker compiles the training graphs."""
        name = f"{variant} forecast"
        args = self.get_workload_args(variant)
        self.runner.call_worker(name, gpu_probes.compile_graphs, variant, args, False, in_background=True)
        self.runner.stop_worker(name)

    def write_store(self, model: str, args: argparse.Namespace, name: str) -> Path:
        """Write a synthetic store on the grid of `model`, with a few validation samples."""
        module, settings, stage = workload.load_settings(model, args)
        config = registry.build_config(module, settings)
        time_count = 10 * (config.frames + stage["leads"] + 6)  # a tenth is the validation split
        path = self.work_directory / name
        synthetic.write_store(path, config.fields, config.latitudes, config.longitudes, config.step_hours, time_count)
        return path

    def train_on_two_ranks(self) -> tuple[Path, Path]:
        """Train a tiny VeinCast on two compiled ranks and in one eager process. Return the two run directories."""
        tiny_args = workload.build_parser(None).parse_args(["--size", "tiny"])
        command = ["train.py", "--model", "veincast", "--size", "tiny", "--recipe", "paper", "--precision", "fp32"]
        command += ["--data", str(self.write_store("veincast", tiny_args, "tiny-store")), "--max-steps", "4"]
        command += ["--set", "leads=2", "accumulate=2", "drop_path=0", "input_dropout=0", "teacher_forcing=0"]
        two_ranks = self.work_directory / "two-ranks"
        one_rank = self.work_directory / "one-rank"
        with socket.create_server(("127.0.0.1", 0)) as server:
            free_port = server.getsockname()[1]
        loopback_interface = "lo0" if sys.platform == "darwin" else "lo"

        def run_rank(rank: int) -> str:
            environment = dict(
                RANK=str(rank),
                LOCAL_RANK="0",
                WORLD_SIZE="2",
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(free_port),
                NCCL_HOSTID=f"rank-{rank}",  # NCCL accepts two ranks on one GPU only if their host IDs differ
                NCCL_IB_DISABLE="1",
                NCCL_SOCKET_IFNAME=loopback_interface,
                GLOO_SOCKET_IFNAME=loopback_interface,
                OMP_NUM_THREADS="1",
            )
            options = ["batch_size=2", "--compile", "--out", two_ranks]
            return self.runner.run_python(*command, *options, environment=environment, in_background=True)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run_rank, range(2)))
        self.runner.run_python(*command, "batch_size=4", "--no-compile", "--out", one_rank, in_background=True)
        return two_ranks, one_rank

    def wait_for_compilation(self, variant: Variant) -> None:
        """Wait until the graphs of `variant` are compiled. Raise if that failed."""
        task = self.background_tasks.get(str(Variant(variant.model, ("compile",))))
        if task and "compile" in variant.options and (error := task.exception()):
            raise CheckError(f"compilation failed: {''.join(traceback.format_exception(error))[-3000:]}")

    def measure[T](self, function: Callable[[Variant, argparse.Namespace], T], variant: Variant) -> T:
        """Call `function` in the worker of `variant`."""
        self.wait_for_compilation(variant)
        return self.runner.call_worker(variant.model, function, variant, self.get_workload_args(variant))

    def get_workload_args(self, variant: Variant) -> argparse.Namespace:
        """Return the arguments for `variant`. A reference takes the batch size of the first model."""
        if self.args.batch or variant not in self.args.reference:
            return self.args
        _, _, stage = workload.load_settings(self.args.models[0], self.args)
        return argparse.Namespace(**vars(self.args) | dict(batch=stage["batch_size"]))

    # ---- Sections

    def run_section(self, section: str) -> None:
        if section not in ("tests", "gradients"):
            wait(self.background_tasks.values())
        print(f"\n## {section} (at {self.runner.get_elapsed_seconds():.0f} s)", flush=True)
        with self.runner.record_failure(section):
            match section:
                case "tests":
                    self.run_cuda_tests()
                case "gradients":
                    self.check_gradients(("compile",))
                case "speed":
                    self.report_speed([("compile",), ()], self.args.reference)
                case "kernels":
                    self.report_kernels()
                case "graphs" | "compiled-graphs":
                    self.check_cuda_graphs(compiled=section == "compiled-graphs")
                case "ranks":
                    self.check_ranks()
                case "train":
                    self.report_training()

    def run_pytest(self, *arguments: object) -> None:
        environment = dict(NANOWEATHER_REHEARSAL="1", OMP_NUM_THREADS="1")
        print(self.runner.run_python("-m", "pytest", "-q", "--tb=short", *arguments, environment=environment).strip())

    def run_cuda_tests(self) -> None:
        # Collecting the other test modules would need libraries that a GPU host may lack.
        paths = [path for path in sorted(ROOT.glob("tests/test_*.py")) if "cuda.is_available()" in path.read_text()]
        self.run_pytest("-k", "cuda", "--continue-on-collection-errors", *paths)

    def check_gradients(self, options: tuple[str, ...]) -> None:
        workload.print_header("Model", "Gradient error against eager fp32", "Eager error", "Mismatched parameters")
        for model in self.args.models:
            variant = Variant(model, options)
            with self.runner.record_failure(f"gradients of {variant}"):
                result = self.measure(gpu_probes.compare_gradients, variant)
                mismatches = result.mismatched_parameters
                workload.print_row(variant, f"{result.error:.1e}", f"{result.eager_error:.1e}", len(mismatches))
                if mismatches:
                    raise CheckError(f"the first mismatched parameters are {', '.join(mismatches[:5])}")

    def report_speed(self, option_sets: list[tuple[str, ...]], references: list[Variant]) -> None:
        """Time `references`, then each model with each option set. Speedups are over the first reference."""
        workload.print_timing_header()
        variants = [Variant(model, options) for model in self.args.models for options in option_sets]
        for variant in references + variants:
            with self.runner.record_failure(f"speed of {variant}"):
                timing = self.measure(workload.measure_speed, variant)
                if variant in references[:1]:
                    self.reference_timing = timing
                is_comparable = variant in references or variant.model == self.args.models[0]
                workload.print_timing(variant, timing, self.reference_timing if is_comparable else None)

    def report_kernels(self) -> None:
        for model in self.args.models:
            with self.runner.record_failure(f"kernels of {model}"):
                print(self.measure(gpu_probes.profile_kernels, Variant(model, ("compile",))), flush=True)

    def check_cuda_graphs(self, compiled: bool) -> None:
        if HAS_GPU:
            options = ("compile", "replay") if compiled else ("replay",)
            self.check_gradients(options)
            print()
            self.report_speed([options], references=[])
        elif compiled:
            print("Skipped: emulated CUDA graphs cannot record compiled kernels.")
        else:
            self.run_pytest("tests/test_replay.py")

    def check_ranks(self) -> None:
        two_ranks, one_rank = self.background_tasks["ranks"].result()
        for key in ("loss", "grad_norm"):
            actual = read_training_log(two_ranks, key)
            expected = read_training_log(one_rank, key)
            print(f"{key}, two {'NCCL' if HAS_GPU else 'gloo'} ranks:", *(f"{value:.7g}" for value in actual))
            print(f"{key}, one process:   ", *(f"{value:.7g}" for value in expected), flush=True)
            if not all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(actual, expected, strict=True)):
                raise CheckError(f"{key} differs by more than 0.1%")

    def report_training(self) -> None:
        args = self.args
        model = args.models[0]
        _, _, stage = workload.load_settings(model, args)
        run_directory = self.work_directory / "run"
        command = ["train.py", "--model", registry.resolve_model_name(model), "--size", args.size, "--compile"]
        command += ["--recipe", args.recipe] if args.recipe else []
        command += ["--data", self.background_tasks["store"].result(), "--out", run_directory, "--max-steps", 20]
        command += ["--precision", args.precision, "--set", *args.set, f"leads={stage['leads']}"]
        command += [f"batch_size={args.batch or stage['batch_size']}"]
        start = time.monotonic()
        print(self.runner.run_python(*command).strip(), end="\n\n")
        total_seconds = time.monotonic() - start
        workload.print_header("Model", "Total, s", "Median samples/s", "Median wait for data, s", "Peak, GB")
        workload.print_row(
            Path(model).name,
            f"{total_seconds:.0f}",
            f"{statistics.median(read_training_log(run_directory, 'samples_per_second')):.3g}",
            f"{statistics.median(read_training_log(run_directory, 'data_wait_seconds')):.2g}",
            f"{max(read_training_log(run_directory, 'peak_memory_bytes')) / 1e9:.1f}",
        )


def parse_arguments() -> argparse.Namespace:
    parser = workload.build_parser(__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="NAME", help="default: all")
    add("--models", nargs="+", default=DEFAULT_MODELS, metavar="MODEL", help=f"default: {' '.join(DEFAULT_MODELS)}")
    add(
        "--reference",
        nargs="+",
        type=workload.parse_variant,
        default=[],
        metavar="FILE[+OPTION]",
        help="models to time beside the first of --models, with the options of speed.py",
    )
    add("--minutes", type=float, default=9.5 if HAS_GPU else 90, help="time limit (default here: %(default)s)")
    add(
        "--jobs",
        type=cli.parse_positive_int,
        default=max(1, multiprocessing.cpu_count() * 3 // 4),
        help="background tasks at a time (default here: %(default)s)",
    )
    # On a GPU, each model takes the batch size of its recipe.
    parser.set_defaults(**dict(batch=None, repeats=5) if HAS_GPU else dict(size="tiny", batch=2, repeats=1))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    print(workload.describe_device(args.precision), flush=True)
    if not HAS_GPU:
        print("There is no GPU, so this is a rehearsal.", flush=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4" if HAS_GPU else "1")  # in each worker
    if sys.version_info < (3, 15) or torch.__version__ < "2.16":
        print("These versions are older than the project requires: using benchmarks/compatibility.", flush=True)
        search_path = [str(ROOT / "benchmarks/compatibility"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    runner = Runner(args.minutes)
    with tempfile.TemporaryDirectory() as work_directory:
        pool = ThreadPoolExecutor(args.jobs)
        try:
            check = GpuCheck(args, runner, Path(work_directory))
            check.start_background_tasks(pool)
            for section in SECTIONS:
                if section in args.sections:
                    check.run_section(section)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in multiprocessing.active_children():
                process.kill()
    print(f"\nFinished in {runner.get_elapsed_seconds():.0f} s.", flush=True)
    if runner.failures:
        sys.exit(f"Failed: {'; '.join(runner.failures)}")


if __name__ == "__main__":
    cli.run_command(main)
