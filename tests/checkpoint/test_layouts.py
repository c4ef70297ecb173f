"""Checkpoints that go from a sharded model to a whole one, and back."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import launcher
from tests.parallel.fsdp.sharded_toys import Language, largest_difference, plain_loop
from tests.toys import Net, column, printed, rank, same_weights

JOB = ("global_batch_size=8", "micro_batch_size=2", "shuffle=false", "clip_norm=0.5", "optimizer.lr=0.01")
SHARDED, WHOLE = {"slots": 3, "shard_model": True}, {"slots": 2, "shard_model": False}


def through(train, recipe, job, *layouts, **settings):
    """One run that takes two steps in each layout."""
    run = train(recipe, *job, "max_length.steps=2", **layouts[0], **settings)
    for place, layout in enumerate(layouts[1:], 2):
        run = train(recipe, f"max_length.steps={2 * place}", resume=run.run_dir, **layout, **settings)
    return run


@pytest.mark.long
def test_a_run_goes_from_three_shards_to_two_replicas_and_back(train, one_thread):
    run = through(train, Language(), (*JOB, "optimizer=adamw"), SHARDED, WHOLE, SHARDED)
    model, norms = plain_loop(Language(), lambda parameters: torch.optim.AdamW(parameters, 0.01), 6, 8, 2, 0.5)
    assert largest_difference(run.state_dict(), model.state_dict()) < 1e-5
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-5)

    # No file is a pickle, and no rank has stored more than its rows.
    checkpoint = run.run_dir / "checkpoints/step-6"
    files = {path.name: load_file(path) for path in checkpoint.iterdir() if path.suffix not in (".json", ".yaml")}
    assert files.keys() == {f"{kind}-{rank}.safetensors" for kind in ("model", "state") for rank in range(3)}
    rows = [files[f"model-{rank}.safetensors"]["embedding.weight"] for rank in range(3)]
    assert list(map(len, rows)) == [4, 4, 3] and torch.equal(torch.cat(rows), run.state_dict()["embedding.weight"])


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(3))])
def test_on_the_same_shards_a_resume_has_the_same_bits_with_fp16_a_skipped_step_and_an_ema(train, device):
    job = (*JOB, "optimizer=adamw", "amp.level=O2", "amp.dtype=fp16", "amp.init_scale=131072", "ema.decay=0.5")
    job = (*job, "validate.every=2", "amp.backoff_factor=0.01")
    resumed = through(train, Language(), job, SHARDED, SHARDED, device=device)
    unbroken = train(Language(), *job, "max_length.steps=4", **SHARDED, device=device)
    assert same_weights(resumed, unbroken) and resumed.metrics() == unbroken.metrics()
    assert column(resumed, "skipped") == [True, False, False, False]


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "schedulefree.AdamWScheduleFree"])
def test_the_ema_and_any_optimizers_state_follow_each_layout(train, optimizer):
    job = (*JOB, f"optimizer={optimizer}", "ema.decay=0.5")
    slices = WHOLE | {"shard_optimizer": optimizer == "adamw"}
    run = through(train, Language(), job, slices, SHARDED | {"shard_optimizer": None}, SHARDED | {"slots": 2}, slices)
    unbroken = train(Language(), *job, "max_length.steps=8", slots=1)
    assert largest_difference(run.state_dict(), unbroken.state_dict()) < 1e-5


class Reading(Net):
    """Writes down how many bytes the process reads, and which files it maps, while it loads a checkpoint."""

    def build_model(self):
        import torch.distributed.checkpoint  # noqa: F401 (An import reads files too.)

        return nn.Sequential(nn.Linear(6, 900), *(nn.Linear(900, 900) for _ in range(4)), nn.Linear(900, 1))

    def phases(self, model):
        torch.optim.AdamW([nn.Parameter(torch.zeros(1))]).step()
        self.before = psutil.Process().io_counters().read_chars
        return super().phases(model)

    def load_state_dict(self, state):
        mapped = [each.rss for each in psutil.Process().memory_maps() if each.path.endswith(".safetensors")]
        Path(f"read-{rank()}").write_text(str(psutil.Process().io_counters().read_chars - self.before + sum(mapped)))

    def state_dict(self):
        return {"is_loaded": True}


@pytest.mark.long
def test_each_rank_reads_only_its_own_part(train):
    run = train(Reading(), *JOB, "optimizer=adamw", "max_length.steps=1", **WHOLE)
    size = 3 * 4 * 4 * 900 * 900  # the weights and AdamW's two averages
    for steps, slots in [(2, 3), (3, 2)]:
        train(Reading(), f"max_length.steps={steps}", resume=run.run_dir, shard_model=True, slots=slots)
        shares = [int(Path(f"read-{rank}").read_text()) / size for rank in range(slots)]
        assert shares == pytest.approx([1 / slots] * slots, abs=0.03)


@pytest.mark.long
def test_a_light_checkpoint_in_shards_serves_a_resume_init_from_and_evaluate(train, toys_on_path):
    recipe, job = "recipe=tests.parallel.fsdp.sharded_toys.Language", (*JOB, "optimizer=sgd", "checkpoint.frozen=false")
    first = train(None, recipe, *job, "max_length.steps=2", **SHARDED)
    checkpoint = shutil.copytree(first.run_dir / "checkpoints/step-2", Path("step-2"))
    assert first.state_dict().keys() - load_file(checkpoint / "model-0.safetensors").keys() == {
        "blocks.2.linear.weight"
    }
    scores = launcher.evaluate(checkpoint, "slots=1", "shard_model=false", weights="last")
    assert scores["loss"] == pytest.approx(first.validation["loss"], rel=1e-6)
    for layout in (WHOLE, SHARDED | {"slots": 2}):
        copy = train(None, recipe, *job, "optimizer.lr=0", "max_length.steps=1", init_from=checkpoint, **layout)
        assert same_weights(copy, first)
    resumed = train("max_length.steps=4", resume=first.run_dir, **WHOLE)
    unbroken = train(None, recipe, *job, "max_length.steps=4", slots=1)
    assert largest_difference(resumed.state_dict(), unbroken.state_dict()) < 1e-6


class OnMeta(Net):
    def build_model(self):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1))
        model[1].requires_grad_(False)
        return model


@pytest.mark.long
def test_frozen_zeros_from_init_from_are_not_mistaken_for_what_the_meta_device_gives(train):
    """New memory is often zeros too."""
    save_file({name: torch.zeros(each.shape) for name, each in OnMeta().build_model().state_dict().items()}, "zeros")
    first = train(OnMeta(), *JOB, "checkpoint.frozen=false", "max_length.steps=1", init_from="zeros", slots=1)
    assert "init_from has changed 1.weight, 1.bias" in printed(first)
    resumed = train(OnMeta(), "max_length.steps=2", resume=first.run_dir, shard_model=True)
    assert not resumed.state_dict()["1.weight"].any()


@pytest.mark.long
@pytest.mark.parametrize("name", ["run-v1", "run-v1-sharded"])
def test_format_1_goes_on_in_shards(train, name):
    def resumed(folder, **layout):
        shutil.copytree(Path(__file__).parents[1] / "data" / name, folder)
        return train("max_length.steps=4", "amp.level=O0", "logger={}", resume=folder, shard_optimizer=None, **layout)

    sharded, whole = resumed("sharded", **SHARDED), resumed("whole", **WHOLE)
    assert largest_difference(sharded.state_dict(), whole.state_dict()) < 1e-5
    assert json.loads(Path("sharded/checkpoints/step-4/manifest.json").read_text())["format"] == 2
