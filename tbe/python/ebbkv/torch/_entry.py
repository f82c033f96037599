"""A state_dict's entry for rows. Every use of it gives the real rows, or is refused.

Like any entry it is a view of the live model, and costs nothing until it is copied or saved. It
then packs the rows into bytes, so its dtype is uint8.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .._errors import IncompatibleError, UnsupportedError
from .._rows import Columns
from .._store import Store
from . import _archive, _loading
from ._archive import Archive
from ._callers import called_from
from ._key_order import KeyOrder
from ._operations import METADATA, Refusal, operation_name, plainly
from ._tape import tape_of


@dataclass(frozen=True)
class Source:
    """The rows of one module.

    Attributes:
        stock_keys: for each table, the key of PyTorch's or TorchRec's weight, from that module.
        parameter: what stands for the rows in an optimizer.
        weighted_means: the tables that are pooled so.
    """

    store: Store
    stock_keys: Mapping[str, str]
    parameter: torch.Tensor
    order: KeyOrder | None = None
    weighted_means: frozenset[str] = frozenset()

    def pack(self) -> torch.Tensor:
        return _archive.pack(self.store, list(self.stock_keys), {"key_order": self.key_order()})

    def key_order(self) -> list[str] | str | None:
        return self.order.in_force if self.order else None

    def note_order(self, saved: list[str] | str | None) -> None:
        if self.order:
            self.order.loaded = saved

    def load(self, value: Any, tables: list[str] | None = None) -> None:
        """Takes an entry, its packed bytes, one table's weight, or what release 0.2.0 saved."""
        tables = tables or list(self.stock_keys)
        if isinstance(value, Entry):
            source = value.source
            if source and source.store is self.store and list(source.stock_keys) == tables:
                return
            value = value.packed()
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
            raise UnsupportedError(
                f"rows cannot be loaded from this {type(value).__name__}: write a sharded model "
                "with dcp.save, and read it with ebbkv.torch.load"
            )
        if _archive.is_packed(value):
            self._load_archive(Archive(value), tables)
        elif value.dim() == 2 and value.is_floating_point() and len(tables) == 1:
            _loading.from_weight(self.store, tables[0], value)
        elif value.dim() == 0 and value.dtype == torch.int64:
            _check_step(self.store, int(value))
        else:
            raise IncompatibleError(
                f"a {value.dtype} tensor of shape {tuple(value.shape)} does not hold the rows of "
                f"{tables}: load what torch.save wrote unchanged, and what ebbkv.torch.save wrote "
                "with ebbkv.torch.load"
            )

    def _load_archive(self, archive: Archive, tables: list[str]) -> None:
        saved = [table["name"] for table in archive.tables]
        if len(saved) == len(tables) == 1:
            saved = tables  # A module's one table may have another name in each store.
        if sorted(saved) != sorted(tables):
            raise IncompatibleError(
                f"the state_dict has the tables {saved}, and the model {tables}"
            )
        for table, described in zip(saved, archive.tables, strict=True):
            if described["dim"] != (dim := self.store._tables[table].dim):
                raise IncompatibleError(
                    f"table {table!r} has dim {described['dim']} in the state_dict, but {dim} here"
                )
            if described.get("mean") and self.store._sums_by_default(table):
                raise IncompatibleError(
                    f"table {table!r} has `pooling: mean` in the state_dict, but would sum here, "
                    "as the config names no pooling. Name `mean`, or `sum` to change it"
                )
        for index, table in enumerate(saved):
            _loading.from_archive(self.store, table, archive, index)
        self.note_order(archive.about["key_order"])


def _check_step(store: Store, step: int) -> None:
    """Release 0.2.0 saved only the step, and left the rows to the store's own checkpoint."""
    if step != (current := store.stats()["step"]):
        kept = store.checkpoints()
        raise IncompatibleError(
            f"this state_dict is from ebbkv 0.2, and holds no rows. It was saved at step {step}, "
            f"but the store is at step {current}: "
            + (
                f"first call store.restore({step})"
                if step in kept
                else "open the store on the path that was checkpointed with it. This store has "
                + (f"checkpoints of the steps {kept}" if kept else "no checkpoint")
            )
        )


def _refuse(what: str) -> NoReturn:
    raise Refusal(
        f"this entry of a state_dict stands for rows in a store, which {what} cannot reach. Use "
        "ebbkv.torch.save and ebbkv.torch.load. On one rank, torch.save, copy.deepcopy and "
        "load_state_dict work too, and store.items gives the ids and rows"
    )


