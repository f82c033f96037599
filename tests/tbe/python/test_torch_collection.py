"""The two collections against TorchRec's."""

import functools

import pytest
import tensordict
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import KVZCHTBEConfig
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules import embedding_configs as policies

import ebbkv
from ebbkv.torch import EmbeddingBagCollection, EmbeddingCollection, Optimizer
from support import SGD
from torch_support import assert_close


def table(name="t", dim=4, **options):
    return EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=25, **options)


def virtual(policy, **options):
    return table(use_virtual_table=True, virtual_table_eviction_policy=policy, **options)


def jagged(keys, samples, weighted=False, **options):
    lengths = torch.randint(4, (samples,))
    count = int(lengths.sum())
    weights = torch.rand(count) if weighted else None
    values = torch.randint(25, (count,))
    return KeyedJaggedTensor(keys, values, weights, lengths=lengths.int(), **options)


def assert_trains_alike(make_tables, features, weighted=False):
    theirs = torchrec.EmbeddingBagCollection(make_tables(), weighted)
    ours = EmbeddingBagCollection(make_tables(), weighted, config={"optimizer": SGD})
    with ours.store as store:
        for name, bag in theirs.embedding_bags.items():
            store.write(name, range(25), bag.weight.detach())
        ours.prefetch(features)
        if weighted:
            features.weights().requires_grad_()
        results, weight_grads = [ours(features), theirs(features)], []
        for result in results:
            result.values().square().sum().backward()
            if weighted:
                weight_grads.append(features.weights().grad.clone())
                features.weights().grad = None
        assert_close(*(result.to_dict() for result in results))
        assert_close(*(result.values() for result in results))
        assert_close(weight_grads[:1], weight_grads[1:])
        Optimizer(store).step()
        torch.optim.SGD(theirs.parameters(), lr=0.1).step()
        for name, bag in theirs.embedding_bags.items():
            assert_close(torch.from_numpy(store.read(name, range(25))[0]), bag.weight.detach())
        assert ours.is_weighted() == weighted and ours.device == theirs.device
        names = [[c.feature_names for c in each.embedding_bag_configs()] for each in (ours, theirs)]
        assert names[0] == names[1]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("keys", [["a", "b", "u"], ["u", "unused", "b", "a"]])
def test_features_match_by_name(keys, weighted):
    pooling = PoolingType.SUM if weighted else PoolingType.MEAN

    def tables():
        return [table(feature_names=["a", "b"]), table("u", 6, pooling=pooling)]

    assert_trains_alike(tables, jagged(keys, 5 * len(keys), weighted), weighted)


def test_one_feature_feeds_two_tables():
    def tables():
        return [table(feature_names=["a", "b"]), table("u", feature_names=["a"])]

    assert_trains_alike(tables, jagged(["a", "b"], 10))


def test_keys_with_batches_of_their_own_size():
    inverse = (["u", "t"], torch.tensor([[0, 1, 2, 2], [1, 0, 0, 1]]))
    features = jagged(["t", "u"], 5, stride_per_key_per_rank=[[2], [3]], inverse_indices=inverse)
    assert_trains_alike(lambda: [table(), table("u")], features)


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (lambda: jagged(["u"], 2, True), r"lacks \['t'\]"),
        (lambda: jagged(["t"], 2), "no weights"),
        (lambda: jagged(["t", "t"], 2, True), "must be unique"),
        (lambda: torch.ones(2), "KeyedJaggedTensor"),
    ],
)
def test_bad_input_is_named(features, cause):
    collection = EmbeddingBagCollection([table()], is_weighted=True)
    with collection.store, pytest.raises(ebbkv.InvalidArgumentError, match=cause):
        collection(features())


