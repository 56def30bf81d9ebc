"""Nothing that the user's code returns or does passes for success, changes another score, or outlasts its limit."""

import asyncio
import copy
import json
import random
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import TrainerState, set_seed

import tiny
import user_mischief as mischief
from exp import progress
from exp.errors import UserCodeError, UserError
from exp.rewards.combined import Rewards
from exp.rewards.model import RewardModel
from exp.rewards.reward import Reward
from exp.rewards.verifiable import Accuracy
from exp.rollout.record import Episode, Rollout
from exp.runs.metrics import is_trainer_metric
from exp.training.objective import UserFunction
from harness import TESTS, assert_same_run, assert_same_weights, finish, logged_steps, read, start
from loading import chat, splits, write
from test_environments import TOOL_TEMPLATE, play

MOODY = ["env=custom", "env._target_=user_mischief.Moody", "reward=env"]
SHORT = 0.2  # seconds, for code that never returns
ROOMY = 1.0  # where other calls must keep the same limit


@pytest.fixture(autouse=True)
def no_hang_is_left():
    mischief.RELEASED = threading.Event()
    yield
    mischief.RELEASED.set()


def rollouts(count=2, episode=None):
    return [Rollout((1,), (5, n), (True, True), 0, "end_token", "so", episode=episode) for n in range(count)]


def scores_of(function, **settings):
    rows = Rewards([Reward("mine", 1, function, **settings)]).score([{"prompt": "a"}] * 2, rollouts())
    return [row["mine"] for row in rows]


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def in_a_notebook(work):
    async def cell():
        return work()

    return asyncio.run(cell())


