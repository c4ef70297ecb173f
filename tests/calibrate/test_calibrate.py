"""`python -m launcher calibrate`. What it prints is then used to train."""

import json
import re
import shlex
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import yaml

from launcher.cli.main import main
from launcher.precision.module_names import patterns_for
from tests.toys import column

long = pytest.mark.long
SMALL = ("global_batch_size=8", "micro_batch_size=4", "optimizer=sgd", "optimizer.lr=0.1")


def planted(name="Planted"):
    return f"recipe={Path(__file__).with_name('planted.py')}:{name}"


@pytest.fixture
def calibrate(capsys, one_thread):
    def calibrate(*words, status=0):
        got = main(["calibrate", "--batches", "2", "device=cpu", *SMALL, *words])
        output = "".join(capsys.readouterr())
        assert got == status, output
        return output

    return calibrate


def overrides(output):
    return shlex.split(output.partition("Add these overrides:\n")[2].splitlines()[0])


def share(output):
    return int(re.search(r"(\d+)% of the matrix work", output)[1])


def assert_follows_fp32(train, job, settings, steps=20, tolerance=0.02):
    job = *job, f"max_length.steps={steps}"
    low, exact = train(None, *job, *settings, slots=1), train(None, *job, slots=1)
    assert column(low, "skipped") == [False] * steps
    assert column(low, "loss") == pytest.approx(column(exact, "loss"), rel=tolerance)


@pytest.mark.parametrize("level", ["O1", pytest.param("O2", marks=long)])
def test_the_printed_overrides_train_as_fp32_does(calibrate, train, level):
    # The first outlier overflows. The second is finite, but has no headroom.
    job = planted(), "recipe.biases=[0,1e5,0,2e4]"
    output = calibrate(*job, f"amp.level={level}")
    assert overrides(output)[0] == 'amp.keep_fp32=["blocks.[13].wo"]'
    assert share(output) == round(100 * (7 * 16 + 1) / (9 * 16 + 1))
    assert_follows_fp32(train, (*job, *SMALL), (f"amp.level={level}", *overrides(output)))


@long
def test_the_overflow_diagnosis_points_to_it(run):
    result = run(None, planted(), "recipe.biases=[1e5]", "amp.level=O1", "amp.max_skips=2", slots=1)
    assert "run `python -m launcher calibrate`" in result.error


def test_a_model_that_needs_nothing_is_told_so(calibrate):
    output = calibrate(planted(), "amp.level=O1")
    assert "No module needs fp32." in output and "This job needs no other settings." in output
    assert share(output) == 100


def test_a_sum_without_headroom_costs_no_matrix_work(calibrate):
    output = calibrate(planted(), "recipe.biases=[6000,6000]", "amp.level=O2")
    assert overrides(output)[0] == "amp.keep_fp32=[blocks.1.drop]"
    assert share(output) == 100


def test_being_finite_is_not_enough(calibrate):
    output = calibrate(planted("Cancels"), "amp.level=O1")
    assert "first.inner: for precision" in output
    assert overrides(output)[0] == "amp.keep_fp32=[first.inner]"


@long
@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_large_gradients_get_a_scale_at_which_no_step_is_skipped(calibrate, train, factor):
    job = planted(), f"recipe.loss_factor={factor}", "clip_norm=0.01"
    found = overrides(calibrate(*job))
    assert found[0] == "amp.level=O1" and any("min_scale" in word for word in found)
    assert_follows_fp32(train, (*job, *SMALL), found)


@long
def test_small_gradients_get_a_higher_scale(calibrate):
    output = calibrate(planted(), "recipe.loss_factor=1e-12", "amp.level=O1")
    assert overrides(output) == [f"amp.init_scale={2**24}"]


