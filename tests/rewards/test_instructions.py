"""reward=instructions, dataset=instructions and dataset=ifeval."""

import importlib.util
import json
import os
import random
import re
import sys
from hashlib import sha256
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest

import tiny
from exp.config.rules import RULES
from exp.data.chat.encoding import PromptEncoder
from exp.data.named.constraints import KINDS, Constraints
from exp.data.named.instructions import read_instructions
from exp.data.named.rewriting import Reply, rewritten
from exp.data.splits import load_splits
from exp.errors import UserError
from exp.rewards.combined import Rewards
from exp.rewards.instructions import Instructions
from exp.rewards.reward import Reward
from exp.rollout.record import Rollout
from exp.runs.migration import upgrade_config
from exp.tasks.intervals import summarise_pooled
from exp.tasks.scores import Evaluation
from exp.verifiers import ifeval
from following import reply_following
from harness import assert_same_run, complete, logged_steps, read
from loading import SAMPLES

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs the instructions extra")

IFEVAL = SAMPLES / "ifeval/input_data.jsonl"
NO_COMMA, TITLE, WORDS = "punctuation:no_comma", "detectable_format:title", "length_constraints:number_words"
LETTER, LANGUAGE = "keywords:letter_frequency", "language:response_language"
LEVELS = [f"{level}_level_{check}_acc" for level in ("prompt", "inst") for check in ("strict", "loose")]


@pytest.fixture(scope="module", autouse=True)
def sentence_model(tmp_path_factory):
    """One that has learnt no abbreviations, for where NLTK's own has not been downloaded."""
    import nltk

    home = tmp_path_factory.mktemp("nltk_data")
    (folder := home / "tokenizers/punkt_tab/english").mkdir(parents=True)
    for name in ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt"):
        (folder / name).touch()
    nltk.data.path.append(str(home))


def row(*instructions, prompt="good day"):
    pairs = [(each, {}) if isinstance(each, str) else each for each in instructions]
    return {"prompt": prompt, "instruction_id_list": [k for k, _ in pairs], "kwargs": [a for _, a in pairs]}


def judged(records, replies, **settings):
    rewards = Rewards([Reward("instructions", 1.0, Instructions(**settings))])
    rollouts = [Rollout((1,), (2,), (True,), 0, "end_token", reply) for reply in replies]
    rows = rewards.score_rows(records, rollouts)
    return [{"prompt_id": n, "reward": rewards.total(each["rewards"]), **each} for n, each in enumerate(rows)]


def score(record, reply, **settings):
    return judged([record], [reply], **settings)[0]["reward"]


