"""A short name for a value, the same in every process."""

import json
from typing import Any

import xxhash


def key_of(*parts: Any) -> str:
    """A short name, the same in every process."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
