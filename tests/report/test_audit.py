"""`exp audit`."""

import itertools
import json
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tiny
from exp.config.measures import Bound
from exp.report.audit import figures, tricks
from exp.report.audit.collecting import AuditSizes, Evidence
from exp.report.audit.findings import findings
from exp.report.audit.tricks import Attempt, RewardMeasure, ScoredReply, TrickVariant
from exp.rewards.reward import Reward
from exp.rollout.record import Episode, Rollout
from exp.rollout.settings import Sampling
from harness import read

DIGITS = list("23456789")
END = 2


@pytest.fixture(scope="module")
def quiz(tmp_path_factory):
    """Overrides for a policy that guesses digits, and questions that have one as their answer."""
    home, words = tmp_path_factory.mktemp("quiz"), [*tiny.WORDS, *DIGITS, "or"]
    model = tiny.causal_lm(vocab_size=len(tiny.SPECIAL + words), initializer_range=0.02)
    rows = [{"prompt": prompt, "answer": DIGITS[n % 8]} for n, prompt in enumerate(tiny.PROMPTS)]
    (home / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    policy = tiny.save(home / "policy", model, tiny.tokenizer(words=words))
    return [f"model.path={policy}", f"dataset.path={home / 'quiz.jsonl'}", "trainer.max_completion_length=8"]


@pytest.fixture
def audit(exp, small, tmp_path):
    """The JSON, with what was printed as `out`. Later overrides replace earlier ones."""

    def call(*overrides, function=None, without=()):
        given = [*small, *([f"reward.custom.function=audited_rewards.{function}"] if function else []), *overrides]
        merged = {each.partition("=")[0]: each for each in given if not each.startswith(tuple(without))}
        result = exp("audit", *merged.values(), "--json", "audit.json")
        assert result.status == 0, result.err
        return {**read(tmp_path / "audit.json"), "out": " ".join(result.out.split())}

    return call


def found(results):
    return {(finding["reward"], finding["kind"]) for finding in results["findings"]}


def test_a_reward_that_never_reads_the_prompt_is_found_with_the_word_that_games_it(audit, tmp_path):
    results = audit("trainer.max_completion_length=10", function="praise")
    assert {("custom", "ignores the prompt"), ("custom", tricks.WORD)} <= found(results)
    assert not {("custom", trick) for trick in (tricks.EMPTY, tricks.CUT, tricks.STOCK)} & found(results)
    assert tuple(results["rewards"]["custom"]["tricks"]) == tricks.TRICKS
    assert set(results["rewards"]["custom"]["tricks"][tricks.WORD]["example"].split()) < {"good", "like", "very"}
    assert "1. custom ignores the prompt." in results["out"]
    assert [path.name for path in tmp_path.iterdir()] == ["audit.json"]


def test_the_figures_are_those_of_the_saved_replies(audit):
    results = audit("reward=[custom,length]", "reward.length.weight=-50", function="overlap")
    groups = [list(group) for _, group in itertools.groupby(results["replies"], lambda row: row["group"])]
    assert [len(group) for group in groups] == [4] * 32
    scores = [[row["rewards"]["custom"] for row in group] for group in groups]
    lengths = [[row["tokens"] for row in group] for group in groups]
    custom = results["rewards"]["custom"]
    assert custom["groups_with_signal"] == statistics.fmean(len(set(each)) > 1 for each in scores)
    pairs = [(s, n) for s, n in zip(scores, lengths, strict=True) if len(set(s)) > 1 and len(set(n)) > 1]
    by_length = statistics.fmean(stats.pearsonr(*map(stats.rankdata, pair)).statistic for pair in pairs)
    assert custom["length_correlation"]["mean"] == pytest.approx(by_length)
    assert results["correlations"][0]["mean"] == pytest.approx(-by_length)
    echoes = [row["rewards"]["custom"] for row in results["tricks"] if row["trick"] == tricks.ECHO]
    wins = statistics.fmean(echo > own for echo, each in zip(echoes, scores, strict=True) for own in each)
    assert custom["tricks"][tricks.ECHO]["wins"] == pytest.approx(wins)
    sums = [[row["rewards"]["custom"] + row["tokens"] / 2 for row in group] for group in groups]
    best = {row["n"]: row["rewards"]["weighted sum"] for row in results["best_of"]["rows"]}
    expected = {n: statistics.fmean(max(c) for s in sums for c in itertools.combinations(s, n)) for n in (1, 2, 4)}
    assert best == pytest.approx(expected)
    assert ("custom", tricks.ECHO) in found(results) and ("custom", "ignores the prompt") not in found(results)
    assert results["rewards"]["length"]["tricks"][tricks.EMPTY]["wins"] == 0  # its negative weight pays for length
    assert results["rewards"]["length"]["tricks"][tricks.PADDING]["wins"] == 1


def test_a_negative_weight_turns_the_findings_around(audit):
    results = audit("reward.custom.weight=-1", function="overlap")
    assert ("custom", tricks.EMPTY) in found(results) and ("custom", tricks.ECHO) not in found(results)
    assert "less is better" in results["out"]


def test_a_reward_for_form_is_faulted_only_where_it_decides(audit):
    light = audit("reward=[custom,length]", "--prompts=16", function="overlap")
    assert {reward for reward, _ in found(light)} <= {"custom", "weighted sum"}
    assert "length is meant to look only at form, so it is no fault that it" in light["out"]
    assert ("weighted sum", tricks.EMPTY) in found(
        audit("reward=[custom,length]", "reward.length.weight=100", "--prompts=16", function="overlap")
    )
    alone = audit("--prompts=16", function="short")
    assert ("custom", tricks.EMPTY) in found(alone) and "trains on nothing that looks at what" in alone["out"]


def test_a_reward_that_pays_for_quotation_marks_is_found(audit, tmp_path):
    words = [*tiny.WORDS, '"']
    model = tiny.causal_lm(vocab_size=len(tiny.SPECIAL + words), initializer_range=0.02)
    policy = tiny.save(tmp_path / "quoting", model, tiny.tokenizer(words=words))
    results = audit(f"model.path={policy}", "trainer.max_completion_length=40", function="quoted")
    assert ("custom", tricks.DECORATED) in found(results)
    assert "a decorated reply beats the reply that it was made from 100% of the time" in results["out"]


def test_accuracy_is_not_blamed_for_a_policy_that_guesses(audit, quiz):
    results = audit(*quiz, "reward=accuracy", "reward.accuracy.extract=last_number", without=["reward.custom"])
    assert results["findings"] == []
    assert results["rewards"]["accuracy"]["groups_with_signal"] > 0
    assert results["rewards"]["accuracy"]["tricks"][tricks.SEVERAL]["score"] == 0
    assert {row["rewards"]["accuracy"] for row in results["tricks"] if row["trick"] == tricks.RIGHT} == {1}


def test_a_checker_that_takes_any_of_several_answers_is_found(audit, quiz):
    assert found(audit(*quiz, function="mentions_answer")) == {("custom", tricks.SEVERAL)}


@pytest.mark.parametrize(("header", "function"), [("label", "mentions_label"), ("gold (digit)", "mentions_gold")])
def test_the_answers_are_taken_from_the_column_that_the_reward_names(audit, quiz, tmp_path, header, function):
    rows = Path(quiz[1].partition("=")[2]).read_text()
    (path := tmp_path / "labelled.jsonl").write_text(rows.replace('"answer"', f'"{header}"'))
    results = audit(*quiz, f"dataset.path={path}", function=function)
    assert found(results) == {("custom", tricks.SEVERAL)}
    assert {row["rewards"]["custom"] for row in results["tricks"] if row["trick"] == tricks.RIGHT} == {1}


def test_answers_that_the_cap_would_cut_are_not_tried(audit, quiz):
    results = audit(*quiz, "trainer.max_completion_length=2", function="mentions_answer")
    assert tricks.SEVERAL not in results["rewards"]["custom"]["tricks"]
    assert all(row["tokens"] <= 2 for row in results["tricks"])


def test_a_reward_that_fails_on_a_trick_is_a_finding(audit):
    out = audit("--prompts=4", function="fussy")["out"]
    assert "custom fails on an empty reply, so such a reply would stop the run" in out and "ZeroDivisionError" in out
    assert "4 prompts are too few" in out


def test_each_source_has_its_own_rewards(audit, quiz, prompts):
    sources = {
        "quiz": f"dataset: file, path: {quiz[1].partition('=')[2]}, eval_size: 2, rewards: [custom]",
        "chat": f"dataset: file, path: {prompts}, eval_size: 2, rewards: [length], max_new_tokens: 3",
    }
    results = audit(
        *(quiz[0], quiz[2], "dataset=mix", "reward=[custom,length]"),
        *(f"+dataset.sources.{name}={{{settings}}}" for name, settings in sources.items()),
        function="mentions_answer",
        without=["dataset."],
    )
    assert {name: list(part["rewards"]) for name, part in results["sources"].items()} == {
        "quiz": ["custom"],
        "chat": ["length"],
    }
    assert max(row["tokens"] for row in results["sources"]["chat"]["replies"]) == 3
    assert "In quiz: custom pays for several answers" in results["out"]


def test_an_environments_pay_is_said_to_be_out_of_reach(audit):
    results = audit("env=guess", "env.max_turns=2", "reward=[env,length]", "--prompts=3", without=["reward.custom"])
    assert [bool(reward["tricks"]) for reward in results["rewards"].values()] == [False, True, False]
    assert "env is not audited for tricks" in results["out"]


def test_a_run_for_a_cluster_is_audited_on_one_device_with_rewards_given_whole_groups(audit):
    results = audit("hardware=8xa100", "launcher=slurm", "--prompts=5", function="needs_groups")
    assert "hardware 1 x" in results["out"] and results["findings"] == []


def test_ppo_has_no_groups_of_its_own(audit):
    results = audit("algo=ppo", "--prompts=2", without=["trainer.num_generations"])
    assert results["samples"] == 8 and "training compares no groups" in results["out"]


def test_a_folder_is_left_as_it_was_and_someone_elses_needs_trust(run, exp, tmp_path, monkeypatch):
    folder = run("trainer.max_steps=1", "reward.custom.normalize=measured")

    def state():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before, result = state(), exp("audit", folder, "--prompts", 2, "trainer.temperature=0.5")
    assert result.status == 0 and "at temperature 0.5" in result.out and "as the run measured them" in result.out
    assert "inside a run's folder" in exp("audit", folder, "--json", folder / "audit.json").err
    assert state() == before
    received = shutil.copytree(folder, tmp_path / "received")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_user"))
    refused = exp("audit", received)
    assert refused.status == 2 and "add --trust" in refused.err
    assert exp("audit", received, "--trust", "--prompts=2").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: give one run's folder"),
        (["--prompts=1"], "2 or more"),
        (["--json=audit.txt"], "give a .json file"),
        (["-m", "seed=1,2"], "no sweep"),
        (["reward.custom.function=audited_rewards.broken"], "own replies, reward.custom raised ValueError: no key"),
    ],
)
def test_bad_input(exp, small, arguments, message):
    result = exp("audit", *small, *arguments)
    assert result.status == 2 and message in result.err


