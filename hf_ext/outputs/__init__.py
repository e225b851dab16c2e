"""A run's folder: its records and checkpoints, who owns each file, and loading the model that it holds."""
