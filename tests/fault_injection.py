"""Runs train.py with one injected fault: `fault_injection.py KIND NUMBER ARGUMENTS...`. The signals are real.

SIGKILL, SIGTERM, SIGUSR1   the last rank receives that signal before step NUMBER + 1
nan                         the last rank's loss is NaN in that step
disk                        rank 0 can write no large file from that step on
save, stage                 rank 0 is killed while it writes the last.pt of step NUMBER, or of the end of stage NUMBER
count                       no fault: rank 0 prints the collectives of that step
"""

import collections
import json
import os
import resource
import signal
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from nanoweather import cli, distributed, train

KIND = sys.argv.pop(1)
NUMBER = int(sys.argv.pop(1))
IS_LAST_RANK = distributed.RANK == distributed.WORLD_SIZE - 1
original_take_step = train.Trainer.take_step
original_save = torch.save


def take_step_with_fault(trainer, batches):
    if trainer.progress.total != NUMBER:
        return original_take_step(trainer, batches)
    if KIND.startswith("SIG") and IS_LAST_RANK:
        os.kill(os.getpid(), getattr(signal, KIND))
    if KIND == "disk" and distributed.RANK == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        trainer.directory.write_record = lambda *_, **__: None
    if KIND == "nan" and IS_LAST_RANK:
        batches = (batch | dict(targets=batch["targets"] * torch.nan) for batch in batches)
    if KIND == "count":
        with torch.profiler.profile() as profiler:
            loss = original_take_step(trainer, batches)
        counts = collections.Counter(event.name for event in profiler.events() if event.name.startswith("c10d::"))
        distributed.print_rank_zero(f"collectives: {json.dumps(counts)}")
        return loss
    return original_take_step(trainer, batches)


def save_with_fault(contents, file, **options):
    original_save(contents, file, **options)
    progress = contents.get("progress", {}) if isinstance(contents, dict) else {}
    if (KIND == "save" and progress.get("total") == NUMBER) or (KIND == "stage" and progress.get("stage") == NUMBER):
        file.truncate(file.tell() // 2)
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)


train.Trainer.take_step = take_step_with_fault
torch.save = save_with_fault
cli.run_command(train.main)
distributed.exit_rank()
