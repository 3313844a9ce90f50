import gzip
import random
import struct

import pytest
from language_cases import everything
from pretrain_cases import (
    CLS,
    MASK,
    SEP,
    bert_record,
    serialised,
    tiny_recipe,
    tiny_task,
    unmasked,
    write_corpus,
    write_tfrecord,
)
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

import regrow
from regrow.base.errors import InputError
from regrow.data.content import file_digests
from regrow.data.corpus.source import Source
from regrow.data.formats.tfrecord import read_features
from regrow.tasks.bert_pretrain.records import Records


@pytest.fixture
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def read(path):
    return [features for _, features in read_features(path)]


def settings(path):
    return {"data.path": str(path), "data.tokenizer": None, "model.vocab_size": 500, "data.holdout": 0}


def test_any_features_are_read_back(tmp_path):
    draw = random.Random(0)

    def values():
        kind = draw.choice(
            [lambda: draw.randrange(-(2**63), 2**63) >> draw.randrange(64), lambda: draw.randrange(99) / 8]
        )
        return [kind() for _ in range(draw.randrange(40))]

    records = [{f"é{name}": values() for name in range(draw.randrange(5))} for _ in range(100)]
    assert read(write_tfrecord(tmp_path / "file", records)) == records


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    path, draw = tmp_path / "file", random.Random(0)
    whole = write_tfrecord(path, [bert_record()] * 2).read_bytes()
    size = len(whole) // 2
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
        for content, fault in [(flipped, "fails its checksum"), *[(whole[:at], "cut short")] * bool(at % size)]:
            path.write_bytes(content)
            with pytest.raises(InputError, match=f"file, record {at // size + 1} .*{fault}"):
                read(path)


def test_any_content_under_a_right_checksum_is_read_or_refused(corpus):
    draw, paths, refused = random.Random(0), [], 0
    for trial in range(150):
        content = bytearray(serialised(bert_record()))
        content[draw.randrange(len(content))] = draw.randrange(256)
        paths.append(write_tfrecord(corpus / f"{trial}.tfrecord", [bytes(content)]))
    file_digests(paths)  # at once, since each first look at a file waits for the clock
    for path in paths:
        try:
            [example] = examples_in(path)
        except InputError:
            refused += 1
        else:
            assert example.positions.max() < len(example.tokens) <= 8
            assert max(*example.tokens, *example.labels) < 500
    assert 0 < refused < 150


def examples_in(path):
    records = Records.of(Source.of([path], "data.path", str(path), "text", show_progress=False), 32, 500)
    return [records.at(index, range(len(records)), random.Random()) for index in range(len(records))]


def test_an_absurd_length_is_refused_before_anything_is_read(tmp_path):
    length = struct.pack("<Q", 2**60)
    (tmp_path / "file").write_bytes(length + struct.pack("<I", masked_crc32c(length)))
    with pytest.raises(InputError, match="claims 1,152,921,504,606,846,976 bytes"):
        read(tmp_path / "file")


def test_records_reach_the_model_as_they_were_masked(corpus, tmp_path):
    short = bert_record(input_mask=[1] * 6 + [0] * 2, masked_lm_weights=[1.0, 0.0, 0.0], next_sentence_labels=[0])
    write_tfrecord(tmp_path / "part-0", [bert_record()])
    write_tfrecord(tmp_path / "part-1", [])
    (tmp_path / "part-2").write_bytes(gzip.compress(write_tfrecord(tmp_path / "part-2", [short]).read_bytes()))
    inputs, targets = everything(tiny_task(corpus, settings(tmp_path)).train, epoch=3)
    assert {name: tensor.tolist() for name, tensor in inputs.items()} == {
        "input_ids": [[2, 7, 4, 3, 300, 9, 3], [2, 7, 4, 3, 300, 9, 0]],
        "token_type_ids": [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1, 0]],
        "attention_mask": [[True] * 7, [True] * 6 + [False]],
        "masked": [2, 5, 9],
        "starts": [0, 7],
    }
    assert (targets.tokens.tolist(), targets.unrelated.tolist()) == ([8, 400, 8], [1, 0])


