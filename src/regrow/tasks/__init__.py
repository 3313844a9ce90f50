"""Turns a config into a Task."""
