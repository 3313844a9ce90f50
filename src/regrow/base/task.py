"""What regrow needs to know to train something. The built-in tasks say no more than yours can."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import Tensor, nn

from regrow.base.numbers import Number

BlockLoss = Callable[[nn.Module, Any], Mapping[str, Tensor]]


class BatchedData(ABC):
    """A data set that is fetched a micro-batch at a time. It must survive pickling, for loader workers."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: Tensor, epoch: int) -> tuple[Any, Any]:
        """The inputs and targets of these samples, which depend on nothing but the arguments and the run's seed."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the content, wherever it lies."""

    def former_fingerprint(self) -> str:
        """What runs stored by version 0.1 recorded for this data, with which a resume of one is compared."""
        return self.fingerprint()


@dataclass(frozen=True)
class Task:
    """A model, its data and how to score it. All but `model` and `train` are optional.

    Attributes:
        model: The module whose `state_dict` names the tensors in checkpoints.
        train: A map-style data set. An item is `(input, target)`, each any pytree of tensors, and a mapping as input is
            passed as keywords. An item may also be one mapping, as with transformers: it is passed as keywords, and its
            `labels` are the target.
        val: The validation data, in the same form.
        loss: `loss(output, target)` is the mean over a micro-batch, or a dict of such terms, which are added. By
            default it is the model's own `output.loss`.
        count: `count(target)` is how many items that mean covers, or a dict with a count for each term. By default it
            is the entries of an integer target that are not -100, and otherwise the rows.
        metrics: `metrics(output, target)` is `{name: (sum, count)}`.
        collate: Makes a micro-batch from a list of items, as in a DataLoader.
        blocks: An ordered `{name: module}` whose chain equals the model. Pipeline stages are made of whole blocks. By
            default they are the children of an `nn.Sequential`, and any other model is one block.
        block_losses: Terms that blocks add to the loss, by a pattern of block names. `function(module, output)` is a
            dict of terms, each a mean over the micro-batch's rows. Terms of one name are added up.
        check_blocks: Compare the chain of `blocks` with the model before the first step. Turn it off only for a last
            block that returns something else on purpose, such as hidden states for a fused loss.
        teacher_loss: For distillation, `teacher_loss(output, teacher_output, target, temperature)` is a mean over what
            `count` counts. By default T^2 x KL on the logits of the labelled positions, or else the squared error.
        features: `features(block_output)` is the hidden rows that are not padding, which distillation compares. By
            default the output's first floating-point tensor.
        separate: `separate(inputs)` is a list of each sample's inputs, as a batch of one. Give it if a sample is the
            same in every epoch: a teacher's results for it are then computed once, and joined along dimension 0.
        score: The validation metric that says which step is best. By default accuracy, or else the loss.
        unit: What the throughput is given in. Any unit but `samples` is what `count` counts.
        derive: Turns the means of the loss and the metrics into what is reported, such as a perplexity.
        decode: `decode(output, target)` is a readable `prediction` and `target`, for `log.samples`.
        dense: Name patterns of layers that `sparsity` never applies to.
        from_scratch: The weights are untrained, so sparse layers draw new ones instead of keeping the largest.
        untrained: The layers of a pretrained model that were drawn anew. It cannot be scored until it is trained.
        files: Files that every checkpoint carries, such as a tokenizer. A task's function gets them back on a resume,
            if it has a parameter named `files`.
    """

    model: nn.Module
    train: Any
    val: Any = None
    loss: Callable[[Any, Any], Tensor | Mapping[str, Tensor]] | None = None
    _: KW_ONLY
    count: Callable[[Any], Number | Mapping[str, Number]] | None = None
    metrics: Callable[[Any, Any], Mapping[str, tuple[Number, Number]]] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    blocks: Mapping[str, nn.Module] | None = None
    block_losses: Mapping[str, BlockLoss] = field(default_factory=dict)
    check_blocks: bool = True
    teacher_loss: Callable[[Any, Any, Any, float], Tensor] | None = None
    features: Callable[[Any], Tensor | None] | None = None
    separate: Callable[[Any], list[Any]] | None = None
    score: str | None = None
    unit: str = "samples"
    derive: Callable[[dict[str, float]], dict[str, float]] | None = None
    decode: Callable[[Any, Any], dict[str, str]] | None = None
    dense: tuple[str, ...] = ()
    from_scratch: bool = False
    untrained: tuple[str, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Nothing is derived from a loss that has a teacher's terms in it."""
        own_loss = "loss" in means and not means.keys() & {"teacher_loss", "features_loss"}
        return self.derive(means) if self.derive and own_loss else means
