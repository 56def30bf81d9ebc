"""The manual's examples run, its commands compose, and its links lead somewhere.

A Python or YAML block that begins with a comment such as `# my_module.py` is a file of the reader's, and a command on
the same page must use it. That command is run on a tiny model, and has to call every function in the file. Any other
Python block is run as a script.
"""

import ast
import json
import os
import re
import runpy
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import exp as api
import tiny
from exp.cli.arguments import parse_arguments
from exp.launch.command import Command
from exp.launch.fitting import complete_config
from exp.launch.hardware import Machine, declared_machine
from exp.launch.options import help_text
from exp.runs.folder import RunFolder
from harness import ROOT, complete, logged_steps, read

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"(?:# @package .*\n)?# ([\w/]+\.(?:py|yaml))\n", self.text)
        return named and Path(named[1])

    @property
    def name(self):
        return f"{self.page}: {self.file or self.text.splitlines()[0]}"


BLOCKS = [
    Block(page.name, language, re.sub(f"(?m)^{indent}", "", text))
    for page in PAGES
    for indent, language, text in FENCED.findall(page.read_text())
]
EXAMPLES = [block for block in BLOCKS if block.language in ("python", "py", "yaml", "yml")]
FILES = [block for block in EXAMPLES if block.file]
SCRIPTS = [block for block in EXAMPLES if block.language == "python" and not block.file]


def lines_of(page=None):
    texts = (block.text for block in BLOCKS if block.language == "bash" and page in (None, block.page))
    return [line.split(" #")[0].strip() for text in texts for line in text.replace("\\\n", "").splitlines()]


LINES = [*lines_of(), *(line.strip().split("   ")[0] for line in help_text({}).splitlines())]
COMMANDS = sorted({line for line in LINES if re.match(r"exp |\S.* -m exp\.run( [^[]|$)", line)})
PROGRAMS = [block.file for block in FILES if f"python {block.file}" in lines_of(block.page)]  # they write data


def arguments_of(command):
    words = shlex.split(command)
    return words[2:] if words[0] == "exp" else words[words.index("exp.run") + 1 :]


def is_named(file, text):
    if file.suffix == ".py":
        return re.search(rf"\b{file.stem}\.\w", text)
    return "--config-dir" in text and re.search(rf"\b{file.parent.name}=(\S*[\[,])?{file.stem}\b", text)


def files_used(command, page):
    """Those of this page that the command names, itself or through a config file."""
    own = [block for block in FILES if block.page == page]
    configs = [block.text for block in own if block.language == "yaml" and is_named(block.file, command)]
    return [block for block in own if is_named(block.file, " ".join([command, *configs]))]


def is_one_training_run(command):
    return command.startswith("python -m exp.run ") and not (
        {"-m", "dry_run=true", "launcher=slurm", "algo=pairs", "algo=eval"} & set(arguments_of(command))
    )


def runs_of(page):
    return [line for line in lines_of(page) if is_one_training_run(line) and files_used(line, page)]


def starts_processes(command):
    return "env.command" in command


def traced(block):
    """The block's text, in which each function leaves a file in $CALLED when it is called, and those files' names."""
    if block.language != "python":
        return block.text, []
    tree, names = ast.parse(block.text), []
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]:
        names.append(f"{block.file.stem}.{node.name}, line {node.lineno}")
        mark = f"__import__('pathlib').Path(__import__('os').environ['CALLED'], {names[-1]!r}).touch()"
        node.body.insert(ast.get_docstring(node) is not None, ast.parse(mark).body[0])
    return ast.unparse(tree) + "\n", names


@pytest.fixture
def reader(command_line, tmp_path, monkeypatch):
    """The reader's working directory, with the files that the pages show."""
    for block in FILES:
        block.file.parent.mkdir(parents=True, exist_ok=True)
        with block.file.open("a") as file:
            file.write(traced(block)[0])
    (tmp_path / "called").mkdir()
    monkeypatch.setenv("CALLED", str(tmp_path / "called"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    modules = {block.file.stem for block in FILES if block.language == "python"}
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    for program in PROGRAMS:
        runpy.run_path(str(program), run_name="__main__")
    yield tmp_path
    for name in modules:
        sys.modules.pop(name, None)


def composed(arguments):
    """The config of each job, as on a machine with eight GPUs, or on the nodes that it asks for."""
    configs = []

    def check(config):
        machine = declared_machine(config.hardware) if config.hardware.nodes > 1 else Machine(8, bf16=True)
        configs.append(complete_config(config, machine))

    assert Command([*arguments, "dry_run=true"], check).execute() == 0
    return configs


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """A tiny model that picks its words at random. One of them is a whole call of the manual's tool."""
    call = '<tool_call>{"name":"multiply","arguments":{"a":3,"b":4}}</tool_call>'
    tokenizer, words = tiny.byte_tokenizer(), [call, " phone", " cat", " 12", "!"]
    tokenizer.add_tokens(words)
    model = tiny.causal_lm(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=4096)
    with torch.no_grad():  # a constant feature, by which it writes no other token
        model.get_input_embeddings().weight[:, 0] = 10
        model.lm_head.weight[:, 0] = -10
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*words, tokenizer.eos_token]), 0] = 0
    return tiny.save(tmp_path_factory.mktemp("babbler"), model, tokenizer)


