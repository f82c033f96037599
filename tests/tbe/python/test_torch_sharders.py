"""A stock TorchRec trainer against the same trainer with our sharders.

Starting ranks is slow, so each number of them starts once, and runs a series of checks.
"""

import inspect
import logging.handlers
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.utils.checkpoint
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import KVZCHTBEConfig
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules.embedding_configs import TimestampBasedEvictionPolicy

import ebbkv
from ebbkv.torch import load, save, sharders, store_of
from support import SPILLING, on_ranks, resident_bytes
from torch_support import assert_close
from trainer import SHARDING, TABLES, Trainer, batch_at, pipeline_type

SOME = ["products", "histories"]
SPILLS = [{"eviction": SPILLING}]
AT_RATE_1 = {"threads": 1, "optimizer": {"lr": 1}}
# Older releases of TorchRec lack this option.
FREE_EARLY = {
    name: True
    for name in inspect.signature(TrainPipelineSparseDist.__init__).parameters
    if name == "free_features_storage_early"
}
WARM, HALF, END = 5, 55, 105


def stock_losses(folder):
    """Of the steps from WARM to END. It leaves its checkpoint of step WARM."""
    trainer = Trainer()
    trainer.train(range(WARM))
    dcp.save(trainer.state, checkpoint_id=folder / "stock")
    return trainer.train(range(WARM, END))


def total(store, counter):
    return store.all_reduce([sum(t[counter] for t in store.stats()["tables"].values())])[0]


def matches_stock(folder, expected, moved, **options):
    trainer = Trainer(moved, SPILLS)
    load(trainer.state, folder / "stock")
    first = trainer.train(range(WARM, HALF), **options)
    save(trainer.state, folder / f"ours-{bool(moved)}")
    losses = torch.cat((first, trainer.train(range(HALF, END), **options)))
    assert_close(losses, expected)
    assert list(trainer.store.tables) == (moved or TABLES)
    assert total(trainer.store, "disk_reads") > 1000 and trainer.store.stats()["step"] == 100
    print(f"the losses differ by at most {(losses - expected).abs().max():.1e}")


def all_tables_match_stock(folder, expected):
    matches_stock(folder, expected, None)


def some_tables_match_stock(folder, expected):
    matches_stock(folder, expected, SOME, **FREE_EARLY)


def it_resumes_from_a_save_of_two_ranks(folder, _):
    expected = torch.load(folder.with_name("2") / "losses-0")
    for saved, moved in (("ours-False", None), ("ours-True", SOME), ("ours-True", None)):
        trainer = Trainer(moved, SPILLS)
        load(trainer.state, folder.with_name("2") / saved)
        assert trainer.store.stats()["step"] == HALF - WARM
        assert_close(trainer.train(range(HALF, HALF + 5)), expected[HALF - WARM :][:5])


def rates_and_plain_loops_match_stock(folder, _):
    """No pipeline, two backward passes for each dense step, and a schedule on all groups."""
    losses = []
    for trainer in (Trainer(), Trainer(SOME)):
        load(trainer.state, folder / "stock")
        losses.append([])
        for step in range(6):
            for group in trainer.optimizer.param_groups:
                group["lr"] *= 1.5
            trainer.optimizer.zero_grad()
            for part in range(2):
                loss, value = trainer.model(batch_at(2 * step + part))
                loss.backward()
                losses[-1].append(value)
            trainer.optimizer.step()
    assert_close(*losses)


def column_wise_shards_warm_start(folder, _):
    stock = Trainer(sharding=SHARDING | {"users": "column_wise", "queries": "column_wise"})
    stock.train(range(3))
    dcp.save(stock.state, checkpoint_id=folder / "columns")
    ours = Trainer(None)
    load(ours.state, folder / "columns")
    assert_close(*(trainer.model.eval()(batch_at(0))[1] for trainer in (stock, ours)))
    for _, _, details in ours.store.items("users", details=True):
        assert 0 < details["state"].max() < 1


