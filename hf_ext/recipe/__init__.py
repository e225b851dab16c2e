"""Recipes: their keys, and how a file and flags become checked arguments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_ext.recipe.fields import DataArguments, ModelArguments, Recipe, RunArguments, Source

if TYPE_CHECKING:
    from hf_ext.recipe.load import changed_settings, load_recipe

__all__ = ["DataArguments", "ModelArguments", "Recipe", "RunArguments", "Source", "changed_settings", "load_recipe"]


def __getattr__(name: str) -> Any:
    # The loader imports pydantic and YAML, which `hf-ext recipes` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'hf_ext.recipe' has no attribute {name!r}")
    return getattr(import_module("hf_ext.recipe.load"), name)
