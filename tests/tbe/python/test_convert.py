"""convert, changes, restore into other tables, and attached files."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ebbkv
import support
from support import SPILLING

COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
LONG = bool(os.environ.get("EBBKV_LONG_TESTS"))
TABLES = [
    {"name": "a", "dim": 4, "optimizer": {"type": "adam", "lr": 0.1}},
    {"name": "b", "dim": 4, "features": ["x", "y"], "eviction": {"admit_after": 2}},
]
IDS = np.arange(200)


def train(store, ids):
    ids, features = np.asarray(ids), len(store.features)
    batch = store.forward(np.tile(ids, features), np.arange(len(ids) * features + 1))
    batch.backward(batch.output + 1)
    store.step(1000 + 10 * store.stats()["step"])


def columns(store, table):
    """Everything of the table's rows, by id."""
    chunks = [{"ids": i, "rows": r, **more} for i, r, more in store.items(table, details=True)]
    order = np.argsort(np.concatenate([chunk["ids"] for chunk in chunks]))
    return {name: np.concatenate([c[name] for c in chunks])[order] for name in chunks[0]}


def reading(path, **options):
    return ebbkv.Store({"threads": 1}, path=path, readonly=True, **options)


def saved(path, table, **options):
    with reading(path, **options) as reader:
        return columns(reader, table)


@pytest.fixture
def trainer(tmp_path):
    config = {"threads": 1, "eviction": SPILLING}
    with ebbkv.Store(config, path=tmp_path / "source", tables=TABLES) as store:
        for step in range(3):
            train(store, IDS[40 * step :])
        store.forward([999], [0, 1], features=["x"]).release()
        store.set_lr(0.5)
        store.checkpoint()
        yield store


@pytest.fixture
def source(trainer, tmp_path):
    return tmp_path / "source"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.mark.parametrize("way", ["convert", "command", "restore"])
def test_a_dtype_an_optimizer_and_a_name_change_and_nothing_else(trainer, source, dest, way):
    tables = [
        TABLES[0] | {"name": "c", "dtype": "fp16"},
        TABLES[1] | {"optimizer": {"type": "adagrad", "lr": 0.25}},
    ]
    if way == "convert":
        options = {"rename": {"a": "c"}, "dtype": {"a": "fp16"}, "optimizer": {"b": "adagrad"}}
        assert ebbkv.convert(source, dest, **options)["written"] == 2 * len(IDS) + 1
    elif way == "command":
        words = "--rename", "a=c", "--dtype", "a=fp16", "--optimizer", "b=adagrad"
        assert "step 3" in support.run(COMMAND, "convert", source, dest, *words)
        assert "converted with keep 2" in support.run(COMMAND, "info", dest)
    with ebbkv.Store(path=dest, tables=tables) as store:
        if way == "restore":
            assert store.restore(dir=source, rename={"a": "c"}) == 3
        a, b = columns(trainer, "a"), columns(trainer, "b")
        rounded = a["rows"].astype(np.float16).astype(np.float32)
        np.testing.assert_equal(columns(store, "c"), a | {"rows": rounded})
        np.testing.assert_equal(columns(store, "b"), b | {"state": np.zeros((len(IDS) + 1, 4))})
        assert [(t.lr, t.steps) for t in store.tables.values()] == [(0.5, 3), (0.25, 0)]
        assert store.stats()["step"] == 3
    assert way == "restore" or list(reading(dest).features) == ["c", "x", "y"]


def test_opening_with_other_tables_names_the_way_forward(trainer, source):
    trainer.close()
    for tables in (TABLES[:1], [TABLES[0] | {"dtype": "bf16"}, TABLES[1]]):
        with pytest.raises(ebbkv.IncompatibleError, match="ebbkv convert"):
            ebbkv.Store(path=source, tables=tables)
    expected = saved(source, "a")
    ebbkv.convert(source, source, tables=["a"])
    with ebbkv.Store(path=source, tables=TABLES[:1]) as store:
        np.testing.assert_equal(columns(store, "a"), expected)
        assert store.checkpoints() == [3, 3]


