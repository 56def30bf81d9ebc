"""Episodes that wait go each at its own pace. Plain ones keep their order."""

import asyncio
import json
import threading
from functools import partial
from typing import ClassVar

import pytest

import tiny
from exp.environments.collector import Draw, load_collector
from exp.environments.scheduler import Scheduler
from exp.errors import UserCodeError
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import derive_seed
from exp.runs.compute import clock
from harness import complete
from test_environments import TOOL_TEMPLATE

LONG = 120  # seconds, after which a test that would hang fails


class Plain:
    """Takes as many turns as its row says, and notes each call."""

    log: ClassVar[list] = []
    others_ended = threading.Event()

    def reset(self, example):
        self.row, self.left = example, example["turns"]

    def step(self, text):
        if self.row.get("slow"):
            assert self.others_ended.wait(LONG)
        return self.answer()

    def answer(self):
        self.log.append((self.row["prompt"], threading.current_thread()))
        self.left -= 1
        return "so", 1 / self.row.get("divisor", 1), not self.left

    def close(self):
        if hasattr(self, "row"):
            self.log.append(("closed", self.row["prompt"]))


class Awaiting(Plain):
    async def step(self, text):
        if self.row.get("slow"):
            assert await asyncio.to_thread(self.others_ended.wait, LONG)
        if self.row.get("blocks"):
            self.others_ended.wait(LONG)
        if self.row.get("hangs"):
            await asyncio.sleep(LONG)
        return self.answer()


@pytest.fixture(autouse=True)
def fresh():
    Plain.log, Plain.others_ended = [], threading.Event()
    yield
    Plain.others_ended.set()


def collect(settings, records, on_finish=None, first_reply="good"):
    """The rollouts, and the requests of each call of the sampler."""
    tokenizer, batches = tiny.tokenizer(), []
    if "env=tools" in settings:
        tokenizer.chat_template = TOOL_TEMPLATE

    def sample(requests, on_finish=None):
        batches.append(requests)
        texts = [first_reply if request.seed == request.group else "good" for request in requests]
        return [
            Rollout(r.prompt_ids, (4,), (True,), r.group, "end_token", t) for r, t in zip(requests, texts, strict=True)
        ]

    config = complete(*settings)
    draws = [Draw(record, n, n) for n, record in enumerate(records)]
    return load_collector(config, config.dataset, tokenizer, None).collect(draws, sample, on_finish)[1], batches


def custom(name, *more):
    return ["env=custom", f"env._target_={__name__}.{name}", "reward=env", *more]


@pytest.mark.parametrize("settings", [custom("Awaiting"), custom("Plain", "env.threads=2", "env.max_episodes=2")])
def test_a_slow_episode_holds_up_no_other_and_each_keeps_its_seeds(settings):
    ended = []

    def on_finish(index, record, rollout):
        ended.append((index, rollout, threading.current_thread()))
        if len(ended) == 2:
            Plain.others_ended.set()

    clock.restart()
    records = [{"prompt": "a", "turns": 3, "slow": n == 0} for n in range(3)]
    rollouts, batches = collect(settings, records, on_finish)
    assert sorted(ended) == [(n, rollout, threading.current_thread()) for n, rollout in enumerate(rollouts)]
    assert (ended[-1][0], [rollout.episode.reward for rollout in rollouts]) == (0, [3, 3, 3])
    for n in range(3):
        seeds = [request.seed for batch in batches for request in batch if request.group == n]
        assert seeds == [n, derive_seed(n, 1), derive_seed(n, 2)]
    assert all(request.continues for batch in batches for request in batch)
    assert clock.seconds()["tools"] > 0


