#!/usr/bin/env python3
"""Prints AUC at equal bytes of memory: for spill, the drop orders, smaller rows and hashing."""

import argparse
import json
import subprocess
import sys
from typing import Any

SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16)
DECAYING = "{action: drop, order: lfu, half_life: 100 steps}"
# A round after any step that passes the budget, so that a table is never more than a batch over it.
PROMPT_ROUNDS = "{check_interval: 1, check_lag: 0, spread: 1}"


def contenders(dim: int) -> list[tuple[str, str | None, list[str]]]:
    """Each one's name, its eviction policy or None for the hashing trick, and its rows' flags."""
    small = max(dim // 4, 1)
    bf16, narrow = "--dtype=bf16", f"--dim={small}"
    return [
        ("`spill`", "{action: spill}", []),
        ("`lru`", "{action: drop, order: lru}", []),
        ("`lfu`", "{action: drop, order: lfu}", []),
        ("`score`", "{action: drop, order: score}", []),
        ("decaying `lfu`", DECAYING, []),
        ("decaying `lfu`, bf16", DECAYING, [bf16]),
        (f"decaying `lfu`, dim {small}", DECAYING, [narrow]),
        (f"decaying `lfu`, dim {small}, bf16", DECAYING, [bf16, narrow]),
        ("hashing", None, []),
        (f"hashing, dim {small}, bf16", None, [bf16, narrow]),
    ]


def train(command: list[str], *flags: str) -> dict[str, Any]:
    run = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr.strip())
    report: dict[str, Any] = json.loads(run.stdout)
    return report


def fitting(policy: str | None, budgets: dict[str, float], row_bytes: int) -> list[str]:
    """The flags that keep each table within its budget of bytes."""
    if policy is None:
        return [f"--hash-rows={max(int(sum(budgets.values()) / row_bytes), 1)}"]
    settings = [f"eviction={PROMPT_ROUNDS}", f"eviction={policy}"]
    for table, budget in budgets.items():
        rows = max(int(budget / row_bytes), 2)
        settings.append(f"tables.{table}.eviction.triggers.ID_COUNT.above={rows}")
    return [f"--set={setting}" for setting in settings]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to ebbkv-bench train.", allow_abbrev=False
    )
    parser.add_argument("build", metavar="BUILD_DIR")
    parser.add_argument("--dim", type=int, default=64, help="of the full rows (64)")
    options, rest = parser.parse_known_args()
    command = [f"{options.build}/bin/ebbkv-bench", "train", "--json", f"--dim={options.dim}", *rest]

    whole = train(command)
    ids = {table["name"]: table["inserts"] for table in whole["tables"]}
    full = whole["bytes_per_row"]
    budgets = [{name: share * ids[name] * full for name in ids} for share in SHARES]
    print(f"With a row for each of the {sum(ids.values()):,} ids, AUC is {whole['auc']:.3f}.\n")
    print_row("Policy", "Bytes a row", *(f"1/{1 / share:.0f}" for share in SHARES))
    print("|---" * (len(SHARES) + 2) + "|")
    for name, policy, shape in contenders(options.dim):
        # The hashing trick is a plain array, which needs no metadata and no index.
        sizes = train(command, *shape, "--samples=1")
        row_bytes = round(sizes["bytes_per_row" if policy else "plain_bytes_per_row"])
        runs = (train(command, *shape, *fitting(policy, each, row_bytes)) for each in budgets)
        print_row(name, str(row_bytes), *(f"{run['auc']:.3f}" for run in runs))


if __name__ == "__main__":
    main()
