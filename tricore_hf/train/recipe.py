"""Typed recipes: everything that decides a run's result, grouped by job. Their defaults are the recipe for text.

This module imports nothing heavy at its top, because `tricore train --help` is made from it.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from tricore_hf.data.corpus.options import TextOptions
from tricore_hf.data.examples.options import ExampleOptions
from tricore_hf.train.model_recipe import ModelRecipe, require_between
from tricore_hf.train.protocols import TEXT_MODEL, track_protocol

if TYPE_CHECKING:
    from tricore_hf.data.tasks.task import Task

LONGEST_PIECE = 2048  # tokens of an example that are trained on at once, unless the recipe says otherwise


@dataclass(frozen=True, kw_only=True)
class TrackOptions:
    """Generated tasks. With a track, the defaults of all options are that track's own instead of those shown.

    Args:
        track: A generated task to train on: a built-in track such as mutation, or your own class as module:Class.
        task: Changes to the track's task, as in `--task.gap 48`.
        curriculum: Easier tasks to train on first and in turn, each as changes to the task: `[{nops: 0}, {nops: 2}]`.
        curriculum_fraction: The share of the steps that they divide equally.
        dataset: A folder or Hub repository written by `tricore data`, to take the track's rows from.
    """

    track: str | None = None
    task: dict[str, int] = field(default_factory=dict)
    curriculum: list[dict[str, int]] = field(default_factory=list)
    curriculum_fraction: float = 0.5
    dataset: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    """Where training starts, how long it goes on, and what it keeps.

    Args:
        init_from: A model to fine-tune: a run, a TriCore folder or a Hub repository. It brings its shape and its
            tokenizer, and defaults that suit fine-tuning.
        steps: The number of optimizer steps.
        minutes: Train for this long instead of for a number of steps.
        max_epochs: Take fewer steps, if `steps` would read the text or the examples more often than this.
        batch_size: The number of sequences in each step, over all processes.
        context: The number of tokens in each sequence of text, or in each row that examples are packed into.
        carry_windows: Read text in stretches of this many sequences, one a step, and carry the state from each to the
            next. Gradients still stop at a sequence's start.
        schedule: How the learning rate falls to 0 after the warm-up. cosine falls all along. hold stays at the peak
            until `decay_fraction` of the steps are left, so that `--resume` with more `--steps` can extend the run.
        warmup_fraction: The share of the steps over which the learning rate first rises.
        decay_fraction: The share of the steps over which the hold schedule falls.
        evaluations: How many times to validate during training.
        keep_best: Whether to keep the weights that validated best instead of the last ones.
        seed: Seeds the weights and the order of the training data.
    """

    init_from: str | None = None
    steps: int = 2000
    minutes: float | None = None
    max_epochs: float | None = None
    batch_size: int = 8
    context: int = 128
    carry_windows: int = 1
    schedule: Literal["cosine", "hold"] = "cosine"
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.3
    evaluations: int = 4
    keep_best: bool = False
    seed: int = 42


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer.

    Args:
        optimizer: muon takes the blocks' large matrices, and leaves the other weights to AdamW.
        learning_rate: The peak learning rate.
        weight_decay: The decoupled weight decay.
        decay_all_weights: Whether weight decay also reaches norms, biases and the decay and rate parameters.
        beta2: AdamW's second-moment decay.
        max_grad_norm: The gradient norm to clip at.
        mixed_precision: By default whatever `accelerate launch` was given. Otherwise text trains in bf16 where the
            device is faster in it, and everything else in fp32. fp16 is for GPUs: a CPU uses fp32 instead.
    """

    optimizer: Literal["adamw", "muon"] = "muon"
    learning_rate: float = 6e-3
    weight_decay: float = 0.1
    decay_all_weights: bool = False
    beta2: float = 0.99
    max_grad_norm: float = 1.0
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    """Time and memory. These may change when a run is resumed.

    Args:
        gradient_accumulation_steps: In how many parts each process takes its share of a batch, to save memory.
        gradient_checkpointing: Whether to recompute each block in the backward pass, to save memory.
        piece_length: Train on longer sequences in pieces of this many tokens, each recomputed in the backward pass. The
            gradients stay exact. By default 2,048 for examples, and no limit for anything else.
        compile: Whether to compile the blocks, which repays its start-up time on large models.
        cuda_graph: Whether to replay the whole step as a CUDA graph. By default, for small recipes on one GPU.
    """

    gradient_accumulation_steps: int = 1
    gradient_checkpointing: bool = False
    piece_length: int | None = None
    compile: bool = False
    cuda_graph: bool | None = None


