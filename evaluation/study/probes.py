"""Measurements on a trained model, beyond its track's test set."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from evaluation.records import Row
from tricore_hf import TriCoreForCausalLM, TriCoreStream
from tricore_hf.data.tasks.programs import Infix, Mutation
from tricore_hf.data.tasks.task import END, Task, answers_of, stream_seed
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.metrics.formulas import query_accuracy
from tricore_hf.reference import import_reference
from tricore_hf.train.loop import Training
from tricore_hf.train.sources.base import Metrics, Predict
from tricore_hf.train.sources.tasks import score_samples

RECALL_LENGTHS = (120, 200, 320, 520, 1100, 4096, 16384, 65536, 262144, 1048576)
RECALL_PROGRAMS = 64
_WORDS = 5  # in each statement of the mutation task


def train_and_probe(training: Training, arm: str, longest_recall: int) -> Row:
    row, recipe = training.run(), training.recipe
    if recipe.is_text:
        return row
    model, task = training.model.eval(), recipe.tasks()[-1]
    row["metrics"] |= gate_statistics(model, task)
    if arm == "default":
        row["metrics"]["reference_samples_accuracy"] = accuracy_on_reference_samples(training.predict, recipe.track)
    if isinstance(task, Mutation) and arm in ("default", "reference"):
        row["recall_by_length"] = recall_by_length(model, task, tuple(x for x in RECALL_LENGTHS if x <= longest_recall))
        row["recall_by_facts"] = recall_by_facts(training.predict, task)
    return row


@torch.no_grad()
def gate_statistics(model: TriCoreForCausalLM, task: Task) -> Metrics:
    """Means over the validation samples and the heads."""
    samples = task.held_out("validation")
    ids = samples["input_ids"].to(model.device)
    gates = model(ids, output_gates=True).gates[0]
    at_query = samples["targets"].to(model.device) != IGNORED_LABEL
    statistics = {"last_hop_weight": gates.hop_weights[at_query][:, -1].mean().item()}
    if isinstance(task, Infix):
        equals = task.keyword_ids()[0]
        statistics["trace_gate_at_equals"] = gates.trace[ids == equals].mean().item()
        statistics["trace_gate_at_entities"] = gates.trace[(ids != END) & (ids < equals)].mean().item()
    return statistics


def recall_by_length(model: TriCoreForCausalLM, task: Mutation, lengths: tuple[int, ...]) -> list[Metrics]:
    """Accuracy when NOPs between the SETs and the queries make each program at least this long."""
    one_cycle = replace(task, nops=task.variables)
    samples = one_cycle.sample(RECALL_PROGRAMS, stream_seed(0, "recall"))
    sizes = [_WORDS * one_cycle.nops, _WORDS * task.queries]
    ids = samples["input_ids"].to(model.device)
    facts, cycle, queries = ids.split([one_cycle.sample_length - sum(sizes), *sizes], 1)
    stream, idle_fed, rows = TriCoreStream(model), 0, []
    stream.feed(facts)
    for length in lengths:
        idle = -(-length // _WORDS) * _WORDS - facts.shape[1] - queries.shape[1]
        for positions in torch.arange(idle_fed, idle, device=model.device).split(65536):
            stream.feed(cycle[:, positions % cycle.shape[1]])
        idle_fed = idle
        branch, predictions = TriCoreStream(model, stream.cache.detach()), []
        for query in queries.split(_WORDS, 1):
            predictions.append(branch.feed(query[:, :3]).argmax(-1).cpu())
            branch.feed(query[:, 3:])
        row = {"tokens": branch.cache.seen_tokens, "state_bytes": branch.cache.nbytes // RECALL_PROGRAMS}
        rows.append(row | query_accuracy(torch.stack(predictions, 1), answers_of(samples)))
    return rows


def recall_by_facts(predict: Predict, task: Mutation) -> list[Metrics]:
    """Accuracy on programs with more variables than in training. Each is two facts: its alias and its value."""
    rows = []
    for variables in range(task.variables, task.tier_size + 1, 2):
        crowded = replace(task, variables=variables)
        scores = score_samples(predict, crowded, crowded.sample(512, stream_seed(0, "facts")))
        rows.append({"facts": 2 * variables, "accuracy": scores["accuracy"], "floor": scores["floor"]})
    return rows


def accuracy_on_reference_samples(predict: Predict, track: str | None) -> float | None:
    """Accuracy on 512 samples from bedrock-tricore's own generator, if it has one for this track."""
    tricore = import_reference()

    def bytecode(count: int) -> tuple[Tensor, Tensor]:
        ids, targets, is_query = tricore.generate_contextual_code_lm_batch(count)
        return ids, targets.masked_fill(~is_query, IGNORED_LABEL)

    generators: dict[str, Callable[[int], tuple[Tensor, ...]]] = {
        "two_hop": tricore.generate_associative_recall_batch,
        "two_hop_small": partial(tricore.generate_associative_recall_batch, num_kv_pairs=4, noise_len=8),
        "three_hop": tricore.generate_3hop_recall_batch,
        "four_hop": tricore.generate_4hop_recall_batch,
        "bytecode": bytecode,
        "mutation": tricore.generate_stateful_mutation_batch,
        # It has no generator for infix. With one round, its mutation programs set each variable once.
        "infix": partial(tricore.generate_stateful_mutation_batch, num_rounds=1, num_nops=4),
    }
    if track not in generators:
        return None
    torch.manual_seed(0)
    ids, targets, *_ = generators[track](512)
    _, likeliest = predict({"input_ids": ids, "targets": targets})
    return query_accuracy(likeliest[targets != IGNORED_LABEL], targets[targets != IGNORED_LABEL])["accuracy"]
