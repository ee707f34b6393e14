"""The solver as a PyTorch module: gradients, input layouts, precision, compilation and invalid arguments."""

import functools
import math
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import xarray as xr
from standard_atmosphere import GRIDS, NOISE_STD, Atmosphere

from nanoweather import data, pde, registry

# ---- Gradients


@pytest.mark.parametrize("grid", [GRIDS["hybrid"], (np.linspace(-90, 90, 5), np.arange(6) * 60.0)])
def test_gradient_matches_finite_differences(grid):
    air = Atmosphere((grid[0][:5], grid[1][:6]), (500, 925)).add_noise()
    air.q *= 4  # supersaturates some points
    solver = air.build_solver()
    std = torch.tensor(NOISE_STD).repeat_interleave(2).view(-1, 1, 1)
    perturbation = torch.zeros_like(air.state, requires_grad=True)
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(lambda x: solver(air.state + std * x, 1200) / std, perturbation, fast_mode=True)


def test_torch_func_grad_matches_autograd():
    air = Atmosphere("hybrid").add_noise()
    solver = air.build_solver()

    def compute_loss(state):
        return (solver(state, 1200) - state).square().sum()

    state = air.state.clone().requires_grad_()
    (expected,) = torch.autograd.grad(compute_loss(state), state)
    torch.testing.assert_close(torch.func.grad(compute_loss)(air.state), expected)


@pytest.mark.parametrize(("spacing", "scheme"), [(5.625, pde.Scheme()), (0.25, pde.Scheme()), (5.625, pde.ORIGINAL)])
def test_unphysical_states_give_finite_values_and_gradients(spacing, scheme):
    air = Atmosphere((40 + spacing * np.arange(6), spacing * np.arange(8)), (50, 500, 1000))
    noise = torch.randn(5, *air.state.shape[1:], generator=torch.Generator().manual_seed(0))
    state = noise * torch.tensor([0, 1e-20, 1, 1e2, 1e30]).view(-1, 1, 1, 1)
    state[3] += air.state[0]
    result = air.build_solver(scheme).float()(state.requires_grad_(), 6 * 3600)
    result.backward(noise)
    assert result.isfinite().all()
    assert state.grad.isfinite().all()


# ---- Fields and coordinates


@pytest.mark.parametrize("grid", ["hybrid", "poles"])
def test_result_is_independent_of_field_order_axis_direction_and_other_samples(grid):
    air = Atmosphere(grid).add_noise()
    expected = air.build_solver()(air.state, 1200)
    order = torch.randperm(len(air.fields), generator=torch.Generator().manual_seed(0))
    unsolved_fields = ["u10", "v10", "t10", "z10", "t2m", "vo850", "z850"]
    fields = [air.fields[index] for index in order] + unsolved_fields
    solver = pde.Solver(fields, air.grid[0][::-1], (air.grid[1][::-1] + 180) % 360 - 180).double()
    state = torch.cat([air.state[:, order], air.state[:, :7]], 1).flip(2, 3)
    result = solver(torch.cat([state, state * math.nan]), 1200)[:1]
    assert torch.equal(result[:, -7:], state[:, -7:])
    change_std = (expected - air.state).std((0, 2, 3), keepdim=True)
    assert ((result[:, order.argsort()].flip(2, 3) - expected) / change_std).abs().max() < 1e-3


@pytest.mark.parametrize("moist_levels", [(), (500,), (300, 600)])
def test_humidity_is_optional_on_each_level(moist_levels):
    air = Atmosphere().add_noise()
    air.q[:] = air.q[0] / 100
    channels = [index for index, field in enumerate(air.fields) if field[0] != "q" or int(field[1:]) in moist_levels]
    solver = pde.Solver([air.fields[index] for index in channels], *air.grid).double()
    expected = air.build_solver().tendency(air.state)[:, channels]
    torch.testing.assert_close(solver.tendency(air.state[:, channels]), expected, atol=1e-16, rtol=1e-6)


def test_periodicity_matches_the_data_module():
    generator = np.random.default_rng(0)
    for column_count in generator.integers(8, 1500, 20):
        for missing_columns in (0, 1):
            step = generator.choice([-360, 360]) / column_count
            longitudes = generator.uniform(-180, 180) + step * np.arange(column_count - missing_columns)
            is_periodic = pde.Coordinates(range(4), longitudes.astype(np.float32)).is_periodic
            assert is_periodic == data.is_periodic(longitudes) == (missing_columns == 0)


