"""`python -m launcher report`."""

from pathlib import Path

from launcher.cli.options import Parser
from launcher.reporting.page import write_report
from launcher.runs.folder import REPORT
from launcher.runs.output import check_page


def main(arguments: list[str]) -> int:
    parser = Parser("report", "Writes one HTML page for runs or sweeps, also if they are still running or have failed.")
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="a run, a sweep, or a folder with runs below it"
    )
    parser.add_argument("--out", "-o", type=Path, help=f"default: {REPORT} in the one folder, or else here")
    flags = parser.parse_intermixed_args(arguments)
    out = flags.out or (flags.folders[0] if len(flags.folders) == 1 else Path()) / REPORT
    check_page(out, "--out")
    write_report(flags.folders, out)
    print(out.absolute())
    return 0
