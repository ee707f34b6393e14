"""Train small models side by side, and tabulate their errors with the standard deviation over seeds.

    python benchmarks/skill.py physics stores/box      # see docs/hybrids.md
    python benchmarks/skill.py graph stores/globe      # see docs/results.md
    python benchmarks/skill.py additions stores/europe # VeinCast's fast recipe without each addition
    python benchmarks/skill.py rates STORE             # VeinCast's paper recipe at four learning rates
    python benchmarks/skill.py recipe STORE --rate 5e-3  # that recipe at one of them, against the fast recipe

Each run is a call of train.py into --out. One call of evaluate.py then scores all runs on the same starts.
Repeating the command resumes the study.
"""

import argparse
import importlib
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))


@dataclass(frozen=True)
class Arm:
    """One configuration of a study, trained once per seed."""

    label: str
    model: str
    steps: int
    settings: str = ""  # for --set
    seed_count: int = 3
    checkpoints: tuple[str, ...] = ("best.pt",)
    recipe: str = "fast"


@dataclass(frozen=True)
class Study:
    evaluate_options: str
    arms: list[Arm]
    split: str = "test"


def define_physics_study() -> Study:
    """Each hybrid with and without its solver, beside linear extrapolation and the solver alone."""
    arms = [Arm("extrapolation, fitted factors", str(Path(__file__).with_name("extrapolation.py")), 100, seed_count=1)]
    for model in ("pi_predformer", "pi_iam4vp", "weathergft_single"):
        settings = "batch_size=1 validation_samples=4"
        arms.append(Arm(model, model, 40, settings))
        arms.append(Arm(f"{model}, no physics", model, 40, f"{settings} physics=false"))
    return Study("--leads 1,3,6,12,24 --every 24 --baselines extrapolation,pde", arms)


def define_graph_study() -> Study:
    """VeinCast's ablations: the paper's architecture, trained with Muon at five times the small size's rates."""
    settings = "optimizer=muon error_scale=change lr_factors=false"
    stage_checkpoints = ("stage1.pt", "stage2.pt", "stage3.pt")
    # 202 steps are 150 in stage 1 and 26 in each later stage.
    arms = [Arm("full", "veincast", 202, f"{settings} lr=1e-2,1e-3,1e-3 epochs=6,1,1", checkpoints=stage_checkpoints)]
    for ablation in ("no_graph", "static_graph", "no_gc_fusion", "fixed_gates", "wide"):
        arms.append(Arm(ablation, "veincast", 150, f"{settings} lr=1e-2 leads=1 epochs=6 ablation={ablation}"))
    return Study("--leads 6,24,72,168 --every 36", [replace(arm, recipe="paper") for arm in arms])


def define_additions_study() -> Study:
    """The first stage of VeinCast's fast recipe, without each of its additions in turn."""
    removals = ["frames=1", "time_features=false", "daily_cycle=false", "filter_channels=0", "query_residual=false"]
    removals += ["scale_by_change=false", "optimizer=adamw"]
    arms = [Arm("fast recipe", "veincast", 300, "leads=1")]
    arms += [Arm(removal, "veincast", 300, f"leads=1 {removal}") for removal in removals]
    arms.append(Arm("paper recipe", "veincast", 300, "leads=1 batch_size=8", recipe="paper"))
    return Study("--leads 6,24 --every 18", arms, "val")


def define_studies(learning_rate: float) -> dict[str, Study]:
    """Return the studies by name. `learning_rate` is that of the paper's recipe in the recipe study."""

    def make_paper_arm(rate: float, seed_count: int) -> Arm:
        return Arm(f"paper, lr={rate}", "veincast", 300, f"leads=1 lr={rate}", seed_count, recipe="paper")

    rate_arms = [make_paper_arm(rate, 1) for rate in (1e-3, 2e-3, 5e-3, 1e-2)]
    recipe_arms = [make_paper_arm(learning_rate, 3), Arm("fast", "veincast", 300, "leads=1 batch_size=2")]
    return dict(
        physics=define_physics_study(),
        graph=define_graph_study(),
        additions=define_additions_study(),
        rates=Study("--leads 6,24 --every 6", rate_arms, "val"),
        recipe=Study("--leads 6,24 --every 6", recipe_arms, "val"),
    )


def run_command(name: str, arguments: list[object]) -> None:
    """Run a command of the project in this process, which saves importing torch for each run."""
    sys.argv = [name, *map(str, arguments)]
    importlib.import_module(f"nanoweather.{name}").main()


