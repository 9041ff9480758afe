"""Keeping credentials out of whatever is stored or shown."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY)$", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bdapi[0-9a-f]{32}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s@]+(?=@)"
)
# A shorter value is no credential, and hiding it would garble ordinary words.
_SHORTEST_SECRET = 8


def scrubbed(text: str, environ: Mapping[str, str] = os.environ) -> str:
    for name, value in environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return _SECRET_TEXT.sub("***", text)


def is_another_hub(endpoint: str | None) -> bool:
    """Whether `endpoint` is not the Hub that the user has set for this process, with its token."""
    own = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return endpoint is not None and endpoint.rstrip("/") != own.rstrip("/")
