"""The model that `model.pretrained` names: one of transformers, or the built-in one of another run."""

import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.data.paths import existing
from regrow.model.hub.bert import dense_layers
from regrow.model.hub.causal import (
    CAUSAL,
    Cut,
    causal_blocks,
    finest_cut,
    require_causal_kind,
    require_no_look_ahead,
    sees_whole_context,
)
from regrow.model.hub.depth import kept_layers
from regrow.model.hub.origin import CONFIG, Origin, files_of
from regrow.model.hub.weights import load_weights, prunes_anew
from regrow.runs.checkpoint import Checkpoint, checkpoints_of, is_checkpoint, read_trained
from regrow.sparse.stored import describe, lazily_dense, restore
from regrow.tasks.language.config import LanguageConfig, TransformerSection
from regrow.tasks.language.model import SIZES, SIZES_FILE, chain_of, sized, tokenizer_of, transformer
from regrow.tasks.language.tokenizer import Tokenizer, holds_tokenizer, pretrained_tokenizer, stored_tokenizer
from regrow.tasks.spec import Files

_CUT = "cut.txt"
_SPARSE = "pretrained-sparse.json"


@dataclass(frozen=True)
class Pretrained:
    """`files` are what a checkpoint needs to build it again, besides the tokenizer's."""

    model: nn.Module
    blocks: Mapping[str, nn.Module]
    dense: tuple[str, ...]
    tokenizer: Tokenizer
    files: Files


def source_run(config: LanguageConfig) -> Checkpoint | None:
    """The checkpoint that `model.pretrained` names, if it names one."""
    path = existing(config.model.pretrained) if config.model.pretrained else None
    return read_trained(path) if path and path.is_dir() and (is_checkpoint(path) or checkpoints_of(path)) else None


def load_pretrained(config: LanguageConfig, files: Files, run: Checkpoint | None) -> Pretrained | None:
    """None for a new model. With a checkpoint's `files` nothing else is read, and the caller loads the weights."""
    if stored := Origin.stored(files):
        return _from_transformers(config, stored)
    if SIZES_FILE in files:
        return _built_in(config, sized(config.model, files), files, None)
    if files or not (name := config.model.pretrained):
        return None
    label = f"model.pretrained {name}"
    if config.data.tokenizer not in ("bytes", name, run and run.config.get("data", {}).get("tokenizer")):
        raise InputError(f"{label} brings its own tokenizer; leave out data.tokenizer and data.vocab_size")
    if run is None or CONFIG in run.files:
        _require_unused(config.model, {}, (*SIZES, "dropout"), label)
        origin = Origin(label, files=run.files, checkpoint=run) if run else Origin.named(name)
        return _from_transformers(config, origin)
    if (task := run.config.get("task")) != "language":
        raise InputError(f"{label} was trained on the task {task!r}; give a run of the task 'language'")
    theirs = sized(recipe := TransformerSection(**run.config["model"]), run.files)
    # The run's own recipe passes, although its depth is not the model's if it kept fewer layers.
    changed = [key for key in SIZES if getattr(config.model, key) != getattr(recipe, key)]
    _require_unused(config.model, dict(theirs), changed, label)
    return _built_in(config, config.model.model_copy(update=theirs.model_dump(include=set(SIZES))), run.files, run)


def _require_unused(section: TransformerSection, own: Mapping[str, Any], keys: Iterable[str], label: str) -> None:
    """A default passes, because a stored config spells out every key. So does the model's `own` value."""
    for key in keys:
        default = TransformerSection.model_fields[key].default
        if (value := getattr(section, key)) not in (default, own.get(key, default)):
            has = f"has {key} {own[key]}" if own.get(key) is not None else "does not take it"
            raise InputError(f"model.{key} is {value}, and {label} {has}; leave it out")


def _built_in(config: LanguageConfig, section: TransformerSection, files: Files, run: Checkpoint | None) -> Pretrained:
    tokenizer = tokenizer_of(files, run.config["data"].get("vocab_size") if run else None)
    model = transformer(section, tokenizer.size)
    if run is None:
        restore(model, json.loads(files[_SPARSE]))
    elif prunes_anew(config.sparsity):
        load_weights(model, replace(run, model=lazily_dense(run.model, run.sparse), sparse={}))
    else:
        load_weights(model, run)
    if run and section.keep_layers:
        model = _with_fewer_layers(model, section.keep_layers)
    sizes = section.model_dump(include=set(SIZES)) | {"depth": len(model) - 2, "vocab_size": tokenizer.size}
    own = {SIZES_FILE: json.dumps(sizes).encode(), _SPARSE: json.dumps(describe(model)).encode()}
    return Pretrained(model, chain_of(model, section.vocab_chunks), ("embedding", "head"), tokenizer, own)


def _with_fewer_layers(model: nn.Sequential, count: int) -> nn.Sequential:
    embedding, *layers, head = model
    if count > len(layers):
        raise InputError(f"model.keep_layers is {count}, and model.pretrained has only {len(layers)}; give no more")
    kept = {f"layer{new}": layers[old] for new, old in enumerate(kept_layers(len(layers), count))}
    return nn.Sequential(OrderedDict(embedding=embedding, **kept, head=head))


def _from_transformers(config: LanguageConfig, origin: Origin) -> Pretrained:
    section, settings = config.model, origin.config()
    require_causal_kind(settings, origin.label)
    limit = getattr(settings, "max_position_embeddings", section.context)
    if section.context > limit:
        raise InputError(f"model.context is {section.context}, and {origin.label} has {limit} positions; give no more")
    if origin.is_stored:
        if not (_CUT in origin.files and holds_tokenizer(origin.files)):
            raise InputError("the checkpoint is of another task; give it as model.pretrained")
        tokenizer, files = stored_tokenizer(origin.files, None), dict(origin.files)
        model = origin.model(CAUSAL, settings)
    else:
        theirs = origin.tokenizer("save the model's own in its folder")
        model = origin.model(CAUSAL, settings, config.sparsity, section.keep_layers)
        require_no_look_ahead(model, origin.label)
        # The cut is stored, since a resumed run has no weights yet to try it with, and must compute as before.
        files = files_of(model, theirs) | {_CUT: finest_cut(model).encode()}
        tokenizer = pretrained_tokenizer(theirs, origin.label)
    if tokenizer.size > (rows := model.get_input_embeddings().num_embeddings):
        raise InputError(
            f"the tokenizer of {origin.label} has {tokenizer.size:,} tokens, and the model only {rows:,}; "
            "save the model's own tokenizer in its folder"
        )
    cut = Cut(files[_CUT].decode())
    if cut is Cut.LAYERS and not sees_whole_context(settings, section.context):
        cut = Cut.BODY
    return Pretrained(model, causal_blocks(model, cut, section.vocab_chunks), dense_layers(model), tokenizer, files)
