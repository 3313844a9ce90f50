"""The task `bert-pretrain`: masked tokens and the next sentence."""
