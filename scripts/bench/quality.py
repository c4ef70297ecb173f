"""What precision does to accuracy, and the errors behind the comparer's tolerances."""

import argparse
import tempfile
from collections.abc import Iterator

from launcher.compare import ModelComparer
from launcher.compare.tolerance import WHOLE
from launcher.config.amp import MODES
from scripts.bench.costs import quiet_train
from scripts.bench.measure import print_table


def accuracy(flags: argparse.Namespace) -> None:
    """MNIST's validation accuracy on 2 slots at each level and mode"""
    levels = [f"amp.level={level} amp.dtype={dtype}" for level in ("O1", "O2", "O3") for dtype in ("fp16", "bf16")]

    def row(setting: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            summary = quiet_train(*setting.split(), slots=2, device=flags.device, run_dir=folder).summary
        return [f"`{setting}`", summary["dtype"], f"{100 * summary['validation']['accuracy']:.1f}", summary["skipped"]]

    settings = ["amp.level=O0", *levels, *(f"amp.precision_mode={mode}" for mode in MODES)]
    print_table(["setting", "dtype", "accuracy, %", "skipped"], map(row, settings))


def tolerances(flags: argparse.Namespace) -> None:
    """the comparer's largest error against fp32 on one slot, over 20 steps and --seeds seeds"""
    variants = ["slots=2", "slots=2 amp.level=O1", "slots=2 amp=bf16", "slots=2 amp.fp8=true"]

    def rows() -> Iterator[list[object]]:
        for recipe in flags.recipes or ["mnist", "gpt"]:
            seen: dict[str, list[tuple[str, float]]] = {variant: [] for variant in variants}
            for seed in range(flags.seeds):
                job = f"recipe={recipe} seed={seed} max_length.steps=20 device={flags.device}"
                comparer = ModelComparer({"fp32": job} | {variant: f"{job} {variant}" for variant in variants})
                comparer.compare()
                for variant, errors in comparer.largest_errors.items():
                    seen[variant] += errors.items()
            for variant, found in seen.items():
                whole = max(error for key, error in found if key.endswith(WHOLE))
                yield [recipe, f"`{variant}`", f"{whole:.2g}", f"{max(error for _, error in found):.2g}"]

    print_table(["recipe", "variant", "whole model", "one tensor"], rows())
