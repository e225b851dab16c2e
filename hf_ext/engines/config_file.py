"""An engine's own configuration, which a recipe holds or names."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_ext.system.errors import UserError


def read_object(key: str, value: str | Mapping[str, Any]) -> dict[str, Any]:
    """A private copy of `value`, or of the JSON object in the file that it names."""
    if not isinstance(value, str):
        return copy.deepcopy(dict(value))
    try:
        config = json.loads(Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f'{key} "{value}" cannot be read as JSON: {error}.') from error
    if not isinstance(config, dict):
        raise UserError(f'{key} "{value}" must hold one JSON object.')
    return config
