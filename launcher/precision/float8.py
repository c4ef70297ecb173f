"""`amp.fp8`: the matrix products of linear layers in float8, through torchao.

torchao's own conversion replaces the modules, which loses their hooks, their mode and what a subclass has added. Here
the modules stay as they are, and only the casts and the kernels of their products are torchao's.
"""

import logging
from collections.abc import Callable, Collection
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from launcher.distributed import accelerator
from launcher.errors import Problem, TrainingError, first_names, refusal

# Takes the input, the weight as (inputs, outputs), and the bias.
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

# CUDA's float8 kernels need sizes that are multiples of this. A CPU does not, but must convert the same layers.
_ALIGNMENT = 16
# By their module. GPT-2 and its relatives in Transformers call their linear layers Conv1D.
_LINEAR_CLASSES = {"torch.nn.modules.linear": "Linear", "transformers.pytorch_utils": "Conv1D"}
_NO_SECOND_DERIVATIVE = (
    "A gradient with create_graph=True, as in a gradient penalty, cannot go through a float8 layer.\n"
    "  Name those layers in amp.keep_bf16."
)


def float8_problems(device: torch.device) -> list[Problem]:
    problems = []
    if find_spec("torchao") is None:
        problems.append(Problem("amp.fp8=true", "It needs torchao, which is missing.", "Run: pip install torchao"))
    if accelerator.is_gpu(device) and not accelerator.gpu_formats(device)["fp8"]:
        why = "This GPU has no float8 instructions. NVIDIA's have them from compute capability 8.9 on."
        problems.append(Problem(f"amp.fp8=true on {accelerator.gpu_name(device)}", why, "Use amp=bf16 amp.fp8=false."))
    return problems


@cache
def float8_product() -> Product:
    """Each operand gets one scale, from its largest value in this call. So there is no state to save."""
    # torchao logs "Failed to load" for each of its own kernels that does not fit this machine. None is used here.
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
        from torchao.float8.float8_training_tensor import GemmInputRole as Role
    finally:
        logging.disable(disabled)

    # The weight's gradient sums over the rows of the input, whose number need not be aligned.
    config = Float8LinearConfig(pad_inner_dim=True)
    example = convert_to_float8_training(nn.Linear(_ALIGNMENT, _ALIGNMENT, device="meta"), config=config)
    kernels = example.linear_mm_config
    dtypes = {
        Role.INPUT: config.cast_config_input.target_dtype,
        Role.WEIGHT: config.cast_config_weight.target_dtype,
        Role.GRAD_OUTPUT: config.cast_config_grad_output.target_dtype,
    }

    def rounded(tensor: torch.Tensor, role: Role) -> torch.Tensor:
        return hp_tensor_to_float8_dynamic(tensor, dtypes[role], kernels, gemm_input_role=role)

    @torch.compiler.allow_in_graph
    class Matmul(torch.autograd.Function):
        """It has the bits of torchao's own function, which also computes the gradients that nothing needs."""

        @staticmethod
        def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            of_rows, of_weight = ctx.needs_input_grad
            ctx.save_for_backward(rows if of_weight else None, weight if of_rows else None)
            result = torch.mm(rounded(rows, Role.INPUT).reshape(-1, rows.shape[-1]), rounded(weight, Role.WEIGHT))
            return result.reshape(*rows.shape[:-1], result.shape[-1])

        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
            if torch.is_grad_enabled():
                raise TrainingError(_NO_SECOND_DERIVATIVE)
            rows, weight = ctx.saved_tensors
            flat = rounded(gradient.reshape(-1, gradient.shape[-1]), Role.GRAD_OUTPUT)
            of_rows = of_weight = None
            if weight is not None:
                of_rows = torch.mm(flat, rounded(weight, Role.WEIGHT).t()).reshape(*gradient.shape[:-1], len(weight))
            if rows is not None:
                of_weight = torch.mm(flat.t(), rounded(rows.reshape(-1, rows.shape[-1]), Role.INPUT)).t()
            return of_rows, of_weight

    def product(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # The op lists must not cast the steps of torchao's own casts.
        with torch.autocast(rows.device.type, enabled=False):
            result = Matmul.apply(rows.to(torch.bfloat16), weight)
            # A custom function's result is a view, which the model could not change in place.
            return result.clone() if bias is None else result + bias.to(result.dtype)

    return product


def weight_by_inputs(layer: nn.Module) -> torch.Tensor:
    """The layer's weight, with one row per input."""
    weight: torch.Tensor = layer.weight  # type: ignore[assignment]
    return weight.t() if isinstance(layer, nn.Linear) else weight


def choose_layers(model: nn.Module, kept: Collection[nn.Module]) -> tuple[set[nn.Module], str]:
    """The layers that run in float8, and a note that says which of the others do not, and why."""
    layers = {module: name or "the model" for name, module in model.named_modules() if _is_linear(module)}
    reasons = {layer: "kept by the config" if layer in kept else _obstacle(layer) for layer in layers}
    chosen = {layer for layer, reason in reasons.items() if not reason}
    lines = []
    for reason in filter(None, dict.fromkeys(reasons.values())):
        names = [name for layer, name in layers.items() if reasons[layer] == reason]
        lines.append(f"Not in float8: {first_names(names, 3)} ({reason}).")
    if not chosen:
        why = " ".join(["The model has no linear layer that can run in float8.", *lines])
        raise refusal("amp.fp8=true", why, "Use amp=bf16 amp.fp8=false.")
    return chosen, "\n  ".join([f"{len(chosen)} of {len(layers)} linear layers run in float8.", *lines])


def _is_linear(module: nn.Module) -> bool:
    return any(_LINEAR_CLASSES.get(kind.__module__) == kind.__name__ for kind in type(module).__mro__)


def _obstacle(layer: nn.Module) -> str:
    forward = vars(layer).get("forward")
    # Another precision's wrapper, or activation checkpointing, does not change what the layer computes.
    while hasattr(forward, "replaced"):
        forward = forward.replaced  # type: ignore[union-attr]
    if forward is not None or type(layer).forward.__module__ not in _LINEAR_CLASSES:
        return "it has a forward() of its own"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "MultiheadAttention does not call it"
    sizes = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else weight_by_inputs(layer).shape
    if any(size == 0 or size % _ALIGNMENT for size in sizes):
        return f"a size is not a multiple of {_ALIGNMENT}"
    if any(p.dtype is torch.float64 or p.is_complex() for p in layer.parameters()):
        return "fp64 and complex weights are never cast"
    return ""
