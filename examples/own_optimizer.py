"""Muon for the dense matrices beside AdamW for the rest, and a callback that stops the run once it is good enough.

python examples/own_optimizer.py
"""

import torch

import regrow


def muon_and_adamw(named_parameters, config):
    """Biases have one dimension and a sparse layer's values have three, so those go to AdamW."""
    matrices = [parameter for _, parameter in named_parameters if parameter.ndim == 2]
    others = [parameter for _, parameter in named_parameters if parameter.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=config.optimizer.lr)]


class StopWhenGood(regrow.Callback):
    def on_eval(self, event: regrow.Event) -> None:
        if event.metrics["accuracy"] > 0.9:
            event.stop("good enough")


if __name__ == "__main__":
    overrides = {"optimizer.name": muon_and_adamw, "optimizer.lr": 0.01, "eval.every": 20, "compute.threads": 1}
    result = regrow.train("digits-rigl", overrides, callbacks=[StopWhenGood()])
    print("stopped by:", result["stopped_by"])
    print("steps:", result["step"])
    print(f"accuracy: {result['val']['accuracy']:.3f}")
