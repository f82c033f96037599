"""What earlier releases stored opens whole, and is left as it was. See samples.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ebbkv
import ebbkv.torch
from samples import STEPS, OneStore, Sharded, TwoStores, contents
from support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STORED = Path(__file__).with_name("stored")


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture(params=["0.2.0"])
def stored(request, tmp_path):
    """A copy of a release's samples, in which no file may have changed after the test."""
    copy = shutil.copytree(STORED / request.param, tmp_path / "stored")
    before = files_of(copy)
    yield copy
    assert files_of(copy) == before


def assert_matches(found, expected_file):
    with np.load(expected_file) as expected:
        assert expected.files
        for key, values in expected.items():
            if key == "next_losses":  # the last bits of training depend on the instruction set
                np.testing.assert_allclose(found[key], values, rtol=1e-4)
            elif key.endswith("last_times"):  # whole seconds from each rank's own start
                np.testing.assert_allclose(found[key], values, rtol=0, atol=0.5)
            else:
                np.testing.assert_array_equal(found[key], values, key, strict=True)


def served_from(path):
    with ebbkv.Store(path=path, readonly=True) as reader:
        return contents(reader)


@pytest.mark.parametrize(("asked", "step"), [(None, STEPS), (STEPS // 2, STEPS // 2)])
def test_a_pushed_url_is_pulled_served_and_resumed(stored, tmp_path, asked, step):
    path = tmp_path / "pulled"
    assert ebbkv.pull((stored / "pushed").as_uri(), path, asked)["step"] == step
    assert_matches(served_from(path), stored / f"pushed-{step}.npz")
    job = OneStore(path)
    assert_matches(contents(job.stores[0]), stored / f"pushed-{step}.npz")
    job.close()


def test_a_pushed_url_takes_the_resumed_jobs_next_push(stored, tmp_path):
    url = shutil.copytree(stored / "pushed", tmp_path / "url")
    ebbkv.pull(url, tmp_path / "path")
    job = OneStore(tmp_path / "path")
    job.train([STEPS])
    job.stores[0].checkpoint()
    ebbkv.push(tmp_path / "path", url)
    ebbkv.pull(url, tmp_path / "new")
    np.testing.assert_equal(served_from(tmp_path / "new"), contents(job.stores[0]))
    ebbkv.pull(url, tmp_path / "old", STEPS)
    assert_matches(served_from(tmp_path / "old"), stored / f"pushed-{STEPS}.npz")
    job.close()


def test_a_save_of_plain_modules_loads(stored):
    job = TwoStores()
    ebbkv.torch.load(job.state, stored / "modules")
    assert job.state["schedule"].last_epoch == STEPS
    assert_matches(job.outcome(), stored / "modules.npz")
    job.close()


def load_sharded(rank, folder):
    job = Sharded()
    ebbkv.torch.load(job.state, folder)
    return job.outcome()


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_save_of_the_sharders_on_two_ranks_loads(stored, ranks):
    for outcome in on_ranks(ranks, load_sharded, stored / "sharders"):
        assert_matches(outcome, stored / "sharders.npz")


def test_a_pickled_state_dict_loads_beside_its_checkpoint(stored):
    job = OneStore(stored / "pickled/rows", expose_parameter=False)
    for name, state in torch.load(stored / "pickled/dense.pt").items():
        job.state[name].load_state_dict(state)
    assert_matches(job.outcome(), stored / "pickled.npz")
    job.close()
