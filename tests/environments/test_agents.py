"""`env=agent`: what the server honours and refuses, how episodes fail, and what is trained on."""

import asyncio
import itertools
import json
import math
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import openai
import psutil
import pytest
import torch
from trl import chat_template_utils

import fake_vllm
import tiny
import user_agents
from benchmarks.calculator import scripted_teacher
from exp.algos.agent_teacher import conversations_of
from exp.data.records import TEMPLATE_OPTIONS
from exp.environments.agents.children import Children
from exp.environments.collector import Draw, load_collector
from exp.errors import UserError
from exp.rollout import scorer
from exp.rollout.settings import Sampling, Stopper
from exp.training.step import OnPolicyTrainer
from harness import ROOT, assert_same_weights, complete, execute, logged_steps, read
from rig import build_trainer, collect, gradients, watch_rollouts
from user_agents import ADD, said

TEMPLATE = ROOT / "conf" / "templates" / "tools.jinja"
DELEGATES = ["env=agent", "env.function=user_agents.trims_and_delegates", "reward=env"]


@pytest.fixture(scope="module")
def plain(small):
    return [override for override in small if not override.startswith("reward")]


def play(settings, script, prompts=("2 and 3",), template=None, room=None, notes=None, **columns):
    """`script` gives the reply to what the model reads."""
    tokenizer, config = tiny.byte_tokenizer(template), complete("env=agent", "reward=env", *settings)
    collector = load_collector(config, config.dataset, tokenizer, room, ([] if notes is None else notes).append)
    stopper = Stopper(tokenizer, Sampling(500, frozenset(collector.encoder.end_ids)))

    def sample(requests, on_finish=None):
        replies = (tokenizer.encode(script(tokenizer.decode(request.prompt_ids))) for request in requests)
        ended = ([*ids, collector.encoder.end_ids[0]] for ids in replies)
        return [stopper.finish(request, ids) for request, ids in zip(requests, ended, strict=True)]

    return collector.collect([Draw({"prompt": p, **columns}, n, n) for n, p in enumerate(prompts)], sample)[1]


def with_client(what, reply="Hello there", *settings, **options):
    """The episode in which `what` has a client, and must not fail."""
    user_agents.does.what = lambda client, _: what(client)
    (rollout,) = play(["env.function=user_agents.does", *settings], lambda _: reply, **options)
    assert not rollout.episode.failure
    return rollout


def ask(client, **settings):
    return client.chat.completions.create(**{"model": "any", "messages": [said("Hi")], **settings})


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


LLAMA_CALL = '{"name": "add", "parameters": {"a": 2, "b": 3}}'
XML_CALL = "<tool_call>\n<function=add>\n"
XML_CALL += "<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (None, calling("add", a=2, b=3)),
        ("qwen3", calling("add", a=2, b=3)),
        ("llama3_1", LLAMA_CALL),
        ("qwen3_coder", XML_CALL),
    ],
    ids=["ours", "qwen3", "llama", "xml"],
)
def test_a_loop_on_the_openai_client_needs_only_the_base_url(template, call):
    notes, text = [], template and getattr(chat_template_utils, f"{template}_chat_template")

    def script(prompt):
        return "It is 5." if re.search(r"\D5\D", prompt.partition("2 and 3")[2]) else call

    (rollout,) = play(["env.function=user_agents.loop"], script, template=text, notes=notes)
    assert (rollout.episode.failure, rollout.text, rollout.episode.metrics["turns"]) == ("", "It is 5.", 2)
    assert [one.length for one in rollout.calls] == [len(call) + 1, len("It is 5.") + 1]
    assert any("the run's are used instead" in note for note in notes)


@pytest.mark.slow
def test_the_agents_sdk_hands_off():
    pytest.importorskip("agents")

    def script(prompt):
        if "You pass it on." in prompt:
            return calling("transfer_to_adder")
        return "It is 5." if "tool\n5" in prompt else calling("add", a=2, b=3)

    (rollout,) = play(["env.function=user_agents.hands_off"], script)
    assert (rollout.episode.failure, rollout.text) == ("", "It is 5.")
    assert [call.messages[0]["content"] for call in rollout.episode.calls] == ["You pass it on.", *["You add."] * 2]