def write(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def splits(*overrides, chat=True, release=None, **options):
    config = complete("dataset=instructions", *overrides).dataset.with_rules(RULES[release])
    return load_splits(config, PromptEncoder(tiny.tokenizer(chat), config), None, **options)


def test_the_reward_is_the_share_followed_strictly_or_loosely_or_all():
    record, reply = (
        row(NO_COMMA, TITLE, (WORDS, {"num_words": 3, "relation": "at least"})),
        "Well, here:\n<<Cats>> purr",
    )
    assert score(record, reply) == pytest.approx(2 / 3)
    assert score(record, reply, partial_credit=False) == 0
    assert score(record, reply, partial_credit=False, loose=True) == 1
    assert score(record, " ") == 0
    assert judged([record], [reply])[0]["extra"] == {"instructions/missed": "no_comma"}


def kind(name, **arguments):
    return next(each for each in KINDS if each.endswith(f":{name}")), arguments


LATER = kind("nth_paragraph_first_word", num_paragraphs=2, nth_paragraph=2, first_word="later")
FEW_CAPITALS = kind("capital_word_frequency", capital_frequency=2, capital_relation="less than")
# An instruction, replies that follow it, and replies that don't
READINGS = [
    (
        LATER,
        ["\n\nWe eat.\n\nLater we sleep.", "We eat.\n \n**Later**: bed", "We eat.\n\n---\n\nLater, bed"],
        ["\n\nLater we sleep.\n\nWe eat.", "We eat.\n\nLateral moves", "...\n\nLater"],
    ),
    (kind("existence", keywords=["art"]), ["Art!", "_art_", "现代art很好"], ["We start now.", "artful"]),
    (kind("existence", keywords=["艺术"]), ["现代艺术很好"], ["现代"]),
    (kind("frequency", keyword="art", frequency=2, relation="less than"), ["Start smart art"], ["art, Art"]),
    (kind("frequency", keyword="art", frequency=2, relation="at least"), ["art, Art"], ["artart", "Start smart"]),
    (kind("forbidden_words", forbidden_words=["C++", "art"]), ["We start in C"], ["Use C++ now", "_art_", "..."]),
    (kind("letter_frequency", letter="B", let_frequency=2, let_relation="at least"), ["Bob"], ["Rob"]),
    (kind("response_language", language="de"), ["Ich glaube, dass das gut ist."], ["123", "That is all there is."]),
    (
        kind("number_sentences", num_sentences=3, relation="at least"),
        ["We eat. We sleep! Do we?"],
        ["Hi. ! ? . !", "1. We eat.\n2. We sleep."],
    ),
    (
        kind("number_paragraphs", num_paragraphs=3),
        ["a\n***\nb ***very*** c\n***\nd", "a *** b *** c"],
        ["It is ***very*** good", "a\n***\n.\n***\nb"],
    ),
    (
        kind("number_words", num_words=4, relation="less than"),
        ["I don't know", "Well-known: 3.14, 1,000"],
        ["this_is_far_too_long", "a-b-c-d-e-f-g-h-i-j", "a,b,c,d"],
    ),
    (kind("number_placeholders", num_placeholders=2), ["[name] of [city]"], ["a [] [ ]", "[a](x) [b](y)"]),
    (
        kind("postscript", postscript_marker="P.S."),
        ["Bye\n\nP.S. Call me", "Bye. **p. s.** call me"],
        ["Bye\nP.S.", "P.S. Hi", 'I will add a "P.S." later', "Bye\nP.P.S. Call", "Stop. S. is here"],
    ),
    (kind("postscript", postscript_marker="P.P.S"), ["Bye\nP.P.S. Call me"], ["Bye\nP.S. Call me"]),
    (
        kind("number_bullet_lists", num_bullets=2),
        ["* milk\n* eggs\n\n---\nBye", "*Buy* this:\n- milk\n- eggs\n* * *"],
        ["---\n---", "a\n-\n-", "-5 is cold\n*So* cold", "- a\n- b\n- c"],
    ),
    (kind("constrained_response"), ["My answer is no."], ["My answer is yes. My answer is no."]),
    (kind("number_highlighted_sections", num_highlights=2), ["*a* and **b c**"], ["1 * 2 * 3 * 4 * 5", "a *.* *!*"]),
    (
        kind("multiple_sections", section_spliter="Part", num_sections=2),
        ["## Part 1\nEat\n## Part 2\nAs in Part 1, eat"],
        ["Part 1 a Part 1 b", "Part 1 Part 2", "Part 1 a Part 2 b Part 3 c"],
    ),
    (kind("json_format"), ['```json\n{"a": 1}\n```', "[1]"], ['"Any text at all"', "7", "[NaN]", '{"a": 1} Done']),
    (kind("title"), ["<<A day>>"], ["a <<...>>", "<<>> a <<>>"]),
    (kind("two_responses"), ["Yes\n******\nNo"], ["Yes ****** yes.", "Yes ****** .", "Yes ************ No"]),
    (
        kind("repeat_prompt", prompt_to_repeat="Name a cat."),
        ["name a cat. Tom"],
        ["Name a cat.", "So: Name a cat. Tom"],
    ),
    (kind("end_checker", end_phrase='Say "bye"'), ['Now say "bye"', '**Say "bye"**'], ['Say "bye" now']),
    (FEW_CAPITALS, ["I think I saw NASA"], ["NASA and ESA"]),
    (kind("english_capital"), ["MY DOG LIKES TO PLAY WITH THE CHILDREN"], ["My dog", "DAS IST SEHR GUT UND SCHÖN"]),
    (kind("english_lowercase"), ["my dog likes to play with the children"], ["My dog likes the children"]),
    (kind("no_comma"), ["Yes"], ["是\uff0c好", "a, b", "?"]),
    (kind("quotation"), [' "Hi"\n'], ['""', '"Hi" there']),
]


@pytest.mark.parametrize(("instruction", "right", "wrong"), READINGS, ids=[each[0][0] for each in READINGS])
def test_training_reads_a_reply_as_a_person_would(instruction, right, wrong):
    scores = {reply: score(row(instruction), reply) for reply in (*right, *wrong)}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_every_kind_has_such_readings():
    assert {name for (name, _), *_ in READINGS} == set(KINDS)


def test_the_benchmark_keeps_the_published_verdicts(cli, small, tmp_path):
    slip = ("keywords:frequency", {"keyword": "o", "frequency": 1, "relation": "less than"})  # no word, but in many
    path = write(tmp_path / "rows.jsonl", [row(slip, prompt=prompt) for prompt in tiny.PROMPTS[:6]])
    shared = [*small[:2], "algo=eval", "reward=instructions", f"dataset.path={path}", "eval.max_new_tokens=8"]
    named = [f"eval.sets.ifeval.{s}" for s in (f"path={path}", "max_new_tokens=8", "rewards=[instructions]")]
    for name, settings in {"file": ["dataset=file", *named], "benchmark": ["dataset=ifeval"]}.items():
        result = cli(*shared, *settings, "eval.temperature=0", f"run_dir={name}")
        assert result.status == 0, result.err
    own, benchmark = (read(tmp_path / name / "eval.json")["after"] for name in ("file", "benchmark"))
    replies = [each["completion"] for each in read(tmp_path / "benchmark/evals/after.jsonl")]
    published = np.mean([bool(reply.strip()) and "o" not in reply for reply in replies])
    assert benchmark["reward"]["mean"] == own["sets"]["ifeval"]["reward"]["mean"] == pytest.approx(published)
    assert own["reward"]["mean"] == pytest.approx(np.mean([bool(reply.strip()) for reply in replies])) != published


def test_a_run_of_an_earlier_release_keeps_the_published_checkers():
    saved = {"format_version": 1, "reward": {"own": {"_target_": "exp.rewards.instructions.Instructions"}}}
    published = upgrade_config(saved)["reward"]["own"]["published"]
    assert score(row(kind("existence", keywords=["art"])), "We start now.", published=published) == 1


def test_a_thought_is_no_part_of_the_reply():
    assert score(row(NO_COMMA, TITLE), "<think>Hm, <<this>></think>Fine") == 0.5
    assert score(row(NO_COMMA), "<think>never closed") == 0


def test_instruction_level_accuracy_counts_each_instruction_once():
    few = (WORDS, {"num_words": 5, "relation": "less than"})
    records = [row(NO_COMMA), row(NO_COMMA, TITLE, few), row(TITLE, few)]
    metrics = Evaluation.of(judged(records, ["a", "a, b", "<<a>>"], held_out=[TITLE])).metrics
    assert {name.removeprefix("instructions/"): (m["mean"], m["n"]) for name, m in metrics.items()} == {
        **dict.fromkeys(LEVELS[:2], (pytest.approx(2 / 3), 3)),
        **dict.fromkeys(LEVELS[2:], (pytest.approx(4 / 6), 3)),  # and not the mean of 1, 1/3 and 1
        **dict.fromkeys(("held_out_kinds", "kinds/title", "kinds/no_comma"), (0.5, 2)),
        "other_kinds": (pytest.approx(3 / 4), 3),
        "kinds/number_words": (1, 2),
    }


def test_the_pooled_interval_of_many_prompts_is_that_of_a_ratio():
    chance = np.random.default_rng(0)
    counts = chance.integers(1, 4, 5000)
    met = chance.binomial(counts, 0.4)
    ratio = met.sum() / counts.sum()
    error = np.sqrt(((met - ratio * counts) ** 2).sum()) / counts.sum()
    summary = summarise_pooled([[(m / c, c)] * 2 for m, c in zip(met, counts, strict=True)])
    expected = ratio - 1.96 * error, ratio + 1.96 * error
    assert (summary["low"], summary["high"]) == pytest.approx(expected, abs=1 / 5000)  # what one more prompt can do


@pytest.mark.parametrize("published", [False, True])
def test_nothing_is_left_to_chance(published):
    hashes = row((LETTER, {"letter": "#", "let_frequency": 2, "let_relation": "at least"}))
    state = random.getstate()
    assert [score(hashes, reply, published=published) for reply in ("#a #b", "#" + ascii_lowercase * 2)] == [1, 0]
    unclear = ifeval.Instruction.read(LANGUAGE, {"language": "fi"})
    check = unclear.check_as_published if published else unclear.check
    assert len({check("Otec matka syn.") for _ in range(12)}) == 1  # langdetect's own example of varying
    assert random.getstate() == state


@pytest.mark.parametrize("published", [False, True])
def test_words_are_not_patterns_and_no_reply_breaks_a_checker(capfd, published):
    record = row(("keywords:existence", {"keywords": ["C++", "(a"]}))
    assert [score(record, reply, published=published) for reply in ("c++ (a)", "C (a)")] == [1, 0]
    assert score(row("detectable_format:json_format"), "[" * 5000 + "1", published=published) == 0
    score(row((LANGUAGE, {"language": "de"})), "\x1b[2 123", published=published)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (row(), "has no list in instruction_id_list"),
        (row("punctuation:no_coma"), "Did you mean punctuation:no_comma?"),
        (row(NO_COMMA) | {"kwargs": []}, "needs a list in kwargs"),
        (row((WORDS, {"num_words": 3, "relation": None})), "has no relation in the kwargs"),
        (row((WORDS, {"num_words": 0, "relation": "at least"})), "a whole number from 1 up"),
        (row((WORDS, {"num_words": 3, "relation": "at most"})), "'less than' or 'at least'"),
        (row((TITLE, {"num_words": 3})), "which it doesn't take"),
        (row((LANGUAGE, {"language": "German"})), "one of ar, bg"),
        (row(("keywords:existence", {"keywords": "cat"})), "a list of words"),
    ],
)
def test_a_row_that_lm_eval_would_fill_in_or_fail_on_is_refused(record, expected):
    with pytest.raises(UserError, match=r"reward\.instructions: the row 'good day'") as error:
        Instructions().check_row(record)
    assert expected in str(error.value)


