#!/usr/bin/env python3
"""Prints AUC against memory on a log, for spill, each drop order and the hashing trick."""

import argparse
import json
import subprocess
import sys
from typing import Any

SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
POLICIES = {
    "`spill`": "{action: spill}",
    "`drop` by `lru`": "{action: drop, order: lru}",
    "`drop` by `lfu`": "{action: drop, order: lfu}",
    "`drop` by `lfu`, `half_life: 100 steps`": "{action: drop, order: lfu, half_life: 100 steps}",
    "`drop` by `score`": "{action: drop, order: score}",
}
# A round after any step that passes the budget, so that a table is never more than a batch over it.
PROMPT_ROUNDS = "{check_interval: 1, check_lag: 0, spread: 1}"


def train(command: list[str], *flags: str) -> dict[str, Any]:
    run = subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=False)
    if run.returncode:
        sys.exit(run.returncode)
    report: dict[str, Any] = json.loads(run.stdout)
    return report


def evicting(policy: str, budgets: dict[str, int]) -> list[str]:
    settings = [f"eviction={PROMPT_ROUNDS}", f"eviction={policy}"]
    for table, rows in budgets.items():
        settings.append(f"tables.{table}.eviction.triggers.ID_COUNT.above={rows}")
    return [f"--set={setting}" for setting in settings]


def print_row(name: str, cells: list[str]) -> None:
    print("|", " | ".join([name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", metavar="BUILD_DIR")
    parser.add_argument("train", nargs=argparse.REMAINDER, help="arguments of ebbkv-bench train")
    options = parser.parse_args()
    command = [f"{options.build}/bin/ebbkv-bench", "train", "--json", *options.train]

    whole = train(command)
    ids = {table["name"]: table["inserts"] for table in whole["tables"]}
    budgets = [{name: max(int(share * ids[name]), 2) for name in ids} for share in SHARES]
    print(f"With a row for each of the {sum(ids.values()):,} ids, AUC is {whole['auc']:.3f}.\n")
    print_row("Ids with a row in memory", [f"1/{1 / share:.0f}" for share in SHARES])
    print("|---" * (len(SHARES) + 1) + "|")
    rows = {name: [evicting(policy, each) for each in budgets] for name, policy in POLICIES.items()}
    rows["hashing trick"] = [[f"--hash-rows={sum(each.values())}"] for each in budgets]
    for name, runs in rows.items():
        print_row(name, [f"{train(command, *flags)['auc']:.3f}" for flags in runs])


if __name__ == "__main__":
    main()
