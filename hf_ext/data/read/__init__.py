"""From what a source names to its rows, with their text as written."""
