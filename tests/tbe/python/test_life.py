"""A model's life: ten days of changes, and its serving copy in FBGEMM and on real data."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)

import ebbkv
import ebbkv.torch
from support import DATA, SPILLING, on_ranks, run

COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
USER = 7


def everywhere(store):
    """By table and id, the row and all its details, from all the store's ranks."""
    own = {
        (table, int(id)): {"row": rows[i].tolist(), **{k: v[i].tolist() for k, v in more.items()}}
        for table in store.tables
        for ids, rows, more in store.items(table, details=True)
        for i, id in enumerate(ids)
    }
    parts = [own] * store.world_size
    if store.world_size > 1:
        dist.all_gather_object(parts, own)
    tables = {table: {} for table in store.tables}
    for part in parts:
        for (table, id), row in part.items():
            tables[table][id] = row
    return tables


def changed(table, **fields):
    return {id: row | {k: how(row[k]) for k, how in fields.items()} for id, row in table.items()}


def live_ten_days(rank, folder):
    path, random = folder / "path", np.random.default_rng(rank)
    tables = {name: {"dim": 4} for name in ("user", "item", "old")}

    def day(expected, ranks=2, morning=None, **options):
        """Checks the rows that the day starts with, and gives those that it ends with."""
        ended = [None]
        if rank < ranks:
            with ebbkv.Store(
                {"threads": 1, "eviction": SPILLING},
                path=path,
                tables=[{"name": name, **table} for name, table in tables.items()],
                comm=ebbkv.torch.Comm() if ranks > 1 else None,
                **options,
            ) as store:
                if morning:
                    morning(store)
                assert everywhere(store) == expected
                for _ in range(3):
                    ids = random.integers(USER + bool(morning), 150, 40 * len(tables))
                    ids[0] = USER + bool(morning)
                    batch = store.forward(ids, np.arange(len(ids) + 1))
                    batch.backward(batch.output + 1)
                    store.step(1000 + store.stats()["step"])
                ended = [everywhere(store)]
        dist.broadcast_object_list(ended)
        return ended[0]

    def convert(*words):
        if rank == 0:
            run(COMMAND, "convert", path, path, *words)
        dist.barrier()

    rows = day({name: {} for name in tables})
    tables["new"] = {"dim": 3}
    rows = day(rows | {"new": {}})

    del tables["old"], rows["old"]
    convert("--table=user", "--table=item", "--table=new")
    rows = day(rows)

    tables["movie"], rows["movie"] = tables.pop("item"), rows.pop("item")
    convert("--rename", "item=movie")
    rows = day(rows)

    tables["movie"]["dtype"] = "fp16"
    convert("--dtype", "movie=fp16")
    rows = day(rows | {"movie": changed(rows["movie"], row=lambda row: np.float16(row).tolist())})

    tables["new"]["optimizer"] = "adam"
    convert("--optimizer", "new=adam")
    rows = day(rows | {"new": changed(rows["new"], state=lambda _: [0] * 6)})

    rows = day(rows, ranks=1)
    assert day(rows) != rows
    rows = day(rows, step=21)

    gone = np.float32(rows["user"].pop(USER)["row"]).tobytes()
    files = "checkpoints/*-step-{}/*/*"
    assert any(gone in file.read_bytes() for file in path.glob(files.format(24)))
    day(rows, morning=lambda s: s.erase("user", [USER] if s.owner([USER]) == rank else []))
    assert not any(gone in file.read_bytes() for file in path.glob(files.format(27)))
    return ebbkv.Store(path=path, readonly=True).checkpoints()


def test_a_model_lives_ten_days_on_two_ranks(tmp_path):
    assert on_ranks(2, live_ten_days, tmp_path) == [[24, 27]] * 2


