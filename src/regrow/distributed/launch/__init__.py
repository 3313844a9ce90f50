"""Starting a job's processes, and ending them together."""
