"""convert."""

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from . import _abi, _arguments
from ._calls import call
from ._errors import InvalidArgumentError

ByTable = str | Mapping[str, str] | None


class Converted(TypedDict):
    """The checkpoint's step, the rows that had to be written or removed, and those left out."""

    step: int
    written: int
    removed: int
    damaged: int


def _by_table(field: str, given: ByTable) -> dict[str, Any]:
    if isinstance(given, Mapping | None):
        return _arguments.pairs(f"{field}s", given)
    return {field: _arguments.name(given, field)}


def _tables(tables: Iterable[str] | None) -> dict[str, Any]:
    if tables is None:
        return {}
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise InvalidArgumentError(f"tables must be a list of names, not {tables!r}")
    names = [_arguments.name(table, "each of tables") for table in tables]
    return {"tables": (ctypes.c_char_p * (len(names) + 1))(*names), "num_tables": len(names)}


def convert(
    source: _arguments.Path,
    dest: _arguments.Path,
    *,
    step: int | None = None,
    tables: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    dtype: ByTable = None,
    optimizer: ByTable = None,
    skip_damaged: bool = False,
) -> Converted:
    """Streams a checkpoint, by default the newest, into a new one under `dest`.

    It keeps the step, the clock, the counts and the attached files. If `dest` holds an earlier
    conversion of the same store, only what differs is written. `dest` may be `source`.

    Args:
        tables: those to keep. Here and below, tables go by their names in the source.
        rename: new names.
        dtype: one for all tables, or a dict by table.
        optimizer: likewise. The state of another optimizer starts anew.
        skip_damaged: leave out damaged rows and attached files.
    """
    options = _abi.ConvertOptions(
        step=_arguments.step(step),
        skip_damaged=bool(skip_damaged),
        **_tables(tables),
        **_arguments.pairs("rename", rename),
        **_by_table("dtype", dtype),
        **_by_table("optimizer", optimizer),
    )
    paths, done = (
        (_arguments.path(source, "source"), _arguments.path(dest, "dest")),
        _abi.Converted(),
    )
    call(_abi.lib.ebb_convert, *paths, options, done)
    return Converted(
        step=done.step, written=done.written, removed=done.removed, damaged=done.damaged
    )
