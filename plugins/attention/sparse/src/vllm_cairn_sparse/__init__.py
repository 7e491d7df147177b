"""Attention over the tokens that a lightning indexer selects, for Cairn."""
