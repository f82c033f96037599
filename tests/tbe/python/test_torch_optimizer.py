"""Training while rows spill, against PyTorch's optimizers and FBGEMM's."""

import contextlib
import copy
import math

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

import ebbkv
from ebbkv.torch import Embedding, Optimizer
from support import SGD, SPILLING
from torch_support import (
    ROWS,
    assert_close,
    assert_rows_match,
    copy_rows,
    paired_bags,
    random_bags,
    scattered,
)

DIM = 12
TABLE = {"name": "t", "dim": DIM}
ADAGRAD = {"type": "adagrad", "lr": 0.05, "eps": 1e-3}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def train_beside(store, ours, theirs, reference_step, weighted):
    """100 steps of a regression, comparing outputs and the weights' gradients in each."""
    optimizer = Optimizer(store)
    for step in range(1, 101):
        indices, offsets = random_bags(16)
        target, draw = torch.randn(16, DIM), torch.rand(len(indices))
        weights = [draw.clone().requires_grad_() if weighted else None for _ in range(2)]
        outputs = (
            ours(scattered(indices), offsets, weights[0]),
            theirs(indices, offsets, weights[1]),
        )
        assert_close(*outputs)
        for output in outputs:
            ((output - target).square().sum() / 8).backward()
        if weighted:
            assert_close(weights[0].grad, weights[1].grad)
        optimizer.step()
        reference_step(step)
    assert store.stats()["tables"]["t"]["disk_reads"] > 1000


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("settings", [SGD, ADAGRAD, {"type": "adam", "lr": 0.01, "eps": 1e-3}])
def test_rows_match_pytorch(open_store, settings, pooling):
    store = open_store(TABLE | {"pooling": pooling}, optimizer=settings, eviction=SPILLING)
    kind = settings["type"]
    ours, theirs = paired_bags(store, "t", sparse=kind == "adam")
    kinds = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}
    options = {key: value for key, value in settings.items() if key != "type"}
    reference = kinds[kind](theirs.parameters(), **options)

    def reference_step(step):
        if kind == "adam":
            # SparseAdam adds eps before it corrects the bias.
            reference.param_groups[0]["eps"] = settings["eps"] * math.sqrt(1 - 0.999**step)
        reference.step()
        reference.zero_grad()

    train_beside(store, ours, theirs, reference_step, weighted=pooling == "sum")
    assert_rows_match(store, "t", theirs.weight)


@pytest.mark.parametrize("weighted", [False, True])
def test_rowwise_adagrad_matches_fbgemm(open_store, weighted):
    store = open_store(TABLE, optimizer=ADAGRAD | {"type": "rowwise_adagrad"}, eviction=SPILLING)
    ours, start = paired_bags(store, "t")
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, DIM, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=ADAGRAD["lr"],
        eps=ADAGRAD["eps"],
    )
    rows = theirs.split_embedding_weights()[0]
    rows.copy_(start.weight.detach())
    train_beside(store, ours, theirs, lambda step: None, weighted)
    assert_rows_match(store, "t", rows)


class Pair:
    """The same model twice: two modules on one table, under a dense layer."""

    def __init__(self, store, reference_optimizer):
        self.store = store
        bag, self.table = paired_bags(store, "t")
        rows = Embedding(store, "t")
        self.embed = (
            lambda indices, offsets: (
                bag(scattered(indices), offsets) * rows(scattered(offsets[1:]))
            ),
            lambda indices, offsets: self.table(indices, offsets) * self.table.weight[offsets[1:]],
        )
        self.heads = [torch.nn.Linear(DIM, 1) for _ in range(2)]
        self.heads[1].load_state_dict(self.heads[0].state_dict())
        self.sparse = Optimizer(store), reference_optimizer(self.table.parameters())
        self.dense = [torch.optim.SGD(head.parameters(), lr=0.1) for head in self.heads]

    def loss(self, side, bags, gradient_factor=1.0):
        rows = self.embed[side](*bags)
        rows.register_hook(lambda grad: grad * gradient_factor)
        return (self.heads[side](rows) - 1).square().mean()

    def zero_grad(self, side):
        self.sparse[side].zero_grad()
        self.dense[side].zero_grad()

    def assert_equal(self):
        assert_rows_match(self.store, "t", self.table.weight)
        assert_close(self.heads[0].weight, self.heads[1].weight)


