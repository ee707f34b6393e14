"""The hydrostatic primitive equations on pressure levels, with WENO-5. Copy this file alone; it needs only torch.

Paper: "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting: A Case Study over the South
Pacific", section 4.2. The paper does not print the equations, so their numbers are this file's. In SI units:

    (1)  dV/dt = -V.grad V - omega dV/dp - (f + u tan(lat) / a) k x V - grad z + F + nu lap V
    (2)  dT/dt = -V.grad T + S omega + Lv C / cp,     S = R T / (cp p) - dT/dp, at least the standard atmosphere's
    (3)  dq/dt = -V.grad q - omega dq/dp - C
    (4)  d omega/dp = -div V,                         and no air passes through the ground
    (5)  dz/dp = -R T / p,                            R gas constant, cp specific heat, Lv latent heat

V = (u, v) is the horizontal wind, omega the vertical velocity dp/dt, z the geopotential, T the temperature (t in field
names), q the specific humidity, f the Coriolis parameter, a the Earth's radius, k the vertical unit vector, F friction
below 700 hPa, nu the eddy viscosity, S the static stability and C the condensation rate.

`Solver.evaluate_equations` holds the right-hand sides; start reading there.

- Horizontal advection is upwind WENO-5, and time steps are third-order Runge-Kutta.
- Eqs. 4 and 5 are solved implicitly (`Adjustment`), because the divergence of gridded winds is mostly noise, and its
  gravity waves travel at 300 m/s.
- The grid sets the geometry and the time step. It is regional, with fixed edges, or global, with poles.
- The solver is differentiable, treats samples independently, and never synchronizes with the device.

Axes: B batch, M fields, P = H x W grid points, K variables (z, u, v, t, q, or a part of them), L levels (top first),
N vertical modes, D differences between adjacent points, 2 directions (east, north). Internally P comes first, so that
indexing by a stencil copies contiguous memory.

Example:
    import torch
    from pde import Solver

    solver = Solver(["z500", "t500", "u500", "v500"], latitudes=range(30, 62, 2), longitudes=range(0, 64, 2))
    state = torch.tensor([55000.0, 250.0, 10.0, 0.0]).view(1, 4, 1, 1).repeat(1, 1, 16, 32)
    print(solver(state, seconds=3600)[0, 2:, 8, 16])  # the Coriolis force turns an unbalanced west wind to the right
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EARTH_RADIUS = 6.371229e6  # a, m
EARTH_ROTATION_RATE = 7.292115e-5  # 1/s
R_DRY = 287.06  # gas constant of dry air, J/kg/K
CP_DRY = 1004.7  # specific heat of dry air at constant pressure, J/kg/K
LATENT_HEAT = 2.501e6  # of vaporization, J/kg
SEA_LEVEL_PRESSURE = 101325.0  # of the standard atmosphere, Pa
SEA_LEVEL_TEMPERATURE = 288.15  # of the standard atmosphere, K
STANDARD_LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa

MAX_WIND_SPEED = 120.0  # m/s: the time step satisfies the CFL condition at this speed
MAX_COURANT_NUMBER = {"rk3": 1.4, "euler": 0.35}  # cells per step. WENO-5 with RK3 is stable up to 1.43
MAX_GRADIENT = 1e16
# The equations see the state clamped to these ranges, and a state within them stays within them. So q stays
# non-negative, and the output of an untrained network stays finite.
BOUNDS = {"z": (-2e4, 6e5), "u": (-200.0, 200.0), "v": (-200.0, 200.0), "t": (120.0, 400.0), "q": (0.0, 0.1)}
POLE_PARITY = (1.0, -1.0, -1.0, 1.0, 1.0)  # of z, u, v, t, q: east and north reverse across a pole
# Centered derivatives as weights of the six differences around a point, in sixtieths.
CENTERED_WEIGHTS = {"weno": (1, -8, 37, 37, -8, 1), "centred": (0, -5, 35, 35, -5, 0)}  # sixth and fourth order


@dataclass(frozen=True)
class Scheme:
    """The numerical options. The defaults follow section 4.2, except that f is the exact sine, and that grad z and
    lap V use centered differences. Runge-Kutta steps, friction and `Adjustment` are additions."""

    advection: str = "weno"  # or "centred": fourth-order differences
    stepper: str = "rk3"  # or "euler"
    step_seconds: float = 1200.0  # the longest time step; a fine grid takes shorter ones
    coriolis: str = "sine"  # or "beta" or "constant", both taken at the middle latitude of the grid
    viscosity: float = 1e4  # nu, m^2/s
    drag: bool = True  # whether eq. 1 has F
    adjustment_seconds: float = 10800.0  # tau: gravity waves with shorter periods are slowed and damped

    def __post_init__(self) -> None:
        choices = dict(advection=("weno", "centred"), stepper=("rk3", "euler"), coriolis=("sine", "beta", "constant"))
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {getattr(self, name)!r}")
        if not self.step_seconds > 0:
            raise ValueError(f"step_seconds must be positive, got {self.step_seconds}")
        if not 0 < self.adjustment_seconds < math.inf:
            raise ValueError(f"adjustment_seconds must be positive and finite, got {self.adjustment_seconds}")
        if not 0 <= self.viscosity < math.inf:
            raise ValueError(f"viscosity must be finite and >= 0, got {self.viscosity}")


# WeatherGFT's numerics, which section 4.2 replaces. Friction and `Adjustment` stay enabled.
ORIGINAL = Scheme(advection="centred", stepper="euler", step_seconds=300.0, coriolis="constant", viscosity=0.0)


def make_buffer(values: Tensor) -> Tensor:
    """Return a constant that moves with its module and stays out of checkpoints. Floats become float32."""
    return nn.Buffer((values.float() if values.is_floating_point() else values).contiguous(), persistent=False)


def to_float64(values: Iterable[SupportsFloat]) -> Tensor:
    """Convert a sequence, a NumPy array or an xarray coordinate to a vector."""
    return torch.tensor([float(value) for value in values], dtype=torch.float64)


# ---- Horizontal discretization


class Weno5(nn.Module):
    """Reconstructs psi[i + 1/2] - psi[i], the value on the downwind face of cell i relative to the cell's own.

    Each of three parabolas passes through three of the cells psi[i - 2], ..., psi[i + 2], and gives a candidate value.
    The smoothness indicators are Jiang and Shu's (1996), and the weights are WENO-Z's (Borges et al., 2008).
    """

    def __init__(self) -> None:
        super().__init__()
        # One row for each parabola, as coefficients of the four differences between the five cells.
        self.candidates = make_buffer(torch.tensor([[-2, 5, 0, 0], [0, 1, 2, 0], [0, 0, 4, -1]]) / 6)
        self.first_derivatives = make_buffer(torch.tensor([[-1, 3, 0, 0], [0, 1, 1, 0], [0, 0, 3, -1]]) / 2)
        self.second_derivatives = make_buffer(torch.tensor([[-1.0, 1, 0, 0], [0, -1, 1, 0], [0, 0, -1, 1]]))
        self.linear_weights = make_buffer(torch.tensor([[0.1], [0.6], [0.3]]))  # fifth order on smooth data

    def forward(self, differences: Tensor) -> Tensor:  # [4, ...], upwind first -> [...]
        d = differences.flatten(1)
        # The smoothness indicator beta [3, points] is large where a parabola spans a discontinuity.
        beta = 13 / 12 * (self.second_derivatives @ d).square() + (self.first_derivatives @ d).square()
        beta0, _, beta2 = beta.unbind()
        tau5 = (beta0 - beta2).abs()
        epsilon = 1e-6 * tau5 + 2.5e-31  # relative, so that q near 1e-5 gets the same weights as u near 10
        alpha = self.linear_weights * (1 + (tau5 / (beta + epsilon)).square())
        omega = alpha * alpha.sum(0).reciprocal()  # WENO's nonlinear weights, not the vertical velocity
        return (omega * (self.candidates @ d)).sum(0).view(differences.shape[1:])


def unwrap_longitudes(longitudes: Tensor) -> Tensor:
    """Remove jumps of 360 degrees: 170, 180, -170 becomes 170, 180, 190."""
    steps = (longitudes.diff() + 180) % 360 - 180
    return torch.cat([longitudes[:1], longitudes[:1] + steps.cumsum(0)])


class Coordinates:
    """Validated coordinates in radians, and what lies beyond each edge. Either axis may ascend or descend."""

    def __init__(self, latitudes: Iterable[SupportsFloat], longitudes: Iterable[SupportsFloat]) -> None:
        lat = to_float64(latitudes)
        lon = unwrap_longitudes(to_float64(longitudes))
        self.shape = (len(lat), len(lon))
        if min(self.shape) < 4:
            raise ValueError(f"the solver needs at least 4 latitudes and 4 longitudes, got {len(lat)} and {len(lon)}")
        lat_step = float(lat[-1] - lat[0]) / (len(lat) - 1)
        lon_step = float(lon[-1] - lon[0]) / (len(lon) - 1)
        lon_extent = len(lon) * abs(lon_step)
        if not ((lon.diff() / lon_step - 1).abs().max() < 0.01 and lon_extent - 360 < abs(lon_step) / 2):
            raise ValueError(
                f"longitudes must be evenly spaced degrees that circle the globe at most once, got {len(lon)} values "
                f"with steps from {lon.diff().min():g} to {lon.diff().max():g}"
            )
        if not ((lat.diff() / lat_step - 1).abs().max() < 0.1 and lat.abs().max() < 90.00006):
            raise ValueError(
                f"latitudes must be evenly spaced or Gaussian degrees between -90 and 90, got {lat[0]:g} to "
                f"{lat[-1]:g} with steps from {lat.diff().min():g} to {lat.diff().max():g}"
            )

        self.latitudes = lat.deg2rad()
        self.cos_latitudes = self.latitudes.cos().clamp_min(1e-6)
        self.longitude_step = math.radians(lon_step)
        self.is_periodic = abs(lon_extent - 360) < abs(lon_step) / 2
        rows_to_pole = (90 - lat.abs()) / abs(lat_step)
        self.is_pole = rows_to_pole < 0.1  # [H]
        # Stencils continue across a closed edge: around the globe, or over a pole. Every other edge is open.
        self.closed_columns = [self.is_periodic, self.is_periodic]  # first, last
        self.closed_rows = [self.is_periodic and bool(rows_to_pole[row] < 0.9) for row in (0, -1)]


def pair_adjacent_points(padded_points: Tensor, closed_edges: Sequence[bool]) -> Tensor:
    """Return the two point indices [2, (n + 5) m] of each difference along axis 0 of `padded_points` [n + 6, m].

    Beyond an open edge the last difference repeats, which extrapolates a field linearly.
    """
    difference_count = len(padded_points) - 1
    first = 0 if closed_edges[0] else 3
    last = difference_count - 1 if closed_edges[1] else difference_count - 4
    start = torch.arange(difference_count).clamp(first, last)
    return torch.stack([padded_points[start], padded_points[start + 1]]).flatten(1)


class Stencils(nn.Module):
    """Finite differences per grid cell. Index tables hold all the logic of edges and poles.

    Every stencil is written on the differences between adjacent points, which keeps float32 accurate for z near 1e5.
    """

    def __init__(self, coordinates: Coordinates, scheme: Scheme) -> None:
        super().__init__()
        H, W = coordinates.shape
        self.crosses_pole = any(coordinates.closed_rows)
        self.pole_parity = make_buffer(torch.tensor(POLE_PARITY).view(5, 1, 1))
        self.centered_weights = make_buffer(torch.tensor(CENTERED_WEIGHTS[scheme.advection]) / 60)
        self.weno = Weno5()
        # First-order upwind and fourth-order centered derivatives, as weights of WENO's four differences.
        self.linear_derivatives = make_buffer(torch.tensor([[0, 12, 0, 0], [-1, 7, 7, -1]]) / 12)

        # Pad each axis with three points. Across a pole lie those 180 degrees away, indexed from P to mark the parity.
        points = torch.arange(H * W).view(H, W)
        across_pole = points.roll(W // 2, 1)[~coordinates.is_pole] + H * W  # half a cell off if W is odd
        padded_east = torch.cat([points[:, -3:], points, points[:, :3]], 1).T  # [W + 6, H]
        padded_north = torch.cat([across_pole[:3].flip(0), points, across_pole[-3:].flip(0)])  # [H + 6, W]
        east_pairs = pair_adjacent_points(padded_east, coordinates.closed_columns)
        north_pairs = pair_adjacent_points(padded_north, coordinates.closed_rows)
        self.point_pairs = make_buffer(torch.cat([east_pairs, north_pairs], 1))  # [2, D]

        # The indices into D of the six differences around each point, in each direction.
        east_differences = torch.arange((W + 5) * H).view(W + 5, H).T
        north_differences = torch.arange((H + 5) * W).view(H + 5, W) + east_differences.numel()
        windows = torch.stack([east_differences.unfold(1, 6, 1), north_differences.unfold(0, 6, 1)], 2)
        self.windows = make_buffer(windows.flatten(0, 1).movedim(-1, 0))  # [6, P, 2]
        self.divergence_windows = make_buffer(2 * self.windows + torch.arange(2))  # into D x 2: u east, v north

        self.positive_upwind = make_buffer(self.build_upwind_table(self.windows, self.point_pairs[0]))
        self.negative_upwind = make_buffer(self.build_upwind_table(self.windows.flip(0), self.point_pairs[1]))

    @staticmethod
    def build_upwind_table(windows: Tensor, upwind_points: Tensor) -> Tensor:
        """Return [5, P x 2, 1, 1, 1]: WENO's four indices into D, then the upwind neighbor's index into P x 2.

        `windows` [6, P, 2] are ordered upwind first, and `upwind_points` [D] is the upwind end of each difference.
        """
        point_count = windows.shape[1]
        neighbors = upwind_points[windows[2]]  # [P, 2]
        # Across a pole, use the point itself: the derivative becomes first order.
        neighbors = torch.where(neighbors < point_count, neighbors, torch.arange(point_count)[:, None])
        return torch.cat([windows[1:5], 2 * neighbors[None] + torch.arange(2)]).view(5, -1, 1, 1, 1)

    def compute_differences(self, x: Tensor, variables: slice) -> Tensor:  # [P, K, B, L] -> [D, K, B, L]
        """Subtract adjacent points. `variables` says which of z, u, v, t, q are in `x`."""
        if self.crosses_pole:
            x = torch.cat([x, x * self.pole_parity[variables]])
        return x.index_select(0, self.point_pairs[1]) - x.index_select(0, self.point_pairs[0])

    def differentiate_centered(self, differences: Tensor, windows: Tensor) -> Tensor:  # [D, ...] -> [P, 2, ...]
        """Return the centered derivative per cell in both directions."""
        stencil = differences.index_select(0, windows.flatten()).view(6, -1)
        return (self.centered_weights @ stencil).view(*windows.shape[1:], *differences.shape[1:])

    def differentiate_upwind(self, differences: Tensor, velocity: Tensor) -> Tensor:  # -> [P, 2, K, B, L]
        """Return the WENO-5 derivative per cell, psi[i + 1/2] - psi[i - 1/2], upwind for `velocity` [P, 2, B, L].

        A cell's upwind face is its upwind neighbor's downwind face. Reconstructing it once saves a third of the
        solver's time and memory.
        """
        is_positive = (velocity > 0).flatten(0, 1).unsqueeze(1)  # [P x 2, 1, B, L]
        table = torch.where(is_positive, self.positive_upwind, self.negative_upwind)  # [5, P x 2, 1, B, L]
        index = table.expand(-1, -1, *differences.shape[1:])
        stencil = differences.gather(0, index[:4].flatten(0, 1)).unflatten(0, (4, -1))  # [4, P x 2, K, B, L]
        first_order, centered = (self.linear_derivatives @ stencil.flatten(1)).view(2, *stencil.shape[1:]).unbind()

        face_offset = self.weno(stencil)  # psi[i + 1/2] - psi[i]
        neighbor_face_offset = face_offset.gather(0, index[4])  # psi[i - 1/2] - psi[i - 1]
        upwind = first_order + face_offset - neighbor_face_offset  # first_order = psi[i] - psi[i - 1]

        # Where the wind changes sign, the neighbor has reconstructed its other face. The wind is near zero there, so
        # centered differences do not oscillate.
        neighbor_has_same_sign = is_positive == is_positive.gather(0, table[4])
        return torch.where(neighbor_has_same_sign, upwind, centered).unflatten(0, (-1, 2))

    def differentiate_twice(self, differences: Tensor) -> Tensor:  # [D, K, B, L] -> [P, 2, K, B, L]
        """Return the second difference psi[i + 1] - 2 psi[i] + psi[i - 1] in both directions."""
        before, after = differences.index_select(0, self.windows[2:4].flatten()).unflatten(0, (2, -1, 2)).unbind()
        return after - before


def diagonalize_second_difference(size: int, periodic: bool, dirichlet: bool) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of -d2/dx2 on `size` points.

    The eigenvectors are Fourier modes if `periodic`, else sines if `dirichlet` (zero beyond the ends), else cosines.
    """
    identity = torch.eye(size, dtype=torch.float64)
    if periodic:
        difference = identity - identity.roll(1, 0)
    elif dirichlet:
        difference = F.pad(identity, (0, 0, 1, 1)).diff(dim=0)
    else:
        difference = identity.diff(dim=0)
    eigenvalues, eigenvectors = torch.linalg.eigh(difference.T @ difference)
    return eigenvalues.clamp_min(0), eigenvectors


