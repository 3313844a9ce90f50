"""A run in its folder: stopping, resuming, going on from another, and what it says and refuses."""

import errno
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset
from training_cases import PLAIN_TAGGING, QUIET, TAGGING, files_of, line, lines_of, train, untimed, weights_of

import regrow
from regrow.runs import durable
from regrow.runs.checkpoint import read_checkpoint
from regrow.runs.folder import RunFolder

SPEAKING = {"log.level": "info", "log.progress": True}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(TAGGING, tmp_path_factory.mktemp("unbroken"))


def assert_ends_like(result, unbroken):
    assert result["finished"]
    assert [result[key] for key in ("weights_sha256", "train", "val", "flops")] == [
        unbroken[key] for key in ("weights_sha256", "train", "val", "flops")
    ]
    assert untimed(result["out"]) == untimed(unbroken["out"])


def test_a_finished_folder_holds_the_config_metrics_checkpoint_and_result(unbroken):
    run = unbroken["out"]
    with open(f"{run}/result.json") as file:  # noqa: PTH123
        assert json.load(file) | {"out": run, "finished": True} == unbroken
    assert (unbroken["step"], unbroken["val"]["count"]) == (9, 7)
    assert [line["step"] for line in lines_of(run)] == list(range(1, 10))
    assert [line["step"] for line in lines_of(run, "val")] == [4, 8, 9]
    assert "first.up.values" in load_file(f"{run}/checkpoints/step-00000009/model.safetensors")


def test_stopping_at_every_step_changes_nothing(tmp_path, unbroken):
    for step in range(9):
        stopped = train(TAGGING, tmp_path, stop_at=step)
        assert (stopped["step"], stopped["finished"], read_checkpoint(tmp_path).step) == (step, False, step)
        assert not (tmp_path / "result.json").exists()
    assert_ends_like(train(TAGGING, tmp_path), unbroken)


def test_a_stop_that_is_behind_the_run_or_past_its_end_does_no_harm(tmp_path, unbroken):
    train(TAGGING, tmp_path, stop_at=4)
    assert train(TAGGING, tmp_path, stop_at=2)["step"] == 4
    assert_ends_like(train(TAGGING, tmp_path, stop_at=100), unbroken)


def test_a_run_that_died_after_its_last_checkpoint_only_writes_its_result(tmp_path, unbroken):
    train(TAGGING, tmp_path)
    (tmp_path / "result.json").unlink()
    assert_ends_like(train(TAGGING, tmp_path), unbroken)


