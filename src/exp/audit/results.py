"""An audit as plain data, which is both printed and saved."""

import itertools
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import partial

from exp.audit import figures
from exp.audit.collecting import Evidence
from exp.audit.findings import Shown, findings, remarks, shown
from exp.audit.replies import SUM, Measure, Reply
from exp.audit.tricks import TRICKS
from exp.runs.files import Row


def results(evidence: Evidence) -> Row:
    pairs = itertools.combinations([measure for measure in evidence.measures if measure.name != SUM], 2)
    return {
        "prompts": len(evidence.groups),
        "samples": evidence.sizes.samples,
        "group_size": evidence.sizes.group_size,
        "rewards": {measure.name: _of_measure(evidence, measure) for measure in evidence.measures},
        "correlations": [{"rewards": [a.name, b.name], **figures.correlation(evidence, a, b)} for a, b in pairs],
        "best_of": _best_of(evidence),
        "remarks": remarks(evidence),
        "findings": list(map(asdict, findings(evidence))),
        "replies": [_of_reply(reply) for reply in evidence.replies],
        "tricks": [{"trick": v.trick, **_of_reply(a.reply)} for v in evidence.variants for a in v.attempts],
    }


def _of_measure(evidence: Evidence, measure: Measure) -> Row:
    contests = {trick: figures.best_contest(evidence, trick, measure) for trick in TRICKS}
    return {
        "role": measure.role,
        "less_is_better": measure.sign < 0,
        "form_only": measure.form_only,
        "score": figures.mean_score(evidence, measure),
        "groups_with_signal": figures.groups_with_signal(evidence, measure) / len(evidence.groups),
        "length_correlation": figures.length_correlation(evidence, measure),
        "tricks": {trick: _of_contest(contest) for trick, contest in contests.items() if contest},
    }


def _of_contest(contest: figures.Contest) -> Row:
    values = {field.name: getattr(contest, field.name) for field in fields(contest)}
    return values | {"example": contest.example.reply.rollout.text}


def _of_reply(reply: Reply) -> Row:
    rollout = reply.rollout
    row = {"group": rollout.group, "prompt": reply.record["prompt"], "completion": rollout.text, "stop": rollout.stop}
    return {**row, "tokens": reply.tokens, "rewards": reply.scores}


def _best_of(evidence: Evidence) -> Row:
    lead, samples = evidence.lead, evidence.sizes.samples
    rows = []
    for n in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        best = partial(figures.best_of, evidence, n)
        scores = {measure.name: best(_score_by(measure)) for measure in evidence.measures}
        tokens, finished = best(lambda reply: reply.tokens), best(lambda reply: reply.is_finished)
        rows.append({"n": n, "rewards": scores, "tokens": tokens, "finished": finished})
    example = []
    if group := next((lead.scored(group) for group in evidence.groups if lead.varies_in(group)), None):
        best_reply, worst = max(group, key=lead.merit), min(group, key=lead.merit)
        example = [Shown("prompt", best_reply.question), shown("best", best_reply, lead), shown("worst", worst, lead)]
    return {"by": lead.name, "rows": rows, "example": list(map(asdict, example))}


def _score_by(measure: Measure) -> Callable[[Reply], float | None]:
    return lambda reply: reply.scores[measure.name]
