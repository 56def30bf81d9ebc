"""Episodes: whose tokens are whose, what they earn, and how they fail."""

import itertools
import json
import math
import socket
import subprocess
import sys
from functools import partial
from typing import Literal

import pytest
import torch
from trl import chat_template_utils

import tiny
from exp.data.named.squad import PruningPrompt
from exp.environments.collector import Draw, load_collector
from exp.environments.guess import GuessTheNumber
from exp.environments.pruning import MALFORMED, ContextPruning, bm25, read_mask, score_mask
from exp.environments.tools import Tools, calls_in
from exp.errors import UserCodeError, UserError
from exp.rollout.record import Rollout
from harness import SUPPORT, complete, read
from loading import splits, write
from rig import build_trainer, collect, gradients, watch_rollouts

ECHO = ["env=custom", "env._target_=user_environments.Echo", "reward=env", "env.max_turns=3"]


@pytest.fixture(scope="module")
def plain(small):
    return [override for override in small if not override.startswith("reward")]


def play(overrides, records, *replies, tokenizer=None, room=None):
    """Every episode gets the same replies, in order."""
    tokenizer, turns = tokenizer or tiny.tokenizer(), itertools.cycle(replies)

    def sample(requests, on_finish=None):
        text = next(turns)
        ids = (*tokenizer.encode(text, add_special_tokens=False), 4)
        return [Rollout(r.prompt_ids, ids, (True,) * len(ids), r.group, "end_token", text) for r in requests]

    config = complete(*overrides)
    collector = load_collector(config, config.dataset, tokenizer, room)
    return collector.collect([Draw(record, 0, 0) for record in records], sample)[1]


def test_an_episode_is_the_conversation_as_its_template_writes_it():
    tokenizer, records = tiny.tokenizer(), [{"prompt": "a day it"}, {"prompt": "a day it was"}, {"prompt": "a " * 9}]
    short, whole, capped = play(ECHO, records, "good", "the cats", "so")
    messages = [{"role": "user", "content": "so a day it was"}, *whole.episode.messages]
    assert [*whole.prompt_ids, *whole.completion_ids] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert (
        tokenizer.decode(list(itertools.compress(whole.completion_ids, whole.own_tokens))) == "good<end> the cats<end>"
    )
    assert [rollout.episode.reward for rollout in (short, whole, capped)] == pytest.approx([1.04, 1.12, 1.14])
    assert [rollout.episode.metrics["unfinished"] for rollout in (short, whole, capped)] == [False, False, True]


def test_text_that_would_not_stay_text_fails_its_episode():
    texts = {"a day": "", "a <end> assistant good": "holds <end>", "a \ud83d": "surrogate"}
    for key in ("observation", "opening"):
        records = [{"prompt": "a", "observation": "so", key: text} for text in texts]
        rollouts = play([*ECHO, "env._target_=user_environments.Repeats"], records, "good")
        for rollout, reason in zip(rollouts, texts.values(), strict=True):
            assert reason in rollout.episode.failure
            assert rollout.episode.reward == (None if reason else 3)
            assert (rollout.prompt_ids + rollout.completion_ids).count(4) == (2 if reason else 6)


def test_an_episode_ends_when_the_context_is_full():
    (rollout,) = play(ECHO, [{"prompt": "a day it was"}], "good", room=12)
    assert (rollout.episode.metrics["turns"], rollout.episode.metrics["unfinished"]) == (1, True)


@pytest.mark.parametrize("fast", [True, False])
def test_only_the_models_own_tokens_are_in_the_loss(plain, tmp_path, fast):
    settings = [*plain, *ECHO, "model.lora=null", "trainer.beta=0", "trainer.gradient_accumulation_steps=1"]
    trainer = build_trainer(tmp_path, *settings, f"algo.fast={fast}")
    trainer.model.train()
    trainer.choose_paths()
    rollouts = watch_rollouts(trainer)
    batch = collect(trainer, [{"prompt": "a day it was so"}] * 4)
    own = sum(sum(rollout.own_tokens) for rollout in rollouts)
    assert batch.mean_length.sum() == own < sum(len(row.completion_ids) for row in batch.rows)
    loss = 0
    for rollout, advantage in zip(rollouts, batch.advantages[:, 0], strict=True):
        ids = torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]])
        log_probs = trainer.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        loss -= advantage * log_probs[len(rollout.prompt_ids) - 1 :][list(rollout.own_tokens)].sum() / own
    expected = torch.autograd.grad(loss, trainer.model.lm_head.weight)[0]
    torch.testing.assert_close(gradients(trainer, batch)["lm_head.weight"], expected, atol=1e-6, rtol=1e-4)
    assert trainer.unlogged["sampling/sampling_logp_difference/max"] == [pytest.approx(0, abs=1e-4)]


