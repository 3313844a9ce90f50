"""A model as a chain of blocks: its stages, its loss, and the checks before the first step."""