def on_the_main_thread(work):
    return work()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({0: 0.5, 1: 0.25}, "a dict"),
        ({0: 0.5, 1: 0.25}.keys(), "a dict_keys"),
        ({0.5, 0.25}, "a set"),
        (b"12", "a bytes"),
        (pd.DataFrame([[0.5, 0.5], [0.25, 0.25]]), "a DataFrame"),
        (pd.Series([0.5, 0.25]).sort_values(), "index out of order"),
        (np.array([1j, 2]), "must return a list"),
        (np.eye(2), "must return a list"),
        (torch.eye(2), "must return a list"),
        ([10**400, 0], "must return a list"),
        ([1e39, 0], "too large for float32"),
        ([-1e30, 0], "too large for float32"),  # its square would take every advantage of the batch to 0
        (iter(lambda: 1, None), "3 values for 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(values, expected):
    with pytest.raises(UserError, match=f"(?s)reward.mine returned.*{expected}"):
        scores_of(lambda: values)


def test_every_form_of_a_list_still_scores():
    async def later():
        return (value for value in (1, 0))

    forms = [(1, 0), [True, False], iter([1, 0]), {"a": 1, "b": 0}.values(), np.array([1, 0]), later()]
    forms += [torch.tensor([1.0, 0]), torch.tensor([[1.0], [0]]), pd.Series([1, 0]), pd.Series([1, 0], index=[7, 3])]
    assert [scores_of(lambda form=form: form) for form in forms] == [[1, 0]] * len(forms)
    assert scores_of(lambda: [None, float("nan")]) == [None, None]


@pytest.mark.parametrize("error", [SystemExit(0), asyncio.CancelledError(), GeneratorExit(), StopIteration()], ids=repr)
@pytest.mark.parametrize("where", [on_the_main_thread, in_a_thread, in_a_notebook])
def test_no_exception_gets_past_as_anything_but_a_failure(error, where):
    def plain():
        raise error

    async def awaited():
        raise error

    def lazy():
        yield 1
        raise error

    for function in (plain, awaited, lazy):
        for timeout in (None, 600):
            with pytest.raises(UserCodeError, match=r"reward\.mine raised"):
                where(lambda: scores_of(function, timeout=timeout))  # noqa: B023


def test_an_exit_fails_an_environment_or_an_objective():
    for method in ("reset", "step", "close"):
        with pytest.raises(UserCodeError, match=f"env: {method} raised SystemExit"):
            play(MOODY, [{"prompt": "a", method: "exits"}], "so")
    with pytest.raises(UserCodeError, match=r"algo\.loss=user_mischief\.exits raised SystemExit"):
        UserFunction.load("algo.loss", "user_mischief.exits", None)(None, torch.zeros(1), "")


def test_an_objective_keeps_its_settings_to_itself_and_returns_real_numbers():
    function = UserFunction("algo.advantage", "f", lambda values: mischief.change_settings() or values)
    home, ones = Path.cwd(), torch.ones(1)
    function(ones, ones, "")
    assert (torch.is_grad_enabled(), torch.get_default_dtype(), Path.cwd()) == (True, torch.float32, home)
    with pytest.raises(UserError, match="complex"):
        function(ones * 1j, ones, "")


@pytest.mark.parametrize(
    ("name", "expected"), [("exits", "raised SystemExit(0)"), ("sleeps", "took over timeout.reward")]
)
def test_a_dry_run_whose_reward_exits_or_hangs_has_not_passed(cli, small, name, expected):
    result = cli(*small, f"reward.custom.function=user_mischief.{name}", f"timeout.reward={ROOMY}", "dry_run=true")
    assert (result.status, f"reward.custom {expected}" in result.err) == (2, True), result.err


@pytest.mark.parametrize("call", ["sys.exit(0)", "os._exit(0)"])
def test_a_module_that_exits_while_it_is_imported_is_refused(cli, small, tmp_path, monkeypatch, call):
    (tmp_path / "a_script.py").write_text(f"import os, sys\n{call}\n")
    monkeypatch.syspath_prepend(tmp_path)
    for dry in ("true", "false"):
        result = cli(*small, "reward.custom.function=a_script.score", f"dry_run={dry}")
        assert (result.status, "'a_script.score': can't be imported" in result.err) == (2, True), result.err


def test_a_dataset_neither_ends_nor_changes_the_process(cli, small):
    home, generator = Path.cwd(), torch.get_rng_state()
    assert splits("user_mischief.meddling_rows").train
    assert (torch.is_grad_enabled(), torch.get_default_dtype(), Path.cwd()) == (True, torch.float32, home)
    assert torch.equal(torch.get_rng_state(), generator)
    settings = [setting for setting in small if not setting.startswith("dataset")]
    result = cli(*settings, "dataset._target_=user_mischief.exiting_rows", "dry_run=true")
    assert (result.status, "dataset raised SystemExit(0)" in result.err) == (2, True), result.err


def test_a_reward_changes_only_its_own_copies():
    records = [{"prompt": chat("a day"), "tests": [{"input": [1]}]}] * 2
    played = rollouts(episode=Episode(1.0, chat("", "so")[1:], {"turns": 1}))
    state = TrainerState(global_step=3, log_history=[{"loss": 1.0}])
    before, seen = copy.deepcopy((records, played, state)), []

    def vandal(prompts, completions, tests, episodes, trainer_state):
        prompts[0].append("more")
        assert len(prompts[1]) == 1  # though both are of one record
        completions[0][0]["content"], tests[0][0]["input"][0], episodes[0].metrics["turns"] = "good", 2, 2
        trainer_state.global_step, trainer_state.log_history[0]["loss"] = 4, 0
        return [0, 0]

    def witness(log_metric, log_extra, **arguments):
        seen.append(copy.deepcopy(arguments))
        return [0, 0]

    each = [Reward(name, 1, function) for name, function in (("a", witness), ("b", vandal), ("c", witness))]
    Rewards(each).score_rows(records, played, trainer_state=state)
    assert seen[0] == seen[1] and seen[1]["trainer_state"] == before[2]
    assert (records, played, state) == before


def test_a_reward_of_weight_0_changes_nothing_whatever_it_does(run, tmp_path):
    (tmp_path / "mine" / "reward").mkdir(parents=True)
    (tmp_path / "mine" / "reward" / "meddler.yaml").write_text("meddler: {_target_: user_mischief.Meddler, weight: 0}")
    settings = ["reward.custom.function=user_mischief.noise", "trainer.learning_rate=0.01", "trainer.num_iterations=2"]
    settings += ["trainer.gradient_accumulation_steps=1", "trainer.steps_per_generation=2", "trainer.max_steps=6"]
    settings += ["trainer.beta=0.1", "eval.every=4"]
    alone = run(*settings, name="alone")
    beside = run(*settings, "reward=[custom,meddler]", "--config-dir", "mine", name="beside")
    assert_same_weights(beside, alone)
    for name in ("metrics.jsonl", "samples.jsonl", "evals/after.jsonl"):
        for mine, theirs in zip(read(alone / name), read(beside / name), strict=True):
            kept = [key for key in mine if key != "rewards" and "time" not in key and "per_second" not in key]
            assert [mine[key] for key in kept] == [theirs[key] for key in kept]
    assert logged_steps(beside)[0]["rewards/meddler/own/loss"] == 1000
    assert [name for row in logged_steps(alone) for name in row if not is_trainer_metric(name, ["custom"])] == []


def test_every_metric_of_the_on_policy_algorithms_is_kept_from_the_rewards():
    files = [file for file in (TESTS / "released" / "expected").glob("loss-*.json") if file.name[5:8] not in "sft dpo"]
    names = {name for file in files for row in read(file)["logs"]["metrics.jsonl"] for name in row}
    assert {"value_loss", "cispo_clip_ratio"} < names
    assert [name for name in names if not is_trainer_metric(name, ["custom", "length"])] == []


def test_a_name_that_is_taken_goes_under_the_rewards_own():
    def logs(value):
        def reward(log_extra):
            for name in ("accuracy/exact", "env/failed", "shared"):
                log_extra(name, [value] * 2)
            return [0, 0]

        return reward

    rewards = Rewards([Reward("a", 1, logs(2)), Reward("accuracy", 1, Accuracy()), Reward("b", 1, logs(3))])
    played = rollouts(episode=Episode(0, [], {"failed": False}))
    metrics = rewards.score_rows([{"prompt": "a", "answer": "4"}] * 2, played)[0]["metrics"]
    assert [metrics[name] for name in ("accuracy/exact", "env/failed", "shared")] == [0, 0, 2]
    assert [metrics[f"rewards/{name}"] for name in ("a/own/accuracy/exact", "b/own/shared")] == [2, 3]
    with pytest.raises(UserError, match="gave log_extra a dict"):
        scores_of(lambda log_extra: log_extra("words", {0: 5, 1: 7}))


def test_random_rewards_differ_from_each_other_and_from_call_to_call():
    def draws(first):
        set_seed(0)
        rewards = Rewards([Reward("a", 1, first), Reward("b", 1, mischief.noise), Reward("c", 1, mischief.noise)])
        states = [TrainerState(global_step=step) for step in range(3)]
        return [rewards.score([{"prompt": "a"}], rollouts(1), trainer_state=state)[0] for state in states]

    plain, reseeded = draws(lambda: [random.random()]), draws(lambda: mischief.reseed() or [0])
    assert len({score for row in plain for score in row.values()}) == 9
    assert [row["b"] for row in plain] == [row["b"] for row in reseeded]
    released = random.Random(0)
    assert [row["a"] for row in plain] == [released.random() for _ in range(3)]


def test_an_environment_leaves_the_process_and_other_episodes_as_they_were():
    home, generator = Path.cwd(), torch.get_rng_state()
    record = {"prompt": "a", "reset": "reseed", "step": "change_settings", "metrics": {"turns": 9, "failed": 1}}
    (rollout,) = play(MOODY, [record], "so")
    assert (torch.is_grad_enabled(), torch.get_default_dtype(), Path.cwd()) == (True, torch.float32, home)
    assert torch.equal(torch.get_rng_state(), generator)
    assert rollout.episode.metrics == {"turns": 1, "unfinished": 0, "failed": 0, "own/turns": 9, "own/failed": 1}
    sharing = [*MOODY, "env._target_=user_mischief.SharesItsMessage", "env.max_turns=2"]
    played = play(sharing, [{"prompt": "good"}, {"prompt": "bad"}], "so")
    assert [rollout.episode.messages[1]["content"] for rollout in played] == ["good", "bad"]


HANGS = ["sleeps", "spins", "gives_up_with_zeros", "yields_slowly", "awaits", "blocks_its_loop"]


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, on_the_main_thread) for name in (*HANGS, "backtracks", "retries_whatever_happens")),
        *((name, in_a_thread) for name in ("sleeps", "spins", "awaits")),
        *((name, in_a_notebook) for name in ("sleeps", "awaits", "blocks_its_loop")),
    ],
)
def test_a_reward_past_its_limit_says_where_it_was(name, where):
    expected = rf"reward\.mine took over timeout\.reward={SHORT} seconds, at .*user_mischief\.py:\d+ in {name}\n"
    with pytest.raises(UserCodeError, match=expected):
        where(lambda: scores_of(getattr(mischief, name), timeout=SHORT))


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_reward_keeps_its_thread_and_its_own_alarm(timeout):
    database = sqlite3.connect(":memory:")  # which refuses any other thread

    def reward():
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return database.execute("select 1, 2").fetchone()

    assert scores_of(reward, timeout=timeout) == [1, 2]
    assert in_a_thread(lambda: scores_of(lambda: [threading.get_ident()] * 2)[0] == threading.get_ident())


