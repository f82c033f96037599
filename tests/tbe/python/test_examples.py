"""Runs the examples."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbkv
import sequence_model
from support import DATA, EXAMPLES, ROOT, run


def test_quickstart_is_short_and_learns():
    assert len((EXAMPLES / "quickstart.py").read_text().splitlines()) < 20
    output = run(sys.executable, EXAMPLES / "quickstart.py")
    assert output.split() == "[[ 1.  1.  1.  1.]  [-1. -1. -1. -1.]]".split()  # noqa: SIM905


@pytest.mark.ci_only
def test_the_click_model_learns_and_resumes_exactly(tmp_path):
    def train(folder, epochs):
        script = EXAMPLES / "click_model.py"
        output = run(sys.executable, script, "--path", tmp_path / folder, f"--epochs={epochs}")
        found = re.findall(r"log loss (\S+), (\d+) rounds", output)
        assert all(int(rounds) > 0 for _, rounds in found)
        return [float(loss) for loss, _ in found]

    with ThreadPoolExecutor() as pool:
        unbroken = pool.submit(train, "unbroken", 2)
        resumed = train("resumed", 1) + train("resumed", 2)
    assert resumed == unbroken.result()
    assert len(resumed) == 2 and resumed[1] < 0.6


@pytest.mark.ci_only
def test_dlrm_trains_under_torchrun_with_uneven_data(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = run(*torchrun, *loopback, EXAMPLES / "dlrm.py", "--checkpoint", tmp_path)
    found = sorted(re.findall(r"rank (\d): (\d+) steps, log loss (\S+)", output))
    assert [(rank, steps) for rank, steps, _ in found] == [("0", "31"), ("1", "31")]
    assert all(float(loss) < 0.55 for _, _, loss in found)
    with ebbkv.Store(path=tmp_path / "ebbkv", readonly=True) as reader:
        assert reader.stats()["step"] == 31 and reader.read("cat_0", range(20))[1].all()


@pytest.mark.parametrize("log", [None, DATA / "movielens/ratings.csv"])
def test_the_sequence_models_recall_rises(log):
    if log and not log.exists():
        pytest.skip("no MovieLens log: set EBBKV_DATA")
    histories = sequence_model.read(log) if log else sequence_model.generate()
    first, *_, last = sequence_model.train(histories, epochs=3)
    chance = sequence_model.TOP / len({item for items in histories for item in items})
    assert last > 2 * first and last > 10 * chance


def test_the_server_follows_a_trainer(tmp_path):
    example, url = (sys.executable, EXAMPLES / "serve.py"), f"file://{tmp_path}/bucket"

    def train(steps):
        output = run(*example, "train", tmp_path / "trainer", url, f"--steps={steps}", "--every=10")
        with ebbkv.Store(path=tmp_path / "trainer", readonly=True) as saved:
            dense = np.load(saved.files()["dense.npy"])
            assert (dense != 1).all()
            rows = saved.read("user", [1])[0][0] * saved.read("item", [1, 3])[0].sum(axis=0)
            return output, rows @ dense

    command = [*example, "serve", url, tmp_path / "server", "--refresh=0.05"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:

        def ask(**bags):
            print(json.dumps(bags), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        for steps, last in ((25, 25), (10, 35)):
            output, expected = train(steps)
            assert f"pushed step {last}:" in output and expected
            deadline = time.monotonic() + 60
            while ask(user=[1], item=[1, 3]) != pytest.approx(expected, rel=0.02):
                assert time.monotonic() < deadline
                time.sleep(0.02)
        assert "user" in ask(nowhere=[1])["error"]
    assert server.returncode == 0


@pytest.mark.ci_only
def test_the_overhead_benchmark_runs():
    sizes = ("--rows=100", "--turns=1", "--steps=1")
    results = json.loads(run(sys.executable, ROOT / "bench/torch_overhead.py", *sizes, "--json"))
    assert len(results) == 4 and results["C"]["speed_over_c"] == 1


@pytest.mark.ci_only
@pytest.mark.parametrize(("mode", "tolerance"), [("spilling", 0), ("stock", 1e-5)])
def test_the_sides_of_the_pipeline_benchmark_train_alike(mode, tolerance):
    sizes = ("--rows=2000", "--turns=1", "--steps=1", "--warmup=1")
    results = json.loads(
        run(sys.executable, ROOT / "bench/torch_pipeline.py", mode, *sizes, "--json")
    )
    ours, base = results["sides"][:2]
    assert (ours["disk_reads_per_step"] > 0) == (mode == "spilling")
    assert (ours["rows_in_memory"] < 1) == (mode == "spilling") and base["rows_in_memory"] == 1
    assert all(ratio["output_difference"] <= tolerance for ratio in results["ratios"])
