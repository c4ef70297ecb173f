"""Drawing the options of one run."""

import random
from dataclasses import dataclass
from pathlib import Path

from launcher import Refusal, testing

_ALWAYS = (
    f"recipe={Path(__file__).with_name('recipe.py')}:Classifier",
    *("global_batch_size=24", "micro_batch_size=4", "validate.every=50", "checkpoint.every=5", "report=false"),
    *("timeout=3", "max_restarts=100"),
)
# One entry of each row is drawn.
_CHOICES = (
    (
        "amp.level=O0",
        "amp.level=O1 amp.growth_interval=20",
        "amp.level=O2 amp.growth_interval=20",
        "amp.level=O3 amp.dtype=bf16",
    ),
    ("aggregation_frequency=1", "aggregation_frequency=2"),
    ("exchange=auto", "exchange=ddp", "exchange=buffers"),
    ("shard_optimizer=false", "shard_optimizer=true"),
    ("ema.decay=null", "ema.decay=0.9"),
    ("+recipe.data=indexed", "+recipe.data=stream", "+recipe.data=stateful_stream"),
    ("+recipe.optimizers=1", "+recipe.optimizers=2"),
    ("optimizer=adamw", "optimizer=sgd optimizer.lr=0.01 optimizer.momentum=0.9"),
    ("loader.workers=0", "loader.workers=1"),
    ("reproducible=false", "reproducible=true"),
    ("device=cpu", "device=simulated"),
)


@dataclass(frozen=True)
class Options:
    """What stays the same through one run and its faults."""

    drawn: tuple[str, ...]
    first_slots: int

    @property
    def changes_slots(self) -> bool:
        """Only a reproducible run promises the same bits on another slot count."""
        return "reproducible=true" in self.drawn

    def overrides(self, slots: int) -> list[str]:
        return [*_ALWAYS, *self.drawn, f"slots={slots}"]

    def slots_to_resume_on(self, dice: random.Random) -> int:
        return dice.randint(1, 4) if self.changes_slots else self.first_slots


def draw_options(dice: random.Random, simulated: bool) -> Options:
    """Draws again until no rule refuses the combination."""
    while True:
        options = Options(tuple(word for row in _CHOICES for word in dice.choice(row).split()), dice.randint(2, 3))
        try:
            testing.load_config(*options.overrides(options.first_slots))
        except Refusal as error:
            if not all(problem.rule for problem in error.problems):
                raise
            continue
        if simulated or "device=simulated" not in options.drawn:
            return options
