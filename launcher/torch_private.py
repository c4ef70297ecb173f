"""Every private torch call that the project makes, so that a new torch release has one file to break."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
InstanceNorm = torch.nn.modules.instancenorm._InstanceNorm


def dispatcher_ops() -> list[str]:
    """Every overload that the dispatcher knows, such as `aten::add.Tensor`."""
    return torch._C._dispatch_get_all_op_names()


def has_kernel(overload: str, key: str) -> bool:
    """Whether `overload` has a kernel of its own at a dispatch key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload, key)


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def unregister(library: torch.library.Library) -> None:
    """Takes back a library's kernels now, rather than when it is collected."""
    library._destroy()


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of `function` and all it calls, without the import and call cost of `disable`."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def cpu_has(dtype_name: str) -> bool:
    """Whether torch's matrix kernels find instructions for "fp16" or "bf16" on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype_name == "fp16":
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulated


def hide_worker_info() -> None:
    """In a DataLoader's worker, makes `get_worker_info()` return None from now on."""
    torch.utils.data._utils.worker._worker_info = None


@contextmanager
def as_loader_worker(number: int, workers: int, seed: int, dataset: Any) -> Iterator[None]:
    """Inside, `get_worker_info()` returns these values."""
    worker = torch.utils.data._utils.worker
    before = worker._worker_info
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)
    try:
        yield
    finally:
        worker._worker_info = before


def share_tensors_in(new_file: Callable[[], int]) -> None:
    """From now on, this process shares CPU tensors in files from `new_file`, and not in /dev/shm.

    Torch 2.11 cannot give a storage other memory, and keeps its own files.
    """
    storages: Any = torch.UntypedStorage
    if not hasattr(storages, "_swap_data_ptr_"):
        return
    descriptor_and_size = storages._share_fd_cpu_

    def allocate(size: int) -> Any:
        if not size:
            return storages(0)
        fd = new_file()
        try:
            os.ftruncate(fd, size)
            return storages._new_shared_fd_cpu(fd, size)
        finally:
            os.close(fd)

    def share(storage: Any) -> Any:
        # In place, as torch does it: a large tensor whose slices are sent is copied only once.
        if not storage.is_shared():
            storage._swap_data_ptr_(allocate(storage.nbytes()).copy_(storage))
        return descriptor_and_size(storage)

    storages._new_using_fd_cpu, storages._share_fd_cpu_ = staticmethod(allocate), share


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """The number that the next autograd node made by this thread will get."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> tuple[str, int] | None:
    """The name and number of the autograd node that the backward pass is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """Unlike `named_buffers`, it also has those that are None."""
    return dict(module._buffers.items())


def buffer_slots(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The dict itself in which the module keeps its buffers."""
    return module._buffers


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises when the tensor is changed in place."""
    return tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))


def watch_for_writes(tensor: torch.Tensor) -> bool:
    """Marks its memory as copy-on-write. Any write removes the mark, also one through `.data`, which `_version` misses.

    Nothing else shares the memory, so nothing is copied. Returns False for memory that torch has not allocated.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_unwritten(tensor: Any, watched: torch.Tensor | None) -> bool:
    """Whether `tensor` is still the same view of the same memory as `watched`, and nothing has written to that."""
    if watched is None or not isinstance(tensor, torch.Tensor) or not torch._C._is_cow_tensor(watched):  # type: ignore[attr-defined]
        return False
    return tensor.dtype is watched.dtype and tensor.device == watched.device and tensor.is_set_to(watched)


def sparse_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The row numbers and the rows of a sparse tensor. `indices()` and `values()` would need it to be coalesced."""
    return tensor._indices()[0], tensor._values()


def module_attribute(module: torch.nn.Module, name: str) -> Any:
    """`getattr(module, name, None)`, which is slow for a buffer."""
    buffers = module._buffers
    return buffers[name] if name in buffers else getattr(module, name, None)


