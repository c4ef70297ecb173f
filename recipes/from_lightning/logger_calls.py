"""The methods of `self.logger`, and of its `experiment`, which stands for TensorBoard's writer."""

from collections.abc import Mapping
from typing import Any

import torch

from launcher.api.progress import current_progress


def _log(name: str, value: Any) -> None:
    current_progress().log(name, value)


def _log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
    for name, value in metrics.items():
        _log(name, value)


def _log_hyperparams(params: Any, metrics: Any = None, step: int | None = None) -> None:
    _log("hparams", str(params))


def _add_scalars(main_tag: str, tag_scalar_dict: Mapping[str, Any], *_: Any, **__: Any) -> None:
    _log_metrics({f"{main_tag}/{name}": value for name, value in tag_scalar_dict.items()})


OF_LOGGER = {"log_metrics": _log_metrics, "log_hyperparams": _log_hyperparams}
# The parameters have TensorBoard's names.
OF_EXPERIMENT = {
    "add_scalar": lambda tag, scalar_value, *_, **__: _log(tag, scalar_value),
    "add_scalars": _add_scalars,
    "add_text": lambda tag, text_string, *_, **__: _log(tag, text_string),
    "add_histogram": lambda tag, values, *_, **__: _log(tag, torch.as_tensor(values).flatten()),
    **dict.fromkeys(("add_image", "add_images"), lambda tag, img_tensor, *_, **__: _log(tag, img_tensor)),
}
