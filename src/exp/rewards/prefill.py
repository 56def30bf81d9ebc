"""A prompt's last message may be the start of the reply, which the model goes on from."""

from exp.data.records import Text, as_messages, is_prefilled


def with_prefill_moved(prompt: Text, completion: Text, rendered_prompt: str) -> tuple[Text, Text, str]:
    """The same conversation, cut where the assistant's turn begins. With no prefill, nothing changes."""
    if isinstance(prompt, str) or len(prompt) < 2 or not is_prefilled(prompt):
        return prompt, completion, rendered_prompt
    *earlier, prefill = prompt
    start = prefill.get("content") or ""
    # Some templates trim a message, and the model then writes the space itself.
    start = next((text for text in (start, start.rstrip(), start.strip()) if rendered_prompt.endswith(text)), start)
    first, *later = as_messages(completion, "assistant")
    whole = {**prefill, **first, "content": start + first["content"]}
    return earlier, [whole, *later], rendered_prompt.removesuffix(start)