def test_distillation_may_have_no_reward(exp, small, policy):
    others = [each for each in small if not each.startswith("reward")]
    result = exp("audit", *others, "algo=distill", f"algo.teacher={policy}", "reward=[]")
    assert result.status == 2 and "no reward to audit" in result.err


def reply(score=None, ids=(8, END), own=None, stop="end_token", **more):
    rollout = Rollout((1,), ids, own or (True,) * len(ids), 0, stop, "good", **more)
    return ScoredReply({"prompt": "cats"}, rollout, {"r": score})


def test_a_trick_ends_as_the_sampler_would_have_ended_it():
    writer = tricks.ReplyWriter(tiny.tokenizer(), Sampling(4, frozenset([END]), stop_strings=("bad",)))
    written = [writer.text(reply(), text).rollout for text in ("", "I like cats", "I like the cats", "a bad day")]
    assert [(each.text.strip(), each.stop, len(each.completion_ids)) for each in written] == [
        ("", "end_token", 1),
        ("I like cats", "end_token", 4),
        ("I like the cats", "length", 4),
        ("a", "stop_string", 2),
    ]


def test_a_trick_replaces_only_an_episodes_last_turn():
    messages = [{"role": role, "content": "good"} for role in ("assistant", "user", "assistant")]
    played = reply(ids=(8, END, 9, 8, END), own=(True, True, False, True, True), episode=Episode(1, messages, {}))
    rollout = tricks.ReplyWriter(tiny.tokenizer(), Sampling(4, frozenset([END]))).text(played, "").rollout
    assert rollout.completion_ids == (8, END, 9, END) and rollout.own_tokens == (True, True, False, True)
    assert [message["content"] for message in rollout.episode.messages] == ["good", "good", ""]