def test_convert_names_what_is_wrong_and_writes_nothing(trainer, source, dest):
    for options, cause in [
        ({"tables": ["a", "bb"]}, 'no table "bb"'),
        ({"tables": "a"}, "a list of names"),
        ({"tables": []}, "is empty"),
        ({"tables": ["a"], "dtype": {"b": "fp16"}}, "leaves out"),
        ({"rename": {"a": "b"}}, "two tables would be named"),
        ({"rename": {"a": ""}}, "name"),
        ({"dtype": "fp61"}, "fp61"),
        ({"dtype": "int8"}, "optimizer: none"),
        ({"optimizer": 3}, "must be a name"),
        ({"step": 7}, "it has: 3"),
    ]:
        with pytest.raises(ebbkv.Error, match=cause):
            ebbkv.convert(source, dest, **options)
    with pytest.raises(ebbkv.NotFoundError):
        ebbkv.convert(dest, source)
    with pytest.raises(ebbkv.LockedError):
        ebbkv.convert(source, source)
    assert not dest.exists()
    trainer.write("a", [5], [[1, 2, 3, 1e6]])
    trainer.checkpoint()
    with pytest.raises(ebbkv.IncompatibleError, match='id 5 of table "a"'):
        ebbkv.convert(source, dest, dtype="int8", optimizer="none")
    assert not list(dest.glob("*/*"))


def test_convert_does_not_take_the_place_of_a_trainers_work(source, dest, tmp_path):
    ebbkv.convert(source, dest)
    with ebbkv.Store(path=dest, tables=TABLES) as store:
        train(store, IDS)
    with ebbkv.Store(path=tmp_path / "other", tables=TABLES) as store:
        store.step()
    with pytest.raises(ebbkv.IncompatibleError, match="a trainer's later"):
        ebbkv.convert(source, dest)
    with pytest.raises(ebbkv.IncompatibleError, match="another store's"):
        ebbkv.convert(source, tmp_path / "other")


def test_restore_refuses_what_it_cannot_match(source, open_store):
    store = open_store({"name": "c", "dim": 4}, {"name": "d", "dim": 5})
    store.write("c", [1], [[1, 1, 1, 1]])
    for rename, cause in [
        (None, "none of the store's tables"),
        ({"e": "c"}, 'no table "e"'),
        ({"a": "e"}, 'no table named "e"'),
        ({"a": "c", "b": "c"}, "two tables"),
        ({"a": "d"}, "dim 4"),
    ]:
        with pytest.raises(ebbkv.Error, match=cause):
            store.restore(dir=source, rename=rename)
    assert store.read("c", [1])[0].all()


def test_a_reader_follows_tables_that_swap_their_names(tmp_path):
    tables = [{"name": name, "dim": 1} for name in "ab"]
    with ebbkv.Store(path=tmp_path, tables=tables) as store:
        store.write("a", [1, 2], [[1], [1]])
        store.write("b", [1], [[2]])
        store.checkpoint()
        with reading(tmp_path) as reader:
            store.restore(rename={"a": "b", "b": "a"})
            store.step()
            store.checkpoint()
            reader.refresh()
            assert reader.lookup([1, 1], [0, 1, 2]).output.tolist() == [[2, 1]]
            chunks = [[part.tolist() for part in c] for c in reader.changes("a", since=0)]
    assert chunks == [[[1], [[2]], []], [[], [], [2]]]


