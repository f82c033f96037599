"""int8 and int4 rows, against FBGEMM's quantizer, and tables that have no optimizer."""

import fbgemm_gpu  # noqa: F401
import numpy as np
import pytest
import torch

import ebbkv
from support import SPILLING

IDS = np.arange(300)


def table(dtype, dim, **more):
    return {"name": "t", "dim": dim, "dtype": dtype, "optimizer": "none", **more}


def awkward_rows(dim):
    random = np.random.default_rng(dim)
    rows = random.normal(size=(len(IDS), dim)) * 10.0 ** random.uniform(-9, 3, (len(IDS), 1))
    rows[0], rows[1], rows[2] = 0, 0.1, 1000.3 + rows[2] % 0.01  # the bias rounds past the maximum
    rows[3, :2] = -65504, 65504
    return rows.astype(np.float32)


@pytest.mark.parametrize("dim", [4, 44, 64])
@pytest.mark.parametrize("bits", [8, 4])
def test_rows_have_the_values_of_fbgemms_quantizer_in_every_tier(bits, dim, tmp_path):
    rows = awkward_rows(dim)
    packed = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(rows), bits)
    codes, ends = packed.numpy()[:, :-4], packed.numpy()[:, -4:].copy().view(np.float16)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(IDS), dim)
    expected = codes * ends[:, :1].astype(np.float32) + ends[:, 1:].astype(np.float32)
    offsets = np.arange(0, len(IDS) + 1, 3)
    with ebbkv.Store(tables=[table("fp32", dim)]) as wide:
        wide.write("t", IDS, expected)
        pooled = wide.lookup(IDS, offsets).output

    def check(store):
        assert store.tables["t"].dtype == f"int{bits}"
        np.testing.assert_array_equal(store.read("t", IDS)[0], expected)
        np.testing.assert_array_equal(store.lookup(IDS, offsets).output, pooled)

    tables = [table(f"int{bits}", dim)]
    with ebbkv.Store({"eviction": SPILLING}, path=tmp_path, tables=tables) as store:
        store.write("t", IDS, rows)
        check(store)
        store.step()
        store.evict()
        assert store.stats()["tables"]["t"]["spilled"] > 0
        check(store)
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        check(reader)
        check(reader)  # from its cache


def test_a_served_int8_row_of_dim_64_takes_at_most_120_bytes(tmp_path):
    ids = np.arange(20_000)
    with ebbkv.Store(path=tmp_path, tables=[table("int8", 64)]) as store:
        store.write("t", ids, np.ones((len(ids), 64)))
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        reader.lookup(ids, [0, len(ids)])
        stats = reader.stats()["tables"]["t"]
    assert 68 * len(ids) < stats["row_bytes"] <= 120 * stats["rows_in_memory"]


def test_a_value_beyond_fp16_is_refused_and_changes_nothing():
    with ebbkv.Store(tables=[table("int8", 2)]) as store:
        with pytest.raises(ebbkv.Error, match=r"values\[3\] is -65505, but int8 rows hold only"):
            store.write("t", [1, 2], [[1, 2], [3, -65505]])
        assert not store.read("t", [1, 2])[1].any()


def test_quantized_rows_need_no_optimizer():
    with pytest.raises(ebbkv.Error, match=r"int4 rows cannot be trained.*`optimizer: none`"):
        ebbkv.Store(tables=[{"name": "t", "dim": 2, "dtype": "int4"}])


def test_a_table_with_no_optimizer_refuses_backward_and_the_others_train():
    tables = [table("fp32", 2), {"name": "u", "dim": 2, "optimizer": "sgd"}]
    with ebbkv.Store(tables=tables) as store:
        assert store.tables["t"].state_dim == 0
        batch = store.forward([1, 1], [0, 1, 2])
        with pytest.raises(ebbkv.Error, match='table "t" has `optimizer: none`'):
            batch.backward(np.ones((1, 4), np.float32))
        np.testing.assert_array_equal(store.lookup([1, 1], [0, 1, 2]).output, batch.output)
        store.forward([1], [0, 1], features=["u"]).backward(np.ones((1, 2), np.float32))
        np.testing.assert_allclose(store.read("u", [1])[0], batch.output[:, 2:] - 0.01, 1e-6)
