"""The command line of bench/compare.sh."""

import argparse
import dataclasses
import itertools
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from workloads import WORKLOADS

from .data import Data

# The baselines are pooling tables of a fixed size, all in memory.
WORKLOAD_NAMES = [name for name, each in WORKLOADS.items() if each.pooled and not each.evicts]
INFERENCE_NAMES = ["fbgemm-inference", "fbgemm-inference-fp16", "fbgemm-inference-int8"]
BASELINE_NAMES = ["fbgemm", "fbgemm-zch", *INFERENCE_NAMES, "pytorch"]
HEADING = (
    "workload  threads  call    peer                   ebbkv M ids/s  peer M ids/s  "
    "ebbkv/peer (least-most)  output difference"
)


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {word!r}")
    return int(word)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/compare.sh BUILD_DIR",
        description="Times ebbkv and its peers in turns, on the same ids. Needs 10 GiB of memory.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOAD_NAMES, default=WORKLOAD_NAMES)
    add("--peers", nargs="+", choices=BASELINE_NAMES, default=BASELINE_NAMES)
    add("--threads", nargs="+", type=_positive, default=[1, 2], help="of each side")
    add("--turns", type=_positive, default=7, help="of each side")
    add("--steps", type=_positive, default=8, help="timed in each turn")
    add("--rows", type=_positive, help="of each table, in place of the workload's")
    add("--seed", type=_positive, default=1, help="of the ids")
    add("--peer-small-pages", action="store_true", help="as PyTorch has by default")
    add("--json", action="store_true", help="print the results as JSON")
    return parser.parse_args(arguments)


def _line(row: dict[str, Any]) -> str:
    ratio = "{median:.2f} ({least:.2f}-{most:.2f})".format(**row)
    return (
        f"{row['workload']:<10}{row['threads']:>7}  {row['call']:<8}{row['peer']:<23}"
        f"{row['ebbkv_ids_per_second'] / 1e6:>13.1f}{row['peer_ids_per_second'] / 1e6:>14.1f}"
        f"{ratio:>25}{row['output_difference']:>19.1e}"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    os.environ["THP_MEM_ALLOC_ENABLE"] = "0" if options.peer_small_pages else "1"
    # Imported late: PyTorch reads that variable once, and --help should not wait for it.
    from .turns import UnfairError, compare

    rows = []
    if not options.json:
        print(HEADING, flush=True)
    for name in options.workloads:
        workload = WORKLOADS[name]
        data = Data(dataclasses.replace(workload, rows=options.rows or workload.rows), options.seed)
        for threads, peer in itertools.product(options.threads, options.peers):
            try:
                results = compare(data, peer, threads, options.turns, options.steps)
            except UnfairError as error:
                sys.exit(f"{name}: {error}")
            for result in results:
                rows.append({"workload": name, "threads": threads, **dataclasses.asdict(result)})
                if not options.json:
                    print(_line(rows[-1]), flush=True)
    if options.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    # The baselines warn about their own internals, which would break up the table.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
