"""Forecast from a checkpoint and an initial state, into a CF NetCDF or zarr file in WeatherBench 2's layout.

    python forecast.py runs/veincast --input era5.nc --hours 240 --out forecast.nc

The same from Python, as an xarray Dataset:

    from forecast import forecast
    dataset = forecast("runs/veincast", "era5.nc", hours=240)
    print(dataset.geopotential.sel(level=500))
"""

import argparse
import contextlib
import datetime
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from nanoweather import cli, data, distributed, filesystem, forecast_file, inference, sources
from nanoweather.ingest import regrid
from nanoweather.scoring import figures

MAX_HOURS = 24 * 366
MAX_MEMBERS = 1000

type Paths = str | Path | Sequence[str | Path]
type Time = str | np.datetime64 | datetime.date


def list_paths(paths: Paths) -> list[str]:
    """Return one path or several as a list of strings."""
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]


def select_leads(hours: int | None, leads: Sequence[int] | None, step_hours: int) -> list[int]:
    """Return the increasing leads to write, in hours: `leads`, or every step up to `hours`."""
    requested = [] if leads is None else sorted({*leads})
    if hours is None:
        hours = max(requested, default=0)
    if not 0 < hours <= MAX_HOURS:
        raise data.InputError(f"give --hours from {step_hours} to {MAX_HOURS}, got {hours or 'none'}")
    for lead in requested or [hours]:
        if not 0 < lead <= hours:
            raise data.InputError(f"--leads must be from {step_hours} to --hours {hours}, got {lead}")
        if lead % step_hours:
            raise data.InputError(
                f"this model steps {step_hours} h, so it cannot forecast {lead} h. Ask for a multiple"
            )
    return [int(lead) for lead in requested] or list(range(step_hours, int(hours) + 1, step_hours))


class ForecastInput:
    """A store, files or a Dataset, read as states on a model's grid and in the order of its fields."""

    def __init__(self, source: Paths | xr.Dataset, model: inference.TrainedModel) -> None:
        self.model = model
        self.source: data.Store | sources.Source
        self.regridder = None  # for a store; files are regridded by `sources`
        self.regridding: str | None = None  # a sentence that describes the regridding, if there is any
        self.forecast_start: np.datetime64 | None = None  # the start, if the input is a multi-step forecast
        if not isinstance(source, xr.Dataset):
            source = list_paths(source)
        if isinstance(source, list) and len(source) == 1 and Path(source[0], "manifest.json").is_file():
            self.source = store = data.Store(source[0])
            if not inference.has_same_grid(model, store):
                self.regridder = regrid.Regridder(store.latitudes, store.longitudes, model.latitudes, model.longitudes)
                self.regridding = self.regridder.describe()
        else:
            grid = model.latitudes, model.longitudes
            self.source = sources.open(source, model.fields, missing_ok=True, target_grid=grid)
            self.regridding = self.source.regridding
            self.forecast_start = self.source.forecast_start
        inference.check_units(model, self.source, "the model", "the input")
        self.times = self.source.times
        self.fields = [field for field in model.fields if field in self.source.fields]
        self.missing_fields = [field for field in model.fields if field not in self.fields]

    def select_starts(self, time: Time | None, every: int | None) -> np.ndarray:
        """Return the start that `time` names, or one every `every` hours of FIRST/LAST."""
        times = self.times
        remedy = f"Choose a --time from {times[0]} to {times[-1]}"
        if time is None:
            if self.forecast_start is None:
                return times[-1:]
            if self.forecast_start not in times:
                raise data.InputError(
                    f"the input is a forecast from {self.forecast_start} without its analysis (lead 0). {remedy}"
                )
            return times[times == self.forecast_start]
        first, last = cli.parse_period(time)
        starts = times[data.is_in_period(times, [first, last if "/" in str(time) else first])]
        if not len(starts):
            raise data.InputError(f"the input has no time {time}. {remedy}")
        offsets = (starts - starts[0]) // data.HOUR
        input_step = np.gcd.reduce(offsets)  # hours; 0 for a single start
        if every and input_step and every % input_step:
            raise data.InputError(f"--every must be a multiple of the input's {input_step} h step, got {every}")
        return starts[offsets % (every or self.model.step_hours) == 0]

    def find_histories(self, starts: np.ndarray) -> list[np.ndarray]:
        """Return, for each start, the time indices of the longest history without a gap that the model accepts."""
        model = self.model
        history_times = model.get_input_times(starts)  # [starts, frames]
        indices = data.find_time_indices(self.times, history_times)
        frame_counts = np.cumprod(indices[:, ::-1] >= 0, axis=1).sum(1)  # counted backwards from the start
        if frame_counts.min() < model.min_frames:
            absent_time = history_times[frame_counts.argmin(), -1 - frame_counts.min()]
            raise data.InputError(
                f"this model reads {model.min_frames} times {model.step_hours} h apart, up to the start, "
                f"and the input has no {absent_time}. Add it to --input, or choose another --time"
            )
        return [row[-frame_count:] for row, frame_count in zip(indices, frame_counts, strict=True)]

    def read_history(self, time_indices: np.ndarray) -> torch.Tensor:
        """Return the states [1, frames, M, H, W] at `time_indices`. A missing field has its training mean."""
        model = self.model
        source = self.source
        values = source.values[time_indices] if isinstance(source, data.Store) else source.read(time_indices)
        values = values[:, [source.fields.index(field) for field in self.fields]]
        if self.regridder:
            values = self.regridder(values)
        history = model.mean.cpu().repeat(len(values), 1, len(model.latitudes), len(model.longitudes))
        history[:, [model.fields.index(field) for field in self.fields]] = torch.from_numpy(values)
        return history[None]


