"""Prune a pretrained encoder to its largest weights, and see what that saves and how far its output moves.

python examples/hub_model.py [HUB_NAME_OR_FOLDER]
"""

import copy
import sys

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import regrow

name = sys.argv[1] if len(sys.argv) > 1 else "google/bert_uncased_L-2_H-128_A-2"
inputs = AutoTokenizer.from_pretrained(name)("Most of the weights can go.", return_tensors="pt")


@torch.no_grad()
def vectors(model):
    return model(**inputs).last_hidden_state


dense = AutoModel.from_pretrained(name, use_safetensors=True)
for density in (0.9, 0.5, 0.1):
    model = copy.deepcopy(dense)
    regrow.sparsify(model, density)  # to win back what is lost, go on training it with a Regrower
    weights = sum(layer.nonzeros for layer in model.modules() if isinstance(layer, regrow.SparseLinear))
    similarity = F.cosine_similarity(vectors(model), vectors(dense), dim=-1).mean()
    print(f"density {density}: {weights} weights in linear layers, similarity {similarity:.4f}")
