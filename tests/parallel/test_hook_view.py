"""A hook sees and changes the same weights and gradients under every level and layout."""

import json

import pytest
import torch
from torch import nn

from launcher import Phase, Recipe, Refusal
from launcher.model import master_weights
from launcher.parallel.replicated.optimizer import ReplicatedOptimizer
from tests.toys import INF, Toy, column

long = pytest.mark.long
on_gpus = pytest.mark.gpus(2)
O2 = "amp.level=O2 amp.dtype=bf16"
LAYOUTS = [
    f"slots=2 shard_optimizer=true {O2}",
    "slots=2 shard_model=true",
    *(
        pytest.param(options, marks=long)
        for options in (
            "slots=1",
            f"slots=1 {O2}",
            "slots=2 amp.level=O1 amp.init_scale=4",
            "slots=3 shard_optimizer=true exchange=ddp",
            "slots=3 shard_optimizer=true reproducible=true",
            f"slots=3 shard_model=true {O2}",
        )
    ),
    *(
        pytest.param(f"device=cuda {options}", marks=[long, on_gpus])
        for options in (
            "slots=1 cuda_graphs=true amp.level=O1 amp.init_scale=4",
            f"slots=2 cuda_graphs=true shard_optimizer=true {O2}",
            "slots=2 shard_optimizer=true reproducible=true",
            "slots=2 shard_model=true",
        )
    ),
]


class Linear(Recipe):
    """The gradient of `wide` is the batch's mean times 1 to 4, and that of `late`, every second step, is 2."""

    def build_model(self):
        model = nn.ModuleDict({name: nn.Linear(4, 48, bias=False) for name in ("wide", "unused", "late")})
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model

    def dataset(self, split):
        return torch.tensor([1.0, 3, 2, 6, 1, 1, 1, INF, 4, 4, 2, 2])[:, None] if split == "train" else None

    def loss(self, model, batch):
        return model["wide"](batch * torch.arange(1, 5, device=batch.device)).float().sum(1).mean()

    def late_loss(self, model, batch):
        return model["late"](torch.full_like(batch, 2).expand(-1, 4)).float().sum(1).mean()

    def phases(self, model):
        main = [model["wide"].weight, model["unused"].weight]
        return [Phase("main", main, self.loss), Phase("late", model["late"], self.late_loss, every=2)]


def last_row(tensor):
    return None if tensor is None else tensor[-1].tolist()


class Looking(Linear):
    def before_step(self, model):
        assert all(parameter.grad is None for parameter in model.parameters())  # as after a resume

    def after_step(self, model, result):
        weight, optimizer = model["wide"].weight, self.progress.optimizers["main"]
        assert optimizer.param_groups[0]["params"][0] is weight and weight.dtype is torch.float32
        if self.progress.rank == 0:
            seen = [last_row(weight), *(last_row(p.grad) for p in model.parameters())]
            with (self.progress.run_dir / "seen.jsonl").open("a") as file:
                print(json.dumps(seen), file=file)
        optimizer.state[weight]["momentum_buffer"].zero_()
        weight.data.zero_()


JOB = ("global_batch_size=2", "max_length.epochs=1")


@pytest.mark.parametrize("options", LAYOUTS)
def test_rank_0_alone_reads_the_whole_weights_and_gradients(toy, options):
    run = toy(Looking(), *JOB, "optimizer.momentum=0.5", *options.split())
    seen = [json.loads(line) for line in (run.run_dir / "seen.jsonl").read_text().splitlines()]
    expected = []
    for step, mean in enumerate([2, 4, 1, None, 4, 2], 1):
        gradient = mean and [mean * column for column in (1, 2, 3, 4)]
        expected.append([[-g for g in gradient or [0] * 4], gradient, None, None if step % 2 else [2] * 4])
    assert seen == expected and column(run, "skipped")[3]


class Changing(Linear):
    """Its changes are too small for 16 bits."""

    def after_step(self, model, result):
        weight, step = model["unused"].weight, self.progress.step
        with torch.no_grad():
            if step == 1:
                model["unused"].weight += 1
            elif step == 2:
                weight.data = weight.data + 2**-10
            elif step == 3:
                state = model.state_dict()
                model.load_state_dict(state | {"unused.weight": state["unused.weight"] + 2**-11})
            elif step == 4:
                weight[-1].add_(2**-12)
            elif step == 5:
                row = weight.data[-1]
                row[0] = 7
                assert model["unused"](torch.eye(4, device=row.device))[0, -1] == 7
                row[1] = 8


