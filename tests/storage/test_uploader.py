"""The uploader with a store that is slow, down or interrupted. The checkpoints are small files, and no job runs."""

import itertools
import json
import shutil
import threading
from pathlib import Path

import pytest

from launcher import Refusal
from launcher.config.schema import Checkpoint, Config
from launcher.object_store import Store, StoreError
from launcher.runs import checkpoints
from launcher.storage import uploader as uploading
from launcher.storage.download import download_run
from launcher.storage.mirror import Downloaded, Mirror, PlaceTaken
from launcher.storage.uploader import Uploader
from tests.toys import until


class Watched(Store):
    """A store in the folder `store`. It calls `before(name)` before each change."""

    def __init__(self, before=lambda name: None):
        super().__init__(f"file://{Path('store').absolute()}", {})
        self.before, self.uploaded = before, []

    def upload(self, file, name):
        self.before(name)
        super().upload(file, name)
        self.uploaded.append(name)

    def copy(self, name, new_name):
        self.before(new_name)
        super().copy(name, new_name)

    def remove(self, name):
        self.before(name)
        super().remove(name)


@pytest.fixture(autouse=True)
def run_folder(elsewhere, monkeypatch):
    monkeypatch.setattr(uploading, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(uploading, "_FIRST_RETRY_SECONDS", 0.01)
    Path("run").mkdir()
    Path("run/config.yaml").write_text("seed: 0\n")
    Path("run/.upload.json").write_text('{"run": "ours"}')


def save(step, state="", best=None, keep=1):
    partial = Path("run/checkpoints", checkpoints.partial_name(step))
    partial.mkdir(parents=True)
    (partial / "weights").write_text(f"weights {step}")
    (partial / "state").write_text(f"state {step}{state}")
    Path("run/metrics.jsonl").write_text(f'{{"step": {step}}}\n')
    files = {path.name: checkpoints.describe_file(path) for path in partial.iterdir()}
    checkpoints.complete(partial, step, files, {"best_step": best, "world_size": 1})
    checkpoints.prune(partial.parent, keep, [best])


def mirror(store=None, keep=1):
    return Mirror(store or Watched(), Path("run").absolute, keep, Downloaded())


def started(store, warnings, keep=1, grace=0.1, timeout=600):
    config = Config(upload_to=store.url, checkpoint=Checkpoint(keep=keep), grace_seconds=grace, timeout=timeout)
    uploader = Uploader(mirror(store, keep), config, warnings.append)
    uploader.start()
    return uploader


def finished(uploader):
    uploader.finish()
    uploader.wait()
    return uploader.error(Path("run"))


def stored():
    return sorted(path.name for path in Path("store/checkpoints").iterdir())


def resumed_state(warn=lambda text: None):
    """The state that a new machine would get."""
    shutil.rmtree("new", ignore_errors=True)
    download_run(Watched(), Path("new").absolute(), None, warn)
    return (checkpoints.latest_intact(Path("new/checkpoints"), print) / "state").read_text()


def test_a_slow_store_finishes_a_removed_checkpoint_and_skips_to_the_latest_and_the_best():
    waiting, go_on, warnings = threading.Event(), threading.Event(), []
    store = Watched(lambda name: "step-1/" in name and (waiting.set(), go_on.wait(60)))
    save(1)
    uploader = started(store, warnings, keep=3)
    assert waiting.wait(60)
    for step in range(2, 6):
        save(step, best=min(step, 3))
    assert list(checkpoints.list_checkpoints(Path("run/checkpoints"))) == [5, 3]
    go_on.set()
    until(Path("store/checkpoints/step-3/manifest.json").exists)
    assert finished(uploader) is None and warnings == []
    assert stored() == ["step-1", "step-3", "step-5"]
    assert [checkpoints.find_damage(path) for path in Path("store/checkpoints").iterdir()] == [None] * 3
    order = store.uploaded
    assert order.index("metrics.jsonl") < order.index("checkpoints/step-1/manifest.json")
    assert order.count("config.yaml") == 1


@pytest.mark.parametrize("step, expected", [(2, "state 2!"), (1, "state 1!")], ids=["next step", "same step"])
def test_wherever_an_upload_is_cut_the_store_has_a_whole_checkpoint(step, expected):
    save(1)
    mirror().update(is_final=False)
    shutil.copytree("store", "before")
    save(step, "!")
    states = []
    for cut in itertools.count():
        shutil.rmtree("store")
        shutil.copytree("before", "store")
        changes = itertools.count()

        def die(name, cut=cut, changes=changes):
            if next(changes) == cut:
                raise StoreError("killed")

        try:
            mirror(Watched(die)).update(is_final=False)
            break
        except StoreError:
            states.append(resumed_state())
        mirror().update(is_final=False)
        assert stored() == [f"step-{step}"] and resumed_state() == expected
    assert [state for state, _ in itertools.groupby(states)] == ["state 1", expected]


def test_a_store_that_is_down_gives_one_warning_and_is_caught_up():
    failures, warnings, is_down = [], [], True

    def fail(name):
        if is_down:
            failures.append(name)
            raise StoreError("no route to ftp://me:hunter22@host")

    uploader = started(Watched(fail), warnings)
    save(1)
    until(lambda: len(failures) > 3)
    is_down = False
    until(Path("store/checkpoints/step-1/manifest.json").exists)
    is_down = True
    save(2)
    error = finished(uploader)
    assert len(warnings) == 1 and "The run goes on" in warnings[0] and "hunter22" not in warnings[0] + error
    assert "no route" in error and "the local copy is in run" in error and "python -m launcher upload run" in error
    assert resumed_state() == "state 1"


def test_a_final_upload_that_hangs_is_given_up():
    go_on = threading.Event()
    error = finished(started(Watched(lambda name: go_on.wait(60)), [], timeout=0.05))
    go_on.set()
    assert "has not answered for 0.05 seconds" in error


def test_secrets_links_and_an_early_summary_stay_local():
    save(1)
    Path("private").write_text("private")
    Path("run/export/inner").mkdir(parents=True)
    Path("run/link").symlink_to(Path("private").absolute())
    Path("run/export/up").symlink_to(Path().absolute())
    for name in (".secrets.json", "export/.secrets.json", ".owner", "summary.json", "export/inner/a [1]*.bin"):
        Path("run", name).write_text("{}")
    Path("run/rank-0.log").write_bytes(b"GET https://host/data?token=abcdef123 \xff\n")
    store = Watched()
    (ours := mirror(store)).update(is_final=False)
    results = {name for name in store.sizes() if not name.startswith("checkpoints/")}
    assert results == {".upload.json", "config.yaml", "metrics.jsonl", "rank-0.log", "export/inner/a [1]*.bin"}
    assert store.read("rank-0.log") == b"GET https://host/data?token=*** \xff\n"
    ours.update(is_final=True)
    assert store.uploaded[-1] == "summary.json"
    mirror().update(is_final=False)
    assert not Path("store/summary.json").exists()


def test_files_of_another_run_or_a_later_launch_are_not_overwritten():
    save(1)
    first, behind = mirror(), mirror()
    first.update(is_final=False)
    save(2)
    mirror().update(is_final=False)
    save(3)
    with pytest.raises(PlaceTaken, match="resumed somewhere else"):
        first.update(is_final=False)
    with pytest.raises(PlaceTaken, match="has step 2 of this run"):
        behind.update(is_final=False)
    Path("run/.upload.json").write_text('{"run": "another"}')
    warnings = []
    uploader = started(Watched(), warnings)
    until(lambda: warnings)
    assert "files of another run" in warnings[0] and "files of another run" in finished(uploader)
    assert stored() == ["step-2"]


def test_a_local_checkpoint_that_is_damaged_does_not_replace_a_good_one():
    save(1, keep=2)
    mirror().update(is_final=False)
    save(2, keep=2)
    Path("run/checkpoints/step-2/state").write_text("STATE 2")
    mirror().update(is_final=True)
    assert stored() == ["step-1"]


def test_a_download_passes_over_damage_and_refuses_if_nothing_is_left():
    ours = mirror(keep=5)
    for step in range(1, 6):
        save(step)
        ours.update(is_final=False)
    Path("store/checkpoints/step-5/manifest.json").unlink()
    Path("store/checkpoints/step-4/weights").write_text("cut")
    Path("store/checkpoints/step-3/state").write_text("STATE 3")
    Path("store/checkpoints/step-2/manifest.json").write_text('{"files": {')
    said = []
    assert resumed_state(said.append) == "state 1"
    reasons = ["did not finish", "has the wrong size", "does not match its checksum", "is unreadable"]
    said = [text for text in said if "Using step-1 instead" in text]
    assert all(reason in text for reason, text in zip(reasons, said, strict=True))

    manifest = json.loads((path := Path("store/checkpoints/step-1/manifest.json")).read_text())
    path.write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(Refusal, match="has format 99"):
        resumed_state()
    path.write_text(json.dumps(manifest | {"files": {"../../config.yaml": {"bytes": 8}}}))
    with pytest.raises(Refusal, match="no checkpoint at file:"):
        resumed_state()
