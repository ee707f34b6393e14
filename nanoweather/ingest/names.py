"""The names and units that weather files use, mapped to ours. To support another name or unit, add it here."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nanoweather import data

GRAVITY = 9.80665  # m s-2

LONG_NAMES = data.LONG_NAMES | {"lsm": "land_sea_mask", "orography": "geopotential_at_surface"}
OTHER_NAMES = {  # CF, ECMWF, CMIP, NCEP, MERRA and THREDDS; paramN.C.D is CDO's name for a GRIB 2 parameter
    "z": "geopotential_height gh zg hgt param4.3.0",
    "t": "air_temperature ta air tmp temp param0.0.0",
    "q": "hus shum spfh qv param0.1.0",
    "u": "eastward_wind ua uwnd ugrd u_wind param2.2.0",
    "v": "northward_wind va vwnd vgrd v_wind param3.2.0",
    "t2m": "tas 2_metre_temperature",
    "u10": "uas 10_metre_u_wind_component",
    "v10": "vas 10_metre_v_wind_component",
    "msl": "air_pressure_at_mean_sea_level air_pressure_at_sea_level sea_level_pressure pressure_reduced_to_msl "
    "slp psl prmsl param1.3.0",
    "sp": "surface_air_pressure ps",
    "lsm": "land_binary_mask land_area_fraction land_mask land sftlf land_cover_0__sea_1__land",
    "orography": "surface_geopotential surface_altitude orog phis",
}
VARIABLES = data.ALIASES | {
    name: variable
    for variable in LONG_NAMES
    for name in (variable, LONG_NAMES[variable], *OTHER_NAMES[variable].split())
}
ECMWF_CODES = {129: "z", 130: "t", 131: "u", 132: "v", 133: "q", 134: "sp", 151: "msl", 156: "gh"}
ECMWF_CODES |= {165: "u10", 166: "v10", 167: "t2m", 172: "lsm", 228: "tp"}
WMO_CODES = {1: "pres", 2: "msl", 6: "z", 7: "gh", 11: "t", 33: "u", 34: "v", 51: "q", 81: "lsm"}
GRIB1_TABLES = {128: ECMWF_CODES, 1: WMO_CODES, 2: WMO_CODES, 3: WMO_CODES}  # CDO calls parameter 130 "var130"
VARIABLES_AT_HEIGHT = {("t", 2.0): "t2m", ("u", 10.0): "u10", ("v", 10.0): "v10"}
PRESSURE_NAMES = ("pres", "pressure")
STATIC = {"lsm": "land-sea mask", "orography": "orography"}
UNITS = data.UNITS | {"sp": "Pa", "lsm": "1", "orography": "m"}

PRESSURE_SUFFIX = re.compile(r"(?P<base>\D+?)(?P<separator>_?)(?P<level>\d{2,4})(?P<unit>hpa|mb)?")  # z500, TMP_500mb
HEIGHT_SUFFIX = re.compile(r"(?P<base>\D+)_(?P<height>\d+)maboveground")  # wgrib2
LEVEL_TYPE_SUFFIX = re.compile(r"(?P<base>.+)_(?P<type>isobaric|height_above_ground|surface|msl|meansealevel)")
ACCUMULATION_NAME = re.compile(
    r"(tp|cp|lsp|sf|ro|e|acpcp|apcp|tisr|ssrd?|strd?|tsr|ttr|slhf|sshf|(\w+_)?precipitation(_amount)?|snowfall"
    r"|toa_incident_solar_radiation)(_?(?P<hours>\d+)(hr?)?)?"
)

METRE_UNITS = "m gpm metre metres meter meters"
GEOPOTENTIAL_UNITS = "m2s-2 m2/s2 jkg-1 j/kg"
# For each of our units: (spellings after normalize_units, factor, offset).
CONVERSIONS: dict[str, list[tuple[str, float, float]]] = {
    "m2 s-2": [(GEOPOTENTIAL_UNITS, 1, 0), (METRE_UNITS, GRAVITY, 0), ("dam", 10 * GRAVITY, 0)],
    "m": [(METRE_UNITS, 1, 0), (GEOPOTENTIAL_UNITS, 1 / GRAVITY, 0)],
    "K": [("k kelvin", 1, 0), ("c celsius", 1, 273.15)],
    "kg kg-1": [("kgkg-1 kg/kg g/g 1", 1, 0), ("gkg-1 g/kg grams/kg", 1e-3, 0)],
    "m s-1": [("ms-1 m/s meter/second meters/second", 1, 0), ("knot knots kt kts", 1852 / 3600, 0)],
    "Pa": [("pa pascal pascals", 1, 0), ("hpa mb mbar millibar millibars hectopascal", 100, 0), ("kpa", 1000, 0)],
    "1": [("1 0-1 fraction proportion dimensionless ~ -", 1, 0), ("% percent", 0.01, 0)],
}


# ---- Units


def normalize_units(units: Any) -> str:
    """Return one spelling for "m**2 s**-2" and "m^2 s^-2", or for "degC" and "degrees_C"."""
    return re.sub(r"[\s*^._(){}°]|deg(rees?)?", "", str(units).lower().replace("²", "2"))


def find_conversion(source_units: Any, target_units: str) -> tuple[float, float] | None:
    """Return the factor and offset that convert `source_units` to `target_units`, or None if there are none."""
    for spellings, factor, offset in CONVERSIONS[target_units]:
        if normalize_units(source_units) in spellings.split():
            return factor, offset
    return None


def infer_units(variable: str, name: str) -> str:
    """Return the units to assume for a `variable` that declares none. Its `name` tells height from geopotential."""
    if variable in ("z", "orography"):
        return "m" if re.search(r"height|altitude|orog|hgt|^gh|^zg", name) else "m2 s-2"
    return UNITS[variable]


# ---- Names


def normalize_name(name: Any) -> str:
    """Return `name` in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def resolve_parameter_code(name: str, attributes: Mapping[str, Any]) -> str:
    """Return the short name for one of CDO's numbered names, such as "t" for "var130". Other names are unchanged."""
    if match := re.fullmatch(r"var(\d+)(_\d+)?", name):
        table = str(attributes.get("table", 128))
        codes = GRIB1_TABLES.get(int(table), {}) if table.isdecimal() else {}
        return codes[int(match[1])] + (match[2] or "") if int(match[1]) in codes else name
    return {"param5.3.0": "gh"}.get(name, name)


