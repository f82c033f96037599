"""TorchRec's own test models, with its own sharders and with ours, under each of its pipelines."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import SGD, Adagrad
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.test_utils import test_model as models
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import ebbkv.torch
from support import SPILLING, on_ranks
from trainer import pipeline_type

CPU, META, STEPS = torch.device("cpu"), torch.device("meta"), 7
# Mixed sharding gives the keys another order than the declared one.
SHARDING = {"table_1": "column_wise", "sequence_1": "row_wise"}
MODELS = ["pooled", "weighted", "variable", "sequence", "position weighted"]
# By name, since older releases lack some. With stock sharders too, the others need a GPU's streams.
PIPELINES = [
    *("none", "TrainPipelineBase", "TrainPipelineSparseDist", "TrainPipelineSparseDistLite"),
    *("TrainPipelineSparseDistT", "TrainEvalHybridPipelineBase", "EvalPipelineSparseDist"),
]
SAMPLE = [
    ("weighted", "TrainPipelineSparseDistLite", False),
    ("variable", "TrainPipelineSparseDist", True),
    ("sequence", "TrainPipelineBase", True),
]


def tables(prefix, count, kind=torchrec.EmbeddingBagConfig):
    pooled = kind is torchrec.EmbeddingBagConfig
    return [
        kind(
            40 + 30 * index,
            8 + 4 * index * pooled,
            f"{prefix}_{index}",
            feature_names=[f"{prefix}_feature_{index}"],
            **{"pooling": torchrec.PoolingType.MEAN} if (prefix, index) == ("table", 1) else {},
        )
        for index in range(count)
    ]


class Job:
    def __init__(self, kind, make_sharders):
        torch.manual_seed(0)
        self.kind, self.tables = kind, tables("table", 3)
        self.weighted = tables("weighted", 2) if kind in ("weighted", "variable") else []
        if kind == "sequence":
            self.tables += tables("sequence", 2, torchrec.EmbeddingConfig)
            model = models.TestMixedEmbeddingSparseArch(
                self.tables, device=None, over_arch_clazz=models.TestMixedSequenceOverArch
            )
        else:
            lengths = {"table_2": 40} if kind == "position weighted" else None
            if lengths:
                self.tables[2].feature_names = ["table_2"]
            model = models.TestSparseNN(
                self.tables, 10, self.weighted, sparse_device=META, max_feature_lengths=lengths
            )
        weights = [p for name, p in model.named_parameters() if ".embedding" in name]
        # FBGEMM has no Adagrad for variable batches.
        rule, options = (
            (SGD, {"lr": 20}) if kind == "variable" else (Adagrad, {"lr": 0.5, "eps": 1e-3})
        )
        _apply_optimizer_in_backward(rule, weights, options)
        sharders = make_sharders(model)
        constraints = {
            table.name: ParameterConstraints(
                [SHARDING.get(table.name, "table_wise")], min_partition=4
            )
            for table in self.tables + self.weighted
        }
        topology = Topology(dist.get_world_size(), "cpu")
        planner = EmbeddingShardingPlanner(topology, constraints=constraints)
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        self.model = DistributedModelParallel(model, plan=plan, sharders=sharders)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        sgd = KeyedOptimizerWrapper(dense, lambda params: SGD(params, lr=0.1))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, sgd])

    def batch(self, step):
        sizes = (6, dist.get_world_size(), 10, self.tables, self.weighted)
        torch.manual_seed(step)
        if self.kind == "variable":
            parts = models.ModelInput.generate_variable_batch_input(*sizes, 3, random_seed=step)
        else:
            parts = models.ModelInput.generate(*sizes, 3, random_seed=step)
        return parts[1][dist.get_rank()]

    @torch.no_grad()
    def key_order(self):
        collections = {
            path: module
            for path, module in self.model.module.named_modules()
            if path in ("ebc", "sparse.ebc", "sparse.weighted_ebc")
        }
        batch = self.batch(0)
        inputs = {False: batch.idlist_features, True: batch.idscore_features}
        return {p: module(inputs["weighted" in p]).keys() for p, module in collections.items()}

    def predictions(self, name):
        batches = iter([self.batch(step) for step in range(STEPS)])
        if name == "none":
            found = []
            for batch in batches:
                self.optimizer.zero_grad()
                loss, prediction = self.model(batch)
                loss.backward()
                self.optimizer.step()
                found.append(prediction.detach())
            return found
        pipeline = pipeline_type(name)(self.model, self.optimizer, CPU)
        with torch.set_grad_enabled(not name.startswith("Eval")):
            return [pipeline.progress(batches).detach() for _ in range(STEPS - 2)]


def match_stock(rank, folder, cases):
    for number, (kind, pipeline, moves_all) in enumerate(cases):
        if pipeline != "none" and not pipeline_type(pipeline):
            continue
        stock = Job(kind, lambda _: get_default_sharders())
        dcp.save({"model": stock.model}, checkpoint_id=folder / str(number))
        order, expected = stock.key_order(), stock.predictions(pipeline)
        moved = None if moves_all else ["table_0", *(table.name for table in stock.weighted[:1])]
        config = {"threads": 1, "eviction": SPILLING}
        ours = Job(
            kind,
            lambda model, moved=moved, order=order, config=config: ebbkv.torch.sharders(
                model, moved, config=config, key_order=order
            ),
        )
        ebbkv.torch.load({"model": ours.model}, folder / str(number))
        torch.testing.assert_close(
            ours.predictions(pipeline),
            expected,
            atol=1e-5,
            rtol=0,
            msg=lambda text, case=cases[number]: f"{case}: {text}",
        )
        ebbkv.torch.store_of(ours.model).close()


@pytest.mark.ci_only
def test_a_sample_of_models_and_pipelines_matches_stock(tmp_path):
    on_ranks(2, match_stock, tmp_path, SAMPLE)


@pytest.mark.skipif(os.environ.get("EBBKV_LONG_TESTS") != "1", reason="EBBKV_LONG_TESTS is not 1")
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_every_model_matches_stock(tmp_path, pipeline):
    on_ranks(2, match_stock, tmp_path, list(itertools.product(MODELS, [pipeline], [True, False])))
