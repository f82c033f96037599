"""EmbeddingBagCollection against TorchRec's."""

import functools

import pytest
import torch
import torchrec
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules import embedding_configs as policies

import ebbkv
from ebbkv.torch import EmbeddingBagCollection, Optimizer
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


@pytest.mark.parametrize(
    ("policy", "ours"),
    [
        (policies.NoEvictionPolicy(), {}),
        (policies.TimestampBasedEvictionPolicy(eviction_ttl_mins=0), {}),
        (policies.FeatureScoreBasedEvictionPolicy(enable_eviction=False), {}),
        (policies.TimestampBasedEvictionPolicy(), {"expire": {"ttl": "1d"}}),
        (
            policies.CountBasedEvictionPolicy(eviction_threshold=3, decay_rate=0.25),
            {"expire": {"min_count": 3}, "half_life": "5000 steps"},
        ),
        (
            policies.CountTimestampMixedEvictionPolicy(eviction_ttl_mins=60, decay_rate=0.5),
            {"expire": {"min_count": 15, "ttl": "1h"}, "half_life": "1h"},
        ),
        (
            policies.FeatureL2NormBasedEvictionPolicy(
                eviction_threshold=0.5, training_id_eviction_trigger_count=1000
            ),
            {"expire": {"min_l2": 0.5}, "triggers": {"ID_COUNT": {"above": 1000}}},
        ),
        (
            policies.FeatureScoreBasedEvictionPolicy(eviction_ttl_mins=5),
            {"expire": {"ttl": "5min"}},
        ),
    ],
)
def test_eviction_policies_carry_over(open_store, policy, ours):
    expected = open_store({"name": "t", "dim": 4, "eviction": ours}).config["tables"][0]
    with EmbeddingBagCollection([virtual(policy)]).store as store:
        assert store.config["tables"][0]["eviction"] == expected["eviction"]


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
