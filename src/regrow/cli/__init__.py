"""The `regrow` command: parses arguments, calls one job, prints its result."""
