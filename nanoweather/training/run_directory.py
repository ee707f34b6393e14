"""The output directory of a run.

config.json          the plan
model_snapshot.py    a copy of the model file, for a custom model
log.jsonl            one record for each step and each validation
last.pt              the state to resume from
best.pt              the best validated weights of the latest stage; stageN.pt keeps those of each finished stage
finished             exists once the last stage has ended
"""

import contextlib
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from nanoweather import checkpoint, distributed, filesystem, registry
from nanoweather.data import InputError
from nanoweather.training.plan import Plan

# Exists until the first last.pt is complete. A best.pt beside it is from an interrupted first save.
FIRST_SAVE_MARKER = ".first-save-pending"


class RunDirectory:
    """Reads and writes a run's files. Only rank 0 writes; every rank must call the `save_` methods."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log_file: BinaryIO | None = None
        self.summary_writer: Any = None

    def has_file(self, name: str) -> bool:
        """Return whether the run has the file `name`."""
        return (self.path / name).exists()

    def read_plan(self) -> Plan | None:
        """Return the plan of a finished or resumable run, or None if a new run may start here without any loss."""
        names = {entry.name for entry in self.path.glob("[!.]*")}
        if not names or (names == {"log.jsonl"} and not (self.path / "log.jsonl").stat().st_size):
            return None
        try:
            plan = Plan.from_dict(json.loads((self.path / "config.json").read_bytes()))
        except OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError:
            raise InputError(f"{self.path} holds files that are not a run of train.py. Choose another --out") from None
        if names & {"finished", "last.pt"}:
            return plan
        if any(name.endswith(".pt") for name in names) and not self.has_file(FIRST_SAVE_MARKER):
            raise InputError(f"{self.path} has checkpoints but no last.pt to resume from. Choose another --out")
        return None

    @contextlib.contextmanager
    def open(self, plan: Plan, is_resumed: bool, use_tensorboard: bool) -> Iterator[None]:
        """Lock the directory, record the plan of a new run, and open the logs. Rank 0 only."""
        if use_tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
        self.path.mkdir(parents=True, exist_ok=True)
        log_path = self.path / "log.jsonl"
        busy_message = f"another job is training into {self.path}. Stop it, or choose another --out"
        with contextlib.ExitStack() as stack:
            self.log_file = stack.enter_context(log_path.open("ab", buffering=0))
            stack.enter_context(filesystem.hold_lock(log_path, busy_message))
            if not is_resumed:
                if self.read_plan():  # saved by another job since this one was planned
                    raise InputError(busy_message)
                self.write_plan(plan)
            if use_tensorboard:
                self.summary_writer = stack.enter_context(SummaryWriter(str(self.path / "tensorboard")))
            yield

    def write_plan(self, plan: Plan) -> None:
        """Start a new run: write config.json and the snapshot of a custom model file."""
        for name in "best.pt", "stage1.pt":  # from an interrupted first save
            (self.path / name).unlink(missing_ok=True)
        (self.path / FIRST_SAVE_MARKER).touch()
        with filesystem.atomic_write(self.path / "config.json") as file:
            file.write(json.dumps(plan.to_dict(), indent=1).encode())
        if plan.model not in registry.MODELS:
            self.copy_file(Path(plan.model), registry.SNAPSHOT_NAME)

    def copy_file(self, source: Path, name: str) -> None:
        """Copy `source` into the run directory atomically."""
        with source.open("rb") as source_file, filesystem.atomic_write(self.path / name) as file:
            shutil.copyfileobj(source_file, file)

    def save_checkpoint(self, name: str, contents: Mapping[str, Any]) -> None:
        """Write the checkpoint `name`."""

        def write() -> None:
            checkpoint.save_checkpoint(self.path / name, contents)
            if name == "last.pt":
                (self.path / FIRST_SAVE_MARKER).unlink(missing_ok=True)

        distributed.run_on_rank_zero(write)

    def save_stage_checkpoint(self, stage_number: int) -> None:
        """Keep best.pt as stageN.pt."""
        distributed.run_on_rank_zero(lambda: self.copy_file(self.path / "best.pt", f"stage{stage_number}.pt"))

    def get_log_size(self) -> int:
        """Return the size of log.jsonl in bytes; 0 on other ranks than 0."""
        return self.log_file.seek(0, 2) if self.log_file else 0

    def truncate_log(self, size: int) -> None:
        """Drop the records after the first `size` bytes: the steps after the last save are taken again."""
        if self.log_file:
            self.log_file.truncate(min(size, self.get_log_size()))

    def write_record(self, kind: str, **values: float) -> None:
        """Append a record to the logs. JSON has no NaN or infinity, so these become null."""
        if self.log_file:
            finite_values = {key: value if math.isfinite(value) else None for key, value in values.items()}
            self.log_file.write(json.dumps(dict(kind=kind, **finite_values)).encode() + b"\n")
        if self.summary_writer:
            for key in values.keys() - {"step"}:
                self.summary_writer.add_scalar(f"{kind}/{key}", values[key], values["step"])
