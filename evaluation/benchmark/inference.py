"""The calls for inference, with models in the recipes' shapes. Each function returns {contender: call}."""

from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import pipeline as make_pipeline

from evaluation.benchmark import llama_cpp, memory_limit
from evaluation.benchmark.contenders import Calls, generate_from_caches
from evaluation.benchmark.models import Precision, Size, loaded, scratch, tokenizer
from evaluation.study.decode_profile import PreallocatedCache
from evaluation.timing import Call, SelfTimed, seconds_of
from tricore_hf import TriCoreStream, export_onnx
from tricore_hf.devices import has_fast_bf16

WINDOW = 512


def _ids(size: Size, rows: int, length: int) -> Tensor:
    return torch.randint(size.vocab_size, (rows, length))


def _on_one_thread(call: Call) -> object:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return call()
    finally:
        torch.set_num_threads(threads)


def _gpt2(size: Size, precision: Precision, device: torch.device) -> Any:
    """In fp32 on a processor that only emulates bf16, which would make it several times slower."""
    return loaded("gpt2", size, precision if has_fast_bf16(device) else "fp32")


def _gpt2_forms(size: Size, decode: Call) -> Calls:
    call = torch.inference_mode()(decode)
    return {"gpt2": call} | ({} if size.is_large else {"gpt2, 1 thread": partial(_on_one_thread, call)})


def generate(size: Size, precision: Precision, rows: int, context: int, steps: int, device: torch.device) -> Calls:
    model, gpt2 = loaded("tricore", size, precision), _gpt2(size, precision, device)
    ours, theirs = generate_from_caches(model.to(device), gpt2.to(device), rows, context, steps).values()
    return {"tricore": ours, **_gpt2_forms(size, theirs)}


def stream_generate(size: Size, context: int, device: torch.device) -> Calls:
    stream = TriCoreStream(loaded("tricore", size, "fp32"))
    stream.feed(_ids(size, 1, context))
    calls = generate(size, "fp32", 1, context, size.steps, device)
    return calls | {"tricore": lambda: list(stream.generate(size.steps, temperature=0))}


def pipeline(size: Size, device: torch.device) -> Calls:
    """From a prompt of one token, which is as much as GPT-2's preallocated cache takes at once."""

    def build(name: str) -> Any:
        generator = make_pipeline(
            "text-generation", loaded(name, size, "fp32"), tokenizer=tokenizer(size), device=device
        )
        return partial(generator, "a", max_new_tokens=size.steps, do_sample=False)

    ours, theirs = build("tricore"), build("gpt2")
    keys_and_values = PreallocatedCache(theirs.func.model.config, 1, 0, size.steps, device)
    return {"tricore": ours, **_gpt2_forms(size, lambda: theirs(**keys_and_values.rewound()))}


def stream(size: Size, precision: Precision, rows: int, device: torch.device) -> Calls:
    model = loaded("tricore", size, precision)
    ours, tokens = TriCoreStream(model), cycle(_ids(size, 1024, rows)[..., None])
    limit = {memory_limit.NAME: memory_limit.limit(model, device)} if size.is_large and rows == 1 else {}
    return {"tricore": lambda: ours.feed(next(tokens)), **limit, **llama_cpp.decode(size, precision, rows)}


def prefill(size: Size, device: torch.device) -> Calls:
    """A window into an empty state, with the logits of its last token only."""

    def feed(precision: Precision) -> Tensor:
        return TriCoreStream(loaded("tricore", size, precision)).feed(_ids(size, 1, WINDOW))

    precisions: tuple[Precision, ...] = ("fp32", "bf16", "int8")
    return {f"tricore, {x}": partial(feed, x) for x in precisions} | llama_cpp.prefill(size, "int8", WINDOW)


def _read_windows(gpt2: Any, ids: Tensor) -> Tensor:
    return gpt2(ids, use_cache=False, logits_to_keep=1).logits


def _score_windows(gpt2: Any, ids: Tensor) -> Tensor:
    logits = gpt2(ids, use_cache=False).logits.flatten(0, 1).float()
    return -functional.cross_entropy(logits, ids.roll(-1, 1).flatten(), reduction="none").view_as(ids)[:, :-1]


def long_row(size: Size, precision: Precision, length: int, scores: bool, device: torch.device) -> Calls:
    """Reading or scoring. GPT-2 takes the row in windows that do not overlap."""
    ids, ours = _ids(size, 1, length), TriCoreStream(loaded("tricore", size, precision))
    theirs = partial(_score_windows if scores else _read_windows, _gpt2(size, precision, device))

    @torch.inference_mode()
    def in_batches(windows: int) -> list[Tensor]:
        return list(map(theirs, ids.view(-1, WINDOW).split(windows)))

    forms = {f"gpt2, {x} at a time": partial(in_batches, x) for x in (1, 4, 16)}
    return {"tricore": partial(ours.score if scores else ours.feed, ids), **forms}


@cache
def _exported(size: Size, precision: Precision, device: torch.device) -> tuple[Path, float]:
    """The file, and the seconds that it took."""
    path, quantize = scratch() / "model.onnx", precision if precision in ("int8", "int4") else None
    return path, seconds_of(partial(export_onnx, loaded("tricore", size, "fp32"), path, quantize), device)


def onnx_export(size: Size, device: torch.device) -> Calls:
    return {"tricore": SelfTimed(lambda: _exported(size, "fp32", device)[1])}


def onnx_step(size: Size, precision: Precision, device: torch.device) -> Calls:
    """The exported step on as many threads as torch has, with its new state fed back."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_exported(size, precision, device)[0], options)
    state = {x.name: torch.zeros(1, *x.shape[1:]).numpy() for x in session.get_inputs()[1:]}
    tokens = cycle(_ids(size, 1024, 1)[..., None].numpy())

    def feed() -> None:
        state.update(zip(list(state), session.run(None, {"input_ids": next(tokens), **state})[1:], strict=True))

    return {"tricore": feed, **llama_cpp.decode(size, precision, 1)}
