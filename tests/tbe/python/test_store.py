"""ebbkv.Store on one rank, against NumPy."""

import copy
import logging
import threading
import tracemalloc

import numpy as np
import pytest

import ebbkv
from support import SGD, SPILLING

USER = {"name": "user", "dim": 3}
ITEM = {
    "name": "item",
    "dim": 5,
    "features": [{"name": "cart", "pooling": "mean"}, {"name": "history", "pooling": "none"}],
}


def open_batches(store):
    return store.stats()["open_batches"]


def test_forward_and_backward_follow_the_layout(open_store):
    store = open_store(USER, ITEM, optimizer=SGD)
    random = np.random.default_rng(0)
    user, item = random.normal(size=(4, 3)), random.normal(size=(4, 5))
    store.write("user", range(4), user)
    store.write("item", range(4), item)
    weights = random.normal(size=8)

    batch = store.forward([0, 1, 2, 3, 0, 1, 1, 2], [0, 2, 3, 5, 5, 6, 8], weights=weights)
    w = weights[:, None]
    expected = [
        [*(w[0] * user[0] + w[1] * user[1]), *((w[3] * item[3] + w[4] * item[0]) / 2)],
        [*(w[2] * user[2]), *np.zeros(5)],
    ]
    np.testing.assert_allclose(batch.output, expected, atol=1e-5)
    np.testing.assert_allclose(batch.rows["history"], w[5:] * item[[1, 1, 2]], atol=1e-5)

    grad, row_grad = random.normal(size=(2, 8)), random.normal(size=(3, 5))
    weight_grads = batch.backward(grad, row_grads={"history": row_grad})
    user_grads = grad[[0, 0, 1], :3]
    item_grads = np.concatenate((grad[[0, 0], 3:] / 2, row_grad))
    users, items = [0, 1, 2], [3, 0, 1, 1, 2]
    dots = [*(user_grads * user[users]).sum(1), *(item_grads * item[items]).sum(1)]
    np.testing.assert_allclose(weight_grads, dots, atol=1e-5)
    np.subtract.at(user, users, 0.1 * w[:3] * user_grads)
    np.subtract.at(item, items, 0.1 * w[3:] * item_grads)
    np.testing.assert_allclose(store.read("user", range(4))[0], user, atol=1e-5)
    np.testing.assert_allclose(store.read("item", range(4))[0], item, atol=1e-5)


def test_backward_of_several_batches_updates_once(open_store):
    store = open_store({**USER, "init": {"type": "zeros"}}, optimizer={"type": "adagrad", "lr": 1})
    batches = [store.forward([7], [0, 1]) for _ in range(2)]
    grads = [np.full((1, 3), 1.0), np.full((1, 3), 3.0)]
    assert store.backward(batches, grads, grad_scale=0.5) == [None, None]
    rows, _, details = store.read("user", [7], details=True)
    np.testing.assert_allclose(rows, -1)
    np.testing.assert_allclose(details["state"], 4)
    with pytest.raises(ebbkv.InvalidArgumentError, match="already"):
        batches[0].backward(grads[0])


def test_lookup_names_features_and_creates_nothing(open_store):
    store = open_store(USER, ITEM)
    store.write("user", [1], [[1, 2, 3]])
    store.write("item", [1], [[4, 5, 6, 7, 8]])
    out = np.full((2, 8), np.nan, np.float32)
    result = store.lookup([1, 9, 9, 1], [0, 1, 2, 3, 4], features=["cart", "user"], out=out)
    assert result.output is out and result.rows == {}
    assert out.tolist() == [[4, 5, 6, 7, 8, 0, 0, 0], [0, 0, 0, 0, 0, 1, 2, 3]]
    assert store.read("user", [1, 9])[1].tolist() == [True, False]


