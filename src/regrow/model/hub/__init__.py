"""Models of the transformers library: loading them, storing them in checkpoints, and BERT as a chain of blocks."""
