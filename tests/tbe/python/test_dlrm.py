"""The DLRM example against TorchRec's plain tables, on Criteo's log or a generated one."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec

import dlrm as example
from ebbkv.torch import EmbeddingBagCollection, store_of
from support import DATA, on_ranks, resident_bytes

LOG = DATA / "criteo/day_0_sample.tsv"
BATCH = 256


def log_lines():
    return LOG.read_text().splitlines() if LOG.exists() else list(example.generate(8000, 0))


def global_batches(lines):
    return [lines[start : start + BATCH] for start in range(0, len(lines), BATCH)]


def train_short_of_memory(rank):
    world_size = dist.get_world_size()
    trigger = {"FREE_MEM": {"below": "1GiB", "target": "1100MiB"}}
    config = {"eviction": {"check_interval": 4, "triggers": trigger}}
    if rank == world_size - 1:
        config["memory"] = {"limit": f"{resident_bytes() // 2**20 + 600}MiB"}
    model, optimizer = example.build(torch.optim.SGD, config)
    with store_of(model) as store:
        data = example.batches(log_lines()[rank::world_size], BATCH // world_size)
        losses = np.array([part.sum() for part in example.train(model, optimizer, data)])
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
    for line in log_lines():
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
    model, losses = example.Model(collection), []
    optimizer = torch.optim.SGD(model.parameters(), lr=example.LR)
    for whole in global_batches(lines):
        optimizer.zero_grad()
        loss = model(example.parse(whole))[0] / len(whole)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), {
        (key, id): weights[key][n] for key in numbers for id, n in numbers[key].items()
    }


@pytest.mark.parametrize("world_size", [1, 2])
def test_dlrm_matches_torchrec_through_free_mem_rounds(reference, world_size):
    losses, shards, stats = zip(*on_ranks(world_size, train_short_of_memory), strict=True)
    expected_losses, expected_rows = reference
    assert expected_losses[-5:].mean() < expected_losses[0]
    sizes = [len(whole) for whole in global_batches(log_lines())]
    np.testing.assert_allclose(sum(losses) / sizes, expected_losses, atol=1e-5)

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
