"""Matplotlib building blocks. They need no display, leave no global state, and never parse text as mathematics."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy from contourpy import contour_generator
lazy from matplotlib import colormaps, rc_context, ticker
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from matplotlib.collections import PathCollection
lazy from matplotlib.figure import Figure
lazy from matplotlib.font_manager import FontProperties
lazy from matplotlib.textpath import TextPath
lazy from matplotlib.transforms import Affine2D

from nanoweather import data, filesystem

STYLE: Any = {"text.parse_math": False, "font.size": 9, "figure.dpi": 110, "axes.formatter.useoffset": False}
FIXED_LINE_STYLES = dict(
    persistence=dict(color="0.35", linestyle="--"),
    climatology=dict(color="0.6", linestyle=":"),
    truth=dict(color="black", linestyle="-"),
)
CELL_FONT_SIZE = 7.5  # points
SYNTHETIC_NOTE = " (synthetic demo atmosphere)"


@contextlib.contextmanager
def open_figure(path: Path | None, title: str, size: tuple[float, float], layout: Any = "constrained") -> Iterator[Any]:
    """Yield a figure of `size` inches, and save it as a PNG file if there is a `path`."""
    with rc_context(STYLE):
        figure = Figure(figsize=size, layout=layout)
        canvas = FigureCanvasAgg(figure)
        figure.suptitle(title, y=None if layout else 1 - 0.08 / size[1])
        yield figure
        if path:
            with filesystem.atomic_write(path) as file:
                canvas.print_png(file, pil_kwargs=dict(compress_level=3))


@contextlib.contextmanager
def open_grid(
    path: Path | None, title: str, shape: tuple[int, int], panel_size: tuple[float, float], **axes_options: Any
) -> Iterator[Any]:
    """Yield an array of axes with `shape` (rows, columns), each of `panel_size` inches (width, height)."""
    size = (max(panel_size[0] * shape[1], 6.5), panel_size[1] * shape[0] + 0.8)
    with open_figure(path, title, size) as figure:
        yield figure.subplots(*shape, squeeze=False, subplot_kw=axes_options)


def get_line_style(name: str, index: int) -> dict[str, Any]:
    """Return the color and dashes of the `index`-th line."""
    return FIXED_LINE_STYLES.get(name, dict(color=f"C{index % 10}", linestyle=("-", "-.", "--")[index // 10 % 3]))


def draw_curves(axes: Any, curves: Mapping[str, tuple[Any, Any]], x_label: str, y_label: str, **style: Any) -> None:
    """Draw (x, y) for each name. A name's position in `curves` sets its color, so pass empty curves too."""
    for index, (name, (x, y)) in enumerate(curves.items()):
        if np.isfinite(y).any():
            axes.plot(x, y, gid=name, **get_line_style(name, index), **style)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)


def add_legend(grid: Any) -> None:
    """Add one legend below the axes in `grid`, for all lines of `draw_curves`."""
    lines = {line.get_gid(): line for axes in grid.flat for line in axes.lines if line.get_gid()}
    if lines:
        figure = grid[0, 0].figure
        entry_inches = 0.6 + 0.075 * max(map(len, lines))
        column_count = max(1, int(figure.get_figwidth() / entry_inches))
        figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=column_count, frameon=False)


def set_log_scale(axes: Any, axis_name: str) -> None:
    """Make the axis "x" or "y" logarithmic, with plain labels, if it has positive data."""
    if not any((np.asarray(getattr(line, f"get_{axis_name}data")()) > 0).any() for line in axes.lines):
        return
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    low, high = axis.get_view_interval()
    if high < 10 * low:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axis.set_minor_locator(ticker.NullLocator())


@functools.cache
def get_glyph(character: str, position: int, length: int) -> Any:
    """Return the outline, in points, of the character at `position` in a centered monospace text of `length`."""
    advance = 0.602 * CELL_FONT_SIZE  # of DejaVu Sans Mono
    origin = ((position - length / 2) * advance, -0.36 * CELL_FONT_SIZE)
    return TextPath(origin, character, CELL_FONT_SIZE, FontProperties(family="DejaVu Sans Mono"))


