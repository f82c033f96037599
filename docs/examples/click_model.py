"""A click model on generated data. Run it again with more epochs, and it resumes.

python click_model.py --path ./saved --epochs 2
"""

import argparse
import contextlib
import gc
import itertools
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import ebbkv
import ebbkv.torch

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

CONFIG = {
    "optimizer": {"type": "rowwise_adagrad", "lr": 0.1},
    # Real jobs need no eviction settings. These make so small a job spill.
    "eviction": {"check_interval": 10, "triggers": {"ID_COUNT": {"above": 1500}}},
    "tables": [
        {"name": "user", "dim": 8},
        {"name": "item", "dim": 8, "features": ["item", {"name": "history", "pooling": "mean"}]},
    ],
}


class Clicks(Dataset[Batch]):
    """Batches of users, their last five items and the item shown, and whether it was clicked."""

    def __init__(self, batches: range) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        random = torch.Generator().manual_seed(self.batches[index])
        users = torch.randint(2000, (256,), generator=random)
        items = torch.randint(2000, (256, 6), generator=random)
        appeal = (users % 3 - 1) + 2 * (items[:, -1] % 3 - 1)
        clicks = torch.bernoulli(torch.sigmoid(appeal), generator=random)
        return users << 40, items << 40, clicks


class ClickModel(torch.nn.Module):
    def __init__(self, store: ebbkv.Store) -> None:
        super().__init__()
        self.user = ebbkv.torch.Embedding(store, "user")
        self.item = ebbkv.torch.Embedding(store, "item")
        self.history = ebbkv.torch.EmbeddingBag(store, "history")
        self.head = torch.nn.Sequential(
            torch.nn.Linear(24, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
        )

    def prefetch(self, users: torch.Tensor, items: torch.Tensor) -> None:
        self.user.prefetch(users)
        self.item.prefetch(items)

    def forward(
        self, users: torch.Tensor, items: torch.Tensor, clicks: torch.Tensor
    ) -> torch.Tensor:
        rows = [self.user(users), self.item(items[:, -1]), self.history(items[:, :-1])]
        logits = self.head(torch.cat(rows, dim=1)).squeeze(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)


class Trainer:
    def __init__(self, store: ebbkv.Store) -> None:
        self.model = ClickModel(store)
        dense = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.optimizer = ebbkv.torch.Optimizer(store, dense=dense)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.8)
        self.state = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def train_epoch(self, batches: range) -> None:
        self.model.train()
        loader = DataLoader(Clicks(batches), batch_size=None, num_workers=2)
        for batch, upcoming in itertools.pairwise(itertools.chain(loader, [None])):
            assert batch is not None
            if upcoming is not None:
                self.model.prefetch(*upcoming[:2])
            self.optimizer.zero_grad()
            self.model(*batch).backward()
            if self.optimizer.step():
                gc.collect()  # A round starts on all ranks, so they share this pause too.
        self.schedule.step()

    @torch.no_grad()
    def evaluate(self, batches: range) -> float:
        self.model.eval()
        losses = [self.model(*batch) for batch in DataLoader(Clicks(batches), batch_size=None)]
        return float(torch.stack(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path("saved"), help="where it is saved")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    with ebbkv.Store(CONFIG) as store:
        trainer = Trainer(store)
        with contextlib.suppress(ebbkv.NotFoundError):  # on the first run
            ebbkv.torch.load(trainer.state, args.path)
        for epoch in range(trainer.schedule.last_epoch, args.epochs):
            trainer.train_epoch(range(50 * epoch, 50 * epoch + 50))
            ebbkv.torch.save(trainer.state, args.path)
            loss = trainer.evaluate(range(10**6, 10**6 + 10))
            rounds = store.stats()["eviction"]["rounds"]
            print(f"epoch {epoch + 1}: log loss {loss:.6f}, {rounds} rounds since open")


if __name__ == "__main__":
    main()
