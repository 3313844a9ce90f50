import json
import math
import sys
from functools import partial

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from language_cases import everything
from pretrain_cases import tiny_recipe, tiny_task
from training_cases import on_processes
from transformers import AutoTokenizer, BertForPreTraining, DistilBertConfig, DistilBertModel

import regrow
from regrow.runs.checkpoint import read_checkpoint

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other processes cannot import a test file

NO_DROPOUT = {"model.hidden_dropout_prob": 0, "model.attention_probs_dropout_prob": 0}
SPARSE = {"sparsity.density": 0.3, "sparsity.every": 2}


@pytest.fixture
def train(corpus, tmp_path):
    def train(name="run", overrides=None, **arguments):
        return regrow.train(tiny_recipe(corpus), {"out": str(tmp_path / name), **(overrides or {})}, **arguments)

    return train


def exported(run):
    return BertForPreTraining.from_pretrained(regrow.export(run, run.with_suffix(".hf"), format="hf"))


def in_transformers(model, inputs, targets):
    """The model's own output on unpacked rows, and its labels."""
    labels = torch.full_like(inputs["input_ids"], -100)
    labels.view(-1)[inputs["masked"]] = targets.tokens
    given = {name: inputs[name] for name in ("input_ids", "token_type_ids", "attention_mask")}
    return model(**given, labels=labels, next_sentence_label=targets.unrelated), labels


def through_blocks(task, inputs):
    first, *others = task.blocks.values()
    value = first(**inputs)
    for block in others:
        value = block(value)
    return value


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("pack", [False, True])
def test_loss_and_gradients_equal_transformers_on_the_unpacked_batch(corpus, pack, tied):
    task = tiny_task(corpus, NO_DROPOUT | {"data.pack": pack, "model.tie_word_embeddings": tied})
    model = task.model.double()
    torch.nn.init.normal_(model.cls.predictions.decoder.bias)
    (inputs, targets), plain = everything(task.train), everything(tiny_task(corpus).train)
    assert (len(inputs["input_ids"]) < len(targets.unrelated)) == pack

    ours = sum(task.loss(through_blocks(task, inputs), targets).values())
    theirs = in_transformers(model, *plain)[0].loss
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)
    gradients = [torch.autograd.grad(loss, [*model.parameters()], allow_unused=True) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)


def test_a_step_of_sgd_on_packed_micro_batches_equals_transformers_on_the_whole_batch(train, corpus, tmp_path):
    sgd = {"optimizer.name": "sgd", "optimizer.lr": 1, "optimizer.weight_decay": 0, "optimizer.clip_norm": None}
    train(overrides=NO_DROPOUT | sgd | {"data.shuffle": False, "train.steps": 1, "data.pack": True})
    task = tiny_task(corpus, NO_DROPOUT)
    in_transformers(task.model, *task.train.fetch(torch.arange(14), 0))[0].loss.backward()
    after = read_checkpoint(tmp_path / "run").model
    for name, weight in task.model.named_parameters():
        torch.testing.assert_close(after[name], weight.detach() - weight.grad)


def test_only_masked_positions_meet_the_vocabulary_and_only_in_chunks(corpus):
    task = tiny_task(corpus, {"model.vocab_chunks": 4})
    inputs, targets = everything(task.train)
    with torch.profiler.profile(record_shapes=True) as profile:
        sum(task.loss(through_blocks(task, inputs), targets).values()).backward()
    products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    rows = [left[0] for left, right, *_ in products if right == [16, 900]]
    assert (len(rows), sum(rows)) == (4, len(targets.tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "layout"),
    [
        pytest.param(2, {"replicas": 2, "workers": 1}, id="2x1"),
        pytest.param(2, {"stages": 2}, id="1x2"),
        pytest.param(4, {"replicas": 2, "stages": 2, "shard_optimizer": True, "recompute": True}, id="2x2"),
    ],
)
def test_every_layout_ends_on_the_same_bits_with_the_embedding_still_tied(train, tmp_path, processes, layout):
    settings = SPARSE | {"data.pack": True}
    alone = train("alone", settings)
    calls = {"run": partial(train, "spread", settings | {f"layout.{k}": v for k, v in layout.items()})}
    spread = on_processes(processes, calls, preload=[BertForPreTraining.__module__])["run"]
    assert (spread["weights_sha256"], spread["val"]) == (alone["weights_sha256"], alone["val"])
    weights = read_checkpoint(tmp_path / "spread").model
    assert weights["cls.predictions.decoder.weight"].equal(weights["bert.embeddings.word_embeddings.weight"])


