"""The vocabulary projection and its loss, a chunk of positions at a time, so that the full logits are never held."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors
from regrow.model.dense import product_dtype
from regrow.model.objective import IGNORED
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.kernels.dense import matmul, suits_onednn

_LOGITS_IN_A_CHUNK = 2**24
_ERROR_SCALE = 2**14  # an error is at most 1, so fp16 holds it scaled, and the small ones keep their digits

_Taught = Callable[[slice], Tensor]


@dataclass
class LazyLogits:
    """Stands for `features @ weight.T + bias`, which is computed in `dtype` although the engine widens all three."""

    features: Tensor
    weight: Tensor
    dtype: torch.dtype
    chunks: int | None = None
    bias: Tensor | None = None
    likeliest: Tensor | None = None
    """The best token at each position, kept from the loss's pass so that metrics need no pass of their own."""

    def cross_entropy(self, targets: Tensor) -> Tensor:
        """The mean over the targets that are not `IGNORED`, in fp32 or wider."""
        loss, likeliest = self._chunked(targets, None)
        self.likeliest = likeliest.view(targets.shape)
        return loss

    def divergence(self, teacher: "Logits", targets: Tensor, temperature: float) -> Tensor:
        """T^2 x KL(teacher || these), as a mean over the targets that are not `IGNORED`."""
        _require_same_vocabulary(self, teacher)
        loss, _ = self.over(temperature)._chunked(targets, teacher.over(temperature).log_chances)
        return temperature**2 * loss

    def over(self, temperature: float) -> "LazyLogits":
        """These logits divided by a temperature."""
        features, bias = map_tensors(lambda tensor: tensor / temperature, (self.features, self.bias))
        return replace(self, features=features, bias=bias)

    @torch.no_grad()
    def log_chances(self, rows: slice) -> Tensor:
        """The log-softmax at these of all the positions."""
        features = self.features.flatten(0, -2)[rows].to(self.dtype)
        return _scores(features, self.weight.to(self.dtype), self.bias).log_softmax(1)

    @property
    def vocabulary(self) -> int:
        return len(self.weight)

    def _chunked(self, targets: Tensor, taught: _Taught | None) -> tuple[Tensor, Tensor]:
        features, weight, bias = self.features.flatten(0, -2).to(self.dtype), self.weight, self.bias
        if not torch.is_grad_enabled():
            features, weight, bias = map_tensors(Tensor.detach, (features, weight, bias))
        chunks = self.chunks or -(-len(features) * len(weight) // _LOGITS_IN_A_CHUNK) or 1
        with torch.autocast(features.device.type, enabled=False):
            return _ChunkedLoss.apply(features, weight, bias, targets.flatten(), chunks, taught)

    @torch.no_grad()
    def argmax(self) -> Tensor:
        if self.likeliest is None:
            self.cross_entropy(self.features.new_full(self.features.shape[:-1], IGNORED, dtype=torch.int64))
        assert self.likeliest is not None
        return self.likeliest


@dataclass
class WholeLogits:
    """The logits of a model whose head is more than a linear layer, with the methods of `LazyLogits`."""

    values: Tensor

    def cross_entropy(self, targets: Tensor) -> Tensor:
        total = F.cross_entropy(self.values.flatten(0, -2), targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return total / (targets != IGNORED).sum().clamp(min=1)

    def divergence(self, teacher: "Logits", targets: Tensor, temperature: float) -> Tensor:
        _require_same_vocabulary(self, teacher)
        ours, theirs = (each.over(temperature) for each in (self, teacher))
        losses = _divergences(ours.log_chances(slice(None)), theirs.log_chances(slice(None)).detach())
        counted = targets.flatten() != IGNORED
        return temperature**2 * losses.where(counted, 0).sum() / counted.sum().clamp(min=1)

    def over(self, temperature: float) -> "WholeLogits":
        return WholeLogits(self.values / temperature)

    def log_chances(self, rows: slice) -> Tensor:
        return self.values.flatten(0, -2)[rows].log_softmax(1)

    @property
    def vocabulary(self) -> int:
        return self.values.shape[-1]

    def argmax(self) -> Tensor:
        return self.values.argmax(-1)


Logits = LazyLogits | WholeLogits


def logits_of(features: Tensor, output: Any, chunks: int | None) -> Logits:
    """What an output layer gives. One in int8 must itself be run."""
    if isinstance(output, Int8Linear):
        return WholeLogits(output(features))
    return LazyLogits(features, output.weight, product_dtype(features), chunks, output.bias)


def _require_same_vocabulary(ours: Logits, theirs: Logits) -> None:
    if ours.vocabulary != theirs.vocabulary:
        raise InputError(
            f"the model has {ours.vocabulary:,} tokens, and its teacher {theirs.vocabulary:,}; "
            "give a teacher with the same vocabulary"
        )


def _scores(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The logits, in fp32 or wider."""
    scores = matmul(features, weight.T).to(torch.promote_types(features.dtype, torch.float32))
    return scores if bias is None else scores.add_(bias)


def _divergences(ours: Tensor, theirs: Tensor) -> Tensor:
    """KL(theirs || ours) for each row of log-probabilities. A token that the teacher rules out adds nothing."""
    return (theirs.exp() * (theirs - ours).masked_fill_(theirs.isneginf(), 0)).sum(1)


def _add_product(total: Tensor, errors: Tensor, features: Tensor) -> None:
    """Add `errors @ features`. It is summed in `total`'s type, since fp16 could not hold a sum over all rows."""
    if features.dtype != total.dtype and _has_tensor_cores(features.device):
        # Not `addmm`, which in some versions of PyTorch refuses a `total` that is wider than the factors.
        product = torch.mm((errors * _ERROR_SCALE).to(features.dtype), features, out_dtype=total.dtype)
        total.add_(product, alpha=1 / _ERROR_SCALE)
    elif suits_onednn(errors, features := features.to(total.dtype)):
        total.add_(matmul(errors, features))
    else:
        torch.addmm(total, errors, features, out=total)


def _has_tensor_cores(device: torch.device) -> bool:
    """Whether PyTorch multiplies both 16-bit types into fp32 there, as it does from Ampere on."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


class _ChunkedLoss(torch.autograd.Function):
    """The cross-entropy with the targets, or the divergence from the log-probabilities that `taught(rows)` gives.

    It takes each chunk's gradients while its logits are at hand, so no chunk is computed twice.
    They are the gradients of the summed loss, whose size suits 16 bits. Backward applies the mean and the loss scale.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunks: int,
        taught: _Taught | None,
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(features.dtype, torch.float32)
        to_features = torch.empty_like(features) if ctx.needs_input_grad[0] else None
        to_weight = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        to_bias = weight.new_zeros(len(weight), dtype=wide) if ctx.needs_input_grad[2] else None
        weight = weight.to(features.dtype)
        counted = (targets != IGNORED)[:, None]
        targets = targets.clamp(min=0)[:, None]
        losses = features.new_empty(targets.shape, dtype=wide)
        likeliest = torch.empty_like(targets)

        size = -(-len(features) // chunks) or 1
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            scores = _scores(features[rows], weight, bias)
            likeliest[rows] = scores.argmax(1, keepdim=True)
            scores = scores.log_softmax(1)
            theirs = taught(rows) if taught else None
            losses[rows] = -scores.gather(1, targets[rows]) if theirs is None else _divergences(scores, theirs)[:, None]
            if not any(ctx.needs_input_grad):
                continue
            if theirs is None:
                scores.exp_().scatter_add_(1, targets[rows], scores.new_full((len(scores), 1), -1))
            else:
                scores.exp_().sub_(theirs.exp_())
            scores.mul_(counted[rows])
            if to_features is not None:
                to_features[rows] = matmul(scores.to(weight.dtype), weight)
            if to_weight is not None:
                _add_product(to_weight, scores.T, features[rows])
            if to_bias is not None:
                to_bias += scores.sum(0)

        count = counted.sum().clamp(min=1)
        ctx.save_for_backward(to_features, to_weight, to_bias, count)
        ctx.mark_non_differentiable(likeliest)
        return losses.where(counted, 0).sum() / count, likeliest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, count = ctx.saved_tensors
        scale = upstream / count
        scaled = (None if gradient is None else gradient.to(scale.dtype) * scale for gradient in gradients)
        return *scaled, None, None, None
