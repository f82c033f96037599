"""The modules over the GPU engine, beside PyTorch's own on the same device."""

import copy
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBag, Optimizer, clip_grad_norm_
from gpu_support import (
    DEVICE,
    EMULATED,
    ON_GPU,
    assert_passes_reuse_their_prefetches,
    needs_gpu,
    on_new_stream,
    record_inputs,
    synchronize,
)
from support import SGD, SPILLING
from torch_support import (
    ROWS,
    assert_close,
    assert_rows_match,
    contents,
    copy_rows,
    random_bags,
    scattered,
)

pytestmark = needs_gpu
PADDING = 7


@pytest.fixture
def store(open_store):
    """Its cache holds about half of the rows, and rounds send most of them to disk."""
    torch.manual_seed(0)
    features = ["sum", {"name": "mean", "pooling": "mean"}, {"name": "none", "pooling": "none"}]
    table = {"name": "t", "dim": 6, "features": features}
    return open_store(
        table, optimizer=SGD, eviction=SPILLING, device="cuda:0", memory={"device": "12KiB"}
    )


def with_rows_of(store, theirs):
    torch.nn.init.uniform_(theirs.weight, -0.5, 0.5)
    copy_rows(store, "t", theirs.weight)
    return theirs.to(DEVICE), torch.optim.SGD(theirs.parameters(), lr=SGD["lr"])


def random_ids(*shape):
    return torch.randint(ROWS, shape).to(DEVICE)


def counts(store):
    return store.read("t", scattered(torch.arange(ROWS)).numpy(), details=True)[2]["counts"]


def step(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_with_padding_train_on_the_current_stream(store, mode):
    bag = torch.nn.EmbeddingBag(ROWS, 6, mode=mode, padding_idx=PADDING, include_last_offset=True)
    theirs, reference = with_rows_of(store, bag)
    padding = int(scattered(torch.tensor(PADDING)))
    ours, optimizer = EmbeddingBag(store, mode, padding, include_last_offset=True), Optimizer(store)
    with on_new_stream():
        for _ in range(10):
            indices, offsets = (each.to(DEVICE) for each in random_bags(32))
            indices[::5] = PADDING
            given = torch.rand(len(indices)).to(DEVICE)
            weights = [given.clone().requires_grad_() if mode == "sum" else None for _ in range(2)]
            output = ours(scattered(indices), offsets, weights[0])
            expected = theirs(indices, offsets, weights[1])
            assert_close(output, expected)
            (output.square().sum() + expected.square().sum()).backward()
            if mode == "sum":
                assert_close(weights[0].grad, weights[1].grad)
            step(optimizer, reference)
    synchronize()
    assert_rows_match(store, "t", theirs.weight.cpu())
    assert counts(store)[PADDING] == 0
    stats = store.stats()["tables"]["t"]
    assert stats["device_hits"] > 0 and stats["disk_reads"] > 0


def test_sampled_negatives_are_clipped_and_trained_but_not_counted(store):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours, optimizer = Embedding(store, "none"), Optimizer(store)
    expected_counts = torch.zeros(ROWS, dtype=torch.int64)
    for _ in range(8):
        seen, negatives = random_ids(16, 3), random_ids(16, 3)
        expected_counts += seen.flatten().cpu().bincount(minlength=ROWS)
        (ours(scattered(seen)) * ours(scattered(negatives), touch=False)).sum().backward()
        (theirs(seen) * theirs(negatives)).sum().backward()
        norm = clip_grad_norm_([], 0.5, optimizer=optimizer)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).cpu())
        assert norm > 0.5
        step(optimizer, reference)
    assert_rows_match(store, "t", theirs.weight.cpu())
    assert counts(store).tolist() == expected_counts.tolist()
    unknown = scattered(random_ids(5) + ROWS)
    assert not ours(unknown, touch=False).any()
    assert not store.read("t", unknown.cpu().numpy())[1].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_counts_an_id_once(store, reentrant):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours, optimizer = Embedding(store, "none"), Optimizer(store)
    ids, factor = random_ids(40), torch.ones((), device=DEVICE, requires_grad=True)
    loss = checkpoint(
        lambda f: (ours(scattered(ids)) * f).square().sum(), factor, use_reentrant=reentrant
    )
    (loss + theirs(ids).square().sum()).backward()
    step(optimizer, reference)
    assert_rows_match(store, "t", theirs.weight.cpu())
    assert counts(store).tolist() == ids.bincount(minlength=ROWS).tolist()


