"""BERT from raw text to answers in transformers, on a tiny model. It exits with 1 at the first link that fails.

It pretrains `bert-tiny-demo`, fine-tunes three of its checkpoints, scores those runs on a pool, exports the best, and
asks a plain transformers script the same questions. A model this small answers few of them rightly: what is checked is
that each link learns and that all of them agree.
"""

import argparse
import json
import math
import tempfile
from collections import Counter
from pathlib import Path

from squad_reference import plain_answers, plain_scores, questions_of
from transformers import AutoTokenizer
from transformers.utils import logging

import regrow

SETTINGS = {"log.level": "warning", "log.progress": False, "compute.threads": 1}
LENGTH, STRIDE, VALIDATING = 256, 64, 60
# Some masked tokens are shown as they are, so a model that ignored all context would still reach about 0.92.
SHARE_OF_ENTROPY = 0.8


def check(holds: bool, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        raise SystemExit(1)


def unigram_entropy(tokenizer_folder: Path, text: Path) -> float:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    counts = Counter(tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids)
    total = counts.total()
    return -sum(count / total * math.log(count / total) for count in counts.values())


def pretrain(text: Path, steps: int, work: Path) -> Path:
    run = work / "pretrained"
    result = regrow.train("bert-tiny-demo", SETTINGS | {"data.path": text, "train.steps": steps, "out": run})
    loss = result["val"]["mlm_loss"]
    entropy = unigram_entropy(regrow.export(run, work / "pretrained-hf", format="hf"), text)
    check(loss < SHARE_OF_ENTROPY * entropy, f"MLM loss {loss:.2f} is well below the unigram entropy {entropy:.2f}")
    return run


def fine_tune(pretrained: Path, train: Path, val: Path, work: Path) -> dict:
    """The result of the best of the runs."""
    settings = SETTINGS | {
        "data": {"path": train, "val_path": val, "length": LENGTH, "stride": STRIDE, "question_length": LENGTH // 2},
        "batch": {"size": 8, "micro": 8},
        "train.steps": 80,
        "optimizer.lr": 1e-3,
    }
    untuned = regrow.evaluate("squad-base", settings | {"model.pretrained": str(pretrained)})["best"]["val"]["loss"]
    runs = regrow.train("squad-base", settings | {"out": work / "tuned"}, each=pretrained)["runs"]
    check(len({run["weights_sha256"] for run in runs}) == 3, "three checkpoints are fine-tuned into runs of their own")
    losses = [round(run["val"]["loss"], 2) for run in runs]
    check(max(losses) < 0.9 * untuned, f"the span loss falls from {untuned:.2f} to {losses}")

    regrow.evaluate(work / "tuned", SETTINGS, pool=2, to=work / "scores.json")
    pooled = json.loads((work / "scores.json").read_text())
    same = [each["val"] for each in pooled["results"]] == [run["val"] for run in runs]
    check(same, "a pool of two processes scores each as its own run did")
    return pooled["best"]


def compare_answers(best: dict, questions: list[dict], val: Path, work: Path) -> None:
    regrow.predict(best["checkpoint"], val, to=work / "predictions.json")
    ours = json.loads((work / "predictions.json").read_text())
    exported = regrow.export(best["checkpoint"], work / "tuned-hf", format="hf")
    theirs = plain_answers(str(exported), questions, LENGTH, STRIDE, candidates=LENGTH)
    check(ours == theirs, f"the export gives the same {len(ours)} answers in transformers")
    f1 = plain_scores(questions, theirs)["f1"]
    check(math.isclose(f1, best["val"]["f1"], abs_tol=1e-3), f"they have the F1 that was reported, {f1:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of a megabyte or so")
    parser.add_argument("questions", type=Path, help="a few hundred questions of SQuAD 1.1, in the official format")
    parser.add_argument("--steps", type=int, default=2000, help="of pretraining")
    args = parser.parse_args()
    logging.disable_progress_bar()

    questions = questions_of(args.questions)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        train, val = work / "train.json", work / "dev.json"
        train.write_text(json.dumps(questions[:-VALIDATING]))
        val.write_text(json.dumps(questions[-VALIDATING:]))
        best = fine_tune(pretrain(args.text, args.steps, work), train, val, work)
        compare_answers(best, questions[-VALIDATING:], val, work)


if __name__ == "__main__":
    main()
