"""The command's entry point: it chooses the tool, and turns errors into exit statuses."""

import importlib
import os
import signal
import sys
from contextlib import suppress

from launcher.errors import Refusal, TrainingError, nearest, refusal
from launcher.standard_streams import SafeStream, open_closed_streams

TOOLS = ("evaluate", "predict", "check", "compare", "ops", "calibrate", "status", "report", "upload", "doctor", "new")


def main(arguments: list[str]) -> int:
    open_closed_streams()
    try:
        return _dispatch(arguments)
    except Refusal as error:
        # A refusal without problems comes from a rank that leaves the printing to another rank.
        if error.problems:
            print(error, file=SafeStream(sys.stderr))
        return 2
    except TrainingError as error:
        print(error, file=SafeStream(sys.stderr))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                # Otherwise Python would flush again at exit, fail, and change the exit status.
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "="
    if first in ("evaluate", "predict"):
        return getattr(importlib.import_module("launcher.cli.inference"), first)(arguments[1:])
    if first in TOOLS:
        return importlib.import_module(f"launcher.cli.{first}").main(arguments[1:])
    if "=" not in first and not first.startswith(("-", "~")):
        guess = (
            f"script={first}"
            if first.endswith(".py")
            else f"config={first}"
            if ".y" in first
            else nearest(first, TOOLS)
        )
        fix = f"Did you mean {guess}?" if guess else f"The tools are {', '.join(TOOLS)}; settings are KEY=VALUE."
        raise refusal(first, "That is neither a tool nor an override.", fix)
    return importlib.import_module("launcher.cli.train").main(arguments)
