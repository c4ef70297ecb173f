"""The files under one fsspec URL, such as s3://bucket/run. fsspec is imported only when a store is used."""

import io
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

from launcher.background import in_background
from launcher.errors import Refusal, refusal
from launcher.redaction import redact

T = TypeVar("T")

# Before a job starts, a store that has not answered after this long counts as down.
ANSWER_SECONDS = 30.0
# A wrong URL, option or login causes these errors, named by their class or by S3's code. After any other error, trying
# again may help.
_MISTAKES = {
    *("PermissionError", "FileNotFoundError", "FileExistsError", "NotADirectoryError", "IsADirectoryError"),
    *("TypeError", "ValueError", "NotImplementedError", "ImportError"),
    *("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound"),
    *("SSOError", "TokenRetrievalError", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed"),
    *("InvalidBucketName", "PermanentRedirect"),
}
_PART_BYTES, _CHUNK_BYTES = 50 * 2**20, 2**20
# Computing a checksum, or filling the buffers of a connection that hangs, takes less time than this.
_BURST_SECONDS = 1.0


def is_url(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]*://", value) is not None


def join_url(url: str, name: str) -> str:
    place, mark, query = url.partition("?")
    return f"{place.rstrip('/')}/{name}{mark}{query}"


class StoreError(Exception):
    """A call to a store has failed. `is_down` if the same call may work later."""

    def __init__(self, reason: str, is_down: bool = True) -> None:
        super().__init__(redact(" ".join(reason.split()).rstrip(".")))
        self.is_down = is_down

    def as_refusal(self, what: str) -> Refusal:
        if self.is_down:
            return refusal(what, f"The store does not answer: {self}.", "Check its address, or try again later.")
        fix = "Check the URL, that its bucket exists, your credentials, and storage_options."
        return refusal(what, f"The store cannot be used: {self}.", fix)


def in_time(call: Callable[[], T]) -> T:
    """The result of `call`, or a `StoreError` after `ANSWER_SECONDS`. A store's own retries can take many minutes."""
    answer = in_background("store", call)
    if not wait([answer], ANSWER_SECONDS).done:
        raise StoreError(f"no answer within {ANSWER_SECONDS:g} seconds")
    return answer.result()


class _WatchedBody(io.BufferedReader):
    """The body of a request to S3. It calls `on_flow` while the store takes its bytes."""

    def __init__(self, data: bytes, on_flow: Callable[[], None]) -> None:
        super().__init__(io.BytesIO(data))
        self._on_flow, self._since = on_flow, time.monotonic()

    def read(self, size: int | None = -1) -> bytes:
        if not self.tell():
            self._since = time.monotonic()
        elif time.monotonic() - self._since > _BURST_SECONDS:
            self._on_flow()
        return super().read(size)


class Store:
    """Reads and writes whole files, by their names relative to the URL. Every method raises `StoreError`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self._options = url, options
        self.answered_at = time.monotonic()  # when the store last finished a call, or took bytes of a file

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # fsspec would keep a listing for good, and would share one connection with the user's code.
        options = {**self._options, "use_listings_cache": False, "skip_instance_cache": True}
        filesystem, root = url_to_fs(str(self.url), **options)
        if _is_s3(filesystem):
            # s3fs reports an upload's progress only after each 50 or 100 MiB, and that of a copy never.
            events = filesystem.connect().meta.events
            for call in ("PutObject", "UploadPart"):
                events.register_first(f"before-parameter-build.s3.{call}", self._watch_body)
            events.register("after-call.s3.UploadPartCopy", self._note_answer)
        return filesystem, root.rstrip("/")

    def _watch_body(self, params: dict[str, Any], **_: object) -> None:
        if isinstance(params.get("Body"), bytes) and params["Body"]:
            params["Body"] = _WatchedBody(params["Body"], self._note_answer)

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            filesystem, root = self._connection
            yield filesystem, f"{root}/{name}" if name else root
        except StoreError:
            raise
        except Exception as error:
            # A connection keeps its credentials. The next call makes a new one, which finds those that were renewed.
            vars(self).pop("_connection", None)
            raise StoreError(f"{type(error).__name__}: {error}", not _is_mistake(error)) from None
        self._note_answer()

    def _note_answer(self, *_: object, **__: object) -> None:
        self.answered_at = time.monotonic()

    def is_empty(self) -> bool:
        with self._at("") as (filesystem, root), suppress(FileNotFoundError):
            # Some tools make an empty object whose name ends in a slash, to stand for a folder.
            entries = _list_s3(filesystem, f"{root}/") if _is_s3(filesystem) else filesystem.ls(root, detail=True)
            return all(each["name"].rstrip("/") == root and not each["size"] for each in entries)
        return True

    def sizes(self) -> dict[str, int]:
        """The size of every file, by its name."""
        with self._at("") as (filesystem, root), suppress(FileNotFoundError):
            if _is_s3(filesystem):
                found = {each["name"]: each for each in _list_s3(filesystem, f"{root}/")}.items()
            else:
                found = filesystem.find(root, detail=True).items()
            inside = ((path, info) for path, info in found if path.startswith(f"{root}/") and not path.endswith("/"))
            return {path[len(root) + 1 :]: info["size"] for path, info in inside if info["type"] == "file"}
        return {}

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        with self._at(name) as (filesystem, path), suppress(FileNotFoundError):
            # A failed HEAD gives no reason. And S3 says "forbidden" for a missing file, unless the login may list all.
            if not _is_s3(filesystem) or any(each["name"] == path for each in _list_s3(filesystem, path)):
                return bytes(filesystem.cat_file(path))
        return None

    def parts(self, name: str) -> list[range]:
        """The ranges of bytes in which to fetch a file."""
        with self._at(name) as (filesystem, path):
            size, step = filesystem.size(path), getattr(filesystem, "default_block_size", _PART_BYTES)
            return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def read_part(self, name: str, part: range) -> bytes:
        with self._at(name) as (filesystem, path):
            data = filesystem.cat_file(path, start=part.start, end=part.stop)
            if len(data) != len(part):
                raise OSError(f"{name} has sent {len(data):,} bytes for a part of {len(part):,}")
            return data

    def write(self, name: str, data: bytes) -> None:
        with self._replacing(name) as (filesystem, path):
            filesystem.pipe_file(path, data)

    def upload(self, file: Path, name: str) -> None:
        from fsspec.callbacks import Callback

        with self._replacing(name) as (filesystem, path):
            if _has_objects(filesystem):
                # Not `open(path, "wb")`, which stores what it has got so far when an error interrupts it.
                filesystem.put_file(str(file), path, callback=Callback(hooks={"answer": self._note_answer}))
            else:
                self._write_chunks(file.open("rb"), filesystem, path)

    def copy(self, name: str, new_name: str) -> None:
        with self._at(name) as (_, source), self._replacing(new_name) as (filesystem, path):
            if _has_objects(filesystem):
                filesystem.cp_file(source, path)
            else:
                self._write_chunks(filesystem.open(source, "rb"), filesystem, path)

    def _write_chunks(self, source: IO[bytes], filesystem: Any, path: str) -> None:
        """fsspec's own copy reports no progress there, so a slow disk would look like one that hangs."""
        with source, filesystem.open(path, "wb") as target:
            while chunk := source.read(_CHUNK_BYTES):
                target.write(chunk)
                self._note_answer()

    @contextmanager
    def _replacing(self, name: str) -> Iterator[tuple[Any, str]]:
        """The path to write to, so that a reader finds the old file or the new one, and never a part."""
        with self._at(name) as (filesystem, path):
            if _has_objects(filesystem):
                yield filesystem, path
                return
            folder, file = posixpath.split(path)
            filesystem.makedirs(folder, exist_ok=True)
            yield filesystem, f"{folder}/.{file}.partial"
            filesystem.mv(f"{folder}/.{file}.partial", path)

    def remove(self, name: str) -> None:
        """Also removes the file's folder, if that is empty now."""
        with self._at(name) as (filesystem, path):
            with suppress(FileNotFoundError):
                filesystem.rm_file(path)
            if "/" in name and not _has_objects(filesystem):
                with suppress(Exception):
                    filesystem.rmdir(posixpath.dirname(path))

    def drop_unfinished_parts(self) -> None:
        """S3 keeps the parts of a large file whose upload was killed. No listing shows them, but they cost money."""
        with suppress(StoreError), self._at("") as (filesystem, root):
            if _is_s3(filesystem):
                bucket, _, key = root.partition("/")
                found = filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key and f"{key}/")
                for upload in found.get("Uploads", []):
                    filesystem.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def _is_mistake(error: Exception) -> bool:
    response = getattr(error.__cause__, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return not _MISTAKES.isdisjoint([code, *(kind.__name__ for kind in type(error).__mro__)])


def _is_s3(filesystem: Any) -> bool:
    return hasattr(filesystem, "call_s3")


def _list_s3(filesystem: Any, start: str) -> Iterator[dict[str, Any]]:
    """The files whose path begins with `start`. s3fs would also look above it, where the login may have no rights."""
    bucket, _, prefix = start.partition("/")
    arguments = {"Bucket": bucket, "Prefix": prefix, **filesystem.req_kw}
    while True:
        page = filesystem.call_s3("list_objects_v2", **arguments)
        for each in page.get("Contents", []):
            yield {"name": f"{bucket}/{each['Key']}", "size": each["Size"], "type": "file"}
        if not page.get("IsTruncated"):
            return
        arguments["ContinuationToken"] = page["NextContinuationToken"]


def _has_objects(filesystem: Any) -> bool:
    """Whether it is an object store, which has no folders and shows a file only when it is whole.

    Those are the asynchronous ones among fsspec's file systems. On S3, making a folder could make a bucket.
    """
    return bool(filesystem.async_impl)
