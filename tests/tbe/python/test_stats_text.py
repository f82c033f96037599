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


def test_the_manual_lists_every_statistic_and_metric_and_no_other(store):
    listed = {}
    for table in (ROOT / "docs/statistics.md").read_text().split("\n\n"):
        heading, *rows = [line.split("|")[1:3] for line in table.splitlines()] or [[]]
        if heading[1:] == [" Prometheus "] and heading[0] != " Question ":
            listed[heading[0].strip()] = {n for row in rows for n in re.findall("`(.*?)`", row[0])}
            metrics = [re.findall("`(.*?)`", row[1].split(", by ")[0]) for row in rows]
            listed.setdefault("metrics", set()).update(*metrics)
    stats = store.stats()
    assert listed == {
        "In `stats()`": stats.keys() - {"memory", "disk", "tables", "eviction"},
        "Under `memory`": stats["memory"].keys(),
        "Under `disk`": stats["disk"].keys(),
        "Under `eviction`": stats["eviction"].keys() - {"history"},
        "Under `tables`, by name": stats["tables"][NAME].keys(),
        "In a round": stats["eviction"]["history"][0].keys(),
        "metrics": set(re.findall(r"^# TYPE ebbkv_(\w+)", store.prometheus(), re.MULTILINE)),
    }
