"""Typed recipes: everything that decides a run's result. Their defaults are the recipe for text."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Self

from tricore_hf.data.task import Task
from tricore_hf.data.tracks import SOURCE_CODE_CONTEXT, get_task, get_track

Architecture = Literal["tricore", "gpt2", "mamba2", "gated_deltanet"]
_TEXT_OPTIONS = ("text_column", "text_config", "text_split", "validation_text", "validation_split", "tokenizer")
# The data may have moved, and is recognised by its content. The other settings only trade time for memory.
_FREE_ON_RESUME = {
    "text",
    *_TEXT_OPTIONS,
    "dataset",
    "model",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "compile",
    "cuda_graph",
}


def _require_at_least(minimum: float, recipe: object, *names: str) -> None:
    for name in names:
        value = getattr(recipe, name)
        if not minimum <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of at least {minimum}, got {value}.")


@dataclass(frozen=True)
class ModelRecipe:
    """The model to train.

    Args:
        architecture: TriCore, or a baseline.
        hidden_size: The width.
        num_hidden_layers: The depth.
        num_heads: Heads in each layer.
        head_dim: TriCore's head size. By default the width over the heads.
        max_loops: TriCore's number of re-reads.
        mlp_ratio: The MLP's width over the model's, in GPT-2 and Gated DeltaNet.
        dropout: The share of the embeddings and of each block's outputs that training drops.
        tie_word_embeddings: Whether the head shares the embedding's weights.
        discover_roles: Whether to find token roles in the training samples. It suits closed grammars, not text.
        use_token_gate_table: Whether each token id has learned gate offsets.
        role_penalty: What a role subtracts from its gate's logit. null closes the gate exactly.
        gate_gain: What the learned gate offsets are multiplied by.
        fast_decay_init: Initial logit of the memory's decay, as one value or one per head.
        zero_init_offsets: Whether the address, hop and gate offsets start at zero.
        trace_gate_init: Initial logit of the trace gate.
        readout_init: How many times larger than usual the projection of what the memory recalls starts.
        orthogonal_init: Whether the embeddings and the address projection start orthogonal.
        text_init: Whether to start with small embeddings and block outputs, and summaries of every length.
        enable_surprise_gate: Ablation flag for the surprise, write and trace gates.
        enable_fast_weight: Ablation flag for the memory.
        enable_adaptive_loop: Ablation flag for the re-reads and the readout MLP.
        enable_delta_rule: Ablation flag; false makes the write Hebbian.
        lookback: Whether TriCore's addresses, gates and readout also see the summary from before the token.
        gated_mlp: Whether TriCore's readout MLP is a SwiGLU that also sees the block's input.
    """

    architecture: Architecture = "tricore"
    hidden_size: int = 128
    num_hidden_layers: int = 4
    num_heads: int = 4
    head_dim: int | None = None
    max_loops: int = 2
    mlp_ratio: float = 4.0
    dropout: float = 0.0
    tie_word_embeddings: bool = False
    discover_roles: bool = False
    use_token_gate_table: bool = False
    role_penalty: float | None = None
    gate_gain: float = 8.0
    fast_decay_init: float | list[float] = 4.5
    zero_init_offsets: bool = True
    trace_gate_init: float = 0.0
    readout_init: float = 1.0
    orthogonal_init: bool = False
    text_init: bool = False
    enable_surprise_gate: bool = True
    enable_fast_weight: bool = True
    enable_adaptive_loop: bool = True
    enable_delta_rule: bool = True
    lookback: bool = False
    gated_mlp: bool = False

    def __post_init__(self) -> None:
        _require_at_least(1, self, "hidden_size", "num_hidden_layers", "num_heads", "mlp_ratio")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and less than 1, got {self.dropout}.")


@dataclass(frozen=True)
class Recipe:
    """What to train on, and how. With a track, the defaults are that track's protocol instead of those shown.

    Args:
        track: A built-in track, such as mutation.
        task: Changes to the track's task, as in `--task.gap 48`.
        curriculum: Easier tasks to train on first and in turn, each as changes to the task: `[{nops: 0}, {nops: 2}]`.
        curriculum_fraction: The share of the steps that they divide equally.
        dataset: A folder or Hub repository written by `tricore data`, to take the track's rows from.
        text: What to train on instead: a text, gzip, JSONL, CSV or Parquet file, a folder of them, or a Hub dataset.
        text_column: The column of a table to read. By default `text`, or else the only one that holds text.
        text_config: The dataset's config.
        text_split: The dataset's split. By default `train`.
        text_max_tokens: Read only this many tokens from the start of `text`, its held-out end included.
        tokenizer: A Hub or local tokenizer for `text`, such as openai-community/gpt2. By default bytes.
        validation_fraction: The share at the end of `text` that is held out.
        validation_text: Data to validate on instead of that share.
        validation_split: A split to validate on instead, of `validation_text` or else of `text`.
        validation_max_tokens: Score at most this many held-out tokens of text.
        context: Tokens in each row of text.
        steps: Optimizer steps.
        batch_size: Rows in each step, over all processes.
        optimizer: muon takes the blocks' large matrices, and leaves the other weights to AdamW.
        learning_rate: The peak rate, from which a cosine leads down to 0.
        warmup_fraction: The share of the steps over which the rate first rises.
        weight_decay: The decoupled weight decay.
        decay_all_weights: Whether weight decay also reaches norms, biases and the decay and rate parameters.
        beta2: AdamW's second-moment decay.
        max_grad_norm: The gradient norm to clip at.
        mixed_precision: By default whatever `accelerate launch` was given, and otherwise none.
        gradient_accumulation_steps: In how many parts each process takes its share of a batch, to save memory.
        gradient_checkpointing: Whether to recompute each block in the backward pass, to save memory.
        compile: Whether to compile the blocks, which repays its start-up time on large models.
        cuda_graph: Whether to replay the whole step as a CUDA graph. By default, for small recipes on one GPU.
        evaluations: How many times to validate during training.
        seed: Seeds the weights and the training data.
    """

    track: str | None = None
    task: dict[str, int] = field(default_factory=dict)
    curriculum: list[dict[str, int]] = field(default_factory=list)
    curriculum_fraction: float = 0.5
    dataset: str | None = None
    text: str | None = None
    text_column: str | None = None
    text_config: str | None = None
    text_split: str | None = None
    text_max_tokens: int | None = None
    tokenizer: str | None = None
    validation_fraction: float = 0.1
    validation_text: str | None = None
    validation_split: str | None = None
    validation_max_tokens: int = 4_000_000
    context: int = 128
    model: ModelRecipe = field(default_factory=ModelRecipe)
    steps: int = 2000
    batch_size: int = 8
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 3e-3
    warmup_fraction: float = 0.05
    weight_decay: float = 0.1
    decay_all_weights: bool = False
    beta2: float = 0.99
    max_grad_norm: float = 1.0
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None
    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = False
    compile: bool = False
    cuda_graph: bool | None = None
    evaluations: int = 4
    seed: int = 42

    def __post_init__(self) -> None:
        if (self.track is None) == (self.text is None):
            raise ValueError("Give exactly one of --track and --text.")
        if self.dataset is not None and self.track is None:
            raise ValueError("--dataset needs the --track to read from it.")
        for name in (*_TEXT_OPTIONS, "text_max_tokens"):
            if self.text is None and getattr(self, name) is not None:
                raise ValueError(f"--{name} goes with --text, and a track brings its own data.")
        if self.track is not None and self.validation_fraction != Recipe.validation_fraction:
            raise ValueError("--validation_fraction goes with --text, and a track has its own held-out data.")
        if not self.is_text and self.context != Recipe.context:
            raise ValueError("--context is for text. A task's length follows from its --task options.")
        _require_at_least(2, self, "validation_max_tokens")
        if self.text_max_tokens is not None:
            _require_at_least(2, self, "text_max_tokens")
        if self.task:
            if self.track is None:
                raise ValueError("--task changes a track's task, and text has none.")
            get_task(self.track, self.task)
        if self.curriculum:
            self._check_curriculum()
        _require_at_least(1, self, "context", "steps", "batch_size", "gradient_accumulation_steps")
        _require_at_least(0, self, "warmup_fraction", "weight_decay", "evaluations", "seed")
        _require_at_least(1e-12, self, "learning_rate", "max_grad_norm")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1, got {self.validation_fraction}.")
        if self.warmup_fraction > 1:
            raise ValueError(f"warmup_fraction is a share of the steps, at most 1, got {self.warmup_fraction}.")

    def _check_curriculum(self) -> None:
        if self.is_text or self.dataset is not None:
            raise ValueError("--curriculum needs a synthetic track's generator, and cannot use text or a --dataset.")
        if not 0 < self.curriculum_fraction <= 1:
            raise ValueError(f"curriculum_fraction must be above 0 and at most 1, got {self.curriculum_fraction}.")
        *stages, last = self.tasks()
        for stage in stages:
            if stage.token_names() != last.token_names():
                raise ValueError(f"The curriculum's {stage} has other tokens than {last}. They must be the same.")

    def tasks(self) -> list[Task]:
        """A synthetic track's tasks in the order of training. The last is the one that is scored."""
        return [get_task(str(self.track), self.task | changes) for changes in (*self.curriculum, {})]

    @property
    def is_text(self) -> bool:
        return self.track is None or get_track(self.track).task is None

    @classmethod
    def for_track(cls, name: str, architecture: Architecture = "tricore") -> Self:
        """A track's protocol."""
        track = get_track(name)
        model = ModelRecipe(architecture, track.hidden_size, num_hidden_layers=1, max_loops=track.max_loops)
        recipe = cls(
            track=name,
            model=model,
            steps=track.steps,
            batch_size=track.batch_size,
            learning_rate=track.learning_rate,
            warmup_fraction=0.0,
            weight_decay=0.01,
            beta2=0.999,
        )
        if track.task is None:
            return replace(recipe, context=SOURCE_CODE_CONTEXT)
        if architecture == "gpt2":
            return recipe.changed(model={"num_hidden_layers": 2, "mlp_ratio": 2.0})
        roles = {"discover_roles": True, "use_token_gate_table": True, "fast_decay_init": 30.0}
        return recipe.changed(model={**roles, **track.tricore})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "model": ModelRecipe(**values["model"])})

    def check_continues(self, earlier: Self) -> None:
        """Raise unless a run of `earlier` that goes on under this recipe is still the same run."""
        now, before = (asdict(x) | {f"model.{k}": v for k, v in asdict(x.model).items()} for x in (self, earlier))
        now["mixed_precision"] = self.mixed_precision or earlier.mixed_precision
        names = [name for name in now if name not in _FREE_ON_RESUME and now[name] != before[name]]
        if names:
            changes = "; ".join(f"{name} was {before[name]} and is now {now[name]}" for name in names)
            raise ValueError(f"Cannot resume with a different recipe: {changes}.")

    def changed(self, model: Mapping[str, Any] | None = None, **changes: Any) -> Self:
        """A copy with some fields replaced, those of the model included."""
        return replace(self, model=replace(self.model, **model or {}), **changes)


@dataclass(frozen=True)
class RunOptions:
    """Where and how a recipe runs. None of this changes the result.

    Args:
        output_dir: The folder for the model and its run record.
        overwrite: Whether to replace a run that is already there.
        resume: Whether to go on from the folder's checkpoint, if it has one.
        checkpoint_seconds: How long to train between checkpoints.
        trackers: accelerate's trackers to log to, as in `--trackers [tensorboard]`.
        progress: Whether to show a progress bar.
    """

    output_dir: str
    overwrite: bool = False
    resume: bool = False
    checkpoint_seconds: float = 120.0
    trackers: list[str] = field(default_factory=list)
    progress: bool = True

    def __post_init__(self) -> None:
        _require_at_least(0, self, "checkpoint_seconds")
        if self.overwrite and self.resume:
            raise ValueError("Give --overwrite or --resume, not both.")
