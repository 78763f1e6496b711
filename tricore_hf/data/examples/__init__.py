"""A task as examples: rows of a prompt and its completion, or of messages. Only the completions are learned."""
