"""When, and on which thread, the rewards of one batch are called.

In the background, as soon as their replies are there: those that wait on a service or a sandbox, and functions with a
`concurrency`. Under `algo.lag` or beside a slow plain function, so are `async` functions, with the whole batch, once
calls in line have shown that this changes nothing. All others are called in line, when the scores are needed: plain
ones in turn, and then the `async` ones at once.

Which replies share a call never depends on timing, and what the calls log is read in the order of the rewards.
"""

import contextvars
import copy
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from exp.data.records import Text, reply_to
from exp.errors import UserError
from exp.models.sharding import loads_in_shards, unsharded
from exp.rewards.protocol import with_prefill_moved
from exp.rewards.reward import Reward, why_not_a_column
from exp.rollout.record import Rollout
from exp.runs.compute import clock
from exp.user_code.calls import ABANDONED
from exp.user_code.turns import (
    Isolation,
    MainThreadUse,
    OwnRandomNumbers,
    TurnTakingLoop,
    pythons_generators,
    torchs_generators,
    watch_draws,
)

_MOST_BATCHES = 256  # that one `async` function scores at once; `algo.lag` bounds them too
_HEEDS_SIGNALS = 0.1  # seconds. A signal that reaches another thread doesn't wake the one that handles it.
_SLOW = 0.1  # seconds of plain functions in a batch, from which it pays to await others on a thread meanwhile
_PYTHONS, _TORCHS = "Python's generators", "torch's generators or the process's settings"
_MAIN_THREAD = "an alarm or SQLite"
_STAYS = "reward.%s uses %s, so async rewards stay on the main thread, and training waits for them."


class Callers:
    """What all of a run's rewards share."""

    def __init__(self) -> None:
        self.loop = TurnTakingLoop()  # one for the whole run, since async clients bind to theirs
        self.has_lag = False
        self.has_plain_functions = False  # of the user's
        self.plain_seconds = 0.0  # that those took for the latest batch
        self.touched: dict[str, list[str]] = {}  # by reward, the global state that it was seen to use
        self.called: set[str] = set()  # the rewards, in this process
        self._pools: dict[tuple[str, int], ThreadPoolExecutor] = {}

    def submit(self, name: str, threads: int, work: Callable[[], None]) -> Future[None]:
        """At most so many calls of that name run at once, in the order in which they came."""
        if (name, threads) not in self._pools:
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # which selects none
            self._pools[name, threads] = ThreadPoolExecutor(threads, name, torch.cuda.set_device, (gpu,))
        return self._pools[name, threads].submit(work)


class Route(NamedTuple):
    """Some rewards, and the replies that they score."""

    rewards: Sequence[Reward]
    places: Sequence[int]
    hidden_column: str | None = None


@dataclass
class Call:
    reward: Reward
    route: Route
    places: Sequence[int]
    in_background: bool
    future: Future[None] | None = None
    scores: Sequence[float | None] = ()
    metrics: list[tuple[str, Any]] = field(default_factory=list)
    extra: list[tuple[str, list[Any]]] = field(default_factory=list)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, name: str, values: Sequence[Any]) -> None:
        problem = why_not_a_column(values)
        if not problem and len(values := list(values)) != len(self.places):
            problem = f"{len(values)} values for {len(self.places)} completions"
        if problem:
            raise UserError(f"reward.{self.reward.name} gave log_extra {problem}. Give one value for each completion.")
        self.extra.append((str(name), list(values)))


