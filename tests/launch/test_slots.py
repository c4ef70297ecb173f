"""Jobs with more slots than GPUs, workers that share a GPU, and what the workers on a GPU start with."""

import os

import pytest
import torch

from tests.toys import Toy, column


class Switches(Toy):
    def loss(self, model, batch):
        return model(batch).mean(), {
            "hub_kernels": int(os.environ["USE_HUB_KERNELS"]),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "fills": torch.utils.deterministic.fill_uninitialized_memory,
        }


@pytest.mark.simulated
def test_workers_ask_for_no_hub_kernels_and_reproducible_fills_no_new_tensor(toy, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    run = toy(Switches(), device="simulated", slots=1, reproducible=True)
    assert [column(run, name) for name in ("hub_kernels", "deterministic", "fills")] == [[0], [1], [0]]
