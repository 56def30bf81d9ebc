"""Rewards that run at once, and groups that are scored as soon as they are complete."""

import asyncio
import random
import signal
import sqlite3
import threading
from dataclasses import replace

import pytest
import torch
from transformers import TrainerState, set_seed

import judges
import tiny
from exp.config.schema import RewardConfig
from exp.errors import UserCodeError, UserError
from exp.rewards.combined import PendingRows, Rewards
from exp.rewards.model import RewardModel
from exp.rewards.reward import Reward
from test_judge import load
from test_reward_calls import CPU, rollout

PATIENCE = 60  # seconds, after which a wait counts as one for ever
RECORDS = [{"prompt": "a"}] * 6
ROLLOUTS = [replace(rollout("o" * (n + 1)), group=n // 2) for n in range(6)]


def custom(function, concurrency=None, name="it", **settings):
    reward = Reward(name, 1, function, **settings)
    reward.function.concurrency = concurrency
    return reward


def pending(rewards, **options):
    return PendingRows(rewards, RECORDS, [each.group for each in ROLLOUTS], **options)


def test_async_functions_a_model_and_a_service_run_at_once(tmp_path, monkeypatch):
    everyone, threads = threading.Barrier(4, timeout=PATIENCE), []

    async def awaited(completions):
        threads.append(threading.current_thread())
        await asyncio.to_thread(everyone.wait)
        return list(map(len, completions))

    model, call = RewardModel(str(tiny.save(tmp_path, tiny.classifier())), device=CPU), RewardModel.__call__
    alone = Rewards([Reward("rm", 1, model)]).score(RECORDS[:1], ROLLOUTS[:1])[0]
    monkeypatch.setattr(RewardModel, "__call__", lambda *a, **named: (everyone.wait(), call(*a, **named))[1])
    with judges.serving() as server:
        server.answer = lambda _: (everyone.wait(), "Verdict: 5")[1]
        each = [custom(awaited, name="a"), Reward("rm", 1, model), custom(awaited, name="b")]
        scores = Rewards([*each, *load(url=server.url).each]).score(RECORDS[:1], ROLLOUTS[:1])
    assert scores == [{"a": 1, "b": 1, "judge": 1, **alone}]
    assert threads == [threading.main_thread()] * 2


def test_async_functions_keep_their_own_random_numbers_and_settings():
    async def draw():
        await asyncio.sleep(0)
        return random.random() + torch.rand(1).item()

    async def noisy():
        return [sum(await asyncio.gather(draw(), draw())), *[torch.is_grad_enabled()] * 5]

    async def meddler():
        for _ in range(9):
            random.seed(0), torch.manual_seed(0), torch.set_grad_enabled(False)
            await asyncio.sleep(0)
        return [torch.is_grad_enabled()] * 6

    def scores(*others):
        set_seed(3)
        rows = Rewards([custom(lambda: [0] * 6, name="first"), *others, custom(noisy)]).score(RECORDS, ROLLOUTS)
        return rows, random.random(), torch.rand(1).item()

    (alone, *after_alone), (beside, *after_beside) = scores(), scores(custom(meddler, name="meddler"))
    assert [row["it"] for row in beside] == [row["it"] for row in alone]
    assert (beside[1]["it"], beside[1]["meddler"], torch.is_grad_enabled()) == (1, 0, True)
    assert after_alone == after_beside


def test_a_group_is_scored_when_it_is_complete_and_a_plain_function_gets_the_whole_batch():
    calls, was_called = [], threading.Event()

    def spy(completions, log_extra):
        calls.append((len(completions), threading.current_thread() is threading.main_thread()))
        log_extra("mine", list(map(len, completions)))
        was_called.set()
        return list(map(len, completions))

    scores = pending(Rewards([custom(spy, name="plain"), custom(spy, concurrency=2)]))
    for place in (0, 5, 4):
        scores.add(place, RECORDS[place], ROLLOUTS[place])
    assert was_called.wait(PATIENCE) and calls == [(2, False)]
    scores.add_all(RECORDS, ROLLOUTS)
    rows = scores.result()
    assert [row["rewards"] for row in rows] == [{"plain": n, "it": n} for n in range(1, 7)]
    assert sorted(calls) == [(2, False)] * 3 + [(6, True)]
    assert rows[3]["metrics"] == {"mine": 4, "rewards/it/own/mine": 4}  # by the order of the rewards, not of the calls


def test_concurrency_is_bounded_over_all_batches():
    pair, running, most = threading.Barrier(2, timeout=PATIENCE), [], []

    def function(completions):
        running.append(1), most.append(len(running))
        pair.wait()
        running.pop()
        return [0] * len(completions)

    with judges.serving() as server:
        server.answer = lambda _: (function([]), "Verdict: 5")[1]
        for rewards in (Rewards([custom(function, concurrency=2)]), load(url=server.url, threads=2)):
            batches = [pending(rewards) for _ in range(2)]
            for batch, prompt in zip(batches, "ab", strict=True):
                batch.add_all([{"prompt": prompt}] * 6, ROLLOUTS)
            assert [len(batch.result()) for batch in batches] == [6, 6]
    assert (len(most), max(most)) == (2 * 3 + 2 * 6, 2)


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"is_ahead": True}], ids=str)
def test_the_time_limit_holds_beside_other_calls_and_the_late_call_is_cancelled(options):
    was_cancelled = threading.Event()

    async def quick(completions):
        return [0] * len(completions)

    async def stuck():
        try:
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    late = custom(stuck, options.get("concurrency"), timeout=0.2)
    rewards = Rewards([custom(quick, name="quick", timeout=PATIENCE), late])
    rewards.callers.touched |= {"quick": [], "it": []}  # as after an evaluation
    scores = pending(rewards, is_ahead="is_ahead" in options)
    scores.add_all(RECORDS, ROLLOUTS)
    with pytest.raises(UserCodeError, match=r"reward\.it took over timeout\.reward=0\.2 seconds, at .* in stuck"):
        scores.result()
    rewards.callers.loop.give_thread()
    assert was_cancelled.wait(PATIENCE)


