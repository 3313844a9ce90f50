"""The `language` task: a causal transformer that learns to predict the next token of a text."""
