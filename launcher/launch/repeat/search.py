"""The agent's part: once the workers are gone, it runs the repeat within the job's timeouts, and words the result."""

import re
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from launcher.config.schema import Config
from launcher.distributed.accelerator import SHARED_GPU
from launcher.distributed.slots import ALL_SLOTS
from launcher.launch.exit_status import ExitStatus
from launcher.launch.forkserver.client import Child
from launcher.launch.plan import Plan
from launcher.launch.repeat.process import Outcome, Ready
from launcher.launch.repeat.suspects import ADVICE, Suspects

STARTING = "A GPU kernel has failed. Its micro-batches are repeated to find the line. Ctrl-C skips that."
_KEY = "repeated"
_ASSERTION = re.compile(r"Assertion `.*` failed")
_LISTED = re.compile(r"^  A GPU reports.*:$|^  - .*", re.M)
_POLL_SECONDS = 0.1


def with_cause(
    exit_status: ExitStatus,
    own_fault: ExitStatus | None,
    store: dist.Store,
    requests: socket.socket,
    plan: Plan,
    gives_up: Callable[[], object],
) -> ExitStatus:
    """The node of the failed rank does the repeat, and the others wait for its result in `store`."""
    config = plan.config
    if own_fault and own_fault.time == exit_status.time:
        error = _repeat(own_fault, requests, plan, gives_up)
        store.set(_KEY, exit_status.error.replace(own_fault.error, error))
    deadline = time.monotonic() + 2 * (config.startup_timeout + config.timeout)
    while not (store.check([_KEY]) or gives_up() or time.monotonic() > deadline):
        time.sleep(_POLL_SECONDS)
    return replace(exit_status, error=store.get(_KEY).decode()) if store.check([_KEY]) else exit_status


def _repeat(fault: ExitStatus, requests: socket.socket, plan: Plan, gives_up: Callable[[], object]) -> str:
    """The error to show in place of the fault's."""
    for device, how in ((plan.config.device, "with blocking launches"), ("cpu", "on the CPU")):
        config = replace(plan.config, device=device, slots=1, shard_model=False, compile=False, cuda_graphs=False)
        outcome, ready = _run(requests, replace(plan, config=config), fault.suspects, gives_up)
        how += (
            f", from {f'the checkpoint of step {ready.step}' if ready.step else 'the first weights'}" if ready else ""
        )
        if not outcome.is_out_of_memory:  # A sharded model may not fit one GPU.
            break
    if outcome.has_found:
        if "The micro-batch has" not in outcome.text:  # It was outside their own passes, as in `batch_loss`.
            outcome = replace(outcome, text="\n".join([outcome.text, *_LISTED.findall(fault.error)]))
        late = f"The GPU reported it late, so this is a repeat {how}."
        return f"{outcome.text}\n  That was in {fault.suspects.where}. {late}"
    return fault.error.replace(ADVICE, f"  A repeat {how}{',' if ready else ''} {outcome.text}.\n{ADVICE}")


def _run(
    requests: socket.socket, plan: Plan, suspects: Suspects, gives_up: Callable[[], object]
) -> tuple[Outcome, Ready | None]:
    variables = dict.fromkeys(("CUDA_LAUNCH_BLOCKING", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ALL_SLOTS), "1")
    variables |= {"RANK": "0", "LOCAL_RANK": "0", SHARED_GPU: str(suspects.gpu)}
    with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile() as output:
        entry, arguments = "launcher.launch.repeat.process:repeat", (plan, suspects, scratch)
        with closing(Child(requests, entry, arguments, output.fileno(), (), variables)) as child:
            outcome, ready = _wait(child, plan.config, gives_up)
        said = _ASSERTION.search(Path(output.name).read_text(errors="replace"))
    if said and outcome.has_found:
        outcome = replace(outcome, text=f"{outcome.text}\n  The kernel says: {said[0]}.")
    return outcome, ready


def _wait(child: Child, config: Config, gives_up: Callable[[], object]) -> tuple[Outcome, Ready | None]:
    ready, key, since = None, "startup_timeout", time.monotonic()
    while time.monotonic() - since < getattr(config, key):
        wait(child.wait_handles, _POLL_SECONDS)
        code = child.exit_code
        for message in child.messages():
            if isinstance(message, Outcome):
                return message, ready
            ready, key, since = message, "timeout", time.monotonic()
        if code is not None or gives_up():
            return Outcome("was stopped" if code is None else f"exited with status {code}"), ready
    return Outcome(f"took more than {key}={getattr(config, key):g} seconds"), ready
