"""Applies the gradients that the modules have collected, and ends the store's step."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._arguments import real, whole
from .._errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from .._store import Store
from ._callers import called_from
from ._gradients import OptimizersGradient
from ._parameter import RowsParameter
from ._tape import DEFAULT_MAX_PENDING, Owner
from ._update import Updater

Group = dict[str, Any]

_OF_OTHER_TABLES = "ebbkv.torch.save and load match each table's group by its name"
_OF_NO_TABLES = (
    "Give a dense optimizer's own state to `optimizer.dense`. Under Lightning, take the weights "
    "with load_from_checkpoint, and call fit without ckpt_path. To keep the optimizer's state too, "
    "write the old model and optimizer with dcp.save, and read them with ebbkv.torch.load"
)


def _check_dense(dense: Any) -> None:
    if not isinstance(dense, torch.optim.Optimizer | None):
        raise InvalidArgumentError(
            "dense must be an optimizer, such as torch.optim.Adam(model.parameters()), not "
            f"{type(dense).__name__}"
        )
    if isinstance(dense, torch.optim.LBFGS):
        raise UnsupportedError("LBFGS tries several points in a step, and rows get one update")


class Optimizer(torch.optim.Optimizer):
    """Updates the rows of every module on `store`, with the optimizer in the store's config.

    Its parameter groups are those of `dense`, and then one for each table, in config order, with
    the keys `table` and `lr`.

    Args:
        dense: the optimizer of the rest of the model, which this one then steps, zeroes and saves.
        max_pending: how many training passes one module may make between two steps. One more is
            taken for a forgotten `step`, and raises.
    """

    def __init__(
        self,
        store: Store,
        dense: torch.optim.Optimizer | None = None,
        *,
        max_pending: int = DEFAULT_MAX_PENDING,
    ) -> None:
        _check_dense(dense)
        self.store, self.dense = store, None
        self._updater = Updater(store)
        self._tape = self._updater.tape
        self._tape.optimizer_made(whole(max_pending, "max_pending", 1))
        self._gradient = OptimizersGradient(self._tape, self._lacks_parameter_of)
        self._first_table = 0
        groups = [self._group(name, dense) for name in self._updater.settings]
        # Clipping and scaling find their gradients through the parameters in the groups.
        groups[0]["params"] = [RowsParameter.of(self._gradient, False)]
        self._table_groups: list[Group] = []
        super().__init__(groups, {"lr": groups[0]["lr"]})
        if dense is not None:
            self.dense, self.defaults = dense, dense.defaults
            self._first_table = len(dense.param_groups)

    def _group(self, table: str, dense: torch.optim.Optimizer | None) -> Group:
        settings = self._updater.settings[table]
        group: Group = {"params": [torch.empty(0, device=self._tape.device)], "table": table}
        group["lr"] = self.store._chosen_rates.get(table, settings["lr"])
        if dense is not None and "betas" in dense.defaults:  # Cyclic schedules read it.
            group["betas"] = settings["beta1"], settings["beta2"]
        return group

    def _with_tables(self, dense: list[Group], tables: list[Group]) -> list[Group]:
        """A group that is added later comes last, where a scheduler expects it."""
        return [*dense[: self._first_table], *tables, *dense[self._first_table :]]

    @property
    def param_groups(self) -> list[Group]:
        if self.dense is None:
            return self._table_groups
        return self._with_tables(list(self.dense.param_groups), self._table_groups)

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._table_groups, dense = self._split(groups)
        if self.dense is not None:
            self.dense.param_groups = dense

    def _split(self, groups: list[Group]) -> tuple[list[Group], list[Group]]:
        """The tables' groups, and the dense optimizer's."""
        first, end = self._first_table, self._first_table + len(self._updater.settings)
        return groups[first:end], [*groups[:first], *groups[end:]]

    @property
    def state(self) -> Any:
        """The dense optimizer's. That of the rows is in the store."""
        if called_from("torch.distributed.checkpoint.state_dict"):
            raise UnsupportedError(
                "get_state_dict and set_state_dict take only optimizers of a model's parameters. "
                "Leave this one out, and put it in the state for ebbkv.torch.save and load"
            )
        return {} if self.dense is None else self.dense.state

    @state.setter
    def state(self, state: Any) -> None:
        if self.dense is not None:
            self.dense.state = state

    def _dense_parameters(self) -> Iterable[torch.Tensor]:
        groups = () if self.dense is None else self.dense.param_groups
        return itertools.chain.from_iterable(group["params"] for group in groups)

    def _lacks_parameter_of(self, owner: Owner) -> bool:
        return not any(parameter is owner.parameter for parameter in self._dense_parameters())

    def add_param_group(self, param_group: Group) -> None:
        if self.dense is not None:
            self.dense.add_param_group(param_group)
        elif len(self._table_groups) < len(self._updater.settings):
            super().add_param_group(param_group)
        else:
            raise InvalidArgumentError("this optimizer updates rows only: give it a `dense` one")

    def state_dict(self) -> dict[str, Any]:
        state = {"state": {}, "param_groups": []} if self.dense is None else self.dense.state_dict()
        dense = list(state.get("param_groups", ()))
        first = sum(len(group["params"]) for group in dense)
        tables = [group | {"params": [n]} for n, group in enumerate(self._table_groups, first)]
        return {**state, "param_groups": self._with_tables(dense, tables)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tables, dense = self._split(state_dict["param_groups"])
        saved, own = [group.get("table") for group in tables], list(self._updater.settings)
        if saved != own or (dense and self.dense is None):
            groups = [group.get("table", "dense") for group in state_dict["param_groups"]]
            wanted = [group.get("table", "dense") for group in self.param_groups]
            has_tables = any("table" in group for group in state_dict["param_groups"])
            raise IncompatibleError(
                f"the state has the parameter groups {groups}, and this optimizer {wanted}. "
                + (_OF_OTHER_TABLES if has_tables else _OF_NO_TABLES)
            )
        if self.dense is not None:
            self.dense.load_state_dict({**state_dict, "param_groups": dense})
        for group, loaded in zip(self._table_groups, tables, strict=True):
            group |= {k: v for k, v in loaded.items() if k not in ("params", "betas")}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also discards the rows' gradients, as `step` itself does."""
        self._tape.discard_grads(self._tape.pending)
        self._gradient.was_clipped = False
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, now: float | None = None) -> Any:
        """Updates each row once, steps `dense`, and calls `store.step(now)`. It is collective.

        Returns whether an eviction round starts here or, given a closure, what that returns.
        If a row's gradient is not finite, on any rank, all raise NotFiniteError: the rows'
        gradients are discarded, and nothing is updated.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._gradient.was_clipped = False
        updated = self._updater.update({group["table"]: group for group in self._table_groups})
        round_started = self._step_dense(now)
        round_started |= self._updater.end_step(updated, now)
        return round_started if closure is None else loss

    def _step_dense(self, now: float | None) -> bool:
        for parameter in self._dense_parameters():
            if isinstance(parameter, RowsParameter) and parameter.gradient.tape is self._tape:
                parameter.set_own_grad(None)  # so that the dense optimizer skips it
        if isinstance(self.dense, Optimizer):  # that of the model's other store
            return bool(self.dense.step(now=now))
        if self.dense is not None:
            self.dense.step()
        return False


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    *,
    optimizer: Optimizer | Iterable[Optimizer],
) -> torch.Tensor:
    """PyTorch's, over `parameters` and all the rows of the optimizers' stores. It is collective.

    It also reaches the rows of modules that have `expose_parameter=False`.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise UnsupportedError(
            "optimizer must be an ebbkv.torch.Optimizer. The sharders' tables are updated during "
            "the backward pass, before any norm is known: clip in a hook on their output"
        )
    limit, tapes = real(max_norm, "max_norm"), [each._tape for each in optimizers]
    given = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    clipped = [p for p in given if not (isinstance(p, RowsParameter) and p.gradient.tape in tapes)]
    for each in optimizers:
        each._gradient.was_clipped = True
        clipped.append(RowsParameter.of(OptimizersGradient(each._tape, lambda _: True), False))
    return torch.nn.utils.clip_grad_norm_(clipped, limit)
