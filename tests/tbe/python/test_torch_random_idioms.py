"""Seeded sequences of training idioms, on a model of our modules and on one of PyTorch's."""

import copy
import io
import os
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ebbkv.torch
from support import SPILLING
from torch_support import ROWS, assert_close, assert_rows_match, copy_rows, scattered

SEEDS = 200 if os.environ.get("EBBKV_LONG_TESTS") == "1" else 8
DIM, PADDING, ADAGRAD = 4, 0, {"lr": 0.05, "eps": 1e-2}


class Model(torch.nn.Module):
    def __init__(self, rows, bags, to_ids):
        super().__init__()
        self.tables, self.to_ids = torch.nn.ModuleDict({"rows": rows, "bags": bags}), to_ids
        self.head = torch.nn.Linear(DIM, 1)

    def forward(self, indices, one):
        ids = self.to_ids(indices)
        pooled = self.tables.rows(ids).sum(1) + self.tables.bags(ids)
        return (self.head(pooled * one) - 1).square().mean()


class Side:
    """A model with its optimizers. Each idiom takes a Random, and draws alike on both sides."""

    def __init__(self, model, sparse):
        self.model, self.sparse = model, sparse
        self.dense = torch.optim.Adam(model.head.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64)
        self.scaling = self.has_gradients = self.has_saved = False
        self.state = {"model": model, "dense": self.dense, "sparse": sparse}
        self.seen, self.kept = [], None

    def any_module(self, draw):
        tables = self.model.tables
        return draw.choice([self.model, tables, tables.rows, tables.bags])

    def freeze(self, draw):
        self.any_module(draw).requires_grad_(False)
        self.model.head.requires_grad_(True)

    def unfreeze(self, draw):
        self.any_module(draw).requires_grad_(True)

    def evaluate(self, draw):
        self.any_module(draw).train(draw.random() < 0.5)

    def zero_grad(self, draw):
        draw.choice([self.any_module(draw), self.sparse]).zero_grad(draw.random() < 0.5)

    def accumulate(self, draw, reentrant=None):
        indices = torch.tensor([[draw.randrange(ROWS) * draw.randrange(2) for _ in range(3)]] * 2)
        indices[1] = (indices[1] * 7) % 20
        inputs = indices, torch.ones((), requires_grad=True)
        if reentrant is None:
            loss = self.model(*inputs)
        else:
            loss = checkpoint(self.model, *inputs, use_reentrant=reentrant)
        self.seen.append(loss.detach())
        (self.scaler.scale(loss) if self.scaling else loss).backward()
        self.has_gradients = True

    def recompute(self, draw):
        self.accumulate(draw, reentrant=draw.random() < 0.5)

    def scale(self, _):
        if not self.has_gradients:
            self.scaling = not self.scaling

    def clip(self, draw):
        if self.has_gradients:
            for optimizer in self.stepping() if self.scaling else ():
                self.scaler.unscale_(optimizer)
            parameters, limit = self.any_module(draw).parameters(), draw.choice([0.1, 1, 100])
            self.seen.append(torch.nn.utils.clip_grad_norm_(parameters, limit))
            self.step(draw)

    def stepping(self):
        """A scaler refuses an optimizer that has no gradient."""
        return [
            optimizer
            for optimizer in (self.dense, self.sparse)
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
        ]

    def step(self, draw):
        if self.has_gradients:
            for optimizer in self.stepping():
                self.scaler.step(optimizer) if self.scaling else optimizer.step()
            if self.scaling:
                self.scaler.update(draw.choice([16.0, 1024.0]))
        self.model.zero_grad()
        self.has_gradients = False

    def schedule(self, draw):
        for group in self.sparse.param_groups:
            group["lr"] = draw.uniform(0.01, 0.1)

    def save(self, _):
        self.write()
        self.has_saved = True

    def load(self, _):
        if self.has_saved:
            self.model.zero_grad()
            self.has_gradients = False
            self.read()

    def keep(self, draw):
        """The rows' optimizer state goes with the model here, and with the optimizer in PyTorch."""
        state = {name: part.state_dict() for name, part in self.state.items()}
        if draw.random() < 0.5:
            self.kept = copy.deepcopy(state)
        else:
            torch.save(state, file := io.BytesIO())
            self.kept = torch.load(io.BytesIO(file.getvalue()))

    def go_back(self, _):
        for name, part in self.state.items() if self.kept else ():
            part.load_state_dict(copy.deepcopy(self.kept[name]))


class Ours(Side):
    def __init__(self, store, folder):
        rows = ebbkv.torch.Embedding(store, "rows", padding_idx=PADDING)
        bags = ebbkv.torch.EmbeddingBag(store, "bags", padding_idx=PADDING)
        super().__init__(Model(rows, bags, scattered), ebbkv.torch.Optimizer(store))
        self.folder = folder

    def write(self):
        ebbkv.torch.save(self.state, self.folder)

    def read(self):
        ebbkv.torch.load(self.state, self.folder)


class Theirs(Side):
    def __init__(self):
        rows = torch.nn.Embedding(ROWS, DIM, PADDING)
        bags = torch.nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=PADDING)
        groups = [{"params": [module.weight]} for module in (rows, bags)]
        super().__init__(Model(rows, bags, torch.clone), torch.optim.Adagrad(groups, **ADAGRAD))

    def write(self):
        self.saved = copy.deepcopy({name: part.state_dict() for name, part in self.state.items()})

    def read(self):
        for name, part in self.state.items():
            part.load_state_dict(copy.deepcopy(self.saved[name]))


IDIOMS = {
    **{"accumulate": 8, "recompute": 4, "step": 4, "clip": 3, "zero_grad": 2, "scale": 4},
    **{"freeze": 2, "unfreeze": 3, "evaluate": 2, "schedule": 1, "save": 1, "load": 1},
    **{"keep": 1, "go_back": 1},
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_rows_agree_after_any_sequence_of_idioms(open_store, tmp_path, seed):
    torch.manual_seed(seed)
    tables = (
        {"name": "rows", "dim": DIM, "pooling": "none"},
        {"name": "bags", "dim": DIM, "pooling": "mean"},
    )
    store = open_store(*tables, optimizer={"type": "adagrad", **ADAGRAD}, eviction=SPILLING)
    ours, theirs = Ours(store, tmp_path), Theirs()
    ours.model.head.load_state_dict(theirs.model.head.state_dict())
    for name in store.tables:
        copy_rows(store, name, theirs.model.tables[name].weight)
    sequence = random.Random(seed).choices(list(IDIOMS), list(IDIOMS.values()), k=120)
    for place, idiom in enumerate(sequence):
        for side in (ours, theirs):
            getattr(side, idiom)(random.Random(1000 * seed + place))
        torch.testing.assert_close(ours.seen[-1:], theirs.seen[-1:], rtol=1e-5, atol=1e-5)
        for name in store.tables:
            assert_rows_match(store, name, theirs.model.tables[name].weight)
    assert_close(ours.model.head.weight, theirs.model.head.weight)
    assert store.stats()["eviction"]["rounds"] > 0
