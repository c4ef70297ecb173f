"""What a step with graphs asks of the GPU and of the host, and what happens when memory is short."""

import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from launcher.engine.graphs.check import are_alike
from tests.engine.graphs.recipes import Regression, passes
from tests.toys import printed, summary


class Deep(Regression):
    """Counts the Python calls of each step. `counts` is a module's attribute, where the watch does not look."""

    def __init__(self, tensors):
        super().__init__(size=800)
        self.tensors = tensors

    def build_model(self):
        layers = [each for _ in range(self.tensors // 4) for each in (nn.Linear(6, 6), nn.BatchNorm1d(6))]
        return nn.Sequential(*layers)

    def on_start(self, model):
        sys.counts = counts = [0]

        def count(frame, event, _):
            counts[-1] += event == "call"
            if event == "call" and frame.f_code.co_name == "train_step":
                counts.append(0)

        sys.setprofile(count)

    def on_end(self, model):
        sys.setprofile(None)
        (self.progress.run_dir / "calls.json").write_text(json.dumps(sys.counts))


@pytest.mark.simulated
@pytest.mark.parametrize(
    "options",
    [
        "amp.level=O1",
        pytest.param("amp.level=O2 scheduler=cosine ema.decay=0.9", marks=pytest.mark.long),
        pytest.param("optimizer=sgd optimizer.momentum=0.9 scheduler=cosine", marks=pytest.mark.long),
    ],
)
def test_a_steady_step_does_no_python_work_per_tensor(on_gpus, options):
    settings = ["optimizer=adamw", *options.split(), "max_length.steps=12", "clip_norm=1"]
    settings += ["amp.init_scale=8"] if "amp" in options else []
    few, many = (on_gpus(Deep(tensors), *settings, cuda_graphs=True) for tensors in (40, 300))
    calls = [min(json.loads((run.run_dir / "calls.json").read_text())[8:-1]) for run in (few, many)]
    assert calls[1] == calls[0]
    assert many.summary["device_calls"]["launches"] <= 20 and many.summary["device_calls"]["syncs"] == 1


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(300_000_000)  # noqa: SLF001
        return gradient


class Overlapping(Regression):
    """The first layer's backward pass is slow. It records whether the GPU was still in it when each bucket left."""

    def loss(self, model, batch):
        return (model[1:](SlowBackward.apply(model[0](batch[0]))) - batch[1]).square().mean()

    def on_start(self, model):
        all_reduce, main = dist.all_reduce, torch.cuda.current_stream()
        sys.early = early = []

        def recording(tensor, *args, **kwargs):
            if kwargs.get("async_op"):
                torch.cuda.current_stream().synchronize()
                early.append(not main.query())
            return all_reduce(tensor, *args, **kwargs)

        dist.all_reduce = recording

    def on_end(self, model):
        print("early", sys.early[-2:], any(sys.early[-3:]))


@pytest.mark.gpus(2)
@pytest.mark.long
def test_buckets_start_during_the_replayed_backward_pass(on_gpus):
    run = on_gpus(Overlapping(), "max_length.steps=3", slots=2, bucket_mb=0.0001, reproducible=False, cuda_graphs=True)
    assert passes(run) == (2, 1) and "False] True" in printed(run)


class Wide(Regression):
    """A pass of 8 examples needs about 3 MiB for each 32,768 of `width`."""

    def __init__(self, widths):
        super().__init__()
        self.widths = widths

    def dataset(self, split):
        return [torch.rand(width) for width in self.widths for _ in range(8)] if split == "train" else None

    def build_model(self):
        return nn.Sequential(nn.Conv1d(1, 8, 1), nn.BatchNorm1d(8), nn.Tanh(), nn.Conv1d(8, 1, 1))

    def loss(self, model, batch):
        return model(batch[:, None]).square().mean()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("widths", "replayed"), [([32768] * 4, 0), pytest.param([8192] * 3 + [40000] * 2, 2, marks=pytest.mark.long)]
)
def test_a_job_that_fits_without_graphs_also_runs_with_them(both_ways, widths, replayed):
    run = both_ways(Wide(widths), "shuffle=false", f"max_length.steps={len(widths)}", simulated_memory_gb=0.05)
    assert passes(run)[0] == replayed and "no memory" in run.summary["cuda_graphs"]["reason"]


class Uploading(Wide):
    """Each micro-batch of 4 has 1 MiB. It counts the copies to the GPU that begin on another stream."""

    def build_model(self):
        return nn.Linear(self.widths[0], 1)

    def on_start(self, model):
        to, main = torch.Tensor.to, torch.cuda.current_stream()
        sys.early = early = []

        def recording(tensor, *args, **kwargs):
            early.append(tensor.is_pinned() and torch.cuda.current_stream() != main)
            return to(tensor, *args, **kwargs)

        torch.Tensor.to = recording

    def on_end(self, model):
        print("early:", sum(sys.early))


@pytest.mark.gpus(1)
@pytest.mark.long
def test_a_large_batch_is_sent_during_the_pass_before(both_ways):
    run = both_ways(Uploading([1 << 16] * 5), "micro_batch_size=4", "max_length.steps=5", "optimizer.lr=1e-6")
    assert passes(run) == (8, 2) and "early: 7" in printed(run)


def test_kernels_that_add_in_any_order_may_differ_by_rounding():
    old = torch.tensor([3.0, 4.0, torch.nan, torch.inf])

    def differing_by(amount, tolerance):
        return are_alike([[(old, old + torch.tensor([amount, 0, 0, 0]))]], tolerance)

    assert differing_by(0.0, 0.0) and not differing_by(1e-6, 0.0)
    assert differing_by(0.04, 0.01) and not differing_by(0.06, 0.01) and not differing_by(torch.nan, 0.01)


@pytest.mark.gpus(1)
@pytest.mark.long
def test_the_first_command_on_one_gpu(cli):
    device = "device=simulated" if getattr(torch.cuda, "is_simulated", False) else "device=auto"
    code, output = cli("slots=8", "amp.level=O1", device, "run_dir=run", env={"CUDA_VISIBLE_DEVICES": "0"})
    result = summary("run")
    assert code == 0 and result["workers"] == 1 and result["validation"]["accuracy"] >= 0.92, output
    assert result["cuda_graphs"]["replayed"] > 0.95 * 1600
