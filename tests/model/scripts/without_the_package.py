"""Uses the checkpoints in the working directory where only torch and transformers can be imported."""

import sys

sys.modules.update(dict.fromkeys(["tricore_hf", "numba", "triton", "accelerate", "datasets"]))

import torch  # noqa: E402
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification  # noqa: E402

ids, results = torch.load("ids.pt"), {}
for source in ("folder", "someone/tricore"):
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    results[source] = {
        "head_dim": AutoConfig.from_pretrained(source, trust_remote_code=True).head_dim,
        "hidden": AutoModel.from_pretrained(source, trust_remote_code=True)(ids).last_hidden_state,
        "logits": model(ids).logits,
        "beams": model.generate(ids, max_new_tokens=4, num_beams=2),
    }

classifier = AutoModelForSequenceClassification.from_pretrained("folder", num_labels=3, trust_remote_code=True)
classifier.save_pretrained("classifier")
classifier = AutoModelForSequenceClassification.from_pretrained("classifier", trust_remote_code=True)
results["classifier"] = classifier(ids).logits, classifier.score.weight

cache = type(model(ids).past_key_values).load("state.safetensors")
results["resumed"] = model(ids[:, 4:], past_key_values=cache).logits
model.save_pretrained("saved_again")
results["saved again"] = AutoModelForCausalLM.from_pretrained("saved_again", trust_remote_code=True)(ids).logits
torch.save(results, "results.pt")
