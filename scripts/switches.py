"""Makes one config key or flag at a time do nothing, and shows whether a test fails.

It changes a copy of the checkout. There, a key is still checked, stored and shown with the given value, but the code
that should act on it reads the default. Read each failure: it must be about the effect.
"""

import argparse
import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

from launcher.config.schema import ENTRIES

CHECKOUT = Path(__file__).parents[1]
# Hydra has these flags. Here, each asks for what happens anyway.
_WITHOUT_EFFECT = {"train:--resolve", "train:--run"}


def ignore_key(config: Any, key: str) -> None:
    """Its source is appended to schema.py."""
    import sys

    *sections, name = key.split(".")
    for section in sections:
        config = getattr(config, section)
    default, package = getattr(config, name), __file__.removesuffix("config/schema.py")
    only_look = (f"{package}reporting/", *([] if key == "rules" else [f"{package}config/rules.py"]))

    def read(self: Any) -> Any:
        code = sys._getframe(1).f_code  # noqa: SLF001
        acts = code.co_filename.startswith(package) and not code.co_filename.startswith(only_look)
        return default if acts and code.co_name != "__post_init__" else vars(self)[name]

    setattr(type(config), name, property(read, lambda self, value: vars(self).update({name: value})))


def ignore_flag(parser: Any, switch: str) -> None:
    """Its source is appended to the command's options.py."""
    import sys

    add_argument, (file, _, flag) = parser.add_argument, switch.partition(":")

    def add_ignored(self: Any, *names: str, **options: Any) -> Any:
        action = add_argument(self, *names, **options)
        if flag in names and sys._getframe(1).f_code.co_filename.endswith(f"/{file}.py"):  # noqa: SLF001
            action.__class__ = type("Ignored", (type(action),), {"__call__": lambda *_: None})
        return action

    parser.add_argument = add_ignored


def all_switches() -> dict[str, str]:
    """Each key, and each flag as `FILE:--flag`, with a pattern for the ways in which a test names it."""
    switches = {key: rf"\b{key.rpartition('.')[2]}(=|\": )" for key in ENTRIES}
    for path in sorted((CHECKOUT / "launcher/cli").glob("*.py")):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument":
                names = [ast.literal_eval(name) for name in call.args]
                if names[0].startswith("--"):
                    switches[f"{path.stem}:{names[0]}"] = rf"[\" ]({'|'.join(names)})[\" =]"
    return {switch: pattern for switch, pattern in switches.items() if switch not in _WITHOUT_EFFECT}


@cache
def _definitions(path: Path) -> dict[str, str]:
    """The source of each function, class and constant in a test file."""
    lines, found = path.read_text().splitlines(), {}
    for node in ast.parse("\n".join(lines)).body:
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
        found[name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def tests_naming(switch: str, pattern: str, seconds: dict[str, float]) -> list[str]:
    """The tests that name the switch, or use a part of their file that does. The likeliest and quickest come first."""

    def find() -> Iterator[tuple[Any, ...]]:
        for path in (CHECKOUT / "tests").rglob("test_*.py"):
            sources = _definitions(path)
            naming = {name for name, source in sources.items() if re.search(pattern, source)}
            for name, source in sources.items():
                if name.startswith("test_") and not naming.isdisjoint(re.findall(r"\w+", source)):
                    words = re.findall("[a-z0-9]+", switch)[-2:]
                    is_about_it = all(word in f"{path}{name}" for word in words) or f"{switch}=" in source
                    guess = 10.0 if "mark.long" in source else 1.0
                    test = f"{path.relative_to(CHECKOUT)}::{name}"
                    yield not is_about_it, name not in naming, seconds.get(name, guess), len(source), test

    return [row[-1] for row in sorted(find())]


def read_seconds(junit: Path) -> dict[str, float]:
    """How long each test function took in an earlier run, if there was one."""
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    return {case.attrib["name"].partition("[")[0]: float(case.attrib["time"]) for case in cases}


def copy_checkout(copy: Path) -> None:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines():
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, copy / name)


def first_failure(switch: str, tests: list[str], copy: Path) -> str | None:
    """Runs the tests while the switch does nothing. Returns pytest's line for the first that fails."""
    if ":" in switch:
        file, patch = "launcher/cli/options.py", f"{inspect.getsource(ignore_flag)}ignore_flag(Parser, {switch!r})"
    else:
        file, patch = "launcher/config/schema.py", f"{inspect.getsource(ignore_key)}ignore_key(Config(), {switch!r})"
    (copy / file).write_text(f"{(CHECKOUT / file).read_text()}\nfrom typing import Any\n{patch}\n")
    failure = _run(tests, copy)
    shutil.copy2(CHECKOUT / file, copy / file)
    if failure and (anyway := _run([re.split(r"\[| - ", failure)[0]], copy)):
        sys.exit(f"This test fails also when {switch} works, so it proves nothing: {anyway}")
    return failure


def _run(tests: list[str], copy: Path) -> str | None:
    environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "", "COLUMNS": "300"}
    # A run whose length does nothing may never end.
    command = [sys.executable, "-m", "pytest", "--long", "-xq", "--tb=no", "--timeout=120", *tests]
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, check=False)
    if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"pytest could not run the tests:\n{done.stdout}{done.stderr}")
    return next(iter(re.findall("^(?:FAILED|ERROR) (.*)", done.stdout, re.MULTILINE)), None)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m scripts.switches", description=__doc__)
    parser.add_argument("switches", nargs="*", help="such as clip_norm or compare:--keys; by default all")
    parser.add_argument("--tests", type=int, default=20, help="the most test functions to run for one switch")
    parser.add_argument("--junit", type=Path, default=CHECKOUT / "reports/junit.xml", help="has the tests' times")
    flags, known = parser.parse_args(arguments), all_switches()
    if unknown := [switch for switch in flags.switches if switch not in known]:
        parser.error(f"There is no switch {unknown[0]}. These exist: {' '.join(known)}")
    seconds, missed = read_seconds(flags.junit), []
    with tempfile.TemporaryDirectory(prefix="switches-") as folder:
        copy_checkout(Path(folder))
        for switch in flags.switches or known:
            tests = tests_naming(switch, known[switch], seconds)[: flags.tests]
            failure = first_failure(switch, tests, Path(folder)) if tests else None
            print(f"{switch}: {failure or f'NOT NOTICED by {len(tests)} tests'}", flush=True)
            missed += [] if failure else [switch]
    print(f"No test noticed these: {' '.join(missed)}" if missed else "A test noticed each switch.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