def the_pipeline_reads_the_next_batch_before_this_one_runs(folder, _):
    trainer, calls = Trainer(None, SPILLS), []
    handle = trainer.store._handle
    call = handle.call

    def spy(function, *arguments, **options):
        if function.__name__ in ("ebb_prefetch", "ebb_forward"):
            calls.append((function.__name__, arguments[0].num_ids))
        call(function, *arguments, **options)

    handle.call = spy
    trainer.train(range(4))
    read_ahead = [ids for name, ids in calls if name == "ebb_prefetch"]
    assert read_ahead == [ids for name, ids in calls if name == "ebb_forward"]
    # Two collections make two calls for each batch.
    assert "".join(name[4] for name, _ in calls) == "pp" + "ppff" * 3 + "ff"


def trigger_mode_5_starts_rounds_together_at_its_interval(folder, _):
    kvzch = KVZCHTBEConfig(
        kvzch_eviction_trigger_mode=5,
        eviction_free_mem_threshold_gb=1,
        eviction_free_mem_check_interval_batch=7,
    )
    trainer = Trainer(None, [kvzch])
    trainer.train(range(8))
    assert trainer.store.stats()["eviction"]["checks"] == 1
    short = {"memory": {"limit": f"{resident_bytes() // 2**20 + 600}MiB"}}
    trainer = Trainer(None, [kvzch, short if dist.get_rank() == 1 else {}])
    trainer.train(range(22))
    history = trainer.store.stats()["eviction"]["history"]
    assert [(r["start_step"], r["triggers"]) for r in history] == [
        (step, ["FREE_MEM"]) for step in (7, 14, 21)
    ]
    assert total(trainer.store, "disk_reads") > 0


def state_dicts_keep_stock_keys_and_never_drop_rows_in_silence(folder, _):
    stock, ours = Trainer(), Trainer(SOME)
    assert ours.model.state_dict().keys() == stock.model.state_dict().keys()
    assert {key for key in ours.model.fused_optimizer.params if "products" in key} == {
        "bags.embedding_bags.products.weight"
    }
    ours.train(range(2))
    state = {"model": get_model_state_dict(ours.model.module)}
    with pytest.raises(dcp.CheckpointException, match=r"ebbkv\.torch\.save"):
        dcp.save(state, checkpoint_id=folder / "plain")
    save(state, folder / "dicts")
    expected = ours.model.eval()(batch_at(0))[1]
    ours.model.train()
    ours.train(range(2))
    with pytest.raises(ebbkv.UnsupportedError, match=r"ebbkv\.torch\.save"):
        torch.save(state, folder / "file")
    with pytest.raises(ebbkv.UnsupportedError, match=r"ebbkv\.torch\.load"):
        ours.model.load_state_dict(stock.model.state_dict())
    state = {"model": get_model_state_dict(ours.model.module)}
    load(state, folder / "dicts")
    set_model_state_dict(ours.model.module, state["model"])
    assert_close(ours.model.eval()(batch_at(0))[1], expected)
    with ebbkv.Store(path=folder / "dicts/ebbkv", readonly=True) as reader:
        assert list(reader.tables) == SOME and reader.stats()["step"] == 2


def repeated_samples_match_stock(folder, _):
    inverse = (["history", "item", "query"], torch.tensor([[0, 1, 1], [2, 0, 1], [0, 0, 0]]))
    features = torchrec.KeyedJaggedTensor(
        inverse[0],
        torch.arange(9) + dist.get_rank(),
        lengths=torch.tensor([2, 1, 0, 3, 1, 2]),
        stride_per_key_per_rank=[[2], [3], [1]],
        inverse_indices=inverse,
    )
    results = []
    for trainer in (Trainer(), Trainer(None)):
        load(trainer.state, folder / "stock")
        found = trainer.model.module.sequences(features).wait()
        results.append({key: (rows.values(), rows.lengths().long()) for key, rows in found.items()})
    assert_close(*results)


