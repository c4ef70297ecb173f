"""The ranks among which a model is sharded."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from launcher.distributed.context import Context
from launcher.errors import refusal
from launcher.structure import is_dtensor


def require_unsharded(model: torch.nn.Module) -> None:
    if names := [name for name, parameter in model.named_parameters() if is_dtensor(parameter)]:
        why = "The launcher must shard the model itself, to weight, check and clip the gradients."
        raise refusal(f"{names[0]} is a DTensor", why, "Remove the calls of fully_shard, and set shard_model=true.")


def count_shards(shard_model: bool | str, context: Context) -> int:
    """Into how many parts each weight is split. All ranks must call it."""
    if shard_model != "node" or context.is_one_node:
        return context.size if shard_model else 1
    places = context.gather((int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    shards = places[0][1]
    if context.size % shards or places != [(rank % shards, shards) for rank in range(context.size)]:
        why = "Each node holds one copy of the model, so all need the same number of slots, with consecutive ranks."
        raise refusal("shard_model=node", why, "Give every node the same slots, or use shard_model=true.")
    return shards


def make_mesh(shards: int, context: Context) -> DeviceMesh:
    """With fewer `shards` than ranks, it has two dimensions: the replicas, and the shards of each.

    Its groups are new, so FSDP2's collectives do not count as the model's own.
    """
    ranks = torch.arange(context.size, dtype=torch.int).view(-1, shards)
    within = _own_group(ranks, context)
    if len(ranks) == 1:
        return DeviceMesh.from_group(within, context.device.type, mesh_dim_names=("shard",))
    across = _own_group(ranks.T, context)
    return DeviceMesh.from_group([across, within], context.device.type, ranks, mesh_dim_names=("replicate", "shard"))


def _own_group(rows: torch.Tensor, context: Context) -> Any:
    """Makes a process group of each row, and returns the one that has this rank."""
    timeout = timedelta(seconds=context.timeout)
    with context.heartbeat.waiting:
        groups = [dist.new_group(row, timeout) for row in rows.tolist()]
        own = next(group for group, row in zip(groups, rows.tolist(), strict=True) if context.rank in row)
        # NCCL connects in the first collective. It needs GPU memory for that, and the model may leave none.
        dist.all_reduce(torch.zeros(1, device=context.device), group=own)
    return own
