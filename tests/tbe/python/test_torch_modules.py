"""Embedding and EmbeddingBag against PyTorch's, and the life of their batches."""

import pytest
import torch

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBag, Optimizer
from support import SGD
from torch_support import (
    ROWS,
    assert_close,
    assert_rows_match,
    copy_rows,
    paired_bags,
    random_bags,
    scattered,
)

IDS, OFFSETS = torch.tensor([3, 4, 3]), torch.tensor([0, 1])


@pytest.fixture
def store(open_store):
    torch.manual_seed(0)
    features = ["sum", {"name": "mean", "pooling": "mean"}, {"name": "none", "pooling": "none"}]
    return open_store({"name": "t", "dim": 6, "features": features}, optimizer=SGD)


def open_batches(store):
    return store.stats()["open_batches"]


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 1, 4]))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("feature", "last", "arguments"),
    [
        ("mean", False, (torch.tensor([[1, 2], [2, 9]]),)),
        ("mean", True, (torch.tensor([[1, 2, 3], [2, 9, 9]]).T,)),
        ("sum", False, (torch.tensor([[1, 2]]), None, torch.tensor([[0.5, -2.0]]))),
        ("mean", False, (torch.tensor([1, 2, 9]), torch.tensor([0, 0, 1, 3]))),
        ("mean", True, (torch.tensor([1, 2, 9]), torch.tensor([0, 0, 1, 3]))),
        ("sum", False, (torch.tensor([1, 2]).int(), torch.tensor([0]).int(), torch.ones(2) / 3)),
        ("sum", False, (torch.tensor([1, 0, 2, 0])[::2], torch.tensor([0, 9, 1])[::2])),
        ("sum", False, (torch.zeros(0, dtype=torch.int64), torch.tensor([0, 0]))),
        ("sum", False, (jagged(torch.tensor([1, 2, 9, 2])),)),
    ],
)
def test_the_bag_takes_every_call_that_pytorchs_does(store, training, feature, last, arguments):
    theirs = torch.nn.EmbeddingBag(10, 6, mode=feature, include_last_offset=last)
    store.write("t", range(10), theirs.weight.detach())
    ours = EmbeddingBag(store, feature, include_last_offset=last).train(training)
    output = ours(*arguments)
    assert output.requires_grad
    assert_close(output, theirs(*arguments))


@pytest.mark.parametrize("feature", ["sum", "none"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3, 4)])
def test_embedding_trains_as_pytorchs_does(store, feature, shape):
    theirs, ours = torch.nn.Embedding(ROWS, 6), Embedding(store, feature)
    copy_rows(store, "t", theirs.weight)
    indices = torch.randint(5, shape)
    outputs = ours(scattered(indices)), theirs(indices)
    assert_close(*outputs)
    for output in outputs:
        output.relu_().square().sum().backward()
    Optimizer(store).step()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_rows_match(store, "t", theirs.weight)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IDS,), "needs offsets"),
        ((IDS[None], OFFSETS), "no offsets"),
        ((IDS[None, None],), "1-D or 2-D"),
        ((IDS.float(), OFFSETS), "input must be integers"),
        (([3, 4], OFFSETS), "input must be a tensor"),
        ((IDS.to("meta"), OFFSETS), "input is on meta, but the store is on cpu"),
        ((IDS, OFFSETS, torch.ones(2)), "per_sample_weights must have the ids' shape"),
        ((IDS, torch.tensor([0, 2, 1])), r"offsets\[2\]"),
    ],
)
def test_bad_calls_are_named(store, arguments, cause):
    with pytest.raises(ebbkv.InvalidArgumentError, match=cause):
        EmbeddingBag(store, "sum")(*arguments)
    assert open_batches(store) == 0


def test_bad_features_are_named(store):
    with pytest.raises(ebbkv.InvalidArgumentError, match="no feature 'summ'"):
        Embedding(store, "summ")
    with pytest.raises(ebbkv.InvalidArgumentError, match="use Embedding"):
        EmbeddingBag(store, "none")


def test_only_training_creates_rows_and_adds_scores(store):
    bag, scores = EmbeddingBag(store, "sum"), torch.tensor([1.0, 2.0, 4.0])
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not bag(IDS, OFFSETS, scores=scores).any()
    assert not bag.eval()(IDS, OFFSETS).any()
    assert not store.read("t", IDS)[1].any()
    bag.train()(IDS, OFFSETS, scores=scores)
    Embedding(store, "none")(IDS[1:], scores=scores[1:])
    assert store.read("t", [3, 4], details=True)[2]["scores"].tolist() == [9, 4]


