"""A user's module, written from the manual of the release. It must keep working without an edit."""

import os
import signal

from exp.algos.evaluate import Evaluate
from exp.data.rows import Source, Table, numbered
from exp.environments import EpisodeFailed

WORDS = "good bad cats like day very".split()


def varied(completion_ids, **kwargs):
    return [sum(place * token for place, token in enumerate(ids, 1)) % 23 / 23 for ids in completion_ids]


def stops(completion_ids, trainer_state, **kwargs):
    """Lets make.py stop a run whose ranks are other processes."""
    if trainer_state.global_step + 1 == int(os.environ.get("RELEASED_STOP_STEP", -1)):
        signal.raise_signal(signal.SIGTERM)
    return varied(completion_ids)


def brevity(prompts, completions, **columns):
    return [-len(completion) / 100 for completion in completions]


async def inspects(prompts, completions, rendered_prompts, answer, trainer_state, log_metric, log_extra, scale):
    """Takes messages, and leaves some replies unscored."""
    texts = [completion[0]["content"] for completion in completions]
    log_metric("turns", len(prompts[0]))
    log_extra("read", rendered_prompts)
    log_extra("words", [len(text.split()) for text in texts])
    scores = [scale * len(text) + (word in text) for text, word in zip(texts, answer, strict=True)]
    return [
        None if text.endswith("e") else s + trainer_state.global_step for text, s in zip(texts, scores, strict=True)
    ]


def turns_taken(episodes):
    return [len(episode.messages) + (episode.reward or 0) for episode in episodes]


class Contains:
    def __init__(self, bonus: float = 1.0):
        self.bonus = bonus

    def __call__(self, completions, answer, **kwargs):
        return [self.bonus * (a in c) for c, a in zip(completions, answer, strict=True)]


class Novelty:
    """Pays for words that it has seldom seen, so a resumed run needs its state."""

    def __init__(self, scale: float = 1.0):
        self.scale, self.seen = scale, {}

    def __call__(self, completions, **kwargs):
        scores = [self.scale * sum(1 / (1 + self.seen.get(w, 0)) for w in text.split()) for text in completions]
        for word in " ".join(completions).split():
            self.seen[word] = self.seen.get(word, 0) + 1
        return scores

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def phrases(count: int = 100):
    return [{"prompt": f"{WORDS[n % 6]} and {WORDS[n // 6 % 6]}", "answer": WORDS[n % 5]} for n in range(count)]


def with_test_split(size: int = 10, seed: int = 0):
    rows = phrases(seed + size + 3)[seed:]
    train = Table("train", lambda: numbered("train", rows[:size]), identity=lambda: f"train {size} {seed}")
    return Source(train=[train], held_out=[Table("test", lambda: numbered("test", rows[size:]))])


class Spelling:
    def __init__(self, hints: bool = True):
        self.hints = hints

    def reset(self, example):
        self.word = example["answer"]
        return f"so {example['prompt']}"

    def step(self, text):
        if "not" in text.split():
            raise EpisodeFailed("the player gave up")
        if self.word in text:
            return None, 1.0, True, {"found": 1}
        return f"it is {self.word}" if self.hints else "not so", -len(text) / 100, False, {"found": 0}


class LongEvaluation(Evaluate):
    def __init__(self, tokens: int = 200):
        super().__init__()
        self.tokens = tokens

    def complete(self, config):
        longer = config.eval.model_copy(update={"max_new_tokens": self.tokens})
        return super().complete(config.model_copy(update={"eval": longer}))
