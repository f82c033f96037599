"""push and pull against SeaweedFS, a real S3 server, which the test starts on loopback."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

import ebbkv
from ebbkv._remote import Remote
from overlap import SCENES, Overlaps
from support import ROOT

WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / "build-s3/bin")
HOST, URL = "127.0.0.1", "s3://models/daily"

pytestmark = pytest.mark.skipif(not WEED, reason="no SeaweedFS: run `.ci/packages s3`")
s3fs = pytest.importorskip("s3fs")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Server:
    def __init__(self, folder):
        folder.mkdir()
        parts = itertools.product(("master", "volume", "filer", "s3"), ("port", "port.grpc"))
        ports = dict(zip(map(".".join, parts), free_ports(8), strict=True))
        user = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
        user["credentials"] = [{"accessKey": "dummy", "secretKey": "dummy"}]
        guest = {"name": "guest", "actions": [f"{a}:models/guest/*" for a in user["actions"][1:]]}
        guest["credentials"] = [{"accessKey": "guest", "secretKey": "dummy"}]
        (folder / "s3.json").write_text(json.dumps({"identities": [user, guest]}))
        flags = ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.folder, self.process = folder, None
        self.command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.options = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": f"http://{HOST}:{ports['s3.port']}",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env={"HOME": self.folder}, stdout=log, stderr=log
            )
        client, deadline = s3fs.S3FileSystem(**self.options), time.monotonic() + 120
        while True:
            try:
                client.invalidate_cache()
                client.makedirs("models", exist_ok=True)
                # A starting server takes one write before it takes several at once, as push sends.
                client.pipe({f"models/ready/{n}": bytes(100_000) for n in range(16)})
                client.cat_file("models/ready/0")
                return
            except Exception:
                running = self.process.poll() is None and time.monotonic() < deadline
                assert running, (self.folder / "log").read_text()[-3000:]
                time.sleep(0.2)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, os.devnull)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, HOST)
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        started = Server(tmp_path_factory.mktemp("s3") / "server")
        try:
            started.start()
            yield started
        finally:
            started.stop()


@pytest.mark.ci_only
def test_two_pushes_may_overlap(server, tmp_path):
    overlaps = Overlaps(tmp_path, "s3://models/overlap", server.options)
    overlaps.run(*(12, SCENES) if os.environ.get("EBBKV_LONG_TESTS") else (2, SCENES[:2]))


def test_rights_on_one_prefix_are_enough_and_no_bucket_is_made(server, open_store, tmp_path):
    trainer = open_store({"name": "t", "dim": 1}, path=tmp_path / "trainer")
    guest, url = server.options | {"key": "guest"}, "s3://models/guest/lr=[0.1]*"
    for step in (1, 2):
        trainer.step()
        trainer.checkpoint()
        ebbkv.push(tmp_path / "trainer", url, keep=1, storage_options=guest)
        assert ebbkv.pull(url, tmp_path / "pulled", storage_options=guest)["step"] == step
    client = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
    assert len(client.ls(f"{url}/checkpoints")) == 1
    for refused in (URL, "s3://modles/guest/a"):
        with pytest.raises(ebbkv.DiskError, match="Denied"):
            ebbkv.push(tmp_path / "trainer", refused, storage_options=guest)
    assert client.ls("") == ["models"]


def stop_midway(server, method, call):
    """Runs `call`, with the server stopped as soon as two files have moved."""
    moved, original = itertools.count(1), getattr(Remote, method)

    def move(*arguments):
        result = original(*arguments)
        if next(moved) == 2:
            server.stop()
        return result

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(ebbkv.DiskError, match=URL):
        monkeypatch.setattr(Remote, method, move)
        call()
    server.start()


@pytest.mark.ci_only
def test_a_repeat_finishes_what_a_stopped_server_broke_off(server, open_store, tmp_path):
    source, target, ids = tmp_path / "trainer", tmp_path / "target", np.arange(4000)
    # A small budget makes many small files.
    triggers = {"MEM_UTIL": {"above": "12MiB"}}
    trainer = open_store({"name": "t", "dim": 256}, path=source, eviction={"triggers": triggers})
    trainer.write("t", ids, np.random.default_rng(0).random((len(ids), 256)))
    trainer.checkpoint()
    whole = sum(file.is_file() for file in source.glob("checkpoints/**/*"))

    def push(**options):
        return ebbkv.push(source, URL, storage_options=server.options, **options)

    def pull():
        return ebbkv.pull(URL, target, storage_options=server.options)

    stop_midway(server, "upload", push)
    with pytest.raises(ebbkv.NotFoundError):
        pull()
    assert 0 < push()["files"] <= whole - 2
    stop_midway(server, "download", pull)
    assert not list(target.glob("checkpoints/*"))
    assert 0 < pull()["files"] <= whole - 2

    with ebbkv.Store(path=target, readonly=True) as reader:
        np.testing.assert_equal(reader.read("t", ids), trainer.read("t", ids))
        trainer.write("t", ids[:40], np.ones((40, 256)))
        trainer.step()
        trainer.checkpoint()
        pushed = push(keep=1)
        assert pull() == pushed and pushed["bytes"] < 0.03 * len(ids) * 1024
        assert reader.refresh() == 1
        np.testing.assert_equal(reader.read("t", ids), trainer.read("t", ids))
    stored = s3fs.S3FileSystem(**server.options).find(URL)
    assert len(stored) == 1 + sum(file.is_file() for file in source.glob("checkpoints/*-1/**/*"))
