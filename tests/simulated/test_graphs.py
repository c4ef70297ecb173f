"""CUDA graphs on a simulated GPU are as strict as on a real one. Tests not marked `simulated` hold on real GPUs too."""

import copy
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from launcher.torch_private import is_unwritten, watch_for_writes

pytestmark = pytest.mark.gpus(1)


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def capture(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
        return graph, work()


@contextmanager
def syncs_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


MODELS = {
    "conv": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Dropout2d(0.3)),
        torch.randn(4, 2, 5, 5),
    ),
    "transformer": lambda: (
        nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16)),
        torch.randint(9, (4, 5)),
    ),
    "lstm": lambda: (nn.LSTM(3, 4, 2, dropout=0.3), torch.randn(4, 2, 3)),
    "checkpointed": lambda: (Checkpointed(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 4)), torch.randn(4, 3)),
}


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [
        ("conv", torch.optim.Adadelta, {"foreach": True, "capturable": True}),
        ("transformer", torch.optim.AdamW, {"fused": True, "capturable": True}),
        pytest.param("lstm", torch.optim.Adam, {"foreach": True, "capturable": True}, marks=pytest.mark.simulated),
        ("checkpointed", torch.optim.SGD, {"fused": True, "momentum": 0.9}),
    ],
)
def test_replayed_steps_give_what_eager_steps_give(name, optimizer_class, options):
    first_model, first_x = MODELS[name]()

    def train(with_graph):
        model, x, rate = copy.deepcopy(first_model).cuda(), first_x.cuda(), ones(()) / 100
        optimizer = optimizer_class(model.parameters(), lr=rate, **options)
        if "fused" in options:
            optimizer.grad_scale, optimizer.found_inf = ones(()) * 2, ones(()) * 0

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                output = model(x)
                scores = (output[0] if isinstance(output, tuple) else output).flatten(1)
                loss = nn.functional.cross_entropy(scores, torch.arange(4, device="cuda"))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            return loss.detach()

        torch.manual_seed(0)
        step()
        graph, loss = capture(step) if with_graph else (None, None)
        for number in range(3):
            if number == 1:
                torch.manual_seed(5)
            x.copy_(x.roll(1, 0))
            rate.mul_(0.5)
            loss = (graph.replay() or loss) if graph else step()
        return loss, model.state_dict(), torch.cuda.get_rng_state()

    tolerance = 0 if getattr(torch.cuda, "is_simulated", False) else 1e-3
    # Autograd's own thread keeps the number of CPU threads that it began with, which another test may have changed.
    with torch.autograd.set_multithreading_enabled(False):
        torch.testing.assert_close(train(True), train(False), rtol=tolerance, atol=tolerance)


def test_a_capture_computes_nothing():
    x, norm, state = ones(2, 2), nn.BatchNorm1d(2).cuda(), torch.cuda.get_rng_state()
    copy.deepcopy(norm)(x)  # A real GPU loads its libraries at their first use.
    graph, _ = capture(lambda: nn.functional.dropout(norm(x.add_(1))))
    assert x.sum() == 4 and norm.running_mean.sum() == 0 and torch.equal(torch.cuda.get_rng_state(), state)
    graph.replay()
    assert x.sum() == 8 and norm.running_mean.tolist() == pytest.approx([0.2, 0.2])


def test_inputs_may_hold_anything_during_the_capture():
    table, indices = torch.arange(3.0, device="cuda"), ones(2).long() * -99
    graph, results = capture(
        lambda: (table[indices], 6 // indices, table[:2].repeat_interleave(indices, output_size=3))
    )
    indices.copy_(torch.tensor([2, 1]))
    graph.replay()
    assert [result.tolist() for result in results] == [[2, 1], [3, 6], [0, 0, 1]]


def test_a_replay_passes_by_the_dispatcher():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, op, *_):
            raise AssertionError(op)

    x = ones(2, 2).half() @ ones(2, 2).half() / 2
    graph, _ = capture(lambda: x.add_(x @ x))
    version, watched = x._version, x.detach()  # noqa: SLF001
    assert watch_for_writes(x)
    with Refusing():
        graph.replay()
    assert x.sum() == 12 and x._version == version and is_unwritten(x, watched)  # noqa: SLF001
    torch._foreach_add_([x], 1)
    assert is_unwritten(x, watched)
    assert not is_unwritten(x.add_(1), watched)


def test_a_replay_has_the_addresses_and_host_values_of_the_capture():
    weight, on_host = nn.Parameter(ones(2)), torch.tensor(3.0)
    graph, result = capture(lambda: weight.detach() * on_host)
    old, weight.data = weight.data, ones(2) * 100
    old.add_(1)
    on_host.zero_()
    graph.replay()
    assert result.tolist() == [6, 6]


