"""The statistics as JSON and as Prometheus text, read by those formats' own parsers."""

import logging
import re
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ebbkv
from support import ROOT

NAME = 'a"b\\n/<é>'


@pytest.fixture
def store():
    """Its table has made 1,000 rows and spilled them, and has then been asked for 40 more."""
    config = {"eviction": {"triggers": {"ID_COUNT": {"above": 5000, "target": 0}}}}
    with ebbkv.Store(config, tables=[{"name": NAME, "dim": 4}]) as opened:

        def train(ids):
            opened.forward(ids, [0, len(ids)]).release()
            opened.step()

        train(np.arange(1000))
        opened.evict()
        train(np.arange(30))
        train(np.arange(7))
        opened.lookup([-1, -2, -3], [0, 3])
        yield opened


def test_json_counts_what_happened(store):
    stats = store.stats()
    assert (stats["step"], stats["rank"], stats["world_size"]) == (3, 0, 1)
    assert 0 < stats["memory"]["store_bytes"] < stats["memory"]["total_bytes"]
    expected = {"rows_in_memory": 30, "inserts": 1000, "spilled": 1000, "dropped": 0}
    expected |= {"disk_reads": 30, "memory_hits": 7, "device_hits": 0, "unknown": 3}
    assert {key: stats["tables"][NAME][key] for key in expected} == expected
    eviction = stats["eviction"]
    assert (eviction["rounds"], eviction["emergencies"], eviction["active"]) == (1, 0, False)
    [past] = eviction["history"]
    assert (past["triggers"], past["rows"], past["cause_rank"]) == (["MANUAL"], 1000, -1)
    assert past["start_step"] == past["end_step"] == 1


def test_prometheus_text_has_the_same_numbers(store):
    stats = store.stats()
    families = list(text_string_to_metric_families(store.prometheus()))
    assert all(family.documentation and family.type != "unknown" for family in families)
    samples = {
        (sample.name, sample.labels.get("table"), sample.labels.get("tier")): sample.value
        for family in families
        for sample in family.samples
        if sample.labels["rank"] == "0"
    }
    for tier, hits in [("device", 0), ("memory", 7), ("disk", 30)]:
        assert samples["ebbkv_hits_total", NAME, tier] == hits
        assert samples["ebbkv_hit_rate", NAME, tier] == hits / 1040
    of_table = {"rows_in_memory": 30, "inserts_total": 1000, "spilled_total": 1000}
    of_table |= {"unknown_total": 3, "dropped_total": 0}
    assert {name: samples[f"ebbkv_{name}", NAME, None] for name in of_table} == of_table
    of_rank = {"step": 3, "world_size": 1, "open_batches": 0, "round_active": 0}
    of_rank |= {"rounds_total": 1, "emergencies_total": 0}
    assert {name: samples[f"ebbkv_{name}", None, None] for name in of_rank} == of_rank
    assert samples["ebbkv_disk_wait_seconds_total", None, None] == stats["disk_wait_seconds"] > 0
    assert samples["ebbkv_rank_wait_seconds_total", None, None] == stats["rank_wait_seconds"]
    assert ("ebbkv_disk_bytes", None, None) in samples


def metrics(store):
    """Each sample by its name and the values of its labels, but for the rank."""
    return {
        (sample.name, *(v for key, v in sample.labels.items() if key != "rank")): sample.value
        for family in text_string_to_metric_families(store.prometheus())
        for sample in family.samples
    }


