"""The state of a run, its step and its loop, and evaluation."""