def set_parameter(module: torch.nn.Module, name: str, value: Any) -> None:
    """Unlike `setattr`, it also takes a tensor that is computed from a parameter."""
    module._parameters[name] = value


def unsaved_buffer_names(module: torch.nn.Module) -> set[str]:
    """The module's own buffers with `persistent=False`."""
    return module._non_persistent_buffers_set


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Where this rank's shard begins in the whole tensor, as `torch.distributed.checkpoint` plans it."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def collectives_so_far() -> int:
    """How many collectives this rank has started in the default process group."""
    group: Any = torch.distributed.group.WORLD
    return group._get_sequence_number_for_group()


def on_compiling(started: Callable[[], None], ended: Callable[[], None]) -> None:
    """Has torch.compile call these around each compilation, the lazy one of a backward pass too."""
    from torch._dynamo import callback

    callback.on_compile_start(lambda _: started())
    callback.on_compile_end(lambda _: ended())


def compile_with_torch_random() -> None:
    """Has compiled code call torch's random ops, and not draw numbers in its own kernels."""
    from torch._inductor import config

    config.fallback_random = True


@contextmanager
def splitting_graphs(bucket_mb: float) -> Iterator[None]:
    """Inside, torch.compile splits its graph into parts with this many parameters, as in DDP's forward pass."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    size = int(max(1, bucket_mb) * 2**20)  # Dynamo takes no smaller size.
    before, ddp._active_ddp_module = ddp._active_ddp_module, SimpleNamespace(bucket_bytes_cap=size)
    try:
        yield
    finally:
        ddp._active_ddp_module = before


def set_rendezvous_clock(seconds: Callable[[], float]) -> None:
    """Has the c10d rendezvous of this process read the time from `seconds`, and not from the system's clock."""
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    vars(dynamic_rendezvous)["datetime"] = SimpleNamespace(now=lambda zone: datetime.fromtimestamp(seconds(), zone))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def call_below_backend_select(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """For a kernel at that dispatch key, which was given `keys`: goes on to the op's real kernel."""
    return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def reduce_fsdp_gradients(module: Any) -> None:
    """Has FSDP2 reduce-scatter a module's gradients now. It sends zeros for those that this rank does not have."""
    module._get_fsdp_state()._fsdp_param_group.post_backward()


def finish_fsdp_backward(root: Any) -> None:
    """What FSDP2 does at the end of a backward pass: it reduces the gradients that are left, and waits for all."""
    state = root._get_fsdp_state()
    # Newer releases set this when a backward pass starts, and an idle rank has had none.
    state._state_ctx.manual_backward_finalization_active = False
    state._root_post_backward_final_callback()


def forget_fsdp_forwards(root: Any) -> None:
    """FSDP2 prefetches in the reverse order of all forward calls since the last backward pass. This clears them."""
    order = root._get_fsdp_state()._comm_ctx.post_forward_order
    for group in order:
        group._post_forward_indices.clear()
    order.clear()


def undo_fully_shard(module: Any) -> None:
    """Takes FSDP2's hooks, state and class from a module. The caller replaces the parameters."""
    state = module._get_fsdp_state()
    handles = [state._pre_forward_hook_handle, state._post_forward_hook_handle]
    for group in state._fsdp_param_groups:
        handles += [parameter._post_load_hook_handle for parameter in group.fsdp_params]
        handles += group._module_to_pre_save_state_dict_hook_handle.values()
        handles += group._module_to_pre_load_state_dict_hook_handle.values()
    for handle in handles:
        handle.remove()
    for name in [name for name in vars(module) if name.startswith("__composable_api")]:
        delattr(module, name)
    module.__class__ = type(module).__mro__[2]


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def unmark_as_sharded(module: torch.nn.Module) -> None:
    """Removes the mark that `fully_shard` leaves on a module, and that libraries look for."""
    vars(module).pop("_is_fsdp_managed_module", None)


def _step_hook_tables(optimizer: torch.optim.Optimizer, when: str) -> tuple[dict[int, Any], dict[int, Any]]:
    own = vars(optimizer).get(f"_optimizer_step_{when}_hooks", {})  # A wrapper of an optimizer may have none.
    return (_global_optimizer_pre_hooks, own) if when == "pre" else (own, _global_optimizer_post_hooks)


def step_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    """The "pre" or "post" hooks of this optimizer's `step` and of all optimizers, in torch's order."""
    return [hook for table in _step_hook_tables(optimizer, when) for hook in table.values()]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(_step_hook_tables(optimizer, "pre")) or any(_step_hook_tables(optimizer, "post"))


@contextmanager
def without_step_hooks(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[None]:
    kept = [(t, t.copy()) for each in optimizers for when in ("pre", "post") for t in _step_hook_tables(each, when)]
    for table, _ in kept:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


address_of = torch._C._data_address  # type: ignore[attr-defined]  # Unlike `data_ptr`, it does not count as a write.
gradient_hooks, post_accumulate_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    return bool(post_accumulate_hooks(tensor))


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """The dicts of the hooks that run in every module's passes."""
    file = torch.nn.modules.module
    forward = file._global_forward_pre_hooks, file._global_forward_hooks
    return *forward, file._global_backward_pre_hooks, file._global_backward_hooks


def compiled_graphs() -> int:
    """A number that rises whenever torch.compile has compiled something."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


@contextmanager
def refusing_device_syncs() -> Iterator[None]:
    """Inside, `torch.cuda.synchronize()` raises, as other syncs do in torch's sync debug mode."""

    def refuse(*_: Any) -> None:
        raise RuntimeError("called a synchronizing CUDA operation")

    bindings = vars(torch._C)
    before = {name: bindings[name] for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")}
    bindings.update(dict.fromkeys(before, refuse))
    try:
        yield
    finally:
        bindings.update(before)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """The part of `capture_end` that some torch releases leave out when the capture has failed."""
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def parameter_and_hook_dicts(module: torch.nn.Module) -> tuple[dict[Any, Any], ...]:
    """The dicts themselves in which the module keeps its parameters and its forward hooks."""
    before = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    return module._parameters, *before, module._forward_hooks, module._forward_hooks_with_kwargs


@contextmanager
def with_parametrization_cache(state: tuple[int, dict[Any, Any]]) -> Iterator[None]:
    """Inside, `parametrize.cached()` is in a state that `parametrization_cache` has returned."""
    file = torch.nn.utils.parametrize
    before = file._cache_enabled, file._cache
    file._cache_enabled, file._cache = state[0], dict(state[1])
    try:
        yield
    finally:
        file._cache_enabled, file._cache = before


def parametrization_cache() -> tuple[int, dict[Any, Any]]:
    return torch.nn.utils.parametrize._cache_enabled, dict(torch.nn.utils.parametrize._cache)


# The functions that read and write the order in which attention tries its kernels.
attention_priority = torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order


def on_process_group(call: Callable[[int], None]) -> None:
    """Calls it with the size of each new default process group, however `init_process_group` was imported."""
    c10d = torch.distributed.distributed_c10d
    update = c10d._update_default_pg

    def update_and_call(group: Any) -> None:
        update(group)
        if isinstance(group, torch.distributed.ProcessGroup):
            call(group.size())

    c10d._update_default_pg = update_and_call  # type: ignore[assignment]


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy that takes memory only once one of the two is written to. None if torch has not allocated the memory."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def parameter_and_module_slots(module: torch.nn.Module) -> tuple[Any, Any]:
    """The dicts themselves in which the module keeps its parameters and its children."""
    return module._parameters, module._modules


def storage_users(tensor: torch.Tensor) -> int:
    """A number that rises with each tensor that shares this one's memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


without_torch_function = torch._C.DisableTorchFunctionSubclass


def keep_fsdp_dtypes(module: Any) -> None:
    """Each `unshard` would choose the dtypes of the module's gradients again, and a frozen module would get none."""
    for group in module._get_fsdp_state()._fsdp_param_groups:
        group._init_mp_dtypes = lambda: None
