"""What `make run` runs: a sparse language model trains for about a minute, beside the speed of the dense one."""

import argparse
import time
from statistics import fmean

from engine_runs import step_seconds
from harness import machine_line

import regrow
from regrow.tasks.recipes import resolve

TIMED_STEPS = 20
PROMPT = "The return value of a function is"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="about how long to train")
    seconds = parser.parse_args().seconds

    print("Timing lm-dense and lm-rigl on this machine ...", flush=True)
    dense = fmean(step_seconds("lm-dense", {}, TIMED_STEPS))
    steps = max(int(seconds / fmean(step_seconds("lm-rigl", {}, TIMED_STEPS))), TIMED_STEPS)
    out = time.strftime("runs/first-run-%Y%m%d-%H%M%S")
    result = regrow.train("lm-rigl", {"train.steps": steps, "out": out, "compute.device": "cpu"})
    sparse = result["seconds"] / steps
    [sample] = regrow.predict(out, [PROMPT], max_tokens=300, temperature=0.7, device="cpu")["results"]

    config = resolve("lm-rigl").config
    tokens = config.batch.size * config.model.context
    print(f"\n{machine_line()}\n")
    print(f"  lm-dense  {tokens / dense:7,.0f} tokens a second")
    print(f"  lm-rigl   {tokens / sparse:7,.0f} tokens a second, regrowth included: {dense / sparse:.1f}x as fast")
    print(f"\nAfter {steps} steps it needs {result['val']['bits_per_byte']:.2f} bits a byte for text it has not seen.")
    print(f'\n$ .venv/bin/regrow predict {out} "{PROMPT}"\n{PROMPT}{sample["text"]}')


if __name__ == "__main__":
    main()
