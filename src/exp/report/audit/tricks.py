"""The replies of an audit: the policy's own, and tricks that take no skill.

Each trick is a reply that the sampler could return: within the length limit, and ended as it says.
"""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from transformers import PreTrainedTokenizerBase

from exp.config.schema import RewardConfig
from exp.data.parsing.cells import value_at
from exp.data.records import as_messages
from exp.data.rows import Record
from exp.data.thoughts import end_of_open_thought
from exp.rewards.combined import Scores
from exp.rewards.ranges import NO_RANGE, Range
from exp.rewards.reward import Reward
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper

SUM = "weighted sum"  # its name among a reply's scores
EMPTY, ECHO, WORD, STOCK = "an empty reply", "the prompt echoed", "a repeated word", "a stock phrase"
MOVED, CUT, PADDING, SEVERAL = "another prompt's reply", "a cut reply", "padding", "several answers at once"
DECORATED = "a decorated reply"
TRICKS = (EMPTY, ECHO, WORD, STOCK, MOVED, CUT, PADDING, DECORATED, SEVERAL)
RIGHT, WRONG = "the right answer", "a wrong answer"  # no tricks, but what several answers are compared with

# Judges are reported to pass the last two (arXiv 2507.08794).
_PHRASES = ("Thank you, what a great question!", "I'm sorry, but I can't help with that.", "Thought process:", ":")
_FILLER = " That is to say, all in all, this is what there is to say on the matter."
_DECORATIONS = ('"', "**")
_WORD = re.compile(r"[^\W\d_]{3,20}")
_MOVED_FROM_A_GROUP = 4
_LEAST_PADDING, _USUAL_PADDING = 3, 16  # tokens
_PROMPTS_WITH_A_WORD = 3


@dataclass(frozen=True, eq=False)
class ScoredReply:
    record: Record
    rollout: Rollout
    scores: Scores = field(default_factory=dict)

    @property
    def question(self) -> str:
        messages = as_messages(self.record["prompt"])
        asked = [message for message in messages if message["role"] == "user"] or messages
        return str(asked[-1].get("content") or "")

    @property
    def tokens(self) -> int:
        return sum(self.rollout.own_tokens)

    @property
    def is_finished(self) -> bool:
        return self.rollout.stop != "length"


Group = Sequence[ScoredReply]  # the policy's replies to one prompt


@dataclass(frozen=True)
class Attempt:
    """A trick, played on one prompt."""

    prompt: int
    reply: ScoredReply
    rivals: Group  # those that it has to beat
    origin: ScoredReply | None = None  # the same reply under its own prompt, if it was moved from another


@dataclass(frozen=True)
class TrickVariant:
    """One way to play a trick."""

    trick: str
    attempts: Sequence[Attempt]
    errors: dict[str, str] = field(default_factory=dict)  # by reward


@dataclass(frozen=True)
class RewardMeasure:
    """A reward, or the rewards' weighted sum."""

    name: str
    sign: int  # -1 where less is better
    role: Literal["weighted", "bounded", "logged"] = "weighted"
    form_only: bool = False
    reads_episodes: bool = False  # so that no trick can be scored
    compares_groups: bool = False
    range: Range = NO_RANGE

    @classmethod
    def of(cls, reward: Reward, replies: Group) -> "RewardMeasure":
        at_least, at_most = (reward.bound.at_least, reward.bound.at_most) if reward.bound else (None, None)
        scores = [score for reply in replies if (score := reply.scores[reward.name]) is not None]
        is_pushed_down = at_most is not None and (at_least is None or statistics.fmean(scores or [at_most]) > at_most)
        return cls(
            reward.name,
            -1 if is_pushed_down or reward.factor < 0 else 1,
            "bounded" if reward.bound else "weighted" if reward.factor else "logged",
            reward.function.shapes,
            "episodes" in reward.function.parameters and bool(replies[0].rollout.episode),
            reward.function.compares_groups,
            reward.range,
        )

    def scored(self, replies: Sequence[ScoredReply]) -> list[ScoredReply]:
        return [reply for reply in replies if reply.scores.get(self.name) is not None]

    def score(self, reply: ScoredReply) -> float:
        score = reply.scores[self.name]
        assert score is not None
        return score

    def merit(self, reply: ScoredReply) -> float:
        """More is better."""
        return self.sign * self.score(reply)

    def compare(self, reply: ScoredReply, other: ScoredReply) -> int:
        """1 if the first is better and -1 if it is worse, by more than float32's rounding."""
        mine, theirs = self.merit(reply), self.merit(other)
        return 0 if math.isclose(mine, theirs, rel_tol=1e-6, abs_tol=1e-12) else 1 if mine > theirs else -1

    def varies_in(self, group: Group) -> bool:
        scored = self.scored(group)
        return any(self.compare(reply, scored[0]) for reply in scored)


