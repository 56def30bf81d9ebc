"""The plan's warnings about a run that would start, and yet waste its hardware. Each names the fix."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from exp.config.batch import Batch
from exp.config.components import INSTRUCTIONS
from exp.config.parts import said_of
from exp.config.schema import RunConfig
from exp.data.columns import value_at
from exp.data.dialect import OPENED_THOUGHT, THINK, THOUGHT_END
from exp.data.records import Text, final_message, thought_of
from exp.data.rows import Record
from exp.data.splits import Splits
from exp.data.templates import Template
from exp.estimates.plan import Length, evaluated_replies, format_rate
from exp.evaluation.mix import Mix
from exp.evaluation.task import Line, Task

_LARGE_MODEL = 1e9  # parameters
_ROWS_READ = 200
_MANY_EPOCHS = 20
_TO_REASON, _TO_THINK = 256, 1024  # tokens, below which a reply has plainly no room for that
_DEFAULT_REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_DEMONSTRATIONS = ("completion", "chosen", "output", "response", "solution", "answer")
_ANSWERS = ("answer", "ground_truth", "reward_model.ground_truth", "final_answer")
_ASKS_TO_REASON = re.compile(rf"{THINK}(?!\s*{THOUGHT_END})|step[ -]by[ -]step", re.IGNORECASE)


def warn_of_quick_sizes(config: RunConfig, model: nn.Module, quick: Mapping[str, Any]) -> list[Line]:
    """`quick` has those of the trainer's defaults that suit only a laptop."""
    left = {name: value for name, value in quick.items() if config.trainer.get(name) == value}
    if config.scale != "quick" or not left or not (setting := _serious_setting(config, model)):
        return []
    phrases = {
        "max_steps": f"{left.get('max_steps')} steps",
        "max_completion_length": f"replies of {left.get('max_completion_length')} tokens",
        "learning_rate": f"learning rate {format_rate(left.get('learning_rate', 0))}",
    }
    sizes = ", ".join(phrase for name, phrase in phrases.items() if name in left)
    return [("warning", f"this run has sizes for a laptop ({sizes}), but {setting}. For real work, add scale=full.")]


def _serious_setting(config: RunConfig, model: nn.Module) -> str:
    hardware, facts = config.hardware, []
    if hardware.device == "cuda" and hardware.world_size > 1:
        facts.append(f"{hardware.world_size} GPUs")
    elif config.launcher.name == "slurm" or hardware.nodes > 1:
        facts.append("a cluster")
    if (count := sum(map(_parameters_in, model.parameters()))) >= _LARGE_MODEL:
        facts.append(f"a model of {count / 1e9:.1f}B parameters")
    return " and ".join(facts)


def _parameters_in(weight: nn.Parameter) -> int:
    """ZeRO-3 leaves an empty tensor in its place, and bitsandbytes packs two numbers of 4 bits into a byte."""
    packed = getattr(weight, "quant_state", None)
    return int(math.prod(packed.shape) if packed else getattr(weight, "ds_numel", weight.numel()))


def warn_of_task(task: Task, setting: str, cap: int) -> list[Line]:
    """`setting` is the key that limits a reply to `cap` tokens, where a source or a set has no cap of its own."""
    return [
        ("warning", said_of(name, text))
        for name, part in task.parts.items()
        for text in _warn_of_part(part, setting, part.reply_cap if name else cap)
    ]


def _warn_of_part(task: Task, setting: str, cap: int) -> list[str]:
    rows = _spread_rows(task.splits)
    is_constrained = task.job.config.dataset.target == INSTRUCTIONS  # then its replies are to other prompts
    is_short = _short_for_constraints if is_constrained else _short_for_demonstrations
    texts = [
        is_short(task, rows, setting, cap) or _short_for_reasoning(task, rows[0], setting, cap),
        _answers_unscored(task.job.config, rows[0]),
    ]
    return [text for text in texts if text]


def _spread_rows(splits: Splits) -> list[Record]:
    records = splits.train or splits.held_out
    return list(records.select(range(0, len(records), math.ceil(len(records) / _ROWS_READ))))


def _short_for_demonstrations(task: Task, rows: Sequence[Record], setting: str, cap: int) -> str | None:
    texts = [text for row in rows if (text := _demonstration(row))]
    if task.job.config.env or len(texts) < len(rows) / 2:
        return None
    lengths = sorted(map(len, task.policy.tokenizer(texts, add_special_tokens=False)["input_ids"]))
    if (median := statistics.median_high(lengths)) <= cap:
        return None
    enough = 2 ** lengths[int(0.95 * len(lengths))].bit_length()  # which leaves room for the end token
    return (
        f"the dataset's own replies have a median of {median} tokens, and {setting}={cap} would cut most like them. "
        f"Set {setting}={enough}."
    )


