"""The subcommands of `tricore`, one per module."""
