import gzip
import json
import pickle
import random
from itertools import chain

import pytest
import torch
from language_cases import everything, prose
from pretrain_cases import CLS, MASK, SEP, STOP, UNK, numbered_documents, tiny_task, unmasked

from regrow.base.errors import InputError
from regrow.data.corpus import source
from regrow.data.formats.documents import Piece
from regrow.model.hub.bert import word_pieces
from regrow.tasks.bert_pretrain.data import first_fit
from regrow.tasks.bert_pretrain.pairs import sentences
from regrow.tasks.bert_pretrain.wordpiece import train_vocabulary

DOCUMENTS = [list(chain(*document)) for document in numbered_documents()]
DOCUMENT_OF = {token: index for index, document in enumerate(DOCUMENTS) for token in document}


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(("split", "in_record", "blank"), [(True, False, [""]), (False, False, []), (True, True, [])])
def test_sentences_end_at_stops_and_lines_and_documents_at_empty_lines(size, split, in_record, blank):
    text = 'Pi is 3.14. He said "go!" Why? \nA title\n \n雨\u3002晴\nthe end'
    pieces = [Piece(text[start : start + size], start == 0, in_record) for start in range(0, len(text), size)]
    expected = ["Pi is 3.14.", 'He said "go!"', "Why?", "A title", *blank, "雨\u3002", "晴", "the end", ""]
    assert list(sentences(pieces, split))[2:] == expected


def test_a_text_without_stops_or_lines_is_not_held_whole():
    found = list(sentences([Piece("word " * 1000, index == 0, False) for index in range(10)], True))
    assert max(map(len, found)) == 5000
    assert "".join(found) == "word " * 10_000


def test_a_pair_continues_its_document_or_comes_from_another(corpus):
    train = tiny_task(corpus, {"data.holdout": 0, "data.length": 20}).train
    pairs = [pair for epoch in range(20) for pair in unmasked(train, epoch)]
    assert sum(unrelated for *_, unrelated in pairs) / len(pairs) == pytest.approx(0.5, abs=0.05)
    for first, second, unrelated in pairs:
        document = DOCUMENTS[DOCUMENT_OF[first[0]]]
        start = document.index(first[0])
        assert len(first) + len(second) + 3 <= 20
        if unrelated:
            assert not set(second) & set(document) - {STOP}
        else:
            assert document[start : start + len(first + second)] == first + second
            assert second[-1] == STOP
            assert first[-1] == STOP or STOP not in second[:-1]


@pytest.mark.parametrize("length", [5, 8, 32])
def test_the_passages_hold_every_word_once_even_where_sentences_do_not_fit(corpus, length):
    train, passages = tiny_task(corpus, {"data.holdout": 0, "data.length": length}).train, {}
    for epoch in range(20):
        passages |= {index: a + b for index, (a, b, unrelated) in enumerate(unmasked(train, epoch)) if not unrelated}
    words = [token for index in range(len(train)) for token in passages[index] if token != STOP]
    assert words == [token for token in chain(*DOCUMENTS) if token != STOP]
    assert max(map(len, passages.values())) <= length - 3


def test_held_out_text_never_meets_training_text(corpus):
    task = tiny_task(corpus, {"data.holdout": 0.3})
    train, val = (
        {token for epoch in range(10) for first, second, _ in unmasked(part, epoch) for token in first + second}
        for part in (task.train, task.val)
    )
    assert train & val == {STOP}


def test_no_seed_or_length_validates_on_what_another_trains_on(corpus):
    def words(part):
        return {token for epoch in range(10) for a, b, _ in unmasked(part, epoch) for token in a + b} - {STOP}

    settings = [{"data.holdout": 0.3, "data.length": length, "seed": length} for length in (6, 16, 512)]
    tasks = [tiny_task(corpus, each) for each in settings]
    train, val = (set().union(*(words(getattr(task, part)) for task in tasks)) for part in ("train", "val"))
    assert max(train) + 1 == min(val)


def test_a_vocabulary_learns_nothing_from_the_held_out_end_or_a_test_file(tmp_path):
    (tmp_path / "text.txt").write_text(prose(200) + "zzqq " * 60, encoding="utf-8")
    (tmp_path / "test.txt").write_text("jjxx " * 60)
    task = tiny_task(tmp_path, {"data.path": str(tmp_path), "data.tokenizer": None})
    [definition] = (content for name, content in task.files.items() if name.endswith("tokenizer.json"))
    vocabulary = json.loads(definition)["model"]["vocab"]
    assert "sparse" in vocabulary
    assert not set("zqjx") & set("".join(vocabulary))


def test_masking_follows_berts_shares(corpus):
    settings = {"data.path": None, "data.generated": 600, "data.length": 100, "data.holdout": 0}
    inputs, targets = everything(tiny_task(corpus, settings).train)
    shown = inputs["input_ids"].flatten()[inputs["masked"]]
    assert (inputs["masked"] // 100).bincount().tolist() == [15] * 600
    assert len(inputs["masked"].unique()) == 9000
    assert (shown == MASK).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets.tokens).float().mean() == pytest.approx(0.1, abs=0.015)
    assert min(targets.tokens.min(), shown[shown != MASK].min()) > MASK
    assert (inputs["input_ids"] == MASK).sum() == (shown == MASK).sum()


