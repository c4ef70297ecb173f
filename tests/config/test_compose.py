"""From the command line and files to a config, or to a refusal with the fix."""

import codecs
import inspect
from pathlib import Path

import pytest
import torch

from launcher import AMPConfig, Refusal
from launcher.config.arguments import OPTIMIZER_ARGUMENTS
from launcher.config.cluster import Cluster, first_host, read_cluster
from launcher.config.compose.composer import Request, compose
from launcher.config.rules import RULES, check_values
from launcher.config.schema import ENTRIES, Length
from launcher.config.setting import Allowed
from launcher.config.yaml_file import to_yaml


def config(*overrides, **request):
    return compose(Request(overrides, **request)).config


def refused(*overrides, **request):
    with pytest.raises(Refusal) as caught:
        config(*overrides, **request)
    return caught.value


def test_the_default_job_is_determineds_mnist():
    default = config()
    assert (default.slots, default.global_batch_size, default.max_length) == (1, 64, Length(batches=200))
    assert default.optimizer == {"_target_": "torch.optim.Adadelta", "lr": 1.0} and not default.amp.enabled


@pytest.mark.parametrize(
    ("overrides", "amp"),
    [
        ("amp=off", AMPConfig()),
        ("amp=default", AMPConfig.default()),
        ("amp=bf16", AMPConfig.bf16()),
        ("amp=fp16_static amp.init_scale=128", AMPConfig.fp16_static(128)),
        ("amp.level=o1", AMPConfig.default()),
        ("amp.dtype=float16", AMPConfig.default()),
        ("amp.enabled=true", AMPConfig.default()),
        ("amp=default amp.dtype=bf16", AMPConfig.bf16()),
    ],
)
def test_presets_and_spellings(overrides, amp):
    assert config(*overrides.split()).amp == amp