def train_run(run_directory: Path, arguments: list[object]) -> None:
    """Train one run. train.py saves and returns when it receives a signal, so raise then to end the study."""
    run_command("train", [*arguments, "--out", run_directory])
    if not (run_directory / "finished").exists():
        raise SystemExit(f"{run_directory} was interrupted. Repeat the command to resume the study")


def train_arms(study: Study, store: Path, output_directory: Path, seed_count: int, job_count: int) -> pd.DataFrame:
    """Train every arm and seed, one thread each. Return the label, seed and path of each checkpoint to score."""
    commands: dict[Path, list[object]] = {}
    checkpoints = []
    for seed in range(seed_count):
        for arm in study.arms:
            if seed >= arm.seed_count:
                continue
            run_directory = output_directory / re.sub(r"\W+", "-", f"{arm.label} seed {seed}")
            command: list[object] = ["--model", arm.model, "--data", store, "--size", "small", "--recipe", arm.recipe]
            command += ["--max-steps", arm.steps, "--seed", seed]
            commands[run_directory] = [*command, "--set", *arm.settings.split()] if arm.settings else command
            for name in arm.checkpoints:
                label = f"{arm.label}, {Path(name).stem}" if len(arm.checkpoints) > 1 else arm.label
                checkpoints.append(dict(arm=label, seed=seed, path=run_directory / name))
    with ProcessPoolExecutor(job_count, initializer=torch.set_num_threads, initargs=(1,)) as executor:
        list(executor.map(train_run, commands, commands.values(), buffersize=job_count))
    return pd.DataFrame(checkpoints)


def score_checkpoints(
    study: Study, checkpoints: pd.DataFrame, store: Path, split: str, directory: Path
) -> pd.DataFrame:
    """Return the RMSE over persistence's, by arm, seed, field and lead. Each baseline is an arm with one seed."""
    arguments = [*checkpoints.path, "--data", store, "--split", split, "--out", directory, "--no-figures"]
    for arm in study.arms:
        if arm.model.endswith(".py"):
            arguments += ["--model", arm.model]
    run_command("evaluate", [*arguments, *study.evaluate_options.split()])

    scores = pd.read_csv(directory / "scores.csv", index_col=["model", "field", "lead_hours"])
    scores["ratio"] = scores.rmse / scores.rmse["persistence"]
    scores = scores.drop(["persistence", "climatology"], level="model").reset_index()
    # evaluate.py names a checkpoint RUN_DIRECTORY/FILE.
    checkpoints = checkpoints.assign(model=[f"{path.parent.name}/{path.name}" for path in checkpoints.path])
    scores = scores.merge(checkpoints, how="left", on="model")
    return scores.fillna(dict(arm=scores.model, seed=0))


def format_table(scores: pd.DataFrame) -> str:
    """Return a Markdown table of the mean over fields, as its mean and standard deviation over seeds."""

    def format_cell(values: pd.Series) -> str:
        return f"{values.mean():.3f} ± {values.std():.3f}" if len(values) > 1 else f"{values.mean():.3f}"

    header = ["", "Seeds", *(f"{lead} h" for lead in sorted(set(scores.lead_hours)))]
    rows = [header, ["---"] * len(header)]
    for arm, arm_scores in scores.groupby("arm", sort=False):
        by_seed = arm_scores.pivot_table("ratio", "seed", "lead_hours")
        rows.append([str(arm), str(len(by_seed)), *(format_cell(by_seed[lead]) for lead in by_seed)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=define_studies(0))
    parser.add_argument("store", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="the maximum number of seeds per arm (default: 3)")
    parser.add_argument("--split", choices=("val", "test"), help="default: test for physics and graph, else val")
    parser.add_argument("--rate", type=float, default=2e-3, help="the learning rate of the recipe study's paper arm")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count(), help="parallel runs (default: one per CPU)")
    parser.add_argument("--out", type=Path, help="default: runs/STUDY-STORE")
    args = parser.parse_args()
    study = define_studies(args.rate)[args.study]
    split = args.split or study.split
    output_directory = args.out or Path("runs", f"{args.study}-{args.store.name}")

    checkpoints = train_arms(study, args.store, output_directory, args.seeds, args.jobs)
    scores = score_checkpoints(study, checkpoints, args.store, split, output_directory / f"scores-{split}")
    print(f"RMSE over persistence's, averaged over the fields:\n\n{format_table(scores)}")
    if scores.field.nunique() == 2:
        for field, field_scores in scores.groupby("field"):
            print(f"\n{field}:\n\n{format_table(field_scores)}")


if __name__ == "__main__":
    main()