@pytest.mark.parametrize("options", LAYOUTS)
def test_every_way_of_changing_a_weight_lasts(toy, options):
    expected = torch.full((48, 4), 1 + 2**-10 + 2**-11)
    expected[-1] += 2**-12
    expected[-1, :2] = torch.tensor([7, 8])
    assert torch.equal(toy(Changing(), *JOB, *options.split()).state_dict()["unused.weight"], expected)


class Hooked(Linear):
    """Its optimizer's step hooks center the rows of the gradient, drop one gradient, and limit the weights."""

    def on_start(self, model):
        def center(optimizer, *_):
            for parameter in optimizer.param_groups[0]["params"]:
                if parameter.grad is not None and parameter.dim() == 2:
                    parameter.grad = parameter.grad - parameter.grad.mean(1, keepdim=True)

        def freeze(*_):
            model["wide"].weight.grad[0].zero_()
            if self.progress.step == 1:
                model["wide"].weight.grad = None

        def limit(*_):
            model["wide"].weight.data.clamp_(max=10 + 2**-10)

        optimizer = self.progress.optimizers["main"]
        optimizer.register_step_pre_hook(center)
        optimizer.register_step_pre_hook(freeze)
        optimizer.register_step_post_hook(limit)

    def after_step(self, model, result):
        if self.progress.step == 2:
            assert model["wide"].weight.grad[[0, -1]].tolist() == [[0] * 4, [-6, -2, 2, 6]]


@pytest.mark.parametrize("options", LAYOUTS)
def test_an_optimizers_step_hooks_see_and_change_the_same_tensors(toy, options):
    expected = (4 + 1 + 4 + 2) * torch.tensor([1.5, 0.5, -0.5, -1.5]).repeat(48, 1)
    expected[0] = 0
    weights = toy(Hooked(), *JOB, *options.split()).state_dict()
    assert torch.equal(weights["wide.weight"], expected.clamp(max=10 + 2**-10))


@long
def test_an_optimizer_with_a_replaced_step_is_not_given_slices(run):
    class Wrapped(Linear):
        def phases(self, model):
            def build(groups):
                optimizer = torch.optim.SGD(groups, lr=1)
                optimizer.step = lambda step=optimizer.step: step()
                return optimizer

            return [Phase("main", model, self.loss, optimizer=build)]

    with pytest.raises(Refusal, match=r"SGD with a replaced step\(\)"):
        run(Wrapped(), *JOB, slots=2, shard_optimizer=True)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("parameter", "slots=1", "replaced or removed the parameter wide.weight"),
        pytest.param("module", "shard_model=true", "replaced or removed the parameter wide.weight", marks=long),
        pytest.param("shape", O2, "has given wide.weight the shape (1, 4)", marks=long),
        pytest.param("shape", "slots=1", "its final shape", marks=long),
        pytest.param("shape", "shard_model=true", "its final shape", marks=long),
    ],
)
def test_a_change_that_cannot_last_is_refused(run, change, options, message):
    class Replacing(Linear):
        def after_step(self, model, result):
            if change == "parameter":
                model["wide"].weight = nn.Parameter(torch.ones(48, 4))
            elif change == "module":
                model["wide"] = nn.Linear(4, 48, bias=False)
            else:
                model["wide"].weight.data = torch.ones(1, 4)

    assert message in run(Replacing(), *JOB, *options.split()).error


@long
def test_a_hook_that_reads_no_gradients_has_none_made(toy):
    class Quiet(Toy):
        def on_start(self, model):
            ReplicatedOptimizer.applied_gradients = None

        def after_step(self, model, result):
            assert model.w.item() == -self.progress.step

    toy(Quiet(), *O2.split(), global_batch_size=2, shard_optimizer=True)
    assert "grad" not in vars(nn.Parameter)


@long
def test_frozen_weights_that_stay_in_16_bits_take_one_change(run):
    class Drifting(Recipe):
        def build_model(self):
            master_weights._FEW_FROZEN_ELEMENTS = 0  # noqa: SLF001
            return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 1))

        def dataset(self, split):
            return torch.ones(8, 8) if split == "train" else None

        def loss(self, model, batch):
            return model(batch).float().mean()

        def after_step(self, model, result):
            if self.progress.step in (1, 3):
                model[0].weight.data.add_(0.01)

    error = run(Drifting(), *JOB, *O2.split(), slots=1).error
    assert "keep changing the frozen weight 0.weight" in error and "amp.keep_fp32" in error
