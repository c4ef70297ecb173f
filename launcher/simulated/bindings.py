"""What a CUDA build of torch has in `torch._C`, so that the Python code of `torch.cuda` runs unchanged.

Standing in for a part of torch takes its private names. This is the only file of the simulator that uses them.
"""

import ctypes
import itertools
import os
import re
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch._C

from launcher.simulated.build import load_library

_C: Any = torch._C
_CYCLES_PER_SECOND = 1e9
_CAPTURE_MODES = ("global", "thread_local", "relaxed")
_pool_ids = itertools.count(1)


class _Stream(_C.Stream):
    """The base of `torch.cuda.Stream`."""

    def __new__(cls, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class _Event(_C.Event):
    """The base of `torch.cuda.Event`."""

    def __new__(cls, enable_timing: bool = False, external: bool = False, **_: bool) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        # `torch.Event.elapsed_time` refuses subclasses, so a plain event is recorded too.
        event.for_timing = _C.Event("cuda", enable_timing=enable_timing)
        event.is_external = external
        return event

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        load_library().set_event_is_external(self.is_external)
        try:
            yield
        finally:
            load_library().set_event_is_external(False)

    def record(self, stream: Any = None) -> None:
        with self._in_use():
            super().record(stream)
            self.for_timing.record(stream)

    def wait(self, stream: Any = None) -> None:
        with self._in_use():
            super().wait(stream)

    def elapsed_time(self, end: Any) -> float:
        return self.for_timing.elapsed_time(end.for_timing)

    @property
    def cuda_event(self) -> int:
        return self.event_id


class _Graph:
    """The base of `torch.cuda.CUDAGraph`."""

    def __new__(cls, keep_graph: bool = False) -> Any:
        return super().__new__(cls)

    def __init__(self, keep_graph: bool = False) -> None:
        self._address = ctypes.c_void_p(load_library().new_graph())
        weakref.finalize(self, load_library().delete_graph, self._address)

    def register_generator_state(self, generator: torch.Generator) -> None:
        torch.ops.simulated.register_generator(self._address.value, generator)

    def capture_begin(self, pool: tuple[int, int] | None, capture_error_mode: str) -> None:
        if capture_error_mode not in _CAPTURE_MODES:
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}. Expected one of {_CAPTURE_MODES}.")
        pool = pool or _new_pool()
        load_library().begin_capture(self._address, pool[1], _CAPTURE_MODES.index(capture_error_mode))
        self._pool = pool

    def capture_end(self) -> None:
        load_library().end_capture(self._address)

    def instantiate(self) -> None:
        """A captured graph is ready to replay."""

    def replay(self) -> None:
        load_library().replay_graph(self._address)

    def reset(self) -> None:
        load_library().reset_graph(self._address)

    def pool(self) -> tuple[int, int]:
        return self._pool


def _new_pool() -> tuple[int, int]:
    return 0, next(_pool_ids)