class Scoring:
    """One batch's calls. `add` is for the thread that samples, and all else for the main one."""

    def __init__(
        self,
        callers: Callers,
        routes: Sequence[Route],
        groups: Sequence[int],
        trainer_state: Any = None,
        in_groups: bool = False,
        is_ahead: bool = False,
        has_environment: bool = False,
    ) -> None:
        """`groups` has each reply's. `is_ahead` says that training goes on before the scores are needed."""
        self._callers, self._in_groups, self.has_environment = callers, in_groups, has_environment
        self._state, self._first_state = trainer_state, frozen_state(trainer_state)
        self._step = getattr(trainer_state, "global_step", 0)
        self._run_seed, self._abandoned = torch.initial_seed(), Future[None]()
        self._context = contextvars.copy_context()
        self._context.run(ABANDONED.set, self._abandoned)
        self.replies: dict[int, tuple[Mapping[str, Any], Rollout]] = {}
        self._calls = [
            call for route in routes for reward in route.rewards for call in self._plan(reward, route, groups, is_ahead)
        ]
        self._in_line = [call for call in self._calls if not call.in_background]
        self._unstarted = [call for call in self._calls if call.in_background]
        if any(call.reward.function.is_async for call in self._unstarted):
            callers.loop.give_thread()

    def add(self, place: int, record: Mapping[str, Any], rollout: Rollout) -> None:
        """Start the calls that waited for this reply."""
        self.replies[place] = record, rollout
        for call in [call for call in self._unstarted if place in call.places and not self._may_load(call)]:
            if all(other in self.replies for other in call.places):
                self._start(call)

    def add_all(self, records: Sequence[Mapping[str, Any]], rollouts: Sequence[Rollout]) -> None:
        self.replies.update(enumerate(zip(records, rollouts, strict=True)))
        for call in list(self._unstarted):
            if self._may_load(call):
                with unsharded():
                    wait([self._start(call)])
            else:
                self._start(call)

    def call_in_line(self) -> None:
        calls, self._in_line = self._in_line, []
        awaited = [call for call in calls if call.reward.function.is_async]
        is_harmless = awaited and not any(_TORCHS in self._touched(call.reward) for call in awaited)
        models = [call for call in calls if is_harmless and call.reward.function.source]
        with self._abandoning_on_errors(), unsharded():  # a function may load its model on the first call
            self._call_in_turn([call for call in calls if not any(call is other for other in (*awaited, *models))])
            if awaited:
                with nullcontext() if models else clock.idling(), OwnRandomNumbers(torchs_generators(), 0).applied():
                    self._context.copy().run(self._call_at_once, awaited, models)

    def finish(self) -> list[Call]:
        """All calls, with their results."""
        self.call_in_line()
        with self._abandoning_on_errors(), clock.idling():
            _wait_for(self._calls)
        for reward in {call.reward.name: call.reward for call in self._calls}.values():
            reward.function.check_batch()
        return self._calls

    def abandon(self) -> None:
        """Calls that have not begun never do. Those that wait on a service or are `async` are cancelled."""
        self._abandoned.cancel()

    # Which calls there are

    def _plan(self, reward: Reward, route: Route, groups: Sequence[int], is_ahead: bool) -> list[Call]:
        if not (places := route.places):
            return []
        if not reward.function.concurrency:
            may_move = self._may_overlap_training if is_ahead else self._may_overlap_plain_functions
            return [
                Call(reward, route, places, reward.function.is_async and self._is_known(reward) and may_move(reward))
            ]
        shares = reward.function.split([groups[place] for place in places])
        return [Call(reward, route, [places[n] for n in share], True) for share in shares]

    def _may_overlap_training(self, reward: Reward) -> bool:
        touched = self._touched(reward)
        is_shared = _TORCHS in touched or (_PYTHONS in touched and self._has_company)
        needs_main_thread = any(_MAIN_THREAD in each for each in self._callers.touched.values())  # they share one loop
        return not (is_shared or needs_main_thread or hasattr(reward.function.inner, "state_dict"))

    def _may_overlap_plain_functions(self, _: Reward) -> bool:
        """Nobody asked for this, so there must be no one to disturb if a client's retry draws a random number."""
        is_shared = self.has_environment or any(self._callers.touched.values())
        return bool(self._step) and self._callers.plain_seconds > _SLOW and not is_shared

    def _is_known(self, reward: Reward) -> bool:
        return reward.name in self._callers.touched

    @property
    def _has_company(self) -> bool:
        """Whether other threads than the loop's run code that may draw from Python's generators."""
        return self.has_environment or self._callers.has_plain_functions

    def _touched(self, reward: Reward) -> list[str]:
        return self._callers.touched.get(reward.name, [])

    def _may_load(self, call: Call) -> bool:
        """Under ZeRO-3, a model that a first call loads would be sharded, by a collective of that call's thread."""
        is_new = not (call.reward.function.is_built_in or call.reward.name in self._callers.called)
        return is_new and loads_in_shards()

    # How they are made

    def _start(self, call: Call) -> Future[None]:
        self._unstarted = [other for other in self._unstarted if other is not call]
        self._callers.called.add(call.reward.name)
        return self._submit(call, f"reward.{call.reward.name}", call.reward.function.concurrency or _MOST_BATCHES)

    def _submit(self, call: Call, pool: str, threads: int) -> Future[None]:
        work = partial(self._context.copy().run, self._call_on_a_thread, call)
        call.future = future = self._callers.submit(pool, threads, work)
        self._abandoned.add_done_callback(lambda _: future.cancel())
        return future

    def _call_on_a_thread(self, call: Call) -> None:
        may_draw = call.reward.function.is_async and not self._has_company
        isolation = OwnRandomNumbers(pythons_generators(), self._seed(call)).applied if may_draw else None
        call.scores = self._begin(call, isolation)()

    def _call_in_turn(self, calls: Sequence[Call]) -> None:
        seconds = 0.0
        for call in calls:
            began, function = time.monotonic(), call.reward.function
            with nullcontext() if function.source else clock.idling():
                self._context.copy().run(self._call_alone, call)
            seconds += 0 if function.is_built_in else time.monotonic() - began
        self._callers.plain_seconds = seconds

    def _call_alone(self, call: Call) -> None:
        with self._isolating(call) as isolation, isolation():
            call.scores = self._begin(call)()

    def _call_at_once(self, awaited: Sequence[Call], models: Sequence[Call]) -> None:
        for call in models:
            self._submit(call, "reward models", 1)
        if len(awaited) == 1 and not self._callers.loop.has_thread:  # then its threads are isolated too
            self._call_alone(awaited[0])
        else:
            with ExitStack() as stack:
                results = [self._begin(call, stack.enter_context(self._isolating(call))) for call in awaited]
                for call, result in zip(awaited, results, strict=True):
                    call.scores = result()
        _wait_for(models)

    def _begin(self, call: Call, isolation: Isolation | None = None) -> Callable[[], list[float | None]]:
        records, rollouts = zip(*(self.replies[place] for place in call.places), strict=True)
        prompts, completions, rendered = map(list, zip(*map(_exchange, records, rollouts), strict=True))
        columns = [column for column in records[0] if column not in ("prompt", call.route.hidden_column)]
        arguments = {
            **{column: [record[column] for record in records] for column in columns},
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
            "rendered_prompts": rendered,
            "episodes": [rollout.episode for rollout in rollouts],
            "trainer_state": self._first_state if call.in_background else self._state,
            "log_metric": call.log_metric,
            "log_extra": call.log_extra,
            **call.reward.function.own_arguments(rollouts, self._in_groups),
        }
        return call.reward.begin(arguments, self._callers.loop, isolation)

    @contextmanager
    def _isolating(self, call: Call) -> Iterator[Isolation]:
        """For a call in line. Afterwards it is known which global state the call used."""
        reward, seed = call.reward, self._seed(call)
        # Python's generators run on from call to call for one part: the environment, or else this reward.
        first_of_the_users = next((each for each in call.route.rewards if not each.function.is_built_in), None)
        runs_on = reward is first_of_the_users and not (self.has_environment or self._callers.has_lag)
        pythons = OwnRandomNumbers([] if runs_on or reward.function.is_built_in else pythons_generators(), seed)
        torchs, main_thread = OwnRandomNumbers(torchs_generators(), seed), MainThreadUse()
        has_drawn = watch_draws(pythons_generators() if runs_on else [])
        may_move = reward.function.is_async and (self._callers.has_lag or self._callers.has_plain_functions)
        is_watched = may_move and not (self._step and self._is_known(reward))

        @contextmanager
        def isolation() -> Iterator[None]:
            watching = main_thread.watching() if is_watched else nullcontext()
            with pythons.applied(), torchs.applied(), reward.settings.applied(), watching:
                yield

        yield isolation
        self._callers.called.add(reward.name)
        used = {
            _PYTHONS: pythons.were_used or has_drawn(),
            _TORCHS: torchs.were_used or reward.settings.has_changes,
            _MAIN_THREAD: main_thread.was_seen,
        }
        if main_thread.was_seen and _MAIN_THREAD not in self._touched(reward):
            logging.getLogger(__name__).warning(_STAYS, reward.name, _MAIN_THREAD)
        self._callers.touched[reward.name] = [kind for kind in used if used[kind] or kind in self._touched(reward)]

    def _seed(self, call: Call) -> int:
        rollouts = (self.replies[place][1] for place in call.places)
        tokens = hash(tuple((*rollout.prompt_ids, *rollout.completion_ids) for rollout in rollouts))
        key = call.reward.name, self._step, tokens
        return random.Random(f"{self._run_seed} {key!r}").getrandbits(32)

    @contextmanager
    def _abandoning_on_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise


def frozen_state(state: Any) -> Any:
    """A trainer's state as it is now, whatever the trainer does next."""
    frozen = copy.copy(state)
    if hasattr(state, "log_history"):
        frozen.log_history = list(state.log_history)
    return frozen


def _wait_for(calls: Sequence[Call]) -> None:
    futures = [call.future for call in calls if call.future]
    while True:
        done, running = wait(futures, _HEEDS_SIGNALS, FIRST_EXCEPTION)
        for future in (future for future in futures if future in done):
            future.result()
        if not running:
            return


def _exchange(record: Mapping[str, Any], rollout: Rollout) -> tuple[Text, Text, str]:
    """The prompt, the completion and the rendered prompt, as rewards get them."""
    prompt = record["prompt"]
    turns = rollout.episode.messages if rollout.episode and not isinstance(prompt, str) else None
    return with_prefill_moved(prompt, turns or reply_to(prompt, rollout.text), rollout.prompt_text)
