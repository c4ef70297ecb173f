import os

import pytest

from tests.toys import free_port


@pytest.fixture(autouse=True)
def only_our_own_store(monkeypatch, tmp_path):
    """No client looks for credentials or a store anywhere else. A test with a server replaces the closed port."""
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY")
    ]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-credentials"),
        "AWS_MAX_ATTEMPTS": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
