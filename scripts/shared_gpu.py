"""For torchrun: trains with all ranks on the first visible GPU. The arguments are the job's overrides.

NCCL refuses two ranks on one GPU, and gloo does not. The launcher uses a process group that is already there.
"""

import os
import sys

import torch.distributed as dist

import launcher

if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    launcher.train(*sys.argv[1:])
    dist.destroy_process_group()
