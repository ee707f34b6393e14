"""The repository's layout and import rules, which docs/contributing.md states."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "nanoweather"
COMMANDS = {"prepare", "train", "evaluate", "forecast", "plots"}
HYBRIDS = {"weathergft_single", "pi_predformer", "pi_iam4vp"}
TOP_LEVEL_MODULES = COMMANDS | HYBRIDS | {"veincast", "pde", "data", "sources"}
BASELINES = {f"baselines.{path.stem}" for path in (ROOT / "baselines").glob("*.py")}
MODULE_PATHS = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def find_imports(path):
    """Return the dotted name of everything that the file at `path` imports. Relative imports keep their dots."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names |= {prefix + alias.name for alias in node.names}
    return names


def find_project_dependencies(module):
    """Return the modules of the package that `module` imports, directly or through others."""
    dependencies = set()
    pending = [module]
    while pending:
        names = find_imports(MODULE_PATHS[pending.pop()])
        imported = {
            candidate
            for candidate in MODULE_PATHS
            if any(f"{name}.".startswith(f"nanoweather.{candidate}.") for name in names)
        }
        pending += imported - dependencies
        dependencies |= imported
    return dependencies


def test_top_level_has_exactly_the_twelve_python_files():
    assert {path.stem for path in ROOT.glob("*.py")} == TOP_LEVEL_MODULES


@pytest.mark.parametrize("module", sorted(TOP_LEVEL_MODULES | BASELINES))
def test_package_links_to_each_top_level_file(module):
    assert MODULE_PATHS[module].resolve() == (ROOT / f"{module.replace('.', '/')}.py").resolve()


@pytest.mark.parametrize("module", sorted(BASELINES | {"veincast", "pde"}))
def test_standalone_file_imports_only_torch(module):
    packages = {name.partition(".")[0] for name in find_imports(MODULE_PATHS[module])}
    assert packages - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize("module", sorted(HYBRIDS))
def test_hybrid_imports_only_torch_and_pde(module):
    names = find_imports(MODULE_PATHS[module])
    project_names = {name for name in names if name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}}
    assert project_names in ({"pde", ".pde"}, {"pde", "nanoweather.pde"})


def test_only_the_hybrids_import_by_relative_or_top_level_name():
    paths = [path for module, path in MODULE_PATHS.items() if module not in HYBRIDS]
    paths += [*ROOT.glob("tests/*.py"), *ROOT.glob("benchmarks/*.py")]
    forbidden_roots = TOP_LEVEL_MODULES | {"", "baselines"}
    violations = [
        (path.name, name) for path in paths for name in find_imports(path) if name.partition(".")[0] in forbidden_roots
    ]
    assert violations == []


def test_data_imports_no_project_file():
    assert find_project_dependencies("data") == set()


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_command_imports_no_other_command(command):
    assert find_project_dependencies(command) & COMMANDS == set()


@pytest.mark.parametrize(("importer", "forbidden"), [("training.", "scoring."), ("scoring.", "training.")])
def test_training_and_scoring_do_not_import_each_other(importer, forbidden):
    modules = [module for module in MODULE_PATHS if module.startswith(importer)]
    dependencies = set().union(*map(find_project_dependencies, modules))
    assert [name for name in dependencies if name.startswith(forbidden)] == []


def test_registry_loads_model_files_by_name():
    assert find_project_dependencies("registry") & (HYBRIDS | BASELINES | {"veincast"}) == set()


def test_train_imports_neither_xarray_nor_netcdf4():
    code = "import sys, nanoweather.train; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert set(result.stdout.split()) & {"xarray", "netCDF4"} == set()


def test_blocks_can_be_compiled_in_a_new_process():
    """Other tests import torch's compiler, which hides a missing import of its configuration."""
    code = "import torch; from nanoweather import registry; registry.wrap_blocks(torch, torch.nn.ReLU(), True, False)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
