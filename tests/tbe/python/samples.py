"""The small jobs whose saves are kept in stored/RELEASE, which every later release must open.

    python tests/tbe/python/samples.py FOLDER    writes the samples, with the ebbkv that it imports

Each sample has a NAME.npz beside it, with what the running job held. Never rewrite a stored sample.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import ebbkv
import ebbkv.torch
from support import on_ranks

ROWS, SAMPLES, STEPS = 60, 12, 6
# Some rows are in memory, and some on disk.
CONFIG = {
    "threads": 1,
    "eviction": {"check_interval": 2, "triggers": {"ID_COUNT": {"above": 12, "target": 6}}},
}
TABLES = [
    {"name": "user", "dim": 3, "optimizer": "adam"},
    {"name": "item", "dim": 2, "dtype": "fp16", "eviction": {"admit_after": 2}},
]


def ids_at(step):
    """Two for each sample. They are the same with any release of NumPy or PyTorch."""
    return (torch.arange(2 * SAMPLES).square() * 7 + 11 * step).reshape(SAMPLES, 2) % ROWS


def bags_at(step, keys):
    """This rank's part of the batch."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    ids = torch.stack([ids_at(step + i)[rank::ranks] for i in range(len(keys))])
    lengths = torch.full(ids.shape[:2], 2).flatten()
    return torchrec.KeyedJaggedTensor(keys, ids.flatten(), lengths=lengths)


def of_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def contents(store):
    """Every row of every rank with all its details, in order of id, and the step and the rates."""
    found = {}
    for name, table in store.tables.items():
        own = [{"ids": i, "rows": r, **more} for i, r, more in store.items(name, details=True)]
        chunks = [chunk for chunks in of_all_ranks(own) for chunk in chunks]
        columns = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
        order = columns["ids"].argsort()
        found |= {f"{name}.{key}": column[order] for key, column in columns.items()}
        found |= {f"{name}.lr": table.lr, f"{name}.step": store.stats()["step"]}
    return found


class Job:
    """A subclass sets `model`, `optimizers`, `stores` and `state`, and defines `loss`."""

    def train(self, steps):
        losses = []
        for step in steps:
            self.model.zero_grad()
            loss = self.loss(step)
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
            losses.append(np.mean(of_all_ranks(loss.item())))
        return losses

    def outcome(self):
        """The rows, and the next steps' losses, which depend on every optimizer's state too."""
        found = {key: value for store in self.stores for key, value in contents(store).items()}
        return found | {"next_losses": self.train(range(STEPS, STEPS + 4))}

    def close(self):
        for store in self.stores:
            store.close(checkpoint=False)


class OneStore(Job):
    def __init__(self, path=None, **options):
        store = ebbkv.Store(CONFIG, path=path, tables=TABLES)
        self.model = torch.nn.ModuleDict(
            {
                "users": ebbkv.torch.Embedding(store, "user", **options),
                "items_seen": ebbkv.torch.EmbeddingBag(store, "item", **options),
                "head": torch.nn.Linear(5, 1),
            }
        )
        dense = torch.optim.Adam(self.model.parameters(), lr=0.1)
        sparse = ebbkv.torch.Optimizer(store)
        schedule = torch.optim.lr_scheduler.ExponentialLR(sparse, 1.5)
        self.state = {"model": self.model, "dense": dense, "sparse": sparse, "schedule": schedule}
        self.optimizers, self.stores = [dense, sparse, schedule], [store]

    def loss(self, step):
        ids = ids_at(step) * -0x61C8864680B583EB
        columns = self.model["users"](ids[:, 0]), self.model["items_seen"](ids)
        return (self.model["head"](torch.cat(columns, dim=1)) - 1).square().mean()


