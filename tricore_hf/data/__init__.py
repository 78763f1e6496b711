"""Synthetic tracks, text, examples and tokenizers."""
