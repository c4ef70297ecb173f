"""Recognizing secrets, and removing them from text that is shown or stored, such as an error message."""

import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "***"
# An interpolation. After an odd number of backslashes, `${` is plain text.
REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{.*?\}+")

_SERVICES = "api|access|auth|bearer|refresh|session|secret|bot|hf|hub|huggingface|gh|github|gitlab|slack|wandb|mlflow"
_PASSWORD_KEY = re.compile(r"(^|[._-])(password|passwd|passphrase)$", re.I)
_SECRET_KEY = re.compile(
    rf"(^|[._-])(secret|authorization|(api|access|secret|account|wandb)[_-]?key|({_SERVICES})[_-]?token)$"
    r"|(^-*|\.)token$"
    r"|^storage_options\.(.*[._])?(key|key_id|credentials?|connection_string|sas_token)$",
    re.I,
)
# `eos_token` is no secret, so any other key that ends in `token` is one only if its value looks random.
_TOKEN_KEY = re.compile(r"token$", re.I)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.=+/-]{16,}")
_SMALL_NUMBER = re.compile(r"-?\d{1,6}")  # such as the id of a token
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_URL_SECRET = re.compile(
    # Outside HTTP, a login without a password is only a name, as in ssh://git@host.
    r"(?P<scheme>https?://|://(?=[^/\s:@]{0,256}:))(?P<login>[^/\s?]{1,4096})(?=@)"
    r"|(?P<name>[?&;](?:[\w-]{0,40}[_-])?(?:token|password|pwd|secret|(?:api|access|account)[_-]?key|sig|signature)=)"
    r"(?P<value>(?:\$\{[^{}]*\}|[^&;#\s'\",}\]])+)",
    re.I,
)
# An item of `{api_key:abc}`, or a script's flag in `[--api-key,abc]`, with its value.
_INNER_ITEM = re.compile(
    r"((?<=[{,])\s*[\w.-]+\s*:|(?<=[\[,])\s*-[\w-]+[,=](?!-))\s*('[^']*'|\"[^\"]*\"|\$\{[^}]*\}|[^,{}\[\]]+)"
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
# A shorter secret could be an ordinary word of a message.
_MIN_LENGTH = 6
_known: set[str] = set()


def is_secret_key(key: str) -> bool:
    """Whether the name alone says that the value is a secret."""
    return bool(_PASSWORD_KEY.search(key) or _SECRET_KEY.search(key))


def is_value_of_flag(previous: Any, word: Any) -> bool:
    """Whether two words of a command line are like `--token abc`."""
    return bool(_FLAG.fullmatch(str(previous))) and not str(word).startswith("--")


def hide(key: str, value: Any) -> Any:
    """A value as it is written in a file or an override, with `***` for a secret in it. References are kept."""
    if not isinstance(value, str):
        return HIDDEN if type(value) in (int, float) and _PASSWORD_KEY.search(key) else value
    if _is_secret(key, value):
        return HIDDEN
    # A script's argument can be `--token=abc`.
    return hide_override(value) if re.match(r"-*[\w.-]+=", value) else _hide_in_urls(value)


def hide_override(text: str) -> str:
    """`KEY=VALUE` with `***` for a secret, also for one inside a dict such as `{api_key:abc}`."""
    key, equals, value = text.partition("=")
    if not equals or "://" in key:
        return _hide_in_urls(text)
    if value.lower() in ("null", "true", "false"):
        return text
    if _is_secret(key.lstrip("+~"), value.strip("'\"")):
        return f"{key}={HIDDEN}"

    def hide_item(match: re.Match[str]) -> str:
        return f"{match[1]}{HIDDEN}" if _is_secret(match[1][:-1].strip(), match[2].strip("'\"")) else match[0]

    return f"{key}={_hide_in_urls(_INNER_ITEM.sub(hide_item, value) if value[:1] in '{[' else value)}"


def hidden_parts(shown: str, value: str) -> tuple[str, ...] | None:
    """What `value` has in the place of each `***` and each reference. None if the rest of it differs from `shown`."""
    pieces = REFERENCE.sub(HIDDEN, shown).split(HIDDEN)
    match = re.fullmatch("(.*?)".join(map(re.escape, pieces)), value, re.DOTALL)
    return match.groups() if match else None


def remember_secret(value: str) -> None:
    """From now on, `redact` hides this value wherever it appears in this process."""
    # A library may also print only the password of `user:password`.
    for text in (value, value.partition(":")[2]):
        if len(text) >= _MIN_LENGTH and HIDDEN not in text and "${" not in text:
            _known.add(text)


def remember_secrets_in(words: Iterable[str]) -> None:
    """Remembers the secrets of a command line, so that a refusal that quotes it does not show them."""
    previous = ""
    for word in words:
        shown = hide(previous, word) if is_value_of_flag(previous, word) else hide_override(word)
        for part in hidden_parts(shown, word) or () if shown != word else ():
            remember_secret(part.strip("'\""))
        previous = word


def redact(text: str) -> str:
    """The text without the secrets of this process's configs, and without the login or token of any URL."""
    for value in sorted(_known, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _hide_in_urls(text)


def _is_secret(key: str, value: str) -> bool:
    """Whether the whole value is a secret that was typed."""
    if not value or REFERENCE.search(value):
        return False
    if _SMALL_NUMBER.fullmatch(value):
        return bool(_PASSWORD_KEY.search(key))
    if _TOKEN_KEY.search(key):
        return bool(_RANDOM_TEXT.fullmatch(value)) or (is_secret_key(key) and not _SPECIAL_TOKEN.fullmatch(value))
    return is_secret_key(key)


def _hide_in_urls(text: str) -> str:
    """Hides the login of a URL, and parameters such as `?token=`. A `${...}` in their place is kept."""

    def replace(match: re.Match[str]) -> str:
        secret = match["login"] or match["value"]
        # In `user:${oc.env:PASSWORD}`, only the part after the user name is the secret.
        is_reference = REFERENCE.sub("\0", secret).split(":", 1)[-1] == "\0"
        return match[0] if is_reference else f"{match['scheme'] or match['name']}{HIDDEN}"

    return _URL_SECRET.sub(replace, text)
