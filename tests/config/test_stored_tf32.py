"""Earlier releases turned torch's default TF32 off. Their runs go on without it, and new runs keep it."""

from pathlib import Path

import pytest
import torch

import launcher
from launcher.config.yaml_file import read_yaml
from tests.toys import Toy, column


class ShowsTf32(Toy):
    def __init__(self):
        super().__init__(validation=[1.0])

    def loss(self, model, batch):
        return model(batch).mean(), {"tf32": torch.backends.cudnn.allow_tf32}


@pytest.mark.gpus(1)
@pytest.mark.parametrize("is_old", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_stored_run_goes_on_as_it_began(toy, is_old):
    def go_on(steps, resume):
        return toy(ShowsTf32, f"max_length.steps={steps}", device="cuda", slots=1, run_dir="run", resume=resume)

    go_on(1, "auto")
    for path in Path("run").glob("config.yaml") if is_old else ():
        assert read_yaml(path)["tf32"] is None
        path.write_text(path.read_text().replace("slots_per_gpu: 1\n", ""))
    assert launcher.evaluate("run", recipe=ShowsTf32())["tf32"] == (not is_old)
    go_on(2, "auto")
    assert column(go_on(3, "run"), "tf32") == [1, not is_old, not is_old]
