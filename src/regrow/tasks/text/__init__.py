"""Text classification with a transformers encoder."""
