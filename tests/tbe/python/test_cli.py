"""The `ebbkv` command, on stores that the library wrote."""

import datetime
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ebbkv
import support

ROOT = Path(__file__).resolve().parents[3]
COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
ODD_NAME = '../"é" <b>'
TABLES = [
    {"name": "item", "dim": 5, "optimizer": {"type": "adam", "lr": 0.5}},
    {"name": ODD_NAME, "dim": 1, "dtype": "fp16", "eviction": {"admit_after": 2}},
    {"name": "é" * 127, "dim": 2},
]
IDS = np.concatenate([np.arange(40_000, dtype=np.uint64), np.uint64([2**63, 2**64 - 1])])


def run(*arguments, status=0, **options):
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert bool(done.stderr) == bool(status)
    return done


def run_json(*arguments, status=0):
    report = json.loads(run(*arguments, "--json", status=status).stdout)
    assert report["ok"] == (status == 0)
    return report


def rows_at(step):
    return np.random.default_rng(step).random((len(IDS), 5), dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    """A store with checkpoints at steps 1 and 2."""
    with ebbkv.Store({}, path=tmp_path / "store", tables=TABLES) as store:
        store.write(ODD_NAME, [7], [[1.5]])
        store.forward([8], [0, 1], features=[ODD_NAME]).release()
        for step in (1, 2):
            store.write("item", IDS, rows_at(step))
            store.step()
            store.checkpoint()
    return tmp_path / "store"


@pytest.mark.parametrize("name", ["check", "info", "verify", "export"])
def test_each_command_has_help_and_names_what_is_missing(name, tmp_path):
    assert name in run("--help").stdout
    assert "--json" in run(name, "--help").stdout
    assert "expected one" in run(name, status=2).stderr
    assert "unknown option --jsno" in run(name, "x", "--jsno", status=2).stderr
    assert "missing" in run_json(name, tmp_path / "missing", status=1)["error"]
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_named():
    assert "Did you mean verify?" in run("verfy", status=2).stderr
    assert "--step takes a whole number" in run("info", "x", "--step", "-1", status=2).stderr
    assert "--out needs a value" in run("export", "x", "--out", status=2).stderr
    assert "unknown option --out" in run("info", "x", "--out", "y", status=2).stderr
    assert "--ranks takes" in run("check", "x", "--ranks", "0", status=2).stderr


def test_check_says_when_each_trigger_fires(tmp_path):
    config = tmp_path / "policy.yaml"
    config.write_text("""
        memory: {limit: 1000MB}
        eviction: {expire: {ttl: 7d}, triggers: {MEM_UTIL: {above: 50%}}}
        tables: [{name: item, eviction: {triggers: {ID_COUNT: {above: 1k}}}}]""")
    report = run_json("check", config)
    assert 0 < report["memory"]["free_bytes"] < report["memory"]["total_bytes"] == 10**9
    assert report["triggers"] == {
        "FREE_MEM": {"below_bytes": 100_000_000, "target_bytes": 150_000_000},
        "MEM_UTIL": {"above_bytes": 500_000_000, "target_bytes": 400_000_000},
        "ID_COUNT": {"item": {"above": 1000, "target": 800}},
        "ITERATION": {"every": 10000},
    }
    assert report["settings"]["tables"][0]["eviction"]["expire"] == {"ttl": "7d"}
    printed = run("check", config).stdout
    assert "under 95.4 MiB is free" in printed
    assert "item passes 1000 rows" in printed
    assert "item has no dim" in printed

    config.write_text("eviction: {triggers: {FREE_MEM: off, MEM_UTIL: {above: 50%}}}")
    report = run_json("check", config, "--ranks", "4")
    assert "FREE_MEM" not in report["triggers"]
    assert report["triggers"]["MEM_UTIL"]["above_bytes"] == report["memory"]["total_bytes"] // 8

    config.write_text("eviction: {triggers: {FREE_MEM: {below: 9TB}, MEM_UTIL: {above: 99TB}}}")
    assert run("check", config).stdout.count("Warning") == 2
    config.write_text("seed: 1\nevicton: {}")
    assert f"{config}:2: unknown key" in run("check", config, status=1).stderr


@pytest.mark.parametrize("nothing", ["", "\ufeff \r\n", "# seed: 1\n", "---\n"])
def test_check_refuses_a_file_that_sets_nothing(nothing, tmp_path):
    good, empty = tmp_path / "good.yaml", tmp_path / "empty.yaml"
    good.write_text("tables: [{name: item}]")
    empty.write_text(nothing)
    assert f"{empty} sets nothing" in run("check", empty, status=1).stderr
    assert f"{empty} sets nothing" in run("check", good, empty, status=1).stderr


def test_the_documented_configs_pass_and_what_check_prints_is_the_same_config(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/config.md").read_text(), re.DOTALL)
    assert examples
    odd = json.dumps({"path": "null", "tables": [{"name": ODD_NAME, "dim": 1}]})
    for example in [*examples, odd]:
        (tmp_path / "given").write_text(example)
        (tmp_path / "printed").write_text(run("check", tmp_path / "given").stdout)
        given, printed = (run_json("check", tmp_path / name) for name in ("given", "printed"))
        assert given["settings"] == printed["settings"]


def test_info_lists_checkpoints_and_tables(path):
    report = run_json("info", path)
    assert [(each["step"], each["ranks"]) for each in report["checkpoints"]] == [(1, 1), (2, 1)]
    files = [file for file in path.glob("checkpoints/*step-2/rank-0/*") if file.name != "SHARD"]
    assert report["checkpoints"][1]["bytes"] == sum(file.stat().st_size for file in files)
    assert report["step"] == 2
    assert report["tables"]["item"] == {
        "dim": 5,
        "dtype": "fp32",
        "optimizer": "adam",
        "lr": 0.5,
        "rows": len(IDS),
        "rows_in_memory": len(IDS),
    }
    assert report["tables"][ODD_NAME]["dtype"] == "fp16"
    assert "Tables at step 1:\n  item: dim 5" in run("info", path, "--step", "1").stdout
    assert "it has: 1, 2" in run("info", path, "--step", "3", status=1).stderr


def test_info_says_where_each_checkpoint_is_from(tmp_path):
    path = shutil.copytree(ROOT / "tests/tbe/checkpoint/format-2", tmp_path / "path")
    assert "rows" not in run_json("info", path)["tables"]["t0"]
    started = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
    config = {"eviction": support.SPILLING, "tables": [{"name": "t", "dim": 1}]}
    with ebbkv.Store(config | {"keep_checkpoints": 7}, path=tmp_path / "other") as store:
        store.write("t", range(500), np.ones((500, 1)))
        store.evict()
        store.erase("t", range(9))
        store.checkpoint(path)
    ebbkv.push(tmp_path / "other", tmp_path / "url")
    ebbkv.pull(tmp_path / "url", path, keep=5)

    report = run_json("info", path)
    old, copy, pulled = report["checkpoints"]
    (trained,) = run_json("info", tmp_path / "other")["checkpoints"]
    kinds = [(each["kind"], each.get("keep")) for each in (old, copy, pulled, trained)]
    assert kinds == [("older format", None), ("copy", None), ("pulled", 5), ("trained", 7)]
    assert "lineage" not in old and copy["lineage"] == pulled["lineage"] == trained["lineage"]
    taken = datetime.datetime.strptime(copy["time"], "%Y-%m-%dT%H:%M:%S%z")
    assert started <= taken <= datetime.datetime.now(datetime.timezone.utc)
    table = report["tables"]["t"]
    assert table["rows"] == 491 and table["rows_in_memory"] <= 20
    assert f"{copy['time']}, lineage {copy['lineage']}, copy" in run("info", copy["folder"]).stdout


def test_an_import_is_undone_as_it_says(path):
    report = import_arrays(path, "item", IDS[:2], np.full((2, 5), 77.0))
    with ebbkv.Store(path=path, tables=TABLES) as store:
        assert store.checkpoints() == [1, 2, 2] and (store.read("item", IDS[:2])[0] == 77).all()
    shutil.rmtree(report["folder"])
    with ebbkv.Store(path=path, readonly=True) as store:
        np.testing.assert_array_equal(store.read("item", IDS)[0], rows_at(2))


@pytest.mark.parametrize("victim", ["MANIFEST", "rank-0/SHARD", "rank-0/*.sst"])
def test_verify_names_the_damaged_file_and_the_whole_checkpoint(path, victim):
    assert run("verify", path).stdout.count("whole") == 2
    file = max(path.glob(f"checkpoints/*step-2/{victim}"))
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.unlink()  # another checkpoint may share it
    file.write_bytes(contents)
    report = run_json("verify", path, status=1)
    older, newer = report["checkpoints"]
    assert older["ok"] and not newer["ok"] and str(file) in newer["error"]
    assert "whole one is at step 1" in report["error"]
    run("verify", path, "--step", "1")
    assert str(file) in run("export", path, "--out", path / "out", status=1).stderr


@pytest.mark.parametrize("step", [1, 2])
def test_numpy_reads_the_exported_rows(path, tmp_path, step):
    run("export", path, *(["--step", "1", "--table", "item"] if step == 1 else []), cwd=tmp_path)
    ids, rows = (np.load(tmp_path / f"export/item.{part}.npy") for part in ("ids", "rows"))
    assert (ids.dtype, rows.dtype) == (np.uint64, np.float32)
    np.testing.assert_array_equal(np.sort(ids), IDS)
    np.testing.assert_array_equal(rows[np.argsort(ids)], rows_at(step))
    assert len(list((tmp_path / "export").iterdir())) == (2 if step == 1 else 6)


def test_export_keeps_odd_names_in_its_folder_beside_a_trainer(path, tmp_path):
    with ebbkv.Store({}, path=path, tables=TABLES):
        tables = run_json("export", path, "--out", tmp_path / "a/b")["tables"]
    odd, empty = tables[ODD_NAME], tables["é" * 127]
    assert odd["ids_file"] == f"{tmp_path}/a/b/%2E.%2F%22%C3%A9%22%20%3Cb%3E.ids.npy"
    assert (odd["rows"], odd["not_admitted"]) == (1, 1)
    assert np.load(odd["ids_file"]).tolist() == [7]
    assert np.load(odd["rows_file"]).tolist() == [[1.5]]
    assert np.load(empty["rows_file"]).shape == (0, 2)
    assert "Did you mean item?" in run_json("export", path, "--table", "itme", status=1)["error"]


def test_a_failed_export_leaves_the_earlier_one(path, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    out = tmp_path / "out"
    run("export", path, "--out", out, "--step", "1")
    before = {file: file.read_bytes() for file in out.iterdir()}
    failed = run("export", path, "--out", out, status=1, preexec_fn=limit_file_size)
    assert "item.rows.npy" in failed.stderr
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def import_arrays(path, table, ids, rows, *options, status=0):
    files = [path.with_name(f"{name}.npy") for name in ("ids", "rows")]
    for file, array in zip(files, (ids, rows), strict=True):
        file.write_bytes(array) if isinstance(array, bytes) else np.save(file, array)
    words = ("--table", table, "--ids", files[0], "--rows", files[1], *options)
    return run_json("import", path, *words, status=status)


@pytest.mark.parametrize(("id_type", "row_type"), [("i8", "f4"), ("i4", "f2"), ("u4", "f8")])
def test_import_makes_a_store_of_any_common_types(tmp_path, id_type, row_type):
    ids, rows = np.arange(-3, 9000).astype(id_type), rows_at(1)[:9003].astype(row_type)
    report = import_arrays(tmp_path / "store", "t", ids, rows)
    assert (report["rows"], report["dim"], report["step"]) == (9003, 5, 0)
    with ebbkv.Store(path=tmp_path / "store", readonly=True) as store:
        np.testing.assert_array_equal(store.read("t", ids)[0], rows.astype(np.float32))


def test_import_takes_arrays_as_people_save_them(tmp_path):
    ids, rows = IDS[:9000] // 2, rows_at(1)[:9000]
    report = import_arrays(tmp_path / "pairs", "t", ids[:, None], np.asfortranarray(rows))
    assert (report["added"], report["replaced"]) == (4500, 4500)
    run("import", tmp_path / "numbered", "--table", "t", "--rows", tmp_path / "rows.npy")
    for name, expected in (("pairs", rows[1::2]), ("numbered", rows)):
        with ebbkv.Store(path=tmp_path / name, readonly=True) as store:
            np.testing.assert_array_equal(store.read("t", range(len(expected)))[0], expected)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_import_takes_narrow_ids_such_as_the_codes_of_categories(dtype, tmp_path):
    ids = [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    import_arrays(tmp_path / "store", "t", np.array(ids, dtype), [[1.0], [2.0], [3.0]])
    with ebbkv.Store(path=tmp_path / "store", readonly=True) as store:
        assert store.read("t", ids)[0].ravel().tolist() == [1, 2, 3]


def test_import_keeps_all_else_of_a_store(path):
    with ebbkv.Store({"keep_checkpoints": 5}, path=path, tables=TABLES) as store:
        store.set_lr(0.25, "item")
        store.step()
    import_arrays(path, "item", IDS[:2], np.ones((2, 5)))
    config = path.with_name("config.yaml")
    config.write_text("tables: [{name: new, optimizer: {type: sgd}}]")
    import_arrays(path, "new", [4], [[4.0]], "--config", config)
    with ebbkv.Store(path=path, readonly=True) as store:
        assert store.checkpoints() == [1, 2, 3, 3, 3] and store.tables["item"].lr == 0.25
        assert list(store.tables) == [*(table["name"] for table in TABLES), "new"]
        assert store.read("new", [4])[0] == 4 and store.read(ODD_NAME, [7])[0] == 1.5
        expected = np.concatenate([np.ones((2, 5)), rows_at(2)[2:]])
        np.testing.assert_array_equal(store.read("item", IDS)[0], expected)


def test_import_names_what_is_wrong_and_changes_nothing(path):
    ids, rows = IDS[:9000], rows_at(3)[:9000]
    np.save(path.with_name("whole.npy"), rows)
    np.savez(path.with_name("whole.npz"), rows)
    before = sorted(path.glob("checkpoints/*"))
    for arguments, cause in [
        (("iten", ids, rows), "no table"),
        (("item", ids, rows[:, :4]), "has dim 5"),
        (("item", ids[1:], rows), "8999 ids"),
        (("item", rows, ids), "integers"),
        (("item", ids, rows.astype(">f4")), "type >f4 (big-endian)"),
        (("item", ids.astype(str), rows), "(text)"),
        (("item", np.rec.fromarrays([ids]), rows), "named fields"),
        (("item", ids, path.with_name("whole.npz").read_bytes()), "np.savez"),
        (("item", ids, path.with_name("whole.npy").read_bytes() * 2), "after its 9000 rows"),
        (("item", ids, rows.ravel()), "two dimensions"),
        (("item", ids.reshape(-1, 2), rows), "one dimension"),
        (("item", ids, np.where(ids[:, None] == 8500, np.nan, rows)), "row 8500"),
        (("item", ids, path.with_name("whole.npy").read_bytes()[:-1]), "8999 of its 9000"),
        (("item", b"1,2,3", rows), "not a NumPy"),
    ]:
        assert cause in import_arrays(path, *arguments, status=1)["error"]
    assert sorted(path.glob("checkpoints/*")) == before
    assert "--rows are needed" in run("import", path, "--table", "item", status=2).stderr
    assert "ebbkv.pull" in run("info", "s3://bucket/model", status=2).stderr


def test_a_table_many_times_the_limit_goes_out_and_in_again(tmp_path):
    limit, dim = 64 << 20, 512
    count = (10 if os.environ.get("EBBKV_LONG_TESTS") else 2) * limit // (4 * dim)
    config = tmp_path / "config.yaml"
    config.write_text(f"memory: {{limit: {limit}B}}")

    def rows_of(ids):
        return np.add.outer(ids.astype(np.float32), np.arange(dim, dtype=np.float32))

    source, out = tmp_path / "source", tmp_path / "out"
    with ebbkv.Store(path=source, tables=[{"name": "t", "dim": dim}]) as store:
        for ids in np.arange(count).reshape(-1, 4096):
            store.write("t", ids, rows_of(ids))
    run("export", source, "--out", out)
    words = ["--table=t", "--ids", out / "t.ids.npy", "--rows", out / "t.rows.npy"]
    # A process's peak counts from its fork, so a small one starts the command.
    starter = "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2][2])"
    command = [COMMAND, "import", tmp_path / "copy", *words, "--config", config]
    *report, peak_kib = support.run(sys.executable, "-c", starter, *command).splitlines()
    assert f"{count} rows" in report[0] and int(peak_kib) << 10 <= limit
    with ebbkv.Store(path=tmp_path / "copy", readonly=True) as store:
        for ids, rows in store.items("t"):
            assert (rows == rows_of(ids)).all()
            count -= len(ids)
    assert count == 0


@pytest.mark.parametrize("damage", ["bit", "cut", "index"])
def test_export_can_skip_damaged_rows(path, tmp_path, damage):
    new = (f for f in path.glob("checkpoints/*-step-2/rank-0/*.sst") if f.stat().st_nlink == 1)
    files = sorted(new, key=lambda f: f.stat().st_size)
    file = files[-2 if damage == "index" else -1]
    data = bytearray(file.read_bytes())
    data[100_000] ^= damage != "cut"
    file.write_bytes(data[: 100_000 if damage == "cut" else None])
    out = tmp_path / "out"
    assert "--skip-damaged" in run("export", path, "--out", out, status=1).stderr
    report = run_json("export", path, "--out", out, "--skip-damaged")["tables"]
    ids, rows = np.load(out / "item.ids.npy"), np.load(out / "item.rows.npy")
    # A row of dim 5 with Adam's state takes 100 bytes.
    assert len(ids) == len(set(ids)) == {"bit": len(IDS) - 1, "cut": 999, "index": len(IDS)}[damage]
    assert report["item"]["damaged"] == len(IDS) - len(ids)
    assert np.array_equal(rows, rows_at(2)[np.searchsorted(IDS, ids)])
    assert report[ODD_NAME]["rows"] == 1


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_verifies_and_exports_the_same_bits(tmp_path, version):
    samples = ROOT / "tests/tbe/checkpoint"
    run("verify", samples / f"format-{version}")
    run("export", samples / "format-1", "--out", tmp_path / "expected")
    run("export", samples / f"format-{version}", "--out", tmp_path / "whole")
    run("export", samples / f"format-{version}", "--out", tmp_path / "any", "--skip-damaged")
    for table in range(5):
        ids, rows = (
            np.load(tmp_path / f"expected/t{table}.{part}.npy") for part in ("ids", "rows")
        )
        index = np.abs(ids.astype(np.int64))
        assert len(ids) == 18 - (table == 0)
        assert np.array_equal(rows, (index + table)[:, None] - 2.5 * np.arange(3))
        assert np.array_equal(np.load(tmp_path / f"whole/t{table}.ids.npy"), ids)
        assert np.array_equal(np.load(tmp_path / f"whole/t{table}.rows.npy"), rows)
        order = np.argsort(np.load(tmp_path / f"any/t{table}.ids.npy"))
        assert np.array_equal(
            np.load(tmp_path / f"any/t{table}.rows.npy")[order], rows[np.argsort(ids)]
        )
