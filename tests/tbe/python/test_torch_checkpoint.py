"""save and load."""

import atexit
import copy
import gc
import itertools
import os
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torchrec import optim

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBagCollection, Optimizer, load, save
from support import SPILLING, on_ranks, rank_context
from torch_support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
IDS = torch.arange(100)


class Job:
    def __init__(self, comm=None, exposed=True, **config):
        torch.manual_seed(0)
        config = {"threads": 1, "eviction": SPILLING, "optimizer": "adagrad", **config}
        self.store = ebbkv.Store(config, tables=[{"name": "t", "dim": 4}], comm=comm)
        rows = Embedding(self.store, "t", expose_parameter=exposed)
        self.model = torch.nn.Sequential(rows, torch.nn.Linear(4, 1))
        self.optimizers = torch.optim.Adam(self.model.parameters()), Optimizer(self.store)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[1], 0.9)
        self.state = dict(zip(("dense", "sparse"), self.optimizers, strict=True))
        self.state |= {"model": self.model, "schedule": self.schedule, "epoch": 0}

    def train(self, steps):
        for _ in range(steps):
            self.model.zero_grad()
            self.model(IDS).square().sum().backward()
            for part in (*self.optimizers, self.schedule):
                part.step()
            self.state["epoch"] += 1
        return self.output()

    @torch.no_grad()
    def output(self):
        return self.model(IDS)


@pytest.mark.filterwarnings("error")
def test_a_new_job_and_a_running_one_resume_exactly(tmp_path):
    first = Job()
    first.train(5)
    save(first.state, tmp_path)
    expected = first.train(5)
    for job in (Job(), first):
        load(job.state, tmp_path)
        assert job.state["epoch"] == 5 and torch.equal(job.train(5), expected)


@pytest.mark.parametrize("ending", ["steps", "wait", "close", "load", "checkpoint"])
def test_a_background_save_holds_the_state_of_its_step(tmp_path, ending):
    job, folder = Job(path=tmp_path / "path"), tmp_path / "save"
    expected = job.train(3)
    pending = save(job.state, folder, wait=False)
    assert job.store.stats()["checkpoint_active"] and not (folder / ".metadata").exists()
    job.train(1)
    if ending == "wait":
        pending.wait()
    elif ending == "load":
        load(job.state, folder)
    elif ending != "steps":
        getattr(job.store, ending)()
    deadline = time.monotonic() + 60
    while not (folder / ".metadata").exists():
        assert ending not in ("wait", "load") and time.monotonic() < deadline
        job.train(1) if ending == "steps" else time.sleep(0.01)
    pending.wait()
    job = Job()
    load(job.state, folder)
    assert job.state["epoch"] == 3 and torch.equal(job.output(), expected)


def save_behind_on_a_rank(rank, folder):
    job = Job(comm=ebbkv.torch.Comm())
    for steps_after in (0, 60):
        expected = job.train(2)
        pending = save(job.state, folder, wait=False)
        job.train(steps_after)
        pending.wait()
        load(job.state, folder)
        assert torch.equal(job.output(), expected)


def test_ranks_save_in_the_background_together(tmp_path):
    on_ranks(2, save_behind_on_a_rank, tmp_path)


def test_a_background_save_that_fails_leaves_the_last_one(tmp_path):
    job = Job()
    expected = job.train(1)
    save(job.state, tmp_path, wait=False)
    job.train(1)
    save(job.state, tmp_path / "elsewhere", wait=False)
    expected = expected, job.output()
    job.train(1)
    pending = save(job.state, tmp_path, wait=False)
    next(tmp_path.glob("state-*/ebbkv/checkpoints/*/MANIFEST.tmp")).unlink()
    with pytest.raises(ebbkv.DiskError, match="checkpoint of step 3 failed"):
        pending.wait()
    for folder, output in zip((tmp_path, tmp_path / "elsewhere"), expected, strict=True):
        load(job.state, folder)
        assert torch.equal(job.output(), output)


def test_save_links_the_row_files_and_leaves_the_path_alone(tmp_path):
    # Each row goes to disk once. Dead rows would have the collector delete the store's own links.
    job = Job(
        path=tmp_path / "path", eviction={"triggers": {"ID_COUNT": {"above": 500, "target": 0}}}
    )
    job.store.write("t", range(100, 400), torch.rand(300, 4))
    job.store.evict()
    expected = job.train(3)
    save(job.state, tmp_path / "save")
    files = {file: file.read_bytes() for file in tmp_path.glob("save/**/*.sst")}
    for row in job.store.read("t", range(400))[0]:
        [row_file] = [file for file, content in files.items() if row.tobytes() in content]
        assert row_file.stat().st_nlink > 1
    assert job.store.checkpoints() == []
    for used in ("path", "save/ebbkv"):
        with pytest.raises(ebbkv.InvalidArgumentError, match="new dir"):
            job.store.checkpoint(tmp_path / used, link=True)
    job.train(3)
    job.store.close()
    shutil.rmtree(tmp_path / "path")
    job = Job()
    load(job.state, tmp_path / "save")
    assert torch.equal(job.output(), expected)


