"""A stock TorchRec trainer, whose sharders the tests replace."""

import contextlib
import importlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

import ebbkv.torch

ROWS, SAMPLES = 400, 12
KEYS = ["history", "user", "item", "tag", "query"]
# `item` feeds both collections, and two pooled tables.
POOLED = {"users": (8, ["user"]), "products": (8, ["item", "tag"]), "tags": (4, ["item"])}
SEQUENCES = {"histories": (8, ["history", "item"]), "queries": (8, ["query"])}
TABLES = [*POOLED, *SEQUENCES]
SHARDING = {"histories": "row_wise", "tags": "table_wise"}
STOCK = object()


def pipeline_type(name):
    """None if this release of TorchRec lacks it."""
    for module in ("train_pipelines", "experimental_pipelines"):
        with contextlib.suppress(ModuleNotFoundError, AttributeError):
            home = importlib.import_module(f"torchrec.distributed.train_pipeline.{module}")
            return getattr(home, name)
    return None


@dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


def batch_at(step):
    """A rank's part of the step's batch, which is the same on any number of ranks."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    random = torch.Generator().manual_seed(step)
    lengths = torch.randint(4, (len(KEYS), SAMPLES), generator=random)
    ids = torch.randint(ROWS, (len(KEYS), SAMPLES, 3), generator=random)
    lengths, ids = lengths[:, rank::world_size], ids[:, rank::world_size]
    values = ids[torch.arange(3) < lengths[..., None]]
    features = torchrec.KeyedJaggedTensor(KEYS, values, lengths=lengths.flatten())
    return Batch(features, (ids[1, :, 0] % 2).float())


@torch.fx.wrap
def summed(sequences):
    rows = sequences.values().tanh()
    samples = torch.arange(len(sequences.lengths())).repeat_interleave(sequences.lengths())
    return rows.new_zeros(len(sequences.lengths()), rows.shape[1]).index_add(0, samples, rows)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        meta, mean = torch.device("meta"), {"products": {"pooling": torchrec.PoolingType.MEAN}}
        self.bags = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(
                    ROWS, dim, name, feature_names=keys, **mean.get(name, {})
                )
                for name, (dim, keys) in POOLED.items()
            ],
            device=meta,
        )
        self.sequences = torchrec.EmbeddingCollection(
            [
                torchrec.EmbeddingConfig(ROWS, dim, name, feature_names=keys)
                for name, (dim, keys) in SEQUENCES.items()
            ],
            device=meta,
        )
        self.head = torch.nn.Linear(52, 1)

    def forward(self, batch):
        bags, sequences = self.bags(batch.features), self.sequences(batch.features)
        columns = [bags[key] for key in ("user", "item@products", "tag", "item@tags")]
        columns += [summed(sequences[key]) for key in ("history", "item", "query")]
        logits = self.head(torch.cat(columns, dim=1)).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


class Trainer:
    """`moved` is the `tables` of our sharders, or STOCK."""

    def __init__(self, moved=STOCK, config=(), sharding=SHARDING):
        torch.manual_seed(0)
        model = Model()
        rowwise = torchrec.optim.RowWiseAdagrad
        apply_optimizer_in_backward(rowwise, model.bags.parameters(), {"lr": 0.05, "eps": 1e-3})
        apply_optimizer_in_backward(torch.optim.SGD, model.sequences.parameters(), {"lr": 0.5})
        if moved is STOCK:
            sharders = get_default_sharders()
        else:
            sharders = ebbkv.torch.sharders(model, moved, config=[{"threads": 1}, *config])
        # Left alone, the planner would copy such small tables, and give them the dense optimizer.
        constraints = {
            name: ParameterConstraints([sharding.get(name, "table_wise")], min_partition=4)
            for name in TABLES
        }
        topology = Topology(dist.get_world_size(), "cpu")
        planner = EmbeddingShardingPlanner(topology, constraints=constraints)
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        self.model = DistributedModelParallel(model, plan=plan, sharders=sharders)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, lambda params: torch.optim.Adam(params, lr=0.01))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, adam])
        self.state = {"model": self.model, "optimizer": self.optimizer}

    @property
    def store(self):
        return ebbkv.torch.store_of(self.model)

    def train(self, steps, after_step=lambda step: None, **options):
        """Returns each step's loss, over all ranks."""
        pipeline = TrainPipelineSparseDist(
            self.model, self.optimizer, torch.device("cpu"), **options
        )
        batches, losses = map(batch_at, steps), []
        for step in steps:
            losses.append(pipeline.progress(batches))
            after_step(step)
        pipeline.detach()
        mean = torch.stack(losses) / dist.get_world_size()
        dist.all_reduce(mean)
        return mean
