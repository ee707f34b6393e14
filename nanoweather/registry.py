"""Loads model files by name or path, and builds their models within stated limits."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

from nanoweather import cli
from nanoweather.data import InputError

# Each name maps to a module and its changes to that module's Config.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "veincast": ("veincast", {}),
    "weathergft_single": ("weathergft_single", {}),
    "weathergft": ("weathergft_single", {"chain": True}),
    "pi_predformer": ("pi_predformer", {}),
    "predformer": ("pi_predformer", {"physics": False}),
    "pi_iam4vp": ("pi_iam4vp", {}),
    "iam4vp": ("pi_iam4vp", {"physics": False}),
    "simvp": ("baselines.simvp", {}),
    "predrnn": ("baselines.predrnn", {}),
}
REQUIRED_NAMES = ("Config", "Model", "SIZES", "RECIPES", "rollout", "forecast")
SNAPSHOT_NAME = "model_snapshot.py"  # a run directory's copy of a custom model file

MAX_INTEGER_SETTING = 8192  # unless the model file's own Config or SIZES has a larger value for that setting
MAX_PARAMETER_COUNT = 4 * 10**9
MAX_PARAMETER_TENSORS = 5000
RECOMPILE_LIMIT = 64  # one block class occurs in several shapes, each in training and in validation

sibling_module_names: set[str] = set()  # modules that custom model files have imported from their own directories


# ---- Model files


def resolve_model_name(name: str) -> str:
    """Return a model's name as checkpoints record it: a key of MODELS, or the absolute path of a model file."""
    if name.endswith(".py"):
        return str(Path(name).resolve())
    key = name.lower().replace("-", "_")
    if key not in MODELS:
        raise InputError(f"there is no model {name}. {cli.suggest_name(key, MODELS)} A model file must end in .py")
    return key


def get_model_path(name: str) -> Path:
    """Return the source file of a built-in or custom model, without importing it."""
    if not name.endswith(".py"):
        module_name, _ = MODELS[resolve_model_name(name)]
        return Path(__file__).parent / f"{module_name.replace('.', '/')}.py"
    if not Path(name).is_file():
        raise InputError(f"there is no model file {name}")
    return Path(name).resolve()


def hash_model_file(name: str) -> str:
    """Return the SHA-256 of a built-in or custom model's source file."""
    return hashlib.sha256(get_model_path(name).read_bytes()).hexdigest()


def match_model_file(saved: Mapping[str, Any], model_files: Sequence[str]) -> str:
    """Return the checkpoint's built-in model name, or the one of `model_files` that it was trained with.

    A path in a checkpoint is never imported. Files match by SHA-256. Early checkpoints have none: they match by
    path, or by file name if the recorded path no longer exists.
    """
    if saved["model"] in MODELS:
        return saved["model"]
    recorded_path = Path(saved["model"])
    paths = {str(path := get_model_path(file)): path for file in model_files if file.endswith(".py")}
    if saved.get("model_sha256"):
        matches = [file for file in paths if hash_model_file(file) == saved["model_sha256"]]
    elif os.path.exists(recorded_path):
        matches = [file for file, path in paths.items() if path == recorded_path]
    else:
        matches = [file for file, path in paths.items() if path.name == recorded_path.name]
        if len(matches) > 1:
            raise InputError(f"several --model files are named {recorded_path.name!r}. Use their runs one at a time")
    if matches:
        return saved["model"] if saved["model"] in matches else matches[0]
    if saved["model"] in paths:
        raise InputError(
            f"{saved['model']!r} has changed since the run was trained with it (its SHA-256 differs). Name the "
            f"original with --model: the run directory keeps it as {SNAPSHOT_NAME}. "
            "To use the weights with the changed file, start a new run with --init-from"
        )
    raise InputError(
        f"the run was trained with the model file {saved['model']!r}, and no --model option names that file. "
        f"Importing a file executes its code. If you trust it, add --model {shlex.quote(saved['model'])}"
    )


