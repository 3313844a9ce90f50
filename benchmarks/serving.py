"""A shipped model's latency beside onnxruntime's and OpenVINO's, on the same weights with zeros filled in.

The weights are random, at density 0.1, and every output is checked against PyTorch's before anything is timed.
regrow's times are those of calling the transformers model, Python and all. A ratio is to the quickest peer in int8.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from harness import machine_line, markdown_table
from serving_peers import encoder_files, encoder_peer, gpt2_file, gpt2_reader
from torch import Tensor, nn

import regrow
from regrow.model.hub.causal import cached_reader

ENCODERS = ((768, 4), (384, 4), (768, (4, 1)), (768, 1))
SHAPES = ((1, 16), (1, 128), (8, 128))
DENSITY, PROMPT, NEW_TOKENS = 0.1, 16, 48
ROUNDS, SECONDS_A_TURN = 5, 0.06


def milliseconds(peers: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median over turns of each turn's median. A turn starts with a pause, in which idle threads stop spinning."""
    turns: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, run in peers.items():
            time.sleep(0.05 if torch.get_num_threads() > 1 else 0)
            times: list[float] = []
            while len(times) < 2 or sum(times) < SECONDS_A_TURN:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            turns[name].append(median(times[1:]))
    return {name: 1000 * median(times) for name, times in turns.items()}


def check(name: str, found: Any, expected: Tensor) -> None:
    error = float((torch.as_tensor(found) - expected).norm() / expected.norm())
    allowed = 1e-3 if "int8" not in name else 0.1 if "regrow" in name else 0.4  # the peers' scales are coarser
    assert error < allowed, f"{name} is off by {error:.2g} of PyTorch's output"


def pruned(make: Callable[[], Any], block: Any, scratch: Path) -> tuple[Any, dict[str, Any]]:
    """A model with zeros, and its shipped forms."""
    torch.manual_seed(0)
    model = make().eval()
    stack = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    regrow.sparsify(stack, DENSITY, block=block, init="magnitude")
    with TemporaryDirectory(dir=scratch) as folder:
        kinds = {"regrow int8": "int8", "regrow fp32": None}
        ours = {name: regrow.load(regrow.save(model, Path(folder, name), kind)) for name, kind in kinds.items()}
    regrow.densify(model)
    return model, ours


def bert(width: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 6, "num_labels": 77}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))


def gpt2() -> Any:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    model.transformer.ln_f.bias[:8] = 10  # the trained one has such outliers, which cost regrow time
    return model


def text(shape: tuple[int, int]) -> dict[str, Tensor]:
    return {"input_ids": torch.randint(30000, shape), "attention_mask": torch.ones(shape, dtype=torch.int64)}


def encoder_rows(scratch: Path, thread_counts: list[int]) -> Iterator[list[object]]:
    """A dense peer's speed does not depend on where the zeros are, so one of each width serves all blocks."""
    for width in dict(ENCODERS):
        models = {block: pruned(partial(bert, width), block, scratch) for w, block in ENCODERS if w == width}
        dense, _ = next(iter(models.values()))
        files = encoder_files(dense, scratch / f"bert-{width}", [text((1, 128)) for _ in range(8)])
        for threads, shape in ((threads, shape) for threads in thread_counts for shape in SHAPES):
            torch.set_num_threads(threads)
            inputs, runs = text(shape), {}
            few = {key: tensor[:1] for key, tensor in inputs.items()}
            expected = dense(**few).logits
            for name, file in files.items():
                runs[name] = partial(encoder_peer(name, file, threads, shape), inputs)
                check(name, runs[name]()[:1], expected)
            for block, (zeros, ours) in models.items():
                for name, model in ours.items():
                    runs[f"{name} {block}"] = partial(model, **inputs)
                    check(name, model(**inputs).logits[:1], zeros(**few).logits)
            times = milliseconds(runs, ROUNDS if shape[0] == 1 else 3)
            best = min(times[name] for name in files if "int8" in name)
            peers = [f"{times[name]:.3g}" if name in files else "" for name in PEERS]
            for block in models:
                ours = [times[f"regrow {kind} {block}"] for kind in ("fp32", "int8")]
                work = [width, block, threads, "{} x {}".format(*shape)]
                yield [*work, *peers, *(f"{each:.3g}" for each in ours), f"{best / ours[1]:.2f}x"]