@pytest.mark.slow
def test_smolagents_runs_as_a_command(monkeypatch):
    pytest.importorskip("smolagents")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def script(prompt):  # it demands a call, so the prompt ends in the start of one
        call = calling("final_answer", answer="5") if "Observation:\n5" in prompt else calling("add", a=2, b=3)
        return call.removeprefix(prompt.rpartition("assistant\n")[2])

    (rollout,) = play([f"env.command='{sys.executable} {user_agents.__file__}'"], script)
    assert (rollout.episode.failure, rollout.text, len(rollout.calls)) == ("", "5", 2)


def test_stop_strings_limits_and_usage_are_honoured():
    def agent(client):
        whole, stopped, cut = ask(client), ask(client, stop=" th"), ask(client, max_tokens=3)
        answers = [(r.choices[0].message.content, r.choices[0].finish_reason) for r in (whole, stopped, cut)]
        assert answers == [("Hello there", "stop"), ("Hello", "stop"), ("Hel", "length")]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3 + len("user\nHi\nassistant\n"), 12)

    rollout = with_client(agent, notes=(notes := []))
    assert tiny.byte_tokenizer().decode(rollout.completion_ids) == "Hello there<|im_end|>Hello thHel"
    assert ("set env.threads" in notes[0], "the agent's own max_tokens" in notes[1]) == (True, True)


def test_the_model_reads_only_the_agents_tools_and_always_begins_a_turn():
    def agent(client):
        ask(client, tools=[ADD], tool_choice="none")
        ask(client, messages=(observed := [said("Hi"), said("Seen: 3", "assistant")]))
        ask(client, messages=observed, tools=[ADD], tool_choice="required")

    rollout = with_client(agent, **{TEMPLATE_OPTIONS: {"tools": [ADD]}})
    hidden, after_itself, demanded = (tiny.byte_tokenizer().decode(call.prompt_ids) for call in rollout.calls)
    assert hidden == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert after_itself == f"{hidden}Seen: 3<|im_end|>\n<|im_start|>assistant\n"
    assert demanded.endswith(after_itself + '<tool_call>{"name": "add", "arguments": {')


def strict(**schema):
    return {"type": "function", "function": {"name": "add", "strict": True, "parameters": schema}}


@pytest.mark.parametrize(
    ("reply", "is_call"),
    [
        (calling("add", a=2), True),
        (calling("add", a="two"), False),
        (calling("add"), False),
        (calling("add", a=2, c=3), False),
        (calling("add", a=2) + calling("invented"), False),
    ],
)
def test_a_call_that_breaks_a_strict_schema_comes_back_as_text(reply, is_call):
    fields = {"properties": {"a": {"$ref": "#/$defs/whole"}}, "$defs": {"whole": {"type": "integer"}}}

    def agent(client):
        message = ask(client, tools=[strict(**fields, required=["a"], additionalProperties=False)]).choices[0].message
        assert (bool(message.tool_calls), message.content) == (is_call, None if is_call else reply)
        assert ask(client, tools=[ADD]).choices[0].message.tool_calls

    with_client(agent, reply)


def test_a_strict_schema_that_cannot_be_checked_is_refused():
    def agent(client):
        for schema, expected in (({"type": "whole"}, "no valid schema"), ({"$ref": "other.json"}, "other.json")):
            with pytest.raises(openai.BadRequestError, match=expected):
                ask(client, tools=[strict(**schema)])
        ask(client)

    with_client(agent, calling("add", a=2))


