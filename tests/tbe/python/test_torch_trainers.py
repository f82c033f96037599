"""Lightning's Trainer and Accelerate, with our embedding in the place of nn.Embedding."""

import logging
import os
from unittest import mock

import accelerate
import pytest
import pytorch_lightning as lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import ebbkv.torch
import lightning_model as example
from support import SPILLING, on_ranks
from torch_support import ROWS

ADAGRAD = {"lr": 0.2, "eps": 1e-3}
# The first is advice on tuning. The others are about these libraries' own use of PyTorch.
pytestmark = pytest.mark.filterwarnings(
    "error",
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning",
    "ignore:.*(LeafSpec|exists and is not empty)",
)


def batches():
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(ROWS, (96, 3), generator=random)
    return DataLoader(TensorDataset(ids, (ids.sum(1) % 5).float()), batch_size=8)


class Model(lightning.LightningModule):
    """Everything that differs with a store is under `if store`."""

    def __init__(self, store, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.store, self.losses = store, []
        self.rows, self.head = torch.nn.Embedding(ROWS, 4), torch.nn.Linear(4, 1)
        if store:
            start, self.rows = self.rows.state_dict(), ebbkv.torch.Embedding(store, "t")
            self.rows.load_state_dict(start)

    def forward(self, ids, labels):
        loss = (self.head(self.rows(ids).sum(1)).squeeze(1).float() - labels).square().mean()
        self.losses.append(loss.item())
        return loss

    def training_step(self, batch):
        return self(*batch)

    def validation_step(self, batch):
        self(*batch)
        self.log("badness", abs(self.current_epoch - 1.0))  # The second epoch is the best.

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), **ADAGRAD)
        if self.store:
            optimizer = ebbkv.torch.Optimizer(self.store, dense=optimizer)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


@pytest.fixture
def assert_same_losses(open_store, tmp_path, caplog):
    """Takes a function of a maker of stores and a folder."""

    def new_store():
        optimizer = {"type": "adagrad", **ADAGRAD}
        return open_store({"name": "t", "dim": 4}, optimizer=optimizer, eviction=SPILLING)

    def check(run, tolerance):
        ours, theirs = run(new_store, tmp_path / "ours"), run(lambda: None, tmp_path / "theirs")
        assert len(ours) > 60 and len(set(ours)) > 30
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    return check


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_lightning_gives_the_losses_of_nn_embedding(assert_same_losses, precision):
    def trainer(folder, epochs):
        options = {"precision": precision}
        if precision == "16-mixed":  # The scale starts so high that some steps overflow.
            scaler = torch.amp.GradScaler("cpu", init_scale=2**16, growth_interval=3)
            options = {"plugins": lightning.plugins.MixedPrecision(precision, "cpu", scaler)}
        best = lightning.callbacks.ModelCheckpoint(folder, monitor="badness")
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        return lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            gradient_clip_val=0.5,
            accumulate_grad_batches=2,
            callbacks=[best, lightning.callbacks.EarlyStopping("badness", patience=1)],
            **quiet,
            **options,
        )

    def run(new_store, folder):
        first, model = trainer(folder, 10), Model(new_store())
        first.fit(model, batches(), batches())
        assert first.current_epoch == 3
        first.validate(model, batches(), ckpt_path="best", verbose=False)
        resumed, best = Model(new_store(), seed=1), first.checkpoint_callback.best_model_path
        trainer(folder, 3).fit(resumed, batches(), batches(), ckpt_path=best)
        return model.losses + resumed.losses

    assert_same_losses(run, 1e-4 if precision == "32-true" else 5e-3)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_gives_the_losses_of_nn_embedding(assert_same_losses, precision):
    def job(store, seed):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        model = Model(store, seed)
        [optimizer], [schedule] = model.configure_optimizers()
        schedule.gamma = 0.95
        return accelerator, *accelerator.prepare(model, optimizer, schedule, batches())

    def epoch(accelerator, model, optimizer, schedule, data):
        for batch in data:
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                if accelerator.sync_gradients:
                    model.losses.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()

    def run(new_store, folder):
        first = job(new_store(), 0)
        epoch(*first)
        first[0].save_state(folder)
        epoch(*first)
        first[0].load_state(folder)
        epoch(*first)
        resumed = job(new_store(), 1)
        resumed[0].load_state(folder)
        epoch(*resumed)
        return first[1].losses + resumed[1].losses

    assert_same_losses(run, 1e-4 if precision == "no" else 5e-3)


def accelerate_on_two_ranks(rank, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    store = ebbkv.Store(tables=[{"name": "t", "dim": 4}], comm=ebbkv.torch.Comm())
    model = Model(store)
    model, optimizer = accelerator.prepare(model, model.configure_optimizers()[0][0])
    assert accelerator.num_processes == 2

    def step():
        loss = model(*list(batches())[rank])
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    with pytest.raises(ebbkv.UnsupportedError, match=r"ebbkv\.torch\.save"):
        accelerator.save_state(folder)

    def save_model(models, weights, folder):
        weights.clear()
        ebbkv.torch.save({"model": models[0]}, folder)

    def load_model(models, folder):
        ebbkv.torch.load({"model": models.pop()}, folder)

    accelerator.register_save_state_pre_hook(save_model)
    accelerator.register_load_state_pre_hook(load_model)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    expected = [step(), step()]
    accelerator.load_state(folder)
    assert [step(), step()] == expected and expected[0] != expected[1]


def save_and_stop(_callback, trainer, file):
    trainer.save_checkpoint(file)
    raise InterruptedError


def save_under_ddp(rank, folder):
    # The group exists already, so nothing connects to this port.
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    losses = []
    for name, epochs in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        torch.manual_seed(0)
        losses.append(example.train(example.SavedByAllRanks(), folder / name, 2, epochs))
    assert losses[0] == losses[2] < losses[1]
    accelerate_on_two_ranks(rank, folder / "accelerate")

    # Only rank 0 writes, and the other would then wait for it at a barrier.
    refused = folder / "refused"
    with (
        mock.patch.object(lightning.strategies.DDPStrategy, "barrier"),
        mock.patch.object(lightning.callbacks.ModelCheckpoint, "_save_checkpoint", save_and_stop),
        pytest.raises(ebbkv.UnsupportedError if rank == 0 else InterruptedError) as caught,
    ):
        example.train(example.ClickModel(), refused, 2, 1)
    assert rank or "ebbkv.torch.save" in str(caught.value)
    assert not list(refused.glob("*.ckpt"))


def test_under_ddp_saving_needs_the_examples_lines(tmp_path):
    on_ranks(2, save_under_ddp, tmp_path)
