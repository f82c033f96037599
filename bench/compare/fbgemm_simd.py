"""Lets FBGEMM see the CPU's instruction sets. Import this module before fbgemm_gpu.

PyTorch's wheel has two copies of cpuinfo, in libtorch and libc10, and initializes only libtorch's.
FBGEMM binds to libc10's, finds no AVX2, and trains with its scalar kernels, seven times slower.
"""

import ctypes
import importlib
from pathlib import Path

import torch

ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"), ctypes.RTLD_GLOBAL)


def is_on() -> bool:
    """Whether FBGEMM has found AVX2, on a CPU where PyTorch has."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return True
    folder = Path(importlib.import_module("fbgemm_gpu").__path__[0])
    library = ctypes.CDLL(str(folder / "fbgemm.so"))
    library.cpuinfo_initialize()
    has_avx2 = library["_ZN6fbgemm20fbgemmHasAvx2SupportEv"]
    has_avx2.restype = ctypes.c_bool
    return bool(has_avx2())