def test_both_losses_and_accuracies_are_reported_apart_and_agree_with_the_export(train, corpus, tmp_path):
    settings = {"data.val_path": str(corpus / "text.txt")}
    val = train(overrides=settings | SPARSE | {"train.steps": 12, "log.every": 12})["val"]
    inputs, targets = everything(tiny_task(corpus, settings).val)
    output, labels = in_transformers(exported(tmp_path / "run"), inputs, targets)
    expected = {
        "loss": output.loss,
        "mlm_loss": F.cross_entropy(output.prediction_logits.mT, labels),
        "nsp_loss": F.cross_entropy(output.seq_relationship_logits, targets.unrelated),
        "mlm_accuracy": (output.prediction_logits.argmax(-1) == labels).sum() / len(targets.tokens),
        "nsp_accuracy": (output.seq_relationship_logits.argmax(-1) == targets.unrelated).float().mean(),
    }
    assert expected["mlm_accuracy"] > 0
    assert val == pytest.approx({"count": len(labels)} | {k: v.item() for k, v in expected.items()}, rel=1e-5)
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert set(next(line["train"] for line in lines if "train" in line)) >= set(expected)


def test_a_sample_shows_the_predicted_tokens_beside_the_true_ones(corpus):
    task = tiny_task(corpus, NO_DROPOUT)
    inputs, targets = task.train.fetch(torch.tensor([0, 1]), 0)
    output, labels = in_transformers(task.model, inputs, targets)
    vocabulary = (corpus / "vocab.txt").read_text().split()
    rows = {
        "prediction": (output.prediction_logits.argmax(-1), output.seq_relationship_logits[0].argmax()),
        "target": (labels, targets.unrelated[0]),
    }
    assert task.decode(through_blocks(task, inputs), targets) == {
        name: " ".join([*(vocabulary[token] for token in tokens[labels != -100]), ["(next)", "(unrelated)"][label]])
        for name, (tokens, label) in rows.items()
    }


def test_sparsity_applies_to_the_encoders_layers_only(train, tmp_path):
    train(overrides=SPARSE)
    parts = ["self.query", "self.key", "self.value", "output.dense"]
    parts = [*(f"attention.{part}" for part in parts), "intermediate.dense", "output.dense"]
    sparse = {f"bert.encoder.layer.{index}.{part}" for index in (0, 1) for part in parts}
    assert set(read_checkpoint(tmp_path / "run").sparse) == sparse
    assert exported(tmp_path / "run").bert.encoder.layer[1].output.dense.weight.count_nonzero() == math.ceil(0.3 * 512)