def format_field_name(variable: str, level: float) -> str:
    """Return the name of `variable` at `level` hPa: the inverse of data.parse_field_name."""
    separator = "_" if variable[-1].isdigit() else ""
    name = f"{variable}{separator}{level:g}"
    return f"{name}hPa" if name in data.SURFACE else name


def get_level_type(attributes: Mapping[str, Any]) -> str:
    """Return the type of level that ecCodes, CDO or NCEP declares, such as "tropopause", or ""."""
    for key in "GRIB_typeOfLevel", "level_type", "level_desc":
        if key in attributes:
            return normalize_name(attributes[key])
    return "tropopause" if "tropopause" in str(attributes.get("long_name")).lower() else ""


def list_descriptions(name: str, attributes: Mapping[str, Any]) -> list[str]:
    """Return other names that may identify a variable: without CDO's repeat suffix ("t_2"), and from its attributes."""
    statistic = f"{attributes.get('long_name')} {attributes.get('cell_methods')}".lower()
    if re.search(r"\b(max|min)|anomal|deviation|spread", statistic):
        return []
    described = [normalize_name(attributes[key]) for key in ("long_name", "standard_name") if key in attributes]
    return [re.sub(r"_\d\d?$", "", name), *described]


def parse_level_in_name(name: str, long_name: str, sibling_names: Collection[str]) -> tuple[str, list[str]] | None:
    """Return the variable and field for a name such as "z500" or "u100", or None for any other name."""
    match = PRESSURE_SUFFIX.fullmatch(name)
    if name in VARIABLES or not match or VARIABLES.get(match["base"]) not in data.UPPER_AIR:
        return None
    variable = VARIABLES[match["base"]]
    level = int(match["level"])
    has_unit = match["unit"] or re.search(r"hpa|\bmb", long_name)
    if match["separator"] and level < 50 and not has_unit:  # CDO's repeat suffix
        return None
    if variable in ("u", "v") and level <= 200 and not has_unit:
        # ECMWF's u100 is the wind at 100 m, and earth2studio's, which stands beside u500 or z100, is at 100 hPa.
        pressure_names = {f"{base}{other}" for base in "uv" for other in data.LEVELS if other > 200}
        pressure_names |= {f"{base}{level}" for base in "ztq"}
        if re.search(r"\d ?m(et(re|er))?\b", long_name) or pressure_names.isdisjoint(sibling_names):
            variable = f"{variable}{level}m"
            return variable, [variable]
    return variable, [format_field_name(variable, level)]


