"""A folder that dcp.save or ebbkv.torch.save has written.

FOLDER/.metadata        DCP's own. Renaming it into place commits the whole save
FOLDER/state-ID/        DCP's data files, its metadata as dcp.metadata, and three of ours:
    rows.json           by each entry's key, the checkpoint that has its rows
    key_orders.json     by an entry's key, the order of its keys, where it is not the declared one
    model.json          the first store's entries; the table for each key that a plain weight would
                        have; and the keys of the optimizers' parameters that stand for rows
FOLDER/ebbkv/           the first store's checkpoint; further stores are in ebbkv-1, ...

All in state-ID but rows.json is also attached to the first store's checkpoint, by hard links. So
that checkpoint is a whole save too, wherever it is pushed or converted to.

A store's folder is a path, so a trainer, `convert`, `import` or `pull` may add checkpoints to it.
The newest then has the model, for `load` as for a reader.
"""

import contextlib
import io
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from .. import _arguments
from .._checkpoint_files import ATTACHED, MANIFEST, LocalPath, is_url
from .._errors import CorruptError, IncompatibleError, InvalidArgumentError, NotFoundError

METADATA, ATTACHED_METADATA = ".metadata", "dcp.metadata"
ROWS, KEY_ORDERS, MODEL = "rows.json", "key_orders.json", "model.json"
STATE_PREFIX = "state-"
STATES = STATE_PREFIX + "[0-9a-f]" * 32


def local_folder(folder: _arguments.Path) -> Path:
    name = os.fsdecode(_arguments.path(folder, "folder") or b"")
    if not name or is_url(name):
        raise InvalidArgumentError("folder must be a local path. ebbkv.push sends rows to a URL")
    if Path(name).is_file():
        raise InvalidArgumentError(
            f"{name} is a file, and save and load take a folder. For what torch.save wrote, with "
            "PyTorch's weights or with rows, call model.load_state_dict(torch.load(file))"
        )
    return Path(name)


def serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def checkpoints(rows: Path) -> list[Path]:
    """Oldest first. Their names are SERIAL-step-STEP."""
    return sorted(rows.glob("checkpoints/[0-9]*-step-*"), key=serial)


def named_by(data: Path) -> set[Path]:
    """The checkpoints of a save's state-ID. It has none if it was broken off early."""
    try:
        return {data.parent / name for name in json.loads((data / ROWS).read_text()).values()}
    except (FileNotFoundError, ValueError):
        return set()


def _is_added(checkpoint: Path) -> bool:
    """Whether a checkpoint in a save's folder is complete, and is no part of a save.

    A killed save of release 0.2 may not have named its own, but only a path's writer leaves a LOCK.
    """
    rows = checkpoint.parents[1]
    return (
        (rows / "LOCK").exists()
        and (checkpoint / MANIFEST).exists()
        and all(checkpoint not in named_by(data) for data in rows.parent.glob(STATES))
    )


def _newest_rows(checkpoint: Path) -> Path:
    """A save's dense part goes only with rows of its own step."""
    added = filter(_is_added, checkpoints(checkpoint.parents[1]))
    newest = max([checkpoint, *added], key=serial)
    step, saved_step = (each.name.rpartition("-")[2] for each in (newest, checkpoint))
    if step != saved_step:
        raise IncompatibleError(
            f"the save in {checkpoint.parents[2]} is of step {saved_step}, but its newest rows are "
            f"of step {step}, and have no dense part. Open it as a path for those, or remove "
            f"{newest} for the save. To train on, load it, and save again"
        )
    return newest


def _has_later_save(folder: Path) -> bool:
    """Whether the newest checkpoint of a save's one store has come since, with a dense part."""
    kept = [each for each in checkpoints(folder / "ebbkv") if (each / MANIFEST).exists()]
    return (
        bool(kept)
        and not checkpoints(folder / "ebbkv-1")
        and _is_added(kept[-1])
        and (kept[-1] / ATTACHED / ATTACHED_METADATA).exists()
    )


def find_metadata(folder: Path, pins: contextlib.ExitStack) -> Path:
    """That of a save's folder, or else of a path's newest checkpoint, which is then not pruned."""
    if (folder / METADATA).exists() and not _has_later_save(folder):
        return folder / METADATA
    with contextlib.suppress(NotFoundError):
        file = pins.enter_context(LocalPath(folder).pinned(None)) / ATTACHED / ATTACHED_METADATA
        if file.exists():
            return file
    raise NotFoundError(f"{folder} has no complete save")


def split_key(key: str) -> tuple[str, str | None]:
    """The module that an entry or a weight belongs to and, in a TorchRec collection, its table."""
    if match := re.fullmatch(r"(.*?)\.?\b(?:embedding_bags|embeddings)\.([^.]+)\.weight", key):
        return match[1], match[2]
    return key.rpartition(".")[0], None


def stock_key(entry: str, name: str) -> str:
    """The key that a plain model would have for one of the entry's tables."""
    module, dot, _ = entry.rpartition(".")
    return module + dot + name


class Saved:
    """Checks that all the files are there.

    Attributes:
        entries: DCP's description of each value, by key.
        ranks: how many wrote it.
        rows: by an entry's key, the folder of the checkpoint that has its rows.
        tables: by the key that a plain weight would have. Release 0.2 did not record them.
    """

    def __init__(self, metadata: Path) -> None:
        self.folder = folder = metadata.parent
        try:
            self.metadata = pickle.loads(metadata.read_bytes())
        except (pickle.UnpicklingError, EOFError) as error:
            raise CorruptError(f"{metadata} is damaged: {error}") from error
        self.entries: dict[str, Any] = self.metadata.state_dict_metadata
        self._files = {folder / info.relative_path for info in self.metadata.storage_data.values()}
        if missing := sorted(file for file in self._files if not file.exists()):
            raise CorruptError(f"{missing[0]} is missing")
        self.ranks = len({file.name.rpartition("_")[0] for file in self._files})  # __RANK_N.distcp
        model, self.key_orders = self._listing(MODEL), self._listing(KEY_ORDERS)
        self.tables: dict[str, str] = model.get("tables", {})
        self.stand_ins: set[str] = set(model.get("stand_ins", ()))
        own = {key: folder / name for key, name in self._listing(ROWS).items()}
        newest = {checkpoint: _newest_rows(checkpoint) for checkpoint in set(own.values())}
        self.rows = {key: newest[checkpoint] for key, checkpoint in own.items()}
        if metadata.name == ATTACHED_METADATA:
            self.rows = dict.fromkeys(model["entries"], folder.parent)

    def _listing(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for file in {file.with_name(name) for file in self._files}:
            if file.exists():
                found |= json.loads(file.read_text())
        return found

    def reader(self) -> Any:
        """For dcp.load, which knows only one name for the metadata."""
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        reader: Any = FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: self.metadata
        return reader

    def read(self, key: str) -> Any:
        """A value that was saved in one piece."""
        info = next(info for index, info in self.metadata.storage_data.items() if index.fqn == key)
        with (self.folder / info.relative_path).open("rb") as stream:
            stream.seek(info.offset)
            data = io.BytesIO(stream.read(info.length))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except Exception as error:
            raise CorruptError(f"cannot read {key} from {self.folder}: {error}") from error
