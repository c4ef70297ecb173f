"""How a worker, a node or a job ended, in a form that passes between processes and nodes."""

import json
import re
import signal
import time
import traceback
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from launcher.errors import Problem, Refusal, TrainingError
from launcher.os_errors import with_open_files_advice
from launcher.redaction import redact
from launcher.tracebacks import from_users_code, has_users_code, place_of

# What a rank sees when another has gone. It is the consequence of a fault, and is reported only if no cause turns up.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe|connectFullMesh|gloo/transport"
    r"|ncclRemoteError|NCCL communicator was aborted|remote process exited"
)
_EXAMPLES = re.compile(r"^  ((?:The micro-batch has|That was in reading) the .*)\n", re.M)  # the notes of `Examples`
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
    # After a failed GPU kernel, its micro-batches can be repeated. Only the failed rank's node has these `Suspects`.
    can_repeat: bool = False
    suspects: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def failure(cls, cause: str, error: str) -> "ExitStatus":
        return cls("failed", cause=cause, error=with_open_files_advice(redact(error)))

    @classmethod
    def of(cls, error: BaseException, who: str) -> "ExitStatus":
        if isinstance(error, Refusal):
            return cls("refused", error=str(error), problems=error.problems)
        if isinstance(error, TrainingError):
            return cls.failure("fatal", _with_notes(f"Training failed: {error}", error))
        text = _with_notes(f"{who} failed:\n{_describe(error, is_logged=who.startswith('Rank '))}", error)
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
        return json.dumps(asdict(replace(self, suspects=None)))

    @classmethod
    def from_json(cls, text: bytes) -> "ExitStatus":
        values = json.loads(text)
        return cls(**values | {"problems": tuple(Problem(**problem) for problem in values["problems"])})


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _with_notes(text: str, error: BaseException) -> str:
    """A message has no notes, and before Python 3.11 neither has a traceback."""
    return "\n".join([text, *(note for note in getattr(error, "__notes__", ()) if note.strip() not in text)])


def _describe(error: BaseException, is_logged: bool) -> str:
    """The traceback from the user's code on. Where that would not help, the error and its place come first."""
    whole = "".join(traceback.format_exception(error))
    # A long list of examples would push the error itself off the screen, or come between it and its place.
    examples, whole = "".join(f"{each} " for each in dict.fromkeys(_EXAMPLES.findall(whole))), _EXAMPLES.sub("", whole)
    advice = vars(error).get("memory_advice")
    if not advice and "OutOfMemory" in type(error).__name__:
        advice = f"{place_of(whole)}\n  {_OUT_OF_MEMORY}"
    if not advice and (has_users_code(whole) or isinstance(error, SyntaxError) or not place_of(whole)):
        return (f"  {examples.rstrip()}\n" if examples else "") + from_users_code(whole).rstrip()
    cause = _EXAMPLES.sub("", "".join(traceback.format_exception_only(error))) if advice else from_users_code(whole)
    rest = f"  {examples}The whole traceback is in the rank's log." if is_logged else whole.rstrip()
    return f"{cause}{advice or place_of(whole)}\n{rest}"
