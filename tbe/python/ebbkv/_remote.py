"""Checkpoints at a URL. docs/format.md has the layout, and _push.py the order of writes."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence

from ._bucket import DRAFT, Bucket
from ._checkpoint_files import MANIFEST, Listing, listing_of
from ._errors import CorruptError, IncompatibleError, NotFoundError

FILES, CHECKPOINTS, PUSHES = "files", "checkpoints", "pushes"
FOLDERS = (FILES, CHECKPOINTS, PUSHES)

_VERSION = 2
_PATH = r"MANIFEST|rank-\d+/\w[\w.-]*|files/[^./\0][^/\0]*"
_PUSH = r"[0-9]{6,}-[0-9a-f]{16}"
# A file's key starts with the push that sent it. Those of version 1 are known by their last part.
_KEY = (
    rf"{_PUSH}-[0-9a-f]{{8}}-[0-9]+-\w[\w.-]*"
    r"|[0-9a-f]{8}-[0-9]+-(MANIFEST(-[0-9]+)?|SHARD|CURRENT|[0-9]+\.sst)"
)


@dataclasses.dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint at a URL. The newest has the highest serial, whatever its step."""

    serial: int
    step: int

    @property
    def path(self) -> str:
        return f"{CHECKPOINTS}/{self.serial:06}-step-{self.step}.json"

    @staticmethod
    def named(name: str) -> "Checkpoint | None":
        match = re.fullmatch(r"([0-9]+)-step-([0-9]+)\.json", name)
        found = match and Checkpoint(int(match[1]), int(match[2]))
        return found if found and found.serial and found.path == f"{CHECKPOINTS}/{name}" else None


@dataclasses.dataclass(frozen=True)
class Index:
    """What a URL records of a checkpoint. Version 1 records no lineage and no `keep`.

    Attributes:
        keys: each file's name at the URL, by its path in the checkpoint's folder.
    """

    listing: Listing
    keys: Mapping[str, str]
    lineage: str | None
    keep: int | None

    def encode(self) -> bytes:
        files = {path: (c.size, c.crc, self.keys[path]) for path, c in self.listing.items()}
        fields = {"version": _VERSION, "lineage": self.lineage, "keep": self.keep, "files": files}
        return json.dumps(fields).encode()


def _decode(text: bytes, where: str) -> Index:
    fields = json.loads(text)
    if fields["version"] > _VERSION:
        raise IncompatibleError(f"{where} is of a later release: upgrade ebbkv")
    files, keep = fields["files"], fields.get("keep")
    listing = listing_of({path: entry[:2] for path, entry in files.items()})
    is_old = fields["version"] == 1
    keys = {path: listing[path].key if is_old else files[path][2] for path in files}
    if not (
        MANIFEST in listing
        and all(re.fullmatch(_PATH, path) and re.fullmatch(_KEY, keys[path]) for path in files)
        and (is_old or (isinstance(keep, int) and keep > 0))
    ):
        raise ValueError("it does not describe a checkpoint")
    return Index(listing, keys, fields.get("lineage"), keep)


def choose(kept: Sequence[Checkpoint], step: int | None, where: object) -> Checkpoint:
    """`kept` is oldest first."""
    for checkpoint in reversed(kept):
        if step in (None, checkpoint.step):
            return checkpoint
    if step is None:
        raise NotFoundError(f"{where} has no checkpoint")
    steps = ", ".join(str(checkpoint.step) for checkpoint in kept) or "none"
    raise NotFoundError(f"{where} has no checkpoint at step {step}; it has: {steps}")


class Remote(Bucket):
    """Each listing leaves out the files whose names show that ebbkv did not make them."""

    def file_sizes(self) -> dict[str, int]:
        """By key. Drafts are among them, and the indexes' drafts too."""
        sizes = self.sizes(FILES)
        pattern = rf"{_KEY}|{_PUSH}{re.escape(DRAFT)}"
        return {key: size for key, size in sizes.items() if re.fullmatch(pattern, key)}

    def pushes(self) -> set[str]:
        """Those that are under way, or were broken off."""
        return {name for name in self.sizes(PUSHES) if re.fullmatch(_PUSH, name)}

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return sorted(filter(None, map(Checkpoint.named, self.sizes(CHECKPOINTS))))

    def index(self, checkpoint: Checkpoint) -> Index | None:
        """None if the checkpoint has been pruned."""
        text, where = self.read(checkpoint.path), f"{self}/{checkpoint.path}"
        try:
            return None if text is None else _decode(text, where)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}"
        raise CorruptError(f"{where} is damaged ({cause}). Remove it, and push again")

    def indexes(self) -> dict[Checkpoint, Index]:
        """Oldest first."""
        return {each: index for each in self.checkpoints() if (index := self.index(each))}