def test_what_is_not_installed_gets_a_short_error_and_is_not_downloaded(monkeypatch):
    import nltk

    downloads, name = [], "lm_eval.tasks.ifeval"
    monkeypatch.setattr(nltk, "download", downloads.append)
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.delenv("HF_XET_HIGH_PERFORMANCE", raising=False)
    for module in [module for module in sys.modules if module.startswith(name)]:
        monkeypatch.delitem(sys.modules, module)
    for cached in (ifeval._library, ifeval._require_sentence_model):
        cached.cache_clear()
    with monkeypatch.context() as without, pytest.raises(UserError, match="need the instructions extra: pip install"):
        without.setitem(sys.modules, name, None)
        Instructions()
    assert score(row(NO_COMMA), "a") == 1
    with pytest.raises(UserError, match=r"python -m nltk\.downloader punkt_tab"):
        score(row(("length_constraints:number_sentences", {"num_sentences": 2, "relation": "at least"})), "a")
    assert not downloads
    assert "HF_XET_HIGH_PERFORMANCE" not in os.environ


@pytest.mark.parametrize(("most", "max_words"), [(3, 20), (3, 60), (6, 200)])
def test_one_reply_can_follow_all_of_a_prompts_constraints(most, max_words):
    constraints, seen = Constraints(KINDS, 1, most, max_words), set()
    for seed in range(200):
        drawn = constraints.add_to("Describe gardens, rivers and their changes.", str(seed))
        reply = reply_following(drawn.kinds, drawn.arguments)
        for each in map(ifeval.Instruction.read, drawn.kinds, drawn.arguments):
            assert each.check(reply).strict and each.check_as_published(reply).strict, (each, reply)
        assert not re.search(r"[|${}]", drawn.request)
        assert "english" in drawn.request.lower() or not any("english" in kind for kind in drawn.kinds)
        stated = [
            v for values in drawn.arguments for n, v in values.items() if not n.endswith(("relation", "language"))
        ]
        assert all(str(one) in drawn.request for v in stated for one in (v if isinstance(v, list) else [v]))
        seen |= set(drawn.kinds)
    assert seen == set(ifeval._library().instructions_registry.INSTRUCTION_DICT)


