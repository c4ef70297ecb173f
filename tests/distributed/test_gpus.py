"""Which GPU a rank takes, when NCCL connects, and who is blamed for a slow or hung GPU."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist

from launcher import Refusal
from launcher.cli import doctor
from launcher.distributed import accelerator
from tests.toys import Toy, column, rank, records


class TakesAGpuEarly(Toy):
    def __init__(self):
        super().__init__()
        self.offset = torch.zeros(1).cuda()

    def build_model(self):
        self.connected = dist.group.WORLD._get_backend(torch.device("cuda"))._is_initialized()  # noqa: SLF001
        return super().build_model()

    def loss(self, model, batch):
        return model(batch + self.offset).mean(), {"gpu": self.offset.device.index, "connected": self.connected}


@pytest.mark.gpus(2, shared=False)
def test_the_recipe_is_built_on_its_ranks_gpu_and_nccl_connects_before_the_model(toy):
    run = toy(TakesAGpuEarly, device="cuda", global_batch_size=8)
    assert column(run, "gpu") == [0.5] and column(run, "connected") == [1]


class BusyGpu(Toy):
    """From its second step, rank 1's GPU has that many more cycles to run. The host does not wait for them."""

    def __init__(self, cycles):
        super().__init__([1.0] * 8)
        self.cycles, self.calls = cycles, 0

    def loss(self, model, batch):
        self.calls += 1
        if rank() == 1 and self.calls > 1:
            torch.cuda._sleep(self.cycles)  # noqa: SLF001
        return super().loss(model, batch)


class SlowSync(Toy):
    """Rank 1 learns how slow its GPU is only where it fetches a result."""

    def build_model(self):
        from launcher.engine import agreement, metrics

        fetch = agreement.fetch
        agreement.fetch = metrics.fetch = lambda tensor: time.sleep(0.3 * rank() * tensor.is_cuda) or fetch(tensor)
        return super().build_model()


@pytest.mark.gpus(2)
@pytest.mark.parametrize("exchange", ["ddp", "buffers"])
@pytest.mark.parametrize("recipe", [BusyGpu(4 * 10**8), SlowSync()], ids=["kernel", "sync"])
def test_a_slow_gpu_counts_as_its_own_ranks_compute(toy, recipe, exchange):
    lines = records(toy(recipe, device="cuda", global_batch_size=2, exchange=exchange).run_dir, "timing.jsonl")[1:]
    compute, wait = ([sum(line[part][rank] for line in lines) for rank in (0, 1)] for part in ("compute", "wait"))
    assert compute[1] > max(compute[0], wait[1]) and wait[0] > max(wait[1], compute[0])


@pytest.mark.simulated
@pytest.mark.parametrize("exchange", ["ddp", "buffers"])
@pytest.mark.long
def test_a_hung_gpu_names_its_rank(run, exchange):
    error = run(BusyGpu(10**13), device="simulated", slots=3, global_batch_size=3, timeout=2, exchange=exchange).error
    assert error.startswith("Rank 1 is behind: no progress")


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver."


@pytest.fixture(params=["on start", "on counting"])
def old_driver(request, monkeypatch):
    """torch counts GPUs through NVML if it can, and then meets the driver only when CUDA starts."""

    def fail():
        raise RuntimeError(OLD_DRIVER)

    def count():
        return (
            1 if request.param == "on start" else warnings.warn(f"CUDA initialization: {OLD_DRIVER}", stacklevel=1) or 0
        )

    monkeypatch.setattr(torch.cuda, "is_simulated", False, raising=False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.cuda, "device_count", count)


def test_an_old_driver_gives_one_message(old_driver):
    words = r"(?s)cannot use the GPU: The NVIDIA driver on your system is too old \(found version 11040\)\.\n  Update"
    with pytest.raises(Refusal, match=words):
        accelerator.take_device(accelerator.choose_device("auto"))

    class Channel:
        send = (sent := []).append

    doctor.list_devices(Channel, ())
    assert Channel.sent[0].gpus == 0 and "too old" in str(Channel.sent[0].refusal)
