"""`python -m launcher status`."""

import json
from datetime import timedelta
from pathlib import Path

from launcher.cli.options import Parser
from launcher.errors import refusal
from launcher.reporting.status import RunStatus, read_statuses
from launcher.reporting.terminal import printable

_HEADER = ("name", "status", "step", "objective", "speed", "time left")


def main(arguments: list[str]) -> int:
    parser = Parser("status", "Prints one line for each run below a folder, live ones too. It changes nothing.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), metavar="FOLDER", help="default: this one")
    parser.add_argument("--json", action="store_true", help="print a JSON list, for scripts")
    flags = parser.parse_args(arguments)
    if not flags.folder.is_dir():
        raise refusal(f"the status of {flags.folder}", "There is no such folder.", "Give one that has runs below it.")
    runs = read_statuses(flags.folder)
    if flags.json:
        print("[" + ",\n ".join(json.dumps(vars(run)) for run in runs) + "]")
    elif runs:
        rows = [_HEADER, *map(_cells, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    else:
        print(f"There is no run below {flags.folder.absolute()}.")
    return 0


def _cells(run: RunStatus) -> tuple[str, ...]:
    cells = (
        run.name,
        run.status,
        "-" if run.step is None else f"{run.step}/{run.total_steps}" if run.total_steps else str(run.step),
        "-" if run.objective is None else f"{run.metric} {run.objective:.4g}",
        f"{run.speed:{',.0f' if run.speed >= 100 else '.3g'}} {run.speed_unit}" if run.speed else "-",
        "-" if run.time_left is None else str(timedelta(seconds=round(min(run.time_left, 1e12)))),
    )
    return tuple(map(printable, cells))
