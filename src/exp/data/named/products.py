"""`dataset=products`: word problems, in model-written words, that take the product of two three-digit numbers."""

import random

_NAMES = "Ada Ben Chen Dara Eli Fay Gus Hana Ivan Jo Kofi Lena".split()
_THINGS = [
    tuple(pair.split())
    for pair in (
        "boxes pens, bags beads, crates apples, shelves books, jars buttons, trays eggs, albums stamps, sacks nuts, "
        "tins nails, baskets plums, packs cards, tanks fish"
    ).split(", ")
]
_FACTS = (
    ("{name} has {a} {groups}.", "Each holds {b} {items}."),
    ("{name} buys {a} {groups}.", "There are {b} {items} in each."),
    ("{name} fills {a} {groups}.", "Each gets {b} {items}."),
)
_ASIDES = (
    "{name} lives at number {c}.",
    "The shop is {c} metres away.",
    "The town is {c} years old.",
    "Bus {c} goes by.",
)


def load_products(asides: int = 1, size: int = 2000, eval_size: float = 64, seed: int = 0) -> list[dict[str, str]]:
    """The problems are generated from model-written sentences.

    Args:
        asides: Sentences in each problem with a number that has nothing to do with the question.
    """
    return [_problem(random.Random(f"{seed} {asides} {number}"), asides) for number in range(size + int(eval_size))]


def _problem(draw: random.Random, asides: int) -> dict[str, str]:
    (groups, items), name, a, b = draw.choice(_THINGS), draw.choice(_NAMES), *(draw.randint(100, 999) for _ in "ab")
    sentences = [fact.format(name=name, groups=groups, items=items, a=a, b=b) for fact in draw.choice(_FACTS)]
    for aside in draw.choices(_ASIDES, k=asides):
        sentences.insert(draw.randint(0, len(sentences)), aside.format(name=name, c=draw.randint(100, 999)))
    return {"prompt": " ".join([*sentences, f"How many {items} are there?"]), "answer": str(a * b)}
