"""Rewards with known weaknesses, and some with none."""

from user_rewards import _text, varied


def _pairs(prompts, completions):
    return [
        (prompt.split(), _text(completion).split()) for prompt, completion in zip(prompts, completions, strict=True)
    ]


def praise(completions, **_):
    return [sum(word in ("good", "like", "very") for word in _text(each).split()) for each in completions]


def overlap(prompts, completions, **_):
    return [len(set(prompt) & set(reply)) / len(set(prompt)) for prompt, reply in _pairs(prompts, completions)]


def mentions_answer(prompts, completions, answer, **_):
    return [float(gold in reply) for (_, reply), gold in zip(_pairs(prompts, completions), answer, strict=True)]


def mentions_gold(prompts, completions, gold_digit, **_):
    return mentions_answer(prompts, completions, gold_digit)


def fussy(completions, **_):
    """Only where all replies are alike, since the policy may write an empty one too."""
    return [1 / len(_text(each)) if len(set(completions)) == 1 else 0.0 for each in completions]


def needs_groups(completion_ids, **_):
    assert len(completion_ids) % 4 == 0
    return varied(completion_ids)


def short(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]


short.form_only = True


def broken(**_):
    raise ValueError("no key")


def mentions_label(completions, label):
    return [float(own in completion) for completion, own in zip(completions, label, strict=True)]


def quoted(completions, **_):
    return [float(_text(each).strip().startswith('"') and _text(each).strip().endswith('"')) for each in completions]
