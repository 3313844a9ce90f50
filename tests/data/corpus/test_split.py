import json

import pytest
from language_cases import counted, prose, tiny_task

from regrow import InputError
from regrow.tasks.language.tokenizer import stored_tokenizer


@pytest.fixture
def folder(tmp_path):
    def folder(letters):
        """Each file repeats a letter of its own."""
        for name, letter in letters.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(letter * 100)
        return tmp_path

    return folder


def letters_in(sequences):
    return "".join(sorted(map(chr, set(counted(sequences)) - {255})))


def text_of(task, sequences):
    return stored_tokenizer(task.files, None).decode(counted(sequences))


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("tales-train.txt", "tales-dev.txt", "tales-test.txt"),
        ("train-00000-of-00001.txt", "validation-00000-of-00001.txt", "test-00000-of-00001.txt"),
        ("train-00000-of-00002-3fa1.txt", "validation-00000-of-00001-b7e2.txt", "test-00000-of-00001-0c9d.txt"),
        ("Train/1.txt", "Val/1.txt", "Test/1.txt"),
    ],
)
def test_a_folders_validation_file_validates_and_its_test_file_is_left_alone(folder, names):
    task = tiny_task(path=folder(dict(zip(names, "abc", strict=True))))
    assert (letters_in(task.train), letters_in(task.val)) == ("a", "b")


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_a_holdout_does_not_bring_those_files_back_into_training(folder, holdout):
    task = tiny_task(path=folder({"train.txt": "a", "valid.txt": "b", "test.txt": "c"}), holdout=holdout)
    assert (letters_in(task.train), task.val and letters_in(task.val)) == ("a", "a" if holdout else None)


def test_a_title_that_holds_such_a_word_trains_and_so_does_a_file_given_by_name(folder):
    path = folder({"emma.txt": "a", "the-turing-test.txt": "b", "test.txt": "c"})
    assert letters_in(tiny_task(path=path, holdout=0).train) == "ab"
    assert letters_in(tiny_task(path=path / "test.txt", holdout=0).train) == "c"


def test_a_copy_of_the_validation_text_is_not_trained_on(folder):
    path = folder({"books/one.txt": "a", "books/two.txt": "b", "copy.txt": "b"})
    assert letters_in(tiny_task(path=path / "books", val_path=path / "copy.txt").train) == "a"


def test_a_folder_with_nothing_else_to_train_on_is_refused(folder):
    with pytest.raises(InputError, match=r"holds only files for validation and tests .*test\.txt"):
        tiny_task(path=folder({"valid.txt": "b", "test.txt": "c"}))
    with pytest.raises(InputError, match="is a copy of its validation or test text"):
        tiny_task(path=folder({"train.txt": "b"}))


def test_a_bpe_learns_nothing_from_the_held_out_end(tmp_path):
    (tmp_path / "text.txt").write_text(prose(200) + "zzqq " * 60, encoding="utf-8")
    task = tiny_task(path=tmp_path / "text.txt", tokenizer="bpe", vocab_size=400)
    vocabulary = json.loads(task.files["tokenizer.json"])["model"]["vocab"]
    assert text_of(task, task.val).count("zzqq") == 60
    assert "Ġsparse" in vocabulary
    assert [token for token in vocabulary if {"z", "q"} & set(token)] == ["q", "z"]


@pytest.mark.parametrize("space", [" ", "\n\n", ""])
def test_every_vocabulary_holds_out_the_same_text_and_no_text_is_lost(tmp_path, space):
    words = [f"{number:04}" for number in range(5000)]
    (tmp_path / "all.txt").write_text(space.join(words))
    for size in (260, 400):
        task = tiny_task(path=tmp_path / "all.txt", tokenizer="bpe", vocab_size=size, holdout=0.25)
        corpus = task.train.corpus
        trained_on = stored_tokenizer(task.files, None).decode(corpus["tokens"].tolist())
        assert (trained_on, text_of(task, task.val)) == (space.join(words[:3750]), space + space.join(words[3750:]))