def gpu_number(index: int) -> int:
    """Which of the node's GPUs this process sees at `index`. CUDA_VISIBLE_DEVICES names them by number or UUID."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    digits = re.search(r"\d+$", names[index].strip()) if names[0] and not names[0].startswith("-") else None
    return int(digits[0]) if digits else index


def _properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        major=8,
        minor=9,
        total_memory=_C._accelerator_getMemoryInfo(index)[1],
        multi_processor_count=108,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=48 << 10,
        shared_memory_per_multiprocessor=164 << 10,
        L2_cache_size=40 << 20,
        clock_rate=1_410_000,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName="Simulated GPU",
        uuid=uuid.UUID(f"{gpu_number(index):032d}"),
    )


def _start() -> None:
    library = load_library()
    library.start()
    generators = map(torch.ops.simulated.default_generator, range(library.count_devices()))
    vars(torch.cuda).update(default_generators=tuple(generators), _get_device_properties=_properties)


def _stream_fields(stream: Any) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def add_cuda_functions() -> None:
    """Runs in the middle of `import torch`, before `torch.cuda` is imported."""
    library, cuda_type = load_library(), 1
    # Dynamo refuses one function under two names, so each name gets a function of its own.
    functions: dict[str, Callable[..., Any]] = {
        "init": _start,
        "isInBadFork": lambda: bool(library.is_in_bad_fork()),
        "hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "getArchFlags": lambda: None,
        "getDeviceCount": lambda: library.count_devices(),
        "getDevice": lambda: _C._accelerator_getDeviceIndex(),
        "setDevice": lambda index: _C._accelerator_setDeviceIndex(index),
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": lambda index: _exchange_device(index),
        "canDeviceAccessPeer": lambda first, second: first != second,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "sleep": lambda cycles: library.keep_busy(cycles / _CYCLES_PER_SECOND),
        "get_sync_debug_mode": lambda: library.get_sync_debug_mode(),
        "set_sync_debug_mode": lambda mode: library.set_sync_debug_mode(mode),
        "getCurrentStream": lambda index: _stream_fields(_C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, index, cuda_type),
        "setStream": lambda **identity: _C._accelerator_setStream(_C.Stream(**identity)),
        "isCurrentStreamCapturing": lambda: bool(library.is_capturing()),
        "getAllocatorBackend": lambda: "native",
        "emptyCache": lambda: library.empty_cache(),
        "ipc_collect": lambda: None,
        "clearCublasWorkspaces": lambda: None,
        "memoryStats": lambda index: _C._accelerator_getDeviceStats(index),
        "resetPeakMemoryStats": lambda index: _C._accelerator_resetPeakStats(index),
        "resetAccumulatedMemoryStats": lambda index: _C._accelerator_resetAccumulatedStats(index),
        "getMemoryFraction": lambda index: library.get_memory_fraction(index),
        "setMemoryFraction": lambda fraction, index: library.set_memory_fraction(fraction, index),
    }
    vars(_C).update({f"_cuda_{name}": function for name, function in functions.items()})
    cudart = SimpleNamespace(
        cudaMemGetInfo=lambda index: _C._accelerator_getMemoryInfo(index),
        cudaHostRegister=library.pin,
        cudaHostUnregister=library.unpin,
    )
    vars(_C).update(_CudaStreamBase=_Stream, _CudaEventBase=_Event, _cudart=cudart)
    vars(_C).update(_CUDAGraph=_Graph, _graph_pool_handle=_new_pool, _host_emptyCache=lambda: None)
    # `torch.compiler.reset()` imports these two.
    vars(_C).update(_cuda_CUDAAllocator_AllocatorState=object, _set_cached_tensors_enabled=lambda enabled: None)


def complete_torch() -> None:
    """Runs after `import torch`, and replaces what a CPU build has compiled out."""
    # A machine may have a driver although this torch has no CUDA. The real GPUs must not be counted.
    vars(torch.cuda).update(is_simulated=True, _device_count_nvml=lambda: -1)
    vars(torch.backends.cuda).update(is_built=lambda: True)
    vars(torch.backends.cudnn).update(is_acceptable=lambda tensor: False)
    _allow_device_storages()
    _compile_without_triton()


def _allow_device_storages() -> None:
    """`copy.deepcopy` and `torch.load` make storages on the device, and FSDP resizes them."""
    kind: Any = torch.UntypedStorage
    make, resize = kind.__new__, kind.resize_

    def new(cls: type, *size: Any, device: Any = None, **others: Any) -> Any:
        if device is None or torch.device(device).type != "cuda":
            return make(cls, *size, device=device, **others)
        return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        torch.ops.simulated.resize_storage(storage, size)
        return storage

    kind.__new__, kind.resize_ = new, resize_


def _compile_without_triton() -> None:
    inductor: Any = torch._TorchCompileInductorWrapper
    generate_kernels = inductor.__call__

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if not any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
            return generate_kernels(self, graph, inputs, **options)
        warnings.warn("On simulated GPUs, torch.compile traces the graph but generates no kernels.", stacklevel=1)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    inductor.__call__ = compile_graph


def add_nccl(backend: type) -> None:
    """Makes `init_process_group("nccl")` use this class."""
    c10d = vars(torch.distributed.distributed_c10d)
    c10d.update(ProcessGroupNCCL=backend, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10))
    vars(_C).update(_nccl_version=lambda: 0, _nccl_version_suffix=lambda: b"simulated")
    vars(torch.distributed).update(ProcessGroupNCCL=backend)


def collective_ops() -> list[Any]:
    """The ops of `torch.distributed` that take CUDA tensors."""
    names = [name for name in _C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    served = [name for name in names if _C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")]
    return [getattr(torch.ops.c10d, name.removeprefix("c10d::")).default for name in served]


@cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def cuda_backend(group: Any) -> Any:
    return group._get_backend(torch.device("cuda"))


def group_for_host_views(backend: Any) -> Any:
    """A process group that gives CPU tensors to `backend`."""
    group = _C._distributed_c10d.ProcessGroup(torch.distributed.HashStore(), backend.rank(), backend.size())
    group._set_default_backend(group.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    return group


def timeout_of(options: Any) -> Any:
    return options._timeout


def map_tensors(change: Callable[[torch.Tensor], Any], values: Any) -> Any:
    """The arguments of a collective have their tensors only in lists."""
    if isinstance(values, list | tuple):
        return [map_tensors(change, value) for value in values]
    return change(values) if isinstance(values, torch.Tensor) else values
