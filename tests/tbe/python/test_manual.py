"""Runs the manual's Python blocks, and checks that they do what their pages say."""

import ctypes
import re
import struct

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import ebbkv
from support import ROOT, python_blocks, run, run_python


@pytest.mark.parametrize("pages", ["README.md", "docs/python.md", "docs/*torch*.md"])
def test_the_blocks_of_a_page_run_in_order(pages, tmp_path):
    blocks = [block for page in sorted(ROOT.glob(pages)) for block in python_blocks(page)]
    assert run_python("\n".join(blocks), cwd=tmp_path)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Gives a function that runs a page's next block, which must have `words` in it."""
    monkeypatch.chdir(tmp_path)
    names, blocks = {}, {}

    def next_block(page, words):
        block = blocks.setdefault(page, python_blocks(ROOT / "docs" / page)).pop(0)
        assert words in block
        exec(block, names)
        return names

    yield next_block
    for store in names.values():
        if isinstance(store, ebbkv.Store):
            store.close(checkpoint=False)
    assert not any(blocks.values())


def model_in(path, step=None):
    """The step, the rows of ids 0 to 99 by table, and the dense weights."""
    with ebbkv.Store(path=path, readonly=True, step=step) as reader:
        rows = {table: reader.read(table, range(100))[0] for table in reader.tables}
        head = torch.load(reader.files()["dense.pt"])["head"]
        return reader.stats()["step"], rows, head["weight"].tolist()


def assert_published(step):
    ebbkv.pull("bucket", "server")
    served_step, served, served_head = model_in("server")
    _, trained, trained_head = model_in("store", step)
    assert (served_step, served.keys(), served_head) == (step, trained.keys(), trained_head)
    for table, rows in trained.items():
        np.testing.assert_allclose(served[table], rows, atol=np.ptp(rows) / 255)


def folders_that_name(table_id, root):
    """Files name a row by its id's hash, which format.md defines."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        table_id = (table_id ^ table_id >> shift) * factor % 2**64
    user_row = struct.pack("<IQ", 0, table_id)  # `user` is table 0.
    files = [file for file in root.rglob("*") if file.is_file() and user_row in file.read_bytes()]
    return {file.relative_to(root).parts[0] for file in files}


def test_operating(follow, tmp_path, capsys):
    def section(words):
        return follow("operating.md", words)

    section("def run_day")
    section("def publish")
    assert_published(10)

    assert section("retires shop")["good"] == 30
    assert model_in("store", 20)[1].keys() == {"user", "item"}
    assert_published(30)

    _, good_rows, good_head = model_in("store")
    section("bad data")
    step, rows, head = model_in("store")
    assert (step, head) == (30, good_head)
    np.testing.assert_equal(rows, good_rows)
    assert_published(30)

    assert folders_that_name(42, tmp_path) == {"store", "int8", "bucket", "server"}
    section("erase")
    assert folders_that_name(42, tmp_path) == set()
    assert_published(30)

    names = section("share")
    _, rows, head = model_in("server")
    np.testing.assert_array_equal(names["model"].head.weight.detach(), head)
    assert rows["user"][7].any() and not rows["user"][42].any()

    section("moved most")
    assert re.search(r"moved most: \[( *\d+){5}\] gone: 0", capsys.readouterr().out)

    names = section("strict=False")
    assert "missing=['item'" in capsys.readouterr().out
    assert torch.equal(names["served"].head.weight, names["model"].head.weight)
    with ebbkv.Store(path="saved-server", readonly=True) as reader:
        assert reader.stats()["step"] == 20 and reader.tables["item"].dtype == "int8"


def test_recipes(follow, tmp_path):
    ids_of = follow("recipes.md", "xxhash")["ids_of"]
    [source] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    run("cc", "-shared", "-fPIC", "-o", "id_of.so", "-x", "c", "-", "-lxxhash", input=source)
    id_of = ctypes.CDLL(tmp_path / "id_of.so").id_of
    id_of.restype = ctypes.c_int64
    texts = ["tea", "café", "寿司", "", "long " * 100]
    assert [id_of(text.encode()) for text in texts] == ids_of(texts).tolist()

    ids = ids_of(texts[:3])
    assert (ids < 0).any()
    copy = follow("recipes.md", "ParquetWriter")["copy"]
    np.testing.assert_array_equal(copy.read("item", ids)[0], np.eye(3))
    assert sorted(pq.read_table("item.parquet")["id"].to_pylist()) == sorted(ids)

    index = follow("recipes.md", "usearch")["index"]
    expected = {"café": [0, 0.5, 0], "寿司": [0, 0, 1], "maté": [2, 0, 0]}
    assert len(index) == len(expected)
    np.testing.assert_array_equal(index.get(ids_of(expected).view(np.uint64)), [*expected.values()])
