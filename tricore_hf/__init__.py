"""TriCore for Hugging Face Transformers."""
