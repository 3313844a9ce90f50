"""Models of the transformers library: where one comes from, and the files from which a checkpoint builds it again.

No code that comes with a model is run, and weights are read from safetensors only.
"""

import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regrow.base.deferred import defer_weights, is_deferring
from regrow.base.errors import InputError
from regrow.base.extras import library
from regrow.base.lazy_tensors import lazy
from regrow.base.names import suggest
from regrow.base.wording import listed
from regrow.config.sparsity import SparsitySection
from regrow.data.paths import existing
from regrow.model.hub.depth import with_fewer_layers
from regrow.model.hub.drawn import new_head, redraw_classifier
from regrow.model.hub.loading import from_pretrained
from regrow.model.hub.weights import load_state, prunes_anew
from regrow.model.initial import normal_initializer
from regrow.runs.checkpoint import Checkpoint, checkpoints_of, is_checkpoint, read_trained, refuse_shipped
from regrow.sparse.packing import without_weights
from regrow.sparse.stored import describe, lazily_dense, restore

FOLDER = "hf/"
CONFIG = f"{FOLDER}config.json"
_SPARSE = "pretrained-sparse.json"
_COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_HINT = "Give a hub name, a folder that `save_pretrained` wrote with safetensors weights, or a run or checkpoint."

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Origin:
    """A hub name or a folder (`place`), another run's `checkpoint`, or only the `files` of this run's own."""

    label: str
    place: str | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    checkpoint: Checkpoint | None = None
    hint: str = field(default=_HINT, repr=False)
    """What to give instead, should it fail to load."""

    @classmethod
    def stored(cls, files: Mapping[str, bytes]) -> "Origin | None":
        """The model that a checkpoint's `files` describe, if any. It has no weights yet: the caller loads those."""
        return cls("the checkpoint", files=files) if CONFIG in files else None

    @classmethod
    def named(cls, name: str, setting: str = "model.pretrained") -> "Origin":
        path, label = existing(name), f"{setting} {name}"
        if _HUB_NAME.fullmatch(name) and not os.path.lexists(name):  # a broken link is no hub name
            return cls(label, name)
        if not (path and path.is_dir()):
            raise InputError(f"{label} {'is a file' if path else 'does not exist'}. {_HINT}")
        refuse_shipped(path)
        if not (is_checkpoint(path) or checkpoints_of(path)):
            return cls(label, str(path))
        checkpoint = read_trained(path)
        if CONFIG not in checkpoint.files:
            raise InputError(f"{label} is a checkpoint, but not of a transformers model. {_HINT}")
        return cls(label, files=checkpoint.files, checkpoint=checkpoint)

    @property
    def is_stored(self) -> bool:
        return self.place is None and self.checkpoint is None

    def load(self, kind: str) -> Any:
        """A part other than the weights, by the name of its class, such as `AutoTokenizer`."""
        with tempfile.TemporaryDirectory() as scratch, self._explained():
            for name, content in hub_files(self.files).items():
                Path(scratch, name).write_bytes(content)
            return getattr(transformers(), kind).from_pretrained(self.place or scratch, trust_remote_code=False)

    def tokenizer(self, hint: str) -> Any:
        tokenizer = self.load("AutoTokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up where it finds no vocabulary
            raise InputError(f"{self.label} has no tokenizer; {hint}")
        return tokenizer

    def read(self, name: str) -> bytes | None:
        """One of the model's files, such as `preprocessor_config.json`, if it has it."""
        if self.place is None:
            return self.files.get(FOLDER + name)
        with self._explained():
            return Path(found).read_bytes() if (found := self._path(name)) else None

    def companions(self) -> dict[str, bytes]:
        """The files of the model's tokenizer and image processor, named as in a checkpoint."""
        return {FOLDER + name: content for name in _COMPANIONS if (content := self.read(name)) is not None}

    def config(self, **changes: Any) -> Any:
        """The model's config, with these fields of the `model` section set."""
        if (content := self.read("config.json")) is None:
            raise InputError(f"{self.label} has no config.json. {_HINT}")
        if b'"pretrained_cfg"' in content:
            raise InputError(
                f"{self.label} is a model of the timm library, and only those of transformers load by name; "
                "give one such as microsoft/resnet-18, or call timm.create_model in a task of your own"
            )
        config = self.load("AutoConfig")
        for name, value in changes.items():
            if not hasattr(config, name):
                hint = suggest(name, config.to_diff_dict())
                raise InputError(f"{self.label} is a {config.model_type} model, whose config has no {name}; {hint}")
            setattr(config, name, value)
        return config

    def model(
        self, kind: str, config: Any, sparsity: SparsitySection | None = None, keep_layers: int | None = None
    ) -> Any:
        """The model in fp32, by the name of an auto class such as `AutoModelForQuestionAnswering`.

        A head that the weights lack, or have in another size, is new. A checkpoint's sparse layers keep their pattern,
        unless `sparsity` asks for a density. Then they arrive dense with zeros, as any other pruned layer does.
        """
        if self.is_stored:
            if keep_layers and keep_layers != config.num_hidden_layers:
                raise InputError(
                    f"model.keep_layers is {keep_layers}, and the checkpoint has {config.num_hidden_layers}; "
                    "to keep some of them, give it as model.pretrained"
                )
            model = _to_be_filled(kind, config)
            restore(model, json.loads(self.files.get(_SPARSE, b"{}")))
            return model
        model = self._with_weights(kind, config)
        if self.checkpoint and not prunes_anew(sparsity):
            modules = dict(model.named_modules())
            sparse = {name: layer for name, layer in self.checkpoint.sparse.items() if name in modules}
            restore(model, sparse)
            stored = lazy(self.checkpoint.model)
            load_state(model, stored.only(key for key in stored if key.rpartition(".")[0] in sparse), strict=False)
        return with_fewer_layers(model, keep_layers, partial(_to_be_filled, kind), self.label) if keep_layers else model

    def _with_weights(self, kind: str, config: Any) -> Any:
        with torch.device("meta"):
            outline = untrained(kind, config)
        stored = lazily_dense(self.checkpoint.model, self.checkpoint.sparse) if self.checkpoint else None
        with self._explained():
            files = self._weight_files() if self.place else []
            model, missing, mismatched = from_pretrained(outline, config, self.place, files, stored)
        missing = missing | redraw_classifier(model, config.architectures)
        if layers := new_head(model, missing, mismatched, self.label):
            log.info("Not in %s, so untrained: %s.", self.label, listed(layers))
        model._untrained_layers = tuple(layers)
        return model

    def _path(self, name: str) -> str | None:
        return transformers().utils.cached_file(self.place, name, _raise_exceptions_for_missing_entries=False)

    def _weight_files(self) -> list[str]:
        if whole := self._path("model.safetensors"):
            return [whole]
        index = self.read("model.safetensors.index.json")
        shards = sorted({*json.loads(index)["weight_map"].values()}) if index else []
        return [transformers().utils.cached_file(self.place, shard) for shard in shards]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with quietly():
            try:
                yield
            except Exception as error:  # the hub's client, the network and each loader raise errors of their own
                has_a_hint = isinstance(error, ImportError | InputError)
                hint = "" if has_a_hint else f"\n{self.hint}"
                raise InputError(f"cannot load {self.label}: {_gist(error)}{hint}") from None


def untrained(kind: str, config: Any) -> Any:
    """A model in fp32 with its initial weights, by the name of an auto class."""
    with quietly():
        try:
            return getattr(transformers(), kind).from_config(config, dtype=torch.float32, trust_remote_code=False)
        except (ValueError, KeyError, AssertionError) as error:
            raise InputError(f"cannot make a {config.model_type} model as {kind}: {_gist(error)}") from None


def drawn_by_name(kind: str, config: Any) -> Any:
    """As `untrained`, but each weight follows from its name, and may be deferred. They are drawn as BERT's are."""
    with without_weights():
        model = untrained(kind, config)
    defer_weights(model, normal_initializer(model, getattr(config, "initializer_range", None) or 0.02))
    return model


def _to_be_filled(kind: str, config: Any) -> Any:
    return drawn_by_name(kind, config) if is_deferring() else untrained(kind, config)


def untrained_layers(model: nn.Module) -> tuple[str, ...]:
    """The layers that the pretrained weights lacked or had in another size, and which are therefore random."""
    return getattr(model, "_untrained_layers", ())


def files_of(model: nn.Module, *parts: Any) -> dict[str, bytes]:
    """What `Origin.stored` needs, of a model as it was loaded and of `parts` that save themselves, as tokenizers do.

    Take them before a tokenizer is used, since it saves the padding and truncation of its last call.
    """
    sparse = describe(model)
    files = {CONFIG: config_file(model)} | ({_SPARSE: json.dumps(sparse).encode()} if sparse else {})
    with tempfile.TemporaryDirectory() as scratch, quietly():
        for part in parts:
            part.save_pretrained(scratch)
        saved = sorted(path for path in Path(scratch).iterdir() if path.is_file())
        return files | {FOLDER + path.name: path.read_bytes() for path in saved}


def config_file(model: Any) -> bytes:
    """A transformers model's `config.json`, which names the nearest of its classes that transformers knows."""
    known = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    architecture = known if known.__module__.startswith("transformers.models.") else type(model)
    fields = json.loads(model.config.to_json_string()) | {"architectures": [architecture.__name__]}
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"


def without_paths(config: bytes) -> bytes:
    """A model's or tokenizer's config notes where it was loaded from, and transformers never reads that back."""

    def kept(fields: dict[str, Any]) -> dict[str, Any]:
        paths = ("name_or_path", "_file", "cache_dir")
        return {key: value for key, value in fields.items() if not (key.endswith(paths) and isinstance(value, str))}

    return json.dumps(json.loads(config, object_hook=kept), indent=2).encode() + b"\n"


def is_transformers(model: object) -> bool:
    """Without importing it."""
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def hub_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those of a checkpoint's files that belong in a folder for `from_pretrained`, by their names there."""
    names = {key: key.removeprefix(FOLDER) for key in files if key.startswith(FOLDER)}
    return {name: files[key] for key, name in names.items() if "/" not in name}


def transformers() -> Any:
    return library("transformers")


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off transformers' reports and progress bars, which every process would print."""
    settings = transformers().utils.logging
    level, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(level)
        if bars:
            settings.enable_progress_bar()


def _gist(error: Exception) -> str:
    """The first sentences of an error's message, without the list of every known model that may follow."""
    opening = re.split(r"(?<=[.?!]) *\n|\n\n", str(error).strip())[0]
    return " ".join(opening.split()) or type(error).__name__
