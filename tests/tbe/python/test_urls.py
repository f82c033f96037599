"""What push and pull assume of a backend, and what their errors may show. test_s3.py has S3 itself.

The only server is the tests' own, on loopback.
"""

import base64
import http.server
import os
import threading
import traceback
import types
import urllib.parse
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ebbkv
from overlap import Overlaps


def test_two_pushes_may_overlap_at_any_point(tmp_path):
    trials = None if os.environ.get("EBBKV_LONG_TESTS") else 60
    Overlaps(tmp_path, f"memory://{tmp_path}/url", {}).run(trials)


# ---- An object store ----


class ObjectStore(MemoryFileSystem):
    """Like s3fs and gcsfs, but it fails at each of their calls that does more than it seems to."""

    protocol = "gs"
    cachable = False

    def __init__(self, **_):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def forbidden(self, *_, **__):
        pytest.fail("it creates buckets, expands globs or drops errors")

    makedirs = mkdirs = mkdir = rm = mv = copy = forbidden

    def put_file(self, file, path, consistency=None):
        self.pipe_file(path, Path(file).read_bytes(), consistency)

    def pipe_file(self, path, data, consistency=None):
        assert consistency == "md5"
        super().pipe_file(path, data)


@pytest.fixture
def push_next(open_store, tmp_path, monkeypatch):
    """Trains a step, and pushes it to an ObjectStore."""
    monkeypatch.setattr(ObjectStore, "store", {})
    monkeypatch.setattr("fsspec.core.get_filesystem_class", lambda _: ObjectStore)
    monkeypatch.setattr("fsspec.core.filesystem", lambda *_, **__: ObjectStore())
    trainer = open_store({"name": "t", "dim": 1}, path=tmp_path / "trainer")

    def push(again=False):
        if not again:
            trainer.write("t", [1], [[1]])
            trainer.step()
            trainer.checkpoint()
        return ebbkv.push(tmp_path / "trainer", URL, keep=1)

    return push


URL = "gs://bucket/lr=[0.1]"


def test_a_refused_removal_is_reported(push_next, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("retention policy")

    push_next()
    push_next()
    assert sum(name.endswith(".json") for name in ObjectStore.store) == 1
    monkeypatch.setattr(ObjectStore, "rm_file", refuse)
    with pytest.raises(ebbkv.DiskError, match=r"step 3 has been pushed.*retention policy"):
        push_next()
    assert ebbkv.pull(URL, tmp_path / "pulled")["step"] == 3


@pytest.mark.parametrize("noticed", [True, False])
def test_a_bad_upload_is_neither_committed_nor_resumed_from(push_next, tmp_path, noticed):
    def put_badly(self, file, path, consistency):
        self.pipe_file(path, bytes(Path(file).stat().st_size - (not noticed)), consistency)
        if noticed:
            raise OSError("the MD5 differs")

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(ebbkv.DiskError):
        monkeypatch.setattr(ObjectStore, "put_file", put_badly)
        push_next()
    with pytest.raises(ebbkv.NotFoundError):
        ebbkv.pull(URL, tmp_path / "pulled")
    push_next(again=True)
    assert ebbkv.pull(URL, tmp_path / "pulled")["step"] == 1


# ---- Secrets ----

SECRET = "Hunter2Xyz"


def assert_keeps_secret(call, caplog):
    with pytest.raises(ebbkv.Error) as caught:
        call()
    error, texts = caught.value, [caplog.text]
    while error:
        texts += [repr(error), repr(vars(error)), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    shown = "".join(texts).lower()
    assert SECRET.lower() not in shown
    assert base64.b64encode(f"me:{SECRET}".encode()).decode().lower() not in shown
    return str(caught.value)


class Tattler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        reason = f"{self.path} {self.headers['Authorization']} {self.headers['X-Key']}"
        self.send_error(404 if "empty" in self.path else 500, reason)

    def log_message(self, *_):
        pass


def test_a_servers_errors_keep_no_secret(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    caplog.set_level(1, "ebbkv")
    with http.server.HTTPServer(("127.0.0.1", 0), Tattler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        at = f"127.0.0.1:{server.server_port}"
        for url, options in [
            (f"http://me:{SECRET}@{at}/empty", {}),
            (f"http://me:{SECRET}@{at}/model", {}),
            (f"http://{SECRET}@{at}/model", {}),
            (f"http://me:a%2F{SECRET}@{at}/model", {}),
            (f"http://{at}/empty?sig={SECRET}", {}),
            (f"http://{at}/model?a=1&sig={SECRET}%3D", {}),
            (f"simplecache::http://me:{SECRET}@{at}/model", {}),
            (f"http://{at}/model", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
            (f"http://{at}/model", {"client_kwargs": {"headers": [("X-Key", SECRET)]}}),
            (f"http://{at}/model", {"headers": {"X-Key": f"{SECRET}\n"}}),
        ]:

            def pull(url=url, options=options):
                ebbkv.pull(url, tmp_path, storage_options=options)

            assert at in assert_keeps_secret(pull, caplog)
        server.shutdown()


@pytest.mark.parametrize("method", ["__init__", "ls", "pipe_file", "put_file", "rm_file"])
def test_no_error_of_a_backend_keeps_one(method, push_next, tmp_path, monkeypatch, caplog):
    push_next()
    for url, options in [
        (f"gs://me:p/w#{SECRET}?@host/model", {}),
        (URL, {"token": {"private_key": f"--\n{SECRET}\n--"}}),
        (URL, {"password": SECRET.encode()}),
        (URL, {"credentials": types.SimpleNamespace(token=SECRET)}),
        (URL, {"endpoint_url": f"http://me:{SECRET}@127.0.0.1"}),
    ]:
        told = url, urllib.parse.quote(url), options

        def tattle(*_, told=told, **__):
            raise RuntimeError(f"no luck with {told}") from OSError(told)

        def push(url=url, options=options):
            ebbkv.push(tmp_path / "trainer", url, storage_options=options)

        ObjectStore.store.clear()
        monkeypatch.setattr(ObjectStore, method, tattle)
        assert "RuntimeError: no luck" in assert_keeps_secret(push, caplog)


def test_nor_does_a_url_in_the_wrong_place(tmp_path, open_store, caplog):
    url, tables = f"nowhere://me:{SECRET}@host/model?sig={SECRET}", [{"name": "t", "dim": 1}]
    store = open_store(*tables)
    for call in [
        lambda: ebbkv.push(url, tmp_path),
        lambda: ebbkv.push(tmp_path, url),
        lambda: ebbkv.pull(Path(url), tmp_path),
        lambda: ebbkv.pull(url.encode(), tmp_path),
        lambda: ebbkv.pull(url + "\0", tmp_path),
        lambda: ebbkv.pull("memory://a", tmp_path, storage_options=[SECRET]),
        lambda: ebbkv.Store(url),
        lambda: ebbkv.Store(path=url, tables=tables),
        lambda: ebbkv.Store({"scratch": url}, tables=tables),
        lambda: store.checkpoint(url),
        lambda: store.restore(dir=url),
    ]:
        assert_keeps_secret(call, caplog)
