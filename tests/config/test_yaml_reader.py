"""Recipe files as people write and save them."""

import json
import time
import tracemalloc
from pathlib import Path

import pytest

from regrow.base.errors import InputError
from regrow.tasks.recipes import resolve

START = "task: image\ndata: {name: digits}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return resolve("run.yaml").config

    return load


@pytest.mark.parametrize("written", ["1e-4", "1E-4", "1.0e-4", "0.0001", ".0001", "+1e-04", "'1e-4'", "!!float 1e-4"])
def test_every_spelling_of_a_rate_is_that_rate(load, written):
    assert load(f"{START}optimizer:\n  lr: {written}").optimizer.lr == 0.0001


@pytest.mark.parametrize("written", ["10_000", "10000", "1e4", "010000"])
def test_every_spelling_of_a_count_is_that_count(load, written):
    assert load(f"{START}train: {{steps: {written}}}").train.steps == 10000


@pytest.mark.parametrize(("written", "mode"), [("16.16", "fp16"), ("16.32", "fp16-mixed"), ("32.32", "fp32")])
def test_a_mode_that_looks_like_a_number_is_a_mode(load, written, mode):
    assert load(f"{START}precision: {{mode: {written}}}").precision.mode == mode


def test_names_and_paths_stay_as_typed(load):
    config = load(f"{START}out: 007\nsparsity: {{exclude: [1.10, no, 1e3], layers: {{0.10: 0.5}}}}")
    assert config.out == Path("007")
    assert config.sparsity.exclude == ("1.10", "no", "1e3")
    assert config.sparsity.layers == {"0.10": 0.5}


def test_a_split_counts_blocks_unless_it_is_quoted(load):
    assert load(f"{START}layout: {{split: [1, 2]}}").layout.split == (1, 2)
    assert load(f"{START}layout: {{split: ['1', '2']}}").layout.split == ("1", "2")