@pytest.mark.parametrize(
    ("settings", "counts"), [({"data.masked": 1, "data.max_masked": 2}, {2}), ({"data.masked": 0.001}, {1})]
)
def test_a_sequence_has_at_least_one_masked_token_and_at_most_the_cap(corpus, settings, counts):
    inputs, _ = everything(tiny_task(corpus, settings).train)
    assert set((inputs["masked"] // inputs["input_ids"].shape[1]).bincount().tolist()) == counts


def test_masks_depend_on_seed_epoch_and_sample_but_not_on_the_batch(corpus):
    task, other = (tiny_task(corpus, {"seed": seed, "data.holdout": 0.3}) for seed in (0, 1))

    def labels(sequences, indices, epoch):
        return sequences.fetch(torch.tensor(indices), epoch)[1].tokens.tolist()

    assert labels(task.train, [4, 1], 3) == labels(task.train, [4], 3) + labels(task.train, [1], 3)
    assert labels(task.train, [4, 1], 3) != labels(task.train, [4, 1], 4)
    assert labels(task.train, [4, 1], 3) != labels(other.train, [4, 1], 3)
    assert labels(task.val, [4, 1], 3) == labels(other.val, [4, 1], 4)


def test_text_is_not_read_again_for_another_length_and_never_sent_to_a_worker(corpus, monkeypatch):
    reads, read = [], source.read_pieces
    monkeypatch.setattr(source, "read_pieces", lambda *arguments: reads.append(1) or read(*arguments))
    train = tiny_task(corpus).train
    at_first = len(reads)
    assert 0 < at_first <= 3  # to measure it, and to tokenise each side of the split
    assert len(tiny_task(corpus, {"data.length": 16}).train) > len(train)
    assert len(reads) == at_first
    sent = pickle.dumps(train)
    assert train.examples.text["tokens"].tobytes() not in sent
    assert list(unmasked(pickle.loads(sent))) == list(unmasked(train))


def test_a_damaged_cache_says_how_to_hint_it(corpus, cache):
    tiny_task(corpus)
    next(cache.rglob("tokens")).write_bytes(b"\0\0")
    with pytest.raises(InputError, match=r"damaged .* delete it"):
        tiny_task(corpus)


def test_every_form_of_the_same_documents_is_the_same_data(corpus):
    text = (corpus / "text.txt").read_text()
    forms = {
        "windows.txt": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "spaced.txt.gz": gzip.compress(text.replace("\n\n", "\n \n\n\n").encode()),
        "paragraphs.txt": text.replace(".\nw", ". w").encode(),
        "records.jsonl": "\n".join(
            json.dumps({"text": each.replace("\n", "\n\n")}) for each in text.split("\n\n")
        ).encode(),
    }
    expected = tiny_task(corpus).train.fingerprint()
    for name, content in forms.items():
        (corpus / name).write_bytes(content)
        assert tiny_task(corpus, {"data.path": str(corpus / name)}).train.fingerprint() == expected, name
    assert tiny_task(corpus, {"data.split_documents": False}).train.fingerprint() != expected


def test_a_special_token_in_the_text_is_only_text(corpus):
    (corpus / "text.txt").write_text("w7 [SEP] w8. [CLS] [MASK] w9.")
    [(first, second, _)] = unmasked(tiny_task(corpus).train)
    assert not {CLS, SEP, MASK} & {*first, *second}
    assert (first + second).count(UNK) == 9


@pytest.mark.parametrize("tokenizer", [{}, {"data.tokenizer": None}])
@pytest.mark.parametrize("text", ["", " \n\n", "w\n\nw\n"])
def test_too_little_text_is_refused(corpus, text, tokenizer):
    (corpus / "text.txt").write_text(text)
    with pytest.raises(InputError, match=r"text\.txt holds no (sequence|text)"):
        tiny_task(corpus, tokenizer)


def test_packing_gives_every_sequence_a_place_of_its_own():
    assert first_fit([3, 10, 4, 7, 6], 10) == [17, 0, 26, 10, 20]
    draw = random.Random(0)
    for _ in range(100):
        sizes = [draw.randint(1, 20) for _ in range(draw.randint(1, 30))]
        places = [range(start, start + size) for start, size in zip(first_fit(sizes, 20), sizes, strict=True)]
        assert len(set(chain(*places))) == sum(sizes)
        assert all(place[0] // 20 == place[-1] // 20 for place in places)


@pytest.mark.parametrize("size", [20, 75])
def test_the_same_text_always_gives_the_same_vocabulary(size):
    first, *others = (train_vocabulary([prose()], size) for _ in range(8))
    assert others == [first] * 7
    assert len(first) <= size


def test_a_trained_vocabulary_spells_new_words_and_keeps_common_ones_whole():
    tokenizer = word_pieces(train_vocabulary([prose()], 200))
    assert tokenizer.tokenize("Sparse CAFÉ 雨.") == ["sparse", "cafe", "雨", "."]
    assert "".join(tokenizer.tokenize("regrowth")).replace("##", "") == "regrowth"