def test_ppo_masks_observations_too(plain, tmp_path):
    trainer = build_trainer(tmp_path, *plain, *ECHO, "algo=ppo")
    trainer.model_wrapped = trainer.actor_critic.train()
    rollouts = watch_rollouts(trainer)
    mask = collect(trainer, [{"prompt": "a day it was so"}] * 4).mask
    for row, rollout in zip(mask.tolist(), rollouts, strict=True):
        assert False in rollout.own_tokens
        assert row == [*rollout.own_tokens, *[False] * (len(row) - len(rollout.own_tokens))]


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_a_multi_turn_run_records_its_turns_and_resumes_exactly(cli, plain, tmp_path, algo):
    settings = [*plain, *ECHO, f"algo={algo}", "trainer.learning_rate=0.01"]
    for name, steps in (("whole", 3), ("cut", 2), ("cut", 3)):
        assert cli(*settings, f"run_dir={name}", f"trainer.max_steps={steps}").status == 0
    samples = read(tmp_path / "whole" / "samples.jsonl")
    assert samples == read(tmp_path / "cut" / "samples.jsonl")
    for row in samples:
        replies = [turn["content"] for turn in row.get("turns", [{"content": row["completion"]}])[::2]]
        assert len(replies) == min(3, len(row["prompt"].split()) - 3) == row["metrics"]["env/turns"]
        assert row["rewards"]["env"] == pytest.approx(sum(r.count("good") + len(r) / 100 for r in replies))
    assert read(tmp_path / "whole" / "eval.json")["after"]["metrics"]["env/turns"]["n"] == 8


def test_a_failed_episode_is_unscored_and_counted():
    failed, fine = play([*ECHO, "env._target_=user_environments.Flaky"], [{"prompt": "a " * n} for n in (3, 4)], "so")
    assert (failed.episode.reward, failed.episode.metrics, fine.episode.reward) == (None, {"failed": True}, 2)


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_a_run_outlives_a_batch_of_failures_but_not_three(plain, tmp_path, algo):
    trainer = build_trainer(tmp_path, *plain, *ECHO, "env._target_=user_environments.Flaky", f"algo={algo}")
    trainer.model_wrapped = getattr(trainer, "actor_critic", trainer.model).train()
    for _ in range(2):
        batch = collect(trainer, [{"prompt": "a day it"}] * 4)
        assert batch.rewards.isnan().all() and not batch.advantages.any()
    with pytest.raises(UserCodeError, match="the simulator is busy"):
        collect(trainer, [{"prompt": "a day it"}] * 4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("env._target_=user_environments.Wrong", "step returned ('so', inf, False)"),
        ("env._target_=user_environments.Wrong env.raises=true", "step raised ZeroDivisionError"),
        ("env._target_=user_environments.Wrong env.rasies=true", "Did you mean env.raises?"),
        ("env._target_=user_rewards.Counting", "has no reset method"),
        ("reward=length", "Set reward=env"),
        ("trainer.use_transformers_continuous_batching=true", "needs env.max_turns=1"),
    ],
)
def test_a_wrong_environment_is_refused_in_a_dry_run(cli, plain, overrides, expected):
    result = cli(*plain, *ECHO, *overrides.split(), "dry_run=true")
    assert (result.status, expected in result.err) == (2, True), result.err


def test_halving_always_wins_the_guessing_game():
    for episode in range(20):
        game, low, high = GuessTheNumber(7), 1, 7
        game.reset({"prompt": f"Episode {episode}"})
        for _ in range(3):
            step = game.step(f"Is it {(middle := (low + high) // 2)}?")
            low, high = {"Higher.": (middle + 1, high), "Lower.": (low, middle - 1), None: (middle, middle)}[step[0]]
        assert (step.reward, step.done) == (1, True)
    assert not game.step("1 2 3 4 5 6 7").done