def compute_coupled_increment(convert=tuple, wrap_longitudes=False):
    """Return Coupling's increment for a seeded input, with each array of its config passed through `convert`."""
    longitudes = 173.0 + 2 * np.arange(12)
    arrays = dict(
        latitudes=30.0 + 2 * np.arange(12),
        longitudes=(longitudes + 180) % 360 - 180 if wrap_longitudes else longitudes,
        mean=np.array([55000.0, 250.0, 10.0, 0.0]),
        std=np.array([500.0, 3.0, 5.0, 5.0]),
    )
    converted = {name: convert(values) for name, values in arrays.items()}
    config = SimpleNamespace(fields=("z500", "t500", "u500", "v500"), coarsen=3, **converted)
    state = torch.randn(1, 4, 12, 12, generator=torch.Generator().manual_seed(0))
    return pde.Coupling(config, pde.Scheme()).compute_increment(state, 1200)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, xr.DataArray, torch.tensor])
def test_coupling_accepts_array_coordinates_and_statistics(convert):
    torch.testing.assert_close(compute_coupled_increment(convert), compute_coupled_increment(), atol=0, rtol=0)


def test_coupling_coarsens_across_the_date_line():
    torch.testing.assert_close(compute_coupled_increment(wrap_longitudes=True), compute_coupled_increment())


# ---- Precision and compilation


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_leaves_the_solver_in_float32(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    air = Atmosphere("poles").add_noise()
    solver = air.build_solver().float().to(device)
    state = air.state.float().to(device)
    result = solver(state, 1200)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(solver(state, 1200), result)
        assert solver(state.bfloat16(), 1200).dtype == torch.float32
    float64_change = (air.build_solver()(air.state, 1200) - air.state).float()
    error = (result - state).cpu() - float64_change
    assert (error.std((0, 2, 3)) < 1e-3 * float64_change.std((0, 2, 3))).all()


def test_solver_adds_nothing_to_checkpoints():
    assert not Atmosphere("poles").build_solver().state_dict()


def test_compiled_block_keeps_float32_gradients_under_autocast():
    air = Atmosphere("poles", (500, 1000)).add_noise()
    solver = air.build_solver().float()

    def compute_gradient():
        state = air.state.float().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            tendency = solver.tendency(state)
        return torch.autograd.grad(tendency.sum(), state)[0]

    expected = compute_gradient()
    with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
        registry.wrap_blocks(SimpleNamespace(BLOCKS=(pde.Solver.tendency,)), solver, True, False)
    assert (compute_gradient() - expected).norm() < 1e-5 * expected.norm()


def test_solver_compiles_to_one_graph():
    air = Atmosphere("poles", (500, 1000)).add_noise()
    solver = air.build_solver(pde.Scheme(stepper="euler"))
    state = air.state.clone().requires_grad_()
    assert torch.equal(torch.compile(solver, fullgraph=True, backend="eager")(state, 300), solver(state, 300))


def test_equations_run_on_the_meta_device():
    solver = Atmosphere("poles", (500, 1000)).build_solver().to("meta")
    assert solver.evaluate_equations(torch.empty(25 * 48, 5, 1, 2, device="meta").double()).is_meta


# ---- Invalid arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(fields=["z10", "t10", "u10", "v10"]), "z, t, u and v"),
        (dict(fields=["z500", "t500", "u500", "v500", "z500"]), "z500 twice"),
        (dict(latitudes=[0, 1, 2]), "at least 4"),
        (dict(longitudes=[]), "at least 4"),
        (dict(latitudes=[0, 1, 2, 4]), "latitudes must"),
        (dict(latitudes=[0, 40, 80, 120]), "latitudes must"),
        (dict(latitudes=[0, 0, 0, 0]), "latitudes must"),
        (dict(longitudes=[0, 1, 2, math.nan]), "longitudes must"),
        (dict(longitudes=[0, 90, 180, 270, 360]), "at most once"),
    ],
)
def test_invalid_fields_and_coordinates_are_rejected(arguments, message):
    valid_arguments = dict(fields=Atmosphere().fields, latitudes=range(4), longitudes=range(4))
    with pytest.raises(ValueError, match=message):
        pde.Solver(**valid_arguments | arguments)


@pytest.mark.parametrize(
    ("name", "value"), [("coriolis", "flat"), ("step_seconds", 0), ("adjustment_seconds", math.inf), ("viscosity", -1)]
)
def test_invalid_scheme_error_names_the_parameter_and_value(name, value):
    with pytest.raises(ValueError, match=f"{name} must .*got '?{value}"):
        pde.Scheme(**{name: value})


def test_negative_duration_is_rejected():
    with pytest.raises(ValueError, match="seconds must"):
        Atmosphere().integrate(-1)


def test_transposed_state_is_rejected():
    air = Atmosphere()
    with pytest.raises(ValueError, match="shape"):
        air.build_solver()(air.state.mT, 1)


def test_half_precision_solver_is_rejected():
    air = Atmosphere()
    with pytest.raises(ValueError, match="float32"):
        air.build_solver().half()(air.state, 1)


def test_header_example_runs_on_a_copied_file(tmp_path):
    shutil.copy(pde.__file__, tmp_path)
    example = textwrap.dedent(pde.__doc__.split("Example:")[1])
    result = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "-3." in result.stdout
