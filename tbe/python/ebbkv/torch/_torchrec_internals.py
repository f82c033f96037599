"""Every private name of TorchRec's that this package reads or sets. Check these on an upgrade."""

import copy
import functools
import sys
import traceback
import types
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# ---- Unsharded collections ----


def backward_optimizers(weight: Any) -> list[tuple[type, dict[str, Any]]]:
    """The classes and arguments that apply_optimizer_in_backward has left on a weight."""
    classes = getattr(weight, "_optimizer_classes", [])
    return list(zip(classes, getattr(weight, "_optimizer_kwargs", []), strict=True))


def bag_configs(module: Any) -> list[Any]:
    """Those of TorchRec's own pooled collection, sharded or not. Other modules have none."""
    return list(vars(module).get("_embedding_bag_configs", ()))


def without_tables(module: Any, holder: str, tables: Sequence[Any], names: Collection[str]) -> Any:
    """A shallow copy of a collection with `tables`, which lacks those in `names`."""
    kept = {index: table.name for index, table in enumerate(tables) if table.name not in names}
    rest = copy.copy(module)
    modules = torch.nn.ModuleDict({name: getattr(module, holder)[name] for name in kept.values()})
    rest._modules = {**module._modules, holder: modules}
    for name in ("_embedding_bag_configs", "_embedding_configs", "_embedding_names_by_table"):
        if hasattr(module, name):
            setattr(rest, name, [getattr(module, name)[index] for index in kept])
    return rest


# ---- The planner ----


def new_budget_of_planner() -> tuple[Any, Any] | None:
    """The topology of the planner that is calling, and the copy that it may fill with tables.

    A planner passes neither to a sharder. Each copy is given once.
    """
    budget = None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_globals.get("__name__", "").startswith("torchrec.distributed.planner"):
            continue
        names = frame.f_locals
        budget = budget or names.get("reserved_topology") or names.get("storage_constraint")
        planner: Any = names.get("self")
        if budget and hasattr(planner, "_storage_reservation"):
            if budget is planner._topology or getattr(budget, "_ebbkv_given", False):
                return None
            budget._ebbkv_given = True
            return planner._topology, budget
    return None


# ---- Sharded collections ----


@functools.cache
def _combined_type() -> Any:
    from torchrec.optim import keyed

    class CombinedOptimizer(keyed.CombinedOptimizer):  # type: ignore[misc]
        """PyTorch wraps `step` in a slow profiler scope, which the model's own optimizer already
        has. This one takes the wrapper only for its hooks."""

        def plain_step(self, closure: Any = None) -> None:
            for _, optimizer in self.optimizers:
                optimizer.step(closure=closure)

        def step(self, closure: Any = None) -> None:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            if has_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
                self.profile_hook_step(type(self).plain_step)(self, closure)
            else:
                self.plain_step(closure)

        step.hooked = True  # type: ignore[attr-defined]

    return CombinedOptimizer


def add_tables(sharded: Any, tables: Sequence[Any], optimizer: Any) -> None:
    """Has a sharded collection show further tables to its trackers, and their fused optimizer."""
    sharded._optim = _combined_type()([*sharded.fused_optimizer.optimizers, ("", optimizer)])
    sharded._table_name_to_config.update({table.name: table for table in tables})
    for weight in optimizer.params.values():
        weight._in_backward_optimizers = [optimizer]


def skip_input_dist(sharded: Any) -> None:
    """A pipeline would otherwise wait for the first exchange to set something up."""
    sharded._has_uninitialized_input_dist = False


def frees_input_early(sharded: Any) -> bool:
    return bool(getattr(sharded, "_free_features_storage_early", False))


class ShowsExchanges:
    """For an awaitable output. Some pipelines start work when the backward pass gets to the
    exchange of one sharding type, and the moved tables' output stands in for every type."""

    kept: Any
    moved_output: torch.Tensor

    def _exchanges(self) -> list[tuple[str, Any]]:
        from torchrec.distributed.comm_ops import Request
        from torchrec.distributed.types import ShardingType

        stock = {} if self.kept is None else vars(self.kept)
        awaitables = stock.get("_awaitables") or stock.get("_awaitables_per_sharding") or ()
        request = Request(None, self.moved_output.device)
        if self.moved_output.requires_grad:
            request.dummy_tensor = self.moved_output
        moved = types.SimpleNamespace(_tensor_awaitable=request)
        return [
            *zip(stock.get("_sharding_types") or (), awaitables, strict=False),
            *((kind.value, moved) for kind in ShardingType),
        ]

    @property
    def _sharding_types(self) -> list[str]:
        return [kind for kind, _ in self._exchanges()]

    @property
    def _awaitables(self) -> list[Any]:
        return [awaitable for _, awaitable in self._exchanges()]


def needs_indices(sharded: Any) -> bool:
    return bool(sharded._need_indices)


# ---- Optimizers ----


def wrapped_optimizer(optimizer: Any) -> Any:
    """What an OptimizerWrapper wraps, or None if this is not one."""
    inner = getattr(optimizer, "_optimizer", None)
    return inner if hasattr(inner, "params") else None
