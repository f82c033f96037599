"""push and pull, to fsspec's local and in-memory file systems. test_s3.py has a real server."""

import errno
import itertools
import json
import os
import pty
import shutil
import signal
import statistics
import subprocess
import sys
import termios
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import ebbkv
from support import ROOT, SPILLING

LONG = bool(os.environ.get("EBBKV_LONG_TESTS"))


def contents(path, step=None):
    """Opening checks every byte."""
    with ebbkv.Store({"threads": 1}, path=path, readonly=True, step=step) as store:
        chunks = [(table, *chunk) for table in store.tables for chunk in store.items(table)]
        files = {name: Path(file).read_text() for name, file in store.files().items()}
        return store.stats()["step"], [(t, i.tolist(), r.tolist()) for t, i, r in chunks], files


def steps_in(path):
    manifests = sorted(path.glob("checkpoints/*/MANIFEST"))
    return [int(file.parent.name.split("-")[2]) for file in manifests]


@pytest.fixture
def source(tmp_path):
    """A path with checkpoints at steps 1, 2 and 3, which share files. Each has its dense part."""
    config = {"threads": 1, "keep_checkpoints": 9, "eviction": SPILLING}
    with ebbkv.Store(config, path=tmp_path / "source", tables=[{"name": "t", "dim": 4}]) as store:
        for step in range(3):
            store.write("t", range(90 * step, 90 * step + 100), np.full((100, 4), step))
            store.step()
            (tmp_path / "dense").write_text(f"{step}")
            store.checkpoint(files={"dense": tmp_path / "dense"})
    return tmp_path / "source"


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def test_a_server_follows_for_a_small_share_of_the_bytes(open_store, tmp_path, target):
    count, url, random = 40_000, f"memory://{tmp_path.name}", np.random.default_rng(0)
    table = {"name": "t", "dim": 32, "eviction": {"expire": {"ttl": "3 steps"}}}
    trainer = open_store(table, path=tmp_path / "trainer")
    trainer.write("t", [count], np.ones((1, 32)))
    for _ in range(2):
        trainer.step()
    trainer.write("t", range(count), random.random((count, 32)))
    trainer.checkpoint()
    first = ebbkv.push(tmp_path / "trainer", url)
    assert first["bytes"] > count * 32 * 4 and ebbkv.pull(url, target) == first

    shares, ids = [], range(count + 1)
    with ebbkv.Store(path=target, readonly=True) as server:
        for turn in range(5):
            changed = random.choice(count, count // 100, replace=False)
            trainer.write("t", changed, random.random((len(changed), 32)))
            trainer.erase("t", [turn], purge=False)
            if turn < 3:
                trainer.step()
                trainer.evict()
            step = trainer.checkpoint(wait=False)
            trainer.wait_checkpoint()
            pushed = ebbkv.push(tmp_path / "trainer", url)
            assert ebbkv.pull(url, target) == pushed and server.refresh() == pushed["step"] == step
            shares.append(pushed["bytes"] / first["bytes"])
            served = server.lookup(ids, range(count + 2)).output
            np.testing.assert_array_equal(served, trainer.read("t", ids)[0])
        assert server.read("t", [4, 5, count])[1].tolist() == [False, True, False]
    assert 0.01 < statistics.median(shares) < 0.03
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_any_step_moves_and_only_the_newest_stay(source, bucket, target):
    for step in (1, 2, 3, 1):
        assert (
            ebbkv.push(source, bucket, step)["step"] == ebbkv.pull(bucket, target)["step"] == step
        )
        assert contents(target) == contents(source, step)
    assert steps_in(target) == [3, 1]
    assert (
        ebbkv.push(source, bucket, 1)
        == ebbkv.pull(bucket, target)
        == {"step": 1, "files": 0, "bytes": 0}
    )
    assert ebbkv.pull(bucket, target, 3, keep=1)["files"] == 0 and steps_in(target) == [3]
    with pytest.raises(ebbkv.NotFoundError, match="it has: 3, 1"):
        ebbkv.pull(bucket, target, 2)

    ebbkv.push(source, bucket, 1, keep=1)
    needed = [file for file in source.glob("checkpoints/*-step-1/**/*") if file.is_file()]
    assert len(list(bucket.glob("files/*"))) == len(needed)
    assert len(list(bucket.glob("checkpoints/*"))) == 1


@pytest.mark.parametrize("sample", ["format-1", "format-2"])
def test_several_ranks_and_both_formats_move(sample, bucket, target, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", no_link)
    ebbkv.push(ROOT / "tests/tbe/checkpoint" / sample, bucket)
    ebbkv.pull(bucket, target)
    assert contents(target) == contents(ROOT / "tests/tbe/checkpoint" / sample)


def test_files_of_one_name_and_size_are_told_apart(tmp_path, bucket, target):
    for value in (1, 2):
        with ebbkv.Store(path=tmp_path / str(value), tables=[{"name": "t", "dim": 1}]) as store:
            store.write("t", [7], [[value]])
        ebbkv.push(tmp_path / str(value), bucket, replace=True)
        ebbkv.pull(bucket, target)
        assert contents(target) == (0, [("t", [7], [[value]])], {})


def test_a_trainer_resumes_from_a_pull_and_does_not_prune_under_a_push(
    source, bucket, target, monkeypatch
):
    ebbkv.push(source, bucket)
    ebbkv.pull(bucket, target)
    put, once = LocalFileSystem.put_file, threading.Lock()
    with ebbkv.Store(
        {"keep_checkpoints": 1}, path=target, tables=[{"name": "t", "dim": 4}]
    ) as store:

        def put_after_a_checkpoint(*arguments):
            with once:
                store.step()
                store.checkpoint()
            put(*arguments)

        monkeypatch.setattr(LocalFileSystem, "put_file", put_after_a_checkpoint)
        assert ebbkv.push(target, bucket / "second")["step"] == 3
        with pytest.raises(ebbkv.LockedError):
            ebbkv.pull(bucket, target)
    ebbkv.pull(bucket / "second", target)
    assert contents(target) == contents(source)


def test_a_url_and_a_path_remember_their_counts(source, bucket, target):
    for step, keep in ((1, 3), (2, None), (3, None)):
        ebbkv.push(source, bucket, step, keep)
        ebbkv.pull(bucket, target, keep=keep)
    assert steps_in(target) == [1, 2, 3] and len(list(bucket.glob("checkpoints/*"))) == 3
    with ebbkv.Store(path=target, tables=[{"name": "t", "dim": 4}]) as store:
        store.step()
    assert steps_in(target) == [2, 3, 4]

    # A new count holds even if nothing moves.
    ebbkv.push(source, bucket, keep=1)
    ebbkv.pull(bucket, target, keep=2)
    ebbkv.pull(bucket, target, keep=1)
    ebbkv.push(source, bucket, 1)
    ebbkv.pull(bucket, target)
    assert steps_in(target) == [4, 1] and len(list(bucket.glob("checkpoints/*"))) == 1


def test_a_url_takes_another_store_only_in_place_of_its_own(source, bucket, target, tmp_path):
    with ebbkv.Store(path=tmp_path / "other", tables=[{"name": "u", "dim": 1}]) as store:
        store.write("u", [1], [[1]])
    for step in (1, 2):
        ebbkv.push(source, bucket, step)
    ebbkv.pull(bucket, target)
    before = sorted(bucket.rglob("*"))
    for stranger in (tmp_path / "other", ROOT / "tests/tbe/checkpoint/format-2"):
        with pytest.raises(ebbkv.IncompatibleError, match="replace=True"):
            ebbkv.push(stranger, bucket, keep=1)
    assert sorted(bucket.rglob("*")) == before

    ebbkv.push(tmp_path / "other", bucket, replace=True)
    ebbkv.pull(bucket, target)
    assert contents(target) == contents(tmp_path / "other")
    assert len(list(bucket.glob("checkpoints/*"))) == 1
    with pytest.raises(ebbkv.IncompatibleError):
        ebbkv.push(source, bucket)


@pytest.mark.parametrize(("keep", "left"), [(None, [3, 6, 8, 9]), (4, [6, 7, 8, 9]), (2, [8, 9])])
def test_a_url_of_release_0_2_loses_only_what_a_named_count_prunes(keep, left, bucket, target):
    shutil.copytree(ROOT / "tests/tbe/python/stored/0.2.0/pushed", bucket)
    ebbkv.pull(bucket, target)
    with ebbkv.Store(path=target, readonly=True) as reader:
        tables = reader.config["tables"]
    for _ in range(3):
        with ebbkv.Store(path=target, tables=tables) as store:
            store.step()
        ebbkv.push(target, bucket, keep=keep)
    assert [int(file.stem.split("-")[2]) for file in sorted(bucket.glob("checkpoints/*"))] == left
    for step in left:
        ebbkv.pull(bucket, bucket.with_name(str(step)), step)
        assert contents(bucket.with_name(str(step)))[0] == step
    needed = {
        json.dumps(entry[:2])
        for file in bucket.glob("checkpoints/*")
        for entry in json.loads(file.read_text())["files"].values()
    }
    assert len(list(bucket.glob("files/*"))) == len(needed)


@pytest.mark.parametrize("pattern", ["rank-0/*.sst", "rank-0/CURRENT", "rank-0/SHARD", "MANIFEST"])
@pytest.mark.parametrize("pulled_next", [2, 3])
def test_a_pull_replaces_what_is_damaged_at_hand(source, bucket, target, pattern, pulled_next):
    for step in (2, 3):
        ebbkv.push(source, bucket, step)
    ebbkv.pull(bucket, target, 2)
    for file in list(target.glob(f"checkpoints/*/{pattern}")):
        flip_a_bit(file)
    ebbkv.pull(bucket, target, pulled_next, keep=1)
    assert contents(target) == contents(source, pulled_next)


def test_a_whole_checkpoint_is_not_pruned_for_a_damaged_one(source, bucket, target):
    """The newest is damaged, and so is the URL's copy of its files."""
    for step in (1, 2):
        ebbkv.push(source, bucket, step)
        ebbkv.pull(bucket, target)
    ebbkv.push(source, bucket, 3)
    first, second, third = (
        {file.name for file in source.glob(f"checkpoints/*-{step}/*/*.sst")} for step in (1, 2, 3)
    )
    name = min((second & third) - first)
    for file in [*target.glob(f"checkpoints/*/*/{name}"), *bucket.glob(f"files/*-{name}")]:
        flip_a_bit(file)
    for step in (3, 2):
        with pytest.raises(ebbkv.CorruptError, match=name):
            ebbkv.pull(bucket, target, step, keep=1)
    assert contents(target, 1) == contents(source, 1)


def test_a_server_that_polls_does_not_read_its_rows_again(source, bucket, target, monkeypatch):
    ebbkv.push(source, bucket)
    ebbkv.pull(bucket, target)
    monkeypatch.delattr(ebbkv._checkpoint_files, "has_content")
    assert ebbkv.pull(bucket, target)["files"] == 0


def test_a_push_to_a_folder_syncs_before_it_commits_and_prunes(source, bucket, monkeypatch):
    ebbkv.push(source, bucket, 1)
    synced, unsynced_folders, removed = set(), set(), []
    rename, remove = os.rename, os.remove

    def note_sync(descriptor):
        synced.add(path := os.readlink(f"/proc/self/fd/{descriptor}"))
        unsynced_folders.discard(path)

    def checked_rename(old, new):
        assert old in synced and not (new.endswith(".json") and unsynced_folders)
        rename(old, new)
        synced.remove(old)
        unsynced_folders.add(os.path.dirname(new))

    def checked_remove(path):
        assert not unsynced_folders
        remove(path)
        removed.append(path)
        unsynced_folders.update([os.path.dirname(path)] * path.endswith(".json"))

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(os, "rename", checked_rename)
    monkeypatch.setattr(os, "remove", checked_remove)
    monkeypatch.setattr(ebbkv._moving, "PARALLEL_FILES", 1)
    ebbkv.push(source, bucket, keep=1)
    assert {Path(path).parent.name for path in removed} == {"checkpoints", "pushes", "files"}


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.unlink()
    file.write_bytes(data)


def test_damage_is_named_and_never_committed(source, bucket, target):
    ebbkv.push(source, bucket)
    for content in sorted(file.name.split("-", 2)[2] for file in bucket.glob("files/*")):
        (file,) = bucket.glob(f"files/*-{content}")
        for harm, cause in ((flip_a_bit, "damaged"), (Path.unlink, "missing")):
            harm(file)
            shutil.rmtree(target, ignore_errors=True)
            with pytest.raises(ebbkv.CorruptError, match=f"{content} is {cause}"):
                ebbkv.pull(bucket, target)
        assert steps_in(target) == [] and ebbkv.push(source, bucket)["files"] == 1
    (index,) = bucket.glob("checkpoints/*")
    whole = index.read_text()
    for text in (
        whole[:-9],
        whole.replace("rank-0/CURRENT", "../CURRENT"),
        whole.replace("rank-0/C", "rank-1/C"),
    ):
        index.write_text(text)
        with pytest.raises(ebbkv.CorruptError):
            ebbkv.pull(bucket, target)
    for name in ("rank-0/*.sst", "rank-0/SHARD", "MANIFEST"):
        flip_a_bit(file := next(source.glob(f"checkpoints/*-step-3/{name}")))
        with pytest.raises(ebbkv.CorruptError, match=f"{file.name} is"):
            ebbkv.push(source, bucket / "second")
    assert steps_in(target) == [] and not list(bucket.glob("second/checkpoints/*"))


def test_bad_arguments_are_refused(source, bucket, target):
    for call, kind, cause in [
        (lambda: ebbkv.push("memory://model", source), ebbkv.InvalidArgumentError, "local folder"),
        (
            lambda: ebbkv.push(source, Path("memory://model")),
            ebbkv.InvalidArgumentError,
            "in a str",
        ),
        (lambda: ebbkv.push(source, "nowhere://model"), ebbkv.InvalidArgumentError, "nowhere"),
        (lambda: ebbkv.push(source, bucket, keep=0), ebbkv.InvalidArgumentError, "keep"),
        (lambda: ebbkv.push(source, bucket, 9), ebbkv.NotFoundError, "it has: 1, 2, 3"),
        (lambda: ebbkv.push(target, bucket), ebbkv.NotFoundError, "no checkpoint"),
        (lambda: ebbkv.pull(bucket, target), ebbkv.NotFoundError, "no checkpoint"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert not bucket.exists() and not target.exists()


def test_only_a_terminal_shows_progress(source, bucket):
    command = [sys.executable, "-c", "import ebbkv, sys; ebbkv.push(*sys.argv[1:])", source]
    assert subprocess.run([*command, bucket / "a"], capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        termios.tcsetwinsize(theirs, (24, 80)) if hasattr(termios, "tcsetwinsize") else None
        subprocess.run([*command, bucket / "b"], stderr=terminal, check=True)
        assert b"push step 3" in screen.read(4096)


# ---- A fault or a kill at the 1st, 2nd, ... operation on a file ----


def strike_at(monkeypatch, doomed, strike):
    """Gives the counter of operations. A write that is struck has been half done."""
    places = itertools.count()

    def guard(owner, name, spoil=None):
        original = getattr(owner, name)

        def call(*arguments, **options):
            if next(places) == doomed:
                if spoil:
                    spoil(*arguments)
                strike()
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    def copy_half(*arguments):
        data = Path(arguments[-2]).read_bytes()
        Path(arguments[-1]).write_bytes(data[: len(data) // 2])

    for name in ("mkdir", "rename", "link", "unlink", "remove", "rmdir", "listdir"):
        guard(os, name)
    # Only a power cut could tell, and they take most of the time.
    monkeypatch.setattr(os, "fsync", lambda _: None)
    guard(os, "fsync")
    guard(shutil, "copyfile", copy_half)
    guard(LocalFileSystem, "pipe_file", lambda _, path, data: Path(path).write_bytes(data[:9]))
    for name in ("ls", "cat_file"):
        guard(LocalFileSystem, name)
    return places


def fail(work, doomed):
    def strike():
        raise OSError(errno.EIO, "struck")

    with pytest.MonkeyPatch.context() as monkeypatch:
        places = strike_at(monkeypatch, doomed, strike)
        try:
            work()
        except ebbkv.DiskError as error:
            assert "struck" in str(error)
        return next(places) > doomed


def kill(work, doomed):
    child = os.fork()
    if child == 0:
        try:
            strike_at(pytest.MonkeyPatch(), doomed, lambda: os.kill(os.getpid(), signal.SIGKILL))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("interrupt", [fail, kill])
@pytest.mark.parametrize("pushing", [True, False])
def test_an_interrupted_move_is_ignored_and_resumes(source, tmp_path, interrupt, pushing):
    start, expected = tmp_path / "start", {step: contents(source, step) for step in (1, 3)}
    ebbkv.push(source, start / "bucket", 1)
    ebbkv.pull(start / "bucket", start / "target")
    if not pushing:
        ebbkv.push(source, start / "bucket", keep=1)
    bucket, target = tmp_path / "trial/bucket", tmp_path / "trial/target"

    def work():
        return ebbkv.push(source, bucket, keep=1) if pushing else ebbkv.pull(bucket, target, keep=1)

    def served():
        if pushing:
            shutil.rmtree(target)
            ebbkv.pull(bucket, target)
        found = contents(target)
        assert found == expected[found[0]] and found[2] == {"dense": f"{found[0] - 1}"}
        return found[0]

    shutil.copytree(start, tmp_path / "trial")
    all_files = work()["files"]
    shutil.rmtree(tmp_path / "trial")

    outcomes, files_left = [], []
    for doomed in itertools.count(0, 1 if LONG else 3):
        shutil.copytree(start, tmp_path / "trial")
        struck = interrupt(work, doomed)
        outcomes.append(served())
        files_left.append(work()["files"])
        assert served() == 3 and len(list(bucket.glob("checkpoints/*.json"))) == 1
        assert len(list(target.glob("checkpoints/*"))) == 1 and not list(target.glob("*incoming"))
        assert not list(bucket.glob("pushes/*")) and not list(bucket.glob("files/*.partial"))
        shutil.rmtree(tmp_path / "trial")
        if not struck:
            break
    assert outcomes.count(1) > 3 and outcomes.count(3) > 1
    assert any(0 < left < all_files for left in files_left)