# The options that may name a file or a folder.
LOCATIONS: tuple[str, ...] = ("text", "validation_text", "examples", "validation_examples", "background", "dataset")
LOCATIONS += ("tokenizer", "init_from")
_LIMITS_OF_TEXT = {"text_max_tokens", "validation_fraction", "validation_max_tokens"}
# The data and the parent may have moved, and are recognised by their content.
_FREE_ON_RESUME = {x.name for x in fields(TextOptions) + fields(SpeedOptions)} - _LIMITS_OF_TEXT
_FREE_ON_RESUME |= {*LOCATIONS, "prompt_column", "completion_column", "messages_column"}


@dataclass(frozen=True, kw_only=True)
class Recipe(SpeedOptions, OptimizerOptions, ScheduleOptions, TextOptions, ExampleOptions, TrackOptions):
    """What to train on, and how. Each option is an attribute, and those of the model are in `model`."""

    model: ModelRecipe = field(default_factory=lambda: ModelRecipe(**TEXT_MODEL))

    def __post_init__(self) -> None:
        if [self.track, self.text, self.examples].count(None) != 2:
            raise ValueError("Give exactly one of --track, --text and --examples.")
        self.check_text_options(self.examples is not None)
        self.check_example_options()
        self._check_state_options()
        require_between(1, math.inf, self, "context", "steps", "batch_size", "gradient_accumulation_steps")
        require_between(0, math.inf, self, "weight_decay", "background_penalty")
        require_between(1e-12, math.inf, self, "learning_rate", "max_grad_norm", "minutes", "max_epochs")
        require_between(0, 1, self, "warmup_fraction", "decay_fraction", "beta2")
        require_between(0, 100_000, self, "evaluations")
        require_between(0, 2**63 - 1, self, "seed")
        if self.keep_best and not self.evaluations:
            raise ValueError("--keep_best chooses among the validations, so --evaluations 0 needs --keep_best false.")
        if self.schedule != "hold" and self.decay_fraction != ScheduleOptions.decay_fraction:
            raise ValueError("--decay_fraction goes with --schedule hold.")
        self._check_track()

    def _check_state_options(self) -> None:
        require_between(1, math.inf, self, "carry_windows", "piece_length")
        if self.carry_windows > 1 and not self.is_text:
            raise ValueError("--carry_windows is for text. Each example, and each sample of a track, starts afresh.")
        if self.model.architecture == "tricore" and self.background_penalty != 1 and not self.model.write_penalty:
            raise ValueError("--background_penalty multiplies --model.write_penalty, which is 0.")
        if self.model.architecture != "tricore" and (self.carry_windows > 1 or self.piece_length is not None):
            raise ValueError("--carry_windows and --piece_length need TriCore's state, and this is a baseline.")

    def _check_track(self) -> None:
        if self.dataset is not None and self.track is None:
            raise ValueError("--dataset needs the --track to read from it.")
        if self.task and self.track is None:
            raise ValueError("--task changes a track's task, and text has none.")
        if self.is_task and self.context != ScheduleOptions.context:
            raise ValueError("--context is for text. A task's length follows from its --task options.")
        if self.is_task and self.max_epochs is not None:
            raise ValueError("--max_epochs is for text. A task makes fresh samples at every step.")
        if self.curriculum and (not self.is_task or self.dataset is not None or self.minutes is not None):
            raise ValueError("--curriculum needs a synthetic track's generator, and no text, --dataset or --minutes.")
        if not 0 < self.curriculum_fraction <= 1:
            raise ValueError(f"curriculum_fraction must be above 0 and at most 1, got {self.curriculum_fraction}.")
        if not self.curriculum and self.curriculum_fraction != TrackOptions.curriculum_fraction:
            raise ValueError("--curriculum_fraction goes with --curriculum.")
        if self.task or self.curriculum:
            *stages, last = self.tasks()
            for stage in stages:
                if stage.token_names() != last.token_names():
                    raise ValueError(f"The curriculum's {stage} has other tokens than {last}. They must be the same.")

    def tasks(self) -> "list[Task]":
        """A synthetic track's tasks in the order of training. The last is the one that is scored."""
        from tricore_hf.data.tasks.tracks import get_task

        return [get_task(str(self.track), self.task | changes) for changes in (*self.curriculum, {})]

    @property
    def is_text(self) -> bool:
        return self.text is not None or self.track == "source_code"

    @property
    def is_task(self) -> bool:
        """Whether its samples are generated."""
        return self.track is not None and not self.is_text

    @property
    def longest_piece(self) -> int | None:
        """The most tokens of a row that one backward pass covers."""
        is_default = self.piece_length is None and self.examples is not None and self.model.architecture == "tricore"
        return LONGEST_PIECE if is_default else self.piece_length

    @classmethod
    def for_track(cls, name: str, architecture: str = "tricore") -> Self:
        """A track's protocol."""
        model, training = track_protocol(name, architecture)
        return cls(track=name, model=ModelRecipe(**model), **training)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """A stored recipe. The oldest name no optimizer, because there was only AdamW."""
        return cls(**{"optimizer": "adamw", **values, "model": ModelRecipe(**values["model"])})

    def options(self) -> dict[str, Any]:
        """Every value under its option's name, such as `steps` or `model.hidden_size`."""
        values = asdict(self)
        return {f"model.{name}": value for name, value in values.pop("model").items()} | values

    def check_continues(self, earlier: Self, advice: str = "") -> None:
        """Raise unless a run of `earlier` that goes on under this recipe is still the same run."""
        now, before = self.options(), earlier.options()
        names = [name for name in now if name not in _FREE_ON_RESUME and now[name] != before[name]]
        if (self.init_from is None) != (earlier.init_from is None):
            names.append("init_from")
        if names:
            changes = "; ".join(f"{name} was {before[name]} and is now {now[name]}" for name in names)
            raise ValueError(f"Cannot resume with a different recipe: {changes}.{advice}")

    def changed(self, model: Mapping[str, Any] | None = None, **changes: Any) -> Self:
        """A copy with some fields replaced, those of the model included."""
        self.model.check_takes(model or {})
        return replace(self, model=replace(self.model, **model or {}), **changes)


@dataclass(frozen=True)
class RunOptions:
    """Where and how a recipe runs.

    Args:
        output_dir: The folder for the model and its run record.
        overwrite: Whether to replace a run that is already there.
        resume: Whether to go on with the folder's run, if it has one. Options that are not given are that run's.
        device: Where to train, such as cpu or cuda:1. By default a CUDA GPU if there is one, and otherwise the CPU.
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
    device: str | None = None

    def __post_init__(self) -> None:
        require_between(0, math.inf, self, "checkpoint_seconds")
        if not self.output_dir:  # as from an unset shell variable, which must not mean the working directory
            raise ValueError("--output_dir is empty.")
        if self.overwrite and self.resume:
            raise ValueError("Give --overwrite or --resume, not both.")


@dataclass(frozen=True)
class HubOptions:
    """Where to publish the finished model.

    Args:
        push_to_hub: A Hub repository, as `user/name`.
        public: Whether to create it public instead of private.
    """

    push_to_hub: str | None = None
    public: bool = False
