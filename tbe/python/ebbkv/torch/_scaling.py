"""Lets a GradScaler work on gradients that are not in any parameter's `.grad`."""

from typing import Any

import torch


class ScaleProbe(torch.Tensor):
    """A gradient of 1, which a scaler unscales in place of ours, so that it holds the factor.

    It also keeps the flag in which the scaler looks for an overflow, since only our step learns of
    an overflow on any rank, and the scale must then back off.
    """

    found_inf: torch.Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            for grad in args[0]:
                grad.found_inf = args[1]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def one(cls, device: torch.device) -> "ScaleProbe":
        """A scaler copies its GPU's flag to the CPU without waiting, so a CPU probe would race."""
        return torch.ones((), dtype=torch.float32, device=device).as_subclass(cls)

    def report_overflow(self) -> None:
        if self.found_inf is not None:
            self.found_inf.fill_(1.0)