def masked_copy(text, draw):
    """A record of the 20 tokens from `text`, split and masked at random places."""
    tokens, second = [CLS, *range(text, text + 20), SEP], draw.randrange(3, 19)
    tokens.insert(second, SEP)
    positions = sorted(draw.sample([at for at, token in enumerate(tokens) if token > MASK], 4))
    return bert_record(
        input_ids=[MASK if at in positions else token for at, token in enumerate(tokens)],
        input_mask=[1] * 23,
        segment_ids=[int(at > second) for at in range(23)],
        masked_lm_positions=positions,
        masked_lm_ids=[tokens[at] for at in positions],
        masked_lm_weights=[1.0] * 4,
    )


def test_held_out_records_share_no_text_with_those_that_train(corpus):
    draw = random.Random(0)
    records = [masked_copy(text, draw) for text in range(10, 410, 20) for _ in range(5)]
    draw.shuffle(records)
    task = tiny_task(corpus, settings(write_tfrecord(corpus / "a.tfrecord", records)) | {"data.holdout": 0.2})
    train, val = ({token for a, b, _ in unmasked(part) for token in a + b} for part in (task.train, task.val))
    assert not train & val
    assert (len(task.train), len(train), len(val)) == (80, 16 * 20, 4 * 20)


def test_records_of_one_text_all_train_and_none_validates(corpus):
    task = tiny_task(
        corpus, settings(write_tfrecord(corpus / "a.tfrecord", [bert_record()] * 9)) | {"data.holdout": 0.2}
    )
    assert (len(task.train), task.val) == (9, None)


def test_records_train_without_a_tokenizer_even_where_nothing_is_masked(corpus, tmp_path):
    path = write_tfrecord(corpus / "a.tfrecord", [bert_record(), bert_record(masked_lm_weights=[0.0] * 3)])
    more = {"data.val_path": str(path), "batch.micro": 1, "log.samples": True, "out": str(tmp_path)}
    val = regrow.train(tiny_recipe(corpus), settings(path) | more)["val"]
    assert (val["count"], val["nsp_accuracy"]) == (2, 1)
    assert regrow.evaluate(tmp_path)["results"][-1]["val"] == val


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        (b"\xff\xff", "is not a tf.train.Example"),
        ({"image": [1]}, "has no feature input_ids"),
        (bert_record(input_mask=[1] * 7), "input_ids and input_mask of unlike lengths"),
        (bert_record(input_mask=[0] + [1] * 7), "input_mask that is not ones and then zeros"),
        (bert_record(input_mask=[0] * 8), "input_mask that is not ones and then zeros"),
        (bert_record(segment_ids=[0, 1] * 4), "segment_ids that are not zeros and then ones"),
        (bert_record(masked_lm_positions=[2, 7, 0]), "positions outside its 7 tokens"),
        (bert_record(masked_lm_weights=[1.0, 0.5, 0.0]), "fractions among .*masked_lm_weights"),
        (bert_record(masked_lm_weights=[1.0, 2.0, 0.0]), "masked_lm_weights other than 0 and 1"),
        (bert_record(masked_lm_ids=[8, 500, 0]), "the token 500, and the model has only 500"),
        (bert_record(input_ids=[-1] * 8), "a negative token"),
        (bert_record(next_sentence_labels=[2]), "one 0 or 1 as next_sentence_labels"),
        (bert_record(input_ids=[7] * 40, input_mask=[1] * 40, segment_ids=[0] * 40), "set data.length to 40"),
    ],
)
def test_a_record_that_is_not_berts_is_named(tmp_path, record, fault):
    with pytest.raises(InputError, match=f"a.tfrecord, record 2 .*{fault}"):
        examples_in(write_tfrecord(tmp_path / "a.tfrecord", [bert_record(), record]))


def test_records_and_text_are_not_mixed(corpus):
    path = write_tfrecord(corpus / "part-0", [bert_record()])
    with pytest.raises(InputError, match=r"mixes TFRecord files, such as .*part-0"):
        tiny_task(corpus, settings(corpus))
    with pytest.raises(InputError, match=r"text.txt is text; set data.tokenizer"):
        tiny_task(corpus, settings(path) | {"data.val_path": str(corpus / "text.txt")})
