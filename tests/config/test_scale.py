"""`scale=full`, and what the plan says of a run's size."""

import json
import re
from types import SimpleNamespace

import pytest
import yaml
from datasets import Dataset

import exp as package
import templates
import tiny
from exp.algos.base import Algorithm
from exp.config.overrides import group_choices
from exp.config.scale import plan_batch
from exp.data.reading import load_encoder
from exp.launch.command import Command
from exp.launch.fitting import complete_config
from exp.launch.hardware import Machine, declared_machine
from exp.launch.rehearsal import check_before_queue, rehearse
from exp.training.estimates.facts import reply_length
from harness import complete, compose, logged_steps, read

CHOICES = group_choices()
# Replies or rows in a step, and the learning rates with LoRA and without.
TABLE = {
    **dict.fromkeys(("grpo", "dapo", "dr_grpo", "gspo", "rloo", "distill"), (512, 1e-5, 1e-6)),
    **{"ppo": (128, 1e-5, 1e-6), "sft": (64, 1e-4, 1e-5), "dpo": (64, 5e-6, 5e-7)},
    **{"reward_model": (64, 5e-5, 5e-6), "ric": (64, 1e-4, 1e-5)},
}


def completed(*overrides):
    config = compose(*overrides)
    return complete_config(config, declared_machine(config.hardware))


def full(*overrides):
    return completed("scale=full", "hardware=8xa100", *overrides)


def plan_of(*overrides):
    return rehearse(completed(*overrides), "none").plan


def line(plan, label):
    return re.search(rf"^{label} +(.*)$", plan, re.MULTILINE)[1]


def write_rows(path, **columns):
    rows = ({"prompt": prompt, **columns} for prompt in tiny.PROMPTS)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"dataset.path={path}"


def check_sizes(algo, hardware, tmp_path, lora=True):
    two = "reward=[helpful,harmless]"
    needed = {"ric": [two], "soup": [two, f"algo.runs=[{tmp_path},{tmp_path.parent}]"]}.get(algo, [])
    needed += [f"algo.teacher={tmp_path}"] if algo == "distill" else []
    config = full(f"algo={algo}", f"hardware={hardware}", *needed, *([] if lora else ["model.lora=null"]))
    assert type(config).model_validate(config.model_dump(mode="json")).model_dump() == config.model_dump()
    if algo not in ("sft", "dpo", "reward_model"):
        assert config.eval.max_new_tokens == 1024
    if algo in TABLE:
        (batch, *rates), trainer = TABLE[algo], config.trainer
        on_a_device = trainer["per_device_train_batch_size"] * trainer["gradient_accumulation_steps"]
        assert (on_a_device * config.hardware.world_size, trainer["learning_rate"]) == (batch, rates[not lora])
        assert (trainer["save_steps"], config.checkpoint.minutes) == (0, 30) and config.eval.every


@pytest.mark.parametrize("algo", CHOICES["algo"])
def test_every_algorithm_has_full_sizes(algo, tmp_path):
    check_sizes(algo, "8xa100", tmp_path, lora=False)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", CHOICES["hardware"])
def test_a_step_has_the_same_size_on_all_hardware(hardware, tmp_path):
    for algo in CHOICES["algo"]:
        check_sizes(algo, hardware, tmp_path)


def test_quick_keeps_its_values():
    config = completed("scale=quick", "hardware=8xa100", "algo=dapo", "reward=[sentiment,overlong]")
    expected = {"max_steps": 15, "max_completion_length": 20, "learning_rate": 5e-4, "save_steps": 10}
    expected |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
    assert expected.items() <= config.trainer.items() and "warmup_steps" not in config.trainer
    assert (config.scale, config.eval.every) == ("quick", None)
    assert config.reward["overlong"].arguments == {"max_completion_len": 20, "soft_punish_cache": 4}


def test_the_users_values_win_even_where_they_are_the_quickstarts():
    own = {"max_steps": 15, "learning_rate": 5e-4, "save_steps": 10, "gradient_accumulation_steps": 2}
    older_names = ["trainer.response_length=20", "trainer.warmup_ratio=0.5"]
    config = full(*(f"trainer.{name}={value}" for name, value in own.items()), *older_names, "eval.every=null")
    assert (own | {"max_completion_length": 20, "warmup_steps": 0.5}).items() <= config.trainer.items()
    assert config.eval.every is None


def test_any_length_replaces_the_scales():
    assert "max_steps" not in full("trainer.num_train_epochs=3").trainer
    assert full("algo=ppo", "trainer.total_episodes=1280").trainer["max_steps"] == 10
    assert "num_train_epochs" not in full("algo=sft", "trainer.max_steps=7").trainer


def test_a_recipes_values_win():
    config = full("experiment=pruning_grpo")
    own = {"learning_rate": 5e-6, "gradient_accumulation_steps": 16, "max_completion_length": 24, "save_steps": 200}
    assert own.items() <= config.trainer.items() and "max_steps" not in config.trainer
    assert (config.eval.every, config.trainer["warmup_steps"]) == (200, 10)
    assert full("algo=reward_model", "algo.head_only=true").trainer["learning_rate"] == 1e-3


