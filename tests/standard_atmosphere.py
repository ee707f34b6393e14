"""A standard atmosphere at rest, which the solver's tests perturb. Its constants are independent of pde.py's."""

from collections import namedtuple

import numpy as np
import torch

from nanoweather import pde

EARTH_RADIUS = 6.371229e6
EARTH_ROTATION_RATE = 7.292115e-5
R_DRY = 287.06
CP_DRY = 1004.7
LATENT_HEAT = 2.501e6

DEFAULT_SCHEME = pde.Scheme()
GRIDS = {
    "north": (np.arange(30, 62, 2.0), np.arange(-20, 20, 2.0)),
    "south": (np.arange(-60, -28, 2.0), np.arange(170, 210, 2.0)),
    "hybrid": (np.arange(8) * 5.625 - 36.5625, np.arange(16) * 5.625 + 177.9),
    "poles": (np.linspace(-90, 90, 25), np.arange(48) * 7.5),
    "gaussian": (np.degrees(np.arcsin(np.polynomial.legendre.leggauss(24)[0])), np.arange(48) * 7.5),
}
NOISE_STD = (100, 1, 1e-3, 8, 8)  # of z, t, q, u, v

Variables = namedtuple("Variables", ["z", "t", "q", "u", "v"])


def split_variables(state):
    """Return views [L, H, W] of the first sample of `state` [B, 5 L, H, W]."""
    return Variables(*state[0].unflatten(0, (5, -1)))


def compute_rms(values):
    return float(values.square().mean().sqrt())


class Atmosphere:
    """A float64 state, with writable views z, t, q, u and v, and broadcastable lat, lon (radians) and p (Pa)."""

    def __init__(self, grid="north", levels=(300, 400, 500, 600)):
        self.grid = GRIDS[grid] if isinstance(grid, str) else grid
        self.fields = [f"{variable}{level}" for variable in Variables._fields for level in levels]
        self.lat = torch.tensor(self.grid[0]).deg2rad()[:, None]
        self.lon = torch.tensor(self.grid[1]).deg2rad()
        self.p = 100 * torch.tensor(levels).double().view(-1, 1, 1)
        self.state = torch.zeros(1, len(self.fields), *map(len, self.grid)).double()
        self.z, self.t, self.q, self.u, self.v = split_variables(self.state)
        self.t += 288.15 * (self.p / 101325) ** 0.1903
        self.z += R_DRY / 0.1903 * (288.15 - self.t)

    def build_solver(self, scheme=DEFAULT_SCHEME):
        return pde.Solver(self.fields, *self.grid, scheme).double()

    def compute_tendency(self, scheme=DEFAULT_SCHEME):
        return split_variables(self.build_solver(scheme).tendency(self.state))

    def integrate(self, seconds, scheme=DEFAULT_SCHEME):
        return split_variables(self.build_solver(scheme)(self.state, seconds))

    def add_noise(self):
        generator = torch.Generator().manual_seed(0)
        for values, std in zip(split_variables(self.state), NOISE_STD, strict=True):
            values += std * torch.randn(values.shape, generator=generator)
        self.q.abs_()
        return self
