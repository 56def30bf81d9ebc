"""What changes a row's meaning beside its text: tools, template arguments, labels, weights and media.

Each is obeyed or refused, unless `dataset.ignore_columns` names it.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from exp.config.parts import data_key
from exp.config.schema import DatasetConfig
from exp.data.chat.dialect import check_all_written
from exp.data.chat.encoding import PromptEncoder, holds_marker
from exp.data.chat.tool_calls import holds_schemas, tools_in, with_calls, with_numbered_calls, without_nulls
from exp.data.parsing.cells import is_blank, written_message
from exp.data.parsing.layouts import PROMPT_COLUMNS, REPLIES_NEEDED, REPLY_COLUMNS, check_replies
from exp.data.records import (
    TEMPLATE_OPTIONS,
    TURN_MARKS,
    TURN_WEIGHTS,
    Message,
    Text,
    as_messages,
    as_plain,
    as_reply,
    final_message,
    sampled_stop,
)
from exp.data.rows import BadRow, Example, Kind, Layout, LeftOut, Record, written_out

_TOOLS = ("tools", "functions")
_OPTIONS = ("chat_template_kwargs",)
_LABELS = ("label", "kto_tag")
_REPLY_PARTS = ("reasoning_content", "tool_calls")
_WEIGHTS = ("weight", "sample_weight", "loss_weight")
ABOUT_THE_REPLY = (*_LABELS, *_REPLY_PARTS, *_WEIGHTS)
_SCORE = re.compile(r"(?=.*chosen).*(score|rating|reward).*")
_HISTORY = ("history",)
_MEDIA = ("images", "image", "image_url", "videos", "video", "audios", "audio")
_PLACEHOLDERS = ("<image>", "<video>", "<audio>")
_YES, _NO = ("1", "1.0", "true"), ("0", "0.0", "false")
_GOOD = (*_YES, "yes", "good", "chosen", "accepted", "desirable", "correct")
_BAD = (*_NO, "-1", "no", "bad", "rejected", "undesirable", "incorrect")
_EARLIER_TURNS = re.compile(r"""\[\s*([\[(]\s*["']|\{.*?["'](role|from)["']\s*:)""")  # pairs of texts, or messages
# Arguments of `apply_chat_template` itself, which never reach the template as variables.
NOT_VARIABLES = frozenset(
    "conversation messages chat_template tokenize add_generation_prompt continue_final_message padding truncation "
    "max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs".split()
)


@dataclass(frozen=True)
class RowReader:
    """Reads rows by their layout, and then by the columns and marks that no layout knows."""

    config: DatasetConfig
    kind: Kind
    is_arrow: bool = False
    in_question: Collection[str] = ()  # columns that the prompt or the reply is made of

    def obeyed(self, row: Record) -> list[str]:
        """For the plan."""
        shown = [name for name in self._present(row, _TOOLS) if tools_in(row[name], name)]
        marks = () if self.kind == "prompt" else (*_LABELS, *_WEIGHTS, *_REPLY_PARTS)
        return shown + self._present(row, (*_OPTIONS, *marks))

    def read(self, layout: Layout, row: Record) -> Example:
        example = layout.read(row | self._written_messages(row))
        record = {name: value for name, value in example.record.items() if name not in (TEMPLATE_OPTIONS, TURN_WEIGHTS)}
        self._refuse_media(record)
        self._refuse_history(record)
        if options := self._template_options(record):
            record[TEMPLATE_OPTIONS] = options
        if not isinstance(record["prompt"], str):
            record["prompt"] = list(map(self._message, record["prompt"]))
        if self.kind != "prompt":
            self._obey_row_marks(record)
            record |= self._replies_to_learn(record)
        return replace(example, record=record)

    def check(self, encoder: PromptEncoder, record: Record, rendered: str) -> None:
        check_prompt(encoder, record, rendered)
        for column in REPLIES_NEEDED[self.kind]:
            encoder.check_reply(record[column], bool(sampled_stop(record, column)))

    def _present(self, row: Record, names: Collection[str]) -> list[str]:
        return [n for n in row if n.lower() in names and n.lower() not in self._passed_over and not is_blank(row[n])]

    def _written_messages(self, row: Record) -> Record:
        names = (name for name in row if name in PROMPT_COLUMNS or (self.kind != "prompt" and name in REPLY_COLUMNS))
        return {name: message for name in names if (message := written_message(row[name]))}

    @cached_property
    def _passed_over(self) -> set[str]:
        """Also a column that has been given another role, as `label` has when it is the completion."""
        mapped = [name for role, name in self.config.columns.items() if name != role]
        used = [name for name in self.in_question if name not in self.config.columns]
        return {name.lower() for name in (*(self.config.ignore_columns or ()), *mapped, *used)}

    def _refuse_media(self, record: Record) -> None:
        for name in self._present(record, _MEDIA):
            # Beside a prompt that doesn't point to it, a lone name may be for the rewards, as a container's is.
            is_name = self.kind == "prompt" and isinstance(record[name], str) and not name.lower().endswith("s")
            if not is_name or any(mark in as_plain(record["prompt"]) for mark in _PLACEHOLDERS):
                raise _holds_media("the column", name)

    def _refuse_history(self, record: Record) -> None:
        if self.kind == "prompt" and "query" not in record:  # outside ms-swift's layout, it may be for the rewards
            return
        for name in self._present(record, _HISTORY):
            if _EARLIER_TURNS.match(str(record[name])):
                raise BadRow(
                    f"{name} holds earlier turns, which this layout would lose. Write the row as messages, or set "
                    f"{data_key()}.ignore_columns=[{name}]."
                )

    def _template_options(self, record: Record) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name in self._present(record, _OPTIONS):
            options |= _variables(record[name], name)
        for name in self._present(record, _TOOLS):
            if tools := tools_in(record[name], name):
                options["tools"] = options.get("tools", []) + tools
        return without_nulls(options) if self.is_arrow else options

    def _message(self, message: Message) -> Message:
        if len(message) == 2:  # only a role and its content
            return message
        if media := self._present(message, _MEDIA):
            raise _holds_media("a message's field", media[0])
        return with_calls(without_nulls(message) if self.is_arrow else message)

    def _obey_row_marks(self, record: Record) -> None:
        for name in self._present(record, _LABELS):
            if self._is_labelled_bad(record[name], name):
                raise LeftOut("rows labelled false")
        for name in self._present(record, _WEIGHTS):
            if not _zero_or_one(
                record[name], name, f" To train on all alike, set {data_key()}.ignore_columns=[{name}]."
            ):
                raise LeftOut(f"rows of {name} 0")
        if self.kind == "pair" and not self.config.rules.trains_on_ties and self._is_tie(record):
            raise LeftOut("pairs with equal scores")

    def _is_tie(self, record: Record) -> bool:
        """By two columns such as score_chosen and score_rejected."""
        scores = {name.lower(): record[name] for name in self._present(record, [*map(str.lower, record)])}
        pairs = [(scores[n], scores.get(n.replace("chosen", "rejected"))) for n in scores if _SCORE.fullmatch(n)]
        return bool(pairs) and all(str(one).strip() == str(other).strip() or one == other for one, other in pairs)

    def _is_labelled_bad(self, value: Any, name: str) -> bool:
        """Any label but true and false may be a class, which is no verdict on the reply."""
        label = str(value).strip().lower()
        if "label" in self.config.columns:
            return label in _BAD or (label not in _GOOD and not _zero_or_one(value, name))
        if label in _BAD and (label != "false" or self.kind == "pair"):
            raise BadRow(
                f"{name} is {value!r}, which may or may not mark the row as bad. To leave out what is labelled so, "
                f"set {data_key()}.columns.label={name}; to learn it, {data_key()}.ignore_columns=[{name}]."
            )
        return label == "false"

    def _weight(self, message: Message) -> int | None:
        if message["role"] != "assistant":
            return None
        if any(self._is_labelled_bad(message[name], name) for name in self._present(message, _LABELS)):
            return 0
        marks = [name for name in TURN_MARKS if name in message]
        return min((_zero_or_one(message[name], f"a message's {name}") for name in marks), default=None)

    def _reply(self, record: Record, column: str) -> Message:
        """With the thought and the calls that stand in columns of their own."""
        reply = final_message(record[column])
        for name in self._present(record, _REPLY_PARTS):
            if isinstance(record[name], int | float):  # a count
                continue
            is_repeated = any(message.get(name.lower()) for message in [*as_messages(record["prompt"]), reply])
            if self.kind == "pair" or (is_repeated and name not in self.config.columns):
                raise BadRow(
                    f"the column {name} doesn't say which message it belongs to. Move it into that message, or set "
                    f"{data_key()}.ignore_columns=[{name}]."
                )
            reply = {**reply, name.lower(): record[name]}
        return self._message(reply)

    def _replies_to_learn(self, record: Record) -> Record:
        prompt, columns = record["prompt"], REPLIES_NEEDED[self.kind]
        replies = [self._reply(record, column) for column in columns]
        if self._weight(replies[0]) == 0:
            prompt, replies = self._earlier_turn(prompt)
        learnt = [as_reply(_unmarked(reply)) for reply in replies]
        check_replies(learnt, self.kind)
        weights = [] if isinstance(prompt, str) or self.kind == "pair" else list(map(self._weight, prompt))
        marks = {TURN_WEIGHTS: weights} if set(weights) - {None} else {}
        return {"prompt": prompt, **dict(zip(columns, learnt, strict=True)), **marks}

    def _earlier_turn(self, prompt: Text) -> tuple[Text, list[Message]]:
        """In place of a last reply that is not to be learnt, the latest that is."""
        messages = [] if isinstance(prompt, str) or self.kind == "pair" else prompt
        for place in reversed(range(1, len(messages))):
            if messages[place]["role"] == "assistant" and self._weight(messages[place]) != 0:
                return messages[:place], [messages[place]]
        raise LeftOut("replies of weight 0")


def _variables(value: Any, column: str) -> dict[str, Any]:
    variables = written_out(value) if isinstance(value, str) else value
    if not isinstance(variables, dict):
        raise BadRow(f'{column} is {value!r:.60}. Write an object, such as {{"enable_thinking": false}}.')
    if reserved := sorted(NOT_VARIABLES & variables.keys()):
        raise BadRow(f"{column} sets {reserved[0]}, which is no variable of a template. Remove it.")
    return variables


def _holds_media(place: str, name: str) -> BadRow:
    return BadRow(
        f"{place} {name} holds media, and only text can be trained on. To train without them, set "
        f"{data_key()}.ignore_columns=[{name}]."
    )


def _unmarked(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in TURN_MARKS}


def _zero_or_one(value: Any, name: str, advice: str = "") -> int:
    if (text := str(value).strip().lower()) not in (*_YES, *_NO):
        raise BadRow(f"{name} is {value!r:.30}, and only 0 and 1, or false and true, can be obeyed.{advice}")
    return int(text in _YES)


def check_prompt(encoder: PromptEncoder, record: Record, rendered: str) -> None:
    """That the template shows the model all of the prompt, and that no text in it poses as the end of a turn."""
    prompt, own = record["prompt"], encoder.for_record(record)
    own.check(prompt, rendered)
    if options := record.get(TEMPLATE_OPTIONS):
        _check_options(encoder, options, prompt, rendered)
    if not isinstance(prompt, str):
        _check_tool_use(own, prompt)


def _check_options(encoder: PromptEncoder, options: Record, prompt: Text, rendered: str) -> None:
    if marker := encoder.marker_in(str(options)):
        raise holds_marker("row", marker, "Remove that from its tools or chat_template_kwargs.")
    if tools := options.get("tools"):
        if encoder.template.options.get("tools", tools) != tools:
            raise BadRow(
                f"it has other tools than the run gives every prompt. Set {data_key()}.ignore_columns=[tools]."
            )
        if any(
            m["role"] in ("system", "developer") and holds_schemas(m["content"], tools) for m in as_messages(prompt)
        ):
            raise BadRow(
                "its system message holds its tools' schemas already, and the model would read them twice. Set "
                f"{data_key()}.ignore_columns=[tools]."
            )
        if _renders_as(encoder.with_options({**options, "tools": None}), prompt, rendered):
            raise BadRow(
                f"the template doesn't show its tools to the model. Use a model or {data_key()}.template that does, "
                f"or, if the messages describe them already, set {data_key()}.ignore_columns=[tools]."
            )
    if not encoder.template.text:
        raise BadRow("it has chat_template_kwargs, and the run has no template. Use a chat model, or remove them.")


def _check_tool_use(encoder: PromptEncoder, prompt: list[Message]) -> None:
    """A template writes these in its own way, so each is replaced by a name that can be looked for."""
    if not any("tool_calls" in message or message["role"] == "tool" for message in prompt):
        return
    numbered, calls = with_numbered_calls(prompt)
    results = {place: f"numbered_{place}_result" for place, message in enumerate(prompt) if message["role"] == "tool"}
    try:
        text = encoder.render([{**m, "content": results[n]} if n in results else m for n, m in enumerate(numbered)])
    except BadRow:  # so the template does read them
        return
    for part, names in {"tool calls": calls, "tools' results": list(results.values())}.items():
        check_all_written(names, text, f"its {part}")


def _renders_as(encoder: PromptEncoder, prompt: Text, rendered: str) -> bool:
    try:
        return encoder.render(prompt) == rendered
    except BadRow:
        return False
