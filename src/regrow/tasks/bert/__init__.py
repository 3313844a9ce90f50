"""BERT from transformers, and its two tasks: `bert-pretrain` and `squad`."""
