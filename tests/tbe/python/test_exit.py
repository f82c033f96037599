"""A program that ends cleanly saves, however it leaves its store. One that fails does not."""

import shutil
import socket
import subprocess
import sys
import textwrap

import pytest

import ebbkv
from support import rank_context

TABLES = [{"name": "t", "dim": 2}]
PROGRAM = """
import multiprocessing, sys, threading
import ebbkv

def trained(path=sys.argv[1], **options):
    store = ebbkv.Store({"threads": 1}, path=path, tables=[{"name": "t", "dim": 2}], **options)
    for _ in range(3):
        store.forward([1, 2], [0, 2]).backward([[1.0, 1.0]])
        store.step()
    return store

def in_worker(end):
    def work():
        store = trained()
        end()
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
"""
CLEAN = [
    "store = trained()",
    "trained()",
    "store = trained(); store.checkpoint(wait=False)",
    "store = trained(); sys.exit()",
    "def main(): trained(); return 0\nraise SystemExit(main())",
    "with trained(): sys.exit(0)",
    "threading.Timer(0.05, trained).start()",
    "store = trained()\ntry: sys.exit(1)\nexcept SystemExit: pass",
    "in_worker(lambda: None)",
    "in_worker(sys.exit)",
]
FAILING = [
    "store = trained(); 1 / 0",
    "store = trained(); raise KeyboardInterrupt",
    "store = trained(); sys.exit('the loss is NaN')",
    "def main(): store = trained(); 1 / 0\ntry: main()\nexcept Exception: raise SystemExit(1)",
    "with trained(): sys.exit(2)",
    "store = trained(); store.close(checkpoint=False)",
    "in_worker(lambda: 1 / 0)",
    "in_worker(lambda: sys.exit(1))",
]


def start(ending, *arguments, **options):
    command = [sys.executable, "-c", PROGRAM + textwrap.dedent(ending), *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def errors_of(program):
    return program.communicate(timeout=120)[1]


def saved_steps(path):
    assert not list(path.glob("scratch/*")) and not list(path.glob("checkpoints/*/MANIFEST.tmp"))
    with ebbkv.Store(path=path, tables=TABLES) as store:
        assert store.read("t", [1, 2])[1].all() == bool(store.checkpoints())
        return store.checkpoints()


@pytest.mark.parametrize("ending", CLEAN)
def test_a_clean_end_saves(ending, tmp_path):
    program = start(ending, tmp_path)
    assert (errors_of(program), program.returncode, saved_steps(tmp_path)) == ("", 0, [3])


@pytest.mark.parametrize("ending", FAILING)
def test_a_failure_takes_no_checkpoint(ending, tmp_path):
    errors_of(start(ending, tmp_path))
    assert (tmp_path / "LOCK").exists() and saved_steps(tmp_path) == []


def test_a_checkpoint_that_fails_at_exit_is_logged(tmp_path):
    errors = errors_of(
        start("store = trained(); open(sys.argv[1] + '/checkpoints', 'x')", tmp_path)
    )
    assert "could not be saved" in errors and "checkpoints" in errors


def drop(path, ids=(1, 2), steps=0):
    store = ebbkv.Store({"path": path}, tables=TABLES)
    store.write("t", ids, [[1, 1]] * len(ids))
    for _ in range(steps):
        store.step()
    return store


def test_a_dropped_store_is_saved_when_the_next_one_opens(tmp_path, caplog):
    drop(tmp_path / "other")
    cycle = [drop(tmp_path / "same")]
    cycle.append(cycle)
    del cycle
    with ebbkv.Store({"path": tmp_path / "same"}, tables=TABLES) as store:
        assert store.read("t", [1, 2])[1].all() and (tmp_path / "other/checkpoints").exists()
    assert saved_steps(tmp_path / "other") == [0] and "never closed" not in caplog.text


@pytest.mark.parametrize("made_again", [False, True])
def test_a_dropped_store_does_not_bring_a_removed_path_back(made_again, tmp_path):
    drop(tmp_path / "path")
    shutil.rmtree(tmp_path / "path")
    if made_again:
        (tmp_path / "path").mkdir()
    assert saved_steps(tmp_path / "path") == []


def test_an_open_that_names_a_step_goes_back_to_it(tmp_path):
    for _ in range(2):
        drop(tmp_path, steps=1).close()
    drop(tmp_path, [3], steps=1)
    with ebbkv.Store(path=tmp_path, tables=TABLES, step=1) as store:
        assert store.checkpoints() == [1, 2] and not store.read("t", [3])[1].any()


def test_a_dropped_store_that_cannot_be_saved_keeps_its_rows(tmp_path):
    drop(tmp_path / "path")
    (tmp_path / "path/checkpoints").touch()
    ebbkv.Store(tables=TABLES).close()
    with pytest.raises(ebbkv.Error, match=r"never closed.*checkpoints.*open the path again"):
        ebbkv.Store(path=tmp_path / "path", tables=TABLES)
    (tmp_path / "path/checkpoints").unlink()
    with ebbkv.Store(path=tmp_path / "path", tables=TABLES) as store:
        assert store.read("t", [1, 2])[1].all()


# ---- Two ranks ----

# Over a socket each, so that a rank that has gone is noticed.
TWO_RANKS = """
import pickle, select, socket
import numpy as np

class Pair(ebbkv.Communicator):
    rank, world_size = int(sys.argv[2]), 2
    links = [socket.socket(fileno=int(number)) for number in sys.argv[3:]]
    finish = {}

    def all_reduce(self, channel, values):
        self.links[channel].send(pickle.dumps(values))
        self.finish[channel] = lambda theirs: np.add(values, theirs, out=values)

    def all_to_all(self, channel, send, send_bytes, receive, receive_bytes):
        parts = np.split(send.copy(), send_bytes[:1])
        self.links[channel].send(pickle.dumps(parts[1 - self.rank]))
        def finish(theirs):
            parts[1 - self.rank] = theirs
            np.concatenate(parts, out=receive)
        self.finish[channel] = finish

    def poll(self, channel):
        if ready := select.select([self.links[channel]], [], [], 0.001)[0]:
            self.finish[channel](pickle.loads(ready[0].recv(1 << 20)))
        return bool(ready)

store = trained(comm=Pair())
"""


def run_two_ranks(path, *endings):
    pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(2)]
    programs = []
    for rank, ending in enumerate(endings):
        own = [pair[rank].detach() for pair in pairs]
        programs.append(start(TWO_RANKS + ending, path, *map(str, [rank, *own]), pass_fds=own))
        for number in own:
            socket.close(number)
    return [errors_of(program) for program in programs]