def test_each_store_of_a_model_is_saved(tmp_path):
    jobs = Job(), Job(seed=1)
    expected = [job.train(steps) for job, steps in zip(jobs, (1, 2), strict=True)]
    save({"a": jobs[0].model, "b": jobs[1].model}, tmp_path)
    jobs = Job(), Job()
    load({"b": jobs[1].model, "a": jobs[0].model}, tmp_path)
    assert_close([job.output() for job in jobs], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_own_weights_warm_start_with_their_state(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(ebbkv.torch._loading, "_BLOCK_FLOATS", 16 * 7)
    theirs = torch.nn.Sequential(torch.nn.Embedding(50, 4, dtype=dtype), torch.nn.Linear(4, 1))
    sums = torch.rand(50, 4)
    stock = {"model": theirs, "optimizer": {"state": {"0.weight": {"sum": sums}}}}
    dcp.save(stock, checkpoint_id=tmp_path)
    job = Job()
    job.train(3)
    load({"model": job.model}, tmp_path)
    rows, found, details = job.store.read("t", IDS, details=True)
    assert found.tolist() == (IDS < 50).tolist()
    assert_close(torch.from_numpy(rows[:50]), theirs[0].weight.detach().float())
    assert_close(torch.from_numpy(details["state"][:50]), sums)
    assert_close(job.model[1].weight, theirs[1].weight)


def test_a_collection_warm_starts_from_weights_alone(tmp_path):
    tables = [torchrec.EmbeddingBagConfig(9, 4, "t")]
    theirs, ours = torchrec.EmbeddingBagCollection(tables), EmbeddingBagCollection(tables)
    dcp.save({"model": theirs}, checkpoint_id=tmp_path)
    load({"model": ours}, tmp_path)
    rows = torch.from_numpy(ours.store.read("t", range(9))[0])
    assert_close(rows, theirs.embedding_bags["t"].weight.detach())


@pytest.mark.parametrize("is_named", [True, False])
def test_each_stock_table_goes_on_with_its_own_adam(tmp_path, open_store, is_named):
    """One's name ends with the other's, and a third has no state."""

    def nested(*modules):
        inner = torch.nn.ModuleDict({"t": modules[1], "m": torch.nn.ModuleDict({"t": modules[2]})})
        return torch.nn.ModuleDict({"t": modules[0], "m": inner, "head": torch.nn.Linear(4, 1)})

    def train(model, optimizer, modules):
        for _ in range(20):
            optimizer.zero_grad()
            rows = [(n + 1) ** 2 * module(IDS[:9]) for n, module in enumerate(modules)]
            model["head"](sum(rows)).square().sum().backward()
            optimizer.step()
        return torch.stack([module(IDS[:9]) for module in modules])

    torch.manual_seed(0)
    theirs = [torch.nn.Embedding(9, 4) for _ in range(3)]
    stock = nested(*theirs)
    adam = torch.optim.Adam(stock.parameters(), 0.01)
    train(stock, adam, theirs[:2])
    saved = get_optimizer_state_dict(stock, adam) if is_named else adam
    dcp.save({"model": stock, "adam": saved}, checkpoint_id=tmp_path)

    tables = ({"name": name, "dim": 4} for name in "abc")
    store = open_store(*tables, optimizer={"type": "adam", "lr": 0.01})
    ours = [Embedding(store, name) for name in "abc"]
    model = nested(*ours)
    dense = torch.optim.Adam(model.parameters(), 0.01)
    if is_named:
        with pytest.raises(ebbkv.IncompatibleError, match="form in which it was saved"):
            load({"model": model, "adam": dense}, tmp_path)
        state = {"model": model, "adam": get_optimizer_state_dict(model, dense)}
        load(state, tmp_path)
        set_optimizer_state_dict(model, dense, state["adam"])
    else:
        load({"model": model, "adam": dense}, tmp_path)
    found = train(model, Optimizer(store, dense=dense), ours)
    torch.testing.assert_close(found, train(stock, adam, theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("exposed", [(False, True), (True, False)])
def test_a_dense_optimizer_loads_whether_or_not_the_rows_had_a_place_in_it(tmp_path, exposed):
    first, second = (Job(exposed=each) for each in exposed)
    first.train(3)
    save(first.state, tmp_path)
    load(second.state, tmp_path)
    assert torch.equal(second.train(3), first.train(3))


@pytest.mark.parametrize("is_combined", [False, True])
def test_a_warm_up_resumes_at_its_place(tmp_path, is_combined):
    def job(steps):
        weights = {"weight": torch.nn.Parameter(torch.ones(1))}
        inner = optim.KeyedOptimizerWrapper(weights, lambda p: torch.optim.SGD(p, lr=0.1))
        inner = optim.CombinedOptimizer([inner]) if is_combined else inner
        stages = [optim.WarmupStage(optim.WarmupPolicy.LINEAR, 10, 0.0)]
        state = {"model": Job().model, "optimizer": optim.WarmupOptimizer(inner, stages, lr=1)}
        for _ in range(steps):
            state["optimizer"].step()
        return state

    save(job(5), tmp_path)
    for state in (job(0), job(1)):
        load(state, tmp_path)
        assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.5)
        state["optimizer"].step()
        assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(0.6)


def save_and_exit(folder):
    job = Job()
    job.train(3)
    save(job.state, folder, wait=False)
    del job
    gc.collect()
    threading._shutdown()  # What the interpreter does at exit, which a forked process skips.
    atexit._run_exitfuncs()


def test_a_background_save_completes_at_exit_or_if_nothing_steps(tmp_path, open_store):
    process = rank_context().Process(target=save_and_exit, args=(tmp_path,))
    process.start()
    process.join()
    load((job := Job()).state, tmp_path)
    assert torch.equal(job.output(), Job().train(3))
    frozen = Embedding(open_store({"name": "t", "dim": 4}), "t")
    save({"model": frozen}, tmp_path / "frozen", wait=False)
    assert (tmp_path / "frozen/.metadata").exists()


def test_a_refused_call_changes_nothing(tmp_path):
    job = Job()
    (tmp_path / "model.pt").touch()
    job.train(1)
    save(job.state, tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    next(tmp_path.glob("damaged/ebbkv/checkpoints/*/rank-0/SHARD")).write_text("")
    expected = job.train(1)
    for call, cause in [
        (lambda: load(job.state, tmp_path / "model.pt"), r"torch.load\(file\)"),
        (lambda: load(copy.deepcopy(job.model.state_dict()), tmp_path / "whole"), "a copy of rows"),
        (lambda: save(job.model, tmp_path), "must be a dict"),
        (lambda: save(job.state, "s3://bucket/model"), "local path"),
        (lambda: load(job.state, tmp_path), "no complete save"),
        (lambda: load(job.state, tmp_path / "damaged"), "SHARD is damaged"),
        (lambda: load(job.state | {"more": 1}, tmp_path / "whole"), "has no more"),
    ]:
        with pytest.raises(ebbkv.Error, match=cause):
            call()
    job.model(IDS).sum().backward()
    with pytest.raises(ebbkv.StateError, match="zero_grad"):
        load(job.state, tmp_path / "whole")
    assert torch.equal(job.output(), expected)


def second_state(job, moves_on):
    """Differs in its rows and its dense weights, and may have the same step."""
    job.store.write("t", [1], [[9] * 4])
    torch.nn.init.ones_(job.model[1].bias)
    return job.train(moves_on)


def test_a_save_replaces_only_what_saves_have_written(tmp_path, open_store):
    store = open_store({"name": "t", "dim": 1})
    state = {"rows": ebbkv.torch.Embedding(store, "t")}
    store.write("t", [1], [[1]])
    ebbkv.torch.save(state, tmp_path)
    with ebbkv.Store(path=tmp_path / "ebbkv", tables=[{"name": "t", "dim": 1}]) as script:
        script.write("t", [1], [[2]])
    store.erase("t", [1])
    ebbkv.torch.load(state, tmp_path)
    assert store.read("t", [1])[0] == 2
    for _ in range(2):
        store.step()
        ebbkv.torch.save(state, tmp_path)
    with ebbkv.Store(path=tmp_path / "ebbkv", readonly=True, step=0) as reader:
        assert reader.checkpoints() == [0, 2] and reader.read("t", [1])[0] == 2


def save_until_killed(folder, moves_on, calls):
    """Dies before the given one of the calls with which Python changes or syncs a file."""
    job, count = Job(scratch=folder.parent), itertools.count()
    job.train(2)
    second_state(job, moves_on)

    def fatal(function):
        def call(*arguments, **options):
            if next(count) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("mkdir", "fsync", "rename", "replace", "rmdir"):
        setattr(os, name, fatal(getattr(os, name)))
    save(job.state, folder)


@pytest.mark.parametrize("moves_on", [0, 1])
def test_a_kill_during_save_leaves_one_whole_save(tmp_path, moves_on):
    job, outcomes = Job(), []
    old = job.train(2)
    save(job.state, tmp_path / "old")
    new = second_state(job, moves_on)
    for calls in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(calls))
        process = rank_context().Process(target=save_until_killed, args=(folder, moves_on, calls))
        process.start()
        process.join()
        load(job.state, folder)
        assert torch.equal(job.output(), old) or torch.equal(job.output(), new)
        outcomes.append(torch.equal(job.output(), new))
        save(job.state, folder)
        assert len(list(folder.glob("state-*"))) == len(list(folder.glob("ebbkv/*/*-step-*"))) == 1
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0 and outcomes == sorted(outcomes)
    assert outcomes.count(False) > 5 and outcomes.count(True) > 2