def draw_cell_texts(axes: Any, texts: np.ndarray, is_white: np.ndarray) -> None:
    """Write `texts` [rows, columns] on the cells of an image, as one collection of glyphs.

    A scorecard has thousands of cells, and one Text artist for each would take most of the report's time.
    """
    glyphs = []
    offsets = []
    colors = []
    for (row, column), text in np.ndenumerate(texts):
        for position, character in enumerate(text):
            if character != " ":
                glyphs.append(get_glyph(character, position, len(text)))
                offsets.append((column, row))
                colors.append((float(is_white[row, column]),) * 3)
    if glyphs:
        collection = PathCollection(glyphs, offsets=offsets, offset_transform=axes.transData, facecolors=colors)
        collection.set(transform=Affine2D().scale(axes.figure.dpi / 72), linewidth=0, snap=False)
        axes.add_collection(collection, autolim=False)


# ---- Maps


@dataclass(frozen=True)
class MapStyle:
    """How a variable is displayed: value * scale + offset, in `units`."""

    units: str
    colormap: str = "viridis"
    scale: float = 1.0
    offset: float = 0.0
    is_signed: bool = False  # the color scale is then symmetric about 0

    def convert(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` from the stored units."""
        return values * self.scale + self.offset

    def get_limits(self, values: np.ndarray) -> tuple[float, float]:
        """Return the color limits that span the finite, converted `values`, with a small margin."""
        finite = values[np.isfinite(values)]
        if not finite.size:
            return 0.0, 1.0
        low = -np.abs(finite).max() if self.is_signed else finite.min()
        high = np.abs(finite).max() if self.is_signed else finite.max()
        margin = 0.03 * (high - low) or 1.0
        return float(low - margin), float(high + margin)


def get_map_style(field: str, units: str) -> MapStyle:
    """Return the customary units and colormap of `field`, which is stored in `units`."""
    match data.parse_field_name(field)[0], units:
        case "z", "m2 s-2":
            return MapStyle("dam of geopotential height", "cividis", scale=0.1 / 9.80665)
        case _, "K":
            return MapStyle("°C", "RdYlBu_r", offset=-273.15)
        case "q", "kg kg-1":
            return MapStyle("g/kg", "YlGnBu", scale=1000)
        case "msl" | "sp", "Pa":
            return MapStyle("hPa", scale=0.01)
        case "u" | "v" | "u10" | "v10", "m s-1":
            return MapStyle("m/s", "PuOr_r", is_signed=True)
        case "ws", "m s-1":
            return MapStyle("m/s", "YlOrRd")
        case "vo" | "d" | "w", _:
            return MapStyle(units, "PuOr_r", is_signed=True)
    return MapStyle(units)


def get_cell_edges(centers: np.ndarray) -> np.ndarray:
    """Return the n + 1 edges of n grid cells."""
    if len(centers) == 1:
        return centers[0] + np.array([-0.5, 0.5])
    padded = np.pad(centers.astype(float), 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


class MapPainter:
    """Draws fields on one grid, with the coastlines of its land-sea mask."""

    def __init__(self, latitudes: np.ndarray, longitudes: np.ndarray, land_sea_mask: np.ndarray | None = None) -> None:
        self.latitude_edges = get_cell_edges(latitudes).clip(-90, 90)
        self.longitude_edges = get_cell_edges(longitudes)
        self.coastlines = None  # [points, 2], with NaN between lines
        if land_sea_mask is not None and np.ptp(land_sea_mask) > 0 and min(land_sea_mask.shape) > 1:
            generator = contour_generator(longitudes, latitudes, land_sea_mask, line_type="ChunkCombinedNan")
            self.coastlines = generator.lines((land_sea_mask.min() + land_sea_mask.max()) / 2)[0][0]

    @property
    def aspect_ratio(self) -> float:
        """The height of a map divided by its width, with equal distances at the central latitude."""
        width = np.ptp(self.longitude_edges) * np.cos(np.radians(self.latitude_edges.mean()))
        return float(np.clip(np.ptp(self.latitude_edges) / width, 0.4, 1.2))

    def draw(self, axes: Any, values: np.ndarray, colormap: str, limits: tuple[float, float]) -> Any:
        """Draw `values` [H, W] and return the image. Values above and below `limits` are magenta and lime."""
        colors = colormaps[colormap].with_extremes(over="magenta", under="lime", bad="0.5")
        edges = (self.longitude_edges, self.latitude_edges)
        image = axes.pcolorfast(*edges, values, cmap=colors, vmin=limits[0], vmax=limits[1])
        if self.coastlines is not None:
            axes.plot(*self.coastlines.T, color="black", linewidth=0.5, scalex=False, scaley=False)
        return image


def label_map_axes(axes: Any) -> None:
    """Label longitude and latitude."""
    axes.set(xlabel="longitude (°E)", ylabel="latitude (°N)")
