"""How each op is cast, given the level, the precision mode and `amp.ops`."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from launcher.config import op_lists as lists
from launcher.config.amp import AMPConfig, casts

# low, fp32, widest: cast the inputs. round_trip: run in low precision, and return the inputs' dtype.
# as_is: cast nothing, nor anything that the op calls. native: leave the op to torch.
Action = Literal["low", "fp32", "widest", "round_trip", "as_is", "native"]

# The name under which a linear layer's product is recorded with `amp.fp8`. No list of torch's ops has it.
FLOAT8_LINEAR = "float8_linear"

_MOVES: dict[str, Action] = {"low": "low", "fp32": "fp32", "widest": "widest", "follow": "as_is"}


@dataclass(frozen=True)
class Policy:
    """The action for every listed op. `tag` differs between policies that differ."""

    actions: Mapping[str, Action]
    tag: str
    casts_in_place: bool = False  # whether an op such as `index_add_` takes its source in its destination's dtype

    def list_of(self, op: str) -> str:
        """The list that `op` is in under this policy, or "" if it is in none."""
        action = self.actions.get(op)
        if action is None:
            return "fp8" if op == FLOAT8_LINEAR else ""
        if action == "native" and op in lists.PROMOTING:
            return "widest"
        return {"native": "follow", "as_is": "follow", "round_trip": "low"}.get(action, action)


def policy_for(amp: AMPConfig, unlisted: frozenset[str] = frozenset()) -> Policy:
    """`unlisted` has the ops of a newer torch. Nothing is known about them, so they run in fp32."""
    actions: dict[str, Action] = dict.fromkeys(sorted(lists.LIST_OF), "native")
    if casts(amp):
        for group, action in [*_preset(amp), (unlisted, _MOVES["fp32"])]:
            actions.update(dict.fromkeys(sorted(group), action))
        for op, name in sorted(lists.moved(amp.ops).items()):
            # At O3 the running statistics are in low precision, so after a cast the op would update a copy.
            if not (amp.level == "O3" and op in lists.STATEFUL):
                actions[op] = _MOVES[name]
    digest = hashlib.sha256(repr((amp.level, amp.dtype, actions, amp.keep_fp32)).encode())
    return Policy(actions, f"amp-{digest.hexdigest()[:16]}", amp.level in ("O2", "O3"))


def _preset(amp: AMPConfig) -> list[tuple[frozenset[str], Action]]:
    """Groups of ops with their action. A later entry wins."""
    always: list[tuple[frozenset[str], Action]] = [
        (lists.LOW, "low"),
        (lists.FP32_ONLY, "fp32"),
        (lists.SAME_DTYPE, "widest"),
    ]
    if amp.level in ("O2", "O3"):
        # The model is already in low precision. These casts only let ops mix it with fp32 tensors, as a loss does.
        return [*always, (lists.NORMS | {"_sparse_mm"}, "widest"), (lists.LOSSES, "fp32")]
    computing = lists.LOW | lists.LOSSES | lists.NORMS | lists.WIDE_RANGE | lists.MILD | lists.LISTS["widest"]
    if amp.precision_mode == "force_fp16":
        return [*always, (computing, "low")]
    if amp.precision_mode == "force_fp32":
        return [*always, (computing | lists.STATEFUL, "fp32")]
    if amp.precision_mode in ("allow_fp32_to_fp16", "allow_fp32_to_bf16"):
        return [*always, (lists.LOW, "round_trip")]
    return [*always, (lists.LISTS["fp32"], "fp32")]
