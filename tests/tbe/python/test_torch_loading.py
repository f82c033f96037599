"""ebbkv.torch.load into other models than the one that was saved, and saves as paths."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

import ebbkv
import ebbkv.torch
from support import ROOT, on_ranks, run
from torch_support import contents

COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
IDS = torch.tensor([1, 2, 8])
RATES = {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}


class Model(torch.nn.Module):
    """Its tables lie before and after the dense layer, whose place among the parameters moves."""

    def __init__(self, tables):
        super().__init__()
        first, *others = tables.items()
        self.tables = torch.nn.ModuleDict([first])
        self.dense = torch.nn.Linear(4, 1)
        self.more = torch.nn.ModuleDict(others)

    def forward(self):
        return self.dense(sum(t(IDS) for t in (*self.tables.values(), *self.more.values())))


def on(store):
    return Model({name: ebbkv.torch.Embedding(store, name) for name in store.tables})


def job(open_store, names, **more):
    store = open_store(
        *({"name": n, "dim": 4, "optimizer": {"lr": RATES[n]}} | more for n in names)
    )
    model = on(store)
    optimizer = ebbkv.torch.Optimizer(store, torch.optim.Adam(model.parameters()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    return store, {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"]().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()


@pytest.fixture
def saved(open_store, tmp_path):
    store, state = job(open_store, "abc")
    train(state, 2)
    ebbkv.torch.save(state, tmp_path / "saved")
    return store, state


@pytest.mark.parametrize(
    ("names", "rename", "missing", "skipped", "rates"),
    [
        ("ac", None, [], ["b"], [0.1, 0.3]),
        ("acd", None, ["d"], ["b"], [0.1, 0.3, 0.4]),
        ("abcd", None, ["d"], [], [0.1, 0.2, 0.3, 0.4]),
        ("adc", {"b": "d"}, [], [], [0.1, 0.2, 0.3]),
    ],
)
def test_training_goes_on_with_other_tables(
    saved, open_store, tmp_path, names, rename, missing, skipped, rates
):
    old_store, old = saved
    store, state = job(open_store, names)
    for name in names:
        store.write(name, [5], np.ones((1, 4)))
    if missing:
        with pytest.raises(ebbkv.IncompatibleError, match=r"model\.more\.d\.weight.*strict=False"):
            ebbkv.torch.load(state, tmp_path / "saved")
    loaded = ebbkv.torch.load(state, tmp_path / "saved", strict=not missing, rename=rename)
    assert loaded == (missing, skipped)
    expected = dict(zip("abc", contents(old_store), strict=True))
    for name, found in zip(names, contents(store), strict=True):
        if name in missing:
            assert found["ids"] == [5] and found["rows"].all()
        else:
            np.testing.assert_equal(found, expected["b" if name == "d" else name])
    moments = [s["optimizer"].state[s["model"].dense.weight]["exp_avg"] for s in (state, old)]
    assert torch.equal(*moments) and torch.equal(state["model"].dense.bias, old["model"].dense.bias)
    train(state)
    assert [group["lr"] for group in state["optimizer"].param_groups[1:]] == [r / 8 for r in rates]


def test_load_converts_and_reports_dense_values_too(saved, open_store, tmp_path):
    store, state = job(open_store, "abc", dtype="fp16", optimizer="adam")
    model = state["model"]
    model.dense.bias, model.extra = None, torch.nn.Parameter(torch.ones(1))
    for options, cause in [({}, r"no model\.extra"), ({"rename": {"x": "a"}}, "rename has 'x'")]:
        with pytest.raises(ebbkv.IncompatibleError, match=cause):
            ebbkv.torch.load({"model": model}, tmp_path / "saved", **options)
    assert not store.read("a", IDS)[1].any()
    loaded = ebbkv.torch.load({"model": model}, tmp_path / "saved", strict=False)
    assert (loaded.missing, loaded.skipped) == (["model.extra"], ["model.dense.bias"])
    rows, _, details = store.read("b", IDS, details=True)
    assert (rows == np.float16(saved[0].read("b", IDS)[0])).all() and not details["state"].any()


def test_plain_embeddings_take_the_rows_if_all_ids_fit(saved, tmp_path):
    def plain(rows):
        return Model({name: torch.nn.Embedding(rows, 4) for name in "adc"})

    small, model = plain(8), plain(9)
    before = small.tables["a"].weight.clone()
    with pytest.raises(ebbkv.IncompatibleError, match="has the id 8, but"):
        ebbkv.torch.load({"model": small}, tmp_path / "saved", rename={"b": "d"})
    assert torch.equal(small.tables["a"].weight, before)
    assert ebbkv.torch.load({"model": model}, tmp_path / "saved", rename={"b": "d"}) == ([], [])
    assert torch.equal(model(), saved[1]["model"]()) and not model.more["d"].weight[3].any()


def test_a_save_is_converted_pushed_and_served_with_its_dense_part(saved, tmp_path):
    (store, state), folder, server = saved, tmp_path / "saved", tmp_path / "server"

    def publish():
        ebbkv.convert(folder, tmp_path / "int8", dtype="int8", optimizer="none")
        ebbkv.push(tmp_path / "int8", tmp_path / "url")
        ebbkv.pull(tmp_path / "url", server)

    publish()
    with ebbkv.Store(path=server, readonly=True) as reader, torch.no_grad():
        model = on(reader).eval()
        for source in (server, server, folder):
            ebbkv.torch.load({"model": model}, source)
            assert reader.stats()["step"] == store.stats()["step"]
            assert torch.equal(model.dense.weight, state["model"].dense.weight)
            torch.testing.assert_close(model(), state["model"](), atol=0.01, rtol=0)
            with torch.enable_grad():
                train(state)
            ebbkv.torch.save(state, folder)
            with pytest.raises(ebbkv.StateError, match="readonly"):
                ebbkv.torch.load({"model": model}, folder)
            assert not torch.equal(model.dense.weight, state["model"].dense.weight)
            publish()


def test_a_save_is_a_path(saved, open_store, tmp_path):
    (store, state), folder = saved, tmp_path / "saved"
    assert "Tables at step 2" in run(COMMAND, "info", folder)
    other = job(open_store, "ab")[0]
    assert other.restore(dir=folder) == 2
    ebbkv.push(folder, tmp_path / "url")
    ebbkv.pull(tmp_path / "url", tmp_path / "pulled")
    resumed = job(open_store, "abc")[1]
    ebbkv.torch.load(resumed, tmp_path / "pulled")
    with ebbkv.Store(path=folder, readonly=True) as reader:
        for each in (state, resumed):
            train(each)
        assert torch.equal(resumed["model"](), state["model"]())
        ebbkv.torch.save(state, folder)
        assert all(map(os.path.exists, reader.files().values())) and reader.refresh() == 3
    ebbkv.torch.save(state, folder)
    assert len(list(folder.glob("ebbkv/checkpoints/*"))) == len(list(folder.glob("state-*"))) == 1
    with ebbkv.Store(path=folder, tables=store.config["tables"]) as trainer:
        np.testing.assert_equal(contents(trainer), contents(store))
        with pytest.raises(ebbkv.InvalidArgumentError, match="own path"):
            ebbkv.torch.save({"model": on(trainer)}, folder)


def test_load_sees_what_was_written_to_a_save_as_a_path(saved, open_store, tmp_path):
    (old_store, old), folder = saved, tmp_path / "saved"
    store, state = job(open_store, "ab")

    def loaded_ids():
        ebbkv.torch.load(state, folder)
        assert torch.equal(state["model"].dense.weight, old["model"].dense.weight)
        return IDS[store.read("a", IDS)[1]].tolist()

    with ebbkv.Store(path=folder, tables=old_store.config["tables"]) as trainer:
        trainer.erase("a", [2])
    assert loaded_ids() == [1, 8]
    with ebbkv.Store(path=folder, tables=old_store.config["tables"]) as trainer:
        trainer.erase("a", [1])
        (tmp_path / "note").write_text("It takes the place of the attached dense part.")
        trainer.checkpoint(files={"note": tmp_path / "note"})
        assert loaded_ids() == [8]
        trainer.step()
    with pytest.raises(ebbkv.IncompatibleError, match=r"of step 2, .* of step 3, .* remove"):
        loaded_ids()

    train(old)
    ebbkv.torch.save(old, folder)
    assert loaded_ids() == [1, 2, 8]
    train(old)
    ebbkv.torch.save(old, tmp_path / "later")
    ebbkv.convert(tmp_path / "later", folder, tables=["a", "b"])
    assert loaded_ids() == [1, 2, 8] and store.stats()["step"] == 4


def test_rows_that_were_trained_for_a_mean_are_not_summed_by_default(open_store, tmp_path):
    def bags(name="t", **more):
        return ebbkv.torch.EmbeddingBag(open_store({"name": name, "dim": 1, **more}), name)

    (trained := bags(pooling="mean")).store.write("t", [1, 2], [[1], [3]])
    ebbkv.torch.save({"model": trained}, folder := tmp_path / "saved")
    for load in (
        lambda model: model.load_state_dict(trained.state_dict()),
        lambda model: ebbkv.torch.load({"model": model}, folder, rename={"t": "u"}),
    ):
        with pytest.raises(ebbkv.IncompatibleError, match=r"`pooling: mean`.* Name `mean`"):
            load(plain := bags("u"))
        assert not plain.store.read("u", [1])[1].any()
        for pooling, output in (("mean", 2), ("sum", 4)):
            load(named := bags("u", pooling=pooling))
            assert named(torch.tensor([[1, 2]])).item() == output
    with pytest.raises(ebbkv.UnsupportedError, match="give it `pooling: mean`") as refusal:
        ebbkv.torch.EmbeddingBag(plain.store, "u", mode="mean")
    assert refusal.type is ebbkv.UnsupportedError


def test_slips_on_the_way_from_a_stock_model_to_a_server_say_what_to_do(saved, tmp_path):
    state = saved[1]
    with pytest.raises(ebbkv.IncompatibleError, match=r"optimizer\.dense.*load_from_checkpoint"):
        state["optimizer"].load_state_dict(state["optimizer"].dense.state_dict())
    torch.save(state["model"].state_dict(), file := tmp_path / "last.ckpt")
    for call in (ebbkv.convert, ebbkv.push):
        with pytest.raises(ebbkv.InvalidArgumentError, match=r"is a file.*ebbkv\.torch\.save"):
            call(file, tmp_path / "elsewhere")
    reader = ebbkv.Store(path=tmp_path / "saved", readonly=True)
    with reader, pytest.raises(ebbkv.StateError, match=r"readonly.*eval\(\)"):
        on(reader)()


def test_a_save_that_would_not_travel_whole_is_refused(tmp_path):
    stored = ROOT / "tests/tbe/python/stored/0.2.0"
    for name, cause in (("sharders", "no dense part"), ("modules", "several stores")):
        folder = shutil.copytree(stored / name, tmp_path / name)
        for call in (ebbkv.push, ebbkv.convert):
            with pytest.raises(ebbkv.Error, match=cause):
                call(folder, tmp_path / "elsewhere")
    assert ebbkv.Store(path=tmp_path / "sharders", readonly=True).stats()["step"] == 6


class ByRows(EmbeddingBagCollectionSharder):
    def sharding_types(self, _device):
        return ["row_wise"]


def between_collections(rank, folder):
    def tables(names):
        return [torchrec.EmbeddingBagConfig(10, 4, name, feature_names=[name]) for name in names]

    def stock(names, device="meta"):
        collection = torchrec.EmbeddingBagCollection(tables(names), device=torch.device(device))
        return torch.nn.ModuleDict({"bags": collection})

    def sharded(model, sharders=None):
        sharders = sharders or ebbkv.torch.sharders(model, config={"optimizer": "sgd"})
        return DistributedModelParallel(model, device=torch.device("cpu"), sharders=sharders)

    def output(model, names):
        ids = IDS.repeat(len(names)) + rank
        batch = torchrec.KeyedJaggedTensor(list(names), ids, lengths=torch.ones_like(ids))
        pooled = getattr(model, "module", model)["bags"](batch)
        return torch.cat([pooled[name] for name in names], dim=1)

    trained = sharded(stock("abc"))
    output(trained, "abc").sum().backward()
    ebbkv.torch.save({"model": trained}, folder / "moved")
    ours = torch.nn.ModuleDict({"bags": ebbkv.torch.EmbeddingBagCollection(tables("ad"))})
    with torch.no_grad():
        expected = output(trained, "abc")[:, :8]
        for model in (
            ours,
            stock("ad", "cpu"),
            sharded(stock("ad"), [ByRows()]),
        ):
            loaded = ebbkv.torch.load({"model": model}, folder / "moved", rename={"b": "d"})
            assert loaded == ([], ["c"]) and torch.equal(output(model, "ad"), expected)
        ebbkv.torch.save({"model": ours}, folder / "ours")
        ebbkv.torch.load({"model": (again := sharded(stock("ad")))}, folder / "ours")
        assert expected.any() and torch.equal(output(again, "ad"), expected)


def test_a_save_loads_into_every_kind_of_collection_on_two_ranks(tmp_path):
    on_ranks(2, between_collections, tmp_path)