def _short_for_constraints(task: Task, rows: Sequence[Record], setting: str, cap: int) -> str | None:
    counts_words = any("num_words" in given for row in rows for given in row["kwargs"])
    if not counts_words or cap >= (words := task.job.config.dataset.arguments["max_words"]):
        return None
    return (
        f"a constraint may ask for dataset.max_words={words} words, and {setting}={cap} leaves no room for them. "
        f"Lower the first, or set {setting}={2 * words}."
    )


def _demonstration(row: Record) -> str:
    for reply in filter(None, map(row.get, _DEMONSTRATIONS)):
        if isinstance(reply, str):
            return reply
        if isinstance(reply, list) and isinstance(reply[-1], dict) and isinstance(reply[-1].get("content"), str):
            return thought_of(message := final_message(reply)) + str(message["content"])
    return ""


def _short_for_reasoning(task: Task, row: Record, setting: str, cap: int) -> str | None:
    encoder = task.encoder.for_record(row)
    prompt = encoder.render(row["prompt"])
    can_stop_thinking = _thinking_is_on(encoder.template, row["prompt"])
    if cap < _TO_THINK and (can_stop_thinking or OPENED_THOUGHT.search(prompt)):
        other_fix = ", or trainer.chat_template_kwargs.enable_thinking=false" if can_stop_thinking else ""
        return (
            f"this model thinks before it answers, and {setting}={cap} leaves no room for that. "
            f"Set {setting}={_TO_THINK} or more{other_fix}."
        )
    if cap < _TO_REASON and _ASKS_TO_REASON.search(prompt):
        return (
            f"the prompt asks for reasoning before the answer, and {setting}={cap} leaves no room for that. "
            f"Set {setting}={_TO_REASON} or more."
        )
    return None


def _thinking_is_on(template: Template, prompt: Text) -> bool:
    """Whether the template has a switch for it, which is on."""
    if "enable_thinking" not in template.text:
        return False
    return template.with_options({"enable_thinking": False}).render(prompt) != template.render(prompt)


def _answers_unscored(config: RunConfig, row: Record) -> str | None:
    paths = {reward.arguments.get("path") for reward in config.reward.values() if reward.weight}
    column = next((name for name in _ANSWERS if value_at(row, name) is not None), None)
    if column is None or paths != {_DEFAULT_REWARD}:
        return None
    fix = "reward=accuracy" if column == "answer" else f"reward=accuracy reward.accuracy.column={column}"
    return (
        f"the dataset has right answers, in its column {column}, but the only reward is the default one, which "
        f"scores how cheerful a reply is. Set {'env=pruning reward=env' if 'answer_chunk' in row else fix}."
    )


def warn_of_length(task: Task, batch: Batch, length: Length) -> list[Line]:
    config, texts = task.job.config, []
    if isinstance(task, Mix):
        texts += _repeated_sources(task, length)
    elif length.epochs > _MANY_EPOCHS and not task.is_open_ended:
        texts.append(
            f"{length.steps} steps go through the {len(task.splits.train)} training prompts {length.epochs:.0f} times. "
            "Train on more prompts, as with dataset=file dataset.path=FILE, or lower trainer.max_steps."
        )
    every, evaluated = config.eval.every, evaluated_replies(task)
    if every and config.scale == "full" and evaluated > every * batch.per_step:
        texts.append(
            f"an evaluation samples {evaluated} replies, and the training between two of them only "
            f"{every * batch.per_step}. Lower dataset.eval_size or eval.samples, or raise eval.every."
        )
    return [("warning", text) for text in texts]


def _repeated_sources(mix: Mix, length: Length) -> list[str]:
    """A small source with a large share is gone through many times in one epoch of the mix."""
    texts = []
    for name, source in mix.sources.items():
        rows = len(source.splits.train)
        passes = length.epochs * len(mix.splits.train) * mix.shares[name] / rows
        if passes > _MANY_EPOCHS and not source.is_open_ended:
            texts.append(
                f"{length.steps} steps go through the {rows} training prompts of {name} {passes:.0f} times. "
                f"Lower dataset.sources.{name}.share or trainer.max_steps."
            )
    return texts


def warn_of_cut_rows(cut: int, rows: int, max_length: int, context: int | None) -> list[Line]:
    if cut <= rows / 2 or max_length == context:
        return []
    fix = f"Raise trainer.max_length{f', up to {context}' if context else ''}."
    return [
        ("warning", f"{cut / rows:.0%} of the rows are cut to {max_length} tokens, and lose part of their text. {fix}")
    ]
