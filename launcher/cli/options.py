"""The part of a command line that describes a job: Hydra's flags, the overrides, and what follows `--`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from launcher.config.cluster import read_cluster
from launcher.errors import refusal
from launcher.redaction import remember_secrets_in

if TYPE_CHECKING:  # The composer imports Hydra, which a tool such as `status` should not wait for.
    from launcher.config.compose.composer import Composed, Request


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are refusals, and which can also parse a job's overrides."""

    def __init__(self, tool: str, description: str, add_help: bool = True) -> None:
        name = f"python -m launcher {tool}".strip()
        super().__init__(name, description=description, add_help=add_help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        fix = f"Settings are KEY=VALUE, a script's own arguments follow --, and `{self.prog} --help` lists the flags."
        raise refusal("the command line", f"{message[0].upper()}{message[1:]}.", fix)

    def parse_job(self, arguments: list[str]) -> tuple[argparse.Namespace, Request]:
        from launcher.config.compose.composer import Request

        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        self.add_argument(
            "--config-dir", "-cd", "--config-path", "-cp", action="append", default=[], type=Path, metavar="DIR",
            help="a folder of your own configs and groups",
        )  # fmt: skip
        self.add_argument("--config-name", "-cn", metavar="NAME", help="your config in that folder")
        remember_secrets_in(arguments)
        cut = arguments.index("--") if "--" in arguments else len(arguments)
        flags = self.parse_intermixed_args(arguments[:cut])
        cluster = read_cluster(os.environ)
        return flags, Request(flags.overrides, flags.config_dir, flags.config_name, arguments[cut + 1 :], (), cluster)


def compose_and_print_notes(request: Request) -> Composed:
    from launcher.config.compose.composer import compose

    composed = compose(request)
    for note in composed.notes if not request.cluster.rank else ():
        print(note, file=sys.stderr)
    return composed
