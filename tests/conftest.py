import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest


@pytest.fixture(scope="session")
def real_data_directory():
    """The folder of real weather files. Tests that need it are skipped where there is none."""
    if "NANOWEATHER_DATA" not in os.environ:
        pytest.skip("set NANOWEATHER_DATA to the folder of real weather files")
    return Path(os.environ["NANOWEATHER_DATA"])


@pytest.fixture(scope="session")
def run_command():
    """Run one of the project's commands in this process: `command("train", "--model", ...)`."""

    def run(name, *arguments):
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
        handlers = [signal.getsignal(number) for number in numbers]
        try:
            with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
                importlib.import_module(f"nanoweather.{name}").main()
        finally:
            for number, handler in zip(numbers, handlers, strict=True):
                signal.signal(number, handler)

    return run


@pytest.fixture(scope="session")
def run_torchrun():
    """Run a script of the project under torchrun, on CPUs so that any number of ranks will do."""

    def run(ranks, script, *arguments, check=True):
        line = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
        line = [sys.executable, *line, Path(__file__).parents[1] / script, *map(str, arguments)]
        environment = os.environ | dict(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        done = subprocess.run(line, capture_output=True, text=True, timeout=300, env=environment)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """60 six-hourly times of a small synthetic globe: 48 for training, 6 for validation and 6 for testing."""
    from nanoweather.ingest import synthetic

    grid = [-75.0 + 25 * i for i in range(7)], [22.5 * i for i in range(16)]
    return synthetic.write_store(
        tmp_path_factory.mktemp("store"), ("z500", "z850", "t850", "u500", "msl"), *grid, 6, 60
    )


@pytest.fixture
def disable_figures(monkeypatch):
    monkeypatch.setattr("nanoweather.cli.has_matplotlib", lambda: False)
