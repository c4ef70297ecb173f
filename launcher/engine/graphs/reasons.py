"""Why a job runs without graphs, in the user's terms."""

import linecache
import traceback
from dataclasses import dataclass, replace

from launcher.engine.step import is_out_of_memory
from launcher.model.users_code import is_users_file
from launcher.tracebacks import FAILED_KERNEL

COLLECTIVE = "its pass calls a collective"
_SYNC_TEXTS = ("synchroniz", "when stream is capturing", "during capture")
_COPY_TEXTS = ("unless the CPU tensor is pinned",)


@dataclass(frozen=True)
class Reason:
    """`cause` follows "because", `fix` is the way out, and `line` is the user's file and line number."""

    cause: str
    fix: str = ""
    line: tuple[str, int] | None = None

    def at(self, line: tuple[str, int] | None) -> "Reason":
        return replace(self, line=line)

    def __str__(self) -> str:
        return self.cause + (f" ({self.line[0]}:{self.line[1]})" if self.line else "")

    def note(self) -> str:
        source = linecache.getline(*self.line).strip() if self.line else ""
        fix = f"{self.fix} " if self.fix else ""
        lines = [f"This job runs without CUDA graphs, because {self}.", f"    {source}" if source else ""]
        return "\n".join(filter(None, [*lines, f"  {fix}cuda_graphs=false hides this note."]))


class Unsuitable(Exception):
    """A replay could not give what an eager pass gives."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


NO_MEMORY = Reason("the GPU has no memory for a graph beside an eager pass", "A smaller micro_batch_size needs less.")


def reason_of(error: Exception) -> Reason:
    """For an error in a capture, or in the check of a graph. Raises one that an eager job could not survive either."""
    if FAILED_KERNEL.search(str(error)):
        raise error
    if isinstance(error, Unsuitable):
        return error.reason
    if is_out_of_memory(error):
        return NO_MEMORY
    text = str(error).strip().partition("\n")[0]
    if text == COLLECTIVE:
        reason = Reason(COLLECTIVE, "Collectives must stay outside a graph.")
    elif any(each in text for each in _COPY_TEXTS):
        fix = "Make constants once, as buffers. Return metrics as tensors, and do not index with a list."
        reason = Reason("its pass copies values between the host and the GPU", fix)
    elif any(each in text for each in _SYNC_TEXTS):
        fix = "Keep values on the GPU: return metrics as tensors, and use torch.where in the place of if or x[mask]."
        reason = Reason("its pass makes the host wait for the GPU", fix)
    else:
        reason = Reason(f"its pass cannot be captured: {type(error).__name__}: {text.rstrip('.')}")
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return reason.at(next((line for line in reversed(lines) if is_users_file(line[0])), None))
