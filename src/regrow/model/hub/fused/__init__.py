"""Running all the layers of a transformers model in one native call."""
