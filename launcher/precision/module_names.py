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


def patterns_for(chosen: Collection[str], names: Sequence[str]) -> list[str]:
    """Like `shorten`, but with the shortest ending that is exact, as in `*.wo`, and with `[25]` for blocks 2 and 5."""
    entries: list[str] = []
    for name in (name for name in names if name in chosen and not is_inside(name, set(chosen) - {name})):
        parts = name.split(".")
        for pattern in ("*." + ".".join(parts[start:]) for start in reversed(range(1, len(parts)))):
            matches = [other for other in names if fnmatchcase(other, pattern)]
            if len(matches) > 1 and all(other in chosen for other in matches):
                entries.append(pattern)
                break
        else:
            entries.append(name)
    digits: dict[tuple[str, str], str] = {}
    for entry in dict.fromkeys(entries):
        found = re.fullmatch(r"(.*?\.\d*)(\d)(\..*)", entry)
        key = (found[1], found[3]) if found else (entry, "")
        digits[key] = digits.get(key, "") + (found[2] if found else "")
    return [f"{head}{each if len(each) < 2 else f'[{each}]'}{tail}" for (head, tail), each in digits.items()]


def is_inside(name: str, modules: Collection[str]) -> bool:
    """Whether it is one of the modules, or a part of one."""
    return any(name == other or name.startswith(f"{other}.") for other in modules)


def keep_fp32_override(patterns: Sequence[str]) -> str:
    """The override as it is typed in a shell."""
    # Without quotes, Hydra would read the name 1.10 as the number 1.1.
    entries = (name if re.fullmatch(r"[A-Za-z_*][\w.*]*", name) else f'"{name}"' for name in map(str, patterns))
    override = f"amp.keep_fp32=[{','.join(entries)}]"
    return shlex.quote(override) if re.search(r'[*"]', override) else override
