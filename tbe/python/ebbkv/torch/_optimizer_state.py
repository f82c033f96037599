"""Matches the optimizers of a state with those that were saved.

PyTorch's optimizers know a parameter by its position. The empty parameters that stand for rows
take positions too, but a save may lack them, or have a stock table's weight in their place.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import IncompatibleError
from ._groups import saved_places
from ._parameter import StandIn
from ._saved import Saved
from ._torchrec_internals import wrapped_optimizer


def _optimizer_dicts(dicts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in dicts.items():
        state = value.get("state") if isinstance(value, Mapping) else None
        if isinstance(state, Mapping) and all(isinstance(own, Mapping) for own in state.values()):
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _optimizer_dicts(value, f"{prefix}{name}.")


def _parameters(optimizer: Any, prefix: str = "") -> Iterator[tuple[Any, str, torch.Tensor]]:
    """Each parameter, with the optimizer that has its state, and its name or position there."""
    if hasattr(optimizer, "optimizers"):  # TorchRec's CombinedOptimizer
        for name, inner in optimizer.optimizers:
            yield from _parameters(inner, f"{prefix}{name}." if name else prefix)
    elif inner := wrapped_optimizer(optimizer):
        yield from _parameters(inner, prefix)
    elif hasattr(optimizer, "params"):
        yield from ((optimizer, f"{prefix}{name}", p) for name, p in optimizer.params.items())
    else:
        groups = zip(optimizer.param_groups, optimizer.state_dict()["param_groups"], strict=True)
        for group, packed in groups:
            for parameter, position in zip(group["params"], packed["params"], strict=True):
                yield optimizer, f"{prefix}{position}", parameter


def _wrappers_own(optimizer: Any, prefix: str) -> Iterator[tuple[str, Any, torch.Tensor]]:
    """A key, a wrapper and a parameter for each state that a wrapper's state_dict leaves out, as
    TorchRec's WarmupOptimizer does around a CombinedOptimizer."""
    for index, (_, inner) in enumerate(getattr(optimizer, "optimizers", ())):
        yield from _wrappers_own(inner, f"{prefix}.{index}")
    if inner := wrapped_optimizer(optimizer):
        listed = inner.params
        unlisted = {name: p for name, p in optimizer.params.items() if name not in listed}
        yield from ((f"{prefix}.wrapper.{name}", optimizer, p) for name, p in unlisted.items())
        yield from _wrappers_own(inner, prefix)


def left_out_by_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{key}.{field}": value
        for name, part in state.items()
        if isinstance(part, torch.optim.Optimizer)
        for key, wrapper, parameter in _wrappers_own(part, name)
        for field, value in wrapper.state.get(parameter, {}).items()
    }


def stand_in_keys(state: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}.state.{at}"
        for name, part in state.items()
        if isinstance(part, torch.optim.Optimizer)
        for _, at, parameter in _parameters(part)
        if isinstance(parameter, StandIn)
    ]


def _zeros(entry: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if not hasattr(entry, "size"):
        return None
    if entry.size == parameter.size():
        return torch.zeros_like(parameter, dtype=entry.properties.dtype)
    device = parameter.device if entry.size else "cpu"
    return torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)


