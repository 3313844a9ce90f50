"""The batches of a step, their loaders and their fingerprints."""
