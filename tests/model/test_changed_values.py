"""Changes of Python values go through a checkpoint's file, and into objects that were built anew."""

import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from launcher import StepResult
from launcher.checkpoint.serialization import encode, read_state
from launcher.checkpoint.tensor_file import write_tensors
from launcher.model.changed_values import ChangedValues
from launcher.model.state_walk import preserving_values
from launcher.redaction import remember_secret

CPU, MIB = torch.device("cpu"), 1 << 20
Pair = namedtuple("Pair", "a b")
Stage = enum.Enum("Stage", "WARM LATE")


@dataclass(slots=True)
class Slotted:
    rate: float = 0.0


class Owner:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def watch(owner):
    return ChangedValues({"recipe": owner}, (), ())


def resumed(build, change, max_bytes=MIB):
    """The new object, and what could not be saved."""
    values = watch(first := build())
    change(first)
    changes, unsaved = values.changes(max_bytes)
    tensors, metadata = encode(changes)
    write_tensors(path := Path("state-0.safetensors"), tensors, metadata)
    second = build()
    assert watch(second).apply(read_state(path), CPU) == {}
    return second, unsaved


@pytest.mark.parametrize(
    "value",
    [
        *(0.25, "late", b"\0", None, np.float32(2), torch.bfloat16, CPU, torch.Size([2]), Stage.LATE, Pair(1, [2])),
        *({1: (2, {3})}, deque([1], 3), Counter("aab"), defaultdict(list, a=[1]), [0.5] * 200_000, [1 << 70] * 20),
        *(Slotted(2.0), SimpleNamespace(a=1), StepResult(1.0, 2, 0.1, 3.0, 1.0)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_new_value_comes_back_with_its_type(value):
    owner, unsaved = resumed(lambda: Owner(x=0), lambda owner: setattr(owner, "x", value), 4 * MIB)
    assert not unsaved and type(owner.x) is type(value) and repr(owner.x) == repr(value)


def test_changes_in_place_are_made_in_place():
    def build():
        inner, lru = [torch.zeros(2), np.zeros(2), Slotted()], OrderedDict(a=1, b=2, c=3)
        return Owner(
            nested={"inner": inner}, alias=inner, lru=lru, gone=1, layer=nn.Linear(1, 1), draws=random.Random(1)
        )

    def change(owner):
        owner.alias[0].data += 1
        owner.alias[1][1], owner.alias[2].rate = 2, 3.0
        owner.alias.append(owner.layer)
        owner.lru.move_to_end("a")
        owner.layer.eval().bias.requires_grad_(False)
        owner.draws.random()
        del owner.gone, owner.lru["b"]

    owner, unsaved = resumed(build, change)
    tensor, array, slotted, layer = owner.nested["inner"]
    assert (tensor.tolist(), array.tolist(), slotted.rate) == ([1, 1], [0, 2], 3) and layer is owner.layer
    assert list(owner.lru) == ["c", "a"] and not hasattr(owner, "gone") and not unsaved
    assert not layer.training and layer.weight.requires_grad and not layer.bias.requires_grad
    assert owner.draws.random() == pytest.approx(0.8474337)  # the second number of that seed


def test_a_module_an_optimizer_and_generators_that_were_made_later_go_on():
    def change(owner):
        owner.teacher = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(owner.teacher.weight)
        owner.sgd = torch.optim.SGD(owner.teacher.parameters(), lr=1, momentum=0.5)
        owner.teacher(torch.ones(1)).backward()
        owner.sgd.step()
        owner.draws = [np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]

    owner, unsaved = resumed(Owner, change)
    owner.teacher(torch.ones(1)).backward()
    owner.sgd.step()
    assert not unsaved and owner.teacher.weight.item() == -1 - 1.5
    assert owner.draws[0].random() == np.random.default_rng(1).random() and owner.draws[2].initial_seed() == 1


def test_the_attributes_of_a_class_are_state():
    def build():
        class Base:
            history, gone = [], 1

        return type("Mine", (Base,), {"_scale": 1})()

    def change(owner):
        owner.history.append(3)
        type(owner)._scale = 2  # noqa: SLF001
        del type(owner).__base__.gone

    owner, unsaved = resumed(build, change)
    assert not unsaved and not vars(owner) and not hasattr(owner, "gone")
    assert (owner.history, vars(type(owner))["_scale"]) == ([3], 2)


def counters(start):
    return defaultdict(lambda: defaultdict(lambda: start + 1)), defaultdict(Slotted), defaultdict(deque)


def test_a_defaultdict_keeps_its_factory():
    def change(owner):
        owner.nested, owner.meters, owner.windows = counters(6)
        owner.nested["a"]["b"] += 1

    owner, unsaved = resumed(Owner, change)
    assert not unsaved and [owner.nested[a][b] for a, b in ("ab", "ac", "cc")] == [8, 7, 7]
    assert (owner.meters["new"], owner.windows["new"]) == (Slotted(), deque())


@pytest.mark.parametrize("size", [2, 20])
def test_a_key_that_is_an_id_becomes_that_of_the_new_object(size):
    def build():
        weights = [torch.zeros(1) for _ in range(size)]
        return Owner(weights=weights, early={id(each): torch.zeros(1) for each in weights}, late={})

    def change(owner):
        for number, each in enumerate(owner.weights):
            owner.early[id(each)] += number
            owner.late[id(each)] = number

    owner, unsaved = resumed(build, change)
    assert not unsaved and list(owner.late) == list(map(id, owner.weights))
    assert all(owner.early[id(each)] == owner.late[id(each)] == number for number, each in enumerate(owner.weights))


def test_a_distribution_and_a_config_of_omegaconf_are_state():
    def change(owner):
        owner.noise, owner.config.a.b.c.rate = torch.distributions.Normal(1.0, 2.0), 0.5

    owner, unsaved = resumed(lambda: Owner(config=OmegaConf.create({"a": {"b": {"c": {"rate": 1.0}}}})), change)
    assert not unsaved and (owner.noise.variance, owner.config.a.b.c.rate) == (4, 0.5)


@pytest.mark.long
def test_a_copy_of_a_model_of_transformers_that_was_made_later_is_saved():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids, outputs = torch.tensor([[1, 2]]), []

    def change(owner):
        owner.teacher = deepcopy(owner.model).eval()
        outputs.append(owner.teacher(ids).pooler_output)

    owner, unsaved = resumed(lambda: Owner(model=transformers.BertModel(transformers.BertConfig(**sizes))), change)
    assert not unsaved and torch.equal(owner.teacher(ids).pooler_output, outputs[0])


class Node(Owner):
    def size(self):
        return 1 + len(self.children)


def test_objects_may_refer_to_each_other_and_to_their_methods():
    def change(owner):
        owner.root = Node(children=[])
        owner.root.children.append(Node(parent=owner.root))
        owner.measure, owner.loop = owner.root.size, []
        owner.loop.append(Node(siblings=owner.loop))

    owner, unsaved = resumed(Owner, change)
    assert owner.root.children[0].parent is owner.root is owner.measure.__self__ and owner.measure() == 2
    assert unsaved == {"recipe.loop": "it contains itself"}


def test_only_what_changed_is_saved_and_what_was_restored_stays_state():
    values = watch(owner := Owner(same=torch.ones(9), table=list(range(100_000)), step=0))
    owner.step = 5
    changes, _ = values.changes(MIB)
    assert list(changes) == ["recipe.step set"]
    values = watch(Owner(step=5))  # This start has computed the value by itself, but the next one may not.
    values.apply(changes, CPU)
    assert values.changes(MIB)[0] == changes


def test_what_cannot_be_saved_is_named_and_the_rest_is_saved(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "from-the-environment")
    remember_secret("from-the-config")

    def build():
        rows = [[0] for _ in range(5000)]
        return Owner(cache={}, big=torch.zeros(MIB), batches=iter([1, 2]), layer=nn.ReLU(), rows=rows, session={})

    def change(owner):
        owner.cache.update({index: torch.ones(1) for index in range(20_000)})
        owner.big += 1
        next(owner.batches)
        owner.layer.register_forward_hook(print)
        owner.rows[0].append(1)
        owner.function, owner.token = lambda: None, 7
        owner.session.update(calls=1, header="Bearer from-the-environment", password="short")
        owner.urls = ["https://host/from-the-config"]

    owner, unsaved = resumed(build, change)
    assert {name.removeprefix("recipe."): why.split(",")[0] for name, why in unsaved.items()} == {
        **dict.fromkeys(["cache", "big", "rows"], "it is too large"),
        **dict.fromkeys(["session['header']", "session['password']", "urls"], "it may hold a secret"),
        "batches": "it is an iterator",
        "layer._forward_hooks": "a hook was added or removed",
        "function": "it has a function",
    }
    assert owner.session == {"calls": 1} and owner.token == 7


def test_a_checkpoint_cannot_make_an_object_of_any_class():
    made = ["first", "x", ["object", "subprocess:Popen", ["dict", [], []], ["dict", [], []]]]
    for packed in (made, ["method", Path("file"), "unlink"]):
        assert watch(Owner()).apply({"recipe.x set": ["set", "recipe  False", "x", packed]}, CPU) == {"recipe.x": False}
    assert watch(Owner()).apply({"recipe.x set": ["set", "recipe  False", "x", 1]}, CPU) == {}


def test_preserving_values_undoes_nested_changes():
    owner = Owner(stats={"sum": [torch.zeros(1), np.zeros(1)]}, draws=np.random.default_rng(0))
    first = deepcopy(owner.draws).random()
    with preserving_values(owner):
        for each in owner.stats["sum"]:
            each += owner.draws.random()
        owner.stats["sum"].append(1)
    assert [each.item() for each in owner.stats["sum"]] == [0, 0] and owner.draws.random() == first
