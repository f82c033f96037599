"""The dense side of save and load: a state as the flat dict, and under the keys, that DCP uses."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .._errors import IncompatibleError, InvalidArgumentError
from ._marker import Marker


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


def check_present(
    state: Mapping[str, Any], dicts: Mapping[str, Any], entries: Mapping[str, Any], folder: Path
) -> None:
    """Refuses a save that lacks a key of `dicts`. Optimizers' state is left to `fitted`."""
    exempt = tuple(f"{name}.state." for name, _ in _optimizers(state))
    for key, value in flat(dicts).items():
        if isinstance(value, Marker) or key.startswith(exempt):
            continue
        if key not in entries:
            raise IncompatibleError(f"{folder} has no {key}")
        size = getattr(entries[key], "size", None)
        if isinstance(value, torch.Tensor) and size != value.size():
            raise IncompatibleError(f"{key} has shape {size} in {folder}, but {value.size()} here")


def _optimizers(state: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, part) for name, part in state.items() if isinstance(part, torch.optim.Optimizer)]


def _parameters(optimizer: Any, prefix: str) -> Iterator[tuple[Any, str, torch.nn.Parameter]]:
    """Each dense parameter, with the optimizer that has its state, and that state's key."""
    if hasattr(optimizer, "optimizers"):  # TorchRec's CombinedOptimizer
        for name, inner in optimizer.optimizers:
            yield from _parameters(inner, f"{prefix}{name}." if name else prefix)
    elif hasattr(getattr(optimizer, "_optimizer", None), "params"):  # its OptimizerWrapper
        yield from _parameters(optimizer._optimizer, prefix)
    else:
        numbered = enumerate(p for group in optimizer.param_groups for p in group["params"])
        for name, parameter in getattr(optimizer, "params", dict(numbered)).items():
            if isinstance(parameter, torch.nn.Parameter):
                yield optimizer, f"{prefix}{name}", parameter


def fitted(optimizer: Any, name: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's state_dict, with a place for just the state that was saved.

    An optimizer makes its state in its first step, and DCP would load nothing into a new one.
    """
    saved: dict[str, dict[str, Any]] = {}
    for key, entry in entries.items():
        parent, _, field = key.rpartition(".")
        saved.setdefault(parent, {})[field] = entry
    for owner, key, parameter in _parameters(optimizer, f"{name}.state."):
        if not parameter.numel():
            continue
        if key not in saved and owner.state.get(parameter):
            del owner.state[parameter]
        for field, entry in saved.get(key, {}).items():
            fields = owner.state.setdefault(parameter, {})
            if field not in fields:
                fields[field] = _zeros(entry, parameter)
    result: dict[str, Any] = optimizer.state_dict()
    return result


def _zeros(entry: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if not hasattr(entry, "size"):
        return None
    if entry.size == parameter.size():
        return torch.zeros_like(parameter, dtype=entry.properties.dtype)
    device = parameter.device if entry.size else "cpu"
    return torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)


def without_placeholders(state: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what dense optimizers keep for the empty parameters that stand for rows."""
    unused = tuple(
        f"{key}."
        for name, optimizer in _optimizers(state)
        for _, key, parameter in _parameters(optimizer, f"{name}.state.")
        if not parameter.numel()
    )
    return {key: value for key, value in values.items() if not key.startswith(unused)}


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
