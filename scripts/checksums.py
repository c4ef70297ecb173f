"""Prints the checksum of the final weights of a dozen varied jobs, to show that a refactoring changes no result.

The bits depend on the CPU and on torch's version, so compare two commits on one machine:

    python scripts/checksums.py > before.txt    # at the old commit
    python scripts/checksums.py | diff before.txt -
"""

import hashlib
import os
import tempfile
from contextlib import redirect_stdout

import launcher

_MNIST = "recipe.n_filters1=4 recipe.n_filters2=8 max_length.steps=12"
_GPT = "recipe=gpt global_batch_size=8 recipe.dropout=0.1 max_length.steps=12"
JOBS = (
    f"{_MNIST} slots=1",
    f"{_MNIST} slots=3 amp.level=O1 aggregation_frequency=2 validate.every=4",
    f"{_MNIST} slots=2 amp.level=O2 ema.decay=0.9 clip_norm=0.5",
    f"{_MNIST} slots=2 amp.level=O3 amp.dtype=bf16 optimizer=sgd",
    f"{_MNIST} slots=2 exchange=ddp bucket_mb=0.1 loader.workers=1 scheduler=cosine",
    f"{_MNIST} slots=3 reproducible=true micro_batch_size=8 amp.level=O1",
    f"{_MNIST} slots=2 gradient_compression=bf16 amp=bf16",
    f"{_MNIST} slots=2 amp.level=O1 amp.init_scale=16777216 checkpoint.every=5",
    f"{_GPT} slots=2 amp.level=O1 micro_batch_size=3",
    f"{_GPT} slots=3 shard_optimizer=true exchange=ddp aggregation_frequency=2 average_aggregated_gradients=false",
    f"{_GPT} slots=2 amp.precision_mode=force_fp16 micro_batch_size=auto",
    "recipe=gan recipe.width=32 global_batch_size=16 max_length.steps=12 slots=2 amp.level=O1 ema.decay=0.5",
)


def main() -> None:
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                result = launcher.train(*job.split(), device="cpu", run_dir=folder, report=False)
            metrics = hashlib.sha256((result.run_dir / "metrics.jsonl").read_bytes()).hexdigest()
        print(f"weights {result.summary['checksum'][:16]}  metrics {metrics[:16]}  {job}", flush=True)


if __name__ == "__main__":
    main()