def test_it_trains_in_eval(store):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours, optimizer = Embedding(store, "none").eval(), Optimizer(store)
    ids = random_ids(40)
    (ours(scattered(ids)).square().sum() + theirs(ids).square().sum()).backward()
    step(optimizer, reference)
    assert_rows_match(store, "t", theirs.weight.cpu())


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_scaler_skips_the_steps_that_overflow(store, unscales_first):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours = Embedding(store, "none")
    sides = [(lambda ids: ours(scattered(ids)), Optimizer(store)), (theirs, reference)]
    scalers = [torch.amp.GradScaler(DEVICE.type, init_scale=1024, growth_interval=3) for _ in sides]
    for number in range(10):
        ids = random_ids(40)
        for (module, optimizer), scaler in zip(sides, scalers, strict=True):
            scaler.scale(module(ids).square().sum() * (1e38 if number % 4 == 1 else 1)).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    assert store.stats()["step"] == 7
    assert_rows_match(store, "t", theirs.weight.cpu())


def test_the_step_may_be_on_another_stream_than_the_backward_pass(store):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours, optimizer = Embedding(store, "none"), Optimizer(store)
    for _ in range(5):
        ids = random_ids(1000)
        theirs(ids).square().mean().backward()
        step(reference)
        ours(scattered(ids)).square().mean().backward()
        with on_new_stream():
            if not EMULATED:
                torch.cuda._sleep(20_000_000)
            step(optimizer)
        # These would take the gradient's memory while the update still waits to read it.
        _ = [torch.full((1000, 6), 9.0, device=DEVICE) for _ in range(8)]
    assert_rows_match(store, "t", theirs.weight.cpu())


def test_a_save_holds_the_cached_rows(open_store, tmp_path):
    store = open_store({"name": "t", "dim": 6, "pooling": "none"}, optimizer=SGD, **ON_GPU)
    model, optimizer = torch.nn.Sequential(Embedding(store, "t")), Optimizer(store)
    ids, state = random_ids(40), {"model": model, "sparse": optimizer}

    def train():
        output = model(ids)
        output.sum().backward()
        optimizer.step()
        return output.detach()

    train()
    ebbkv.torch.save(state, tmp_path)
    expected = train()
    ebbkv.torch.load(state, tmp_path)
    assert torch.equal(train(), expected) and not torch.equal(train(), expected)


# ---- A pipeline's order of calls ----


@pytest.mark.parametrize("padding", [None, PADDING])
def test_a_pipeline_trains_on_the_very_arrays_that_it_prefetched(store, padding):
    theirs, reference = with_rows_of(store, torch.nn.Embedding(ROWS, 6, padding))
    if padding:
        theirs.weight.data[padding], padding = 0, int(scattered(torch.tensor(padding)))
        store.write("t", [padding], np.zeros((1, 6)))
    bag, sequence = EmbeddingBag(store, "sum", padding), Embedding(store, "none", padding)
    optimizer, calls = Optimizer(store), record_inputs(store)

    def loaded():
        """The modules must convert all but the offsets, and so make arrays of their own."""
        indices = random_ids(40)
        indices[::5] = PADDING
        ids = scattered(indices).repeat_interleave(2)[::2]
        weights, scores = torch.rand(2, 40, dtype=torch.float64).to(DEVICE)
        offsets = torch.arange(0, 40, 4).to(DEVICE)
        bag.prefetch(ids, offsets, weights, scores=scores)
        sequence.prefetch(ids.view(10, 4))
        return indices, ids, offsets, weights, scores

    coming = loaded()
    for number in range(12):
        (indices, ids, offsets, weights, scores), coming = coming, number < 11 and loaded()
        outputs = bag(ids, offsets, weights, scores=scores), sequence(ids.view(10, 4))
        rows = theirs(indices).view(10, 4, 6)
        expected = (rows * weights.float().view(10, 4, 1)).sum(1), rows
        assert_close(outputs, expected)
        sum(each.square().sum() for each in (*outputs, *expected)).backward()
        step(optimizer, reference)
    assert_passes_reuse_their_prefetches(calls, 24)
    assert_rows_match(store, "t", theirs.weight.cpu())
    assert store.stats()["tables"]["t"]["disk_reads"] > 0


