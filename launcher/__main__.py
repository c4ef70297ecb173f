"""`python -m launcher`."""

import io
import os
import sys

from launcher.cli.main import main

if __name__ == "__main__":
    # These tools run the recipe in this process, which then needs the hash seed that workers have.
    if sys.argv[1:2] in (["calibrate"], ["ops"]) and not os.environ.get("PYTHONHASHSEED"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A config or a metric's name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))
