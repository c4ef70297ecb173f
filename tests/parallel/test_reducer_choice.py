"""Which reducer a config gets."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from launcher.build.settings import resolve_settings
from launcher.config.amp import AMPConfig
from launcher.config.schema import Config
from launcher.errors import Refusal
from launcher.parallel.reducers.choice import Facts, choose_reducer

O2 = {"amp": AMPConfig(level="O2")}


def chosen(keys, facts, replays=False):
    context = SimpleNamespace(size=facts.ranks, slots=facts.ranks, device=torch.device("cpu"))
    settings = resolve_settings(Config(**keys), context).parallel
    return choose_reducer(replace(settings, replays=replays), facts)


@pytest.mark.parametrize(
    ("keys", "facts", "eager", "with_graphs"),
    [
        ({}, Facts(1), "local", "local"),
        ({"exchange": "ddp"}, Facts(1, has_sparse_or_frozen=True), "local", "local"),
        (O2, Facts(1, has_master_weights=True), "flat", "flat"),
        ({"reproducible": True}, Facts(1), "flat", "flat"),
        ({}, Facts(2), "ddp", "ddp_buckets"),
        ({}, Facts(2, sums_16_bits=True), "ddp", "ddp"),
        ({}, Facts(2, has_sparse_or_frozen=True), "buckets", "buckets"),
        ({"exchange": "buffers"}, Facts(2), "buckets", "buckets"),
        ({"micro_batch_size": "auto"}, Facts(2), "buckets", "buckets"),
        (O2, Facts(2, has_master_weights=True), "buckets", "buckets"),
        ({"reproducible": True}, Facts(2), "flat", "flat"),
        ({}, Facts(2, has_shared_memory=True), "flat", "flat"),
        ({"exchange": "buffers"}, Facts(2, has_shared_memory=True), "flat", "flat"),
        ({"exchange": "ddp"}, Facts(2, has_shared_memory=True), "ddp", "ddp_buckets"),
        ({"gradient_compression": "bf16"}, Facts(2, has_shared_memory=True), "ddp", "ddp_buckets"),
    ],
)
def test_the_choice(keys, facts, eager, with_graphs):
    assert (chosen(keys, facts), chosen(keys, facts, replays=True)) == (eager, with_graphs)


@pytest.mark.parametrize(("key", "value"), [("exchange", "ddp"), ("gradient_compression", "fp16")])
def test_a_key_that_needs_ddp_is_refused_where_ddp_cannot_run(key, value):
    with pytest.raises(Refusal, match=f"{key}={value}"):
        chosen({key: value}, Facts(2, has_sparse_or_frozen=True))
