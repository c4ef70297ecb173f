"""The batch plan of an indexed dataset."""

import numpy as np

from launcher.data.plan import plan_epoch


def test_an_epoch_is_cut_into_batches_and_those_into_micro_batches():
    plan = plan_epoch(np.arange(20)[::-1], epoch=3, start=5, stop=13, batch_size=5, micro_batch_size=2)
    assert [(batch.epoch, batch.offset, batch.indices.tolist(), batch.parts) for batch in plan] == [
        (3, 5, [14, 13, 12, 11, 10], [(0, 2), (2, 4), (4, 5)]),
        (3, 10, [9, 8, 7], [(0, 2), (2, 3)]),
    ]
