"""Who writes the two replies of a preference pair."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel, TrainerState

from exp.data.calls import with_text_arguments
from exp.data.encoding import load_encoder
from exp.data.records import TEMPLATE_OPTIONS, as_messages
from exp.data.rows import Record
from exp.endpoint import Endpoint, Refused
from exp.environments.collector import Draw, RolloutCollector
from exp.errors import UserCodeError
from exp.evaluation.task import Task
from exp.rollout.record import Rollout
from exp.rollout.settings import derive_seed
from exp.runs.files import Row

Prompts = Sequence[tuple[int, Record]]  # each with its number in the dataset
Teacher = Callable[[Prompts], list[list[Row]]]  # for each prompt, samples from the best to the worst


@dataclass(frozen=True)
class Local:
    task: Task
    model: PreTrainedModel

    def best_and_worst(self, samples: int, prompts: Prompts) -> list[list[Row]]:
        rewards, played = self.task.rewards, self._play(self.task.collector, prompts, range(samples))
        rows = [
            {**row, "reward": rewards.total(row["rewards"])}
            for row in rewards.judge(*played, trainer_state=TrainerState())
        ]
        groups = (rows[start : start + samples] for start in range(0, len(rows), samples))
        return [
            sorted((row for row in group if row["reward"] is not None), key=lambda row: -row["reward"])
            for group in groups
        ]

    def under(self, system_prompts: Sequence[str], prompts: Prompts) -> list[list[Row]]:
        sides = [
            self._play(collector, prompts, [n])
            for n, collector in enumerate(collectors_under(self.task, system_prompts))
        ]
        return [list(pair) for pair in zip(*(self.task.rewards.judge(*side) for side in sides), strict=True)]

    def _play(
        self, collector: RolloutCollector, prompts: Prompts, draws: Sequence[int]
    ) -> tuple[list[Record], list[Rollout]]:
        task, seed = self.task, self.task.job.config.seed
        wanted = [Draw(record, number, derive_seed(seed, number, n)) for number, record in prompts for n in draws]
        return collector.collect(wanted, lambda requests: task.sampler.sample(self.model, requests, task.eval_sampling))


def collectors_under(task: Task, system_prompts: Sequence[str]) -> list[RolloutCollector]:
    config = task.job.config
    datasets = (config.dataset.model_copy(update={"system_prompt": text}) for text in system_prompts)
    options = config.trainer.get("chat_template_kwargs")
    return [replace(task.collector, encoder=load_encoder(task.policy.tokenizer, data, options)) for data in datasets]


@dataclass(frozen=True)
class Remote:
    """A server with OpenAI's chat completions."""

    endpoint: Endpoint
    settings: dict[str, Any]  # of every request
    threads: int

    def under(self, system_prompts: Sequence[str], prompts: Prompts) -> list[list[Row]]:
        pool = ThreadPoolExecutor(self.threads)
        try:
            asked = [[pool.submit(self._ask, text, record) for text in system_prompts] for _, record in prompts]
            pairs = [[answer.result() for answer in pair] for pair in asked]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if len(pairs) > 2 and all("refusal" in row for pair in pairs for row in pair):  # so it isn't the prompts' fault
            raise UserCodeError(pairs[0][0]["refusal"])
        return pairs

    def _ask(self, system_prompt: str, record: Record) -> Row:
        first, *rest = messages = as_messages(record["prompt"])
        if first["role"] == "system":  # many templates refuse two
            system_prompt, messages = f"{system_prompt}\n\n{first['content']}", rest
        blank = {"prompt": record["prompt"], "completion": "", "stop": "end_token", "rewards": {}}
        messages = as_messages(system_prompt, "system") + list(map(with_text_arguments, messages))
        try:
            answer = self.endpoint.post({**self.settings, **_options(record), "messages": messages})
        except Refused as refusal:
            return blank | {"failure": "refused by the server", "refusal": str(refusal)}
        try:
            choice = answer["choices"][0]
            calls, stop = choice["message"].get("tool_calls"), choice.get("finish_reason")
            reply = (choice["message"].get("content") or "") if calls else choice["message"]["content"]
            if reply is None or stop == "content_filter":
                return blank | {"failure": "a reply withheld by the server"}
            text = reply if isinstance(reply, str) else "".join(p["text"] for p in reply if p["type"] == "text")
        except (LookupError, TypeError, AttributeError):
            raise UserCodeError(f"{self.endpoint.url} answered without text in choices[0].message.content.") from None
        row = blank | {"completion": text, "stop": "length" if stop == "length" else "end_token"}
        return row | {"tool_calls": calls} if calls else row


def _options(record: Record) -> dict[str, Any]:
    """The row's tools and template arguments, under the names that servers give them."""
    variables = dict(record.get(TEMPLATE_OPTIONS) or {})
    options = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
    return {name: value for name, value in options.items() if value}