@pytest.mark.parametrize(
    ("options", "config", "mean", "deviation"),
    [
        ({}, None, 0, 0.2 / 3**0.5),
        ({"weight_init_min": 1.0, "weight_init_max": 3.0}, None, 2, 1 / 3**0.5),
        ({"init_fn": functools.partial(torch.nn.init.normal_, mean=5.0)}, None, 5, 1),
        ({"init_fn": torch.nn.init.zeros_, "data_type": DataType.BF16}, None, 0, 0),
        ({}, {"tables": [{"name": "t", "init": {"type": "normal", "std": 2}}]}, 0, 2),
    ],
)
def test_initializers_carry_over(options, config, mean, deviation):
    with EmbeddingBagCollection([table(**options)], config=config).store as store:
        rows = store.forward(range(20_000), range(20_001)).output
        assert store.tables["t"].dtype == options.get("data_type", DataType.FP32).name.lower()
    assert rows.mean() == pytest.approx(mean, abs=0.03)
    assert rows.std() == pytest.approx(deviation, rel=0.03)


def mode(number, **options):
    return KVZCHTBEConfig(kvzch_eviction_trigger_mode=number, **options)


def every(steps):
    return {"eviction": {"triggers": {"ITERATION": {"every": steps}}}}


def expire(*triggers, **conditions):
    return {"expire": {**conditions, "triggers": [*triggers, "MANUAL"]}}


Score = policies.FeatureScoreBasedEvictionPolicy
Mixed = policies.CountTimestampMixedEvictionPolicy
ABOVE_1GIB = {"eviction": {"triggers": {"MEM_UTIL": {"above": "1GiB"}}}}
BY_COUNT = policies.CountBasedEvictionPolicy(eviction_threshold=3, decay_rate=0.25)
BY_NORM = policies.FeatureL2NormBasedEvictionPolicy(
    eviction_threshold=0.5, training_id_eviction_trigger_count=1000
)


@pytest.mark.parametrize(
    ("policy", "config", "ours"),
    [
        (policies.NoEvictionPolicy(), None, {}),
        (policies.TimestampBasedEvictionPolicy(eviction_ttl_mins=0), None, {}),
        (Score(enable_eviction=False), None, {}),
        (Mixed(eviction_ttl_mins=0), None, {}),
        (Mixed(eviction_threshold=0), None, {}),
        (BY_NORM, mode(0), {}),
        (policies.TimestampBasedEvictionPolicy(), None, expire("FREE_MEM", ttl="1d")),
        (BY_COUNT, mode(3), expire(min_count=3)),
        (BY_COUNT, mode(1), expire("ITERATION", min_count=3) | {"half_life": "5000 steps"}),
        (
            BY_COUNT,
            [mode(1), every(150)],
            expire("ITERATION", min_count=3) | {"half_life": "75 steps"},
        ),
        (Mixed(eviction_ttl_mins=60), mode(5), expire("FREE_MEM", min_count=15, ttl="1h")),
        (
            BY_NORM,
            None,
            expire("ID_COUNT", min_l2=0.5) | {"triggers": {"ID_COUNT": {"above": 1000}}},
        ),
        (BY_NORM, mode(5), expire("FREE_MEM", min_l2=0.5)),
        (Score(eviction_ttl_mins=5), [mode(2), ABOVE_1GIB], expire("MEM_UTIL", ttl="5min")),
        (Score(decay_rate=0.5), None, {"order": "score", "action": "drop", "half_life": "1d"}),
    ],
)
def test_eviction_policies_carry_over(open_store, policy, config, ours):
    expected = open_store({"name": "t", "dim": 4, "eviction": ours}).config["tables"][0]
    with EmbeddingBagCollection([virtual(policy)], config=config).store as store:
        assert store.config["tables"][0]["eviction"] == expected["eviction"]


def rows_after_each_round(policy, config, steps):
    """Id i of 1000 is seen once, with score i."""
    collection = EmbeddingBagCollection([virtual(policy)], config=config)
    ids, rounds = torch.arange(1000), {}
    with collection.store as store:
        collection(KeyedJaggedTensor(["t"], ids, ids.float(), lengths=torch.tensor([1000])))
        for step in range(1, steps + 1):
            if store.step():
                rounds[step] = ids[store.read("t", ids)[1]].tolist()
    return rounds


