"""`python -m launcher evaluate` and `python -m launcher predict`."""

import json

from launcher.cli.options import Parser
from launcher.inference.commands import TrainedRun


def evaluate(arguments: list[str]) -> int:
    parser = Parser("evaluate", "Scores a run's weights on one split, and prints the metrics as JSON.")
    parser.add_argument("--out", "-o", metavar="FILE", help="also write them to this file")
    print(json.dumps(_parse(parser, arguments).evaluate(), indent=2))
    return 0


def predict(arguments: list[str]) -> int:
    parser = Parser("predict", "Writes what the recipe's predict() gives for one split, as one JSON line per example.")
    parser.add_argument("--out", "-o", metavar="FILE", required=True, help="the JSON Lines file to write")
    _parse(parser, arguments).predict()
    return 0


def _parse(parser: Parser, arguments: list[str]) -> TrainedRun:
    parser.add_argument("run", metavar="RUN", help="a run's folder, which is not changed")
    parser.add_argument("--split", default="validation", help="what dataset() is asked for; default: validation")
    parser.add_argument("--weights", choices=("best", "last"), default="best", help="default: best")
    flags, request = parser.parse_job(arguments)
    return TrainedRun(flags.run, flags.split, flags.weights, flags.out, request)
