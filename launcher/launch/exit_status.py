"""How a worker, a node or a job ended, in a form that passes between processes and nodes."""

import json
import re
import signal
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launcher.errors import Problem, Refusal, TrainingError
from launcher.os_errors import with_open_files_advice
from launcher.redaction import redact

# What a rank sees when another has gone. It is the consequence of a fault, and is reported only if no cause turns up.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe|connectFullMesh|gloo/transport"
    r"|ncclRemoteError|NCCL communicator was aborted|remote process exited"
)
_OWN_CODE = f"{Path(__file__).parents[1]}/"
_OUT_OF_MEMORY = "A smaller micro_batch_size, or micro_batch_size=auto, gives the same gradient in less memory."


@dataclass(frozen=True)
class ExitStatus:
    """How a worker, a round or a job ended.

    After a failure, `cause` says whether a restart can help. It can after an `error` in a rank, a `hang` or a lost
    `node`. A `fatal` failure would happen again. A `peer` failure only follows from the failure of another rank.
    A `joiner` failure came before the first step with a node that has just joined, so the others go on without it.
    """

    status: str  # completed, pruned, stopped, failed or refused
    fields: dict[str, Any] = field(default_factory=dict)  # for summary.json
    signal: int = 0
    cause: str = ""
    error: str = ""
    problems: tuple[Problem, ...] = ()
    time: float = field(default_factory=time.time)
    others_go_on: bool = False  # only this node has stopped

    @classmethod
    def failure(cls, cause: str, error: str) -> "ExitStatus":
        return cls("failed", cause=cause, error=with_open_files_advice(redact(error)))

    @classmethod
    def of(cls, error: BaseException, who: str) -> "ExitStatus":
        if isinstance(error, Refusal):
            return cls("refused", error=str(error), problems=error.problems)
        if isinstance(error, TrainingError):
            return cls.failure("fatal", f"Training failed: {error}")
        text = f"{who} failed:\n{_traceback(error)}"
        if advice := vars(error).get("memory_advice", "OutOfMemory" in type(error).__name__ and _OUT_OF_MEMORY):
            text += f"\n{advice}"
        lost_peer = isinstance(error, RuntimeError | ConnectionError) and _LOST_PEER.search(str(error))
        return cls.failure("peer" if lost_peer else "error", text)

    @classmethod
    def of_exit(cls, code: int, who: str, output: str) -> "ExitStatus":
        """For a process that ended without sending an exit status."""
        how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with status {code}"
        hint = " (if nobody sent that, the machine may have run out of memory)" if code == -signal.SIGKILL else ""
        return cls.failure("error", f"{who} {how}{hint}." + (f" Its last output:\n{output}" if output else ""))

    @property
    def headline(self) -> str:
        """The error in one line."""
        first, *rest = self.error.splitlines() or [""]
        named = [line for line in rest if re.match(r"[\w.]+(:|$)", line)]
        return (
            f"{first} {named[-1]}" if first.endswith("failed:") and named else first.removesuffix(" Its last output:")
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "ExitStatus":
        values = json.loads(text)
        return cls(**values | {"problems": tuple(Problem(**problem) for problem in values["problems"])})


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _traceback(error: BaseException) -> str:
    """The traceback, without the launcher's frames above the user's code."""
    frames = error.__traceback__
    # The loss is called through a module of ours, and so through `nn.Module.__call__`.
    while frames and (
        (file := frames.tb_frame.f_code.co_filename).startswith(_OWN_CODE) or file.endswith("/nn/modules/module.py")
    ):
        frames = frames.tb_next
    is_users = frames is not None and "/torch/" not in frames.tb_frame.f_code.co_filename
    return "".join(traceback.format_exception(type(error), error, frames if is_users else error.__traceback__)).rstrip()
