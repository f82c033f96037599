"""Imports, forks and exits, each in a fresh interpreter."""

import os
import subprocess
import sys

import pytest

import ebbkv
from support import run_python

USE = """
with ebbkv.Store({"eviction": {"triggers": {"ID_COUNT": {"above": 2}}}},
                 tables=[{"name": "t", "dim": 1}]) as store:
    store.write("t", range(9), [[1.0]] * 9)
    store.evict()
    print(store.lookup(range(9), [0, 9]).output.item())
"""


@pytest.mark.parametrize("imports", ["ebbkv, torch, fbgemm_gpu", "torch, fbgemm_gpu, ebbkv"])
def test_it_loads_before_and_after_torch(imports):
    assert run_python(f"import {imports}\n{USE}\nprint(torch.ones(2).sum().item())") == "9.0\n2.0\n"


def test_it_needs_no_torch():
    assert run_python(f"import sys\nsys.modules['torch'] = None\nimport ebbkv\n{USE}") == "9.0\n"


def test_the_pytorch_modules_need_no_torchrec(tmp_path):
    script = """
        import sys
        sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None
        import torch, ebbkv, ebbkv.torch
        rows = ebbkv.torch.Embedding(ebbkv.Store(tables=[{"name": "t", "dim": 4}]), "t")
        first = rows(torch.tensor(1)).tolist()
        ebbkv.torch.save({"rows": rows}, sys.argv[1])
        rows.store.erase("t", [1])
        ebbkv.torch.load({"rows": rows}, sys.argv[1])
        print(rows.eval()(torch.tensor(1)).tolist() == first)
    """
    assert run_python(script, tmp_path) == "True\n"


def test_a_missing_library_is_named():
    environment = os.environ | {"EBBKV_LIBRARY": "/nowhere/libebbkv.so"}
    command = [sys.executable, "-c", "import ebbkv"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "ImportError: cannot load libebbkv: /nowhere/libebbkv.so" in result.stderr


def test_a_library_of_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(ebbkv._abi, "RELEASE", "0.2")
    with pytest.raises(ImportError, match=f"is of release {ebbkv.__version__}, and this package"):
        ebbkv._abi._load()


def test_an_unclosed_store_leaves_no_files_at_exit(tmp_path):
    script = """
        import ebbkv, os, sys
        config = {"scratch": sys.argv[1], "eviction": {"triggers": {"ID_COUNT": {"above": 2}}}}
        store = ebbkv.Store(config, tables=[{"name": "t", "dim": 1}])
        store.write("t", range(9), [[1.0]] * 9)
        store.evict()
        batch = store.forward([1], [0, 1])
        assert os.listdir(sys.argv[1])
    """
    run_python(script, tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


def test_a_forked_child_holds_no_rows_and_harms_nothing(tmp_path):
    script = """
        import os, sys
        import numpy as np
        import ebbkv
        from support import resident_bytes

        config = {"eviction": {"triggers": {"ID_COUNT": {"above": 1000}}}}
        store = ebbkv.Store(config, path=sys.argv[1], tables=[{"name": "t", "dim": 256}])
        def rows(ids):
            return np.repeat(ids[:, None], 256, axis=1)
        chunks = np.arange(100_000).reshape(200, 500)
        for ids in chunks[:4]:
            store.write("t", ids, rows(ids))
        store.evict()
        for ids in chunks[4:]:
            store.write("t", ids, rows(ids))
        batch = store.forward([5], [0, 1])

        full = resident_bytes()
        if os.fork() == 0:
            assert resident_bytes() < full - 95_000_000, "the child has the rows"
            try:
                store.lookup([5], [0, 1])
            except ebbkv.StateError as error:
                print(error)
            batch.release()
            store.close()
            sys.exit()
        assert os.wait()[1] == 0

        batch.backward(np.zeros((1, 256)))
        store.evict()
        assert resident_bytes() < full - 50_000_000
        for ids in chunks[::10]:
            assert np.array_equal(store.read("t", ids)[0], rows(ids))
        assert store.checkpoints() == []
        store.close()
    """
    assert "fork" in run_python(script, tmp_path, cwd=os.path.dirname(__file__))
