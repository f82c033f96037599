"""An embedded store for embedding tables, in which any 64-bit id gets its own row.

`Store` works on NumPy arrays. `convert` changes a checkpoint's tables, and `push` and `pull` move
one between hosts. `ebbkv.torch` has the PyTorch modules.
"""

from . import _abi
from ._batch import Batch, Feature, Lookup
from ._comm import Communicator
from ._convert import convert
from ._errors import (
    CommError,
    ConfigError,
    CorruptError,
    DeviceError,
    DiskError,
    Error,
    IncompatibleError,
    InvalidArgumentError,
    LockedError,
    NoMemoryError,
    NotFiniteError,
    NotFoundError,
    RankMismatchError,
    RankTimeoutError,
    StateError,
    UnsupportedError,
)
from ._pull import pull
from ._push import push
from ._rows import Table
from ._store import Store

__version__: str = _abi.lib.ebb_version().decode()

__all__ = [
    "Batch",
    "CommError",
    "Communicator",
    "ConfigError",
    "CorruptError",
    "DeviceError",
    "DiskError",
    "Error",
    "Feature",
    "IncompatibleError",
    "InvalidArgumentError",
    "LockedError",
    "Lookup",
    "NoMemoryError",
    "NotFiniteError",
    "NotFoundError",
    "RankMismatchError",
    "RankTimeoutError",
    "StateError",
    "Store",
    "Table",
    "UnsupportedError",
    "convert",
    "pull",
    "push",
]

# Tracebacks and pickles give the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
