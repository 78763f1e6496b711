"""TriCore beside its peers on natural language."""
