"""A folder that dcp.save or ebbkv.torch.save has written.

FOLDER/.metadata        DCP's own. Renaming it into place commits the whole save
FOLDER/state-ID/        DCP's data files, and two of ours, both by the entries' keys:
    rows.json           the checkpoint that has each entry's rows
    key_orders.json     the order of a collection's keys, where it is not the declared one
FOLDER/ebbkv/           the first store's checkpoint; further stores are in ebbkv-1, ...
"""

import io
import json
import os
import pickle
from pathlib import Path
from typing import Any

import torch

from .. import _arguments
from .._checkpoint_files import is_url
from .._errors import CorruptError, InvalidArgumentError, NotFoundError

METADATA, ROWS, KEY_ORDERS = ".metadata", "rows.json", "key_orders.json"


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


class Saved:
    """Checks that all the files are there.

    Attributes:
        entries: DCP's description of each value, by key.
        ranks: how many wrote it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.metadata = pickle.loads((folder / METADATA).read_bytes())
        except FileNotFoundError:
            raise NotFoundError(f"{folder} has no complete save") from None
        except (pickle.UnpicklingError, EOFError) as error:
            raise CorruptError(f"{folder / METADATA} is damaged: {error}") from error
        self.entries: dict[str, Any] = self.metadata.state_dict_metadata
        self._files = {folder / info.relative_path for info in self.metadata.storage_data.values()}
        if missing := sorted(file for file in self._files if not file.exists()):
            raise CorruptError(f"{missing[0]} is missing")
        self.ranks = len({file.name.rpartition("_")[0] for file in self._files})  # __RANK_N.distcp
        self.rows, self.key_orders = self._listing(ROWS), self._listing(KEY_ORDERS)

    def _listing(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for file in {file.with_name(name) for file in self._files}:
            if file.exists():
                found |= json.loads(file.read_text())
        return found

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
