"""The Whole promise: every use of a state_dict's entry gives the real rows, or is refused."""

import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ebbkv
from ebbkv.torch import Embedding, EmbeddingBagCollection, Optimizer, load, save
from support import SPILLING, resident_bytes
from torch_support import assert_close, contents

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KEY, COUNT, DIM = "0.rows", 90, 4


class Job:
    def __init__(self, store, **options):
        self.store = store
        self.model = torch.nn.Sequential(Embedding(store, next(iter(store.tables)), **options))
        self.optimizer = Optimizer(store)

    def train(self, ids, steps=3):
        for _ in range(steps):
            (self.model(torch.as_tensor(ids)) - 1).square().sum().backward()
            self.optimizer.step()
        return self

    @property
    def entry(self):
        return self.model.state_dict()[KEY]

    @torch.no_grad()
    def weight(self):
        return self.model(torch.arange(COUNT))


@pytest.fixture
def new_job(open_store):
    def new(name="t", dim=DIM, optimizer="adam", expose_parameter=True, **config):
        store = open_store(
            {"name": name, "dim": dim}, optimizer=optimizer, eviction=SPILLING, **config
        )
        return Job(store, expose_parameter=expose_parameter)

    return new


@pytest.fixture
def job(new_job):
    """Most of its rows are on disk."""
    trained = new_job().train(range(COUNT)).train(range(10), 5)
    assert trained.store.stats()["tables"]["t"]["rows_on_disk"] > 0
    return trained


def through_torch_save(state, folder):
    torch.save(state, folder / "file")
    return torch.load(folder / "file")


def through_safetensors(state, folder):
    safetensors.torch.save_file(state, folder / "file")
    return safetensors.torch.load_file(folder / "file")


def through_a_save_of_a_copy(state, folder):
    save(copy.deepcopy(state), folder / "save")
    dcp_to_torch_save(folder / "save", folder / "file")
    return torch.load(folder / "file")


def each(operation):
    return lambda state, _: {key: operation(value) for key, value in state.items()}


