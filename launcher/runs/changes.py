"""The record of the settings that resumes have changed."""

import json
from contextlib import suppress
from pathlib import Path

from launcher.runs.folder import EVENTS, Record, add_event
from launcher.runs.links import leads_out


def record_changes(run: Path, changes: list[Record]) -> None:
    """Goes after the event of the start."""
    for change in changes:
        add_event(run, "change", **change)
        print(change["reason"], flush=True)


def standing_changes(run: Path) -> list[Record]:
    """The events of the changes that the run's training has. A start from before one makes it again, or drops it."""
    path, changes = run / EVENTS, list[Record]()
    for line in path.read_bytes().splitlines() if path.is_file() and not leads_out(path, run) else ():
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            event = json.loads(line)
            if event["kind"] == "start":
                changes = [each for each in changes if each["step"] < event["step"]]
            elif event["kind"] == "change" and 0 <= event["step"] < 1e18:
                changes.append(event)
    return changes
