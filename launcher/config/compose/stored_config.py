"""The saved config of a run that is resumed from a URL."""

import tempfile
from pathlib import Path

from launcher.config.secrets import mark_secrets
from launcher.config.stores import check_url, open_store, split_checkpoint
from launcher.config.tree.interpolation import interpolate_key
from launcher.config.tree.layers import Tree
from launcher.config.yaml_file import read_yaml
from launcher.errors import Refusal, refusal
from launcher.object_store import StoreError, in_time, is_url


def read_stored_config(given: Tree) -> Tree | None:
    """The config.yaml at the URL in `given["resume"]`, or None if that is no URL. The run goes on uploading there."""
    if "://" not in str(given["resume"]) and not str(given["resume"]).startswith("${oc.env:"):
        return None
    if not is_url(interpolate_key(given, "resume")):
        return None
    written = {key: given[key] for key in ("resume", "storage_options") if given.get(key)}
    values = mark_secrets(written, {key: interpolate_key(given, key) for key in written})
    url, options = values["resume"], values.get("storage_options", {})
    if problem := check_url("resume", url):
        raise Refusal(problem)
    run, checkpoint = split_checkpoint(url)
    try:
        text = in_time(lambda: open_store(run, options).read("config.yaml"))
    except StoreError as error:
        raise error.as_refusal(f"resume={url}") from None
    if text is None:
        why = "There is no run at that URL: it has no config.yaml."
        raise refusal(f"resume={url}", why, "Give the URL that the run had as upload_to.")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_bytes(text)
        saved = read_yaml(path)
    # The run may have been copied to this URL, and its options were those of another machine.
    return saved | {"upload_to": None if checkpoint else given["resume"], "storage_options": {}}