class TwoStores(OneStore):
    """The collection opens a store of its own."""

    def __init__(self):
        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(ROWS, 4, "tag")]
        self.model["tags"] = ebbkv.torch.EmbeddingBagCollection(tables, config=CONFIG)
        self.stores.append(self.model["tags"].store)
        self.state["tags"] = ebbkv.torch.Optimizer(self.stores[1])
        self.optimizers.append(self.state["tags"])

    def loss(self, step):
        tags = self.model["tags"](bags_at(step, ["tag"])).values()
        return super().loss(step) + (tags - 1).square().mean()


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        meta = torch.device("meta")
        bags = [torchrec.EmbeddingBagConfig(ROWS, 4, name) for name in ("moved", "stock")]
        self.bags = torchrec.EmbeddingBagCollection(bags, device=meta)
        sequences = [torchrec.EmbeddingConfig(ROWS, 4, "history")]
        self.sequences = torchrec.EmbeddingCollection(sequences, device=meta)
        self.head = torch.nn.Linear(16, 1)

    def forward(self, features):
        bags, history = self.bags(features), self.sequences(features)["history"].values()
        columns = bags["moved"], bags["stock"], history.reshape(-1, 8)
        return (self.head(torch.cat(columns, dim=1)) - 1).square().mean()


class Sharded(Job):
    """Two tables move to a store, and one stays TorchRec's."""

    def __init__(self):
        model = Ranker()
        rowwise = torchrec.optim.RowWiseAdagrad
        apply_optimizer_in_backward(rowwise, model.bags.parameters(), {"lr": 0.1, "eps": 1e-3})
        apply_optimizer_in_backward(torch.optim.SGD, model.sequences.parameters(), {"lr": 0.5})
        sharders = ebbkv.torch.sharders(model, ["moved", "history"], config=CONFIG)
        planner = EmbeddingShardingPlanner(
            Topology(dist.get_world_size(), "cpu"),
            constraints={"stock": ParameterConstraints(["table_wise"])},
        )
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        self.model = DistributedModelParallel(model, plan=plan, sharders=sharders)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, lambda params: torch.optim.Adam(params, lr=0.1))
        optimizer = CombinedOptimizer([self.model.fused_optimizer, adam])
        self.state = {"model": self.model, "optimizer": optimizer}
        self.optimizers, self.stores = [optimizer], [ebbkv.torch.store_of(self.model)]

    def loss(self, step):
        return self.model(bags_at(step, ["moved", "stock", "history"]))


def write_save(kind, folder):
    job = kind()
    job.train(range(STEPS))
    ebbkv.torch.save(job.state, folder)
    outcome = job.outcome()
    job.close()
    return outcome


def write_sharded(rank, folder):
    return write_save(Sharded, folder)


def write_pickled(folder):
    job = OneStore(folder / "rows", expose_parameter=False)
    job.train(range(STEPS))
    torch.save({name: part.state_dict() for name, part in job.state.items()}, folder / "dense.pt")
    job.stores[0].checkpoint()
    outcome = job.outcome()
    job.close()
    return outcome


def write_pushed(folder):
    """Gives what each of its two checkpoints holds. The second lacks some rows of the first."""
    found = {}
    with tempfile.TemporaryDirectory() as path:
        job = OneStore(path)
        [store] = job.stores
        for step in (STEPS // 2, STEPS):
            job.train(range(step - STEPS // 2, step))
            if found:
                store.erase("user", found[STEPS // 2]["user.ids"][:3])
            store.checkpoint()
            ebbkv.push(path, folder)
            found[step] = contents(store)
        job.close()
    return found


def write_all(folder):
    torch.manual_seed(0)
    outcomes = {f"pushed-{step}": rows for step, rows in write_pushed(folder / "pushed").items()}
    outcomes["modules"] = write_save(TwoStores, folder / "modules")
    outcomes["pickled"] = write_pickled(folder / "pickled")
    outcomes["sharders"] = on_ranks(2, write_sharded, folder / "sharders")[0]
    shutil.rmtree(folder / "pickled/rows/scratch")  # git keeps no empty folder
    for name, outcome in outcomes.items():
        np.savez_compressed(folder / f"{name}.npz", **outcome)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
