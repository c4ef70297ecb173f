"""Collectives on simulated GPUs. gloo carries them out, after the checks that NCCL would make."""

import os
import socket
import warnings
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from launcher.simulated import bindings

_UNSUPPORTED_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_UNSUPPORTED_OPS = {int(getattr(dist.ReduceOp, name)): name for name in ("BAND", "BOR", "BXOR")}
# NCCL takes the tensors of these as flat memory, while gloo splits them along their first dimension.
_FLAT_OPS = ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_")

# A backend has to outlive its process group's Python object, or torch would hand it back as a plain gloo backend.
_backends: list["SimulatedNccl"] = []
_libraries: list[torch.library.Library] = []
collectives = 0  # how many this process has started


class SimulatedNccl(dist.ProcessGroupGloo):
    """What `init_process_group("nccl")` makes. Like NCCL, it connects at its first use, or when given `device_id`."""

    class Options(SimpleNamespace):
        """NCCL's options. Only the timeout has an effect."""

    supports_splitting = True
    uid = 0

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        timeout = bindings.timeout_of(options)
        super().__init__(store, rank, size, timeout)
        self._own_store, self._gpus = store, set[int]()
        self.timeout_seconds = timeout.total_seconds()
        _backends.append(self)

    def eager_connect_single_device(self, device: Any) -> None:
        if device.index in self._gpus:
            return
        node = os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")
        # NCCL takes ranks with different host ids for ranks on different machines, so those may share a GPU.
        host = os.environ.get("NCCL_HOSTID") or f"node {node or 0} on {socket.gethostname()}"
        mine = f"{bindings.gpu_number(device.index)} of {host}"
        self._own_store.set(f"gpu/{len(self._gpus)}/{self.rank()}", mine)
        gpus = [self._own_store.get(f"gpu/{len(self._gpus)}/{rank}").decode() for rank in range(self.size())]
        for rank, gpu in enumerate(gpus):
            if gpus.index(gpu) != rank:
                both = f"rank {gpus.index(gpu)} and rank {rank}"
                raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected : {both} both on CUDA device {gpu}")
        self._gpus.add(device.index)

    @cached_property
    def for_host_views(self) -> Any:
        return bindings.group_for_host_views(self)

    def _is_initialized(self) -> bool:
        return bool(self._gpus)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank that is not in a new group has nothing to do."""


def _check_as_nccl(name: str, arguments: dict[str, Any], tensors: list[torch.Tensor]) -> None:
    if name == "recv_any_source_":
        raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
    if "reduce_op" in arguments and (refused := _UNSUPPORTED_OPS.get(arguments["reduce_op"].op())):
        raise ValueError(f"Cannot use ReduceOp.{refused} with NCCL")
    # NCCL copies the tensors of a list of lists through a buffer of its own, so those may have any strides.
    listed = [value for value in arguments.values() if isinstance(value, list) and value and isinstance(value[0], list)]
    copied = {id(tensor) for value in listed for tensor in value[0]}
    for tensor in tensors:
        if not tensor.is_cuda or tensor.is_sparse:
            raise ValueError("Tensors must be CUDA and dense")
        if tensor.device != tensors[0].device:
            raise ValueError("Expected list of tensors on the same device")
        by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if id(tensor) not in copied and not tensor.permute(by_stride).is_contiguous():
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype in _UNSUPPORTED_DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    bindings.map_tensors(found.append, value)
    return found


def _run_collective(op: Any, *values: Any) -> Any:
    global collectives
    arguments = dict(zip(bindings.argument_names(op), values, strict=False))
    backend = bindings.cuda_backend(dist.ProcessGroup.unbox(arguments["process_group"]))
    is_nccl = isinstance(backend, SimulatedNccl)
    if is_nccl:
        tensors = _tensors_in(values)
        _check_as_nccl(op.name().removeprefix("c10d::"), arguments, tensors)
        backend.eager_connect_single_device(tensors[0].device)
    collectives += 1
    if op.name() in _FLAT_OPS:
        arguments |= {name: arguments[name].detach().view(-1) for name in ("output_tensor", "input_tensor")}
    group = backend.for_host_views if is_nccl else bindings.group_for_host_views(backend)
    arguments["process_group"] = group.boxed()
    with torch.no_grad():
        result = op(*bindings.map_tensors(torch.ops.simulated.host_view, list(arguments.values())))
    # An op's first argument holds its outputs.
    work = result[-1] if isinstance(result, tuple) else result
    work = torch.ops.simulated.device_work(work, _tensors_in(values[0]), backend.timeout_seconds if is_nccl else 0.0)
    return (values[0], work) if isinstance(result, tuple) else work


def register() -> None:
    bindings.add_nccl(SimulatedNccl)
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in bindings.collective_ops():
            library.impl(op, partial(_run_collective, op), "CUDA", allow_override=True)
