"""A store on moto's S3 server, behind the policies, logins and links that real ones have."""

import io
import itertools
import logging
import os
import socket
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from launcher import Refusal, object_store
from launcher.config.schema import Config
from launcher.object_store import Store, StoreError
from launcher.storage import download, uploader
from launcher.storage.mirror import Downloaded
from launcher.storage.start import check_stores, make_mirror

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")

pytestmark = pytest.mark.long

URL = "s3://bucket/team/run"


@pytest.fixture
def server(monkeypatch):
    """A test replaces `server.answer`, which passes a request on to `server.moto`."""
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = serving.make_server("127.0.0.1", 0, lambda *request: server.answer(*request), threaded=True)
    server.answer = server.moto = moto_server.create_backend_app("s3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    server.files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
    server.files.mkdir("bucket")
    yield server
    server.answer = server.moto
    server.files.rm("bucket", recursive=True)
    server.shutdown()


def error(request, respond, status, code):
    """As in S3, the answer to a HEAD has no body, and so no code."""
    respond(status, [("Content-Type", "application/xml")])
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return [b"" if request["REQUEST_METHOD"] == "HEAD" else body.encode()]


def test_rights_under_the_url_are_enough_to_upload_and_to_resume(server, train):
    denied = []

    def answer(request, respond):
        key = request["PATH_INFO"].removeprefix("/bucket").lstrip("/")
        if not (key or parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]).startswith("team/run/"):
            denied.append(key or request["QUERY_STRING"])
            return error(request, respond, "403 Forbidden", "AccessDenied")
        # A login that may not list the whole bucket is not told that a file is missing.
        return server.moto(request, lambda status, *rest: respond(status.replace("404", "403"), *rest))

    server.answer = answer
    job = ("recipe=tests.toys:Net", "global_batch_size=8")
    first = train(*job, "max_length.steps=2", "grace_seconds=2", f"upload_to={URL}", slots=1)
    assert server.files.cat("bucket/team/run/model.safetensors") == (first.run_dir / "model.safetensors").read_bytes()
    assert train("max_length.steps=3", resume=URL, slots=1).metrics()[:2] == first.metrics() and denied == []


def test_a_listing_has_all_its_pages(server, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    store = Store(URL, {})
    server.files.pipe({"bucket/team/run-2/a": b"other"})
    assert store.is_empty() and store.sizes() == {}
    for size, name in enumerate(("a", "ab", "b/c", "d", "e")):
        store.write(name, bytes(size))
    assert store.sizes() == {"a": 0, "ab": 1, "b/c": 2, "d": 3, "e": 4} and not store.is_empty()
    assert [store.read(name) for name in ("a", "ab", "b")] == [b"", b"\0", None]


@pytest.fixture
def log_in(server, monkeypatch):
    """Writes a token into the credentials file. The server refuses all others with `code`."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    def log_in(token, accepted, code="ExpiredToken"):
        keys = f"aws_access_key_id=made-up\naws_secret_access_key=made-up\naws_session_token={token}"
        Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(f"[default]\n{keys}\n")
        server.answer = lambda request, respond: (
            server.moto(request, respond)
            if request.get("HTTP_X_AMZ_SECURITY_TOKEN") == accepted
            else error(request, respond, "400 Bad Request", code)
        )

    return log_in


def test_a_renewed_token_is_read(log_in, monkeypatch):
    monkeypatch.setattr(download, "_RETRY_SECONDS", (0, 0))
    log_in("first", accepted="first")
    (store := Store(URL, {})).write("file", b"1")
    log_in("second", accepted="second")
    with pytest.raises(StoreError, match="ExpiredToken"):
        store.write("file", b"2")
    store.write("file", b"2")
    log_in("third", accepted="third")
    download.fetch_file(store, "file", Path("file"))
    assert Path("file").read_bytes() == b"2"


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken", "TokenRefreshRequired"])
def test_a_bad_token_is_refused(log_in, code):
    log_in("old", accepted="new", code=code)
    with pytest.raises(Refusal, match=f"cannot be used: .*{code}"):
        check_stores(Config(upload_to=URL, run_dir="run"), pytest.fail)


def stopped_upload(url, size, monkeypatch):
    """The error of a stopped job's final upload, which may be silent for 3 seconds."""
    monkeypatch.setattr(uploader, "_LEAST_CALL_SECONDS", 3)
    Path("run").mkdir()
    Path("run/model.safetensors").write_bytes(bytes(size))
    config = Config(upload_to=url, grace_seconds=1)
    upload = uploader.Uploader(make_mirror(config, Path("run").absolute, "id", Downloaded()), config, pytest.fail)
    upload.hurry()
    upload.finish()
    upload.wait()
    return upload.error(Path("run"))


def test_an_upload_goes_on_while_its_bytes_flow(server, monkeypatch):
    def answer(request, respond):
        if (size := int(request.get("CONTENT_LENGTH") or 0)) > 2**20:
            chunks = [(time.sleep(0.1), request["wsgi.input"].read(2**20))[1] for _ in range(size // 2**20)]
            request["wsgi.input"] = io.BytesIO(b"".join(chunks))
        return server.moto(request, respond)

    server.answer = answer
    assert stopped_upload(URL, 50 * 2**20, monkeypatch) is None
    assert server.files.size("bucket/team/run/model.safetensors") == 50 * 2**20


def test_an_upload_goes_on_while_a_slow_disk_takes_its_bytes(monkeypatch):
    from fsspec.implementations.local import LocalFileOpener

    monkeypatch.setattr(LocalFileOpener, "write", lambda self, data: (time.sleep(0.2), self.f.write(data))[1])
    monkeypatch.setattr(object_store, "_CHUNK_BYTES", 100)
    assert stopped_upload(f"file://{Path('store').absolute()}", 2000, monkeypatch) is None
    assert Path("store/model.safetensors").read_bytes() == bytes(2000)


def test_sending_a_file_again_and_again_is_no_progress(server):
    attempts = []

    def answer(request, respond):
        request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        time.sleep(1.1)
        attempts.append(store.answered_at)
        return error(request, respond, "503 Slow Down", "SlowDown" if len(attempts) < 3 else "AccessDenied")

    server.answer, store = answer, Store(URL, {})
    with pytest.raises(StoreError):
        store.write("file", bytes(2**20))
    assert attempts == [attempts[0]] * 3


def test_only_the_part_that_was_cut_is_fetched_again(server):
    asked, replies = Counter(), itertools.count(1)

    def answer(request, respond):
        body = b"".join(server.moto(request, respond))
        asked.update([request["HTTP_RANGE"]] if "HTTP_RANGE" in request else [])
        is_cut = "HTTP_RANGE" in request and next(replies) % 20 == 0
        yield body[: len(body) // 2] if is_cut else body
        if is_cut:
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    store, data = Store(URL, {"default_block_size": 2**16}), os.urandom(2**21 - 5)
    store.write("weights", data)
    server.answer = answer
    download.fetch_file(store, "weights", Path("weights"))
    assert Path("weights").read_bytes() == data and sorted(asked.values()) == [1] * 31 + [2]
