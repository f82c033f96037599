"""Eviction as an operator meets it: changing a policy, and warnings of one that cannot work."""

import json
import logging
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ebbkv
from support import ROOT, python_blocks

COMMAND = Path(os.environ["EBBKV_LIBRARY"]).parents[1] / "bin/ebbkv"
TABLE = {"name": "t", "dim": 4}
COUNTED = {"triggers": {"ID_COUNT": {"above": 100}}}
NO_ITERATION = {"triggers": {"ITERATION": "off"}}


def train(store, ids, now=None):
    store.forward(ids, [0, len(ids)]).release()
    return store.step(now)


def check(folder, *layers, flags=()):
    files = [folder / f"{index}.yaml" for index in range(len(layers))]
    for file, layer in zip(files, layers, strict=True):
        file.write_text(json.dumps(layer))
    command = [COMMAND, "check", *files, *flags]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(subprocess.check_output([*command, "--json"])), text


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def test_a_rate_that_comes_from_the_checkpoint_is_no_change_of_policy(tmp_path):
    with ebbkv.Store({"optimizer": {"lr": 0.5}}, path=tmp_path, tables=[TABLE]) as store:
        store.step()
    with ebbkv.Store(path=tmp_path, tables=[TABLE]) as store:
        assert store.config["tables"][0]["optimizer"]["lr"] == 0.5
        with pytest.raises(ebbkv.ConfigError, match="would also change"):
            store.set_policy({"optimizer": {"lr": 0.25}})
        store.set_policy({"eviction": COUNTED})
        store.set_policy(store.config)


def test_set_policy_takes_files_and_dicts_and_updates_the_config(open_store, tmp_path):
    store = open_store(TABLE)
    (tmp_path / "policy.yaml").write_text("eviction: {action: drop, check_interval: 1}")
    store.set_policy([tmp_path / "policy.yaml", {"eviction": COUNTED}])
    assert store.config["tables"][0]["eviction"]["action"] == "drop"
    assert train(store, np.arange(1000))
    assert store.stats()["tables"]["t"]["dropped"] == 920

    before = store.config
    for policy, message in [({"seed": 1}, '"seed": 1'), ({"eviction": {"odrer": 1}}, "order")]:
        with pytest.raises(ebbkv.ConfigError, match=message):
            store.set_policy([{"eviction": {"action": "keep"}}, policy])
    assert store.config == before


@pytest.mark.parametrize(
    ("eviction", "warning"),
    [
        ({"action": "keep", **COUNTED}, "table t: ID_COUNT never fires"),
        ({"min_rows": 90, **COUNTED}, "`target` is under `min_rows`"),
        ({"expire": {"ttl": "1d", "triggers": ["MEM_UTIL", "MANUAL"]}}, "no trigger that is on"),
        ({"expire": {"ttl": "1d"}, **NO_ITERATION}, "until memory runs short"),
        ({"triggers": {"MEM_UTIL": {"above": "100TiB"}}}, "MEM_UTIL never fires"),
        ({"triggers": {"FREE_MEM": {"below": "100TiB"}}}, "can never be free"),
        ({"min_rows": "1e15"}, "`min_rows` take"),
        ({"expire": {"ttl": "1d", "triggers": ["MANUAL"]}}, None),
        ({"expire": {"ttl": "1d"}, "min_rows": 80, **COUNTED}, None),
    ],
)
def test_a_policy_that_cannot_work_is_warned_of_everywhere(
    eviction, warning, open_store, tmp_path, caplog
):
    config = {"eviction": eviction, "scratch": str(COMMAND.parent)}
    report, text = check(tmp_path, config, {"tables": [TABLE]})
    said = [[w for w in report["warnings"] if "tmpfs" not in w]]
    for act in (
        lambda: open_store(TABLE, eviction=eviction),
        lambda: open_store(TABLE).set_policy({"eviction": eviction}),
    ):
        caplog.clear()
        act()
        said.append(warnings(caplog))
    for lines in said:
        assert [warning in line for line in lines] == [True] * bool(warning)
    assert ("ID_COUNT   fires" in text) == (
        "ID_COUNT" in str(eviction) and "action" not in eviction
    )