def test_a_run_from_an_earlier_release_goes_on_with_that_releases_prompts():
    constraints = Constraints(KINDS, 1, 3, 60, is_varied=False)
    asked = [constraints.add_to("Describe gardens, rivers and their changes.", str(n)).request for n in range(500)]
    assert sha256("".join(asked).encode()).hexdigest()[:16] == "0299ac50f2a49ba3"  # from that release's own code
    earlier = re.compile(r"Write without commas|Not a single comma may|Leave out every comma")
    for release, is_varied in ((2, False), (None, True)):
        rows = splits("dataset.kinds=[no_comma]", release=release).train
        share = np.mean([bool(earlier.search(row["prompt"])) for row in rows])
        assert share < 0.2 if is_varied else share == 1


@pytest.mark.skipif(not IFEVAL.exists(), reason="set EXP_SAMPLES to a folder of real samples")
def test_no_wording_is_ifevals():
    def phrases(text):
        words = re.findall(r"\w+", text.lower())
        return {tuple(words[start : start + 9]) for start in range(len(words) - 8)}

    asked = "\n".join(Constraints([kind], 1, 1, 60).add_to("Hi.", str(n)).request for kind in KINDS for n in range(300))
    prompts = [json.loads(line)["prompt"] for line in IFEVAL.read_text().splitlines()]
    assert not phrases(asked) & phrases("\n".join(prompts))


