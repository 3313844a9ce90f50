"""How bases, a recipe and overrides combine."""

from functools import partial
from pathlib import Path

import pytest
import yaml

from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.tasks.recipes import resolve, stored_config, summaries


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def over(base, overrides):
    return resolve({"base": "digits-rigl", **base}, overrides).config


def test_later_layers_win_key_by_key():
    write("a.yaml", "task: image\ndata: {name: digits}\nseed: 1\nbatch: {size: 10, micro: 2, drop_last: true}")
    write("b.yaml", "base: a.yaml\nbatch: {size: 20, micro: 4}")
    recipe = resolve("b.yaml", {"batch.micro": 5})
    assert (recipe.name, recipe.config.seed) == ("b", 1)
    assert recipe.config.batch.model_dump() == {"size": 20, "micro": 5, "drop_last": True}


def test_what_is_left_out_is_off_and_known_not_to_be_given():
    config = resolve({"task": "image", "data.name": "digits"}, {"compute.exact": True}).config
    assert (config.sparsity, config.optimizer.momentum, config.schedule.name) == (None, 0, "constant")
    assert config.compute.model_fields_set == {"exact"}


def test_epochs_and_steps_replace_each_other():
    assert over({}, {"train.steps": 7}).train.model_dump(exclude_none=True) == {"steps": 7}
    assert over({"train": {"steps": 7}}, {"train.epochs": 2}).train.model_dump(exclude_none=True) == {"epochs": 2}
    with pytest.raises(InputError, match="not both"):
        over({}, {"train.steps": 7, "train.epochs": 2})


def test_an_inherited_split_stays_only_while_it_agrees_with_the_stages():
    base = {"layout": {"split": [1, 2], "replicas": 2}}
    assert over(base, {"layout.stages": 2}).layout.split == (1, 2)
    layout = over(base, {"layout.stages": 1}).layout
    assert (layout.stage_count, layout.split, layout.replicas) == (1, (), 2)
    assert over({"layout": {"stages": 2}}, {"layout.split": [1, 1, 1]}).layout.stage_count == 3


def test_a_new_optimiser_or_schedule_forgets_the_inherited_keys_that_it_does_not_take():
    base = {"optimizer": {"momentum": 0.5, "lr": 0.25}, "schedule": {"name": "step", "milestones": [5], "warmup": 3}}
    config = over(base, {"optimizer.name": "adamw", "schedule.name": "cosine"})
    assert (config.optimizer.momentum, config.optimizer.lr) == (0, 0.25)
    assert (config.schedule.milestones, config.schedule.warmup) == ((), 3)
    assert over(base, {"optimizer.name": "rmsprop"}).optimizer.momentum == 0.5
    with pytest.raises(InputError, match="adamw does not use momentum"):
        over(base, {"optimizer.momentum": 0.8, "optimizer.name": "adamw"})


def test_null_turns_sparsity_off_and_any_other_section_back_to_its_defaults():
    config = over({}, {"sparsity": None, "schedule": None})
    assert (config.sparsity, config.schedule.name) == (None, "constant")
    assert over({"sparsity": None}, {"sparsity.density": 0.5}).sparsity.until == 1


def test_a_table_is_replaced_whole_but_a_dotted_key_sets_one_entry():
    base = {"sparsity": {"layers": {"a": 0.5}}, "optimizer": {"groups": {"x.0": {"weight_decay": 0}}}}
    assert over(base, {"sparsity.layers": {"b": 0.2}}).sparsity.layers == {"b": 0.2}
    config = over(base, {"sparsity.layers.b-1.*.up": 0.2, "optimizer.groups.x.0.lr-scale": 2})
    assert config.sparsity.layers == {"a": 0.5, "b-1.*.up": 0.2}
    assert config.optimizer.groups["x.0"].model_dump() == {"lr_scale": 2, "weight_decay": 0}


def test_args_merge_by_key_and_leave_the_callers_mapping_alone():
    recipe = {"task": "a:b", "model": {"args": {"width": 1, "deep": {"x": 1}}}}
    config = resolve(recipe, {"model.args": {"my-key": 2}, "model.args.deep.y": 3}).config
    assert config.model.args == {"width": 1, "deep": {"x": 1, "y": 3}, "my-key": 2}
    assert recipe["model"]["args"] == {"width": 1, "deep": {"x": 1}}
    assert resolve(recipe, {"model.args": {}}).config.model.args == {}


def test_your_own_task_takes_its_keys_under_args_only():
    with pytest.raises(InputError, match=r"model\.width is not a setting; keys of your own go under model\.args"):
        resolve({"task": "a:b", "model": {"width": 1}})
    with pytest.raises(InputError, match=r"model\.args\.f is .*; give text, a finite number"):
        resolve({"task": "a:b", "model": {"args": {"f": print}}})


def test_another_task_keeps_a_bases_training_settings_but_not_its_model_or_data():
    config = over({"task": "mine:make"}, {})
    assert (config.model.model_dump(exclude_none=True), config.optimizer.momentum) == ({"args": {}}, 0.9)


