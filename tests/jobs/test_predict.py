import io
import json
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from language_cases import tiny_recipe
from PIL import Image
from squad_cases import model_folder, records, write_lines
from squad_cases import tiny_recipe as squad_recipe

import regrow
from regrow.cli.main import main
from regrow.runs.checkpoint import read_checkpoint
from regrow.runs.folder import RunFolder

SENTENCE = "the quick brown fox jumps over a lazy dog, naïvely"


@pytest.fixture(scope="module", params=[{}, {"data.tokenizer": "bpe", "data.vocab_size": 270}], ids=["bytes", "bpe"])
def run(request, tmp_path_factory):
    """A sparse model that knows one sentence by heart. Its text and the cache are gone."""
    scratch, out = tmp_path_factory.mktemp("scratch"), tmp_path_factory.mktemp("run")
    (scratch / "text.jsonl").write_text(f"{json.dumps({'text': SENTENCE})}\n" * 50)
    model = {"width": 32, "depth": 1, "heads": 2, "context": 12}
    recipe = tiny_recipe(scratch / "text.jsonl", model=model, batch={"size": 32}, schedule={"name": "cosine"})
    settings = {"train.steps": 150, "data.lead_in": 0, "sparsity.every": 20, "out": str(out), **request.param}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGROW_CACHE", str(scratch))
        regrow.train(recipe, settings)
    shutil.rmtree(scratch)
    return out


def changed(run, folder, **config):
    checkpoint = read_checkpoint(run)
    with RunFolder(folder) as copy:
        return copy.save(replace(checkpoint, config=checkpoint.config | config), None)


def test_prompts_are_continued_past_the_context_to_the_documents_end(run):
    prompts = ["the quick", "", "the quick brown fox jumps over"]
    found = regrow.predict(run, prompts, temperature=0)
    assert [(each["prompt"], each["prompt"] + each["text"]) for each in found["results"]] == [
        (prompt, SENTENCE) for prompt in prompts
    ]
    assert 0 < found["latency_ms"]["p50"] <= found["latency_ms"]["p99"]


def test_max_tokens_ends_the_continuation(run):
    [found] = regrow.predict(run, "the quick", max_tokens=3, temperature=5, top_k=1)["results"]
    assert found["tokens"] == 3
    assert SENTENCE.startswith("the quick" + found["text"])


def test_the_seed_and_the_prompts_place_decide_the_draws(run):
    def texts(seed):
        results = regrow.predict(run, ["the", "the"], max_tokens=20, temperature=5, seed=seed)["results"]
        return [each["text"] for each in results]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 4


def test_the_command_prints_the_text_and_the_latency(run):
    result = CliRunner().invoke(main, ["predict", str(run), "the quick", "--temperature", "0"])
    assert (result.exit_code, result.stdout) == (0, f"{SENTENCE}\n")
    assert "p99" in result.stderr


def test_each_line_of_stdin_is_a_prompt(run):
    result = CliRunner().invoke(main, ["predict", str(run), "-", "--temperature", "0"], input="the quick\nthe\n")
    assert result.stdout == f"{SENTENCE}\n\n{SENTENCE}\n"


def test_an_image_is_printed_with_its_likeliest_classes(tmp_path):
    regrow.train("digits-rigl", {"train.steps": 2, "compute.threads": 1, "out": tmp_path / "run"})
    Image.new("L", (8, 8)).save(image := tmp_path / "[red].png")
    [found] = regrow.predict(tmp_path / "run", image, top_k=1)["results"]
    result = CliRunner().invoke(main, ["predict", str(tmp_path / "run"), str(image), "--top-k", "1"])
    assert result.stdout == f"{image}: {found['label']} {100 * found['top'][0]['probability']:.1f}%\n"
    assert "images per second" in result.stderr


def test_code_that_a_checkpoint_names_is_not_imported(run, tmp_path):
    (tmp_path / "rule.py").write_text("raise SystemExit('imported')")
    path = changed(run, tmp_path / "run", sparsity={"density": 0.3, "method": f"{tmp_path / 'rule.py'}:rule"})
    assert regrow.predict(path, [""], temperature=0)["results"][0]["text"] == SENTENCE


