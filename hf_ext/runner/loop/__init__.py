"""The Trainer that a recipe runs on. Each file adds one job to the drop-in Trainer, and step_end.py joins them."""