@long
def test_the_file_works_with_config_and_keeps_the_users_own_settings(calibrate, train):
    job = planted(), "recipe.biases=[1e5,1e5,1e5,1e5]"
    calibrate(*job, "amp.level=O2", "amp.keep_fp32=[head]", "amp.growth_interval=7", "--out", "found/amp.yaml")
    amp = yaml.safe_load(Path("found/amp.yaml").read_text())["amp"]
    assert (amp["level"], amp["keep_fp32"], amp["growth_interval"]) == ("O2", ["head", "*.wo"], 7)
    assert_follows_fp32(train, (*job, *SMALL), ["config=found/amp.yaml"], steps=5)


@long
def test_if_nothing_works_the_status_is_1_and_the_file_stays(calibrate):
    Path("amp.yaml").write_text("old")
    output = calibrate(planted("OverflowsInTheLoss"), "amp.level=O1", "--out", "amp.yaml", status=1)
    assert "No settings were found for fp16 at O1" in output and "amp.dtype=bf16" in output
    assert Path("amp.yaml").read_text() == "old"
    assert "needs no other settings" in calibrate(planted("OverflowsInTheLoss"), "amp.dtype=bf16")


@long
def test_a_loss_that_is_not_finite_in_fp32(calibrate):
    assert "precision is not the cause" in calibrate(planted("NotFinite"), status=1)


@long
def test_every_phase_and_a_loss_over_the_whole_step(calibrate):
    assert overrides(calibrate(planted("TwoPhases"), "amp.level=O1"))[0] == "amp.keep_fp32=[outlier.blocks.3.wo]"
    output = calibrate(planted("WholeStep"), "recipe.biases=[1e5]", "amp.level=O1", "aggregation_frequency=2")
    assert overrides(output)[0] == "amp.keep_fp32=[blocks.0.wo]"


@long
def test_too_little_data_is_said(calibrate):
    assert "the check sees examples again" in calibrate(planted(), "recipe.size=8")


@long
@pytest.mark.simulated
def test_on_a_simulated_gpu_with_the_switches_for_large_models(cli):
    job = (
        planted(),
        "recipe.biases=[0,1e5]",
        "amp.level=O2",
        "slots=2",
        "shard_model=true",
        "activation_checkpointing=true",
    )
    status, output = cli("calibrate", *job, *SMALL, "device=simulated", "--batches", "2")
    assert status == 0, output
    assert overrides(output)[0] == "amp.keep_fp32=[blocks.1.wo]"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("amp.level=O3", "O3 keeps nothing in fp32"),
        ("amp.precision_mode=must_keep_origin_dtype", "Nothing runs in a low dtype"),
        ("amp.fp8=true", "only between fp32 and a 16-bit dtype"),
        ("--batches 0", "from 1 to 10000"),
        ("--out .", "not an ordinary file"),
    ],
)
def test_refusals(calibrate, words, message):
    assert message in calibrate(planted(), *words.split(), status=2)


def test_patterns_match_only_the_chosen_modules():
    names = [f"{side}.{number}.ff.{layer}" for side in "ab" for number in range(13) for layer in ("wi", "wo")]
    assert patterns_for([name for name in names if name.endswith("wo")], names) == ["*.wo"]
    chosen = ["a.2.ff.wo", "a.5.ff.wo", "a.10.ff.wo", "a.12.ff.wo", "b.3.ff.wi"]
    assert patterns_for(chosen, names) == ["a.[25].ff.wo", "a.1[02].ff.wo", "b.3.ff.wi"]


@long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_flan_t5(cli, train, level, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Beside other tests, several threads mostly wait for each other.
    pytest.importorskip("transformers")
    paragraphs = [words for text in topics.values() for part in text.split("\n\n") if len(words := part.split()) > 40]
    pairs = [{"input": " ".join(words[:28]), "target": " ".join(words[28:40])} for words in paragraphs[:200]]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    job = "recipe=finetune", "recipe.model=google/flan-t5-small", "recipe.data=pairs.jsonl", "recipe.context=48"
    job += "recipe.validation_tokens=0", "global_batch_size=4"
    status, output = cli.finish(cli.start("calibrate", *job, f"amp.level={level}", "slots=1"), timeout=1200)
    assert status == 0, output
    assert share(output) >= 80
    assert_follows_fp32(train, job, (f"amp.level={level}", *overrides(output)))