def set_an_alarm():
    return signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN)) is None


DATABASE = sqlite3.connect(":memory:")  # which refuses any other thread


def ask_sqlite():
    return DATABASE.execute("select 1").fetchone()[0]


@pytest.mark.parametrize(
    ("habit", "plain_habit", "slow", "overlaps"),
    [
        (int, int, 0, True),
        (int, set_an_alarm, 0, True),
        (int, int, PATIENCE, False),
        (set_an_alarm, int, 0, False),
        (ask_sqlite, int, 0, False),
        (random.random, int, 0, False),
        (int, random.random, 0, False),
    ],
)
def test_an_async_function_waits_beside_a_slow_plain_one(monkeypatch, habit, plain_habit, slow, overlaps):
    monkeypatch.setattr("exp.rewards.scoring._SLOW", slow)
    is_running, was_awaited, met = threading.Event(), threading.Event(), []

    async def awaited():
        await asyncio.to_thread(is_running.wait, PATIENCE)
        was_awaited.set()
        return [habit()] * 6

    def plain(trainer_state):
        is_running.set()
        met.append(was_awaited.wait(PATIENCE if overlaps and trainer_state.global_step else 0.05))
        return [plain_habit()] * 6

    rewards = Rewards([custom(plain, name="plain"), custom(awaited)])
    for step in (0, 0, 1):
        is_running.clear(), was_awaited.clear()
        rewards.score(RECORDS, ROLLOUTS, trainer_state=TrainerState(global_step=step))
    assert met == [False, False, overlaps]


@pytest.mark.parametrize(
    ("habit", "beside_plain", "overlaps"),
    [
        (set_an_alarm, False, False),
        (ask_sqlite, False, False),
        (int, True, True),
        (random.random, False, True),
        (random.random, True, False),
        (torch.seed, False, False),
    ],
)
def test_an_async_function_overlaps_training_only_if_that_changes_nothing(habit, beside_plain, overlaps):
    was_called = threading.Event()

    async def function():
        was_called.set()
        return [habit() % 1_000_003] * 6

    rewards = Rewards([custom(function), *[custom(lambda: [0] * 6, name="plain")] * beside_plain])
    rewards.callers.has_lag, state = True, TrainerState()
    in_line = rewards.score(RECORDS, ROLLOUTS, trainer_state=state)
    was_called.clear()
    scores = pending(rewards, is_ahead=True, trainer_state=state)
    scores.add_all(RECORDS, ROLLOUTS)
    assert was_called.wait(PATIENCE if overlaps else 0.1) == overlaps
    assert ([row["rewards"] for row in scores.result()] == in_line) == (habit is not torch.seed)


def test_a_built_in_reward_takes_no_concurrency():
    with pytest.raises(UserError, match=r"reward\.it\.concurrency is for functions of your own"):
        Reward.load("it", RewardConfig(_target_="exp.rewards.shape.Length", concurrency=2), CPU)