@pytest.mark.parametrize(
    "endings",
    [("", ""), ("sys.exit(0)", ""), ("with store: sys.exit(0)", "store.close()")],
)
def test_two_ranks_that_end_cleanly_save(endings, tmp_path):
    assert run_two_ranks(tmp_path, *endings) == ["", ""] and saved_steps(tmp_path) == [3]


def test_two_ranks_with_no_path_complete_a_pending_copy(tmp_path):
    ending = """
store.close()
store = trained(path=None, comm=Pair())
store.checkpoint(sys.argv[1] + '/copy', wait=False)
"""
    assert run_two_ranks(tmp_path, ending, ending) == ["", ""]
    assert saved_steps(tmp_path / "copy") == [3]


def test_two_ranks_save_a_dropped_store_when_they_open_its_path_again(tmp_path):
    ending = "del store\ntrained(comm=Pair()).close()"
    assert run_two_ranks(tmp_path, ending, ending) == ["", ""] and saved_steps(tmp_path) == [3, 6]


def test_two_ranks_that_exit_with_a_failure_do_not(tmp_path):
    run_two_ranks(tmp_path, "sys.exit(1)", "sys.exit(1)")
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(
    ("ending", "report"),
    [
        ("", "could not be saved"),
        ("with store: sys.exit(0)", "was not saved at exit"),
        (
            "try: store.checkpoint()\nexcept ebbkv.CommError: store.close()",
            "CommError: close cannot save",
        ),
    ],
)
def test_a_lost_rank_is_reported(ending, report, tmp_path):
    assert report in run_two_ranks(tmp_path, ending, "1 / 0")[0] and saved_steps(tmp_path) == []


def test_ranks_that_are_threads_close_together(tmp_path):
    ending = """
        from test_communicator import ThreadComm, together
        for board in ({}, {}):
            together(lambda rank: trained(comm=ThreadComm(rank, 2, board)), [0, 1])
    """
    assert errors_of(start(ending, tmp_path, cwd=__file__.rpartition("/")[0])) == ""
    assert saved_steps(tmp_path) == [3, 6]


def train_under_gloo(rank, folder):
    import torch.distributed as dist

    import ebbkv.torch

    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    store = ebbkv.Store(path=folder / "path", tables=TABLES, comm=ebbkv.torch.Comm())
    store.forward([1, 2], [0, 2]).release()
    store.step()
    dist.destroy_process_group()


@pytest.mark.ci_only
def test_workers_save_after_their_process_group_is_destroyed(tmp_path):
    ranks = [rank_context().Process(target=train_under_gloo, args=(r, tmp_path)) for r in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0] and saved_steps(tmp_path / "path") == [1]
