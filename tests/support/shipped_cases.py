"""Tiny transformers models with sparse layers, and inputs for them."""

import torch
import transformers

import regrow

VOCABULARY = 101
_ENCODER = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 72}
_TEXT = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0}
_DECODER = _ENCODER | _TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
MODELS = {
    "bert": ("BertForSequenceClassification", _ENCODER | _TEXT),
    "roberta": ("RobertaForMaskedLM", _ENCODER | _TEXT | {"hidden_act": "relu"}),
    "distilbert": (
        "DistilBertForQuestionAnswering",
        _ENCODER | _TEXT | {"hidden_dim": 72},
    ),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}),
    "gpt2": (
        "GPT2LMHeadModel",
        _TEXT | _ENCODER | {"bos_token_id": 1, "eos_token_id": 1},
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "electra": ("ElectraForSequenceClassification", _ENCODER | _TEXT),
}


def sparse_model(name, block=1, **changes):
    kind, fields = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**fields | changes)).eval()
    with torch.no_grad():  # or a norm or a bias that is left out would go unseen
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    regrow.sparsify(model.base_model, 0.4, block=block, init="magnitude")
    return model


def inputs_for(name, lengths=(37, 5, 21), left=False):
    generator = torch.Generator().manual_seed(1)
    if name == "vit":
        return {"pixel_values": torch.randn(len(lengths), 3, 16, 16, generator=generator)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(2, VOCABULARY, mask.shape, generator=generator)
    mask = mask.flip(1) if left else mask
    return {"input_ids": tokens * mask, "attention_mask": mask}


def real_outputs(model, inputs):
    """The first output, without the places of padding."""
    output = model(**inputs)[0]
    mask = inputs.get("attention_mask")
    return output[mask.bool()] if mask is not None and output.shape[:2] == mask.shape else output


def shipped(model, folder, quantize=None):
    return regrow.load(regrow.save(model, folder, quantize))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())
