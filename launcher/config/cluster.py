"""What torchrun or SLURM has decided about this process, read from the environment."""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.config.schema import Config
from launcher.errors import Problem

_PTY_NOTE = "This is a shell from `srun --pty`, so the job runs on this node only, and not as one of srun's tasks."


@dataclass(frozen=True)
class Cluster:
    """The layout of a job that torchrun or SLURM started. `rank` is set if this process is one of its workers."""

    name: str = ""
    slots: int | None = None
    nodes: int | None = None
    address: str | None = None
    rank: int | None = None
    local_rank: int = 0
    world_size: int = 1
    node_rank: int | None = None
    job_id: str | None = None
    requeued: bool = False
    note: str = ""  # for the user, if this layout is a guess


def read_cluster(env: Mapping[str, str]) -> Cluster:
    job_id = env.get("SLURM_JOB_ID") or None
    if all(env.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        world_size = int(env["WORLD_SIZE"])
        slots = int(env.get("LOCAL_WORLD_SIZE", world_size))
        nodes = int(env.get("GROUP_WORLD_SIZE", max(1, world_size // slots)))
        address = f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
        return Cluster(
            "torchrun", slots, nodes, address, int(env["RANK"]), int(env["LOCAL_RANK"]), world_size, None, job_id
        )
    if job_id is None:
        return Cluster()
    return replace(_read_slurm(env, job_id), requeued=env.get("SLURM_RESTART_COUNT", "0") not in ("", "0"))


def _read_slurm(env: Mapping[str, str], job_id: str) -> Cluster:
    def number(*names: str) -> int:
        # A count may look like "2(x3),1". Uneven ones are caught when the nodes compare their configs.
        found = (re.match(r"\d+", env.get(name, "")) for name in names)
        return next((int(match[0]) for match in found if match), 1)

    # A batch script or an interactive shell has the job's variables too, but is one process on one node.
    is_step = 0 <= int(env.get("SLURM_STEP_ID", -1)) < 2**32 - 16
    if not is_step or _is_in_pty_shell(env):
        asked = number("SLURM_NTASKS_PER_NODE")
        note = _PTY_NOTE if is_step and number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") > 1 else ""
        return Cluster("SLURM", asked if asked > 1 else None, job_id=job_id, note=note)
    nodes = number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    tasks = number("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    # The port lies below the ephemeral range, and differs between the jobs and steps that share a node.
    port = env.get("MASTER_PORT") or 15000 + (int(job_id) * 31 + int(env["SLURM_STEP_ID"])) % 15000
    address = f"{env.get('MASTER_ADDR') or (first_host(hosts) if nodes > 1 else '127.0.0.1')}:{port}"
    if tasks == 1:
        return Cluster("SLURM", None, nodes, address, node_rank=int(env.get("SLURM_NODEID", 0)), job_id=job_id)
    world_size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or tasks * nodes)
    rank, local_rank = int(env.get("SLURM_PROCID", 0)), int(env.get("SLURM_LOCALID", 0))
    return Cluster("SLURM", tasks, nodes, address, rank, local_rank, world_size, None, job_id)


def _is_in_pty_shell(env: Mapping[str, str]) -> bool:
    """Whether the shell of `srun --pty bash` has started this process, and srun itself has not."""
    is_task = env.get("SLURM_TASK_PID") == str(os.getpid()) or env.get("SLURM_PROCID", "0") != "0"
    if is_task or not env.get("SLURM_PTY_PORT"):
        return False
    # An srun in that shell passes the variable on. But its tasks have no terminal, and read their input from a pipe.
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    with suppress(OSError):
        return stat.S_IFMT(os.fstat(0).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK)
    return True


def first_host(hosts: str) -> str:
    """The first name of a SLURM host list such as `gpu[03-05,07],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def adopt_cluster(config: Config, cluster: Cluster) -> tuple[Config, list[Problem]]:
    """Fills in slots, nodes and rendezvous where the user did not set them."""
    problems = []
    if cluster.slots and config.slots not in (None, "auto", cluster.slots):
        unit = "tasks" if cluster.name == "SLURM" else "workers"
        why = f"{cluster.name} gives {cluster.slots} {unit} per node, and each is one slot."
        problems.append(Problem(f"slots={config.slots}", why, f"Use slots={cluster.slots}, or leave slots out."))
    if cluster.nodes and isinstance(config.nodes, int) and config.nodes != cluster.nodes:
        why = f"{cluster.name} started this job on {cluster.nodes} node(s)."
        problems.append(Problem(f"nodes={config.nodes}", why, f"Use nodes={cluster.nodes}, or leave nodes out."))
    nodes = config.nodes if config.nodes is not None else cluster.nodes or 1
    return replace(
        config,
        slots=cluster.slots or (1 if config.slots is None else config.slots),
        nodes=nodes,
        resume="auto" if cluster.requeued and config.run_dir and not config.resume else config.resume,
        rendezvous=config.rendezvous or (cluster.address if nodes != 1 else None),
    ), problems