@pytest.mark.parametrize("changed", range(3))
def test_arrays_that_have_changed_since_their_prefetch_are_read_anew(store, changed):
    bag = torch.nn.EmbeddingBag(ROWS, 6, mode="sum", include_last_offset=True)
    theirs, _ = with_rows_of(store, bag)
    ours, calls = EmbeddingBag(store, "sum", include_last_offset=True), record_inputs(store)
    indices, offsets = random_ids(8), torch.tensor([0, 3, 8]).to(DEVICE)
    given = scattered(indices), offsets, torch.rand(8).to(DEVICE)
    for is_prefetched_again in (False, True):
        ours.prefetch(*given)
        if changed == 0:
            given[0].copy_(scattered(indices := random_ids(8)))
        else:
            given[changed][1] += 1
        if is_prefetched_again:
            ours.prefetch(*given)
        assert_close(ours(*given), theirs(indices, *given[1:]))
        assert calls[-1][1:] == (calls[0][1], is_prefetched_again)


def test_a_prefetched_batch_is_kept_until_its_pass_or_until_others_replace_it(store):
    ours = Embedding(store, "none")

    def prefetched():
        ours.prefetch(ids := random_ids(8))
        return weakref.ref(ids)

    first, second = prefetched(), prefetched()
    with torch.no_grad():
        ours(second())
    assert first() is not None and second() is None
    later = [prefetched() for _ in range(8)]
    assert first() is None and all(each() is not None for each in later)


def test_weights_that_train_get_their_gradient_after_a_prefetch(store):
    theirs, _ = with_rows_of(store, torch.nn.Embedding(ROWS, 6))
    ours, indices = EmbeddingBag(store, "sum"), random_ids(2, 4)
    ids, weights = scattered(indices), torch.rand(2, 4).double().to(DEVICE).requires_grad_()
    with torch.no_grad():
        ours.prefetch(ids, None, weights)
    ours(ids, None, weights).sum().backward()
    assert_close(weights.grad.float(), theirs(indices).sum(2))


# ---- Beside the CPU's engine ----

FTRL = {"type": "ftrl", "lr": 0.1, "l1": 0.05, "l2": 0.1, "beta": 0.5, "initial_accumulator": 0.1}
SMALL_CACHE = {"device": "cuda:0", "memory": {"device": "12KiB"}}


class Job:
    """A model with a dense layer. With the same seed, two jobs make the same calls."""

    def __init__(self, open_store, optimizer, on_gpu):
        table = {"name": "t", "dim": 6, "init": {"type": "normal", "std": 0.3}}
        config = SMALL_CACHE if on_gpu else {}
        self.store = open_store(table, optimizer=optimizer, eviction=SPILLING, **config)
        self.device = DEVICE if on_gpu else torch.device("cpu")
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(EmbeddingBag(self.store, "t"), torch.nn.Linear(6, 1))
        self.model.to(self.device)
        self.optimizer = Optimizer(self.store, torch.optim.SGD(self.model.parameters(), lr=0.01))

    def train(self, seed, max_norm=1e9):
        """Gives the steps' losses and norms."""
        torch.manual_seed(seed)
        batches, seen = list(torch.randint(ROWS, (9, 16, 4)).to(self.device)), []
        for ids, coming in itertools.pairwise(batches):
            self.model[0].prefetch(coming)
            (loss := (self.model(ids) - 1).square().sum()).backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
            seen.append([loss.item(), norm.item()])
            step(self.optimizer)
        return np.array(seen)


