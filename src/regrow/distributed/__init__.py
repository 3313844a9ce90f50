"""How processes share a run: collectives, the pipeline's schedule and planner, and optimiser shards."""
