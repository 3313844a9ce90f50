"""`from_pretrained` for a shipped folder. Importing this registers it, as a quantisation method of transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_TABLES = ("_modules", "_parameters", "_buffers", "all_tied_weights_keys")


@register_quantization_config("regrow")
class ShippedConfig(QuantizationConfigMixin):
    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


@register_quantizer("regrow")
class ShippedLoader(HfQuantizer):
    """transformers builds the model without weights. Its layers are hidden while it loads, and then we fill them."""

    requires_calibration = True  # which refuses to quantise an ordinary model on the fly
    is_trainable = False

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that sees the config before the weights are looked for."""
        from regrow.runs.shipped import WEIGHTS

        config.transformers_weights = WEIGHTS
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        from regrow.runs.shipped import read_shipped

        with torch.device("cpu"):
            self.shipped = read_shipped(Path(kwargs["checkpoint_files"][0]).parent)
        self.hidden = {table: vars(model)[table] for table in _TABLES}
        vars(model).update({table: {} for table in _TABLES}, initialize_weights=lambda: None)
        model.stand_in = nn.Parameter(torch.empty(0))  # transformers asks a parameter for the model's device
        model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_missing = {".*"}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from regrow.model.hub.weights import fill

        vars(model).update(self.hidden)
        del model.initialize_weights, model.config.transformers_weights
        self.remove_quantization_config(model)  # from here on it is what `regrow.load` gives
        model.tie_weights()
        fill(model, self.shipped, "load it as the class that its config names")
        return model