def test_check_shares_the_host_among_ranks(tmp_path):
    total = check(tmp_path, {"tables": [TABLE]})[0]["memory"]["total_bytes"]
    config = {"eviction": {"triggers": {"MEM_UTIL": {"above": f"{total // 3}B"}}}}
    for ranks, warns in [("1", False), ("4", True)]:
        report, _ = check(tmp_path, config, flags=["--ranks", ranks])
        assert any("MEM_UTIL never fires" in line for line in report["warnings"]) == warns


def test_check_gives_the_rows_and_bytes_that_a_store_then_has(open_store, tmp_path):
    table = {"name": "t", "dim": 33, "dtype": "fp16", "optimizer": "adam"}
    policy = {"eviction": {"triggers": {"ID_COUNT": {"above": 2000, "target": 0}}}}
    limits = {"memory": {"limit": "1GiB"}, "disk": {"limit": "1GiB"}, "seed": "0x10"}
    report, text = check(tmp_path, {"tables": [table]}, policy, limits)
    assert report["settings"]["seed"] == 16
    forecast = report["tables"]["t"]
    assert 0.85 * 2**30 < forecast["memory"]["bytes"] <= report["room_bytes"] <= 0.9 * 2**30
    assert re.search(rf"above: +2000 rows, {forecast['above']['bytes'] / 1024:.1f} KiB", text)
    assert "Past disk.limit, its oldest rows are forgotten" in text

    store = open_store(table, **policy)
    train(store, np.arange(2000))
    assert store.stats()["tables"]["t"]["row_bytes"] == forecast["above"]["bytes"]
    store.evict()
    assert store.stats()["disk"]["live_bytes"] == 2000 * forecast["disk_row_bytes"]
    assert forecast["disk"]["rows"] == 2**30 // forecast["disk_row_bytes"]


def test_scratch_in_memory_is_warned_of_once(open_store, tmp_path, caplog):
    if "/dev/shm tmpfs" not in Path("/proc/mounts").read_text():
        pytest.skip("there is no tmpfs at /dev/shm")
    assert "tmpfs" in check(tmp_path, {"scratch": "/dev/shm/not/there/yet"})[0]["warnings"][0]
    open_store(TABLE, scratch="/dev/shm")
    assert ["tmpfs" in line for line in warnings(caplog)] == [True]

    caplog.clear()
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as path,
        ebbkv.Store({"eviction": COUNTED}, path=path, tables=[TABLE]) as store,
    ):
        for step in range(3):
            train(store, np.arange(1000))
            assert len(warnings(caplog)) == min(step, 1)
            store.evict()


def test_the_log_counts_rows_that_expire_on_disk(open_store, caplog):
    caplog.set_level(logging.INFO, "ebbkv")
    store = open_store(TABLE, eviction={**COUNTED, "expire": {"ttl": "1h"}})
    train(store, np.arange(4000), now=0)
    store.evict()
    store.step(7200)
    store.evict()
    assert caplog.records[-1].getMessage().endswith("4000 expired, 3920 of them on disk")
    assert store.stats()["tables"]["t"]["expired"] == 4000


def test_the_recipe_for_a_serving_budget_covers_rows_on_disk(tmp_path):
    [block] = python_blocks(ROOT / "docs/choosing-a-policy.md")
    recipe = {}
    exec(block, recipe)
    eviction = {**COUNTED, "check_interval": 100}  # so that only the recipe forgets rows
    with ebbkv.Store({"eviction": eviction}, path=tmp_path, tables=[TABLE]) as store:
        recipe["trim"](store, "t", 500)
        for step in range(30):
            train(store, np.arange(step * 100, step * 100 + 100))
            if step == 27:
                store.evict()
                store.set_policy({"eviction": {"action": "drop"}})
        recipe["trim"](store, "t", 500)
    with ebbkv.Store(path=tmp_path, readonly=True) as reader:
        served = np.concatenate([ids for ids, _ in reader.items("t")])
    assert sorted(served) == list(range(2500, 3000))
