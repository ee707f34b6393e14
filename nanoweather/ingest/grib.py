"""A GRIB file as lazy xarray datasets, with one record for each message that is in the file.

cfgrib.open_datasets arranges messages in a hypercube of start, step and level. That fills absent combinations with
NaN, drops repeated messages, gives all of a variable's messages the grid of the first, and hides their packing.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import cfgrib
import numpy as np
import xarray as xr
from xarray.core import indexing

from nanoweather.ingest import names

RECTILINEAR_GRID_TYPES = ("regular_ll", "regular_gg")
LEVELS_PER_HPA = {"isobaricInhPa": 1, "isobaricInPa": 100}


class Product(NamedTuple):
    """What the messages of one variable have in common."""

    name: str
    level_type: str
    level: float | None  # None for pressure levels, which form a dimension
    step_type: str
    grid_hash: str


class Message(NamedTuple):
    """The header of one message."""

    start_time: datetime
    valid_time: datetime
    member: int
    packing_step: float
    offset: Any  # the key of the message in a cfgrib.FileStream


def read_grid_values(message: cfgrib.Message, key: str) -> np.ndarray:
    """Return the array `key` of a message on a rectilinear grid, as [H, W]."""
    order: Any = "F" if message.get("jPointsAreConsecutive") else "C"
    return np.reshape(message[key], (message["Nj"], message["Ni"]), order=order)


class MessageArray(xr.backends.BackendArray):
    """The values [records, levels, H, W] of some messages, decoded when they are indexed."""

    def __init__(self, stream: cfgrib.FileStream, messages: list[list[Message]], grid_shape: tuple[int, ...]) -> None:
        self.stream = stream
        self.messages = messages  # [levels][records]
        self.shape = (len(messages[0]), len(messages), *grid_shape)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.decode)

    def decode(self, key: tuple) -> np.ndarray:
        """Return the values at an outer index of integers, slices and integer arrays."""
        indices = [np.arange(size)[index] for size, index in zip(self.shape, key, strict=True)]
        records, levels = map(np.atleast_1d, indices[:2])
        values = np.empty((len(records), len(levels), indices[2].size, indices[3].size), np.float32)
        for record, level in np.ndindex(values.shape[:2]):
            message = self.stream[self.messages[levels[level]][records[record]].offset]
            message["missingValue"] = np.finfo(np.float32).max.item()
            frame = read_grid_values(message, "values")
            if message.get("alternativeRowScanning"):
                frame[1::2] = frame[1::2, ::-1]
            frame[frame == message["missingValue"]] = np.nan
            values[record, level] = frame[key[2]][..., key[3]].reshape(values.shape[2:])
        return values.reshape([index.size for index in indices if index.ndim])


def index_messages(stream: cfgrib.FileStream) -> dict[Product, dict[float, list[Message]]]:
    """Return the headers of all messages, by product and level."""

    def read_time(date_key: str, time_key: str) -> datetime:
        return datetime.strptime(f"{message[date_key]:08}{message[time_key]:04}", "%Y%m%d%H%M")

    products: dict[Product, dict[float, list[Message]]] = defaultdict(lambda: defaultdict(list))
    for offset, message in stream.items():
        level_type = message.get("typeOfLevel", "unknown")
        level = message.get("level:float", 0.0)
        product = Product(
            name=message["cfVarName"] if message["cfVarName"] != "unknown" else message["shortName"],
            level_type=level_type,
            level=None if level_type in LEVELS_PER_HPA else level,
            step_type=message.get("stepType", "instant"),
            grid_hash=message["md5GridSection"],
        )
        packing_step = 0.0
        if message.get("bitsPerValue") and message["packingType"] != "grid_ieee":
            packing_step = 2.0 ** message.get("binaryScaleFactor", 0) / 10.0 ** message.get("decimalScaleFactor", 0)
        times = read_time("dataDate", "dataTime"), read_time("validityDate", "validityTime")
        products[product][level].append(Message(*times, message.get("number", 0), packing_step, offset))
    return products


def get_unique_name(product: Product, products: list[Product]) -> str:
    """Return the product's name, followed by what distinguishes it from other `products` of that name."""
    namesakes = [other for other in products if other.name == product.name]
    parts = [product.name]
    # names.identify_variable names the known variables by their level.
    if product.name not in names.VARIABLES and product.level is not None and product.level_type != "surface":
        if len({other.level for other in namesakes if other.level_type == product.level_type}) > 1:
            parts += [f"{product.level:g}", product.level_type]
        elif len({other.level_type for other in namesakes}) > 1:
            parts.append(product.level_type)
    step_types = {other.step_type for other in namesakes if other[1:3] == product[1:3]}
    if product.step_type != "instant" and len(step_types) > 1:
        parts.append(product.step_type)
    return "_".join(parts)


def open_datasets(path: str) -> Iterator[xr.Dataset]:
    """Yield one dataset for each product and each set of its levels that have the same records."""
    stream = cfgrib.FileStream(path, errors="raise")
    products = index_messages(stream)
    grids: dict[str, dict[str, np.ndarray]] = {}
    for product, messages_by_level in products.items():
        first = stream[next(iter(messages_by_level.values()))[0].offset]
        name = get_unique_name(product, list(products))
        attributes = dict(units=first["units"], GRIB_typeOfLevel=product.level_type, GRIB_stepType=product.step_type)
        attributes["GRIB_gridType"] = first["gridType"]
        if name == product.name:
            attributes["long_name"] = first["name"]
        is_rectilinear = first["gridType"] in RECTILINEAR_GRID_TYPES
        if is_rectilinear and product.grid_hash not in grids:
            grids[product.grid_hash] = dict(
                latitude=read_grid_values(first, "latitudes")[:, 0].copy(),
                longitude=read_grid_values(first, "longitudes")[0].copy(),
            )
        grid = grids.get(product.grid_hash, {})

        levels_by_records = defaultdict(list)
        for level, messages in messages_by_level.items():
            messages.sort(key=lambda message: message[:3])
            levels_by_records[tuple(message[:3] for message in messages)].append(level)
        for records, levels in levels_by_records.items():
            start_times, valid_times, members = zip(*records, strict=True)
            coordinates: dict[str, Any] = grid | dict(
                start_time=("message", np.array(start_times, "M8[s]")),
                valid_time=("message", np.array(valid_times, "M8[s]")),
                number=("message", np.array(members)),
            )
            if product.level is None:
                coordinates["level"] = "level", np.divide(levels, LEVELS_PER_HPA[product.level_type]), {"units": "hPa"}
            elif product.level_type == "heightAboveGround":
                coordinates["height"] = (), product.level, {"units": "m"}
            table = [messages_by_level[level] for level in levels]
            array = MessageArray(stream, table, tuple(map(len, grid.values())) or (0, 0))
            encoding = dict(packing_step=max(message.packing_step for messages in table for message in messages))
            dimensions = "message", "level", "latitude", "longitude"
            variable = xr.Variable(dimensions, indexing.LazilyIndexedArray(array), attributes, encoding)
            yield xr.Dataset({name: variable}, coordinates)
