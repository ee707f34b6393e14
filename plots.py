"""Draw the figures of training logs, scores and forecast files again, or compare runs.

python plots.py RUN                     RUN/loss.png, also while the run is training
python plots.py RUN RUN ...             their losses in one figure
python plots.py SCORES --reference B    the report of evaluate.py, with other options and no new scoring
python plots.py FORECAST.nc             FORECAST.nc.gif
"""

import argparse
from pathlib import Path

from nanoweather import cli
from nanoweather.data import InputError
from nanoweather.scoring import figures, forecasters, report, results


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "paths", type=Path, nargs="+", metavar="PATH", help="run directories, a directory of scores, or a forecast file"
    )
    add("--out", type=Path, metavar="FILE", help="the PNG file that compares runs (default: loss-comparison.png)")
    add("--fields", type=cli.parse_list, metavar="NAMES", help="the scored fields that the report displays")
    add("--leads", type=cli.parse_hours_list, metavar="HOURS", help="the scored leads that the report tabulates")
    report.add_report_arguments(parser)
    return parser.parse_intermixed_args()


def main() -> None:
    """Draw the figures that suit the paths, and print what was written."""
    args = parse_arguments()
    path = args.paths[0]
    if not cli.has_matplotlib():
        raise InputError("figures need matplotlib: pip install matplotlib")
    is_comparison = len(args.paths) > 1 or args.out is not None
    is_scores = not is_comparison and (path / "scores.csv").is_file()
    if not is_scores and (args.fields or args.leads or args.reference or args.paper or args.published):
        raise InputError("--fields, --leads, --reference, --paper and --published apply to one directory of scores")

    if is_comparison:
        output_path = args.out or Path("loss-comparison.png")
        if output_path.suffix.lower() != ".png":
            raise InputError(f"--out must end in .png, got {output_path}")
        figures.plot_run_comparison(output_path, args.paths, forecasters.assign_names(list(map(str, args.paths))))
    elif is_scores:
        output_path = path / "report.md"
        scores = results.read_results(path)
        options = report.ReportOptions.from_arguments(args, scores.record.get("report"))
        report.write_report(path, scores, options, with_figures=True)
    elif (path / "log.jsonl").is_file():
        output_path = path / "loss.png"
        figures.plot_training_curves(path)
    elif path.exists() and path.suffix.lower() in (".nc", ".nc4", ".zarr"):
        output_path = Path(f"{path}.gif")
        figures.write_animation(path)
    else:
        raise InputError(f"{path} is not a run directory with a log, a directory of scores or a forecast file")
    print(f"Wrote {output_path}")


if __name__ == "__main__":
    cli.run_command(main)