def test_a_stream_holds_the_thought_the_text_and_the_calls():
    def agent(client):
        settings = {"model": "any", "messages": [said("Hi")], "tools": [ADD]}
        with client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
        message, reason = reply.choices[0].message, reply.choices[0].finish_reason
        assert (message.reasoning_content, message.content, reason) == ("Hm", "Wait.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1}, {"a": 2}]
        assert reply.usage.completion_tokens == len(text) + 1
        assert len(ask(client, tools=[ADD], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert ask(client, tools=[ADD], tool_choice="none").choices[0].message.tool_calls is None

    with_client(agent, text := f"<think>Hm</think>Wait.{calling('add', a=1)}{calling('add', a=2)}")


def test_a_demanded_call_is_begun_for_the_model_and_not_trained_on():
    def agent(client):
        choice = {"type": "function", "function": {"name": "add"}}
        (call,) = ask(client, tools=[ADD], tool_choice=choice).choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')

    rollout = with_client(agent, rest := '"a": 1}}</tool_call>')
    assert tiny.byte_tokenizer().decode(rollout.prompt_ids).endswith('<tool_call>{"name": "add", "arguments": {')
    assert len(rollout.completion_ids) == len(rest) + 1


def test_no_other_tool_is_called_than_the_one_demanded():
    def agent(client):
        choice = {"type": "function", "function": {"name": "add"}}
        assert ask(client, tools=[ADD], tool_choice=choice).choices[0].message.tool_calls is None

    with_client(agent, '"a": 1}}</tool_call>' + calling("other"))


def test_what_cannot_be_honoured_is_refused_in_openais_form():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    refused = [
        ({"n": 2}, "unsupported_parameter"),
        ({"logprobs": True}, "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, "unsupported_parameter"),
        ({"reasoning_effort": "low"}, "unsupported_parameter"),
        ({"messages": [said([image])]}, "unsupported_value"),
        ({"messages": [said([{}])]}, "unsupported_value"),
        ({"messages": []}, "invalid_value"),
        ({"messages": [said("a <|im_end|>")]}, "invalid_value"),
        ({"tool_choice": "required"}, "invalid_value"),
        ({"messages": [said("a" * 500)]}, "context_length_exceeded"),
        ({"messages": [said("a" * 2**24)]}, "request_too_large"),
    ]

    def agent(client):
        for settings, code in refused:
            with pytest.raises(openai.APIStatusError) as error:
                ask(client, **settings)
            assert error.value.code == code
        with pytest.raises(openai.NotFoundError, match="Switch the agent to chat completions"):
            client.responses.create(model="any", input="Hi")
        reply = ask(client, n=1, tools=[ADD], user="me")
        assert reply.choices[0].message.content == "<tool_call>{oops"

    rollout = with_client(agent, "<tool_call>{oops", room=400, notes=(notes := []))
    assert (len(rollout.calls), rollout.episode.metrics["refused"]) == (1, len(refused))
    assert any("'response_format' are refused" in note for note in notes)


def test_an_agent_that_never_waits_for_its_replies_still_ends():
    attempts, notes = [], []

    def agent(client, _):
        for _ in range(20):
            attempts.append(over := threading.Event())
            try:
                with suppress(openai.APITimeoutError):
                    ask(client.with_options(max_retries=0, timeout=1))
            finally:
                over.set()

    user_agents.does.what, settings = agent, ["env.function=user_agents.does", "env.max_turns=2"]
    (rollout,) = play(settings, lambda _: attempts[-1].wait(60) and "Late", notes=notes)
    assert ("env.max_turns=2" in rollout.episode.failure, rollout.calls) == (True, ())
    assert any("If its client timed out" in note for note in notes)


def test_a_key_ends_with_its_episode_and_the_server_with_the_batch():
    clients = []

    def agent(client, _):
        for earlier in clients:
            with pytest.raises(openai.AuthenticationError):
                ask(earlier)
        clients.append(client)
        return ask(client).choices[0].message.content

    user_agents.does.what = agent
    assert [rollout.text for rollout in play(["env.function=user_agents.does"], lambda _: "Yes", "ab")] == ["Yes"] * 2
    listening = [one.laddr.port for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    assert (clients[0].base_url.host, clients[0].base_url.port in listening) == ("127.0.0.1", False)


def test_an_agent_that_crashes_hangs_or_never_calls_fails_its_own_episode():
    acts = {
        "crashes": lambda client: ask(client).nothing,
        "exits": lambda client: sys.exit(0),
        "hangs": user_agents.hangs,
        "guesses": lambda client: "5",
        "loops": lambda client: [ask(client) for _ in range(9)],
        "pays": lambda client: ask(client) and 0.5,
    }
    user_agents.does.what = lambda client, example: acts[example["prompt"]](client)
    settings = ["env.function=user_agents.does", "env.threads=6", "env.max_turns=2", "timeout.env=5"]
    *failed, looped, paid = play(settings, lambda _: "Yes", acts)
    for rollout, reason in zip(failed, ("AttributeError", "SystemExit", "5 seconds", "never called"), strict=True):
        assert (reason in rollout.episode.failure, rollout.text, rollout.episode.metrics["failed"]) == (True, "", True)
    assert (looped.episode.failure, looped.text, looped.episode.metrics["unfinished"]) == ("", "", True)
    assert (paid.episode.reward, paid.text) == (0.5, "Yes")


def test_a_function_that_fails_leaves_no_process_and_a_good_one_keeps_its_own(tmp_path):
    def agent(client, example):
        act = example["prompt"]
        script = f"sleep 600 & echo $! > {act}" + ("; wait" if act == "hangs" else "")
        subprocess.run(script, shell=True, cwd=tmp_path, start_new_session=True, check=False)
        return act != "guesses" and ask(client) and {"returns": "Yes"}[act]

    user_agents.does.what, acts = agent, ["hangs", "crashes", "guesses", "returns"]
    rollouts = play(["env.function=user_agents.does", "env.threads=4", "timeout.env=5"], lambda _: "Yes", acts)
    *failed, kept = (int((tmp_path / act).read_text()) for act in acts)
    assert psutil.Process(kept).status() != psutil.STATUS_ZOMBIE
    os.kill(kept, signal.SIGKILL)
    assert [bool(rollout.episode.failure) for rollout in rollouts] == [True, True, True, False]
    for pid in failed:
        assert_ends(pid)
    assert b"EXP_EPISODE" not in subprocess.check_output(["env"])


def test_a_child_is_found_while_it_loads_a_program(tmp_path, request):
    (tmp_path / "again.sh").write_text("exec sh again.sh")
    request.addfinalizer((tmp_path / "again.sh").unlink)  # which ends one that was missed
    for _ in range(60):
        children, start = Children(), "sh again.sh > /dev/null & echo $!"
        pid = int(subprocess.check_output(start, shell=True, cwd=tmp_path, env=children.marked(os.environ)))
        children.kill()
        assert_ends(pid, within=10)


def test_an_async_agent_that_blocks_the_loop_fails_alone():
    children = []

    async def agent(client, example):
        await ask(client)
        time.sleep(1.5)  # each within the limit, and together past it
        if example["prompt"] == "blocks":
            children.append(subprocess.Popen(["sleep", "600"]))
            children[0].wait()
        while not children:
            await asyncio.sleep(0.01)
        return (await ask(client)).choices[0].message.content

    user_agents.awaits.what = agent
    rollouts = play(["env.function=user_agents.awaits", "timeout.env=4"], lambda _: "Yes", [*"abc", "blocks"])
    assert [(r.text, r.episode.metrics["timed_out"]) for r in rollouts] == [("Yes", False)] * 3 + [("", True)]
    assert not psutil.pid_exists(children[0].pid)


def test_async_agents_that_all_block_do_not_excuse_each_other():
    async def agent(*_):
        user_agents.hangs()

    user_agents.awaits.what = agent
    rollouts = play(["env.function=user_agents.awaits", "timeout.env=1"], lambda _: "Yes", "abc")
    assert [rollout.episode.metrics["timed_out"] for rollout in rollouts] == [True] * 3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], "needs either"),
        (["env.function=user_agents.hangs"], "no parameter base_url"),
        (["env.function=user_agents.said"], "needs text"),
        (["env.function=user_agents.does", "reward=length"], "only reward=env takes"),
    ],
)
def test_a_wrong_agent_is_refused(settings, expected):
    user_agents.does.what = lambda client, _: ask(client) and 42
    with pytest.raises(UserError, match=expected):
        play(settings, lambda _: "Yes")


@pytest.mark.parametrize("ending", ["exit 3", "sleep 600"])
def test_a_command_gets_no_key_of_the_users_and_leaves_no_process(tmp_path, monkeypatch, ending):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "AZURE_OPENAI_ENDPOINT"):
        monkeypatch.setenv(name, "the-users-own")
    script = f"cd {shlex.quote(str(tmp_path))}; cat > row; env | grep OPENAI_ > seen; sleep 600 & echo $! > child; "
    script += f"setsid sh -c 'sleep 600 & echo $! > orphan'; {ending}"
    (tmp_path / "agent.sh").write_text(script)
    (rollout,) = play(
        [f"env.command='sh {tmp_path}/agent.sh'", f"timeout.env={60 if ending == 'exit 3' else 2}"], lambda _: "Yes"
    )
    assert ("status 3" if ending == "exit 3" else "2 seconds") in rollout.episode.failure
    seen = (tmp_path / "seen").read_text()
    assert ("the-users-own" in seen, "OPENAI_BASE_URL=http://127.0.0.1:" in seen) == (False, True)
    assert read(tmp_path / "row") == {"prompt": "2 and 3"}
    for name in ("child", "orphan"):
        assert_ends(int((tmp_path / name).read_text()))


