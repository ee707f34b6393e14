"""The demo atmosphere: seeded synthetic weather that needs no download. Scores on it say nothing of real skill.

Jets, seasons and travelling waves share one geopotential. Temperature follows from it by hydrostatic balance, winds
by geostrophic balance, and humidity from saturation. The waves' amplitudes vary with unrelated periods, so that no
state recurs. Every field is a formula of position and time, so any grid, levels and time step can be generated.
"""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from nanoweather import data
from nanoweather.ingest import store_writer

EARTH_RADIUS = 6.371e6  # m
EARTH_ROTATION_RATE = 7.292e-5  # s-1
R_DRY = 287.05  # J kg-1 K-1
SECONDS_PER_DAY = 86400.0
WAVE_COUNT = 24
START = np.datetime64("2001-01-01T00:00:00")


def differentiate(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Return the central difference of `function` at `x`."""
    return (function(x + 1e-4) - function(x - 1e-4)) / 2e-4


def compute_wave_profile(x: np.ndarray) -> np.ndarray:
    """Return the waves' complex amplitude at x = ln(1000 hPa / p): largest at the tropopause, and tilting westward."""
    return (0.55 + 0.9 * np.exp(-(((x - 1.35) / 0.9) ** 2))) * np.exp(0.5j * np.tanh(x))


def compute_zonal_geopotential(x: np.ndarray, latitude: np.ndarray, season: np.ndarray) -> np.ndarray:
    """Return the zonal mean at x = ln(1000 hPa / p). `season` is 1 in the northern summer and -1 in its winter."""
    standard = 740 + R_DRY * (281 * x - 104 * np.log(np.cosh(x / 1.45)))
    poleward = 3 * np.sin(latitude) ** 4 - 2 * np.sin(latitude) ** 6 - 0.5
    summer = season * np.sin(latitude) ** 3
    return standard - (1200 + 13500 * np.tanh(x / 1.15)) * poleward + (1800 * x + 400 * x**2) * summer


class Atmosphere:
    """The demo atmosphere on one grid, in degrees. `static` is its land-sea mask and orography, [2, H, W]."""

    def __init__(self, latitudes: Sequence[float], longitudes: Sequence[float], seed: int = 0) -> None:
        self.latitude = latitude = np.radians(latitudes)[:, None]  # [H, 1]
        self.longitude = longitude = np.radians(longitudes)  # [W]
        rng = np.random.default_rng(seed)
        center = np.radians(np.linspace(-65, 65, WAVE_COUNT))[:, None, None]  # the latitude of each wave
        wavenumber = rng.integers(3, 9, center.shape)
        phase_speed = rng.uniform(10, 16, center.shape)  # m s-1, eastward
        self.frequency = (wavenumber * phase_speed / (EARTH_RADIUS * np.cos(center))).ravel()
        self.modulation_frequency = 2 * np.pi / (rng.uniform(6, 20, WAVE_COUNT) * SECONDS_PER_DAY)
        self.modulation_phase, self.phase = rng.uniform(0, 2 * np.pi, (2, WAVE_COUNT))

        def compute_envelope(latitude: np.ndarray) -> np.ndarray:
            strength = (3 + 6 * np.sin(center) ** 2) * EARTH_RADIUS / wavenumber
            return strength * np.cos(latitude) ** 2 / np.cos(center) * np.exp(-(((latitude - center) / 0.3) ** 2))

        zonal_wave = np.exp(1j * wavenumber * longitude)
        self.streamfunction = compute_envelope(latitude) * zonal_wave  # [waves, H, W]
        self.wave_u = -differentiate(compute_envelope, latitude) * zonal_wave / EARTH_RADIUS
        self.wave_v = 1j * wavenumber * self.streamfunction / (EARTH_RADIUS * np.cos(latitude))
        relief = np.sin(2 * longitude + 1) * np.cos(latitude) + 0.6 * np.sin(3 * longitude + 5 * latitude) - 0.3
        self.static = np.stack([np.clip(0.5 + 4 * relief, 0, 1), 1200 * relief.clip(0) ** 2])

    def compute_level(self, level: float, seconds: np.ndarray) -> dict[str, np.ndarray]:
        """Return z, t, q, u and v at `level` hPa and `seconds` after START, each [times, H, W]."""
        x = np.log(1000 / np.float64(level))[None]
        latitude = self.latitude
        sin = np.sin(latitude)
        season = -np.cos(2 * np.pi * (seconds / SECONDS_PER_DAY - 20) / 365.25)[:, None, None]
        time = seconds[:, None]
        modulation = 1 + 0.5 * np.sin(self.modulation_frequency * time + self.modulation_phase)
        amplitudes = modulation * np.exp(1j * (self.phase - self.frequency * time))  # [times, waves]

        def sum_waves(patterns: np.ndarray, profile: np.ndarray) -> np.ndarray:
            return np.tensordot(amplitudes * profile, patterns, 1).real

        profile = compute_wave_profile(x)
        wave_z = 2 * EARTH_ROTATION_RATE * sin * self.streamfunction
        z = compute_zonal_geopotential(x, latitude, season) + sum_waves(wave_z, profile)

        # Hydrostatic balance: R T = dz/dx.
        zonal_dz_dx = differentiate(lambda x: compute_zonal_geopotential(x, latitude, season), x)
        t = (zonal_dz_dx + sum_waves(wave_z, differentiate(compute_wave_profile, x))) / R_DRY

        # Geostrophic balance: f u = -dz/dy. On the equator, both f and the zonal mean's gradient are zero.
        coriolis = 2 * EARTH_ROTATION_RATE * np.where(sin == 0, 1, sin)
        zonal_dz_dlatitude = differentiate(lambda latitude: compute_zonal_geopotential(x, latitude, season), latitude)
        u = sum_waves(self.wave_u, profile) - zonal_dz_dlatitude / (EARTH_RADIUS * coriolis)
        v = sum_waves(self.wave_v, profile)

        moisture = np.tanh(v * (sin + 0.3 * np.cos(latitude)) / 5)  # air that flows poleward is moist
        saturation = 3.8 / level * np.exp(17.67 * (t - 273.15) / (t - 29.65))
        q = saturation * (0.65 + 0.25 * moisture) * np.exp(-((x / 1.4) ** 3)) + 2.6e-6 * (1 + 0.15 * moisture)
        return dict(z=z, t=t, q=q, u=u, v=v)

    def compute_surface(self, seconds: np.ndarray) -> dict[str, np.ndarray]:
        """Return t2m, u10, v10 and msl at `seconds` after START, each [times, H, W]."""
        lowest = self.compute_level(1000, seconds)
        land, orography = self.static
        hour_angle = 2 * np.pi * (seconds[:, None, None] / SECONDS_PER_DAY - 14 / 24) + self.longitude  # 0 at 14:00
        daily_cycle = np.cos(hour_angle) * np.cos(self.latitude)
        t2m = lowest["t"] - 0.0065 * orography + (0.7 + 4 * land) * daily_cycle
        wind_factor = 0.85 - 0.3 * land
        return dict(t2m=t2m, u10=wind_factor * lowest["u"], v10=wind_factor * lowest["v"], msl=1e5 + 1.25 * lowest["z"])


def write_store(
    directory: Path,
    fields: Sequence[str],
    latitudes: Sequence[float],
    longitudes: Sequence[float],
    step_hours: int,
    count: int,
    seed: int = 0,
) -> data.Store:
    """Write `count` times of the atmosphere as a store in `directory`, and open it."""
    variables, levels = zip(*map(data.parse_field_name, fields), strict=True)
    for field, variable, level in zip(fields, variables, levels, strict=True):
        if variable not in (data.UPPER_AIR if level else data.SURFACE):
            raise data.InputError(f"the demo atmosphere has no field {field}. Train on a store of your own with --data")
    atmosphere = Atmosphere(latitudes, longitudes, seed)
    times = START + np.arange(count) * step_hours * data.HOUR
    seconds = (times - START).astype(float)
    values = np.empty((count, len(fields), len(latitudes), len(longitudes)), np.float32)
    for level in set(levels):
        state = atmosphere.compute_level(level, seconds) if level else atmosphere.compute_surface(seconds)
        for index in np.flatnonzero(np.equal(levels, level)):
            values[:, index] = state[variables[index]]
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "values.npy", values)
    np.save(directory / "static.npy", atmosphere.static.astype(np.float32))
    description = data.StoreDescription(
        fields=list(fields),
        units=[data.UNITS[variable] for variable in variables],
        latitudes=list(latitudes),
        longitudes=list(longitudes),
        step_hours=step_hours,
        splits=store_writer.split_chronologically(times),
        static=["land-sea mask", "orography"],
        synthetic=True,
        source=[f"the demo atmosphere, seed {seed}"],
    )
    store_writer.finalize_store(directory, times, description)
    return data.Store(directory)


def get_demo_store(
    fields: Sequence[str], latitudes: Sequence[float], longitudes: Sequence[float], step_hours: int
) -> data.Store:
    """Return the demo store for a model's fields, grid and step: about 100 MB under stores/, written on first use."""
    key = hashlib.sha256(repr((fields, latitudes, longitudes, step_hours)).encode()).hexdigest()[:8]
    path = Path("stores", f"demo-{key}")
    if not path.exists():
        time_count = int(np.clip(25e6 // (len(fields) * len(latitudes) * len(longitudes)), 64, 2000))
        path.parent.mkdir(exist_ok=True)
        # Runs that start together each write the same values, and the first to finish keeps its copy.
        # filesystem.atomic_path would refuse all but one of them.
        with tempfile.TemporaryDirectory(prefix=".demo-", dir=path.parent) as temporary_directory:
            store = write_store(
                Path(temporary_directory, path.name), fields, latitudes, longitudes, step_hours, time_count
            )
            try:
                store.path.rename(path)
            except OSError:
                if not path.exists():
                    raise
    return data.Store(path)
