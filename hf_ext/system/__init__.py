"""The process and the machine: files, ranks, signals, the terminal. Nothing here knows of models or recipes."""
