"""A transformers model in onnxruntime and in OpenVINO, in fp32 and int8, each at its best settings.

onnxruntime's optimiser finds attention only in the graphs of older versions of transformers. So the encoder is traced
in that form, and the decoder's graph is written with the optimiser's own fused operators.
"""

import math
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from regrow.model.hub.unpadded import parts_of
from torch import Tensor, nn

Inputs = Mapping[str, Tensor]
Peer = Callable[[Inputs], np.ndarray]


class ClassicEncoder(nn.Module):
    """A BERT or DistilBERT classifier or span model, on the same weights."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        body = self.model.base_model
        x = body.embeddings(input_ids)
        hidden = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        for layer in (body.encoder if hasattr(body, "encoder") else body.transformer).layer:
            parts = parts_of(layer)
            heads = (x.size(0), x.size(1), self.model.config.num_attention_heads, parts.head_size)
            q, k, v = (part(x).view(heads) for part in (parts.query, parts.key, parts.value))
            scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / math.sqrt(parts.head_size) + hidden
            mixed = (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
            x = parts.first_norm(parts.mix(mixed.reshape(x.size(0), x.size(1), self.model.config.hidden_size)) + x)
            x = parts.second_norm(parts.down(parts.activation(parts.up(x))) + x)
        if hasattr(self.model, "qa_outputs"):
            return self.model.qa_outputs(x).permute(2, 0, 1)
        return self.model.classifier(body.pooler(x))


def encoder_files(model: Any, folder: Path, calibration: list[Inputs]) -> dict[str, Path]:
    """Each peer's model, by its name. Files that are there already are kept."""
    names = {"onnxruntime fp32": "fused.onnx", "onnxruntime int8": "int8.onnx"}
    if find_spec("openvino") and find_spec("nncf"):
        names |= {"OpenVINO fp32": "plain.onnx", "OpenVINO int8": "int8.xml"}
    files, plain = {name: folder / file for name, file in names.items()}, folder / "plain.onnx"
    if all(file.exists() for file in files.values()):
        return files
    folder.mkdir(parents=True, exist_ok=True)
    keys = ["input_ids", "attention_mask"]
    example, axes = tuple(calibration[0][key] for key in keys), {key: {0: "batch", 1: "length"} for key in keys}
    options = {"input_names": keys, "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(ClassicEncoder(model).eval(), example, plain, **options)
    fused = optimize_model(str(plain), "bert", model.config.num_attention_heads, model.config.hidden_size)
    found = fused.get_fused_operator_statistics()
    assert found["Attention"] == found["BiasGelu"] == model.config.num_hidden_layers, found
    fused.save_model_to_file(str(files["onnxruntime fp32"]))
    _quantize(files["onnxruntime fp32"], files["onnxruntime int8"])
    if "OpenVINO int8" in files:
        import nncf
        import openvino

        samples = nncf.Dataset([{key: inputs[key].numpy() for key in keys} for inputs in calibration])
        int8 = nncf.quantize(openvino.Core().read_model(plain), samples, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(int8, files["OpenVINO int8"], compress_to_fp16=False)
    return files


def encoder_peer(name: str, file: Path, threads: int, shape: tuple[int, int] | None = None) -> Peer:
    """OpenVINO is quicker with a fixed `shape`. In int8 it may compute the rest in bf16, where the processor can."""
    if name.startswith("onnxruntime"):
        session = _session(file, threads)
        return lambda inputs: session.run(None, {key: tensor.numpy() for key, tensor in inputs.items()})[0]
    import openvino

    core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = core.read_model(file)
    if shape:
        model.reshape({port.any_name: shape for port in model.inputs})
    settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if name.endswith("fp32") else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer({key: tensor.numpy() for key, tensor in inputs.items()})[0]


def gpt2_file(model: Any, folder: Path) -> Path:
    """GPT-2 with a cache, in int8 with its output head. It gives the last token's logits."""
    int8, config = folder / "int8.onnx", model.config
    if int8.exists():
        return int8
    weights = {key.removeprefix("transformer."): tensor.numpy() for key, tensor in model.state_dict().items()}
    weights |= {"lm_head.weight": weights["lm_head.weight"].T.copy(), "last": np.array(-1)}
    nodes = []

    def node(kind: str, inputs: list[str], outputs: list[str] | None = None, **attributes: Any) -> str:
        outputs = outputs or [f"value{len(nodes)}"]
        domain = "com.microsoft" if kind in ("Attention", "FastGelu") else ""
        nodes.append(onnx.helper.make_node(kind, inputs, outputs, f"node{len(nodes)}", domain=domain, **attributes))
        return outputs[0]

    def norm(x: str, name: str) -> str:
        return node("LayerNormalization", [x, f"{name}.weight", f"{name}.bias"], epsilon=config.layer_norm_epsilon)

    def added(x: str, value: str, name: str) -> str:
        return node("Add", [x, node("Add", [node("MatMul", [value, f"{name}.weight"]), f"{name}.bias"])])

    x = node("Add", [node("Gather", ["wte.weight", "tokens"]), node("Gather", ["wpe.weight", "positions"])])
    for i in range(config.n_layer):
        inputs = [norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn.weight", f"h.{i}.attn.c_attn.bias", "", f"past{i}"]
        mixed = node("Attention", inputs, [f"mixed{i}", f"present{i}"], num_heads=config.n_head, unidirectional=1)
        x = added(x, mixed, f"h.{i}.attn.c_proj")
        wide = node("MatMul", [norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc.weight"])
        x = added(x, node("FastGelu", [wide, f"h.{i}.mlp.c_fc.bias"]), f"h.{i}.mlp.c_proj")
    node("MatMul", [norm(node("Gather", [x, "last"], axis=1), "ln_f"), "lm_head.weight"], ["logits"])

    port, floats, layers = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT, range(config.n_layer)
    inputs = [port(name, onnx.TensorProto.INT64, [1, "length"]) for name in ("tokens", "positions")]
    inputs += [port(f"past{i}", floats, [2, 1, config.n_head, "past", config.n_embd // config.n_head]) for i in layers]
    outputs = [port(name, floats, None) for name in ("logits", *(f"present{i}" for i in layers))]
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "gpt2", inputs, outputs, stored)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    folder.mkdir(parents=True, exist_ok=True)
    _quantize(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), int8)
    return int8


def gpt2_reader(file: Path, threads: int) -> Callable[[], Callable[[list[int]], np.ndarray]]:
    """Makes functions from a growing text to the logits of its next token."""
    session = _session(file, threads)
    pasts = session.get_inputs()[2:]

    def reader() -> Callable[[list[int]], np.ndarray]:
        cache = {port.name: np.zeros([*port.shape[:3], 0, port.shape[4]], np.float32) for port in pasts}

        def read(tokens: list[int]) -> np.ndarray:
            past = cache["past0"].shape[3]
            inputs = {"tokens": np.array([tokens[past:]]), "positions": np.arange(past, len(tokens))[None]}
            logits, *presents = session.run(None, inputs | cache)
            cache.update(zip(cache, presents, strict=True))
            return logits[0]

        return read

    return reader


def _quantize(model: Any, to: Path) -> None:
    quantize_dynamic(model, to, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def _session(file: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