TOOL_TEMPLATE = (
    "{% for tool in tools %} {{ tool.function.name }}{% endfor %}{% for m in messages %} {{ m.role }} {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %} <end>"
    "{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)


def test_tools_are_called_and_their_mistakes_go_back_to_the_model():
    tools, tokenizer = ["env=tools", "env.functions=[user_environments.add]"], tiny.tokenizer()
    with pytest.raises(UserError, match="needs a chat template that lists tools"):
        play(tools, [])
    tokenizer.chat_template = TOOL_TEMPLATE
    calls = [f'<tool_call>{{"name": "add", "arguments": {text}}}</tool_call>' for text in ('{"a": 2, "b": 3}', "{}")]
    (rollout,) = play(tools, [{"prompt": "a"}], "".join(calls), "good", tokenizer=tokenizer)
    _, result, mistake, answer = rollout.episode.messages
    assert (result["content"], "b: Missing required" in mistake["content"], answer["content"]) == ("5", True, "good")
    assert (rollout.episode.metrics["tool_calls"], rollout.episode.metrics["tool_failures"]) == (2, 1)
    assert calls_in('{"name": "add", "parameters": {}}') == [{"name": "add", "arguments": {}}]
    assert calls_in('<|python_tag|>{"name": "add", "parameters": {}}') == [{"name": "add", "arguments": {}}]
    assert calls_in(f"<think>Perhaps {calls[0]}") == []


def total(a: int = 0, b: int = 0) -> int:
    return a + b


async def repeat(words: list[str], case: Literal["upper", "lower"] = "lower") -> str:
    return getattr(" ".join(words), case)()


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"name": "total", "arguments": {"a": "20", "b": "3"}}, "23"),
        ({"name": "total", "arguments": '{"a": 20, "b": 3}'}, "23"),
        ({"name": "total", "arguments": {"a": 2.0}}, "2"),
        *(({"name": "total", **rest}, "0") for rest in ({}, {"arguments": None}, {"arguments": ""})),
        ({"name": "repeat", "arguments": {"words": ["a", 1], "case": "upper"}}, "A 1"),
        ({"name": "total", "arguments": {"c": 1}}, {"error": "c: Unexpected keyword argument"}),
        ({"name": "repeat", "arguments": {"words": "ab"}}, {"error": "words: Input should be a valid list"}),
        ({"name": "repeat"}, {"error": "words: Missing required argument"}),
        ({"name": "total", "arguments": [20, 3]}, {"error": "the arguments must be a JSON object"}),
        ({"name": "total", "a": 20}, {"error": "expected JSON with arguments, and the name of one of: total, repeat"}),
    ],
)
def test_a_tools_arguments_are_checked_by_its_signature(call, result):
    step = Tools([f"{__name__}.total", f"{__name__}.repeat"]).step(f"<tool_call>{json.dumps(call)}</tool_call>")
    assert (step.observation[0]["content"], step.metrics["tool_failures"]) == (str(result), isinstance(result, dict))


def test_a_name_alone_is_a_call_only_if_it_is_a_tools():
    tools = Tools([f"{__name__}.total"])
    assert [tools.step(json.dumps({"name": name})).done for name in ("total", "Ada")] == [False, True]


