"""The tables that `page.md.jinja` asks for, as Markdown."""

import dataclasses
import pkgutil
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import trl
from pydantic import BaseModel

from exp.cli.arguments import SUBCOMMANDS
from exp.config.flat import is_under
from exp.config.limits import LIMITS
from exp.config.roles import TRAINER_ROLES, Role
from exp.config.scale import Sizes
from exp.config.schema import INTERNAL, RunConfig, roles_of
from exp.config.trainer import OWNED, RENAMED
from exp.launch.options import help_text
from exp.runs import folder
from tools.reference.choices import ROOT, Choice, choice, choices
from tools.reference.docstrings import body_of, is_ours, one_line, sections_of
from tools.reference.keys import REQUIRED, Key, own_trainer_keys, schema_keys, section_in, target_keys

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
_OPTION = re.compile(r"^  (-\S+(?: \w+)?)  +(.*)", re.MULTILINE)


class Undescribed(Exception):
    """Something that the page lists has no description."""


def row(*cells: str) -> str:
    return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"


def table(header: str, rows: Iterable[str]) -> str:
    titles, lines = header.split(", "), list(rows)
    return "\n".join([row(*titles), "|---" * len(titles) + "|", *lines]) if lines else ""


def described(name: object, text: str) -> str:
    if not text:
        raise Undescribed(f"{name} has no description. The top of tools/reference/page.md.jinja says where it goes.")
    return text


def typed(value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, float):
        return re.sub(r"e-0", "e-", f"{value:g}")
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def listed(names: Iterable[Any]) -> str:
    return ", ".join(f"`{typed(name)}`" for name in names)


def assignments(values: Mapping[str, Any]) -> str:
    return listed(f"{key}={typed(value)}" for key, value in values.items())


def key_row(key: Key, default: str = "") -> str:
    text, least, most = described(key.name, key.description), key.bound("ge"), key.limit or key.bound("le")
    if any(f"`{option}`" not in text for option in key.options if option != key.default):
        text += f" Choices: {listed(key.options)}."
    if most:
        text += f" From {least:g} to {most:,.0f}." if least else f" At most {most:,.15g}."
    elif least and least > 1:
        text += f" At least {least:g}."
    if not (default or isinstance(key.default, BaseModel)):
        default = "required" if key.default == REQUIRED else listed([key.default])
    return row(f"`{key.name}`", default, text)


def key_table(keys: Iterable[Key]) -> str:
    return table("Key, Default, Meaning", map(key_row, keys))


def about(section: str) -> str:
    """The docstring of a section of the schema."""
    return body_of(section_in(RunConfig.model_fields[section])[1])


def with_new_target(group: list[Choice]) -> list[Choice]:
    """The first choice for each `_target_`."""
    return [c for n, c in enumerate(group) if c.target and c.target not in [other.target for other in group[:n]]]


def changes(chosen: Choice, has_own_table: bool) -> dict[str, Any]:
    """What it sets, less the schema's defaults and what another table shows."""
    if chosen.group == "experiment":
        return {key: value for key, value in chosen.values.items() if key == "model.path" and value != REQUIRED}
    usual = {key.name.replace("NAME", chosen.name): key.default for key in schema_keys(chosen.group.partition("/")[0])}
    hidden = ["name", "trainer", "reward.auto", *(chosen.prefix + name for name in ("_target_", "auto", "name"))]
    hidden += [key.name for key in target_keys(chosen)] if has_own_table else []
    shown = {key: value for key, value in chosen.values.items() if not is_under(key, tuple(hidden))}
    is_named = chosen.group == "model"  # whose default choice gives the defaults
    return {
        key.removeprefix(chosen.prefix): value
        for key, value in shown.items()
        if (key, value) not in usual.items() or (is_named and key == "model.path")
    }


def choice_table(group: str, first: str = "") -> str:
    every, rows = choices(group, first), []
    with_tables = with_new_target(every)
    for each in every:
        link, is_default = f"[`{each.name}`](../conf/{group}/{each.name}.yaml)", ROOT.picks.get(group) == each.name
        values = each.picks | (changes(each, each in with_tables) if each in with_tables or group != "algo" else {})
        rows.append(row(link + " (default)" * is_default, described(each, each.description), assignments(values)))
    return table(f"`{group}=`, What it is, Sets", rows)


def targets(group: str, first: str = "") -> str:
    """A section for each `_target_` of a group. A key that several algorithms share is described under the first."""
    every, sections = choices(group, first), []
    owners: dict[tuple[str, str], Choice] = {}
    for each in with_new_target(every):
        by_owner: dict[Choice, list[Key]] = {each: []}
        for key in target_keys(each):
            owner = owners.setdefault((key.name, key.description), each) if group == "algo" else each
            by_owner.setdefault(owner, []).append(key)
        parts = [body_of(each.target) if is_ours(each.target) else "", key_table(by_owner.pop(each))]
        for owner, keys in by_owner.items():
            parts.append(f"It takes {listed(key.name for key in keys if key.name.count('.') == 1)} as `{owner}` does.")
        if presets := [other.name for other in every if other != each and other.target == each.target]:
            parts.append(f"The same keys serve {listed(presets)}{', each under its own name' * (group == 'reward')}.")
        sections += [f"#### {each}", *filter(None, parts)] if any(parts) else []
    return "\n\n".join(sections)


def _sizes(sizes: Sizes) -> dict[str, Any]:
    rate, whole_rate = sizes.learning_rates or (None, None)
    values = {**sizes.trainer, **{f"algo.{name}": value for name, value in sizes.algo.items()}}
    values |= {"eval.every": sizes.eval_every, "learning_rate": rate and f"{typed(rate)} ({typed(whole_rate)})"}
    return {name: value for name, value in values.items() if value is not None}


