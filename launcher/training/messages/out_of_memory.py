"""What to change when a job runs out of memory and its micro-batches cannot get smaller.

The bytes that a slot holds per trained parameter, where S is the optimizer's state (8 for Adam, 0 for plain SGD):

              weights   gradients   optimizer
    O0, O1       4          4           S        O1 also keeps a 16-bit copy of each weight during a pass
    O2         2 + 4      2 + 4         S        so O2 is never the advice
    O3           2          2         S / 2

An EMA adds one more copy of the weights. Summing over several slots adds a copy of the gradients, and
`reproducible=true` adds at least one more. Sharding divides S by the number of slots.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from launcher.config.rules import check_rules
from launcher.config.schema import Config
from launcher.data.recipe_data import CannotShrink, RecipeData
from launcher.distributed import accelerator
from launcher.errors import TrainingError
from launcher.training.engine import Engine


@contextmanager
def explaining_out_of_memory(config: Config, engine: Engine, data: RecipeData) -> Iterator[None]:
    """Replaces an out-of-memory error with advice, where `micro_batch_size=auto` cannot help."""
    try:
        yield
    except CannotShrink as error:
        raise TrainingError(_with_advice(str(error), config, engine)) from None
    except torch.OutOfMemoryError as error:
        # With `auto`, the error gets here only from outside the training passes: an update, or a validation.
        size = data.train.micro_batch_size
        if size > 1 and not engine.settings.shrink_on_out_of_memory:
            raise
        what = f"Out of memory on rank {engine.context.rank} at micro_batch_size={size}: {error}"
        smaller = [f"micro_batch_size={size // 2}, if this happened in a validation."] if size > 1 else []
        raise TrainingError(_with_advice(what, config, engine, *smaller)) from None


def _with_advice(what: str, config: Config, engine: Engine, *first: str) -> str:
    advice = [*first, *_advice(config, engine), "A smaller model, or one with more of its layers frozen."]
    return "\n    ".join([f"{what}\n  Each of these needs less memory per slot:", *advice])


def _advice(config: Config, engine: Engine) -> Iterator[str]:
    """Only settings that are not on yet, and that shrink something which this job holds now."""
    level, slots, device = config.amp.level, engine.context.size, engine.context.device
    optimizers = [phase.optimizer.parallel for phase in engine.phases.values()]
    trained = sum(weight.nbytes for each in optimizers for weight in each.weights)
    # An optimizer has no state before its first update. If the memory ran out before that, the state is not the cause.
    state = sum(each.state_bytes() for each in optimizers)
    if state and slots > 1 and all(each.can_shard and not each.is_sharded for each in optimizers):
        yield f"shard_optimizer=true, which saves {_size(state * (1 - 1 / slots))} of optimizer state."
    elif state and all(each.can_shard for each in optimizers):
        setting = "" if any(each.is_sharded for each in optimizers) else " with shard_optimizer=true"
        yield f"More slots{setting}, which divide {_size(state)} of optimizer state among them."
    if config.reproducible:
        yield f"reproducible=false, which saves at least {_size(trained)} of gradient copies."
    ema = trained if config.ema.decay is not None else 0
    if ema:
        yield f"ema.decay=null, which saves {_size(ema)}."
    if state:
        yield f"An optimizer with less state. This one holds {_size(state)}, and SGD without momentum holds none."

    weights = sum(parameter.nbytes for parameter in engine.model.parameters())
    held = weights + (trained if level == "O2" else 0) + trained * (2 if slots > 1 else 1) + state + ema
    # What is left for activations. They did not fit, so they are larger. On a CPU the limit is not known.
    room = accelerator.gpu_memory(device) - held if accelerator.is_gpu(device) else None
    if room is None or room > 0:
        yield "Activation checkpointing (torch.utils.checkpoint) or smaller examples, which keep fewer activations."
    # O1 halves the activations, and adds half of the weights.
    if level == "O0" and room is not None and room > weights:
        yield "amp.level=O1, which keeps most activations in 16 bits."
    as_o3 = replace(config, amp=replace(config.amp, enabled=True, level="O3"))
    if level != "O3" and not check_rules(as_o3):
        yield "amp.level=O3, which keeps the weights and the optimizer's state in 16 bits. Small updates are then lost."


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"
