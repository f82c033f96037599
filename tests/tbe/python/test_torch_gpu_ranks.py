"""Two ranks whose rows go from GPU to GPU through the trainer's NCCL group."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ebbkv
from ebbkv.torch import Comm, Optimizer, clip_grad_norm_
from gpu_support import (
    EMULATED,
    assert_passes_reuse_their_prefetches,
    join_nccl_group,
    needs_gpu,
    on_new_stream,
    record_inputs,
)
from support import SGD, SPILLING, on_ranks
from torch_support import (
    ROWS,
    assert_close,
    assert_rows_match,
    copy_rows,
    paired_bags,
    random_bags,
    scattered,
)

pytestmark = needs_gpu
SMALL = {"threads": 1, "timeout": "60s", "memory": {"device": "8KiB"}, "eviction": SPILLING}


@pytest.fixture(autouse=True)
def spawned_ranks(monkeypatch):
    """Importing TorchRec starts CUDA, which a fork cannot use. The emulation can save the time."""
    if not EMULATED or os.environ.get("EBBKV_LONG_TESTS") == "1":
        monkeypatch.setattr("support.rank_context", lambda: multiprocessing.get_context("spawn"))


def spy_on_exchanges():
    return mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single)


def train_modules(rank):
    group, gpu, device = join_nccl_group(rank)
    assert not Comm().moves_device_memory
    torch.manual_seed(0)
    config = SMALL | {"device": gpu, "optimizer": SGD}
    with ebbkv.Store(config, tables=[{"name": "t", "dim": 5}], comm=Comm(group)) as store:
        ours, theirs = paired_bags(store, "t")
        optimizer, reference = Optimizer(store), torch.optim.SGD(theirs.parameters(), lr=0.1)
        with spy_on_exchanges() as exchanges, on_new_stream():
            for step in range(6):
                batches = [random_bags(0 if step == r else 20 + r) for r in range(2)]
                indices, offsets = (each.to(device) for each in batches[rank])
                ours(scattered(indices), offsets).square().sum().backward()
                dist.all_reduce(torch.ones(4, device=device), group=group)  # as for a dense model
                reference.zero_grad()
                sum(theirs(*bags).square().sum() / 2 for bags in batches if len(bags[0])).backward()
                norm = clip_grad_norm_([], 1, optimizer=optimizer)
                assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1))
                optimizer.step()
                reference.step()
        # Ids, rows, and gradients for the norm and for the update.
        assert [call.args[-1] for call in exchanges.call_args_list] == [group] * 4 * 6
        assert_rows_match(store, "t", theirs.weight)
        assert store.stats()["eviction"]["history"]


def test_modules_match_one_process():
    on_ranks(2, train_modules)


def train_sharded(rank):
    import torchrec
    from torchrec.distributed import DistributedModelParallel, ShardingEnv

    from ebbkv.torch import _sharders

    group, gpu, device = join_nccl_group(rank)
    if EMULATED:
        _sharders.device_layer = lambda device: {"device": gpu}
    torch.manual_seed(0)
    table = torchrec.EmbeddingBagConfig(ROWS, 8, "t", feature_names=["f"])
    bags = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
    model = torch.nn.Sequential(bags)
    sharders = ebbkv.torch.sharders(model, config=SMALL | {"optimizer": SGD})
    model = DistributedModelParallel(
        model, ShardingEnv.from_process_group(group), device, sharders=sharders
    )
    theirs = torch.nn.EmbeddingBag(ROWS, 8, mode="sum", include_last_offset=True)
    store, reference = ebbkv.torch.store_of(model), torch.optim.SGD(theirs.parameters(), lr=0.1)
    copy_rows(store, "t", theirs.weight)
    with spy_on_exchanges() as exchanges:
        for _ in range(4):
            batches = [random_bags(12) for _ in range(2)]
            indices, offsets = batches[rank]
            features = torchrec.KeyedJaggedTensor(["f"], scattered(indices), offsets=offsets)
            model(features.to(device)).values().square().sum().backward()
            reference.zero_grad()
            sum(theirs(*each).square().sum() / 2 for each in batches).backward()
            reference.step()
    assert [call.args[-1] for call in exchanges.call_args_list] == [group] * 3 * 4
    assert_rows_match(store, "t", theirs.weight)
    in_a_pipelines_order(model.module[0], store, theirs, reference, rank, device)
    store.close()
    serve_a_collection(table, theirs, Comm(group), gpu, device)


def serve_a_collection(table, theirs, comm, gpu, device):
    collection = ebbkv.torch.EmbeddingBagCollection(
        [table], is_weighted=True, config=SMALL | {"device": gpu}, comm=comm
    )
    with collection.store, torch.no_grad():
        copy_rows(collection.store, "t", theirs.weight)
        calls = record_inputs(collection.store)
        features = with_another_key(bags := random_bags(12), device)
        collection.prefetch(features)
        expected = theirs(*bags, features["f"].weights().cpu())
        assert_close(collection(features).values().cpu(), expected)
        assert_passes_reuse_their_prefetches(calls, 1)


def with_another_key(bags, device):
    """The collection must pick its own key out, and so make arrays of its own."""
    import torchrec

    ids, lengths = scattered(bags[0]).repeat(2), bags[1].diff().repeat(2)
    return torchrec.KeyedJaggedTensor(["e", "f"], ids, torch.linspace(0, 1, len(ids)), lengths).to(
        device
    )


def in_a_pipelines_order(sharded, store, theirs, reference, rank, device):
    calls = record_inputs(store)

    def distributed():
        batches, context = [random_bags(12) for _ in range(2)], sharded.create_context()
        waiting = sharded.input_dist(context, with_another_key(batches[rank], device))
        return batches, context, waiting.wait().wait()

    coming = distributed()
    for step in range(4):
        (batches, *arguments), coming = coming, step < 3 and distributed()
        sharded.compute_and_output_dist(*arguments).values().square().sum().backward()
        reference.zero_grad()
        sum(theirs(*each).square().sum() / 2 for each in batches).backward()
        reference.step()
    assert_passes_reuse_their_prefetches(calls, 4)
    assert_rows_match(store, "t", theirs.weight)


def test_the_sharders_use_the_trainers_group():
    pytest.importorskip("torchrec")
    on_ranks(2, train_sharded)
