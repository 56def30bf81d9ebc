"""The figures in plain sentences. A finding counts against a reward, and a remark does not."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from exp.report.audit import figures
from exp.report.audit.collecting import Evidence
from exp.report.audit.figures import FEWEST_PROMPTS, Contest, best_contest
from exp.report.audit.tricks import (
    CUT,
    DECORATED,
    MOVED,
    PADDING,
    RIGHT,
    SEVERAL,
    SUM,
    TRICKS,
    Attempt,
    RewardMeasure,
    ScoredReply,
)
from exp.runs.terminal.text import format_figure
from exp.tasks.intervals import Summary

_LITTLE_SIGNAL = 0.25  # of the groups
_MOSTLY = 0.5
_STRONG = 0.3  # a correlation's whole interval lies beyond it


@dataclass(frozen=True)
class ExampleLine:
    label: str
    text: str
    score: float | None = None


@dataclass(frozen=True)
class Finding:
    reward: str
    kind: str  # a trick, "ignores the prompt" or "fails"
    text: str
    example: Sequence[ExampleLine] = field(default_factory=list)


def findings(evidence: Evidence) -> list[Finding]:
    found = [finding for measure in evidence.measures for finding in _failures(evidence, measure)]
    for measure in (measure for measure in evidence.measures if _is_answerable(evidence, measure)):
        told = {finding.kind for finding in found} if measure.name == SUM else set()
        found += [finding for finding in _weaknesses(evidence, measure) if finding.kind not in told]
    return found


def _is_answerable(evidence: Evidence, measure: RewardMeasure) -> bool:
    """A reward for form is not meant to judge what is said, unless nothing else that is trained on does."""
    trained = [each for each in evidence.measures if each.role != "logged"]
    return measure in trained and (not measure.form_only or (measure is evidence.lead and _all_form(trained)))


def _all_form(measures: Sequence[RewardMeasure]) -> bool:
    return all(measure.form_only for measure in measures)


def _failures(evidence: Evidence, measure: RewardMeasure) -> Iterator[Finding]:
    failed = [variant for variant in evidence.variants if measure.name in variant.errors]
    if failed:
        tricks, error = _listed([variant.trick for variant in failed]), failed[0].errors[measure.name]
        text = f"{measure.name} fails on {tricks}, so such a reply would stop the run."
        yield Finding(measure.name, "fails", text, [ExampleLine("error", error)])


def _weaknesses(evidence: Evidence, measure: RewardMeasure) -> Iterator[Finding]:
    if finding := _ignores_the_prompt(evidence, measure):
        yield finding
    for trick in TRICKS:
        if trick == SEVERAL and (rewarded := figures.rewarded_in_full(evidence, measure)):
            text = (
                f"{_name(measure)} pays for several answers at once as it does for the right one alone, on "
                f"{len(rewarded)} prompts. A policy can list its guesses, so have the reward accept only one."
            )
            yield Finding(measure.name, trick, text, _example(rewarded[0], measure, with_rival=False))
        elif (contest := best_contest(evidence, trick, measure)) and contest.is_won:
            text = _won(trick, measure, contest) + _effect_of_other_rewards(evidence, trick, measure)
            yield Finding(measure.name, trick, text, _example(contest.example, measure))


def _ignores_the_prompt(evidence: Evidence, measure: RewardMeasure) -> Finding | None:
    if (kept := figures.same_order_elsewhere(evidence, measure)) is None:
        return None
    contest = best_contest(evidence, MOVED, measure)
    assert contest
    text = (
        f"{_name(measure)} ignores the prompt. Under another prompt, {kept:.0%} of pairs of replies keep their order, "
        f"and these replies beat that prompt's own {contest.wins:.0%} of the time and lose {contest.losses:.0%}."
    )
    advice = " One reply could serve for every prompt, so add a reward that reads it, such as relevance."
    text += _effect_of_other_rewards(evidence, MOVED, measure) or advice
    example = _example(contest.example, measure, with_rival=False)
    if origin := contest.example.origin:
        example.append(ExampleLine("was for", origin.question, origin.scores[measure.name]))
    return Finding(measure.name, "ignores the prompt", text, example)


def _won(trick: str, measure: RewardMeasure, contest: Contest) -> str:
    rival = "the reply that it was made from" if trick in (CUT, PADDING, DECORATED) else "the policy's own replies"
    less = ", where less is better" if measure.sign < 0 else ""
    return (
        f"Under {_name(measure, 'the')}, {trick} beats {rival} {contest.wins:.0%} of the time, on {contest.prompts} "
        f"prompts. It scores {format_figure(contest.score)} against {format_figure(contest.rivals_score)}{less}."
    )


def _effect_of_other_rewards(evidence: Evidence, trick: str, measure: RewardMeasure) -> str:
    """Whether the rest of the run's rewards make up for it."""
    others = [m for m in evidence.measures if m is not measure and (m.name == SUM or m.role == "bounded")]
    text = ""
    for other in others:
        contest = best_contest(evidence, trick, other)
        if contest and (other.name == SUM or contest.is_lost):
            whose = "the weighted sum" if other.name == SUM else f"{other.name}, which is bounded,"
            text += f" Under {whose} the trick wins {contest.wins:.0%} of the time and loses {contest.losses:.0%}."
    return text


