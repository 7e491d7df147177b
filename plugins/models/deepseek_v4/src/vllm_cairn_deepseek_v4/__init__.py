"""DeepSeek V4 and V4.1, with their drafts, for Cairn."""