def test_a_command_ends_when_its_run_is_killed(tmp_path):
    command = f"sleep 600 & echo $! > {shlex.quote(str(tmp_path))}/child; kill -KILL $PPID; wait"
    program = "import asyncio, sys; from exp.environments.agents.program import Agent, Children; "
    program += "asyncio.run(Agent(command=sys.argv[1]).run({}, '', '', '', Children()))"
    assert subprocess.run([sys.executable, "-c", program, command], check=False).returncode == -signal.SIGKILL
    assert_ends(int((tmp_path / "child").read_text()))


def assert_ends(pid, within=60):
    with suppress(psutil.NoSuchProcess):
        process, until = psutil.Process(pid), time.monotonic() + within
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < until
            time.sleep(0.01)


def test_256_episodes_at_once_lose_nothing(request):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 256, limits[1]))
    user_agents.echoes.barrier, prompts = asyncio.Barrier(256), list(map(str, range(256)))
    rollouts = play(["env.function=user_agents.echoes"], lambda text: re.search(r"\d+!*", text)[0] + "!", prompts)
    assert [(rollout.text, len(rollout.calls)) for rollout in rollouts] == [(f"{prompt}!!", 2) for prompt in prompts]


class Declares:
    tools = (ADD,)

    async def reset(self, example):
        call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 1}'}}
        earlier = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "2"}]
        return [said("1 and 1"), *earlier, said(example["prompt"])]

    def step(self, text, tool_calls):
        sums = {call["id"]: sum(json.loads(call["function"]["arguments"]).values()) for call in tool_calls}
        parts = {key: [{"type": "text", "text": str(n)}] for key, n in sums.items()}
        return [{"role": "tool", "tool_call_id": key, "content": part} for key, part in parts.items()], 1, not sums


