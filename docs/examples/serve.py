"""Serves a store's newest checkpoint while a trainer goes on writing to it.

    echo '{"user": [0], "history": [0, 1099511627776]}' | python serve.py ./store/rows

Each line of input names features and their ids. Each line of output is their pooled rows.
"""

import argparse
import itertools
import json
import logging
import sys
import threading

import ebbkv


def follow(store: ebbkv.Store, seconds: float, stop: threading.Event) -> None:
    while not stop.wait(seconds):
        try:
            store.refresh()  # Lookups go on meanwhile, and each sees one checkpoint.
        except ebbkv.Error as error:
            logging.warning("still serving the older checkpoint: %s", error)


def answer(store: ebbkv.Store, bags: dict[str, list[int]]) -> list[float]:
    ids = [id for bag in bags.values() for id in bag]
    offsets = [0, *itertools.accumulate(len(bag) for bag in bags.values())]
    return store.lookup(ids, offsets, features=list(bags)).output.ravel().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--refresh", type=float, default=10, help="seconds between refreshes")
    args = parser.parse_args()

    with ebbkv.Store(path=args.path, readonly=True) as store:
        stop = threading.Event()
        follower = threading.Thread(target=follow, args=(store, args.refresh, stop))
        follower.start()
        try:
            for line in sys.stdin:
                try:
                    print(json.dumps(answer(store, json.loads(line))), flush=True)
                except ValueError as error:
                    print(json.dumps({"error": str(error)}), flush=True)
        finally:
            stop.set()
            follower.join()


if __name__ == "__main__":
    main()
