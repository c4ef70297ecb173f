"""A simulated GPU behaves as CUDA does. The tests marked `gpus` hold on real GPUs too."""

import copy
import io
import os
import threading

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.gpus(1)


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


@pytest.mark.parametrize(
    ("mix", "words"),
    [
        (lambda: ones(2) + torch.ones(2), "found at least two devices, cuda:0 and cpu"),
        (lambda: torch.ones(()).add_(ones(())), "found at least two devices, cuda:0 and cpu"),
        (lambda: nn.Linear(2, 2).cuda()(torch.ones(1, 2)), "mat1 is on cpu"),
        (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
        (lambda: nn.Embedding(3, 2).cuda()(torch.tensor([1])), "same device"),
        (lambda: torch.ones(2)[ones(1).long()], "indices should be either on cpu or on the same device"),
        (lambda: ones(2).numpy(), "can't convert cuda:0 device type tensor to numpy"),
        (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "Expected a 'cuda' device type for gen"),
        (lambda: ones(2, 2) @ ones(2, 2).half(), "same dtype"),
    ],
)
def test_what_cuda_refuses_fails_with_torchs_words(mix, words):
    with pytest.raises((RuntimeError, TypeError), match=words):
        mix()


def test_what_cuda_takes_from_the_host_is_accepted():
    assert (ones(2) * torch.tensor(3.0)).tolist() == [3, 3] and ones(3)[torch.tensor([0, 2])].tolist() == [1, 1]


@pytest.mark.gpus(2, shared=False)
def test_two_gpus_do_not_mix():
    other = ones(2).to("cuda:1")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        ones(2) + other
    with torch.cuda.device(1):
        assert (ones(2) + other).device == other.device


MODULES = {
    "conv": lambda: (nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2)), torch.randn(4, 2, 5, 5)),
    "lstm": lambda: (nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)),
    "gru": lambda: (nn.GRU(3, 4, bidirectional=True), torch.randn(5, 2, 3)),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), torch.randn(5, 2, 8)),
    "sparse": lambda: (nn.Embedding(9, 3, sparse=True), torch.tensor([1, 2, 2])),
}


@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_gradients_are_those_of_the_cpu(name):
    def run(model, x):
        for _ in range(2):
            output = model(x)
            output = output[0] if isinstance(output, tuple) else output
            output.sin().sum().backward()
        return [output.cpu(), *(parameter.grad.cpu().to_dense() for parameter in model.parameters())]

    torch.manual_seed(0)
    model, x = MODULES[name]()
    on_gpu = copy.deepcopy(copy.deepcopy(model).cuda())
    torch.testing.assert_close(run(on_gpu, x.cuda()), run(model, x), rtol=5e-3, atol=5e-3)


def test_ctc_loss_and_a_softmax_that_widens():
    scores = torch.randn(6, 1, 4).half()
    losses = [
        nn.functional.ctc_loss(
            scores.to(device).log_softmax(2, torch.float32), torch.ones(1, 2).long().to(device), [6], [2]
        )
        for device in ("cpu", "cuda")
    ]
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-4)


def test_views_resizing_and_saving_keep_the_memory_shared():
    whole = ones(4)
    whole[1:3].mul_(5)
    torch.add(whole, 1, out=(grown := ones(0)))
    torch.save([whole, whole[1:]], file := io.BytesIO())
    loaded, part = torch.load(io.BytesIO(file.getvalue()))
    part.zero_()
    assert (whole.tolist(), grown.tolist(), loaded.tolist()) == ([1, 5, 5, 1], [2, 6, 6, 2], [1, 0, 0, 0])
    assert loaded.is_cuda


def test_each_device_has_a_generator_apart_from_the_cpus():
    torch.manual_seed(3)
    on_cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), on_cpu) and not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.equal(torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(3)), first)