@pytest.fixture
def pair(open_store):
    store = open_store(TABLE, optimizer=ADAGRAD, eviction=SPILLING)
    return Pair(store, lambda rows: torch.optim.Adagrad(rows, lr=0.05, eps=1e-3))


@pytest.mark.parametrize("accumulated", [1, 3])
def test_a_shared_table_accumulation_and_a_schedule(pair, accumulated):
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, T_max=19) for o in pair.sparse]
    for _ in range(20):
        batches = [random_bags(16) for _ in range(accumulated)]
        for side in (0, 1):
            pair.zero_grad(side)
            for bags in batches:
                pair.loss(side, bags).backward()
            for part in (pair.sparse, pair.dense, schedules):
                part[side].step()
    pair.assert_equal()
    assert pair.store.stats()["step"] == 20


def test_every_order_of_calls_that_pytorch_allows(pair):
    discarded, twice, closed_over = (random_bags(16) for _ in range(3))
    for side in (0, 1):
        pair.loss(side, discarded).backward()
        loss = pair.loss(side, twice)
        pair.zero_grad(side)
        loss.backward(retain_graph=True)
        loss.backward()
        pair.sparse[side].step()
        pair.zero_grad(side)
        closure = lambda side=side: pair.loss(side, closed_over).backward() or "loss"  # noqa: E731
        assert pair.sparse[side].step(closure) == "loss"
    pair.assert_equal()
    assert pair.store.stats()["open_batches"] == 0


def test_a_step_pays_for_a_norm_only_if_it_clips(open_store, monkeypatch):
    store, calls = open_store(TABLE, optimizer=SGD), []
    model = torch.nn.Sequential(Embedding(store, "t"), torch.nn.Linear(DIM, 1))
    optimizer, call = (
        Optimizer(store, dense=torch.optim.Adam(model.parameters())),
        store._handle.call,
    )

    def spy(function, *arguments, **options):
        calls.append(function.__name__.removeprefix("ebb_"))
        call(function, *arguments, **options)

    monkeypatch.setattr(store._handle, "call", spy)
    for clips in (False, True):
        optimizer.zero_grad()
        model(torch.arange(3)).sum().backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert calls == ["forward", "backward", "step", "forward", "grad_norm", "backward", "step"]


def test_a_second_derivative_through_the_weights_is_refused(open_store):
    bag = ebbkv.torch.EmbeddingBag(open_store(TABLE), "t").requires_grad_(False)
    weights = torch.ones(1, 3, requires_grad=True)
    loss = bag(torch.arange(3).view(1, 3), None, weights).square().sum()
    (slope,) = torch.autograd.grad(loss, weights, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()


def test_a_batch_can_wait_for_a_later_step(open_store):
    store = open_store(TABLE, optimizer=SGD | {"weight_decay": 1})
    rows, optimizer = Embedding(store, "t"), Optimizer(store)
    copy_rows(store, "t", torch.ones(1, DIM))
    output = rows(torch.tensor(0))
    optimizer.step()
    assert_rows_match(store, "t", torch.ones(1, DIM))
    output.sum().backward()
    optimizer.step()
    assert_rows_match(store, "t", torch.full((1, DIM), 0.9 - 0.1))


@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler_skips_and_backs_off_as_in_pytorch(pair, unscales_first):
    scalers = [torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=4) for _ in range(2)]
    for step in range(16):
        bags = random_bags(16)
        for side, scaler in enumerate(scalers):
            pair.zero_grad(side)
            # Step 5 overflows everywhere, and step 11 in the rows' gradient alone.
            loss = pair.loss(side, bags, math.inf if step == 11 else 1.0)
            scaler.scale(loss * (1e38 if step == 5 else 1)).backward()
            for optimizer in (pair.dense[side], pair.sparse[side]):
                if unscales_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    pair.assert_equal()
    assert scalers[0].get_scale() == 1024 * 2**3 / 2**2
    stats = pair.store.stats()
    assert (stats["step"], stats["open_batches"]) == (14, 0)


def test_without_a_scaler_an_overflow_raises_and_training_can_go_on(pair):
    pair.loss(0, random_bags(16), math.nan).backward()
    with pytest.raises(ebbkv.NotFiniteError):
        pair.sparse[0].step()
    bags = random_bags(16)
    for side in (0, 1):
        pair.loss(side, bags).backward()
        pair.sparse[side].step()
    pair.assert_equal()


