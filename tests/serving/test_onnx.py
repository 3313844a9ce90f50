import sys

import language_cases
import numpy as np
import pretrain_cases
import pytest
import squad_cases
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file

import regrow
from regrow.cli.main import main

QUIET = {"compute": {"threads": 1}, "log": {"progress": False, "level": "warning"}}
SPARSE = {"sparsity.density": 0.5, "train.steps": 1}
TEXT_AXES = ["batch", "length"]


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def session_of(file):
    import onnxruntime  # only after an export, which turns its telemetry off

    return onnxruntime.InferenceSession(file)


def exported(recipe, overrides=SPARSE, **options):
    regrow.train(recipe, {"out": "run", **overrides})
    return session_of(regrow.export("run", "model.onnx", **options))


def shapes(ports):
    return {port.name: port.shape for port in ports}


def assert_gives(session, inputs, expected):
    found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    found = {port.name: torch.from_numpy(array) for port, array in zip(session.get_outputs(), found, strict=True)}
    torch.testing.assert_close(found, dict(expected), rtol=1e-4, atol=1e-4)


def test_an_mlp_takes_any_batch_of_its_one_size(tmp_path):
    regrow.train({"base": "digits-rigl", "out": "run", **QUIET}, {"model.permute": "random", **SPARSE})
    result = CliRunner().invoke(main, ["export", "run", "--format", "onnx", "--to", "new/"])
    assert (result.exit_code, result.stdout, result.stderr) == (0, "new/model.onnx\n", "")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["model.onnx"]
    assert b"mlp.py" not in (tmp_path / "new/model.onnx").read_bytes()

    session = session_of("new/model.onnx")
    assert shapes(session.get_inputs()) == {"pixels": ["batch", 1, 8, 8]}
    assert shapes(session.get_outputs()) == {"logits": ["batch", 10]}
    for pixels in (16 * torch.rand(rows, 1, 8, 8) for rows in (1, 7)):
        assert_gives(session, {"pixels": pixels}, {"logits": regrow.load("run")(pixels)})


