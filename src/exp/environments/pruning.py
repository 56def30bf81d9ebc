"""`env=pruning`: keep the chunk that answers the question, and drop the rest."""

import math
import re
from collections.abc import Callable, Sequence

from exp.data.named.squad import words_of
from exp.data.rows import Record
from exp.environments.protocol import Step
from exp.errors import UserError

MALFORMED = -0.5
_WORDS_THEN_LIST = re.compile(r"[^\w\[]*\w[^\[]*\[[^\[\]]*\]\s*")
_K1, _B = 1.2, 0.75  # BM25's usual constants


class ContextPruning:
    """The model replies with a mask such as `[1, 0, 1, 1, 0]`, and its last list of the right length counts.

    Keeping the answer earns 1, less half the share of the other chunks that are kept. Losing the answer earns 0, and a
    reply without a mask -0.5.
    """

    def __init__(self, *, count_tokens: Callable[[str], int]) -> None:
        self._count_tokens = count_tokens

    def reset(self, example: Record) -> None:
        if missing := {"question", "chunks", "answer_chunk"} - example.keys():
            raise UserError(f"env=pruning needs the columns {', '.join(sorted(missing))}. Use dataset=squad.")
        self._question, self._chunks, self._answer = example["question"], example["chunks"], example["answer_chunk"]
        self._answer_first = example.get("answer_first", False)

    def step(self, text: str) -> Step:
        count, sizes = len(self._chunks), [self._count_tokens(chunk) for chunk in self._chunks]
        mask = read_mask(text, count) if not self._answer_first or _WORDS_THEN_LIST.fullmatch(text) else None
        scores = bm25(self._question, self._chunks)
        baselines: dict[str, Sequence[float]] = {
            "keep_all": [1] * count,
            "random": [0.5] * count,  # a coin for each chunk, in expectation
            "bm25": [int(place == scores.index(max(scores))) for place in range(count)],
        }
        metrics = score_mask(mask, self._answer, sizes) if mask else {"reward": MALFORMED}
        reward = metrics.pop("reward")
        for baseline, kept in baselines.items():
            metrics |= {f"{baseline}/{name}": value for name, value in score_mask(kept, self._answer, sizes).items()}
        return Step(None, reward, True, {"valid_mask": bool(mask), **metrics})


def read_mask(text: str, count: int) -> list[int] | None:
    """The last list of that many zeros and ones. Any other list, such as a citation, is passed over."""
    masks = re.findall(rf"\[\s*[01](?:\s*,\s*[01]){{{count - 1}}}\s*\]", text)
    return [int(digit) for digit in re.findall("[01]", masks[-1])] if masks else None


def score_mask(mask: Sequence[float], answer: int, sizes: Sequence[int]) -> dict[str, float]:
    """The reward is 1 for perfect pruning, 0.5 for keeping everything, and 0 without the answer."""
    distractors = (sum(mask) - mask[answer]) / (len(mask) - 1)
    return {
        "reward": mask[answer] * (1 - distractors / 2),
        "answer_kept": mask[answer],
        "distractors_kept": distractors,
        "answer_minus_distractors": mask[answer] - distractors,
        "tokens_saved": 1 - sum(kept * size for kept, size in zip(mask, sizes, strict=True)) / max(1, sum(sizes)),
    }


def bm25(question: str, chunks: Sequence[str]) -> list[float]:
    """With the episode's chunks as the whole collection."""
    texts = [words_of(chunk) for chunk in chunks]
    mean_length = sum(map(len, texts)) / len(texts) or 1

    def weight(word: str, text: list[str]) -> float:
        holders, count = sum(word in other for other in texts), text.count(word)
        rarity = math.log(1 + (len(texts) - holders + 0.5) / (holders + 0.5))
        return rarity * count * (_K1 + 1) / (count + _K1 * (1 - _B + _B * len(text) / mean_length))

    return [sum(weight(word, text) for word in words_of(question)) for text in texts]
