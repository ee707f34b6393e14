"""Turn ERA5, as it was downloaded, into a checked store to train on. See docs/data.md.

    python prepare.py era5/ --out stores/mine
    python prepare.py "wb1/*/*.nc" --region=south-pacific --period 2000/2004 --out stores/south-pacific
    python prepare.py global-64x32

Named sources are read from WeatherBench 2's public bucket into stores/NAME: global-1.5deg, global-64x32 and
south-pacific. Run the same command again to resume a conversion that was stopped.
"""

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import xarray as xr

from nanoweather import cli, data, sources
from nanoweather.ingest import conversion, formats, grids, names, regrid, statistics, store_writer
from nanoweather.ingest.validation import InvalidValuesError
from nanoweather.ingest.variables import LazyVariable, format_list, resolve_fields, scan_variables

BUCKET = "gs://weatherbench2/datasets/era5"
GLOBAL_PERIOD = "1979/2021-01-15"  # 15 days past the test year, so that its last forecasts can be verified
EARLIER_GLOBAL_PERIOD = "1979/2020"  # that of version 0.1, whose unfinished conversions are extended
NAMED_SOURCES = {  # the store in the bucket, and the period
    "global-1.5deg": ("1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr", GLOBAL_PERIOD),
    "global-64x32": ("1959-2023_01_10-6h-64x32_equiangular_conservative.zarr", GLOBAL_PERIOD),
    "south-pacific": ("1959-2022-1h-240x121_equiangular_with_poles_conservative.zarr", "2000/2004"),
}
SOUTH_PACIFIC = (-39.375, 5.625, 174.4, 264.375)  # without the western edge, as in the authors' 64 columns
SOUTH_PACIFIC_WB2 = (-40.5, 6.0, 172.5, 267.0)  # the 32 x 64 points around it at 1.5 degrees
VEINCAST_YEARS = "VeinCast's years"
HYBRID_YEARS = "the hybrid paper's years"
PAPER_SPLITS = {  # training, validation, test
    VEINCAST_YEARS: ("1979/2017", "2018", "2020"),
    HYBRID_YEARS: ("2000/2003-09", "2003-10/2003-12", "2004"),
}
DEFAULT_WORKERS = min(os.process_cpu_count() or 1, 8)
MAX_WORKERS = 256


# ---- Options


def parse_degrees(text: str, hemispheres: str) -> float:
    """Parse an angle such as -20 or 20W. `hemispheres` are the letters of the positive and the negative direction."""
    match = re.fullmatch(rf"([\d.]+)([{hemispheres}])", text)
    if match is None:
        return float(text)
    return float(match[1]) * (1 if match[2] == hemispheres[0] else -1)


def parse_region(text: str) -> grids.Region:
    """Parse "south-pacific", or the edges S,N,W,E: 30,70,-20,40 or 30N,70N,20W,40E."""
    if text == "south-pacific":
        return SOUTH_PACIFIC
    edges = cli.parse_list(re.sub(r"\s+(?=[NSEW])", "", text.upper().replace("°", "")))
    with contextlib.suppress(ValueError):
        south, north, west, east = map(parse_degrees, edges, ["NS", "NS", "EW", "EW"], strict=True)
        if -90 <= south <= north <= 90 and abs(west) <= 360 and abs(east) <= 360:
            return south, north, west, east
    raise data.InputError(
        f"'{text}' is not a region. Write south-pacific, or the south, north, west and east edges in degrees: "
        "--region=30,70,-20,40 or --region=30N,70N,20W,40E"
    )


def parse_resolution(text: str) -> float:
    """Parse a grid spacing in degrees: 1.5, 1.5deg or 1.5°."""
    return float(re.sub(r"°|deg(rees?)?$", "", text.strip().lower()))


