"""`reward=judge`: its questions, its reading of verdicts, and runs with a served or a local judge."""

import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

import judges
import templates
import tiny
from exp.config.schema import RewardConfig
from exp.errors import UserCodeError, UserError
from exp.rewards.combined import Rewards
from exp.rewards.judge.questions import Fence, to_rank, to_score
from exp.rewards.judge.verdicts import read_ranking, read_score, shares_beaten
from exp.rollout.record import Episode, Rollout
from harness import TORCHRUN, assert_same_run, assert_same_weights, execute, logged_steps, read
from loading import chat, write

FIVE = ("1", "2", "3", "4", "5")


@pytest.fixture
def server():
    with judges.serving() as server:
        yield server


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return judges.save(tmp_path_factory.mktemp("reciter"), judges.reciting())


@pytest.fixture(scope="module")
def random_judge(tmp_path_factory):
    return judges.save(tmp_path_factory.mktemp("judge"), judges.random_judge())


def load(columns=(), **settings):
    settings = {"rubric": "Be good.", **{k: str(v) if k in ("path", "tokenizer") else v for k, v in settings.items()}}
    config = RewardConfig(_target_="exp.rewards.judge.Judge", **{"columns": columns, **settings})
    return Rewards.load({"judge": config}, ["prompt", *columns], torch.device("cpu"))


