"""The layers that PEFT puts around a model's own. PEFT is imported only by the user's code."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from launcher.errors import refusal

_WRAPPER = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def _layers(model: nn.Module) -> dict[str, Any]:
    library = sys.modules.get("peft.tuners.tuners_utils")
    return {name: each for name, each in model.named_modules() if library and isinstance(each, library.BaseTunerLayer)}


def names_without_adapters(model: nn.Module) -> dict[str, str]:
    """For each name of the `state_dict` that is no adapter's, the name that it had before PEFT."""
    layers = _layers(model)
    added = tuple(f"{name}.{part}." for name, layer in layers.items() for part in layer.adapter_layer_names)
    return {
        name: _WRAPPER.sub("", name) if layers else name
        for name in model.state_dict(keep_vars=True)
        if not f"{name}.".startswith(added)
    }


def adapter_initializers(model: nn.Module) -> Iterator[tuple[str, Callable[[], None]]]:
    """What gives each LoRA layer its first values, with the layer's name. A new adapter changes no output."""
    configs: Any = next((each.peft_config for each in model.modules() if hasattr(each, "peft_config")), {})
    for name, layer in _layers(model).items():
        for adapter, config in configs.items():
            if hasattr(layer, "reset_lora_parameters") and config.init_lora_weights in (True, "gaussian"):
                yield name, partial(layer.reset_lora_parameters, adapter, config.init_lora_weights)


def require_plain_lora(model: nn.Module, source: Path) -> None:
    """Other adapters may have taken their first values from the weights that `source` is about to replace."""
    for config in getattr(model, "peft_config", {}).values() if _layers(model) else ():
        if (
            config.peft_type != "LORA"
            or config.init_lora_weights not in (True, False, "gaussian")
            or config.use_dora
            or getattr(config, "trainable_token_indices", None)
        ):
            why = "They lack the adapter, and only a plain LoRA adapter can be made before the weights are loaded."
            fix = "Load them with from_pretrained in build_model, before you add the adapter."
            raise refusal(f"the weights in {source} do not fit the model", why, fix)