def the_planner_never_sees_a_moved_table(folder, _):
    """With the one changed line and no plan, on a table that no machine could hold."""
    kvzch = KVZCHTBEConfig(kvzch_eviction_trigger_mode=2)
    options = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.5, "eps": 1e-3}
    base = [
        EmbeddingBagCollectionSharder(options | {"kvzch_tbe_config": kvzch, "l2_cache_size": 3})
    ]
    policy = TimestampBasedEvictionPolicy()
    model = bags(use_virtual_table=True, virtual_table_eviction_policy=policy, rows=2**50)
    config = {"optimizer": {"lr": 0.25}}
    model = DistributedModelParallel(model, sharders=sharders(model, config=config, base=base))
    settings = store_of(model).config
    (table,) = settings["tables"]
    assert [table["optimizer"][key] for key in ("type", "lr", "eps")] == ["adagrad", 0.25, 1e-3]
    assert table["eviction"]["expire"] == {"ttl": "1d", "triggers": ["MEM_UTIL", "MANUAL"]}
    assert settings["eviction"]["triggers"]["MEM_UTIL"]["above"] == "3GiB"
    assert [p.numel() for p in model.parameters()] == [0] and table["rows"] == 2**50
    hinted = moved(bags(names="ab"), {"tables": [{"name": "b", "rows": 500}]})
    assert [table["rows"] for table in store_of(hinted).config["tables"]] == [10, 500]


def bags(rows=10, names=("t",), **options):
    tables = [torchrec.EmbeddingBagConfig(rows, 4, name, **options) for name in names]
    return torch.nn.Sequential(torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")))


def moved(model, config=AT_RATE_1, **options):
    return DistributedModelParallel(model, sharders=sharders(model, config=config, **options))


def keyed(*ids, keys="t"):
    values = torch.tensor(ids * len(keys))
    return torchrec.KeyedJaggedTensor(list(keys), values, lengths=torch.ones_like(values))


def table_wise(model, base=None, moves=False):
    base = base or get_default_sharders()
    base = sharders(model, base=base) if moves else base
    constraints = {name: ParameterConstraints(["table_wise"]) for name in "abct"}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
    plan = planner.collective_plan(model, base, dist.group.WORLD)
    return DistributedModelParallel(model, plan=plan, sharders=base)


def torchrecs_controls_act_as_on_fused_tables(folder, _):
    rows = []
    for moves in (False, True):
        options = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 1}
        model = bags(init_fn=torch.nn.init.zeros_)
        model = table_wise(model, [EmbeddingBagCollectionSharder(options)], moves)
        optimizer, seen = model.fused_optimizer, []
        for control in (
            lambda optimizer=optimizer: optimizer.update_hyper_parameters({"lr": 0.25}),
            optimizer.step,
            lambda: set_gradient_division(False),
            lambda: set_gradient_division(True),
            model.module[0].reset_parameters,
        ):
            control()
            model(keyed(7)).values().sum().backward()
            seen.append(model(keyed(7)).values().detach())
        rows.append(seen)
    assert_close(*rows)

    optimizer.set_optimizer_step(40)
    output = model(keyed(7)).values()
    for factor in (1, 2):
        (factor * output).sum().backward(retain_graph=True)
    assert_close(model(keyed(7)).values(), output - 3)
    assert store_of(model).tables["t"].steps == 42
    for control, advice in [
        (lambda: optimizer.update_hyper_parameters({"weight_decay": 1}), "only lr can"),
        (lambda: torch.nn.init.orthogonal_(next(model.parameters())), "initializer"),
        (lambda: ModelDeltaTrackerTrec(model), "fqns_to_skip"),
        (lambda: model.module[0].update_shards({}, None, None), "resharded"),
    ]:
        with pytest.raises(ebbkv.Error, match=advice):
            control()


