"""A PyTorch trainer on two ranks, under a memory limit, with no eviction settings."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import ebbkv
from ebbkv.torch import Comm, EmbeddingBag, Optimizer
from support import on_ranks, resident_bytes

STEPS, BATCH, DIM, WARM_ROWS = 5000, 128, 128, 800_000


def high_water():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def warm_start(store):
    for first in range(0, WARM_ROWS, 10_000):
        ids = np.arange(first, first + 10_000)
        rows = np.random.default_rng(first).random((len(ids), DIM), np.float32) / 10
        own = store.owner(ids) == store.rank
        store.write("t", ids[own], rows[own])


def digest(store):
    """`items` gives rows in the order of their hashes, whatever their tier."""
    of_ids, of_rows = hashlib.sha256(), hashlib.sha256()
    for ids, rows in store.items("t"):
        of_ids.update(ids.tobytes())
        of_rows.update(rows.tobytes())
    return of_ids.hexdigest(), of_rows.hexdigest()


class Activations(torch.autograd.Function):
    """Holds memory from the forward pass to the backward, and changes no value."""

    @staticmethod
    def forward(context, values, size):
        held = np.empty(size, np.uint8)
        held[::4096] = 1
        context.save_for_backward(torch.from_numpy(held))
        return values.clone()

    @staticmethod
    def backward(_context, gradient):
        return gradient, None


def train(rank, is_limited):
    torch.manual_seed(0)
    limit = resident_bytes() * 9 // 4
    config = {"threads": 1, "memory": {"limit": f"{limit}B" if is_limited else "auto"}}
    with ebbkv.Store(config, tables=[{"name": "t", "dim": DIM}], comm=Comm()) as store:
        warm_start(store)
        bag, head = EmbeddingBag(store, "t"), torch.nn.Linear(DIM, 1)
        optimizers = Optimizer(store), torch.optim.SGD(head.parameters(), lr=0.01)
        random, offsets, losses = np.random.default_rng(rank), torch.arange(BATCH) * 2, []
        for step in range(1, STEPS + 1):
            new = WARM_ROWS + (2 * step + rank) * BATCH + np.arange(BATCH)
            ids = np.stack([new, random.zipf(1.1, BATCH) % WARM_ROWS], 1).ravel()
            pooled = bag(torch.from_numpy(ids), offsets)
            hidden = Activations.apply(pooled, limit // 4 if is_limited else 1)
            loss = (head(hidden.tanh()) - 1).square().mean()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            if step == 100:
                early = store.stats()["eviction"]["emergencies"]
        stats, peak = store.stats(), high_water()
        late = stats["eviction"]["emergencies"] - early
        print(
            f"rank {rank}: peak {peak / limit:.3f} of {limit >> 20} MiB, "
            f"{stats['eviction']['rounds']} rounds, {early} emergencies and {late} after step 100",
            flush=True,
        )
        return peak / limit, late, stats["tables"]["t"]["spilled"], (losses, digest(store))


@pytest.mark.skipif(os.environ.get("EBBKV_LONG_TESTS") != "1", reason="EBBKV_LONG_TESTS is not 1")
def test_a_trainer_with_activations_and_a_warm_start_can_be_left_alone():
    limited, unlimited = on_ranks(2, train, True), on_ranks(2, train, False)
    for (peak, late, spilled, bits), (_, _, none, same) in zip(limited, unlimited, strict=True):
        assert peak <= 1
        assert late == 0
        assert none == 0 < STEPS * BATCH < spilled
        assert bits == same