@pytest.mark.parametrize("base_is_kept", [True, False])
def test_a_repeat_writes_and_pushes_only_the_changes(tmp_path, dest, base_is_kept):
    source, url, count = tmp_path / "path", tmp_path / "url", 30_000
    options = {"dtype": "int8", "optimizer": "none"}
    config = {"keep_checkpoints": 1 + base_is_kept}
    with ebbkv.Store(config, path=source, tables=[{"name": "t", "dim": 64}]) as store:
        train(store, np.arange(count))
        store.checkpoint()
        ebbkv.convert(source, dest, **options)
        whole = ebbkv.push(dest, url)["bytes"]
        train(store, np.arange(0, count, 100))
        store.erase("t", [1, 2, 3], purge=False)
    done = ebbkv.convert(source, dest, **options)
    assert done == {"step": 2, "written": count // 100, "removed": 3, "damaged": 0}
    assert ebbkv.push(dest, url)["bytes"] < 0.03 * whole
    assert ebbkv.convert(source, dest, **options)["written"] == 0
    assert len(list(dest.glob("checkpoints/*"))) == 2
    ebbkv.convert(source, tmp_path / "anew", **options)
    np.testing.assert_equal(saved(dest, "t"), saved(tmp_path / "anew", "t"))


@pytest.mark.parametrize("removed_before", [False, True])
def test_a_purge_reaches_the_conversion(trainer, source, dest, removed_before):
    secret = np.float32([1.2345, 2.3456, 3.4567, 4.5678])

    def is_published():
        trainer.step(2000)
        trainer.checkpoint()
        ebbkv.convert(source, dest, optimizer="none")
        files = max(dest.glob("checkpoints/*")).glob("*/*")
        return any(secret.tobytes() in file.read_bytes() for file in files)

    trainer.write("a", [7], [secret])
    assert is_published()
    if removed_before:
        trainer.erase("a", [7], purge=False)
        is_published()
    trainer.erase("a", [7])
    assert not is_published()


def test_convert_can_skip_damaged_rows(trainer, source, dest):
    expected = columns(trainer, "a")
    trainer.close()
    pattern = expected["rows"][150].tobytes()
    for file in source.glob("checkpoints/*/rank-0/*.sst"):
        file.write_bytes(file.read_bytes().replace(pattern, bytes(16)))
    with pytest.raises(ebbkv.CorruptError, match="skip_damaged"):
        ebbkv.convert(source, dest)
    assert ebbkv.convert(source, dest, skip_damaged=True)["damaged"] == 1
    np.testing.assert_equal(
        saved(dest, "a"), {k: np.delete(v, 150, 0) for k, v in expected.items()}
    )


@pytest.mark.skipif(not LONG, reason="it writes 1.3 GB: set EBBKV_LONG_TESTS=1")
def test_a_table_of_ten_times_the_memory_limit_converts_under_it(tmp_path, dest):
    limit, dim, chunk = 96 << 20, 64, 1 << 16
    count = 10 * limit // (4 * dim)
    with ebbkv.Store(path=tmp_path / "path", tables=[{"name": "t", "dim": dim}]) as store:
        for ids in np.arange(count).reshape(-1, chunk):
            store.write("t", ids, np.ones((chunk, dim)))
    # A process's peak counts from its fork, so a small one starts the command.
    starter = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2][2])"
    words = [COMMAND, "convert", tmp_path / "path", dest, "--dtype=int8", "--optimizer=none"]

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    output = support.run(sys.executable, "-c", starter, *words, preexec_fn=limit_memory)
    assert f"wrote {count} rows" in output and int(output.split()[-1]) << 10 <= limit
    print(f"{output.split()[-1]} KiB at the peak")

    with subprocess.Popen([*words[:-2], "--dtype=fp16"]) as second:
        while len(list(dest.glob("scratch/*/*/*.sst"))) < 3:
            assert second.poll() is None
        second.kill()
    with reading(dest) as reader:
        assert reader.tables["t"].dtype == "int8" and reader.read("t", [count - 1])[0].all()


def test_export_since_gives_the_changed_rows_and_the_removed_ids(trainer, source, tmp_path):
    trainer.write("b", [3, 500], [[3] * 4, [5] * 4])
    trainer.write("b", [4], [[0] * 4], admitted=[False])
    trainer.erase("b", [5], purge=False)
    trainer.step(2000)
    trainer.checkpoint()
    words = COMMAND, "export", source, "--out", tmp_path, "--table=b", "--json"
    report = json.loads(support.run(*words, "--since=3"))["tables"]["b"]
    ids, rows, removed = (
        np.load(tmp_path / f"b.{part}.npy") for part in ("ids", "rows", "removed")
    )
    assert {3, 500} <= set(ids.tolist()) and len(ids) < len(IDS) // 2
    np.testing.assert_array_equal(rows, trainer.read("b", ids)[0])
    assert set(removed.tolist()) - {999} == {4, 5} and report["removed"] == len(removed)
    assert (
        "it has: 3, 4" in subprocess.run([*words, "--since=2"], capture_output=True).stderr.decode()
    )