def test_what_follows_from_the_sizes_follows_them():
    config = full("algo=dapo", "reward=[rm,overlong]")
    assert plan_batch(config.trainer, 8).per_generation == 2 * 512
    assert config.reward["overlong"].arguments == {"max_completion_len": 1024, "soft_punish_cache": 204}
    shorter = full("algo=gspo", "reward=overlong", "trainer.max_completion_length=100", "trainer.num_generations=6")
    assert shorter.reward["overlong"].arguments == {"max_completion_len": 100, "soft_punish_cache": 20}
    assert plan_batch(shorter.trainer, 8).per_step == 576  # the first multiple of 8 x 8 and of 6 from 512 on
    assert plan_batch(full("algo=dapo", "trainer.generation_batch_size=2048").trainer, 8).per_generation == 2048
    assert full("algo=ppo").trainer["critic_learning_rate"] == pytest.approx(1e-4)


def test_a_sweep_takes_both_scales_and_a_users_file_keeps_its_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine" / "algo").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [grpo, _self_]\ntrainer:\n  save_steps: 7\n  beta: ${by_scale:0.5,0.25}"
    (tmp_path / "mine" / "algo" / "own.yaml").write_text(text)
    seen = []

    def note(config):
        trainer = complete_config(config, Machine(8, bf16=True)).trainer
        seen.append([trainer[name] for name in ("max_steps", "save_steps", "beta")])

    arguments = ["-m", "--config-dir", "mine", "algo=own", "scale=quick,full", "hardware=8xa100", "dry_run=true"]
    assert Command(arguments, note).execute() == 0
    assert seen == [[36, 7, 0.5], [500, 7, 0.25]]


class Unsized(Algorithm):
    def complete(self, config):
        return config

    def run(self, job):
        raise AssertionError("it is refused first")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("scale=large", "should be 'auto', 'quick' or 'full'"),
        ("scale=full trainer.per_device_train_batch_size=0", "trainer.per_device_train_batch_size=0: should be"),
        ("scale=full trainer.num_generations=many", "trainer.num_generations='many': should be"),
        ("scale=full algo=eval algo._target_=test_scale.Unsized", "has no full_sizes"),
    ],
)
def test_mistakes_name_the_setting(cli, overrides, expected):
    result = cli("hardware=cpu", *overrides.split())
    assert (result.status, expected in result.err) == (2, True), result.err


def test_a_full_run_saves_at_its_end_goes_on_and_keeps_its_scale(small, exp, cli, tmp_path):
    settings = [*small, "scale=full", "algo=ppo", "trainer.max_steps=2", "trainer.num_generations=8", "run_dir=run"]
    run = package.train(*settings)
    assert [len(run.samples), run.path.joinpath("checkpoints/checkpoint-2").is_dir()] == [2 * 128, True]
    assert not (run.path / "checkpoints/checkpoint-1").exists()
    assert "from step 2" in exp("resume", "run", "trainer.max_steps=3").out
    for refused in (exp("resume", "run", "scale=quick"), cli("--config-path", "run", "scale=quick")):
        assert (refused.status, "can't resize a saved run" in refused.err) == (2, True), refused.err
    again = cli("--config-path", "run", "hardware.processes=4", "dry_run=true")
    assert "128 a step (4 per device x 8 accumulation x 4 devices)" in again.out, again.err


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dapo", "rloo", "sft", "dpo", "reward_model", "ric"])
def test_each_trainer_takes_steps_at_full_scale(cli, policy, tmp_path, algo):
    rows = [{"prompt": f"{a} {b}", "chosen": a, "rejected": "very bad"} for a in tiny.WORDS for b in tiny.WORDS[:4]]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({**row, "completion": "good"}) + "\n" for row in rows))
    rewards = ["reward=[custom,length]", "reward.custom.function=user_rewards.varied", "eval.samples=1"]
    sampling = [*rewards, "trainer.max_completion_length=4"]
    own = {
        **{name: [*sampling, "trainer.num_generations=16", "trainer.max_steps=2"] for name in ("dapo", "rloo")},
        "ric": [*sampling, "algo.offline_steps=2", "algo.rounds=0", "eval.grid=2"],
    }.get(algo, ["trainer.max_steps=2"])
    data = ["dataset=file", "dataset.path=rows.jsonl", "dataset.eval_size=4"]
    result = cli("scale=full", "hardware=cpu", f"algo={algo}", f"model.path={policy}", *data, *own, "run_dir=run")
    assert result.status == 0, result.err
    assert logged_steps(tmp_path / "run")[-1]["step"] == 2
    assert [path.name for path in tmp_path.glob("run/checkpoints/checkpoint-*")] == ["checkpoint-2"]
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["scale"] == "full"


