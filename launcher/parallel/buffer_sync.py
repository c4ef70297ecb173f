"""A model's buffers, such as BatchNorm's statistics: equal on all ranks, and untouched by a skipped step."""

import torch
import torch.distributed as dist

from launcher.distributed.context import Context


class BufferSync:
    """After a step all ranks hold rank 0's buffers, as under DDP.

    If `ordered`, each micro-batch starts from the step's own starting values, and the step moves them by the mean of
    the micro-batches' changes, added in the order of the data. That does not depend on the number of ranks.
    """

    def __init__(self, model: torch.nn.Module, context: Context, ordered: bool) -> None:
        saved = model.state_dict(keep_vars=True)
        # By owner and name, since a forward pass may replace a buffer as well as change it.
        self._places = [
            (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if f"{prefix}.{name}".lstrip(".") in saved
        ]
        self._context, self._ordered = context, ordered
        self._start: list[torch.Tensor] = []
        self._changes: list[torch.Tensor] = []

    def _now(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def begin(self) -> None:
        self._start = [buffer.detach().clone() for buffer in self._now()]
        self._changes = []

    def after_turn(self, ran: bool) -> None:
        if self._ordered and self._places:
            now, start = _join(self._now()), _join(self._start)
            # A mask of -inf has not changed, though its difference is NaN.
            change = torch.where(now == start, 0.0, now - start)
            self._changes.append(torch.cat([change, change.new_tensor([ran])]))
            self.restore()

    def restore(self) -> None:
        self._write(self._start)

    def commit(self) -> None:
        if self._ordered and self._places:
            self._write(self._mean_change())
        elif self._context.size > 1 and self._places:
            now = self._now()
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
        means = (total[:-1] / total[-1]).split([_join([start]).numel() for start in self._start])
        moved = []
        for start, mean in zip(self._start, means, strict=True):
            change = torch.view_as_complex(mean.view(-1, 2).clone()) if start.is_complex() else mean
            change = change if start.is_floating_point() or start.is_complex() else change.round().long()
            moved.append((start + change.view(start.shape)).to(start.dtype))
        return moved

    @torch.no_grad()
    def _write(self, values: list[torch.Tensor]) -> None:
        for (module, name), buffer, value in zip(self._places, self._now(), values, strict=True):
            if buffer.shape == value.shape and buffer.dtype == value.dtype and not buffer.requires_grad:
                buffer.copy_(value)
            else:
                setattr(module, name, value.clone())


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in real])
