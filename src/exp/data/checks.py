"""That the template shows the model all of a row's prompt, and that no text in it poses as the end of a turn."""

from exp.data.encoding import PromptEncoder, holds_marker
from exp.data.records import TEMPLATE_OPTIONS, Message, Text
from exp.data.rows import BadRow, Record


def check_prompt(encoder: PromptEncoder, record: Record, rendered: str) -> None:
    prompt, own = record["prompt"], encoder.for_record(record)
    own.check(prompt, rendered)
    if options := record.get(TEMPLATE_OPTIONS):
        _check_options(encoder, options, prompt, rendered)
    if not isinstance(prompt, str):
        _check_tool_use(own, prompt, rendered)


def _check_options(encoder: PromptEncoder, options: Record, prompt: Text, rendered: str) -> None:
    if marker := encoder.marker_in(str(options)):
        raise holds_marker("row", marker, "Remove that from its tools or chat_template_kwargs.")
    if tools := options.get("tools"):
        if encoder.template.options.get("tools", tools) != tools:
            raise BadRow("it has other tools than the run gives every prompt. Set dataset.ignore_columns=[tools].")
        if _renders_as(encoder.with_options({**options, "tools": None}), prompt, rendered):
            raise BadRow(
                "the template doesn't show its tools to the model. Use a model or dataset.template that does, or, if "
                "the messages describe them already, set dataset.ignore_columns=[tools]."
            )
    if not encoder.template.text:
        raise BadRow("it has chat_template_kwargs, and the run has no template. Use a chat model, or remove them.")


def _check_tool_use(encoder: PromptEncoder, prompt: list[Message], rendered: str) -> None:
    """A template writes these in its own way, so the test is whether they make any difference."""
    variants = {
        "tool calls": list(map(_with_other_calls, prompt)),
        "tools' results": [{**m, "content": ""} if m["role"] == "tool" else m for m in prompt],
    }
    for part, changed in variants.items():
        if changed != prompt and _renders_as(encoder, changed, rendered):
            raise BadRow(f"the chat template leaves its {part} out. Use a model or dataset.template that writes them.")


def _with_other_calls(message: Message) -> Message:
    calls = [{**call, "function": {**call["function"], "name": "another"}} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _renders_as(encoder: PromptEncoder, prompt: Text, rendered: str) -> bool:
    try:
        return encoder.render(prompt) == rendered
    except BadRow:
        return False
