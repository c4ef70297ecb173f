"""Restarts and waits when another tool starts the job: torchrun, Kubernetes, srun or submitit."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from launcher.config.cluster import read_cluster
from tests.toys import free_port, records, summary, target, until

JOB = ("recipe.dropout=0.2", "global_batch_size=8", "checkpoint.every=2", "report=false", "device=cpu")
JOB += ("micro_batch_size=2", "reproducible=true")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
RECIPES = """
import ctypes, os
from pathlib import Path
from launcher import Refusal
from tests.toys import Net, rank, until


class BlockedAndKilled(Net):
    def misbehave(self, model):
        if os.path.exists("blocked") and (rank() == 0 or os.path.exists("killed")):
            return
        if rank() == 0:
            Path("blocked").touch()
            # As in a collective of NCCL, no signal handler runs in here.
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(lock)
        until(Path("blocked").exists)
        Path("killed").touch()
        os._exit(1)


class Gated(Net):
    def on_start(self, model):
        self.gate = self.progress.step + 4

    def loss(self, model, batch):
        until(lambda: not os.path.exists("gate") or self.progress.step <= self.gate, 600)
        return super().loss(model, batch)


class Refuses(Net):
    def dataset(self, split):
        raise Refusal("The data need two classes.")
"""


@pytest.fixture(autouse=True)
def recipes():
    Path("mine.py").write_text(RECIPES)


@pytest.fixture
def unbroken(train):
    return lambda *words: train(target("Net"), *JOB, *words).summary["checksum"]


def starts(folder="run"):
    return [event["step"] for event in records(folder, "events.jsonl") if event["kind"] == "start"]


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_two_torchrun_agents_whose_restart_counts_differ_train_on(cli, unbroken):
    agent = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    agent += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "-m", "launcher", "recipe=mine.py:BlockedAndKilled", *JOB]
    agent += ["recipe.fault=true", "recipe.at_rank=all", "recipe.at_call=7", "grace_seconds=1"]
    agents = [cli.start(*agent, module="torch.distributed.run", env=LOOPBACK) for _ in range(2)]
    codes, outputs = zip(*(cli.finish(each, 280) for each in agents), strict=True)
    assert codes == (0, 0), outputs
    (folder,) = Path("outputs").glob("*/*")
    assert starts(folder) == [0, 2] and (summary(folder)["checksum"], summary(folder)["restarts"]) == (unbroken(), 1)


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_under_torchrun_a_refusal_with_a_text_is_printed_once(cli):
    code, output = cli.finish(cli.torchrun(2, "-m", "launcher", "recipe=mine.py:Refuses", *JOB, "run_dir=run"))
    assert code != 0 and output.count("The data need two classes.") == 1 and "exitcode  : 2" in output, output
    assert "launcher/launch/" not in output and not Path("run").exists()


@pytest.mark.long
def test_a_restart_by_torchrun_does_not_resume_a_run_that_was_refused(cli, train):
    train(target("Net"), *JOB, "max_length.steps=1", run_dir="run")
    code, output = cli.finish(cli.torchrun(1, "--max-restarts=1", "-m", "launcher", target("Net"), *JOB, "run_dir=run"))
    assert code != 0 and output.count("That folder holds another run.") == 2 and summary("run")["steps"] == 1


@pytest.mark.long
@pytest.mark.usefixtures("toys_on_path")
def test_the_kubernetes_example_trains_on_as_each_pod_is_replaced(cli, unbroken):
    _, job = yaml.safe_load_all((Path(__file__).parents[2] / "examples/kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", "127.0.0.1") for each in container["env"]} | LOOPBACK
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell, flag, script, name = container["command"]
    script = script.replace("29400", str(free_port())).replace("--nproc-per-node=4", "--nproc-per-node=1")

    def start_pod(index):
        # Only pod 1 can look up the name of pod 0. The first `shift` drops the interpreter that `cli` puts there.
        own = script.replace("train-0.train", "127.0.0.1" if index else "")
        words = ("recipe=mine.py:Gated", *JOB, "max_length.steps=14", "run_dir=run")
        environment = variables | {"JOB_COMPLETION_INDEX": str(index)}
        return cli.start(*words, prefix=(shell, flag, f"shift\n{own}", name), module=None, env=environment)

    def kill_at_the_gate(pod, count):
        until(lambda: len(starts()) == count and Path(f"run/checkpoints/step-{starts()[-1] + 4}").exists(), 240)
        for process in [psutil.Process(pod.pid), *psutil.Process(pod.pid).children(recursive=True)]:
            process.kill()

    Path("gate").touch()
    first, second = start_pod(0), start_pod(1)
    kill_at_the_gate(second, 1)
    second = start_pod(1)
    kill_at_the_gate(first, 2)
    Path("gate").unlink()
    assert cli.finish(second, 240)[0] != 0
    codes, outputs = zip(*(cli.finish(pod, 240) for pod in [start_pod(0), start_pod(1)]), strict=True)
    assert codes == (0, 0), outputs
    assert starts() == [0, 4, 8] and summary("run")["checksum"] == unbroken("max_length.steps=14")


def slurm(tasks, **more):
    step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_NTASKS": str(tasks), "SLURM_PROCID": "0"}
    return step | {"SLURM_STEP_TASKS_PER_NODE": str(tasks), "MASTER_PORT": str(free_port())} | more


@pytest.mark.long
def test_under_srun_with_a_task_per_node_a_killed_rank_restarts(cli, unbroken):
    step = slurm(1, SLURM_STEP_NUM_NODES="2", MASTER_ADDR="127.0.0.1")
    words = (target("Net"), *JOB, "recipe.fault=SIGKILL", "recipe.at_call=7", "recipe.once=once", "max_restarts=1")
    tasks = [cli.start(*words, "resume=auto", env=step | {"SLURM_NODEID": node}) for node in "01"]
    assert [cli.finish(task)[0] for task in tasks] == [0, 0]
    assert (summary("outputs/slurm-9")["checksum"], summary("outputs/slurm-9")["restarts"]) == (unbroken(), 1)


@pytest.mark.long
def test_under_submitit_a_killed_rank_restarts(cli, unbroken):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    words = (target("Net"), *JOB, "recipe.fault=SIGKILL", "recipe.at_call=7", "recipe.once=once", "max_restarts=1")
    code, output = cli("-m", *words, "slots=2", "hydra/launcher=submitit_local", "run_dir=sweep")
    assert code == 0 and (summary("sweep/0")["checksum"], summary("sweep/0")["restarts"]) == (unbroken(), 1), output


@pytest.mark.long
def test_in_a_shell_from_srun_pty_the_job_runs_by_itself(cli):
    code, output = cli(target("Net"), *JOB, "run_dir=run", env=slurm(4, SLURM_PTY_PORT="40405", SLURM_TASK_PID="1"))
    assert code == 0 and summary("run")["world_size"] == 1 and "a shell from `srun --pty`" in output


def test_a_task_of_srun_is_one_even_with_the_variables_of_pty(monkeypatch):
    pty = slurm(4, SLURM_PTY_PORT="40405")
    assert read_cluster(pty | {"SLURM_TASK_PID": str(os.getpid())}).rank == 0
    assert read_cluster(pty | {"SLURM_PROCID": "1"}).rank == 1
    # As a task of a second srun in that shell sees it, behind a wrapper script.
    pipe = os.pipe()
    with monkeypatch.context() as patch:
        real_open, pipe_status = os.open, os.fstat(pipe[0])
        patch.setattr(os, "open", lambda *_: real_open("no-terminal", os.O_RDONLY))
        patch.setattr(os, "fstat", lambda _: pipe_status)
        assert read_cluster(pty).rank == 0
    for fd in pipe:
        os.close(fd)


@pytest.mark.long
def test_a_wait_for_other_ranks_names_them_and_can_be_stopped(cli):
    step, alone = slurm(4), slurm(2, SLURM_PROCID="1", SLURM_LOCALID="1")
    tasks = [cli.start(target("Net"), *JOB, env=env) for env in (alone, step | {"SLURM_PROCID": "2"}, step)]
    first, second, third = (task.stdout.readline().strip() for task in tasks)
    assert first == f"Rank 1 is waiting for the store of rank 0 at 127.0.0.1:{alone['MASTER_PORT']}."
    assert second.startswith("Rank 2 is waiting for ")
    assert re.fullmatch(r"Rank 0 is waiting for ranks 1, (2, )?3 to start. The job has 4 ranks.", third)
    for task in tasks:
        task.terminate()
        assert cli.finish(task)[0] == 128 + signal.SIGTERM