@pytest.mark.parametrize("dtype", ["int8", "int4", "fp16"])
def test_fbgemms_inference_operator_reads_a_packed_export(tmp_path, dtype):
    random, dims = np.random.default_rng(0), {"narrow": 8, "wide": 64}
    ids = random.integers(2**64, size=500, dtype=np.uint64)
    tables = [{"name": name, "dim": dim} for name, dim in dims.items()]
    with ebbkv.Store(path=tmp_path / "path", tables=tables) as store:
        for name, dim in dims.items():
            store.write(name, ids, random.normal(size=(len(ids), dim)))
    ebbkv.convert(tmp_path / "path", tmp_path / "served", dtype=dtype, optimizer="none")
    run(COMMAND, "export", tmp_path / "served", "--packed", "--out", tmp_path)
    specs = [(n, len(ids), d, SparseType(dtype), EmbeddingLocation.HOST) for n, d in dims.items()]
    bags = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=SparseType.FP32
    )
    bags.initialize_weights()
    for name, (weights, _) in zip(dims, bags.split_embedding_weights(False), strict=True):
        weights.copy_(torch.from_numpy(np.load(tmp_path / f"{name}.rows.npy")))
    places = random.integers(len(ids), size=(len(dims), 300))
    asked = [np.load(tmp_path / f"{n}.ids.npy")[own] for n, own in zip(dims, places, strict=True)]
    with ebbkv.Store(path=tmp_path / "served", readonly=True) as reader:
        for bag, tolerance in ((1, 0), (5, 1e-5)):
            offsets = np.arange(0, places.size + 1, bag)
            theirs = bags(torch.from_numpy(places.ravel()).int(), torch.from_numpy(offsets).int())
            ours = reader.lookup(np.concatenate(asked), offsets).output
            np.testing.assert_allclose(theirs.numpy(), ours, rtol=0, atol=tolerance)


def auc(scores, labels):
    negatives = np.sort(scores[~labels])
    below, up_to = (np.searchsorted(negatives, scores[labels], side) for side in ("left", "right"))
    return (below + up_to).mean() / 2 / len(negatives)


def test_int8_costs_almost_no_auc(tmp_path):
    """A factorization machine learns the first nine tenths of the ratings, and ranks the rest."""
    log, dim = DATA / "movietweetings/ratings.csv", 16
    if not log.exists():
        pytest.skip("no MovieTweetings log: set EBBKV_DATA")
    with log.open() as lines:
        users, items, ratings, _ = np.array(list(csv.reader(lines))[1:], np.int64).T
    labels, cut = ratings >= 8, len(users) * 9 // 10

    def predict(call, part):
        ids = np.concatenate([users[part], items[part]])
        result = call(ids, np.arange(len(ids) + 1))
        user, item = np.hsplit(result.output, 2)
        return result, user[:, 0] + item[:, 0] + (user * item)[:, 1:].sum(axis=1)

    config = {"threads": 1, "optimizer": {"type": "rowwise_adagrad", "lr": 0.05}}
    tables = [{"name": name, "dim": dim} for name in ("user", "item")]
    with ebbkv.Store(config, path=tmp_path / "fp32", tables=tables) as store:
        for start in 3 * list(range(0, cut, 256)):
            batch, logits = predict(store.forward, part := slice(start, min(start + 256, cut)))
            slopes = np.roll(batch.output, dim, axis=1)
            slopes[:, ::dim] = 1
            batch.backward((1 / (1 + np.exp(-logits)) - labels[part])[:, None] * slopes)
            store.step()
    found = {}
    for dtype in ("fp32", "int8", "int4"):
        ebbkv.convert(tmp_path / "fp32", tmp_path / "served", dtype=dtype, optimizer="none")
        with ebbkv.Store(path=tmp_path / "served", readonly=True) as reader:
            found[dtype] = auc(predict(reader.lookup, slice(cut, None))[1], labels[cut:])
    print(found)
    assert found["fp32"] > 0.75 and 0 < abs(found["fp32"] - found["int8"]) < 0.0005
