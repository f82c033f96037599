"""Two pushes that overlap. The first makes i calls to the backend, the second j, and then each runs
to its end, in either order. Either may also die where it was stopped."""

import contextlib
import itertools
import json
import random
import shutil
import threading
from concurrent.futures import Future

import fsspec
import pytest

import ebbkv
from ebbkv._bucket import Bucket

# The steps that were pushed before, and two pushes, each as (path, step, keep).
SCENES = [
    ((), ("a", 1, None), ("a", 2, None)),
    ((), ("a", 1, None), ("b", 1, None)),
    ((1,), ("a", 2, None), ("a", 2, None)),
    ((1, 2), ("a", 3, None), ("a", 1, None)),  # goes back to what the other prunes
    ((1, 2), ("a", 2, 1), ("a", 1, 1)),
]


class Died(BaseException):
    pass


class Pusher(threading.Thread):
    """A push that stops before one of its calls to the backend."""

    def __init__(self, push, calls_before_stop):
        super().__init__(daemon=True)
        self.push, self.left, self.calls = push, calls_before_stop, 0
        self.stopped, self.released = threading.Event(), threading.Event()
        self.dies = self.succeeded = False
        self.error = None
        self.start()
        self.stopped.wait()

    def run(self):
        try:
            self.push()
            self.succeeded = True
        except (ebbkv.LockedError, ebbkv.IncompatibleError, Died):
            pass
        except BaseException as error:
            self.error = error
        self.stopped.set()

    def before_call(self):
        self.calls += 1
        if self.calls > self.left:
            self.stopped.set()
            self.released.wait()
            if self.dies:
                raise Died

    def finish(self, dies):
        self.dies = dies
        self.released.set()
        self.join()
        if self.error:
            raise self.error


class Overlaps:
    """Each checkpoint is known by the value of its row 0."""

    def __init__(self, folder, url, options):
        self.folder, self.url, self.options = folder, url, options
        self.fs = fsspec.core.url_to_fs(url, **options)[0]
        self.values = {}
        for name, base in (("a", 0), ("b", 10)):
            config = {"threads": 1, "keep_checkpoints": 9, "tables": [{"name": "t", "dim": 1}]}
            with ebbkv.Store(config, path=folder / name) as store:
                for step in (1, 2, 3):
                    store.write("t", [0, step], [[base + step]] * 2)
                    store.step()
                    store.checkpoint()

    def push(self, url, name, step, keep=None):
        ebbkv.push(self.folder / name, url, step, keep, storage_options=self.options)

    def values_at(self, url):
        """The value of each checkpoint that the URL lists, oldest first. Each is pulled and opened,
        unless one with the very same files has been."""
        self.fs.invalidate_cache()
        root, values = self.fs._strip_protocol(url), []
        stored = self.fs.cat(names) if (names := self.fs.find(root)) else {}
        for name in sorted(name for name in stored if name.endswith(".json")):
            entries = sorted(json.loads(stored[name])["files"].items())
            data = tuple((path, stored.get(f"{root}/files/{key}")) for path, (*_, key) in entries)
            if data not in self.values:
                shutil.rmtree(target := self.folder / "pulled", ignore_errors=True)
                step = int(name[:-5].rpartition("-")[2])
                ebbkv.pull(url, target, step, storage_options=self.options)
                with ebbkv.Store({"threads": 1}, path=target, readonly=True) as reader:
                    self.values[data] = reader.read("t", [0])[0].item()
            values.append(self.values[data])
        return values

    def trial(self, url, scene, stops, first_ends_first, dying):
        earlier, *pushes = scene
        for step in earlier:
            self.push(url, "a", step)
        pushers = [
            Pusher(lambda push=push: self.push(url, *push), stop)
            for push, stop in zip(pushes, stops, strict=True)
        ]
        for index in (0, 1) if first_ends_first else (1, 0):
            pushers[index].finish(dies=index == dying)
        reported = [
            step + 10 * (name == "b")
            for (name, step, _), pusher in zip(pushes, pushers, strict=True)
            if pusher.succeeded
        ]
        found = self.values_at(url)
        assert len({value > 10 for value in found}) <= 1, "two stores share the URL"
        if any(keep == 1 for *_, keep in pushes):
            assert found or not (reported or earlier)
            assert not reported or found[-1] in [step for _, step, _ in pushes]
        else:
            assert set(reported) <= set(found)
        return pushers, len(reported)

    def run(self, trials, scenes=SCENES):
        """Tries that many pairs of stops in each scene, or with None all."""
        draw, numbers, outcomes = random.Random(0), itertools.count(), set()
        with pytest.MonkeyPatch.context() as monkeypatch:
            watch_calls(monkeypatch)
            for scene in scenes:
                url = f"{self.url}/{next(numbers)}"
                whole, reported = self.trial(url, scene, (1000, 1000), True, None)
                outcomes.add(reported)
                self.fs.rm(url, recursive=True)
                # The second may have more to do when it finds the first unfinished.
                first, second = whole[0].calls, max(pusher.calls for pusher in whole) + 1
                cases = list(itertools.product(range(first), range(second), (True, False)))
                for i, j, order in draw.sample(cases, trials or len(cases)):
                    url, dying = f"{self.url}/{next(numbers)}", draw.choice([None] * 6 + [0, 1])
                    try:
                        outcomes.add(self.trial(url, scene, (i, j), order, dying)[1])
                    except BaseException as error:
                        raise AssertionError((scene, i, j, order, dying)) from error
                    with contextlib.suppress(FileNotFoundError):
                        self.fs.rm(url, recursive=True)
        assert outcomes >= {1, 2}
        print(next(numbers), "trials")


class InOrder:
    """Stands for a pool of threads, so that all a push's calls are made on its own thread."""

    def __init__(self, *_):
        self.map = map

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, function, argument):
        done = Future()
        done.set_result(function(argument))
        return done

    def shutdown(self, **_):
        pass


def watch_calls(monkeypatch):
    original = Bucket._do

    def do(*arguments):
        if isinstance(thread := threading.current_thread(), Pusher):
            thread.before_call()
        return original(*arguments)

    monkeypatch.setattr(Bucket, "_do", do)
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor", InOrder)
    monkeypatch.setattr("os.fsync", lambda _: None)
