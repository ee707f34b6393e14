"""Paths, directories, globs and URLs as lazy xarray datasets: NetCDF, GRIB, zarr, zips of them, and stores."""

import glob
import mmap
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xarray as xr
lazy import fsspec
lazy import netCDF4
lazy import zarr
lazy from numcodecs.registry import codec_registry

from nanoweather import data
from nanoweather.ingest import names
lazy from nanoweather.ingest import grib

SIGNATURES = {b"CDF": "classic", b"\x89HDF": "hdf", b"GRIB": "grib", b"PK\x03\x04": "zip"}
UNSUPPORTED_SIGNATURES = {
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"): "is compressed with gzip, bzip2 or xz. Decompress it first",
    (b"<", b"{"): "holds HTML, XML or JSON, such as a server's error page. Check the request and fetch it again",
    (b"version https://git-lfs",): "is a Git LFS pointer. Run git lfs pull",
}
SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf", ".grib", ".grib1", ".grib2", ".grb", ".grb2", ".zip"}
INDEX_SUFFIXES = {".idx", ".index"}  # NOAA, ECMWF and cfgrib put these beside GRIB files
PUBLIC_BUCKETS = ("gs://weatherbench2/", "gs://gcp-public-data-arco-era5/")
OPEN_OPTIONS: dict[str, Any] = dict(cache=False, decode_times=False, decode_timedelta=False)  # see decode_times


# ---- Errors


def redact_url(location: str) -> str:
    """Return a URL without its password or signature, for messages and manifests. A local path is unchanged."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if "://" in location else location


@contextmanager
def translate_errors(subject: str) -> Iterator[None]:
    """Report a library's failure to read `subject` as an InputError. Only a decoding failure is called damage."""
    try:
        yield
    except data.InputError:
        raise
    except ImportError as error:
        raise data.InputError(f"{subject} needs {error.name or error}: pip install zarr gcsfs cfgrib eccodes") from None
    except Exception as error:
        cause = " ".join(map(redact_url, f"{type(error).__name__}: {error}".split()))[:200]
        remedy = ""
        if isinstance(error, EOFError | zipfile.BadZipFile | zlib.error) or re.search(
            r"PrematureEndOfFile|WrongLength|DecodeError|Not valid|decompression|cannot reshape", cause
        ):
            remedy = ". It is incomplete or damaged: fetch it again"
        elif "HDF error" in cause:
            remedy = ". If no other program has it open for writing, it is damaged: fetch it again"
        elif "://" in subject:
            remedy = ". Check the address and the connection"
        raise data.InputError(f"cannot read {subject} ({cause}){remedy}") from None


# ---- Finding files


def read_signature(path: Path) -> bytes:
    """Return the first bytes of a file."""
    with path.open("rb") as file:
        return file.read(32)


def detect_format(path: Path) -> str | None:
    """Return one of the values of SIGNATURES, or None."""
    signature = read_signature(path)
    return next((name for prefix, name in SIGNATURES.items() if signature.startswith(prefix)), None)


def is_zarr(path: Path) -> bool:
    """Return whether `path` is the directory of a zarr group."""
    return any((path / name).exists() for name in (".zgroup", ".zmetadata", "zarr.json"))


def is_store(path: Path) -> bool:
    """Return whether `path` is the directory of a prepared store."""
    return (path / "manifest.json").is_file() and (path / "values.npy").is_file()


def is_weather_file(path: Path) -> bool:
    """Return whether `path` is a zarr group, or has the suffix or the signature of a supported file."""
    if path.is_dir():
        return is_zarr(path)
    if path.suffix.lower() in SUFFIXES:
        return True
    return path.is_file() and os.access(path, os.R_OK) and detect_format(path) not in (None, "zip")


def walk_directory(root: Path) -> Iterator[Path]:
    """Yield the visible entries under `root`, but none inside zarr groups. Links are followed, except in a cycle."""
    visited = {root.resolve(), *root.resolve().parents}
    pending = [root]
    while pending:
        for path in sorted(pending.pop().iterdir()):
            is_directory = path.is_dir()
            if path.name.startswith(".") or (is_directory and path.resolve() in visited):
                continue
            yield path
            if is_directory and not is_zarr(path):
                visited.add(path.resolve())
                pending.append(path)


