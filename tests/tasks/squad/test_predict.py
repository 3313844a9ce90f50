import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file
from squad_cases import SIZES, knowing_model, model_folder, official, records, tiny_model, tiny_recipe, write_lines

import regrow
from regrow.cli.main import main
from regrow.jobs.predict import predicting
from regrow.runs.checkpoint import read_checkpoint
from regrow.sparse.stored import densify
from regrow.tasks.requests import Stopwatch

RECORDS = records(unanswerable=True)
GOLD = {record["id"]: "".join(record["answers"]["text"]) for record in RECORDS}
CONTEXT = RECORDS[-1]["context"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A sparse run whose one step spoils no answer. Its questions are gone, and so is the model it started from."""
    scratch, out = tmp_path_factory.mktemp("scratch"), tmp_path_factory.mktemp("run")
    for part in knowing_model():
        part.save_pretrained(scratch / "bert")
    recipe = tiny_recipe(scratch / "bert", write_lines(scratch / "q.jsonl", RECORDS), out=str(out))
    recipe |= {"train": {"steps": 1}, "sparsity": {"density": 0.5, "method": "static"}}
    assert regrow.train(recipe, {"optimizer.lr": 1e-6})["val"]["exact_match"] == 100
    shutil.rmtree(scratch)
    return out


def command(*arguments, stdin=None):
    return CliRunner().invoke(main, ["predict", *map(str, arguments)], input=stdin)


@pytest.mark.parametrize("batch", [1, 5])
def test_a_file_is_answered_in_order_and_into_the_official_predictions_file(run, tmp_path, batch):
    (tmp_path / "dev.json").write_text(json.dumps(official(RECORDS)))
    result = command(run, tmp_path / "dev.json", "--batch", batch, "--to", tmp_path / "predictions.json", "--json")
    found = json.loads(result.stdout)
    assert [(each["id"], each["answer"]) for each in found["results"]] == list(GOLD.items())
    assert json.loads((tmp_path / "predictions.json").read_text()) == GOLD
    assert list(found["latency_ms"]) == ["mean", "min", "max", "p50", "p99", "p99.9"]
    requests = {1: 12, 5: 3}[batch]
    assert found["questions_per_second"] == pytest.approx(12_000 / (requests * found["latency_ms"]["mean"]))


def test_every_question_is_decided_by_a_wide_margin(run):
    assert all(abs(each["score"]) > 2 for each in regrow.predict(run, RECORDS)["results"])


@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_the_context_is_a_text_or_a_file(run, tmp_path, encoding):
    if encoding:
        (tmp_path / "homes.txt").write_bytes(CONTEXT.replace("São ", "São\r\n").encode(encoding))
    context = tmp_path / "homes.txt" if encoding else CONTEXT
    result = command(run, "Where does Zoë live?", "Where does Flo live?", "--context", context)
    assert (result.exit_code, result.stdout) == (0, "São Paulo\nQuito\n")
    assert "p99.9" in result.stderr


def test_a_model_of_version_2_declines_unless_told_not_to(run):
    question = {"question": "Where does Bob live?", "context": RECORDS[0]["context"]}
    assert command(run, json.dumps(question)).stdout == "(no answer)\n"
    [forced] = regrow.predict(run, question, no_answer_threshold=float("inf"))["results"]
    assert forced["answer"] == question["context"][forced["start"] : forced["end"]] != ""
    assert forced["score"] < 0


def test_a_stream_is_read_no_further_than_the_answer_asked_for(run):
    waiting = iter(RECORDS)
    with predicting(run, waiting, {}, Stopwatch(), best=False) as (_, results):
        assert next(results)["answer"] == "Oslo"
    assert next(waiting) == RECORDS[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_stdin_takes_questions_and_records(run, encoding):
    lines = f"\ufeffWhere does Eve live?\r\n\r\n{json.dumps(RECORDS[0])}\n"
    result = command(run, "-", "--context", CONTEXT, "--json", stdin=lines.encode(encoding))
    found = [(each["id"], each["answer"]) for each in map(json.loads, result.stdout.splitlines())]
    assert found == [("0", "New York"), ("Ann-1", "Oslo")]


def test_stdin_in_another_encoding_is_refused(run):
    result = command(run, "-", "--context", CONTEXT, stdin="Where does Zoë live?\n".encode("cp1252"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "stdin is not UTF-8 text" in result.stderr


def test_a_text_that_ends_in_a_files_name_is_a_text(run):
    [found] = regrow.predict(run, "What is a.txt?", context="Ann lives in Oslo, says a.txt")["results"]
    assert found["question"] == "What is a.txt?"


def test_the_context_may_be_a_pipe(run):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(CONTEXT.encode())
        assert command(run, "Where does Flo live?", "--context", f"/dev/fd/{reading}").stdout == "Quito\n"


@pytest.mark.slow
def test_each_line_of_a_pipe_is_answered_before_the_next_is_written(run):
    arguments = [sys.executable, "-m", "regrow", "predict", str(run), "-", "--context", CONTEXT]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for name, city in (("Bob", "Lima"), ("Dev", "Cairo")):
            print(f"Where does {name} live?", file=server.stdin, flush=True)
            assert server.stdout.readline() == f"{city}\n"
    assert server.returncode == 0


@pytest.mark.parametrize(("output", "layer"), [("embedding", 0), ("encoder", -1)])
def test_vectors_are_those_of_the_dense_model_in_transformers(run, tmp_path, output, layer):
    (model, tokenizer), checkpoint = knowing_model(), read_checkpoint(run)
    model.load_state_dict(densify(checkpoint.model, checkpoint.sparse))
    found = regrow.predict(run, [RECORDS[0], RECORDS[-1]], output=output, to=tmp_path / "vectors")["results"]
    inputs = tokenizer(RECORDS[0]["question"], RECORDS[0]["context"], return_tensors="pt")
    expected = model.eval()(**inputs, output_hidden_states=True).hidden_states[layer][0]
    assert found[0]["tokens"] == inputs.tokens()
    torch.testing.assert_close(found[0]["vectors"], expected, atol=1e-4, rtol=0)
    saved = load_file(tmp_path / "vectors")
    assert len(saved) == len(found) > 2
    assert saved["Flo-6/1"].equal(found[2]["vectors"])


def test_the_trained_model_is_sparse_and_in_eval_mode(run):
    model = regrow.load(run)
    assert isinstance(model.bert.encoder.layer[0].output.dense, regrow.SparseLinear)
    assert not model.training


def test_a_pretraining_run_gives_the_vectors_of_texts(tmp_path):
    (tmp_path / "text.txt").write_text("Ann lives in Oslo.\nBob lives in Lima.\n\n" * 50)
    recipe = tiny_recipe(model_folder(tmp_path / "bert"), tmp_path / "text.txt", task="bert-pretrain")
    regrow.train(recipe, {"data.length": 16, "out": str(tmp_path / "run")})
    (model, tokenizer), texts = tiny_model(), ["Ann lives in Oslo.", "Bob"]
    assert not model.load_state_dict(read_checkpoint(tmp_path / "run").model, strict=False).missing_keys[2:]
    found = json.loads(command(tmp_path / "run", *texts, "--json").stdout)["results"]
    for text, result in zip(texts, found, strict=True):
        expected = model.eval().bert(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        torch.testing.assert_close(torch.tensor(result["vectors"]), expected)
    assert command(tmp_path / "run", "Bob").stdout.startswith("0: 3 tokens x 32")
    with pytest.raises(regrow.InputError, match="has 42 tokens, and the model takes 30"):
        regrow.predict(tmp_path / "run", ["Bob", "Ann " * 40])


def test_a_transformers_folder_serves_without_a_run(tmp_path):
    [found] = regrow.predict(model_folder(tmp_path), "Where?", context="Oslo")["results"]
    assert found["answer"] == "Oslo"
    transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=100)).save_pretrained(tmp_path)
    assert regrow.predict(tmp_path, "Oslo", output="encoder")["results"][0]["vectors"].shape == (3, 32)
    with pytest.raises(regrow.InputError, match="is a BertModel, which answers no questions"):
        regrow.predict(tmp_path, "Where?", context="Oslo")


def test_a_head_that_is_not_stored_answers_nothing_but_the_encoder_gives_vectors(tmp_path):
    model, _ = tiny_model()
    body = {key: tensor for key, tensor in model.state_dict().items() if key.startswith("bert.")}
    model.save_pretrained(model_folder(tmp_path), state_dict=body)
    with pytest.raises(regrow.InputError, match="has no weights for qa_outputs, so its answers would be random"):
        regrow.predict(tmp_path, RECORDS[0])
    assert regrow.predict(tmp_path, RECORDS[0], output="encoder")["results"][0]["vectors"].shape == (13, 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there was no input"),
        (["Where?"], "with --context"),
        (["gone.json", "--context", "Oslo"], "there is no file 'gone.json'"),
        (["Where?", "--context", "gone.txt"], "gone.txt does not exist"),
        (["Where?", "--context", "pages/gone.HTML"], "gone.HTML does not exist"),
        (["Where?", "--context", "my notes.txt"], "my notes.txt does not exist"),
        (["Where?", "--context", "."], "Is a directory"),
        (["Where?", "--context", ""], "is empty"),
        (["gone.JSON.gz", "--context", "Oslo"], "there is no file 'gone.JSON.gz'"),
        (["q.jsonl", "--to", "x" * 300], "cannot write"),
        (["q.jsonl", "--batch", "0"], "batch is 0"),
        (["q.jsonl", "--no-answer-threshold", "nan"], "is nan"),
        (["q.jsonl", "--to", "./q.jsonl"], "is also an input"),
        (["q.jsonl", "--to", "gone/p.json"], "there is no folder"),
        (["q.jsonl", "q.jsonl", "--to", "p.json"], "the id of an earlier question"),
    ],
)
def test_bad_requests_are_refused(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    content = write_lines(tmp_path / "q.jsonl", RECORDS).read_bytes()
    result = command(run, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
