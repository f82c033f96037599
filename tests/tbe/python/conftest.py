"""Runs the checkout's package over the build's library, unless EBBKV_LIBRARY names another."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
os.environ.setdefault("EBBKV_LIBRARY", str(ROOT / "build/lib/libebbkv.so"))
os.environ["PYTHONPATH"] = str(ROOT / "tbe/python")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def open_store():
    """Opens stores that are closed after the test."""
    import ebbkv

    stores = []

    def open_one(*tables, **config):
        stores.append(ebbkv.Store({"threads": 1, **config}, tables=tables))
        return stores[-1]

    yield open_one
    for store in stores:
        store.close(checkpoint=False)
