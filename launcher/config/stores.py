"""The URLs of `upload_to` and `resume`: their checks, which need no network."""

import os
import re
from collections.abc import Mapping
from typing import Any

from launcher.config.schema import show
from launcher.config.secrets import plain_values
from launcher.errors import Problem, nearest
from launcher.object_store import Store, is_url

_EXAMPLES = "such as s3://bucket/run or file:///mnt/disk/run"
# These take no login in the URL. They would read it as a part of the bucket's name.
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs")


def open_store(url: str, options: Mapping[str, Any]) -> Store:
    return Store(url, plain_values(dict(options)))


def check_url(key: str, url: str) -> Problem | None:
    what = f"{key}={show(url)}"
    if not is_url(url):
        return Problem(what, "That is neither a URL nor an absolute path.", f"Give a URL, {_EXAMPLES}.")
    protocol, _, rest = url.partition("://")
    login = re.match(r"[^/@]*:[^@]*@", rest)
    if login and (protocol in _WITH_BUCKETS or "/" in login[0]):
        # The URL is left out, since a password with a slash is not recognized as a secret.
        fix = "Put the credentials into environment variables, such as AWS_ACCESS_KEY_ID, or into storage_options."
        return Problem(key, f"Its {protocol}:// URL has a login that cannot be used there.", fix)
    if not rest.strip("/") or "::" in rest.rpartition("]")[2] or ".." in rest.split("/"):
        return Problem(what, "The URL must name one folder, without `..` or `::`.", f"Give a URL {_EXAMPLES}.")
    if protocol in ("http", "https"):
        fix = "For an S3 server, give s3://BUCKET/RUN, and its address as storage_options.endpoint_url."
        return Problem(what, "Files cannot be listed or written over plain HTTP.", fix)
    return _check_protocol(what, protocol)


def _check_protocol(what: str, protocol: str) -> Problem | None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        guess = nearest(protocol, fsspec.available_protocols())
        fix = f"Did you mean {guess}://?" if guess else f"Give a URL {_EXAMPLES}."
        return Problem(what, f"fsspec knows no protocol {protocol}://.", fix)
    except ImportError as error:
        fix = 'Run: pip install "amp-launcher[s3]"' if protocol.startswith("s3") else f"{error}."
        return Problem(what, f"{protocol}:// needs a package that is not installed.", fix)
    return None


def absolute_url(url: str | None) -> str | None:
    """An absolute path as a URL, and a `file://` URL with an absolute path. Any other value stays as it is."""
    if url is None or not (url.startswith(("/", "~")) or (url.startswith("file://") and url != "file://")):
        return url
    return f"file://{os.path.abspath(os.path.expanduser(url.removeprefix('file://')))}"


def split_checkpoint(url: str) -> tuple[str, str | None]:
    """The URL of a run, and the name of the checkpoint in it if `url` names one."""
    match = re.fullmatch(r"(.*)/checkpoints/(step-\d+)/?", url)
    return (match[1], match[2]) if match else (url, None)
