"""The report: report.md with all tables and figures, each table as CSV and LaTeX, and report.tex."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from nanoweather import cli, data
from nanoweather.data import InputError
from nanoweather.scoring import score_figures, table_formats, tables
from nanoweather.scoring.fields import select_headline_fields
from nanoweather.scoring.papers import PAPERS, Paper
from nanoweather.scoring.results import DATA_FILES, Results, replace_files, write_text
from nanoweather.scoring.table_formats import Table, escape_markdown

FIELDS_PER_FIGURE = 6
LEADS_PER_PERCENT_TABLE = 2

type Plotter = Callable[[Path], None]


@dataclass(frozen=True)
class ReportOptions:
    """What a report shows. record.json keeps these options, so that plots.py draws the same report."""

    fields: list[str] | None = None
    leads: list[int] | None = None
    reference: str | None = None
    paper: str | None = None
    published: bool = False

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, recorded: Mapping[str, Any] | None = None) -> Self:
        """Return the `recorded` options, overridden by those that the command line gives."""
        names = [field.name for field in dataclasses.fields(cls)]
        given = {name: getattr(args, name) for name in names if getattr(args, name)}
        options = cls(**{**(recorded or {}), **given})
        if options.published and not options.paper:
            raise InputError(f"--published needs --paper {' or --paper '.join(PAPERS)}")
        return options

    @property
    def defaults(self) -> Paper:
        """The fields and leads of `paper`."""
        return PAPERS[self.paper] if self.paper else Paper()

    def select_fields(self, scored_fields: Sequence[str], paper_fields: Sequence[str]) -> list[str]:
        """Return the fields to display: the user's, else the scored ones of `paper_fields`, else the headline ones."""
        if self.fields:
            return data.select_fields(self.fields, scored_fields, "the scores")
        return [field for field in paper_fields if field in scored_fields] or select_headline_fields(scored_fields)

    def select_leads(self, scored_leads: Sequence[int]) -> list[int]:
        """Return the leads to tabulate: the user's, else the scored ones of the paper's, else all."""
        if unscored := [lead for lead in self.leads or () if lead not in scored_leads]:
            raise InputError(f"--leads {unscored[0]} is not among the scored leads {list(scored_leads)}")
        requested = self.leads or self.defaults.table_leads
        return [lead for lead in scored_leads if lead in requested] or list(scored_leads)

    def select_reference(self, origins: Mapping[str, str]) -> str:
        """Return the name of the reference model, which may be given by its name or by its path in `origins`."""
        reference = self.reference or "persistence"
        if reference in origins:
            return reference
        for name, origin in origins.items():
            if origin != "baseline" and Path(origin).resolve() == Path(reference).resolve():
                return name
        raise InputError(
            f"--reference {reference} is not among the scored models. {cli.suggest_name(reference, origins)}"
        )


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that evaluate.py and plots.py share."""
    add = parser.add_argument
    add("--reference", metavar="MODEL", help="of the scorecard and the intervals (default: persistence)")
    add("--paper", choices=PAPERS, type=str.lower, help="use the fields and leads of this paper's tables and figures")
    add("--published", action="store_true", help="show the numbers that --paper publishes beside the scores")


def build_tables(results: Results, options: ReportOptions) -> dict[str, Table]:
    """Return the tables of the report, by file stem. Those without cells are left out."""
    paper = options.defaults
    scored_fields = list(results.units)
    fields = options.select_fields(scored_fields, paper.percent_fields)
    leads = options.select_leads(results.leads)
    with_veincast = bool(options.published) and options.paper == "veincast"
    with_hybrids = bool(options.published) and options.paper == "hybrids"

    built = {"averages": tables.build_average_table(results, with_veincast)}
    if "crps" in results.scores:
        built["ensemble"] = tables.build_ensemble_table(results, fields, leads)
    reference = options.select_reference(results.record["models"])
    built["intervals"] = tables.build_interval_table(results, fields, leads, reference)

    lead_groups = intersect_groups(paper.percent_tables, leads)
    other_leads = [lead for lead in leads if not any(lead in group for group in lead_groups.values())]
    for group in itertools.batched(other_leads, LEADS_PER_PERCENT_TABLE, strict=False):
        lead_groups[f"percent-{'-'.join(map(str, group))}h"] = list(group)
    for name, group_leads in lead_groups.items():
        built[name] = tables.build_percent_table(results, fields, group_leads, with_hybrids)

    built["rankings"] = tables.build_ranking_table(results, leads)
    tabulated = fields if options.fields else scored_fields
    field_groups = intersect_groups(paper.score_tables, tabulated)
    for name, group_fields in field_groups.items():
        built[name] = tables.build_score_table(results, group_fields, leads, with_veincast)
    other_fields = [field for field in tabulated if not any(field in group for group in field_groups.values())]
    built["rmse-acc"] = tables.build_score_table(results, other_fields, leads, published=False)
    return {name: table for name, table in built.items() if table.rows and table.columns}


def intersect_groups[T](groups: Mapping[str, Iterable[T]], available: Sequence[T]) -> dict[str, list[T]]:
    """Return the `available` items of each group, without the groups that have none."""
    selected = {name: [item for item in items if item in available] for name, items in groups.items()}
    return {name: items for name, items in selected.items() if items}


def plan_figures(results: Results, options: ReportOptions) -> dict[str, Plotter]:
    """Return a function that draws each figure of the report, by file stem."""
    fields = options.select_fields(list(results.units), options.defaults.curve_fields)
    leads = options.select_leads(results.leads)
    reference = options.select_reference(results.record["models"])
    plotters: dict[str, Plotter] = {}

    def add_pages(name: str, plot: Callable[..., None], **keywords: object) -> None:
        for page, page_fields in enumerate(itertools.batched(fields, FIELDS_PER_FIGURE, strict=False), 1):
            stem = f"{name}-{page}" if page > 1 else name
            plotters[stem] = partial(plot, results=results, fields=page_fields, **keywords)

    add_pages("skill", score_figures.plot_skill)
    if options.paper == "hybrids" and score_figures.group_upper_air_fields(results):
        plotters["variables"] = partial(score_figures.plot_variable_skill, results=results)
    if len(results.models) > 1:
        plotters["scorecard"] = partial(score_figures.plot_scorecard, results=results, leads=leads, reference=reference)
    has_rivals = sum(not results.is_baseline(model) for model in results.models) > 1
    if (has_rivals or options.paper == "veincast") and len(tables.select_common_scores(results)):
        plotters["rankings"] = partial(score_figures.plot_rankings, results=results, leads=leads)
    if results.rank_histograms is not None:
        add_pages("spread", score_figures.plot_spread)
        add_pages("rank-histograms", score_figures.plot_rank_histograms, leads=leads)
    if results.spectra.power.size:
        add_pages("spectra", score_figures.plot_spectra, leads=leads)
    if results.example is not None:
        maps = list(
            itertools.product(results.example.field.values.tolist(), results.example.lead_hours.values.tolist())
        )
        for field, lead in maps:
            stem = "maps" if len(maps) == 1 else f"maps-{quote(field, safe='')}-{lead}h"
            plotters[stem] = partial(score_figures.plot_maps, results=results, field=field, lead=lead)
    for number, (model, panels) in enumerate(results.record["diagnostics"].items(), 1):
        if panels:
            plotters[f"diagnostics-{number}"] = partial(score_figures.plot_diagnostics, results=results, model=model)
    return plotters


def describe_results(results: Results) -> list[str]:
    """Return the lines that say what was scored, and what limits its interpretation."""
    record = results.record
    starts = record["starts"]
    source = "SYNTHETIC demo atmosphere" if record["synthetic"] else record["store"]
    lines = [f"{source}, {record['split']} split: {starts['count']} starts, {starts['first']} to {starts['last']}"]
    if excluded_count := record.get("samples_excluded_for_training_period"):
        lines.append(f"Left out {excluded_count} pairs of start and lead whose valid time is in a training period.")
    for name, count in record["starts_in_training_period"].items():
        if count and record["split"] in ("train", "all"):
            lines.append(f"{name} was trained on the period of {count} of these starts: this is no test of its skill.")
    if results.acc_column != "acc":
        lines.append(
            "The climatology has no annual cycle, so acc is NaN; --climatology takes one that has. "
            "acc_time_mean counts the season as skill."
        )
    return lines


def format_summary(results: Results, options: ReportOptions) -> str:
    """Return what evaluate.py prints."""
    fields = options.select_fields(list(results.units), options.defaults.percent_fields)
    if len(fields) > FIELDS_PER_FIGURE:
        fields = select_headline_fields(fields)
    leads = options.select_leads(results.leads)
    reference = options.select_reference(results.record["models"])
    texts = map(table_formats.format_text, tables.build_terminal_tables(results, fields, leads, reference))
    return "\n\n".join(["\n".join(describe_results(results)), *texts])


def write_report(directory: Path, results: Results, options: ReportOptions, with_figures: bool) -> None:
    """Write the report into the directory of `results`, and remove the previous one."""
    built_tables = build_tables(results, options)
    plotters = plan_figures(results, options) if with_figures else {}
    caveats = options.defaults.caveats if options.published else ()

    sections = ["# Forecast scores", *map(escape_markdown, (*describe_results(results), *caveats))]
    sections += [f"## {escape_markdown(stem)}\n\n![]({quote(stem)}.png)" for stem in plotters]
    texts = {}
    for stem, table in built_tables.items():
        links = f"[CSV](tables/{stem}.csv), [LaTeX](tables/{stem}.tex)"
        sections.append(f"## {stem}\n\n{table_formats.format_markdown(table)}\n{links}")
        texts[f"tables/{stem}.csv"] = table_formats.format_csv(table)
        texts[f"tables/{stem}.tex"] = table_formats.format_latex(annotate_table(table, results, caveats))
    texts["report.md"] = "\n\n".join(sections) + "\n"
    texts["report.tex"] = table_formats.format_latex_document(f"tables/{stem}.tex" for stem in built_tables)

    record = results.record | dict(report=dataclasses.asdict(options))
    replace_files(directory, record, [*texts, *(f"{stem}.png" for stem in plotters)], kept=DATA_FILES)
    (directory / "tables").mkdir(exist_ok=True)
    for name, text in texts.items():
        write_text(directory / name, text)
    for stem, plot in plotters.items():
        plot(directory / f"{stem}.png")


def annotate_table(table: Table, results: Results, caveats: Sequence[str]) -> Table:
    """Return `table` with a caption that stands alone: it labels synthetic data, and has the `caveats` that apply."""
    notes = ["The data are synthetic."] if results.record["synthetic"] else []
    if any(label.endswith("(published)") for label in (table.columns[-1][0], table.rows[-1][0][0])):
        notes += caveats
    return dataclasses.replace(table, caption=" ".join([table.caption, *notes]))
