"""Runs in processes of their own: torchrun, DeepSpeed, signals and sweeps."""

import json
import shutil
import signal
import time

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

import tiny
from harness import TORCHRUN, assert_same_weights, execute, final_weights, finish, read, start

ENDLESS = ["reward.custom.function=user_rewards.reports_pid", "trainer.max_steps=100000"]


def wait_for_ranks(folder, process, count):
    files = [folder / f"rank{rank}.pid" for rank in range(count)]
    while not all(file.exists() and file.read_text() for file in files):
        assert process.poll() is None, process.communicate()
        time.sleep(0.1)
    return [psutil.Process(int(file.read_text())) for file in files]


def test_zero3_trains_all_weights_saves_them_whole_and_resumes(small, tmp_path):
    classifier = tiny.save(tmp_path / "classifier", tiny.classifier())
    settings = [*small[:6], *small[7:], "reward=rm", f"reward.rm.path={classifier}", "model.lora=null", "run_dir=run"]
    settings += ["hardware.processes=2", "hardware/deepspeed=zero3", "trainer.learning_rate=0.001"]
    result = execute(*settings, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("ZeRO-3") == 1
    folder = tmp_path / "run"
    assert len(list(folder.glob("checkpoints/checkpoint-3/*/zero_pp_rank_*_model_states.pt"))) == 2
    assert len(read(folder / "samples.jsonl")) == 3 * 16
    assert len(read(folder / "evals" / "after.jsonl")) == 8 * 2
    saved, initial = AutoModelForCausalLM.from_pretrained(folder / "final_model"), tiny.causal_lm()
    assert 0 < (saved.lm_head.weight - initial.lm_head.weight).abs().max() < 0.01
    assert "from step 3" in execute(*settings, "trainer.max_steps=4", cwd=tmp_path).stdout
    assert [row["step"] for row in read(folder / "metrics.jsonl")] == [1, 2, 3, 4]


def test_ppo_under_zero3_resumes_exactly_and_saves_the_policy_alone(small, tmp_path):
    settings = [*small, "algo=ppo", "algo.critic=policy", "hardware.processes=2", "hardware/deepspeed=zero3"]
    settings += ["trainer.save_steps=2", "trainer.learning_rate=0.003", "trainer.adap_kl_ctrl=true"]
    result = execute(*settings, "run_dir=whole", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    whole, cut = tmp_path / "whole", shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints" / "checkpoint-3")
    (cut / "run.json").write_text(json.dumps({**read(cut / "run.json"), "status": "interrupted"}))
    assert "from step 2" in execute(*settings, "run_dir=cut", cwd=tmp_path).stdout
    assert_same_weights(cut, whole)
    assert read(cut / "metrics.jsonl")[-1]["value_loss"] == read(whole / "metrics.jsonl")[-1]["value_loss"]
    adapted = AutoPeftModelForCausalLM.from_pretrained(cut / "final_model")
    assert get_peft_model_state_dict(adapted).keys() == final_weights(cut).keys()


def test_the_users_own_torchrun_gives_one_run(small, tmp_path):
    result = execute(*small, "hardware/deepspeed=zero2", launcher=TORCHRUN, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "outputs").iterdir()
    record = read(folder / "run.json")
    assert (record["status"], record["hardware"]["processes"]) == ("finished", 2)
    assert result.stdout.count("held-out prompts") == result.stdout.count("parameters trainable") == 1


def test_a_reward_that_raises_on_one_rank_is_the_error_shown(small, tmp_path):
    failing = ["hardware.processes=2", "reward.custom.function=user_rewards.raises_on_rank_1", "run_dir=run"]
    result = execute(*small, *failing, cwd=tmp_path)
    assert result.returncode == 1
    assert "reward.custom raised ValueError: the judge is offline" in result.stderr
    assert "gloo" not in result.stderr.lower()
    assert read(tmp_path / "run" / "run.json")["status"] == "failed"


@pytest.mark.parametrize(
    ("victim", "sent", "exit_status", "status"),
    [
        ("parent", signal.SIGINT, 75, "interrupted"),
        ("rank", signal.SIGKILL, 1, "failed"),
        ("parent", signal.SIGKILL, -9, "interrupted"),
    ],
    ids=["ctrl-c", "dead-rank", "dead-parent"],
)
def test_no_rank_outlives_the_run_and_the_status_is_true(small, cli, tmp_path, victim, sent, exit_status, status):
    settings = [*small, *ENDLESS, f"reward.custom.kwargs.folder={tmp_path}", "hardware.processes=2", "run_dir=run"]
    process = start(*settings, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        ranks = wait_for_ranks(tmp_path, process, 2)
        assert read(tmp_path / "run" / "run.json")["status"] == "running"
        assert "in use" in cli(*settings).err
    except BaseException:
        process.terminate()
        raise
    (process if victim == "parent" else ranks[1]).send_signal(sent)
    result = finish(process)
    assert result.returncode == exit_status, result.stderr
    _, alive = psutil.wait_procs(ranks, timeout=5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)
    assert read(tmp_path / "run" / "run.json")["status"] == status
    assert ("Rank 1 was killed by SIGKILL" in result.stderr) == (victim == "rank")


def test_a_sweep_goes_on_past_a_failed_job_and_hands_rewards_to_hydra(small, tmp_path):
    (tmp_path / "listener.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Listener(Callback):\n"
        "    def on_job_end(self, config, job_return, **kwargs):\n"
        "        print('returned', job_return.return_value)\n"
    )
    settings = [setting for setting in small if "num_generations" not in setting]
    listen = "+hydra.callbacks.listener._target_=listener.Listener"
    result = execute(*settings, "-m", "trainer.num_generations=3,4", listen, cwd=tmp_path)
    assert result.returncode == 2
    (sweep,) = (tmp_path / "outputs").iterdir()
    assert [read(sweep / job / "run.json")["status"] for job in "01"] == ["failed", "finished"]
    mean = read(sweep / "1" / "eval.json")["after"]["reward"]["mean"]
    returned = [float(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("returned")]
    torch.testing.assert_close(returned, [float("nan"), mean], equal_nan=True)
    table = [line.split() for line in result.stdout.split("Sweep")[1].splitlines()]
    assert ["0", "trainer.num_generations=3", "failed", "-", "-"] in table
    assert any(row[:3] == ["1", "trainer.num_generations=4", "finished"] and f"{mean:.3f}" in row for row in table)
