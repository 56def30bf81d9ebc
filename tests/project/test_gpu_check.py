"""The GPU check, rehearsed with tiny models on the CPU, and what it does when a part goes wrong."""

import logging
import os
import subprocess
import sys
from importlib import metadata

import pytest

from benchmarks.gpu_check import memory, parity, resume
from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.parts import matching, perform
from benchmarks.gpu_check.process import ROOT
from benchmarks.gpu_check.runs import record_paths
from exp.config.schema import HardwareConfig
from exp.rollout import flex, packing, sampler
from exp.rollout.pace import Pace
from exp.runs.record import provenance
from harness import PYTHONPATH, read


@pytest.fixture
def rehearse(cli, exp, tmp_path, monkeypatch):
    """In this process, which has imported the libraries already."""
    monkeypatch.setattr(memory, "command", lambda _, arguments: cli(*arguments).out)
    monkeypatch.setattr(resume, "command", lambda _, arguments, folder: exp(*arguments).out)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), PYTHONPATH]))

    def call(part):
        check = Check(part, str(tmp_path), "cpu", tiny=True)
        perform(check)
        return check.findings

    return call


@pytest.mark.slow
@pytest.mark.parametrize("part", ["host", "parity", "learn-grpo", "resume-grpo", "memory-4b"])
def test_a_part_passes_its_rehearsal(rehearse, part):
    findings = rehearse(part)
    assert findings["summary"] and "problems" not in findings, findings
    assert part == "host" or (findings["fast_sampler"], findings["fast_update"]) == (True, True)


@pytest.mark.slow
def test_both_trainers_are_timed_on_the_same_tokens_beside_the_targets(rehearse):
    findings = rehearse("speed-0.5b-256")
    assert findings["exp"]["reply_tokens"] == findings["trl"]["reply_tokens"] > 0
    assert {name: figure["target"] for name, figure in findings["targets"].items()} == {
        "sampled_tokens_per_second": 10_000,
        "speedup": 3,
    }


@pytest.mark.slow
def test_parity_fails_on_an_update_that_is_a_tenth_too_large(rehearse, monkeypatch):
    train = parity.train
    monkeypatch.setattr(parity, "train", lambda check, given: train(check, [*given, "trainer.learning_rate=0.11"]))
    findings = rehearse("parity")
    assert findings["error"] == pytest.approx(0.1, abs=0.01)
    assert "The update may be" in findings["problems"][0]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.top_entropy_quantile=0.5", (True, False)),
        ("trainer.generation_kwargs.typical_p=0.5", (False, True)),
        ("model.model_class=tiny.MasklessLlama", (False, False)),
    ],
)
def test_a_run_that_leaves_the_fast_path_fails_its_part(cli, small, tmp_path, override, expected):
    check = Check("part", str(tmp_path), "cuda", tiny=True)
    record_paths(check, cli(*small, "trainer.max_steps=1", override).out)
    assert (check.findings["fast_sampler"], check.findings["fast_update"]) == expected
    assert (check.findings["cuda_graphs"], check.findings["flex_attention"]) == expected
    assert len(check.findings["problems"]) == 1


def test_a_run_that_does_without_graphs_and_flex_attention_says_why(cli, small, tmp_path, monkeypatch, request):
    def unavailable(*_):
        raise NotImplementedError("no driver")

    monkeypatch.setattr(sampler, "paces_on", lambda _: [Pace(8, unavailable), Pace(8)])
    monkeypatch.setattr(packing, "TiledLayout", flex.FlexLayout)
    monkeypatch.setattr(flex, "kernel", unavailable)
    monkeypatch.setattr(logging.getLogger("exp"), "propagate", False)  # to the rank's log, and not to pytest's
    flex._kernel_is_right.cache_clear()
    request.addfinalizer(flex._kernel_is_right.cache_clear)
    check = Check("part", str(tmp_path), "cuda", tiny=True)
    record_paths(check, cli(*small, "trainer.max_steps=1", f"run_dir={check.folder / 'run'}").out)
    assert (check.findings["cuda_graphs"], check.findings["flex_attention"]) == (False, False)
    assert check.findings["problems"] == [
        "CUDA graphs are not used, so sampling is slower: no driver",
        "Flex attention is not used, so the update is slower: no driver",
    ]


def test_the_check_goes_on_past_parts_that_fail_crash_or_hang(tmp_path, monkeypatch):
    """Each part imports torch, and meets this one."""
    (tmp_path / "torch.py").write_text(
        "import os, sys, time\n"
        "if 'learn-grpo' in sys.argv[1]: os._exit(3)\n"
        "if 'learn-ppo' in sys.argv[1]: time.sleep(60)\n"
        "raise ImportError('libcudart is missing')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert main(["learn", "--rehearse", "--seconds=2", f"--out={tmp_path / 'found.json'}"]) == 1
    crashed, hung, failed = read(tmp_path / "found.json")["parts"].values()
    assert (crashed["status"], crashed["problems"]) == ("failed", ["Its process ended with status 3."])
    assert hung["status"] == "timed out" and any('torch.py", line 3' in line for line in hung["log"])
    assert (failed["status"], failed["problems"]) == ("failed", ["ImportError: libcudart is missing"])


@pytest.fixture
def endless_part(tmp_path, monkeypatch):
    """Each part imports torch, and meets this one. It measures a little, and then does what the test says."""

    def doing(code):
        (tmp_path / "torch.py").write_text(
            "import json, os, sys, time\n"
            "from benchmarks.gpu_check.check import Check\n"
            "check = Check(**json.loads(sys.argv[1]))\n"
            "check.record(step=1.5)\n"
            "(check.folder / 'run').mkdir()\n"
            "(check.folder / 'run' / 'metrics.jsonl').write_text('first step')\n"
            f"{code}\n"
            "time.sleep(60)\n"
        )

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return doing


@pytest.mark.parametrize(
    ("option", "code", "status"),
    [("--total-seconds=2", "", "timed out"), ("--seconds=50", "os.kill(os.getppid(), 15)", "stopped")],
)
def test_a_check_that_is_cut_short_keeps_the_running_parts_figures_and_log(
    endless_part, tmp_path, option, code, status
):
    endless_part(code)
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "learn",
        "--rehearse",
        option,
        f"--out={tmp_path / 'f.json'}",
    ]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 1
    first, *others = read(tmp_path / "f.json")["parts"].values()
    assert (first["status"], first["step"], first["files"]) == (status, 1.5, {"run/metrics.jsonl": ["first step"]})
    assert any('torch.py", line' in line for line in first["log"])
    assert others == [{"status": "not run"}] * 2


def test_without_a_gpu_it_only_says_so(tmp_path, monkeypatch, capfd):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"libcudart is missing.\n.*add --rehearse"):
        main([f"--out={tmp_path / 'out' / 'found.json'}"])
    assert capfd.readouterr() == ("", "")


def test_parts_are_chosen_by_their_first_words():
    assert matching("speed-4b") == ["speed-4b-256", "speed-4b-2048"]
    assert (matching("parity"), matching("par")) == (["parity"], [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("sped", "there is no part sped"), ("--wheels=.", "holds no wheels"), ("--out=.", "is a folder")],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main([arguments])
    assert message in capsys.readouterr().err


def test_a_source_tree_that_is_not_installed_has_no_version(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(name.replace("exp-rl", "not-installed")))
    packages = provenance(HardwareConfig(), [])["packages"]
    assert (packages["exp-rl"], packages["trl"]) == (None, version("trl"))
