"""Where the bundled recipes and DeepSpeed files are: inside an installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent

RECIPES = _ROOT / "recipes"
DS_CONFIGS = _ROOT / "ds_configs"