def test_an_operator_can_tell_why_a_round_started_and_what_it_cost(open_store, caplog):
    caplog.set_level(logging.INFO, "ebbkv")
    triggers = {"FREE_MEM": "off", "MEM_UTIL": {"above": "2MiB"}}
    store = open_store(
        *({"name": name, "dim": 16} for name in ("still", NAME, "slow")),
        eviction={"triggers": triggers},
    )
    started, step = time.time(), 0
    while not store.stats()["eviction"]["rounds"] or store.stats()["eviction"]["active"]:
        ids = np.r_[0:100, step * 200 : step * 200 + 200, step * 10 : step * 10 + 10]
        store.forward(ids, [0, 100, 300, 310]).release()
        store.step(1000 + step)
        step += 1
    stats, samples, ended = store.stats(), metrics(store), time.time()

    assert re.search(r"MEM_UTIL on rank 0 .* a step, 9\d% in table a", caplog.text)
    [past] = stats["eviction"]["history"]
    assert past["tables"] == [NAME]
    assert started <= past["time"] <= past["time"] + past["duration"] <= ended
    assert past["seconds"] <= past["duration"]
    assert 0 < past["seconds"] <= stats["eviction"]["seconds"] < stats["seconds_in_calls"]
    assert stats["seconds_in_calls"] < ended - started
    assert stats["clock"] == samples["ebbkv_clock_seconds",] == 999 + step
    by_trigger = {"FREE_MEM": 0, "MEM_UTIL": 1, "ID_COUNT": 0, "ITERATION": 0, "MANUAL": 0}
    assert stats["eviction"]["rounds_by_trigger"] == by_trigger
    for trigger, count in by_trigger.items():
        assert samples["ebbkv_rounds_by_trigger_total", trigger] == count
        assert samples["ebbkv_last_round_trigger", trigger] == count
    assert samples["ebbkv_last_round_cause_table", NAME] == 1
    assert [samples["ebbkv_rounds_caused_total", t] for t in ("still", NAME, "slow")] == [0, 1, 0]
    row_bytes = stats["tables"]["still"]["row_bytes"] // 100
    assert samples["ebbkv_added_bytes_total", NAME] == step * 200 * row_bytes
    assert samples["ebbkv_memory_growth_bytes",] == 210 * row_bytes
    assert samples["ebbkv_seconds_in_calls_total",] == stats["seconds_in_calls"]


def test_a_reader_s_figures_add_up(tmp_path):
    with ebbkv.Store(path=tmp_path, tables=[{"name": "t", "dim": 4}]) as trainer:
        trainer.write("t", np.arange(5000), np.ones((5000, 4)))
    config = {"eviction": {"triggers": {"ID_COUNT": {"above": 1000}}}}
    with ebbkv.Store(config, path=tmp_path, readonly=True) as reader:
        reader.lookup([0], [0, 1])
        before = reader.stats()
        # Half of the ids are one that is cached, and the others come once and are mostly not.
        for first in range(1, 4901, 100):
            reader.lookup(np.zeros(100, int), [0, 100])
            reader.lookup(np.arange(first, first + 100), [0, 100])
        after = reader.stats()
    change = {key: n - before["tables"]["t"][key] for key, n in after["tables"]["t"].items()}
    assert change["memory_hits"] + change["disk_reads"] == 9800
    assert change["disk_reads"] > 3500
    assert change["disk_reads"] - 200 < change["spilled"] + change["rows_in_memory"]
    assert change["spilled"] + change["rows_in_memory"] <= change["disk_reads"]
    assert after["eviction"]["rounds"] > before["eviction"]["rounds"]
    assert after["eviction"]["history"][-1]["tables"] == ["t"]


def test_a_store_label_is_on_every_series_and_stays_text(store):
    families = text_string_to_metric_families(store.prometheus(store=NAME))
    samples = [sample for family in families for sample in family.samples]
    assert len(samples) == len(metrics(store))
    assert {sample.labels["store"] for sample in samples} == {NAME}
    with pytest.raises(ebbkv.Error, match="control characters"):
        store.prometheus(store="a\nb")


def test_zero_reads_are_the_ids_without_a_vector_in_any_tier(open_store):
    eviction = {"admit_after": 2, "triggers": {"ID_COUNT": {"above": 100, "target": 0}}}
    store = open_store({"name": "t", "dim": 4, "pooling": "none"}, eviction=eviction)
    zeros = 0

    def check(result, ids, distinct):
        nonlocal zeros
        absent = np.array(ids)[~result.rows["t"].any(axis=1)]
        zeros += len(set(absent) if distinct else absent)
        assert store.stats()["tables"]["t"]["zero_reads"] == zeros

    check(store.lookup([7, 7], [0, 2]), [7, 7], distinct=False)
    for ids, touch in ([1, 1, 2, 3, 4], True), ([1, 2, 2, 9], False), ([1, 2, 5], True):
        batch = store.forward(ids, [0, len(ids)], touch=touch)
        check(batch, ids, distinct=True)
        batch.release()
    assert store.stats()["tables"]["t"]["rows_unadmitted"] == 3
    for _ in ("in memory", "on disk"):
        check(store.lookup([1, 3, 3, 8], [0, 4]), [1, 3, 3, 8], distinct=False)
        store.step()
        store.evict()
    assert (zeros, store.stats()["tables"]["t"]["disk_reads"]) == (14, 3)


