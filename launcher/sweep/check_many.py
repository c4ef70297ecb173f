"""Checking many jobs on this machine. A process for each would make the check of a large sweep take minutes."""

import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from launcher.config.schema import Config
from launcher.errors import Refusal
from launcher.launch.forkserver.client import Child, ForkServers
from launcher.launch.plan import Plan


def check_together(plans: Sequence[Plan], servers: ForkServers) -> list[Plan | Refusal | None]:
    """For each job, what `check_on_machine` would return or raise. Jobs that import the same code share a process.

    None means that the job must be checked alone: the shared process has failed at it, or no other job is like it.
    """
    groups: dict[Any, list[int]] = {}
    for number, config in enumerate(plan.config for plan in plans):
        own_folder = config.chdir and config.run_dir
        alike = config.recipe.get("_target_"), config.python_path, config.env_set, own_folder
        groups.setdefault((servers.for_job(config), repr(alike)), []).append(number)
    results: list[Plan | Refusal | None] = [None] * len(plans)
    for (server, _), numbers in groups.items():
        if len(numbers) == 1:
            continue
        group, environment = [plans[number] for number in numbers], plans[numbers[0]].config.env_set
        with tempfile.TemporaryFile() as output, suppress(EOFError, OSError):
            entry = "launcher.launch.worker:check_jobs"
            with closing(Child(server.requests, entry, (group,), output.fileno(), (), environment)) as child:
                for number, plan in zip(numbers, group, strict=True):
                    if not child.channel.poll(plan.config.startup_timeout):
                        break
                    answer = child.channel.recv()
                    if isinstance(answer, Config):
                        results[number] = plan.checked(answer)
                    elif answer:
                        results[number] = Refusal(*answer)
    return results
