"""The metrics, each written once in `formulas`."""
