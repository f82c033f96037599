"""A click model under Lightning's Trainer, on one rank or with DDP. Run it again, and it resumes.

python lightning_model.py --ranks 2 --epochs 2
"""

import argparse
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import ebbkv
import ebbkv.torch

CONFIG = {"optimizer": {"type": "adagrad", "lr": 0.1}, "tables": [{"name": "item", "dim": 8}]}


class ClickModel(lightning.LightningModule):
    """On one rank this is all: Lightning's checkpoints hold the rows."""

    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(8, 1)

    def configure_model(self) -> None:
        """Lightning has started the process group by now."""
        if not hasattr(self, "store"):
            comm = ebbkv.torch.Comm() if torch.distributed.is_initialized() else None
            self.store = ebbkv.Store(CONFIG, comm=comm)
            self.items = ebbkv.torch.Embedding(self.store, "item")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return ebbkv.torch.Optimizer(self.store, dense=torch.optim.Adam(self.parameters(), 0.03))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        items, clicks = batch
        logits = self.head(self.items(items)).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, logger=False)
        return loss


class SavedByAllRanks(ClickModel):
    """Rank 0 alone writes Lightning's file, so the model goes in a folder beside it."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["model"] = f"{self.trainer.default_root_dir}/model-{self.global_step}"
        ebbkv.torch.save(checkpoint.pop("state_dict"), checkpoint["model"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.state_dict()
        ebbkv.torch.load(checkpoint["state_dict"], checkpoint["model"])


def train(model: ClickModel, folder: Path, ranks: int, epochs: int) -> float:
    """Returns the last epoch's loss."""
    items = torch.arange(640) % 100
    data = DataLoader(TensorDataset(items << 40, (items % 3 == 0).float()), batch_size=32)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_epochs=epochs,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        callbacks=[ModelCheckpoint(folder, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    last = folder / "last.ckpt"
    trainer.fit(model, data, ckpt_path=last if last.exists() else None)
    return float(trainer.callback_metrics.get("loss", torch.nan))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", type=Path, default=Path("saved"), help="where checkpoints go")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = SavedByAllRanks() if args.ranks > 1 else ClickModel()
    print(f"log loss {train(model, args.path, args.ranks, args.epochs):.4f}")
    model.store.close()


if __name__ == "__main__":
    main()
