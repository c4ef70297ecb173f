"""What torch's own parts cannot do for the launcher. If one of these fails, ours may no longer be needed."""

import collections
import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from launcher import Phase
from launcher.checkpoint.serialization import encode, read_state
from launcher.checkpoint.tensor_file import write_tensors
from launcher.errors import Refusal
from launcher.structure import map_tensors
from tests.toys import Toy, weight


@dataclass
class Example:
    x: torch.Tensor


def test_pytree_does_not_reach_into_a_dataclass_or_a_custom_mapping():
    def double(leaf):
        return leaf * 2 if torch.is_tensor(leaf) else leaf

    batch = [Example(torch.ones(())), collections.UserDict(x=torch.ones(()))]
    theirs, ours = tree_map(double, batch), map_tensors(double, batch)
    assert (theirs[0].x, theirs[1]["x"]) == (1, 1) and (ours[0].x, ours[1]["x"]) == (2, 2)


def test_pytree_replaces_a_cache_that_the_model_would_fill_for_its_caller():
    cache = {"keys": []}
    assert tree_map(torch.clone, cache) is not cache and map_tensors(torch.clone, cache) is cache


def test_torch_load_needs_unsafe_pickle_for_ordinary_state(tmp_path):
    state = {"order": np.arange(3)}
    torch.save(state, "state.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load("state.pt", weights_only=True)
    write_tensors(tmp_path / "state", *encode(state))
    assert read_state(tmp_path / "state")["order"].tolist() == [0, 1, 2]


@pytest.mark.long
def test_torchs_zero_optimizer_is_saved_and_resumes_on_other_slots(toy):
    class Zero(Toy):
        def phases(self, model):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=1, momentum=0.5)
            return [Phase("main", model, self.loss, optimizer=optimizer)]

    first = toy(Zero(), "max_length.steps=1", global_batch_size=4)
    assert weight(toy(Zero(), "max_length.steps=2", resume=first.run_dir, slots=3)) == -1 - 1.5
    with pytest.raises(Refusal, match="would train nothing"):
        toy(Zero(), "amp.level=O2", slots=1)
