"""Pairs our tables with PyTorch's. Row i of theirs is our id `scattered(i)`."""

import numpy as np
import torch

ROWS = 300


def scattered(indices):
    return indices * -0x61C8864680B583EB


def copy_rows(store, table, weight):
    """Gives this rank its share of the rows in `weight`."""
    ids = scattered(torch.arange(len(weight))).numpy()
    mine = store.owner(ids) == store.rank
    store.write(table, ids[mine], weight.detach().numpy()[mine])


def assert_rows_match(store, table, weight):
    ids = scattered(torch.arange(len(weight))).numpy()
    mine = store.owner(ids) == store.rank
    rows, found = store.read(table, ids[mine])
    assert found.all() and len(found) > 0
    assert_close(torch.from_numpy(rows), weight.detach()[mine])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def random_bags(samples, rows=ROWS):
    """Indices, and offsets with the last entry. Some bags are empty."""
    lengths = torch.randint(5, (samples,))
    offsets = torch.cat((torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)))
    return torch.randint(rows, (int(offsets[-1]),)), offsets


def paired_bags(store, feature, sparse=False):
    """Our bag and PyTorch's, with equal rows."""
    import ebbkv.torch

    info = store.features[feature]
    theirs = torch.nn.EmbeddingBag(
        ROWS, info.dim, mode=info.pooling, sparse=sparse, include_last_offset=True
    )
    torch.nn.init.uniform_(theirs.weight, -0.5, 0.5)
    copy_rows(store, info.table, theirs.weight)
    return ebbkv.torch.EmbeddingBag(store, feature, include_last_offset=True), theirs


def contents(store):
    """For each table, this rank's ids, rows and details, in order of id."""
    found = []
    for name in store.tables:
        chunks = [{"ids": i, "rows": r, **more} for i, r, more in store.items(name, details=True)]
        columns = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
        # A time is in whole seconds from its store's own start.
        del columns["last_times"]
        found.append({key: column[columns["ids"].argsort()] for key, column in columns.items()})
    return found
