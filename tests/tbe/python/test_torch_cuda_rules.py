"""What CUDA demands of the package, as far as a machine with no GPU can check it."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from ebbkv.torch import Embedding, Optimizer, _comm, _tape, _tensors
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