def test_each_table_has_a_group_that_survives_a_state_dict(open_store):
    store = open_store(TABLE, {"name": "u", "dim": 1, "optimizer": {"lr": 0.5}}, optimizer=SGD)
    first = Optimizer(store)
    assert [(g["table"], g["lr"]) for g in first.param_groups] == [("t", 0.1), ("u", 0.5)]
    first.param_groups[1]["lr"] = 0.25
    second = Optimizer(store)
    second.load_state_dict(first.state_dict())
    store.set_lr(0.75, "t")
    second.step()
    assert [table.lr for table in store.tables.values()] == [0.75, 0.25]
    with pytest.raises(ebbkv.InvalidArgumentError, match="rows only"):
        second.add_param_group({"params": [torch.zeros(1)]})


def test_groups_start_at_the_configs_rates_unless_a_state_or_set_lr_gives_others(tmp_path):
    def job():
        return ebbkv.Store({"optimizer": SGD}, path=tmp_path, tables=[TABLE])

    def rate_used(optimizer):
        optimizer.step()
        return optimizer.store.tables["t"].lr

    with job() as store:
        first = Optimizer(store)
        first.param_groups[0]["lr"] = 1e-9
        assert rate_used(first) == 1e-9
    with job() as store:
        second = Optimizer(store)
        assert rate_used(second) == 0.1
        second.load_state_dict(first.state_dict())
        assert rate_used(second) == 1e-9
    with job() as store:
        store.set_lr(1e-9)
        assert rate_used(Optimizer(store)) == 1e-9


def test_adams_correction_counts_only_the_steps_that_had_a_gradient(open_store):
    store = open_store(TABLE, optimizer={"type": "adam", "lr": 0.01})
    ours, theirs = paired_bags(store, "t")
    indices, offsets = random_bags(16)
    optimizers = Optimizer(store), torch.optim.Adam(theirs.parameters(), lr=0.01)
    for step in range(30):
        if step % 10 > 6:
            (ours(scattered(indices), offsets) + theirs(indices, offsets)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_rows_match(store, "t", theirs.weight)
    assert (store.tables["t"].steps, store.stats()["step"]) == (9, 30)


@pytest.mark.parametrize("holds_rows", [True, False])
def test_with_dense_it_is_one_optimizer_with_all_groups(open_store, holds_rows):
    """A second store wraps it again, and a group is added later, as in fine-tuning."""
    stores = [open_store(TABLE, optimizer=ADAGRAD) for _ in range(2)]
    bags = list(zip(*(paired_bags(store, "t") for store in stores), strict=True))
    batches, results = [random_bags(16) for _ in range(8)], []
    for is_ours, (first, second) in zip((True, False), bags, strict=True):
        scale, late = (torch.ones(DIM, requires_grad=True) for _ in range(2))
        rows = [*first.parameters(), *second.parameters()] * (holds_rows or not is_ours)
        optimizer = torch.optim.Adagrad([scale, *rows], lr=0.05, eps=1e-3)
        for store in stores * is_ours:
            optimizer = Optimizer(store, dense=optimizer)
        optimizer.add_param_group({"params": [late]})
        optimizer.state[late] = {"step": torch.tensor(0.0), "sum": torch.zeros(DIM)}
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, 9, cycle_momentum=False)
        for indices, offsets in batches:
            ids = scattered(indices) if is_ours else indices
            optimizer.zero_grad()
            (first(ids, offsets) * scale + second(ids, offsets) * late).square().sum().backward()
            # Lightning finds the parameters to clip in this way.
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            schedule.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append((scale, late))
    assert_close(*results)
    for store, theirs in zip(stores, bags[1], strict=True):
        assert_rows_match(store, "t", theirs.weight)


@pytest.mark.parametrize(("kind", "is_refused"), [("adam", True), ("adagrad", False)])
def test_a_cycle_of_momentum_is_refused_where_the_rows_have_one(open_store, kind, is_refused):
    store, weight = open_store(TABLE, optimizer=kind), torch.ones(1, requires_grad=True)
    optimizer = Optimizer(store, dense=torch.optim.Adam([weight]))
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    refusal = pytest.raises(ebbkv.UnsupportedError, match="cycle_momentum=False")
    with refusal if is_refused else contextlib.nullcontext():
        optimizer.step()
    assert store.stats()["step"] == (not is_refused)
    with pytest.raises(ebbkv.IncompatibleError, match=r"optimizer\.dense"):
        optimizer.load_state_dict(optimizer.dense.state_dict())
