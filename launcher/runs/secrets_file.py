"""The file in which a run keeps the secrets that were typed, so that a resume needs no more than the folder."""

import json
from dataclasses import asdict
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.secrets import SECRETS_FILE, read_secrets_file, typed_secrets
from launcher.runs.folder import replacing


def save_typed_secrets(folder: Path, config: Config) -> None:
    """Writes nothing if there are none. Earlier entries stay: config.yaml still needs them if this start fails."""
    if secrets := typed_secrets(asdict(config)):
        with replacing(folder / SECRETS_FILE) as partial:
            partial.unlink(missing_ok=True)
            partial.touch(0o600)
            partial.write_text(json.dumps(read_secrets_file(folder) | secrets, indent=2) + "\n")
