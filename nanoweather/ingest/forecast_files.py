"""Readers for files that are not indexed by valid time alone: other people's forecasts, and climatologies."""

import threading
from collections.abc import Sequence

import numpy as np

from nanoweather import data
from nanoweather.ingest import validation
from nanoweather.ingest.grids import GridMapper
from nanoweather.ingest.variables import LazyVariable, format_list, get_field_units

CACHE_BYTES = 64e6  # for all variables together, beyond the chunks of the latest read
PROBE_BYTES = 64e6  # read at once while looking for all-NaN starts


class RecordReader:
    """Reads the requested fields of one variable. Keeps the other records of each chunk that it has to decode."""

    def __init__(self, variable: LazyVariable, fields: Sequence[str], mapper: GridMapper, cache_bytes: float) -> None:
        self.variable = variable
        self.mapping = mapper.get_mapping(variable)
        self.levels = np.flatnonzero(np.isin(variable.fields, fields))
        self.fields = [variable.fields[level] for level in self.levels]
        self.record_bytes = 4 * len(self.levels) * len(self.mapping.rows) * len(self.mapping.columns)
        self.cache_bytes = cache_bytes
        self.cache: dict[int, np.ndarray] = {}
        self.lock = threading.Lock()
        self.chunk_indices = np.zeros(1, int)  # for each record
        for dimension, size in variable.record_sizes.items():
            indices = np.arange(size) // variable.get_chunk_size(dimension)
            self.chunk_indices = np.add.outer(self.chunk_indices * size, indices).ravel()
        self.is_chunked = any(variable.get_chunk_size(key) > 1 < size for key, size in variable.record_sizes.items())

    def read(self, records: np.ndarray) -> np.ndarray:
        """Return [records, fields, rows, columns], before regridding."""
        rows = self.mapping.rows
        columns = self.mapping.columns
        if not self.is_chunked:
            return self.variable.read(records, self.levels, rows, columns)
        with self.lock:
            needed = np.flatnonzero(np.isin(self.chunk_indices, self.chunk_indices[records])).tolist()
            missing = [record for record in needed if record not in self.cache]
            if missing:
                if (len(self.cache) + len(missing)) * self.record_bytes > self.cache_bytes:
                    self.cache = {record: self.cache[record] for record in needed if record in self.cache}
                values = self.variable.read(np.array(missing), self.levels, rows, columns)
                self.cache.update(zip(missing, values, strict=True))
            return np.stack([self.cache[record] for record in records.tolist()])


class RecordTable:
    """Fields on one grid, whose records are addressed by the cells of a table, such as [starts, leads, members]."""

    def __init__(self, variables: Sequence[LazyVariable], fields: Sequence[str], mapper: GridMapper) -> None:
        self.fields = list(fields)
        self.units = [get_field_units(field, variables) for field in fields]
        self.readers = [RecordReader(variable, fields, mapper, CACHE_BYTES / len(variables)) for variable in variables]
        self.latitudes = mapper.latitudes
        self.longitudes = mapper.longitudes
        self.regridding = mapper.regridding
        self.record_cells: list[np.ndarray] = []  # for each reader, the flat cell index of each record; -1 if none

    def find_records(self, cells: np.ndarray) -> list[tuple[RecordReader, np.ndarray, np.ndarray]]:
        """Return each reader that has any of the increasing `cells`, with those records and their index in `cells`."""
        matches = []
        for reader, record_cells in zip(self.readers, self.record_cells, strict=True):
            records = np.flatnonzero(np.isin(record_cells, cells))
            if len(records):
                matches.append((reader, records, np.searchsorted(cells, record_cells[records])))
        return matches

    def read_cells(self, cells: np.ndarray, labels: np.ndarray, check_range: bool) -> np.ndarray:
        """Return the checked values [cells, M, H, W]. `labels` describe the `cells` in messages."""
        cells, first_indices, order = np.unique(cells, return_index=True, return_inverse=True)
        labels = labels[first_indices]
        output = np.empty((len(cells), len(self.fields), len(self.latitudes), len(self.longitudes)), np.float32)
        origins: dict[tuple[int, str], LazyVariable] = {}
        for reader, records, indices in self.find_records(cells):
            block = reader.read(records)
            for field, values in zip(reader.fields, block.swapaxes(0, 1), strict=True):
                if field not in self.fields:
                    continue
                validation.check_values(values, field, reader.variable, labels[indices], check_range)
                field_output = output[:, self.fields.index(field)]
                for index, frame in zip(indices.tolist(), reader.mapping.apply(values), strict=True):
                    if first := origins.get((index, field)):
                        subject = f"{field} at {labels[index]}"
                        validation.check_duplicate(subject, first, field_output[index], reader.variable, frame)
                    else:
                        field_output[index] = frame
                        origins[index, field] = reader.variable
        return output if (np.diff(order) == 1).all() else output[order]

    def compute_coverage(self, cell_count: int) -> np.ndarray:
        """Return which cells each field has a record for: bool [M, cell_count]."""
        coverage = np.zeros((len(self.fields), cell_count), bool)
        for reader, cells in zip(self.readers, self.record_cells, strict=True):
            coverage[np.ix_([self.fields.index(field) for field in reader.fields], cells[cells >= 0])] = True
        return coverage