class OnlyHasTools(Declares):
    def step(self, text):
        return None, 1, True


def test_an_environment_may_declare_tools_and_speak_in_openais_messages():
    def script(prompt):
        assert '"name": "add", "parameters"' in prompt and calling("add", a=1, b=1) in prompt
        return "Five." if "tool\n5" in prompt else calling("add", a=2, b=3)

    (rollout,) = play(["env=custom", f"env._target_={__name__}.Declares"], script)
    assert (rollout.text, rollout.episode.reward) == ("Five.", 2)


def test_tools_that_the_model_would_not_see_are_not_passed_over_in_silence():
    play(["env=custom", f"env._target_={__name__}.OnlyHasTools"], lambda _: "Yes", notes=(notes := []))
    assert "no parameter tool_calls" in notes[0]
    only_after_calls = "else messages) if message.role != 'tool' or messages[-2].tool_calls %}"
    template = TEMPLATE.read_text().replace("else messages) %}", only_after_calls)
    with pytest.raises(UserError, match="can't write a tool's result apart from its call"):
        play(["env=custom", f"env._target_={__name__}.Declares"], lambda _: "Yes", template=template)


@pytest.mark.parametrize("fast", [True, False])
def test_the_gradient_is_that_of_each_call_scored_alone(plain, tmp_path, monkeypatch, fast):
    settings = [*plain, *DELEGATES, "model.lora=null", "trainer.beta=0", "trainer.gradient_accumulation_steps=1"]
    trainer = build_trainer(tmp_path, *settings, f"algo.fast={fast}", "model.dtype=float32")
    trainer.model.train()
    trainer.choose_paths()
    rollouts = watch_rollouts(trainer)
    batch = collect(trainer, [{"prompt": "a day it was so"}] * 4)
    rewards = torch.tensor([rollout.episode.reward for rollout in rollouts])
    advantages, loss, prefixes = (rewards - rewards.mean()) / (rewards.std() + 1e-4), 0, set()
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        written = iter(rollout.completion_ids)
        for call, exchange in zip(rollout.calls, rollout.episode.calls, strict=True):
            prompt = tiny.tokenizer().apply_chat_template(exchange.messages, add_generation_prompt=True)["input_ids"]
            ids = torch.tensor([prompt + [next(written) for _ in range(call.length)]])
            log_probs = trainer.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            loss -= advantage * log_probs[len(prompt) - 1 :].sum() / sum(len(r.completion_ids) for r in rollouts)
            prefixes |= {tuple(ids[0, :end].tolist()) for end in range(1, ids.shape[1])}
    assert ([len(rollout.calls) for rollout in rollouts], math.isclose(rewards.std(), 0)) == ([5] * 4, False)
    names, weights = zip(*trainer.model.named_parameters(), strict=True)
    expected, packs, make = dict(zip(names, torch.autograd.grad(loss, weights), strict=True)), [], scorer.Pack
    monkeypatch.setattr(scorer, "Pack", lambda *given, **more: packs.append(make(*given, **more)) or packs[-1])
    torch.testing.assert_close(gradients(trainer, batch), expected, atol=1e-6, rtol=1e-4)
    assert bool(packs) == fast
    assert sum(pack.input_ids.numel() for pack in packs) <= 1.2 * len(prefixes)
    assert trainer.unlogged["sampling/sampling_logp_difference/max"] == [pytest.approx(0, abs=1e-4)]


