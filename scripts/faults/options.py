"""Drawing the options of one run."""

import random
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from launcher import Refusal, testing

_RECIPE = Path(__file__).with_name("recipe.py")
_ALWAYS = (
    f"recipe={_RECIPE}:Classifier",
    *("global_batch_size=24", "micro_batch_size=4", "validate.every=50", "checkpoint.every=5", "report=false"),
    *("timeout=3", "max_restarts=100"),
)
_KINDS = (
    "device=cpu",
    "device=simulated cuda_graphs=true",
    "device=cpu shard_model=true",
    "device=simulated",
    "device=cpu",
    "device=simulated shard_model=true",
    "device=cpu",
    "device=simulated cuda_graphs=true",
)
# With these, no graph would be replayed.
_EAGER = {"amp.level=O3", "+recipe.noise=true"}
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
    ("shard_optimizer=null", "shard_optimizer=false", "shard_optimizer=true"),
    ("ema.decay=null", "ema.decay=0.9"),
    ("+recipe.data=indexed", "+recipe.data=stream", "+recipe.data=stateful_stream"),
    ("+recipe.optimizers=1", "+recipe.optimizers=2"),
    ("optimizer=adamw", "optimizer=sgd optimizer.lr=0.01 optimizer.momentum=0.9"),
    ("loader.workers=0", "loader.workers=1"),
    ("reproducible=false", "reproducible=true"),
    ("+recipe.norm=batch", "+recipe.norm=batch", "+recipe.norm=layer"),
    ("+recipe.changes=false", *[f"+recipe.changes=true +callbacks.changes._target_={_RECIPE}:Changes"] * 2),
    ("+recipe.noise=false", "+recipe.noise=true"),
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

    @property
    def is_sharded(self) -> bool:
        return "shard_model=true" in self.drawn or "shard_optimizer=true" in self.drawn

    def place_to_raise(self, dice: random.Random) -> str:
        """A replay of a CUDA graph does not call the loss."""
        return dice.choice(["dataset", "before_step", *["loss"] * 2 * ("cuda_graphs=true" not in self.drawn)])

    def overrides(self, slots: int, steps: int) -> list[str]:
        return [*_ALWAYS, *self.drawn, f"slots={slots}", f"max_length.steps={steps}"]

    def steps_to_a_fault(self, dice: random.Random) -> int:
        """Up to four checkpoints after a start, or two with `shard_model`, whose steps take several times as long."""
        return dice.randint(0, 10 if "shard_model=true" in self.drawn else 20)

    def slots_to_resume_on(self, dice: random.Random) -> int:
        return dice.randint(1, 4) if self.changes_slots else self.first_slots


def draw_options(runs: int, dice: random.Random, simulated: bool) -> list[Options]:
    """The options of so many runs. They take the kinds in turns, so that a short round has each of them."""
    kinds = [kind for kind in _KINDS if simulated or "device=simulated" not in kind]
    kinds = [kind for kind in kinds if _is_allowed(Options(tuple(kind.split()), 2))]
    return [_draw(kind, dice) for kind in islice(cycle(kinds), runs)]


def _draw(kind: str, dice: random.Random) -> Options:
    while True:
        options = Options(tuple(" ".join([kind, *map(dice.choice, _CHOICES)]).split()), dice.randint(2, 3))
        stays_eager = "cuda_graphs=true" in options.drawn and not _EAGER.isdisjoint(options.drawn)
        if not stays_eager and _is_allowed(options):
            return options


def _is_allowed(options: Options) -> bool:
    """Whether no rule refuses the combination."""
    try:
        testing.load_config(*options.overrides(options.first_slots, 1))
    except Refusal as error:
        if not all(problem.rule for problem in error.problems):
            raise
        return False
    return True
