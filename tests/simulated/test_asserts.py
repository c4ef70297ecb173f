"""A kernel's failed assert shows late, and ends all use of the GPU. Each case needs a process of its own."""

import textwrap

import pytest
import torch

from launcher.launch.forkserver.client import Child, warm_servers

pytestmark = pytest.mark.gpus(1)

ASSERT = "CUDA error: device-side assert triggered"
BAD_CALLS = {
    "label": "F.cross_entropy(x, index).backward()",
    "embedding": "F.embedding(index, x).sum().backward()",
    "index": "x[index]",
    "one_hot": "F.one_hot(index, 3)",
    "probability": "F.binary_cross_entropy(x + 2, x.detach())",
    "replay": "graph.replay()",
}
SETUP = """
    import torch, torch.nn.functional as F
    x, index = torch.ones(2, 3, device="cuda", requires_grad=True), torch.tensor([0, 1], device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.detach().index_select(0, index)
    index += 7
"""


def first_lines_of_errors(channel, _, lines):
    names, errors = {}, []
    exec(textwrap.dedent(SETUP), names)
    for line in lines:
        try:
            errors.append(exec(line, names))
        except RuntimeError as error:
            errors.append(str(error).splitlines()[0])
    channel.send(errors)


def errors_of(*lines, **environment):
    server = warm_servers().for_device("simulated" if getattr(torch.cuda, "is_simulated", False) else "cuda")
    child = Child(server.requests, f"{__name__}:first_lines_of_errors", (lines,), 2, (), environment)
    try:
        return child.channel.recv()
    finally:
        child.close()


@pytest.mark.simulated
@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=list(BAD_CALLS))
def test_it_shows_at_the_next_sync_and_at_every_call_after_that(call, capfd):
    assert errors_of(call, "x + 1", "x.tolist()", "x + 1", "torch.cuda.synchronize()") == [None, None, *[ASSERT] * 3]
    assert "Assertion `" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["label", "replay"])
def test_with_blocking_launches_the_call_itself_raises(name):
    assert errors_of(BAD_CALLS[name], CUDA_LAUNCH_BLOCKING="1") == [ASSERT]


def test_a_mistake_in_the_shapes_raises_at_once_and_leaves_the_gpu_usable():
    x = torch.ones(2, 3, device="cuda")
    with pytest.raises(IndexError, match="Dimension out of range"):
        x.index_select(5, torch.tensor([0], device="cuda"))
    assert x.sum().item() == 6
