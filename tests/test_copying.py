"""Each model file works when copied out of the project: its header's example, and the examples of docs/copying.md."""

import importlib
import inspect
import re
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from model_case import REGIONAL_MODEL_FILES, StoreCase, assert_close, write_model_store

from nanoweather import inference, pde, registry

PAGE = (Path(__file__).parents[1] / "docs/copying.md").read_text()
FORECAST_EXAMPLE, TRAINING_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
for_each_model_file = pytest.mark.parametrize("name", ["veincast", *REGIONAL_MODEL_FILES])


@pytest.fixture
def copied_module(name, tmp_path, monkeypatch):
    """The model file, imported from a copy in the working directory."""
    module = registry.load_model_module(name)
    for original in [module, pde] if hasattr(module, "pde") else [module]:
        path = Path(shutil.copy(original.__file__, tmp_path))
        monkeypatch.setitem(sys.modules, path.stem, None)  # restores the entry after the test
        del sys.modules[path.stem]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module(name)


def run_example(source, name):
    """Run a documented example with the model file `name`, and return its variables."""
    variables = {}
    exec(source.replace("from pi_iam4vp import", f"from {name} import"), variables)
    return variables


@for_each_model_file
def test_copied_file_imports_only_torch_and_pde(name, copied_module, tmp_path):
    imports = re.findall(r"^ *(?:import (\w+)|from (\w+)\S* import)", inspect.getsource(copied_module), re.MULTILINE)
    assert set(map("".join, imports)) <= {"torch", "pde", name, *sys.stdlib_module_names}
    assert Path(copied_module.__file__).parent == tmp_path


@for_each_model_file
def test_header_names_the_copying_page(copied_module):
    assert "docs/copying.md" in copied_module.__doc__


@pytest.mark.parametrize("name", REGIONAL_MODEL_FILES)
def test_header_example_runs(name, copied_module, capsys):
    run_example(textwrap.dedent(copied_module.__doc__.split("Example:\n")[1]), name)
    output = capsys.readouterr().out
    assert "65, 32, 64]" in output
    assert "nan" not in output


@for_each_model_file
def test_documented_forecast_matches_the_project(name, copied_module, tmp_path):
    case = StoreCase(name, write_model_store(tmp_path / "store", name, count=12)).perturb_weights()
    case.save_checkpoint(tmp_path / "best.pt", static=torch.randn(2, *case.shape[1:]))
    np.save("history.npy", case.physical_history.numpy())
    leads = [step * case.config.step_hours for step in range(1, 5)]
    states = inference.TrainedModel(tmp_path)(case.physical_history, np.array(["2001-01-01T00"], "M8[s]"), leads)
    expected = torch.stack(list(states), 1).cpu()

    actual = run_example(FORECAST_EXAMPLE, name)["prediction"]
    assert_close(case.standardize(actual), case.standardize(expected))


@for_each_model_file
def test_documented_training_step_gives_gradients(name, copied_module, tmp_path):
    store = write_model_store(tmp_path / "store", name, count=20)
    coordinates = dict(time=store.times, field=store.fields, latitude=store.latitudes, longitude=store.longitudes)
    xr.DataArray(store.values, coordinates).to_netcdf("weather.nc")

    model = run_example(TRAINING_EXAMPLE, name)["model"]
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert 0 < gradient.norm() < torch.inf
