"""Processes: their topology, their launch, and what passes between replicas and between stages."""
