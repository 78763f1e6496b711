"""The figures that bedrock-tricore 1.6.1 publishes, from an RTX 3060. Accuracies are in percent."""

# "reference" is its full model, "gpt2" its Transformer baseline, and the rest its ablations.
ACCURACY = {
    "two_hop": {"reference": 100, "no_engine_1": 5.55, "no_engine_2": 5.78, "no_engine_3": 16.48, "gpt2": 16.72},
    "bytecode": {"reference": 100, "gpt2": 19.63},
    "three_hop": {"reference": 100, "max_loops_1": 25.39, "gpt2": 23.83},
    "source_code": {"reference": 41.47, "gpt2": 28.15},
    "two_hop_small": {"reference": 100, "no_engine_1": 5.65, "no_engine_2": 5.55, "no_engine_3": 23.41, "gpt2": 25.08},
    "infix": {"reference": 100, "no_engine_1": 25.13, "gpt2": 25.01},
    "four_hop": {"reference": 100, "max_loops_2": 24.95, "max_loops_1": 25.73, "gpt2": 24.41},
    "mutation": {"reference": 99.30, "hebbian": 46.88, "no_engine_1": 37.89, "gpt2": 45.57},
}
PERPLEXITY = {"bytecode": {"reference": 3.17, "gpt2": 3.56}, "source_code": {"reference": 18.6, "gpt2": 19.4}}
# (track, arm, our metric, what it is, the published value as a fraction)
DETAILS = [
    *((x, "reference", "stretched_accuracy", "accuracy at 4× the gap", 1.0) for x in ACCURACY if "hop" in x),
    ("infix", "reference", "trace_gate_at_equals", "trace gate at `=`", 0.009),
    ("infix", "reference", "trace_gate_at_entities", "trace gate at entities", 0.909),
    ("four_hop", "reference", "last_hop_weight", "router's weight on hop 4", 0.988),
    ("mutation", "reference", "static_accuracy", "accuracy on static variables", 0.987),
    ("mutation", "reference", "hot_accuracy", "accuracy on hot variables", 0.999),
    ("mutation", "reference", "stale_confusion", "stale confusion", 0.0008),
    ("mutation", "hebbian", "stale_confusion", "stale confusion of the Hebbian write", 0.274),
]
