"""The part of the report that shows the values of `progress.log`."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from launcher.redaction import redact
from launcher.reporting.charts import COLORS, Trace, histogram_chart, line_chart
from launcher.reporting.folders import mapping
from launcher.reporting.markup import Html, captioned, legend, section, tag
from launcher.reporting.records import Curve, is_number, read_chunks
from launcher.runs.folder import LOGGED
from launcher.runs.logged.records import read_image

MAX_NAMES = 48  # of each kind of value
MAX_IMAGE_BYTES = 20 << 20  # in the whole page
_SHOWN = 4  # steps of one name
_KEPT = 64


@dataclass
class Samples:
    """The values of one name at evenly spaced steps, and the last. A long run has too many to keep them all."""

    kept: list[tuple[int, Any]] = field(default_factory=list)
    last: tuple[int, Any] = (0, None)
    count: int = 0
    stride: int = 1

    def add(self, step: int, value: Any) -> None:
        if self.count % self.stride == 0:
            self.kept.append((step, value))
        if len(self.kept) > _KEPT:
            self.kept, self.stride = self.kept[::2], 2 * self.stride
        self.last, self.count = (step, value), self.count + 1

    def spread(self, most: int) -> list[tuple[int, Any]]:
        """From the first to the last."""
        every = list(dict([*self.kept, self.last]).items())
        return [every[place] for place in np.linspace(0, len(every) - 1, min(most, len(every))).round().astype(int)]


@dataclass
class Logged:
    """What a report shows of logged.jsonl, by section and name."""

    numbers: dict[str, Curve] = field(default_factory=dict)
    samples: dict[str, dict[str, Samples]] = field(default_factory=dict)
    left_out: set[str] = field(default_factory=set)


def read_logged(folder: Path) -> Logged:
    logged = Logged(samples={"texts": {}, "images": {}, "histograms": {}})
    numbers: dict[str, tuple[list[int], list[float]]] = {}

    def with_room(values: Any, known: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in mapping(values).items():
            if name in known or len(known) < MAX_NAMES:
                yield name, value
            else:
                logged.left_out.add(name)

    for chunk in read_chunks(folder / LOGGED):
        for record in chunk:
            if not (isinstance(step := record.get("step"), int) and 0 <= step <= 10**15):
                continue
            for name, value in with_room(record.get("numbers"), numbers):
                if is_number(value):
                    steps, values = numbers.setdefault(name, ([], []))
                    steps.append(step)
                    values.append(value)
            for kind, known in logged.samples.items():
                for name, value in with_room(record.get(kind), known):
                    known.setdefault(name, Samples()).add(step, value)
    logged.numbers = {name: Curve(*np.array(columns, float)) for name, columns in numbers.items()}
    return logged


def logged_sections(logged: Logged, folder: Path, last_step: int) -> Iterator[Html]:
    figures = [
        captioned(name, Html(line_chart([Trace(name, curve, COLORS[0], _style_of(curve))], last_step)))
        for name, curve in logged.numbers.items()
    ]
    for name, samples in logged.samples["histograms"].items():
        figures += _histogram_figure(name, samples)
    figures += _image_figures(logged.samples["images"], folder)
    figures += [_text_figure(name, samples) for name, samples in logged.samples["texts"].items()]
    more = f"{len(logged.left_out):,} more names are only in {LOGGED}."
    if figures:
        yield section("Logged values", tag("div", *figures, kind="charts"), *[tag("p", more)] * bool(logged.left_out))


def _style_of(curve: Curve) -> Any:
    return "points" if len(curve.steps) < 60 else "noisy"


def _histogram_figure(name: str, samples: Samples) -> list[Html]:
    shapes = [(step, shape) for step, entry in samples.spread(_SHOWN) if (shape := _edges_and_counts(entry))]
    if not shapes:
        return []
    colors = COLORS[: len(shapes)][::-1]  # The last step has the first colour.
    keys = legend((color, f"step {step:,}") for (step, _), color in zip(shapes, colors, strict=True))
    return [captioned(name, keys, Html(histogram_chart([shape for _, shape in shapes], colors)))]


def _edges_and_counts(entry: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """None if the record is damaged."""
    edges, counts = mapping(entry).get("edges"), mapping(entry).get("counts")
    if not (isinstance(edges, list) and isinstance(counts, list) and len(edges) == len(counts) + 1 > 1):
        return None
    if not all(is_number(each) and abs(each) < 1e200 for each in edges + counts):
        return None
    arrays = np.array(edges, float), np.array(counts, float)
    return arrays if (np.diff(arrays[0]) > 1e-280).all() and arrays[1].min() >= 0 and arrays[1].sum() >= 1 else None


def _image_figures(images: dict[str, Samples], folder: Path) -> list[Html]:
    figures = []
    for name, samples in images.items():
        cells, room = [], MAX_IMAGE_BYTES // len(images)
        for step, entry in reversed(samples.spread(_SHOWN)):  # The last step comes first to the room.
            png = read_image(folder, entry)
            if png is not None and len(png) <= room:
                room -= len(png)
                shown = Html(f'<img alt="" src="data:image/png;base64,{base64.b64encode(png).decode()}">')
            else:
                shown = tag("p", "The file is missing." if png is None else f"Too large to show here: {entry['file']}")
            cells.append(tag("div", shown, tag("p", f"step {step:,}")))
        figures.append(captioned(name, tag("div", *reversed(cells), kind="images")))
    return figures


def _text_figure(name: str, samples: Samples) -> Html:
    texts = reversed(samples.spread(_SHOWN))
    parts = (part for step, text in texts for part in (tag("p", f"step {step:,}"), tag("pre", redact(str(text)))))
    return captioned(name, tag("div", *parts, kind="texts"))
