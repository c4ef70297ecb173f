"""The stored run of format 2. It stands for the runs that users have, so it must never be made again.

It was saved with `shard_model` on 3 slots, `checkpoint.frozen=false`, an EMA, and a callback whose state has a DTensor.
"""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.checkpoint.serialization import read_state
from tests.toys import column

STORED = Path(__file__).parents[1] / "data/run-v2"
MOVED = ("recipe=old/stored_recipe.py:Stored", "callbacks.total._target_=old/stored_recipe.py:Total")


def plain_loop(steps):
    """The losses, the EMA, and the sum that the callback keeps."""
    recipe = runpy.run_path(str(STORED / "stored_recipe.py"))["Stored"]()
    model, losses, total = recipe.build_model(), [], 0
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    ema = {name: weight.clone() for name, weight in model.state_dict().items()}
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := recipe.loss(model, recipe.dataset("train"))).backward()
        optimizer.step()
        losses.append(loss.item())
        ema = {name: (ema[name] + weight) / 2 for name, weight in model.state_dict().items()}
        total = total + model.layers[0].weight.detach()
    return losses, ema, total


@pytest.mark.parametrize(
    "layout",
    [
        "slots=2 shard_model=false",
        pytest.param("slots=2 device=cuda", marks=[pytest.mark.long, pytest.mark.gpus(2)]),
        pytest.param("slots=3", marks=pytest.mark.long),
    ],
)
def test_it_resumes_as_a_plain_loop_goes_on(train, one_thread, layout):
    shutil.copytree(STORED, "old")
    Path("old/best.safetensors").unlink()
    run = train(*MOVED, *layout.split(), "max_length.steps=6", resume="old")
    losses, ema, total = plain_loop(6)
    assert column(run, "loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(run.state_dict(), ema)
    callback = read_state(Path("old/checkpoints/step-6/state-0.safetensors"))["callbacks"]["total"]["state"]
    torch.testing.assert_close(callback, {"total": total, "steps": [1, 2, 3, 4, 5, 6]})
    assert Path("old/best.safetensors").read_bytes() == (STORED / "best.safetensors").read_bytes()
    torch.testing.assert_close(load_file("old/best.safetensors"), plain_loop(2)[1])


@pytest.mark.long
def test_its_checkpoint_is_evaluated():
    shutil.copytree(STORED, "old")
    scores = launcher.evaluate("old/checkpoints/step-3", *MOVED, "slots=1", weights="last")
    assert scores == pytest.approx({"loss": 0.7026744, "count": 6})