def expand_glob(pattern: str) -> list[Path]:
    """Return the paths that match `pattern`. glob.glob would follow a cycle of symbolic links under **."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return [Path(match) for match in glob.glob(pattern)]
    split = parts.index("**")
    roots = [root for root in expand_glob(str(Path(*parts[:split]))) if root.is_dir()]
    remainder = Path(*parts[split:])
    return [path for root in roots for path in walk_directory(root) if path.relative_to(root).full_match(remainder)]


def list_weather_files(path: Path) -> list[Path]:
    """Return the weather files in a directory, at any depth, or `path` itself if it is one dataset."""
    if not path.is_dir() or is_zarr(path) or is_store(path):
        return [path]
    return list(filter(is_weather_file, walk_directory(path)))


def expand_paths(paths: Iterable[str | os.PathLike]) -> list[str]:
    """Return the sorted files, zarr groups, stores and URLs that paths, directories and globs refer to, each once."""
    locations = {}
    for text in map(str, paths):
        if "://" in text:
            locations[text] = text
            continue
        if os.path.exists(text):
            matches = [Path(text)]
        elif matches := expand_glob(os.path.expanduser(text)):
            matches = [path for path in matches if path.is_dir() or is_weather_file(path)]
        else:
            raise data.InputError(f"{text} does not exist. Give files, directories, globs or URLs")
        files = [file for path in matches for file in list_weather_files(path)]
        if not files:
            raise data.InputError(f"{text} holds no NetCDF, GRIB or zarr data")
        locations |= {os.path.realpath(file): str(file) for file in files if file.suffix not in INDEX_SUFFIXES}
    return sorted(locations.values())


# ---- Opening files


@cache
def get_temporary_directory() -> tempfile.TemporaryDirectory:
    """Return the directory for unpacked zips and downloads. It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="nanoweather-")


def get_storage_options(url: str) -> dict[str, str]:
    """Return fsspec's options for `url`, and select gcsfs's HTTPS client unless the user has chosen otherwise."""
    # gcsfs reads this when it is imported. Its default client asks for the bucket's layout over gRPC before the first
    # read, which fails on networks that block gRPC.
    if url.startswith(("gs://", "gcs://")):
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    return dict(token="anon") if url.replace("gcs://", "gs://").startswith(PUBLIC_BUCKETS) else {}


def check_classic_length(path: Path) -> None:
    """Raise EOFError if a classic NetCDF file is truncated.

    Past the end of a file, netCDF reads zeros. From memory, it fails or reads the padding instead.
    """
    with path.open("rb") as file:
        contents: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(contents) < 2**20:  # netCDF reads the header in pages, which can extend past the end of a small file
        contents = contents[:] + b"\xff" * 2**20
    with netCDF4.Dataset(path.absolute()) as from_file, netCDF4.Dataset("contents", memory=contents) as from_memory:
        for dataset in from_file, from_memory:
            dataset.set_auto_maskandscale(False)
            dataset.set_auto_chartostring(False)
        for name, variable in from_file.variables.items():
            last = (-1,) * variable.ndim
            try:
                is_complete = not variable.size or variable[last].tobytes() == from_memory[name][last].tobytes()
            except RuntimeError, OSError:
                is_complete = False
            if not is_complete:
                raise EOFError(f"the file ends before the last value of {name}")


def open_zarr(location: str) -> xr.Dataset:
    """Open a local or remote zarr group."""
    codec_registry.pop("pickle", None)  # a store must not run code
    if "://" in location:
        options = get_storage_options(location) or None
        return xr.open_dataset(location, engine="zarr", storage_options=options, **OPEN_OPTIONS)
    store: Any = zarr.storage.LocalStore(Path(location).absolute(), read_only=True)  # a string is parsed as a URL
    return xr.open_dataset(store, engine="zarr", **OPEN_OPTIONS)


