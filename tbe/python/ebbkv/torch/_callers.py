"""Who is using a stand-in for rows. PyTorch passes no such context to a tensor."""

import sys
import traceback
from types import FrameType

import torch

_PLUMBING = (f"{__package__}.", "torch._tensor", "torch.overrides")


def called_from(*modules: str) -> bool:
    """Whether the nearest caller outside this package is in one of `modules`, or under one."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (name := frame.f_globals.get("__name__", "")).startswith(_PLUMBING):
        frame = frame.f_back
    return bool(name.startswith(modules))


def called_under(*modules: str) -> bool:
    """As `called_from`, for any caller."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame, _ in frames)


def in_dense_optimizer() -> bool:
    """Whether the innermost running optimizer is one that knows nothing of rows."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            return not frame.f_globals["__name__"].startswith(_PLUMBING)
        frame = frame.f_back
    return False