@pytest.mark.parametrize("harm", ["truncated", "flipped", "half saved"])
def test_a_damaged_checkpoint_is_passed_over_and_its_steps_are_done_again(tmp_path, unbroken, harm, capsys):
    train(TAGGING, tmp_path, {"checkpoint.every": 3, "checkpoint.keep": 2}, stop_at=7)
    newest = tmp_path / "checkpoints/step-00000007"
    content = (newest / "optimizer.safetensors").read_bytes()
    if harm == "half saved":
        (newest / "state.json").unlink()
    else:
        (newest / "optimizer.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]) * (harm == "flipped"))
    assert_ends_like(train(TAGGING, tmp_path, SPEAKING | {"checkpoint.keep": 1}), unbroken)
    said = capsys.readouterr().err
    assert "step-00000007" in said
    assert "Resuming at step 6" in said


def test_with_every_checkpoint_damaged_the_run_stops_and_everything_stays(tmp_path):
    train(TAGGING, tmp_path, {"checkpoint.every": 1}, stop_at=2)
    for file in tmp_path.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    before = files_of(tmp_path)
    with pytest.raises(regrow.InputError, match=r"every checkpoint in .* is damaged"):
        train(TAGGING, tmp_path)
    assert files_of(tmp_path) == before


def test_the_time_between_regrowths_is_a_length_like_any_other(tmp_path):
    train(TAGGING, tmp_path / "epochs", {"sparsity.every": "1 epoch"})
    train(TAGGING, tmp_path / "shares", {"sparsity.every": "20%", "sparsity.delay": "1 epoch"})
    train(TAGGING, tmp_path / "steps", {"sparsity.every": 2, "sparsity.delay": 3})
    assert [line["step"] for line in lines_of(tmp_path / "epochs", "regrowth")] == [3, 6]
    assert untimed(tmp_path / "shares") == untimed(tmp_path / "steps")


def test_a_full_disk_ends_the_run_and_leaves_the_last_whole_checkpoint(tmp_path, unbroken, monkeypatch):
    settings = {"checkpoint.every": 2, "checkpoint.keep": 1}
    train(TAGGING, tmp_path, settings, stop_at=2)
    sync = durable.sync

    def fail_on_tensors(path):
        if path.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    with monkeypatch.context() as patch:
        patch.setattr(durable, "sync", fail_on_tensors)
        with pytest.raises(regrow.RunError, match="No space left"):
            train(TAGGING, tmp_path, settings)
    assert read_checkpoint(tmp_path).step == 2
    assert_ends_like(train(TAGGING, tmp_path, settings), unbroken)


def test_checkpoints_follow_epochs_or_the_clock_and_only_the_newest_stay(tmp_path):
    def saved(name, **section):
        train(TAGGING, tmp_path / name, {"checkpoint": section, "eval.every": None})
        return [int(path.name[5:]) for path in sorted((tmp_path / name / "checkpoints").iterdir())]

    assert saved("epochs", every="1 epoch", keep=None) == [3, 6, 9]
    assert saved("clock", every="0.000001 s", keep=2) == [8, 9]
    assert saved("end", every="1 h") == [9]


def test_the_same_call_on_a_finished_run_gives_its_result_and_changes_nothing(unbroken):
    before = files_of(unbroken["out"])
    assert train(TAGGING, unbroken["out"], {"log.every": 5}) == unbroken
    assert files_of(unbroken["out"]) == before


@pytest.mark.parametrize("stop_at", [1, None])
def test_a_folder_is_refused_to_another_recipe_or_other_data(tmp_path, stop_at):
    settings = {"train.steps": 2, "optimizer.lr": 0.001}
    train(line(16), tmp_path, settings, stop_at=stop_at)
    before = files_of(tmp_path)
    with pytest.raises(regrow.InputError, match=r"another recipe.*\n.*seed: .* against 1"):
        train(line(16), tmp_path, settings | {"seed": 1})
    with pytest.raises(regrow.InputError, match="other training data"):
        train(line(17), tmp_path, settings)
    assert files_of(tmp_path) == before


def test_a_folder_in_use_or_of_other_files_is_refused(tmp_path):
    with RunFolder(tmp_path / "live"), pytest.raises(regrow.InputError, match="live"):
        train(line(), tmp_path / "live")
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(regrow.InputError, match=r"thesis\.tex"):
        train(line(), tmp_path)


def test_a_refused_start_does_not_claim_the_folder(tmp_path):
    with pytest.raises(regrow.InputError, match="matches nothing"):
        train(line(), tmp_path, {"optimizer.freeze": "nobody"})
    assert train(line(), tmp_path)["finished"]


def test_the_default_folder_follows_the_recipe_and_not_the_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = regrow.train(PLAIN_TAGGING, QUIET, stop_at=1)
    assert first["out"].startswith("runs/tagging-")
    assert regrow.train(PLAIN_TAGGING, QUIET | {"layout.recompute": True})["out"] == first["out"]
    assert regrow.train(PLAIN_TAGGING, QUIET | {"seed": 1}, stop_at=1)["out"] != first["out"]


def test_a_random_seed_is_drawn_once_and_recorded(tmp_path):
    train(TAGGING, tmp_path / "a", {"seed": "random"}, stop_at=3)
    resumed = train(TAGGING, tmp_path / "a", {"seed": "random"})
    seed = yaml.safe_load((tmp_path / "a/config.yaml").read_text())["seed"]
    assert_ends_like(resumed, train(TAGGING, tmp_path / "b", {"seed": seed}))
    train(TAGGING, tmp_path / "c", {"seed": "random"}, stop_at=0)
    assert read_checkpoint(tmp_path / "c").config["seed"] != seed


def test_a_resume_keeps_the_recorded_threads_unless_told_otherwise(tmp_path, capsys):
    train(TAGGING, tmp_path, {"compute.threads": 3}, stop_at=1)
    train(TAGGING, tmp_path, {"compute.threads": None}, stop_at=2)
    assert read_checkpoint(tmp_path).config["compute"]["threads"] == 3
    assert "bits will differ" not in capsys.readouterr().err
    train(TAGGING, tmp_path, {"compute.threads": 1}, stop_at=3)
    assert "bits will differ" in capsys.readouterr().err


def test_a_run_that_saved_nothing_does_not_hand_on_its_compute(tmp_path):
    def failing(_):
        return regrow.Task(nn.Linear(1, 1), [(torch.ones(1), torch.ones(1))], loss=lambda x, y: (x / 0).mean())

    for given, exact in (({"compute.exact": False}, False), ({}, True)):
        with pytest.raises(regrow.RunError):
            train(failing, tmp_path, given)
        assert RunFolder(tmp_path).stored_config()["compute"]["exact"] is exact


def test_a_run_may_move_to_another_folder_and_its_config_is_its_recipe(tmp_path, unbroken):
    train(TAGGING, tmp_path / "here", stop_at=4)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert_ends_like(regrow.train(tmp_path / "there/config.yaml", {"out": tmp_path / "there"}), unbroken)


def test_a_longer_run_from_a_checkpoint_goes_on_with_its_step_and_optimiser_state(tmp_path):
    recipe = PLAIN_TAGGING | {"sparsity": None, "log": {"every": 1}}
    short, long = train(recipe, tmp_path / "short", {"train.steps": 2}), train(recipe, tmp_path / "long")
    train(recipe, tmp_path / "on", from_checkpoint=short["out"], stop_at=4)
    with pytest.raises(regrow.InputError, match="did not start from"):
        train(recipe, tmp_path / "on", from_checkpoint=long["out"])
    shutil.rmtree(short["out"])
    on = train(recipe, tmp_path / "on", from_checkpoint=short["out"])
    assert on["weights_sha256"] == long["weights_sha256"]
    assert on["from"] == {"step": 2, "weights_sha256": short["weights_sha256"]}
    assert [line["step"] for line in lines_of(on["out"])] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"is at step 9.*raise train\.steps"),
        ({"train.epochs": 4, "sparsity.density": 0.5}, r"does not fit: its first\.up\.values has shape"),
        ({"train.epochs": 4, "sparsity": None}, r"does not fit: it has no first\.up\.weight"),
    ],
)
def test_a_checkpoint_that_the_recipe_cannot_go_on_from_is_refused(tmp_path, unbroken, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        train(TAGGING, tmp_path, settings, from_checkpoint=unbroken["out"])


def test_a_tied_weight_is_still_tied_after_a_resume(tmp_path):
    train(TAGGING, tmp_path, stop_at=1)
    train(TAGGING, tmp_path, stop_at=3)
    weights = weights_of(tmp_path)
    assert weights["head.weight"].equal(weights["embed.weight"])


def test_patterns_are_kept_from_the_start_and_after_each_regrowth(tmp_path):
    train(TAGGING, tmp_path, {"log.patterns": True})
    saved = {int(path.stem[5:]): load_file(path)["first.up"] for path in sorted((tmp_path / "patterns").iterdir())}
    assert list(saved) == [0, 2, 4, 6, 8]
    assert saved[8].equal(read_checkpoint(tmp_path).model["first.up.positions"])
    regrowth = lines_of(tmp_path, "regrowth")[0]["regrowth"]
    assert regrowth["factor"] == pytest.approx(0.8830222216)  # (1 + cos(2 pi / 9)) / 2
    assert regrowth["moved"] == len(set(saved[2].tolist()) - set(saved[0].tolist())) / 116 == 31 / 116


def test_a_rule_of_ones_own_is_named_in_the_recipe(tmp_path):
    (tmp_path / "rule.py").write_text(
        "import regrow, torch\n"
        "first = regrow.Rule(drop=lambda a: -torch.arange(len(a.weights)), grow=lambda t: t.gradient[..., 0, 0] * 0)\n"
        "other = 3\n"
    )
    train(TAGGING, tmp_path / "run", {"sparsity.method": f"{tmp_path}/rule.py:first"}, stop_at=2)
    assert read_checkpoint(tmp_path / "run").model["first.up.positions"][:31].tolist() == list(range(31))
    with pytest.raises(regrow.InputError, match=r"give a regrow\.Rule"):
        train(TAGGING, tmp_path / "other", {"sparsity.method": f"{tmp_path}/rule.py:other"})


@pytest.mark.parametrize(
    ("sparsity", "zeros"),
    [(None, 900), ({"init": "nonzero"}, 900), ({"density": 0.5}, 900), ({"density": 0.05}, 950), ({"density": 1}, 0)],
)
def test_a_pruned_model_keeps_its_zeros_unless_a_dense_one_is_asked_for(tmp_path, sparsity, zeros):
    def make(config):
        layer = prune.remove(prune.l1_unstructured(nn.Linear(50, 20), "weight", 0.9), "weight")
        return regrow.Task(layer, TensorDataset(torch.randn(8, 50), torch.randn(8, 20)), loss=F.mse_loss)

    for stop_at in (1, None):
        train(make, tmp_path, {"sparsity": sparsity, "train.steps": 2}, stop_at=stop_at)
    assert (weights_of(tmp_path)["weight"] == 0).sum() == zeros


def test_inputs_that_start_at_zero_learn_beside_a_pruned_layer_and_the_run_names_that_layer(tmp_path, capsys, caplog):
    def make(config):
        model = nn.Sequential(nn.Linear(50, 20), nn.Linear(20, 20))
        model[0].weight.data[:, 25:] = 0
        prune.remove(prune.l1_unstructured(model[1], "weight", 0.5), "weight")
        return regrow.Task(model, TensorDataset(torch.randn(8, 50), torch.randn(8, 20)), loss=F.mse_loss)

    train(make, tmp_path, {"train.steps": 2})
    assert [int((weights_of(tmp_path)[f"{layer}.weight"] == 0).sum()) for layer in (0, 1)] == [0, 200]
    assert "keep their zeros: 1. To let them fill in" in capsys.readouterr().err + caplog.text


def test_a_sparse_run_stores_a_fraction_of_a_dense_one(tmp_path):
    def make(_):
        return regrow.Task(nn.Linear(256, 256), TensorDataset(*torch.ones(2, 2, 256)), loss=F.mse_loss)

    def size(name, sparsity):
        train(make, tmp_path / name, {"optimizer.name": "adamw", "sparsity": sparsity})
        return sum(path.stat().st_size for path in (tmp_path / name).rglob("*.safetensors"))

    # A weight and two moments each, and for a sparse one its position: 0.1 x 16 / 12, and the biases.
    assert size("sparse", {"density": 0.1}) / size("dense", None) == pytest.approx(0.137, abs=0.002)


def test_a_run_says_what_it_trains_and_how_far_it_is_on_stderr(tmp_path, capsys):
    train(TAGGING, tmp_path, SPEAKING)
    out, said = capsys.readouterr()
    assert not out
    assert any(
        row.split() == ["first.up", "SparseLinear", "24", "x", "16", "0.302", "140"] for row in said.splitlines()
    )
    for words in ("25 samples for 9 steps", "1 replica x 1 stage", "Sparse kernels: ", "step 9/9  loss ", "samples/s"):
        assert words in said


def test_a_quiet_run_says_nothing(tmp_path, capsys):
    train(line(), tmp_path, {"log.level": "error", "log.progress": True})
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"schedule.duration": 3}, "reaches its floor at step 5, but regrowth moves weights until step 8"),
        ({"batch.micro": 11, "layout.placement": [0, 0]}, "lower batch.micro to 5"),
        ({"sparsity.exclude": ["*"]}, "no layer of the model is sparse"),
    ],
)
def test_unwise_settings_get_a_warning(tmp_path, capsys, settings, warning):
    train(TAGGING, tmp_path / "wise", stop_at=0)
    assert warning[:12] not in capsys.readouterr().err
    train(TAGGING, tmp_path / "unwise", settings, stop_at=0)
    assert warning in capsys.readouterr().err


def test_the_slow_back_end_gets_a_warning(tmp_path, capsys):
    def make(_):
        return regrow.Task(nn.Linear(4, 4).double(), TensorDataset(*torch.ones(2, 2, 4).double()), loss=F.mse_loss)

    train(make, tmp_path, {"sparsity.density": 0.5})
    assert "slow reference back end" in capsys.readouterr().err


def test_eval_scores_each_checkpoint_as_the_run_did_and_imports_nothing_untrusted(tmp_path):
    train(TAGGING, tmp_path, {"checkpoint.every": 4})
    with pytest.raises(regrow.InputError, match="--trust-code"):
        regrow.evaluate(tmp_path)
    results = regrow.evaluate(tmp_path, QUIET, trust_code=True)["results"]
    assert [(found["step"], found["val"]) for found in results] == [
        (x["step"], x["val"]) for x in lines_of(tmp_path, "val")
    ]
    assert results[0]["checkpoint"] == str(tmp_path / "checkpoints/step-00000004")
