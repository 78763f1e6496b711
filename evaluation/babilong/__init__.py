"""BABILong: questions about facts that are hidden in up to ten million tokens of other text."""
