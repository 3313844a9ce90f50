import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from language_cases import counted, everything, prose, tiny_task

from regrow import InputError
from regrow.data.corpus import source as module
from regrow.tasks.language.tokenizer import SubwordTokenizer, stored_tokenizer, train_bpe

TEXT = prose(600)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def lossy(tmp_path):
    """Like BERT's: it drops case, accents and white space, wraps its input in special tokens, and truncates it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "cafe": 1, "the": 2}, "[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("the $A", special_tokens=[("the", 2)])
    tokenizer.enable_truncation(2)
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    return tmp_path / "model/tokenizer.json"


def test_a_trained_bpe_tokenises_the_stream_as_it_would_the_whole_text(text):
    task = tiny_task(path=text, val_path=text, tokenizer="bpe", vocab_size=290)
    saved = tokenizers.Tokenizer.from_buffer(task.files["tokenizer.json"])
    assert counted(task.val) == saved.encode(TEXT).ids
    assert len(task.model.head.weight) == saved.get_vocab_size() == 290
    assert stored_tokenizer(task.files, None).decode(counted(task.val)) == TEXT
    assert everything(task.val)[1].bytes.sum() == len(TEXT.encode())


def test_a_checkpoints_tokenizer_is_used_in_place_of_a_new_one(text):
    files = {"tokenizer.json": train_bpe(["other words, and other words again"], 270)}
    task = tiny_task(files, path=text, val_path=text, tokenizer="gone.json")
    assert task.files["tokenizer.json"] == files["tokenizer.json"]
    assert counted(task.val) == tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).encode(TEXT).ids


def test_bpe_training_gives_the_same_file_in_another_process(text):
    script = (
        "import sys; from regrow.tasks.language.tokenizer import train_bpe; "
        "sys.stdout.buffer.write(train_bpe(sys.stdin.buffer.read().decode().splitlines(), 600))"
    )
    tied = " ".join(a + b + c for a in "abcdefg" for b in "hijklmn" for c in "opqrstu")
    environment = os.environ | {"RAYON_NUM_THREADS": "3", "PYTHONHASHSEED": "1"}
    other = subprocess.check_output([sys.executable, "-c", script], input=(TEXT + tied).encode(), env=environment)
    assert other == train_bpe((TEXT + tied).splitlines(), 600)


def test_bpe_learns_from_all_parts_of_a_corpus_too_large_to_hold(monkeypatch):
    monkeypatch.setattr(module, "_SAMPLE_CHARACTERS", 5000)
    texts = [word for word in ("first", "middle", "last") for _ in range(1000)] + ["rare"]
    vocabulary = tokenizers.Tokenizer.from_buffer(train_bpe(texts, 1000)).get_vocab()
    assert {"first", "middle", "last", "rare"} & set(vocabulary) == {"first", "middle", "last"}


def test_bytes_are_counted_truly_when_the_tokenizer_drops_some(text, lossy, tmp_path):
    content = "  The CAFÉ 雨" + " " * 20_000 + "the\n"
    (tmp_path / "val.txt").write_text(content, encoding="utf-8")
    task = tiny_task(path=text, val_path=tmp_path / "val.txt", tokenizer=str(lossy))
    inputs, targets = everything(task.val)
    assert counted(task.val) == [2, 1, 0, 2]
    assert targets.bytes.sum() == len(content.encode())
    assert (inputs[0, 0], len(task.model.head.weight)) == (3, 4)  # a boundary token has been added


@pytest.mark.parametrize("kind", ["bpe", "trimming", "lossy"])
def test_a_tokens_bytes_end_where_the_librarys_offsets_say(kind, lossy):
    library = tokenizers.Tokenizer.from_buffer(lossy.read_bytes() if kind == "lossy" else train_bpe([TEXT], 290))
    library.no_truncation()
    if kind == "trimming":
        library.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    texts = ["  ", prose(3), "", "🦀é 雪<|endoftext|>ß  the \n", "\t", "🌱"]
    expected_tokens, expected_sizes = [], []
    for text in texts:
        encoding = library.encode(text, add_special_tokens=False)
        ends = [len(text[:end].encode()) for _, end in encoding.offsets[:-1]] + [len(text.encode())]
        expected_tokens.append(encoding.ids)
        expected_sizes += np.diff(np.maximum.accumulate([0, *ends])).tolist() if encoding.ids else []
    definition = library.to_str().encode()
    tokens, sizes, counts = SubwordTokenizer(definition, kind, marks=b"[0, null]").encode(texts)
    assert (tokens.tolist(), counts) == ([id for ids in expected_tokens for id in ids], list(map(len, expected_tokens)))
    assert sizes.tolist() == expected_sizes


def test_a_hub_models_folder_gives_its_tokenizer(text, lossy):
    (lossy.parent / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    by_folder, by_file = (tiny_task(path=text, tokenizer=str(path)) for path in (lossy.parent, lossy))
    assert counted(by_folder.val) == counted(by_file.val)


def test_a_tokenizer_file_reads_as_the_clean_one(text, lossy, tmp_path):
    (tmp_path / "saved.json").write_text(lossy.read_text(), encoding="utf-8-sig", newline="\r\n")
    task = tiny_task(path=text, tokenizer=str(tmp_path / "saved.json"))
    assert task.files["tokenizer.json"] == lossy.read_bytes()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_models_folder_without_a_vocabulary_is_refused(text, tmp_path, family):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    with pytest.raises(InputError, match=r"has no tokenizer; give bytes"):
        tiny_task(path=text, tokenizer=str(tmp_path))


def test_what_is_no_tokenizer_is_refused(text, tmp_path):
    for name, message in [
        (text, "data.tokenizer: .*is not a tokenizer.json"),
        ("gone.json", "data.tokenizer: .*does not exist"),
        ("~nobody-of-this-name/a.json", "data.tokenizer: .*does not exist"),
        (tmp_path, "cannot load data.tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny_task(path=text, tokenizer=str(name))


def test_a_missing_extra_names_the_command_that_installs_it(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert tiny_task(path=text).val
    with pytest.raises(InputError, match=r"pip install 'regrow\[hub\]'"):
        tiny_task(path=text, tokenizer="bpe")
