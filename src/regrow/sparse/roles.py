"""The parts of a model that are not its to prune: adapters, and what it only consults, such as a teacher.

peft's modules are told by their attributes, since importing that package takes seconds.
"""

from torch import nn


def adapters(model: nn.Module) -> set[nn.Module]:
    """The modules in peft's adapters."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()) or (
                name == "prompt_encoder" and hasattr(module, "peft_config")
            ):
                found.update(child.modules())
    return found


def frozen_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that are frozen while others train, except the base under adapters, which is the model itself."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return set()
    adapted = [module for module in model.modules() if "peft_config" in vars(module) or "base_layer" in module._modules]
    bases = {part for module in adapted for part in module.modules()}
    return {module for module in model.modules() if not any(p.requires_grad for p in module.parameters())} - bases
