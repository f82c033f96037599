"""Updates moved tables during the backward pass, with the optimizer that TorchRec would use."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.optim.fused import FusedOptimizer

from .._calls import logger
from .._errors import UnsupportedError
from .._store import Store
from ._torchrec import refusal
from ._torchrec_internals import backward_optimizers
from ._update import Updater, check_unchanged

_TYPES = {
    "EXACT_SGD": "sgd",
    "SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ADAM": "adam",
    "PARTIAL_ROWWISE_ADAM": "partial_rowwise_adam",
}
# These change an update or an output when set. FBGEMM's other options only tune its kernels.
_REFUSED = (
    *("gradient_clipping", "max_norm", "ensemble_mode", "emainplace_mode", "global_weight_decay"),
    *("counter_based_regularization", "cowclip_regularization", "extra_optimizer_config"),
    *("lr_decay", "initial_accumulator_value", "nesterov", "amsgrad", "maximize"),
    *("embedding_cache_mode", "enable_raw_embedding_streaming"),
)


def _name(value: Any) -> str:
    return str(getattr(value, "name", value)).upper()


def options_of(table: Any, weight: Any, fused_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """The sharder's `fused_params`, under what apply_optimizer_in_backward left on the weight."""
    applied = backward_optimizers(weight)
    if len(applied) > 1:
        raise refusal(table, f"it has {len(applied)} optimizers, but can have only one")
    own = dict(applied[0][1]) if applied else {}
    if "lr" in own:
        own["learning_rate"] = own.pop("lr")
    for kind, _ in applied:
        try:
            # TorchRec writes its own choice into these arguments, which tables share.
            own.setdefault("optimizer", optimizer_type_to_emb_opt_type(kind))
        except ValueError:
            own["optimizer"] = kind.__name__ + " subclass"
    return {**(fused_params or {}), **own}


def optimizer_entry(table: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Our `optimizer` setting. Both libraries have the same defaults, but for the type."""
    name = _name(options.get("optimizer", "EXACT_SGD"))
    if name not in _TYPES:
        raise refusal(table, f"ebbkv has no optimizer {name}: it has {', '.join(_TYPES)}")
    for option in _REFUSED:
        if options.get(option):
            raise refusal(table, f"ebbkv does not support {option}={options[option]!r}")
    if _name(options.get("output_dtype", "FP32")) != "FP32":
        raise refusal(table, "ebbkv supports only an output_dtype of FP32: cast the output")
    entry = {"type": _TYPES[name], "lr": float(options.get("learning_rate", 0.01))}
    entry |= zip(("beta1", "beta2"), options.get("betas", ()), strict=False)
    entry |= {key: options[key] for key in ("eps", "beta1", "beta2") if key in options}

    mode = _name(options.get("weight_decay_mode", "NONE"))
    decays = "adam" in _TYPES[name] or (_TYPES[name] == "rowwise_adagrad" and mode != "NONE")
    if options.get("weight_decay") and decays:
        if "adam" not in _TYPES[name] and mode != "DECOUPLE":
            raise refusal(table, f"weight_decay_mode must be DECOUPLE or NONE, not {mode}")
        entry["weight_decay"] = options["weight_decay"]
    for option in ("momentum", "weight_decay"):
        if options.get(option) and option not in entry:
            logger.info("table %r: as in FBGEMM, %s ignores %s", table.name, name, option)
    return entry


def gradient_reduce() -> str:
    return "mean" if get_gradient_division() else "sum"


class BackwardUpdate:
    """Updates each row once at the end of a backward pass, and ends the store's step.

    Attributes:
        unnamed: the tables for which nobody has named an optimizer.
        groups: each table's parameter group.
        overrides: the rates from update_hyper_parameters, which win over the groups'.
    """

    def __init__(self, store: Store, unnamed: Collection[str]) -> None:
        self.store, self.unnamed = store, unnamed
        self.updater = Updater(store)
        self.updater.tape.fused = weakref.WeakMethod(self._schedule)
        # Each table starts at its configured rate even after a resume, as a fused table does.
        self.groups: dict[str, dict[str, Any]] = {
            table: {"lr": settings["lr"], "params": []}
            for table, settings in self.updater.settings.items()
        }
        self.overrides: dict[str, dict[str, Any]] = {}
        self._follows_torchrec = store.config["gradient_reduce"] == gradient_reduce()
        self._frozen_passes: set[int] = set()
        # Autograd keeps the callback alive during the pass, and drops it if the pass fails.
        self._queued: weakref.ref[Callable[[], None]] | None = None

    def before_frozen_pass(self, collection: object) -> None:
        """With every table frozen no backward pass comes, so a collection's next pass ends the
        step."""
        if any(p.requires_grad for group in self.groups.values() for p in group["params"]):
            return
        if id(collection) in self._frozen_passes:
            self._frozen_passes.clear()
            self.updater.end_step(set())
        self._frozen_passes.add(id(collection))

    def _schedule(self) -> None:
        if self._queued and self._queued():
            return
        tape = self.updater.tape
        tape.discard_grads(tape.pending)  # of a pass that failed

        def finish() -> None:
            self._queued = None
            if updated := self.updater.update(self.groups | self.overrides, self._scale()):
                self.updater.end_step(updated)

        self._queued = weakref.ref(finish)
        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def _scale(self) -> float:
        """TorchRec reads set_gradient_division's switch in each backward pass."""
        store = self.store
        if not self._follows_torchrec or store.config["gradient_reduce"] == gradient_reduce():
            return 1.0
        return 1 / store.world_size if get_gradient_division() else store.world_size


class MovedOptimizer(FusedOptimizer):  # type: ignore[misc]
    """The controls of some moved tables. The backward pass has already done the update."""

    def __init__(self, update: BackwardUpdate, keys: Mapping[str, str]) -> None:
        """`keys` has each table's key among the parameters."""
        self._update, self._tables = update, list(keys)
        weights = {key: update.groups[table]["params"][0] for table, key in keys.items()}
        groups = [update.groups[table] for table in keys]
        super().__init__(weights, {weight: {} for weight in weights.values()}, groups)

    def step(self, closure: Any = None) -> None:
        """As in a fused table, the groups' rates are in force again."""
        for table in self._tables:
            self._update.overrides.pop(table, None)

    def zero_grad(self, set_to_none: bool = False) -> None:
        MovedOptimizer.step(self)

    def set_optimizer_step(self, step: int) -> None:
        for table in self._tables:
            self._update.store.set_steps(step, table)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        if unknown := params_dict.keys() - {"lr", "eps", "beta1", "beta2", "weight_decay"}:
            raise UnsupportedError(f"a moved table has no hyperparameter {min(unknown)!r}")
        for table in self._tables:
            check_unchanged(table, self._update.updater.settings[table], params_dict)
        if "lr" in params_dict:
            self._update.overrides |= {table: {"lr": params_dict["lr"]} for table in self._tables}
