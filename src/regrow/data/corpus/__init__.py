"""A corpus of text files: which part of it validates, and what the cache keeps of it."""
