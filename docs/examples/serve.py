"""The whole loop: train, save, convert to 8 bits, push, pull, and answer.

    python serve.py train ./trainer s3://bucket/model
    echo '{"user": [0], "item": [1, 2]}' | python serve.py serve s3://bucket/model ./server

The two need no file system in common. Any fsspec URL works, such as file:///tmp/model.
Each line of the server's input has a user's ids and an item's. Each line of output is their score,
from the rows and the dense weights of one step.
"""

import argparse
import functools
import json
import logging
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

import ebbkv

DIM, BATCH, DENSE = 8, 256, "dense.npy"

Floats = NDArray[np.float32]

# ---- The trainer ----


def train_step(store: ebbkv.Store, dense: Floats, random: np.random.Generator) -> None:
    """Learns that users like the items of their own parity. `dense` weighs the rows' products."""
    users, items = random.zipf(1.2, (2, BATCH))
    batch = store.forward(np.concatenate([users, items]), np.arange(2 * BATCH + 1))
    user_rows, item_rows = np.hsplit(batch.output, 2)
    errors = (user_rows * item_rows) @ dense - (users % 2 == items % 2)
    change = errors @ (user_rows * item_rows) / BATCH
    batch.backward(errors[:, None] * np.hstack([item_rows * dense, user_rows * dense]))
    dense -= 0.1 * change
    store.step()


def save(store: ebbkv.Store, dense: Floats, *, wait: bool) -> None:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, dense)
        store.checkpoint(files={DENSE: file.name}, wait=wait)


def publish(path: str, url: str) -> None:
    """Both calls move only what has changed since the last time."""
    try:
        ebbkv.convert(path, f"{path}/int8", dtype="int8", optimizer="none")
        pushed = ebbkv.push(f"{path}/int8", url)
        print("pushed step {step}: {files} files, {bytes} bytes".format(**pushed))
    except ebbkv.Error as error:
        logging.warning("the next push will make up for this one: %s", error)


def train(path: str, url: str, steps: int, every: int) -> None:
    tables = [{"name": "user", "dim": DIM}, {"name": "item", "dim": DIM}]
    # With several ranks, all would save, and rank 0 alone would publish.
    with ThreadPoolExecutor(1) as publisher, ebbkv.Store(path=path, tables=tables) as store:
        random, published = np.random.default_rng(store.stats()["step"]), store.checkpoints()
        dense = np.load(store.files()[DENSE]) if published else np.ones(DIM, np.float32)
        for step in range(1, steps + 1):
            train_step(store, dense, random)
            if step % every == 0:
                save(store, dense, wait=False)  # It completes during later steps.
            if (complete := store.checkpoints())[-1:] != published[-1:]:
                published = complete
                publisher.submit(publish, path, url)
        save(store, dense, wait=True)
        publisher.submit(publish, path, url)


# ---- The server ----


def follow(store: ebbkv.Store, url: str, path: str, seconds: float, stop: threading.Event) -> None:
    while not stop.wait(seconds):
        try:
            ebbkv.pull(url, path)
            store.refresh()  # Lookups go on meanwhile, and each sees one checkpoint.
        except ebbkv.Error as error:
            logging.warning("still serving the older checkpoint: %s", error)


@functools.lru_cache(2)
def dense_in(file: str) -> Floats:
    weights: Floats = np.load(file)
    return weights


def answer(store: ebbkv.Store, bags: dict[str, list[int]]) -> float:
    ids = [*bags["user"], *bags["item"]]
    while True:
        files = store.files()
        user, item = np.hsplit(store.lookup(ids, [0, len(bags["user"]), len(ids)]).output[0], 2)
        if store.files() == files:  # Otherwise a refresh has come between.
            return float((user * item) @ dense_in(files[DENSE]))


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
                except (ValueError, LookupError, TypeError) as error:
                    print(json.dumps({"error": repr(error)}), flush=True)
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