@pytest.mark.simulated
@pytest.mark.parametrize("pinned", [False, True])
def test_a_replay_that_uses_freed_memory_is_an_error(pinned):
    inputs = [torch.ones(2).pin_memory() if pinned else ones(2)]
    graph, _ = capture(lambda: inputs[0].to("cuda", non_blocking=True) * 2)
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed after its capture"):
        graph.replay()


def test_a_replay_reads_and_writes_pinned_memory_anew():
    source, target = torch.ones(2).pin_memory(), torch.ones(2).pin_memory()
    graph, _ = capture(lambda: target.copy_(source.to("cuda", non_blocking=True) * 2, non_blocking=True))
    for value in (3, 4):
        source.fill_(value)
        graph.replay()
        assert target.isnan().all() or not getattr(torch.cuda, "is_simulated", False)
        torch.cuda.synchronize()
        assert target.tolist() == [2 * value] * 2


@pytest.mark.simulated
def test_a_graph_keeps_the_pinned_memory_that_its_capture_allocates():
    x = ones(2)
    graph, result = capture(lambda: x.to("cpu", non_blocking=True).to("cuda", non_blocking=True))
    graph.replay()
    assert result.tolist() == [1, 1]


@pytest.mark.simulated
def test_a_pool_is_not_used_again_after_its_last_graph():
    graph, result = capture(lambda: ones(2))
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="use_count > 0"):
        torch.cuda.CUDAGraph().capture_begin(graph.pool())
    assert result.isnan().all()


def test_a_replay_overwrites_the_results_of_later_graphs_in_its_pool():
    x = ones(256)
    first, early = capture(lambda: (x * 7).sum())
    second, late = capture(lambda: x * 2, first.pool())
    third, apart = capture(lambda: x * 2)
    for graph in (first, second, third):
        graph.replay()
    assert early == 7 * 256 and (late == 2).all()
    first.replay()
    assert (late != 2).all() and (apart == 2).all()


@pytest.mark.simulated
def test_a_pool_reserves_its_peak_until_its_graphs_are_freed():
    x, pool, mib = ones(2**18), torch.cuda.graph_pool_handle(), 2**20
    before = torch.cuda.memory_reserved()
    graphs = [capture(lambda: x.add_(x * 2 * 2 * 2), pool)[0] for _ in range(3)]
    assert torch.cuda.memory_reserved() == before + 2 * mib
    torch.cuda.set_per_process_memory_fraction((before + 2.5 * mib) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            x * 2
        with pytest.raises(torch.OutOfMemoryError):
            capture(lambda: x * 2)
        graphs.clear()
        assert (x * 2).sum() == 2**19
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.simulated
def test_results_are_nan_until_the_replay_which_is_one_launch():
    from launcher.simulated.calls import DeviceCalls, device_calls

    x, before = ones(2), device_calls()
    graph, result = capture(lambda: x * 2 + 1)
    assert device_calls().launches == before.launches and result.isnan().all()
    before = device_calls()
    graph.replay()
    assert device_calls() - before == DeviceCalls(1, 0, 0) and result.tolist() == [3, 3]


def test_another_stream_waits_for_an_external_event_of_a_backward_hook():
    weight, event, side = ones(2, requires_grad=True), torch.cuda.Event(external=True), torch.cuda.Stream()
    weight.register_post_accumulate_grad_hook(lambda _: event.record())
    graph, _ = capture(lambda: (torch.cuda._sleep(10**8), (weight * 3).sum().backward()))  # noqa: SLF001
    graph.replay()
    with torch.cuda.stream(side):
        side.wait_event(event)
        assert not side.query() and weight.grad.tolist() == [3, 3] and event.query()


def test_a_stream_joins_a_capture_by_waiting_and_other_threads_go_on():
    x, side, seen = ones(2), torch.cuda.Stream(), []

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            seen.append(torch.cuda.is_current_stream_capturing())
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)
        thread = threading.Thread(target=lambda: seen.extend([torch.cuda.is_current_stream_capturing(), x.tolist()]))
        thread.start()
        thread.join()

    capture(work)[0].replay()
    assert seen == [True, False, [1, 1]] and x.tolist() == [2, 2]