def test_a_steady_trickle_of_ready_episodes_is_no_barrier():
    batches, count = [], 1000

    def sample(requests, _):
        batches.append(len(requests))
        return requests

    async def play(n):
        async with one_by_one:
            await asyncio.sleep(0 if batches else 0.005)
        await scheduler.reply(n, Request((n,), n, n))

    one_by_one, scheduler = asyncio.Lock(), Scheduler(sample, None, patience=0.05)
    scheduler.run([(n, partial(play, n)) for n in range(count)], count, lambda _: None)
    assert batches[0] < count == sum(batches)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (custom("Plain"), True),
        (custom("Awaiting"), True),  # whose reset is plain
        (custom("Plain", "env.threads=2"), False),
        (["env=guess"], False),
        (["env=tools", f"env.functions=[{__name__}.meet]"], False),
        (["env=tools", f"env.functions=[{__name__}.meet,{__name__}.where]"], True),
    ],
)
def test_only_the_users_plain_functions_need_the_main_thread(settings, expected):
    config, tokenizer = complete(*settings), tiny.tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    assert load_collector(config, config.dataset, tokenizer, None).needs_main_thread == expected


def test_plain_episodes_take_turns_in_order_on_the_calling_thread():
    records = [{"prompt": prompt, "turns": turns} for prompt, turns in (("a", 2), ("so", 1), ("it", 3))]
    _, batches = collect(custom("Plain"), records)
    assert [[request.group for request in batch] for batch in batches] == [[0, 1, 2], [0, 2], [2]]
    steps = [entry for entry in Plain.log if entry[0] != "closed"]
    assert steps == [(prompt, threading.current_thread()) for prompt in ("a", "so", "it", "a", "it", "it")]


@pytest.mark.parametrize("name", ["Plain", "Awaiting"])
def test_an_error_closes_every_open_episode_once(name):
    records = [{"prompt": "a", "turns": 1, "divisor": 0}, {"prompt": "so", "turns": 2, "hangs": True}]
    with pytest.raises(UserCodeError, match="step raised ZeroDivisionError"):
        collect(custom(name), records)
    assert sorted(prompt for kind, prompt in Plain.log if kind == "closed") == ["a", "so"]


@pytest.mark.parametrize("how", ["hangs", "blocks"])
def test_an_async_call_past_its_limit_fails_its_episode_and_not_the_next(how):
    records = [{"prompt": "a", "turns": 1, how: True}, {"prompt": "so", "turns": 1}]
    (late, fine), _ = collect(custom("Awaiting", "timeout.env=1"), records)
    assert late.episode.failure.startswith(f"env: step took over timeout.env=1 seconds, at {__file__}")
    assert fine.episode.reward == 1


async def meet(word: str) -> str:
    """Wait for the other calls.

    Args:
        word: What to return.
    """
    await asyncio.wait_for(meet.barrier.wait(), LONG)
    return word


def where() -> str:
    """Name the thread."""
    return threading.current_thread().name


def test_async_calls_overlap_within_a_reply_and_plain_ones_stay_in_place():
    meet.barrier = asyncio.Barrier(4)
    calls = [{"name": "meet", "arguments": {"word": word}} for word in ("good", "bad")] + [{"name": "where"}]
    reply = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    settings = ["env=tools", f"env.functions=[{__name__}.meet,{__name__}.where]"]
    rollouts, _ = collect(settings, [{"prompt": "a"}] * 2, first_reply=reply)
    for rollout in rollouts:
        assert [message["content"] for message in rollout.episode.messages[1:4]] == ["good", "bad", where()]


def test_single_replies_are_reported_once_whether_or_not_the_engine_does():
    config, ended = complete(), []

    def sample(requests, on_finish):
        replies = [Rollout(r.prompt_ids, (4,), (True,), r.group, "end_token", "so") for r in requests]
        on_finish(1, replies[1])
        assert [index for index, *_ in ended] == [1]
        return replies

    draws = [Draw({"prompt": prompt}, 0, 0) for prompt in ("a", "so")]
    collector = load_collector(config, config.dataset, tiny.tokenizer(), None)
    records, rollouts = collector.collect(draws, sample, lambda *ending: ended.append(ending))
    assert ended == [(1, records[1], rollouts[1]), (0, records[0], rollouts[0])]