def test_a_run_whose_reward_hangs_fails_and_resumes(run, cli, exp, small, tmp_path, monkeypatch):
    settings = ["reward.custom.function=user_mischief.unreliable", "trainer.save_steps=1"]
    whole = run(*settings, name="whole")
    with monkeypatch.context() as patch:
        patch.setenv("HANG_AT", "2")
        result = cli(*small, *settings, f"timeout.reward={ROOMY}", "run_dir=cut")
    assert (result.status, "reward.custom took over timeout.reward=1 seconds" in result.err) == (1, True), result.err
    assert "from step 2" in exp("resume", "cut", "timeout.reward=600").out
    assert_same_run(tmp_path / "cut", whole)


@pytest.mark.parametrize("algo", ["algo=eval", "algo=pairs algo.method=best_of_n", "algo=ric"])
def test_the_limit_holds_wherever_rewards_are_called(cli, small, tmp_path, algo):
    write(tmp_path / "a.jsonl", [{"prompt": prompt, "chosen": "good", "rejected": "bad"} for prompt in tiny.PROMPTS])
    settings = [setting for setting in small if not setting.startswith("trainer.") or "completion" in setting]
    settings += ["dataset.path=a.jsonl", "reward=[custom,length]", "reward.custom.function=user_mischief.sleeps"]
    result = cli(*settings, f"timeout.reward={SHORT}", *algo.split())
    assert (result.status != 0, "took over timeout.reward" in result.err) == (True, True), result.err


