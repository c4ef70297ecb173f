"""`python -m launcher upload`: uploads a run that is not training, for example after its final upload has failed."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from launcher.cli.options import Parser
from launcher.config.compose.composer import compose
from launcher.config.compose.quoting import path_override
from launcher.config.schema import show
from launcher.config.stores import check_url
from launcher.errors import Refusal, TrainingError, refusal
from launcher.runs.folder import CONFIG, lock_folder
from launcher.runs.own_files import was_used
from launcher.runs.ownership import FolderToken
from launcher.runs.resume import LockedFolder
from launcher.storage.mirror import Downloaded
from launcher.storage.start import check_stores, make_mirror
from launcher.storage.uploader import Uploader


def main(arguments: list[str]) -> int:
    parser = Parser("upload", "Uploads a run folder to its upload_to. Add upload_to=URL to choose another place.")
    parser.add_argument("run", type=Path, metavar="RUN")
    flags, request = parser.parse_job(arguments)
    folder = flags.run.absolute()
    if not (folder / CONFIG).is_file():
        raise refusal(f"{folder} cannot be uploaded", f"It has no {CONFIG}.", "Give a run's folder.")
    if not was_used(folder):
        raise refusal(f"{folder} cannot be uploaded", f"No run has written its {CONFIG}.", "Give a run's folder.")
    # The run's code and data need not be on this machine, so the rest of the config is not checked.
    request = replace(request, overrides=[*request.overrides, path_override("resume", folder)])
    config = compose(request, check=False).config
    if config.upload_to is None:
        raise refusal(f"{folder} cannot be uploaded", "The run has no upload_to.", "Add upload_to=URL.")
    if problem := check_url("upload_to", config.upload_to):
        raise Refusal(problem)
    with ExitStack() as stack:
        lock = lock_folder(folder)
        locked = LockedFolder(config, folder, lock, FolderToken.create(folder), is_new=False, existed=True)
        stack.callback(locked.release)
        run_id = check_stores(config, lambda _: None).run_id
        mirror = make_mirror(config, locked.token.locate, run_id, Downloaded())
        uploader = Uploader(mirror, config, lambda text: print(text, file=sys.stderr))
        stack.callback(uploader.close)
        uploader.finish()
        uploader.wait()
    if error := uploader.error(folder):
        raise TrainingError(error)
    print(f"Uploaded {folder} to {show(config.upload_to)}.")
    return 0
