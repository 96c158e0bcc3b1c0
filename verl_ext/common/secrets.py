"""Decides which values of a config are secret, and keeps them out of all that is stored or shown.

A secret is stored as a reference to the environment: the user's own, or else `${oc.env:SECRET_NAME}`.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from verl_ext.common.keys import has_own_row

MASK = "<secret>"
# A job's config is resolved, so it lists here the keys that held a reference.
SECRET_KEYS = "verl_ext.secret_keys"
REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")

_SECRET_NAME = re.compile(
    r"((api|access|secret|private|auth|bearer)[_-]?(key|token)s?|secrets?|passw(or)?d|credentials?"
    r"|authorization|cookie|\bauth)$",
    re.IGNORECASE,
)
# `answer_key=solution` and `stop_token=</s>` have such names too, so the value must also look random.
_KEY_OR_TOKEN = re.compile(r"(key|token)s?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+=.-]{8,}|[\w+=.-]{20,}")
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)(_ID|_\d+)?$|^SECRET_")
_CREDENTIAL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@|[?&](?:\w*key|\w*token|sig|signature)=([^&\s]+)")
_KNOWN_FORM = re.compile(r"(Bearer |sk-|hf_(?=\w{30})|ghp_|AIza)\S{8,}")
# A shorter text may appear in a log by chance.
SHORTEST = 8
# `redact` removes these texts from this process's output. Nothing else reads them.
_known: set[str] = set()


def is_secret(key: str, value: object) -> bool:
    if value in (None, "") or isinstance(value, bool):
        return False
    if _CREDENTIAL.search(str(value)):
        return True
    if has_own_row(key):
        return False
    if _KNOWN_FORM.match(str(value)) or holds_environment_secret(str(value)):
        return True
    names = key.split(".")
    if any(map(_SECRET_NAME.search, names)) or (".env_vars." in key and is_secret_variable(names[-1])):
        return True
    return bool(_KEY_OR_TOKEN.search(key) and isinstance(value, str) and _RANDOM_TEXT.fullmatch(value))


@cache
def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name.upper()) or _SECRET_NAME.search(name))


def holds_environment_secret(text: str) -> bool:
    return any(secret in text for secret in _environment_secrets())


def stays_a_reference(key: str, unresolved: object) -> bool:
    """Return whether a reference is stored unresolved. It is if a user added its key, or if it is a URL."""
    return is_reference(unresolved) and (not has_own_row(key) or "://" in str(unresolved))


def is_reference(value: object) -> bool:
    return bool(REFERENCE.search(str(value)))


def values_differ(*values: object) -> bool:
    """Compare stored values of one key. A reference may stand for a secret, so it equals any value."""
    return any(value != values[0] for value in values[1:]) and not any(map(is_reference, values))


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each secret by a reference, and also each value of a user's key that quotes one."""
    listed = (config.get("verl_ext") or {}).get("secret_keys") or ()
    fragments = {text for secret in _secrets_in("", config, listed) for text in _fragments(secret)}

    def hide(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: hide(f"{key}.{name}" if key else str(name), item) for name, item in value.items()}
        if isinstance(value, list):
            return [hide(key, item) for item in value]
        if isinstance(value, str) and is_reference(value):
            return REFERENCE.sub(_without_secret_default, value)
        quotes_secret = any(text in str(value) for text in fragments) and not has_own_row(key)
        if key in listed or is_secret(key, value) or quotes_secret:
            return "${oc.env:SECRET_" + re.sub(r"\W", "_", key.rpartition(".")[2]).upper() + "}"
        return value

    return hide("", config)


def remember_secrets(resolved: Mapping[str, Any]) -> None:
    """Make `redact` remove this config's secrets and those of the environment from now on."""
    for secret in (*_environment_secrets(), *_secrets_in("", resolved)):
        remember_secret(secret)


def remember_secret(value: str) -> None:
    _known.update(_fragments(value))


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        quote = secret[0] if secret[0] in "'\"" else ""
        text = text.replace(secret, f"{quote}{MASK}{quote}")
    return text


def with_redacted_error(row: Mapping[str, Any]) -> dict[str, Any]:
    """Redact a record's error, which may quote a key. The rest, such as a response, stays as it is."""
    return {name: redact(str(value)) if name == "error" and value else value for name, value in row.items()}


def _environment_secrets() -> list[str]:
    values = (os.environ[name] for name in os.environ if is_secret_variable(name))
    return [value for value in values if _RANDOM_TEXT.fullmatch(value)]


def _secrets_in(key: str, value: object, listed: Collection[str] = ()) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(f"{key}.{name}" if key else str(name), item, listed)
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(key, item, listed)
    elif is_secret(key, value) or (key in listed and isinstance(value, str) and len(value) >= SHORTEST):
        yield str(value)


def _fragments(secret: str) -> list[str]:
    """Return the texts that give a secret away. verl's pprint quotes a value and may break it at spaces."""
    credentials = (part for match in _CREDENTIAL.finditer(secret) for part in match.groups() if part)
    return [repr(secret), *(text for text in (*secret.split(), *credentials) if len(text) >= SHORTEST)]


def _without_secret_default(reference: re.Match[str]) -> str:
    return f"${{oc.env:{reference[1]}}}" if is_secret_variable(reference[1]) else reference[0]
