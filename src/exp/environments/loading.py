"""From `env.*` to something that makes a new environment for each completion."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.config.components import factory
from exp.config.schema import RunConfig
from exp.data.encoding import load_encoder
from exp.environments.collector import RolloutCollector
from exp.environments.tools import Tools
from exp.errors import UserError


def load_collector(config: RunConfig, tokenizer: PreTrainedTokenizerBase, room: int | None) -> RolloutCollector:
    options = dict(config.trainer.get("chat_template_kwargs") or {})
    if config.env is None:
        return RolloutCollector(load_encoder(tokenizer, config.dataset, options), room)
    new: Callable[[], Any] = factory(config.env, "env", count_tokens=lambda text: len(tokenizer.tokenize(text)))
    environment = new()
    getattr(environment, "close", lambda: None)()
    if missing := [name for name in ("reset", "step") if not callable(getattr(environment, name, None))]:
        raise UserError(f"env._target_={config.env.target} has no {missing[0]} method. It needs reset and step.")
    if isinstance(environment, Tools):
        encoder = load_encoder(tokenizer, config.dataset, {**options, "tools": environment.schemas()})
        environment.check_template(encoder)
        return RolloutCollector(encoder, room, config.env, new)
    return RolloutCollector(load_encoder(tokenizer, config.dataset, options), room, config.env, new, pays=True)
