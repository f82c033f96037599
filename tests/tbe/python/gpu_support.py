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
