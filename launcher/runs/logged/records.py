"""logged.jsonl. A line has what was logged in one part of the run, which is its `kind`:

    {"kind": "step", "step": 7, "numbers": {NAME: 0.5}, "texts": {NAME: "..."},
     "images": {NAME: {"file": "media/step-7-HASH.png", "width": 8, "height": 8}},
     "histograms": {NAME: {"edges": [...], "counts": [...], "sum": 1.0, "sum_of_squares": 2.0}}}

The kinds are "start", "step", "validation" and "end". A section without values is left out.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.runs.folder import LOGGED, MEDIA, Record, replacing, writing
from launcher.runs.links import leads_out
from launcher.runs.logged.png import SIGNATURE

SECTIONS = ("numbers", "texts", "images", "histograms")

_KIND_AND_STEP = re.compile(rb'\{"kind": "(\w+)", "step": (\d+)')
_IMAGE = re.compile(rf"{MEDIA}/step-(\d+)-[0-9a-f]+\.png")


def write_image(folder: Path, step: int, png: bytes) -> str:
    """Returns the file's name within the run folder. That does not come from the user, so it is safe everywhere."""
    name = f"{MEDIA}/step-{step}-{hashlib.sha256(png).hexdigest()[:16]}.png"
    with writing(folder / MEDIA):
        (folder / MEDIA).mkdir(exist_ok=True)
    with replacing(folder / name) as partial:
        partial.write_bytes(png)
    return name


def read_image(folder: Path, entry: Any) -> bytes | None:
    """The PNG of an entry of `images`. None if it is missing, or is not one of this run's images."""
    name = entry.get("file") if isinstance(entry, dict) else None
    if not (isinstance(name, str) and _IMAGE.fullmatch(name) and (path := folder / name).is_file()):
        return None
    png = b"" if leads_out(path, folder) else path.read_bytes()
    return png if png.startswith(SIGNATURE) else None


def cut_logged(folder: Path, step: int, validated: bool) -> int:
    """Removes what a run that resumes at `step` will log again. Returns the bytes that logged.jsonl keeps."""
    path = folder / LOGGED
    if not path.exists():
        return 0
    after_checkpoint = (b"end",) if validated else (b"end", b"validation")
    with replacing(path) as partial, path.open("rb") as file, partial.open("wb") as kept:
        for line in file:
            match = _KIND_AND_STEP.match(line)
            if not line.endswith(b"\n") or (match and int(match[2]) + (match[1] in after_checkpoint) > step):
                break
            kept.write(line)
    for name, image_step in _images(folder):
        if image_step > step:
            (folder / name).unlink()
    return path.stat().st_size


def names_logged_at_starts(folder: Path) -> set[str]:
    names: set[str] = set()
    with suppress(FileNotFoundError), (folder / LOGGED).open("rb") as file:
        for line in file:
            if line.startswith(b'{"kind": "start"'):
                with suppress(ValueError):
                    record: Record = json.loads(line)
                    names.update(name for section in SECTIONS for name in record.get(section, ()))
    return names


def copy_images(source: Path, target: Path, last_step: int) -> None:
    """For a resume into a new folder."""
    for name, step in _images(source):
        if step <= last_step and not leads_out(source / name, source):
            (target / MEDIA).mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def _images(folder: Path) -> Iterator[tuple[str, int]]:
    for path in sorted((folder / MEDIA).glob("step-*.png")):
        if match := _IMAGE.fullmatch(name := f"{MEDIA}/{path.name}"):
            yield name, int(match[1])