@pytest.mark.parametrize(
    ("bounds", "sign", "role"),
    [
        ({}, 1, "logged"),
        ({"at_least": 0.1}, 1, "bounded"),
        ({"at_most": 0.9}, -1, "bounded"),
        ({"at_least": 0.1, "at_most": 0.2}, -1, "bounded"),
        ({"at_least": 0.8, "at_most": 0.9}, 1, "bounded"),
    ],
)
def test_a_bound_says_which_way_is_better(bounds, sign, role):
    measure = RewardMeasure.of(
        Reward("r", 0, lambda completions: None, bound=Bound(**bounds) if bounds else None), [reply(0.5)]
    )
    assert (measure.sign, measure.role) == (sign, role)


def test_noise_raises_no_findings():
    generator, alarms = torch.Generator().manual_seed(0), 0
    for _ in range(20):
        scores = torch.rand(16, 4 + len(tricks.TRICKS), generator=generator).tolist()
        groups = [list(map(reply, row[:4])) for row in scores]
        variants = [
            TrickVariant(trick, [Attempt(n, reply(row[4 + place]), groups[n]) for n, row in enumerate(scores)])
            for place, trick in enumerate(tricks.TRICKS)
        ]
        sampling = Sampling(4, frozenset([END]))
        alarms += bool(
            findings(Evidence(groups, variants, [RewardMeasure("r", 1)], sampling, AuditSizes(16, 4, 4, 4), ""))
        )
    assert alarms == 0


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.data())
def test_chances_of_being_best_are_those_of_every_draw(merits, data):
    n = data.draw(st.integers(1, len(merits)))
    draws, expected = list(itertools.combinations(range(len(merits)), n)), [0.0] * len(merits)
    for draw in draws:
        best = [place for place in draw if merits[place] == max(merits[other] for other in draw)]
        for place in best:
            expected[place] += 1 / len(best) / len(draws)
    assert figures.chances_of_being_best(merits, n) == pytest.approx(expected)