def test_empty_batches_and_bags(open_store):
    store = open_store(USER, ITEM)
    batch = store.forward([], [0])
    assert batch.output.shape == (0, 8) and batch.rows["history"].shape == (0, 5)
    batch.backward(batch.output, row_grads=batch.rows)
    assert store.lookup([], [0] * 7).output.tolist() == [[0] * 8] * 2


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: ids.astype(np.int32),
        lambda ids: ids.view(np.uint64),
        lambda ids: ids.astype(">i8"),
        lambda ids: np.repeat(ids, 2)[::2],
        lambda ids: np.frombuffer(b"\0" + ids.tobytes(), np.int64, offset=1),
        lambda ids: [5, -3, 2**64 - 1, 0],
    ],
)
def test_every_form_of_ids_names_the_same_rows(open_store, form):
    store = open_store(USER)
    ids = np.array([5, -3, -1, 0])
    expected = store.forward(ids, np.arange(5)).output
    assert len(np.unique(expected, axis=0)) == 4
    found = store.lookup(form(ids), np.arange(5, dtype=np.int32)).output
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_contiguous_ids_are_not_copied(open_store, dtype):
    store = open_store(USER)
    ids = np.zeros(200_000, dtype)
    tracemalloc.start()
    store.forward(ids, [0, len(ids)]).backward(np.ones((1, 3)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.nbytes / 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ids": [1.5, 2]}, "ids must be integers"),
        ({"ids": np.ones(2)}, "ids must be integers"),
        ({"ids": [[1, 2]]}, "one dimension"),
        ({"ids": [1, 2**64]}, r"ids\[1\].*beyond 64 bits"),
        ({"offsets": None}, "offsets"),
        ({"offsets": []}, "offsets"),
        ({"offsets": [0, 1, 2]}, "offsets"),
        ({"offsets": [0, 2, 1, 2]}, r"offsets\[2\]"),
        ({"offsets": [0, 1, 1, 2**62]}, r"offsets\[3\]"),
        ({"offsets": [0, 0, -(2**62), 2]}, r"offsets\[2\]"),
        ({"weights": [1.0]}, r"weights must have shape \(2,\)"),
        ({"scores": ["a", "b"]}, "scores must be numbers"),
        ({"features": "user"}, "list of names"),
        ({"features": ["user", "cart", "histroy"]}, "histroy"),
        ({"features": ["user\0", "cart", "history"]}, "NUL"),
        ({"out": np.empty((1, 8))}, "out must be"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(open_store, arguments, cause):
    store = open_store(USER, ITEM)
    with pytest.raises(ebbkv.InvalidArgumentError, match=cause):
        store.forward(**{"ids": [1, 2], "offsets": [0, 1, 1, 2], **arguments})
    assert open_batches(store) == 0
    assert list(store.items("user")) == list(store.items("item")) == []


def test_a_bad_gradient_leaves_the_batch_open(open_store):
    store = open_store(USER, ITEM, optimizer=SGD)
    batch = store.forward([1, 2], [0, 1, 1, 2])
    grad, row_grads = np.ones((1, 8)), {"history": np.ones((1, 5))}
    with pytest.raises(ebbkv.InvalidArgumentError, match=r"shape \(1, 8\)"):
        batch.backward(grad.T, row_grads=row_grads)
    with pytest.raises(ebbkv.InvalidArgumentError, match="history"):
        batch.backward(grad)
    with pytest.raises(ebbkv.NotFiniteError):
        batch.backward(grad * np.inf, row_grads=row_grads)
    with pytest.raises(ebbkv.InvalidArgumentError, match="this store's"):
        open_store(USER).backward([batch], [grad])
    batch.backward(grad, row_grads=row_grads)
    np.testing.assert_allclose(store.read("user", [1])[0], batch.output[:, :3] - 0.1, atol=1e-6)


def test_released_and_dropped_batches_close(open_store):
    store = open_store(USER)
    first, second = store.forward([1], [0, 1]), store.forward([2], [0, 1])
    first.release()
    first.release()
    assert open_batches(store) == 1
    del second
    assert open_batches(store) == 0


def test_rows_move_between_stores_with_their_details(open_store):
    source = open_store({"name": "t", "dim": 4096}, optimizer={"type": "adam"}, eviction=SPILLING)
    ids = np.arange(-300, 300)
    batch = source.forward(np.tile(ids, 2), np.arange(1201), scores=np.full(1200, 0.25))
    batch.backward(batch.output)
    source.step(now=1000)
    source.evict()
    source.erase("t", ids[:10])
    assert source.stats()["tables"]["t"]["spilled"] > 500

    target = open_store({"name": "t", "dim": 4096}, optimizer={"type": "adam"})
    target.step(now=1000)
    chunks = list(source.items("t", details=True))
    assert len(chunks) > 1 and sum(len(chunk[0]) for chunk in chunks) == 590
    for chunk_ids, rows, details in chunks:
        target.write("t", chunk_ids, rows, **details)
    rows, found, details = target.read("t", ids, details=True)
    assert found.tolist() == [False] * 10 + [True] * 590
    assert set(details["counts"][10:]) == {2} and set(details["scores"][10:]) == {0.5}
    np.testing.assert_equal((rows, found, details), source.read("t", ids, details=True))
    with pytest.raises(ebbkv.InvalidArgumentError, match="no 'count'"):
        target.write("t", ids, rows, count=details["counts"])
    with pytest.raises(ebbkv.InvalidArgumentError, match="no table 'u'"):
        target.items("u")


def all_items(store):
    ids, rows, details = zip(*store.items("t", details=True), strict=True)
    columns = {key: np.concatenate([chunk[key] for chunk in details]) for key in details[0]}
    return np.concatenate(ids), np.concatenate(rows), columns


@pytest.mark.parametrize("first_now", [None, 10, 1e9])
def test_write_keeps_last_uses_and_admission_from_another_store(open_store, tmp_path, first_now):
    table = {"name": "t", "dim": 2, "eviction": {"admit_after": 2}}
    source = open_store(table)
    for step in range(40):
        source.forward([step, step // 4], [0, 2]).release()
        source.step(now=5000 + 60 * step)
    ids, rows, details = given = all_items(source)
    assert 0 < details["admitted"].sum() < 40 and len(set(details["last_times"])) > 30

    target = open_store(table, eviction=SPILLING, path=tmp_path)
    target.write("t", ids[::2], np.ones((20, 2)))
    if first_now:
        target.step(now=first_now)
    target.checkpoint(wait=False)
    target.write("t", ids, rows, **details)
    np.testing.assert_equal(all_items(target), given)
    target.wait_checkpoint()
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        assert all_items(reader)[1].tolist() == [[1, 1]] * 20
        reader.refresh(target.checkpoint())
        np.testing.assert_equal(all_items(reader), given)


def test_imported_times_count_toward_expiry(open_store):
    store = open_store({"name": "t", "dim": 1, "eviction": {"expire": {"ttl": "1h"}}})
    store.step(now=1e9)
    store.write("t", [1, 2, 3], np.ones((3, 1)), last_times=[1e9 - 4000, 1e9 - 3000, 1e9 + 4000])
    store.step(now=1e9)
    store.evict()
    assert store.read("t", [1, 2, 3])[1].tolist() == [False, True, True]


def test_rows_from_a_later_step_leave_before_those_in_use(open_store):
    triggers = {"ID_COUNT": {"above": 500, "target": 200}}
    eviction = {"check_interval": 2, "action": "drop", "triggers": triggers}
    store = open_store({"name": "t", "dim": 1}, eviction=eviction)
    store.write("t", range(1000), np.ones((1000, 1)), last_steps=np.full(1000, 9000))
    for _ in range(10):
        store.forward(range(-100, 0), [0, 100]).release()
        store.step()
    table = store.stats()["tables"]["t"]
    assert table["rows_in_memory"] <= 210 and table["inserts"] == 1100


def test_an_open_batch_skips_a_row_that_has_lost_its_vector(open_store):
    store = open_store({"name": "t", "dim": 1, "optimizer": {"type": "sgd", "lr": 1}})
    store.write("t", [1, 2], [[1], [2]])
    batch = store.forward([1, 2], [0, 1, 2])
    store.write("t", [1], [[0]], admitted=[0])
    batch.backward([[1], [1]])
    rows, found, details = store.read("t", [1, 2], details=True)
    assert rows.tolist() == [[0], [1]] and found.all() and details["admitted"].tolist() == [0, 1]


def test_a_policy_file_and_tables_merge(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("optimizer: {lr: 0.5}\ntables: [{name: item, optimizer: {lr: 0.25}}]\n")
    tables = [{"name": "item", "dim": np.int64(2)}, {"name": "naïve 🙂", "dim": 3}]
    with ebbkv.Store([policy, {"scratch": tmp_path}], tables=tables) as store:
        assert store.tables["item"] == ebbkv.Table("item", 2, 1, "fp32", 0.25)
        assert store.features["naïve 🙂"] == ebbkv.Feature("naïve 🙂", "naïve 🙂", 3, "sum")
        assert store.tables["naïve 🙂"].lr == 0.5
        store.set_lr(0.125, "item")
        assert [table.lr for table in store.tables.values()] == [0.125, 0.5]


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"optimiser": {}}, "optimizer"), ({"seed": {1}}, "not a string"), (3, "path or a dict")],
)
def test_a_bad_config_is_named(config, cause):
    with pytest.raises(ebbkv.ConfigError, match=cause):
        ebbkv.Store(config, tables=[USER])


def test_checkpoints_resume_and_refresh(tmp_path):
    path = tmp_path / "store"
    with ebbkv.Store({"keep_checkpoints": 20}, path=path, tables=[USER]) as store:
        for step in range(1, 19):
            store.write("user", [1], [[step] * 3])
            store.step()
            assert store.checkpoint() == step
        assert store.checkpoints() == list(range(1, 19))
        with pytest.raises(ebbkv.LockedError):
            ebbkv.Store(path=path, tables=[USER])
        store.checkpoint(tmp_path / "copy")
    with ebbkv.Store(path=path, readonly=True, step=3) as reader:
        assert reader.lookup([1], [0, 1]).output[0, 0] == 3
        assert reader.refresh() == 18
        assert reader.lookup([1], [0, 1]).output[0, 0] == 18
        with pytest.raises(ebbkv.StateError):
            reader.forward([1], [0, 1])
    with ebbkv.Store(path=tmp_path / "copy", tables=[USER]) as copied:
        assert copied.read("user", [1])[0][0, 0] == 18
    with pytest.raises(ebbkv.NotFoundError):
        ebbkv.Store(path=path, tables=[USER], step=99)


def test_a_with_block_saves_unless_an_exception_leaves_it(tmp_path, caplog):
    def opened():
        return ebbkv.Store(path=tmp_path, tables=[USER])

    with opened() as store:
        store.write("user", [1], [[1, 1, 1]])
    with pytest.raises(KeyError), opened() as store:
        store.write("user", [2], [[1, 1, 1]])
        raise KeyError
    opened().write("user", [3], [[1, 1, 1]])
    with opened() as store:
        assert store.read("user", [1, 2, 3])[1].tolist() == [True, False, True]
    assert "never closed" not in caplog.text


def test_restore_goes_back_to_a_checkpoint(tmp_path):
    with ebbkv.Store(path=tmp_path / "own", tables=[USER]) as store:
        for step in (1, 2):
            store.write("user", [step], [[step] * 3])
            store.step()
            store.checkpoint(tmp_path / "copy" if step == 1 else None)
        store.forward([9], [0, 1])  # dropped at once, so it is not open
        with pytest.raises(ebbkv.InvalidArgumentError, match="whole number"):
            store.restore("1")
        assert store.restore(dir=tmp_path / "copy") == 1
        assert store.read("user", [1, 2, 9])[1].tolist() == [True, False, False]
        assert store.restore(2) == store.stats()["step"] == 2
        assert store.read("user", [1, 2, 9])[0][:, 0].tolist() == [1, 2, 0]


def test_without_touch_rows_train_but_keep_their_usage(open_store):
    table = {"name": "t", "dim": 1, "eviction": {"order": "score", "admit_after": 2}}
    store = open_store(table, eviction=SPILLING, optimizer={"type": "sgd", "lr": 1})
    seen = np.r_[0:100, 0:90]
    store.forward(seen, [0, len(seen)], scores=np.ones(len(seen))).release()
    store.step()
    store.evict()
    ids = np.arange(120)
    rows, found, usage = store.read("t", ids, details=True)
    batch = store.forward(ids, np.arange(121), touch=False)
    assert np.array_equal(batch.output, rows) and store.stats()["tables"]["t"]["disk_reads"] >= 70
    batch.backward(np.ones((120, 1)))
    store.step()
    store.evict()
    trained, still_found, later_usage = store.read("t", ids, details=True)
    assert np.array_equal(trained[:, 0], rows[:, 0] - (ids < 90))
    assert np.array_equal(still_found, found) and store.stats()["tables"]["t"]["inserts"] == 100
    np.testing.assert_equal(later_usage, usage)


def test_a_closed_store_refuses_calls_and_copies(open_store):
    store = open_store(USER)
    batch = store.forward([1], [0, 1])
    for thing in (store, batch):
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.copy(thing)
    store.close()
    store.close()
    with pytest.raises(ebbkv.StateError, match="closed"):
        batch.backward(batch.output)
    batch.release()


def test_close_waits_for_lookups_on_other_threads(open_store):
    store = open_store(USER)
    ids = np.arange(100_000)
    expected = store.forward(ids, [0, len(ids)]).output
    running, outcomes = threading.Barrier(5), []

    def serve():
        running.wait()
        try:
            while np.array_equal(store.lookup(ids, [0, len(ids)]).output, expected):
                pass
        except ebbkv.StateError:
            outcomes.append("closed")

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    running.wait()
    store.lookup(ids, [0, len(ids)])
    store.close()
    for thread in threads:
        thread.join()
    assert outcomes == ["closed"] * 4


def test_rounds_show_in_step_stats_and_logging(open_store, caplog):
    caplog.set_level(logging.INFO, "ebbkv")
    store = open_store(USER, eviction=SPILLING)
    starts = []
    for step in range(1, 21):
        store.prefetch(np.arange(100) + 100 * (step - 3), [0, 100])
        store.forward(np.arange(100) + 100 * step, [0, 100]).release()
        if store.step():
            starts.append(step)
    history = store.stats()["eviction"]["history"]
    assert starts and starts == [entry["start_step"] for entry in history]
    assert any("ID_COUNT" in record.message for record in caplog.records)
    assert 'table="user"' in store.prometheus()


def test_a_log_handler_may_drop_a_batch_but_not_call_the_store(open_store, caplog):
    caplog.set_level(logging.INFO, "ebbkv")
    store = open_store(USER, eviction=SPILLING)
    store.write("user", range(100), np.ones((100, 3)))
    batches, refused = [store.forward([1], [0, 1])], []

    def meddle(_record):
        batches.clear()
        for call in (store.stats, store.close):
            with pytest.raises(ebbkv.StateError):
                call()
            refused.append(call)

    logging.getLogger("ebbkv").addFilter(meddle)
    try:
        store.evict()
    finally:
        logging.getLogger("ebbkv").removeFilter(meddle)
    assert len(refused) >= 2 and open_batches(store) == 0
