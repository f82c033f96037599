"""Hands config files and dicts to the library, which does all the checking."""

import contextlib
import ctypes
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from . import _arguments, _fbgemm
from ._abi import lib
from ._calls import call, returned_text
from ._errors import ConfigError

Layer = _arguments.Path | Mapping[str, Any] | tuple[Any, ...]  # the last: a KVZCHTBEConfig
Config = Layer | Sequence[Layer] | None


def layers(config: Config) -> list[Layer]:
    if config is None:
        return []
    if (
        isinstance(config, Sequence)
        and not isinstance(config, str)
        and not _fbgemm.is_kvzch(config)
    ):
        return list(config)
    return [cast(Layer, config)]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"{value!r} is not a string, number, list or dict")


def _add(config: ctypes.c_void_p, layer: Layer) -> None:
    if isinstance(layer, str | os.PathLike):
        call(lib.ebb_config_load, config, _arguments.path(layer, "config"))
        return
    if _fbgemm.is_kvzch(layer):
        layer = _fbgemm.layer(layer)
    if not isinstance(layer, Mapping):
        raise ConfigError(f"a config is a file's path or a dict, not {layer!r}")
    try:
        text = json.dumps(layer, default=_plain, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"config: {error}") from error
    call(lib.ebb_config_parse, config, text)


@contextlib.contextmanager
def built(sources: list[Layer]) -> Iterator[ctypes.c_void_p]:
    """An ebb_config in which each layer overrides those before it."""
    config = ctypes.c_void_p()
    try:
        call(lib.ebb_config_create, config)
        for layer in sources:
            _add(config, layer)
        yield config
    finally:
        lib.ebb_config_destroy(config)


def describe(sources: list[Layer]) -> dict[str, Any]:
    """Every setting that would be in force."""
    with built(sources) as config:
        settings: dict[str, Any] = json.loads(returned_text(call, lib.ebb_config_describe, config))
    return settings
