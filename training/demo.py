"""Train the mutation track, reload it through Transformers, and watch it run a program."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tricore_hf import TriCoreStream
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


def main() -> None:
    logging.disable_progress_bar()
    print(f"Training the mutation track into {FOLDER}")
    record = train(Recipe.for_track("mutation"), RunOptions(FOLDER, overwrite=True))
    model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(FOLDER)

    print(f"\n{PROGRAM}")
    for alias, expected in ANSWERS.items():
        prompt = tokenizer(f"{PROGRAM} RET {alias} =", return_tensors="pt")
        answer = tokenizer.decode(model.generate(**prompt)[0, -1])
        print(f"RET {alias} = {answer:<3}({'right' if answer == expected else f'wrong, it is {expected}'})")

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
    main()