COPIES = {
    "torch.save": through_torch_save,
    "safetensors": through_safetensors,
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "a copy's file": lambda state, folder: through_torch_save(copy.deepcopy(state), folder),
    "a copy's save": through_a_save_of_a_copy,
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
    "clone": each(lambda value: value.detach().cpu().clone()),
    "torch.clone": each(lambda value: torch.clone(value.data.contiguous())),
    "to": each(lambda value: value.to("cpu", copy=True)),
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_brings_back_every_row_and_detail(job, new_job, tmp_path, way):
    then, kept = contents(job.store), COPIES[way](job.model.state_dict(), tmp_path)
    expected = job.train(range(80, 120)).weight()
    other = new_job("another name", expose_parameter=False).train(range(200, 300), 1)
    for target in (job, other):
        assert tuple(target.model.load_state_dict(kept)) == ([], [])
        np.testing.assert_equal(contents(target.store), then)
        # The next updates need the moments, and the count of steps that corrects them.
        assert torch.equal(target.train(range(80, 90)).weight()[:80], expected[:80])
        assert torch.equal(target.weight(), expected)


def test_an_entry_is_a_view_like_any_other(job, new_job, tmp_path):
    state, other = job.model.state_dict(), new_job()
    for way in (through_safetensors, through_safetensors, through_torch_save, lambda s, _: s):
        job.store.write("t", [1], torch.rand(1, DIM))
        other.model.load_state_dict(way(state, tmp_path))
        assert torch.equal(other.weight(), job.weight())


def test_numpy_reads_the_saved_rows_without_ebbkv(job, tmp_path):
    packed = through_torch_save(job.model.state_dict(), tmp_path)[KEY]
    with np.load(io.BytesIO(packed.numpy())) as columns:
        assert sorted(columns["0/ids"]) == list(range(COUNT))
        assert_close(
            torch.from_numpy(columns["0/rows"]), job.weight()[columns["0/ids"].astype(int)]
        )


def dcp_load(state, folder):
    dcp.save({KEY: torch.ones(COUNT, DIM)}, checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)


W = torch.ones(COUNT, DIM)
OPERATIONS = [
    *(lambda e: e + 1, lambda e: 2 * e, lambda e: W - e, lambda e: W @ e, lambda e: -e),
    *(lambda e: e[0], lambda e: e[:], list, len, int, float, bool, lambda e: e.T),
    *(
        lambda e: e.item(),
        lambda e: e.tolist(),
        lambda e: e.numpy(),
        np.asarray,
        np.array,
        np.linalg.norm,
    ),
    *(lambda e: e.float(), lambda e: e.half(), lambda e: e.to(torch.float32), lambda e: e.to(W)),
    *(lambda e: e.sum(), lambda e: e.norm(), lambda e: e.view(-1), lambda e: e.expand(2, 2)),
    *(lambda e: e == 0, lambda e: torch.equal(e, e), lambda e: e.to("meta"), torch.tensor),
    *(torch.zeros_like, torch.isfinite, lambda e: torch.cat([e, e]), lambda e: torch.stack([W, e])),
    *(lambda e: W.clone().add_(e), lambda e: W.clone().lerp_(e, 0.5), torch.from_dlpack),
    *(
        lambda e: W.clone().__setitem__(slice(None), e),
        lambda e: torch._foreach_copy_([W + 0], [e]),
    ),
    *(lambda e: torch.nn.functional.embedding(torch.tensor([0]), e), torch.nn.Parameter),
    *(torch.nn.Embedding.from_pretrained, lambda e: torch.as_tensor(e, dtype=torch.float32)),
    lambda e: torch.nn.Embedding(COUNT, DIM).load_state_dict({"weight": e}),
    *(lambda e: torch.zeros(COUNT - 1, DIM).copy_(e), lambda e: torch.zeros(COUNT, 1).copy_(e)),
    # As a destination:
    *(lambda e: e.zero_(), lambda e: e.fill_(1), lambda e: e.mul_(2), lambda e: e.data.add_(W)),
    *(lambda e: e.__setitem__(0, 1), torch.nn.init.normal_, lambda e: torch.add(W, W, out=e)),
    *(lambda e: setattr(e, "data", W), lambda e: e.copy_(torch.ones(DIM)), lambda e: e.resize_(0)),
    lambda e: np.copyto(e.numpy(), 0),
]


def test_what_cannot_give_the_rows_is_refused_and_changes_nothing(job, tmp_path):
    then = contents(job.store)
    through_dcp = [
        lambda e: dcp.save({KEY: e}, checkpoint_id=tmp_path / "saved"),
        lambda e: dcp.async_save({KEY: e}, checkpoint_id=tmp_path / "saved").result(),
        lambda e: dcp_load({KEY: e}, tmp_path / "stock"),
    ]
    for entry in (job.entry, job.entry.clone()):
        for place, operation in enumerate(OPERATIONS + through_dcp):
            with pytest.raises((ebbkv.Error, dcp.CheckpointException, AssertionError)) as caught:
                operation(entry)
            # from_pretrained asserts that there are two dimensions.
            assert "ebbkv.torch." in str(caught.value) or "2-dim" in str(caught.value), place
    np.testing.assert_equal(contents(job.store), then)
    assert not (tmp_path / "saved/.metadata").exists()


def test_copy_moves_rows_in_both_directions(job, new_job):
    for entry in (job.entry, job.entry.clone()):
        weight = torch.ones(COUNT + 5, DIM, dtype=torch.float64).copy_(entry)
        assert torch.equal(weight[:COUNT].float(), job.weight()) and not weight[COUNT:].any()
    other, best = new_job().train([1000]), new_job().entry.clone()
    other.entry.copy_(best.copy_(job.entry))
    np.testing.assert_equal(contents(other.store), contents(job.store))
    job.entry.copy_(W[:7] * 3)
    assert job.weight().sum(1).tolist() == [3 * DIM] * 7 + [0] * (COUNT - 7)
    assert not job.store.read("t", range(7), details=True)[2]["state"].any()


def test_a_plain_module_never_takes_saved_rows_for_a_weight(job, tmp_path):
    packed = through_torch_save(job.model.state_dict(), tmp_path)[KEY]
    with pytest.raises(RuntimeError, match="size mismatch"):
        torch.nn.Embedding(COUNT, DIM).load_state_dict({"weight": packed})
    save({"weight": job.entry}, tmp_path / "save")
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"weight": W.clone()}, checkpoint_id=tmp_path / "save")


def test_a_refused_load_changes_no_row(job, new_job, tmp_path):
    packed = through_torch_save(new_job().train(range(5)).model.state_dict(), tmp_path)[KEY]
    flipped, then = packed.clone(), contents(job.store)
    flipped[bytes(packed).index(b"0/rows.npy") + 200] ^= 1
    for value, cause in [
        (flipped, "fails its checksum"),
        (packed[:-30], "damaged"),
        ((packed + packed) / 2, "unchanged"),
        (new_job(dim=3).entry, "dim 3 in the state_dict, but 4 here"),
        (torch.ones(5, 3), "has dim 4"),
        (W * torch.inf, "NaN or infinity"),
        ([1, 2], "this list"),
    ]:
        with pytest.raises(ebbkv.Error, match=cause):
            job.model.load_state_dict({KEY: value})
    assert job.model.load_state_dict({}, strict=False).missing_keys == [KEY]
    np.testing.assert_equal(contents(job.store), then)