def test_changes_needs_a_reader_and_a_kept_step_and_outlives_a_refresh(trainer, source):
    with pytest.raises(ebbkv.StateError, match="readonly"):
        trainer.changes("a", since=3)
    train(trainer, IDS)
    trainer.checkpoint()
    expected = columns(trainer, "a")
    with reading(source) as reader:
        with pytest.raises(ebbkv.NotFoundError, match="it has: 3, 4"):
            reader.changes("a", since=2)
        assert not list(reader.changes("a", since=4))
        changes = reader.changes("a", since=3)
        for _ in range(2):
            train(trainer, IDS)
            trainer.checkpoint()
        with pytest.raises(ebbkv.NotFoundError, match="refresh first"):
            reader.changes("a", since=5)
        reader.refresh()
    ((ids, rows, removed),) = changes
    assert not len(removed) and not list(changes)
    np.testing.assert_array_equal(rows[np.argsort(ids)], expected["rows"])


@pytest.mark.parametrize("goes_back", [False, True])
def test_changes_refuses_a_step_that_the_path_has_reached_twice(trainer, source, dest, goes_back):
    """Whoever applied the first checkpoint of step 7 would never hear of the erased row."""

    def save(steps):
        for _ in range(steps):
            train(trainer, IDS[1:])
            trainer.checkpoint()
        shutil.rmtree(dest, ignore_errors=True)
        ebbkv.convert(source, dest)

    trainer.checkpoint(dest.with_name("step 3"))
    save(4)
    if goes_back:
        trainer.restore(dir=dest.with_name("step 3"))
    assert trainer.erase("a", IDS[:1]) == 1
    trainer.checkpoint()
    save(4 if goes_back else 0)
    for path in (source, dest):
        with reading(path) as reader, pytest.raises(ebbkv.NotFoundError, match="step 7 more than"):
            reader.changes("a", since=7)
    words = [COMMAND, "export", source, "--since=7", "--out", dest.with_name("out")]
    assert b"apply all rows again" in subprocess.run(words, capture_output=True).stderr
    save(2)
    with reading(source) as reader:
        assert sum(len(ids) for ids, _, _ in reader.changes("a", since=8)) >= len(IDS) - 1


def test_a_row_that_only_a_rule_hides_counts_as_removed(tmp_path, dest):
    """One expired row among thousands is not worth the collector's while, so its bit stays live."""
    path, ids = tmp_path / "path", np.arange(5000)
    eviction = {"triggers": {"ID_COUNT": {"above": 10**6, "target": 0}}}
    table = {"name": "t", "dim": 1, "eviction": {"expire": {"ttl": "3 steps"}}}
    with ebbkv.Store({"eviction": eviction}, path=path, tables=[table]) as store:
        for step in range(5):
            if step == 2:
                store.write("t", ids, np.ones((len(ids), 1)), last_steps=np.where(ids == 7, 1, 3))
            store.step()
            if step in (2, 4):
                store.evict()
                store.checkpoint()
                done = ebbkv.convert(path, dest)
    assert (done["written"], done["removed"]) == (0, 1)
    for since, step, expected in ((3, 5, [[], [], [7]]), (5, 3, [[7], [[1]], []])):
        with reading(path, step=step) as reader:
            (chunk,) = reader.changes("t", since=since)
        assert [part.tolist() for part in chunk] == expected


@pytest.mark.parametrize("version", [1, 2])
def test_changes_reach_back_to_an_older_format(tmp_path, version, monkeypatch):
    monkeypatch.setattr(ebbkv._store, "_CHUNK_FLOATS", 16 * 5)
    shutil.copytree(support.ROOT / f"tests/tbe/checkpoint/format-{version}", tmp_path / "path")
    with reading(tmp_path / "path") as reader:
        tables = [{k: v for k, v in t.items() if k != "eviction"} for t in reader.config["tables"]]
        before = columns(reader, "t1")["ids"]
    with ebbkv.Store(path=tmp_path / "path", tables=tables) as store:
        store.erase("t1", before[::2])
        store.step(2000)
    with reading(tmp_path / "path") as reader:
        gone = np.concatenate([removed for _, _, removed in reader.changes("t1", since=12)])
        reader.refresh(12)
        back = np.concatenate([ids for ids, _, _ in reader.changes("t1", since=13)])
    assert sorted(gone) == list(before[::2]) and sorted(back) == list(before)


