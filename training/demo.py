"""Train the mutation track and watch it run a program. Then let the shipped reader find facts in a long text."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tricore_hf import TriCoreStream, pretrained_path
from tricore_hf.data.examples.background import bury, sentences_of
from tricore_hf.data.tasks.programs import Mutation
from tricore_hf.data.tasks.task import answers_of
from tricore_hf.loss_tricore import IGNORED_LABEL
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.run import train

FOLDER = "runs/demo"
PROGRAM = """\
LET a1 = v3 ;  LET a2 = v7 ;  LET a3 = v9 ;  LET a4 = v12 ;
SET v9 = 2 ;   SET v12 = 14 ;
SET v3 = 5 ;   SET v7 = 11 ;
SET v7 = 14 ;  SET v3 = 11 ;
NOP v3 = ; ;   NOP v9 = ; ;
"""
ANSWERS = {"a1": "11", "a2": "14", "a3": "2", "a4": "14"}
MANUAL = Path(__file__).parents[1] / "docs"
FACTS = (
    "Mary moved to the bathroom.",
    "John went to the hallway.",
    "Mary picked up the milk there.",
    "Mary travelled to the garden.",
    "John journeyed to the office.",
    "Mary went back to the kitchen.",
    "Mary dropped the milk.",
    "Mary went to the bedroom.",
)
QUESTIONS = {
    "Where is John?": "office",
    "Where is Mary?": "bedroom",
    "Where is the milk?": "kitchen",
    "Where was the milk before the kitchen?": "garden",
}


def _verdict(answer: str, expected: str) -> str:
    return "right" if answer == expected else f"wrong, it is {expected}"


def read_a_long_text() -> None:
    model = AutoModelForCausalLM.from_pretrained(pretrained_path("tricore-reader"))
    tokenizer = AutoTokenizer.from_pretrained(pretrained_path("tricore-reader"))
    # The page on the reader has facts of its own.
    pages = [x.read_text("utf-8") for x in sorted(MANUAL.glob("*.md")) if x.name != "pretrained.md"]
    text = bury(FACTS, sentences_of("\n".join(pages)), np.random.default_rng(0)).text
    stream = TriCoreStream(model)
    stream.feed(tokenizer(text, return_tensors="pt").input_ids)
    print(f"\ntricore-reader has read {stream.cache.seen_tokens:,} tokens of the manual, with these hidden in it:")
    print("", *FACTS, "", sep="\n")
    for question, expected in QUESTIONS.items():
        branch = TriCoreStream(model, stream.cache.detach())
        branch.feed(tokenizer(f"\n{question}", return_tensors="pt").input_ids)
        answer = tokenizer.decode(torch.cat(list(branch.generate(5, temperature=0))), skip_special_tokens=True).strip()
        print(f"{question} {answer} ({_verdict(answer, expected)})")
    print(f"\nState: {stream.cache.nbytes:,} bytes. Parameters: {model.num_parameters():,}.")


def run_a_program() -> None:
    print(f"Training the mutation track into {FOLDER}")
    record = train(Recipe.for_track("mutation"), RunOptions(FOLDER, overwrite=True))
    model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(FOLDER)

    print(f"\n{PROGRAM}")
    for alias, expected in ANSWERS.items():
        prompt = tokenizer(f"{PROGRAM} RET {alias} =", return_tensors="pt")
        answer = tokenizer.decode(model.generate(**prompt)[0, -1])
        print(f"RET {alias} = {answer:<3}({_verdict(answer, expected)})")

    samples = Mutation().held_out("test")
    cuts = ((samples["targets"][0] != IGNORED_LABEL).nonzero().flatten() + 1).tolist()
    generated = torch.stack([model.generate(samples["input_ids"][:, :cut])[:, -1] for cut in cuts], 1)
    stream = TriCoreStream(model)
    stream.feed(prompt.input_ids)
    print(f"\nAccuracy on {generated.numel():,} unseen queries: {record['metrics']['accuracy']:.2%}")
    print(f"The same through generate(), cut at the query: {(generated == answers_of(samples)).float().mean():.2%}")
    print(f"Floor, the best rule that looks nothing up: {record['metrics']['floor']:.2%}")
    print(f"State: {stream.cache.nbytes:,} bytes, at any length. Parameters: {record['parameters']:,}.")


if __name__ == "__main__":
    logging.disable_progress_bar()
    run_a_program()
    read_a_long_text()
