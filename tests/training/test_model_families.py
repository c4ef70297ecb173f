"""Models of many families train as they do in a plain single-process loop."""

import functools
from contextlib import closing

import pytest
import torch

from launcher import AMPConfig
from launcher.compare.same_draws import SameDraws
from launcher.data.seeding import derive_seed, seed_generators
from launcher.precision.levels import Precision
from launcher.structure import map_tensors
from tests.families import FAMILIES, Families, family_loss
from tests.toys import distance

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("one_thread")]

BATCH, MICRO_BATCH, AGGREGATION, STEPS = 6, 2, 2, 4
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
JOB = {"global_batch_size": BATCH, "micro_batch_size": MICRO_BATCH, "aggregation_frequency": AGGREGATION}
JOB |= {"shuffle": False, "clip_norm": 1.0, "optimizer": "sgd"} | {f"optimizer.{key}": SGD[key] for key in SGD}
# These choose an expert, a matching or a side of a ReLU. Rounding can change such a choice, and then a whole gradient.
CHOOSING = ("mixtral", "switch", "detr", "yolos", "resnet")


def tolerance(name, level):
    """The error that is allowed, as a fraction of the right value's norm."""
    return 1e-4 if level == "O0" else 0.15 if name in CHOOSING else 0.005


@functools.cache
def plain_loop():
    """The weights in fp32 at the start and after each step. Only the seeds come from the launcher."""
    recipe = Families()
    seed_generators(0)
    data = recipe.dataset("train")
    seed_generators(0)
    model = recipe.build_model().train()
    optimizers = {name: torch.optim.SGD(each.parameters(), **SGD) for name, each in model.items()}
    states = [{key: value.clone() for key, value in model.state_dict().items()}]
    for step in range(STEPS):
        offsets = range(step * BATCH * AGGREGATION, (step + 1) * BATCH * AGGREGATION, MICRO_BATCH)
        for name, optimizer in optimizers.items():
            optimizer.zero_grad()
            for offset in offsets:
                batch = recipe.collate(data[offset : offset + MICRO_BATCH])
                seed_generators(derive_seed(0, "train", "forward", 0, offset))
                (family_loss(name, model, batch) / len(offsets)).backward()
            torch.nn.utils.clip_grad_norm_(model[name].parameters(), 1.0)
            optimizer.step()
        states.append({key: value.clone() for key, value in model.state_dict().items()})
    return states, {name for name, _ in model.named_buffers()}


def assert_like_plain_loop(result, level, of_buffers=False):
    """Compares how far each family's parameters, or its buffers, have moved from their start."""
    (states, buffers), weights = plain_loop(), result.state_dict()
    start, expected = states[0], states[result.summary["steps"]]
    assert weights.keys() == expected.keys() and result.summary["skipped"] == 0
    wrong = {}
    for name in FAMILIES:
        own = {key: expected[key] for key in expected if key.startswith(f"{name}.") and (key in buffers) == of_buffers}
        error, moved = distance(own, weights), distance(own, start)
        assert moved or of_buffers
        if not error <= tolerance(name, level) * moved:
            wrong[name] = error, moved
    assert not wrong


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("first_slots, then_slots", [(1, 3), (3, 1)])
def test_every_family_trains_and_resumes_as_a_plain_loop_does(train, level, first_slots, then_slots):
    job = JOB | {"amp.level": level} | ({} if level == "O0" else {"amp.init_scale": 16})
    # By default, CPU slots sum in shared memory. DDP is what GPUs use, except at O2.
    job |= {"exchange": "ddp"} if first_slots == 3 and level != "O2" else {}
    first = train(Families(), f"max_length.steps={STEPS // 2}", slots=first_slots, **job)
    assert_like_plain_loop(first, level)
    if first_slots == 1:  # BatchNorm's running statistics depend on the slot count.
        assert_like_plain_loop(first, level, of_buffers=True)
    resumed = train(Families(), f"max_length.steps={STEPS}", slots=then_slots, resume=first.run_dir)
    assert_like_plain_loop(resumed, level)


class ShardedFamilies(Families):
    def blocks(self, model):
        """LayerDrop lets each micro-batch run other layers, so those cannot be blocks."""
        return [block for block in super().blocks(model) if block not in set(model["wav2vec2"].modules())]


@pytest.mark.timeout(1200)
def test_every_family_trains_sharded_as_a_plain_loop_does(train):
    assert_like_plain_loop(train(ShardedFamilies(), "max_length.steps=1", shard_model=True, **JOB), "O0")


def gradient(name, device, level):
    seed_generators(0)
    recipe = Families([name], size=4)
    model, batch = recipe.build_model().train().to(device), recipe.collate(recipe.dataset("train"))
    with closing(Precision(AMPConfig(level=level), device)) as precision, closing(SameDraws(device)) as draws:
        precision.apply(model)
        seed_generators(1, device)
        with precision.forward():
            loss = draws.watch(family_loss)(name, model, map_tensors(lambda tensor: tensor.to(device), batch))
        (loss.float() * 64).backward()
    gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([each.cpu().float().flatten() for each in gradients])


@pytest.mark.gpus(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_the_same_gradient_on_a_gpu(name):
    expected = gradient(name, torch.device("cpu"), "O0")
    # There is only one micro-batch here, so another choice has a larger effect.
    limit = 0.3 if name in CHOOSING else 0.01
    for level, allowed in {"O0": 1e-3, "O1": limit, "O2": limit}.items():
        assert (gradient(name, torch.device("cuda", 0), level) - expected).norm() <= allowed * expected.norm(), level