class ForecastJob:
    """A validated forecast request: the model, its input, the starts and leads, and the schema of the output."""

    def __init__(
        self,
        run: str | Path,
        source: Paths | xr.Dataset,
        hours: int | None = None,
        *,
        time: Time | None = None,
        every: int | None = None,
        fields: str | Sequence[str] | None = None,
        leads: Sequence[int] | None = None,
        members: int | None = None,
        seed: int = 0,
        allow_missing: bool = False,
        layout: str = "weatherbench",
        precision: str = "fp32",
        model_file: Paths | None = None,
    ) -> None:
        if members is not None and not 1 <= members <= MAX_MEMBERS:
            raise data.InputError(f"--members must be from 1 to {MAX_MEMBERS}, got {members}")
        (model,) = inference.load_models([run], list_paths(model_file or []), precision)
        if members:
            model.require_stochastic()
        self.model = model
        self.member_count = members
        self.seed = seed
        self.leads = select_leads(hours, leads, model.step_hours)
        selected_fields = data.select_fields(fields, model.fields, "this model")

        self.input = ForecastInput(source, model)
        self.check_missing_fields(selected_fields, allow_missing)
        self.starts = self.input.select_starts(time, every)
        self.histories = self.input.find_histories(self.starts)

        output_fields = [field for field in selected_fields if field in self.input.fields]
        self.schema = forecast_file.ForecastSchema(
            model, self.input.fields, output_fields, self.starts, self.leads, members, layout
        )
        self.record_conditions()

    def check_missing_fields(self, selected_fields: Sequence[str], allow_missing: bool) -> None:
        """Raise InputError if the input lacks fields, unless the model can mask them and `allow_missing` is set."""
        missing_fields = self.input.missing_fields
        if not missing_fields:
            return
        message = f"the input has no {','.join(missing_fields)}, which this model needs. Add it to --input"
        if not self.model.takes_mask or set(selected_fields) <= set(missing_fields):
            raise data.InputError(message)
        if not allow_missing:
            raise data.InputError(f"{message}, or give --allow-missing to forecast the other fields without it")

    def record_conditions(self) -> None:
        """Report how the input departs from the model's training data, on stderr and in the output's attributes."""
        model = self.model
        attributes = self.schema.metadata.attrs
        messages = list(getattr(self.input.source, "notes", []))
        if self.input.regridding:
            attributes["regridding"] = self.input.regridding
            messages.append(self.input.regridding)
        if self.input.missing_fields:
            attributes["masked_inputs"] = ",".join(self.input.missing_fields)
            messages.append(f"The input has no {attributes['masked_inputs']}: masked, and left out of the output.")
        if short_starts := [index for index, history in enumerate(self.histories) if len(history) < model.frames]:
            frame_count = len(self.histories[short_starts[0]])
            attributes["short_history"] = (
                f"{len(short_starts)} of {len(self.starts)} starts have fewer than the {model.frames} input times, "
                f"{model.step_hours} h apart, that the model can use. The first, {self.starts[short_starts[0]]}, "
                f"is forecast from {'a single time' if frame_count == 1 else f'{frame_count} times'}."
            )
            messages.append(attributes["short_history"])
        if self.member_count:
            attributes["seed"] = self.seed
        if model.saved["synthetic"] or getattr(self.input.source, "synthetic", False):
            attributes["synthetic"] = "trained on, or started from, the demo atmosphere"
        for message in messages:
            print(message, file=sys.stderr)

    def generate_states(self, history: torch.Tensor, start_index: int) -> Iterator[tuple[dict[str, int], np.ndarray]]:
        """Yield the output index and the state [M, H, W] of each member and lead of one start.

        Members run one at a time, so that neither their rounding nor the memory in use depends on their number.
        """
        starts = self.starts[[start_index]]
        present = None
        if self.input.missing_fields:
            present = torch.tensor([[field in self.input.fields for field in self.model.fields]])
        for member in range(self.member_count or 1):
            members = [member] if self.member_count else None
            for lead_index, state in enumerate(self.model(history, starts, self.leads, present, members, self.seed)):
                if not state.isfinite().all():
                    raise data.InputError(
                        f"the forecast from {starts[0]} is not finite at {self.leads[lead_index]} h. "
                        "Ask for fewer --hours"
                    )
                yield dict(start=start_index, member=member, lead=lead_index), state[0].cpu().numpy()

    def run(self, write_state: forecast_file.StateWriter) -> None:
        """Compute every state and pass it to `write_state`, which runs in a thread while the next is computed."""
        state_count = len(self.starts) * (self.member_count or 1) * len(self.leads)
        with distributed.ProgressBar("forecasting", state_count, "states") as bar, ThreadPoolExecutor(1) as writer:
            for start_index, time_indices in enumerate(self.histories):
                history = self.input.read_history(time_indices)  # no write is in progress: HDF5 is not thread-safe
                states = self.generate_states(history, start_index)
                for _ in writer.map(lambda indexed_state: write_state(*indexed_state), states, buffersize=1):
                    bar.update()


