"""Models of many families train as they do in a plain single-process loop."""

import copy
import functools
import re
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
SCALE = 16


def tolerance(name, level):
    """The error that is allowed, as a fraction of the right value's norm. The heads for boxes always have ReLUs."""
    return 1e-4 if level == "O0" else 0.02 if name in ("detr", "yolos") else 0.005


def to_o2(model):
    """fp16 weights, but normalisation layers compute in fp32."""
    for module in model.modules():
        if not re.search(r"Norm(\dd)?$", type(module).__name__):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.half()
        elif not isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda _, inputs: map_tensors(torch.Tensor.float, inputs))
            module.register_forward_hook(lambda _, inputs, output: output.half())
    return model


def plain_loss(name, model, batch, level, device="cpu"):
    """Rounding can change the choice of an expert, a matching or a side of a ReLU, so fp32 is no measure for fp16."""
    with torch.autocast(device, torch.float16, enabled=level != "O0"):
        return family_loss(name, model, batch).float()


@functools.cache
def plain_loop(level):
    """The fp32 weights at the start and after each step. Only the seeds come from the launcher."""
    recipe = Families()
    seed_generators(0)
    data = recipe.dataset("train")
    seed_generators(0)
    master = recipe.build_model().train()
    model = to_o2(copy.deepcopy(master)) if level == "O2" else copy.deepcopy(master)
    optimizers = {name: torch.optim.SGD(each.parameters(), **SGD) for name, each in master.items()}
    states = [copy.deepcopy(master.state_dict())]
    for step in range(STEPS):
        offsets = range(step * BATCH * AGGREGATION, (step + 1) * BATCH * AGGREGATION, MICRO_BATCH)
        for name, optimizer in optimizers.items():
            optimizer.zero_grad()
            pairs = list(zip(master[name].parameters(), model[name].parameters(), strict=True))
            for offset in offsets:
                batch = recipe.collate(data[offset : offset + MICRO_BATCH])
                seed_generators(derive_seed(0, "train", "forward", 0, offset))
                (plain_loss(name, model, batch, level) * (SCALE / len(offsets))).backward()
                for weight, used in pairs:
                    if used.grad is not None:
                        weight.grad = used.grad.float() / SCALE + (0 if weight.grad is None else weight.grad)
                model[name].zero_grad()
            torch.nn.utils.clip_grad_norm_(master[name].parameters(), 1.0)
            optimizer.step()
            for weight, used in pairs:
                used.data.copy_(weight.data)
        for kept, used in zip(master.buffers(), model.buffers(), strict=True):
            kept.copy_(used)
        states.append(copy.deepcopy(master.state_dict()))
    return states, {name for name, _ in model.named_buffers()}


def assert_like_plain_loop(result, level, of_buffers=False):
    """Compares how far each family's parameters, or its buffers, have moved from their start."""
    (states, buffers), weights = plain_loop(level), result.state_dict()
    start, expected = states[0], states[result.summary["steps"]]
    assert weights.keys() == expected.keys() and result.summary["skipped"] == 0
    wrong = {}
    for name in FAMILIES:
        own = {key: expected[key] for key in expected if key.startswith(f"{name}.") and (key in buffers) == of_buffers}
        error, moved = distance(own, weights), distance(own, start)
        assert moved or of_buffers
        if not error <= tolerance(name, level) * moved:
            wrong[name] = error / moved
    assert not wrong


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("first_slots, then_slots", [(1, 3), (3, 1)])
def test_every_family_trains_and_resumes_as_a_plain_loop_does(train, level, first_slots, then_slots):
    job = JOB | {"amp.level": level} | ({} if level == "O0" else {"amp.init_scale": SCALE})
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


def gradient(name, device, level, is_plain=False):
    seed_generators(0)
    recipe, device = Families([name], size=4), torch.device(device)
    model, batch = recipe.build_model().train().to(device), recipe.collate(recipe.dataset("train"))
    batch = map_tensors(lambda tensor: tensor.to(device), batch)
    with closing(Precision(AMPConfig(level=level), device)) as precision, closing(SameDraws(device)) as draws:
        seed_generators(1, device)
        if is_plain:
            loss = draws.watch(plain_loss)(name, to_o2(model) if level == "O2" else model, batch, level, device.type)
        else:
            precision.apply(model)
            with precision.forward():
                loss = draws.watch(family_loss)(name, model, batch)
        (loss.float() * 64).backward()
    gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    return torch.cat([each.cpu().float().flatten() for each in gradients])


@pytest.mark.gpus(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_the_gradient_of_plain_pytorch_on_a_gpu(name):
    for level in ("O0", "O1", "O2"):
        allowed = max(tolerance(name, level), 1e-3)
        expected = gradient(name, "cpu" if level == "O0" else "cuda:0", level, is_plain=True)
        assert (gradient(name, "cuda:0", level) - expected).norm() <= allowed * expected.norm(), level
