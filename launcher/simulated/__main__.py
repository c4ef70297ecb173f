"""`python -m launcher.simulated [-m] PROGRAM [ARGUMENTS]` runs one Python program with simulated GPUs."""

import runpy
import sys
from pathlib import Path

from launcher.errors import Refusal
from launcher.simulated import install


def main(arguments: list[str]) -> int:
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-") or not (is_module or Path(sys.argv[0]).exists()):
        print(f"{__doc__}\nGive it a file that exists, or -m and a module.", file=sys.stderr)
        return 2
    try:
        install()
    except Refusal as error:
        print(error, file=sys.stderr)
        return 2
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
