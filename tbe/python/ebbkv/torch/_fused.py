"""Updates moved tables during the backward pass, with the optimizer that TorchRec would use."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._abi import lib
from .._calls import logger
from .._store import Store
from ._torchrec import refusal
from ._update import Updater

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
    from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

    classes = getattr(weight, "_optimizer_classes", [])
    if len(classes) > 1:
        raise refusal(table, f"it has {len(classes)} optimizers, but can have only one")
    own = dict(weight._optimizer_kwargs[0]) if classes else {}
    if "lr" in own:
        own["learning_rate"] = own.pop("lr")
    if classes:
        try:
            # TorchRec writes its own choice into these arguments, which tables share.
            own.setdefault("optimizer", optimizer_type_to_emb_opt_type(classes[0]))
        except ValueError:
            own["optimizer"] = classes[0].__name__ + " subclass"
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
            logger.warning("table %r: as in FBGEMM, %s ignores %s", table.name, name, option)
    return entry


class BackwardUpdate:
    """Updates each row once at the end of a backward pass, and ends the store's step."""

    def __init__(self, store: Store) -> None:
        self._updater = Updater(store)
        self._updater.tape.fused = weakref.WeakMethod(self._schedule)
        self._updater.tape.patience = None
        # Each table starts at its configured rate even after a resume, as a fused table does.
        self.groups: dict[str, dict[str, Any]] = {
            table["name"]: {"lr": table["optimizer"]["lr"]} for table in store.config["tables"]
        }
        # Autograd keeps the callback alive during the pass, and drops it if the pass fails.
        self._queued: weakref.ref[Callable[[], None]] | None = None

    def _schedule(self) -> None:
        if self._queued and self._queued():
            return
        self._updater.tape.discard_grads()  # of a pass that failed

        def finish() -> None:
            self._queued = None
            self._update()

        self._queued = weakref.ref(finish)
        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def _update(self) -> None:
        updater, tape = self._updater, self._updater.tape
        with tape.handle.failing_together(lib.ebb_all_reduce, None, 1):
            updater.send_learning_rates(self.groups.items())
            updater.checked_grads()
        batches, dropped, _ = updater.agree()
        try:
            updater.apply(batches, 1.0)
        finally:
            tape.release([batch for batch in dropped + batches if batch.open])
            tape.step_ended()
        if batches:
            updater.store.step()
