"""What CUDA demands of the package, as far as a machine with no GPU can check it."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from ebbkv.torch import Embedding, Optimizer, _comm, _planner, _tape, _tensors, sharders
from support import run_python

CUDA_LIBRARY = Path(os.environ["EBBKV_LIBRARY"]).with_name("libebbkv_cuda.so")


def test_the_scalers_probe_is_on_the_stores_device(open_store, monkeypatch):
    monkeypatch.setattr(_tape, "_device_of", lambda store: torch.device("meta"))
    optimizer = Optimizer(open_store({"name": "t", "dim": 2}))
    assert optimizer.param_groups[0]["params"][0].grad.is_meta


@pytest.mark.parametrize("changes_stream", [False, True])
def test_a_gradient_is_recorded_on_the_stream_that_uses_it(open_store, monkeypatch, changes_stream):
    first, second = streams = [mock.Mock(cuda_stream=None) for _ in range(2)]
    for module in (_tape, _tensors):
        monkeypatch.setattr(module, "current_stream", lambda tensor: streams[0])
    recorded = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: recorded.append(pair))
    store = open_store({"name": "t", "dim": 2})
    module, optimizer, gradient = Embedding(store, "t"), Optimizer(store), torch.ones(3, 2)
    module(torch.arange(3)).backward(gradient)
    if changes_stream:
        streams.reverse()
    optimizer.step()
    expected = [(gradient.data_ptr(), second)] * changes_stream
    assert [(tensor.data_ptr(), stream) for tensor, stream in recorded] == expected
    assert second.wait_stream.call_args_list == [mock.call(first)] * changes_stream


def test_no_operator_is_captured_in_a_cuda_graph():
    for operator in (torch.ops.ebbkv.lookup, torch.ops.ebbkv.collect):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.filterwarnings("ignore:HeuristicalStorageReservation")
@pytest.mark.parametrize(
    ("cache", "card", "taken"),
    [(None, 0, 20), ("34.5GB", 0, 32.1), ("50%", 80, 40), (None, 96, 8), ("16GiB", 160, 0)],
)
def test_torchrecs_planner_leaves_room_for_the_cache(monkeypatch, cache, card, taken):
    """The topology has 80 GiB, and the planner fills 85% of what it has. 0 is no card."""
    import torchrec
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

    monkeypatch.setattr(_planner, "_card_bytes", lambda: card << 30)
    rows = {f"t{index}": 2**23 for index in range(20)} | {"moved": 10**9}  # of 4 GiB each
    tables = [torchrec.EmbeddingBagConfig(count, 128, name) for name, count in rows.items()]
    model = torch.nn.Sequential(torchrec.EmbeddingBagCollection(tables, device="meta"))
    moving = sharders(model, ["moved"], config=cache and {"memory": {"device": cache}})
    planner = EmbeddingShardingPlanner(Topology(1, "cuda", hbm_cap=80 << 30, ddr_cap=512 << 30))
    for _ in range(2):
        planner.plan(model, moving)
        planned = sum(shard.storage.hbm for option in planner._best_plan for shard in option.shards)
        assert 0 <= 0.85 * (80 - taken) - planned / 2**30 < 4


@pytest.mark.parametrize("backend", ["gloo", "nccl", "cpu:gloo,cuda:nccl"])
def test_a_group_is_known_to_use_nccl_however_it_was_named(monkeypatch, backend):
    described = str(torch.distributed.BackendConfig(backend))
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: described)
    assert _comm._uses_nccl(None) == ("nccl" in backend)


@pytest.mark.skipif(not CUDA_LIBRARY.exists(), reason="needs a build with nvcc")
@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs PyTorch with NCCL")
def test_the_cuda_library_loads_without_nccl_and_takes_pytorchs():
    run_python(
        """
        import ctypes, contextlib, pathlib, ebbkv

        def mapped(name):
            lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
            return {line.split()[-1] for line in lines if name in line}

        with contextlib.suppress(ebbkv.DeviceError):
            ebbkv.Store({"device": "cuda:99"}, tables=[{"name": "t", "dim": 2}])
        assert mapped("libebbkv_cuda") and not mapped("libnccl")

        import torch

        pytorchs = mapped("libnccl")
        status = ebbkv._abi.lib.ebb_nccl_id(ctypes.create_string_buffer(256))
        assert status == 0 or b"ncclGetUniqueId" in ebbkv._abi.lib.ebb_last_error()
        assert len(pytorchs) == 1 and mapped("libnccl") == pytorchs
        """,
        env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
    )
