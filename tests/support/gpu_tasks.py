"""Every built-in task on a GPU, real or simulated."""

import pytest
import squad_cases
import torch
from gpu_checks import ON_GPU
from PIL import Image
from training_cases import train

import regrow

_SHORT = {"train.steps": 3, "batch.size": 4, "batch.micro": 2, "sparsity": {"density": 0.5, "every": 2, "until": 1}}


def _image(folder):
    Image.new("RGB", (32, 32), "red").save(folder / "red.png")
    data = {"name": "cifar10", "generated": 8, "mixup": 0.2, "cutmix": 1.0}
    return {"base": "cifar10-resnet8", "data": data}, [folder / "red.png"], {}


def _language(folder):
    model = {"width": 16, "depth": 1, "heads": 2, "context": 8, "dropout": 0.1, "vocab_chunks": 2}
    (folder / "text.txt").write_text("the quick brown fox jumps over a lazy dog. " * 20)
    recipe = {"base": "lm-dense", "model": model, "data": {"path": str(folder / "text.txt")}}
    return recipe, ["the"], {"max_tokens": 3, "temperature": 0}


def _pretraining(folder):
    text = "".join(f"Ann lives in Oslo.\nBob lives in Lima.\nWhere does {n} live?\n\n" for n in range(30))
    (folder / "text.txt").write_text(text)
    model = {"pretrained": str(squad_cases.model_folder(folder / "model"))}
    data = {"path": str(folder / "text.txt"), "length": 24, "pack": True}
    return {"task": "bert-pretrain", "model": model, "data": data}, ["Ann lives"], {"host_embedding": True}


def _squad(folder):
    records = squad_cases.records()[:4]
    questions = squad_cases.write_lines(folder / "questions.jsonl", records)
    recipe = squad_cases.tiny_recipe(squad_cases.model_folder(folder / "model"), questions)
    return recipe, records[:2], {"host_embedding": True}


TASKS = {"image": _image, "language": _language, "bert-pretrain": _pretraining, "squad": _squad}


def recipe_of(task, folder):
    """The recipe, and inputs and options for `predict`."""
    folder.mkdir(exist_ok=True)
    return TASKS[task](folder)


def trains_resumes_and_predicts(folder, task, mode="fp32"):
    recipe, inputs, options = recipe_of(task, folder)
    settings = _SHORT | ON_GPU | {"precision.mode": mode}
    whole = train(recipe, folder / "whole", settings)
    train(recipe, folder / "broken", settings, stop_at=1)
    assert train(recipe, folder / "broken", settings)["weights_sha256"] == whole["weights_sha256"]

    gpu, cpu = (regrow.predict(whole["out"], inputs, device=device, **options)["results"] for device in ("cuda", "cpu"))
    assert len(gpu) == len(inputs)
    for ours, theirs in zip(gpu, cpu, strict=True) if mode == "fp32" else ():
        if "vectors" in ours:
            torch.testing.assert_close(ours["vectors"], theirs["vectors"], rtol=1e-2, atol=1e-2)
        elif "score" in ours:
            assert ours["score"] == pytest.approx(theirs["score"], rel=1e-2)
        else:
            assert ours.get("label", ours.get("text")) == theirs.get("label", theirs.get("text"))