SHORT_OF_MEMORY = {"eviction": {"triggers": {"FREE_MEM": {"below": "100%"}}}}
KEEP_TEN = Score(training_id_keep_count=10)


@pytest.mark.parametrize("policy", [BY_COUNT, KEEP_TEN])
def test_rounds_that_fbgemm_would_not_run_only_spill(policy):
    rounds = rows_after_each_round(policy, [mode(4), SHORT_OF_MEMORY], 10_200)
    assert len(rounds) > 100 and all(len(rows) == 1000 for rows in rounds.values())


def test_an_iteration_trigger_takes_any_interval():
    assert rows_after_each_round(BY_COUNT, [mode(1), every(150)], 310) == {151: [], 301: []}


def test_a_keep_count_alone_applies_when_free_memory_is_short():
    short = mode(5, eviction_free_mem_threshold_gb=2**20, eviction_free_mem_check_interval_batch=30)
    best = list(range(990, 1000))
    assert rows_after_each_round(KEEP_TEN, short, 60) == {30: best, 60: best}


@pytest.mark.parametrize(
    ("data_type", "reach"), [(DataType.FP16, 0.001), (DataType.FP32, 4e9**-0.5)]
)
def test_a_virtual_tables_range_is_torchrecs(data_type, reach):
    tables = [virtual(None, data_type=data_type)]
    with EmbeddingBagCollection(tables).store as store:
        largest = abs(store.forward(range(1000), range(1001)).output).max()
    assert largest == pytest.approx(reach, rel=0.01)


def test_a_number_of_rows_that_means_unlimited_gives_a_virtual_tables_range(caplog):
    tables = [EmbeddingBagConfig(2**50, 4, "t", total_num_buckets=4)]
    with EmbeddingBagCollection(tables).store as store:
        largest = abs(store.forward(range(1000), range(1001)).output).max()
    assert largest == pytest.approx(4e9**-0.5, rel=0.01) and not caplog.text


def test_a_tensor_dict_is_taken_as_torchrec_takes_it():
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([1, 2, 1]), torch.tensor([0, 1, 3]))
    theirs, ours = torchrec.EmbeddingBagCollection([table()]), EmbeddingBagCollection([table()])
    ours.load_state_dict(theirs.state_dict())
    features = tensordict.TensorDict({"t": ids}, [2])
    assert_close(ours(features).values(), theirs(features).values())


def test_packed_weights_and_scores_are_unpacked():
    collection = EmbeddingBagCollection([virtual(Score())], is_weighted=True)
    packed = torch.tensor([[2.0, 7.0], [3.0, 5.0]]).view(torch.float64)
    with collection.store as store:
        store.write("t", [1, 2], [[1] * 4, [10] * 4])
        found = collection(
            KeyedJaggedTensor(["t"], torch.tensor([1, 2]), packed, torch.tensor([2]))
        )
        assert found.values().tolist() == [[32] * 4]
        assert store.read("t", [1, 2], details=True)[2]["scores"].tolist() == [7, 5]


def sequence_tables():
    return [
        torchrec.EmbeddingConfig(25, 4, "t", feature_names=["a", "b"]),
        torchrec.EmbeddingConfig(25, 4, "u", feature_names=["a"]),
    ]


@pytest.mark.parametrize("samples", [0, 15])
def test_sequences_train_as_torchrecs_do(samples):
    theirs = torchrec.EmbeddingCollection(sequence_tables(), need_indices=True)
    ours = EmbeddingCollection(sequence_tables(), need_indices=True, config={"optimizer": SGD})
    features, results = jagged(["b", "unused", "a"], samples), []
    with ours.store as store:
        for name, rows in theirs.embeddings.items():
            store.write(name, range(25), rows.weight.detach())
        ours.prefetch(features)
        for collection in (ours, theirs):
            found = collection(features)
            results.append(
                [(rows.values(), rows.lengths(), rows.weights()) for rows in found.values()]
            )
            assert list(found) == ["a@t", "b", "a@u"]
            (found["a@t"].values().square().sum() + found["a@u"].values().sum()).backward()
        assert_close(*results)
        Optimizer(store).step()
        torch.optim.SGD(theirs.parameters(), lr=0.1).step()
        for name, rows in theirs.embeddings.items():
            assert_close(torch.from_numpy(store.read(name, range(25))[0]), rows.weight.detach())
    for method in ("embedding_dim", "need_indices", "embedding_names_by_table"):
        assert getattr(ours, method)() == getattr(theirs, method)()


