"""Recipes: their keys, and how a file and flags become checked arguments."""

from hf_ext.recipe.arguments import DataArguments, ModelArguments, Recipe, RunArguments, Source

__all__ = ["DataArguments", "ModelArguments", "Recipe", "RunArguments", "Source"]
