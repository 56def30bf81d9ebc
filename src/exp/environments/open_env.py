"""`env=openenv`: an OpenEnv server. Its HTTP calls keep no state, so each episode has a WebSocket of its own."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import PositiveFloat

from exp.data.rows import Record
from exp.environments.protocol import EpisodeFailed, Step
from exp.errors import UserError, first_line
from exp.rewards.endpoint import Url


class OpenEnv:
    """It needs the `openenv` extra. Each open episode is a session, so the server must allow `env.max_episodes` for
    each rank.

    A call that fails or times out fails its episode. If the server is gone, the run stops, and can be resumed.

    Args:
        url: The server's address.
        action: The field of the server's action that takes the model's text.
        observation: The field of the observation that the model reads. `null` takes the only one, or else all as JSON.
        reset_columns: Columns of the dataset to pass to the server's `reset`.
        timeout: Seconds for each call.
    """

    def __init__(
        self,
        url: Url,
        action: str = "message",
        observation: str | None = None,
        reset_columns: tuple[str, ...] = ("seed",),
        timeout: PositiveFloat = 30,
    ) -> None:
        try:
            from openenv.core.generic_client import GenericEnvClient
        except ImportError:
            raise UserError("env=openenv needs the openenv extra: pip install 'openenv>=0.10,<0.11'") from None
        self._url, self._action, self._observation, self._columns = url, action, observation, reset_columns
        self._connect = lambda: GenericEnvClient(url, connect_timeout_s=timeout, message_timeout_s=timeout).sync()
        self._client: Any = None

    def reset(self, example: Record) -> str:
        if missing := [name for name in self._columns if name not in example]:
            raise UserError(f"env.reset_columns has {missing[0]}, but the dataset's columns are: {', '.join(example)}.")
        self._client = self._connect()
        return self._text(self._ask(lambda: self._client.reset(**{name: example[name] for name in self._columns})))

    def step(self, text: str) -> Step:
        result = self._ask(lambda: self._client.step({self._action: text}))
        return Step(None if result.done else self._text(result), result.reward, result.done)

    def close(self) -> None:
        if self._client:
            with suppress(Exception):  # the server may be gone
                self._client.close()

    def _ask(self, request: Callable[[], Any]) -> Any:
        """Never twice: a new connection would be a new episode."""
        try:
            return request()
        except Exception as error:
            raise EpisodeFailed(f"{self._url}: {first_line(error)}") from error

    def _text(self, result: Any) -> str:
        fields = {name: value for name, value in result.observation.items() if name != "metadata"}
        if self._observation and self._observation not in fields:
            raise UserError(f"env.observation={self._observation}, but the server sends: {', '.join(fields)}.")
        name = self._observation or (next(iter(fields)) if len(fields) == 1 else None)
        value = fields[name] if name else fields
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
