"""Keeping a model's buffers, such as BatchNorm's statistics, equal on all ranks and unchanged by a skipped step."""

import torch
import torch.distributed as dist

from launcher.distributed.context import Context


class BufferSync:
    """Gives all ranks the buffers of rank 0 after each step, as DDP does.

    If `ordered`, the result does not depend on the number of ranks. Each micro-batch then starts from the values that
    the step started with. The step adds the mean of the micro-batches' changes, summed in the order of the data.
    """

    def __init__(self, model: torch.nn.Module, context: Context, ordered: bool) -> None:
        saved = model.state_dict(keep_vars=True)
        # Buffers are looked up by module and name, because a forward pass may replace one with a new tensor.
        self._locations = [
            (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in saved
        ]
        self._context, self._ordered = context, ordered
        self._start: list[torch.Tensor] = []
        self._changes: list[torch.Tensor] = []

    def _current(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._locations]

    def begin(self) -> None:
        """Remembers the current values, for `restore`."""
        self._start = [buffer.detach().clone() for buffer in self._current()]
        self._changes = []

    def after_micro_step(self, ran: bool) -> None:
        if self._ordered and self._locations:
            now, start = _flatten(self._current()), _flatten(self._start)
            # -inf minus -inf is NaN, so an unchanged attention mask needs the comparison.
            change = torch.where(now == start, 0.0, now - start)
            self._changes.append(torch.cat([change, change.new_tensor([ran])]))
            self.restore()

    def restore(self) -> None:
        self._write(self._start)

    def commit(self) -> None:
        """Ends a step that was applied, by making the buffers equal on all ranks."""
        if self._ordered and self._locations:
            self._write(self._mean_change())
        elif self._context.size > 1 and self._locations:
            now = self._current()
            raw = [buffer.detach().reshape(-1).view(torch.uint8) for buffer in now]
            packed = torch.cat(raw)
            with self._context.collective:
                dist.broadcast(packed, 0)
            if self._context.rank:
                pieces = packed.split([len(piece) for piece in raw])
                self._write([piece.clone().view(b.dtype).view(b.shape) for piece, b in zip(pieces, now, strict=True)])

    def _mean_change(self) -> list[torch.Tensor]:
        rows = [torch.stack(self._changes)]
        if self._context.size > 1:
            mine, rows = rows[0], [torch.empty_like(rows[0]) for _ in range(self._context.size)]
            with self._context.collective:
                dist.all_gather(rows, mine)
        total = torch.zeros_like(self._changes[0])
        for change in torch.stack(rows, dim=1).flatten(0, 1):
            total += change
        means = (total[:-1] / total[-1]).split([_flatten([start]).numel() for start in self._start])
        moved = []
        for start, mean in zip(self._start, means, strict=True):
            change = torch.view_as_complex(mean.view(-1, 2).clone()) if start.is_complex() else mean
            change = change if start.is_floating_point() or start.is_complex() else change.round().long()
            moved.append((start + change.view(start.shape)).to(start.dtype))
        return moved

    @torch.no_grad()
    def _write(self, values: list[torch.Tensor]) -> None:
        for (module, name), buffer, value in zip(self._locations, self._current(), values, strict=True):
            if buffer.shape == value.shape and buffer.dtype == value.dtype and not buffer.requires_grad:
                buffer.copy_(value)
            else:
                setattr(module, name, value.clone())


def _flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in real])