def backward_with_item(x):
    x.requires_grad_().register_hook(lambda gradient: print(gradient.sum().item()))
    x.sum().backward()


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: x.sum().item(), "synchronizing"),
        (lambda x: x[x > 0], "synchronizing"),
        (lambda x: x.unique(), "synchronizing"),
        (backward_with_item, "synchronizing"),
        (lambda x: torch.tensor([1.0], device="cuda"), "unless the CPU tensor is pinned"),
        (lambda x: x[[0, 2]], "unless the CPU tensor is pinned"),
        (lambda x: x.copy_(torch.ones(3), non_blocking=True), "unless the CPU tensor is pinned"),
        (lambda x: torch.cuda.manual_seed(torch.cuda.initial_seed() ^ 1), "same as the original seed"),
        (lambda x: torch.cuda.default_generators[0].get_offset(), "during CUDA graph capture"),
    ],
)
def test_errors_that_do_no_damage(work, words):
    x, stream = ones(3), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match=words):
        capture(lambda: syncs_are_errors()(work)(x))
    assert torch.cuda.current_stream() == stream and torch.rand(1, device="cuda") < 1


@pytest.mark.simulated
def test_an_own_generator_must_be_registered():
    x, generator, graph = ones(3), torch.Generator("cuda").manual_seed(1), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="not in capture mode"):
        capture(lambda: x.uniform_(generator=generator))
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        x.uniform_(generator=generator)
    graph.replay()
    assert torch.equal(x, ones(3).uniform_(generator=generator.manual_seed(1)))


@pytest.mark.simulated
def test_the_default_stream_cannot_capture():
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_a_loss_that_is_kept_binds_its_weights_to_its_stream():
    weight = ones(3, requires_grad=True)
    losses = [weight.sum()]
    with pytest.raises(RuntimeError, match="stale reference to the default stream"):
        capture(lambda: (weight * 2).sum().backward())
    assert losses


DAMAGE = """
import threading, pytest, torch

x, side = torch.ones(3, device="cuda"), torch.cuda.Stream()
event, generator = torch.cuda.current_stream().record_event(), torch.cuda.default_generators[0]

def synchronize_in_debug_mode():
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda.synchronize()
    finally:
        torch.cuda.set_sync_debug_mode("default")

def leave_a_stream_unjoined():
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)

def query_in_a_thread():
    thread = threading.Thread(target=lambda: pytest.raises(RuntimeError, event.query))
    thread.start(), thread.join()

faults = [lambda: x.sum().item(), lambda: x[x > 0], synchronize_in_debug_mode, leave_a_stream_unjoined]
with torch.cuda.graph(earlier := torch.cuda.CUDAGraph()):
    x.add_(1)
faults += [query_in_a_thread, event.wait, earlier.reset]
for number, fault in enumerate(faults):
    with pytest.raises(RuntimeError, match="previous error during capture|unjoined work"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            fault()
    assert torch.cuda.current_stream() != torch.cuda.default_stream()
    torch.cuda.set_stream(torch.cuda.default_stream())
    with pytest.raises(RuntimeError, match="Offset increment outside graph capture"):
        torch.rand(1, device="cuda")
    if number % 2:
        generator.graphsafe_set_state(generator.clone_state())
    else:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1)
    assert torch.rand(1, device="cuda") < 1
"""


@pytest.mark.simulated
def test_a_broken_capture_damages_the_stream_and_the_generator(tmp_path):
    (script := tmp_path / "damage.py").write_text(DAMAGE)
    done = subprocess.run([sys.executable, "-m", "launcher.simulated", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_make_graphed_callables():
    model, x = (part.cuda() for part in MODELS["conv"]())
    eager = copy.deepcopy(model.eval())
    for each in (torch.cuda.make_graphed_callables(model, (torch.zeros_like(x),)), eager):
        each(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


def float8_product(x):
    small, scale = x.to(torch.float8_e4m3fn), x.new_ones(())
    return torch._scaled_mm(small, small.t(), scale, scale, out_dtype=torch.float32)  # noqa: SLF001


@pytest.mark.parametrize(
    "make",
    [
        lambda: float8_product,
        lambda: lambda x: torch.batch_norm_stats(x, 1e-5),
        lambda: lambda x: (x[torch.randperm(16, device="cuda")], torch.multinomial(x, 1)),
        lambda: lambda x: torch.add(x, 1, out=x.new_empty(0)).resize_(300)[:256],
        pytest.param(lambda: torch.compile(lambda x: nn.functional.dropout(x.sin()) @ x), marks=pytest.mark.long),
    ],
)
@pytest.mark.filterwarnings("ignore:On simulated GPUs")
def test_other_ops_are_replayed(make):
    work, x = make(), ones(16, 16)
    work(x)
    graph, result = capture(lambda: work(x))
    x.uniform_()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    torch.testing.assert_close(result, work(x), rtol=0, atol=0)
