"""`python -m launcher check`: runs all the checks that come before a job's model is built, and does not train."""

from launcher.cli.options import Parser, compose_and_print_notes
from launcher.launch.forkserver.client import shared_servers
from launcher.launch.job import check_on_machine
from launcher.launch.plan import Plan
from launcher.reporting.terminal import describe_job
from launcher.storage.start import check_folder_and_store


def main(arguments: list[str]) -> int:
    parser = Parser("check", "Checks a job, or with -m every job of a sweep, without running it.")
    parser.add_argument("--multirun", "-m", action="store_true", help="check a sweep")
    flags, request = parser.parse_job(arguments)
    if flags.multirun or (composed := compose_and_print_notes(request)).multirun:
        from launcher.sweep.sweep import run_sweep

        return run_sweep(request, check_only=True)
    composed.callbacks()
    config = check_folder_and_store(composed.config, print)
    with shared_servers() as servers:
        plan = check_on_machine(Plan(config), servers)
    print(f"This can run: {describe_job(plan.config, hardware=plan.hardware)}")
    return 0