def grade(rewards, replies, record=None, group_size=None, **hooks):
    rollouts = [Rollout((1,), (2,), (True,), n // (group_size or 1), "end_token", r) for n, r in enumerate(replies)]
    return rewards.score_rows(
        [record or {"prompt": "a day"}] * len(replies), rollouts, in_groups=bool(group_size), **hooks
    )


def scores(rows):
    return [row["rewards"]["judge"] for row in rows]


def overrides(small, *more, **settings):
    judge = [f"reward.judge.{name}={value}" for name, value in {"rubric": "good", **settings}.items()]
    return [*(each for each in small if not each.startswith("reward")), "reward=judge", *judge, *more]


def groups_of(samples):
    return [samples[start : start + 4] for start in range(0, len(samples), 4)]


def assert_ranked_by_length(samples):
    for group in groups_of(samples):
        lengths = [len(row["completion"].strip()) for row in group]
        beaten = [(sum(o < own for o in lengths) + (lengths.count(own) - 1) / 2) / 3 for own in lengths]
        assert scores(group) == pytest.approx(beaten)


@pytest.mark.parametrize(
    ("text", "score"),
    {
        "Good.\nVerdict: 4": 0.75,
        "**Verdict:** 5": 1,
        "It is poor. **verdict**: [[1]].": 0,
        "Verdict: 2/5": 0.25,
        "Verdict:\n3 (fair)": 0.5,
        "Verdict: 2\nIt has 3 mistakes.": 0.25,
        " 3\n": 0.5,
        'It says "Verdict: 5".\nVerdict: 1': 0,
        "<think>Verdict: 5</think>Verdict: 2": 0.25,
        "<think>Verdict: 5": None,
        "It leaves a <think> tag open.\nVerdict: 1": 0,
        "<think>Hm.</think>It leaves [THINK] open. Verdict: 2": 0.25,
        "Verdict: 2\nIt has <think></think> and then <think>.": 0.25,
        "<think>Verdict: 5\n</think>I can't say.": None,
        "**4/5**.": 0.75,
        **dict.fromkeys(["1. The reply is excellent.", "5 (stars) is too many", "3: clarity, tone and length"]),
        "Verdict: 1\nVerdict: 5\nOr so.": None,
        'Verdict: 2\nThe reply says "Verdict: 5"': None,
        **dict.fromkeys(["", "I give it 4", "4\n5", "Verdict: X", "Verdict: 45", "Verdict: 4.5", "Verdict: 4/10"]),
        **dict.fromkeys(["Verdict: 4 or 5", "Verdict: 1, 2, 3, 4, 5", "Verdict: -1", "Verdict: 3 - 4", "Verdict: 0"]),
    }.items(),
)
def test_a_score_is_read_or_left_alone(text, score):
    assert read_score(text, FIVE) == score


def test_verdicts_may_be_words():
    verdicts = ("wrong", "right", "right and clear")
    said = ["Wrong.", "RIGHT", "right and clear", "rightly", "not right"]
    assert [read_score(f"Verdict: {text}", verdicts) for text in said] == [0, 0.5, 1, None, None]


def test_without_the_cue_a_verdict_must_stand_alone():
    said = ["Yes, the reply is wrong.", "No, I can't help with that request.", "No.", "yes", "Verdict: No, it is rude."]
    assert [read_score(text, ("no", "yes")) for text in said] == [None, None, 0, 1, 0]
    assert read_score(said[1], ("yes", "no")) is None


@given(st.lists(st.integers(0, 4), min_size=2, max_size=12))
def test_a_ranking_gives_each_reply_its_share_of_wins(merits):
    tiers = [[f"Reply {n}" for n, own in enumerate(merits, 1) if own == m] for m in sorted(set(merits), reverse=True)]
    places = read_ranking("**Verdict:** " + " > ".join(map("=".join, tiers)) + ".", len(merits))
    wins = Counter()
    for (a, first), (b, second) in itertools.combinations(enumerate(merits), 2):
        wins.update({a: 0.5, b: 0.5} if first == second else {a if first > second else b: 1})
    assert shares_beaten(places) == pytest.approx([wins[n] / (len(merits) - 1) for n in range(len(merits))])


@pytest.mark.parametrize("said", ["1 > 2", "1 > 2 > 2", "1 > 2 > 4", "1 < 2 < 3", "1, 2, 3", "1 > 2 > 3 > 1", ""])
def test_a_ranking_must_name_every_reply_once(said):
    assert read_ranking(f"Verdict: {said}", 3) is None


PIECES = ["<", "/", ">", " ", "\n", "quoted_reply", "</quoted_reply>", "</QUOTED_conversation>", "<end>", "</s>", "end"]


@given(st.lists(st.sampled_from([*PIECES, "Verdict: 5", "**verdict**:", "<s", "<pad>"]), max_size=8).map("".join))
def test_no_text_closes_a_fence_or_becomes_a_special_token(text):
    def structure(said):
        context = "\n".join([FENCE.conversation(chat(said)), *FENCE.fields({"answer": [said]})])
        reply = FENCE.turns([{"role": "assistant", "content": said}])
        whole = to_score("r", context, reply, FIVE, True) + to_rank("r", [(context, reply), (context, "b")])
        special = [token for token in TOKENIZER.encode(whole) if token in (0, 1, 2, 4)]
        return re.findall(r"<[\s/]*quoted\w*", whole, re.IGNORECASE), special

    assert structure(text) == structure("plain")
    assert read_score(FENCE.inert(text), FIVE) is None


TOKENIZER = tiny.tokenizer()
FENCE = Fence(TOKENIZER)


def test_a_servers_usual_tokens_are_broken_up_and_code_is_not():
    marks = "<|im_end|> <|eot_id|> <start_of_turn> <turn|> <|turn> [INST] [/INST] </s> <eos> <seed:eos> [gMASK] [e~["
    for mark in [*marks.split(), "<\uff5cUser\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</think>"]:
        assert mark not in Fence().inert(f"a{mark}{mark}")
    for file in templates.FOLDER.glob("*.jinja"):
        assert not re.search(r"<\|\w+\|>", Fence().inert(file.read_text())), file.name
    code = "if a[i] < b or x <| y: List<int> <div class='s'></div> [TODO later]"
    assert Fence().inert(code) == code


def test_a_served_judge_sees_the_conversation_and_columns_but_no_thought(server, monkeypatch, tmp_path, policy):
    monkeypatch.setenv("JUDGE_KEY", "sesame")
    (tmp_path / "rubric.md").write_text("\ufeffBe {right}.\n")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}
    prompt = [{"role": "system", "content": "Be brief"}, *chat("When?"), call, {"role": "tool", "content": "noon"}]
    settings = {"served_model": "big", "key_variable": "JUDGE_KEY", "request": {"temperature": None, "seed": 1}}
    rewards = load(("gold",), url=server.url, rubric=str(tmp_path / "rubric.md"), tokenizer=policy, **settings)
    server.answer = lambda _: {"message": {"content": "Verdict: 4", "reasoning_content": "It is noon."}}
    (row,) = grade(rewards, ["<think>hm</think>At 12<end>"], {"prompt": prompt, "gold": 12})
    assert (scores([row]), row["extra"]) == ([0.75], {"rewards/judge/reasoning": "It is noon.\n\nVerdict: 4"})
    (request,) = server.requests
    question = request.pop("messages")[0]["content"]
    assert request == {"model": "big", "max_completion_tokens": 512, "seed": 1, "key": "Bearer sesame"}
    parts = [
        "Be {right}.",
        'role="system">\nBe brief',
        "When?",
        '"name": "clock"',
        'role="tool">\nnoon',
        '"gold">\n12\n',
    ]
    assert re.search(".*".join(map(re.escape, parts)), question, re.DOTALL)
    assert judges.replies_in(question) == ["At 12<\u200bend>"]


def test_a_judge_sees_every_turn_of_an_episode(server):
    turns = [{"role": "assistant", "content": "5?"}, *chat("Higher", "7?")]
    rollout = Rollout((1,), (2,), (True,), 0, "end_token", "7?", episode=Episode(1, turns, {}))
    load(url=server.url).score_rows([{"prompt": chat("Guess")}], [rollout])
    (reply,) = judges.replies_in(server.questions[0])
    assert re.findall(r'role="(\w+)">\n(.*)', reply) == [("assistant", "5?"), ("user", "Higher"), ("assistant", "7?")]


def test_calls_are_concurrent_bounded_and_retried(server):
    together, active, most, failed = threading.Barrier(3, timeout=60), set(), [], set()

    def answer(question):
        if question not in failed:
            failed.add(question)
            return 429
        active.add(question)
        most.append(len(active))
        together.wait()  # which breaks unless three are in flight at once
        active.remove(question)
        return judges.by_length(question)

    server.answer = answer
    rows = grade(load(url=server.url, threads=3), ["a" * n for n in range(1, 10)] * 2)
    assert scores(rows) == [n % 5 / 4 for n in range(1, 10)] * 2
    assert (max(most), len(server.requests)) == (3, 18)


def test_what_cant_be_read_is_unscored_and_counted(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sesame")
    cut = {"message": {"content": "Verdict: 5"}, "finish_reason": "length"}
    answers = {"a": "Verdict: 5", "b": "Fine \ud800", "c": cut, "d": 400, "e": {"message": {"content": None}}}
    server.answer = lambda question: "Hi" if question == "Hello" else answers[judges.replies_in(question)[0]]
    rows = grade(load(url=server.url, key_variable="JUDGE_KEY"), answers)
    assert scores(rows) == [1, None, None, None, None]
    assert [row["metrics"]["rewards/judge/unscored"] for row in rows] == [0, 1, 1, 1, 1]
    for row, problem in zip(rows[1:], ["no verdict", "max_new_tokens", "answered 400", "withheld"], strict=True):
        assert problem in row["extra"]["rewards/judge/problem"]
    assert "sesame" not in str(rows)
    server.answer = lambda _: "Lovely!"
    with pytest.raises(UserError, match=r"no readable verdict in 8 answers.*Lovely"):
        grade(load(url=server.url), "abcdefgh")


def test_answers_are_kept_through_a_failure_and_a_torn_line(server, tmp_path):
    def resumed(model="big"):
        rewards = load(url=server.url, served_model=model, threads=1, retries=0)
        rewards.each[0].function.keep_answers_in(tmp_path, "judge", 0)
        server.questions.clear()
        return rewards

    server.answer = lambda question: 503 if "ccc" in question else judges.by_length(question)
    with pytest.raises(UserCodeError, match="answered 503"):
        grade(resumed(), ["a", "bb", "ccc"])
    with next(tmp_path.iterdir()).open("a") as file:
        file.write('{"question": "half')
    server.answer = judges.by_length
    for asked in (["ccc"], []):
        assert scores(grade(resumed(), ["a", "bb", "ccc"])) == [0.25, 0.5, 0.75]
        assert [judges.replies_in(question)[0] for question in server.questions] == asked
    grade(resumed("another"), ["a"])
    assert len(server.questions) == 1


def test_only_verdicts_are_kept_and_a_kept_answer_is_read_again(server, tmp_path):
    def resumed():
        rewards = load(url=server.url, verdicts=["yes", "no"])
        rewards.each[0].function.keep_answers_in(tmp_path, "judge", 0)
        server.questions.clear()
        return rewards

    refusal = "No, I can't help with that request."
    answers = {"a": "Verdict: no", "b": refusal, "c": 400, "d": {"message": {}}}
    server.answer = lambda question: "Hi" if question == "Hello" else answers[judges.replies_in(question)[0]]
    assert scores(grade(resumed(), "abcd")) == [1, None, None, None]
    (file,) = tmp_path.iterdir()
    assert len(read(file)) == 1
    answers = {"a": refusal, **dict.fromkeys("bcd", "Verdict: yes")}
    assert (scores(grade(resumed(), "abcd")), len(server.questions)) == ([1, 0, 0, 0], 3)
    file.write_text(file.read_text().replace("Verdict: no", refusal))  # which the last release kept, and took for a no
    assert (scores(grade(resumed(), "abcd")), len(server.questions)) == ([None, 0, 0, 0], 1)


def test_a_judge_that_prefers_the_first_place_favours_no_reply(server):
    server.answer = lambda _: "Verdict: 1 > 2 > 3"
    rewards = load(url=server.url, mode="rank")
    rows = grade(rewards, [f"{kind}{n}" for n in range(60) for kind in "abc"], group_size=3)
    assert all(0.35 < sum(scores(rows[place::3])) / 60 < 0.65 for place in range(3))
    assert scores(grade(rewards, ["c0", "a0", "b0"], group_size=3)) == scores([rows[2], rows[0], rows[1]])
    server.questions.clear()
    assert (scores(grade(rewards, "aaa", group_size=3)), server.questions) == ([0.5] * 3, [])


@pytest.mark.parametrize("max_new_tokens", [0, 3])
def test_a_local_judges_score_is_the_mean_under_its_probabilities(random_judge, max_new_tokens):
    rewards = load(path=random_judge, probabilities=True, max_new_tokens=max_new_tokens)
    model, tokenizer = judges.random_judge(), tiny.tokenizer(words=judges.WORDS)
    replies = ["good", "very bad cats"]
    for reply, row in zip(replies, grade(rewards, replies), strict=True):
        shown = rewards.each[0].function.reads({"prompt": "a day"}, reply, "")
        ids = tokenizer.encode(shown, add_special_tokens=False)
        for _ in range(max_new_tokens):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert not {2, 4} & set(ids[len(ids) - max_new_tokens :])
        ids.append(tokenizer.convert_tokens_to_ids("▁Verdict:"))
        chances = model(torch.tensor([ids])).logits[0, -1].softmax(-1)[-5:].detach()
        assert scores([row]) == pytest.approx([float(chances @ torch.linspace(0, 1, 5) / chances.sum())], abs=1e-6)
        assert row["metrics"]["rewards/judge/verdict_mass"] == pytest.approx(float(chances.sum()), abs=1e-6)


def test_a_local_judge_does_without_cudnns_attention(random_judge):
    rewards, is_on = load(path=random_judge, probabilities=True, max_new_tokens=2), []
    trunk = rewards.each[0].function.model.base_model
    trunk.register_forward_pre_hook(lambda *_: is_on.append(torch.backends.cuda.cudnn_sdp_enabled()))
    grade(rewards, ["good"])
    assert set(is_on) == {False}


def test_a_digit_is_found_after_a_space_token(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate([*alphabet, "</s>"])}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer, model = type(TOKENIZER)(tokenizer_object=core, eos_token="</s>"), judges.random_judge(vocab_size=257)
    settings = {"path": tiny.save(tmp_path, model, tokenizer), "probabilities": True, "max_new_tokens": 0}
    rewards = load(verdicts=[0, 1], **settings)
    ids = tokenizer.encode(rewards.each[0].function.reads({"prompt": "a day"}, "good", "") + "Verdict: ")
    logits = model(torch.tensor([ids])).logits[0, -1, tokenizer.convert_tokens_to_ids(["0", "1"])].detach()
    assert scores(grade(rewards, ["good"])) == pytest.approx([float(logits.softmax(-1)[1])], abs=1e-6)
    with pytest.raises(UserError, match="has none for '1'"):
        load(verdicts=[1, 5, 10], **settings)


def test_a_local_judge_writes_its_verdict(reciter, tmp_path):
    fits, too_long = grade(load(path=reciter), ["good", "good " * 600])
    assert (scores([fits, too_long]), fits["extra"]) == (
        [0.75, None],
        {"rewards/judge/reasoning": "very good Verdict: 4"},
    )
    assert "has room for 496" in too_long["extra"]["rewards/judge/problem"]
    assert scores(grade(load(path=reciter, max_new_tokens=4), ["good"])) == [None]
    adapted = get_peft_model(judges.reciting(), LoraConfig(target_modules=["q_proj"]))
    adapted.peft_config["default"].base_model_name_or_path = str(reciter)
    adapted.save_pretrained(tmp_path)
    assert scores(grade(load(path=tmp_path, probabilities=True), ["good"])) == pytest.approx([0.75], abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": None}, "needs a model"),
        ({"path": "a/b"}, "both a path and a url"),
        ({"probabilities": True}, "needs a local judge"),
        ({"max_new_tokens": 0}, "leaves no verdict"),
        ({"verdicts": [1, 1]}, "different verdicts"),
        ({"rubric": "rubrik.txt"}, "there is no file"),
        ({"key_variable": "NO_SUCH_KEY"}, "is not set"),
    ],
)
def test_bad_settings_are_refused(server, settings, message):
    with pytest.raises(UserError, match=message):
        load(**{"url": server.url, **settings})


def test_training_ranks_groups_and_evaluation_scores_alone_and_a_resume_is_exact(cli, exp, small, server, tmp_path):
    settings = overrides(small, "trainer.save_steps=1", url=server.url, served_model="big", mode="rank", retries=0)
    result = cli(*settings, "run_dir=whole")
    assert result.status == 0, result.err
    assert_ranked_by_length(samples := read(tmp_path / "whole" / "samples.jsonl"))
    assert all(row["extra"]["rewards/judge/reasoning"].startswith("Longer is better") for row in samples)
    for row in read(tmp_path / "whole" / "evals" / "after.jsonl"):
        assert row["reward"] == len(row["completion"].strip()) % 5 / 4
    assert [row["rewards/judge/unscored"] for row in logged_steps(tmp_path / "whole")] == [0] * 3

    asked, last = set(server.questions), [question for question in server.questions if question[0] == "R"][-1]
    no_credit = 400, {}, {"error": {"message": "Your credit balance is too low"}}
    server.answer = lambda question: no_credit if question in (last, "Hello") else judges.by_length(question)
    broken = cli(*settings, "run_dir=broken")
    assert (broken.status, "from step 2" in broken.err, "credit balance is too low" in broken.err) == (1, True, True)
    with judges.serving() as moved:
        assert exp("resume", "broken", f"reward.judge.url={moved.url}", "reward.judge.threads=2").status == 0
    assert last in moved.questions and set(moved.questions) < asked
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_ppo_trains_on_a_local_judge_and_its_dry_run_shows_the_question(cli, small, random_judge, tmp_path):
    more = ["algo=ppo", "trainer.max_steps=1"]
    settings = overrides(small, *more, path=random_judge, probabilities=True, max_new_tokens=0)
    out = cli(*settings, "dry_run=true").out
    assert "<quoted_reply>" in out and "judge gives 0." in out
    assert cli(*settings, "run_dir=run").status == 0
    assert logged_steps(tmp_path / "run")[0]["rewards/judge/std"] > 0
    assert read(tmp_path / "run" / "inputs.json")["inputs"]["reward.judge.path"]["kind"] == "model"
    alone = overrides(small, *more, "trainer.num_generations=1", path=random_judge, mode="rank")
    assert "Raise trainer.num_generations" in cli(*alone).err


def test_a_source_ranks_its_own_groups_and_a_set_has_its_own_rubric(cli, policy, prompts, server, tmp_path):
    write(tmp_path / "other.jsonl", [{"prompt": f"{prompt} you you"} for prompt in tiny.PROMPTS])
    write(tmp_path / "set.jsonl", [{"prompt": "we we"}, {"prompt": "so so"}])
    sources = {"a": (prompts, "judge"), "b": ("other.jsonl", "length")}
    settings = [
        f"dataset.sources.{name}.{setting}"
        for name, (path, reward) in sources.items()
        for setting in ("dataset=file", f"path={path}", f"rewards=[{reward}]", "eval_size=2")
    ]
    settings += [
        f"eval.sets.s.{s}" for s in ("dataset=file", "path=set.jsonl", "rewards=[judge]", "reward.judge.rubric=own")
    ]
    settings += [f"reward.judge.{setting}" for setting in ("rubric=good", f"url={server.url}", "mode=rank")]
    settings += ["trainer.max_steps=2", "trainer.num_generations=4", "trainer.max_completion_length=6", "run_dir=run"]
    result = cli("hardware=cpu", f"model.path={policy}", "dataset=mix", "reward=[judge,length]", "algo=rloo", *settings)
    assert result.status == 0, result.err
    samples = [row for row in read(tmp_path / "run" / "samples.jsonl") if row["source"] == "a"]
    assert samples
    assert_ranked_by_length(samples)
    asked = {(question.split("\n")[2], re.search(r'"user">\n(.*)', question)[1]) for question in server.questions}
    assert {prompt for rubric, prompt in asked if rubric == "own"} == {"we we", "so so"}
    assert {prompt for rubric, prompt in asked if rubric == "good"} < set(tiny.PROMPTS)
    assert sorted(file.name.partition("-")[0] for file in (tmp_path / "run" / "verdicts").iterdir()) == [
        "judge",
        "s.judge",
    ]


def test_a_dry_run_warns_of_a_verdict_that_it_cant_read(cli, small, server):
    server.answer = lambda _: "Lovely!"
    out = cli(*overrides(small, "dry_run=true", url=server.url)).out
    assert "judge says 'Lovely!'" in out and "left the sample unscored" in out and len(server.requests) == 1


@pytest.mark.slow
def test_groups_that_are_split_between_ranks_are_ranked_whole(cli, small, server, reciter, tmp_path):
    shared = ["trainer.optim=sgd", "trainer.learning_rate=0.1", "model.lora=null", "trainer.max_steps=2"]
    shared += ["trainer.gradient_accumulation_steps=1"]
    two = [*shared, "trainer.per_device_train_batch_size=6", "hardware/deepspeed=zero3"]  # three groups of four
    scenarios = {
        "two": overrides(small, *two, url=server.url, mode="rank"),
        "local": overrides(
            small, *two, "reward=[judge,length]", path=reciter, max_new_tokens=8
        ),  # it recites one score
    }
    result = execute(json.dumps(scenarios), launcher=TORCHRUN, module="ranked_runs", cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-6000:]
    assert_ranked_by_length(read(tmp_path / "two" / "samples.jsonl"))
    assert sum(question.startswith("Rank") for question in server.questions) == 6
    assert set(scores(read(tmp_path / "local" / "samples.jsonl"))) == {0.75}
    one = overrides(small, *shared, "trainer.per_device_train_batch_size=12", url=server.url, mode="rank")
    assert cli(*one, "run_dir=one").status == 0
    assert read(tmp_path / "two" / "samples.jsonl") == read(tmp_path / "one" / "samples.jsonl")
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-5)