def open_store(path: Path) -> Iterator[xr.Dataset]:
    """Yield one dataset for each field of a prepared store, and one for its static fields and surface pressure."""
    store = data.Store(path)
    axes: dict[str, Any] = dict(time=store.times, latitude=store.latitudes, longitude=store.longitudes)
    for index, field in enumerate(store.fields):
        variable, level = data.parse_field_name(field)
        array = tuple(axes), store.values[:, index], dict(units=store.units[index])
        yield xr.Dataset({variable: array}, axes | dict(level=level)) if level else xr.Dataset({field: array}, axes)
    arrays: dict[str, Any] = {
        name: (("latitude", "longitude"), values, dict(units=names.UNITS[name]))
        for name, values in zip(names.STATIC, store.static, strict=True)
        if names.STATIC[name] in store.manifest.static
    }
    if store.surface_pressure is not None:
        arrays["sp"] = tuple(axes), store.surface_pressure
    yield xr.Dataset(arrays, axes)


def open_zip(path: Path, label: str) -> Iterator[tuple[str, xr.Dataset]]:
    """Unpack a zip into the temporary directory, and yield the datasets of all its members."""
    directory = Path(tempfile.mkdtemp(dir=get_temporary_directory().name))
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(directory).free / 2:
            raise data.InputError(f"{label} is too large to unpack in {tempfile.gettempdir()}. Unzip it first")
        archive.extractall(directory)
    members = list_weather_files(directory)
    if not members:
        raise data.InputError(f"{label} holds no NetCDF, GRIB or zarr data")
    for member in members:
        if member.is_file() and detect_format(member) == "zip":
            raise data.InputError(f"{label} holds another zip. Unzip it first")
        yield from open_datasets(str(member), f"{label}/{member.relative_to(directory)}")


def describe_unsupported_file(path: Path) -> str:
    """Return the predicate of a sentence that says why `path` cannot be opened."""
    signature = read_signature(path)
    if not signature:
        return "is empty: fetch it again"
    for prefixes, description in UNSUPPORTED_SIGNATURES.items():
        if signature.startswith(prefixes):
            return description
    return "is not NetCDF, GRIB, zarr or a zip of them"


def open_datasets(location: str, label: str | None = None) -> Iterator[tuple[str, xr.Dataset]]:
    """Yield each dataset at one of the locations from expand_paths, with the label that messages give it."""
    label = label or redact_url(location)
    is_remote = "://" in location
    path = Path(urlsplit(location).path if is_remote else location)
    with translate_errors(label):
        if is_remote and (path.suffix.lower() in SUFFIXES or re.fullmatch(r"\.(f\d{3}|anl)", path.suffix)):
            download = os.path.join(tempfile.mkdtemp(dir=get_temporary_directory().name), path.name)
            options = get_storage_options(location)
            fsspec.url_to_fs(location, **options)[0].get_file(location, download)
            yield from open_datasets(download, label)
        elif not is_remote and is_store(path):
            yield from ((label, dataset) for dataset in open_store(path))
        elif is_remote or path.is_dir():
            yield label, open_zarr(location)
        elif not path.is_file():
            raise data.InputError(f"{label} is a broken symbolic link, a pipe or a device. Give regular files")
        elif (file_format := detect_format(path)) == "zip":
            yield from open_zip(path, label)
        elif file_format in ("classic", "hdf"):
            if file_format == "classic":
                check_classic_length(path)
            yield label, xr.open_dataset(path.absolute(), engine="netcdf4", **OPEN_OPTIONS)
        elif file_format == "grib" or (path.suffix.lower().startswith(".gr") and has_bulletin_header(path)):
            yield from ((label, dataset) for dataset in grib.open_datasets(location))
        else:
            raise data.InputError(f"{label} {describe_unsupported_file(path)}")


def has_bulletin_header(path: Path) -> bool:
    """Return whether the first GRIB message follows a short header, as in files from the WMO's network."""
    with path.open("rb") as file:
        return re.search(rb"GRIB...[\x01\x02]", file.read(2**16), re.DOTALL) is not None
