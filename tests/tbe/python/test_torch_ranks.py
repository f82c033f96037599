"""Several processes over Gloo, against one process that sees all their data."""

import copy
import datetime
import gc
import io
import math
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ebbkv
from ebbkv.torch import Comm, Embedding, EmbeddingBag, Optimizer
from support import SGD, SPILLING, on_ranks
from torch_support import assert_rows_match, copy_rows, paired_bags, random_bags, scattered


def open_sharded(group=None, **config):
    torch.manual_seed(0)
    defaults = {"threads": 1, "timeout": "120s", "optimizer": SGD}
    return ebbkv.Store(defaults | config, tables=[{"name": "t", "dim": 4}], comm=Comm(group))


def train_uneven(rank, group=None):
    """In turn, a rank has an empty batch, or leaves its output unused."""
    with open_sharded(group, eviction=SPILLING) as store:
        rank, world_size = store.rank, store.world_size
        ours, theirs = paired_bags(store, "t")
        optimizer, reference = Optimizer(store), torch.optim.SGD(theirs.parameters(), lr=0.1)
        for step in range(12):
            batches = [random_bags(0 if step % 4 == r else 9 + r) for r in range(world_size)]
            used = [(step + 1) % 5 != r for r in range(world_size)]
            indices, offsets = batches[rank]
            loss = ours(scattered(indices), offsets).square().sum()
            if used[rank]:
                loss.backward()
            del loss
            optimizer.step()
            reference.zero_grad()
            for bags, counts in zip(batches, used, strict=True):
                if len(bags[0]):
                    (theirs(*bags).square().sum() * counts / world_size).backward()
            reference.step()
        assert_rows_match(store, "t", theirs.weight)
        assert store.stats()["open_batches"] == 0
        return [(r["start_step"], r["end_step"]) for r in store.stats()["eviction"]["history"]]


def test_ranks_with_uneven_data_match_one_process():
    first, second, third = on_ranks(3, train_uneven)
    assert first and first == second == third


def train_in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    rounds = train_uneven(rank, group) if rank != 1 else None
    if rank == 1:
        with pytest.raises(ebbkv.StateError, match="not in the group"):
            Comm(group)
    later, total = dist.new_group(timeout=datetime.timedelta(seconds=60)), torch.ones(())
    dist.all_reduce(total, group=later)
    assert total == 3
    return rounds


def test_a_subgroup_has_a_store_of_its_own_and_leaves_later_groups_alone():
    first, _, third = on_ranks(3, train_in_a_subgroup)
    assert first and first == third


def drop_and_delay(rank):
    with open_sharded(optimizer=SGD | {"weight_decay": 1}) as store:
        rows, optimizer = Embedding(store, "t"), Optimizer(store)
        copy_rows(store, "t", torch.ones(20, 4))
        ids = scattered(torch.arange(20))
        rows(ids)
        kept = [rows(ids)]
        if rank == 1:
            kept.clear()
        optimizer.step()
        assert store.stats()["open_batches"] == 1
        assert_rows_match(store, "t", torch.ones(20, 4))
        for output in kept:
            output.sum().backward()
        optimizer.step()
        assert_rows_match(store, "t", torch.full((20, 4), 0.9 - 0.05))
        return store.stats()["open_batches"]


def test_a_batch_lives_while_any_rank_can_use_it_and_is_not_applied_unused():
    assert on_ranks(2, drop_and_delay) == [0, 0]


def overflow_on_one_rank(rank, routing):
    with open_sharded(routing=routing, gradient_reduce="sum") as store:
        rows, optimizer = Embedding(store, "t"), Optimizer(store)
        head = DistributedDataParallel(torch.nn.Linear(4, 1))
        dense = torch.optim.SGD(head.parameters(), lr=0.1)
        scaler, ids = torch.amp.GradScaler("cpu", init_scale=1024), torch.arange(20) + 20 * rank
        changes = []
        for overflow in (None, "loss", "rows", None):
            dense.zero_grad()
            before, weights = rows(ids), head.module.weight.detach().clone()
            if (rank, overflow) == (1, "rows"):
                before.register_hook(lambda grad: grad * math.inf)
            factor = 1e38 if (rank, overflow) == (1, "loss") else 1
            scaler.scale(head(before).sum() * factor).backward()
            scaler.step(dense)
            scaler.step(optimizer)
            scaler.update()
            with torch.no_grad():
                moved = not torch.equal(rows(ids), before)
            changes.append(
                (moved, not torch.equal(head.module.weight, weights), scaler.get_scale())
            )
        return changes


@pytest.mark.parametrize("routing", ["auto", "caller"])
def test_an_overflow_on_one_rank_skips_the_update_on_all(routing):
    expected = [(True, True, 1024), (False, False, 512), (False, True, 256), (True, True, 256)]
    assert on_ranks(2, overflow_on_one_rank, routing) == [expected, expected]


