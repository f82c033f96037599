"""The modules over the GPU engine, beside PyTorch's own on the same device."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBag, Optimizer, clip_grad_norm_
from gpu_support import DEVICE, EMULATED, ON_GPU, needs_gpu, on_new_stream, synchronize
from support import SGD, SPILLING
from torch_support import ROWS, assert_close, assert_rows_match, copy_rows, random_bags, scattered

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


def test_ids_on_another_device_are_refused(store):
    elsewhere = "meta" if EMULATED else "cpu"
    with pytest.raises(ebbkv.InvalidArgumentError, match=f"input is on {elsewhere}"):
        Embedding(store, "none")(torch.arange(3, device=elsewhere))
