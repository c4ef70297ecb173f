"""The docs' examples run, and their links lead somewhere, and the reference is the code's."""

import json
import re
import runpy
import shlex
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launcher
from launcher.cli.main import main
from launcher.config.rules import RULES
from launcher.config.schema import ENTRIES
from scripts import reference
from tests.toys import distance

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
WRITTEN_PAGES = [path for path in PAGES if path.parent != reference.FOLDER]


def page(name):
    (path,) = [path for path in PAGES if path.stem == name]
    return path.read_text()


def blocks(name, language="python"):
    return [code for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", page(name), re.S | re.M) if kind == language]


def arguments(command):
    words = shlex.split(command)
    assert words[:3] == ["python", "-m", "launcher"]
    return words[3:]


def train_on_cpu(command, **settings):
    """Runs a page's command on the test process's fork server. `settings` replace the command's own."""
    overrides = [word for word in arguments(command) if re.split(r"[.=]", word)[0] not in settings]
    return launcher.train(*overrides, device="cpu", **settings)


def shape(output):
    """The lines without their numbers and paths. Of the progress lines, whose number varies, only the last is kept."""
    output = re.sub(r"^(Reading data takes|Speed:) .*\n", "", output, flags=re.M)  # Their words follow the clock.
    output = re.sub(r"^(step .*\n)+(?=step )", "", output, flags=re.M)
    output = re.sub(r"(folder: |resume=).*", r"\1PATH", output)
    return [" ".join(line.split()) for line in re.sub(r"\b\d+([.,:]\d+)*", "N", output).splitlines()]


def assert_prints(printed, shown):
    """The output has the shape that a page shows, the same first line and step counts, and the same validation loss."""
    assert shape(printed) == shape(shown)
    for same in (r"^Training .*", r"Completed .*\)"):
        assert re.search(same, printed)[0] == re.search(same, shown)[0]
    losses = [float(re.search(r"validation at step \d+: loss ([\d.]+)", text)[1]) for text in (printed, shown)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_the_reference_has_only_what_the_script_writes_now():
    stored = {path.name: path.read_text() for path in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), "Run python -m scripts.reference"


def test_the_reference_has_every_key_with_its_meaning_and_every_rule():
    meanings = {key: item.doc for key, _, item in reference.config_keys()}
    assert meanings.keys() == ENTRIES.keys()
    assert [key for key, meaning in meanings.items() if not meaning] == []
    pages = reference.pages()
    assert "| `seed` | `0` | a whole number from 0 to " in pages["keys.md"]
    assert re.search(r"^\| `compile` \| `false` \| true, false \| .+ \| reported \|$", pages["keys.md"], re.M)
    assert [rule.name for rule in RULES if rule.why not in pages["refusals.md"]] == []


def test_the_manual_stays_short():
    assert sum(len(path.read_text().split()) for path in WRITTEN_PAGES) <= 30_000


@pytest.mark.parametrize("path", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        prose = re.sub(r"^```.*?^```", "", linked.read_text(), flags=re.S | re.M) if anchor else ""
        headings = re.findall(r"^#+ (.*)", prose, re.M)
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_index_links_to_every_page():
    names = [str(path.relative_to(CHECKOUT / "docs")) for path in PAGES[1:]]
    assert [name for name in names if f"({name})" not in page("index")] == ["index.md"]


def test_the_files_that_the_manual_names_exist():
    roots = "|".join(path.parent.name for path in CHECKOUT.glob("launcher/*/__init__.py"))
    pattern = rf"`((?:{roots}|launcher|examples|recipes|scripts|tests)/[\w/.-]+\.(?:py|yaml|txt))`"
    named = {name for path in WRITTEN_PAGES for name in re.findall(pattern, path.read_text())}
    missing = [name for name in named if not any((CHECKOUT / top / name).exists() for top in ("", "launcher"))]
    assert named and missing == []


def test_the_pages_that_the_source_names_exist():
    files = [path for top in ("launcher", "recipes", "conf", "scripts") for path in (CHECKOUT / top).rglob("*")]
    texts = [path.read_text() for path in files if path.is_file() and path.suffix in ("", ".py", ".yaml")]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (CHECKOUT / name).exists()] == []


def test_the_map_of_the_code_has_every_folder():
    mapped = re.findall(r"^  (\w+)/ ", page("architecture"), re.M)
    assert sorted(mapped) == sorted(path.parent.name for path in CHECKOUT.glob("launcher/*/__init__.py"))


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## ([\d.]+)", (CHECKOUT / "CHANGELOG.md").read_text(), re.M)[1] == launcher.__version__


def test_the_readme_example_prints_what_the_readme_shows(capsys):
    Path("line.py").write_text(blocks("README")[0])
    run = train_on_cpu(blocks("README", "sh")[1])
    assert_prints(capsys.readouterr().out, blocks("README", "text")[0])
    assert (run.summary["skipped"], run.summary["loss_scale"]) == (4, 4096)
    assert {"model.safetensors", "metrics.jsonl", "checkpoints", "report.html"} <= {
        p.name for p in run.run_dir.iterdir()
    }


@pytest.fixture
def tutorial():
    """Saves the tutorial's files as the page says. Returns its commands and its outputs, each in the page's order."""
    files = re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)^```", page("tutorial"), re.S | re.M)
    assert [name for name, _ in files] == ["plain.py", "circle.py", "circle.yaml"]
    for name, text in files:
        Path(name).write_text(text)
    return blocks("tutorial", "sh"), blocks("tutorial", "text")


def test_the_tutorials_recipe_reaches_the_plain_scripts_result_on_1_and_8_slots(tutorial, capsys):
    (plain, one_slot, eight_slots, *_), (one_slot_output, eight_slots_output, *_) = tutorial
    runpy.run_path(shlex.split(plain)[1], run_name="__main__")
    one = train_on_cpu(one_slot)
    assert_prints(capsys.readouterr().out, one_slot_output)
    exec(blocks("tutorial")[-1], {})  # The page's own check that the weights are the script's.

    eight = train_on_cpu(eight_slots)
    assert_prints(capsys.readouterr().out, eight_slots_output)
    assert (eight.summary["world_size"], eight.summary["dtype"]) == (8, "fp16")
    assert eight.validation["loss"] == pytest.approx(one.validation["loss"], rel=0.01)


@pytest.mark.long
def test_the_tutorials_stopped_run_resumes_on_2_slots_with_the_same_weights(tutorial, cli):
    (*_, start, resume, _), (*_, stopped_output, _) = tutorial
    process, metrics = cli.start(*arguments(start)), Path("runs/long/metrics.jsonl")
    deadline = time.monotonic() + 180
    while not (metrics.exists() and metrics.stat().st_size):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    status, output = cli.finish(process)
    assert status == 128 + signal.SIGINT
    assert shape(output)[-3:] == shape(stopped_output)

    # The page's run is long so that a reader has time to press Ctrl-C. Here it ends 20 steps after the stop.
    steps = int(re.search(r"Step (\d+) is saved", output)[1]) + 20
    resumed = train_on_cpu(resume, max_length={"steps": steps})
    uninterrupted = train_on_cpu(start, max_length={"steps": steps}, run_dir="uninterrupted")
    assert (resumed.summary["world_size"], uninterrupted.summary["world_size"]) == (2, 8)
    assert [record["step"] for record in resumed.metrics("train")] == list(range(1, steps + 1))
    assert resumed.summary["checksum"] == uninterrupted.summary["checksum"]


@pytest.mark.long
def test_the_tutorials_sweep_gives_the_pages_table(tutorial, capsys):
    (*_, sweep), (*_, table) = tutorial
    assert main([*arguments(sweep), "device=cpu"]) == 0
    printed = shape(capsys.readouterr().out)[-6:]
    assert sorted(printed) == sorted(shape(table))  # Rounding may swap the two jobs that have the same learning rate.
    jobs = json.loads(Path("runs/sweep/sweep.json").read_text())["jobs"]
    shown = {row[-1]: float(row[4]) for row in map(str.split, table.splitlines()[1:5])}
    assert {job["folder"]: job["objective"] for job in jobs} == pytest.approx(shown, rel=0.01)
    assert Path("runs/sweep/report.html").exists()


@pytest.mark.long
def test_the_hand_written_loop_gives_the_launchers_bits_and_resumes(train, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (loop,) = blocks("own-code")
    Path("loop.py").write_text(loop)
    same = re.search(r"bit-identical to those of\s`python -m launcher (.*?)`", page("own-code"))[1]
    expected = train(*same.split()).state_dict()
    for first_line in ("1 ", "5 "):
        run = train("script=loop.py")
        assert (run.run_dir / "logs/rank-0.log").read_text().startswith(first_line)
        assert distance(load_file("model.safetensors"), expected) == 0
    assert len(loop.splitlines()) < 30


def test_moving_from_a_torchrun_script_keeps_the_weights(train):
    for name, code in zip(("train.py", "line.py"), blocks("migrating"), strict=True):
        Path(name).write_text(code)
    as_script, as_recipe = map(arguments, blocks("migrating", ""))
    train(*as_script)
    assert distance(train(*as_recipe).state_dict(), torch.load("model.pt")) < 1e-6


def save_files_of(name):
    for path, text in re.findall(r"`([\w./]+)`:\n\n```(?:yaml|python)\n(.*?)^```", page(name), re.S | re.M):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


@pytest.mark.long
def test_the_lightning_example_ends_with_lightnings_weights(cli):
    lightning = pytest.importorskip("lightning")
    save_files_of("lightning")
    status, output = cli(*arguments(blocks("lightning", "sh")[0]), "device=cpu")
    assert status == 0, output
    classes = runpy.run_path("lit.py")
    torch.manual_seed(0)
    module = classes["Regressor"](lr=0.1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=5, accelerator="cpu", **quiet).fit(module, classes["Points"]())
    torch.testing.assert_close(load_file("runs/first/model.safetensors"), dict(module.state_dict()))


@pytest.mark.long
def test_the_hydra_tree_builds_its_network(cli):
    save_files_of("hydra")
    status, output = cli(*arguments(blocks("hydra", "sh")[0]), "run_dir=run")
    assert status == 0 and "effective batch 32" in output, output
    assert load_file("run/model.safetensors")["0.weight"].shape == (128, 4)


@pytest.mark.long
def test_the_callback_example_clips_logs_and_stops():
    Path("line.py").write_text(blocks("README")[0])
    Path("watch.py").write_text(blocks("callbacks")[0])
    run = train_on_cpu(blocks("callbacks", "sh")[0])
    assert run.summary["ended_by"] == "stop" and run.validation["loss"] < 0.1
    assert run.state_dict()["weight"].max() <= 1
    assert {"clipped", "weights"} <= set(re.findall("<figcaption>(.*?)<", (run.run_dir / "report.html").read_text()))


@pytest.mark.long
def test_the_testing_example(pytester):
    pytester.makepyfile(blocks("testing")[0])
    pytester.runpytest_inprocess().assert_outcomes(passed=3, skipped=1)


@pytest.mark.long
def test_the_comparer_example(monkeypatch):
    from launcher.compare import ModelComparer

    compared, compare = [], ModelComparer.compare
    monkeypatch.setattr(ModelComparer, "compare", lambda self, **kw: (compare(self, **kw), compared.append(self)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    exec(blocks("compare")[0], {})
    assert [len(next(iter(each.largest_errors.values()))) > 0 for each in compared] == [True, True]
