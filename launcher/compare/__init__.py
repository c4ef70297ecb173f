"""Checking that jobs which differ in slots, precision or device are the same run."""

from launcher.compare.comparer import ModelComparer, get_default_comparer
from launcher.compare.engines import Evaluator
from launcher.compare.tolerance import Mismatch

__all__ = ["Evaluator", "Mismatch", "ModelComparer", "get_default_comparer"]
