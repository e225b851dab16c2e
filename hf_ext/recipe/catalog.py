"""The bundled recipes, DeepSpeed files and chat templates. No heavy import, so `hf-ext recipes` answers at once."""

import difflib
import json
from importlib.util import find_spec
from pathlib import Path

from hf_ext.system.errors import UserError

# They lie inside an installed package, or beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent

RECIPES = _ROOT / "recipes"
DS_CONFIGS = _ROOT / "ds_configs"
SCHEMA = RECIPES / "recipe.schema.json"


def bundled_recipes() -> dict[str, str]:
    """Each name with its one-line description."""
    paths = sorted(path for path in RECIPES.glob("*.json") if path != SCHEMA)
    return {path.stem: json.loads(path.read_bytes())["description"] for path in paths}


def bundled_path(name: str) -> Path:
    """The file for `sft_qlora`, `sft_qlora.json` or `recipes/sft_qlora.json`."""
    names = bundled_recipes()
    stem = Path(name).as_posix().removeprefix("recipes/").removesuffix(".json")
    if stem in names:
        return RECIPES / f"{stem}.json"
    nearest = difflib.get_close_matches(stem, names, n=1, cutoff=0.8)
    advice = f'Did you mean "{nearest[0]}"?' if nearest else f"The bundled ones are {', '.join(names)}."
    raise UserError(f'There is no recipe "{name}". {advice}')


def trl_templates() -> dict[str, Path]:
    """The chat templates that TRL ships, found without importing it."""
    trl = find_spec("trl")
    assert trl and trl.origin
    return {path.stem: path for path in Path(trl.origin).with_name("chat_templates").glob("*.jinja")}
