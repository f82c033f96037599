"""TorchRec's DLRM class on Criteo's log, with our collection and with TorchRec's own."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch.nn.parallel import DistributedDataParallel

import dlrm as example
from ebbkv.torch import EmbeddingBagCollection, Optimizer
from support import DATA, SGD, on_ranks, resident_bytes

LOG = DATA / "criteo/day_0_sample.tsv"
BATCH = 256

pytestmark = pytest.mark.skipif(not LOG.exists(), reason="no Criteo log: set EBBKV_DATA")


def train(model, optimizers, lines, rank=0, world_size=1):
    """Returns this rank's part of each global batch's mean loss."""
    losses = []
    for start in range(0, len(lines), BATCH):
        whole = lines[start : start + BATCH]
        loss = example.summed_loss(model, example.parse(whole[rank::world_size])) / len(whole)
        (loss * world_size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return np.array(losses)


def train_short_of_memory(rank):
    world_size = dist.get_world_size()
    trigger = {"FREE_MEM": {"below": "1GiB", "target": "1100MiB"}}
    config = {"optimizer": SGD, "eviction": {"check_interval": 4, "triggers": trigger}}
    if rank == world_size - 1:
        config["memory"] = {"limit": f"{resident_bytes() // 2**20 + 600}MiB"}
    collection = EmbeddingBagCollection(example.tables(), config=config)
    with collection.store as store:
        model = DistributedDataParallel(example.dlrm(collection))
        optimizers = torch.optim.SGD(model.parameters(), lr=0.1), Optimizer(store)
        losses = train(model, optimizers, LOG.read_text().splitlines(), rank, world_size)
        rows = {
            (key, id): row
            for key in example.KEYS
            for chunk in store.items(key)
            for id, row in zip(chunk[0].tolist(), chunk[1], strict=True)
        }
        return losses, rows, store.stats()


@pytest.fixture(scope="module")
def reference():
    """TorchRec's own collection, over ids numbered from 0, starting from our new rows."""
    numbers, lines = collections.defaultdict(dict), []
    for line in LOG.read_text().splitlines():
        cells = line.split("\t")
        ids = [
            cell and f"{numbers[key].setdefault(int(cell, 16), len(numbers[key])):x}"
            for key, cell in zip(example.KEYS, cells[14:], strict=True)
        ]
        lines.append("\t".join(cells[:14] + ids))
    tables = [dataclasses.replace(t, num_embeddings=len(numbers[t.name])) for t in example.tables()]
    collection = torchrec.EmbeddingBagCollection(tables)
    weights = {key: bag.weight.detach().numpy() for key, bag in collection.embedding_bags.items()}
    with EmbeddingBagCollection(example.tables()).store as store:
        for key, ids in numbers.items():
            weights[key][:] = store.forward(list(ids), range(len(ids) + 1), features=[key]).output
    model = example.dlrm(collection)
    losses = train(model, [torch.optim.SGD(model.parameters(), lr=0.1)], lines)
    return losses, {(key, id): weights[key][n] for key in numbers for id, n in numbers[key].items()}


@pytest.mark.parametrize("world_size", [1, 2])
def test_dlrm_matches_torchrec_through_free_mem_rounds(reference, world_size):
    losses, shards, stats = zip(*on_ranks(world_size, train_short_of_memory), strict=True)
    expected_losses, expected_rows = reference
    assert expected_losses[-5:].mean() < expected_losses[0] / 2
    np.testing.assert_allclose(sum(losses), expected_losses, atol=1e-5)

    rows = collections.ChainMap(*shards)
    assert sum(map(len, shards)) == len(expected_rows)
    found = np.array([rows[key] for key in expected_rows])
    np.testing.assert_allclose(found, np.array(list(expected_rows.values())), atol=1e-5)

    rounds = [
        [(r["triggers"], r["start_step"], r["end_step"]) for r in each["eviction"]["history"]]
        for each in stats
    ]
    assert len(rounds[0]) >= 2 and rounds[0] == rounds[-1]
    assert all("FREE_MEM" in triggers for triggers, _, _ in rounds[0])
    assert sum(table["disk_reads"] for table in stats[-1]["tables"].values()) > 0
