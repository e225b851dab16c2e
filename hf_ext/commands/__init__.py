"""The `hf-ext` subcommands that have no home elsewhere."""
