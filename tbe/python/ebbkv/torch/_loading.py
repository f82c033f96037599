"""Makes a table hold exactly some rows: those of an archive, or of a weight matrix."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import IncompatibleError, InvalidArgumentError, StateError, UnsupportedError
from .._rows import Columns
from .._store import Store
from ._archive import Archive
from ._update import optimizer_settings

_BLOCK_FLOATS = 1 << 22

Ids = NDArray[np.uint64]


def blocks(rows: int, dim: int) -> Iterator[range]:
    size = _BLOCK_FLOATS // max(dim, 16)
    return (range(start, min(start + size, rows)) for start in range(0, rows, size))


def check_dim(store: Store, table: str, shape: tuple[int, ...], what: str) -> None:
    if shape[1:] != (dim := store._tables[table].dim,):
        raise IncompatibleError(f"{what} has shape {shape}, but table {table!r} has dim {dim}")


def _check_served(store: Store, table: str, chunks: Iterable[Columns]) -> None:
    """A readonly store cannot change, so it can only turn out to have the rows already."""
    surplus = sum(len(ids) for ids, _ in store.items(table))
    for chunk in chunks:
        rows, found = store.read(table, chunk["ids"])
        surplus -= len(found)
        if not found.all() or not np.array_equal(rows, chunk["rows"]):
            break
    else:
        if surplus == 0:
            return
    raise StateError(
        f"the store is readonly, and its table {table!r} has other rows than those being loaded: "
        "serve the checkpoint of the same step, or load into a store that is not readonly"
    )


def _own_part(store: Store, chunk: Columns) -> Columns:
    if store.world_size == 1:
        return chunk
    mine = store.owner(chunk["ids"]) == store.rank
    return {name: column[mine] for name, column in chunk.items()}


def replace_rows(
    store: Store, table: str, chunks: Iterable[Columns], stays: Callable[[Ids], NDArray[np.bool_]]
) -> None:
    """Each rank takes its own of all ranks' `chunks`.

    `stays` says which ids the chunks overwrite in every column. Those are not erased first, so
    that gradients which wait for them still apply, as they do in PyTorch.
    """
    own = (_own_part(store, chunk) for chunk in chunks)
    if store._handle.readonly:
        _check_served(store, table, own)
        return
    for ids, _ in store.items(table):
        store.erase(table, ids[~stays(ids)], purge=False)
    for chunk in own:
        store.write(table, chunk.pop("ids"), chunk.pop("rows"), **chunk)


def none_stay(ids: Ids) -> NDArray[np.bool_]:
    return np.zeros(len(ids), np.bool_)


def set_steps(store: Store, table: str, steps: int) -> None:
    if not store._handle.readonly:
        store.set_steps(steps, table)


def _check_all_ranks_load(store: Store, fingerprint: int) -> None:
    """A rank takes only its own rows, so a load on one rank would leave out the others'."""
    if store.world_size == 1:
        return
    if store.config["routing"] != "auto":
        raise UnsupportedError(
            "under `routing: caller` only you know which rank owns a row: use store.write, or "
            "ebbkv.torch.save and ebbkv.torch.load"
        )
    total, squares = store.all_reduce([fingerprint % 2**20, (fingerprint % 2**20) ** 2]).tolist()
    if total**2 != squares * store.world_size:
        raise InvalidArgumentError(
            "the ranks were given different rows: load the same state_dict on all of them"
        )


def from_archive(store: Store, table: str, archive: Archive, index: int) -> None:
    saved = archive.tables[index]
    _check_all_ranks_load(store, archive.checksum())
    keeps_state = saved["optimizer"] == optimizer_settings(store)[table]["type"]
    left_out = set() if keeps_state else {"state"}
    if store.world_size > 1 and not store.stats()["step"]:
        left_out.add("last_times")  # Several ranks have no clock before their first step.
    chunks = (
        {name: column for name, column in chunk.items() if name not in left_out}
        for chunk in archive.chunks(index)
    )
    known = np.concatenate(
        [np.empty(0, np.uint64), *(c["ids"] for c in archive.chunks(index, "ids"))]
    )
    known.sort()

    def is_saved(ids: Ids) -> NDArray[np.bool_]:
        return np.searchsorted(known, ids, "left") < np.searchsorted(known, ids, "right")

    replace_rows(store, table, chunks, is_saved if keeps_state else none_stay)
    set_steps(store, table, saved["steps"] if keeps_state else 0)


def from_weight(store: Store, table: str, weight: torch.Tensor) -> None:
    """Row numbers become ids, and the optimizer's state starts anew."""
    check_dim(store, table, tuple(weight.shape), "the weight")
    parts = list(blocks(*weight.shape))
    if not all(weight[part.start : part.stop].isfinite().all() for part in parts):
        raise InvalidArgumentError(f"the weight for table {table!r} holds NaN or infinity")
    _check_all_ranks_load(store, len(weight))
    chunks = (
        {
            "ids": np.arange(part.start, part.stop, dtype=np.uint64),
            "rows": weight.detach()[part.start : part.stop].float().cpu().numpy(),
        }
        for part in parts
    )
    replace_rows(store, table, chunks, none_stay)
    set_steps(store, table, 0)


def into_weight(weight: torch.Tensor, dim: int, chunks: Callable[[], Iterable[Columns]]) -> None:
    """The reverse. An id that has no row gets zeros, which is what a lookup gives it."""
    fits = weight.is_floating_point() and weight.shape[1:] == (dim,)
    if not fits or any(chunk["ids"].max(initial=0) >= len(weight) for chunk in chunks()):
        raise IncompatibleError(
            f"a {weight.dtype} tensor of shape {tuple(weight.shape)} cannot take these rows, which "
            f"need {dim} floats at the index of every id. Read them with store.items, or use "
            "ebbkv.torch.save"
        )
    weight.zero_()
    for chunk in chunks():
        places = torch.tensor(chunk["ids"].astype(np.int64), device=weight.device)
        weight[places] = torch.tensor(chunk["rows"], dtype=weight.dtype, device=weight.device)
