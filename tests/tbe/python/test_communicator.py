"""Stores on threads of one process, over a Communicator written in Python.

A rank waits inside a call until another thread has run, so these also need the GIL released.
"""

import collections
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbkv
from support import SGD

CONFIG = {"threads": 1, "timeout": "60s", "optimizer": SGD, "tables": [{"name": "t", "dim": 2}]}


class ThreadComm(ebbkv.Communicator):
    def __init__(self, rank, world_size, board):
        self.rank, self.world_size, self.board = rank, world_size, board
        self.started = collections.Counter()
        self.finish = {}
        self.on_wait = lambda: None

    def post(self, channel, message, finish):
        self.started[channel] += 1
        self.board[channel, self.started[channel], self.rank] = message
        self.finish[channel] = finish

    def all_reduce(self, channel, values):
        self.post(channel, values.copy(), lambda posts: np.sum(posts, axis=0, out=values))

    def all_to_all(self, channel, send, send_bytes, receive, receive_bytes):
        def finish(posts):
            assert [len(parts[self.rank]) for parts in posts] == receive_bytes
            np.concatenate([parts[self.rank] for parts in posts], out=receive)

        self.post(channel, np.split(send.copy(), np.cumsum(send_bytes[:-1])), finish)

    def poll(self, channel):
        posts = [
            self.board.get((channel, self.started[channel], r)) for r in range(self.world_size)
        ]
        if any(post is None for post in posts):
            self.on_wait()
            return False
        self.finish[channel](posts)
        return True


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


@pytest.fixture
def open_ranks():
    stores = []

    def open_all(world_size, **config):
        board = {}
        comms = [ThreadComm(rank, world_size, board) for rank in range(world_size)]
        stores.extend(together(lambda comm: ebbkv.Store(CONFIG | config, comm=comm), comms))
        return stores, comms

    yield open_all
    for store in stores:
        store.close(checkpoint=False)


def test_three_ranks_match_one(open_ranks):
    stores, _ = open_ranks(3, gradient_reduce="sum")
    ids = [np.arange(30), np.arange(20, 60), np.arange(0)]

    def train(store, own_ids):
        for _ in range(3):
            batch = store.forward(own_ids, np.arange(len(own_ids) + 1))
            batch.backward(batch.output + 1)
            store.step()
        return store.lookup(np.arange(60), np.arange(61)).output

    with ebbkv.Store(CONFIG) as alone:
        expected = train(alone, np.concatenate(ids))
    for rows in together(lambda store: train(store, ids[store.rank]), stores):
        np.testing.assert_allclose(rows, expected, atol=1e-6)
    for store in stores:
        held = np.concatenate([chunk for chunk, _ in store.items("t")])
        assert set(store.owner(held)) == {store.rank}
    sums = together(lambda store: store.all_reduce([store.rank, -1]).tolist(), stores)
    assert sums == [[3, -3]] * 3


@pytest.mark.parametrize("call", ["forward", "lookup", "backward", "all_reduce"])
def test_what_python_refuses_on_one_rank_fails_on_all(open_ranks, call):
    def attempt(store):
        batch = store.forward([1], [0, 1])
        value = "bad" if store.rank == 1 else 1
        arguments = {"backward": ([batch], [[[value, value]]]), "all_reduce": ([value],)}
        with pytest.raises(ebbkv.InvalidArgumentError, match="must be" if store.rank else "rank 1"):
            getattr(store, call)(*arguments.get(call, ([value], [0, 1])))
        batch.backward(np.ones((1, 2)))

    together(attempt, open_ranks(2)[0])


def test_ranks_agree_on_touch(open_ranks):
    def attempt(store):
        store.forward(np.arange(10), [0, 10]).release()
        before = store.lookup(np.arange(20), np.arange(21)).output
        with pytest.raises(ebbkv.RankMismatchError, match="touch"):
            store.forward([1], [0, 1], touch=store.rank)
        store.forward(np.arange(20), [0, 20], touch=False).backward(np.ones((1, 2)))
        moved = before - store.lookup(np.arange(20), np.arange(21)).output
        np.testing.assert_allclose(moved[:, 0], [0.1] * 10 + [0] * 10, atol=1e-6)
        return store.read("t", np.arange(20), details=True)[2]["counts"]

    assert sum(together(attempt, open_ranks(2)[0])).tolist() == [2] * 10 + [0] * 10


def test_different_calls_are_named(open_ranks):
    def attempt(store):
        with pytest.raises(ebbkv.RankMismatchError, match="forward") as caught:
            store.forward([1], [0, 1]) if store.rank else store.close()
        assert "close" in str(caught.value)

    together(attempt, open_ranks(2)[0])


def test_an_absent_rank_times_out(open_ranks):
    stores, _ = open_ranks(2, timeout="2s")
    with pytest.raises(ebbkv.RankTimeoutError, match="forward"):
        stores[0].forward([1], [0, 1])


def test_a_failing_communicator_is_the_cause(open_ranks):
    stores, comms = open_ranks(2)
    comms[0].on_wait = lambda: 1 / 0
    with pytest.raises(ebbkv.CommError, match="ZeroDivisionError") as caught:
        stores[0].forward([1], [0, 1])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("attempt", range(5))
def test_ctrl_c_ends_a_wait_on_another_rank(open_ranks, attempt):
    stores, comms = open_ranks(2)
    waiting = threading.Event()
    comms[0].on_wait = waiting.set

    def press():
        waiting.wait()
        threading.Event().wait(0.003 * attempt)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        stores[0].forward([1], [0, 1])
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert stores[0].stats()["step"] == 0