def test_free_form_values_get_the_types_that_they_look_like(load):
    config = load(
        "task: a:b\nmodel:\n  args: {eps: 1e-5, n: 1_000, zip: 007, bias: no, s: '3', x: null, deep: {a: [1]}}"
    )
    expected = {"eps": 1e-5, "n": 1000, "zip": "007", "bias": False, "s": "3", "x": None, "deep": {"a": [1]}}
    assert json.dumps(config.model.args) == json.dumps(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(load, encoding, line_end):
    config = load(f"{START}out: café\nseed:\N{NO-BREAK SPACE}3\n".replace("\n", line_end).encode(encoding))
    assert (config.task, config.out, config.seed) == ("image", Path("café"), 3)


def test_a_legacy_encoding_is_harmless_in_a_comment_and_refused_in_a_value(load):
    assert load(f"# café\n{START}seed: 3".encode("cp1252")).seed == 3
    with pytest.raises(InputError, match=r"run\.yaml:3: .*UTF-8"):
        load(f"{START}out: café".encode("cp1252"))


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_is_a_recipe_too(load, indent):
    recipe = {"task": "image", "data": {"name": "digits"}, "optimizer": {"lr": 1e-5}, "out": "\N{SEEDLING}"}
    config = load(json.dumps(recipe, indent=indent))
    assert (config.optimizer.lr, config.out) == (1e-5, Path("\N{SEEDLING}"))


def test_dotted_keys_dashes_anchors_and_empty_headings_work(load):
    config = load(
        f"{START}batch.drop-last: true\nlog: &often {{every: 5}}\ncheckpoint: {{<<: *often, keep: 1}}\noptimizer:\n"
    )
    assert (config.batch.drop_last, config.checkpoint.every, config.checkpoint.keep) == (True, 5, 1)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("optimizer:\n  lr: fast", "run.yaml:4: optimizer.lr is 'fast'; give a number >= 0"),
        ("optimizer:\n  lr: 0,1", "run.yaml:4: optimizer.lr is '0,1'; write a number without commas, such as 0.1"),
        ("optimizer: {lr: 0,1}", "run.yaml:3: the comma before 1 ends the value of lr; write a number without commas"),
        ("optimizer:\n  lr:", "run.yaml:4: optimizer.lr is empty; give a number"),
        ("optimizer: {lr: .inf}", "run.yaml:3: optimizer.lr is '.inf'; give a number"),
        ("optimizer: {lr: 1e999}", "run.yaml:3: optimizer.lr is Infinity; give a number"),
        ("optimizer: {lr: yes}", "run.yaml:3: optimizer.lr is true; this is not a switch"),
        ("optimizer: {lr:0.1}", "run.yaml:3: optimizer.lr:0.1 is not a setting; write `key: value`, with a space"),
        (
            "optimizer: adamw",
            "run.yaml:3: optimizer is 'adamw'; it is a section, so give its keys, such as optimizer.name",
        ),
        ("optimizer: {name: adamww}", "run.yaml:3: optimizer.name is 'adamww'; did you mean 'adamw'?"),
        ("optimiser:\n  lr: 0.1", "run.yaml:3: optimiser is not a setting; did you mean optimizer?"),
        ("optimizer: {learning_rate: 1}", "optimizer.learning_rate is not a setting; did you mean optimizer.lr?"),
        ("epochs: 3", "run.yaml:3: epochs is not a setting; did you mean train.epochs?"),
        ("batch_size: 3", "run.yaml:3: batch_size is not a setting; did you mean batch.size?"),
        ("train: {lr: 3}", "run.yaml:3: train.lr is not a setting; did you mean optimizer.lr?"),
        ("model: {hiden: 3}", "run.yaml:3: model.hiden is not a setting; did you mean model.hidden?"),
        ("model:\n  hidden: 30, 10", "run.yaml:4: model.hidden is '30, 10'; write a list in brackets, as [30, 10]"),
        ("model: {hidden: [3, 0]}", "run.yaml:3: model.hidden is [3, 0]; give a list (each a whole number > 0)"),
        ("seed: 1\nseed: 2", "run.yaml:4: seed is given twice, here and on line 3"),
        ("batch: {size: 1}\nbatch.size: 2", "run.yaml:4: batch.size is given twice, here and at run.yaml:3"),
        ("seed: -1", "run.yaml:3: seed is -1; give a whole number >= 0 or random"),
        ("seed.x: 1", "run.yaml:3: seed is a single setting, and has no key x"),
        ("sparsity:\n  density: 90", "run.yaml:4: sparsity.density is 90; give a fraction, such as 0.1 for 90% sparse"),
        ("sparsity:\n  layers:\n    a.b: 2", "run.yaml:5: sparsity.layers.a.b is 2; give a fraction"),
        ("sparsity: {density: 10%}", "run.yaml:3: sparsity.density is '10%'; give a fraction, such as 0.1 for 10%"),
        ("sparsity: {block: 3}", "run.yaml:3: sparsity.block is 3; give 1, 4, 8, 16, 32, 64, or [4, 1]"),
        ("sparsity: {exclude: [*.bias]}", "put quotes around a pattern that starts with *"),
        ("schedule: {name: table, table: {soon: 1}}", "run.yaml:3: schedule.table.soon is 1; as the key, give steps"),
        ("train: {epochs: 1, steps: 2}", "run.yaml:3: train: give epochs or steps, not both"),
        ("batch:\n\tsize: 3", "run.yaml:4: this is not valid YAML"),
        (
            "seed: !!python/object/apply:os.getpid []",
            "run.yaml:3: the tag python/object/apply:os.getpid is not allowed",
        ),
        ("// a note\nseed: 1\n// another\nout: x", "start a comment with #, not //"),
        ('out: "\\UFFFFFFFF"', "put a value with backslashes in single quotes"),
        ("data.path: ['']", "run.yaml:3: data.path is empty; give a path"),
        ("---\nseed: 1", "keep one recipe in a file"),
        ("seed: &loop [*loop]", "run.yaml: its values are nested more than 32 deep"),
        ("seed:\n" + "- " * 5000, "run.yaml: its values are nested more than 32 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_place_and_its_hint(load, lines, message):
    with pytest.raises(InputError) as caught:
        load(START + lines)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_several_bad_values_get_a_line_each(load):
    with pytest.raises(InputError) as caught:
        load(f"{START}seed: x\nbatch: {{size: 0}}")
    assert [line.split(" is ")[0] for line in str(caught.value).splitlines()] == [
        "run.yaml:3: seed",
        "run.yaml:4: batch.size",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no settings"),
        (b"- a\n- list", "holds no settings"),
        (bytes(range(1, 256)), "not text"),
        (b"#" * 2_000_000, "too large"),
        (b"seed: 1", "names no task"),
        (b"task: imgae", "run.yaml:1: .*did you mean 'image'"),
        (b"task: mine.py", "mine.py:make"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_recipe_is_refused(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merges"])
def test_an_alias_bomb_is_refused_in_little_memory(load, level):
    lines = ["a0: &a0 {x: 1}"] + [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="aliases expand"):
            load("\n".join(lines))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("{a: [" + "a," * 500_000 + "]}", "more than 50,000 values"),
        ("{a: &a " + "x" * 9_000 + ", b: [" + "*a," * 9_000 + "]}", "expand to more than 1,048,576 characters"),
        ("{a: " + "9" * 900_000 + "}", "more than 10,000 characters"),
        ("[" * 1_000_000, "more than 32 deep"),
    ],
    ids=["values", "aliased text", "one value", "levels"],
)
def test_a_recipe_past_a_limit_is_refused_within_seconds(load, args, message):
    began = time.process_time()
    with pytest.raises(InputError, match=message):
        load(f"task: a:b\nmodel.args: {args}")
    assert time.process_time() - began < 8


@pytest.mark.parametrize(
    "nested",
    [lambda n: "model: {args: {a: " + "[" * n + "1" + "]" * n + "}}", lambda n: "model.args.a" + ".a" * n + ": 1"],
    ids=["brackets", "dots"],
)
def test_32_levels_are_read_and_stored_and_33_are_not(load, nested):
    config = load(f"task: a:b\n{nested(29)}")
    assert resolve(config.plain()).config == config
    with pytest.raises(InputError, match="more than 32 deep"):
        load(f"task: a:b\n{nested(30)}")


def test_a_mapping_that_holds_itself_is_refused():
    args = {}
    args["a"] = [args]
    with pytest.raises(InputError, match="more than 32 deep"):
        resolve({"task": "a:b", "model": {"args": args}})
