"""From the user's files to token ids and labels: read, shape, tokenize, cache, split and mix."""
