"""The statistics as JSON and as Prometheus text, read by those formats' own parsers."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ebbkv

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
    assert samples["ebbkv_spilled_total", NAME, None] == 1000
    assert samples["ebbkv_rows_in_memory", NAME, None] == 30
    assert samples["ebbkv_disk_wait_seconds_total", None, None] == stats["disk_wait_seconds"] > 0
    assert samples["ebbkv_rank_wait_seconds_total", None, None] == stats["rank_wait_seconds"]
    assert ("ebbkv_disk_bytes", None, None) in samples
