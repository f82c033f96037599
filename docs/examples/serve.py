"""The whole loop: a trainer that publishes checkpoints, and a server that follows them.

    python serve.py train ./trainer s3://bucket/model
    echo '{"user": [0], "item": [1, 2]}' | python serve.py serve s3://bucket/model ./server

The two need no file system in common. Any fsspec URL works, such as file:///tmp/model.
Each line of the server's input names features and their ids. Each line of output is their rows.
"""

import argparse
import itertools
import json
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ebbkv

DIM, BATCH = 8, 256

# ---- The trainer ----


def train_step(store: ebbkv.Store, random: np.random.Generator) -> None:
    """Learns that users like the items of their own parity."""
    users, items = random.zipf(1.2, (2, BATCH))
    batch = store.forward(np.concatenate([users, items]), np.arange(2 * BATCH + 1))
    user_rows, item_rows = np.hsplit(batch.output, 2)
    errors = (user_rows * item_rows).sum(axis=1) - (users % 2 == items % 2)
    batch.backward(errors[:, None] * np.hstack([item_rows, user_rows]))
    store.step()


def publish(path: str, url: str) -> None:
    try:
        print("pushed step {step}: {files} files, {bytes} bytes".format(**ebbkv.push(path, url)))
    except ebbkv.Error as error:
        logging.warning("the next push will make up for this one: %s", error)


def train(path: str, url: str, steps: int, every: int) -> None:
    tables = [{"name": "user", "dim": DIM}, {"name": "item", "dim": DIM}]
    # With several ranks, all would checkpoint, and rank 0 alone would push.
    with ThreadPoolExecutor(1) as pusher:
        with ebbkv.Store(path=path, tables=tables) as store:
            random, published = np.random.default_rng(store.stats()["step"]), store.checkpoints()
            for step in range(1, steps + 1):
                train_step(store, random)
                if step % every == 0:
                    store.checkpoint(wait=False)  # It completes during later steps.
                if (complete := store.checkpoints())[-1:] != published[-1:]:
                    published = complete
                    pusher.submit(publish, path, url)
        pusher.submit(publish, path, url)  # Closing took one more.


# ---- The server ----


def follow(store: ebbkv.Store, url: str, path: str, seconds: float, stop: threading.Event) -> None:
    while not stop.wait(seconds):
        try:
            ebbkv.pull(url, path)
            store.refresh()  # Lookups go on meanwhile, and each sees one checkpoint.
        except ebbkv.Error as error:
            logging.warning("still serving the older checkpoint: %s", error)


def answer(store: ebbkv.Store, bags: dict[str, list[int]]) -> list[float]:
    ids = [id for bag in bags.values() for id in bag]
    offsets = [0, *itertools.accumulate(len(bag) for bag in bags.values())]
    return store.lookup(ids, offsets, features=list(bags)).output.ravel().tolist()


def serve(url: str, path: str, refresh: float) -> None:
    while True:
        try:
            ebbkv.pull(url, path)
            break
        except ebbkv.NotFoundError:
            time.sleep(refresh)  # Nothing has been pushed yet.
    with ebbkv.Store(path=path, readonly=True) as store:
        stop = threading.Event()
        follower = threading.Thread(target=follow, args=(store, url, path, refresh, stop))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    roles = parser.add_subparsers(required=True)
    trainer, server = roles.add_parser("train"), roles.add_parser("serve")
    trainer.set_defaults(role=train)
    trainer.add_argument("path")
    trainer.add_argument("url")
    trainer.add_argument("--steps", type=int, default=100_000)
    trainer.add_argument("--every", type=int, default=10_000, help="steps between checkpoints")
    server.set_defaults(role=serve)
    server.add_argument("url")
    server.add_argument("path")
    server.add_argument("--refresh", type=float, default=10, help="seconds between pulls")
    arguments = vars(parser.parse_args())
    arguments.pop("role")(**arguments)


if __name__ == "__main__":
    main()