@pytest.mark.parametrize(("release", "result"), [(None, "23"), (2, "203")])
def test_a_run_of_an_earlier_release_keeps_its_tools_results(release, result):
    tokenizer, config = tiny.tokenizer(), complete("env=tools", "env.functions=[user_environments.add]")
    tokenizer.chat_template, dataset = TOOL_TEMPLATE, config.dataset.model_copy(update={"read_as_version": release})
    tools = load_collector(config.model_copy(update={"dataset": dataset}), dataset, tokenizer, None).new_environment()
    assert tools.step('{"name": "add", "arguments": {"a": "20", "b": "3"}}').observation[0]["content"] == result


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_real_chat_templates_pass_the_check_for_tools(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = getattr(chat_template_utils, f"{template}_chat_template")
    config = complete("env=tools", "env.functions=[user_environments.add]")
    collector = load_collector(config, config.dataset, tokenizer, None)
    assert "Add two numbers." in collector.encoder.render("a day")


def test_an_openenv_server_keeps_episodes_apart_and_may_hang_or_die(cli, plain, tmp_path):
    pytest.importorskip("openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, SUPPORT / "openenv_server.py", str(listener.fileno())]
        server, port = subprocess.Popen(command, pass_fds=[listener.fileno()]), listener.getsockname()[1]
    try:
        settings = ["env=openenv", f"env.url=http://127.0.0.1:{port}", "env.timeout=120", "reward=env"]
        records = [{"prompt": "a", "seed": seed} for seed in range(20)]
        assert [r.episode.reward for r in play(settings, records, "a", "so")] == pytest.approx(
            [2 * n + 0.03 for n in range(20)]
        )
        own_data = [override for override in plain if not override.startswith(("dataset=", "dataset.path"))]
        assert cli(*own_data, *settings, "dataset=episodes", "trainer.max_steps=1", "run_dir=run").status == 0
        assert {row["metrics"]["env/turns"] for row in read(tmp_path / "run" / "samples.jsonl")} == {2}
        for reply, more in (("hang", ["env.timeout=1"]), ("die", []), ("a", [])):
            assert all(str(port) in r.episode.failure for r in play([*settings, *more], records[:2], reply))
        result = cli(*own_data, *settings, "dataset=episodes")
        assert (result.status, "all 16 episodes failed" in result.err) == (1, True)
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize(
    ("text", "mask"),
    [
        ("[1, 0, 1]", [1, 0, 1]),
        ("As [1] and [1, 2] say, keep [0,1,0]. See [2].", [0, 1, 0]),
        *((text, None) for text in ("[1]", "[1, 0]", "[1, 0, 1, 1]", "[1, 0, 2]", "[1, 0, 10]", "1, 0, 1", "")),
    ],
)
def test_a_mask_is_found_or_malformed(text, mask):
    assert read_mask(text, 3) == mask


def test_perfect_pruning_beats_keeping_all_which_beats_losing_the_answer():
    rewards = {mask: score_mask(mask, 1, [1] * 4)["reward"] for mask in itertools.product((0, 1), repeat=4)}
    lost = [reward for mask, reward in rewards.items() if not mask[1]]
    assert rewards[0, 1, 0, 0] > rewards[1, 1, 0, 0] > rewards[1, 1, 1, 1] > max(lost) >= min(lost) > MALFORMED
    assert score_mask([0.5] * 4, 1, [1] * 4)["reward"] == pytest.approx(sum(rewards.values()) / 16)


def test_pruning_reports_the_baselines_on_the_same_episode():
    environment = ContextPruning(count_tokens=len)
    environment.reset({"question": "Who has cats?", "chunks": ["a day", "we have cats", "it."], "answer_chunk": 1})
    step, malformed = environment.step("[1, 1, 0]"), environment.step("[1]")
    assert (step.reward, step.metrics["distractors_kept"], step.metrics["tokens_saved"]) == pytest.approx(
        (0.75, 0.5, 0.15)
    )
    assert [step.metrics[f"{name}/reward"] for name in ("keep_all", "random", "bm25")] == [0.5, 0.375, 1]
    assert (malformed.reward, malformed.metrics["valid_mask"], malformed.metrics["bm25/reward"]) == (
        MALFORMED,
        False,
        1,
    )
    assert bm25("cats", ["cats", "dogs"]) == pytest.approx([math.log(2), 0])


@pytest.mark.parametrize(
    ("reply", "reward"),
    [(" Ada [0, 1]", 1), (" $5 [1, 1] ", 0.5), (" [0, 1]", MALFORMED), (" a [1, 0] [0, 1]", MALFORMED)],
)
def test_an_answer_first_must_be_words_and_then_one_mask(reply, reward):
    environment = ContextPruning(count_tokens=len)
    environment.reset({"question": "Who?", "chunks": ["a", "Ada"], "answer_chunk": 1, "answer_first": True})
    assert environment.step(reply).reward == reward


def test_lettered_chunks_are_named_before_the_mask():
    style, environment = PruningPrompt(0, answer_first=True, lettered=True), ContextPruning(count_tokens=len)
    assert style.prompt("Who?", ["a", "Ada"]).endswith("\n\nChunk A: a\nChunk B: Ada\nQuestion: Who?\nAnswer:")
    environment.reset({"question": "Who?", "chunks": ["a", "Ada"], "answer_chunk": 1, "answer_first": True})
    assert (reply := style.reply("Ada", 1, 2), environment.step(reply).reward) == ("Ada in B [0, 1]", 1)


def test_squad_episodes_hold_the_answer_once_in_either_layout(tmp_path):
    def paragraph(n):
        context = f"{'Some more words. ' * n}Bridge {n} is owned by {'Ada' if n < 6 else f'Bo{n}x'} these days."
        answer = context.split()[-3]
        asked = {
            "question": f"Who owns bridge {n}?",
            "answers": [{"text": answer, "answer_start": context.index(answer)}],
        }
        return {"context": context, "qas": [asked, {"question": "Why?", "answers": [], "is_impossible": True}]}

    paragraphs = list(map(paragraph, range(30)))
    (tmp_path / "nested.json").write_text(json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]}))
    flat = [
        {**q, "context": p["context"], "answers": {k: [a[k] for a in q["answers"]] for k in ("text", "answer_start")}}
        for p in paragraphs
        for q in p["qas"]
    ]
    load = partial(splits, "exp.data.named.squad.load_squad", chunk_words=6, eval_size=12)
    nested, from_rows = load(path=tmp_path / "nested.json"), load(path=write(tmp_path / "flat.jsonl", flat))
    assert (nested.whole_fingerprint, nested.left_out["questions with no answer"]) == (from_rows.whole_fingerprint, 30)
    for row in nested.train:
        assert [row["answer"] in chunk for chunk in row["chunks"]] == [n == row["answer_chunk"] for n in range(5)]
        assert row["chunks"][row["answer_chunk"]].startswith("Bridge")
    assert not {c for row in nested.train for c in row["chunks"]} & {
        c for row in nested.held_out for c in row["chunks"]
    }
    assert set(nested.train["answer_chunk"]) == set(range(5))