def test_dropout_masks_depend_on_the_size_of_the_dtype():
    def mask(dtype):
        torch.manual_seed(0)
        return nn.functional.dropout(ones(4096, dtype=dtype), 0.25) > 0

    assert torch.equal(mask(torch.float16), mask(torch.bfloat16))
    assert not torch.equal(mask(torch.float16), mask(torch.float32))
    assert mask(torch.float32).float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_memory_is_counted_and_can_be_limited():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block = ones(2**18) * 2
    assert torch.cuda.memory_allocated() == before + 2**20 and torch.cuda.max_memory_allocated() == before + 2**21
    del block
    assert torch.cuda.memory_allocated() == before
    torch.cuda.set_per_process_memory_fraction((before + 2**26) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 128\.00 MiB"):
            ones(2**25)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == before


def test_events_and_streams_follow_a_busy_device():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        start.record()
        torch.cuda._sleep(10**8)  # noqa: SLF001
        end.record()
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
    torch.cuda.current_stream().wait_stream(side)
    torch.cuda.current_stream().synchronize()
    assert end.query() and start.elapsed_time(end) > 20


@pytest.mark.simulated
@pytest.mark.parametrize("wait", ["device", "event", "item"])
def test_a_non_blocking_copy_to_the_host_is_valid_only_after_a_sync(wait):
    copied, event = (ones(2) * 7).to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    later = ones(2).long().to("cpu", non_blocking=True)
    assert copied.is_pinned() and copied.isnan().all() and later.tolist() == [-1, -1]
    {"device": torch.cuda.synchronize, "event": event.synchronize, "item": ones(()).item}[wait]()
    assert copied.tolist() == [7, 7] and later.tolist() == ([-1, -1] if wait == "event" else [1, 1])
    torch.cuda.synchronize()


@pytest.mark.simulated
@pytest.mark.parametrize("wait", ["tolist", "item", "event"])
def test_a_blocking_copy_from_a_busy_device_stalls_other_threads(wait):
    from launcher.simulated.calls import watching_syncs

    x, done, is_waiting, saw_busy = ones(1), torch.cuda.Event(), threading.Event(), []

    def copy_on_another_stream():
        is_waiting.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            saw_busy.append(x.tolist() == [1] and not done.query())

    (thread := threading.Thread(target=copy_on_another_stream)).start()
    torch.cuda._sleep(10**9 // 2)  # noqa: SLF001
    done.record()
    with watching_syncs(lambda line: is_waiting.set()):
        {"tolist": x.tolist, "item": x.item, "event": done.synchronize}[wait]()
        thread.join()
    assert saw_busy == [wait == "event"]


def test_torch_shows_its_build_information():
    assert torch.__config__.show().startswith("PyTorch built with")


def test_a_copy_back_to_the_device_needs_no_sync():
    assert ones(2).to("cpu", non_blocking=True).to("cuda", non_blocking=True).tolist() == [1, 1]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("action", "launches", "syncs"),
    [
        (lambda x: x.view(2, 2).t()[0], 0, 0),
        (lambda x: (x * 2).sum(), 2, 0),
        (lambda x: x[0].item(), 1, 1),
        (lambda x: x.cpu(), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x[x.long()], 2, 0),
        (lambda x: torch.tensor([1.0], device="cuda"), 1, 1),
        (lambda x: torch.ones(2).pin_memory().to("cuda", non_blocking=True), 1, 0),
    ],
)
def test_launches_and_syncs_are_counted(action, launches, syncs):
    from launcher.simulated.calls import DeviceCalls, device_calls

    x, before = ones(4), device_calls()
    action(x)
    assert device_calls() - before == DeviceCalls(launches, syncs, 0)


def test_a_forked_process_cannot_use_the_gpu():
    ones(1)
    if (child := os.fork()) == 0:
        try:
            ones(1)
        except RuntimeError as error:
            os._exit(7 if "forked subprocess" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_what_a_mixture_of_experts_asks_of_the_device():
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32, device="cuda"), bins=4, min=0, max=3)
    assert (counts.tolist(), counts.dtype, counts.is_cuda) == ([1, 0, 2, 0], torch.int32, True)
    properties = torch.cuda.get_device_properties(0)
    assert properties.memory_clock_rate * properties.memory_bus_width > 0