@pytest.mark.parametrize("keys", [["a", "b"], ["b", "unused", "a"]])
def test_collections_in_eval_compile_whole(keys):
    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = EmbeddingBagCollection([table(feature_names=["a", "b"])])
            self.sequences = EmbeddingCollection(sequence_tables())

        def forward(self, features):
            return self.bags(features).values(), self.sequences(features)["b"].values()

    model, inputs = Both(), [jagged(keys, 4 * len(keys)) for _ in range(2)]
    expected = [model(features) for features in inputs]
    compiled = torch.compile(model.eval(), backend="aot_eager", fullgraph=True)
    assert_close([compiled(features) for features in inputs], expected)


@pytest.mark.parametrize("source", ["argument", "weights", "mapping"])
def test_the_score_policy_keeps_the_best_rows(source):
    automatic = {
        "enable_auto_feature_score_collection": True,
        "feature_score_mapping": {"b": 9.0},
        "feature_score_default_value": 1.0,
    }
    policy = policies.FeatureScoreBasedEvictionPolicy(
        training_id_eviction_trigger_count=1500,
        training_id_keep_count=500,
        **(automatic if source == "mapping" else {}),
    )
    collection = EmbeddingBagCollection([virtual(policy, feature_names=["a", "b"])])
    scores = torch.tensor([9.0] * 500 + [1.0] * 1500)
    weights = scores if source == "weights" else None
    features = KeyedJaggedTensor(
        ["b", "a"], torch.arange(2000), weights, lengths=torch.tensor([500, 1500])
    )
    with collection.store as store:
        collection(features, scores=scores if source == "argument" else None)
        store.step()
        store.evict()
        _, found = store.read("t", range(2000))
    assert found[:500].sum() >= 490 and found[500:].sum() <= 10


@pytest.mark.parametrize(
    ("tables", "options", "cause"),
    [
        ([table(need_pos=True)], {}, "need_pos=True"),
        ([table(num_embeddings_post_pruning=5)], {}, "num_embeddings_post_pruning"),
        ([table(data_type=DataType.INT8)], {}, "data_type"),
        ([table(pooling=PoolingType.NONE)], {}, "pooling"),
        ([table(init_fn=torch.nn.init.xavier_normal_)], {}, "init_fn"),
        ([table()], {"config": mode(6)}, "must be 0 to 5"),
        ([table()], {"config": mode(5, load_ckpt_without_opt=True)}, "load_ckpt_without_opt"),
        ([virtual(BY_COUNT)], {"config": mode(2)}, "no threshold"),
        ([table()], {"key_order": ["u"]}, "the pooled keys are"),
        ([table(), table()], {}, "another table has this name"),
        ([{"name": "t", "dim": 4}], {}, "EmbeddingBagConfig"),
        ([table()], {"device": "meta"}, "DistributedModelParallel"),
        ([table()], {"config": {"tables": [{"name": "t", "dim": 8}]}}, "changes the dim"),
        ([virtual(policies.VirtualTableEvictionPolicy())], {}, "VirtualTableEvictionPolicy"),
        (
            [virtual(policies.CountBasedEvictionPolicy(inference_eviction_threshold=99))],
            {},
            "inference_eviction_threshold=99",
        ),
    ],
)
def test_what_is_not_honoured_is_refused(tables, options, cause):
    with pytest.raises(ebbkv.ConfigError, match=cause):
        EmbeddingBagCollection(tables, **options)
