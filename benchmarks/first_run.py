"""What `make run` runs: a sparse language model trains for about a minute, beside the speed of the dense one."""

import argparse
import time
from statistics import fmean

import baseline
import torch
from dense_lm import DenseLm
from engine_runs import step_seconds
from harness import machine_line

import regrow
from regrow.distributed.launch.cores import default_threads
from regrow.tasks.recipes import resolve

TIMED_STEPS = 20
PROMPT = "The return value of a function is"


def quickest_dense(args: argparse.Namespace) -> tuple[float, str]:
    """The seconds of a step of lm-dense, in regrow or in a plain loop, and which it was."""
    config = resolve("lm-dense").config
    torch.set_num_threads(default_threads())
    loop = DenseLm(config.model, config.batch.size, config.batch.micro_size, config.optimizer.clip_norm)
    contest = loop.contest(args)
    print(f"\nWays to run one dense layer in a plain loop:\n{contest}\n", flush=True)
    in_loop = fmean(loop.step_seconds(contest.winner, TIMED_STEPS)), f"a plain loop ({contest.winner})"
    return min(in_loop, (fmean(step_seconds("lm-dense", {}, TIMED_STEPS)), "regrow"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="about how long to train")
    baseline.add_arguments(parser, precision=False)
    args = parser.parse_args()

    print("Timing lm-dense and lm-rigl on this machine ...", flush=True)
    dense, how = quickest_dense(args)
    steps = max(int(args.seconds / fmean(step_seconds("lm-rigl", {}, TIMED_STEPS))), TIMED_STEPS)
    out = time.strftime("runs/first-run-%Y%m%d-%H%M%S")
    result = regrow.train("lm-rigl", {"train.steps": steps, "out": out, "compute.device": "cpu"})
    sparse = result["seconds"] / steps
    [sample] = regrow.predict(out, [PROMPT], max_tokens=300, temperature=0.7, device="cpu")["results"]

    config = resolve("lm-rigl").config
    tokens = config.batch.size * config.model.context
    print(f"\n{machine_line()}\n")
    print(f"  lm-dense  {tokens / dense:7,.0f} tokens a second at its quickest, in {how}")
    print(f"  lm-rigl   {tokens / sparse:7,.0f} tokens a second, regrowth included: {dense / sparse:.1f}x as fast")
    print(f"\nAfter {steps} steps it needs {result['val']['bits_per_byte']:.2f} bits a byte for text it has not seen.")
    print(f'\n$ .venv/bin/regrow predict {out} "{PROMPT}"\n{PROMPT}{sample["text"]}')


if __name__ == "__main__":
    main()