class PolarFilter(nn.Module):
    """Slows the short zonal waves of narrow rows, so that those rows do not limit the time step."""

    def __init__(self, coordinates: Coordinates, width_ratio: Tensor) -> None:
        """`width_ratio` [H] is each row's cell width over the width that the time step assumes."""
        super().__init__()
        self.shape = H, W = coordinates.shape
        self.has_pole_row = coordinates.is_periodic and bool(coordinates.is_pole.any())
        eigenvalues, modes = diagonalize_second_difference(W, coordinates.is_periodic, dirichlet=False)
        self.zonal_modes = make_buffer(modes)  # [W, W], by ascending wavenumber
        response = (2 * width_ratio[:, None] / eigenvalues.sqrt()).clamp_max(1)  # [H, W]
        response = response[..., None, None].repeat(1, 1, 5, 1)

        # A row on a pole follows the adjacent row: a scalar takes its wavenumber 0, and a wind its wavenumber 1.
        is_wind = (torch.tensor(POLE_PARITY) < 0).view(5, 1)
        wavenumber = (torch.arange(1, W + 1) // 2).view(W, 1, 1)
        response[coordinates.is_pole] = (wavenumber == is_wind.long()).double()
        self.response = make_buffer(response)  # [H, W, K, 1]
        rows = torch.arange(H)
        self.source_rows = make_buffer(torch.where(coordinates.is_pole, rows.clamp(1, H - 2), rows))
        self.is_polar_wind = make_buffer(coordinates.is_pole.repeat_interleave(W).view(-1, 1, 1, 1) & is_wind[:, None])

    def forward(self, tendency: Tensor) -> Tensor:  # [P, K, B, L]
        variable_count = tendency.shape[1]
        rows = tendency.reshape(*self.shape, -1).index_select(0, self.source_rows)  # [H, W, K x B x L]
        spectrum = (self.zonal_modes.T @ rows).unflatten(2, (variable_count, -1))
        spectrum = spectrum * self.response[:, :, :variable_count]
        return (self.zonal_modes @ spectrum.flatten(2)).view(tendency.shape)

    def interpolate_polar_winds(self, x: Tensor) -> Tensor:  # [P, K, B, L]
        """Replace the winds on a pole by the mean of its two sides. In ERA5 they do not form a single vector."""
        if not self.has_pole_row:
            return x
        rows = x.unflatten(0, self.shape).index_select(0, self.source_rows)
        mean_across_pole = (rows - rows.roll(self.shape[1] // 2, 1)).flatten(0, 1) / 2
        return torch.where(self.is_polar_wind[:, : x.shape[1]], mean_across_pole, x)


def compute_coriolis_parameter(latitudes: Tensor, approximation: str) -> Tensor:
    """Return f at `latitudes`. The beta-plane f0 + beta y linearizes f about the grid's middle latitude."""
    middle = (latitudes[0] + latitudes[-1]) / 2
    sine = {
        "sine": latitudes.sin(),
        "beta": middle.sin() + middle.cos() * (latitudes - middle),
        "constant": middle.sin().expand_as(latitudes),
    }
    return 2 * EARTH_ROTATION_RATE * sine[approximation]


def compute_step_seconds(min_cell_width: float, scheme: Scheme) -> float:
    """Return the longest stable time step, up to `scheme.step_seconds`."""
    advective_limit = MAX_COURANT_NUMBER[scheme.stepper] * min_cell_width / MAX_WIND_SPEED
    diffusive_limit = 0.1 * min_cell_width**2 / max(scheme.viscosity, 1e-9)
    return min(scheme.step_seconds, scheme.adjustment_seconds, advective_limit, diffusive_limit)


def build_edge_taper(size: int, closed_edges: Sequence[bool]) -> Tensor:
    """Return a factor [size] on the tendencies: 0 on an open edge, 0.5 next to it, and 1 elsewhere."""
    ramp = (torch.arange(size) / 2).clamp_max(1)
    return ramp.clamp_min(int(closed_edges[0])) * ramp.flip(0).clamp_min(int(closed_edges[1]))


class Grid(nn.Module):
    """The horizontal operators on the sphere, in SI units, and the boundary conditions."""

    def __init__(self, latitudes: Iterable[SupportsFloat], longitudes: Iterable[SupportsFloat], scheme: Scheme) -> None:
        super().__init__()
        self.coordinates = coordinates = Coordinates(latitudes, longitudes)
        self.stencils = Stencils(coordinates, scheme)
        self.uses_weno = scheme.advection == "weno"

        # One float64 value for each row. The spacings are negative along a descending axis.
        self.dx = EARTH_RADIUS * coordinates.cos_latitudes * coordinates.longitude_step
        self.dy = EARTH_RADIUS * self.compute_latitude_steps()
        self.f = compute_coriolis_parameter(coordinates.latitudes, scheme.coriolis)
        off_pole = ~coordinates.is_pole
        curvature = off_pole * coordinates.latitudes.sin() / coordinates.cos_latitudes / EARTH_RADIUS  # tan(lat) / a

        # The polar filter gives rows with dx < max(dx) / 2 the CFL limit of max(dx) / 2.
        filtered_dx = self.dx.abs().clamp_min(self.dx.abs().max() / 2)
        cell_widths = torch.stack([filtered_dx, self.dy.abs()])  # [2, H]
        self.needs_polar_filter = bool((filtered_dx > self.dx.abs()).any())
        self.polar_filter = PolarFilter(coordinates, self.dx.abs() / filtered_dx)
        self.step_seconds = compute_step_seconds(float(cell_widths.min()), scheme)

        self.coriolis = self.make_point_buffer(self.f)
        self.curvature = self.make_point_buffer(curvature)
        self.inverse_spacing = self.make_point_buffer(off_pole / self.dx, 1 / self.dy)
        self.inverse_squared_width = self.make_point_buffer(*cell_widths**-2)
        self.max_speed = self.make_point_buffer(*MAX_COURANT_NUMBER[scheme.stepper] * cell_widths / self.step_seconds)
        self.clockwise_signs = make_buffer(torch.tensor([1.0, -1.0]).view(2, 1, 1))
        row_taper = build_edge_taper(coordinates.shape[0], coordinates.closed_rows)
        column_taper = build_edge_taper(coordinates.shape[1], coordinates.closed_columns)
        self.edge_taper = make_buffer(torch.outer(row_taper, column_taper).view(-1, 1, 1, 1))

    def compute_latitude_steps(self) -> Tensor:
        """Differentiate latitude by the grid's own stencil, which accounts for a Gaussian grid's gap at the pole."""
        column_count = self.coordinates.shape[1]
        latitudes = self.coordinates.latitudes.repeat_interleave(column_count)  # [P]
        latitudes = torch.cat([latitudes, math.pi * latitudes.sign() - latitudes])  # continued across the pole
        start, end = latitudes[self.stencils.point_pairs]
        north_windows = self.stencils.windows[:, ::column_count, 1]  # [6, H]
        return self.stencils.centered_weights.double() @ (end - start)[north_windows]

    def make_point_buffer(self, *row_values: Tensor) -> Tensor:  # each [H] -> [P, len(row_values), 1, 1]
        """Repeat one value for each row along that row."""
        values = torch.stack(row_values, 1).repeat_interleave(self.coordinates.shape[1], 0)
        return make_buffer(values[..., None, None])

    def rotate_clockwise(self, vector: Tensor) -> Tensor:  # [P, 2, B, L]
        """Return -k x (u, v) = (v, -u)."""
        return vector.flip(1) * self.clockwise_signs

    def limit_speed(self, wind: Tensor) -> Tensor:  # [P, 2, B, L]
        """Scale down a wind that would break the CFL condition."""
        return wind / (wind.abs() / self.max_speed).sum(1, keepdim=True).clamp_min(1)

    def compute_advection(self, differences: Tensor, wind: Tensor) -> Tensor:  # -> [P, K, B, L]
        """Return -V.grad psi, from the `differences` [D, K, B, L] of psi."""
        velocity = wind * self.inverse_spacing  # cells per second
        if self.uses_weno:
            derivatives = self.stencils.differentiate_upwind(differences, velocity)
        else:
            derivatives = self.stencils.differentiate_centered(differences, self.stencils.windows)
        return (-velocity.unsqueeze(2) * derivatives).sum(1)

    def compute_gradient(self, z: Tensor) -> Tensor:  # [P, 1, B, L] -> [P, 2, B, L]
        """Return grad z."""
        differences = self.stencils.compute_differences(z, slice(0, 1)).squeeze(1)
        return self.stencils.differentiate_centered(differences, self.stencils.windows) * self.inverse_spacing

    def compute_divergence(self, wind: Tensor) -> Tensor:  # [P, 2, B, L] -> [P, 1, B, L]
        """Return div V = du/dx + dv/dy - v tan(lat) / a."""
        differences = self.stencils.compute_differences(wind, slice(1, 3)).flatten(0, 1)
        derivatives = self.stencils.differentiate_centered(differences, self.stencils.divergence_windows)
        return (derivatives * self.inverse_spacing).sum(1, keepdim=True) - wind[:, 1:] * self.curvature

    def compute_laplacian(self, differences: Tensor) -> Tensor:  # [D, K, B, L] -> [P, K, B, L]
        """Return lap psi, from the `differences` of psi."""
        return (self.stencils.differentiate_twice(differences) * self.inverse_squared_width.unsqueeze(2)).sum(1)

    def apply_boundary_conditions(self, tendency: Tensor) -> Tensor:  # [P, K, B, L]
        """Filter near the poles, and keep open edges fixed, because the state beyond them is unknown."""
        if self.needs_polar_filter:
            tendency = self.polar_filter(tendency)
        return tendency * self.edge_taper


# ---- Continuity and hydrostatic balance (eqs. 4 and 5)


class Column:
    """Eqs. 4 and 5 as float64 matrices over the levels of a standard atmosphere, by the trapezoidal rule in ln p."""

    def __init__(self, levels: Sequence[int]) -> None:
        p = 100 * to_float64(levels)
        surface_pressure = max(SEA_LEVEL_PRESSURE, 1.01 * float(p[-1]))
        depth_below = torch.cat([p.log().diff() / 2, (surface_pressure / p[-1:]).log()])  # of each layer, in ln p
        depth_above = torch.cat([depth_below[:1], depth_below[:-1]])
        depth = depth_above + depth_below
        layer_mass = p * depth  # Pa

        # Eq. 5, integrated up from the ground: dz/dt = hydrostatic @ dT/dt.
        self.hydrostatic = R_DRY * (depth.expand(len(p), -1).triu(1) + depth_below.diag())
        # Eq. 4, integrated down from omega = 0 at the top: -omega = continuity @ div V.
        continuity = layer_mass.expand(len(p), -1).tril(-1) + (p * depth_above).diag()

        temperature = (SEA_LEVEL_TEMPERATURE * (p / SEA_LEVEL_PRESSURE) ** 0.1903).clamp_min(216.65)
        self.stability = R_DRY / CP_DRY * temperature / p - torch.gradient(temperature, spacing=[p])[0]  # S
        self.adiabatic_cooling = self.stability[:, None] * continuity  # -S omega = adiabatic_cooling @ div V
        # Divergence of the column lowers the surface pressure, and with it z at every level.
        surface_pressure_term = R_DRY * SEA_LEVEL_TEMPERATURE / surface_pressure * layer_mass
        self.gravity_wave_matrix = self.hydrostatic @ self.adiabatic_cooling + surface_pressure_term  # G


class HelmholtzSolver(nn.Module):
    """Solves x - c div(r grad x) = b for N constants c, with r a function of latitude, by separation of variables."""

    def __init__(self, grid: Grid, c: Tensor, r: Tensor) -> None:  # c [N], r [H]
        super().__init__()
        coordinates = grid.coordinates
        self.shape = H, W = coordinates.shape
        c = c.view(-1, 1, 1)
        area = coordinates.cos_latitudes * grid.dy.abs()

        # Finite volumes along y. x is 0 beyond an open edge, and there is no flux through a pole.
        conductance = F.pad(coordinates.cos_latitudes * r / grid.dy.abs(), (1, 1))
        conductance = (conductance[1:] + conductance[:-1]) / 2  # [H + 1], on the faces between rows
        conductance[[0, -1]] *= torch.tensor([0.0 if closed else 2.0 for closed in coordinates.closed_rows])
        difference = F.pad(torch.eye(H, dtype=torch.float64), (0, 0, 1, 1)).diff(dim=0)
        meridional = area.diag() + c * (difference.T @ (conductance[:, None] * difference))  # [N, H, H]

        # Times the area, the equation is: meridional @ x + c * zonal_weight * (x @ -d2/dx2) = area * b. The
        # eigenvectors of `meridional` relative to `zonal_weight` and those of d2/dx2 make it diagonal.
        zonal_weight = area * r / grid.dx**2
        scale = zonal_weight.rsqrt()[:, None]
        meridional_eigenvalues, meridional_modes = torch.linalg.eigh(scale * meridional * scale.T)
        meridional_modes = scale * meridional_modes
        zonal_eigenvalues, zonal_modes = diagonalize_second_difference(W, coordinates.is_periodic, dirichlet=True)
        self.zonal_modes = make_buffer(zonal_modes)  # [W, W]
        self.to_meridional_modes = make_buffer(meridional_modes.mT * area)  # [N, H, H]
        self.from_meridional_modes = make_buffer(meridional_modes)
        self.eigenvalues = make_buffer(meridional_eigenvalues[..., None] + c * zonal_eigenvalues)  # [N, H, W]

    def forward(self, b: Tensor) -> Tensor:  # [P, 1, B, N]
        b = b.view(*self.shape, *b.shape[2:]).permute(3, 0, 2, 1).contiguous()  # [N, H, B, W]
        spectrum = (self.to_meridional_modes @ (b @ self.zonal_modes).flatten(2)).view(b.shape)
        spectrum = spectrum / self.eigenvalues.unsqueeze(2)
        x = (self.from_meridional_modes @ spectrum.flatten(2)).view(b.shape) @ self.zonal_modes.T
        return x.permute(1, 3, 2, 0).flatten(0, 1).unsqueeze(1).contiguous()


class Adjustment(nn.Module):
    """Solves eqs. 4 and 5 together for the geopotential tendency z' and the adiabatic heating S omega.

    They give z' = A - G div V. A is the part due to temperature advection. The matrix G integrates divergence down to
    omega, and its heating back up to z'; its eigenvalues are the squared speeds of the gravity waves. V is replaced by
    the wind after a backward-Euler step of tau, which itself depends on z'. With V' the other terms of eq. 1:

        z' - tau^2 G div(r grad z') = A - G div V*,    V* = V + tau r (V' - tau f k x V'),    r = 1 / (1 + tau^2 f^2)

    A short tau gives explicit continuity, and a long one the quasi-geostrophic tendency equation. Steady states stay
    steady, and no wave has a frequency much above 1 / tau. In the eigenvectors of G, the vertical modes, this is one
    Helmholtz equation for each mode. G takes the stability S of the standard atmosphere.
    """

    def __init__(self, grid: Grid, levels: Sequence[int], tau: float) -> None:
        super().__init__()
        # Standard levels above and below complete the column. Their forcing is zero, but mass can flow into them.
        all_levels = sorted({*levels, *(level for level in STANDARD_LEVELS if not levels[0] <= level <= levels[-1])})
        level_indices = [all_levels.index(level) for level in levels]
        column = Column(all_levels)
        eigenvalues, eigenvectors = torch.linalg.eig(column.gravity_wave_matrix)
        squared_speeds = eigenvalues.real  # G is totally non-negative, so its eigenvalues are real
        from_modes = eigenvectors.real
        to_modes = from_modes.inverse()

        # The matrices are transposed, to multiply the last axis from the right.
        self.squared_speeds = make_buffer(squared_speeds)  # [N]
        self.to_modes = make_buffer(to_modes[:, level_indices].T)  # [L, N]
        self.from_modes = make_buffer(from_modes[level_indices].T)  # [N, L]
        self.hydrostatic = make_buffer(column.hydrostatic[level_indices][:, level_indices].T)  # [L, L]
        self.hydrostatic_to_modes = make_buffer((to_modes @ column.hydrostatic)[:, level_indices].T)  # [L, N]
        self.cooling_from_modes = make_buffer((column.adiabatic_cooling @ from_modes)[level_indices].T)  # [N, L]
        self.standard_stability = make_buffer(column.stability[level_indices])  # [L]

        r = 1 / (1 + (tau * grid.f) ** 2)
        self.tau = tau
        self.r = grid.make_point_buffer(r)
        self.helmholtz = HelmholtzSolver(grid, tau**2 * squared_speeds, r)

    def forward(self, grid: Grid, wind: Tensor, wind_tendency: Tensor, t_advection: Tensor) -> tuple[Tensor, Tensor]:
        """Return z' and S omega, each [P, 1, B, L], from V and V' [P, 2, B, L] and -V.grad T [P, 1, B, L]."""
        coriolis_term = self.tau * grid.coriolis * grid.rotate_clockwise(wind_tendency)
        predicted_wind = wind + self.tau * self.r * (wind_tendency + coriolis_term)  # V*

        # By vertical mode, [P, 1, B, N], where G is a multiplication by the squared speed.
        advective_part = t_advection @ self.hydrostatic_to_modes  # A
        predicted_divergence = grid.compute_divergence(predicted_wind) @ self.to_modes
        z_tendency = self.helmholtz(advective_part - self.squared_speeds * predicted_divergence)
        convergence = (z_tendency - advective_part) / self.squared_speeds  # -div V, from z' = A - G div V
        return z_tendency @ self.from_modes, convergence @ self.cooling_from_modes


class VerticalAdvection(nn.Module):
    """Diagnoses omega, and advects along p by first-order upwind differences."""

    def __init__(self, pressure: Tensor, standard_stability: Tensor, step_seconds: float) -> None:
        super().__init__()
        # x @ matrix is dx/dp towards the level above or below, and 0 where there is none.
        identity = torch.eye(len(pressure), dtype=torch.float64)
        derivative = identity.diff(dim=1) / pressure.diff()
        above = F.pad(derivative, (1, 0))
        below = F.pad(derivative, (0, 1))
        neighbor_count = (above.any(0).double() + below.any(0)).clamp_min(1)
        self.derivative_above = make_buffer(above)
        self.derivative_below = make_buffer(below)
        self.stability_matrix = make_buffer(R_DRY / CP_DRY * identity / pressure - (above + below) / neighbor_count)
        self.min_stability = make_buffer(standard_stability)
        self.max_omega = make_buffer(0.5 / (above - below).diag().clamp_min(1e-5) / step_seconds)  # CFL condition

    def forward(self, x: Tensor, t: Tensor, adiabatic_heating: Tensor) -> Tensor:  # [P, K, B, L]
        """Return -omega dx/dp, from the temperature `t` and the heating S omega, each [P, 1, B, L].

        The heating assumes the standard S, so omega satisfies eq. 4 exactly only where the local S equals it.
        """
        stability = (t.contiguous() @ self.stability_matrix).clamp_min(self.min_stability)  # S of eq. 2
        omega = (adiabatic_heating / stability).clamp(-self.max_omega, self.max_omega)
        descent = omega.relu()
        ascent = descent - omega
        return ascent * (x @ self.derivative_below) - descent * (x @ self.derivative_above)


# ---- Friction and condensation


def compute_friction_fraction(wind: Tensor, geopotential_gradient: Tensor) -> Tensor:  # [P, 2, B, L] -> [P, 1, B, L]
    """Return the fraction of the imbalance between the pressure and Coriolis forces that surface friction cancels.

    Surface roughness is unknown, but a boundary layer is near equilibrium, and friction shows as flow towards low
    pressure. The fraction is 0 along the isobars and 1 from 12 degrees across them, as over open sea. It fades below
    5 m/s.
    """
    dot_product = (wind * geopotential_gradient).sum(1, keepdim=True)
    squared_speed = (wind * wind).sum(1, keepdim=True) + 5**2
    squared_gradient = (geopotential_gradient * geopotential_gradient).sum(1, keepdim=True) + 1e-9
    cross_isobar_sine = -dot_product * (squared_speed * squared_gradient).rsqrt()
    return (5 * cross_isobar_sine).clamp(0, 1)  # sin(12 degrees) is about 1 / 5


def compute_excess_humidity(t: Tensor, q: Tensor, pressure: Tensor) -> Tensor:
    """Return the part of q that must condense to leave the air saturated over water, after its latent heating."""
    # Tetens's formula: e_s = 611.21 Pa * exp(17.502 (T - 273.16) / (T - 32.19)), and 17.502 * 240.97 = 4217.46.
    inverse_temperature = (t - 32.19).reciprocal()
    pressure_ratio = pressure / 611.21 * torch.exp(4217.46 * inverse_temperature - 17.502)  # p / e_s
    q_saturated = 0.622 / (pressure_ratio.clamp_min(1) - 0.378)
    q_saturated_slope = 4217.46 * q_saturated * inverse_temperature.square()  # d q_saturated / dT
    return (q - q_saturated).relu() / (1 + LATENT_HEAT / CP_DRY * q_saturated_slope)


# ---- The solver


class ClampGradient(torch.autograd.Function):
    """The identity, with a clamped gradient. From an unphysical state, gradients grow at each step and overflow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(state: Tensor) -> Tensor:
        return state.view_as(state)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        """Save nothing. torch.func requires this method."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output.clamp(-MAX_GRADIENT, MAX_GRADIENT)


class FieldLayout(nn.Module):
    """Converts between the caller's fields [B, M, H, W] and the solver's variables [P, K, B, L]."""

    def __init__(self, fields: Sequence[str]) -> None:
        super().__init__()
        channels: dict[tuple[str, int], int] = {}  # (variable, level) -> index into M
        for channel, field in enumerate(fields):
            if match := re.fullmatch(r"(?![uv]10$)([zuvtq])([1-9]\d*)(?:hPa)?", field):
                key = (match[1], int(match[2]))
                if key in channels:
                    raise ValueError(f"fields has {field} twice")
                channels[key] = channel
        self.levels = sorted({level for _, level in channels if all((name, level) in channels for name in "zuvt")})
        if not self.levels:
            raise ValueError(
                "fields must include z, t, u and v on one pressure level, such as z500, t500, u500 and v500, "
                f"got {', '.join(fields)}"
            )
        self.moist_levels = [level for level in self.levels if ("q", level) in channels]
        self.variables = "zuvtq" if self.moist_levels else "zuvt"
        self.field_count = len(fields)

        solved = [(variable, level) for variable in self.variables for level in self.levels]
        input_channels = []
        output_indices = [len(solved)] * len(fields)  # the index of an appended field of zeros
        for index, (variable, level) in enumerate(solved):
            if (variable, level) in channels:
                input_channels.append(channels[variable, level])
                output_indices[channels[variable, level]] = index
            else:  # a level without q reads the nearest level's, and its q tendency is discarded
                _, nearest_level = min((abs(moist_level - level), moist_level) for moist_level in self.moist_levels)
                input_channels.append(channels["q", nearest_level])
        self.input_channels = make_buffer(torch.tensor(input_channels))
        self.output_indices = make_buffer(torch.tensor(output_indices))

    def gather_variables(self, state: Tensor) -> Tensor:  # [B, M, H, W] -> [P, K, B, L]
        """Select the fields that the solver advances."""
        x = state.index_select(1, self.input_channels).flatten(2).unflatten(1, (len(self.variables), -1))
        return x.permute(3, 1, 0, 2).contiguous()

    def scatter_tendencies(self, tendency: Tensor) -> Tensor:  # [P, K, B, L] -> [B, M, P]
        """Return the tendencies in the caller's order. Those of the other fields are zero."""
        tendency = tendency.permute(2, 1, 3, 0).flatten(1, 2)
        return F.pad(tendency, (0, 0, 0, 1)).index_select(1, self.output_indices)


class Solver(nn.Module):
    """Advances the levels that have all of z, t, u and v, with q where given. Other fields pass through unchanged.

    Fields are named like z500, in any order. u10 and v10 are the 10 m winds; those at 10 hPa are u10hPa and v10hPa.
    Coordinates are in degrees.
    """

    def __init__(
        self,
        fields: Sequence[str],
        latitudes: Iterable[SupportsFloat],
        longitudes: Iterable[SupportsFloat],
        scheme: Scheme = Scheme(),
    ) -> None:
        super().__init__()
        self.scheme = scheme
        self.layout = FieldLayout(fields)
        self.levels = self.layout.levels
        self.is_moist = bool(self.layout.moist_levels)
        self.has_friction = scheme.drag and self.levels[-1] > 700
        pressure = 100 * to_float64(self.levels)

        self.grid = Grid(latitudes, longitudes, scheme)
        self.adjustment = Adjustment(self.grid, self.levels, scheme.adjustment_seconds)
        self.vertical_advection = VerticalAdvection(
            pressure, self.adjustment.standard_stability, self.grid.step_seconds
        )

        self.pressure = make_buffer(pressure)
        self.boundary_layer_weight = make_buffer(((pressure - 7e4) / 3e4).clamp(0, 1))  # Held and Suarez (1994)
        condensation_seconds = max(1200.0, self.grid.step_seconds)
        has_humidity = torch.tensor([level in self.layout.moist_levels for level in self.levels])
        self.inverse_condensation_seconds = make_buffer(has_humidity / condensation_seconds)
        bounds = torch.tensor([BOUNDS[variable] for variable in self.layout.variables])
        self.lower_bound = make_buffer(bounds[:, 0, None, None])
        self.upper_bound = make_buffer(bounds[:, 1, None, None])

    def evaluate_equations(self, x: Tensor) -> Tensor:  # [P, K, B, L]
        """Return the tendencies of z, u, v, t and q by eqs. 1 to 5."""
        grid = self.grid
        z, advected = grid.polar_filter.interpolate_polar_winds(x).split([1, x.shape[1] - 1], 1)
        advected = advected.contiguous()
        split_sizes = [2, 1, 1 if self.is_moist else 0]
        wind, t, q = advected.split(split_sizes, 1)

        # -V.grad psi in eqs. 1 to 3
        differences = grid.stencils.compute_differences(advected, slice(1, x.shape[1]))
        advecting_wind = grid.limit_speed(wind)
        advection = grid.compute_advection(differences, advecting_wind)
        wind_advection, t_advection, q_advection = advection.split(split_sizes, 1)

        # The forces of eq. 1: -(f + u tan(lat) / a) k x V - grad z + F + nu lap V
        geopotential_gradient = grid.compute_gradient(z)
        rotation_rate = grid.coriolis + advecting_wind[:, :1] * grid.curvature
        force = rotation_rate * grid.rotate_clockwise(wind) - geopotential_gradient
        if self.has_friction:
            force = force * (1 - self.boundary_layer_weight * compute_friction_fraction(wind, geopotential_gradient))
        if self.scheme.viscosity:
            force = force + self.scheme.viscosity * grid.compute_laplacian(differences[:, :2])
        wind_tendency = wind_advection + force

        # Eqs. 4 and 5 give dz/dt and the terms in omega. That of eq. 2, S omega, includes the vertical advection of T.
        z_tendency, adiabatic_heating = self.adjustment(grid, wind, wind_tendency, t_advection)
        wind_vertical, _, q_vertical = self.vertical_advection(advected, t, adiabatic_heating).split(split_sizes, 1)
        wind_tendency = wind_tendency + wind_vertical
        t_tendency = t_advection + adiabatic_heating
        if not self.is_moist:
            return torch.cat([z_tendency, wind_tendency, t_tendency], 1)

        # C in eqs. 2 and 3. By eq. 5, its heat raises the levels above.
        condensation = self.inverse_condensation_seconds * compute_excess_humidity(t, q, self.pressure)
        latent_heating = LATENT_HEAT / CP_DRY * condensation
        z_tendency = z_tendency + latent_heating @ self.adjustment.hydrostatic
        t_tendency = t_tendency + latent_heating
        q_tendency = q_advection + q_vertical - condensation
        return torch.cat([z_tendency, wind_tendency, t_tendency, q_tendency], 1)

    def tendency(self, state: Tensor) -> Tensor:
        """Return the change per second of `state` [B, M, H, W], in SI units."""
        M = self.layout.field_count
        H, W = self.grid.coordinates.shape
        if state.shape[1:] != (M, H, W):
            raise ValueError(f"state must have shape [batch, {M}, {H}, {W}], got {list(state.shape)}")
        if self.pressure.element_size() < 4:
            raise ValueError(
                f"the solver needs float32 or float64, got {self.pressure.dtype}. For mixed precision, leave the model "
                "in float32 and use torch.autocast"
            )
        with torch.autocast(state.device.type, enabled=False):
            x = self.layout.gather_variables(state.to(self.pressure.dtype)).clamp(self.lower_bound, self.upper_bound)
            tendency = self.grid.apply_boundary_conditions(self.evaluate_equations(x))
            dt = self.grid.step_seconds
            tendency = tendency.clamp((self.lower_bound - x) / dt, (self.upper_bound - x) / dt)
            return self.layout.scatter_tendencies(tendency).view(state.shape)

    def advance_one_step(self, state: Tensor, dt: float) -> Tensor:
        """Take a forward Euler step, or one of Shu and Osher's strong-stability-preserving Runge-Kutta scheme."""
        k1 = self.tendency(state)
        if self.scheme.stepper == "euler":
            return state + dt * k1
        # In Butcher form: averaging the stages' states would round away the small change of the large z.
        k2 = self.tendency(state + dt * k1)
        k3 = self.tendency(state + dt / 4 * (k1 + k2))
        return state + dt / 6 * (k1 + k2 + 4 * k3)

    def forward(self, state: Tensor, seconds: float) -> Tensor:
        """Advance `state` [B, M, H, W], in SI units, by `seconds` in equal steps. Half precision returns float32."""
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be positive and finite, got {seconds}")
        step_count = math.ceil(seconds / self.grid.step_seconds * (1 - 1e-9))  # rounding must not add a step
        state = state.to(torch.promote_types(state.dtype, torch.float32))
        for _ in range(step_count):
            if state.requires_grad:
                state = ClampGradient.apply(state)
            state = self.advance_one_step(state, seconds / step_count)
        return state


# ---- The solver inside a network


def estimate_statistics(field: str) -> tuple[float, float]:
    """Return a rough mean and standard deviation of `field`, for a model that is built without data."""
    level = field[1:].removesuffix("hPa")
    sigma = int(level) / 1013 if level.isdigit() else 1  # pressure over surface pressure
    statistics = {
        "z": (-7e4 * math.log(sigma), 500),
        "t": (max(288 * sigma**0.19, 217), 3),
        "q": (8e-3 * sigma**3, 2e-3 * sigma**3),
    }
    return statistics.get(field[0], (0, 5))


class Coupling(nn.Module):
    """Runs the solver on a coarser grid, and maps standardized states to standardized increments.

    `config` has fields, latitudes, longitudes, mean, std and coarsen. An empty mean selects rough statistics. Rows and
    columns that do not fill a coarse cell take the increment of the nearest one.
    """

    def __init__(self, config: Any, scheme: Scheme) -> None:
        super().__init__()
        self.factor = config.coarsen
        self.shape = (len(config.latitudes), len(config.longitudes))
        if self.factor < 1 or min(self.shape) < 4 * self.factor:
            raise ValueError(f"coarsen={self.factor} must leave the solver 4 x 4 cells of a grid of {self.shape}")
        latitudes = to_float64(config.latitudes).unfold(0, self.factor, self.factor).mean(1)
        longitudes = unwrap_longitudes(to_float64(config.longitudes)).unfold(0, self.factor, self.factor).mean(1)
        self.solver = Solver(config.fields, latitudes, longitudes, scheme)

        mean = config.mean
        std = config.std
        if len(mean) == 0:
            mean, std = zip(*map(estimate_statistics, config.fields), strict=True)
        self.mean = make_buffer(to_float64(mean)[:, None, None])
        self.std = make_buffer(to_float64(std)[:, None, None])

    def forward(self, coarse: Tensor, seconds: float) -> Tensor:
        """Return what the equations add in `seconds` to the standardized state `coarse` [B, M, h, w]."""
        state = self.mean + self.std * coarse
        return (self.solver(state, seconds) - state) / self.std

    def compute_increment(self, x: Tensor, seconds: float) -> Tensor:
        """Return the increment of `x` [B, M, H, W]. Only the increment is interpolated, so `x` loses no detail."""
        return self.upsample_increment(self(F.avg_pool2d(x, self.factor), seconds))

    def upsample_increment(self, increment: Tensor) -> Tensor:  # [B, M, h, w] -> [B, M, H, W]
        """Interpolate bilinearly to the full grid."""
        longitude_padding = "circular" if self.solver.grid.coordinates.is_periodic else "replicate"
        increment = F.pad(increment, (0, 0, 1, 1), "replicate")
        increment = F.pad(increment, (1, 1, 0, 0), longitude_padding)
        increment = F.interpolate(increment, scale_factor=self.factor, mode="bilinear")
        return increment.narrow(2, self.factor, self.shape[0]).narrow(3, self.factor, self.shape[1])


class Shortcut(nn.Module):
    """Scales the solver's summed increments [..., M, H, W] by a learned factor per field, to add to a forecast.

    The paper has no such path. Without it, the increments must pass through layers with fewer channels than they have.
    """

    def __init__(self, field_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(field_count, 1, 1))

    def forward(self, increment: Tensor) -> Tensor:
        return 20 * self.weight * increment  # the factor 20 raises this parameter's effective learning rate
