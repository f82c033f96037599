"""What several test files share."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "docs/examples"
DATA = Path(os.environ.get("EBBKV_DATA", ROOT.parent / "shared/data"))
SGD = {"type": "sgd", "lr": 0.1}
# Rounds recur, and most of a table of a few hundred rows is on disk.
SPILLING = {"check_interval": 2, "triggers": {"ID_COUNT": {"above": 50, "target": 20}}}


def run(*command, **options):
    """Returns the output of a command that must succeed."""
    options.setdefault("timeout", 300)
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def resident_bytes(process="self"):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _as_rank(function, arguments, rank, world_size, folder, results):
    import torch.distributed as dist

    try:
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=world_size
        )
        results.put((rank, function(rank, *arguments), None))
        dist.barrier()
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def rank_context():
    context = multiprocessing.get_context("forkserver")
    # Imported once, since that takes seconds.
    context.set_forkserver_preload(
        ["pytest", "ebbkv.torch", "torchrec.models.dlrm", "torchrec.distributed"]
    )
    return context


def on_ranks(world_size, function, *arguments):
    """Calls function(rank, ...) in a process each, in one Gloo group. Returns their results."""
    context = rank_context()
    results, values = context.Queue(), {}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(
                target=_as_rank, args=(function, arguments, rank, world_size, folder, results)
            )
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            for _ in ranks:
                rank, values[rank], failure = results.get(timeout=300)
                assert failure is None, f"rank {rank}: {failure}"
        finally:
            for process in ranks:
                process.kill()
                process.join()
    return [values[rank] for rank in range(world_size)]


def python_blocks(page):
    text = page.read_text() if page.exists() else ""
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