@pytest.fixture
def images(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.fromarray(np.full((16, 16, 3), ord(name[0]), np.uint8)).save(f"images/{name}/1.png")
    return {"task": "image", "data": {"path": "images", "val_path": "images"}, **QUIET}


@pytest.mark.parametrize("norm", ["batch", pytest.param("group", marks=pytest.mark.slow)])
def test_a_sparse_resnet_takes_any_size(images, norm):
    session = exported(images | {"model": {"name": "resnet8", "norm": norm}})
    assert shapes(session.get_inputs()) == {"pixels": ["batch", 3, "height", "width"]}
    pixels = 255 * torch.rand(1, 3, 21, 12)
    assert_gives(session, {"pixels": pixels}, {"logits": regrow.load("run")(pixels)})


@pytest.mark.slow
def test_a_vision_transformer_keeps_its_size(images, tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.5, **squad_cases.SIZES)
    transformers.ViTForImageClassification(config).save_pretrained("start")
    (tmp_path / "start/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    session = exported(images | {"model": {"pretrained": "./start"}})
    assert shapes(session.get_inputs()) == {"pixels": ["batch", 3, 16, 16]}
    pixels = 255 * torch.rand(5, 3, 16, 16)
    assert_gives(session, {"pixels": pixels}, {"logits": regrow.load("run")(pixels)})


def test_a_16_bit_language_model_takes_any_length(tmp_path):
    (text := tmp_path / "text.txt").write_text(language_cases.prose(), encoding="utf-8")
    session = exported(language_cases.tiny_recipe(text), {"precision.mode": "bf16", "model.depth": 1})
    assert shapes(session.get_inputs()) == {"input_ids": TEXT_AXES}
    weights = {name: tensor.float() for name, tensor in load_file(regrow.export("run", "dense")).items()}
    for tokens in (torch.randint(256, shape) for shape in [(1, 1), (4, 40)]):
        assert_gives(session, {"input_ids": tokens}, {"logits": language_cases.reference_logits(weights, tokens, 2)})


def assert_equals_transformers(session, kind, names):
    assert shapes(session.get_inputs()) == dict.fromkeys(names, TEXT_AXES)
    model = kind.from_pretrained(regrow.export("run", "hf", format="hf"))
    for rows, length in [(1, 5), (4, 27)]:
        inputs = {
            "input_ids": torch.randint(5, 50, (rows, length)),
            "attention_mask": torch.ones(rows, length, dtype=torch.int64).tril(4),
            "token_type_ids": torch.randint(2, (rows, length)),
        }
        inputs = {name: inputs[name] for name in names}
        assert_gives(session, inputs, model(**inputs))


def test_a_pretrained_bert_gives_both_heads(tmp_path):
    one_layer = {"model.num_hidden_layers": 1}
    session = exported(pretrain_cases.tiny_recipe(pretrain_cases.write_corpus(tmp_path)), SPARSE | one_layer)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    assert_equals_transformers(session, transformers.AutoModelForPreTraining, names)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_model_that_answers_questions_takes_what_its_tokenizer_gives(tmp_path, family):
    questions = squad_cases.write_lines(tmp_path / "questions.jsonl", squad_cases.records()[:1])
    session = exported(squad_cases.tiny_recipe(squad_cases.model_folder(tmp_path / "start", family), questions))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    assert_equals_transformers(session, transformers.AutoModelForQuestionAnswering, names)


OWN_TASKS = """
import torch, regrow
from torch import nn

def loss(output, target):
    return output.mean()

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6)

    def forward(self, pair):
        steps, offset = pair
        return self.linear(steps.mul_(2)).mean(1) + offset

def pair(config):
    return regrow.Task(Pair(), [((torch.randn(9, 4).double(), torch.randn(6)), 0)], loss=loss)

def only_blocks(config):
    blocks = nn.ModuleDict({"a": nn.Linear(4, 6), "b": nn.Tanh()})
    return regrow.Task(blocks, [(row, 0) for row in torch.randn(8, 4)], loss=loss, blocks=blocks)

def gpt2(config):
    import transformers
    sizes = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=12)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (4, 6))]
    return regrow.Task(transformers.GPT2LMHeadModel(sizes), rows)

def listed(config):
    model = nn.Linear(4, 6)
    model.register_forward_pre_hook(lambda module, inputs: torch.stack(inputs[0]))
    collate = lambda rows: (rows, torch.zeros(len(rows)))
    return regrow.Task(model, list(torch.randn(8, 4)), loss=loss, collate=collate)

def odd(forward):
    model = nn.Sequential(nn.Linear(4, 6))
    model.register_forward_hook(lambda module, inputs, output: forward(output))
    return lambda config: regrow.Task(model, [(row, 0) for row in torch.randn(8, 8, 4)], loss=loss)

by_length = odd(lambda x: x if x.shape[1] % 2 else -x)
by_long_length = odd(lambda x: -x if x.shape[1] > 100 else x)
by_batch = odd(lambda x: x if x.shape[0] > 1 else -x)
by_value = odd(lambda x: x if x.sum() > 0 else -x)
two_faced = odd(lambda x: x * (1.01 if torch.compiler.is_exporting() else 1))
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_TASKS)
    return lambda function: {"task": f"mine.py:{function}", **QUIET}


def test_a_users_inputs_are_found_in_their_data(own):
    session = exported(own("pair"), SPARSE | {"precision.mode": "bf16"}, trust_code=True)
    assert shapes(session.get_inputs()) == {"input_0": ["batch", "length", 4], "input_1": ["batch", 6]}
    steps, offset = torch.randn(5, 20, 4), torch.randn(5, 6)
    expected = regrow.load("run", trust_code=True)((steps.clone(), offset))
    assert_gives(session, {"input_0": steps, "input_1": offset}, {"output": expected})
    with pytest.raises(regrow.InputError, match="--trust-code"):
        regrow.export("run", "other.onnx")


def test_a_model_that_only_holds_its_blocks_is_their_chain(own):
    session, rows = exported(own("only_blocks"), trust_code=True), torch.randn(5, 4)
    assert_gives(session, {"input": rows}, {"output": regrow.load("run", trust_code=True).a(rows).tanh()})


@pytest.mark.slow
def test_a_users_transformers_model_needs_no_labels(own):
    session, tokens = exported(own("gpt2"), trust_code=True), torch.randint(8, (1, 12))
    assert shapes(session.get_inputs()) == {"input_ids": TEXT_AXES}
    assert_gives(session, {"input_ids": tokens}, {"logits": regrow.load("run", trust_code=True)(tokens).logits})


@pytest.mark.parametrize("function", ["by_length", "by_long_length"])
def test_an_axis_that_the_model_branches_on_is_fixed(own, caplog, function):
    session = exported(own(function), trust_code=True)
    assert shapes(session.get_inputs()) == {"input": ["batch", 8, 4]}
    assert "takes only one length" in caplog.text


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("by_value", "does not trace"),
        ("two_faced", "differs from"),
        ("listed", "the same tensors"),
        ("by_batch", "differs from PyTorch's at a batch of 1"),
    ],
)
def test_a_file_that_would_be_wrong_is_not_kept(own, tmp_path, function, reason):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(regrow.InputError, match=reason):
        exported(own(function), trust_code=True)
    assert (tmp_path / "model.onnx").read_bytes() == b""
    assert not list(tmp_path.glob(".*"))


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 6), torch.nn.Dropout()

    def forward(self, steps, gate):
        return self.dropout(self.linear(steps)).mean(1) * gate


def test_a_module_is_traced_on_its_example_and_left_as_it_is(tmp_path):
    model, steps, gate = Gated(), torch.randn(5, 20, 4), torch.randn(5, 6)
    regrow.sparsify(model, 0.5)
    for example, names in [((steps[:1], gate[:1]), ["input_0", "input_1"]), ({"steps": steps, "gate": gate}, None)]:
        session = session_of(regrow.export(model, "model.onnx", example=example))  # the second replaces the first
        assert model.training
        assert isinstance(model.linear, regrow.SparseLinear)
        inputs = dict(zip(names or example, (steps[:, :7].contiguous(), gate), strict=True))
        assert_gives(session, inputs, {"output": model.linear(steps[:, :7]).mean(1) * gate})
    with pytest.raises(regrow.InputError, match=r"fails on .* example .*gate"):
        regrow.export(model, "model.onnx", example=steps)

    (file := tmp_path / "model.onnx").write_bytes(theirs := file.read_bytes().replace(b"regrow", b"theirs"))
    with pytest.raises(regrow.InputError, match="not a file that regrow wrote"):
        regrow.export(model, file, example=(steps, gate))
    assert file.read_bytes() == theirs


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(regrow.InputError, match=r"pip install 'regrow\[onnx\]'"):
        regrow.export("run", "model.onnx")