def test_another_tasks_run_is_refused(run, tmp_path):
    with pytest.raises(regrow.InputError, match=r"task 'mine.py:make'.*serves only .*language"):
        regrow.predict(changed(run, tmp_path, task="mine.py:make"), ["cat.png"])


def test_an_option_of_another_task_is_refused(run):
    with pytest.raises(regrow.InputError, match=r"'language', which does not take --context; .* --max-tokens, "):
        regrow.predict(run, "the", context="a text", output=None)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([], {}, "no prompt"),
        (["a"], {"max_tokens": 0}, "max_tokens is 0"),
        (["a"], {"temperature": -1}, "temperature is -1"),
        (["a"], {"temperature": float("nan")}, "temperature is nan"),
        (["a"], {"top_k": 0}, "top_k is 0"),
    ],
)
def test_bad_settings_are_refused(run, inputs, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        regrow.predict(run, inputs, **settings)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A run that answers questions."""
    folder = tmp_path_factory.mktemp("reader")
    recipe = squad_recipe(model_folder(folder / "bert"), write_lines(folder / "q.jsonl", records()))
    return regrow.train(recipe, {"out": folder / "run"}, stop_at=0)["out"]


@pytest.mark.parametrize("stdin", ["questions.jsonl", "link.jsonl", "names.txt"])
def test_a_file_that_is_read_through_stdin_is_not_replaced(reader, tmp_path, stdin):
    content = (questions := write_lines(tmp_path / "questions.jsonl", records())).read_bytes()
    (tmp_path / "link.jsonl").symlink_to(questions)
    (tmp_path / "names.txt").write_text(f"{questions}\n")
    with (tmp_path / stdin).open("rb") as stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(stream))  # CliRunner would put a stream without a file there
        assert main(["predict", reader, "-", "--to", str(questions)], standalone_mode=False) == 2
    assert questions.read_bytes() == content


def test_an_open_file_of_inputs_is_not_replaced(reader, tmp_path):
    content = (questions := write_lines(tmp_path / "questions.jsonl", records())).read_bytes()
    with questions.open(encoding="utf-8") as lines, pytest.raises(regrow.InputError, match="is also an input"):
        regrow.predict(reader, lines, to=questions)
    assert questions.read_bytes() == content


@pytest.mark.parametrize(("name", "output"), [("answers.json", None), ("vectors.safetensors", "encoder")])
def test_an_earlier_output_is_replaced_and_no_other_file(reader, tmp_path, name, output):
    file, (first, second, *_) = tmp_path / name, records()
    with pytest.raises(regrow.InputError, match=f"would hold {file.suffix[1:]}, not csv"):
        regrow.predict(reader, first, output=output, to=tmp_path / "out.csv")
    for record in first, second:
        regrow.predict(reader, record, output=output, to=file)
        assert f'"{record["id"]}'.encode() in file.read_bytes()
    file.write_text(theirs := json.dumps({first["id"]: "another model's answer"}, indent=2) + "\n")
    with pytest.raises(regrow.InputError, match="not a file that regrow wrote"):
        regrow.predict(reader, first, output=output, to=file)
    assert file.read_text() == theirs


@pytest.mark.parametrize("tf32", [False, True])
def test_a_gpu_rounds_as_it_does_in_eval_and_the_settings_are_put_back(reader, tmp_path, monkeypatch, tf32):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    monkeypatch.setattr("regrow.training.device.uses_gpu", lambda compute: True)
    monkeypatch.setattr("regrow.training.device.first_device", lambda compute: torch.device("cpu"))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    path, seen, before = changed(reader, tmp_path, precision={"tf32": tf32}), set(), settings()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(settings())):
        regrow.predict(path, records()[:2])
    assert seen == {("tf32", "tf32") if tf32 else ("ieee", "ieee")}
    assert settings() == before
