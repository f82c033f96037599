"""A signal handler's exception leaves a call, and no call changes a handler."""

import ctypes
import logging
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbkv
from support import SPILLING
from test_communicator import open_ranks, together  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
libc = ctypes.CDLL(None)
libc.signal.restype, libc.signal.argtypes = ctypes.c_void_p, (ctypes.c_int, ctypes.c_void_p)


@pytest.fixture(params=[SystemExit, TimeoutError])
def error(request):
    """What SIGTERM's handler raises."""

    def handler(*_):
        raise request.param

    previous = signal.signal(signal.SIGTERM, handler)
    yield request.param
    assert signal.signal(signal.SIGTERM, previous) is handler


def signalling_during(name, monkeypatch):
    """Leaves SIGTERM pending as the library's call begins, with no Python code in between."""

    class Arrival:
        # ctypes converts an argument inside the call. Nothing here runs a handler.
        from_param = staticmethod(libc["raise"])

    function = ebbkv._abi.lib[name]
    function.argtypes = (*getattr(ebbkv._abi.lib, name).argtypes, Arrival)
    monkeypatch.setattr(ebbkv._abi.lib, name, lambda *given: function(*given, int(signal.SIGTERM)))


def test_an_exception_is_raised_from_a_call_that_logs(open_store, error, monkeypatch):
    store = open_store({"name": "t", "dim": 2}, eviction=SPILLING)
    store.write("t", range(100), np.ones((100, 2)))
    signalling_during("ebb_evict", monkeypatch)
    with pytest.raises(error):
        store.evict()
    assert store.stats()["tables"]["t"]["rows_in_memory"] == 20


def test_an_exception_is_raised_from_inside_a_log_line(open_store, error, caplog):
    caplog.set_level(logging.INFO, "ebbkv")
    store, logger = open_store({"name": "t", "dim": 2}), logging.getLogger("ebbkv")
    logger.addFilter(lambda _: signal.raise_signal(signal.SIGTERM))
    try:
        with pytest.raises(error):
            store.evict()
    finally:
        logger.filters.pop()


def test_a_call_through_a_communicator_ends_whole_before_it_raises(open_ranks, error):  # noqa: F811
    stores, comms = open_ranks(2)
    start = comms[0].all_reduce

    def signal_and_start(*arguments):
        signal.raise_signal(signal.SIGTERM)
        start(*arguments)
        while not comms[0].poll(arguments[0]):
            time.sleep(0.001)

    comms[0].all_reduce = signal_and_start
    with ThreadPoolExecutor() as pool:
        other = pool.submit(stores[1].all_reduce, [2])
        with pytest.raises(error):
            stores[0].all_reduce([1])
        assert other.result() == [3]
    comms[0].all_reduce = start
    assert together(lambda store: store.all_reduce([1]), stores) == [[2], [2]]


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_native_handler_stays(open_store, open_ranks, world_size):  # noqa: F811
    store = open_ranks(2)[0][0] if world_size > 1 else open_store({"name": "t", "dim": 2})
    native = ctypes.cast(libc.getpid, ctypes.c_void_p).value
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    libc.signal(signal.SIGINT, native)
    store.stats()
    found = libc.signal(signal.SIGINT, None)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert found == native
