"""What users' programs may rely on: the names, arguments, keys and flags that the reference shows, and no more.

`python -m scripts.reference` adds new ones to the list. Remove a line only with an upgrade step in CHANGELOG.md.
"""

import pytest

from scripts import reference


@pytest.fixture(scope="module")
def shown():
    return set(reference.public_names())


@pytest.fixture
def listed():
    return set(reference.PUBLIC_NAMES.read_text().splitlines())


def test_every_listed_name_is_still_there(shown, listed):
    assert sorted(listed - shown) == []


def test_every_name_in_the_reference_is_listed(shown, listed):
    assert sorted(shown - listed) == [], "Run python -m scripts.reference"


def test_each_kind_of_name_is_found(shown):
    assert shown >= {
        "launcher.Recipe.loss(batch) #1",
        "launcher.Phase(every=1) #3",
        "launcher.Trainer(seed=0) keyword",
        "launcher.train(**settings) rest",
        "launcher.Result.run_dir",
        "recipe=finetune lora_rank",
        "config key amp.ops.low",
        "python -m launcher compare --variant",
        "python -m launcher check --config-dir",
        "pytest --share-gpus",
    }
