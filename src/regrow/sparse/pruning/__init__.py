"""Choosing the weights that a trained layer loses."""
