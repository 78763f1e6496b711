"""The model and the training that each kind of run has by default, as changes to the defaults of `Recipe`."""

from typing import Any

Settings = dict[str, Any]

# The block that does best on text. docs/results/ has the measurements.
TEXT_MODEL: Settings = {
    "num_hidden_layers": 4,
    "tie_word_embeddings": True,
    "max_loops": 0,
    "lookback": True,
    "gated_mlp": True,
    "use_token_gate_table": False,
    "gate_gain": 1.0,
    "text_init": True,
}
# For examples: a memory that does not decay, and that affects the loss from the first step.
RECALL_MODEL: Settings = TEXT_MODEL | {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    # Tied, the tokens that are seldom an answer all drift the same way, until the model cannot tell them apart.
    "tie_word_embeddings": False,
    "max_loops": 1,
    "readout_init": 4.0,
    "fast_decay_init": 30.0,
    "layer_decay_init": [1.5],
}
RECALL_TRAINING: Settings = {"context": 512, "steps": 1500, "learning_rate": 4e-3, "weight_decay": 0.01}
RECALL_TOKENIZER = 2048  # ids. Names and values are far easier to recall as single tokens.
FINE_TUNING: Settings = {
    "context": 256,
    "steps": 400,
    "max_epochs": 3.0,
    "learning_rate": 1e-3,
    "evaluations": 8,
    "keep_best": True,
}

_TRACK_TRAINING: Settings = {
    "batch_size": 64,
    "optimizer": "adamw",
    "learning_rate": 3e-3,
    "warmup_fraction": 0.0,
    "weight_decay": 0.01,
    "beta2": 0.999,
}
_PLAIN_BLOCK: Settings = {"use_token_gate_table": False, "fast_decay_init": 4.5}
_WITH_ROLES: Settings = {"discover_roles": True, "use_token_gate_table": True, "fast_decay_init": 30.0}
_TRACK_BASELINE: Settings = {"num_hidden_layers": 2, "mlp_ratio": 2.0}  # attention needs two layers to look anything up
# The largest state of 17,408 bytes that has one head. MQAR has no syntax, and so no roles.
_MQAR_MODEL: Settings = {
    "num_heads": 1,
    "head_dim": 64,
    "discover_roles": False,
    "use_token_gate_table": False,
    "tie_word_embeddings": True,
    "text_init": True,
    "gate_gain": 1.0,
    "trace_gate_init": 3.0,
    "readout_init": 64.0,
    "lookback": True,  # by which the write gate tells the pairs from the filler
    "dropout": 0.3,  # or the training rows are soon too easy to teach it that
}
# Each track's model and training.
_TRACKS: dict[str, tuple[Settings, Settings]] = {
    "two_hop": ({}, {"steps": 500}),
    "bytecode": ({}, {"steps": 450}),
    "three_hop": ({}, {"steps": 450}),
    "source_code": ({}, {"steps": 300, "batch_size": 32}),
    "two_hop_small": ({"hidden_size": 64}, {"steps": 350}),
    "infix": ({"hidden_size": 64}, {"steps": 350}),
    "four_hop": ({"max_loops": 3}, {"steps": 500}),
    "mutation": ({"hidden_size": 64}, {"steps": 400}),
    "eight_hop": ({"hidden_size": 256, "max_loops": 7}, {"steps": 700, "learning_rate": 1e-3}),
    "mqar": ({"hidden_size": 192, "max_loops": 0}, {"steps": 1600, "learning_rate": 4e-3, "batch_size": 16}),
}
# Nothing says that a user's task is a closed grammar, so it gets no token roles.
_OWN_TASK: tuple[Settings, Settings] = ({"hidden_size": 64, "num_hidden_layers": 2, "lookback": True}, {"steps": 1000})


def track_protocol(name: str, architecture: str) -> tuple[Settings, Settings]:
    """The settings of a track's model, and those of its training."""
    from tricore_hf.data.tasks.tracks import SOURCE_CODE_CONTEXT, track_task

    is_text = track_task(name) is None
    shape, training = _TRACKS.get(name, _OWN_TASK)
    model, training = {"architecture": architecture} | _PLAIN_BLOCK | shape, _TRACK_TRAINING | training
    if is_text:
        return model, training | {"context": SOURCE_CODE_CONTEXT}
    if architecture == "gpt2":
        return model | _TRACK_BASELINE, training
    roles = _WITH_ROLES if name in _TRACKS else {}
    return model | roles | (_MQAR_MODEL if name == "mqar" else {}), training
