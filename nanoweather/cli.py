"""Command-line support: the entry point of every command, and parsers for option values."""

import argparse
import contextlib
import datetime
import difflib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable

import numpy as np
lazy import pandas as pd

from nanoweather.data import InputError

PRECISIONS = ("bf16", "fp16", "fp32")


def join_comma_separated(arguments: Iterable[str]) -> list[str]:
    """Rejoin a list that the shell split at a space after a comma, as in --fields z500, t850."""
    joined: list[str] = []
    for argument in arguments:
        if joined and (joined[-1].endswith(",") or argument.startswith(",")) and not argument.startswith("--"):
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def run_command(main: Callable[[], None]) -> None:
    """Call `main`. Invalid input or an operating-system error ends the process with a message, not a traceback."""
    sys.argv[1:] = join_comma_separated(sys.argv[1:])
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def format_command(name: str) -> str:
    """Return the shell command for the project command `name`, in the form in which the current one was started."""
    is_module = getattr(sys.modules["__main__"], "__package__", None) == "nanoweather"
    return f"python -m nanoweather.{name}" if is_module else f"python {name}.py"


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that proposes the closest of `known_names`, or lists them all."""
    known_names = list(known_names)
    matches = difflib.get_close_matches(name, known_names, 1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(known_names)}."


def has_matplotlib() -> bool:
    """Return whether figures can be drawn."""
    return importlib.util.find_spec("matplotlib") is not None


def parse_list(text: str) -> list[str]:
    """Split `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def parse_positive_int(text: str) -> int:
    """Parse an integer from 1 to 999999."""
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999999")
    return int(text)


def parse_hours(text: str) -> int:
    """Parse a positive duration, such as 24, 24h or 1d, into hours."""
    match = re.fullmatch(r"(\d{1,6}) ?(?:(d|days?)|h|hrs?|hours?)?", text.strip().lower())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a duration from 1 to 999999 hours or days, such as 24h or 1d"
        )
    return int(match[1]) * (24 if match[2] else 1)


def parse_hours_list(text: str) -> list[int]:
    """Parse a list of durations, such as 6,12h,1d, into hours."""
    return [parse_hours(item) for item in parse_list(text)]


def parse_seed(text: str) -> int:
    """Parse an integer from 0 to 2**32 - 1."""
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def parse_date(text: str) -> tuple[np.datetime64, np.datetime64]:
    """Return the first and last second, in UTC, of an ISO 8601 year, month, day or time. Raise ValueError otherwise."""
    text = re.sub(r"^(\d{8})(\d{2,6})$", r"\1T\2", text.strip().upper())  # YYYYMMDDHH, as in forecast archives
    first = pd.to_datetime(text, format="ISO8601", utc=True).tz_localize(None)
    span = pd.Period(text)  # one unit of the last component that `text` gives
    if pd.isna(span):
        raise ValueError(f"{text!r} is not a date")
    last = first + (span.end_time - span.start_time)
    return np.datetime64(first, "s"), np.datetime64(last, "s")


def parse_period(period: str | np.datetime64 | datetime.date) -> list[str]:
    """Return the first and last second of START/END or of one date. "2000/2003-09" ends with 30 September."""
    start, separator, end = str(period).partition("/")
    with contextlib.suppress(ValueError, OverflowError):
        first = parse_date(start)[0]
        last = parse_date(end if separator else start)[1]
        if first <= last and "/" not in end:
            return [str(first), str(last)]
    raise InputError(
        f"'{period}' is not a period. Write one date or START/END in order, with the year first: "
        "2020-02, 1979/2017 or 20200101/2020-03-31T18"
    )


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that evaluate.py and forecast.py share."""
    add = parser.add_argument
    add("--fields", type=parse_list, metavar="NAMES", help="such as z500,t,msl; t is all its levels (default: all)")
    add("--precision", choices=PRECISIONS, default="fp32", help="of a model's arithmetic (default: fp32)")
    add("--model", action="append", default=[], metavar="FILE", help="the file of a custom model; repeatable")
    add("--members", type=parse_positive_int, metavar="N", help="ensemble size, for a stochastic model")
    add("--seed", type=parse_seed, default=0, metavar="S", help="seed of the members' noise (default: 0)")
    add("--no-figures", action="store_true", help="do not draw figures")