def test_the_plan_shows_the_sizes(small):
    plan = plan_of(*small, "eval.max_new_tokens=9", "eval.every=2", "trainer.warmup_steps=0.5")
    assert line(plan, "length") == "3 steps, 0.19 epochs"  # of 32 prompts, 2 in each step
    assert line(plan, "replies") == "at most 6 tokens, and 9 in evaluation"
    assert line(plan, "sampler").startswith("exp's fast sampler")
    assert line(plan, "rate") == "learning rate 5e-4, constant after 2 steps of warm-up"
    assert (
        line(plan, "evals") == "8 prompts x 2 samples, at temperature 1, before and after training, and every 2 steps"
    )
    assert line(plan, "saves") == "every 10 steps, every 30 minutes and at the end, keeping the newest 2 and the best"
    assert "warning" not in plan
    assert "transformers' generate" in line(plan_of(*small, "algo.fast=false"), "sampler")


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.num_train_epochs=0.1 trainer.steps_per_generation=3 trainer.num_iterations=2",
        "algo=ppo trainer.num_train_epochs=1.2 trainer.num_generations=1 trainer.gradient_accumulation_steps=3",
    ],
)
def test_the_plan_counts_the_steps_that_are_taken(cli, small, tmp_path, overrides):
    result = cli(*small, "trainer.max_steps=-1", *overrides.split(), "run_dir=run")
    assert line(result.out, "length").startswith(f"{read(tmp_path / 'run/run.json')['steps']} steps"), result.err


def test_an_offline_plan_has_the_steps_and_the_disk_of_the_run(cli, policy, tmp_path):
    data = ["dataset=file", write_rows(tmp_path / "rows.jsonl", completion="good day"), "dataset.eval_size=5"]
    settings = ["algo=sft", "hardware=cpu", f"model.path={policy}", "model.lora=null", *data]
    settings += ["trainer.gradient_accumulation_steps=2"]
    assert line(cli(*settings, "run_dir=run").out, "length").startswith("3 steps, 1 epoch;")  # 35 rows, 16 a step
    assert read(tmp_path / "run/run.json")["steps"] == 3
    saved = [tmp_path / "run/checkpoints/checkpoint-3" / name for name in ("model.safetensors", "optimizer.pt")]
    estimate = rehearse(completed(*settings), "none").needs.checkpoint
    assert estimate == pytest.approx(sum(file.stat().st_size for file in saved), rel=0.15)  # the rest is headers
    assert "a checkpoint" in line(cli(*settings, "dry_run=true").out, "disk")


def test_a_limit_below_the_demonstrations_is_warned_of_at_submission_too(small, tmp_path, capfd):
    data = write_rows(tmp_path / "rows.jsonl", response=" ".join(["good"] * 21))
    warning = line(plan_of(*small, data), "warning")
    assert "median of 21 tokens" in warning and "trainer.max_completion_length=6 would cut" in warning
    assert "warning" not in plan_of(*small, data, "trainer.max_completion_length=32")
    check_before_queue(completed(*small, data, "launcher=slurm"))
    assert warning in capfd.readouterr().out


def test_many_epochs_are_warned_of(small):
    plan = plan_of(*small, "scale=full", "trainer.max_steps=100", "trainer.num_generations=32")
    assert "100 steps go through the 32 training prompts 50 times" in plan  # 16 in each step


def tokens_for(template="qwen2_5", overrides=(), parameters=1e8, **row):
    """The limit on replies for a task of one row."""
    config, tokenizer = compose("reward=sentiment", *overrides), templates.tokenizer(template)
    task = SimpleNamespace(
        job=SimpleNamespace(config=config),
        settings=SimpleNamespace(dataset=config.dataset),
        policy=SimpleNamespace(tokenizer=tokenizer),
        encoder=load_encoder(tokenizer, config.dataset, config.trainer.get("chat_template_kwargs")),
        splits=SimpleNamespace(train=Dataset.from_list([{"prompt": "What is 2 + 2?", **row}])),
    )
    return reply_length(task, parameters).enough


def test_the_limit_on_replies_follows_the_data_and_the_model():
    assert (tokens_for(), tokens_for(parameters=4e9)) == (256, 1024)
    assert tokens_for(prompt="Add 2 and 2 step by step.") == tokens_for(answer="4") == 512
    assert tokens_for(overrides=["dataset.system_prompt='Use <think> tags'"]) == 512
    assert tokens_for("qwen3") == 4096
    assert tokens_for("qwen3", ["trainer.chat_template_kwargs.enable_thinking=false"]) == 256
    assert tokens_for(response="a " * 2500) >= 2500


def test_a_setting_can_still_refer_to_eval_every():
    assert complete("hardware=cpu", "eval.every=7", "trainer.save_steps=${eval.every}").trainer["save_steps"] == 7


@pytest.mark.parametrize(("scale", "cap"), [("quick", 256), ("full", 1024)])
def test_a_users_value_can_follow_the_scale(scale, cap):
    config = complete("hardware=cpu", "trainer.max_completion_length=${by_scale:256,1024}", f"scale={scale}")
    assert config.trainer["max_completion_length"] == cap
