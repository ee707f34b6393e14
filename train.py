"""Train any model, on any number of GPUs or CPUs. Running the same command again resumes it, to the step.

    torchrun --nproc_per_node=8 train.py --model veincast
    python train.py --model veincast --data stores/mine --size small --max-steps 2000 --set lr=1e-3

A run is a curriculum of stages with longer and longer rollouts. Each stage starts from the best weights of the one
before. A step's samples depend only on the seed and the step number, and its dropout also on the rank. So a checkpoint
needs no loader or generator state, and a run can resume on another number of ranks.

A lead is one step of a rollout (the paper's s). Persistence is the last input state, used as the forecast.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoweather import __version__, checkpoint, cli, data, distributed, registry
from nanoweather.scoring import figures
from nanoweather.training import arguments, cuda_graphs, fine_tuning, optim, planner, resume
from nanoweather.training.config import Recipe, compute_loss_weights
from nanoweather.training.loader import Batch, BatchLoader
from nanoweather.training.plan import Plan, Statistics
from nanoweather.training.run_directory import RunDirectory

HUBER_DELTA = 2.0
INITIAL_LOSS_SCALE = 2.0**24  # for fp16. The loss is a mean over millions of values, so its gradients are small
MAX_NONFINITE_STEPS = 20  # consecutive steps with a non-finite gradient that abort a run


# ---- Losses. Equation numbers are VeinCast's. Axes: B batch, M fields, H x W grid points.


def compute_fair_crps(prediction: Tensor, target: Tensor, member_count: int) -> Tensor:
    """Return the fair CRPS at each point, [B, M, H, W]. Each sample has `member_count` consecutive rows of input.

    The continuous ranked probability score is fair if its expectation does not depend on the number of members:
    CRPS = mean_i |x_i - y| - sum_{i<j} |x_i - x_j| / (N (N - 1)), for N members x_i and the target y.
    """
    members = prediction.unflatten(0, (-1, member_count))  # [B, N, M, H, W]
    error = (members - target[::member_count, None]).abs().mean(1)
    spread = sum((first - second).abs() for first, second in itertools.combinations(members.unbind(1), 2))
    return error - spread / (member_count * (member_count - 1))


class Loss:
    """The weighted and masked error of a standardized prediction (eqs. 62 to 64), averaged over the samples."""

    def __init__(self, recipe: Recipe, fields: Sequence[str], latitudes: Sequence[float], statistics: Statistics):
        self.recipe = recipe
        cosine = torch.tensor(latitudes, dtype=torch.float32).deg2rad().cos().clamp(min=0)
        latitude_weights = (cosine / cosine.mean())[:, None].to(distributed.get_device())  # eq. 62, [H, 1]
        self.weights = distributed.to_field_tensor(compute_loss_weights(fields, recipe)) * latitude_weights  # [M, H, 1]
        # Each field's pressure level in Pa; 0 for a surface field, which is never masked.
        self.pressure = distributed.to_field_tensor([100 * data.parse_field_name(field)[1] for field in fields])
        # Converts a standardized error into standard deviations of the change over one step.
        self.change_scale = distributed.to_field_tensor(np.divide(statistics.std, statistics.change_std))

    def __call__(self, batch: Batch, prediction: Tensor, lead_index: int) -> Tensor:
        """Return the loss of `prediction` [B, M, H, W] against batch["targets"][:, lead_index]."""
        prediction = prediction.float()
        target = batch["targets"][:, lead_index]
        if self.recipe.error_scale == "change":
            prediction = prediction * self.change_scale
            target = target * self.change_scale
        match self.recipe.loss:
            case "huber":
                errors = F.huber_loss(prediction, target, reduction="none", delta=HUBER_DELTA)  # eq. 64
            case "mse":
                errors = F.mse_loss(prediction, target, reduction="none")
            case "mae":
                errors = F.l1_loss(prediction, target, reduction="none")
            case "crps":
                errors = compute_fair_crps(prediction, target, self.recipe.members)
        if not self.recipe.mask_below_ground:
            return (self.weights * errors.mean(-1, keepdim=True)).mean()  # eq. 63, with a mask of ones
        surface_pressure = batch["surface_pressure"][:: self.recipe.members, lead_index, None]  # [B, 1, H, W]
        weights = self.weights * (self.pressure <= surface_pressure)
        # Eq. 63, normalized per sample, so that the loss does not depend on how a batch is split.
        return ((weights * errors).sum((1, 2, 3)) / weights.sum((1, 2, 3)).clamp(min=1)).mean()


# ---- The curriculum and the training loop


@dataclass
class Progress:
    """The position of a run in its curriculum. last.pt stores it."""

    stage: int = 0  # index of the current stage
    step: int = 0  # steps taken in this stage
    total: int = 0  # steps taken in the run
    validated: int = -1  # the step of the last validation; step 0 validates the stage's initial weights
    best: float = math.inf  # the lowest validation loss of this stage
    best_step: int | None = None
    stale: int = 0  # validations since the best
    skipped: int = 0  # consecutive steps with a non-finite gradient
    logged: int = 0  # size of log.jsonl in bytes


class Trainer:
    """Runs the stages of a plan. Every rank holds a replica of the model and takes the same optimizer steps."""

    def __init__(self, args: argparse.Namespace, plan: Plan, directory: RunDirectory) -> None:
        self.args = args
        self.plan = plan
        self.directory = directory
        self.deadline = time.monotonic() + 60 * args.minutes
        self.last_save_time = time.monotonic()
        self.is_signaled = False  # on this rank
        self.has_taken_step = False  # in this process
        self.should_stop = False  # on all ranks together
        self.progress = Progress()
        self.best_weights: dict[str, Tensor] | None = None
        self.is_best_saved = False
        self.static_fields: dict[str, Any] = {}
        self.resumed_optimizer_state: dict[str, Any] | None = None

        self.store = data.Store(plan.store)
        self.model_module = registry.load_model_module(plan.model)
        if args.replay and not getattr(self.model_module, "REPLAY", False):
            raise data.InputError("--replay needs a model whose file sets REPLAY = True")
        self.config = registry.build_config(self.model_module, plan.config)
        torch.manual_seed(plan.seed)
        self.model = registry.build_model(self.model_module, self.config).to(distributed.get_device())
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        compile_by_default = torch.cuda.is_available() and plan.size == "paper" and plan.model in registry.MODELS
        is_compiled = compile_by_default if args.compile is None else args.compile
        # --recompute is activation checkpointing, and --replay runs the training calls as CUDA graphs.
        registry.wrap_blocks(self.model_module, self.model, is_compiled, args.recompute)
        self.training_model = cuda_graphs.GraphedModel(self.model) if args.replay else self.model
        self.scaler = torch.GradScaler(
            distributed.get_device().type, INITIAL_LOSS_SCALE, enabled=args.precision == "fp16"
        )

    def train(self) -> bool:
        """Run the remaining stages. Return False if the run was stopped before its end."""
        for signal_number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            signal.signal(signal_number, lambda *_: setattr(self, "is_signaled", True))
        self.directory.truncate_log(self.progress.logged)
        while self.progress.stage < len(self.plan.stages):
            self.start_stage()
            if not self.train_stage():
                self.save_progress()
                return False
            self.finish_stage()
        return True

    def start_stage(self) -> None:
        """Create the current stage's loss, loader and optimizer."""
        self.stage = self.plan.stages[self.progress.stage]
        self.loss_function = Loss(self.stage, self.store.fields, self.store.manifest.latitudes, self.plan.statistics)
        self.loader = BatchLoader(
            self.store, self.plan, self.progress.stage, self.config, self.static_fields["static"], self.args.workers
        )
        lr_factors = getattr(self.model_module, "LR_FACTORS", {}) if self.stage.lr_factors else {}
        self.optimizer = optim.build_optimizer(self.model, self.stage.to_dict(), lr_factors)
        if self.resumed_optimizer_state:
            self.optimizer.load_state_dict(self.resumed_optimizer_state)
            self.resumed_optimizer_state = None

    def train_stage(self) -> bool:
        """Alternate steps and validations until the stage ends. Return False if the run must stop first."""
        progress = self.progress
        stage = self.stage
        name = f"stage {progress.stage + 1}/{len(self.plan.stages)}"
        hours = stage.leads * self.config.step_hours
        distributed.print_rank_zero(f"{name}: {stage.steps} steps of {stage.global_batch} samples, {hours} h ahead")
        if self.scaler.is_enabled() and progress.step == 0:
            self.calibrate_loss_scale()
        batches = self.loader.iterate_training_batches(progress.step)
        sample_count = stage.steps * stage.global_batch
        with distributed.ProgressBar(name, sample_count, "samples", progress.step * stage.global_batch) as bar:
            while not self.should_stop:
                is_validation_step = progress.step % stage.validate_every == 0 or progress.step == stage.steps
                should_stop_early = stage.patience > 0 and progress.stale >= stage.patience
                if is_validation_step and progress.validated < progress.step:
                    self.validate()
                    is_intermediate_step = 0 < progress.step < stage.steps
                    if is_intermediate_step and not self.should_stop:
                        self.save_progress()
                elif progress.step == stage.steps or should_stop_early:
                    return True
                else:
                    loss = self.take_step(batches)
                    bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                    bar.update(stage.global_batch)
        return False

    def finish_stage(self) -> None:
        """Continue from the stage's best weights, and save them."""
        stage_number = self.progress.stage + 1
        if self.progress.best_step == 0:
            distributed.print_rank_zero(f"Stage {stage_number} keeps its initial weights: none validated better.")
        assert self.best_weights is not None
        checkpoint.restore_weights(self.model, self.best_weights)
        self.save_best_weights()
        if len(self.plan.stages) > 1:
            self.directory.save_stage_checkpoint(stage_number)
        self.progress = Progress(stage=stage_number, total=self.progress.total, skipped=self.progress.skipped)
        if self.plan.version is None:  # runs from before version 0.2 do not validate a stage's initial weights
            self.progress.validated = 0
        self.save_progress()

    def take_step(self, batches: Iterator[Batch]) -> float:
        """Take one optimizer step on the next global batch, and return its loss."""
        progress = self.progress
        stage = self.stage
        start_time = time.monotonic()
        local_loss, wait_seconds = self.accumulate_gradients(batches)

        # The step's only collective sums the gradients, the loss, and the ranks' requests to stop or to save.
        now = time.monotonic()
        requests_stop = self.is_signaled or now > self.deadline
        requests_save = now > self.last_save_time + 60 * self.args.save_minutes
        scalars = torch.cat([local_loss[None], local_loss.new_tensor([requests_stop, requests_save])])
        loss, stop_requests, save_requests = distributed.all_reduce_gradients(self.parameters, scalars).tolist()

        self.scaler.unscale_(self.optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self.parameters, stage.clip or math.inf, foreach=True).item()
        learning_rate = optim.get_learning_rate(stage.lr, stage.warmup_steps, stage.steps, progress.step)
        self.optimizer.set_learning_rate(learning_rate)
        if math.isfinite(grad_norm):
            self.optimizer.step()
        self.scaler.update()
        progress.step += 1
        progress.total += 1
        self.has_taken_step = True

        self.write_record(
            "train",
            loss=loss,
            lr=learning_rate,
            grad_norm=grad_norm,
            samples_per_second=stage.global_batch / (time.monotonic() - start_time),
            data_wait_seconds=wait_seconds,
            peak_memory_bytes=distributed.get_peak_memory(),
        )
        self.check_divergence(loss, grad_norm)
        self.should_stop = stop_requests > 0
        if save_requests and not self.should_stop:
            self.save_progress()
        return loss

    def accumulate_gradients(self, batches: Iterator[Batch]) -> tuple[Tensor, float]:
        """Backpropagate this rank's part of the global batch's mean loss. Return it, and the wait for data in s."""
        step_seed = np.random.default_rng([self.plan.seed, self.progress.total, distributed.RANK]).integers(2**63)
        torch.manual_seed(step_seed)
        self.optimizer.zero_grad()
        local_loss = torch.zeros((), device=distributed.get_device())
        wait_seconds = 0.0
        for _ in range(self.loader.batches_per_step):
            wait_start = time.monotonic()
            batch = next(batches)
            wait_seconds += time.monotonic() - wait_start
            batch_fraction = self.loader.count_samples(batch) / self.stage.global_batch
            for term in self.iterate_loss_terms(
                self.training_model, batch, functools.partial(self.loss_function, batch)
            ):
                self.scaler.scale(term * batch_fraction).backward()
                local_loss += term.detach() * batch_fraction
                del term  # its autograd nodes would fragment the heap during the next forward pass
        return local_loss, wait_seconds

    def iterate_loss_terms(
        self, model: nn.Module, batch: Batch, loss: Callable[[Tensor, int], Tensor]
    ) -> Iterator[Tensor]:
        """Run the model file's rollout, which calls `loss(prediction, lead_index)` and yields the terms of eq. 65.

        Its forward passes use autocast; the backward passes between them do not.
        """
        rollout = self.model_module.rollout(model, self.config, batch, loss, self.stage.to_dict())
        compute_next_term = distributed.autocast(self.args.precision)(lambda: next(rollout, None))
        return iter(compute_next_term, None)

    def calibrate_loss_scale(self) -> None:
        """Halve the fp16 loss scale until the stage's first batch does not overflow. No step is taken or skipped."""
        while self.scaler.get_scale() > 1:
            local_loss, _ = self.accumulate_gradients(self.loader.iterate_training_batches(0))
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            largest_gradient = nn.utils.get_total_norm(gradients, math.inf).to(local_loss)
            loss, largest_gradient = distributed.all_reduce_sum(torch.stack([local_loss, largest_gradient]))
            if largest_gradient.isfinite() or not loss.isfinite():  # no scale corrects a non-finite loss
                return
            self.scaler.load_state_dict(self.scaler.state_dict() | dict(scale=self.scaler.get_scale() / 2))

    def check_divergence(self, loss: float, grad_norm: float) -> None:
        """Count consecutive skipped steps, and abort the run after too many."""
        if math.isfinite(grad_norm):
            self.progress.skipped = 0
            return
        self.progress.skipped += 1
        distributed.print_rank_zero(f"Skipped step {self.progress.total}: its gradient is not finite.")
        # A run of under MAX_NONFINITE_STEPS steps aborts if all are skipped, unless it has only one.
        planned_steps = sum(stage.steps for stage in self.plan.stages)
        if self.progress.skipped >= min(MAX_NONFINITE_STEPS, max(planned_steps, 2)):
            distributed.abort_all_ranks(
                f"the gradient was not finite for {self.progress.skipped} steps in a row (last loss {loss:.4g}). "
                "Try a lower --set lr, or --precision fp32; in a custom model, look for NaN or division by zero"
            )

    # ---- Validation

    def validate(self) -> None:
        """Log the validation loss, and keep the weights if it is the stage's lowest."""
        progress = self.progress
        loss_sum, persistence_sum, sample_count = self.sum_validation_losses()
        if sample_count < len(self.loader.validation_indices):  # interrupted; a resumed run repeats the validation
            self.should_stop = True
            return
        loss = loss_sum / sample_count
        persistence = persistence_sum / sample_count
        has_trained_best = math.isfinite(progress.best) and progress.best_step != 0
        if not math.isfinite(loss) and progress.step > 0 and not has_trained_best:
            distributed.abort_all_ranks("the validation loss is not finite. Try a lower --set lr, or --precision fp32")
        self.write_record("val", loss=loss, persistence=persistence, samples=int(sample_count))
        message = f"step {progress.total}: validation loss {loss:.5g}"
        if math.isfinite(persistence):
            message += f", persistence {persistence:.5g}"
        progress.validated = progress.step
        progress.stale += 1
        if loss < progress.best:
            message += " (best)"
            progress.best = loss
            progress.best_step = progress.step
            progress.stale = 0
            self.best_weights = self.copy_weights()
            if progress.step > 0:  # at step 0, best.pt is unwritten (stage 1) or already holds these weights
                self.is_best_saved = False
        distributed.print_rank_zero(message)

    @torch.no_grad()
    def sum_validation_losses(self) -> list[float]:
        """Return the loss of the model and of persistence, summed over samples and ranks, and the sample count."""
        sums = torch.zeros(3, dtype=torch.float64, device=distributed.get_device())
        self.model.eval()
        torch.manual_seed(self.plan.seed)  # in case a custom model draws random numbers in eval mode
        with distributed.ProgressBar("validation", len(self.loader.validation_indices), "samples") as bar:
            for batch in self.loader.iterate_validation_batches():
                # --minutes applies only after a job's first step, so that every job makes progress.
                if self.is_signaled or (self.has_taken_step and time.monotonic() > self.deadline):
                    break
                sample_count = self.loader.count_samples(batch)
                is_full_batch = sample_count == self.loader.validation_batch_size
                with torch.compiler.set_stance("default" if is_full_batch else "force_eager"):  # compile one shape
                    loss, persistence = self.compute_validation_losses(batch)
                sums[0] += sample_count * loss
                sums[1] += sample_count * persistence
                sums[2] += sample_count
                bar.update(min(sample_count * distributed.WORLD_SIZE, bar.total - bar.n))
        self.model.train()
        return distributed.all_reduce_sum(sums).tolist()

    def compute_validation_losses(self, batch: Batch) -> tuple[Tensor | float, Tensor | float]:
        """Return the model's loss and that of persistence, which is NaN if the rollout computes its own loss."""
        persistence_losses = []

        def compute_loss(prediction: Tensor, lead_index: int) -> Tensor:
            persistence_losses.append(self.loss_function(batch, batch["history"][:, -1], lead_index))
            return self.loss_function(batch, prediction, lead_index)

        loss = sum(self.iterate_loss_terms(self.model, batch, compute_loss))
        return loss, torch.stack(persistence_losses).mean() if persistence_losses else math.nan

    # ---- Checkpoints and logs

    def restore_state(self, get_state: Callable[[], dict[str, Any]]) -> None:
        """Give every rank the state that `get_state` returns on rank 0."""
        state = distributed.run_on_rank_zero(get_state)
        checkpoint.restore_weights(self.model, state["weights"])
        self.static_fields = {key: state.get(key) for key in ("static", "land_sea_mask")}
        self.progress = Progress(**state.get("progress", {}))
        self.best_weights = state.get("best_weights")
        self.resumed_optimizer_state = state.get("optimizer")
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])

    def read_saved_state(self) -> dict[str, Any]:
        """Return last.pt, with the weights of best.pt if the stage has been validated."""
        state = checkpoint.load_checkpoint(self.directory.path / "last.pt")
        if math.isfinite(state["progress"]["best"]):
            state["best_weights"] = checkpoint.load_checkpoint(self.directory.path / "best.pt")["weights"]
        distributed.print_rank_zero(f"Resuming after step {state['progress']['total']}.")
        return state

    def create_initial_state(self) -> dict[str, Any]:
        """Return the weights and static fields of a new run."""
        parent = checkpoint.load_checkpoint(self.plan.init_from) if self.plan.init_from else {}
        if parent:
            fine_tuning.transfer_weights(self.model, parent, self.plan, self.store)
        return dict(weights=self.copy_weights(), **fine_tuning.get_static_fields(self.store, parent))

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a copy of the model's state_dict on the CPU."""
        return {name: weight.to("cpu", copy=True) for name, weight in self.model.state_dict().items()}

    def save_best_weights(self) -> None:
        """Write best.pt, unless it is up to date."""
        if self.best_weights is not None and not self.is_best_saved:
            self.save_checkpoint("best.pt", weights=self.best_weights)
            self.is_best_saved = True

    def save_progress(self) -> None:
        """Write best.pt, then last.pt. A kill in between leaves a best.pt that is better than `progress.best`,
        which the resumed run recomputes."""
        self.save_best_weights()
        self.progress.logged = self.directory.get_log_size()
        self.save_checkpoint(
            "last.pt",
            weights=self.model.state_dict(),
            progress=dataclasses.asdict(self.progress),
            optimizer=self.optimizer.state_dict() if self.progress.step else None,
            scaler=self.scaler.state_dict(),
        )
        self.last_save_time = time.monotonic()

    def save_checkpoint(self, name: str, **state: Any) -> None:
        """Write `state` with the description of the model and its data that every checkpoint has."""
        plan = self.plan.to_dict()
        description = {key: plan[key] for key in checkpoint.PLAN_KEYS} | plan["statistics"]
        description |= {key: plan["data"][key] for key in checkpoint.MANIFEST_KEYS}
        self.directory.save_checkpoint(name, dict(version=__version__, **description, **self.static_fields, **state))

    def write_record(self, kind: str, **values: float) -> None:
        """Log `values` at the current step."""
        self.directory.write_record(kind, step=self.progress.total, stage=self.progress.stage + 1, **values)


