"""What a run's data and model say about the sizes and the reward that it needs. No weights load for this."""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exp.config.components import INSTRUCTIONS
from exp.data.chat.dialect import OPENED_THOUGHT, THINK, THOUGHT_END
from exp.data.chat.templates import Template
from exp.data.named.instructions import IDS
from exp.data.parsing.cells import value_at
from exp.data.records import Text, as_messages, final_message, thought_of
from exp.data.rows import BadRow, Record
from exp.models.policy import PolicyLoader
from exp.rewards.answers import ASKS_FOR_A_MARK
from exp.rewards.code.rows import tests_of
from exp.rewards.verifiable import is_number
from exp.tasks.part import Part

_ROWS_READ = 200
_LARGE_MODEL = 1e9  # parameters. Such a model writes longer replies.
_DEMONSTRATIONS = ("completion", "chosen", "output", "response", "solution", "answer")
_ANSWERS = ("answer", "ground_truth", "reward_model.ground_truth", "final_answer")
_LONGEST_ANSWER = 6  # words, in the median. Longer ones are replies, which no check could match.
_ASKS_TO_REASON = re.compile(rf"{THINK}(?!\s*{THOUGHT_END})|step[ -]by[ -]step", re.IGNORECASE)


@dataclass(frozen=True)
class ReplyLength:
    """In tokens."""

    enough: int
    least: int  # below which a reply plainly has no room
    reason: str


@dataclass(frozen=True)
class PartFacts:
    """Of a dataset, a mix's source or a named set."""

    prompts: int  # to train on
    held_out: int
    reply: ReplyLength
    room: int | None  # for a reply, beside the longest prompt
    model_thinks: bool
    rewards: Mapping[str, dict[str, Any]]  # that its columns call for, with their settings
    asks_for_a_mark: bool  # whether its prompts ask for the answer in a box or a tag
    needs_a_mark: bool  # whether its answers are words, which are hard to find in a chat model's reply
    is_set: bool = False


@dataclass(frozen=True)
class Facts:
    parameters: int
    parts: Mapping[str, PartFacts] = field(default_factory=dict)  # by the key of their settings
    row_lengths: Sequence[int] = ()  # in tokens, where given replies are learnt
    system_message: str | None = None  # that all training rows have

    @property
    def training_parts(self) -> dict[str, PartFacts]:
        return {key: part for key, part in self.parts.items() if not part.is_set}

    @property
    def sets(self) -> dict[str, PartFacts]:
        return {key: part for key, part in self.parts.items() if part.is_set}


def shared_system_message(records: Iterable[Record]) -> str | None:
    shared = None
    for record in records:
        first = as_messages(record["prompt"])[0]
        if first["role"] != "system" or shared not in (None, first["content"]):
            return None
        shared = first["content"]
    return shared


def parameters_of(policy: PolicyLoader) -> int:
    """For a loader on the `meta` device."""
    return sum(weight.numel() for weight in policy.load_start().parameters())