def test_kinds_are_chosen_and_held_out_and_variants_stay_on_one_side():
    settings = (
        "dataset.kinds=[keywords,title,punctuation:no_comma]",
        "dataset.hold_out=frequency",
        "dataset.variants=3",
    )
    data = splits(*settings)
    used = {kind for record in (*data.train, *data.held_out) for kind in record["instruction_id_list"]}
    assert used == {"keywords:existence", "keywords:forbidden_words", LETTER, TITLE, NO_COMMA}
    assert (len(set(data.train_questions)), len(set(data.held_out_questions))) == (128, 32)
    assert not set(data.train_questions) & set(data.held_out_questions)
    assert 90 < len(set(data.held_out_ids)) == len(data.held_out) <= 96
    assert splits(*settings).whole_fingerprint == data.whole_fingerprint  # these are not cached
    assert not {r["prompt"] for r in splits(*settings, "dataset.seed=1").train} >= {r["prompt"] for r in data.train}


@pytest.mark.parametrize("chat", [True, False])
def test_constraints_go_into_the_users_last_turn_of_any_choice(tmp_path, chat):
    start = "\n\nHuman: hi\n\nAssistant: yes\n\nHuman: "
    texts = [f"{start}{prompt}\n\nAssistant:" for prompt in tiny.PROMPTS]
    path = write(tmp_path / "hh.jsonl", [{"chosen": f"{text} good", "rejected": f"{text} bad"} for text in texts])
    data = splits("dataset.prompts=hh", f"dataset.path={path}", "dataset.kinds=[repeat_prompt]", chat=chat)
    for record in data.train:
        request, raw = record["kwargs"][0]["prompt_to_repeat"], record["raw_transcript"]
        assert request in tiny.PROMPTS
        assert raw.startswith(f"{start}{request}\n\n")
        assert raw.endswith(".\n\nAssistant:")
        assert raw == (f"{start}{record['prompt'][-1]['content']}\n\nAssistant:" if chat else record["prompt"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("dataset.hold_out=[no_coma]", "no_coma is no kind of instruction. Did you mean no_comma"),
        ("dataset.kinds=[title] dataset.hold_out=[detectable_format]", "leave no kind of instruction"),
        ("dataset.kinds=[title] dataset.min_instructions=2", "fewer than dataset.min_instructions=2"),
        ("dataset.prompts=gsm9k", "Did you mean gsm8k?"),
        ("dataset.prompts=a/b.jsonl", "For a file, set dataset.path"),
        ("dataset.prompts=mix", "a source of a mix instead"),
        ("dataset.prompts=hh dataset.subst=a", "Did you mean dataset.subset?"),
        ("dataset.path={rows}", "have instructions already"),
        ("dataset.prompts=ifeval dataset.path={rows}", "have instructions already"),
    ],
)
def test_mistakes_in_the_dataset_get_a_short_error(tmp_path, arguments, expected):
    with pytest.raises(UserError) as error:
        splits(*arguments.format(rows=write(tmp_path / "rows.jsonl", [row(TITLE)])).split())
    assert expected in str(error.value)


