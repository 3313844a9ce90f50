"""The typed schema of a run and its loader. Nothing here imports PyTorch."""