# ---- The command


def resolve_plan(args: argparse.Namespace) -> tuple[Plan | None, bool]:
    """Return the plan of the run, or None if it has finished, and whether it is resumed."""
    directory = RunDirectory(planner.get_output_directory(args))
    recorded_plan = directory.read_plan()
    if recorded_plan is None:
        return planner.create_plan(args), False
    plan = resume.resume_plan(args, recorded_plan, directory.path)
    if directory.has_file("finished"):
        distributed.print_rank_zero(f"{directory.path} has finished already. To train again, choose another --out.")
        return None, True
    return plan, True


def describe_run(trainer: Trainer) -> str:
    """Return one line about the model, the data, the hardware and the output directory."""
    parameter_count = sum(parameter.numel() for parameter in trainer.model.parameters())
    state_shape = " x ".join(map(str, trainer.store.values.shape[1:]))
    parts = [
        f"{Path(trainer.plan.model).stem}: {parameter_count / 1e6:.2f}M parameters",
        f"{state_shape}, synthetic" if trainer.store.synthetic else state_shape,
        f"{distributed.WORLD_SIZE} x {distributed.get_device().type}, {trainer.args.precision}",
        f"into {trainer.plan.out}",
    ]
    return "; ".join(parts)


def finish_run(plan: Plan) -> None:
    """Mark the run as finished, plot its losses, and print the command that scores it."""
    Path(plan.out, "finished").touch()
    if cli.has_matplotlib():
        figures.plot_training_curves(Path(plan.out))
    options = [plan.out] if plan.model in registry.MODELS else [plan.out, "--model", plan.model]
    distributed.print_rank_zero(f"Finished. Score it with: {cli.format_command('evaluate')} {shlex.join(options)}")


