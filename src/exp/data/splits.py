"""Load the configured dataset and hold some of its prompts out for evaluation."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datasets import Dataset
from jinja2 import TemplateError

from exp.config.components import build
from exp.config.schema import DatasetConfig
from exp.data.encoding import PromptEncoder
from exp.data.records import prompt_records
from exp.errors import UserError

_MOST_HELD_OUT_BY_DEFAULT = 64


@dataclass(frozen=True)
class Splits:
    train: Dataset
    held_out: Dataset
    held_out_ids: list[int]  # each held-out prompt's row in the source, from 0
    left_out: dict[str, int]  # reason -> rows
    longest_prompt: int  # in tokens
    source: Any  # what the dataset's target returned, which may have a state to save

    @property
    def fingerprint(self) -> str:
        """Equal for two runs exactly when they are evaluated on the same rows."""
        return _digest(self.held_out.to_list())[:16]

    @cached_property
    def whole_fingerprint(self) -> str:
        """Of the training rows too."""
        return _digest([self.fingerprint, *map(_digest, self.train.iter(batch_size=1000))])

    def describe(self) -> str:
        omissions = "".join(f", {count} left out ({reason})" for reason, count in self.left_out.items() if count)
        return f"{len(self.train)} prompts to train on, {len(self.held_out)} held out{omissions}"


def load_splits(config: DatasetConfig, encoder: PromptEncoder, room: int | None) -> Splits:
    """`room` is the longest prompt after which a completion still fits in the model's context."""
    source = build(config, "dataset")
    records = prompt_records((f"dataset row {number}", row) for number, row in enumerate(source, 1))
    prompts = list(records["prompt"])
    lengths = [_length(prompt, row, encoder) for row, prompt in enumerate(prompts)]
    fitting = [row for row, length in enumerate(lengths) if _fits(length, row, config.max_prompt_tokens, room)]
    # Ordering by a hash of the prompt keeps its repeats together, and ignores the order of the file.
    keys = {row: _digest([config.seed, prompts[row]]) for row in fitting}
    first_row = {key: row for row, key in reversed(keys.items())}
    held_keys = set(sorted(first_row)[: _held_out_size(config, len(first_row))])
    held_out = sorted(first_row[key] for key in held_keys)
    rest = [row for row in fitting if keys[row] not in held_keys]
    train = sorted(sorted(rest, key=keys.__getitem__)[: config.size])
    left_out = {
        f"over dataset.max_prompt_tokens={config.max_prompt_tokens}": len(prompts) - len(fitting),
        "repeats of held-out prompts": len(fitting) - len(rest) - len(held_out),
        f"beyond dataset.size={config.size}": len(rest) - len(train),
    }
    longest = max(lengths[row] for row in train + held_out)
    return Splits(records.select(train), records.select(held_out), held_out, left_out, longest, source)


def _length(prompt: Any, row: int, encoder: PromptEncoder) -> int:
    try:
        return len(encoder.encode(prompt))
    except TemplateError as error:
        raise UserError(f"dataset row {row + 1}: the model's chat template refuses it ({error}).") from None


def _fits(length: int, row: int, limit: int | None, room: int | None) -> bool:
    if limit is not None and length > limit:
        return False
    if room is not None and length > room:
        raise UserError(
            f"dataset row {row + 1} has {length} tokens, but the model's context leaves {room} beside the completion. "
            f"Set dataset.max_prompt_tokens={room} to leave such rows out, or ask for shorter completions."
        )
    return True


def _held_out_size(config: DatasetConfig, distinct: int) -> int:
    size = config.eval_size or max(2, min(_MOST_HELD_OUT_BY_DEFAULT, distinct // 5))
    if size > distinct:
        bound = f" within dataset.max_prompt_tokens={config.max_prompt_tokens}" if config.max_prompt_tokens else ""
        raise UserError(
            f"The dataset has {distinct} different prompts{bound}, too few to hold out {size}. "
            "Add prompts, or lower dataset.eval_size (2 at least)."
        )
    return size


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
