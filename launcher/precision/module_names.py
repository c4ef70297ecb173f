"""Writing a set of modules as a value of `amp.keep_fp32`."""

import re
import shlex
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase


def _pattern(name: str) -> str:
    """The name with `*` for each block's number. Its own number stays, as in `blocks.*.mlp.2`."""
    *parents, last = name.split(".")
    return ".".join([*("*" if part.isdigit() else part for part in parents), last])


def siblings(name: str, names: Sequence[str]) -> set[str]:
    """The same layer in every block: the modules whose names differ from `name` only in their parents' numbers."""
    return {other for other in names if _pattern(other) == _pattern(name)}


def shorten(chosen: Collection[str], names: Sequence[str]) -> list[str]:
    """Names and patterns that match just the chosen modules, in the model's order. `names` has all its modules."""
    outermost = [name for name in names if name in chosen and not any(name.startswith(f"{c}.") for c in chosen)]
    entries = []
    for name in outermost:
        matches = [other for other in names if fnmatchcase(other, _pattern(name))]
        entries.append(_pattern(name) if len(matches) > 1 and set(matches) <= set(outermost) else name)
    return list(dict.fromkeys(entries))


def keep_fp32_override(patterns: Sequence[str]) -> str:
    """The override as it is typed in a shell."""
    # Without quotes, Hydra would read the name 1.10 as the number 1.1.
    entries = (name if re.fullmatch(r"[A-Za-z_*][\w.*]*", name) else f'"{name}"' for name in map(str, patterns))
    override = f"amp.keep_fp32=[{','.join(entries)}]"
    return shlex.quote(override) if re.search(r'[*"]', override) else override