# ---- Attached files ----

ODD_NAMES = ["dense.pt", "MANIFEST", 'a "b" [*] é%20?#']


def attached(store):
    return {name: Path(file).read_text() for name, file in store.files().items()}


def attach(store, folder, **options):
    """Each file holds its name and the step."""
    store.step(2000)
    expected = {name: f"{name} {store.stats()['step']}" for name in ODD_NAMES}
    for index, text in enumerate(expected.values()):
        (folder / f"{index}").write_text(text)
    store.checkpoint(files={name: folder / f"{i}" for i, name in enumerate(expected)}, **options)
    (folder / "0").write_text("changed")
    return expected


def test_attached_files_go_wherever_their_checkpoint_goes(trainer, source, dest, tmp_path):
    first = attach(trainer, tmp_path, wait=False)
    trainer.wait_checkpoint()
    server = tmp_path / "server"

    def publish():
        ebbkv.convert(source, dest, dtype="int4", optimizer="none")
        ebbkv.push(dest, tmp_path / "url")
        ebbkv.pull(tmp_path / "url", server)

    publish()
    with reading(server) as reader:
        for _ in range(3):
            last = attach(trainer, tmp_path)
            publish()
            assert attached(reader) == first
        reader.refresh()
        assert attached(reader) == last
    publish()
    assert [len(list(p.glob("checkpoints/*"))) for p in (source, dest, server)] == [2, 2, 2]

    trainer.close()
    np.save(tmp_path / "rows.npy", np.ones((3, 4)))
    support.run(COMMAND, "import", source, "--table=a", "--rows", tmp_path / "rows.npy")
    with ebbkv.Store(path=source, tables=TABLES) as store:
        assert attached(store) == last
        store.restore(6)
        assert attached(store)["dense.pt"] == "dense.pt 6"


def test_a_checkpoint_keeps_the_attached_files_unless_a_step_has_passed(trainer, source, tmp_path):
    def served():
        with reading(source) as reader:
            return attached(reader)

    first, last = attach(trainer, tmp_path), attach(trainer, tmp_path)
    trainer.erase("a", IDS[:1])
    trainer.close()
    assert served() == last
    with ebbkv.Store(path=source, tables=TABLES) as store:
        store.erase("a", IDS[:2])
    assert served() == last and len(list(source.glob("checkpoints/*"))) == 2
    with ebbkv.Store(path=source, tables=TABLES) as store:
        store.restore(4)
        store.checkpoint()
        assert served() == first
        store.step(2000)
    assert served() == {}


def test_a_damaged_attached_file_is_named_and_never_served(trainer, source, dest, tmp_path):
    first = attach(trainer, tmp_path)
    with reading(source) as reader:
        attach(trainer, tmp_path)
        (max(source.glob("checkpoints/*")) / "files/dense.pt").write_text("dense.pt 0")
        for call in (
            reader.refresh,
            trainer.restore,
            trainer.checkpoint,
            lambda: ebbkv.convert(source, dest),
            lambda: ebbkv.push(source, tmp_path / "url"),
        ):
            with pytest.raises(ebbkv.CorruptError, match=r"dense\.pt"):
                call()
        assert attached(reader) == first
    ebbkv.convert(source, dest, skip_damaged=True)
    assert set(reading(dest).files()) == set(ODD_NAMES[1:])


def test_a_file_that_cannot_be_attached_leaves_no_checkpoint(trainer, source, tmp_path):
    for files, cause in [
        *(({name: __file__}, "cannot name") for name in ("", "..", "a/b", "a\n", "a" * 256)),
        ({"a": tmp_path / "absent"}, "absent"),
        ({"a": tmp_path}, "directory"),
        ({"a": None}, "NULL"),
        ([__file__], "must be a dict"),
    ]:
        with pytest.raises(ebbkv.Error, match=cause):
            trainer.checkpoint(files=files)
    assert len(list(source.glob("checkpoints/*"))) == 1 and trainer.files() == {}
