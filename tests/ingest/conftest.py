"""Fixtures for the tests of prepare.py and sources.py."""

import warnings
from pathlib import Path

import pytest
from ingest_helpers import make_dataset

from nanoweather.ingest import conversion


@pytest.fixture
def dataset():
    return make_dataset()


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    """Work in a temporary directory that has the empty source directory "in"."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "SAVE_INTERVAL_SECONDS", 1e6)  # a refusal saves no progress, however slow it is
    Path("in").mkdir()
    with warnings.catch_warnings(action="ignore"):  # xarray and zarr warn of the unusual files that the tests write
        yield
