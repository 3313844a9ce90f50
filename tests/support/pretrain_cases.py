"""A text whose words say where they stand, a tiny recipe, and TFRecord files, for the tests of BERT's pretraining."""

import random
import struct

from language_cases import everything
from tensorboard.summary.writer.record_writer import RecordWriter

from regrow.tasks.building import task_of
from regrow.tasks.recipes import resolve

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK, STOP = range(6)
WORDS = 900


def numbered_documents(seed=0):
    """Documents of sentences of tokens. Each word comes once, and in the order of the vocabulary."""
    draw, words, documents = random.Random(seed), iter(range(STOP + 1, WORDS)), []
    for _ in range(30):
        sentences = range(draw.randint(2, 6))
        documents.append([[*(next(words) for _ in range(draw.randint(1, 6))), STOP] for _ in sentences])
    return documents


def write_corpus(folder):
    """`text.txt` and `vocab.txt`."""
    vocabulary = [*SPECIAL, ".", *(f"w{number}" for number in range(STOP + 1, WORDS))]
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    lines = ([" ".join(vocabulary[token] for token in each) for each in document] for document in numbered_documents())
    (folder / "text.txt").write_text("\n\n".join(map("\n".join, lines)))
    return folder


def tiny_recipe(corpus):
    """With dropout, chunks and uneven micro-batches."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return {
        "task": "bert-pretrain",
        "model": sizes | {"vocab_chunks": 2, "initializer_range": 0.2},
        "data": {"path": str(corpus / "text.txt"), "tokenizer": str(corpus / "vocab.txt"), "length": 32},
        "batch": {"size": 14, "micro": 6},
        "train": {"steps": 4},
        "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip_norm": 1.0},
        "compute": {"threads": 1},
        "log": {"progress": False, "level": "warning"},
    }


def tiny_task(corpus, overrides=None):
    return task_of(resolve(tiny_recipe(corpus), overrides).config, None)


def unmasked(sequences, epoch=0):
    """Each unpacked sequence's two texts as they were before masking, and its label."""
    inputs, targets = everything(sequences, epoch)
    rows = inputs["input_ids"].flatten().index_put((inputs["masked"],), targets.tokens).view_as(inputs["input_ids"])
    for row, segments, unrelated in zip(rows, inputs["token_type_ids"], targets.unrelated, strict=True):
        first, second = row[(segments == 0) & (row != PAD)].tolist(), row[segments == 1].tolist()
        assert (first[0], first[-1], second[-1]) == (CLS, SEP, SEP)
        yield first[1:-1], second[:-1], int(unrelated)


def bert_record(**changes):
    return {
        "input_ids": [CLS, 7, MASK, SEP, 300, 9, SEP, PAD],
        "input_mask": [1, 1, 1, 1, 1, 1, 1, 0],
        "segment_ids": [0, 0, 0, 0, 1, 1, 1, 0],
        "masked_lm_positions": [2, 5, 0],
        "masked_lm_ids": [8, 400, 0],
        "masked_lm_weights": [1.0, 1.0, 0.0],
        "next_sentence_labels": [1],
    } | changes


def write_tfrecord(path, records):
    """Framed and checksummed by TensorBoard. A record is its bytes, or the features of a `tf.train.Example`."""
    with path.open("wb") as file:
        for record in records:
            RecordWriter(file).write(record if isinstance(record, bytes) else serialised(record))
    return path


def serialised(features):
    def feature(values):
        if any(isinstance(value, float) for value in values):
            return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
        return _field(3, _field(1, b"".join(map(_varint, values))))

    entries = (_field(1, name.encode()) + _field(2, feature(values)) for name, values in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)
