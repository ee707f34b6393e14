"""Score runs, forecast files and baselines on the same starts, always beside persistence and climatology.

    python evaluate.py runs/veincast
    python evaluate.py runs/a runs/b --paper veincast --published --out scores/ab
    torchrun --nproc_per_node=8 evaluate.py runs/ensemble --members 16 --forecast ifs-ens.zarr --leads 1d,3d,5d

Writes scores.csv and report.md, with the papers' tables and figures. See docs/evaluation.md and docs/report.md.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import torch

from nanoweather import cli, data, distributed, inference
from nanoweather.data import InputError
from nanoweather.scoring import forecasters, metrics, report, results
from nanoweather.scoring.evaluation import Evaluation, MapRequest, collect_results
from nanoweather.scoring.fields import ScoredFields, find_wind_speeds, select_headline_fields
from nanoweather.scoring.samples import select_samples

MAX_MEMBERS = 1000


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="a run directory, for its best.pt, or a checkpoint file")
    add("--forecast", action="append", default=[], metavar="PATH", help="another program's forecasts; repeatable")
    add("--baselines", type=cli.parse_list, default=[], metavar="NAMES", help=", ".join(forecasters.BASELINES[2:]))
    add("--data", metavar="STORE", help="the truth (default: the store that the first run was trained on)")
    add("--climatology", metavar="PATH", help="a store, or WeatherBench 2's climatology (default: that of --data)")
    add("--split", choices=("test", "val", "train", "all"), default="test")
    add("--leads", type=cli.parse_hours_list, metavar="HOURS", help="such as 6,24,3d (default: the papers')")
    add(
        "--every", type=cli.parse_hours, metavar="HOURS", help="between starts (default: 12 on 6-hourly data, else all)"
    )
    add("--out", type=Path, metavar="DIR", help="default: RUN/scores for one run directory, else scores")
    add("--batch-size", type=cli.parse_positive_int, metavar="N", help="forecasts per model call on each rank")
    add("--compile", action="store_true", help="torch.compile each block; takes minutes, so only for long jobs")
    cli.add_inference_arguments(parser)
    report.add_report_arguments(parser)
    add("--map-fields", type=cli.parse_list, metavar="NAMES", help="default: one headline field, or those of --paper")
    add("--map-leads", type=cli.parse_hours_list, metavar="HOURS", help="default: the lead nearest to 24 h")
    add("--map-start", metavar="TIME", help="such as 2020-06-01T12 (default: the first start)")
    args = parser.parse_intermixed_args()
    if args.out is None:
        is_one_run = len(args.runs) == 1 and not args.forecast and Path(args.runs[0]).is_dir()
        args.out = Path(args.runs[0], "scores") if is_one_run else Path("scores")
    return args


def plan_evaluation(args: argparse.Namespace, options: report.ReportOptions) -> tuple[Evaluation, int]:
    """Open the store and the forecasters, and select the fields and samples. Also return the batch size."""
    if not (args.data or args.runs):
        raise InputError("name a run to score, or a store with --data to score the baselines alone")
    if args.members and args.members > MAX_MEMBERS:
        raise InputError(f"--members must be at most {MAX_MEMBERS}, got {args.members}")
    models = inference.load_models(args.runs, args.model, args.precision, args.compile)
    store = data.Store(args.data or models[0].saved["store"])
    max_frames = max((model.frames for model in models), default=1)
    batch_size = args.batch_size or distributed.get_micro_batch_size(max_frames * store.values[0].size)

    candidates = list(store.fields)
    if args.fields or options.defaults.has_wind_speed:
        candidates += find_wind_speeds(store.fields)
    fields = ScoredFields(store, data.select_fields(args.fields, candidates, str(store.path)))

    names = forecasters.assign_names([*args.runs, *args.forecast])
    scored: list[forecasters.Forecaster] = []
    for name, model in zip(names[: len(models)], models, strict=True):
        scored.append(forecasters.TrainedRun(name, store, model, batch_size, args.members, args.seed))
    for name, path in zip(names[len(models) :], args.forecast, strict=True):
        scored.append(forecasters.ForecastFile(name, store, path, fields.inputs, args.leads, args.members))
    if scored:
        fields = ScoredFields(store, [name for name in fields.names if any(f.has_field(name) for f in scored)])
    if not fields.names:
        raise InputError(f"no model forecasts {','.join(args.fields)}. Choose other --fields")

    has_ensemble_file = any(isinstance(f, forecasters.ForecastFile) and f.is_ensemble for f in scored)
    if args.members and not has_ensemble_file and not any(model.is_stochastic for model in models):
        if models:
            models[0].require_stochastic()
        raise InputError(f"--members {args.members} needs a stochastic run, or a --forecast with a member dimension")

    climatology = forecasters.Climatology(store, fields.inputs, args.climatology)
    reference = [args.reference] if args.reference in forecasters.BASELINES else []
    for name in dict.fromkeys([*args.baselines, *reference, *results.DEFAULT_BASELINES]):
        scored.append(forecasters.create_baseline(name, climatology))
    for forecaster in scored:
        if forecaster is not climatology and not any(map(forecaster.has_field, fields.names)):
            raise InputError(f"{forecaster.name} forecasts none of {','.join(fields.names)}. Choose other --fields")

    samples = select_samples(store, scored, args.split, args.every, args.leads, options.defaults.scored_leads)
    has_ensemble_scores = bool(args.members) or has_ensemble_file
    return Evaluation(store, fields, scored, climatology, samples, has_ensemble_scores), batch_size


def check_report_options(options: report.ReportOptions, evaluation: Evaluation) -> report.ReportOptions:
    """Return `options` with the names of the scored fields and of the reference, so that the report cannot fail."""
    fields = evaluation.fields.names
    origins = {f.name: f.origin for f in evaluation.forecasters if any(map(f.has_field, fields))}
    reference = options.select_reference(origins)
    return dataclasses.replace(options, fields=fields if options.fields else None, reference=reference)


def plan_maps(args: argparse.Namespace, options: report.ReportOptions, evaluation: Evaluation) -> MapRequest:
    """Select the fields, leads and start of the maps."""
    paper = options.defaults
    scored_fields = evaluation.fields.names
    if args.map_fields:
        fields = data.select_fields(args.map_fields, scored_fields, "the list of scored fields")
    else:
        first_model_fields = list(filter(evaluation.forecasters[0].has_field, scored_fields))
        fields = [field for field in paper.map_fields if field in scored_fields]
        fields = fields or select_headline_fields(first_model_fields or scored_fields)[:1]
    scored_leads = np.array(evaluation.samples.leads)
    nearest_leads = [int(scored_leads[np.abs(scored_leads - lead).argmin()]) for lead in paper.map_leads or [24]]
    return evaluation.select_maps(fields, args.map_leads or nearest_leads, args.map_start)


@torch.no_grad()
def accumulate_sums(
    evaluation: Evaluation, batch_size: int
) -> tuple[metrics.MetricAccumulator, metrics.EnsembleAccumulator | None]:
    """Forecast this rank's share of the starts, and return the sums of all ranks.

    All rollouts advance together, one lead at a time, so the memory does not depend on the number of leads.
    """
    samples = evaluation.samples
    sums, ensemble_sums = evaluation.create_accumulators()
    blocks = [metrics.assign_blocks(evaluation.start_times, lead) for lead in samples.leads]
    climatology_index = evaluation.forecasters.index(evaluation.climatology)
    start_count = len(samples.starts)
    starts_per_batch = max(1, batch_size // max(forecaster.member_count for forecaster in evaluation.forecasters))
    batches = np.split(np.arange(start_count), range(starts_per_batch, start_count, starts_per_batch))

    with distributed.ProgressBar("scoring", start_count, "starts") as progress:
        for batch in batches[distributed.RANK :: distributed.WORLD_SIZE]:
            valid_indices = samples.valid_indices[:, batch]  # [L, B]
            leads = samples.leads[: 1 + np.flatnonzero((valid_indices >= 0).any(1))[-1]]
            rollouts = [
                forecaster.forecast_fields(samples.starts[batch], leads, evaluation.fields.names)
                for forecaster in evaluation.forecasters
            ]
            for lead_index, forecasts in enumerate(zip(*rollouts, strict=True)):
                rows = np.flatnonzero(valid_indices[lead_index] >= 0)
                if not len(rows):
                    continue
                if len(rows) < len(batch):
                    forecasts = tuple(None if members is None else members[rows] for members in forecasts)
                truth = evaluation.read_truth(valid_indices[lead_index, rows])  # [B, M, H, W]
                climatology = forecasts[climatology_index]
                assert climatology is not None
                row_blocks = distributed.to_device(blocks[lead_index][batch[rows]])
                sums.add(lead_index, row_blocks, truth, climatology[:, 0], forecasts)
                if ensemble_sums:
                    ensemble_sums.add(lead_index, truth, forecasts)
            progress.update(min(len(batch) * distributed.WORLD_SIZE, start_count - progress.n))

    for tensor in (*sums.get_sums(), *(ensemble_sums.get_sums() if ensemble_sums else ())):
        distributed.all_reduce_sum(tensor)
    return sums, ensemble_sums


def main() -> None:
    """Check the whole request, score, and write the results and the report."""
    args = parse_arguments()
    options = report.ReportOptions.from_arguments(args)
    with distributed.start_job(remedy="a smaller --batch-size, fewer --members, or --precision bf16"):
        evaluation, batch_size = plan_evaluation(args, options)
        options = check_report_options(options, evaluation)
        maps = None if args.no_figures else plan_maps(args, options, evaluation)
        distributed.run_on_rank_zero(lambda: results.prepare_directory(args.out))

        sums, ensemble_sums = accumulate_sums(evaluation, batch_size)

        def write_outputs() -> None:
            settings = dict(precision=args.precision, members=args.members, seed=args.seed)
            with torch.compiler.set_stance("force_eager"):  # maps and diagnostics use single samples and hooks
                collected = collect_results(evaluation, sums, ensemble_sums, maps, settings)
            results.write_results(args.out, collected)
            print(report.format_summary(collected, options))
            report.write_report(args.out, collected, options, with_figures=cli.has_matplotlib() and not args.no_figures)
            print(f"\nAll fields are in {args.out / 'scores.csv'}, and the report is {args.out / 'report.md'}")

        distributed.run_on_rank_zero(write_outputs)


if __name__ == "__main__":
    cli.run_command(main)
    distributed.exit_rank()
