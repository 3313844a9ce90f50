"""Changing the pattern during training: when, by which rule, and what else moves with the weights."""
