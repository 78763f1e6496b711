"""Synthetic tracks, text and tokenizers."""