def main() -> None:
    """Plan, start or resume, and train. The arguments are validated before the run directory is written."""
    args = arguments.parse_arguments(__doc__)
    out_of_memory_hint = "--recompute, or a smaller --set batch_size with a larger accumulate"
    with distributed.start_job(out_of_memory_hint), contextlib.ExitStack() as stack:
        plan, is_resumed = distributed.run_on_rank_zero(lambda: resolve_plan(args))
        if plan is None:
            return
        directory = RunDirectory(Path(plan.out))
        trainer = distributed.run_on_all_ranks(lambda: Trainer(args, plan, directory))
        distributed.print_rank_zero(describe_run(trainer))
        if not is_resumed:
            trainer.restore_state(trainer.create_initial_state)
        distributed.run_on_rank_zero(lambda: stack.enter_context(directory.open(plan, is_resumed, args.tensorboard)))
        if is_resumed:  # under the lock, so that no other job replaces last.pt
            trainer.restore_state(trainer.read_saved_state)
        if trainer.train():
            distributed.run_on_rank_zero(lambda: finish_run(plan))
        else:
            distributed.print_rank_zero(f"Saved after step {trainer.progress.total}. Run the same command to resume.")


if __name__ == "__main__":
    cli.run_command(main)
    distributed.exit_rank()
