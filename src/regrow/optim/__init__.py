"""Optimisers, learning-rate schedules, precision and loss scale."""