def hooks_and_callbacks_run_and_nothing_else_costs_a_call(folder, _):
    model, seen = moved(bags()), []
    output = model(keyed(7))
    output.callbacks.append(lambda pooled: seen.append("callback") or pooled)
    output.values().sum().backward()
    with model.module[0].fused_optimizer.register_step_post_hook(lambda *_: seen.append("hook")):
        model.fused_optimizer.step()
    assert seen == ["callback", "hook"]

    handle = store_of(model)._handle
    with mock.patch.object(handle, "call", wraps=handle.call) as spy:
        model(keyed(7)).values().sum().backward()
        model.fused_optimizer.step()
    calls = [call.args[0].__name__.removeprefix("ebb_") for call in spy.call_args_list]
    assert calls == ["forward", "all_reduce", "backward", "step"]


def a_weighted_mean_that_was_sharded_by_rows_is_refused(folder, _):
    mesh = init_device_mesh("cpu", (2,))
    weight = distribute_tensor(torch.ones(10, 4), mesh, [Shard(0)])
    dcp.save({"model": {"embedding_bags.t.weight": weight}}, checkpoint_id=folder / "by rows")
    tables = [torchrec.EmbeddingBagConfig(10, 4, "t", pooling=torchrec.PoolingType.MEAN)]
    plain, weighted = (torchrec.EmbeddingBagCollection(tables, each) for each in (False, True))
    load({"model": moved(plain)}, folder / "by rows")
    with pytest.raises(ebbkv.IncompatibleError, match="sum of the weights"):
        load({"model": moved(weighted)}, folder / "by rows")


def a_store_whose_tables_are_frozen_still_steps(folder, _):
    model = moved(torch.nn.ModuleList(bags(init_fn=torch.nn.init.zeros_) for _ in range(2)))
    assert list(store_of(model).tables) == ["0.0.t", "1.0.t"]
    first, second = model.module
    first(keyed(7)).values().sum().backward()
    assert_close(first(keyed(7)).values() + 1, second(keyed(7)).values())
    model.requires_grad_(False)
    pending = save({"model": model}, folder / "frozen", wait=False)
    for step in range(5):
        first(keyed(7)), second(keyed(7))
        assert store_of(model).stats()["step"] == 1 + step
    pending.wait()


def the_keys_keep_the_order_that_was_trained_or_it_is_refused(folder, _):
    features, stock = keyed(1, 2, keys="abc"), table_wise(bags(names="abc"))
    dcp.save({"model": stock}, checkpoint_id=folder / "ordered")
    expected = stock(features).wait()
    assert expected.keys() != list("abc")

    def loaded(source, **options):
        load({"model": (model := moved(bags(names="abc"), **options))}, folder / source)
        return model

    save({"model": loaded("ordered")}, folder / "unknown")
    for source in ("ordered", "unknown"):
        output = loaded(source)(features).wait()
        assert_close(output.to_dict(), expected.to_dict())
        assert_close(*(torchrec.KeyedTensor.regroup([k], ["ca"]) for k in (output, expected)))
        with pytest.raises(ebbkv.StateError, match="key_order"):
            output.values()
    save({"model": loaded("unknown", key_order=expected.keys())}, folder / "given")
    assert_close(loaded("given")(features).values(), expected.values())
    with pytest.raises(ebbkv.ConfigError, match="but not"):
        moved(bags(names="abc"), key_order=["b", "a"])


