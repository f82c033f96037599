"""The Careful promise. Two unrelated jobs and some scripts share folders, scratch and a URL with a
user's own files, and are killed now and then. Nothing of another's changes, and each checkpoint
that was reported stays until its own rule prunes it. The model of those rules is the test's own."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ebbkv
from support import SPILLING

COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
LONG = bool(os.environ.get("EBBKV_LONG_TESTS"))
TABLES = [{"name": "t", "dim": 1}]
KEEP = {"a": 4, "b": 3, "url": 3, "served": 3}
USER_FILES = [
    "incoming/clicks.csv",
    "checkpoints/notes.txt",
    "checkpoints/000000-step-1/model.pt",
    "scratch/ebbkv-scratch-notes/file",
    "files/20240101-1-report.csv",
    "pushes/000001-log",
]


def value_in(path, **options):
    """Each write gives all rows a value that no other write has: odd in job a, and even in b."""
    with ebbkv.Store({"threads": 1}, path=path, readonly=True, **options) as reader:
        rows, found = reader.read("t", range(80))
        assert found.all() and len(set(rows.ravel())) == 1
        return int(rows[0, 0])


def files_under(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


class World:
    def __init__(self, root, seed):
        self.root, self.random, self.values = root, random.Random(seed), itertools.count(1)
        self.user_files, self.kills = {}, 0
        # For each place, the (step, value) of each checkpoint that must be there, oldest first.
        self.owed = {place: [] for place in KEEP}
        self.copies, self.opened = [], {}
        for place in (*KEEP, "archive"):
            (root / place).mkdir()
        (root / "a/scratch").mkdir()
        (root / "b/scratch").symlink_to(root / "a/scratch")
        for place, name in itertools.product((*KEEP, "archive"), USER_FILES):
            self.plant(root / place / name)
        # A third store lives through it all, with its rows in the shared scratch folder.
        config = {"threads": 1, "scratch": root / "a/scratch", "eviction": SPILLING}
        self.bystander = ebbkv.Store(config, tables=TABLES)
        self.bystander.write("t", range(80), np.ones((80, 1)))
        self.bystander.evict()
        (self.live_scratch,) = root.glob("a/scratch/ebbkv-scratch-*-*")

    def plant(self, file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.user_files.setdefault(file, file.name))

    def value_for(self, job):
        return 2 * next(self.values) + (job == "a")

    def in_child(self, work, may_die=True):
        """SIGPROF kills after a seeded amount of CPU time, so as often on a busy machine."""
        delay = self.random.uniform(1e-4, 0.015) if may_die and self.random.random() < 0.4 else 0
        if (child := os.fork()) == 0:
            try:
                signal.setitimer(signal.ITIMER_PROF, delay)
                work()
                os._exit(0)
            except ebbkv.IncompatibleError:
                os._exit(2)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self.kills += code == -signal.SIGPROF
        assert code in (0, 2, -signal.SIGPROF)
        return {0: "done", 2: "refused"}.get(code, "killed")

    # ---- What is there, and what must be ----

    def found(self, place):
        """(step, value), oldest first. Each is opened, and so verified, whenever a file changes."""
        found = []
        pattern = "checkpoints/*.json" if place == "url" else "checkpoints/*/MANIFEST"
        for file in sorted((self.root / place).glob(pattern)):
            if place == "url":
                step = int(file.stem.split("-")[2])
                keys = [entry[2] for entry in json.loads(file.read_text())["files"].values()]
                parts = [self.root / "url/files" / key for key in keys]
            else:
                step, parts = int(file.parent.name.split("-")[2]), file.parent.glob("rank-*/*.sst")
            state = (file.read_bytes(), *(part.read_bytes() for part in sorted(parts)))
            if (file, state) not in self.opened:
                self.opened[file, state] = self.open_one(place, file, step)
            found.append((step, self.opened[file, state]))
        return found

    def open_one(self, place, file, step):
        if place != "url":
            return value_in(file.parent)
        shutil.rmtree(alone := self.root / "alone", ignore_errors=True)
        (alone / "checkpoints").mkdir(parents=True)
        shutil.copy(file, alone / "checkpoints")
        (alone / "files").symlink_to(self.root / "url/files")
        ebbkv.pull(alone, alone / "path", step)
        return value_in(alone / "path")

    def record(self, place, checkpoint, outcome, beside=False):
        """A writer that was killed may have committed, and then the rule applies as well."""
        found = self.found(place)
        assert outcome != "done" or found[-1] == checkpoint
        if found[-1:] != [checkpoint]:
            return
        owed = [each for each in self.owed[place] if beside or each[0] != checkpoint[0]]
        owed.append(checkpoint)
        steps = list(dict.fromkeys(step for step, _ in reversed(owed)))[: KEEP[place]]
        self.owed[place] = [each for each in owed if each[0] in steps]
        if outcome == "done":
            assert len({step for step, _ in found}) <= KEEP[place] + self.slack(place)

    def slack(self, place):
        """A push does not count on the index of one that it has cancelled."""
        return self.kills if place == "url" else 0

    def check(self):
        for file, text in self.user_files.items():
            assert file.read_text() == text
        for place, owed in self.owed.items():
            assert set(owed) <= set(self.found(place)), place
        assert set(self.copies) <= set(self.found("archive")) and self.live_scratch.exists()

    # ---- Actions. Each returns the place that it may change ----

    def train(self, job, steps=1):
        """Only the first run names a count. The others are scripts that know nothing of it."""
        config = {"threads": 1, "eviction": SPILLING}
        if not self.owed[job]:
            config["keep_checkpoints"] = KEEP[job]
        value, step = self.value_for(job), steps + (self.found(job) or [(0,)])[-1][0]

        def work():
            with ebbkv.Store(config, path=self.root / job, tables=TABLES) as store:
                store.write("t", range(80), np.full((80, 1), value))
                for _ in range(steps):
                    store.step()

        self.record(job, (step, value), self.in_child(work, may_die=bool(self.owed[job])))
        return job

    def patch(self, job):
        return self.train(job, steps=0)

    def import_rows(self, job):
        value, step = self.value_for(job), self.found(job)[-1][0]
        np.save(ids := self.root / "ids.npy", np.arange(80))
        np.save(rows := self.root / "rows.npy", np.full((80, 1), float(value)))
        command = [COMMAND, "import", self.root / job, "--table", "t", "--ids", ids, "--rows", rows]
        subprocess.run(command, check=True, capture_output=True)
        self.record(job, (step, value), "done", beside=True)
        return job

    def copy(self, job):
        def work():
            with ebbkv.Store({"threads": 1}, path=self.root / job, tables=TABLES) as store:
                store.checkpoint(self.root / "archive")

        if self.in_child(work) == "done":
            self.copies.append(self.found(job)[-1])
        return "archive"

    def fine_tune_in_the_archive(self, _job):
        def work():
            config = {"threads": 1, "keep_checkpoints": 1}
            with ebbkv.Store(config, path=self.root / "archive", tables=TABLES) as store:
                store.step()

        if self.copies:
            self.in_child(work)
        return "archive"

    def push(self, job):
        keep = None if self.owed["url"] else KEEP["url"]
        owner = next((value % 2 for _, value in self.found("url")), None)
        outcome = self.in_child(lambda: ebbkv.push(self.root / job, self.root / "url", keep=keep))
        if owner not in (None, job == "a"):
            assert outcome != "done"
            return None
        assert outcome != "refused"
        self.record("url", self.found(job)[-1], outcome)
        return "url"

    def pull(self, _job):
        keep = None if self.owed["served"] else KEEP["served"]
        if pushed := self.found("url"):
            url, path = self.root / "url", self.root / "served"
            self.record(
                "served", pushed[-1], self.in_child(lambda: ebbkv.pull(url, path, keep=keep))
            )
        return "served"

    def leave_a_file_in_a_checkpoint(self, job):
        folder = max((self.root / job).glob("checkpoints/*/MANIFEST")).parent
        self.plant(folder / self.random.choice(["dense.pt", "rank-0/notes"]))
        return job

    def snapshot(self):
        parts = {"url": ("checkpoints", "files", "pushes")}
        return {
            place: [
                files_under(self.root / place / part) for part in parts.get(place, ["checkpoints"])
            ]
            for place in (*KEEP, "archive")
        }


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", range(5 if LONG else 1))
def test_no_one_touches_what_is_anothers(seed, tmp_path):
    world = World(tmp_path, seed)
    with contextlib.closing(world.bystander):
        world.train("a"), world.train("b")
        actions = [world.train] * 5 + [world.push] * 4 + [world.pull] * 2
        actions += [world.patch, world.import_rows, world.copy, world.fine_tune_in_the_archive]
        actions += [world.leave_a_file_in_a_checkpoint]
        for _ in range(150 if LONG else 70):
            before = world.snapshot()
            changed = world.random.choice(actions)(world.random.choice("ab"))
            assert world.snapshot() | {changed: None} == before | {changed: None}
            world.check()
        assert world.bystander.read("t", range(80))[1].all()
    print(world.kills, "kills")
    assert all(len(world.owed[place]) >= KEEP[place] for place in "ab") and world.owed["served"]


def test_a_pull_neither_hides_nor_prunes_a_trainers_checkpoints(tmp_path):
    for name, steps in (("trainer", 3), ("other", 4)):
        for step in range(steps):
            with ebbkv.Store({"keep_checkpoints": 9}, path=tmp_path / name, tables=TABLES) as store:
                store.write("t", range(80), np.full((80, 1), step))
                store.step()
    before = files_under(tmp_path / "trainer")
    ebbkv.convert(tmp_path / "trainer", tmp_path / "int8", dtype="int8", optimizer="none")
    for source, cause in (("other", "another store"), ("int8", "`convert` made")):
        ebbkv.push(tmp_path / source, tmp_path / f"{source}-url")
        with pytest.raises(ebbkv.IncompatibleError, match=f"trainer's path.* 3 .*{cause}"):
            ebbkv.pull(tmp_path / f"{source}-url", tmp_path / "trainer", keep=1)
        assert files_under(tmp_path / "trainer") == before
    with pytest.raises(ebbkv.IncompatibleError, match="made for serving"):
        ebbkv.Store(path=tmp_path / "int8", tables=TABLES)
    for step in (1, 2):
        ebbkv.push(tmp_path / "trainer", tmp_path / "backup", step)
        ebbkv.pull(tmp_path / "backup", tmp_path / "trainer", keep=1)
    assert files_under(tmp_path / "trainer").items() >= before.items()
    assert len(list(tmp_path.glob("trainer/checkpoints/*"))) == 4


@pytest.mark.parametrize("steps", [0, 1])
def test_what_a_reader_has_kept_from_being_pruned_goes_though_the_count_is_raised(tmp_path, steps):
    paths = path, server = tmp_path / "path", tmp_path / "server"
    (dense := tmp_path / "dense").write_text("With this, a reader pins its checkpoint.")

    def run(keep, steps=1):
        with ebbkv.Store({"keep_checkpoints": keep}, path=path, tables=TABLES) as store:
            for _ in range(steps):
                store.step()
            store.checkpoint(files={"dense": dense})
        if steps:
            ebbkv.push(path, tmp_path / "url")
        ebbkv.pull(tmp_path / "url", server, keep=keep)
        return [[int(f.name.split("-")[2]) for f in sorted(p.glob("*/*-step-*"))] for p in paths]

    run(7)
    with ebbkv.Store(path=path, readonly=True), ebbkv.Store(path=server, readonly=True):
        assert run(7) == [[1, 2]] * 2
        assert run(1) == [[1, 3]] * 2
    assert run(7, steps) == [[3, 4][: 1 + steps]] * 2
    assert run(7) == [[3, 4, 5][: 2 + steps]] * 2
