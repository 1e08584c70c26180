"""Pass secrets to plugins through options of the form `KEY=env:NAME`.

The variable's value reaches the plugin only. Run folders store `env:NAME`, and error messages are
redacted.
"""

import base64
import html
import os
import re
from collections.abc import Mapping

from detbench.core.errors import DetbenchError

PREFIX = "env:"


def secrets_in(options: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each option that names an environment variable."""
    secrets = {}
    for key, value in options.items():
        if value.startswith(PREFIX):
            variable = value.removeprefix(PREFIX)
            if variable not in os.environ:
                raise DetbenchError(f"--option {key}={value}: {variable} is not set")
            secrets[key] = os.environ[variable]
    return secrets


def redacted(text: str, options: Mapping[str, str]) -> str:
    """Replace each secret in a text by its `env:NAME`, even if it is escaped or in base64."""
    for reference in options.values():
        secret = os.environ.get(reference.removeprefix(PREFIX), "").strip()
        if reference.startswith(PREFIX) and secret:
            in_base64 = base64.b64encode(os.fsencode(secret)).decode().rstrip("=")
            pattern = f"{''.join(map(_character_pattern, secret))}|{re.escape(in_base64)}"
            text = re.sub(pattern, reference.replace("\\", r"\\"), text, flags=re.IGNORECASE)
    return text


def _character_pattern(character: str) -> str:
    """Return a regex for one character: plain, or as URLs, JSON, Python and HTML escape it."""
    if character.isascii() and character.isalnum():
        return character
    utf8 = os.fsencode(character)
    literals = [
        character,
        f"\\{character}",
        ascii(character)[1:-1],
        f"\\u{ord(character):04x}",
        "".join(f"\\x{byte:02x}" for byte in utf8),
        html.escape(character),
        *(["+", " "] if character.isspace() else []),
    ]
    in_a_url = "".join(f"%(?:25)*{byte:02x}" for byte in utf8)  # encoded once or several times
    longest_first = sorted(set(literals), key=len, reverse=True)
    return f"(?:{'|'.join([in_a_url, *map(re.escape, longest_first)])})"
