"""What a compared job sends to the comparer after a step."""

import json
import struct
from dataclasses import asdict, dataclass, field, replace

import torch
from safetensors.torch import load, save

GRADIENT, OUTPUT = "grad:", "output:"


@dataclass(frozen=True)
class Snapshot:
    """A job's state after one step. Saved baselines store the field names, so they must not change.

    `tensors` has the `state_dict` under its own names, and gradients and outputs under a prefix.
    `skipped` says that the step was not applied. `retaken` has the loss scales at which the step overflowed and was
    then tried again. `unequal_draws` has the sources of random numbers that could not be made the same in all jobs.
    """

    step: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    examples: int = 0
    skipped: bool = False
    loss_scale: float = 1.0
    retaken: list[float] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    unequal_draws: list[str] = field(default_factory=list)

    def state(self) -> dict[str, torch.Tensor]:
        return {key: value for key, value in self.tensors.items() if not key.startswith((GRADIENT, OUTPUT))}

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        copies = {
            key: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for key, t in self.tensors.items()
        }
        facts = asdict(replace(self, tensors={})) | {"tensors": list(copies)}
        return save(copies, {"facts": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Snapshot":
        tensors = load(data)
        facts = json.loads(json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])["__metadata__"]["facts"])
        return cls(**facts | {"tensors": {key: tensors[key] for key in facts["tensors"]}})
