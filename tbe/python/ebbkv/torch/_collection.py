"""Stand-ins for TorchRec's two collections. TorchRec is imported only on use."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _arguments, _config
from .._comm import Communicator
from .._errors import ConfigError
from .._store import Store
from . import _policies, _torchrec
from ._comm import Comm
from ._entry import Source
from ._jagged import JaggedLookup, keyed_jagged
from ._key_order import KeyOrder, check_given
from ._module import StoreModule


def device_layer(device: torch.device | str | int | None) -> dict[str, str]:
    if device is None:
        return {}
    place = torch.device(device)
    if place.type == "cpu":
        return {"device": "cpu"}
    if place.type != "cuda":
        raise ConfigError(
            f"device must be cpu or cuda, not {place}. The collection allocates no table in "
            "advance and shards itself. For DistributedModelParallel, keep TorchRec's collection "
            "and use ebbkv.torch.sharders"
        )
    return {"device": f"cuda:{torch.cuda.current_device() if place.index is None else place.index}"}


class _Collection(StoreModule):
    _POOLED: bool
    _order: KeyOrder | None = None

    def __init__(
        self,
        tables: Sequence[Any],
        is_weighted: bool,
        device: torch.device | str | int | None,
        config: _config.Config,
        comm: Communicator | None,
        expose_parameter: bool,
        **opening: Any,
    ) -> None:
        configs = list(tables)
        _torchrec.check_tables(configs, self._POOLED)
        inputs = _torchrec.inputs(configs)
        entries = [_torchrec.table_entry(table, table.name, inputs) for table in configs]
        if comm is None and dist.is_initialized() and dist.get_world_size() > 1:
            comm = Comm()
        given = [*_config.layers(config), device_layer(device)]
        layers = _policies.layers(configs, entries, given, getattr(comm, "world_size", 1))
        store = Store(layers, comm=comm, **opening)
        lookup = JaggedLookup(store, inputs, self._POOLED, is_weighted)
        super().__init__(store, lookup.selection.names, expose_parameter)
        self._configs = configs
        self._lookup = lookup

    def _embed_by_feature(self, features: Any, touch: bool) -> list[torch.Tensor]:
        return [
            self._embed(lambda bags=bags: bags, touch)  # type: ignore[misc]
            for bags in self._lookup.bags_by_feature(features)
        ]

    def _source(self) -> Source:
        holder = "embedding_bags" if self._POOLED else "embeddings"
        keys = {table.name: f"{holder}.{table.name}.weight" for table in self._configs}
        means = self._lookup.weighted_means
        return Source(self.store, keys, self._owner.parameter, self._order, means)

    def _embed_together(self, features: Any, scores: Any, touch: bool) -> torch.Tensor:
        lookup = self._lookup
        return self._embed(
            lambda: lookup.bags(features, scores), touch, lambda: lookup.given(features, scores)
        )

    def prefetch(self, features: Any, *, scores: torch.Tensor | None = None) -> None:
        """Starts the disk reads of a future batch. Call it before the previous batch's forward."""
        lookup, features = self._lookup, keyed_jagged(features)
        # A feature processor may have yet to add the weights.
        if self._tape.on_gpu and not lookup.lacks_weights(features):
            self._prefetch(lookup.bags(features, scores), lookup.given(features, scores))
        else:
            self._prefetch(lookup.ids_only(features), None)


class EmbeddingBagCollection(_Collection):
    """Takes a KeyedJaggedTensor of raw ids and gives a KeyedTensor, as TorchRec's does.

    Args:
        tables: TorchRec's EmbeddingBagConfigs.
        is_weighted: whether the input's weights multiply the rows.
        device: cpu or cuda; by default the config's.
        config: as for `Store`. It overrides what `tables` say about initializers and eviction.
        path, step, readonly: as for `Store`.
        comm: by default a `Comm` over all ranks, if torch.distributed is initialized.
        expose_parameter: as for `Embedding`.
        key_order: the output's keys, in the order in which a loaded model was trained.

    Attributes:
        store: the store that it opened. Give it to the Optimizer, and close it at the end.
    """

    _POOLED = True

    def __init__(
        self,
        tables: Sequence[Any],
        is_weighted: bool = False,
        device: torch.device | str | int | None = None,
        *,
        config: _config.Config = None,
        path: _arguments.Path | None = None,
        comm: Communicator | None = None,
        step: int | None = None,
        readonly: bool = False,
        expose_parameter: bool = True,
        key_order: Sequence[str] | None = None,
    ) -> None:
        opening = {"path": path, "step": step, "readonly": readonly}
        super().__init__(tables, is_weighted, device, config, comm, expose_parameter, **opening)
        keys = self._selection.names
        try:
            check_given(key_order, {"": keys})
            self._order: KeyOrder = KeyOrder(keys, len(self._configs), key_order, is_sharded=False)
        except ConfigError:
            self.store.close(checkpoint=False)
            raise

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._lookup.is_weighted

    def forward(
        self, features: Any, *, scores: torch.Tensor | None = None, touch: bool = True
    ) -> Any:
        """Matches the input's keys by name. `scores` is shaped like its values."""
        lookup, features = self._lookup, keyed_jagged(features)
        if self._uses_operator() and not lookup.is_laid_out(features):
            pooled = lookup.joined(self._embed_by_feature(features, touch), features)
        else:
            pooled = lookup.whole_batch(self._embed_together(features, scores, touch), features)
        return self._order.output(lookup.dims, pooled)


class EmbeddingCollection(_Collection):
    """Takes a KeyedJaggedTensor of raw ids and gives a dict of JaggedTensors, as TorchRec's does.

    Args:
        tables: TorchRec's EmbeddingConfigs, with one embedding_dim.
        need_indices: whether each result has its ids as its weights.

    The other arguments, and `store`, are as for `EmbeddingBagCollection`.
    """

    _POOLED = False

    def __init__(
        self,
        tables: Sequence[Any],
        device: torch.device | str | int | None = None,
        need_indices: bool = False,
        *,
        config: _config.Config = None,
        path: _arguments.Path | None = None,
        comm: Communicator | None = None,
        step: int | None = None,
        readonly: bool = False,
        expose_parameter: bool = True,
    ) -> None:
        opening = {"path": path, "step": step, "readonly": readonly}
        super().__init__(tables, False, device, config, comm, expose_parameter, **opening)
        self._need_indices = need_indices

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._lookup.dims[0]

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_names_by_table(self) -> list[list[str]]:
        inputs = self._lookup.inputs
        return [[s.feature for s in inputs if s.table == table.name] for table in self._configs]

    def forward(
        self, features: Any, *, scores: torch.Tensor | None = None, touch: bool = True
    ) -> dict[str, Any]:
        """Matches the input's keys by name. `scores` is shaped like its values."""
        lookup, features = self._lookup, keyed_jagged(features)
        parts: Sequence[torch.Tensor]
        if self._uses_operator():
            parts = self._embed_by_feature(features, touch)
        else:
            parts = lookup.split(self._embed_together(features, scores, touch), features)
        results = lookup.sequences(parts, features, self._need_indices)
        return dict(zip(self._selection.names, results, strict=True))
