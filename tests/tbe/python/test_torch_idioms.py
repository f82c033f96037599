"""Each idiom of nn.Module and nn.Embedding gives PyTorch's result, or an error with advice."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint import state_dict as dsd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torchrec.optim import GradientClipping, GradientClippingOptimizer, KeyedOptimizerWrapper

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBag, Optimizer, clip_grad_norm_
from support import SGD
from torch_support import assert_close

ONE = torch.tensor([1])


@pytest.fixture
def store(open_store):
    torch.manual_seed(0)
    features = ["sum", {"name": "mean", "pooling": "mean"}, {"name": "none", "pooling": "none"}]
    return open_store({"name": "t", "dim": 3, "features": features}, optimizer=SGD)


def like(store, theirs):
    store.write("t", range(1, 10), theirs.weight.detach()[1:])
    return theirs


def assert_one_step_agrees(store, theirs):
    Optimizer(store).step()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    rows, found = store.read("t", range(10))
    assert_close(torch.from_numpy(rows), theirs.weight.detach())
    assert not found[0]


@pytest.mark.parametrize("feature", ["sum", "none"])
def test_the_padding_id_gets_no_row(store, feature):
    ours, theirs = Embedding(store, feature, 0), like(store, torch.nn.Embedding(10, 3, 0))
    ids = torch.tensor([[0, 4, 0], [4, 2, 0]])
    assert_close(ours.eval()(ids), theirs(ids))
    for module in (ours.train(), theirs):
        (module(ids) - 1).square().sum().backward()
    assert_one_step_agrees(store, theirs)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_padding_id_does_not_count_in_a_bag(store, mode):
    theirs = like(store, torch.nn.EmbeddingBag(10, 3, mode=mode, padding_idx=0))
    ours = EmbeddingBag(store, mode, padding_idx=0, mode=mode, sparse=True)
    ids, offsets, results = torch.tensor([0, 4, 2, 0, 0, 4]), torch.tensor([0, 3, 5, 5]), []
    for module in (ours, theirs):
        weights = torch.linspace(1, 2, 6, requires_grad=True) if mode == "sum" else None
        output = module(ids, offsets, weights)
        (output - 1).square().sum().backward()
        results.append((output, getattr(weights, "grad", None)))
    assert_close(*results)
    assert_one_step_agrees(store, theirs)
    with pytest.raises(ebbkv.InvalidArgumentError, match="offsets must rise"):
        ours(ids, torch.tensor([0, -2]))


def test_a_nested_input_gives_nested_rows(store):
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]))
    theirs = like(store, torch.nn.Embedding(10, 3))
    assert_close(Embedding(store, "none")(ids).unbind(), theirs(ids).unbind())


def test_negatives_train_only_the_rows_that_exist(store):
    theirs, ids = like(store, torch.nn.Embedding(10, 3, 0)), torch.tensor([0, 3, 3])
    for output in (Embedding(store, "none")(ids, touch=False), theirs(ids)):
        (output - 1).square().sum().backward()
    assert_one_step_agrees(store, theirs)
    assert not store.read("t", [3], details=True)[2]["counts"].any()


@pytest.mark.parametrize("training", [True, False])
def test_weights_train_over_frozen_rows(store, training):
    theirs, grads = like(store, torch.nn.EmbeddingBag(10, 3, mode="sum", padding_idx=0)), []
    for module in (EmbeddingBag(store, "sum"), theirs):
        weights = torch.ones(1, 2, requires_grad=True)
        module.train(training).requires_grad_(False)
        assert not module(torch.tensor([[1, 2]])).requires_grad
        module(torch.tensor([[1, 2]]), None, weights).sum().backward()
        grads.append(weights.grad)
    assert_close(*grads)
    assert store.stats()["open_batches"] == 0
    assert_one_step_agrees(store, theirs)


@pytest.mark.parametrize("exposed", [True, False])
def test_a_module_discards_only_its_own_gradients(store, exposed):
    theirs = like(store, torch.nn.Embedding(10, 3, 0))
    kept, zeroed = (Embedding(store, "sum", expose_parameter=exposed) for _ in range(2))
    (kept(ONE) + zeroed(ONE) + theirs(ONE)).sum().backward()
    zeroed.zero_grad()
    assert_one_step_agrees(store, theirs)
    assert len(list(kept.parameters())) == exposed


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_dense_optimizer_discards_a_bad_batch_but_not_one_that_it_has_used(store, set_to_none):
    theirs, ours = like(store, torch.nn.Embedding(10, 3, 0)), Embedding(store, "sum")
    dense = torch.optim.AdamW(ours.parameters(), foreach=True)
    Optimizer(store)
    ours(ONE + 1).sum().backward()
    dense.zero_grad(set_to_none)
    (ours(ONE) + theirs(ONE)).sum().backward()
    dense.step()
    dense.zero_grad(set_to_none)
    assert_one_step_agrees(store, theirs)


def by_hand(parameters):
    norm = sum(p.grad.detach().data.norm(2) ** 2 for p in parameters) ** 0.5
    for p in parameters:
        assert torch.isfinite(p.grad).all() and not p.grad.isnan().any()
        p.grad /= norm
        p.grad.data *= 0.5
    return norm


def by_torchrec(parameters):
    keyed = KeyedOptimizerWrapper(dict(enumerate(parameters)), lambda p: torch.optim.SGD(p, 0))
    GradientClippingOptimizer(keyed, GradientClipping.NORM, 0.5).step()


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.5),
        lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=False),
        lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 1e3, error_if_nonfinite=True),
        by_hand,
        by_torchrec,
    ],
)
def test_clipping_takes_one_norm_over_tied_modules(store, clip):
    theirs, ids = like(store, torch.nn.Embedding(10, 3, 0)), torch.tensor([1, 2, 1])
    tied, norms = torch.nn.ModuleList(Embedding(store, name) for name in ("sum", "none")), []
    for modules in (tied, torch.nn.ModuleList([theirs, theirs])):
        scale = torch.ones(3, requires_grad=True)
        (modules[0](ids) * modules[1](ids.flip(0).roll(1)) * scale).sum().backward()
        norms.append(clip([scale, *modules.parameters()]))
    assert_close(*norms)
    assert_one_step_agrees(store, theirs)


def test_backward_reaches_the_rows_through_their_parameter(store):
    theirs = like(store, torch.nn.Embedding(10, 3, 0))
    ours = Embedding(store, "sum").to("cpu").float()
    ours.load_state_dict(Embedding(store, "sum").state_dict(), assign=True)
    for module in (ours, theirs):
        module(ONE).sum().backward(inputs=list(module.parameters()))
    assert_one_step_agrees(store, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_pass_sees_the_same_rows_and_counts_once(store, reentrant):
    rows, scale, seen = Embedding(store, "none"), torch.ones(3, requires_grad=True), []

    def loss(scale):
        seen.append(rows(ONE))
        return (seen[-1] * scale).square().sum()

    checkpoint(loss, scale, use_reentrant=reentrant).backward()
    Optimizer(store).step()
    trained, _, details = store.read("t", ONE, details=True)
    assert len(seen) == 2 and seen[0].all() and torch.equal(*seen)
    assert_close(torch.from_numpy(trained), 0.8 * seen[0])
    assert details["counts"] == 1


def on_gradient(operation):
    def idiom(module):
        module(ONE).sum().backward()
        operation(module.rows)

    return idiom


def clip_while_scaled(module):
    scaler, optimizer = torch.amp.GradScaler("cpu"), Optimizer(module.store)
    scaler.scale(module(ONE).sum()).backward()
    clip_grad_norm_([], 1, optimizer=optimizer)
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("idiom", "advice"),
    [
        (lambda m: m.weight, "store.read"),
        (lambda m: setattr(m, "weight", torch.nn.Parameter(torch.ones(2, 3))), "store.write"),
        (lambda m: torch.nn.utils.weight_norm(m), "store.read"),
        (lambda m: torch.nn.init.normal_(m.rows), "table's initializer"),
        (lambda m: torch.nn.init.trunc_normal_(m.rows), "table's initializer"),
        (lambda m: m.rows.data.uniform_(), "table's initializer"),
        (lambda m: m.rows.detach().__isub__(1), "table's initializer"),
        (lambda m: setattr(m.rows, "data", torch.ones(2, 3)), "table's initializer"),
        (lambda m: torch._foreach_lerp_([m.rows.data], [torch.ones(0)], 0.1), "store.write"),
        (lambda m: m.rows.detach().clone(), "state_dict"),
        (lambda m: pickle.dumps(dict(m.named_parameters())), "state_dict"),
        (lambda m: m.num_embeddings, "any 64-bit id"),
        (lambda m: m.reset_parameters(), "store.erase"),
        (lambda m: torch.nn.Sequential(m).half(), "Cast the output"),
        (lambda m: m.to(torch.float64), "Cast the output"),
        (lambda m: copy.deepcopy(torch.nn.Sequential(m)), "second model"),
        (lambda m: pickle.dumps(m), "ebbkv.torch.save"),
        (lambda m: Embedding(10, 3), "expected an ebbkv.Store"),
        (lambda m: Embedding(m.store, "sum", max_norm=1.0), "normalize"),
        (lambda m: Embedding(m.store, "sum", scale_grad_by_freq=True), "hook"),
        (lambda m: Embedding(m.store, "sum", padding_idx=2**64), "64-bit id"),
        (lambda m: EmbeddingBag(m.store, "sum", mode="max"), "pooling"),
        (lambda m: Embedding.from_pretrained(torch.ones(2, 3)), "load_state_dict"),
        (lambda m: torch.jit.trace(m.eval(), ONE), "torch.export"),
        (lambda m: torch.jit.script(m), "torch.export"),
        (lambda m: make_fx(m.eval())(ONE), "torch.export"),
        (lambda m: torch.fx.symbolic_trace(torch.nn.Sequential(m)), "torch.export"),
        (lambda m: torch.export.export(m, (ONE,)), r"eval\(\)"),
        (lambda m: torch.vmap(m)(ONE), "look the rows up first"),
        (lambda m: torch.autograd.grad(m(ONE).sum(), list(m.parameters())), "that of the output"),
        (lambda m: dsd.get_state_dict(m, Optimizer(m.store)), "ebbkv.torch.save"),
        (
            lambda m: dsd.set_optimizer_state_dict(m, Optimizer(m.store), {"state": {}}),
            "ebbkv.torch.save",
        ),
        (on_gradient(lambda p: torch.nn.utils.clip_grad_value_(p, 1)), "hook"),
        (on_gradient(lambda p: torch.nn.utils.clip_grad_norm_(p, 1, "inf")), "order inf"),
        (on_gradient(lambda p: (p.grad**2).sum()), r"norm\(\)"),
        (on_gradient(lambda p: p.grad.add_(1)), "hook"),
        (on_gradient(lambda p: p - p.grad), "hook"),
        (lambda m: Optimizer(m.store, dense=torch.optim.LBFGS(m.parameters())), "one update"),
        (lambda m: Optimizer(m.store, dense=m.parameters()), "must be an optimizer"),
        (clip_while_scaled, "unscale_"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(store, idiom, advice):
    with pytest.raises(ebbkv.Error, match=advice):
        idiom(Embedding(store, "sum"))


class Served(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.rows = Embedding(store, "none", 0)
        self.bags = EmbeddingBag(store, "mean", 0)
        self.head = torch.nn.Linear(3, 1)

    def forward(self, ids):
        return self.head(self.rows(ids).sum(1) * self.bags(ids))


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
def test_a_compiled_model_reads_the_rows_as_they_are_now(store, how):
    model, example = Served(store).eval(), torch.ones(2, 4, dtype=torch.int64)
    if how == "compile":
        program = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        exported = torch.export.export(
            model, (example,), None, dynamic_shapes=shapes, strict=how != "export"
        )
        program = exported.module()
    for samples in (2, 5):
        store.write("t", range(10), torch.randn(10, 3))
        ids = torch.randint(12, (samples, 4))
        assert_close(program(ids), model(ids))


def test_a_compiled_model_trains_in_eval(store):
    theirs, ids = like(store, torch.nn.Embedding(10, 3, 0)), torch.tensor([0, 3, 3, 4])
    scale, module = torch.rand(3, requires_grad=True), Embedding(store, "none", 0).eval()
    program = torch.compile(lambda: module(ids) * scale, backend="aot_eager", fullgraph=True)
    torch.autograd.grad(program().sum(), scale)
    (program() + theirs(ids) * scale).square().sum().backward()
    assert_one_step_agrees(store, theirs)


def test_an_exported_program_finds_a_new_store_on_its_path(tmp_path):
    table = {"name": "t", "dim": 3, "features": ["none", "mean"]}
    ids, file = torch.tensor([[1, 2]]), io.BytesIO()
    with ebbkv.Store(path=tmp_path, tables=[table]) as store:
        model = Served(store)
        expected = model(ids)
        torch.export.save(torch.export.export(model.eval(), (ids,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    with pytest.raises(ebbkv.StateError, match="open one store on"):
        program(ids)
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        Served(reader)
        assert_close(program(ids), expected)