def trainer_defaults(algorithm: Choice) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """What its file sets, and its quick and its full sizes."""
    own = {
        key.removeprefix("trainer."): value for key, value in algorithm.values.items() if is_under(key, ("trainer",))
    }
    instance = object.__new__(algorithm.target)  # some sizes are properties
    return own, _sizes(instance.quick_sizes), _sizes(instance.full_sizes)


def size_table(first: str) -> str:
    rows, every = [], choices("algo", first)
    for each in every:
        if each in with_new_target(every):
            cells = list(map(assignments, trainer_defaults(each)))
            cells[2] += f", and a batch of {batch}" if (batch := each.target.full_sizes.batch) else ""
        else:
            own = {
                key: value for key, value in trainer_defaults(each)[0].items() if f"trainer.{key}" in each.own_values
            }
            base = next(other for other in every if other.target == each.target)
            cells = [f"As `{base.name}`, but {assignments(own)}", *[f"As `{base.name}`"] * 2]
        rows += [row(f"`{each.name}`", *cells)] if any(cells) else []
    return table("`algo=`, At any scale, Quick, Full", rows)


def trl_row(name: str, text: str, arguments: str = "GRPOConfig", default: str = "") -> str:
    """For a field of TRL's that we set or treat specially."""
    field = {field.name: field for field in dataclasses.fields(getattr(trl, arguments))}[name]
    is_set = any(name in values for each in choices("algo") for values in trainer_defaults(each))
    key = Key(f"trainer.{name}", field.default, text, None, LIMITS.get(f"trainer.{name}"))
    return key_row(key, "[varies](#sizes)" if is_set else default)


def replaced_table() -> str:
    owners = {owner: [field for field in OWNED if OWNED[field] == owner] for owner in OWNED.values()}
    key = re.compile(r"^\w+$|\w+[./][\w.=]+|HF_TOKEN")
    return table("In place of, Use", (row(listed(fields), key.sub(r"`\g<0>`", use)) for use, fields in owners.items()))


def keys_with(*wanted: Role) -> str:
    """Every key that has one of these roles, or its whole section if that does."""
    keys = [key for group in ("reward", "algo") for each in choices(group) if each.target for key in target_keys(each)]
    sections = {name: [key.name for key in schema_keys(name)] for name in RunConfig.model_fields}
    sections["trainer"] = [f"trainer.{name}" for name in TRAINER_ROLES.by_name]
    names = [name for section, own in sections.items() for name in (section, *own)]
    found: list[str] = []
    for name, target in (*((name, None) for name in names), *((key.name, key.target) for key in keys)):
        roles = roles_of(name, {f"{name.rpartition('.')[0]}._target_": target})
        is_listed = Role.PER_ATTEMPT in roles or is_under(name, (*found, *INTERNAL))
        if any(role in roles for role in wanted) and not is_listed:
            found.append(name)
    return listed(f"{name}.*" if sections.get(name) else name for name in found)


def usage_of(argument: str, settings: Mapping[str, Any]) -> str:
    value = settings.get("metavar") or "|".join(settings.get("choices", [argument.lstrip("-").upper()]))
    if not argument.startswith("-"):
        return value + "..." * (settings.get("nargs") in ("*", "+"))
    return argument if settings.get("action") == "store_true" else f"{argument} {value}"


def command(name: str, more: Mapping[str, str] | None = None) -> str:
    """Its summary and its arguments, as `--help` has them. `more` goes before the help of some."""
    arguments = SUBCOMMANDS[name].arguments
    texts = {argument: sentence(settings.get("help", "")) for argument, settings in arguments.items()}
    texts |= {argument: f"{text} {texts[argument]}" for argument, text in (more or {}).items()}
    options = {usage_of(argument, arguments[argument]): text for argument, text in texts.items()}
    if name == "run":  # whose options are Hydra's
        options = {usage: sentence(text) for usage, text in _OPTION.findall(help_text({}))}
    rows = (row(f"`{usage}`", described(f"exp {name} {usage}", text)) for usage, text in options.items())
    parts = [f"### exp {name}", sentence(SUBCOMMANDS[name].summary), table("Argument, Meaning", rows)]
    return "\n\n".join(filter(None, parts))


def sentence(text: str) -> str:
    """From a line of `--help`, whose commands and options become code."""
    code = r'eval ".*"|python -m exp\.run|exp run|--[a-z]+|[\w.]+[=<>~][\w:.-]*\w'
    return text and re.sub(code, r"`\g<0>`", text[0].upper() + text[1:]) + "."


def entry_table(header: str, entries: Mapping[str, str]) -> str:
    return table(header, (row(listed(names.split(", ")), text) for names, text in entries.items()))


def render() -> str:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters["number"] = lambda path: f"{pkgutil.resolve_name(path):,}"
    template = environment.from_string(Path(__file__).with_name("page.md.jinja").read_text(encoding="utf-8"))
    tables = (
        about,
        choice_table,
        command,
        entry_table,
        keys_with,
        listed,
        replaced_table,
        size_table,
        targets,
        trl_row,
    )
    return template.render(
        **{function.__name__: function for function in tables},
        keys=lambda section="": key_table(schema_keys(section)),
        own_trainer_keys=lambda name: key_table(own_trainer_keys(choice("algo", name))),
        constant=pkgutil.resolve_name,
        layout=sections_of(folder),
        renamed=RENAMED,
        Role=Role,
    )