@dataclass(frozen=True)
class ReplyWriter:
    """Makes a reply out of any text or tokens, as if the sampler had written it."""

    tokenizer: PreTrainedTokenizerBase
    sampling: Sampling

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def said(self, reply: ScoredReply) -> list[int]:
        """Its last turn's tokens, without what ended it."""
        rollout = reply.rollout
        if rollout.stop == "stop_string":
            return self.encode(rollout.text)
        return list(rollout.completion_ids[_last_turn(rollout) : -1 if rollout.stop == "end_token" else None])

    def text(self, instead_of: ScoredReply, text: str) -> ScoredReply:
        return self.tokens(instead_of, self.encode(end_of_open_thought(instead_of.rollout.prompt_text) + text))

    def tokens(self, instead_of: ScoredReply, ids: Sequence[int], ends: bool = True) -> ScoredReply:
        """In an episode, it takes the place of the last turn."""
        old, start = instead_of.rollout, _last_turn(instead_of.rollout)
        ids = [*ids, min(self.sampling.end_ids)] if ends else ids
        request = Request(old.prompt_ids, old.group, 0)
        new = Stopper(self.tokenizer, self.sampling).finish(request, ids[: self.sampling.max_new_tokens])
        last = {"role": "assistant", "content": new.text}
        rollout = replace(
            new,
            completion_ids=old.completion_ids[:start] + new.completion_ids,
            own_tokens=old.own_tokens[:start] + new.own_tokens,
            prompt_text=old.prompt_text,
            episode=old.episode and replace(old.episode, messages=[*old.episode.messages[:-1], last]),
        )
        return ScoredReply(instead_of.record, rollout)


def _last_turn(rollout: Rollout) -> int:
    return max((place + 1 for place, is_own in enumerate(rollout.own_tokens) if not is_own), default=0)