def test_a_pass_in_eval_creates_rows_only_if_an_update_follows(store):
    bag, optimizer = EmbeddingBag(store, "sum").eval(), Optimizer(store, max_pending=2)
    for _ in range(5):  # as for saliency maps
        bag(IDS, OFFSETS).sum().backward()
        optimizer.zero_grad()
    assert not store.read("t", IDS)[1].any() and open_batches(store) == 0
    for _ in range(100):
        (bag(IDS, OFFSETS) - 1).square().sum().backward()
        optimizer.step()
    assert_close(bag(IDS, OFFSETS).round(decimals=2), torch.ones(2, 6))
    assert store.read("t", [3, 4], details=True)[2]["counts"].tolist() == [200, 100]


def test_an_empty_list_of_ids_may_have_any_dtype(store):
    assert not EmbeddingBag(store, "sum")(torch.tensor([]), torch.tensor([0, 0])).any()


def test_a_dropped_graph_releases_its_batch(store):
    bag = EmbeddingBag(store, "sum")
    loss = bag(IDS, OFFSETS).sum()
    assert open_batches(store) == 1
    del loss
    assert open_batches(store) == 0
    for _ in range(600):
        bag(IDS, OFFSETS)
    assert open_batches(store) == 0


@pytest.mark.parametrize("zeroes_gradients", [False, True])
def test_a_forgotten_step_is_named(store, zeroes_gradients):
    bag, optimizer = EmbeddingBag(store, "sum"), Optimizer(store)
    with pytest.raises(ebbkv.StateError, match=r"256 training passes.*Optimizer.step\(\)"):
        for _ in range(1000):
            if zeroes_gradients:
                optimizer.zero_grad()
            bag(IDS, OFFSETS).sum().backward()
    assert open_batches(store) == (0 if zeroes_gradients else 256)
    optimizer.step()
    bag(IDS, OFFSETS).sum().backward()
    assert open_batches(store) == 1


def test_a_dense_optimizer_alone_is_refused_at_the_next_pass(store):
    bag = EmbeddingBag(store, "sum")
    bag(IDS, OFFSETS).sum().backward()
    torch.optim.Adam(bag.parameters()).step()
    with pytest.raises(ebbkv.StateError, match=r"Optimizer\(store, dense=optimizer\)"):
        bag(IDS, OFFSETS)


def test_max_pending_moves_the_limit(store):
    bag = EmbeddingBag(store, "sum")
    Optimizer(store, max_pending=2)
    outputs = []
    with pytest.raises(ebbkv.StateError, match="max_pending"):
        while True:
            outputs.append(bag(IDS, OFFSETS))
    assert len(outputs) == 2


def test_a_gradient_that_cannot_be_applied_is_refused(store):
    bag, optimizer = EmbeddingBag(store, "sum"), Optimizer(store)
    ids = IDS.clone()
    output, grad = bag(ids, OFFSETS), torch.ones(2, 6)
    output.backward(grad, retain_graph=True)
    grad.zero_()
    with pytest.raises(ebbkv.StateError, match="changed in place"):
        optimizer.step()
    optimizer.zero_grad()
    output.backward(grad, retain_graph=True)
    optimizer.step()
    ids += 1
    with pytest.raises(ebbkv.StateError, match="ids of its forward pass"):
        output.backward(grad)


def test_a_retained_graph_trains_again_after_a_step(store):
    ours, theirs = paired_bags(store, "sum")
    indices, offsets = random_bags(8)
    sides = (ours(scattered(indices), offsets), Optimizer(store))
    reference = theirs(indices, offsets), torch.optim.SGD(theirs.parameters(), lr=0.1)
    for output, optimizer in (sides, reference):
        for factor in (1, 2):
            optimizer.zero_grad()
            (factor * output).sum().backward(retain_graph=True)
            optimizer.step()
    assert_rows_match(store, "t", theirs.weight)


def test_autograd_grad_leaves_the_rows_alone(store):
    ours, theirs = paired_bags(store, "sum")
    indices, offsets = random_bags(8)
    weights = torch.rand(len(indices), requires_grad=True)
    found = torch.autograd.grad(ours(scattered(indices), offsets, weights).sum(), weights)
    assert_close(found, torch.autograd.grad(theirs(indices, offsets, weights).sum(), weights))
    Optimizer(store).step()
    assert_rows_match(store, "t", theirs.weight)


def test_it_trains_inside_a_compiled_function_under_autocast(store):
    ours, theirs = paired_bags(store, "sum")
    indices, offsets = random_bags(8)
    head = torch.nn.Linear(6, 1)

    def loss(bag, ids):
        with torch.autocast("cpu"):
            return head(bag(ids, offsets)).float().sum()

    torch.compile(loss, backend="eager")(ours, scattered(indices)).backward()
    loss(theirs, indices).backward()
    Optimizer(store).step()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_rows_match(store, "t", theirs.weight)
