"""report.html: one offline page for a run, for several runs, or for a sweep."""

import os
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from launcher.config.schema import show
from launcher.errors import refusal
from launcher.redaction import redact
from launcher.reporting.charts import COLORS, GREY
from launcher.reporting.figures import MAX_METRICS, History, overlay_figures, rank_figure, read_history, run_figures
from launcher.reporting.folders import UNFINISHED, Run, mapping, ranked, read_folders
from launcher.reporting.logged import logged_sections
from launcher.reporting.markup import Html, badge, duration, legend, page, pairs, section, swatch, table, tag, tiles
from launcher.reporting.records import Record, is_number, read_records
from launcher.runs.changes import standing_changes
from launcher.runs.links import leads_out, links_out_of
from launcher.runs.settings import differing_keys
from launcher.runs.validation import metrics_of

MAX_OVERLAID = 50
MAX_EVENTS = 100
MAX_LOGS, LOG_LINES = 8, 20

# These differ between any two runs, and say nothing about them.
_FOLDER_KEYS = ("run_dir", "resume")
_CPU_TIMES = "The arithmetic ran on the CPU, so times and throughput are CPU times, not a GPU's."
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Writes the report of run and sweep folders to `out`, atomically. The runs may still be running."""
    try:
        runs = read_folders(folders)
        if len(runs) == 1 and runs[0].overrides is None and runs[0].folder:
            text = page(runs[0].name, _run_page(runs[0], runs[0].folder))
        else:
            one_sweep = len(folders) == 1 and runs[0].overrides is not None
            title = f"Sweep {Path(os.path.abspath(folders[0])).name}" if one_sweep else f"{len(runs)} runs"
            text = page(title, _comparison_page(title, runs))
    except OSError as error:
        raise refusal(f"{error.filename} cannot be read", f"{error.strerror}.", "Check its permissions.") from None
    try:
        _write_atomically(out, text)
    except OSError as error:
        raise refusal(f"{out} cannot be written", f"{error.strerror}.", "Choose another file for the report.") from None


def _write_atomically(out: Path, text: str) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.parent / f".report-{uuid.uuid4().hex}.tmp"
    try:
        # A path or an argument may hold bytes that are not UTF-8.
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def _run_page(run: Run, folder: Path) -> Iterator[Html]:
    history, events = read_history(folder), read_records(folder / "events.jsonl")
    starts = [event for event in events if event.get("kind") == "start"]
    facts = {**(starts[-1] if starts else {}), **run.summary}
    yield tag("h1", run.name, " ", badge(run.status))
    yield tag("p", _headline(run, facts))
    if run.is_simulated:
        yield tag("p", f"This run used simulated GPUs. {_CPU_TIMES}", kind="notice")
    if run.status == UNFINISHED:
        yield tag("p", "There is no summary.json: the run is still going, or its launcher was killed.")
    if links := links_out_of(folder):
        yield tag("p", f"These links lead out of the run folder, and were not read: {', '.join(links)}.", kind="notice")
    yield tiles(_totals(run, facts, history, events))
    if run.error:
        yield tag("pre", run.error)
    resumed = [start["step"] for start in starts[1:] if is_number(start.get("step"))]
    changes = standing_changes(folder)
    if figures := run_figures(history, resumed, [change["step"] for change in changes]):
        yield tag("div", *figures, kind="charts")
    if changes:
        rows = ([each["step"], each.get("key"), show(each.get("old")), show(each.get("new"))] for each in changes)
        yield section("Changed settings", table(["after step", "key", "from", "to"], rows))
    if history.metrics.spikes:
        yield _spikes(history.metrics.spikes)
    yield from logged_sections(history.logged, folder, history.metrics.steps)
    if overflow := history.metrics.last_overflow:
        yield section("The last skipped step", pairs({"step": overflow.get("step"), **_listed(overflow["overflow"])}))
    yield from _device_calls(run.summary)
    if run.status == "failed" or not figures:
        yield from _log_ends(folder)
    if events:
        yield _events(events)
    if run.settings:
        yield section("Config", pairs(run.settings))
    if versions := mapping(run.summary.get("versions")):
        yield section("Versions", pairs(versions))


def _headline(run: Run, facts: Record) -> str:
    parts = [run.settings.get(key) for key in ("script", "recipe._target_")]
    parts = [next((part for part in parts if part and part != "null"), None)]
    if slots := facts.get("world_size"):
        parts.append(f"{slots} slot{'' if slots == 1 else 's'}")
    parts += [facts.get("device"), facts.get("dtype")]
    if batch := facts.get("effective_batch"):
        parts.append(f"effective batch {batch}")
    return " · ".join(str(part) for part in parts if part)


def _totals(run: Run, facts: Record, history: History, events: list[Record]) -> Record:
    metrics = history.metrics
    validation = run.metrics or metrics.last_validation
    totals = {f"validation {name}": validation[name] for name in _metric_names([validation])}
    if is_number(facts.get("best_step")):
        totals["best step"] = facts["best_step"]
    if metrics.steps:
        total = facts.get("total_steps")
        cut_short = is_number(total) and total != metrics.steps
        totals["steps"] = f"{metrics.steps:,} of {total:,}" if cut_short else metrics.steps
        totals["skipped"] = len(metrics.skipped)
        totals["loss scale"] = facts.get("loss_scale")
    totals["restarts"] = sum(event.get("kind") == "restart" for event in events) if events else facts.get("restarts")
    return {**totals, "time": duration(run.seconds)}


def _device_calls(summary: Record) -> Iterator[Html]:
    if calls := mapping(summary.get("device_calls")):
        yield section("Device calls per step", tiles(calls))
    if (lines := summary.get("sync_lines")) and isinstance(lines, list):
        yield section("Lines of your code that wait for the device", tag("pre", "\n".join(map(str, lines))))


def _metric_names(validations: list[Record]) -> list[str]:
    names = dict.fromkeys(name for each in validations for name in metrics_of(each))
    return list(names)[: 1 + MAX_METRICS]


def _listed(record: Record) -> Record:
    return {key: ", ".join(map(str, value)) if isinstance(value, list) else value for key, value in record.items()}


def _spikes(records: list[Record]) -> Html:
    def row(record: Record, phase: object) -> list[object]:
        fields = mapping(mapping(record.get("phases")).get(str(phase))) or record
        update = "skipped" if fields.get("skipped") else "applied"
        return [record["step"], phase, fields.get("loss"), fields.get("grad_norm"), update]

    rows = (row(record, phase) for record in records[:MAX_EVENTS] for phase in record["loss_spike"])
    note = [tag("p", f"The first {MAX_EVENTS} of {len(records):,}.")] if len(records) > MAX_EVENTS else []
    return section("Loss spikes", *note, table(["step", "phase", "loss", "gradient norm", "update"], rows))


def _events(events: list[Record]) -> Html:
    def row(event: Record) -> list[object]:
        when = event.get("time")
        known = isinstance(when, int | float) and 0 <= when < 1e11
        clock = f"{datetime.fromtimestamp(event['time'], timezone.utc):%Y-%m-%d %H:%M:%S}" if known else None
        details = (
            str(value) if key in ("reason", "status") else f"{key}={value}"
            for key, value in event.items()
            if key not in ("kind", "time", "logged_bytes") and value is not None
        )
        return [tag("span", clock), event.get("kind"), redact(", ".join(details))]

    note = [tag("p", f"The last {MAX_EVENTS} of {len(events):,} events.")] if len(events) > MAX_EVENTS else []
    return section("Starts and restarts", *note, table(["time (UTC)", "event", ""], map(row, events[-MAX_EVENTS:])))


def _log_ends(folder: Path) -> Iterator[Html]:
    logs = [path for path in folder.glob("logs/rank-*.log") if not leads_out(path, folder) and path.stat().st_size]
    for path in sorted(logs, key=lambda path: (len(path.name), path.name))[:MAX_LOGS]:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 8192, 0))
            lines = _TERMINAL_CODES.sub("", file.read(8192).decode(errors="replace")).splitlines()
        yield section(f"The end of logs/{path.name}", tag("pre", redact("\n".join(lines[-LOG_LINES:]))))


def _comparison_page(title: str, jobs: list[Run]) -> Iterator[Html]:
    varied = differing_keys([run.overrides for run in jobs if run.overrides is not None])
    runs = ranked([run for run in jobs if run.status != "refused"])
    histories = _histories(runs, varied)
    runs = [_with_live_metrics(run, histories.get(run.name)) for run in runs]

    def overrides(run: Run) -> list[str | None]:
        return [(run.settings if run.overrides is None else run.overrides).get(key) for key in varied]

    def name(run: Run) -> Html:
        return swatch(histories[run.name].color if run.name in histories else "transparent", run.name)

    yield tag("h1", title)
    yield tag("p", " · ".join(f"{count} {status}" for status, count in Counter(run.status for run in jobs).items()))
    if simulated := [run.name for run in runs if run.is_simulated]:
        everywhere = all(run.is_simulated for run in runs if run.settings or run.summary)
        which = "These runs used simulated GPUs" if everywhere else f"On simulated GPUs: {', '.join(simulated)}"
        yield tag("p", f"{which}. {_CPU_TIMES}", kind="notice")
    if runs:
        yield _ranking(runs, ["run", *varied], [[name(run), *overrides(run)] for run in runs])
    if figures := overlay_figures(list(histories.values())):
        keys = [(history.color, history.label) for history in histories.values() if history.color != GREY]
        if len(histories) > len(keys):
            keys.append((GREY, f"the next {len(histories) - len(keys)} runs"))
        yield section("Curves", legend(keys), tag("div", *figures, kind="charts"))
    if refused := [run for run in jobs if run.status == "refused"]:
        yield section("Refused", table([*varied, "rule"], ([*overrides(run), run.error] for run in refused)))
    if failed := [run for run in runs if run.error]:
        yield section("Errors", table(["run", "error"], ([name(run), run.error] for run in failed)))
    configured = [run for run in runs if run.settings]
    if others := [
        key for key in differing_keys([run.settings for run in configured]) if key not in (*varied, *_FOLDER_KEYS)
    ]:
        rows = ([name(run), *(run.settings.get(key) for key in others)] for run in configured)
        yield section("Other settings that differ" if varied else "Settings that differ", table(["run", *others], rows))
    in_colour = [history for history in histories.values() if history.color != GREY]
    if figures := [figure for history in in_colour for figure in rank_figure(history.label, history.timing)]:
        yield section("Time by rank", tag("div", *figures, kind="charts"))
    yield from _versions(runs)


def _histories(runs: list[Run], varied: list[str]) -> dict[str, History]:
    started = [(run, run.folder) for run in runs if run.folder and (run.folder / "metrics.jsonl").is_file()]
    histories = {}
    for place, (run, folder) in enumerate(started[:MAX_OVERLAID]):
        settings = " ".join(f"{key}={value}" for key, value in (run.overrides or {}).items() if key in varied)
        label = f"{run.name}: {settings}" if settings else run.name
        histories[run.name] = read_history(folder, label, COLORS[place] if place < len(COLORS) else GREY)
    return histories


def _with_live_metrics(run: Run, history: History | None) -> Run:
    return run if run.metrics or history is None else replace(run, metrics=history.metrics.last_validation)


def _ranking(runs: list[Run], header: list[str], rows: list[list[object]]) -> Html:
    metric, mode = runs[0].goal
    comparable = len({run.goal for run in runs}) == 1
    names = _metric_names([run.metrics for run in runs])
    objective = f"best {metric} ({mode})" if comparable else "objective"
    shows_steps = any(run.rungs or run.status == "pruned" for run in runs)
    return table(
        ["place", *header, "status", *["steps"] * shows_steps, objective, *(f"last {name}" for name in names), "time"],
        (
            [
                place if comparable and run.status == "completed" and run.objective is not None else None,
                *row,
                badge(run.status),
                *[run.steps] * shows_steps,
                run.objective,
                *(run.metrics.get(name) for name in names),
                duration(run.seconds),
            ]
            for place, (run, row) in enumerate(zip(runs, rows, strict=True), 1)
        ),
    )


def _versions(runs: list[Run]) -> Iterator[Html]:
    seen: dict[str, set[str]] = {}
    for run in runs:
        for package, version in mapping(run.summary.get("versions")).items():
            seen.setdefault(package, set()).add(str(version))
    if seen:
        yield section("Versions", pairs({package: ", ".join(sorted(each)) for package, each in seen.items()}))
