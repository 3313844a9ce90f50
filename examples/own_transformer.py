"""Your own transformers model in the engine. Each item is a mapping with `labels`, so the task needs no loss.

python examples/own_transformer.py
"""

from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import regrow


def make(config: regrow.Config) -> regrow.Task:
    """A tiny GPT-2 that is to count in threes, modulo 16."""
    sizes = GPT2Config(vocab_size=16, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    rows = [(start + 3 * torch.arange(8)) % 16 for start in range(16)]
    return regrow.Task(GPT2LMHeadModel(sizes), [{"input_ids": row, "labels": row} for row in rows])


if __name__ == "__main__":
    result = regrow.train(
        {
            "task": f"{__file__}:make",
            "batch": {"size": 16},
            "train": {"steps": 60},
            "optimizer": {"name": "adamw", "lr": 0.01},
            "sparsity": {"density": 0.25, "every": 10, "exclude": ["lm_head"]},  # the head is tied to the embedding
            "compute": {"threads": 1},
        }
    )
    with TemporaryDirectory() as folder:
        regrow.export(result["out"], folder, format="hf", trust_code=True)
        model = AutoModelForCausalLM.from_pretrained(folder)  # from here on, regrow is not needed
    print("counted:", *model.generate(torch.tensor([[2]]), max_new_tokens=6)[0].tolist())
