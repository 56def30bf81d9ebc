"""`reward=http`: a server scores each batch, in chunks."""

from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from exp.data.parsing.cells import values_at
from exp.data.records import Text
from exp.errors import UserCodeError, UserError
from exp.rewards.endpoint import Endpoint, Refused, Url, VariableName
from exp.rewards.protocol import RewardFunction


class HttpReward(RewardFunction):
    """Each rank posts its batch in chunks. The answer has a number or `null` for each completion.

    Timeouts, lost connections and the statuses 408, 409, 429 and 500 or above are retried, after the pause that
    `Retry-After` asks for, or up to 8 seconds. If the server can't be reached at all, or asks for a pause of over two
    minutes, the run stops and can be resumed. `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` apply, except to localhost.

    Args:
        url: The address to post to.
        key_variable: The environment variable that holds a bearer token. The token is never saved.
        columns: Columns of the dataset to send too.
        timeout: Seconds to wait for an answer.
        retries: The most retries of one request. `null` keeps trying until the server has answered nothing for five
            minutes.
        batch_size: Completions in a request. `null` sends the rank's whole batch, for a server that compares replies
            with each other.
        threads: The most requests in flight from each rank.
    """

    def __init__(
        self,
        url: Url,
        key_variable: VariableName | None = None,
        columns: tuple[str, ...] = (),
        timeout: PositiveFloat = 60,
        retries: NonNegativeInt | None = None,
        batch_size: PositiveInt | None = 16,
        threads: PositiveInt = 8,
        *,
        setting: str = "reward.http",
    ) -> None:
        self._endpoint, self.columns = Endpoint(url, key_variable, timeout, retries, setting, threads), columns
        self.column_setting, self._batch_size = f"{setting}.columns", batch_size
        self._setting, self.description = setting, f"asks {url}"
        self.concurrency = threads

    def split(self, groups: Sequence[int]) -> list[Sequence[int]]:
        places, size = range(len(groups)), self._batch_size or len(groups)
        return [places[start : start + size] for start in places[::size]]

    def __call__(self, prompts: list[Text], completions: list[Text], **given: Any) -> list[Any]:
        batch = {"prompts": prompts, "completions": completions, **{c: values_at(given, c) for c in self.columns}}
        size = self._batch_size or len(prompts)
        chunks = [{name: batch[name][start : start + size] for name in batch} for start in range(0, len(prompts), size)]
        scored = {
            n: self._rewards_in(answer, len(chunks[n]["prompts"])) for n, answer in self._endpoint.post_each(chunks)
        }
        return [reward for n in range(len(chunks)) for reward in scored[n]]

    def _rewards_in(self, answer: Any, count: int) -> list[Any]:
        setting = self._setting
        if isinstance(answer, Refused):
            raise UserCodeError(
                f"{answer}\nIf the request is too large, lower {setting}.batch_size. If it lacks a field, add that to "
                f"{setting}.columns."
            )
        if not (
            isinstance(answer, dict) and isinstance(rewards := answer.get("rewards"), list) and len(rewards) == count
        ):
            advice = 'Check {0}.url. It must answer {{"rewards": [...]}}, with a number or null for each completion.'
            raise UserError(self._endpoint.said(f"was sent {count} completions, and answered {answer!r}", advice))
        return rewards
