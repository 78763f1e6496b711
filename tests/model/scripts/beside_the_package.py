"""Loads a checkpoint's own code where tricore_hf is installed but has not been imported."""

import sys

import torch
from transformers import AutoModelForCausalLM

ids = torch.load("ids.pt")
remote = AutoModelForCausalLM.from_pretrained("folder", trust_remote_code=True)
assert "tricore_hf" not in sys.modules
operators = set()


def record_operators(graph, _inputs):
    operators.update(str(node.target) for node in graph.graph.nodes if str(node.target).startswith("tricore."))
    return graph


# The first call is compiled, so the kernels are found and imported while it is traced.
results = {"compiled": torch.compile(remote, fullgraph=True, backend=record_operators)(ids).logits}
results["operators"] = sorted(operators)

from tricore_hf import TriCoreForCausalLM, TriCoreStream  # noqa: E402

installed = AutoModelForCausalLM.from_pretrained("folder", trust_remote_code=False)
assert type(installed) is TriCoreForCausalLM
assert type(remote) is not TriCoreForCausalLM
for name, (first, second) in {"to installed": (remote, installed), "to remote": (installed, remote)}.items():
    cache = first(ids[:, :4]).past_key_values.detach()
    results[name] = {
        "streamed": TriCoreStream(second, cache.detach()).feed(ids[:, 4:]),
        "beams": second.generate(ids, past_key_values=cache, max_new_tokens=4, num_beams=2),
    }
torch.save(results, "results.pt")
