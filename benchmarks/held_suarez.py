"""Simulate an atmosphere with a model independent of pde.py, and write it as NetCDF for prepare.py.

    pip install dinosaur
    python benchmarks/held_suarez.py simulated

The dinosaur spectral core runs the climate of Held and Suarez (1994) at T42 with 16 layers, on a flat planet without
seasons. Moisture is a passive tracer: it evaporates from the surface and rains out, and releases no heat.

    global.nc    69 fields every 6 h, averaged to 32 x 64 points. The 2 m and 10 m fields are the lowest layer's
    box.nc       65 fields every hour on 16 x 32 of the core's own points: 24 to 66 N, over 90 degrees of longitude
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from dinosaur import (
    coordinate_systems,
    held_suarez,
    primitive_equations,
    primitive_equations_states,
    scales,
    sigma_coordinates,
    spherical_harmonic,
    time_integration,
    vertical_interpolation,
)
from tqdm import trange

LEVELS = np.array([50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000])  # hPa
UNITS = dict(z="m2 s-2", t="K", q="kg kg-1", u="m s-1", v="m s-1", t2m="K", u10="m s-1", v10="m s-1", msl="Pa")
BOX = (slice(0, 32), slice(40, 56))  # columns and rows
STEPS_PER_HOUR = 2


class Climate:
    """The simulation. Its states are spectral and nondimensional. On the grid, fields are [layers, columns, rows]."""

    def __init__(self) -> None:
        self.grid = spherical_harmonic.Grid.T42(spherical_harmonics_impl=spherical_harmonic.FastSphericalHarmonics)
        layers = sigma_coordinates.SigmaCoordinates.equidistant(16)
        self.coords = coords = coordinate_systems.CoordinateSystem(self.grid, layers)
        self.specs = specs = primitive_equations.PrimitiveEquationsSpecs.from_si()
        self.sigma = layers.centers[:, None, None]
        make_resting_state, auxiliary_data = primitive_equations_states.isothermal_rest_atmosphere(
            coords, specs, p1=5e3 * scales.units.pascal
        )
        self.reference_temperature = auxiliary_data["ref_temperatures"]
        self.initial_state = make_resting_state(jax.random.PRNGKey(0))
        self.initial_state.tracers = dict(q=jnp.zeros_like(self.initial_state.vorticity))
        forcing = held_suarez.HeldSuarezForcingSigma(coords, specs, self.reference_temperature)
        radiative = forcing.equilibrium_temperature(forcing.p0) - self.reference_temperature[:, None, None]
        # Half the equilibrium's meridional gradient gives a short, stable spin-up.
        radiative = (radiative + radiative.mean(2, keepdims=True)) / 2
        self.initial_state.temperature_variation = self.grid.to_modal(radiative)

        def compute_forcing(state: Any) -> Any:
            tendency = forcing.explicit_terms(state)
            tendency.tracers = dict(q=jnp.zeros_like(state.vorticity))
            return tendency

        orography = np.zeros(self.grid.modal_shape)
        dt = 3600 / STEPS_PER_HOUR / self.get_unit_scale("s")
        core = primitive_equations.PrimitiveEquationsSigma(self.reference_temperature, orography, coords, specs)
        equations = time_integration.compose_equations(
            [core, time_integration.ExplicitODE.from_functions(compute_forcing)]
        )
        damping = time_integration.horizontal_diffusion_step_filter(
            self.grid, dt, 8640 / self.get_unit_scale("s"), order=4
        )
        step = time_integration.step_with_filters(time_integration.imex_rk_sil3(equations, dt), [damping])
        advance_dynamics = time_integration.repeated(step, STEPS_PER_HOUR)
        self.advance_one_hour: Callable[[Any], Any] = jax.jit(
            lambda state: self.update_humidity(advance_dynamics(state))
        )

    def get_unit_scale(self, name: str) -> float:
        """Return the nondimensional value 1 in the SI unit `name`."""
        return float(self.specs.dimensionalize(1.0, scales.units(name).units).magnitude)

    def compute_thermodynamics(self, state: Any) -> tuple[Any, Any, Any]:
        """Return temperature, humidity and surface pressure on the grid, in SI units."""
        t = (
            self.reference_temperature[:, None, None] + self.grid.to_nodal(state.temperature_variation)
        ) * self.get_unit_scale("K")
        surface_pressure = jnp.exp(self.grid.to_nodal(state.log_surface_pressure)) * self.get_unit_scale("Pa")
        return t, self.grid.to_nodal(state.tracers["q"]), surface_pressure

    def update_humidity(self, state: Any) -> Any:
        """Relax to 80% humidity in a day at the ground and to 30% in 20 days aloft; rain out any excess in 2 hours."""
        t, q, surface_pressure = self.compute_thermodynamics(state)
        saturated = 0.622 * 611.2 * jnp.exp(17.67 * (t - 273.15) / (t - 29.65)) / (self.sigma * surface_pressure)
        supply = jnp.where(self.sigma > 0.9, (0.8 * saturated - q) / 24, (0.3 * saturated - q) / 480)
        change = supply - (q - q.clip(0, saturated)) / 2
        state.tracers = dict(q=state.tracers["q"] + self.grid.to_modal(change))
        return state

    def compute_fields(self, state: Any, columns: slice = slice(None), rows: slice = slice(None)) -> dict[str, Any]:
        """Return the 69 fields, interpolated and extrapolated from the layers linearly in log pressure."""
        t, q, surface_pressure = self.compute_thermodynamics(state)
        winds = spherical_harmonic.vor_div_to_uv_nodal(self.grid, state.vorticity, state.divergence)
        u, v = (wind * self.get_unit_scale("m/s") for wind in winds)
        r_dry = self.specs.R * self.get_unit_scale("J/kg/K")
        z = primitive_equations.get_geopotential_diff_sigma(t, self.coords.vertical, r_dry)
        upper = {name: x[:, columns, rows] for name, x in dict(z=z, t=t, q=q, u=u, v=v).items()}
        surface_pressure = surface_pressure[0, columns, rows]
        interpolate = vertical_interpolation.vectorize_vertical_interpolation(
            vertical_interpolation.linear_interp_with_linear_extrap
        )
        target_log_sigma = jnp.log(100 * LEVELS[:, None, None] / surface_pressure)
        levels = {name: interpolate(target_log_sigma, np.log(self.sigma.ravel()), x) for name, x in upper.items()}
        lowest = dict(t2m=upper["t"][-1], u10=upper["u"][-1], v10=upper["v"][-1], msl=surface_pressure)
        return levels | dict(q=levels["q"].clip(0)) | lowest


def build_dataset(
    states: list[dict[str, Any]], step_hours: int, longitudes: np.ndarray, latitudes: np.ndarray
) -> xr.Dataset:
    """Stack `states` along a time axis that starts in 2001."""
    times = np.datetime64("2001-01-01T00", "ns") + np.arange(len(states)) * np.timedelta64(step_hours, "h")
    coords = dict(time=times, level=("level", LEVELS, dict(units="hPa")), longitude=longitudes, latitude=latitudes)
    variables = {}
    for name, values in states[0].items():
        spatial_dimensions = ["level", "longitude", "latitude"][-values.ndim :]
        variables[name] = (["time", *spatial_dimensions], np.stack([state[name] for state in states]))
    result = xr.Dataset(variables, coords, dict(title="Simulated: the Held-Suarez climate of the dinosaur core"))
    for name in variables:
        result[name].attrs["units"] = UNITS[name]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, metavar="DIRECTORY")
    parser.add_argument("--spin-up", type=int, default=80, metavar="DAYS")
    parser.add_argument("--days", type=int, default=200)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    climate = Climate()

    @jax.jit
    def sample_box(state: Any) -> dict[str, Any]:
        return {name: x for name, x in climate.compute_fields(state, *BOX).items() if x.ndim == 3}

    @jax.jit
    def sample_globe(state: Any) -> dict[str, Any]:
        return {
            name: x.reshape(*x.shape[:-2], 64, 2, 32, 2).mean((-3, -1))
            for name, x in climate.compute_fields(state).items()
        }

    state = climate.initial_state
    box_states = []
    global_states = []
    for hour in trange(-24 * args.spin_up, 24 * args.days, unit="h", mininterval=5):
        if hour >= 0:
            box_states.append(jax.device_get(sample_box(state)))
        if hour >= 0 and hour % 6 == 0:
            global_states.append(jax.device_get(sample_globe(state)))
        state = jax.block_until_ready(climate.advance_one_hour(state))
    lon = np.degrees(climate.grid.nodal_axes[0])
    lat = np.degrees(np.arcsin(climate.grid.nodal_axes[1]))
    build_dataset(box_states, 1, lon[BOX[0]], lat[BOX[1]]).to_netcdf(args.out / "box.nc")
    build_dataset(global_states, 6, lon.reshape(-1, 2).mean(1), lat.reshape(-1, 2).mean(1)).to_netcdf(
        args.out / "global.nc"
    )


if __name__ == "__main__":
    main()
