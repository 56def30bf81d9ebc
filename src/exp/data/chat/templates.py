"""The ways that a prompt becomes text: as it is, through a chat template, or through an EasyDistill template."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from exp.config.parts import data_key
from exp.config.schema import DatasetConfig
from exp.config.suggest import closest
from exp.data.records import Message, Text, as_messages, final_reply, is_prefilled, with_reply
from exp.data.rows import BadRow
from exp.errors import UserError
from exp.patching import replaced

_GYM_PROMPTS = ("DeepSeekZero", "default", "simple", "direct", "chain_of_draft")


class Template(ABC):
    description: str
    takes_messages = False
    continues_prefill = True  # or else a new turn follows a last message of the assistant's
    text = ""  # the Jinja source, if there is one

    def __init__(self, config: DatasetConfig, options: Mapping[str, Any] | None = None) -> None:
        self.system, self.system_role = _system_prompt(config.system_prompt), config.system_role
        self.options = dict(options or {})  # its variables

    def with_options(self, options: Mapping[str, Any]) -> Self:
        template = copy.copy(self)
        template.options = {**self.options, **options}
        return template

    @abstractmethod
    def render(self, prompt: Text, reply: Text | None = None) -> str:
        """Up to where the model takes over; or, given its reply, through the end of that."""


class Plain(Template):
    description = "as plain text"

    def render(self, prompt: Text, reply: Text | None = None) -> str:
        if not isinstance(prompt, str):
            raise UserError(
                "The dataset's prompts are chat messages, which need a chat template. Use a chat model with "
                f"{data_key()}.format=auto, or give {data_key()}.template=FILE."
            )
        text = f"{self.system}\n\n{prompt}" if self.system else prompt
        return text if reply is None else joined(text, final_reply(reply))


class Chat(Template):
    takes_messages = True

    def __init__(self, config: DatasetConfig, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> None:
        super().__init__(config, options)
        self._tokenizer = tokenizer
        self.text = str(tokenizer.chat_template)
        self.description = f"through {config.template or 'the chat template'}"

    def render(self, prompt: Text, reply: Text | None = None) -> str:
        messages = self._with_system(as_messages(prompt))
        prefilled = self.continues_prefill and is_prefilled(messages)
        return self._tokenizer.apply_chat_template(
            messages if reply is None else with_reply(messages, reply),
            tokenize=False,
            add_generation_prompt=reply is None and not prefilled,
            continue_final_message=reply is None and prefilled,
            **self.options,
        )

    def _with_system(self, messages: list[Message]) -> list[Message]:
        """It joins a first message of its own role, since templates refuse two in a row."""
        if not self.system:
            return messages
        place = int(self.system_role == "user" and messages[0]["role"] == "system" and len(messages) > 1)
        if messages[place]["role"] != self.system_role:
            return [{"role": self.system_role, "content": self.system}, *messages]
        if messages[place]["content"] == self.system:
            return messages
        joint = {**messages[place], "content": f"{self.system}\n\n{messages[place]['content']}"}
        return [*messages[:place], joint, *messages[place + 1 :]]


class EasyDistill(Template):
    def __init__(self, config: DatasetConfig, text: str, variables: Mapping[str, Any]) -> None:
        super().__init__(config, variables)
        self.text, self.description = text, f"through {config.template}, in EasyDistill's form"
        try:
            self._template = ImmutableSandboxedEnvironment().from_string(text)
        except TemplateSyntaxError as error:
            raise UserError(f"{data_key()}.template={config.template}, line {error.lineno}: {error.message}") from None

    def render(self, prompt: Text, reply: Text | None = None) -> str:
        first, *others = as_messages(prompt)
        if others:
            raise BadRow(
                f"it has several messages, and {data_key()}.template takes one. Write the template over `messages`."
            )
        message = {"content": first["content"], **({} if reply is None else {"output": final_reply(reply)})}
        flags = {"add_generation_prompt": reply is None, "add_output": reply is not None}
        system = {"system_prompt": self.system} if self.system else {}
        return self._template.render({**self.options, **system, "message": message, **flags})


def choose_template(config: DatasetConfig, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]) -> Template:
    if config.template:
        if config.format == "text":
            raise UserError(f"{data_key()}.format=text would ignore {data_key()}.template. Remove one of them.")
        text = _read(config.template)
        if not _names_messages(text):
            return EasyDistill(config, text, {**tokenizer.special_tokens_map, **options})
        tokenizer.chat_template = text  # and so is saved with the model
    if config.format == "chat" and not tokenizer.chat_template:
        raise UserError(f"{data_key()}.format=chat, but the model has no chat template. Use {data_key()}.format=text.")
    return Chat(config, tokenizer, options) if config.format != "text" and tokenizer.chat_template else Plain(config)


def joined(prompt: str, reply: str) -> str:
    """A continuation brings its own space. A chat model's reply doesn't, and must not fuse with the last word."""
    apart = not reply or prompt[-1:].isspace() or not reply[0].isalnum()
    return prompt + reply if apart else f"{prompt} {reply}"


def _names_messages(text: str) -> bool:
    with suppress(TemplateSyntaxError):  # which is reported when the template is used
        return any(token[1:] == ("name", "messages") for token in ImmutableSandboxedEnvironment().lex(text))
    return False


def _system_prompt(given: str | None) -> str | None:
    if given in _GYM_PROMPTS:
        from reasoning_gym.utils import SYSTEM_PROMPTS  # takes a second

        return str(SYSTEM_PROMPTS[given])
    if meant := given and closest(given, _GYM_PROMPTS, cutoff=0.8):
        raise UserError(
            f"{data_key()}.system_prompt={given} is nearly the name of one of reasoning-gym's. Write {meant}."
        )
    return given


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{data_key()}.template={path} can't be read: {getattr(error, 'strerror', 'not UTF-8')}."
        ) from None


@contextmanager
def frozen_date(moment: datetime) -> Iterator[None]:
    """Llama 3.2's and gpt-oss's templates write the date into every prompt."""
    with replaced(chat_template_utils, "datetime", SimpleNamespace(now=lambda: moment)):
        yield


def date_in(template: object) -> str | None:
    """The one that this template would write, if it writes any."""
    return f"{chat_template_utils.datetime.now():%F}" if "strftime_now" in str(template) else None
