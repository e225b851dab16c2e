"""Recipes: their keys, and how a file and flags become checked arguments."""