def torchrecs_own_collection_gives_the_trained_order_or_is_refused(folder, _):
    """It takes the saves of the check before."""
    features, stock = keyed(1, 2, keys="abc"), table_wise(bags(names="abc"))
    dcp.load({"model": stock}, checkpoint_id=folder / "ordered")
    expected = stock(features).wait()
    declared, trained = (bags(names=n).to_empty(device="cpu") for n in ("abc", expected.keys()))
    for model, source, cause in [
        (declared, "given", "declare its tables"),
        (declared, "unknown", "key_order="),
        (trained.state_dict(), "given", "the model itself"),
    ]:
        with pytest.raises(ebbkv.IncompatibleError, match=cause):
            load({"model": model}, folder / source)
    load({"model": trained}, folder / "given")
    assert_close(trained(features).values(), expected.values())
    save({"model": moved(bags(names="abc"))}, folder / "declared")
    for source in ("unknown", "declared"):
        load({"model": stock}, folder / source)
        assert stock(features)["a"].shape == expected["a"].shape
        with pytest.raises(ebbkv.StateError, match="by key"):
            stock(features).values()
    load({"model": stock}, folder / "given")
    assert_close(stock(features).values(), expected.values())


class Piped(torch.nn.Sequential):
    def forward(self, features):
        output = self[0](features).values()
        return output.sum().view(1), output.detach()


def pipelines_take_variable_batches_and_step_inside_the_backward_pass(folder, _):
    def features():
        inverse = ["t"], torch.tensor([[0, 1, 0]])
        sizes = {"stride_per_key_per_rank": [[2]], "inverse_indices": inverse}
        return torchrec.KeyedJaggedTensor(
            ["t"], torch.tensor([1, 2]), None, torch.ones(2).long(), **sizes
        )

    model, cpu = moved(Piped(*bags())), torch.device("cpu")
    expected = model(features())[1]
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, cpu, **FREE_EARLY)
    assert_close(pipeline.progress(iter([features()])), expected)
    assert len(expected) == 3
    if stepping := pipeline_type("TrainPipelineSparseDistBwdOpt"):
        model, optimizer = moved(Piped(*bags())), mock.Mock()
        stepping(model, optimizer, cpu, "0").progress(iter([keyed(1)]))
        assert optimizer.step.call_count == 1 == store_of(model).stats()["step"]


def a_correct_run_adds_no_warning_to_torchrecs_own(folder, _):
    printed = []
    for moves in (False, True):
        handler = logging.handlers.BufferingHandler(1000)
        handler.setLevel(logging.WARNING)
        logging.root.addHandler(handler)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            base = [EmbeddingBagCollectionSharder({"learning_rate": 1, "weight_decay": 1})]
            model = table_wise(bags(), base, moves)
            model(keyed(7)).values().sum().backward()
            for call in (save, load) if moves else ():
                call({"model": model}, folder / "quiet")
        logging.root.removeHandler(handler)
        printed.append({r.getMessage() for r in handler.buffer} | {str(w.message) for w in caught})
    assert printed[1] <= printed[0], printed[1] - printed[0]


def moved_tables_follow_pytorchs_idioms(folder, _):
    model = bags(names="ab", init_fn=torch.nn.init.zeros_)
    model = moved(model)
    features = torchrec.KeyedJaggedTensor(
        ["b", "a"], torch.tensor([7, 7]), lengths=torch.ones(2).long()
    )
    store, one = store_of(model), torch.ones((), requires_grad=True)

    def loss(factor=one):
        return (model(features).values() * factor).sum()

    def rows():
        with torch.no_grad():
            return model(features).values()[0, ::4].tolist()

    torch.utils.checkpoint.checkpoint(
        lambda x: loss(x) + loss(x), one, use_reentrant=True
    ).backward()
    assert rows() == [-2, -2] and store.stats()["step"] == 1
    model.module[0].embedding_bags["a"].requires_grad_(False)
    loss().backward()
    assert rows() == [-2, -3]
    model.requires_grad_(True).eval()
    loss().backward()
    assert rows() == [-3, -4]
    model.train()
    with pytest.raises(ebbkv.NotFiniteError):
        loss(math.nan if dist.get_rank() else 1).backward()
    failing = torch.ones((), requires_grad=True) * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss(failing).backward()
    del failing
    loss().backward()
    assert rows() == [-4, -5] and store.stats()["open_batches"] == 0
    with pytest.raises(ebbkv.UnsupportedError, match="fused_optimizer"):
        ebbkv.torch.Optimizer(store)
    with pytest.raises(ebbkv.UnsupportedError, match="during the backward pass"):
        ebbkv.torch.clip_grad_norm_([], 1, optimizer=model.fused_optimizer)