def test_another_optimizer_takes_the_weights_and_starts_anew(job, new_job):
    other = new_job(optimizer="adagrad").train(range(5))
    other.model.load_state_dict(job.model.state_dict())
    assert torch.equal(other.weight(), job.weight())
    assert not other.store.read("t", range(5), details=True)[2]["state"].any()


def test_a_gradient_outlasts_a_load_as_in_pytorch(new_job):
    job = new_job(optimizer={"type": "sgd", "lr": 1}).train([1])
    kept, expected = copy.deepcopy(job.model.state_dict()), job.weight()[1] - 1
    job.train([1]).model(torch.tensor([1])).sum().backward()
    job.model.load_state_dict(kept)
    job.optimizer.step()
    assert_close(job.weight()[1], expected)


def test_a_readonly_store_takes_only_the_rows_that_it_serves(job, tmp_path):
    kept = copy.deepcopy(job.model.state_dict())
    job.store.checkpoint(tmp_path)
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        served = torch.nn.Sequential(Embedding(reader, "t"))
        served.load_state_dict(kept)
        job.store.erase("t", [3])
        for other in (job.entry.clone(), job.train([3]).entry):
            with pytest.raises(ebbkv.StateError, match="readonly"):
                served.load_state_dict({KEY: other})


def test_rows_that_do_not_fit_in_free_memory_are_refused(open_store, tmp_path):
    store = open_store({"name": "t", "dim": 256}, optimizer="sgd")
    store.write("t", range(40_000), np.ones((40_000, 256), np.float32))
    store.set_policy({"memory": {"limit": f"{resident_bytes()}B"}})
    used = resident_bytes() - store.stats()["memory"]["free_bytes"]
    store.set_policy({"memory": {"limit": f"{used + (30 << 20)}B"}})
    state = Embedding(store, "t").state_dict()
    for way in ("torch.save", "deepcopy", "safetensors"):
        with pytest.raises(ebbkv.NoMemoryError, match=r"ebbkv\.torch\.save"):
            COPIES[way](state, tmp_path)
    save(state, tmp_path / "save")


def test_collections_take_their_own_state_and_torchrecs():
    def tables(names):
        return [torchrec.EmbeddingBagConfig(9, DIM, name) for name in names]

    stock, ours, other = (
        kind(tables(names))
        for kind, names in [
            (torchrec.EmbeddingBagCollection, "ab"),
            *((EmbeddingBagCollection, names) for names in ("ab", "ba")),
        ]
    )
    ours.load_state_dict(stock.state_dict())
    other.load_state_dict(ours.state_dict())
    features = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(4), lengths=torch.ones(4).long())
    assert_close(other(features).to_dict(), stock(features).to_dict())
    with pytest.raises(ebbkv.IncompatibleError, match="has the tables"):
        EmbeddingBagCollection(tables("ac")).load_state_dict(ours.state_dict())


@pytest.mark.parametrize("expose_parameter", [True, False])
def test_get_and_set_state_dict_see_through_a_wrapper(new_job, tmp_path, expose_parameter):
    def parts(job):
        model = torch.compile(torch.nn.Sequential(job.model, torch.nn.Linear(DIM, 1)))
        return model, torch.optim.Adam(model.parameters())

    first, second = (new_job(expose_parameter=expose_parameter) for _ in range(2))
    first.train(range(9)).model.zero_grad()
    save(dict(zip("mo", dsd.get_state_dict(*parts(first)), strict=True)), tmp_path)
    target = parts(second)
    state = dict(zip("mo", dsd.get_state_dict(*target), strict=True))
    load(state, tmp_path)
    dsd.set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert torch.equal(second.weight(), first.weight())


def test_a_step_saved_by_release_0_2_leads_to_its_checkpoint(new_job, tmp_path):
    job, old = new_job(path=tmp_path / "path").train([1]), {"0._extra_state": torch.tensor(3)}
    dcp.save(old, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(ebbkv.IncompatibleError, match="This store has no checkpoint"):
        new_job().model.load_state_dict(old)
    job.store.checkpoint()
    job.train([1])
    with pytest.raises(ebbkv.IncompatibleError, match=r"store.restore\(3\)"):
        load(job.model.state_dict(), tmp_path / "dcp")
    job.store.restore(3)
    job.model.load_state_dict(old)
    load(job.model.state_dict(), tmp_path / "dcp")
