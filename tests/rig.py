"""A trainer built as a run builds it, for tests that look inside."""

import itertools

import torch
from rich.console import Console

from exp.algos.base import Job
from exp.config.components import build
from exp.rollout.settings import Stopper
from exp.runs.folder import RunFolder
from harness import complete


class FixedSampler:
    """Answers with the given completions, in turn."""

    def __init__(self, tokenizer, completions):
        self.tokenizer, self.completions = tokenizer, itertools.cycle(completions)

    def sample(self, model, requests, sampling, synced=False):
        return [Stopper(self.tokenizer, sampling).finish(request, next(self.completions)) for request in requests]


def build_trainer(folder, *overrides, completions=None):
    config = complete(*overrides)
    job = Job(config, RunFolder(folder), torch.device("cpu"), 0, Console(quiet=True))
    torch.manual_seed(0)
    trainer = build(config.algo, "algo").build_trainer(job)
    if completions:
        trainer.task.sampler.sample = FixedSampler(trainer.processing_class, completions).sample
    return trainer


def gradients(trainer, batch):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(trainer.model, batch).backward()
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}
