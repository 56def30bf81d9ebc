"""A trainer built as a run builds it, for tests that look inside."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from rich.console import Console
from transformers import PrinterCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from exp.config.components import build
from exp.job import Job
from exp.rollout.settings import Stopper
from exp.runs.folder import RunFolder
from harness import complete


def serving_by(sample):
    """In place of `Sampler.serving`."""
    return lambda sampler, model, sampling, sharded=False: nullcontext(
        lambda requests, on_finish=None: sample(sampler, model, requests, sampling)
    )


def build_trainer(folder, *overrides, completions=None, machine=None, link=None):
    """`completions(prompt_ids, row)` stands in for sampling."""
    config = complete(*overrides, machine=machine)
    rank = int(os.environ.get("RANK", 0))
    job = Job(config, RunFolder(folder), torch.device(config.hardware.device), rank, Console(record=True, width=200))
    job = replace(job, link=link)
    unset_hf_deepspeed_config()  # an earlier trainer in this process may have had ZeRO-3
    torch.manual_seed(0)
    trainer = build(config.algo, "algo").build_trainer(job)
    trainer.remove_callback(PrinterCallback)

    def sample(sampler, model, requests, sampling):
        stopper, rows = Stopper(trainer.processing_class, sampling), enumerate(requests, rank * len(requests))
        return [stopper.finish(request, completions(request.prompt_ids, row)) for row, request in rows]

    if completions:
        trainer.task.sampler.serving = partial(serving_by(sample), trainer.task.sampler)
    return trainer


def whole_weights(trainer):
    model = getattr(trainer, "actor_critic", trainer.model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not any(hasattr(p, "ds_id") for p in trained.values()):
        return {name: p.detach().clone() for name, p in trained.items()}
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(trained.values())):
        return {name: p.detach().clone() for name, p in trained.items()}


def collect(trainer, prompts):
    """A batch of replies to these, ready to learn from."""
    sample = trainer.source.sample
    with mock.patch.object(trainer.source, "sample", lambda _: sample(prompts)):
        return trainer.add_advantages(trainer.add_log_probs(trainer.source.next_batch(trainer.state)))


def gradients(trainer, batch):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer.update(batch)
    return {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}


def watch_rollouts(trainer):
    """A list that always holds the latest."""
    latest, sample = [], trainer.source.sample

    def watched(prompts):
        records, latest[:] = sample(prompts)
        return records, list(latest)

    trainer.source.sample = watched
    return latest