def test_o0_ignores_the_other_amp_keys_and_says_so():
    composed = compose(Request(["amp.level=O0", "amp.dtype=bf16", "amp.init_scale=4"]))
    assert not composed.config.amp.enabled and "ignoring amp.dtype, amp.init_scale" in composed.notes[0]
    assert not config("amp=default", "amp.enabled=false").amp.enabled
    assert not compose(Request(["amp.widen_weights=false", "amp.round_inputs=true"])).notes  # as in an older run


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("slot=8", "Did you mean slots?"),
        ("+slot=8", "Did you mean slots?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("amp.level=01", "amp.level=O1"),
        ("amp=O2", "amp.level=O2"),
        ("amp.levl=O1", "Did you mean amp.level?"),
        ("amp.ops.fp32=[sofmax] amp.level=O1", "softmax"),
        ("slots=0", "from 1 to 512"),
        ("slots=two", "or auto"),
        ("global_batch_size=1.5", "a whole number"),
        ("shuffle=maybe", "true or false"),
        ("clip_norm=nan", "a finite number above 0"),
        ("max_length=5", "max_length.batches"),
        ("validate.every=often", "2epochs"),
        ("device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("optimizer=adamm", "Did you mean optimizer=adam"),
        ("optimizer.momentum=0.9", "no argument momentum"),
        ("optimizer.lr=-1", "0 or more"),
        ("recipe=mnsit", "Did you mean recipe=mnist?"),
        ("recipe=missing.py:Net", "There is no file"),
        ("recipe.n_filter1=3", "Did you mean recipe.n_filters1?"),
        ("recipe.dropout1=lots", "a number"),
        ("recipe.data_dir=nowhere", "no such file"),
        ("config=missing.yaml", "cannot be read"),
        ("resume=nowhere", "no such file"),
        ("script=missing.py", "no such file"),
        ("+experiment=none_such", "experiment"),
        ("slots=1,2", "Add -m"),
        ("seed=${nothing}", "nothing"),
        ("hydra.no_such=1", "no_such"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(override, fix):
    assert fix in str(refused(*override.split()))


@pytest.mark.parametrize("key", [key for key, entry in ENTRIES.items() if isinstance(entry.get("allowed"), Allowed)])
def test_a_value_out_of_range_is_refused_with_an_example_that_is_allowed(key):
    example = ENTRIES[key]["example"]
    problem = check_values({key: "-1" if isinstance(example, str) else -1})[key]
    assert problem.why.startswith(f"{key} must be ") and problem.fix == f"For example, use {key}={example}."
    assert example is not None and check_values({key: example}) == {}


def test_simulated_gpus_take_a_memory_size_and_sync_batchnorm():
    job = config("device=simulated", "simulated_memory_gb=0.5", "sync_batchnorm=true", "drop_last=true")
    assert (job.device, job.simulated_memory_gb, job.tf32) == ("simulated", 0.5, None)
    for size in ("0", "inf", "nan"):
        assert "above 0, up to 1,000,000" in str(refused(f"simulated_memory_gb={size}"))


BREAKS = {
    "o3-aggregation": "amp.level=O3 aggregation_frequency=4",
    "determined-aggregation": "rules=determined amp.level=O1 aggregation_frequency=4 slots=2",
    "mode-level": "amp.precision_mode=force_fp16 amp.level=O2",
    "mode-dtype": "amp.precision_mode=force_fp16 amp.dtype=bf16",
    "ops-level": "amp.level=O2 amp.ops.fp32=[tanh]",
    "keep-fp32-o3": "amp.level=O3 amp.keep_fp32=[head]",
    "fp8-dtype": "amp.fp8=true amp=fp16",
    "fp8-ops": "amp.fp8=true amp.ops.fp32=[linear]",
    "keep-bf16-fp8": "amp.level=O1 amp.keep_bf16=[head]",
    "scale-bounds": "amp.level=O1 amp.init_scale=4 amp.min_scale=8",
    "one-length": "max_length.steps=1 max_length.epochs=1",
    "micro-batch-size": "micro_batch_size=65",
    "one-cut": "micro_batch_size=2 micro_batch_tokens=64",
    "tokens-cannot": "micro_batch_tokens=64 sync_batchnorm=true drop_last=true",
    "patience-validation": "early_stop.patience=2",
    "prune-length": "prune=asha max_time=1h max_length.batches=null",
    "sync-batchnorm-cpu": "sync_batchnorm=true device=cpu drop_last=true",
    "sync-batchnorm-idle": "sync_batchnorm=true",
    "reproducible-slot-free": "reproducible=true micro_batch_size=auto",
    "sharded-streams-auto": "loader.streams=sharded micro_batch_size=auto",
    "sharded-streams-records": "loader.streams=sharded max_length.records=10",
    "ddp-cannot": "exchange=ddp amp.level=O2",
    "compression-ddp": "gradient_compression=fp16 amp.level=O2",
    "shard-model-torch": "shard_model=true",
    "shard-model-reducer": "shard_model=node reproducible=true",
    "shard-model-auto": "shard_model=true micro_batch_size=auto",
    "shard-model-o3": "shard_model=true amp.level=O3",
    "rendezvous-needed": "nodes=1..2",
    "resume-folder": "resume=auto",
    "script-upload": f"script={__file__} upload_to=file:///store",
    "script-arguments": "script_args=[x]",
}


@pytest.mark.parametrize("rule", [rule.name for rule in RULES])
def test_each_rule_can_be_broken_by_itself(rule, monkeypatch):
    if rule.startswith("shard-model"):
        version = "2.9.1+cpu" if rule == "shard-model-torch" else "2.13.0"
        monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    assert [problem.rule for problem in refused(*BREAKS[rule].split()).problems] == [rule]


@pytest.mark.parametrize("sound", ["amp.level=O1 slots=8", "amp.level=O2 slots=8", "amp.level=O1 rules=determined"])
def test_amp_with_aggregation_runs_where_it_is_sound(sound):
    assert config("aggregation_frequency=4", *sound.split()).effective_batch == 256


def test_every_broken_rule_is_reported_at_once():
    assert len(refused("slot=8", "seed=-1", "amp.level=O3", "aggregation_frequency=2", "recipe.depth=1").problems) == 4


def test_precedence_is_schema_recipe_file_command_line():
    Path("net.py").write_text("class Net:\n def __init__(self, width=1, depth=1): pass")
    Path("net.yaml").write_text("seed: 1\nclip_norm: 1\nmax_restarts: 1\nrecipe: {width: 2}\nmax_length: {epochs: 3}")
    Path("mine.yaml").write_text("seed: 2\nclip_norm: 2\noptimizer: sgd")
    job = config("seed=3", "recipe=net.py:Net", "+recipe.depth=5", "config=mine.yaml", "max_length.steps=7")
    assert (job.seed, job.clip_norm, job.max_restarts, job.timeout) == (3, 2, 1, 600)
    assert job.recipe == {"_target_": f"{Path.cwd()}/net.py:Net", "width": 2, "depth": 5}
    assert job.max_length == Length(steps=7) and job.optimizer["_target_"] == "torch.optim.SGD"


def test_a_recipe_without_yaml_gets_adamw_and_one_epoch():
    job = config("recipe=tests.toys:Net", "optimizer.lr=0.5")
    assert job.optimizer == {"_target_": "torch.optim.AdamW", "lr": 0.5} and job.max_length == Length(epochs=1)


def test_numbers_may_be_in_quotes():
    Path("mine.yaml").write_text('seed: "3"\noptimizer: {lr: "1e-3"}\nrecipe: {n_filters1: "8", dropout1: "0.5"}')
    assert config("config=mine.yaml") == config(
        "seed=3", "optimizer.lr=1e-3", "recipe.n_filters1=8", "recipe.dropout1=0.5"
    )


def test_a_dotted_key_may_stand_beside_its_groups_choice():
    Path("mine.yaml").write_text("optimizer: sgd\noptimizer.lr: 0.5")
    assert config("config=mine.yaml").optimizer == {"_target_": "torch.optim.SGD", "lr": 0.5}


def test_scientific_notation_is_a_float_everywhere():
    Path("mine.yaml").write_text("optimizer:\n  lr: 1e-3\n")
    assert config("config=mine.yaml").optimizer["lr"] == config("optimizer.lr=1e-3").optimizer["lr"] == 0.001


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: f"---\n\n{text}\n\n".encode(),
    ],
    ids=["bom", "crlf", "utf-16", "unmarked utf-16-le", "unmarked utf-16-be", "utf-32", "blank"],
)
def test_ordinary_variants_of_a_file_read_alike(encode):
    Path("conf/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults:\n  - override /amp: bf16\nseed: 4\n"
    Path("conf/experiment/mine.yaml").write_bytes(encode(text))
    Path("plain.yaml").write_bytes(encode("amp: bf16\nseed: 4\n"))
    expected = config("amp=bf16", "seed=4")
    assert config("+experiment=mine", config_dirs=[Path("conf")]) == config("config=plain.yaml") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("amp:\n\tlevel: O1", "line 2"),
        ("seed:\xa01\nslots: 2", "no-break spaces"),
        ("- a\n- b", "key: value"),
        ("seed: 1\nseed: 2", "duplicate"),
        ("nodes: 1:2", "1:2"),
        ("x" * 2**21, "too large"),
        ("a0: &a0 [0,0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n},*a{n}]\n" for n in range(30)), "expands"),
    ],
    ids=["tab", "no-break space", "list", "twice", "sexagesimal", "large", "aliases"],
)
def test_a_bad_file_is_named(text, words):
    Path("bad.yaml").write_text(text, encoding="utf-8")
    assert words in str(refused("config=bad.yaml"))


