import numpy as np

import ebbkv

ids = np.array([7, 2**63 - 1, -42])  # any 64-bit ids
offsets = np.array([0, 2, 3])  # two bags: ids[0:2] and ids[2:3]
target = np.array([[1.0] * 4, [-1.0] * 4])

config = {"optimizer": {"type": "sgd", "lr": 0.1}, "tables": [{"name": "item", "dim": 4}]}
with ebbkv.Store(config) as store:
    for _ in range(100):
        batch = store.forward(ids, offsets)  # sums each bag's rows, creating new ones
        batch.backward(batch.output - target)  # updates them
        store.step()  # spills cold rows to disk when memory runs short
    print(store.lookup(ids, offsets).output.round(2))
