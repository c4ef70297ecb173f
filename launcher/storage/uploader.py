"""The thread that uploads a run while it trains. It only reads the run folder, so no step ever waits for it."""

import math
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import Config, show
from launcher.errors import Refusal, TrainingError
from launcher.object_store import StoreError
from launcher.redaction import redact
from launcher.storage.mirror import Mirror, PlaceTaken

_POLL_SECONDS = 0.2
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30.0
# After a stop signal, a call to the store gets `grace_seconds`, but at least this long.
_LEAST_CALL_SECONDS = 10.0


def describe_outage(url: str, reason: object) -> str:
    return f"Cannot upload to {show(url)}: {reason}. The run goes on, and the upload is tried again."


class Uploader:
    """Uploads once at the start, after each new checkpoint, and at the end. A failed upload is tried again.

    Each upload takes the checkpoint that is the latest when it begins, so a slow store skips some.
    """

    def __init__(self, mirror: Mirror, config: Config, warn: Callable[[str], None], has_warned: bool = False) -> None:
        self._mirror, self._config, self._warn, self._has_warned = mirror, config, warn, has_warned
        self.url = show(config.upload_to)
        self._finishing, self._closed = threading.Event(), False
        self._finishing_since, self._call_seconds = math.inf, config.timeout
        self._reason: str | None = None  # of the last failure
        self._has_succeeded = False
        # A daemon, so that a store that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._serve, name="upload", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self) -> None:
        if not self.has_started:
            self._thread.start()

    def finish(self) -> None:
        """Asks for the final upload. Nothing in the run folder may change after this."""
        self._finishing_since = time.monotonic()
        self._finishing.set()
        self.start()

    def hurry(self) -> None:
        """After a stop signal: waits less long for a store that does not answer."""
        self._call_seconds = max(self._config.grace_seconds, _LEAST_CALL_SECONDS)

    def close(self) -> None:
        """Gives up. The upload ends after its current file."""
        self._closed = True
        self._finishing.set()

    def is_done(self) -> bool:
        """After `finish`: whether the final upload has succeeded or failed."""
        quiet = time.monotonic() - max(self._finishing_since, self._mirror.store.answered_at)
        if self._thread.is_alive() and quiet > self._call_seconds:
            self._reason = self._reason or f"the store has not answered for {self._call_seconds:g} seconds"
            self.close()
        return self._closed or not self._thread.is_alive()

    def wait(self) -> None:
        while not self.is_done():
            self._thread.join(_POLL_SECONDS)

    def error(self, folder: Path) -> str | None:
        """Once it is done: the message for the user, or None if all is uploaded."""
        if self._has_succeeded:
            return None
        command = shlex.join(["python", "-m", "launcher", "upload", str(folder)])
        return redact(
            f"The final upload to {self.url} failed: {self._reason or 'it was interrupted'}.\n"
            f"  Nothing is lost: the local copy is in {folder}.\n  To upload it again: {command}"
        )

    def _serve(self) -> None:
        uploaded: object = "nothing"
        pause, give_up_at = _FIRST_RETRY_SECONDS, math.inf
        while not self._closed:
            is_final, latest, uploads = self._finishing.is_set(), self._mirror.latest_version(), self._mirror.uploads
            if latest == uploaded and not is_final:
                self._finishing.wait(_POLL_SECONDS)
                continue
            try:
                self._update(is_final, latest)
            except (PlaceTaken, Refusal, TrainingError) as error:
                self._reason = " ".join(str(error).split()).rstrip(".")
                if not is_final:
                    self._warn(f"Nothing more is uploaded to {self.url}: {self._reason}. The run goes on.")
                return
            except Exception as error:
                # The run has replaced the checkpoint in the moment in which the upload began.
                if isinstance(error, FileNotFoundError) and self._mirror.latest_version() != latest:
                    continue
                self._note_failure(error, is_final)
                if is_final and (give_up_at == math.inf or self._mirror.uploads > uploads):
                    give_up_at = time.monotonic() + self._config.grace_seconds
                if time.monotonic() >= give_up_at:
                    return
                if is_final:
                    time.sleep(min(pause, max(0.0, give_up_at - time.monotonic())))
                was_woken = not is_final and self._finishing.wait(pause)
                pause = _FIRST_RETRY_SECONDS if was_woken else min(2 * pause, _LONGEST_RETRY_SECONDS)
                continue
            uploaded, pause, self._reason = latest, _FIRST_RETRY_SECONDS, None
            if is_final:
                self._has_succeeded = not self._closed
                return

    def _update(self, is_final: bool, latest: object) -> None:
        def is_outdated() -> bool:
            """At the end of the run, no time is spent on a checkpoint that is no longer the latest."""
            return self._closed or (
                not is_final and self._finishing.is_set() and self._mirror.latest_version() != latest
            )

        self._mirror.update(is_final, is_outdated)

    def _note_failure(self, error: Exception, is_final: bool) -> None:
        self._reason = str(error) if isinstance(error, StoreError) else f"{type(error).__name__}: {error}"
        if not (self._has_warned or is_final or self._finishing.is_set()):
            self._warn(describe_outage(self.url, self._reason))
            self._has_warned = True
