"""The memory of a sharded model, on the host and on GPUs."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from launcher import Recipe
from tests.parallel.fsdp.sharded_toys import largest_difference, plain_loop
from tests.parallel.fsdp.test_shard_model import JOB, SGD, sgd

pytestmark = pytest.mark.usefixtures("one_thread")
long = pytest.mark.long


class Large(Recipe):
    """Four blocks of 4 MiB, with one weight whose rows do not divide among the ranks."""

    def build_model(self):
        return nn.Sequential(*(nn.Linear(1023, 1023) for _ in range(4)))

    def dataset(self, split):
        return torch.randn(16, 1023, generator=torch.Generator().manual_seed(0)) if split == "train" else None

    def loss(self, model, batch):
        return model(batch).square().mean()

    def on_start(self, model):
        # torch aligns a tensor to a page only if it asks for huge pages.
        print("aligned:", all(tensor.data_ptr() % 4096 == 0 for tensor in [torch.empty(1 << 20) for _ in range(3)]))


def test_the_memory_of_a_collective_is_used_again_only_when_it_is_free():
    from launcher.parallel.fsdp.in_shared_memory import HostBuffers

    buffers = HostBuffers()
    part = buffers.empty([1 << 20], torch.float32).fill_(1)[:4]
    other = buffers.empty([1 << 20], torch.float32).fill_(2)
    assert part.tolist() == [1] * 4
    del part
    assert buffers.empty([1 << 21], torch.float32)[0] == 0
    assert buffers.empty([1 << 20], torch.float32)[0] == 1 and other[0] == 2


@long
def test_large_blocks_give_the_same_weights_on_huge_pages(cli, toys_on_path, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE")
    status, output = cli(f"recipe={__file__}:Large", *SGD, "slots=2", "device=cpu", "shard_model=true", "run_dir=run")
    assert status == 0 and "aligned: True" in output, output
    expected = plain_loop(Large(), sgd, 5, 8, 2, 0.5)[0].state_dict()
    assert largest_difference(load_file("run/model.safetensors"), expected) < 1e-5


class MostlyWeights(Large):
    def build_model(self):
        return nn.Sequential(nn.Linear(1023, 256), *(nn.Linear(256, 256) for _ in range(48)))

    def export(self, model, folder):
        save_file(model.state_dict(), folder / "exported.safetensors")
        (folder / "peak").write_text(str(torch.cuda.max_memory_allocated()))


@long
@pytest.mark.gpus(4)
def test_four_shards_take_at_most_55_percent_of_the_gpu_memory_of_ddp(train):
    job = (MostlyWeights(), *JOB, "max_length.steps=2", "optimizer=adamw", "checkpoint.every=1", "device=cuda")
    sharded, ddp = (int((train(*job, slots=4, shard_model=on).run_dir / "peak").read_text()) for on in (True, False))
    assert sharded <= 0.55 * ddp