def what_cannot_move_is_refused(folder, _):
    for model, tables, cause in [
        (bags(), ["u"], "no table 'u'; it has t"),
        (bags(), "t", "a list of names"),
        (torch.nn.Linear(1, 1), None, "no unsharded"),
    ]:
        with pytest.raises(ebbkv.ConfigError, match=cause):
            sharders(model, tables)
    l2 = {"weight_decay": 1, "weight_decay_mode": WeightDecayMode.L2}
    for options, cause in [
        ({"optimizer": EmbOptimType.LAMB}, "no optimizer LAMB"),
        ({"gradient_clipping": True}, "gradient_clipping"),
        ({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, **l2}, "not L2"),
    ]:
        model = bags()
        moving = sharders(model, base=[EmbeddingBagCollectionSharder(options)])
        with pytest.raises(ebbkv.ConfigError, match=cause):
            DistributedModelParallel(model, sharders=moving)
    with pytest.raises(ebbkv.ConfigError, match="no trigger mode"):
        moved(
            bags(
                use_virtual_table=True, virtual_table_eviction_policy=TimestampBasedEvictionPolicy()
            )
        )
    unnamed = moved(bags(), config=None)
    with pytest.raises(ebbkv.ConfigError, match="no optimizer is named"):
        unnamed(keyed(7)).values().sum().backward()
    with pytest.raises(ebbkv.StateError, match="in 0 stores"):
        store_of(bags())


def a_collection_with_values_keeps_them_as_stock_does(folder, _):
    torch.manual_seed(0)
    model = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(9, 4, "t")], need_indices=True)
    features = torchrec.KeyedJaggedTensor(["t"], torch.arange(9), lengths=torch.tensor([4, 5]))
    expected, model = model(features)["t"], torch.nn.Sequential(model)
    found = DistributedModelParallel(model, sharders=sharders(model))(features)["t"]
    assert_close(*((rows.values(), rows.weights()) for rows in (found, expected)))


ON_BOTH = [all_tables_match_stock, some_tables_match_stock]
CHECKS = {
    2: [
        *ON_BOTH,
        rates_and_plain_loops_match_stock,
        column_wise_shards_warm_start,
        the_pipeline_reads_the_next_batch_before_this_one_runs,
        state_dicts_keep_stock_keys_and_never_drop_rows_in_silence,
        repeated_samples_match_stock,
        the_planner_never_sees_a_moved_table,
        moved_tables_follow_pytorchs_idioms,
        torchrecs_controls_act_as_on_fused_tables,
        hooks_and_callbacks_run_and_nothing_else_costs_a_call,
        a_weighted_mean_that_was_sharded_by_rows_is_refused,
        a_store_whose_tables_are_frozen_still_steps,
        the_keys_keep_the_order_that_was_trained_or_it_is_refused,
        torchrecs_own_collection_gives_the_trained_order_or_is_refused,
        pipelines_take_variable_batches_and_step_inside_the_backward_pass,
        a_correct_run_adds_no_warning_to_torchrecs_own,
        what_cannot_move_is_refused,
        a_collection_with_values_keeps_them_as_stock_does,
    ],
    3: [
        *ON_BOTH,
        it_resumes_from_a_save_of_two_ranks,
        trigger_mode_5_starts_rounds_together_at_its_interval,
    ],
}


def run_checks(rank, folder):
    expected = stock_losses(folder)
    torch.save(expected, folder / f"losses-{rank}")
    for check in CHECKS[dist.get_world_size()]:
        check(folder, expected)


def test_a_stock_trainer_moves_its_tables_on_two_ranks_and_then_three(tmp_path):
    for world_size in CHECKS:
        on_ranks(world_size, run_checks, tmp_path / str(world_size))
