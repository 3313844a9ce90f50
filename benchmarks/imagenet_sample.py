"""`regrow eval` of a pretrained classifier on ImageNet class folders, which has to score the same on every layout."""

import argparse

from harness import machine_line, markdown_table

import regrow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="class folders named by synset, or a folder with them in val")
    parser.add_argument("--class-map", help="a JSON file from synset to index; needed unless all 1,000 are there")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 3])
    options = parser.parse_args()

    recipe = {
        "task": "image",
        "model": {"pretrained": options.model},
        "data": {"val_path": options.data, "class_map": options.class_map},
        "eval": {"micro": 8},
        "compute": {"threads": 1},
    }
    scores = [regrow.evaluate(recipe, {"layout.replicas": count})["results"][0]["val"] for count in options.replicas]
    rows = [
        [count, val["count"], *(round(val[key] * val["count"]) for key in ("accuracy", "top5")), val["loss"]]
        for count, val in zip(options.replicas, scores, strict=True)
    ]
    print(machine_line(), markdown_table(["replicas", "images", "top-1", "top-5", "loss"], rows), sep="\n\n")
    if any(val != scores[0] for val in scores):
        raise SystemExit("the scores depend on the layout")


if __name__ == "__main__":
    main()
