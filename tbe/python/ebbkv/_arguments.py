"""Turns Python values into what the C library reads, copying only where it must."""

import ctypes
import numbers
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _abi
from ._errors import InvalidArgumentError

Path = str | os.PathLike[str]
Floats = NDArray[np.float32]

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_Start = ctypes.c_char * 0


def _c_string(encoded: bytes, what: str) -> bytes:
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{what} holds a NUL character")
    return encoded


def name(value: str, what: str) -> bytes:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{what} must be a name, not {value!r}")
    return _c_string(value.encode(errors="backslashreplace"), what)


def path(value: Path | None, what: str) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        # Not the value, which may be a URL with a password.
        raise InvalidArgumentError(f"{what} must be a path, not {type(value).__name__}")
    return _c_string(os.fsencode(value), what)


def pairs(
    field: str, given: Mapping[str, Any] | None, encode: Callable[[Any, str], bytes | None] = name
) -> dict[str, Any]:
    """The two fields of a struct that hold a dict."""
    if not isinstance(given, Mapping | None):
        raise InvalidArgumentError(f"{field} must be a dict, not {type(given).__name__}")
    entries = [
        _abi.Pair(name(key, f"a key of {field}"), encode(value, f"{field}[{key!r}]"))
        for key, value in (given or {}).items()
    ]
    return {field: (_abi.Pair * len(entries))(*entries), f"num_{field}": len(entries)}


def step(value: int | None) -> Any:
    """A struct's pointer to a step."""
    return None if value is None else ctypes.pointer(ctypes.c_uint64(whole(value, "step", 0)))


def real(value: Any, what: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"{what} must be a number, not {value!r}") from None


def whole(value: int, what: str, least: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= value < 2**64:
        raise InvalidArgumentError(f"{what} must be a whole number from {least}, not {value!r}")
    return int(value)


def _array(values: ArrayLike, what: str) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{what} is not an array: {error}") from error


def _mixed_integers(values: Any, what: str) -> NDArray[np.uint64]:
    # NumPy makes floats of a list that has both negative and large unsigned integers.
    try:
        exact = [operator.index(value) for value in values]
    except TypeError as error:
        raise InvalidArgumentError(f"{what} must be integers: {error}") from None
    for position, value in enumerate(exact):
        if not -(2**63) <= value < 2**64:
            raise InvalidArgumentError(f"{what}[{position}] is {value}, which is beyond 64 bits")
    return np.array([value % 2**64 for value in exact], np.uint64)


def integers(values: ArrayLike, what: str) -> NDArray[np.int64]:
    """One dimension of 64-bit integers. Unsigned ones keep their bits."""
    # A shortcut: the general conversion takes as long as a small lookup does in C.
    if type(values) is np.ndarray and values.ndim == 1 and values.flags.carray:
        if values.dtype is _INT64:
            return values
        if values.dtype is _UINT64:
            return values.view(_INT64)
    array = _array(values, what)
    if array.ndim != 1:
        raise InvalidArgumentError(f"{what} must have one dimension, but has shape {array.shape}")
    if array.dtype.kind not in "iu" and array.size > 0:
        if isinstance(values, np.ndarray) and array.dtype != object:
            raise InvalidArgumentError(f"{what} must be integers, not {array.dtype}")
        array = _mixed_integers(values, what)
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return np.require(array, np.int64, ("C", "A"))


def shaped(
    values: ArrayLike, what: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    array = _array(values, what)
    if array.dtype.kind not in "biuf":
        raise InvalidArgumentError(f"{what} must be numbers, not {array.dtype}")
    if array.shape != shape and not (array.size == 0 and 0 in shape):
        raise InvalidArgumentError(f"{what} must have shape {shape}, but has {array.shape}")
    return np.require(array, dtype, ("C", "A"))


def destination(out: Floats | None, shape: tuple[int, int]) -> Floats:
    if out is None:
        return np.empty(shape, np.float32)
    usable = isinstance(out, np.ndarray) and out.dtype == np.float32 and out.flags.carray
    if not usable or out.shape != shape:
        raise InvalidArgumentError(
            f"out must be a writable, contiguous float32 array of shape {shape}"
        )
    return out


def address(array: NDArray[Any] | None) -> int | None:
    """A contiguous array's address. from_buffer is three times as fast, if it is writable."""
    if array is None:
        return None
    if array.flags.writeable:
        return ctypes.addressof(_Start.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data