def test_a_run_resumes_with_its_own_tokenizer_after_its_text_has_moved(train, corpus):
    unbroken = train("unbroken")
    train("stopped", stop_at=2)
    (corpus / "vocab.txt").unlink()
    moved = {"data.path": str((corpus / "text.txt").rename(corpus / "moved.txt"))}
    assert train("stopped", moved)["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.parametrize("sparsity", [{}, SPARSE])
def test_a_second_phase_at_512_starts_from_the_firsts_weights_and_vocabulary(train, corpus, tmp_path, sparsity):
    trained = {"data.tokenizer": None}
    train("first", trained | sparsity | {"model.vocab_size": 200, "train.steps": 1})
    (corpus / "text.txt").write_text((corpus / "text.txt").read_text() * 8)  # so that some row is full, with any seed
    longer = {"model.pretrained": str(tmp_path / "first"), "data.length": 512, "data.split_documents": False}
    train("second", trained | sparsity | longer | {"train.steps": 1, "optimizer.lr": 1e-5, "optimizer.weight_decay": 0})
    first, second = (dict(exported(tmp_path / name).named_parameters()) for name in ("first", "second"))
    torch.testing.assert_close(second, first, rtol=0, atol=2e-5)
    positions = "bert.embeddings.position_embeddings.weight"
    assert not second[positions][400].equal(first[positions][400])
    first, second = (AutoTokenizer.from_pretrained(tmp_path / f"{name}.hf") for name in ("first", "second"))
    assert second.get_vocab() == first.get_vocab()
    assert len(second) == 200


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-mixed", "bf16"])
def test_16_bit_runs_learn_as_fp32_does(train, mode):
    settings = NO_DROPOUT | {"data.pack": True, "data.holdout": 0.4}
    exact, found = train("fp32", settings), train(mode, settings | {"precision.mode": mode, "precision.loss_scale": 8})
    assert found["val"]["mlm_loss"] == pytest.approx(exact["val"]["mlm_loss"], abs=0.05)


def test_generated_data_needs_no_files_and_no_tokenizer(train):
    generated = {"data.path": None, "data.tokenizer": None, "data.generated": 200, "model.vocab_size": 50}
    val = train(overrides=generated | {"model.initializer_range": 0.001, "optimizer.lr": 0})["val"]
    assert (val["count"], val["loss"]) == (10, pytest.approx(math.log(50) + math.log(2), abs=0.01))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.length": 513}, "data.length is 513, and the model has 512 positions"),
        ({"model.type_vocab_size": 1}, "a pair of texts needs 2"),
        ({"model.vocab_size": 100}, "the tokenizer has 900 tokens, and the model only 100"),
        ({"model.num_attention_heads": 3}, "not a multiple of the number of attention heads"),
        ({"model.hidden_act": "gelo"}, "did you mean 'gelu'"),
        ({"model.pad_token_id": 900}, "pad_token_id|[Pp]adding_idx"),
        ({"data.generated": 10}, "set data.path and data.val_path to null"),
        ({"data.tokenizer": None, "model.vocab_size": 3}, "model.vocab_size"),
    ],
)
def test_settings_that_cannot_work_are_refused(corpus, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        tiny_task(corpus, settings)


def test_another_architecture_is_refused(corpus, tmp_path):
    DistilBertModel(DistilBertConfig(vocab_size=900, dim=8, n_layers=1, n_heads=1)).save_pretrained(tmp_path)
    with pytest.raises(regrow.InputError, match="distilbert model, and this task trains only BERT"):
        regrow.plan(tiny_recipe(corpus) | {"model": {"pretrained": str(tmp_path)}})


def test_the_demo_needs_no_data(tmp_path):
    short = {"train.steps": 2, "data.holdout": 0.001, "compute.threads": 1}
    assert regrow.train("bert-tiny-demo", short | {"out": str(tmp_path)})["finished"]


@pytest.mark.parametrize("size", ["base", "large"])
def test_the_large_recipes_chain_as_they_say(corpus, tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    small = {f"model.{key}": value for key, value in tiny_recipe(corpus)["model"].items()}
    small |= {"batch.size": 2, "compute.threads": 1}
    with pytest.raises(regrow.InputError, match="corpus does not exist"):
        regrow.train(f"bert-{size}-128", small)
    small["data.path"] = str(corpus / "text.txt")
    first = {"data.tokenizer": str(corpus / "vocab.txt"), "out": f"runs/bert-{size}-128"}
    regrow.train(f"bert-{size}-128", small | first, stop_at=1)
    assert regrow.train(f"bert-{size}-512", small, stop_at=1)["step"] == 1


def test_the_teacher_loss_is_the_divergence_at_the_masked_positions(corpus):
    student, teacher = (tiny_task(corpus, NO_DROPOUT | {"seed": seed}) for seed in (0, 1))
    inputs, targets = student.train.fetch(torch.arange(4), 0)
    logs = []
    for task in (student, teacher):
        output, labels = in_transformers(task.model, inputs, targets)
        logs.append((output.prediction_logits[labels != -100] / 2).log_softmax(1))
    found = student.teacher_loss(through_blocks(student, inputs), through_blocks(teacher, inputs), targets, 2)
    torch.testing.assert_close(found, 4 * F.kl_div(*logs, log_target=True, reduction="batchmean"), atol=1e-5, rtol=1e-4)


def test_a_sparse_student_trains_on_its_teacher_alone(train, tmp_path):
    train("teacher")
    start = {"train.start_from": str(tmp_path / "teacher"), "distill.teacher": str(tmp_path / "teacher")}
    before, after = (train(str(steps), SPARSE | start | {"train.steps": steps}) for steps in (0, 2))
    assert math.isfinite(after["val"]["loss"])
    assert after["val"]["loss"] != before["val"]["loss"]