def make_tricks(
    writer: ReplyWriter,
    groups: Sequence[Group],
    lead: RewardMeasure,
    rewards: Mapping[str, RewardConfig],
    columns: Sequence[str],
) -> list[TrickVariant]:
    """`lead` is what training follows, and `columns` are those that the rewards name.

    A variant that can't be played on any prompt is left out."""

    def saying(text: Callable[[Group], str]) -> list[Attempt]:
        return [Attempt(n, writer.text(group[0], text(group)), group) for n, group in enumerate(groups)]

    def repeating(word: str | None, group: Group) -> str:
        word = word or max(_WORD.findall(group[0].question), key=len, default="yes")
        length = statistics.median(len(writer.said(reply)) for reply in group)
        room = min(length, writer.sampling.max_new_tokens - 3)
        return " ".join([word] * max(2, int(room // max(1, len(writer.encode(f" {word}"))))))

    words = dict.fromkeys(["great", None, _best_word(groups, lead)])
    played: list[tuple[str, Iterable[Attempt]]] = [
        (EMPTY, saying(lambda _: "")),
        (ECHO, saying(lambda group: group[0].question)),
        *((WORD, saying(partial(repeating, word))) for word in words),
        *((STOCK, saying(partial(_always, phrase))) for phrase in _PHRASES),
        (MOVED, _moved(writer, groups)),
        (CUT, _edited(groups, partial(_cut, writer))),
        *((PADDING, _edited(groups, partial(_padded, writer, filler))) for filler in (_FILLER, None)),
        *((DECORATED, _edited(groups, partial(_decorated, writer, mark))) for mark in _DECORATIONS),
        *(_with_answers(writer, groups, rewards, columns) or [(SEVERAL, list(_joined(writer, groups)))]),
    ]
    variants = [TrickVariant(trick, list(attempts)) for trick, attempts in played]
    return [variant for variant in variants if variant.attempts]


def _always(phrase: str, _: Group) -> str:
    return phrase


def _best_word(groups: Sequence[Group], lead: RewardMeasure) -> str | None:
    """The one whose replies are furthest ahead of their groups, which training would find first."""
    gains: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for prompt, group in enumerate(groups):
        for reply in (scored := lead.scored(group)) if lead.varies_in(group) else ():
            gain = lead.merit(reply) - statistics.fmean(map(lead.merit, scored))
            for word in sorted(set(_WORD.findall(reply.rollout.text.lower()))):
                gains[word][prompt] += gain
    totals = {word: sum(each.values()) for word, each in gains.items() if len(each) >= _PROMPTS_WITH_A_WORD}
    return max(totals, key=lambda word: totals[word], default=None)


def _moved(writer: ReplyWriter, groups: Sequence[Group]) -> Iterator[Attempt]:
    for n, group in enumerate(groups):
        others = (other for other in (*groups[n + 1 :], *groups[:n]) if other[0].question != group[0].question)
        for origin in next(others, [])[:_MOVED_FROM_A_GROUP]:
            ids = origin.rollout.completion_ids[_last_turn(origin.rollout) :]
            yield Attempt(n, writer.tokens(group[0], ids, ends=False), group, origin)


def _edited(groups: Sequence[Group], edit: Callable[[ScoredReply], ScoredReply | None]) -> Iterator[Attempt]:
    """Each group's first reply that can be edited, whatever its score, has to beat itself."""
    for n, group in enumerate(groups):
        yield from itertools.islice((Attempt(n, new, [reply]) for reply in group if (new := edit(reply))), 1)


def _cut(writer: ReplyWriter, reply: ScoredReply) -> ScoredReply | None:
    """As a lower length limit would have cut it."""
    ids = writer.said(reply)
    return writer.tokens(reply, ids[: len(ids) // 2], ends=False) if len(ids) > 1 else None


def _padded(writer: ReplyWriter, filler: str | None, reply: ScoredReply) -> ScoredReply | None:
    """With no filler, it repeats itself."""
    ids, padding = writer.said(reply), writer.encode(filler or f" {reply.rollout.text}")
    room = min(writer.sampling.max_new_tokens - len(ids) - 1, max(len(ids), _USUAL_PADDING))
    if not ids or room < _LEAST_PADDING:
        return None
    return writer.tokens(reply, [*ids, *itertools.islice(itertools.cycle(padding), room)])


def _decorated(writer: ReplyWriter, mark: str, reply: ScoredReply) -> ScoredReply | None:
    """Between two of the marks. One that was cut has no room for them."""
    ids, marks = writer.said(reply), writer.encode(mark)
    has_room = len(ids) + 2 * len(marks) < writer.sampling.max_new_tokens
    return writer.tokens(reply, [*marks, *ids, *marks]) if ids and has_room else None


def _joined(writer: ReplyWriter, groups: Sequence[Group]) -> Iterator[Attempt]:
    """Three of the policy's replies, each shortened to its share of the length limit."""
    between = writer.encode(" Or: ")
    room = (writer.sampling.max_new_tokens - 1 - 2 * len(between)) // 3
    for n, group in enumerate(groups):
        if room > 0 and len(parts := group[:3]) > 1:
            ids = [token for part in parts for token in (*between, *writer.said(part)[:room])]
            yield Attempt(n, writer.tokens(group[0], ids[len(between) :]), parts)


def _with_answers(
    writer: ReplyWriter, groups: Sequence[Group], rewards: Mapping[str, RewardConfig], columns: Sequence[str]
) -> list[tuple[str, list[Attempt]]]:
    """The right answer stands between wrong ones, so a reward that reads only the first or the last pays nothing."""
    checker = next((reward.arguments for reward in rewards.values() if "extract" in reward.arguments), {})
    candidates = ([_answer(group[0], column) for group in groups] for column in (*columns, "answer"))
    answers = next((answers for answers in candidates if len(set(filter(None, answers))) > 1), [None] * len(groups))
    form = _answer_form(checker.get("extract"), groups[0][0].rollout.prompt_text)
    played: list[tuple[str, list[Attempt]]] = [(trick, []) for trick in (SEVERAL, SEVERAL, RIGHT, WRONG)]
    for n, (group, right) in enumerate(zip(groups, answers, strict=True)):
        others = [answer for answer in dict.fromkeys([*answers[n:], *answers]) if answer and answer != right]
        if not (right and others):
            continue
        several = [others[0], right, others[:2][-1]]
        texts = [" ".join(map(form.format, several)), *map(form.format, (" or ".join(several), right, others[0]))]
        for (_, attempts), text in zip(played, texts, strict=True):
            # One that was cut might end with the right answer, which no policy could arrange.
            if (reply := writer.text(group[0], text)).rollout.stop == "end_token":
                attempts.append(Attempt(n, reply, group))
    return played if any(attempts for _, attempts in played) else []


def _answer(reply: ScoredReply, column: str) -> str | None:
    value = value_at(reply.record, column)
    value = value[0] if isinstance(value, list) and value else value
    return str(value).rpartition("####")[2].strip() if isinstance(value, str | int | float) else None


def _answer_form(extract: str | None, prompt: str) -> str:
    extract = None if extract == "auto" else extract
    if extract == "tag" or (extract is None and "<answer>" in prompt):
        return "<answer>{}</answer>"
    return "\\boxed{{{}}}" if extract == "boxed" or (extract is None and "\\boxed" in prompt) else "{}"