def test_update_norm_is_the_length_of_recent_changes(open_store):
    store = open_store({"name": "t", "dim": 4}, optimizer={"type": "sgd", "lr": 0.5})
    lengths = np.repeat([[1.0], [7.0]], 50, axis=0)  # their root mean square is 5
    for lr in (0.5, 0.1):
        store.set_lr(lr)
        for _ in range(150):
            store.forward(np.arange(100), np.arange(101)).backward(lengths * np.full(4, 0.5))
        stats = store.stats()["tables"]["t"]
        assert (stats["lr"], stats["update_norm"]) == (lr, pytest.approx(5 * lr, rel=0.05))


def test_the_statistics_alone_tell_sick_runs_from_a_healthy_one(open_store):
    def run(seed, lr=0.01, **eviction):
        """Fits a click model of users and items. Gives what an operator would watch."""
        tables = [{"name": name, "dim": 8} for name in ("user", "item")]
        store = open_store(
            *tables, optimizer={"type": "rowwise_adagrad", "lr": lr}, eviction=eviction
        )
        random = np.random.default_rng(seed)
        for _ in range(60):
            users, items = random.integers(2000, size=256), random.integers(100, size=256)
            batch = store.forward(np.r_[users, items], np.arange(513))
            user, item = np.hsplit(batch.output, 2)
            error = (1 + np.tanh((user * item).sum(axis=1) / 2)) / 2 - (users + items) % 2
            batch.backward(error[:, None] * np.hstack([item, user]))
            store.step()
        samples = metrics(store)
        ids = sum(samples[f"ebbkv_{name}_total", "user"] for name in ("inserts", "unknown"))
        ids += sum(samples["ebbkv_hits_total", "user", tier] for tier in ("memory", "disk"))
        return samples["ebbkv_update_norm", "user"], samples["ebbkv_zero_reads_total", "user"] / ids

    norm, zeros = run(1)
    again, _ = run(2)
    assert 0 < norm / 2 < again < norm * 2
    assert zeros == 0
    too_fast, zeros = run(3, lr=3)
    assert (too_fast > 100 * norm, zeros) == (True, 0)
    starved, zeros = run(4, admit_after=10)
    assert (starved < 10 * norm, zeros > 0.8) == (True, True)


def test_the_manual_lists_every_statistic_and_metric_and_no_other(store):
    listed = {}
    for table in (ROOT / "docs/statistics.md").read_text().split("\n\n"):
        heading, *rows = [line.split("|")[1:3] for line in table.splitlines()] or [[]]
        if heading[1:] == [" Prometheus "]:
            listed[heading[0].strip()] = {n for row in rows for n in re.findall("`(.*?)`", row[0])}
            metrics = [re.findall("`(.*?)`", row[1].split(", by ")[0]) for row in rows]
            listed.setdefault("metrics", set()).update(*metrics)
    stats = store.stats()
    assert listed == {
        "In `stats()`": stats.keys() - {"memory", "device", "disk", "tables", "eviction"},
        "Under `memory`": stats["memory"].keys(),
        "Under `device`": stats["device"].keys(),
        "Under `disk`": stats["disk"].keys(),
        "Under `eviction`": stats["eviction"].keys() - {"history"},
        "Under `tables`, by name": stats["tables"][NAME].keys(),
        "In a round": stats["eviction"]["history"][0].keys(),
        "metrics": set(re.findall(r"^# TYPE ebbkv_(\w+)", store.prometheus(), re.MULTILINE)),
    }