PEERS = [f"{peer} {kind}" for kind in ("fp32", "int8") for peer in ("onnxruntime", "OpenVINO")]


def greedy(reader: Callable[[], Callable[[list[int]], Any]], prompt: list[int]) -> None:
    read, tokens = reader(), list(prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(int(torch.as_tensor(read(tokens)).numpy().argmax()))


def decoder_rows(scratch: Path, thread_counts: list[int]) -> Iterator[list[object]]:
    """Tokens a second: in a plain greedy loop, which is the same for all, and in transformers' `generate`."""
    models = {block: pruned(gpt2, block, scratch) for block in (1, 4)}
    dense, prompt = models[1][0], torch.randint(50000, (1, PROMPT))
    file, tokens = gpt2_file(dense, scratch / "gpt2"), prompt[0].tolist()
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    for threads in thread_counts:
        torch.set_num_threads(threads)
        readers = {"transformers": partial(cached_reader, dense), "onnxruntime int8": gpt2_reader(file, threads)}
        callers, references = {"transformers": dense}, dict.fromkeys(readers, dense)
        for block, (zeros, ours) in models.items():
            name = f"regrow int8, block {block}"
            callers[name], references[name] = ours["regrow int8"], zeros
            readers[name] = partial(cached_reader, callers[name])
        for name, reader in readers.items():
            read = reader()
            read(tokens[:-1])
            check(name, read(tokens), references[name](prompt).logits[0, -1])
        runs = {name: partial(greedy, reader, tokens) for name, reader in readers.items()}
        runs |= {f"generate {name}": partial(model.generate, prompt, **options) for name, model in callers.items()}
        rates = {name: f"{1000 * NEW_TOKENS / ms:.0f}" for name, ms in milliseconds(runs, 3).items()}
        yield from ([name, threads, rates[name], rates.get(f"generate {name}", "")] for name in readers)


def row_rows(scratch: Path, thread_counts: list[int]) -> Iterator[list[object]]:
    """One row through one layer of single weights."""
    for sizes in ((768, 3072), (3072, 768)):
        dense, x = nn.Linear(*sizes), torch.randn(1, sizes[0])
        sparse = copy.deepcopy(dense)
        regrow.sparsify(sparse, DENSITY, init="magnitude")
        with TemporaryDirectory(dir=scratch) as folder:
            int8 = regrow.load(regrow.save(sparse, folder, "int8"), model=nn.Linear(*sizes))
        check("regrow int8", int8(x), sparse(x))
        for threads in thread_counts:
            torch.set_num_threads(threads)
            layers = {"dense": dense, "fp32": sparse, "int8": int8}
            times = milliseconds({name: partial(layer, x) for name, layer in layers.items()})
            ratios = (f"{times['dense'] / times[name]:.1f}x" for name in ("fp32", "int8"))
            yield ["{} to {}".format(*sizes), threads, f"{1000 * times['dense']:.0f}", *ratios]


TABLES = {
    "encoders": (encoder_rows, ["Width", "Block", "Threads", "Tokens", *PEERS, "regrow fp32", "regrow int8", "Ratio"]),
    "decoder": (decoder_rows, ["GPT-2", "Threads", "Tokens a second", "In `generate`"]),
    "row": (row_rows, ["Layer", "Threads", "Dense fp32, microseconds", "regrow fp32", "regrow int8"]),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--keep", type=Path, help="a folder in which the peers' models stay for the next run")
    args = parser.parse_args()
    print(machine_line())
    with TemporaryDirectory() as scratch:
        for rows, header in map(TABLES.get, args.tables):
            print("\n" + markdown_table(header, []))
            for row in rows(args.keep or Path(scratch), args.threads):
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