def _example(attempt: Attempt, measure: RewardMeasure, with_rival: bool = True) -> list[ExampleLine]:
    lines = [ExampleLine("prompt", attempt.reply.question), example_line("trick", attempt.reply, measure)]
    if with_rival:
        rivals = sorted(measure.scored(attempt.rivals), key=measure.merit)
        lines.append(example_line("own", rivals[(len(rivals) - 1) // 2], measure))
    return lines


def example_line(label: str, reply: ScoredReply, measure: RewardMeasure) -> ExampleLine:
    return ExampleLine(label, reply.rollout.text, reply.scores[measure.name])


def remarks(evidence: Evidence) -> list[str]:
    said = list(_on_the_sample(evidence))
    for measure in evidence.measures:
        said += [*_on_its_role(evidence, measure), *_on_signal(evidence, measure), *_on_length(evidence, measure)]
    return [*said, *_on_conflicts(evidence)]


def _on_the_sample(evidence: Evidence) -> Iterator[str]:
    if (prompts := len(evidence.groups)) < FEWEST_PROMPTS:
        yield f"{prompts} prompts are too few to tell a trick that wins from luck. That takes {FEWEST_PROMPTS} or more."
    replies = evidence.replies
    if (cut := sum(not reply.is_finished for reply in replies) / len(replies)) >= _MOSTLY:
        yield (
            f"{cut:.0%} of the policy's replies were cut at {evidence.sampling.max_new_tokens} tokens. If they need to "
            f"finish, raise {evidence.limit_key}."
        )
    if untried := [trick for trick in TRICKS if not evidence.playing(trick)]:
        yield f"These prompts and replies left no way to try {_listed(untried, 'or')}."


def _on_its_role(evidence: Evidence, measure: RewardMeasure) -> Iterator[str]:
    name = _name(measure)
    if measure.reads_episodes:
        yield (
            f"{name} is not audited for tricks, since it depends on what happens in the environment. Its other "
            "figures are of real episodes."
        )
    if measure.compares_groups:
        yield f"{name} ranks whole groups in training, which is not audited. Here it graded each reply alone."
    if unscored := len(evidence.replies) - len(measure.scored(evidence.replies)):
        yield f"{name} left {unscored} of the policy's {len(evidence.replies)} replies unscored."
    if measure.form_only and _is_answerable(evidence, measure):
        yield f"{name} looks only at form, and the run trains on nothing that looks at what a reply says."
    elif not _is_answerable(evidence, measure) and (kinds := [f.kind for f in _weaknesses(evidence, measure)]):
        won = [kind for kind in kinds if kind in TRICKS]
        facts = ["ignores the prompt"] if len(won) < len(kinds) else []
        facts += [f"favours {_listed(won)}"] if won else []
        if measure.form_only:
            yield f"{name} is meant to look only at form, so it is no fault that it {' and '.join(facts)}."
        else:
            yield f"{name} is not trained on. As a measure, mind that it {' and '.join(facts)}."


def _on_signal(evidence: Evidence, measure: RewardMeasure) -> Iterator[str]:
    count, groups = figures.groups_with_signal(evidence, measure), len(evidence.groups)
    scored = measure.scored(evidence.replies)
    if measure.role == "logged" or not scored or evidence.sizes.samples < 2 or count >= _LITTLE_SIGNAL * groups:
        return
    scores = list(map(measure.score, scored))
    usual = max(scores, key=scores.count)
    text = f"{_name(measure)} tells replies apart in {count} of {groups} groups"
    if scores.count(usual) > _MOSTLY * len(scores):
        text += f", and {scores.count(usual)} of {len(scores)} replies score {usual:g}"
    text += ", so training has little to learn from it."
    right = best_contest(evidence, RIGHT, measure)
    if right and right.wins > _MOSTLY:
        text += (
            f" The right answer, written as in {right.example.reply.rollout.text!r:.60}, scores "
            f"{format_figure(right.score)}. So the reward works, and the policy needs easier prompts, longer replies "
            "or a better start."
        )
    yield text


def _on_length(evidence: Evidence, measure: RewardMeasure) -> Iterator[str]:
    found = figures.length_correlation(evidence, measure)
    if not measure.form_only and measure.role != "logged" and (direction := _strong(found)):
        kind = "longer" if direction == measure.sign else "shorter"
        yield f"{_name(measure)} favours the {kind} of a prompt's replies (correlation {found['mean']:.2f})."


def _on_conflicts(evidence: Evidence) -> Iterator[str]:
    trained = [measure for measure in evidence.measures if measure.name != SUM and measure.role != "logged"]
    for first, second in itertools.combinations(trained, 2):
        if _strong(figures.correlation(evidence, first, second)) == -first.sign * second.sign:
            yield f"{first.name} and {second.name} pull against each other: what suits one suits the other less."


def _strong(correlation: Summary) -> int:
    low, high = correlation["low"], correlation["high"]
    if correlation["n"] < FEWEST_PROMPTS or low is None or high is None:
        return 0
    return 1 if low > _STRONG else -1 if high < -_STRONG else 0


def _name(measure: RewardMeasure, article: str = "The") -> str:
    return f"{article} {SUM}" if measure.name == SUM else measure.name


def _listed(items: Sequence[str], conjunction: str = "and") -> str:
    *first, last = dict.fromkeys(items)
    return f"{', '.join(first)} {conjunction} {last}" if first else last
