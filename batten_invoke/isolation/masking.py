"""Finding the secrets in a submitter's values, and masking them in text that leaves its run."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import unquote

from batten_invoke.messages import ELLIPSIS

_MASK = "***"
_MIN_MASKED_LENGTH = 4
# Regular expressions, which are compiled on first use to keep the import cheap.
_SECRET_NAME = r"(?i)secret|token|pass|pwd|key|auth|cred|(^|_)(pin|pw|otp|cvv)(_|$)"
_FLAG_VALUE = r"(?i).?|true|false|yes|no|on|off"
_COMMON_VALUE = (
    r"(?i).{0,3}|test(ing)?|development|staging|production|local|debug|info|warn(ing)?|error"
    r"|auto|always|never|none|default"
)
_URL_USERINFO = r"(?:^|//)([^/\s]+)@"
_ASSIGNMENT = r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*["']?([^\s"'&;,]+)"""
_MAX_SECRET_FILE_BYTES = 64 * 1024


def has_url_credentials(name: str, value: str) -> bool:
    """Return whether `value`, of the variable `name`, is a URL with a user name or password."""
    is_url = "://" in value or name.lower().endswith("_proxy")
    return is_url and re.search(_URL_USERINFO, value) is not None


def read_secrets(path: str) -> set[str]:
    """Return the secrets at the start of the file `path`, or none unless it is UTF-8 text."""
    try:
        with open(path, encoding="utf-8") as file:
            text = file.read(_MAX_SECRET_FILE_BYTES)
    except (OSError, UnicodeDecodeError):
        return set()
    pairs = (("", text), *re.findall(_ASSIGNMENT, text))
    return {secret for name, value in pairs for secret in extract_secrets(name, value)}


def extract_secrets(name: str, value: str) -> Iterator[str]:
    """Yield `value`, and each part of it that a program may print separately.

    A short or common value would match unrelated text, so it is a secret only if its name says so.
    """
    candidates = [(name, value.strip()), *(("", line.strip()) for line in value.splitlines())]
    for line in value.splitlines():
        candidates += (
            pair for pair in re.findall(_ASSIGNMENT, line) if re.search(_SECRET_NAME, pair[0])
        )
        for userinfo in re.findall(_URL_USERINFO, line):
            password = userinfo.partition(":")[2]
            candidates += [("", userinfo), ("password", password), ("password", unquote(password))]
    for label, text in candidates:
        is_common = re.fullmatch(_COMMON_VALUE, text) and not re.search(_SECRET_NAME, label)
        if not (is_common or re.fullmatch(_FLAG_VALUE, text)):
            yield text


def mask_secrets(text: str, secrets: Collection[str]) -> str:
    """Mask each line of `secrets` in `text`, and any part of one that an ellipsis cuts off."""
    lines = {line for secret in secrets for line in secret.splitlines() if line.strip()}
    for line in sorted(lines, key=len, reverse=True):
        text = text.replace(line, _MASK)
    for line in lines if ELLIPSIS in text else ():
        if line[:_MIN_MASKED_LENGTH] not in text and line[-_MIN_MASKED_LENGTH:] not in text:
            continue
        for length in range(min(len(line), len(text)), _MIN_MASKED_LENGTH - 1, -1):
            text = text.replace(line[:length] + ELLIPSIS, _MASK + ELLIPSIS)
            text = text.replace(ELLIPSIS + line[-length:], ELLIPSIS + _MASK)
    return text