def test_sft_rows_teach_each_reply_once_after_what_it_read():
    replies = map(str, range(9))
    (rollout,) = play(DELEGATES, lambda _: next(replies))
    taught = [
        ([{key: m[key] for key in ("role", "content")} for m in row["messages"][:place]], message["content"])
        for row in conversations_of(rollout.episode.calls)
        for place, message in enumerate(row["messages"])
        if message.get("weight")
    ]
    expected = [(call.messages, call.reply["content"]) for call in rollout.episode.calls]
    assert sorted(taught, key=str) == sorted(expected, key=str)
    assert len(conversations_of(rollout.episode.calls)) == 4


def exchanges_of(sample):
    """The two that were made side by side may be saved in either order."""
    return sorted((call["messages"][-1]["content"], call["reply"]["content"]) for call in sample["calls"])


@pytest.mark.parametrize("algo", ["algo=grpo", "algo=rloo algo.lag=1"])
def test_a_run_resumes_to_the_same_episodes_and_shows_their_calls(cli, exp, plain, tmp_path, monkeypatch, algo):
    settings = [*plain, *DELEGATES, *algo.split(), "trainer.learning_rate=0.01", "dataset.eval_size=2"]
    settings += ["trainer.max_steps=2", "trainer.save_steps=1"]
    result = cli(*settings, "run_dir=whole")
    assert result.status == 0, result.err
    with monkeypatch.context() as patch:
        update = OnPolicyTrainer.update
        patch.setattr(
            OnPolicyTrainer, "update", lambda self, batch: 1 / (1 - self.state.global_step) and update(self, batch)
        )
        assert cli(*settings, "run_dir=cut").status == 1
    assert "from step 1" in exp("resume", "cut").out
    whole, cut = (read(tmp_path / name / "samples.jsonl") for name in ("whole", "cut"))
    assert list(map(exchanges_of, whole)) == list(map(exchanges_of, cut))
    assert_same_weights(tmp_path / "whole", tmp_path / "cut", tolerance=1e-4)
    assert [call["kept"] for call in whole[0]["calls"]][2:] == [0, 1, 0]
    shown = exp("samples", "whole", "--best", "1").out
    assert re.findall(r"call (\d):", shown) == list("12345")
    assert exp("report", "whole").status == 0
    assert "call 5" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("algo", ["algo=grpo algo.fast=false", "algo=ppo"])
def test_episodes_that_fail_are_counted_and_the_rest_learnt_from(cli, plain, tmp_path, algo):
    turns = itertools.count()
    user_agents.does.what = lambda client, _: (turn := next(turns)) % 2 and [ask(client), ask(client)] and turn
    settings = [*plain, "env=agent", "env.function=user_agents.does", "reward=env", "dataset.eval_size=2"]
    result = cli(*settings, *algo.split(), "trainer.max_steps=1", "run_dir=run")
    assert result.status == 0, result.err
    (step,) = logged_steps(tmp_path / "run")
    assert (step["env/failed"], step["env/turns"], step["grad_norm"] > 0) == (0.5, 1, True)


def test_a_dry_run_tries_the_agent(cli, plain):
    result = cli(*plain, *DELEGATES, "dry_run=true")
    assert (result.status, "after 5 such calls" in " ".join(result.out.split())) == (0, True), result.err
    result = cli(*plain, "env=agent", "env.command=cat", "reward=length", "dry_run=true")
    assert (result.status, "never called the model" in result.err) == (2, True), result.err