def assert_same_contents(store, other, tolerance=1e-5):
    (found,), (expected,) = contents(store), contents(other)
    for name, column in expected.items():
        np.testing.assert_allclose(found[name], column, tolerance, tolerance, err_msg=name)
    assert len(expected["ids"]) > 200


@pytest.mark.parametrize(
    ("optimizer", "max_norm"), [(FTRL, 1e9), (FTRL, 2), (SGD, 2), ("rowwise_adagrad", 2)]
)
def test_ftrl_and_clipping_give_what_they_give_on_the_cpu(open_store, optimizer, max_norm):
    gpu, cpu = (Job(open_store, optimizer, on_gpu) for on_gpu in (True, False))
    expected = cpu.train(1, max_norm)
    np.testing.assert_allclose(gpu.train(1, max_norm), expected, rtol=1e-5)
    assert_same_contents(gpu.store, cpu.store)
    assert expected[:, 1].min() > 2 and gpu.store.stats()["tables"]["t"]["device_hits"] > 0
    assert (contents(gpu.store)[0]["rows"] == 0).any() == (optimizer is FTRL)


def test_a_state_dict_has_the_cached_rows_and_replaces_them(open_store, tmp_path):
    gpu, cpu, loaded = (Job(open_store, "adam", on_gpu) for on_gpu in (True, False, False))
    gpu.train(1), cpu.train(1)
    torch.save(gpu.model.state_dict(), tmp_path / "file")
    copied = copy.deepcopy(gpu.model.state_dict())
    loaded.model.load_state_dict(torch.load(tmp_path / "file"))
    assert_same_contents(loaded.store, gpu.store, 0)
    assert_same_contents(loaded.store, cpu.store)
    expected = gpu.train(2)
    gpu.model.load_state_dict(copied)
    assert_same_contents(gpu.store, loaded.store, 0)
    assert (gpu.train(2) == expected).all()
    np.testing.assert_allclose(expected, cpu.train(2), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_reader_serves_what_it_serves_on_the_cpu(open_store, tmp_path, dtype):
    job, served = Job(open_store, SGD, True), tmp_path / "served"

    def publish(seed):
        job.train(seed)
        ebbkv.torch.save({"model": job.model}, tmp_path / "saved")
        ebbkv.convert(tmp_path / "saved", served, dtype=dtype, optimizer="none")

    publish(1)
    ids = torch.randint(ROWS + 20, (64, 4))
    with (
        ebbkv.Store(SMALL_CACHE, path=served, readonly=True) as gpu,
        ebbkv.Store(path=served, readonly=True) as cpu,
    ):
        for seed in (2, 3):
            expected = EmbeddingBag(cpu, "t").eval()(ids)
            for _ in range(2):
                assert_close(EmbeddingBag(gpu, "t").eval()(ids.to(DEVICE)).cpu(), expected)
            exact = job.model[0].eval()(ids.to(DEVICE)).cpu()
            assert 0 < (expected - exact).abs().max() < (0.02 if dtype == "int8" else 0.3)
            job.model.train()
            publish(seed)
            assert gpu.refresh() == cpu.refresh() == 8 * seed
        assert gpu.stats()["tables"]["t"]["device_hits"] > 0


def test_ids_on_another_device_are_refused(store):
    elsewhere = "meta" if EMULATED else "cpu"
    with pytest.raises(ebbkv.InvalidArgumentError, match=f"input is on {elsewhere}"):
        Embedding(store, "none")(torch.arange(3, device=elsewhere))
