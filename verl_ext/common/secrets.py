"""Which values of a config are secret, and how they stay out of all that is stored or shown.

A secret is stored as a reference to the environment: the user's own, or else `${oc.env:SECRET_NAME}`.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from verl_ext.common.keys import has_own_row
from verl_ext.common.overrides import flatten

MASK = "<secret>"
# A job's config is resolved, so it lists here the keys that held a reference.
SECRET_KEYS = "verl_ext.secret_keys"
REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)[^}]*\}")

_SECRET_NAME = re.compile(
    r"((api|access|secret|private|auth|bearer)[_-]?(key|token)s?|secrets?|passw(or)?d|credentials?"
    r"|authorization|cookie|\bauth)$",
    re.IGNORECASE,
)
# `answer_key=solution` and `stop_token=</s>` end so too, so the value must look random.
_KEY_OR_TOKEN = re.compile(r"(key|token)s?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w+=.-]{8,}|[\w+=.-]{20,}")
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)(_ID|_\d+)?$|^SECRET_")
_CREDENTIAL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@|[?&](?:\w*key|\w*token|sig|signature)=([^&\s]+)")
_KNOWN_FORM = re.compile(r"(Bearer |sk-|hf_(?=\w{30})|ghp_|AIza)\S{8,}")
# A shorter text may stand in a log by chance.
SHORTEST = 8
_known: set[str] = set()


def is_secret(key: str, value: object) -> bool:
    if value in (None, "") or isinstance(value, bool):
        return False
    if _CREDENTIAL.search(str(value)):
        return True
    if has_own_row(key):
        return False
    if _KNOWN_FORM.match(str(value)) or redact(str(value)) != str(value):
        return True
    names = key.split(".")
    if any(map(_SECRET_NAME.search, names)) or (".env_vars." in key and is_secret_variable(names[-1])):
        return True
    return bool(_KEY_OR_TOKEN.search(key) and isinstance(value, str) and _RANDOM_TEXT.fullmatch(value))


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name.upper()) or _SECRET_NAME.search(name))


def stays_a_reference(key: str, unresolved: object) -> bool:
    """A key of verl's own is a setting, whose value is stored. Any other key, or a URL, may hold a secret."""
    return is_reference(unresolved) and (not has_own_row(key) or "://" in str(unresolved))


def is_reference(value: object) -> bool:
    return bool(REFERENCE.search(str(value)))


def values_differ(*values: object) -> bool:
    """Whether stored values of one key differ. A reference may stand for a secret, so it equals any value."""
    return any(value != values[0] for value in values[1:]) and not any(map(is_reference, values))


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    listed = (config.get("verl_ext") or {}).get("secret_keys") or ()

    def hide(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: hide(f"{key}.{name}" if key else str(name), item) for name, item in value.items()}
        if isinstance(value, list):
            return [hide(key, item) for item in value]
        if isinstance(value, str) and is_reference(value):
            return REFERENCE.sub(_without_secret_default, value)
        if key in listed or is_secret(key, value):
            return "${oc.env:SECRET_" + re.sub(r"\W", "_", key.rpartition(".")[2]).upper() + "}"
        return value

    return hide("", config)


def remember_secrets(resolved: Mapping[str, Any]) -> None:
    """From now on `redact` removes this config's secrets, and those of the environment."""
    values = [value for name, value in os.environ.items() if is_secret_variable(name)]
    values = [value for value in values if _RANDOM_TEXT.fullmatch(value)]
    for key, value in flatten(resolved).items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Mapping):
                remember_secrets({key: item})
            elif is_secret(key, item):
                values.append(str(item))
    for value in values:
        remember_secret(value)


def remember_secret(value: str) -> None:
    # verl prints its config with pprint, which quotes a value and may break it at its spaces.
    inner = (part for match in _CREDENTIAL.finditer(value) for part in match.groups() if part)
    _known.update([repr(value)], (text for text in (*value.split(), *inner) if len(text) >= SHORTEST))


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        quote = secret[0] if secret[0] in "'\"" else ""
        text = text.replace(secret, f"{quote}{MASK}{quote}")
    return text


def with_redacted_error(row: Mapping[str, Any]) -> dict[str, Any]:
    """An error may quote a key. The rest of the row, such as a model's response, stays as it is."""
    return {name: redact(str(value)) if name == "error" and value else value for name, value in row.items()}


def _without_secret_default(reference: re.Match[str]) -> str:
    return f"${{oc.env:{reference[1]}}}" if is_secret_variable(reference[1]) else reference[0]
