"""Predicts each user's next item with a GRU, trained against sampled negatives.

python sequence_model.py [ratings.csv]

The file is in MovieLens's layout: a header, then user, item, rating and time. Without it, the
histories are generated. Each user's last item is held out, to measure recall.
"""

import argparse
import collections
import csv
import random
from collections.abc import Iterator
from pathlib import Path

import torch

import ebbkv
import ebbkv.torch

DIM, WINDOW, BATCH, NEGATIVES, TOP, PADDING = 32, 20, 64, 256, 20, -1
CONFIG = {
    "optimizer": {"type": "rowwise_adagrad", "lr": 0.1},
    "tables": [{"name": "item", "dim": DIM, "pooling": "none"}],
}


def read(file: Path) -> list[list[int]]:
    events = collections.defaultdict(list)
    with file.open(newline="") as lines:
        rows = csv.reader(lines)
        next(rows)
        for user, item, _rating, time in rows:
            events[user].append((float(time), int(item)))
    return [[item for _, item in sorted(own, key=lambda e: e[0])] for own in events.values()]


def generate() -> list[list[int]]:
    """Each user keeps to one of 50 genres, of 40 items each."""
    draw = random.Random(0)
    return [[(user % 50) << 32 | draw.randrange(40) for _ in range(30)] for user in range(600)]


def padded(sequences: list[list[int]], length: int) -> torch.Tensor:
    return torch.tensor([([PADDING] * length + items)[-length:] for items in sequences])


class Model(torch.nn.Module):
    def __init__(self, store: ebbkv.Store) -> None:
        super().__init__()
        self.items = ebbkv.torch.Embedding(store, "item", padding_idx=PADDING)
        self.gru = torch.nn.GRU(DIM, DIM, batch_first=True)

    def forward(self, windows: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
        rows = self.items(windows)
        states = self.gru(rows[:, :-1])[0]
        positive = (states * rows[:, 1:]).sum(-1, keepdim=True)
        # Being sampled must not give an item a row, or save one from eviction.
        negative = states @ self.items(negatives, touch=False).T
        losses: torch.Tensor = -torch.cat((positive, negative), -1).log_softmax(-1)[..., 0]
        return losses[windows[:, :-1] != PADDING].mean()

    @torch.no_grad()
    def recall(self, histories: list[list[int]], catalog: torch.Tensor) -> float:
        """The share of users whose last item is among the top of the whole catalog."""
        recent = padded(histories, WINDOW + 1)
        states = self.gru(self.items(recent[:, :-1]))[0][:, -1]
        best = (states @ self.items(catalog).T).topk(min(TOP, len(catalog))).indices
        return float((catalog[best] == recent[:, -1:]).any(1).float().mean())


def train(histories: list[list[int]], epochs: int) -> Iterator[float]:
    """Yields the recall before training, and after each epoch."""
    torch.manual_seed(0)
    catalog = torch.tensor(sorted({item for items in histories for item in items}))
    pieces = [
        items[max(end - WINDOW - 1, 0) : end]
        for items in histories
        for end in range(len(items) - 1, 1, -WINDOW)
    ]
    windows = padded(pieces, WINDOW + 1)
    with ebbkv.Store(CONFIG) as store:
        model = Model(store)
        dense = torch.optim.Adam(model.parameters(), lr=0.01)
        optimizer = ebbkv.torch.Optimizer(store, dense=dense)
        yield model.recall(histories, catalog)
        for _ in range(epochs):
            for batch in windows[torch.randperm(len(windows))].split(BATCH):
                optimizer.zero_grad()
                model(batch, catalog[torch.randint(len(catalog), (NEGATIVES,))]).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            yield model.recall(histories, catalog)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="ratings in MovieLens's layout")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    histories = read(args.file) if args.file else generate()
    for epoch, recall in enumerate(train(histories, args.epochs)):
        print(f"epoch {epoch}: recall@{TOP} {recall:.3f}")


if __name__ == "__main__":
    main()