@pytest.mark.parametrize("threads", [1, 4])
def test_an_environment_past_its_limit_fails_that_episode_alone(threads):
    records = [{"prompt": "a"}, {"prompt": "a", "step": "sleeps"}, {"prompt": "a", "reset": "sleeps"}]
    played = play([*MOODY, f"timeout.env={ROOMY}", f"env.threads={threads}"], records[: 2 + (threads > 1)], "so")
    fine, *late = (rollout.episode for rollout in played)
    assert (fine.reward, fine.metrics["timed_out"]) == (1, False)
    for episode, method in zip(late, ("step", "reset"), strict=False):
        assert (episode.reward, episode.metrics) == (None, {"failed": True, "timed_out": True})
        assert episode.failure.startswith(f"env: {method} took over timeout.env=1 seconds")


def use_tool(actions, *settings):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    calls = (json.dumps({"name": "tool", "arguments": {"action": action}}) for action in actions)
    reply = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    tools = ["env=tools", "env.functions=[user_mischief.tool]", *settings]
    return play(tools, [{"prompt": "a"}], reply, "good", tokenizer=tokenizer)[0].episode


@pytest.mark.parametrize(("threads", "hang"), [(1, "awaits"), (2, "sleeps")])
def test_the_model_is_told_of_a_tool_that_hangs_or_exits(threads, hang):
    episode = use_tool([hang, "exits", "fine"], f"timeout.tool={ROOMY}", "timeout.env=600", f"env.threads={threads}")
    late, exited, fine = (message["content"] for message in episode.messages[1:4])
    assert ("timed out after 1 seconds" in late, "SystemExit" in exited, fine) == (True, True, "fine")
    assert [episode.metrics[name] for name in ("tool_failures", "tool_timeouts", "failed")] == [2, 1, False]


def test_an_environments_limit_holds_inside_a_tools():
    assert "took over timeout.env" in use_tool(["sleeps"], "timeout.tool=600", f"timeout.env={ROOMY}").failure


def test_rewards_and_turns_count_as_progress(tmp_path, monkeypatch):
    model = RewardModel(str(tiny.save(tmp_path, tiny.classifier())), device=torch.device("cpu"))
    for work in (
        lambda: scores_of(lambda: [0, 0]),
        lambda: model(["a"], ["so"]),
        lambda: Accuracy()(["a"], ["<answer>4</answer>"], lambda *_: None, answer=["4"]),
        lambda: play(MOODY, [{"prompt": "a"}], "so"),
    ):
        monkeypatch.setattr(progress, "_latest", -1e9)
        work()
        assert progress.seconds_without_progress() < 1e9


@pytest.mark.slow
def test_a_thread_that_a_late_reward_left_does_not_keep_the_process(small, tmp_path):
    hanging = ["reward.custom.function=user_mischief.waits_for_a_pool", f"timeout.reward={ROOMY}"]
    result = finish(start(*small, *hanging, f"run_dir={tmp_path / 'run'}"), timeout=300)
    assert (result.returncode, "in waits_for_a_pool" in result.stderr) == (1, True), result.stderr
