"""A model's state at full precision: fp32 masters, loading, and the check that all ranks hold the same."""

import hashlib
import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file

from launcher.checkpoint.serialization import Tensors
from launcher.distributed.context import Context
from launcher.errors import TrainingError, refusal
from launcher.precision.casting import LOW_DTYPES
from launcher.precision.levels import Precision
from launcher.runs.folder import MODEL


class Weights:
    """Applies the precision to the model, and at O2 keeps what the weights were before they were rounded."""

    def __init__(
        self, model: torch.nn.Module, precision: Precision, trained: Collection[int], context: Context
    ) -> None:
        self._model, self._context = model, context
        for parameter in model.parameters():
            # Flat buffers and shards address a parameter's memory as one unbroken stretch.
            if not parameter.is_sparse and torch.empty_like(parameter, device="meta").stride() != parameter.stride():
                parameter.data = parameter.data.contiguous()
        self._align_ranks()
        before = {id(parameter): parameter.data for parameter in model.parameters()}
        precision.apply(model)
        low = [p for p in model.parameters() if p.dtype in LOW_DTYPES] if precision.amp.level == "O2" else []
        self.masters = {id(p): before[id(p)].to(torch.float32, copy=True) for p in low if id(p) in trained}
        # Frozen weights need no master to train, only to reach the disk unrounded.
        self._frozen = {id(p): before[id(p)].cpu().float() for p in low if id(p) not in trained}

    def state(self, instead: dict[int, torch.Tensor] | None = None) -> tuple[Tensors, dict[str, Any]]:
        """The `state_dict` with floats in fp32 or better, and apart from it whatever in it is no plain tensor.

        `instead` has other values for some parameters, by their `id`. The tensors are not copies.
        """
        tensors, others = {}, {}
        for name, value in self._model.state_dict(keep_vars=True).items():
            if not isinstance(value, torch.Tensor) or value.is_sparse or value.dtype is torch.complex128:
                others[name] = value
                continue
            key, value = id(value), value.detach()
            if key in self._frozen and torch.equal(self._frozen[key].to(value.dtype), value.cpu()):
                value = self._frozen[key]
            value = (instead or {}).get(key, self.masters.get(key, value))
            tensors[name] = value.float() if value.dtype in LOW_DTYPES else value
        return tensors, others

    @torch.no_grad()
    def load(self, state: dict[str, Any], source: Path) -> None:
        load_into(self._model, state, source)
        for name, value in self._model.state_dict(keep_vars=True).items():
            for kept in (self.masters, self._frozen):
                if id(value) in kept:
                    kept[id(value)].copy_(state[name])

    @torch.no_grad()
    def widen(self, state: Tensors) -> None:
        """Leaves the model holding `state` in its dtypes. It cannot train after this."""
        for name, value in self._model.state_dict(keep_vars=True).items():
            if name in state:
                value.data = state[name].to(value.device)

    def compare_ranks(self, tensors: Tensors, step: int) -> None:
        if self._context.size == 1:
            return
        first, *others = self._context.gather(_fingerprints(tensors))
        for rank, prints in enumerate(others, 1):
            if names := [name for name in first if prints.get(name) != first[name]]:
                shown = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
                raise TrainingError(
                    f"The replicas differ at step {step}: rank {rank} and rank 0 have other checksums for {shown}.\n"
                    "  Look for code that changes weights in place during a forward pass; else suspect the hardware."
                )

    @torch.no_grad()
    def _align_ranks(self) -> None:
        """Gives all ranks rank 0's weights. Seeded alike, they seldom need the copy."""
        if self._context.size == 1:
            return
        tensors = {name: value for name, value in self._model.state_dict().items() if isinstance(value, torch.Tensor)}
        tensors = {name: value for name, value in tensors.items() if not value.is_sparse}
        shapes = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
        reports = self._context.gather((shapes, _fingerprints(tensors)))
        if any(theirs != shapes for theirs, _ in reports):
            raise TrainingError("The ranks built different models: the names or shapes of their weights differ.")
        for name, tensor in tensors.items():
            if len({prints[name] for _, prints in reports}) > 1:
                packed = tensor.contiguous()
                with self._context.collective:
                    dist.broadcast(packed.view(-1).view(torch.uint8), 0)
                tensor.copy_(packed)


def _fingerprints(tensors: Tensors) -> dict[str, bytes]:
    """Digests of wrapping integer sums over each 4 KiB, which are taken on the device at the speed of its memory."""
    prints = {}
    for name, tensor in tensors.items():
        raw = tensor.reshape(-1).contiguous().view(torch.uint8)
        whole = len(raw) - len(raw) % 4096
        rows = raw[:whole] if raw.storage_offset() % 4 == 0 else raw[:whole].clone()
        sums = rows.view(torch.int32).view(-1, 1024).sum(1, dtype=torch.int32) if whole else raw[:0]
        prints[name] = hashlib.sha256(sums.cpu().numpy().tobytes() + raw[whole:].cpu().numpy().tobytes()).digest()[:8]
    return prints


def load_into(model: torch.nn.Module, state: dict[str, Any], source: Path) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        why = " ".join(str(error).partition("\n")[2].split())[:600]
        fix = "Build the model as it was when they were saved."
        raise refusal(f"the weights in {source} do not fit the model", why, fix) from None


def read_weights(path: Path) -> dict[str, Any]:
    """The weights in a run's or checkpoint's folder, a safetensors file, or a `state_dict` from `torch.save`."""
    file = path / MODEL if path.is_dir() else path
    try:
        with file.open("rb") as opened:
            zipped = opened.read(4) == b"PK\x03\x04"
        state = torch.load(file, "cpu", weights_only=True) if zipped else load_file(file)
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        why = f"{file}: {getattr(error, 'strerror', None) or 'it is damaged, or holds more than weights'}."
        fix = "Give a finished run, a checkpoint, a safetensors file or a saved state_dict."
        raise refusal(f"init_from={path}", why, fix) from None
    if not isinstance(state, dict):
        raise refusal(f"init_from={path}", f"It holds a {type(state).__name__}.", "Save the model's state_dict().")
    return state