# What safetensors needs. The sizes are those of the packed bytes.
_OF_THE_BYTES = {
    *("shape", "size", "numel", "nelement", "nbytes"),
    *("data_ptr", "untyped_storage", "storage"),
}
_UNCHANGED = {"detach", "data", "contiguous"}
# These would refuse the entry themselves, with a message about its size or key.
_EXPECTS_A_WEIGHT = (
    "torch.distributed.checkpoint.planner_helpers",
    "torch.distributed.checkpoint.default_planner",
    "torch.nn.modules.module",
)


class Entry(torch.Tensor):
    """Its `source` is the live rows, or None in a copy."""

    source: Source | None
    _packed: torch.Tensor | None
    _packed_at: int

    @classmethod
    def of(cls, source: Source | None, packed: torch.Tensor | None = None) -> "Entry":
        device = tape_of(source.store).device if source else torch.device("cpu")
        entry: Entry = torch.Tensor._make_wrapper_subclass(
            cls, (1,), dtype=torch.uint8, device=device
        )
        entry.source, entry._packed, entry._packed_at = source, packed, -1
        return entry

    def packed(self) -> torch.Tensor:
        """The rows as they are now. Nothing may change the result in place."""
        if self.source:
            return self.source.pack()
        assert self._packed is not None
        return self._packed

    def _lasting_bytes(self) -> torch.Tensor:
        """As `packed`, but one tensor until the store changes, since callers keep its address."""
        if self.source and self._packed_at != (changes := self.source.store._handle.changes):
            self._packed = None
            self._packed, self._packed_at = self.source.pack(), changes
        assert self._packed is not None
        return self._packed

    def _copy(self) -> "Entry":
        return Entry.of(None, self.packed())

    def _assign(self, value: Any) -> None:
        if self.source:
            self.source.load(value)
        elif isinstance(value, Entry):
            self._packed = value.packed()
        else:
            _refuse("copy_")

    def _copy_into(self, weight: torch.Tensor) -> None:
        if self.source:
            _archive.check_one_rank(store := self.source.store)
            names = list(self.source.stock_keys)
            dim = store._tables[names[0]].dim

            def chunks() -> Iterable[Columns]:
                return ({"ids": ids, "rows": rows} for ids, rows in store.items(names[0]))
        else:
            archive = Archive(self.packed())
            names, dim = [table["name"] for table in archive.tables], archive.tables[0]["dim"]

            def chunks() -> Iterable[Columns]:
                return archive.chunks(0, "ids", "rows")

        if len(names) != 1 or type(weight) not in (torch.Tensor, torch.nn.Parameter):
            _refuse("copy_")
        _loading.into_weight(weight, dim, chunks)

    def _to(self, *args: Any, **kwargs: Any) -> "Entry":
        """As in PyTorch, the result is a view on the same device, and a copy on another."""
        probe = torch.empty(0, dtype=torch.uint8, device=self.device)
        moved = probe.to(*args, **kwargs)
        if moved.dtype != torch.uint8 or moved.is_meta:
            _refuse(f"a conversion to {moved.device if moved.is_meta else moved.dtype}")
        return self if moved is probe else self._copy()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        first = args[0] if args else None
        if name == "copy_" and len(args) > 1:
            first._assign(args[1]) if isinstance(first, cls) else args[1]._copy_into(first)
            return first
        if not isinstance(first, cls):
            _refuse(name)
        if called_from(*_EXPECTS_A_WEIGHT):
            _refuse("dcp.save, dcp.load or a plain module's load_state_dict")
        if name in _OF_THE_BYTES:
            return func(first._lasting_bytes(), *args[1:], **kwargs)
        if name in METADATA:
            return plainly(func, args, kwargs)
        if name in _UNCHANGED:
            return first
        if name == "clone":
            return first._copy()
        if name in ("to", "cpu", "cuda"):
            return first._to(*args[1:], **kwargs) if name == "to" else first._to(name)
        _refuse(name)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse(str(func))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<rows of {list(self.source.stock_keys)}>" if self.source else "<a copy of rows>"

    def __deepcopy__(self, memo: Any) -> "Entry":
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.packed().__reduce_ex__(protocol)

    def __create_write_items__(self, *_: object) -> NoReturn:
        _refuse("dcp.save")


def sources_by_store(flat: Mapping[str, Any]) -> dict[Store, dict[str, Source]]:
    """The live entries of a flat state, in an order that all ranks share."""
    found: dict[Store, dict[str, Source]] = {}
    for key in sorted(flat):
        if isinstance(entry := flat[key], Entry) and entry.source:
            found.setdefault(entry.source.store, {})[key] = entry.source
    return found