def test_a_bases_run_folder_is_not_inherited():
    write("a.yaml", "base: digits-rigl\nout: runs/a")
    assert resolve("a.yaml").config.out == Path("runs/a")
    assert resolve({"base": "a.yaml"}).config.out is None


def test_files_are_looked_for_beside_the_recipe_that_names_them_then_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    task, rule = write("deep/common/task.py"), write("rule.py")
    near, _, far = write("deep/both.txt"), write("both.txt"), write("only.txt")
    write("deep/common/base.yaml", "task: task.py:make\nsparsity: {method: rule.py:mine}")
    write("deep/run.yaml", "base: common/base.yaml\ndata: {path: [both.txt, only.txt, ~/text]}")
    config = resolve("deep/run.yaml", {"data.val_path": "both.txt"}).config
    assert (config.task, config.sparsity.method) == (f"{task}:make", f"{rule}:mine")
    assert config.data.path == (near, far, tmp_path / "home/text")
    assert config.data.val_path == (tmp_path / "both.txt",)


def test_two_dots_lead_where_the_file_system_says_from_a_linked_folder():
    text = write("project/text")
    write("project/recipes/run.yaml", "task: a:b\ndata: {path: ../text}")
    Path("link").symlink_to("project/recipes")
    assert resolve("link/run.yaml").config.data.path == (text,)


def test_a_bad_value_is_blamed_on_the_layer_that_gave_it():
    write("a.yaml", "base: digits-rigl\nbatch:\n  size: 0")
    write("b.yaml", "base: a.yaml\nbatch: {micro: 2}")
    with pytest.raises(InputError, match=r"^a\.yaml:3: batch\.size is 0"):
        resolve("b.yaml")
    assert resolve("b.yaml", {"batch.size": 4}).config.batch.size == 4


def test_bases_in_a_circle_are_refused():
    write("a.yaml", "base: b.yaml")
    write("b.yaml", "seed: 1\nbase: ./a.yaml")
    with pytest.raises(InputError, match=r"b\.yaml:2: the bases go in a circle, a\.yaml -> b\.yaml -> a\.yaml"):
        resolve("a.yaml")


def test_a_recipe_that_is_not_there_gets_a_suggestion():
    write("conf/mine.yaml", "base: digits_rigl")
    write("run/config.yaml")
    with pytest.raises(InputError, match=r"did you mean 'conf/mine\.yaml'"):
        resolve("conf/mine")
    with pytest.raises(InputError, match=r"conf/mine\.yaml:1: base digits_rigl .* did you mean 'digits-rigl'"):
        resolve("conf/mine.yaml")
    with pytest.raises(InputError, match=r"is a run; give its recipe, run/config\.yaml"):
        resolve("run")


@pytest.mark.parametrize("name", summaries())
def test_a_built_in_recipe_has_a_summary_and_a_micro_batch(name):
    assert summaries()[name][0].isupper()
    assert resolve(name).config.batch.micro


def test_a_stored_config_means_the_same_as_a_recipe_and_from_a_checkpoint():
    overrides = {
        "schedule": {"name": "table", "table": {0: 1e-10, "0.5 epochs": 1e-9}, "warmup": "10%"},
        "precision": {"mode": 16.16, "loss_scale": {0: 16, 100: 32}},
        "sparsity": {"layers": {"0": 0.5}, "exclude": ["1e3"]},
        "layout": {"split": ["1"], "memory": "1 GiB", "recompute": ["0"]},
        "out": "1e3",
    }
    config = over({}, overrides)
    write("config.yaml", yaml.safe_dump(config.plain()))
    for again in resolve("config.yaml").config, stored_config(config.plain(), trust_code=False), resolve(config).config:
        assert again.plain() == config.plain()
    assert resolve("config.yaml", {"optimizer.name": "adam", "train.steps": 3}).config.train.epochs is None


def test_a_plain_config_is_checked_by_its_tasks_schema():
    assert resolve(Config(task="image", data={"name": "digits"}, model={"hidden": 5})).config.model.hidden == (5,)
    with pytest.raises(InputError, match=r"did you mean model\.hidden"):
        resolve(Config(task="image", data={"name": "digits"}, model={"hiden": 5}))


def make(config, width=1): ...


@pytest.mark.parametrize("function", [make, partial(make, width=2)])
def test_a_task_may_be_a_function(function):
    recipe = resolve({"task": function})
    assert (recipe.objects[f"{__name__}:make"], recipe.config.task, recipe.name) == (
        function,
        f"{__name__}:make",
        "make",
    )


@pytest.mark.parametrize("code", [{"task": "theirs.py:make"}, {"sparsity.method": "their.module:rule"}])
def test_a_checkpoint_that_names_code_needs_trust(code):
    plain = over({}, code).plain()
    with pytest.raises(InputError, match="--trust-code"):
        stored_config(plain, trust_code=False)
    assert stored_config(plain, {"layout.replicas": 2}, trust_code=True).layout.replicas == 2


def test_a_checkpoint_cannot_pull_in_a_file_as_its_base():
    write("a.yaml", "task: theirs.py:make")
    with pytest.raises(InputError, match="names no task"):
        stored_config({"base": "a.yaml"}, trust_code=False)