def load_model_module(name: str) -> ModuleType:
    """Import a built-in model, or a model file that the user has named."""
    if not name.endswith(".py"):
        module_name, _ = MODELS[resolve_model_name(name)]
        return importlib.import_module(f"nanoweather.{module_name}")
    path = get_model_path(name)
    module = ModuleType(f"model_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with allow_sibling_imports(path.parent):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode could predate the hashed source
    if missing_names := [required for required in REQUIRED_NAMES if not hasattr(module, required)]:
        raise InputError(
            f"{path} does not define {', '.join(missing_names)}. docs/own-model.md lists what a model file needs"
        )
    return module


@contextlib.contextmanager
def allow_sibling_imports(directory: Path) -> Iterator[None]:
    """Let a model file import modules from `directory`, and not those of the same name beside another model file."""

    def is_sibling(module_name: str) -> bool:
        package = module_name.partition(".")[0]
        return package != __package__ and any(
            path.exists() for path in (directory / f"{package}.py", directory / package)
        )

    for module_name in filter(is_sibling, sibling_module_names):
        sys.modules.pop(module_name, None)
    imported_before = set(sys.modules)
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sibling_module_names.update(filter(is_sibling, sys.modules.keys() - imported_before))


# ---- Configs and models


def get_largest_integer(value: Any) -> int:
    """Return the largest magnitude of the integers in a setting, which may be a nested sequence; 0 if it has none."""
    if isinstance(value, tuple | list):
        return max(map(get_largest_integer, value), default=0)
    return abs(value) if isinstance(value, int) else 0


def build_config(module: ModuleType, settings: Mapping[str, Any]) -> Any:
    """Return `module.Config(**settings)`. Invalid or oversized settings raise InputError."""
    defaults = {field.name: field.default for field in dataclasses.fields(module.Config)}
    for key, value in settings.items():
        own_values = [defaults.get(key), *(size.get(key) for size in module.SIZES.values())]
        limit = max(MAX_INTEGER_SETTING, get_largest_integer(own_values))
        if get_largest_integer(value) > limit:
            raise InputError(f"{key} must be at most {limit}, got {get_largest_integer(value)}")
    try:
        return module.Config(**settings)
    except (ValueError, TypeError) as error:
        raise InputError(f"the model cannot have these settings: {error}") from None


@contextlib.contextmanager
def limit_parameters(on_meta_device: bool) -> Iterator[None]:
    """Raise InputError as soon as the modules under construction exceed the limits on parameters."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    max_count = min(MAX_PARAMETER_COUNT, memory_bytes // 8)  # float32 weights fill at most half of the memory
    requirement = f"the model must have at most {max_count:,} parameters in {MAX_PARAMETER_TENSORS:,} tensors"
    tensor_count = 0
    parameter_count = 0

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        nonlocal tensor_count, parameter_count
        tensor_count += 1
        parameter_count += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if tensor_count > MAX_PARAMETER_TENSORS or parameter_count > max_count:
            raise InputError(
                f"{requirement}, got at least {parameter_count:,} in {tensor_count:,}. Reduce its widths or depths"
            )
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if on_meta_device else None

    try:
        with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
            yield
    except RuntimeError as error:  # one tensor is too large to allocate, so the hook never sees it
        if "DefaultCPUAllocator" in str(error) or "overflow" in str(error):
            raise InputError(f"{requirement}, and fit in memory. Reduce its widths or depths") from None
        raise


def build_model(module: ModuleType, config: Any) -> nn.Module:
    """Return `module.Model(config)`. A model that exceeds the limits is refused before its weights fill the memory."""
    # The dry run moves each parameter to the meta device before it is initialized. It fails if a constructor reads
    # its weights; the limits then apply to the real construction, which also reports every other error.
    with contextlib.suppress(RuntimeError, TypeError, ValueError), torch.random.fork_rng([]), limit_parameters(True):
        module.Model(config)
    try:
        with limit_parameters(False):
            return module.Model(config)
    except ValueError as error:
        raise InputError(f"the model does not suit these settings or this store: {error}") from None


def wrap_blocks(module: ModuleType, model: nn.Module, compiled: bool, recomputed: bool) -> None:
    """Compile or checkpoint each of `module.BLOCKS` in `model`, or all of `model` if the module names no blocks."""
    if not (compiled or recomputed):
        return
    if compiled:
        # Backward passes run outside autocast. By default they would be traced inside it, and the solver's gradients
        # would have 16 bits. torch documents this option, and has no public alias for it.
        functorch_config.backward_pass_autocast = "off"
    blocks: tuple[Any, ...] = getattr(module, "BLOCKS", (type(model),))
    is_block = isinstance(model, tuple(block for block in blocks if isinstance(block, type)))
    block_methods = [name for name, value in vars(type(model)).items() if any(value is block for block in blocks)]
    for name in ["forward"] if is_block else block_methods:
        method = getattr(model, name)
        if compiled:
            method = torch.compile(method, dynamic=False, recompile_limit=RECOMPILE_LIMIT)  # type: ignore[call-overload]
        if recomputed:
            method = functools.partial(checkpoint, method, use_reentrant=False)
        setattr(model, name, method)
    if not is_block:
        for child in model.children():
            wrap_blocks(module, child, compiled, recomputed)