def parse_periods(text: str) -> list[list[str]]:
    """Parse periods that are separated by commas."""
    return [cli.parse_period(period) for period in text.split(",")]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line, and replace a named source by its address and defaults."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="files, directories, globs, URLs, a store, or one named source")
    add("--out", type=Path, metavar="STORE", help="the directory to write")
    add("--fields", type=cli.parse_list, help="such as z500,t,msl; t is all its levels (default: those of the 69)")
    add("--region", type=parse_region, metavar="S,N,W,E", help="such as 30N,70N,20W,40E, or south-pacific")
    add("--resolution", type=parse_resolution, metavar="DEGREES", help="regrid conservatively to this spacing")
    add("--period", type=cli.parse_period, metavar="START/END", help="keep only these times; both ends count")
    add("--exclude", type=parse_periods, action="extend", default=[], metavar="PERIOD", help="omit it; repeatable")
    for split in data.SPLITS:
        add(f"--{split}", type=cli.parse_period, metavar="START/END", help="default: the paper's years, or 80/10/10")
    add("--step-hours", type=cli.parse_hours, metavar="N", help="keep every Nth hour from 00 UTC, such as 6 or 1d")
    add("--workers", type=int, default=DEFAULT_WORKERS, metavar="N", help="threads (default: %(default)s)")
    add("--dry-run", action="store_true", help="show what would be written, and its size")
    add("--overwrite", action="store_true", help="replace the store at --out, once the new one is complete")
    args = parser.parse_args(argv)
    if not 1 <= args.workers <= MAX_WORKERS:
        raise data.InputError(f"--workers must be from 1 to {MAX_WORKERS}, got {args.workers}")
    if (args.step_hours or 1) > data.MAX_STEP_HOURS:
        raise data.InputError(f"--step-hours must be from 1 to {data.MAX_STEP_HOURS}, got {args.step_hours}")

    args.paper = HYBRID_YEARS if args.region == SOUTH_PACIFIC else VEINCAST_YEARS
    if len(args.sources) == 1 and (name := args.sources[0]) in NAMED_SOURCES:
        store_name, period = NAMED_SOURCES[name]
        args.sources = [f"{BUCKET}/{store_name}"]
        args.out = args.out or Path("stores", name)
        args.period = args.period or cli.parse_period(period)
        if name == "south-pacific":
            args.region = args.region or SOUTH_PACIFIC_WB2
            args.paper = HYBRID_YEARS
            args.fields = args.fields or list(data.UPPER_AIR_FIELDS)
        args.fields = args.fields or list(data.FIELDS)
    if args.out is None:
        raise data.InputError(f"give the store's path with --out STORE, or name a source: {', '.join(NAMED_SOURCES)}")
    return args


# ---- The store's contents


def get_field_order(field: str) -> tuple[int, int]:
    """Return the sort key for z, t, q, u and v from the top down, then the surface fields, then all others."""
    variable, level = data.parse_field_name(field)
    return (list(data.UNITS).index(variable), level) if variable in data.UNITS else (len(data.UNITS), 0)


def make_target_grid(variable: LazyVariable, args: argparse.Namespace) -> grids.Grid | None:
    """Return the points of --resolution that are inside both --region and the grid of `variable`, or None."""
    if args.resolution is None:
        return None
    sources.check_time_axis(variable)
    grid = regrid.make_grid(variable.latitudes, variable.longitudes, args.resolution)
    return grids.crop_grid(grid, args.region, f"{variable} at --resolution {args.resolution:g}")


def find_usual_interval(times: np.ndarray) -> np.timedelta64:
    """Return the interval between most of the consecutive `times` or, if none has a majority, the shortest."""
    intervals, counts = np.unique(np.diff(times), return_counts=True)
    return intervals[(2 * counts >= len(times)).argmax()]


