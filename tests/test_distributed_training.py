"""Training under torchrun, with real processes and signals."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_helpers import (
    DETERMINISTIC_ARGS,
    EXTENDED_TOY_MODEL,
    assert_identical,
    get_toy_args,
    get_veincast_args,
    load_weights,
    read_files,
    read_log_column,
    read_plan,
    temporary_working_directory,  # noqa: F401
    write_similar_store,
)

from nanoweather import checkpoint, train
from nanoweather.ingest import synthetic

pytestmark = pytest.mark.usefixtures("disable_figures")
FAULT_INJECTION = "tests/fault_injection.py"


@pytest.mark.parametrize(("name", "rank_count"), [("veincast", 3), ("pi_iam4vp", 2)])
def test_resume_after_sigkill_is_bitwise_identical(run_torchrun, store, name, rank_count):
    if name == "veincast":
        arguments = [*get_veincast_args(store), "drop_path=0.3", "input_dropout=0.3", "leads=1,2", "batch_size=4"]
    else:
        fields = [f"{variable}{level}" for variable in "ztquv" for level in (500, 850)]
        region = synthetic.write_store(Path("region"), fields, range(-40, -8, 2), range(32), 1, 20)
        arguments = ["--model", name, "--data", region.path, "--size", "tiny", "--set", "frames=2", "leads=2,2"]
        arguments += ["batch_size=2"]
    arguments += ["epochs=2,1", "validate_every=4", "--save-minutes", 0]
    run_torchrun(rank_count, "train.py", *arguments, "--out", "uninterrupted")
    assert read_log_column("uninterrupted", "step", "val") == [0, 4, 8, 8, 12]
    for kind, number, workers in ("SIGKILL", 2, 0), ("save", 6, 2), ("stage", 1, 0):
        options = ["--out", "killed", "--workers", workers]
        result = run_torchrun(rank_count, FAULT_INJECTION, kind, number, *arguments, *options, check=False)
        assert "SIGKILL" in result.stderr
        assert not Path("killed/finished").exists()
    assert "Resuming after step 8" in run_torchrun(rank_count, "train.py", *arguments, "--out", "killed").stdout
    for checkpoint_name in "last.pt", "best.pt", "stage1.pt":
        assert_identical(load_weights("killed", checkpoint_name), load_weights("uninterrupted", checkpoint_name))
    for kind in "train", "val":
        assert read_log_column("killed", "loss", kind) == read_log_column("uninterrupted", "loss", kind)


def test_ranks_batches_and_accumulation_give_the_same_update(run_command, run_torchrun, store):
    arguments = [*get_veincast_args(store), *DETERMINISTIC_ARGS, "leads=2", "epochs=1", "--max-steps", 3, "--out"]
    run_command("train", *arguments, "batch", "--set", "batch_size=2")
    run_command("train", *arguments, "accumulated", "--set", "batch_size=1", "accumulate=2")
    run_torchrun(2, "train.py", *arguments, "ranks", "--set", "batch_size=1")
    expected_weights = torch.nn.utils.parameters_to_vector(load_weights("batch").values())
    for run in "accumulated", "ranks":
        for key, kind in ("loss", "train"), ("grad_norm", "train"), ("loss", "val"), ("persistence", "val"):
            assert read_log_column(run, key, kind) == pytest.approx(read_log_column("batch", key, kind), rel=1e-4)
        weights = torch.nn.utils.parameters_to_vector(load_weights(run).values())
        assert (weights - expected_weights).abs().quantile(0.999) < 1e-5


def test_step_has_one_all_reduce_and_matches_one_rank(run_command, run_torchrun, store):
    """With accumulation, a four-term rollout, ensemble noise, and a parameter that has no gradient."""
    arguments = [*get_toy_args(store, model=EXTENDED_TOY_MODEL), "--size", "tiny", "--recipe", "ensemble"]
    arguments += ["--max-steps", 3, "--set", "leads=4", "accumulate=2", "weight_decay=0.5"]
    output = run_torchrun(2, FAULT_INJECTION, "count", 1, *arguments).stdout
    assert json.loads(output.partition("collectives: ")[2].splitlines()[0]) == {"c10d::allreduce_": 1}
    run_command("train", *arguments, "batch_size=4", "--out", "one_rank")
    assert read_log_column("run", "loss") == pytest.approx(read_log_column("one_rank", "loss"), rel=1e-4)
    torch.testing.assert_close(load_weights("run"), load_weights("one_rank"), rtol=0, atol=1e-4)


def test_signal_to_one_rank_saves_and_resumes_on_more_ranks_than_samples(run_command, run_torchrun, store):
    arguments = [*get_toy_args(write_similar_store("short", store, time_count=20, seed=0)), "--set", "batch_size=1"]
    assert "Saved after step 4" in run_torchrun(2, FAULT_INJECTION, "SIGUSR1", 3, *arguments).stdout
    assert "Saved after step 10" in run_torchrun(3, FAULT_INJECTION, "SIGTERM", 9, *arguments).stdout
    run_command("train", *arguments)
    run_command("train", *arguments, "batch_size=2", "--out", "one_rank")
    torch.testing.assert_close(load_weights("run"), load_weights("one_rank"), rtol=0, atol=5e-4)
    assert read_log_column("run", "samples", "val") == [2, 2, 2, 1, 1]
    for key, tolerance in ("persistence", 1e-6), ("loss", 2e-3):  # Adam amplifies the rounding of a zero gradient
        expected = read_log_column("one_rank", key, "val")
        assert read_log_column("run", key, "val") == pytest.approx(expected, rel=tolerance)


def test_nan_on_one_rank_skips_the_step_on_all_ranks(run_torchrun, store):
    run_torchrun(2, FAULT_INJECTION, "nan", 2, *get_toy_args(store), "--max-steps", 8)
    assert [norm is None for norm in read_log_column("run", "grad_norm")] == [step == 2 for step in range(8)]
    assert all(weight.isfinite().all() for weight in load_weights("run").values())


def test_failed_save_ends_all_ranks_and_keeps_the_previous_checkpoint(run_torchrun, store):
    result = run_torchrun(2, FAULT_INJECTION, "disk", 3, *get_toy_args(store), "--save-minutes", 0, check=False)
    assert result.returncode
    assert result.stderr.count("error: could not write") == 1
    assert checkpoint.load_checkpoint("run/last.pt")["progress"]["total"] == 3
    assert sorted(read_files("run")) == ["best.pt", "config.json", "last.pt", "log.jsonl", "model_snapshot.py"]


def test_two_nodes_on_loopback_finish_a_run(store):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    environment = os.environ | dict(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    script = [Path(train.__file__).resolve(), *get_toy_args(store)]
    nodes = [
        subprocess.Popen([*launcher, f"--master-port={port}", f"--node-rank={rank}", *script], env=environment)
        for rank in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert Path("run/finished").exists()
    assert read_plan("run")["stages"][0]["global_batch"] == 4