def test_a_users_root_config_may_have_any_name():
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("defaults:\n  - recipe: gpt\n  - _self_\nslots: 3\n")
    assert config(config_dirs=[Path("conf")], config_name="train") == config("recipe=gpt", "slots=3")
    Path("conf/config.yaml").write_text("slots: 3\n")
    for name in ("config", "config.yaml", None):
        assert config(config_dirs=[Path("conf")], config_name=name) == config("slots=3")
    Path("conf/train.yaml").write_text("defaults: [config, _self_]\nseed: 2\n")
    assert config(config_dirs=[Path("conf")], config_name="train") == config("slots=3", "seed=2")


def test_a_saved_config_starts_the_same_run_in_another_folder():
    job = config("recipe=gpt", "amp.level=O2", "slots=2", "run_dir=a b (1)", r"recipe.text_field='\${x}'")
    Path("config.yaml").write_text(to_yaml(job))
    assert job.run_dir == str(Path("a b (1)").absolute()) and job.recipe["text_field"] == "${x}"
    assert vars(config("config=config.yaml")) == vars(job) | {"run_dir": None}
    assert config("config=config.yaml", "amp.dtype=bf16").amp.init_scale == 1


def test_hydras_run_dir_is_the_run_folder():
    assert config("seed=3", "hydra.run.dir=runs/${seed}").run_dir == str(Path("runs/3").absolute())


@pytest.mark.parametrize("target", OPTIMIZER_ARGUMENTS)
def test_the_optimizers_arguments_are_torchs(target):
    signature = inspect.signature(getattr(torch.optim, target.rpartition(".")[2]))
    assert set(OPTIMIZER_ARGUMENTS[target]) == signature.parameters.keys() - {"params"}


SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NNODES": "2", "SLURM_STEP_NODELIST": "gpu[03-04]"}


def test_srun_gives_nodes_and_rendezvous_and_a_folder_to_resume():
    job = config("slots=4", "resume=auto", cluster=read_cluster(SRUN))
    assert (job.slots, job.nodes, job.rendezvous, Path(job.run_dir).name) == (4, 2, "gpu03:15217", "slurm-7")


def test_a_requeued_job_resumes_its_folder():
    assert config("run_dir=run", cluster=read_cluster(SRUN | {"SLURM_RESTART_COUNT": "1"})).resume == "auto"


def test_slurms_tasks_are_the_slots():
    cluster = read_cluster(SRUN | {"SLURM_TASKS_PER_NODE": "2(x2)", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"})
    assert (config(cluster=cluster).slots, cluster.rank, cluster.world_size) == (2, 3, 4)
    assert "slots=3" in str(error := refused("slots=3", cluster=cluster)) and "2 tasks per node" in str(error)


def test_no_cluster_and_host_lists():
    assert read_cluster({"RANK": "1"}) == Cluster()
    assert [first_host(hosts) for hosts in ("a,b", "n[08,11-12],x", "r[1-2]n[3-4]")] == ["a", "n08", "r1n3"]


def test_a_callbacks_short_form_takes_arguments_in_either_order():
    Path("own.py").write_text("class Halt: ...")
    words = ["callbacks.halt=own.py:Halt", "callbacks.halt.goal=1"]
    expected = {"halt": {"_target_": f"{Path.cwd()}/own.py:Halt", "goal": 1}}
    assert config(*words).callbacks == config(*words[::-1]).callbacks == expected


def test_an_empty_config_file_is_refused():
    Path("job.yaml").touch()
    assert "That file is empty" in str(refused("config=job.yaml"))