def test_a_teachers_best_episodes_become_sft_data(cli, tmp_path):
    model = tiny.causal_lm(vocab_size=260, max_position_embeddings=1024, eos_token_id=0, bos_token_id=3)
    shared = ["hardware=cpu", f"model.path={tiny.save(tmp_path / 'model', model, tiny.byte_tokenizer())}"]
    with scripted_teacher() as url:
        settings = [
            *shared,
            "experiment=calculator_episodes",
            f"algo.url={url}",
            "dataset.size=4",
            "dataset.eval_size=2",
        ]
        made = cli(*settings, "dataset.size=16", "reward=accuracy", "run_dir=made")
    assert made.status == 0, made.err
    rows = read(tmp_path / "made" / "demonstrations.jsonl")
    right = [row["prompt"] for row in read(tmp_path / "made" / "samples.jsonl") if row["reward"] == 1]
    assert (len(right) < 16, [row["messages"][0]["content"] for row in rows]) == (True, right)
    assert {tuple(message.get("weight") for message in row["messages"]) for row in rows} == {(None, 1, None, 1)}
    settings = [*shared, "experiment=calculator_sft", "dataset.path=made", "dataset.eval_size=2", "dry_run=true"]
    result = cli(*settings, "trainer.per_device_train_batch_size=1")
    shown = " ".join(result.out.split())
    assert ("Tool:" in shown, 'learns \'<tool_call>{"name": "calculator"' in shown) == (True, True), result.err + shown


def test_a_command_does_not_inherit_the_teachers_key(cli, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "the-teachers-own")
    settings = [one for one in plain if not one.startswith(("trainer.", "eval.", "dataset.eval"))]
    settings += ["algo=pairs", "algo.method=episodes", "algo.key_variable=TEACHER_KEY", "dataset.size=1"]
    with scripted_teacher() as url:
        cli(*settings, f"algo.url={url}", "env=agent", "env.command='env >> seen'", "reward=length", "run_dir=made")
    seen = (tmp_path / "seen").read_text()
    assert ("OPENAI_API_KEY=exp-" in seen, "the-teachers-own" in seen) == (True, False)


def test_a_local_teachers_best_whole_episode_is_kept(cli, plain, tmp_path):
    settings = [one for one in plain if not one.startswith(("trainer.", "eval.", "dataset.eval"))]
    settings += ["algo=pairs", "algo.method=episodes", "dataset.size=1", "trainer.max_completion_length=30"]
    result = cli(*settings, *DELEGATES, "run_dir=made")
    assert result.status == 0, result.err
    samples, rows = (read(tmp_path / "made" / f"{name}.jsonl") for name in ("samples", "demonstrations"))
    whole = [row for row in samples if all(call["stop"] != "length" for call in row["calls"])]
    taught = [message["content"] for row in rows for message in row["messages"] if message.get("weight")]
    best = max(whole, key=lambda row: row["reward"])
    assert sorted(taught) == sorted(call["reply"]["content"] for call in best["calls"])


def test_agents_train_in_a_mix_through_vllm(cli, plain, prompts, tmp_path, monkeypatch):
    fake_vllm.install(monkeypatch)
    sources = (
        f"+dataset.sources.{name}={{dataset:episodes,size:8,eval_size:2,rewards:[env],seed:{n}}}"
        for n, name in enumerate("ab")
    )
    settings = [one for one in plain if not one.startswith("dataset")]
    settings += ["dataset=mix", *sources, "trainer.use_vllm=true", "trainer.top_k=5", "trainer.max_steps=1"]
    result = cli(*settings, *DELEGATES, "run_dir=run")
    assert result.status == 0, result.err
    assert {(row["source"], len(row["calls"])) for row in read(tmp_path / "run" / "samples.jsonl")} == {
        ("a", 5),
        ("b", 5),
    }


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "hardware.samplers=1 algo.lag=1"])
def test_agents_train_on_two_devices(plain, tmp_path, more):
    settings = [*plain, *DELEGATES, "hardware.processes=2", *more.split(), "trainer.max_steps=2", "dataset.eval_size=2"]
    result = execute(*settings, f"run_dir={tmp_path / 'run'}")
    assert result.returncode == 0, result.stderr
    assert {len(row["calls"]) for row in read(tmp_path / "run" / "samples.jsonl")} == {5}
