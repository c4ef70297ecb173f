"""Recognizing secrets, and removing them from text that is shown or stored, such as an error message."""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

HIDDEN = "***"
# An interpolation. After an odd number of backslashes, `${` is plain text.
REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{.*?\}+")

_SERVICES = "api|access|auth|bearer|refresh|session|secret|bot|hf|hub|huggingface|gh|github|gitlab|slack|wandb|mlflow"
_KEYS = "api|access|secret|account|wandb|private|signing|encryption|license|subscription|openai|anthropic"
_PASSWORD_KEY = re.compile(r"(passwords?|passwd|passphrase)$", re.I)
_SECRET_KEY = re.compile(
    rf"(^|[._-])(secrets?|authorization|({_KEYS})[_-]?keys?|({_SERVICES})[_-]?token)$"
    r"|(^-*|\.)token$|\.(secrets|passwords|api_keys)\."
    r"|^storage_options\.(.*[._])?(key|key_id|credentials?|connection_string|sas_token)$",
    re.I,
)
# `eos_token` is no secret, so any other key that ends in `token` is one only if its value looks random.
_TOKEN_KEY = re.compile(r"token$", re.I)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.=+/-]{16,}")
# Nor is `label_key: layer_12_output`. With these names, the value must also have a part that is no word.
_VAGUE_KEY = re.compile(r"(key|secret|[._-](pass|pwd|pat|auth|cookie|credentials?))$|\.credentials\.", re.I)
_RANDOM_PART = re.compile(r"(?![/~.]).{0,99}?(?=[A-Za-z]{0,99}\d\w{0,99}\d)[A-Za-z\d]{10}")
# Secrets that show what they are, under any key and in any text. The one group that matches is kept.
_KNOWN_FORM = re.compile(
    r"\b(hf_|gh[pousr]_)[A-Za-z\d]{30,}|\b(github_pat_|glpat-|xox[abprs]-|AIza|eyJ)[\w.-]{20,}|\b(A[KS]IA)[A-Z\d]{16,}"
    r"|\b(sk-|Bearer )(?=[\w.=+/-]{0,99}\d)[\w.=+/-]{20,}|(hooks\.slack\.com/services/)[\w/]+"
    r"|\b([Pp]assword=)[^\s;&'\",$*]+|(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+"
)
_SECRET_VARIABLE = re.compile(r"SECRET|PASSW|CREDENTIAL|(TOKEN|APIKEY|(^|_)(KEY|PASS|PAT|AUTH))(_?\d+)?$", re.I)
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
# Other values from the environment, each with the reference that is shown in its place.
_references: dict[str, str] = {}


def is_secret_key(key: str) -> bool:
    """Whether the name alone says that the value is a secret."""
    return bool(_PASSWORD_KEY.search(key) or _SECRET_KEY.search(key) or _SECRET_KEY.search(_in_words(key)))


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name))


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
    return hide_override(value) if re.match(r"-*[\w.-]+=", value) else _hide_in_text(value)


def lacks_secret(key: str, value: str) -> bool:
    """Whether `***` stands where `hide` would put it. Anywhere else, it is ordinary text."""
    is_marker = re.search(r"(sep|eos|bos|pad|mask|unk|cls)_token$", key)
    examples = ["x:x"] if is_marker else ["x:x", "A1" * 20]
    return HIDDEN in value and any(hide(key, value.replace(HIDDEN, each)) == value for each in examples)


def hide_override(text: str) -> str:
    """`KEY=VALUE` with `***` for a secret, also for one inside a dict such as `{api_key:abc}`."""
    key, equals, value = text.partition("=")
    if not equals or "://" in key:
        return _hide_in_text(text)
    if value.lower() in ("null", "true", "false"):
        return text
    if _is_secret(key.lstrip("+~"), value.strip("'\"")):
        return f"{key}={HIDDEN}"

    def hide_item(match: re.Match[str]) -> str:
        return f"{match[1]}{HIDDEN}" if _is_secret(match[1][:-1].strip(), match[2].strip("'\"")) else match[0]

    return f"{key}={_hide_in_text(_INNER_ITEM.sub(hide_item, value) if value[:1] in '{[' else value)}"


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


def remember_variable(name: str) -> None:
    """From now on, `redact` shows the value of this environment variable as its reference."""
    value = os.environ.get(name, "")
    if len(value) >= _MIN_LENGTH and not re.fullmatch("[a-z]{,12}", value):  # That may be a word of any message.
        _references[value] = f"${{oc.env:{name}}}"


def remember_secret_variables() -> None:
    """The user's code may read a token from the environment itself, and then print it."""
    for name, value in os.environ.items():
        if is_secret_variable(name) and _RANDOM_PART.match(value):
            remember_secret(value)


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
    for value in sorted({*_known, *_references}, key=len, reverse=True):
        text = text.replace(value, HIDDEN if value in _known else _references[value])
    return _hide_in_text(text)


def blank_secrets(log: Path) -> None:
    """Overwrites the known secrets in a file. Its size stays, so a process may still append to it."""
    if _known or _references:
        with suppress(OSError, ValueError), log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for value in map(os.fsencode, sorted({*_known, *_references}, key=len, reverse=True)):
                start = 0
                while (start := content.find(value, start)) >= 0:
                    content[start : start + len(value)] = b"*" * len(value)
                    start += len(value)


def _in_words(key: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", key)


def _is_secret(key: str, value: str) -> bool:
    """Whether the whole value is a secret that was typed."""
    if not value or REFERENCE.search(value):
        return False
    if _SMALL_NUMBER.fullmatch(value):
        return bool(_PASSWORD_KEY.search(key))
    if _TOKEN_KEY.search(key):
        return bool(_RANDOM_TEXT.fullmatch(value)) or (is_secret_key(key) and not _SPECIAL_TOKEN.fullmatch(value))
    return is_secret_key(key) or bool(_VAGUE_KEY.search(_in_words(key)) and _RANDOM_PART.match(value))


def _hide_in_text(text: str) -> str:
    """Hides the login of a URL, parameters such as `?token=`, and known forms. A `${...}` in their place is kept."""

    def replace(match: re.Match[str]) -> str:
        secret = match["login"] or match["value"]
        # In `user:${oc.env:PASSWORD}`, only the part after the user name is the secret.
        is_reference = REFERENCE.sub("\0", secret).split(":", 1)[-1] == "\0"
        return match[0] if is_reference else f"{match['scheme'] or match['name']}{HIDDEN}"

    return _KNOWN_FORM.sub(lambda match: f"{match[match.lastindex or 0]}{HIDDEN}", _URL_SECRET.sub(replace, text))
