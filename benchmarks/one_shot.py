"""A language model's perplexity after one cut by magnitude, Wanda and SparseGPT, with no training.

It is calibrated on windows from the text's second half, and scored on its start. If llmcompressor 0.14 is
installed, it prunes on the same tokens, and the script exits with 1 if regrow's perplexity is more than 3% above its.
For Wanda, llmcompressor rounds each output's number of weights up, so regrow is given the same number.
"""

import argparse
import math
from importlib.util import find_spec
from pathlib import Path

import torch
from harness import machine_line, markdown_table
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

import regrow

TOLERANCE = 1.03


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows.split(1)) / len(windows))


def by_regrow(name: str, method: str, density: float, windows: Tensor) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name)
    calibration = None if method == "magnitude" else windows.split(4)
    inputs = {path: layer.nx for path, layer in model.named_modules() if isinstance(layer, Conv1D)}
    layers = {path: math.ceil(density * count) / count for path, count in inputs.items() if method == "wanda"}
    regrow.sparsify(model, density, layers=layers, init=method, calibration=calibration, exclude="lm_head")
    return model


def by_llmcompressor(name: str, method: str, density: float, windows: Tensor) -> nn.Module:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.pruning import SparseGPTModifier, WandaPruningModifier

    model = AutoModelForCausalLM.from_pretrained(name)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # llmcompressor would leave it dense
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(path, linear)
    modifier = {"wanda": WandaPruningModifier, "sparsegpt": SparseGPTModifier}[method]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}),
        recipe=modifier(sparsity=1 - density, targets=["Linear"], ignore=["re:.*lm_head"]),
        num_calibration_samples=len(windows),
        max_seq_length=windows.shape[1],
    )
    weights = [layer.weight for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]
    kept = sum(int(weight.count_nonzero()) for weight in weights) / sum(weight.numel() for weight in weights)
    assert abs(kept - density) < 0.005, f"llmcompressor kept {kept:.3f} of the weights"
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as WikiText-2's validation text")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--densities", type=float, nargs="+", default=[0.5, 0.3])
    parser.add_argument("--length", type=int, default=256, help="tokens in a window")
    parser.add_argument("--calibration", type=int, default=32, help="windows")
    parser.add_argument("--scored", type=int, default=40, help="windows")
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8"), return_tensors="pt").input_ids[0]
    first, second = tokens.unfold(0, args.length, args.length).chunk(2)
    scored = first[: args.scored]
    samples = second[torch.randperm(len(second), generator=torch.Generator().manual_seed(0))[: args.calibration]]

    rows, worse = (
        [[1, "dense", f"{perplexity(AutoModelForCausalLM.from_pretrained(args.model), scored):.1f}", ""]],
        False,
    )
    for density in args.densities:
        for method in ("magnitude", "wanda", "sparsegpt"):
            ours, theirs = perplexity(by_regrow(args.model, method, density, samples), scored), None
            if method != "magnitude" and find_spec("llmcompressor"):
                theirs = perplexity(by_llmcompressor(args.model, method, density, samples), scored)
                worse |= ours > TOLERANCE * theirs
            rows.append([density, method, f"{ours:.1f}", f"{theirs:.1f}" if theirs else ""])
            print(*rows[-1], flush=True)
    print(machine_line(), markdown_table(["Density", "Method", "regrow", "llmcompressor"], rows), sep="\n\n")
    raise SystemExit(worse)


if __name__ == "__main__":
    main()
