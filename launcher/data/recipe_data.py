"""The loaders of a recipe, which always have the same micro-batch size."""

from launcher.data.batches import StepData
from launcher.data.position import Position
from launcher.data.step_loader import StepLoader
from launcher.distributed import accelerator
from launcher.distributed.context import Context
from launcher.errors import TrainingError


class CannotShrink(TrainingError):
    """The job ran out of memory, and its micro-batches have only one example."""


class RecipeData:
    """The training loader with its running iterator, and the loaders of the validation sets by name, or None."""

    def __init__(self, train: StepLoader, validation: dict[str, StepLoader] | None, context: Context) -> None:
        self.train, self.validation, self._context = train, validation, context
        self._steps = iter(train)

    def next_step(self) -> StepData | None:
        return next(self._steps, None)

    def close(self) -> None:
        """Ends the loader's processes now. If the garbage collector did that, it would wait 5 seconds for each."""
        self._steps = iter(())
        self.train.stop_reading()

    def position(self, exact_epoch: bool) -> Position:
        """The position after the last step. With `exact_epoch`, a stream is read on to see whether its epoch ended."""
        if exact_epoch:
            self.train.find_epoch_end()
        return self.train.position

    def set_micro_batch_size(self, size: int | None) -> None:
        """None, which a run that was cut by length has saved, keeps the size."""
        for loader in (self.train, *(self.validation or {}).values()):
            loader.set_micro_batch_size(size or loader.micro_batch_size)
        self._steps = iter(self.train)

    def halve_micro_batches(self) -> StepData:
        """After running out of memory: halves the micro-batch size, and returns the last step split anew."""
        size = self.train.micro_batch_size
        if size == 1:
            raise CannotShrink("Out of memory with micro-batches of one example.")
        if not self.train.is_shared:
            raise TrainingError(
                "Out of memory. Each slot has its own stream, so the micro-batch size cannot change during the run. "
                f"Use micro_batch_size={size // 2}."
            )
        if self._context.rank == 0:
            print(f"Out of memory at micro_batch_size={size}; going on with {(size + 1) // 2}.")
        accelerator.empty_cache(self._context.device)
        self.train.rewind_step()
        self.set_micro_batch_size((size + 1) // 2)
        return next(self._steps)
