"""Runs a test on a GPU or, with EBBKV_EMULATION_EAGER=1, on the emulated GPU engine.

The emulated libebbkv_cuda must then be first on the loader's path. CPU tensors stand in for CUDA
ones, and Gloo for NCCL. The GPU bundle's run.sh sets that up.
"""

import contextlib
import ctypes
import os

import pytest
import torch
import torch.distributed as dist

from ebbkv.torch import _comm, _tape

EMULATED = os.environ.get("EBBKV_EMULATION_EAGER") == "1"
DEVICE = torch.device("cpu" if EMULATED else "cuda:0")
ON_GPU = {"device": "cuda:0", "memory": {"device": "1MiB"}}

needs_gpu = pytest.mark.skipif(
    not EMULATED and not torch.cuda.is_available(), reason="needs a GPU, or the bundle's emulation"
)


def _host_words(address, size):
    memory = (ctypes.c_int32 * max(size // 4, 1)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.int32)[: size // 4]


if EMULATED:
    _tape._device_of = lambda store: DEVICE
    _comm._uses_nccl = lambda group: group is not dist.group.WORLD
    _comm._device_words = _host_words
    _comm._on_stream = lambda handle, device: contextlib.nullcontext()


def record_inputs(store):
    """Gives a list that gets each batch's call: its name, its arrays' addresses and its flag."""
    calls, call = [], store._handle.call

    def spy(function, *arguments, **options):
        if function.__name__ in ("ebb_prefetch", "ebb_forward", "ebb_lookup") and arguments[0]:
            given = arguments[0]
            arrays = given.ids, given.offsets, given.weights, given.scores
            calls.append((function.__name__, arrays, given.prefetched))
        call(function, *arguments, **options)

    store._handle.call = spy
    return calls


def assert_passes_reuse_their_prefetches(calls, count):
    ahead = [arrays for name, arrays, _ in calls if name == "ebb_prefetch"]
    assert len(ahead) == count
    assert [call[1:] for call in calls if call[0] != "ebb_prefetch"] == [(a, True) for a in ahead]


def on_new_stream():
    if EMULATED:
        return contextlib.nullcontext()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def synchronize():
    if not EMULATED:
        torch.cuda.synchronize()


def join_nccl_group(rank):
    """Gives the group, the store's device and the tensors'. With one GPU, the ranks share it."""
    gpus = 4 if EMULATED else torch.cuda.device_count()
    gpu = f"cuda:{rank % gpus}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if gpus < dist.get_world_size():
        os.environ["NCCL_HOSTID"] = f"h{rank}"
    if not EMULATED:
        torch.cuda.set_device(gpu)
    group = dist.new_group(backend="gloo" if EMULATED else "nccl")
    return group, gpu, DEVICE if EMULATED else torch.device(gpu)
