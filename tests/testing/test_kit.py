"""The kit for users' suites, and the project's own end-to-end test, which is written with it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import Refusal, testing
from launcher.config.schema import Length
from launcher.distributed.accelerator import is_simulated
from launcher.testing.basic_test import check_run
from tests.toys import target


def mnist(frequency, level, *overrides):
    config = testing.set_slots_per_trial(testing.load_config(*overrides), 8)
    config = testing.set_native_parallel(testing.set_max_steps(config, 2), False)
    return testing.set_amp_level(testing.set_aggregation_frequency(config, frequency), level)


@pytest.mark.slots(8)
@pytest.mark.parametrize(
    ("frequency", "accuracy", "level", "device"),
    [
        (1, 0.92, "O1", "auto"),
        (1, 0.92, "O0", "auto"),
        (4, 0.88, "O0", "auto"),
        (4, 0.88, "O1", "auto"),
        (1, 0.92, "O1", "cpu"),
        (4, 0.88, "O1", "cpu"),
    ],
)
@pytest.mark.long
def test_mnist_on_8_slots(launch, request, frequency, accuracy, level, device):
    result = launch(mnist(frequency, level, f"device={device}"))
    assert (result.summary["batches"], result.summary["steps"], result.summary["world_size"]) == (
        200,
        200 // frequency,
        8,
    )
    assert result.validation["accuracy"] >= accuracy and result.summary["dtype"] == {"O0": "fp32", "O1": "fp16"}[level]
    if device == "auto" and level == "O1" and ("device", "simulated") in request.node.user_properties:
        assert result.summary["device_calls"]["syncs"] == 1


def test_setters_return_new_configs():
    base = testing.load_config(None, "amp.dtype=bf16", seed=3)
    changed = testing.set_amp_level(testing.set_max_length(base, {"epochs": 2}), "O2")
    assert (changed.max_length, changed.amp.level, changed.amp.dtype, changed.seed) == (
        Length(epochs=2),
        "O2",
        "bf16",
        3,
    )
    assert (base.max_length, base.amp.level) == (Length(batches=200), "O1")
    fp16 = testing.set_amp_level(testing.load_config(), "O1")
    assert (fp16.amp.init_scale, testing.set_amp_level(fp16, "O3").amp.init_scale) == (65536, 1)
    with pytest.raises(Refusal, match="DataParallel"):
        testing.set_native_parallel(base, True)
    with pytest.raises(Refusal, match="must be a whole number"):
        testing.set_slots_per_trial(base, 0)


def test_load_config_reads_our_files_and_determineds():
    Path("ours.yaml").write_text("slots: 3")
    Path("const.yaml").write_text("resources: {slots_per_trial: 4}")
    assert [testing.load_config(Path(name)).slots for name in ("ours.yaml", "const.yaml")] == [3, 4]


def test_the_basic_test_notices_what_it_promises_to():
    config = testing.load_config(target("Net"), "max_length.steps=2", "slots=2", "device=cpu")
    result = testing.run_basic_test(config, "run")
    with pytest.raises(AssertionError, match="It ran 2 steps, not 3"):
        check_run(testing.set_max_length(config, steps=3), result)
    Path("run/checkpoints/step-2/state-1.safetensors").write_bytes(b"")
    with pytest.raises(AssertionError, match="damaged"):
        check_run(config, result)
    Path("run/model.safetensors").write_bytes(b"")
    with pytest.raises(AssertionError, match="replicas"):
        check_run(config, result)
    Path("run/metrics.jsonl").write_text("".join(json.dumps(step | {"loss": None}) + "\n" for step in result.metrics()))
    with pytest.raises(AssertionError, match="loss is not finite"):
        check_run(config, result)
    with pytest.raises(AssertionError, match="planted"):
        testing.run_basic_test(
            testing.load_config(target("Net"), "recipe.fault=raise", "recipe.at_rank=0", "recipe.at_call=1"), "b"
        )


SUITE = f"""
import pytest
from launcher import Recipe, testing

@pytest.mark.slots(3)
def test_runs(launch):
    assert launch({target("Net")!r}).summary["world_size"] == 3

@pytest.mark.slots(8)
def test_determined_skips_amp_with_aggregation(launch):
    config = testing.load_config("rules=determined")
    launch(testing.set_amp_level(testing.set_aggregation_frequency(config, 4), "O1"))

def test_a_typo_still_fails(launch):
    launch("slot=2")
"""


@pytest.mark.long
def test_the_plugin_in_a_users_suite(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("-rs", "--strict-markers", "--junitxml=junit.xml", timeout=180)
    result.assert_outcomes(passed=1, skipped=1, failed=1)
    result.stdout.fnmatch_lines(["SKIPPED*Determined does not support mixed precision*"])
    assert '<property name="device" value="cpu"' in Path("junit.xml").read_text()


GPU_SUITE = f"""
import pytest
import torch

@pytest.mark.slots(2)
def test_marked(launch):
    assert launch({target("Net")!r}, "max_length.steps=2").summary["device"] == "simulated"

def test_asks_for_cuda(launch):
    assert launch({target("Net")!r}, "max_length.steps=2", "device=cuda").summary["device"] == "simulated"

def test_own_code():
    assert torch.cuda.is_available() and torch.ones(2, device="cuda").sum().item() == 2
"""


@pytest.mark.long
@pytest.mark.simulated
def test_the_plugin_simulates_gpus_in_a_users_suite(pytester):
    pytester.makepyfile(GPU_SUITE)
    result = pytester.runpytest_subprocess("--simulate-gpus", "--junitxml=junit.xml", timeout=180)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["GPUs: simulated"])
    junit = Path("junit.xml").read_text()
    assert junit.count('name="device" value="simulated"') == 2 and junit.count('name="gpus" value="simulated"') == 3


SHARING_SUITE = f"""
import pytest
from launcher.testing import plugin

plugin._real_gpus = lambda: 1  # The one simulated GPU stands for a real one.

@pytest.mark.slots(2)
def test_marked(launch):
    assert launch({target("Net")!r}, "max_length.steps=2").summary["workers"] == 2
"""


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize(("flags", "device"), [(["--share-gpus", "--require-gpus"], "cuda"), ([], "simulated")])
def test_a_marked_test_gets_its_workers_on_one_gpu(pytester, monkeypatch, flags, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    pytester.makepyfile(SHARING_SUITE)
    result = pytester.runpytest_subprocess("--simulate-gpus", *flags, "--junitxml=junit.xml", timeout=180)
    result.assert_outcomes(passed=1)
    junit = Path("junit.xml").read_text()
    assert f'name="device" value="{device}"' in junit and junit.count('name="gpus" value="shared"') == 1


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--simulate-gpus"], ["--share-gpus"]])
def test_only_real_gpus_satisfy_require_gpus(pytester, monkeypatch, flags):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if "--simulate-gpus" in flags and is_simulated():
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("--require-gpus", *flags, "-k", "runs", timeout=180)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*needs 3 GPUs, and 0 can be seen*"])


def test_importing_the_package_or_the_plugin_costs_no_heavy_module():
    code = "import sys, launcher, launcher.testing.plugin; from launcher import Recipe, AMPConfig; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch", "hydra", "omegaconf", "numpy", "rich"}.isdisjoint(loaded)