def find_step_hours(source: sources.Source, requested_hours: int | None) -> int:
    """Return the store's step. Every interval between the source's times must be a multiple of it."""
    times = source.times
    if len(times) < 2:
        raise data.InputError(f"{source.variables[0].path} gives only one time, {times[0]}. A store needs at least two")
    intervals = np.diff(times)
    step = requested_hours * data.HOUR if requested_hours else find_usual_interval(times)
    if requested_hours and intervals.min() != step:
        source_step = find_usual_interval(source.find_common_times(source.select_times(None, None, ())))
        raise data.InputError(
            f"--step-hours {requested_hours} is not a multiple of the source's step, {source_step / data.HOUR:g} h"
        )
    for index in np.flatnonzero((intervals % step).astype(int) | (intervals % data.HOUR).astype(int)):
        raise data.InputError(
            f"irregular times: {source.find_series(times[index + 1]).variable} has {times[index + 1]} after "
            f"{times[index]}, and the usual step is {step / data.HOUR:g} h. Keep a regular step of whole hours with "
            "--step-hours, or narrow --period"
        )
    if step > data.MAX_STEP_HOURS * data.HOUR:
        raise data.InputError(
            f"the source's step is {step / data.HOUR:g} h, and at most {data.MAX_STEP_HOURS} h is allowed"
        )
    return int(step // data.HOUR)


def check_accumulations(source: sources.Source, step_hours: int) -> None:
    """Refuse a field that is summed over less time than `step_hours`, whose other intervals would be lost."""
    for field, all_series in source.series_by_field.items():
        variable = all_series[0].variable
        name = names.resolve_parameter_code(names.normalize_name(variable.name_in_file), variable.array.attrs)
        hours = names.get_accumulation_hours(name, variable.array.attrs)
        if hours is None or hours >= step_hours:
            continue
        source_hours = (
            find_usual_interval(np.unique(np.concatenate([series.times for series in all_series]))) / data.HOUR
        )
        if source_hours < step_hours:
            raise data.InputError(
                f"{field} in {variable.path} is an accumulation with a value every {source_hours:g} h, so a step of "
                f"{step_hours} h would drop most of it. Sum it over {step_hours} h first, or omit it from --fields"
            )


def choose_splits(times: np.ndarray, periods: data.Splits, paper: str) -> tuple[data.Splits, str]:
    """Return each split's first and last time, and how they were chosen. `periods` are the user's, if any."""
    reason = "as given"
    if not any(periods.values()):
        periods = dict(zip(data.SPLITS, map(cli.parse_period, PAPER_SPLITS[paper]), strict=True))
        reason = paper
        train_count, *holdout_counts = (data.is_in_period(times, period).sum() for period in periods.values())
        if not 0 < min(holdout_counts) <= max(holdout_counts) < train_count:
            return store_writer.split_chronologically(times), "80/10/10 in time order"
    ordered = sorted((period, name) for name, period in periods.items() if period)
    for (earlier, earlier_name), (later, later_name) in pairwise(ordered):
        if later[0] <= earlier[1]:
            raise data.InputError(
                f"--{earlier_name} and --{later_name} overlap from {later[0]}. Both ends of a period count"
            )
    splits: data.Splits = dict.fromkeys(data.SPLITS)
    for period, name in ordered:
        split_times = times[data.is_in_period(times, period)]
        if not len(split_times):
            raise data.InputError(f"--{name} holds none of the source's times, from {times[0]} to {times[-1]}")
        splits[name] = [str(split_times[0]), str(split_times[-1])]
    if data.is_in_period(times, splits["train"]).sum() < 2:
        raise data.InputError("give --train a period of at least two times: the statistics come from it")
    return splits, reason


def read_static_fields(variables: Sequence[LazyVariable], source: sources.Source) -> tuple[dict, list[str]]:
    """Return the first usable land-sea mask and orography, each [H, W], and the errors of those that are absent."""
    static = {}
    errors = []
    candidates = [variable for variable in variables if variable.name in names.STATIC]
    candidates.sort(key=lambda variable: (not sources.is_named_static(variable), source.get_time_distance(variable)))
    for variable in candidates:
        if variable.name not in static:
            try:
                static[variable.name] = source.read_static(variable)
            except data.InputError as error:
                errors.append((variable.name, str(error)))
    ordered = {name: static[name] for name in names.STATIC if name in static}
    return ordered, [message for name, message in errors if name not in static]


def open_arrays(variables: Sequence[LazyVariable], source: sources.Source) -> tuple[dict, list[str]]:
    """Return the source of each array that has a time axis, and the reason if surface pressure is left out."""
    if not sources.select_variables(variables, ["sp"]):
        return dict(values=source), []
    try:
        pressure = sources.Source(variables, ["sp"], target_grid=source.mapper)
        if len(missing := np.setdiff1d(source.times, pressure.times)):
            raise data.InputError(f"it lacks {format_list(missing, 2)}")
    except data.InputError as error:
        return dict(values=source), [f"Surface pressure is left out, and with it the below-ground mask: {error}"]
    pressure.times = source.times
    return dict(values=source, surface_pressure=pressure), []


def compute_store_bytes(source: sources.Source, splits: data.Splits, has_surface_pressure: bool) -> int:
    """Return the size of the store's arrays."""
    day_count, hour_count = statistics.get_climatology_shape(source.times, splits["train"])
    state_count = len(source.times) + day_count * hour_count + 1  # the values, the climatology and the time mean
    frame_count = state_count * len(source.fields) + len(names.STATIC)
    if has_surface_pressure:
        frame_count += len(source.times)
    return 4 * frame_count * len(source.latitudes) * len(source.longitudes)


def print_summary(source: sources.Source, description: data.StoreDescription, split_reason: str) -> None:
    """Print the grid, times, splits and static fields of the store."""
    times = source.times
    step = description.step_hours * data.HOUR
    print(f"Grid    {grids.describe_grid(source.latitudes, source.longitudes)}")
    if source.regridding:
        print(f"        {source.regridding}")
    print(f"Times   {len(times)}, every {description.step_hours} h from {times[0]} to {times[-1]}")
    for note in source.notes:
        print(f"        {note}: they are left out")
    if len(gaps := np.flatnonzero(np.diff(times) > step)):
        missing_count = (times[-1] - times[0]) // step + 1 - len(times)
        periods = format_list((f"{times[index] + step}/{times[index + 1] - step}" for index in gaps), 4)
        print(f"        {missing_count} missing, and no window will span a gap: {periods}")
    print(f"Splits  {split_reason}")
    for name, period in description.splits.items():
        print(f"        {name:5} {' to '.join(period or ['none'])}, {data.is_in_period(times, period).sum()} times")
    absent = [f"no {name} (zero instead)" for name in names.STATIC.values() if name not in description.static]
    print(f"Static  {', '.join(description.static + absent)}")


def print_unused(variables: Sequence[LazyVariable], fields: Sequence[str], used_names: set[str]) -> None:
    """Print the variables and levels that the source has and the store will not."""
    unused = []
    for variable in variables:
        if variable.name not in used_names:
            unused.append(variable.name)
        elif variable.name not in names.STATIC and variable.name != "sp":
            unused += [field for field in variable.fields if field not in fields]
    if unused:
        print(f"Unused  {format_list(unused, 200)} (found and left out; add any with --fields)")
    errors = (variable.error for variable in variables if variable.error and variable.name in data.UNITS)
    for error in dict.fromkeys(errors):
        print(f"Unused  {error}")


# ---- The command


def upgrade_progress(
    directory: Path, variables: Sequence[LazyVariable], source: sources.Source, args: argparse.Namespace, step: int
) -> None:
    """Recognize an unfinished conversion by version 0.1, which had no --exclude and another global period."""
    periods = [args.period]
    if args.period == cli.parse_period(GLOBAL_PERIOD):
        periods.append(cli.parse_period(EARLIER_GLOBAL_PERIOD))
    for period in periods:
        if "blocks" in conversion.read_progress(directory):
            with contextlib.suppress(data.InputError):  # then that version could not have begun with these times
                earlier = sources.Source(variables, source.fields, args.region, period, step_hours=args.step_hours)
                arrays, _ = open_arrays(variables, earlier)
                conversion.Conversion(directory, arrays, args.sources, step).upgrade_progress()


def prepare_store(args: argparse.Namespace, output_path: Path) -> None:
    """Describe the store that `args` ask for and, unless this is a dry run, write it."""
    variables = scan_variables(args.sources)
    input_stores = [data.Store(path) for path in args.sources if formats.is_store(Path(path))]
    requested = args.fields or [field for store in input_stores for field in store.fields] or None
    fields = sorted(resolve_fields(variables, requested), key=get_field_order)
    target_grid = make_target_grid(sources.select_variables(variables, fields)[0], args)
    source = sources.Source(variables, fields, args.region, args.period, target_grid, args.step_hours, args.exclude)
    step_hours = find_step_hours(source, args.step_hours)
    check_accumulations(source, step_hours)

    periods = {name: getattr(args, name) for name in data.SPLITS}
    if len(args.sources) == len(input_stores) == 1 and not any(periods.values()) and not args.period:
        periods = input_stores[0].manifest.splits
    splits, split_reason = choose_splits(source.times, periods, args.paper)
    static, static_errors = read_static_fields(variables, source)
    arrays, pressure_errors = open_arrays(variables, source)
    store_bytes = compute_store_bytes(source, splits, "surface_pressure" in arrays)
    description = data.StoreDescription(
        fields=source.fields,
        units=source.units,
        latitudes=source.latitudes.tolist(),
        longitudes=source.longitudes.tolist(),
        step_hours=step_hours,
        splits=splits,
        static=[names.STATIC[name] for name in static],
        synthetic=any(store.synthetic for store in input_stores),
        source=[formats.redact_url(location) for location in args.sources],
    )

    print(f"Fields  {len(fields)}: {' '.join(fields)}")
    if not requested and (absent := [field for field in data.FIELDS if field not in fields]):
        print(f"Absent  {len(absent)} of the usual 69: {' '.join(absent)}")
    print_summary(source, description, split_reason)
    used_names = {variable.name for array in arrays.values() for variable in array.variables}
    print_unused(variables, fields, used_names | set(static))
    for error in dict.fromkeys(static_errors + pressure_errors):
        print(f"Unused  {error}")
    print(f"Reads   about {sum(map(conversion.estimate_decoded_bytes, arrays.values())) / 1e9:.3g} GB, uncompressed")
    pressure_note = ", with surface pressure" if "surface_pressure" in arrays else ""
    print(f"Size    {store_bytes / 1e9:.3g} GB in {args.out}{pressure_note}", flush=True)
    if args.dry_run:
        return

    with store_writer.build_store(output_path, args.overwrite) as directory:
        upgrade_progress(directory, variables, source, args, step_hours)
        try:
            conversion.Conversion(directory, arrays, args.sources, step_hours).run(store_bytes, args.workers)
        except InvalidValuesError as error:
            remedy = f". To omit those times and keep the work so far, add --exclude {error.period}"
            raise data.InputError(f"{error}{remedy if error.period else ''}") from None
        zeros = np.zeros((len(source.latitudes), len(source.longitudes)), np.float32)
        np.save(directory / "static.npy", np.stack([static.get(name, zeros) for name in names.STATIC]))
        store_writer.finalize_store(directory, source.times, description, args.workers)
    print(f"Done. Climatology: {data.Store(output_path).manifest.climatology}. Train on it with --data {args.out}")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = parse_arguments(argv)
    output_path = args.out.resolve()
    if not args.dry_run:
        store_writer.restore_replaced_store(output_path)
        store_writer.check_output_path(output_path, args.overwrite)
    args.sources = formats.expand_paths(args.sources)
    with xr.set_options(file_cache_maxsize=8):  # each open NetCDF file holds a cache of chunks
        prepare_store(args, output_path)


if __name__ == "__main__":
    cli.run_command(main)