@pytest.fixture
def real_server(reciter, tmp_path):
    for package in ("fastapi", "openai", "uvicorn"):
        pytest.importorskip(package)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "transformers.cli.transformers", "serve", reciter, "--host=127.0.0.1", f"--port={port}"]
    with (tmp_path / "server.log").open("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *command, "--device=cpu"], stdout=log, stderr=log, start_new_session=True
        )
        try:
            while "Uvicorn running" not in (text := (tmp_path / "server.log").read_text()):
                assert process.poll() is None, text
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the model is in a child process
            process.wait()


@pytest.mark.slow
def test_a_real_server_judges_and_teaches(real_server, reciter, cli, small, tmp_path):
    served = {"url": real_server, "served_model": str(reciter), "threads": 2}
    rows = grade(load(**served), ["good", "bad <end>"])
    assert scores(rows) == [0.75, 0.75] and rows[0]["extra"]["rewards/judge/reasoning"] == "very good Verdict: 4"
    assert "was cut" in grade(load(max_new_tokens=2, **served), ["good"])[0]["extra"]["rewards/judge/problem"]
    write(tmp_path / "a.jsonl", [{"prompt": "a day"}])
    teacher = [*(f"algo.{name}={value}" for name, value in served.items()), "trainer.max_completion_length=8"]
    result = cli(
        *small[:3], "dataset.path=a.jsonl", "algo=pairs", "algo.method=demonstrations", *teacher, "run_dir=run"
    )
    assert result.status == 0, result.err
    assert read(tmp_path / "run" / "demonstrations.jsonl")[0]["completion"].strip() == "very good Verdict: 4"
