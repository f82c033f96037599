"""Matches an Optimizer's parameter groups with the saved ones, when its tables have changed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ._saved import Saved

# The lists in which PyTorch's schedulers keep a value for each group.
_BY_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums"),
}


def saved_places(
    saved: Saved, name: str, groups: Sequence[Mapping[str, Any]], old_names: Mapping[str, str]
) -> list[int | None]:
    """For each group, its place in the save, or None for a new table's. A table's group goes by
    its name, and a dense one by its order."""
    if not any("table" in group for group in groups):
        return list(range(len(groups)))
    tables: dict[str, int] = {}
    dense: list[int] = []
    for beyond in itertools.count():
        start = f"{name}.param_groups.{beyond}"
        if f"{start}.params" not in saved.entries:
            break
        if f"{start}.table" in saved.entries:
            tables[saved.read(f"{start}.table")] = beyond
        else:
            dense.append(beyond)
    if not tables:  # It is not such an optimizer's state, and is refused as any other would be.
        return list(range(len(groups)))
    return [
        tables.get(old_names.get(group["table"], group["table"]))
        if "table" in group
        else (dense.pop(0) if dense else beyond)
        for group in groups
    ]


def follow_groups(key: str, loaded: Any, own: Any, places: Sequence[int | None]) -> Any:
    """A scheduler's loaded value, for its optimizer's groups as they are now."""
    if key.rpartition(".")[2] not in _BY_GROUP or not isinstance(loaded, list):
        return loaded
    if len(own) != len(places):  # A scheduler may have no last rates yet.
        return own
    return [mine if at is None else loaded[at] for mine, at in zip(own, places, strict=True)]