class OptimizerState:
    """Reads the save on creation, and changes nothing until `make_room`.

    Attributes:
        of_rows: for a parameter that stands for rows, by its id(), the start of the keys of what
            was saved in its place.
        groups: by each optimizer's key, where its groups were saved.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        dicts: Mapping[str, Any],
        saved: Saved,
        rows: list[str],
        old_names: Mapping[str, str],
    ) -> None:
        """`rows` has the keys of the state's entries for rows."""
        self._state, self._saved, self._rows = state, saved, rows
        self._fields: dict[str, dict[str, Any]] = {}
        for key, entry in saved.entries.items():
            parent, _, field = key.rpartition(".")
            self._fields.setdefault(parent, {})[field] = entry
        self._parameters = {
            name: list(_parameters(part))
            for name, part in state.items()
            if isinstance(part, torch.optim.Optimizer)
        }
        self.of_rows: dict[int, str] = {}
        self._moved: dict[str, str | None] = {}  # None: not to be loaded
        self.groups: dict[str, list[int | None]] = {}
        for name, own in _optimizer_dicts(dicts):
            self.groups[name] = saved_places(saved, name, own.get("param_groups", ()), old_names)
            self._match(name, own)

    def _stand_ins(self, name: str, own: Mapping[str, Any]) -> dict[str, int | None]:
        """The positions or names that stand for rows, each with its parameter's id() if known."""
        if name in self._parameters:
            return {at: id(p) for _, at, p in self._parameters[name] if isinstance(p, StandIn)}
        listed = (at for group in own.get("param_groups", ()) for at in group["params"])
        return {
            str(at): None
            for at in (*own["state"], *listed)
            if any(f".{key}".endswith(f".{at}") for key in self._rows)
            or any(
                getattr(value, "shape", ()) == (0,) for value in own["state"].get(at, {}).values()
            )
        }

    def _match(self, name: str, own: Mapping[str, Any]) -> None:
        stand_ins = self._stand_ins(name, own)
        places = {at: at for at in stand_ins}
        for index, group in enumerate(own.get("param_groups", ())):
            start, found = f"{name}.param_groups.{index}", self.groups[name][index]
            self._moved[start] = None if found is None else f"{name}.param_groups.{found}"
            self._moved[f"{start}.table"] = None
            if (key := f"{self._moved[start]}.params") in self._saved.entries:
                self._moved[f"{start}.params"] = None
                here, there = list(map(str, group["params"])), self._saved.read(key)
                places = {at: to for at, to in places.items() if at not in here}
                places |= self._positions(name, here, list(map(str, there)), stand_ins)
        for at, place in places.items():
            self._moved[f"{name}.state.{at}"] = f"{name}.state.{place}"
        for at, identity in stand_ins.items():
            self._moved[f"{name}.state.{at}"] = None
            if identity and (start := f"{name}.state.{places.get(at)}") in self._fields:
                self.of_rows[identity] = start

    def _positions(
        self, name: str, here: list[str], there: list[str], stand_ins: Mapping[str, Any]
    ) -> dict[str, str]:
        """For the parameters of one group, where each was saved."""
        by_position = [all(map(str.isdigit, group)) for group in (here, there)]
        if not any(by_position):
            return {at: at for at in here}
        if all(by_position):
            dense_here = [at for at in here if at not in stand_ins]
            dense_there = [at for at in there if not self._is_empty(name, at)]
            if len(here) != len(there) or len(dense_here) == len(dense_there):
                here, there = dense_here, dense_there
            if len(here) == len(there):
                return dict(zip(here, there, strict=True))
        raise IncompatibleError(
            f"a group of {name} has the parameters {there} in {self._saved.folder}, but {here} "
            "here. Give it in the form in which it was saved, as an optimizer or as "
            "get_optimizer_state_dict's result, or leave it out"
        )

    def _is_empty(self, name: str, at: str) -> bool:
        fields = self._fields.get(f"{name}.state.{at}", {}).values()
        is_recorded = f"{name}.state.{at}" in self._saved.stand_ins
        return is_recorded or any(getattr(entry, "size", None) == (0,) for entry in fields)

    def saved_key(self, key: str) -> str | None:
        """Where a value of the flat state was saved, or None if it is not to be loaded."""
        if key in self._moved:
            return self._moved[key]
        parent, _, field = key.rpartition(".")
        start = self._moved.get(parent, parent)
        return None if start is None else f"{start}.{field}" if parent else key

    def is_made_to_fit(self, key: str) -> bool:
        return key.startswith(tuple(f"{name}.state." for name in self._parameters))

    def make_room(self) -> list[str]:
        """Gives the optimizers a place for just the state that was saved, and returns their names.

        An optimizer makes its state in its first step, and DCP would load nothing into a new one.
        """
        for name, parameters in self._parameters.items():
            for owner, at, parameter in parameters:
                if not isinstance(parameter, torch.nn.Parameter) or isinstance(parameter, StandIn):
                    continue
                key = f"{name}.state.{at}"
                fields = self._fields.get(self._moved.get(key) or key, {})
                if not fields and owner.state.get(parameter):
                    del owner.state[parameter]
                for field, entry in fields.items():
                    own = owner.state.setdefault(parameter, {})
                    if field not in own:
                        own[field] = _zeros(entry, parameter)
        return list(self._parameters)

    def load_wrappers(self) -> None:
        """Call this after the optimizers' own load_state_dict."""
        for name in self._parameters:
            for key, wrapper, parameter in _wrappers_own(self._state[name], name):
                if fields := self._fields.get(key):
                    wrapper.state[parameter] = {f: self._saved.read(f"{key}.{f}") for f in fields}
                    self._state[name].post_load_state_dict()
