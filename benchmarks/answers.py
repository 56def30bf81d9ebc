"""How often `reward=accuracy` and plain math-verify pay for right answers, and for the same answers made wrong.

python -m benchmarks.answers [--count N] [--gsm8k FILE]
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from math_verify import parse, verify

from exp.rewards.answers import Extraction
from exp.rewards.verifiable import Accuracy

# Ways to write one value. The first is the dataset's.
Spellings = Callable[[int, int], list[str]]

REPLIES: list[tuple[Extraction, str]] = [
    ("boxed", r"So the answer is $\boxed{@}$."),
    ("boxed", "\\[\n\\boxed{@}\n\\]"),
    ("boxed", r"<think>Perhaps \boxed{0}? No.</think> **Answer:** \(\boxed{@}\)"),
    ("tag", "<answer>@</answer>"),
    ("tag", "<think>Let me see.</think>\n<answer>\n$@$\n</answer>"),
    ("tag", r"<answer>\boxed{@}</answer>"),
    ("tag", r"<answer>\(@\)</answer>"),
    ("tag", "<answer>**@**</answer>"),
    ("tag", r"<answer>The result is $\boxed{@}$.</answer>"),
]


def _integer(n: int) -> list[str]:
    grouped = [f"{n:,}".replace(",", separator) for separator in (",", "{,}", r",\!", r"\,")]
    units = [r" \text{ m}", r"\,\text{dollars}", r"\text{ cm}^2", " apples", r"^\circ"]
    fonts = [rf"\{font}{{{n}}}" for font in ("textbf", "mathbf", "text")]
    return [str(n), *grouped, *(f"{n}{unit}" for unit in units), *fonts, rf"\${n:,}.00", f"x = {n}"]


def _fraction(a: int, b: int) -> list[str]:
    below = 2 * a * b + 1
    return [
        rf"\frac{{{a}}}{{{below}}}",
        rf"\dfrac{{{a}}}{{{below}}}",
        f"{a}/{below}",
        rf"\frac{{{2 * a}}}{{{2 * below}}}",
    ]


def _matrix(a: int, b: int) -> list[str]:
    return [rf"\begin{{{kind}}} {a} \\ -{b} \end{{{kind}}}" for kind in ("pmatrix", "bmatrix")]


KINDS: dict[str, Spellings] = {
    "integer": lambda a, b: _integer(a * b**3),
    "negative": lambda a, b: [f"-{a}", f"\u2212{a}", f"-{a}.0", rf"-{a}^\circ\text{{C}}"],
    "decimal": lambda a, b: [f"{a}.{b}5", f"{a}.{b}50", rf"{a}.{b}5 \text{{ kg}}", rf"\${a}.{b}5"],
    "tiny": lambda a, b: [f"{a}.5e-{b + 9}", rf"{a}.5 \times 10^{{-{b + 9}}}", rf"{a}5 \cdot 10^{{-{b + 10}}}"],
    "percent": lambda a, b: [rf"{a}\%", f"{a}%", str(a), rf"{a} \text{{ percent}}", f"{a / 100}"],
    "fraction": _fraction,
    "mixed": lambda a, b: [rf"{a}\frac{{1}}{{{b}}}", rf"\frac{{{a * b + 1}}}{{{b}}}", f"{a} 1/{b}"],
    "root": lambda a, b: [rf"{a}\sqrt{{3}}", rf"{a} \sqrt3", rf"\sqrt{{{3 * a * a}}}", rf"{a}\sqrt{{3}} \text{{ cm}}"],
    "pi": lambda a, b: [rf"\frac{{{a}\pi}}{{{b}}}", rf"\frac{{{a}}}{{{b}}}\pi", f"{a}π/{b}"],
    "rounded": lambda a, b: [rf"\sqrt{{{a * a + 1}}}", f"{math.sqrt(a * a + 1):.8f}"],
    "tuple": lambda a, b: [f"({a}, -{b})", rf"\left( {a},-{b} \right)", rf"({a},\ -{b})"],
    "interval": lambda a, b: [rf"(-\infty, {a}]", rf"\left(-\infty,{a}\right]", rf"x \in (-\infty, {a}]"],
    "set": lambda a, b: [f"-{b}, {a}", f"{a}, -{b}", rf"\{{{a}, -{b}\}}", rf"{a} \text{{ and }} -{b}"],
    "matrix": _matrix,
    "complex": lambda a, b: [f"{a} + {b}i", f"{b}i+{a}", rf"{a}+{b}\,i"],
    "polynomial": lambda a, b: [f"x^2 + {a}x", f"x(x+{a})", f"{a}x + x^{{2}}"],
    "equation": lambda a, b: [f"y = {a}x + {b}", f"y={b}+{a}x", f"{a}x - y + {b} = 0"],
    "base": lambda a, b: [f"{a:o}_8", f"{a:o}_{{8}}", f"{a:o}"],
    "choice": lambda a, b: [form.replace("@", "ABCDE"[a % 5]) for form in (r"\text{(@)}", "@", "(@)", r"\textbf{(@)}")],
    "name": lambda a, b: [form.replace("@", ("Evelyn", "east", "Yes")[a % 3]) for form in (r"\text{@}", "@")],
}


@dataclass(frozen=True)
class Case:
    kind: str
    gold: str
    extract: Extraction
    right: str
    wrong: str


def generated(count: int, seed: int = 0) -> Iterator[Case]:
    chance = random.Random(seed)
    for number in range(count):
        kind = list(KINDS)[number % len(KINDS)]
        a, b = chance.randint(2, 98), chance.randint(2, 40)
        yield _case(kind, KINDS[kind](a, b), KINDS[kind](a + 1, b), chance)


def from_gsm8k(file: Path) -> Iterator[Case]:
    chance = random.Random(0)
    for line in file.read_text(encoding="utf-8").splitlines():
        gold = json.loads(line)["answer"].rpartition("####")[2].strip()
        value = int(gold.replace(",", ""))
        yield _case("gsm8k", [gold, *_integer(value)[1:]], _integer(value + 1), chance)


def _case(kind: str, right: list[str], wrong: list[str], chance: random.Random) -> Case:
    spelling, (extract, reply) = chance.randrange(len(right)), chance.choice(REPLIES)
    return Case(kind, right[0], extract, reply.replace("@", right[spelling]), reply.replace("@", wrong[spelling]))


def ours(case: Case, reply: str) -> float:
    return Accuracy(case.extract, timeout=30)(["?"], [reply], lambda *_: None, answer=[case.gold])[0]


def plain(case: Case, reply: str) -> float:
    """math-verify at its defaults, on the whole reply."""
    return float(verify(parse(f"${case.gold}$"), parse(reply)))


def show(title: str, cases: list[Case]) -> None:
    for name, score in (("exp", ours), ("math-verify", plain)):
        right, wrong = sum(score(c, c.right) for c in cases), sum(score(c, c.wrong) for c in cases)
        rates = (f"{paid:.0f} of {len(cases)} ({paid / len(cases):.1%})" for paid in (right, wrong))
        print("{:<11}{:<13}right answers paid: {:<24}wrong answers paid: {}".format(title, name, *rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file of GSM8K's rows")
    arguments = parser.parse_args()
    show("generated", list(generated(arguments.count)))
    if arguments.gsm8k:
        show("gsm8k", list(from_gsm8k(arguments.gsm8k)))


if __name__ == "__main__":
    main()
