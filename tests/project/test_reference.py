"""docs/reference.md is what the code says today, and it leaves nothing out."""

import ast
import inspect
import json
import re
from functools import cache, cached_property

import pytest
import trl
from pydantic import BaseModel

from exp.cli.arguments import SUBCOMMANDS
from exp.config.limits import LIMITS
from exp.config.schema import INTERNAL, RunConfig
from exp.config.shipped import GROUPS
from exp.rewards.code.reward import FAILURES
from exp.runs.folder import RunFolder
from harness import ROOT
from tools.reference import page
from tools.reference.choices import Choice, choices
from tools.reference.docstrings import descriptions
from tools.reference.keys import schema_keys, target_keys

pytestmark = pytest.mark.xdist_group("reference")

TEXT = page.PAGE.read_text(encoding="utf-8")
STORED = [file.parent for file in ROOT.glob("tests/released/**/metrics.jsonl")]


def listed_under(heading):
    """What stands as code in the first column of that section's tables."""
    level = heading.partition(" ")[0]
    section = re.split(rf"\n#{{2,{len(level)}}} ", TEXT.partition(f"\n{heading}\n")[2])[0]
    return {name for cell in re.findall(r"^\| (.*?) \|", section, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}


METRICS = listed_under("## Metrics")


def is_listed_metric(name):
    """A name in capitals stands for any, but METRIC only for one that is listed itself."""
    whole = [metric for metric in METRICS if "METRIC" not in metric]
    own = re.sub(r"^(eval/)?(sources|sets)/[^/]+/", r"\1", name)
    forms = {name, own, own.removeprefix("eval/")}
    return any(re.fullmatch(re.sub("[A-Z]+", "[^/]+", metric), form) for metric in whole for form in forms)


def fields_in(file):
    return {name for line in file.read_text().splitlines() for name in json.loads(line)} if file.exists() else set()


@cache
def source_nodes():
    return [node for file in ROOT.glob("src/exp/**/*.py") for node in ast.walk(ast.parse(file.read_bytes()))]


def recorded_names():
    """What calls of `record` name, with * for a part that is computed."""
    for call in source_nodes():
        if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "record":
            for keyword in call.keywords:
                keys = getattr(keyword.value, "keys", None) or [getattr(keyword.value, "key", None)]
                for key in [ast.Constant(keyword.arg)] if keyword.arg else keys:
                    if isinstance(key, ast.Constant | ast.JoinedStr):
                        parts = getattr(key, "values", [key])
                        yield "".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)


def test_the_page_is_up_to_date():
    """Rendering also fails if a key, a choice or an option has no description."""
    assert page.render() == TEXT, "Run `make reference`."


def test_a_key_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr("tools.reference.keys.descriptions", lambda owner: {})
    for keys in (schema_keys("launcher"), target_keys(choices("reward", "judge")[0])):
        with pytest.raises(page.Undescribed, match=keys[0].name):
            page.key_table(keys)
    with pytest.raises(page.Undescribed):
        page.described("model=bare", Choice("model", "bare", "# @package _global_\npath: a/b\n").description)


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = [
            each for each in (field.annotation, *getattr(field.annotation, "__args__", ())) if inspect.isclass(each)
        ]
        if sections := [each for each in inner if issubclass(each, BaseModel)]:
            by_name = "NAME." if name in ("reward", "sets") else ""
            yield from keys_of(sections[0], f"{prefix}{name}.{by_name}")
        elif name not in (*INTERNAL, "target", "trainer"):
            yield prefix + name


def test_every_key_choice_and_command_is_listed():
    listed = listed_under("## Settings")
    keys = {key for key in keys_of(RunConfig) if key.replace("eval.sets.NAME", "dataset") not in listed}
    assert not keys - listed
    algorithms = choices("algo")
    we_set = {name for each in algorithms for values in page.trainer_defaults(each) for name in values}
    assert not {name if "." in name else f"trainer.{name}" for name in we_set}.union(LIMITS) - listed
    for group in GROUPS:
        assert not [each for each in choices(group) if f"(../conf/{group}/{each.name}.yaml)" not in TEXT]
    assert set(re.findall(r"^### exp (\w+)", TEXT, re.MULTILINE)) == set(SUBCOMMANDS)


def test_no_description_outlives_its_parameter():
    for each in (each for group in GROUPS for each in choices(group) if each.target):
        own = descriptions(each.target).keys() - {name for base in bases(each.target) for name in descriptions(base)}
        assert own <= inspect.signature(each.target).parameters.keys(), each


def bases(target):
    return getattr(target, "__bases__", ())


def test_what_the_source_records_is_listed():
    examples = [re.sub("[A-Z]+", "x", metric) for metric in METRICS]
    patterns = {re.escape(name).replace(r"\*", ".*") for name in recorded_names()}
    assert len(patterns) > 25
    assert not [pattern for pattern in patterns if not any(re.fullmatch(pattern, name) for name in examples)]
    assert {f"code/failed/{failure}" for failure in FAILURES} <= METRICS


def test_every_listed_metric_is_logged_or_spelt_in_the_source():
    logged = {name for folder in STORED for name in fields_in(folder / "metrics.jsonl")}
    docstrings = {node.value for node in source_nodes() if isinstance(node, ast.Expr)}
    texts = [str(node.value) for node in source_nodes() if isinstance(node, ast.Constant) and node not in docstrings]
    texts += [node.arg for node in source_nodes() if isinstance(node, ast.keyword) and node.arg]
    texts += re.findall(r'_metrics\[mode\]\["(.*?)"', inspect.getsource(inspect.getmodule(trl.RewardTrainer)))
    words = set(re.findall(r"[a-z0-9_]+", " ".join(texts)))
    words |= {"raw_importance_sampling_ratio"}  # put together from two strings
    assert not [metric for metric in METRICS - logged if not set(re.findall(r"[a-z0-9_]+", metric)) <= words]


def test_all_that_runs_write_is_listed(run):
    """A new run, and the stored ones, which cover most algorithms."""
    bounded = ("reward=[custom,finished]", "reward.finished.at_least=0.5")
    folders = [run(*bounded, "algo.lag=1", "algo.dynamic_sampling.rounds=1", "eval.every=2"), *STORED]
    metrics = {name for folder in folders for name in fields_in(folder / "metrics.jsonl")}
    assert len(metrics) > 100
    assert not sorted(name for name in metrics if not is_listed_metric(name))

    files = {name.rstrip("/") for name in listed_under("## Files")}
    entries = [entry for entry in vars(RunFolder).values() if isinstance(entry, cached_property)]
    in_layout = {entry.func(RunFolder(ROOT)).relative_to(ROOT).parts[0] for entry in entries}
    written = {re.sub(r"\d+$", "N", path.name) for folder in folders for path in folder.iterdir()}
    assert not (in_layout | written) - files

    samples = {name for folder in folders for name in fields_in(folder / "samples.jsonl")}
    assert not samples - listed_under("### samples.jsonl")
    for name in ("eval.json", "compute.json"):
        assert not json.loads((folders[0] / name).read_text()).keys() - listed_under(f"### {name}")