def facts_of(part: Part, parameters: int) -> PartFacts:
    rows, splits = spread_rows(part), part.splits
    prompts = [part.encoder.for_record(row).render(row["prompt"]) for row in rows]
    column = _answer_column(rows)
    has_words = column and not all(is_number(value_at(row, column)) for row in rows)
    context = part.policy.context_length
    return PartFacts(
        is_set=part.settings.is_set,
        prompts=len(splits.train),
        held_out=len(splits.held_out),
        reply=reply_length(part, parameters),
        room=context and max(context - splits.longest_prompt, context // 8),  # one long prompt is refused instead
        model_thinks=_thinks(part, rows[0]),
        rewards=_rewards_for(rows),
        asks_for_a_mark=all(map(ASKS_FOR_A_MARK.search, prompts)),
        needs_a_mark=bool(has_words) and part.encoder.chat,
    )


def reply_length(part: Part, parameters: int = 0) -> ReplyLength:
    """The longest reply that the model, the prompts or the data's own replies call for."""
    rows, is_large = spread_rows(part), parameters >= _LARGE_MODEL
    usual = 64 if not part.encoder.chat else 1024 if is_large else 256
    lengths = [ReplyLength(usual, 0, "usual for a model like this"), *_for_given_replies(part, rows)]
    if _thinks(part, rows[0]):
        lengths.append(ReplyLength(4096, 1024, "this model reasons before it answers"))
    if _ASKS_TO_REASON.search(part.encoder.for_record(rows[0]).render(rows[0]["prompt"])):
        lengths.append(ReplyLength(1024 if is_large else 512, 256, "the prompt asks for reasoning"))
    elif part.encoder.chat and _rewards_for(rows).keys() & {"accuracy", "code"}:
        lengths.append(ReplyLength(1024 if is_large else 512, 0, "the questions may take some working out"))
    pressing, longest = max(lengths, key=lambda each: each.least), max(lengths, key=lambda each: each.enough)
    return ReplyLength(longest.enough, pressing.least, (pressing if pressing.least else longest).reason)


def spread_rows(part: Part, most: int = _ROWS_READ) -> list[Record]:
    records = part.splits.train or part.splits.held_out
    return list(records.select(range(0, len(records), math.ceil(len(records) / most))))


def _for_given_replies(part: Part, rows: Sequence[Record]) -> list[ReplyLength]:
    dataset = part.settings.dataset
    if dataset.target == INSTRUCTIONS:  # whose given replies are to other prompts
        words, counts = dataset.arguments["max_words"], any("num_words" in k for row in rows for k in row["kwargs"])
        return [ReplyLength(_power_of_two(2 * words), words, f"a constraint may ask for {words} words")] * counts
    texts = [text for row in rows if (text := _given_reply(row))]
    if part.job.config.env or len(texts) < len(rows) / 2:
        return []
    lengths = sorted(map(len, part.policy.tokenizer(texts, add_special_tokens=False)["input_ids"]))
    median, most = statistics.median_high(lengths), lengths[int(0.95 * len(lengths))]
    reason = f"the dataset's own replies have a median of {median} tokens"
    return [ReplyLength(_power_of_two(most), median * (most > 16), reason)]


def _power_of_two(tokens: int) -> int:
    """The next one, which leaves room for the end token."""
    return int(2 ** tokens.bit_length())


def _given_reply(row: Record) -> str:
    for reply in filter(None, map(row.get, _DEMONSTRATIONS)):
        if isinstance(reply, str):
            return reply
        if isinstance(reply, list) and isinstance(reply[-1], dict) and isinstance(reply[-1].get("content"), str):
            return thought_of(message := final_message(reply)) + str(message["content"])
    return ""


def _thinks(part: Part, row: Record) -> bool:
    encoder = part.encoder.for_record(row)
    return _thinking_is_on(encoder.template, row["prompt"]) or bool(
        OPENED_THOUGHT.search(encoder.render(row["prompt"]))
    )


def _thinking_is_on(template: Template, prompt: Text) -> bool:
    """Whether the template has a switch for it, which is on."""
    if "enable_thinking" not in template.text:
        return False
    return template.with_options({"enable_thinking": False}).render(prompt) != template.render(prompt)


def _rewards_for(rows: Sequence[Record]) -> dict[str, dict[str, Any]]:
    if _most(rows, lambda row: row.get(IDS)):
        return {"instructions": {"_target_": "exp.rewards.instructions.Instructions"}}
    if _most(rows, _has_tests):
        return {"code": {"_target_": "exp.rewards.code.Code"}}
    if column := _answer_column(rows):
        return {"accuracy": {"_target_": "exp.rewards.verifiable.Accuracy", "column": column}}
    return {}


def _most(rows: Sequence[Record], has: Any) -> bool:
    return sum(bool(has(row)) for row in rows) > len(rows) / 2


def _has_tests(row: Record) -> bool:
    try:
        return bool(tests_of(row, "", None))
    except BadRow:
        return False


def _answer_column(rows: Sequence[Record]) -> str | None:
    for column in _ANSWERS:
        answers = [answer for row in rows if (answer := value_at(row, column)) not in (None, "")]
        words = [len(str(answer).rpartition("####")[2].split()) for answer in answers]
        if len(answers) > len(rows) / 2 and (statistics.median(words) <= _LONGEST_ANSWER or rows[0].get("gym_address")):
            return column
    return None
