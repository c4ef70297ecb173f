"""torchrun with FSDP2 or DDP, for the part `sharding`. It saves and exports as torch's tutorials do."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from scripts.bench.sharding import BATCH_SIZE, SLOTS, ProbedStack

tool, kind, steps, save_every = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
if kind == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
rank, recipe = dist.get_rank(), ProbedStack()
torch.manual_seed(0)
batches = recipe.dataset("train").split(BATCH_SIZE // SLOTS)[rank::SLOTS]
model: Any = recipe.build_model()
if tool == "fsdp":
    mesh = init_device_mesh(kind, (SLOTS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.0001, fused=kind == "cuda" or None)

for step, batch in enumerate(batches[:steps], 1):
    recipe.loss(model, batch.to(device)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if save_every and step % save_every == 0:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        if tool == "fsdp":
            checkpoint.save(state, checkpoint_id=f"step-{step}")
        elif rank == 0:
            torch.save(state, f"step-{step}.pt")
if save_every:
    weights: Any = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if rank == 0:
        save_file(weights, Path("exported.safetensors"))
dist.barrier()
dist.destroy_process_group()
