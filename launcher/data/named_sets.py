"""Telling one dataset from a dict of datasets by name."""

from numbers import Integral
from typing import Any

from torch.utils.data import Dataset

from launcher.errors import refusal

# The name of a split's only dataset.
UNNAMED = ""


def dataset_name(split: str, set_name: str = UNNAMED) -> str:
    """How messages call a dataset."""
    return f'dataset("{split}")' + (f'["{set_name}"]' if set_name else "")


def datasets_by_name(given: Any, split: str) -> dict[str, Any]:
    """What `dataset(split)` returned, by name. A dataset that is None is left out."""
    if not _is_dict_of_datasets(given):
        return {} if given is None else {UNNAMED: given}
    if split == "train":
        why = f"Training uses one dataset, and this dict has {', '.join(map(str, list(given)[:5]))}."
        fix = "Return one of its datasets, or join them with torch.utils.data.ConcatDataset."
        raise refusal(f"{dataset_name(split)} is a dict", why, fix)
    # The keys of a Hugging Face DatasetDict may be objects, such as Split.TEST.
    sets = {str(name): dataset for name, dataset in given.items() if dataset is not None}
    for name in sets:
        if not name or "/" in name or not name.isprintable():
            why = "The name goes before a slash in its metrics, as in NAME/loss."
            fix = "Use a name of printable characters, without a slash."
            raise refusal(f"{dataset_name(split)} has a set named {name!r}", why, fix)
    return sets


def _is_dict_of_datasets(given: Any) -> bool:
    """A dict that gives an example for an index is itself a dataset."""
    if not isinstance(given, dict) or isinstance(given, Dataset) or not given:
        return False
    if isinstance(next(iter(dict.keys(given))), Integral):
        return False
    if type(given).__getitem__ is dict.__getitem__:
        return 0 not in given
    try:
        given[0]
    except Exception:  # Usually a KeyError, but the class decides.
        return True
    return False
