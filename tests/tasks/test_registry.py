import ast
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

import regrow
from regrow.base.errors import InputError
from regrow.tasks.custom.task import make
from regrow.tasks.importing import import_named
from regrow.tasks.recipes import resolve
from regrow.tasks.registry import BUILT_IN_TASKS, schema_for, spec_of

OWN_TASK = """
from __future__ import annotations
from dataclasses import dataclass

@dataclass
class Squares:
    size: int
    def __getitem__(self, index): return index**2

def make(config):
    import regrow, torch
    from neighbour_of_the_task import OUTPUTS
    return regrow.Task(torch.nn.Linear(config.model.args["width"], OUTPUTS), Squares(5))

def forgetful(config): pass
"""


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_the_task.py").write_text("OUTPUTS = 7")
    path = tmp_path / "my task.py"
    path.write_text(OWN_TASK)
    return path


def test_your_own_file_gets_its_args_and_imports_its_neighbours(own_file):
    task = make(resolve({"task": f"{own_file}:make", "model.args.width": 3}).config, {})
    assert task.model.weight.shape == (7, 3)


def test_its_classes_reach_a_process_that_never_saw_the_file(own_file):
    pickled = cloudpickle.dumps(import_named(f"{own_file}:Squares")(5))
    own_file.unlink()
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[4])"
    assert subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True).stdout == b"16\n"


def test_a_file_is_run_once_until_it_is_edited(own_file):
    first = import_named(f"{own_file}:Squares")
    assert import_named(f"{own_file}:Squares") is first
    own_file.write_text("Squares = 3")
    assert import_named(f"{own_file}:Squares") == 3


def test_a_module_is_found_in_the_working_folder(own_file, monkeypatch):
    monkeypatch.chdir(own_file.parent)
    (own_file.parent / "module_in_the_working_folder.py").write_text("class Outer: inner = 4")
    assert import_named("module_in_the_working_folder:Outer.inner") == 4


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("{}:mak", "has no 'mak'; did you mean 'make'"),
        ("{}:forgetful", "returned a NoneType; give a function that takes the config and returns a regrow.Task"),
        ("{}:", "names no code"),
        ("{}.old.py:make", "cannot read"),
        ("math:pi", "is a float"),
        ("no_such_package.module:make", "there is no module"),
    ],
)
def test_a_name_that_leads_to_no_task_is_explained(own_file, task, message):
    with pytest.raises(InputError, match=message):
        make(resolve({"task": task.format(own_file)}).config, {})


def test_an_error_in_your_own_code_is_raised_as_it_is_every_time(own_file):
    own_file.write_text("import a_package_that_is_missing")
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
            import_named(f"{own_file}:make")


def test_a_tasks_spec_has_the_schema_that_is_read_without_pytorch():
    tasks = [*BUILT_IN_TASKS, "my_file.py:make"]
    assert [spec_of(task).schema for task in tasks] == list(map(schema_for, tasks))
    script = f"import sys, regrow.tasks.registry as r; list(map(r.schema_for, {tasks})); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout == b"False\n"


def test_no_job_names_a_task():
    home = Path(regrow.__file__).parent
    files = [file for folder in ("cli", "jobs", "serving", "training") for file in (home / folder).rglob("*.py")]
    comparisons = [
        (file.name, ast.unparse(node))
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Compare | ast.Dict | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in BUILT_IN_TASKS for part in ast.walk(node))
    ]
    assert not comparisons