def without_downloads(arguments, model):
    """A command that names no task is the demonstration, whose rewards are models too."""
    has_task = any(re.match("reward|dataset|experiment", argument) for argument in arguments)
    return [*arguments, f"model.path={model}", *([] if has_task else ["reward=length"])]


@pytest.fixture
def shrunk(babbler, flat_rewards_allowed, tmp_path_factory, monkeypatch):
    """Gives a run's arguments for two small steps of the tiny model, with made-up rows in place of GSM8K's."""
    gsm8k = tmp_path_factory.mktemp("gsm8k")
    for split, numbers in {"train": range(20), "test": range(20, 24)}.items():
        rows = ({"question": f"What is {n} + 1?", "answer": f"Count on. #### {n + 1}"} for n in numbers)
        (gsm8k / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr("exp.data.named.gsm8k.download", lambda *_: gsm8k)

    def shrink(arguments):
        arguments = [*without_downloads(arguments, babbler), "hardware=cpu"]
        (config,) = composed(arguments)
        parts = [f"dataset.sources.{name}" for name in config.dataset.arguments.get("sources", ())] or ["dataset"]
        sizes = {"max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        sizes |= {"num_generations": 4, "max_completion_length": 4} if "num_generations" in config.trainer else {}
        held_out = [f"{part}.eval_size=2" for part in parts]
        return [*arguments, *held_out, "eval.samples=1", *(f"trainer.{key}={n}" for key, n in sizes.items())]

    return shrink


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: block.name)
def test_every_example_is_run(block):
    used = [file for command in runs_of(block.page) for file in files_used(command, block.page)]
    assert block in SCRIPTS or block in used or block.file in PROGRAMS, "Name its file, and use it in a command."


@pytest.mark.parametrize(
    ("page", "commands"),
    [
        pytest.param(page.name, commands, id=page.name + "-slow" * slow, marks=[pytest.mark.slow] * slow)
        for page in PAGES
        for slow in (False, True)
        if (commands := [command for command in runs_of(page.name) if starts_processes(command) == slow])
    ],
)
def test_a_pages_files_train(page, commands, reader, shrunk, cli, exp):
    for line in lines_of(page):
        if line in commands:
            earlier = set(reader.rglob("metrics.jsonl"))
            result = cli(*shrunk(arguments_of(line)))
            assert result.status == 0, f"{line}\n{result.err}"
            (run,) = (file.parent for file in set(reader.rglob("metrics.jsonl")) - earlier)
            assert [row["step"] for row in logged_steps(run)] == [1, 2], line
            if (run / "samples.jsonl").exists():
                assert not [row["failure"] for row in read(run / "samples.jsonl") if row.get("failure")], line
        elif (folder := re.match(r"exp (?:samples|generate|report|ls) (\S+)", line)) and Path(folder[1]).exists():
            result = exp(*shlex.split(line)[1:])
            assert result.status == 0, f"{line}\n{result.err}"
    functions = {name for command in commands for block in files_used(command, page) for name in traced(block)[1]}
    assert not functions - {file.name for file in (reader / "called").iterdir()}, "These were never called."


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda block: block.name)
def test_a_script_runs(script, reader, shrunk, monkeypatch):
    train = api.train
    monkeypatch.setitem(vars(api), "train", lambda *overrides, **options: train(*shrunk(overrides), **options))
    Path("script.py").write_text(script.text)
    runpy.run_path("script.py", run_name="__main__")


@pytest.fixture(scope="module")
def saved_config():
    return complete()


@pytest.fixture
def named_files(reader, saved_config, monkeypatch):
    """Empty stand-ins for what the commands only name."""
    for path in re.findall(r"outputs/[\w/]+|[\w.-]+\.(?:jsonl?|csv)(?:\.gz)?\b", " ".join(COMMANDS)):
        Path(path).mkdir(parents=True, exist_ok=True) if "/" in path else Path(path).touch()
    RunFolder(reader / "outputs" / "RUN").write_config(saved_config)
    Path("my_module.py").write_text("def fn(completions): ...\n")  # of --help
    monkeypatch.setenv("JUDGE_KEY", "k")
    monkeypatch.setattr("exp.config.trainer._PACKAGES", {})  # the reader has installed them
    monkeypatch.setattr("exp.runs.trackers.sender.find_spec", bool)
    yield
    sys.modules.pop("my_module", None)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_documented_command_composes(command, named_files, babbler):
    words = shlex.split(command)
    if words[0] == "exp" and words[1] not in ("fetch", "run"):
        assert parse_arguments(words[1 : words.index(">") if ">" in words else None])[0] == words[1]
    elif "search=halving" in words:  # which reads the model and the data, to plan its rounds
        assert composed(without_downloads(arguments_of(command), babbler))
    else:
        assert composed(arguments_of(command)) or {"--help", "--cfg"} & set(words)


def leads_somewhere(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text()), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"""(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)[)"]""", FENCED.sub("", page.read_text()))
    assert not [(path, a) for path, a in links if not leads_somewhere(page.parent / path if path else page, a)]


@pytest.mark.parametrize("folder", ["src", "conf", "benchmarks", "launch"])
def test_the_pages_that_code_mentions_exist(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.is_file() and file.suffix != ".pyc"]
    mentions = [(f, *m) for f in files for m in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", f.read_text())]
    assert not [(str(file), path) for file, path, anchor in mentions if not leads_somewhere(ROOT / path, anchor)]