class ForecastSource(RecordTable):
    """Forecasts by start, lead and ensemble member, from any number of files.

    `starts` (datetime64[s]) and `leads` (whole hours) increase, and every field has every combination of them.
    `member_count` is None for a deterministic forecast. `notes` describe the starts and fields that were left out.
    """

    def __init__(
        self, variables: Sequence[LazyVariable], fields: Sequence[str], mapper: GridMapper, leads: Sequence[int] | None
    ) -> None:
        for variable in variables:
            variable.check_dimensions("valid_time", "start_time", "member")
            if "start_time" not in variable.coordinates:
                raise data.InputError(
                    f"{variable} is not a forecast. It needs a date and a lead coordinate with time units, such as "
                    "WeatherBench 2's time and prediction_timedelta, or both a start and a valid time"
                )
        super().__init__(variables, fields, mapper)
        self.paths = format_list((variable.path for variable in variables), 3)
        self.notes: list[str] = []

        # The table has a cell for each combination of the starts, leads and members that occur in any variable.
        starts = [variable.get_record_values("start_time") for variable in variables]
        valid_times = [variable.get_record_values("valid_time") for variable in variables]
        record_leads = [(valid - start) / data.HOUR for valid, start in zip(valid_times, starts, strict=True)]
        members = [
            variable.get_record_values("member") if "member" in variable.coordinates else np.zeros(len(start), int)
            for variable, start in zip(variables, starts, strict=True)
        ]
        self.axes = [np.unique(np.concatenate(values)) for values in (starts, record_leads, members)]
        self.shape = tuple(map(len, self.axes))
        for record_values in zip(starts, record_leads, members, strict=True):
            indices = [np.searchsorted(axis, values) for axis, values in zip(self.axes, record_values, strict=True)]
            self.record_cells.append(np.ravel_multi_index(indices, self.shape))
        all_starts, all_leads, all_members = self.axes
        self.member_count = len(all_members) if len(all_members) > 1 else None

        is_complete = self.compute_coverage(int(np.prod(self.shape))).all(0).reshape(self.shape).all(2)
        is_usable_lead = is_complete.any(0) & (all_leads >= 0) & (all_leads % 1 == 0)
        if leads is not None and (is_usable_lead & np.isin(all_leads, leads)).any():
            is_usable_lead &= np.isin(all_leads, leads)
        self.leads: list[int] = all_leads[is_usable_lead].astype(int).tolist()
        self.starts = all_starts[is_complete[:, is_usable_lead].all(1)]
        if not self.leads or not len(self.starts):
            raise data.InputError(
                f"no start of {self.paths} has all of its fields, leads and members. Narrow --fields or --leads"
            )
        if len(incomplete := np.setdiff1d(all_starts, self.starts)):
            self.notes.append(f"{len(incomplete)} starts lack a field, lead or member: {format_list(incomplete, 3)}")
        self.drop_missing_values()

    def get_cells(self, starts: np.ndarray, lead: int) -> np.ndarray:
        """Return the flat cell indices [starts, members] at one lead."""
        start_indices = np.searchsorted(self.axes[0], starts)[:, None]
        lead_index = np.searchsorted(self.axes[1], lead)
        return np.ravel_multi_index((start_indices, lead_index, np.arange(self.shape[2])), self.shape)

    def drop_missing_values(self) -> None:
        """Leave out the fields that are all NaN at every start, then the starts at which another field is all NaN.

        Only the first member is probed, at the first lead after 0.
        """
        cells = self.get_cells(self.starts, next((lead for lead in self.leads if lead > 0), 0))[:, 0]
        is_missing = np.zeros((len(self.fields), len(self.starts)), bool)
        for reader, records, start_indices in self.find_records(cells):
            field_indices = [self.fields.index(field) for field in reader.fields]
            batch_size = max(int(PROBE_BYTES // reader.record_bytes), 1)
            for first in range(0, len(records), batch_size):
                batch = slice(first, first + batch_size)
                is_nan = np.isnan(reader.read(records[batch])).all((2, 3))  # [starts, fields]
                is_missing[np.ix_(field_indices, start_indices[batch])] |= is_nan.T
        has_values = ~is_missing.all(1)
        is_missing_start = is_missing[has_values].any(0)
        if not has_values.any() or is_missing_start.all():
            raise data.InputError(f"every start of {self.paths} has a field that is all NaN. Narrow --fields")
        if not has_values.all():
            self.notes.append(f"{format_list(np.array(self.fields)[~has_values])} is all NaN")
        if len(missing_starts := self.starts[is_missing_start]):
            self.notes.append(f"{len(missing_starts)} starts are all NaN: {format_list(missing_starts, 3)}")
        self.fields = np.array(self.fields)[has_values].tolist()
        self.units = np.array(self.units)[has_values].tolist()
        self.starts = self.starts[~is_missing_start]

    def read(self, start_indices: Sequence[int] | np.ndarray | slice, lead: int) -> np.ndarray:
        """Return float32 [B, M, H, W], or [B, N, M, H, W] for an ensemble, at `starts[start_indices]` and `lead` hours.

        NaN is refused. Impossible magnitudes are not, so that a poor forecast gets its score.
        """
        if lead not in self.leads:
            raise data.InputError(f"{self.paths} has no lead of {lead} h. It has {format_list(self.leads)}")
        starts = self.starts[start_indices]
        cells = self.get_cells(starts, lead)
        labels = np.array([f"{start} + {lead} h" for start in starts]).repeat(cells.shape[1])
        values = self.read_cells(cells.ravel(), labels, check_range=False)
        return values.reshape(*cells.shape, *values.shape[1:]) if self.member_count else values


class ClimatologySource(RecordTable):
    """A climatology in WeatherBench 2's layout: by `dayofyear` (1 to 366) and optionally by `hour` (UTC)."""

    def __init__(self, variables: Sequence[LazyVariable], fields: Sequence[str], mapper: GridMapper) -> None:
        for variable in variables:
            if not variable.error and "dayofyear" not in variable.coordinates:
                raise data.InputError(
                    f"{variable} is not a climatology. It needs the coordinate dayofyear, as WeatherBench 2's has"
                )
            variable.check_dimensions("dayofyear", "hour")
        super().__init__(variables, fields, mapper)
        self.paths = format_list((variable.path for variable in variables), 3)
        self.has_hours = all("hour" in variable.coordinates for variable in variables)
        for variable in variables:
            days = variable.get_record_values("dayofyear").astype(int)
            hours = variable.get_record_values("hour") if self.has_hours else np.zeros(len(days), int)
            hours = hours // data.HOUR if hours.dtype.kind == "m" else hours.astype(int)
            if not (days.min() >= 1 and days.max() <= 366 and hours.min() >= 0 and hours.max() <= 23):
                raise data.InputError(f"{variable} must have dayofyear from 1 to 366 and hour from 0 to 23")
            self.record_cells.append((days - 1) * 24 + hours)
        self.is_complete = self.compute_coverage(366 * 24).all(0).reshape(366, 24)

    def get_climatology(self, time: np.datetime64) -> np.ndarray:
        """Return the climatological state at the valid `time`: float32 [M, H, W]."""
        day = int(data.get_day_of_year(np.asarray(time)))
        hour = int(data.get_hour_of_day(np.asarray(time))) if self.has_hours else 0
        if day == 365 and not self.is_complete[day].any():  # a climatology of common years
            day = 364
        label = f"dayofyear {day + 1}, hour {hour}"
        if not self.is_complete[day, hour]:
            raise data.InputError(f"{self.paths} has no climatology for {time} ({label}). Use one that has that time")
        return self.read_cells(np.array([day * 24 + hour]), np.array([label]), check_range=True)[0]
