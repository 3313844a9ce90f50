"""`regrow eval` of a pretrained question-answering model, against a plain transformers script.

The script takes its windows from the tokenizer's own overflow, runs each without padding, and scores with torchmetrics.
It exits with 1 if the two differ by more than the tolerance.
"""

import argparse
import json
import math
from itertools import product
from pathlib import Path

import torch
from torchmetrics.functional.text import squad
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import regrow

LONGEST_ANSWER = 30


def questions_of(file: Path) -> list[dict]:
    articles = json.loads(file.read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [qa | {"context": paragraph["context"]} for paragraph in paragraphs for qa in paragraph["qas"]]


@torch.no_grad()
def plain_answers(
    name: str, questions: list[dict], length: int = 384, stride: int = 128, candidates: int = 20
) -> dict[str, str]:
    """As is usual, a span is sought only among the likeliest `candidates` for its start and for its end."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForQuestionAnswering.from_pretrained(name)
    may_abstain = not all(qa["answers"] for qa in questions)
    answers = {}
    for qa in questions:
        windows = tokenizer(
            qa["question"].strip(),
            qa["context"],
            truncation="only_second",
            max_length=length,
            stride=stride,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        best, text, null = -math.inf, "", math.inf
        for row, offsets in enumerate(windows["offset_mapping"]):
            output = model(**{key: torch.tensor([windows[key][row]]) for key in tokenizer.model_input_names})
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            null = min(null, starts[0] + ends[0])
            inside = [index for index, part in enumerate(windows.sequence_ids(row)) if part == 1]
            likeliest = (sorted(inside, key=logits.__getitem__)[-candidates:] for logits in (starts, ends))
            for start, end in product(*likeliest):
                if 0 <= end - start < LONGEST_ANSWER and starts[start] + ends[end] > best:
                    best, text = starts[start] + ends[end], qa["context"][offsets[start][0] : offsets[end][1]]
        answers[qa["id"]] = "" if may_abstain and null > best else text
    return answers


def plain_scores(questions: list[dict], answers: dict[str, str]) -> dict[str, float]:
    predictions = [{"id": id, "prediction_text": text} for id, text in answers.items()]
    golds = [
        {"id": qa["id"], "answers": {"text": [gold["text"] for gold in qa["answers"]] or [""]}} for qa in questions
    ]
    return {name: float(value) for name, value in squad(predictions, golds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder, such as deepset/bert-base-cased-squad2")
    parser.add_argument("file", type=Path, help="questions in the official format")
    parser.add_argument("--tolerance", type=float, default=0.2, help="in points")
    args = parser.parse_args()

    questions = questions_of(args.file)
    plain = plain_scores(questions, plain_answers(args.model, questions))
    [result] = regrow.evaluate("squad-base", {"model.pretrained": args.model, "data.val_path": args.file})["results"]
    print(f"{args.model} on {len(questions):,} questions")
    for name, value in plain.items():
        print(f"{name}: regrow {result['val'][name]:.2f}, plain transformers {value:.2f}")
    if any(abs(result["val"][name] - value) > args.tolerance for name, value in plain.items()):
        raise SystemExit("They differ.")


if __name__ == "__main__":
    main()
