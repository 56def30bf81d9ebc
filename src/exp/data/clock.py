"""The date as chat templates see it. Llama 3.2's and gpt-oss's write it into every prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from types import SimpleNamespace

from transformers.utils import chat_template_utils

from exp.patching import replaced


@contextmanager
def stopped_at(moment: datetime) -> Iterator[None]:
    with replaced(chat_template_utils, "datetime", SimpleNamespace(now=lambda: moment)):
        yield


def date_in(template: object) -> str | None:
    """The one that this template would write, if it writes any."""
    return f"{chat_template_utils.datetime.now():%F}" if "strftime_now" in str(template) else None
