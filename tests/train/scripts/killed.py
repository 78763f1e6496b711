"""Trains a recipe undisturbed, and again while killing it with SIGKILL. Prints how many kills fell inside a save."""

import faulthandler
import json
import multiprocessing
import random
import sys
import threading
import time
from pathlib import Path

import torch
from tqdm import tqdm

from tricore_hf.backends_tricore import operators_for
from tricore_hf.train.recipe import Recipe, RunOptions
from tricore_hf.train.run import train

# tqdm's own lock is shared with forked children, so one that is killed while it holds it would block all later ones.
# Its monitor thread could hold any lock at the moment of a fork.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0

folder, kills, recipe = Path(sys.argv[1]), int(sys.argv[2]), Recipe.from_dict(json.loads(sys.argv[3]))
run, choices = folder / "killed", random.Random(0)
operators_for(torch.device("cpu"))
train(recipe, RunOptions(str(folder / "undisturbed"), progress=False))  # forked children then start warm


def work(options):
    faulthandler.dump_traceback_later(120, exit=True)  # a child that hangs says where
    train(recipe, options)


def start():
    options = RunOptions(str(run), resume=True, checkpoint_seconds=0, progress=False)
    assert threading.active_count() == 1, threading.enumerate()
    child = multiprocessing.get_context("fork").Process(target=work, args=(options,))
    child.start()
    return child


def saves_under_way():
    return set(run.glob(".saving-*/"))


during_a_save = 0
for kill in range(kills):
    leftovers, child = saves_under_way(), start()
    # The first kill comes before any checkpoint. Later ones wait for a save, and every other one then a little more.
    while kill and child.is_alive() and not saves_under_way() - leftovers:
        time.sleep(0.0002)
    time.sleep(choices.uniform(0, 0.002 if kill % 2 else 0.05))
    child.kill()
    child.join()
    assert child.exitcode == -9, f"kill {kill} found the run ended with {child.exitcode}"
    during_a_save += bool(saves_under_way() - leftovers)
child = start()
child.join()
assert child.exitcode == 0
print(during_a_save)
