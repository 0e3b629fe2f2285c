"""The bearer token with which clients authenticate. Internal."""

import hashlib
import hmac
import os
import re
from pathlib import Path

VARIABLE = "MINDSPEED_MM_TOKEN"


def find_token(token: str | None = None, file: Path | None = None) -> str | None:
    """Return the given token, else that of the file, else that of the environment."""
    source = "The token"
    if token is None and file is not None:
        token, source = file.read_text("utf-8-sig", "replace").strip(), f"The token in {file}"
    elif token is None and VARIABLE in os.environ:
        token, source = os.environ[VARIABLE].strip(), f"The token in ${VARIABLE}"
    # An empty one is most likely a secret that did not arrive, and must not open the server.
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError(f"{source} must be one word of printable ASCII, and not empty.")
    return token


def carries_token(authorization: str, token: str) -> bool:
    """Check a header in a time that tells nothing of the token, not even its length."""
    scheme, _, given = authorization.partition(" ")
    digests = [hashlib.sha256(s.encode(errors="replace")).digest() for s in (given.strip(), token)]
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
