"""MNIST under torchrun with `--max-restarts`. Rank 0 saves a checkpoint after every step, and then records the step."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from launcher.recipes.mnist import Mnist

BATCH, CHECKPOINT = 64, Path("checkpoint.pt")

store, rank, size = next(dist.rendezvous("env://"))
# torchrun keeps its store, which has the addresses of the workers before a restart.
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
recipe = Mnist()
data, model, step = recipe.dataset("train"), recipe.build_model(), 0
optimizer = torch.optim.Adadelta(model.parameters())
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
while True:
    step += 1
    indices = torch.randint(len(data), [BATCH], generator=torch.Generator().manual_seed(step))[rank::size]
    recipe.loss(parallel, default_collate([data[index] for index in indices.tolist()]))[0].backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "partial.pt")
        os.replace("partial.pt", CHECKPOINT)
        with open("metrics.jsonl", "a") as file:
            print(json.dumps({"step": step}), file=file)