def clip_under_ddp(rank):
    with open_sharded(eviction=SPILLING) as store:
        _, table = paired_bags(store, "t")
        bag = EmbeddingBag(store, "t", include_last_offset=True)
        head = torch.nn.Linear(4, 1)
        theirs = torch.nn.ModuleList([table, copy.deepcopy(head)])
        ours = DistributedDataParallel(BagAndHead(bag, head), gradient_as_bucket_view=True)
        dense, reference = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (ours, theirs))
        sparse = Optimizer(store)
        for step in range(6):
            batches = [random_bags(40) for _ in range(2)]
            indices, offsets = batches[rank]
            ours(scattered(indices), offsets).backward()
            ours.zero_grad(set_to_none=step % 2)
            reference.zero_grad()
            ours(scattered(indices), offsets).backward()
            (sum(BagAndHead(*theirs)(*bags) for bags in batches) / 2).backward()
            norm = torch.nn.utils.clip_grad_norm_(ours.parameters(), 1)
            expected = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
            assert expected > 1 and float(norm) == pytest.approx(float(expected), rel=1e-5)
            for optimizer in (dense, sparse, reference):
                optimizer.step()
        assert_rows_match(store, "t", table.weight)

        ours.zero_grad()
        output = bag(scattered(indices), offsets)
        if rank == 0:  # The other rank has no gradient of its own, and still takes part.
            output.sum().backward()
        assert torch.nn.utils.clip_grad_norm_(bag.parameters(), 1) > 1


def whole_on_several_ranks(rank):
    alone = ebbkv.Store(tables=[{"name": "t", "dim": 4}])
    with pytest.raises(ebbkv.StateError, match=r"comm=ebbkv.torch.Comm\(\)"):
        Embedding(alone, "t")(torch.arange(3))
    private = ebbkv.Store({"routing": "caller"}, tables=[{"name": "t", "dim": 4}])
    Embedding(private, "t")(scattered(torch.arange(20))).sum().backward()
    Optimizer(private).step()
    whole, weight = Embedding(private, "t"), private.read("t", scattered(torch.arange(20)))[0]

    with open_sharded() as store:
        rows = Embedding(store, "t")
        state = rows.state_dict()
        for use in (
            copy.deepcopy,
            lambda s: torch.save(s, io.BytesIO()),
            lambda s: s["rows"].shape,
        ):
            with pytest.raises(ebbkv.UnsupportedError, match=r"ebbkv\.torch\.save"):
                use(state)
        rows.load_state_dict(state)
        shared = [whole.state_dict()]
        dist.broadcast_object_list(shared)
        rows.load_state_dict(shared[0])
        assert_rows_match(store, "t", torch.from_numpy(weight))
        with pytest.raises(ebbkv.InvalidArgumentError, match="different rows"):
            rows.load_state_dict({"weight": torch.ones(5 + rank, 4)})


def comms_are_reused_and_give_up(rank):
    closed, threads = [], []
    for _ in range(5):
        with open_sharded() as store:
            closed.append(store)
            assert store.all_reduce([1]) == 2
        gc.collect()
        threads.append(len(os.listdir("/proc/self/task")))
    assert threads[-1] <= threads[0] + 1

    impatient = dist.new_group()
    impatient._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=2))
    dist.barrier()
    with open_sharded(impatient) as store:
        time.sleep(2.5 * rank)  # From here on only the store's own timeout applies.
        assert store.all_reduce([1]) == 2
    if rank == 0:
        with pytest.raises(ebbkv.RankTimeoutError, match="only 1 of 2 ranks"):
            Comm(impatient)


@pytest.mark.parametrize("check", [whole_on_several_ranks, comms_are_reused_and_give_up])
def test_two_ranks(check):
    on_ranks(2, check)


class BagAndHead(torch.nn.Sequential):
    def forward(self, *bags):
        return self[1](self[0](*bags)).square().sum()


def test_clipping_takes_one_norm_over_all_ranks():
    on_ranks(2, clip_under_ddp)


def disagree(rank):
    with open_sharded() as store:
        rows, optimizer = Embedding(store, "t"), Optimizer(store)
        with pytest.raises(ebbkv.InvalidArgumentError, match="integers" if rank else "rank 1"):
            rows(torch.ones(3, dtype=torch.float32 if rank else torch.int64))
        (rows(torch.arange(3)).sum() * (math.nan if rank else 1)).backward()
        with pytest.raises(ebbkv.NotFiniteError):
            optimizer.step()
        optimizer.step()
        with pytest.raises(ebbkv.RankMismatchError) as caught:
            optimizer.step() if rank else rows(torch.arange(3))
        return str(caught.value)


def test_one_ranks_mistake_is_an_error_on_all():
    for message in on_ranks(2, disagree):
        assert "forward" in message and "step" in message


@pytest.mark.ci_only
@pytest.mark.parametrize("ending", ["ctrl-c", "death"])
def test_a_waiting_process_can_exit(tmp_path, ending):
    script = """
        import signal, sys
        import torch.distributed as dist
        import ebbkv, ebbkv.torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank = int(sys.argv[2])
        dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
        comm = ebbkv.torch.Comm()
        with ebbkv.Store(tables=[{"name": "t", "dim": 4}], comm=comm) as store:
            if rank == 1:
                sys.stdin.read()
            poll = comm.poll
            def announce(channel):
                comm.poll = poll
                print("waiting", flush=True)
                return False
            comm.poll = announce
            store.forward([1], [0, 1])
    """
    command = [sys.executable, "-c", textwrap.dedent(script), f"file://{tmp_path}/rendezvous"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    waiter, idler = (
        subprocess.Popen([*command, rank], text=True, env=environment, **pipes) for rank in "01"
    )
    try:
        assert "waiting\n" in iter(waiter.stdout.readline, "")
        waiter.send_signal(signal.SIGINT) if ending == "ctrl-c" else idler.kill()
        last_line = waiter.communicate(timeout=120)[1].splitlines()[-1]
        assert ("KeyboardInterrupt" if ending == "ctrl-c" else "ebbkv.CommError") in last_line
    finally:
        for process in (waiter, idler):
            process.kill()
            process.wait()
