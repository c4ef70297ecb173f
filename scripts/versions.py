"""Runs the tests with the oldest and the newest versions that pyproject.toml allows. It needs Python 3.11 or later.

`oldest` has torch, each dependency and each extra at its lower bound. `newest` has what pip would install today.
Each gets a virtual environment of several GB, since torch comes with its CUDA libraries. Other arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import tomllib

CHECKOUT = Path(__file__).parents[1]
_OWN_EXTRAS = ("dev", "docs", "benchmark")  # Users do not install these, so their lower bounds promise nothing.


def requirements(versions: str) -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [
        *project["dependencies"],
        *(each for name in extras if name not in _OWN_EXTRAS for each in extras[name]),
    ]
    if versions == "oldest":
        # The tests use `datasets`, and so pyarrow. Its later releases need NumPy 2, but do not declare that.
        declared = [*(each.replace(">=", "==") for each in declared), "pyarrow<26"]
    return [*declared, *extras["dev"]]


def set_up(versions: str, venv: Path, python: str) -> None:
    if not venv.exists():
        subprocess.run([python, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", "uv"], check=True)
    install: list[str | Path] = [venv / "bin/uv", "pip", "install", "--python", venv, "--upgrade", "--compile-bytecode"]
    subprocess.run([*install, "--editable", CHECKOUT, *requirements(versions)], check=True)


def main() -> int:
    parser = argparse.ArgumentParser("python scripts/versions.py", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["oldest", "newest"])
    parser.add_argument("--folder", type=Path, default=CHECKOUT / "reports/versions", help="for the environments")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to make them with")
    flags, for_pytest = parser.parse_known_args()
    statuses = {}
    for versions in [flags.only] if flags.only else ["oldest", "newest"]:
        venv = flags.folder.resolve() / versions
        set_up(versions, venv, flags.python)
        environment = os.environ | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        pytest = [venv / "bin/python", "-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal"]
        statuses[versions] = subprocess.run([*pytest, *for_pytest], cwd=CHECKOUT, env=environment).returncode
    for versions, status in statuses.items():
        print(f"{versions}: {'failed' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
