"""What `python -m launcher ops` prints."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.config import op_lists
from launcher.config.amp import OP_LISTS, AMPConfig, casts
from launcher.precision.policy import policy_for

if TYPE_CHECKING:
    from launcher.precision.diagnose.recorder import OpRecord

_MEANINGS = {
    "low": "inputs are cast to the low dtype",
    "fp32": "inputs are cast to fp32",
    "follow": "inputs are left as they are",
    "widest": "inputs are cast to the widest among them",
}
# A value above this fraction of its dtype's maximum is highlighted: a few more doublings would overflow.
_NEAR_OVERFLOW = 1 / 16


def print_trace(records: Sequence[OpRecord]) -> None:
    """One row for each op of each module. Calls that differ only in magnitude share a row."""
    modules: dict[str | None, dict[tuple[str, ...], list[OpRecord]]] = {}
    for record in records:
        key: tuple[str, ...] = (record.op, record.op_list or "-", _dtypes(record.dtypes_in), _dtypes(record.dtypes_out))
        modules.setdefault(record.module, {}).setdefault(key, []).append(record)

    table = Table(box=None, pad_edge=False)
    for heading in ("module", "op", "list", "in", "out"):
        table.add_column(heading, overflow="fold")
    for heading in ("calls", "largest", "of range"):
        table.add_column(heading, justify="right", overflow="fold")
    for module, rows in modules.items():
        label = "(loss)" if module is None else module or "(model)"
        for key, calls in rows.items():
            worst = max(calls, key=lambda call: (math.isnan(call.largest), call.largest))
            share = worst.largest / worst.limit
            texts = (label, *key, str(len(calls)), f"{worst.largest:.3g}", _share(share))
            table.add_row(
                *map(Text, texts), style=None if share < _NEAR_OVERFLOW else "yellow" if share <= 1 else "red"
            )
            label = ""
    # In a pipe no line should be wrapped, so that names can be searched for.
    Console(width=None if Console().is_terminal else 1000).print(table)


def print_lists(amp: AMPConfig) -> None:
    """The four lists under `amp`'s level, mode and moves. Where `amp` casts nothing, those of O1."""
    policy = policy_for(amp if casts(amp) else AMPConfig(level="O1", ops=amp.ops))
    moved = op_lists.moved(amp.ops)
    console = Console()
    for name in OP_LISTS:
        ops = [op + "*" * (op in moved) for op in sorted(policy.actions) if policy.list_of(op) == name]
        console.print(Text.assemble((name, "bold"), f" ({len(ops)} ops): {_MEANINGS[name]}"), soft_wrap=True)
        lines = textwrap.wrap(" ".join(ops), max(console.width - 2, 20), break_long_words=False)
        console.print(Text("".join(f"  {line}\n" for line in lines)), soft_wrap=True)
    if moved:
        console.print(Text("* moved by amp.ops"))


def _dtypes(names: Sequence[str]) -> str:
    return ",".join(dict.fromkeys(names)) or "-"


def _share(share: float) -> str:
    if not math.isfinite(share):
        return "not finite"
    return "<0.01%" if share < 1e-4 else f"{share:.2%}"