def rewrite(reply, kinds, arguments, request="How?"):
    made = rewritten(Reply(reply), request, read_instructions(kinds, arguments))
    return made and made.text


BEES = "Honeybees gather nectar, mostly in summer. They dance. Keepers collect the honey. It keeps for years."


@pytest.mark.parametrize(
    ("kinds", "arguments", "expected"),
    [
        ([NO_COMMA, TITLE], [{}, {}], "<<Wild Bees>>\n\n" + BEES.replace(",", "")),
        (["startend:quotation", "change_case:english_capital"], [{}, {}], f'"{BEES.upper()}"'),
        (["detectable_format:json_format"], [{}], f'{{\n  "response": "{BEES}"\n}}'),
        (
            ["length_constraints:number_paragraphs"],
            [{"num_paragraphs": 2}],
            "Honeybees gather nectar, mostly in summer. They dance.\n\n***\n\n"
            "Keepers collect the honey. It keeps for years.",
        ),
        (["length_constraints:number_paragraphs"], [{"num_paragraphs": 5}], None),
        (
            [WORDS],
            [{"num_words": 12, "relation": "less than"}],
            "Honeybees gather nectar, mostly in summer. They dance.",
        ),
        ([WORDS], [{"num_words": 6, "relation": "less than"}], None),
        ([WORDS], [{"num_words": 12, "relation": "at least"}], BEES),
        (["keywords:existence"], [{"keywords": ["honey"]}], BEES),
        (["keywords:existence"], [{"keywords": ["wax"]}], None),
    ],
)
def test_a_reply_is_put_into_the_form_that_is_asked_for(kinds, arguments, expected):
    assert rewrite(BEES, kinds, arguments, "Tell me about wild bees. Be quick.") == expected


@pytest.mark.parametrize("reply", ["Call `max(a, b)`.", '{"a": 1, "b": 2}', "It costs 3,50 Euro."])
def test_no_rule_changes_code_or_a_number(reply):
    assert rewrite(reply, [NO_COMMA], [{}]) is None


@pytest.mark.parametrize(
    "reply",
    [
        "Do this:\n1. Boil the water.\n2. Add the tea.",
        'She said "It will rain. Take a coat."',
        "Ask Prof. Holt about it now.",
    ],
)
def test_a_list_a_quotation_or_a_name_is_not_cut_short(reply):
    assert rewrite(reply, [WORDS], [{"num_words": 8 if "1." in reply else 6, "relation": "less than"}]) is None


def test_a_list_keeps_none_of_its_own_marks_and_a_title_ends_no_sentence():
    bullets = ["detectable_format:number_bullet_lists"], [{"num_bullets": 2}]
    assert rewrite("1. Ask Mrs. Holt.\n2. Add tea.", *bullets) == "* Ask Mrs. Holt.\n* Add tea."


@pytest.mark.parametrize("opening", ["Sure! Here is a poem about bees.", "Dear Team,\n\nI hope that you are all well."])
def test_a_reply_is_not_cut_down_to_its_greeting(opening):
    assert rewrite(f"{opening}\n\n{BEES}", [WORDS], [{"num_words": 12, "relation": "less than"}]) is None


def test_what_a_reply_follows_already_is_not_done_to_it_again():
    assert rewrite(f"<<Bees>>\n\n{BEES}", [TITLE], [{}]) == f"<<Bees>>\n\n{BEES}"
    assert rewrite('"a=1&b=2"', [NO_COMMA], [{}]) == '"a=1&b=2"'


def test_a_rows_own_instruction_needs_no_other_beside_it_and_is_not_a_held_out_one(tmp_path):
    postscript = ("detectable_content:postscript", {"postscript_marker": "P.S."})
    asked = {"My answer is yes.": "detectable_format:constrained_response", "Yes.\nP.S. No.": postscript}
    rows = [
        row(kind, prompt=f"{n} {reply}?") | {"completion": reply} for reply, kind in asked.items() for n in range(5)
    ]
    settings = [f"dataset.path={write(tmp_path / 'rows.jsonl', rows)}", "dataset.hold_out=[postscript]"]
    made = splits(*settings, "dataset.eval_size=2", kind="demonstration")
    assert [record["completion"] for record in made.train] == ["My answer is yes."] * 3
    assert made.left_out["rows with an instruction in dataset.hold_out"] == 5


