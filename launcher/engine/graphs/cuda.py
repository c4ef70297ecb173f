"""Capturing a CUDA graph in such a way that a failure does no damage."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from launcher.model.places import is_dense
from launcher.torch_private import refusing_device_syncs, stop_allocating_to_pool

Graph = torch.cuda.CUDAGraph
Pool = Any


def new_pool() -> Pool:
    """Memory that several graphs share. Once all its graphs are freed, it cannot be used again."""
    return torch.cuda.graph_pool_handle()


def reserved_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device)


def live_storages(device: torch.device) -> list[torch.UntypedStorage]:
    """The memory of all tensors on the GPU that Python holds."""
    storages = []
    for each in gc.get_objects():
        if is_dense(each) and each.device == device:
            with suppress(RuntimeError):  # The compiler leaves tensors without memory behind.
                storages.append(each.untyped_storage())
    return storages


def record_external_event() -> Any:
    """In a capture: an event that each replay records here, and for which another stream can wait."""
    event = torch.cuda.Event(external=True)
    event.record()
    return event


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


class SideStream:
    """A stream that works beside the current one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def as_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def make_current_wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def wait_for_current(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))


def kernel_choices() -> tuple[Any, ...]:
    """torch's global switches that decide which kernels a pass launches."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    sums = cuda.matmul.allow_fp16_reduced_precision_reduction, cuda.matmul.allow_bf16_reduced_precision_reduction
    tf32 = (each.fp32_precision for each in (cuda.matmul, cudnn.conv, cudnn.rnn))  # type: ignore[attr-defined]
    checks = torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()
    return *attention, *tf32, *sums, *checks, cudnn.enabled, cudnn.deterministic, torch.get_default_dtype()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def capturing(device: torch.device, pool: Pool) -> Iterator[Graph]:
    """The kernels that are launched inside go into the graph, and do not run.

    After an error, no graph that was captured before may be replayed, and `pool` cannot be used again.
    """
    graph, stream, before = Graph(), _capture_stream(device), torch.cuda.current_stream(device)
    with ExitStack() as stack:
        if gc.isenabled():  # Freeing another graph would break the capture.
            gc.disable()
            stack.callback(gc.enable)
        stream.wait_stream(before)
        stack.callback(before.wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))
        # Other threads go on using CUDA, such as the one that pins batches.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        stack.push(lambda _, error, __: _end_capture(graph, device, pool, has_failed=error is not None))
        # A sync would break the capture and the generator. With these, it raises an ordinary error first.
        stack.callback(_set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_debug_mode("error")
        stack.enter_context(refusing_device_syncs())
        yield graph


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode(mode)


def _end_capture(graph: Graph, device: torch.device, pool: Pool, has_failed: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
    except RuntimeError:
        # The allocator and the generator still think that the capture goes on. The next random op would fail.
        stop_allocating_to_pool(device, pool)
        generator = torch.cuda.default_generators[device.index]
        generator.graphsafe_set_state(generator.clone_state())
        if not has_failed:
            raise
    else:
        if has_failed:
            graph.reset()
