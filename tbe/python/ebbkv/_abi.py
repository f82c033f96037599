"""Loads libebbkv, and declares the part of ebbkv.h that this package uses."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any, ClassVar

# The minor release whose ebbkv.h this file follows.
RELEASE = "0.3"

CHANNELS = 2
COMM_FAILED, COMM_DONE, COMM_PENDING = range(3)
STATS_JSON = 0
LOG_WARNING = 1
DTYPES = ("fp32", "fp16", "bf16", "int8", "int4")
POOLINGS = ("sum", "mean", "none")

LogFn = CFUNCTYPE(None, c_void_p, c_int, c_char_p)
InterruptedFn = CFUNCTYPE(c_int, c_void_p)
AllReduceFn = CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_size_t)
AllToAllFn = CFUNCTYPE(
    c_int, c_void_p, c_int, c_void_p, POINTER(c_uint64), c_void_p, POINTER(c_uint64)
)
AllToAllDeviceFn = CFUNCTYPE(
    c_int, c_void_p, c_void_p, POINTER(c_uint64), c_void_p, POINTER(c_uint64), c_void_p
)
PollFn = CFUNCTYPE(c_int, c_void_p, c_int)
AbortFn = CFUNCTYPE(None, c_void_p)
ErrorFn = CFUNCTYPE(c_void_p, c_void_p)


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    _fields_: ClassVar[Sequence[Any]] = (("size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Comm(Sized):
    _fields_ = (
        ("context", c_void_p),
        ("rank", c_int),
        ("world_size", c_int),
        ("all_reduce", AllReduceFn),
        ("all_to_all", AllToAllFn),
        ("poll", PollFn),
        ("abort", AbortFn),
        ("error", ErrorFn),
        ("all_to_all_device", AllToAllDeviceFn),
    )


class OpenOptions(Sized):
    _fields_ = (
        ("path", c_char_p),
        ("comm", POINTER(Comm)),
        ("step", POINTER(c_uint64)),
        ("readonly", c_bool),
        ("no_create", c_bool),
        ("interrupted", InterruptedFn),
        ("interrupted_context", c_void_p),
    )


class TableInfo(Sized):
    _fields_ = (
        ("name", c_char_p),
        ("dim", c_uint32),
        ("state_dim", c_uint32),
        ("dtype", c_int),
        ("lr", c_double),
        ("steps", c_uint64),
    )


class FeatureInfo(Sized):
    _fields_ = (
        ("name", c_char_p),
        ("table", c_char_p),
        ("dim", c_uint32),
        ("pooling", c_int),
        ("names_pooling", c_bool),
    )


class Input(Sized):
    _fields_ = (
        ("ids", c_void_p),
        ("num_ids", c_size_t),
        ("offsets", c_void_p),
        ("num_offsets", c_size_t),
        ("weights", c_void_p),
        ("scores", c_void_p),
        ("features", POINTER(c_char_p)),
        ("num_features", c_size_t),
        ("stream", c_void_p),
        ("no_touch", c_bool),
        ("prefetched", c_bool),
    )


class Output(Sized):
    _fields_ = (("pooled", c_void_p), ("pooled_len", c_size_t), ("rows", POINTER(c_void_p)))


class Gradient(Sized):
    _fields_ = (
        ("batch", c_uint64),
        ("pooled", c_void_p),
        ("pooled_len", c_size_t),
        ("rows", POINTER(c_void_p)),
        ("weight_grads", c_void_p),
        ("stream", c_void_p),
    )


class Rows(Sized):
    _fields_ = (
        ("values", c_void_p),
        ("state", c_void_p),
        ("counts", c_void_p),
        ("scores", c_void_p),
        ("last_steps", c_void_p),
        ("last_times", c_void_p),
        ("admitted", c_void_p),
        ("found", c_void_p),
    )


class Pair(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


def _map(name: str) -> tuple[tuple[str, Any], ...]:
    return (name, POINTER(Pair)), (f"num_{name}", c_size_t)


class CheckpointOptions(Sized):
    _fields_ = (
        ("dir", c_char_p),
        ("link", c_bool),
        ("no_wait", c_bool),
        ("no_replace", c_bool),
        *_map("files"),
        ("link_files", c_bool),
    )


class RestoreOptions(Sized):
    _fields_ = (
        ("step", POINTER(c_uint64)),
        ("dir", c_char_p),
        *_map("rename"),
        ("no_strict", c_bool),
    )


class ChangesOptions(Sized):
    _fields_ = (("table", c_char_p), ("since", c_uint64))


class ConvertOptions(Sized):
    _fields_ = (
        ("step", POINTER(c_uint64)),
        ("tables", POINTER(c_char_p)),
        ("num_tables", c_size_t),
        *_map("rename"),
        *_map("dtypes"),
        *_map("optimizers"),
        ("dtype", c_char_p),
        ("optimizer", c_char_p),
        ("skip_damaged", c_bool),
    )


class Converted(Sized):
    _fields_ = tuple((name, c_uint64) for name in ("step", "written", "removed", "damaged"))


class EraseOptions(Sized):
    _fields_ = (("no_purge", c_bool),)


class PrometheusOptions(Sized):
    _fields_ = (("store", c_char_p),)


class RefreshOptions(Sized):
    _fields_ = (("step", POINTER(c_uint64)),)


class Cursor(ctypes.Structure):
    _fields_ = (("position", c_uint64), ("done", c_bool))


_Handle = c_void_p
_Text = POINTER(c_char_p)
_ByIds = (_Handle, c_char_p, c_void_p, c_size_t)

# The result's type, then the arguments'.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "set_log": (None, LogFn, c_void_p),
    "free": (None, c_void_p),
    "config_create": (c_int, POINTER(_Handle)),
    "config_destroy": (None, _Handle),
    "config_load": (c_int, _Handle, c_char_p),
    "config_parse": (c_int, _Handle, c_char_p),
    "config_describe": (c_int, _Handle, _Text),
    "open": (c_int, _Handle, POINTER(OpenOptions), POINTER(_Handle)),
    "close": (c_int, _Handle, c_bool),
    "close_at_exit": (c_int, _Handle),
    "table_count": (c_size_t, _Handle),
    "feature_count": (c_size_t, _Handle),
    "table_at": (c_int, _Handle, c_size_t, POINTER(TableInfo)),
    "feature_at": (c_int, _Handle, c_size_t, POINTER(FeatureInfo)),
    "describe": (c_int, _Handle, _Text),
    "forward": (c_int, _Handle, POINTER(Input), POINTER(Output), POINTER(c_uint64)),
    "lookup": (c_int, _Handle, POINTER(Input), POINTER(Output)),
    "prefetch": (c_int, _Handle, POINTER(Input)),
    "backward": (c_int, _Handle, POINTER(Gradient), c_size_t, c_float),
    "grad_norm": (c_int, _Handle, POINTER(Gradient), c_size_t, POINTER(c_double)),
    "weight_grads": (c_int, _Handle, POINTER(Gradient)),
    "release": (c_int, _Handle, c_uint64),
    "set_lr": (c_int, _Handle, c_double, c_char_p),
    "set_steps": (c_int, _Handle, c_uint64, c_char_p),
    "all_reduce": (c_int, _Handle, c_void_p, c_size_t),
    "step": (c_int, _Handle, POINTER(c_double), POINTER(c_bool)),
    "evict": (c_int, _Handle),
    "set_policy": (c_int, _Handle, _Handle),
    "read": (c_int, *_ByIds, POINTER(Rows)),
    "write": (c_int, *_ByIds, POINTER(Rows)),
    "erase_with": (c_int, *_ByIds, POINTER(EraseOptions), POINTER(c_uint64)),
    "items": (
        *(c_int, _Handle, c_char_p, POINTER(Cursor), c_size_t),
        *(c_void_p, POINTER(Rows), POINTER(c_size_t)),
    ),
    "owner": (c_int, _Handle, c_void_p, c_size_t, c_void_p),
    "checkpoint_with": (c_int, _Handle, POINTER(CheckpointOptions), POINTER(c_uint64)),
    "wait_checkpoint": (c_int, _Handle, POINTER(c_uint64)),
    "restore_with": (c_int, _Handle, POINTER(RestoreOptions), POINTER(c_uint64)),
    "files": (c_int, _Handle, _Text),
    "changes": (c_int, _Handle, POINTER(ChangesOptions), POINTER(_Handle)),
    "changes_next": (
        *(c_int, _Handle, c_size_t, c_void_p, c_void_p),
        *(POINTER(c_size_t), POINTER(c_bool)),
    ),
    "changes_close": (None, _Handle),
    "convert": (c_int, c_char_p, c_char_p, POINTER(ConvertOptions), POINTER(Converted)),
    "compact": (c_int, _Handle),
    "checkpoints": (c_int, _Handle, POINTER(c_uint64), c_size_t, POINTER(c_size_t)),
    "path_open": (c_int, c_char_p, c_bool, POINTER(_Handle)),
    "path_close": (None, _Handle),
    "path_hold": (c_int, _Handle, POINTER(c_uint64), _Text),
    "path_add": (c_int, _Handle, c_char_p, ctypes.c_uint32),
    "checkpoint_files": (c_int, c_char_p, _Text),
    "checksum": (ctypes.c_uint32, ctypes.c_uint32, c_char_p, c_size_t),
    "refresh_with": (c_int, _Handle, POINTER(RefreshOptions), POINTER(c_uint64)),
    "stats_text": (c_int, _Handle, c_int, _Text),
    "prometheus": (c_int, _Handle, POINTER(PrometheusOptions), _Text),
}


def _load() -> ctypes.CDLL:
    path = os.environ.get("EBBKV_LIBRARY") or str(Path(__file__).with_name("libebbkv.so"))
    try:
        library = ctypes.CDLL(path)
        library.ebb_version.restype = c_char_p
        version = library.ebb_version().decode()
        if not version.startswith(f"{RELEASE}."):
            raise OSError(f"{path} is of release {version}, and this package of {RELEASE}")
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(library, f"ebb_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"cannot load libebbkv: {error}. Install the package with pip, or set EBBKV_LIBRARY "
            "to a libebbkv.so of the same release."
        ) from error
    return library


# A CDLL releases the GIL during every call.
lib = _load()
