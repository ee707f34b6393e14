"""The solver's numerics and physics, against analytic solutions and real weather."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
from standard_atmosphere import (
    CP_DRY,
    EARTH_RADIUS,
    EARTH_ROTATION_RATE,
    GRIDS,
    LATENT_HEAT,
    R_DRY,
    Atmosphere,
    compute_rms,
    split_variables,
)

from benchmarks import solver_skill
from nanoweather import data, pde

LONG_STEPS = pde.Scheme(step_seconds=3600)  # a third of the steps on a coarse grid
EXPLICIT_CONTINUITY = pde.Scheme(viscosity=0, adjustment_seconds=1e-3)


# ---- WENO


def differentiate_periodic(values, positive_wind=True):
    """Return the WENO-5 derivative per cell of a periodic series."""
    differences = values - values.roll(1)
    shifts = (1, 0, -1, -2) if positive_wind else (-2, -1, 0, 1)
    face_offset = pde.Weno5().to(values.dtype)(torch.stack([differences.roll(shift) for shift in shifts]))
    if positive_wind:
        return differences + face_offset - face_offset.roll(1)
    return differences.roll(-1) + face_offset - face_offset.roll(-1)


def test_weno_matches_the_textbook_formulas_on_cell_values():
    cells = np.random.default_rng(0).normal(size=(5, 200))
    a, b, c, d, e = cells
    candidates = np.array([2 * a - 7 * b + 11 * c, -b + 5 * c + 2 * d, 2 * c + 5 * d - e]) / 6
    beta = 13 / 12 * np.array([a - 2 * b + c, b - 2 * c + d, c - 2 * d + e]) ** 2
    beta += 1 / 4 * np.array([a - 4 * b + 3 * c, b - d, 3 * c - 4 * d + e]) ** 2
    alpha = np.array([[0.1], [0.6], [0.3]]) * (1 + ((beta[0] - beta[2]) / beta) ** 2)
    expected = (alpha * candidates).sum(0) / alpha.sum(0)
    face_offset = pde.Weno5().double()(torch.tensor(cells).diff(dim=0))
    np.testing.assert_allclose(c + face_offset.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("positive_wind", [True, False])
def test_weno_is_fifth_order(positive_wind):
    errors = []
    for size in (64, 128, 256, 512):
        x = torch.arange(size).double() * math.tau / size
        derivative = differentiate_periodic(x.sin().exp(), positive_wind) * size / math.tau
        errors.append((derivative - x.cos() * x.sin().exp()).abs().max())
    orders = -np.diff(np.log2(errors))
    assert orders.min() > 4.8
    assert orders.max() < 5.4


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("amplitude", [1e-5, 1e5])
def test_weno_is_scale_invariant(scale, amplitude):
    noise = torch.randn(64, generator=torch.Generator().manual_seed(0))
    values = amplitude * (noise + 9 * (torch.arange(64) > 30))
    actual = differentiate_periodic(values * scale) / scale
    torch.testing.assert_close(actual, differentiate_periodic(values), atol=1e-5 * amplitude, rtol=1e-4)


# ---- Horizontal dynamics


@pytest.mark.parametrize("wind_speed", [50.0, -50.0])
def test_weno_advects_a_discontinuity_without_overshoot(wind_speed):
    air = Atmosphere((np.arange(-4, 5, 2.0), np.arange(0, 360, 2.0)), (500,))
    air.u += wind_speed
    air.q[..., 70:110] = 1e-5
    weno = air.integrate(43200, pde.Scheme(coriolis="constant")).q[0, 2] / 1e-5
    centered = air.integrate(43200, pde.Scheme(coriolis="constant", advection="centred")).q[0, 2] / 1e-5
    assert weno.min() > -1e-6
    assert weno.max() < 1.002
    assert centered.max() > 1.1
    displacement = (weno * torch.arange(180)).sum() / weno.sum() - 89.5
    assert displacement == pytest.approx(wind_speed * 43200 / (EARTH_RADIUS * math.radians(2)), abs=0.1)


@pytest.mark.parametrize("scheme", [pde.Scheme(), pde.ORIGINAL])
@pytest.mark.parametrize("grid", ["hybrid", "poles"])
def test_resting_atmosphere_is_exactly_steady(grid, scheme):
    air = Atmosphere(grid, (500, 850, 1000))
    state = air.state.float()
    assert torch.equal(air.build_solver(scheme).float()(state, 3600), state)


@pytest.mark.parametrize("grid", ["north", "south", "poles", "gaussian"])
def test_balanced_jet_is_steady(grid):
    air = Atmosphere(grid, (300, 500, 1000))
    peak_speed = 10 + 20 * (1e5 / air.p).log()  # the shear requires a thermal-wind gradient of t
    air.u += peak_speed * air.lat.cos()
    air.z -= (EARTH_RADIUS * EARTH_ROTATION_RATE * peak_speed + peak_speed**2 / 2) * air.lat.sin() ** 2
    air.t -= 20 * (EARTH_RADIUS * EARTH_ROTATION_RATE + peak_speed) * air.lat.sin() ** 2 / R_DRY
    change = air.build_solver()(air.state, 6 * 3600) - air.state
    if grid == "gaussian":
        change = change[:, :, 4:-4]  # the spacing across the poles is uneven
    change = split_variables(change)
    assert compute_rms(change.u) < 0.1
    assert compute_rms(change.v) < 0.1
    assert compute_rms(change.z) < 3
    assert compute_rms(change.t) < 0.02


@pytest.mark.parametrize("grid", ["north", "south"])
def test_inertial_oscillation_has_the_coriolis_frequency_and_sign(grid):
    air = Atmosphere(grid, (500, 1000))
    air.u += 1
    result = air.integrate(3600)
    angle = 2 * EARTH_ROTATION_RATE * math.sin(air.lat[8, 0]) * 3600
    np.testing.assert_allclose(result.u[:, 8, 10], math.cos(angle), atol=0.01)
    np.testing.assert_allclose(result.v[:, 8, 10], -math.sin(angle), atol=0.01)


@pytest.mark.parametrize("coriolis", ["sine", "beta", "constant"])
def test_coriolis_option_sets_the_coriolis_parameter(coriolis):
    air = Atmosphere("hybrid")
    air.v += 1e-3
    middle = air.lat.mean()
    sines = dict(sine=air.lat.sin(), beta=middle.sin() + middle.cos() * (air.lat - middle), constant=middle.sin())
    error = air.compute_tendency(pde.Scheme(coriolis=coriolis)).u / 1e-3 - 2 * EARTH_ROTATION_RATE * sines[coriolis]
    assert error[:, 2:-2, 2:-2].abs().max() < 1e-9


@pytest.mark.parametrize(("grid", "tilt_degrees"), [("poles", 0), ("poles", 90), ("gaussian", 90)])
def test_solid_body_rotation_returns_a_tracer_to_its_start(grid, tilt_degrees):
    air = Atmosphere(grid, (500,))
    tilt = math.radians(tilt_degrees)
    air.u += 80 * (air.lat.cos() * math.cos(tilt) + air.lat.sin() * air.lon.cos() * math.sin(tilt))
    air.v -= 80 * air.lon.sin() * math.sin(tilt)
    air.q += 1e-5 * torch.exp(4 * (air.lat.cos() * air.lon.sin() - 1))
    solver = air.build_solver(LONG_STEPS).float()
    full_tendency = solver.tendency
    tracer_mask = torch.tensor([0, 0, 1, 0, 0]).view(5, 1, 1)
    solver.tendency = lambda state: full_tendency(state) * tracer_mask
    half_period = math.pi * EARTH_RADIUS / 80
    halfway = solver(air.state.float(), half_period)
    assert compute_rms(split_variables(halfway).q - air.q) > compute_rms(air.q)
    assert compute_rms(split_variables(solver(halfway, half_period)).q - air.q) < 0.08 * compute_rms(air.q)


@pytest.mark.parametrize("advection", ["weno", "centred"])
def test_horizontal_terms_match_the_equations(advection):
    air = Atmosphere("south", (500,))
    lat = air.lat.expand(16, 20).clone().requires_grad_()
    lon = air.lon.expand(16, 20).clone().requires_grad_()
    u = 20 + 10 * (3 * lon + 2 * lat).sin()
    v = 15 * (4 * lon - lat).cos()
    z = 5e4 + 2e3 * (2 * lon + 3 * lat).sin()
    q = 1e-5 * (2 + (3 * lon - 2 * lat).cos())
    air.state[0, [0, 2, 3, 4]] = torch.stack([z, q, u, v]).detach()

    def compute_gradient(field):
        by_longitude, by_latitude = torch.autograd.grad(field.sum(), (lon, lat), retain_graph=True)
        return by_longitude / (EARTH_RADIUS * lat.cos()), by_latitude / EARTH_RADIUS

    def compute_advection(field):
        by_x, by_y = compute_gradient(field)
        return -u * by_x - v * by_y

    f = 2 * EARTH_ROTATION_RATE * lat.sin() + u * lat.tan() / EARTH_RADIUS
    dz_dx, dz_dy = compute_gradient(z)
    equations = dict(
        q=compute_advection(q), u=compute_advection(u) + f * v - dz_dx, v=compute_advection(v) - f * u - dz_dy
    )
    tendency = air.compute_tendency(replace(EXPLICIT_CONTINUITY, advection=advection))
    for variable, expected in equations.items():
        error = getattr(tendency, variable)[0] - expected.detach()
        assert compute_rms(error[3:-3, 3:-3]) < 1e-4 * compute_rms(expected.detach()), variable


@pytest.mark.parametrize("scheme", [pde.Scheme(), pde.ORIGINAL])
def test_gradient_of_a_linear_field_is_exact_at_open_edges(scheme):
    grid = pde.Grid(*GRIDS["north"], scheme)
    z = 3 * torch.arange(20.0) + 2 * torch.arange(16.0)[:, None]
    dz_dx, dz_dy = grid.compute_gradient(z.view(-1, 1, 1, 1)).view(16, 20, 2).unbind(-1)
    spacing = EARTH_RADIUS * math.radians(2)
    np.testing.assert_allclose(dz_dx * spacing * Atmosphere("north").lat.cos(), 3, rtol=1e-5)
    np.testing.assert_allclose(dz_dy * spacing, 2, rtol=1e-5)


def test_viscosity_damps_at_the_rate_of_the_laplacian():
    decay = 1e4 * (2 / (EARTH_RADIUS * math.radians(1.40625))) ** 2 * 3600
    decibels = solver_skill.measure_damping(wind_speed=0, wavelength_cells=2)
    assert decibels == pytest.approx(20 / math.log(10) * decay, rel=0.02)


# ---- Continuity and hydrostatic balance


def measure_hydrostatic_error(air, tendency):
    """Return the relative error of the hypsometric equation between the tendencies of z and t."""
    thickness_tendency = R_DRY * (tendency.t[:-1] + tendency.t[1:]) / 2 * air.p.log().diff(dim=0)
    return compute_rms(-tendency.z.diff(dim=0) - thickness_tendency) / compute_rms(thickness_tendency)


def test_upper_convergence_causes_subsidence_warming_and_drying():
    air = Atmosphere((np.arange(-8, 9, 2.0), np.arange(-8, 9, 2.0)), pde.STANDARD_LEVELS)
    air.u -= 1e-5 * EARTH_RADIUS * air.lon * torch.cos(math.pi * air.p / 1e5)
    air.q += 1e-10 * air.p * (air.p > 2e4)
    tendency = air.compute_tendency(EXPLICIT_CONTINUITY)
    omega = 1e-5 * (1e5 / math.pi * torch.sin(math.pi * air.p / 1e5) - 3300)[6:10, 0, 0]  # the top is near 33 hPa
    stability = ((R_DRY / CP_DRY - 0.1903) * air.t / air.p)[6:10, 4, 4]
    np.testing.assert_allclose(tendency.t[6:10, 4, 4], stability * omega, rtol=0.05)
    np.testing.assert_allclose(tendency.q[6:10, 4, 4], -1e-10 * omega, rtol=0.05)


@pytest.mark.parametrize(("omega", "expected_derivative"), [(0.1, 1 / 1e4), (-0.1, 3 / 1e4)])
def test_vertical_advection_is_upwind(omega, expected_derivative):
    pressure = torch.tensor([4e4, 5e4, 6e4]).double()
    advection = pde.VerticalAdvection(pressure, standard_stability=torch.ones(3), step_seconds=1200)
    values = torch.tensor([0.0, 1.0, 4.0]).view(1, 1, 1, 3)
    tendency = advection(values, torch.full_like(values, 250), adiabatic_heating=torch.full_like(values, omega))
    assert tendency[0, 0, 0, 1].item() == pytest.approx(-omega * expected_derivative)


def test_balanced_wave_moves_at_the_rossby_phase_speed():
    air = Atmosphere((np.linspace(-90, 90, 37), np.arange(72) * 5.0), pde.STANDARD_LEVELS)
    # The stream function is a cos^6 sin cos(6 lon), of total wavenumber 7, and z is in Haurwitz's balance with it.
    sin = air.lat.sin()
    cos = air.lat.cos()
    phase = 6 * air.lon
    air.u += cos**5 * (6 * sin**2 - cos**2) * phase.cos()
    air.v -= 6 * cos**5 * sin * phase.sin()
    air.z += 2 * EARTH_ROTATION_RATE * EARTH_RADIUS * cos**6 * (50 - 49 * cos**2) / 56 * phase.cos()
    before = torch.fft.rfft(air.v[7, 23])[6]
    after = torch.fft.rfft(air.integrate(6 * 3600, LONG_STEPS).v[7, 23])[6]
    assert (after / before).angle() == pytest.approx(6 * 2 * EARTH_ROTATION_RATE / 56 * 6 * 3600, rel=0.15)
    assert (after / before).abs() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("scheme", [pde.Scheme(), EXPLICIT_CONTINUITY])
def test_warm_advection_increases_thickness_hydrostatically(scheme):
    air = Atmosphere()
    air.u += 10
    air.t -= 30 * air.lon
    tendency = air.compute_tendency(scheme)
    assert (tendency.t.mean(0)[4:-4, 4:-4] > 0).all()
    assert measure_hydrostatic_error(air, tendency) < 1e-4


def test_random_level_sets_keep_hydrostatic_balance():
    generator = np.random.default_rng(0)
    era5_levels = [1, 2, 3, 5, 7, 10, 20, 30, 50, 70, *range(100, 250, 25), *range(250, 750, 50), *range(750, 1001, 25)]
    for level_count in (2, 2, 3, 5, 8, 13, 20, 37):
        levels = sorted(generator.choice(era5_levels, level_count, replace=False).tolist())
        air = Atmosphere("hybrid", levels).add_noise()
        air.fields = [f"{field}hPa" for field in air.fields]
        air.q.zero_()
        air.t.clamp_(min=180)
        assert 0 < measure_hydrostatic_error(air, air.compute_tendency()) < 1e-3, levels


# ---- Condensation and friction


def test_condensation_saturates_and_conserves_moist_enthalpy():
    air = Atmosphere((np.arange(-60, 61, 30.0), np.arange(0, 360, 45.0)), (500, 700, 850))

    def compute_saturation_humidity(t):  # by Bolton's formula, where the solver uses Tetens's
        vapor_pressure = 611.2 * torch.exp(17.67 * (t - 273.15) / (t - 29.65))
        return 0.622 * vapor_pressure / (air.p - 0.378 * vapor_pressure)

    air.q += torch.tensor([0.9, 1.3, 1.1]).view(3, 1, 1) * compute_saturation_humidity(air.t)
    dz, dt, dq, _, _ = (values[:, 2, 0] for values in air.compute_tendency())
    assert dq[0] == 0
    assert (dq[1:] < 0).all()
    assert dz[0] > dz[1] > dz[2] > 0
    np.testing.assert_allclose(CP_DRY * dt, -LATENT_HEAT * dq, rtol=1e-6)

    result = air.integrate(3 * 3600)
    np.testing.assert_allclose((result.q / compute_saturation_humidity(result.t))[:, 2, 0], [0.9, 1, 1], atol=0.01)
    initial_enthalpy = CP_DRY * air.t + LATENT_HEAT * air.q
    final_enthalpy = CP_DRY * result.t + LATENT_HEAT * result.q
    np.testing.assert_allclose(final_enthalpy[:, 2], initial_enthalpy[:, 2], rtol=2e-5)


def test_friction_balances_cross_isobar_flow_only_at_the_surface():
    air = Atmosphere(levels=(500, 1000))
    air.z -= 1.5e-3 * EARTH_RADIUS * air.lat
    air.u += 8
    air.v += 4
    with_friction = air.compute_tendency(pde.Scheme(drag=True)).v[:, 8, 10]
    without_friction = air.compute_tendency(pde.Scheme(drag=False)).v[:, 8, 10]
    assert (with_friction[0] / without_friction[0] - 1).abs() < 0.02
    assert with_friction[1].abs() < 0.02 * without_friction[1].abs()


# ---- Time steps


def test_time_steps_are_third_order_and_need_not_divide_the_lead():
    air = Atmosphere("hybrid")
    air.u += 10 * air.lon.sin()
    coarse, fine, exact = (air.integrate(7000, pde.Scheme(step_seconds=step)).v for step in (2400, 1200, 200))
    assert 7 < compute_rms(coarse - exact) / compute_rms(fine - exact) < 10
    assert compute_rms(air.integrate(20).v) == pytest.approx(2 * compute_rms(air.integrate(10).v), rel=1e-3)


@pytest.mark.parametrize(
    ("spacing", "scheme", "expected_calls"),
    [(5.625, pde.Scheme(), 9), (1.40625, pde.Scheme(), 9), (0.25, pde.Scheme(), 36), (5.625, pde.ORIGINAL, 12)],
)
def test_grid_spacing_sets_the_number_of_tendency_calls(spacing, scheme, expected_calls):
    air = Atmosphere((spacing * np.arange(-2, 2), spacing * np.arange(8))).add_noise()
    solver = air.build_solver(scheme)
    calls = []

    def return_zero_tendency(state):
        calls.append(state)
        return torch.zeros_like(state)

    solver.tendency = return_zero_tendency
    assert torch.equal(solver(air.state, 3600), air.state)
    assert len(calls) == expected_calls


# ---- Real weather


@pytest.mark.parametrize(
    ("path", "lead", "max_errors"),
    [
        ("global-hourly/upper-air.nc", 1, dict(z=0.95, t=0.9, q=0.94, u=0.8, v=0.72)),
        ("atlantic-grib/data_fc.grib", 6, dict(z=0.7, t=0.9, q=0.85, u=0.8, v=0.6)),
    ],
)
def test_solver_beats_persistence_on_real_weather(real_data_directory, run_command, tmp_path, path, lead, max_errors):
    run_command("prepare", real_data_directory / path, "--fields", "z,t,q,u,v", "--out", tmp_path / "store")
    store = data.Store(tmp_path / "store")
    solver = pde.Solver(store.fields, store.latitudes, store.longitudes)
    errors = solver_skill.compute_relative_errors(store, solver, [lead], start_count=3)[lead]
    for variable, max_error in max_errors.items():
        assert errors[variable] < max_error, variable


@pytest.mark.parametrize("path", ["snapshot/era5_tl31_19590102T00.nc", "global-hourly/upper-air.nc"])
def test_global_24_hour_forecast_stays_in_physical_ranges(real_data_directory, path):
    with xr.open_dataset(real_data_directory / path) as dataset:
        if "snapshot" in path:
            source = dataset.sel(level=list(pde.STANDARD_LEVELS))
            names = ["geopotential", "temperature", "specific_humidity", "u_component_of_wind", "v_component_of_wind"]
        else:
            source = dataset.isel(time=0, latitude=slice(None, None, 3), longitude=slice(None, None, 3))
            names = ["geopotential", "air_temperature", "specific_humidity", "eastward_wind", "northward_wind"]
        values = source[names].to_dataarray().transpose(..., "level", "latitude", "longitude").values
    state = torch.tensor(values).float().flatten(0, 1)[None]
    fields = [f"{variable}{level}" for variable in "ztquv" for level in source.level.values]
    start = split_variables(state)
    end = split_variables(pde.Solver(fields, source.latitude, source.longitude)(state, 86400))
    assert (end.z - start.z).abs().max() < 6000
    assert end.t.min() > 180
    assert end.t.max() < 315
    assert end.q.min() > -1e-9
    assert end.q.max() < 1.2 * start.q.max()
    end_wind = torch.stack([end.u, end.v])
    assert end_wind.abs().max() < 120
    assert 0.8 < compute_rms(end_wind) / compute_rms(torch.stack([start.u, start.v])) < 1.05
