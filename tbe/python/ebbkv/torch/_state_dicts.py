"""The dense side of save and load: a state as the flat dict, and under the keys, that DCP uses."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import InvalidArgumentError


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def of(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(
            f"state must be a dict, such as {{'model': model}}, not {type(state).__name__}"
        )
    return {name: part.state_dict() if _is_stateful(part) else part for name, part in state.items()}


def _is_branch(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, torch.Tensor) or _is_branch(item) for item in value)
    return isinstance(value, Mapping)


def _leaves(branch: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's key, its container and its index there."""
    for index in branch if isinstance(branch, Mapping) else range(len(branch)):
        if _is_branch(branch[index]):
            yield from _leaves(branch[index], f"{prefix}{index}.")
        else:
            yield f"{prefix}{index}", branch, index


def flat(dicts: Mapping[str, Any]) -> dict[str, Any]:
    return {key: container[index] for key, container, index in _leaves(dicts)}


def give_back(state: Any, dicts: dict[str, Any], loaded: Mapping[str, Any]) -> None:
    """DCP fills tensors in place, but replaces other values."""
    for key, container, index in list(_leaves(dicts)):
        if key in loaded and not isinstance(container[index], torch.Tensor):
            container[index] = loaded[key]
    for name, part in state.items():
        if _is_stateful(part):
            part.load_state_dict(dicts[name])
        elif dicts[name] is not part:
            state[name] = dicts[name]
