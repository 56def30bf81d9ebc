"""Keys and passwords in settings. What is saved holds a reference in place of each, such as `${oc.env:JUDGE_KEY}`.

One that was typed gets a variable of its own, which the run's processes inherit and the user's store keeps.
"""

import os
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from exp import user_store
from exp.config.flat import each_text, is_under
from exp.errors import UserError

_TYPED = "EXP_SECRET_"
_SHORTEST = 8  # of a value that is looked for inside other text
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SURELY = re.compile(
    r"(^|_)((api|access|secret|private|subscription)_?key|(api|auth|access|bearer|refresh|session|hf|hub)_?token"
    r"|secret|pass(word|wd|phrase)|authorization|cookie)$"
)
_PERHAPS = re.compile(r"(^|_)(key|token|auth|credentials?|sig|signature)$")  # or a column's name, or a model's token
_HARMLESS = re.compile(r"|null|[Tt]rue|[Ff]alse|-?[\d.]+|(\$|\\\$|/|~/|\./).*|\*+")  # such as a path or a reference
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])\w[\w.+/=~%-]{11,}|(sk-|hf_)[\w-]{6,}")
_PAIR = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)['"]?\s*[=:]\s*(?=(?P<value>'[^']+'|"[^"]+"|(Bearer )?[^\s,'"{}\[\]&;]+))"""
)
_BY_ITS_LOOK = re.compile(
    r"(?<![\w-])(?P<issued>sk-(?=[\w-]*\d)[\w-]{20,}|(hf|ghp|gsk)_[a-zA-Z0-9]{30,})"
    r"|Bearer (?P<bearer>(?=\S*\d)[\w.+/=~-]{8,})|://[^\s:/@]*:(?P<password>[^\s/@$]+)@"
)

_holders: set[str] = set()  # the variables that were found to hold a secret, whatever their names


def is_secret(name: str, value: str) -> bool:
    """By the last word of the setting's or the variable's name."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if _HARMLESS.fullmatch(value):
        return False
    return bool(_SURELY.search(name) or (_PERHAPS.search(name) and _RANDOM.fullmatch(value)))


def hide(values: dict[str, Any]) -> dict[str, Any]:
    """Settings that can be saved. `secrets` lists the variables, since any other "${" in them is text."""
    variables = set(values.get("secrets", []))

    def hidden(key: str, text: str) -> str:
        safe = _reference_to(text) if is_secret(key, text) else hide_in_text(text)
        variables.update(set(_REFERENCE.findall(safe)) - set(_REFERENCE.findall(text)))
        return safe

    safe = each_text(values, hidden)
    return safe | {"secrets": sorted(variables)} if variables else safe


def reveal(value: Any, variables: Collection[str], unneeded: tuple[str, ...] = (), key: str = "") -> Any:
    """The settings under `unneeded` keep their references."""
    if is_under(key, unneeded):
        return value
    if isinstance(value, dict):
        return {n: reveal(item, variables, unneeded, f"{key}.{n}" if key else n) for n, item in value.items()}

    def secret(found: re.Match[str]) -> str:
        return _value_of(found[1], key) if found[1] in variables else found[0]

    return each_text(value, lambda _, text: _REFERENCE.sub(secret, text))


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Equal for settings that differ only in their secrets, since a key may be replaced while a run lasts."""
    safe = hide(values)
    variables = safe.pop("secrets", [])
    blank = partial(_REFERENCE.sub, lambda found: "***" if found[1] in variables else found[0])
    return dict(each_text(safe, lambda _, text: blank(text)))


def mask(values: Any) -> Any:
    """For showing what an earlier release saved in the clear. Nothing is kept."""
    return each_text(values, lambda key, text: "***" if is_secret(key, text) else _replace(text, lambda _: "***"))


def hide_in_text(text: str) -> str:
    """A command, or a message that may quote one."""
    return _replace(_replace_known(text, _as_reference), _reference_to)


def mask_known(text: str) -> str:
    """An error that goes into the samples. Only the run's own secrets go, since the model may have written the rest."""
    return _replace_known(text, lambda _: "***")


def _replace_known(text: str, for_variable: Callable[[str], str]) -> str:
    for variable, secret in sorted(os.environ.items(), key=lambda item: (-len(item[1]), item[0].startswith(_TYPED))):
        if len(secret) >= _SHORTEST and secret in text and (variable in _holders or is_secret(variable, secret)):
            text = text.replace(secret, for_variable(variable))
    return text


def hide_in_override(line: str) -> str:
    """The override still runs, and a sweep over keys stays one."""
    key, _, value = line.partition("=")
    choices = [value.strip("'\"")] if value.startswith(("'", '"')) else value.split(",")
    if "{" not in value and all(is_secret(key, choice) for choice in choices):
        return f"{key}={','.join(map(_reference_to, choices))}"
    return hide_in_text(line)


def export_typed(text: str) -> None:
    """For Hydra, which looks only in the environment."""
    for variable in (name for name in _REFERENCE.findall(text) if name.startswith(_TYPED)):
        _value_of(variable, "this sweep")


def for_shell(line: str) -> str:
    """A line of a script, which takes it from the environment if it holds a secret."""
    return line if hide_in_text(line) == line else f'eval "${_typed_variable(line)}"'


def _replace(text: str, replacement: Callable[[str], str]) -> str:
    spans = [found.span(found.lastgroup or 0) for found in _BY_ITS_LOOK.finditer(text)]
    for pair in _PAIR.finditer(text):
        value, is_quoted = pair["value"].strip("'\""), pair["value"].startswith(("'", '"'))
        if is_secret(pair["name"], value) and _is_assignment(pair, value):
            spans.append((pair.start("value") + is_quoted, pair.end("value") - is_quoted))
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces, done = [*pieces, text[done:start], replacement(text[start:end])], end
    return "".join([*pieces, text[done:]])


def _is_assignment(pair: re.Match[str], value: str) -> bool:
    """As opposed to a prompt's "Keep this secret: you like cats"."""
    return pair[0].endswith("=") or "_" in pair["name"] or bool(_RANDOM.fullmatch(value))


def _reference_to(secret: str) -> str:
    holders = sorted((not is_secret(n, v), n) for n, v in os.environ.items() if v == secret and n.isidentifier())
    own = next((name for _, name in holders if not name.startswith(_TYPED)), None)
    _holders.add(variable := own or _typed_variable(secret))
    return _as_reference(variable)


def _typed_variable(secret: str) -> str:
    variable = _TYPED + user_store.signed(os.fsencode(secret))[:12].upper()
    os.environ[variable] = secret
    user_store.keep(variable, secret)
    return variable


def _as_reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _value_of(variable: str, key: str) -> str:
    value = os.environ.get(variable) or (user_store.kept(variable) if variable.startswith(_TYPED) else None)
    if not value:
        origin = "was typed by another user or on another machine" if variable.startswith(_TYPED) else "is not set"
        raise UserError(
            f"The run's folder holds no secrets, and the one for {key} {origin}. "
            f"Export it as {variable}, or give the setting again."
        )
    _holders.add(variable)
    os.environ[variable] = value
    return value
