"""FTRL and `initial_accumulator`, against PyTorch's Adagrad and FTRL's paper."""

import numpy as np
import pytest
import torch

import ebbkv

IDS, OFFSETS, DIM = np.arange(20), np.arange(21), 7


def open_with(optimizer):
    return ebbkv.Store(tables=[{"name": "t", "dim": DIM, "optimizer": optimizer}])


@pytest.mark.parametrize("kind", [{"type": "adagrad", "eps": 0.5}, {"type": "ftrl", "beta": 0.5}])
def test_written_rows_follow_torchs_adagrad_through_a_schedule(kind):
    random = np.random.default_rng(1)
    weight = torch.nn.Parameter(torch.from_numpy(random.normal(size=(len(IDS), DIM))))
    theirs = torch.optim.Adagrad([weight], initial_accumulator_value=0.1, eps=0.5)
    with open_with(kind | {"initial_accumulator": 0.1}) as store:
        store.write("t", IDS, weight.detach().numpy())
        for lr in (0, 0.3, 0.3, 0.01, 0, 0.1):
            weight.grad = torch.from_numpy(random.normal(size=weight.shape))
            theirs.param_groups[0]["lr"] = lr
            theirs.step()
            store.set_lr(lr)
            store.forward(IDS, OFFSETS).backward(weight.grad.numpy())
        rows, _, details = store.read("t", IDS, details=True)
    np.testing.assert_allclose(rows, weight.detach(), atol=2e-6)
    np.testing.assert_allclose(details["state"][:, :DIM], theirs.state[weight]["sum"], rtol=1e-6)


def test_ftrl_is_that_of_the_paper_across_a_copy_of_its_state():
    lr, beta, l1, l2 = 0.2, 1.0, 1.5, 0.3
    settings = {"type": "ftrl", "lr": lr, "beta": beta, "l1": l1, "l2": l2}
    random = np.random.default_rng(2)
    w, n, z = np.zeros((3, len(IDS), DIM))
    rows, details = w, {}
    for _ in range(8):
        g = random.normal(size=w.shape)
        z = z + g - (np.sqrt(n + g * g) - np.sqrt(n)) / lr * w
        n = n + g * g
        w = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / lr + l2))
        with open_with(settings) as store:
            store.write("t", IDS, rows, **details)
            store.forward(IDS, OFFSETS).backward(g)
            rows, _, details = store.read("t", IDS, details=True)
    np.testing.assert_allclose(rows, w, atol=1e-6)
    np.testing.assert_array_equal(rows == 0, w == 0)
    assert 0.2 < (w == 0).mean() < 0.8


def test_ftrl_refuses_a_negative_n():
    with open_with("ftrl") as store, pytest.raises(ebbkv.Error, match=r"state\[0\] is a sum"):
        store.write("t", [1], np.zeros((1, DIM)), state=-np.ones((1, 2 * DIM)))
