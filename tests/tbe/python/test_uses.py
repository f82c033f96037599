"""A forward pass writes its counts late. Whatever comes before the backward pass must see them."""

import numpy as np
import pytest

import ebbkv

TABLE = {"name": "t", "dim": 4}
IDS = np.array([1, 1, 1, 2, 9, 9])  # 9 is new, and the others have been used once


@pytest.fixture
def begun(tmp_path):
    """A store at step 2 whose rows are clean, and an open batch."""
    config = {"eviction": {"half_life": "1 steps"}}
    with ebbkv.Store(config, path=tmp_path, tables=[TABLE]) as store:
        store.forward([1, 2, 3], [0, 3]).release()
        store.step()
        store.checkpoint()
        yield store, store.forward(IDS, [0, len(IDS)], scores=np.ones(len(IDS)))


def check_uses(store, counts=(3.5, 1.5, 1, 2)):
    details = store.read("t", [1, 2, 3, 9], details=True)[2]
    assert details["counts"].tolist() == list(counts)
    assert details["scores"].tolist() == [3, 1, 0, 2]
    assert details["last_steps"].tolist() == [2, 2, 1, 2]


BETWEEN = {
    "nothing": lambda store: None,
    "read": check_uses,
    "a step": lambda store: store.step(),
    "a round": lambda store: store.evict(),
    "another half_life": lambda store: store.set_policy({"eviction": {"half_life": "9 steps"}}),
    "a batch that counts nothing": lambda store: store.forward([1], [0, 1], touch=False).release(),
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("between", BETWEEN)
def test_each_use_counts_once(begun, between, trains):
    store, batch = begun
    BETWEEN[between](store)
    if trains:
        batch.backward(np.ones((1, 4)))
    else:
        batch.release()
    check_uses(store)


def test_a_checkpoint_has_the_uses_of_an_open_batch(begun, tmp_path):
    store, _batch = begun
    store.checkpoint()
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        check_uses(reader)


def test_a_written_count_replaces_the_uses_before_it(begun):
    store, batch = begun
    store.write("t", [1], np.zeros((1, 4)), counts=[7])
    batch.backward(np.ones((1, 4)))
    check_uses(store, (7, 1.5, 1, 2))


def test_an_erased_row_s_uses_reach_no_other_row(begun):
    store, batch = begun
    store.erase("t", [1])
    store.forward([1], [0, 1]).release()
    batch.backward(np.ones((1, 4)))
    assert store.read("t", [1, 2, 9], details=True)[2]["counts"].tolist() == [1, 1.5, 2]
