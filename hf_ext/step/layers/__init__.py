"""Attention, LoRA and frozen weights on a flat row."""