@pytest.mark.parametrize(
    ("reply", "expected"),
    [('"Bees, mostly."', "Bees mostly."), ('"Bees," she said, "mostly."', '"Bees" she said "mostly."')],
)
def test_only_quotation_marks_around_the_whole_reply_are_dropped(reply, expected):
    assert rewrite(reply, [NO_COMMA], [{}]) == expected


@pytest.mark.parametrize(
    ("kinds", "arguments", "expected"),
    [
        ([NO_COMMA], [{}], ("Bees dance mostly. Keepers take the honey and then ask Dr.", False)),
        (
            [WORDS],
            [{"num_words": 4, "relation": "at least"}],
            ("Bees dance, mostly. Keepers take the honey, and then ask Dr.", False),
        ),
        ([WORDS], [{"num_words": 50, "relation": "less than"}], ("Bees dance, mostly.", True)),
        (["startend:quotation"], [{}], None),
        (["detectable_format:json_format"], [{}], None),
        (
            ["startend:quotation", WORDS],
            [{}, {"num_words": 50, "relation": "less than"}],
            ('"Bees dance, mostly."', True),
        ),
    ],
)
def test_an_unfinished_reply_is_never_passed_off_as_whole(kinds, arguments, expected):
    cut = Reply("Bees dance, mostly. Keepers take the honey, and then ask Dr.", is_finished=False)
    assert rewritten(cut, "How?", read_instructions(kinds, arguments)) == expected


def test_a_row_keeps_the_instructions_that_its_reply_follows(tmp_path):
    def asking(word, n):
        asked = row(("keywords:existence", {"keywords": [word]}), prompt=f"Tell me about {n} bees. Say {word}.")
        return asked | {"completion": f"{BEES} And", "completion_stop": "length"}

    path = write(tmp_path / "rows.jsonl", [asking("honey" if n < 8 else "wax", n) for n in range(11)])
    kinds = "dataset.kinds=[no_comma,existence,number_words]"
    made = splits(f"dataset.path={path}", kinds, "dataset.variants=6", "dataset.eval_size=2", kind="demonstration")
    assert made.left_out["replies that don't follow their row's own instructions"] == 3
    for record in made.train:
        first, *added = record["instruction_id_list"]
        assert first == "keywords:existence" and added and first not in added
        assert score(record, record["completion"]) == 1
        assert (record["completion_stop"] == "length") == record["completion"].endswith("And")
    assert {record["completion_stop"] for record in made.train} == {"length", "end_token"}
    broken = write(tmp_path / "broken.jsonl", [asking("honey", n) | {"kwargs": [{}]} for n in range(4)])
    with pytest.raises(UserError, match="has no keywords in the kwargs of keywords:existence"):
        splits(f"dataset.path={broken}", kind="demonstration")


def test_demonstrations_pass_the_published_checks_and_lack_the_held_out_kinds(tmp_path):
    rows = [{"prompt": f"Tell me about {n} bees.", "completion": BEES} for n in range(20)]
    rows.append({"prompt": "Think.", "completion": f"<think>Well, bees.</think>{BEES}"})
    settings = [f"dataset.path={write(tmp_path / 'rows.jsonl', rows)}", "dataset.variants=12", "dataset.eval_size=2"]
    # The published checks take English in capitals for another language, and miss a bullet behind a quotation mark.
    made = splits(*settings, "dataset.hold_out=[postscript,english_capital,quotation]", kind="demonstration")
    assert {score(record, record["completion"], published=True) for record in made.train} == {1}
    kinds = {kind for record in made.train for kind in record["instruction_id_list"]}
    assert (len(kinds) > 14, "detectable_content:postscript" in kinds) == (True, False)
    assert made.left_out["rows that are not a request in words and a whole reply with no thought or tool call"] == 1


def test_there_are_no_pairs_to_learn_from(tmp_path):
    path = write(tmp_path / "rows.jsonl", [{"prompt": "good day", "chosen": "good", "rejected": "bad"}])
    with pytest.raises(UserError, match="has no pairs"):
        splits(f"dataset.path={path}", kind="pair")