def forecast(run: str | Path, source: Paths | xr.Dataset, hours: int | None = None, **options: Any) -> xr.Dataset:
    """Forecast `hours` ahead from files, a store or a Dataset, and return the result in memory.

    `options` are those of the command: time, every, fields, leads, members, seed, allow_missing, layout, precision,
    and model_file for --model. Invalid input raises `data.InputError`.
    """
    job = ForecastJob(run, source, hours, **options)
    dataset, write_state = forecast_file.allocate_dataset(job.schema)
    job.run(write_state)
    return dataset


# ---- The command


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run directory, for its best.pt, or a checkpoint file")
    add("--input", nargs="+", required=True, metavar="SOURCE", help="a store, or anything that prepare.py reads")
    add("--time", metavar="T", help="the start, in UTC, or FIRST/LAST for many (default: the input's latest analysis)")
    add("--every", type=cli.parse_hours, metavar="HOURS", help="between the starts of FIRST/LAST (default: one step)")
    add("--hours", type=cli.parse_hours, metavar="N", help="the last lead, such as 240, 240h or 10d")
    add("--leads", type=cli.parse_hours_list, metavar="HOURS", help="the leads to write, such as 24,3d (default: all)")
    add("--allow-missing", action="store_true", help="mask the fields that the input lacks, and do not write them")
    add("--out", type=Path, required=True, metavar="FILE", help="ending in .nc or .zarr")
    add("--layout", choices=forecast_file.LAYOUTS, default="weatherbench", help="valid-time is for CDO, with one start")
    add("--overwrite", action="store_true", help="replace an earlier forecast at --out")
    cli.add_inference_arguments(parser)
    return parser.parse_args()


def check_output_path(output_path: Path, overwrite: bool) -> None:
    """Raise InputError if `output_path` exists, unless it is a forecast that `overwrite` allows us to replace."""
    if not output_path.exists():
        return
    if not overwrite:
        raise data.InputError(f"{output_path} exists. Choose another --out, or give --overwrite to replace a forecast")
    try:
        forecast_file.open_first_rollout(output_path).close()
    except data.InputError as error:
        raise data.InputError(f"--out exists, and --overwrite replaces only an earlier forecast: {error}") from None


@contextlib.contextmanager
def exit_on_signal(signal_number: int) -> Iterator[None]:
    """Make a signal raise SystemExit in the block, so that the partial output is removed. Leave it if it is ignored."""
    previous_handler = signal.getsignal(signal_number)
    if previous_handler != signal.SIG_IGN:  # as SIGHUP is under nohup
        signal.signal(signal_number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def write_forecast(args: argparse.Namespace) -> None:
    """Run the forecast that `args` describe. The file gets its name only when it is complete."""
    names = "time", "every", "fields", "leads", "members", "seed", "allow_missing", "layout", "precision"
    options = {name: getattr(args, name) for name in names}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with exit_on_signal(signal.SIGTERM), exit_on_signal(signal.SIGHUP), filesystem.atomic_path(args.out) as path:
        check_output_path(args.out, args.overwrite)  # under the lock, so that no other forecast can finish after it
        job = ForecastJob(args.run, args.input, args.hours, model_file=args.model, **options)
        with forecast_file.create_file(job.schema, path, args.out) as write_state:
            job.run(write_state)
        if args.out.exists():
            Path(f"{args.out}.gif").unlink(missing_ok=True)  # it shows the forecast that is being replaced
    counts = " x ".join(str(count) for count in (len(job.starts), args.members, len(job.leads)) if count)
    print(f"Wrote {args.out}: {counts} states from {job.starts[0]}, to {job.leads[-1]} h.")


def main() -> None:
    """Run the command."""
    args = parse_arguments()
    if args.out.suffix.lower() not in forecast_file.SUFFIXES:
        raise data.InputError(f"--out must end in .nc or .zarr, got {args.out}")
    if distributed.RANK > 0:  # one process writes the file, so under torchrun the other ranks have no work
        return
    with distributed.use_device(remedy="--precision bf16"):
        write_forecast(args)
    if cli.has_matplotlib() and not args.no_figures:
        figures.write_animation(args.out)


if __name__ == "__main__":
    cli.run_command(main)
