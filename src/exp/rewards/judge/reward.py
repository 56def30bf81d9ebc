"""The reward: which questions a batch of replies makes, and which scores the answers give."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from exp.config.schema import DType, HubIdOrFolder
from exp.data.chat.transcripts import is_transcript, to_messages
from exp.data.digests import digest
from exp.data.parsing.cells import value_at
from exp.data.records import TEMPLATE_OPTIONS, Message, Text, as_messages
from exp.data.rows import Record
from exp.data.thoughts import without_thoughts
from exp.errors import UserError
from exp.models.source import find_source
from exp.models.tokenizer import read_tokenizer
from exp.rewards.endpoint import ChatReply, Endpoint, Url, VariableName, chat_address, chat_replies
from exp.rewards.judge.cache import AnswerCache
from exp.rewards.judge.local import LocalJudge
from exp.rewards.judge.questions import Fence, to_rank, to_score
from exp.rewards.judge.settings import Rubric, Verdicts, check_together, read_rubric
from exp.rewards.judge.verdicts import Answer, expected_score, read_ranking, read_score, shares_beaten
from exp.rewards.protocol import RewardFunction, rows_of, with_prefill_moved
from exp.rollout.record import Rollout

Case = tuple[str, str]  # a conversation with its fields, and the reply, as the judge reads them
Reader = Callable[[Answer], Any]  # gives None if it finds no verdict

_PATIENCE = 8  # unreadable answers after which a judge that has never given another stops the run


@dataclass(frozen=True)
class ServedJudge:
    """A judge behind an OpenAI-compatible endpoint."""

    endpoint: Endpoint
    settings: dict[str, Any]  # of every request
    setting: str

    def answers(self, questions: Sequence[str]) -> Iterator[tuple[str, Answer]]:
        requests = [{"messages": as_messages(question)} for question in questions]
        for place, reply in chat_replies(self.endpoint, self.settings, requests):
            yield questions[place], Answer(reply.text, reply.thought, self._problem(reply))

    def _problem(self, reply: ChatReply) -> str:
        if reply.was_cut:
            return f"the answer was cut at {self.setting}.max_new_tokens"
        return "the server withheld the answer" if reply.is_withheld else reply.refusal


@dataclass(frozen=True)
class Grade:
    score: float | None
    answer: Answer
    shown_as: int | None = None  # the reply's number in a ranking


class Judge(RewardFunction):
    """The judge gives its reasons, and ends with a line such as `Verdict: 4`. `dry_run=true` shows the whole question.

    It reads the rubric, the row's messages and tools, and the reply or the whole episode, but not
    `dataset.system_prompt`. The quoted text is escaped, so that a reply can't close its quotation or end the judge's
    turn. A reply can still sway a judge, so try yours on bad replies first. A reply is left unscored if the verdict is
    missing or ambiguous, or the question is too long or refused. The run stops if none of the judge's first 8 answers
    can be read.

    Args:
        rubric: What makes a reply good, as text or as the name of a `.txt` or `.md` file. It need not describe the form
            of the answer.
        path: A local judge: a hub id, or a model, adapter or run folder. Each rank holds a whole copy, so serve a large
            judge instead.
        url: A served judge, in place of `path`: an OpenAI-compatible address, such as `http://localhost:8000/v1`.
        mode: `score` grades each reply alone. `rank` shows the judge all replies to a prompt, shuffled, and a reply's
            reward is the share of the others that it beats. That takes one call for each group, and separates replies
            that would get the same grade. A ranking's mean is always 0.5, so the training reward shows no progress.
            Watch the evaluations, which grade each reply alone.
        verdicts: Numbers or words, from the worst to the best, such as `[no,yes]`. They score from 0 to 1 in even
            steps.
        probabilities: For a local judge with `mode=score`: take the expected score under its probabilities for the
            token after `Verdict:`. That varies smoothly, and doesn't depend on the judge keeping to the form. The
            verdicts must begin with different tokens.
        columns: Columns of the dataset that the judge sees too, such as a reference answer.
        show_thoughts: Show the judge the policy's reasoning. Training then shapes the reasoning to please the judge.
        max_new_tokens: The limit on the judge's answer. A reasoning model needs more. With `probabilities`, 0 skips the
            reasons.
        chat_template_kwargs: Variables for the judge's chat template, such as `{enable_thinking: false}`.
        batch_size: Answers that a local judge writes at once, greedily.
        dtype: A local judge's number format, as for `reward.rm.dtype`.
        revision: A local judge's commit, tag or branch on the hub.
        trust_remote_code: Let the judge's repository run its own code.
        served_model: The model's name on the server.
        key_variable: The environment variable that holds the server's key.
        tokenizer: The served model's tokenizer, so that all its special tokens are escaped. The usual ones are escaped
            without it.
        request: More fields for each request. They replace the run's own, which are `temperature: 0` and
            `max_completion_tokens`, and `null` removes one. So `reward.judge.request.temperature=null` suits a model
            that takes no temperature.
        threads: The most requests in flight from each rank.
        timeout: Seconds to wait for the server's answer.
        retries: The most retries of one request, as for `reward.http.retries`.
    """

    range, writes_text = (0, 1), True

    def __init__(
        self,
        rubric: Rubric,
        path: HubIdOrFolder | None = None,
        url: Url | None = None,
        mode: Literal["score", "rank"] = "score",
        verdicts: Verdicts = ("1", "2", "3", "4", "5"),
        probabilities: bool = False,
        columns: tuple[str, ...] = (),
        show_thoughts: bool = False,
        max_new_tokens: NonNegativeInt = 512,
        chat_template_kwargs: dict[str, Any] | None = None,
        batch_size: PositiveInt = 16,
        dtype: DType = "auto",
        revision: str | None = None,
        trust_remote_code: bool = False,
        served_model: str | None = None,
        key_variable: VariableName | None = None,
        tokenizer: HubIdOrFolder | None = None,
        request: dict[str, Any] | None = None,
        threads: Annotated[int, Field(ge=1, le=10_000)] = 8,
        timeout: PositiveFloat = 120,
        retries: NonNegativeInt | None = None,
        *,
        device: torch.device,
        has_bf16: bool = False,
        setting: str = "reward.judge",
    ) -> None:
        check_together(setting, locals())
        self._rubric, self._verdicts, self._setting = read_rubric(rubric, setting), verdicts, setting
        self._shows_thoughts, self._with_reasons = show_thoughts, max_new_tokens > 0
        self.columns, self.column_setting = columns, f"{setting}.columns"
        self.compares_groups, self._prefix = mode == "rank", setting.replace("reward.", "rewards/", 1)
        self.shares = [f"{self._prefix}/{metric}" for metric in ("unscored", "verdict_mass")]
        self._judge: LocalJudge | ServedJudge
        if path:
            self.source, weighed = find_source(setting, path, revision, trust_remote_code), verdicts * probabilities
            options = chat_template_kwargs or {}
            self._judge = LocalJudge(self.source, device, dtype, batch_size, max_new_tokens, options, weighed, has_bf16)
            self._fence = Fence(self._judge.tokenizer)
        else:
            fields: dict[str, Any] = {"model": served_model, "temperature": 0, "max_completion_tokens": max_new_tokens}
            fields |= {"chat_template_kwargs": chat_template_kwargs, **(request or {})}
            endpoint = Endpoint(chat_address(str(url)), key_variable, timeout, retries, setting, threads)
            self._judge = ServedJudge(endpoint, {k: v for k, v in fields.items() if v is not None}, setting)
            self._fence = Fence(_served_tokenizer(tokenizer, trust_remote_code, setting))
            self.concurrency = threads
        # A run that fails before its first checkpoint may be started again in its folder, with another judge.
        answerer = [path or served_model or url, revision, dtype, request, chat_template_kwargs, max_new_tokens]
        self._identity = digest([*answerer, probabilities])[:8]
        self._cache, self._has_given_a_verdict = AnswerCache(), False
        self._misses: list[Answer] = []  # before its first verdict
        self._asked: dict[str, Future[Answer]] = {}  # so that the calls for a batch's groups ask nothing twice
        self.description = self._describe(path or served_model or "the model", url, probabilities)

    def _describe(self, name: str, url: str | None, probabilities: bool) -> str:
        how = f"from {self._verdicts[0]} (0) to {self._verdicts[-1]} (1)"
        how += ", by the verdicts' probabilities" if probabilities else ""
        what = "ranks each group in training, and otherwise grades" if self.compares_groups else "grades"
        sees = f"; it also sees {', '.join(self.columns)}" if self.columns else ""
        return f"{name}{f' at {url}' if url else ''} {what} each reply {how}{sees}"

    @property
    def model(self) -> Any:
        assert isinstance(self._judge, LocalJudge)
        return self._judge.model

    def keep_answers_in(self, folder: Path, name: str, rank: int) -> None:
        self._cache = AnswerCache(folder / f"{name}-{self._identity}.rank{rank}.jsonl")
        self._has_given_a_verdict = len(self._cache) > 0

    def check_row(self, record: Record) -> str | None:
        lacking = next((name for name in self.columns if value_at(record, name) is None), None)
        return lacking and f"some rows have no {lacking}, so {self._setting} grades their replies without it"

    def own_arguments(self, rollouts: Sequence[Rollout], in_groups: bool) -> dict[str, Any]:
        return {"rollout_groups": [r.group for r in rollouts] if in_groups and self.compares_groups else None}

    def reads(self, record: Record, completion: Text, rendered_prompt: str) -> str:
        question = self._to_score(
            self._case(record, *with_prefill_moved(record["prompt"], completion, rendered_prompt))
        )
        return self._judge.rendered(question) if isinstance(self._judge, LocalJudge) else question

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rendered_prompts: Sequence[str],
        log_extra: Callable[[str, Sequence[Any]], None],
        trainer_state: Any = None,
        rollout_groups: Sequence[int] | None = None,
        **given: Any,
    ) -> list[float | None]:
        cases = list(map(self._case, rows_of(given, len(prompts)), prompts, completions, rendered_prompts))
        if rollout_groups is None:
            grades = self._scored(cases)
        else:
            grades = self._ranked(cases, rollout_groups, getattr(trainer_state, "global_step", 0))
        rows = list(map(_saved, grades))
        for name in dict.fromkeys(name for row in rows for name in row):
            log_extra(f"{self._prefix}/{name}", [row.get(name) for row in rows])
        return [grade.score for grade in grades]

    def _case(self, record: Record, prompt: Text, completion: Text, rendered_prompt: str) -> Case:
        messages = to_messages(str(prompt)) if is_transcript(prompt) else as_messages(prompt)
        conversation = self._fence.conversation(messages, (record.get(TEMPLATE_OPTIONS) or {}).get("tools"))
        values = {name: value for name in self.columns if (value := value_at(record, name)) is not None}
        turns = [self._shown(message, rendered_prompt) for message in as_messages(completion, "assistant")]
        return "\n".join([conversation, *self._fence.fields(values)]), self._fence.turns(turns)

    def _shown(self, message: Message, rendered_prompt: str) -> Message:
        if self._shows_thoughts or message["role"] != "assistant":
            return message
        return {**message, "content": without_thoughts(message.get("content") or "", rendered_prompt)}

    def _to_score(self, case: Case) -> str:
        return to_score(self._rubric, *case, self._verdicts, self._with_reasons)

    def _scored(self, cases: Sequence[Case]) -> list[Grade]:
        def read(answer: Answer) -> float | None:
            if answer.probabilities:
                return expected_score(answer.probabilities)
            return read_score(answer.text, self._verdicts)

        questions = list(map(self._to_score, cases))
        answers = self._ask(dict.fromkeys(questions, read))
        return [Grade(*answers[question]) for question in questions]

    def _ranked(self, cases: Sequence[Case], groups: Sequence[int], step: int) -> list[Grade]:
        members = defaultdict(list)
        for row, group in enumerate(groups):
            members[group].append(row)
        shown = {group: _shuffled([cases[row] for row in rows], step) for group, rows in members.items()}
        questions = {group: to_rank(self._rubric, order) for group, order in shown.items() if len(order) > 1}
        answers = self._ask({question: _ranking_of(len(shown[group])) for group, question in questions.items()})
        grades: dict[int, Grade] = {}
        for group, rows in members.items():
            places, answer = answers[questions[group]] if group in questions else ([0], Answer())
            numbers = [shown[group].index(cases[row]) for row in rows]
            scores = shares_beaten([places[n] for n in numbers]) if places and len(rows) > 1 else [None] * len(rows)
            grades |= {row: Grade(s, answer, n + 1) for row, s, n in zip(rows, scores, numbers, strict=True)}
        return [grades[row] for row in range(len(cases))]

    def _ask(self, readers: dict[str, Reader]) -> dict[str, tuple[Any, Answer]]:
        """Each question's verdict and answer."""

        def read(question: str, answer: Answer) -> tuple[Any, Answer]:
            return None if answer.problem else readers[question](answer), answer

        kept = {question: read(question, answer) for question in readers if (answer := self._cache.get(question))}
        known = _with_verdicts(kept)
        new: dict[str, tuple[Any, Answer]] = {}
        own: dict[str, Future[Answer]] = {question: Future() for question in readers if question not in known}
        asked = {question: self._asked.setdefault(question, future) for question, future in own.items()}
        try:
            for question, answer in self._judge.answers([q for q in own if asked[q] is own[q]]):
                new[question] = read(question, answer)
                own[question].set_result(answer)
        except BaseException as error:
            for question in (q for q in own if asked[q] is own[q] and q not in new):
                self._asked.pop(question).set_exception(error)
            raise
        finally:
            if given := _with_verdicts(new):
                self._cache.add({question: answer for question, (_, answer) in given.items()})
                self._has_given_a_verdict = True
        if not self._has_given_a_verdict:
            self._misses.extend([answer for _, answer in new.values()])
        return known | {question: new.get(question) or read(question, asked[question].result()) for question in own}

    def check_batch(self) -> None:
        """Beside another reward, a judge that never gives a verdict would go unnoticed."""
        for question in [question for question, answer in self._asked.copy().items() if answer.done()]:
            del self._asked[question]
        if len(self._misses) >= _PATIENCE and not self._has_given_a_verdict:
            raise UserError(
                f"{self._setting} gave no readable verdict in {len(self._misses)} answers. For the last, "
                f"{_problem(self._misses[-1])}.\n"
                f"Use a stronger judge, raise {self._setting}.max_new_tokens, or for a local one set "
                f"{self._setting}.probabilities=true."
            )