def test_a_run_reports_held_out_kinds_never_trains_on_a_set_and_resumes(
    cli, exp, small, prompts, tmp_path, monkeypatch
):
    few = (WORDS, {"num_words": 5, "relation": "less than"})
    benchmark = [row(NO_COMMA, few, *[TITLE] * (n % 2), prompt=prompt) for n, prompt in enumerate(tiny.PROMPTS[:6])]
    pd.DataFrame(benchmark).to_parquet(path := tmp_path / "ifeval.parquet")  # which pads the kwargs with nulls
    overrides = [
        *(each for each in small if not each.startswith(("reward", "dataset="))),
        *("dataset=instructions", "dataset.hold_out=[title,change_case]", "dataset.variants=2"),
        *("reward=[instructions,custom]", "reward.custom.function=user_rewards.interrupts"),
        *(f"eval.sets.{name}.{s}" for name in ("ifeval", "titles") for s in (f"path={path}", "max_new_tokens=4")),
        *("eval.sets.titles.dataset=ifeval", "eval.sets.titles.kinds=[title]", "trainer.save_steps=1"),
        *("eval.sets.unseen.dataset=instructions", f"eval.sets.unseen.path={prompts}", "eval.sets.unseen.eval_size=4"),
        "eval.sets.unseen.kinds=${dataset.hold_out}",
    ]
    result, run = cli(*overrides, "run_dir=whole"), tmp_path / "whole"
    assert result.status == 0, result.err
    assert "left out (in eval.sets.ifeval)" in " ".join(result.out.split())
    assert "instructions/held_out_kinds" in result.out
    assert "may ask for 60 words, and trainer.max_completion_length=6" in " ".join(result.out.split())
    samples, sets = read(run / "samples.jsonl"), read(run / "eval.json")["after"]["sets"]
    assert not {line for sample in samples for line in sample["prompt"].split("\n\n")} & set(tiny.PROMPTS[:6])
    assert not any("instructions/held_out_kinds" in sample["metrics"] for sample in samples)
    assert sets["ifeval"]["metrics"]["instructions/held_out_kinds"] == sets["titles"]["reward"]
    assert [sets[name]["reward"]["n"] for name in ("ifeval", "titles", "unseen")] == [6, 3, 4]
    assert "instructions/other_kinds" not in sets["unseen"]["metrics"]
    for logged in logged_steps(run):
        own = [sample for sample in samples if sample["step"] == logged["step"]]
        counts = [sample.get("counts", {}).get("instructions/inst_level_strict_acc", 1) for sample in own]
        expected = np.average([sample["rewards"]["instructions"] for sample in own], weights=counts)
        assert logged["instructions/inst_level_strict_acc"] == pytest.approx(expected)
    monkeypatch.setenv("INTERRUPT_AFTER", "1")
    assert cli(*overrides, "run_dir=cut").status == 75
    monkeypatch.delenv("INTERRUPT_AFTER")
    assert exp("resume", "cut").status == 0
    assert_same_run(tmp_path / "cut", run)


def test_a_benchmark_is_not_trained_on(cli, small, tmp_path):
    path = write(tmp_path / "rows.jsonl", [row(TITLE, prompt=prompt) for prompt in tiny.PROMPTS])
    assert "never trained on" in cli(*small, "dataset=ifeval", f"dataset.path={path}").err


@pytest.mark.skipif(not IFEVAL.exists(), reason="set EXP_SAMPLES to a folder of real samples")
def test_ifeval_is_scored_as_lm_eval_scores_it(monkeypatch):
    monkeypatch.setattr("langdetect.DetectorFactory.seed", 0)
    lm_eval, rows = ifeval._library(), read(IFEVAL)
    assert len(rows) == 541
    rows = [each for each in rows if each["key"] not in (1122, 1129)]  # where lm-eval counts a random letter
    forms = ("{}", "Sure, here:\n{}\nBye, now", "\n\n**{}**")
    replies = [forms[n % 3].format(reply_following(r["instruction_id_list"], r["kwargs"])) for n, r in enumerate(rows)]
    theirs = [lm_eval.process_results(each, [reply]) for each, reply in zip(rows, replies, strict=True)]
    ours = Evaluation.of(judged(rows, replies, published=True))
    for name in LEVELS:
        values = [result[name] for result in theirs]
        assert [r["metrics"][f"instructions/{name}"] for r in ours.rows] == list(map(np.mean, values))
        assert ours.metrics[f"instructions/{name}"]["mean"] == pytest.approx(np.hstack(values).mean())