def identify_variable(
    name: str,
    attributes: Mapping[str, Any],
    levels: Sequence[float] | None,
    height: float | None,
    sibling_names: Collection[str],
) -> tuple[str, list[str]]:
    """Return our name for a variable, and the names of its fields. An unknown variable keeps its `name`.

    `levels` are its pressure levels in hPa and `height` is in metres, where coordinates give them. `sibling_names`
    are the names of all variables in the source. An upper-air variable that declares no level has no fields.
    """
    long_name = str(attributes.get("long_name")).lower()
    level_type = get_level_type(attributes)
    is_single_level = levels is None or len(levels) == 1
    if is_single_level and (identity := parse_level_in_name(name, long_name, sibling_names)):
        return identity

    if level_type and not re.search(r"above_?ground$|^\d+_m$", level_type):
        height = None  # xarray attaches a scalar height coordinate to every variable of a file
    if not height and (match := re.search(r"\b(\d+)[ -]?m(et(re|er)s?)?\b", long_name)):
        height = float(match[1])
    if (match := HEIGHT_SUFFIX.fullmatch(name)) and match["base"] in VARIABLES:
        name = match["base"]
        height = float(match["height"])
    match = None if name in VARIABLES else LEVEL_TYPE_SUFFIX.fullmatch(name)
    if match and (match["base"] in VARIABLES or match["base"] in PRESSURE_NAMES):
        name = match["base"]
        level_type = match["type"]

    variable = VARIABLES.get(name, name)
    if variable in UNITS and variable not in data.UPPER_AIR and is_single_level:
        return variable, [variable]
    if levels is not None:
        return variable, [format_field_name(variable, level) for level in levels]
    if variable in PRESSURE_NAMES and "surface" in (level_type or long_name):
        variable = "sp"
    elif variable == "r2":  # humidity at 2 m, which must not be taken for r at 2 hPa
        variable = "r2m"
    elif variable == "z" and level_type in ("", "surface"):
        variable = "orography"
    elif variable in data.UPPER_AIR and height:
        variable = VARIABLES_AT_HEIGHT.get((variable, height), f"{variable}{height:g}m")
    elif variable in data.UPPER_AIR:
        if not level_type or re.search("isobaric|pressure_level", level_type):
            return variable, []
        variable = f"{variable}_{level_type}"
    return variable, [variable]


def get_accumulation_hours(name: str, attributes: Mapping[str, Any]) -> int | None:
    """Return None unless the variable is summed over time. Then return the hours that its name gives, or 0."""
    if match := ACCUMULATION_NAME.fullmatch(name):
        is_rate = re.search(r"s-1|/s|/h|h-1|/day|day-1|^w", normalize_units(attributes.get("units", "")))
        return None if is_rate else int(match["hours"] or 0)
    is_declared = attributes.get("GRIB_stepType") == "accum" or "time: sum" in str(attributes.get("cell_methods"))
    return 0 if is_declared or "accumul" in f"{name} {attributes.get('long_name')}".lower() else None