def _with_verdicts(answers: dict[str, tuple[Any, Answer]]) -> dict[str, tuple[Any, Answer]]:
    """Any other answer may be the server's fault, so its question is asked again."""
    return {question: (verdict, answer) for question, (verdict, answer) in answers.items() if verdict is not None}


def _served_tokenizer(path: str | None, trust_remote_code: bool, setting: str) -> Any:
    try:
        return read_tokenizer(find_source(setting, path, None, trust_remote_code)) if path else None
    except UserError as error:
        raise UserError(str(error).replace(f"{setting}.path", f"{setting}.tokenizer", 1)) from error


def _shuffled(cases: Sequence[Case], step: int) -> list[Case]:
    """Equal replies are shown once. The order follows from them and the step, so from no rank and no earlier call."""
    distinct = sorted(set(cases))
    random.Random(json.dumps([step, distinct])).shuffle(distinct)
    return distinct


def _ranking_of(count: int) -> Reader:
    return lambda answer: read_ranking(answer.text, count)


def _problem(answer: Answer) -> str:
    return answer.problem or f"no verdict can be read from the judge's answer, which ends {answer.text[-100:]!r}"


def _saved(grade: Grade) -> dict[str, Any]:
    """Numbers are logged too, and text only stands in the sample."""
    answer = grade.answer
    values = {
        "unscored": float(grade.score is None),
        "verdict_mass": sum(answer.probabilities) if answer.probabilities else None,
        "reasoning": "\n\n".join(filter(None, (answer.thought.strip(), answer.text.strip()))) or None,
        "problem": _problem(answer) if grade.score is None else None,
        "shown_as": grade.shown_as and f"reply {grade.shown_as}",
    }
    return {name: value for name, value in values.items() if value is not None}
