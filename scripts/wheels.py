"""Fills wheels/ with packages and all that they need, for a machine that has torch and NumPy but no network."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

_FOLDER = Path(__file__).parents[1] / "wheels"
# Empty wheels stand in for these, so that pip fetches neither them nor their gigabytes of CUDA libraries.
_PRESENT = {"torch": "2.13.0", "numpy": "2.3.0"}
# torch needs these itself. It needs fsspec too, but allows one that is too old for the launcher.
_WITH_TORCH = ("filelock", "jinja2", "markupsafe", "mpmath", "networkx", "sympy")


def _write_empty_wheel(folder: str, name: str, version: str) -> Path:
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu --download", description=__doc__)
    parser.add_argument("packages", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--python-version", default=platform.python_version(), help="that machine's, such as 3.12")
    flags = parser.parse_args()

    def pip(*words: str | Path) -> None:
        if code := subprocess.run(
            [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check", *words]
        ).returncode:
            sys.exit(code)

    with tempfile.TemporaryDirectory() as built, tempfile.TemporaryDirectory() as fetched:
        # For another Python, pip takes only wheels. One of Hydra's packages has none, so it is built first.
        pip("wheel", "--wheel-dir", built, *(name for name in flags.packages if name.startswith("hydra")))
        present = [_write_empty_wheel(built, *each) for each in _PRESENT.items()]
        options = ["--only-binary=:all:", "--python-version", flags.python_version, "--find-links", built]
        pip("download", "--dest", fetched, *options, *present, *flags.packages)
        _FOLDER.mkdir(exist_ok=True)
        for wheel in Path(fetched).iterdir():
            if wheel.name.partition("-")[0].lower() not in (*_PRESENT, *_WITH_TORCH):
                shutil.copy(wheel, _FOLDER)
    sizes = {wheel.name.partition("-")[0]: wheel.stat().st_size / 2**20 for wheel in _FOLDER.glob("*.whl")}
    total = sum(wheel.stat().st_size for wheel in _FOLDER.glob("*.whl")) / 2**20
    largest = ", ".join(f"{name} {sizes[name]:.1f}" for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:5])
    print(f"{_FOLDER} has {total:.1f} MiB, for Python {flags.python_version}. The largest are: {largest}.")
    print("You can delete the wheels of packages that the other machine has.")


if __name__ == "__main__":
    main()
