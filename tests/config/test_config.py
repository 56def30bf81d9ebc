import dataclasses
import re
import subprocess
import sys

import hydra
import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl import GRPOConfig

from exp.config.choices import Groups, plain
from exp.config.overrides import group_choices
from exp.config.scale import plan_batch
from exp.config.shipped import CONF_DIR
from exp.config.trainer import OWNED, RENAMED, checked_trainer
from exp.errors import UserError
from exp.launch.fitting import complete_config
from exp.launch.hardware import Machine, resolve_hardware
from harness import complete, compose

EVERY_CHOICE = [f"{group}={name}" for group, names in group_choices().items() for name in names]


@pytest.mark.parametrize("choice", EVERY_CHOICE)
def test_every_shipped_config_composes_and_validates(choice, prompts, policy, tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    required = {
        "dataset=file": [f"dataset.path={prompts}"],
        "dataset=mix": ["dataset.sources.first.dataset=gsm8k"],
        "reward=custom": ["reward.custom.function=user_rewards.varied"],
        "env=custom": ["env._target_=exp.environments.guess.GuessTheNumber"],
        "env=tools": ["env.functions=[user_rewards.varied]"],
        "env=openenv": ["env.url=http://127.0.0.1:1"],
        "reward=http": ["reward.http.url=http://127.0.0.1:1"],
        "experiment=hh_ppo": [f"reward.rm.path={policy}"],
        "reward=judge": ["reward.judge.rubric=Kind", "reward.judge.url=http://127.0.0.1:1"],
        "reward=none": ["algo=distill", f"algo.teacher={policy}"],
        "algo=distill": [f"algo.teacher={policy}"],
        "experiment=gym_distill_small": [f"algo.teacher={policy}"],
        "experiment=calculator_sft": [f"dataset.path={prompts}"],
        "algo=ric": ["reward=[helpful,harmless]"],
        "algo=soup": ["reward=[helpful,harmless]", f"algo.runs=[{policy},{tmp_path}]"],
        "launcher=slurm": ["hardware=8xa100"],
        "hardware/deepspeed=file": [f"hardware.deepspeed.path={tmp_path / 'ds.json'}"],
        "experiment=rm_grpo": [f"model.path={policy}", f"reward.rm.path={policy}", f"dataset.path={prompts}"],
    }
    if choice.startswith("tracker="):
        monkeypatch.setattr("exp.runs.trackers.sender.find_spec", bool)  # only the slow tests need them installed
    overrides = [choice, *required.get(choice, [])]
    composed = compose(*overrides)
    hardware = composed.hardware
    cluster = Machine(8, bf16=True, started_as=(hardware.nodes, 8) if hardware.nodes > 1 else None)
    config = complete_config(composed, cluster)
    assert config.hardware.device != "auto"
    saved = config.model_dump(mode="json")
    assert type(config).model_validate(saved).model_dump() == config.model_dump()


@pytest.mark.parametrize("group", ["model", "dataset", "reward", "env"])
def test_a_shipped_file_is_read_as_hydra_composes_it(group):
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        for choice in group_choices()[group]:
            assert {group: Groups([]).read(group, choice)} == plain(hydra.compose(f"{group}/{choice}")), choice


def test_8xa100_leaves_the_stage_open_and_can_be_changed():
    assert compose("hardware=8xa100").hardware.deepspeed.stage == "auto"
    assert compose("hardware=8xa100", "hardware/deepspeed=zero1").hardware.deepspeed.stage == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trainer.lerning_rate=1e-5", "Did you mean trainer.learning_rate?"),
        ("trainer.lr=1e-5", "Did you mean trainer.learning_rate?"),
        ("lr=1e-5", "Did you mean trainer.learning_rate?"),
        ("learning_rate=1e-5", "Did you mean trainer.learning_rate?"),
        ("algo.group_size=4", "Did you mean trainer.num_generations?"),
        ("+group_size=4", "Did you mean trainer.num_generations?"),
        ("sede=1", "Did you mean seed?"),
        ("modle=distilgpt2", "Did you mean model?"),
        ("model.lora.alhpa=8", "Did you mean model.lora.alpha?"),
        ("model.lora.rank=8", "Did you mean model.lora.r?"),
        ("reward.rm.lable=1", "Did you mean reward.rm.label?"),
        ("reward.rm.wieght=1", "Did you mean reward.rm.weight?"),
        ("dataset.eval_sise=4", "Did you mean dataset.eval_size?"),
        ("launcher.partition=gpu", "Add launcher=slurm"),
        ("launcher.time=soon", "should be minutes"),
        ("algo=gpro", "Did you mean algo=grpo?"),
        ("hardware=4090", "Did you mean hardware=1x4090?"),
        ("hardware/deepspeed=zero4", "Choices: auto, file, none, zero1"),
        ("model=Qwen/Qwen3-8B", "Did you mean model.path=Qwen/Qwen3-8B?"),
        ("hardware.deepspeed=zero3", "hardware/deepspeed=zero3"),
        ("reward=[rm,rm]", "lists rm twice"),
        ("reward.custom.weight=2", "reward.custom is not one of this run's rewards"),
        ("reward=sentiment reward.sentiment.weight=0", "nothing to learn"),
        ("trainer.beta=abc", "trainer.beta='abc': should be a valid number"),
        ("trainer.loss_type=ppo", "'dr_grpo'"),
        ("trainer.lr_scheduler_type=cosin", "'cosine'"),
        ("trainer.seed=1", "Use seed instead"),
        ("trainer.bf16=true", "Use model.dtype instead"),
        ("trainer.warmup_ratio=0.1 trainer.warmup_steps=5", "Set only one"),
        (
            "trainer.num_generations=8 trainer.per_device_train_batch_size=5",
            "trainer.per_device_train_batch_size=4 or 8",
        ),
        ("model.dtype=float16", "needs a GPU"),
        ("model.path=./absent", "no such folder"),
        ("model.quantization=4bit model.lora=null", "needs LoRA"),
        ("eval=16", "eval.NAME=VALUE"),
        ("dataset=file", "dataset.path needs a value"),
        ("dataset=file dataset.path=absent.json", "absent.json does not exist"),
        ("reward=custom reward.custom.function=user_rewards.varid", "Did you mean varied?"),
        ("reward=custom reward.custom.function=nowhere.fn", "no module nowhere"),
        ("dataset.path=prompts.jsonl", "add dataset=file"),
        ("model.lora=false", "model.lora=null"),
        ("reward.weight=2", "reward.NAME.weight"),
        ("model.attention=sdap", "Did you mean sdpa?"),
        ("trainer.generation_kwargs.stop_string=x", "Did you mean stop_strings?"),
        ("trainer.generation_kwargs.num_return_sequences=2", "Use trainer.num_generations"),
        ("algo=eval trainer.max_completion_lenght=3", "Did you mean trainer.max_completion_length?"),
        ("seed=1,2", "Add -m"),
        ("grpo", "Write KEY=VALUE"),
        ("name=a(b", "quote it twice"),
        ("name=${nothing}", "name"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_nothing_behind(cli, tmp_path, arguments, expected):
    result = cli("hardware=cpu", *arguments.split())
    assert result.status == 2
    assert result.err.startswith("Error: ")
    assert expected in result.err
    assert len(result.err.splitlines()) <= 5
    assert list(tmp_path.iterdir()) == []


def test_older_trl_names_still_work():
    trainer = complete("trainer.warmup_ratio=0.1", "trainer.max_steps=50").trainer
    assert GRPOConfig(**trainer, use_cpu=True).get_warmup_steps(50) == 5
    assert {new for new, _ in RENAMED.values()} <= {field.name for field in dataclasses.fields(GRPOConfig)}


def test_every_field_of_trl_is_reachable_or_has_an_owner():
    fields = [f for f in dataclasses.fields(GRPOConfig) if f.name not in {*OWNED, *RENAMED}]
    defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    assert len(defaults) > 140
    assert checked_trainer(defaults, GRPOConfig) == defaults


def test_defaults_follow_the_other_settings():
    assert complete("reward=sentiment").trainer["learning_rate"] == 5e-4
    assert complete("model.lora=null").trainer["learning_rate"] == 1e-6
    assert "max_steps" not in complete("trainer.num_train_epochs=2").trainer
    assert complete("trainer.max_completion_length=77").eval.max_new_tokens == 77


@given(st.integers(1, 12), st.integers(1, 6), st.integers(2, 12), st.integers(1, 8))
def test_a_batch_is_refused_only_if_indivisible_and_every_suggestion_works(size, accumulation, group, processes):
    trainer = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "num_generations": group,
    }
    if size * accumulation * processes % group == 0:
        assert plan_batch(trainer, processes).prompts * group == size * accumulation * processes
        return
    with pytest.raises(UserError) as refusal:
        plan_batch(trainer, processes)
    suggestions = re.findall(r"^  trainer\.(\w+)=(.*)$", str(refusal.value), re.MULTILINE)
    assert suggestions
    for name, values in suggestions:
        for value in values.split(" or "):
            plan_batch({**trainer, name: int(value)}, processes)


def test_missing_gpus_are_named_with_ways_forward():
    with pytest.raises(UserError, match=r"(?s)8 x a100.*sees 2 GPUs.*hardware=auto.*hardware.processes=2"):
        complete("hardware=8xa100", machine=Machine(2, bf16=True))


def test_auto_takes_what_the_machine_has():
    def resolved(machine):
        hardware = resolve_hardware(compose().hardware, machine)
        return hardware.device, hardware.nodes, hardware.processes, hardware.bf16

    assert resolved(Machine(0, False)) == ("cpu", 1, 1, False)
    assert resolved(Machine(4, True)) == ("cuda", 1, 4, True)
    assert resolved(Machine(4, False, started_as=(3, 2))) == ("cuda", 3, 2, False)


def test_torchrun_must_agree_with_the_hardware():
    with pytest.raises(UserError, match="torchrun started 1 x 4"):
        complete("hardware=8xa100", machine=Machine(8, True, started_as=(1, 4)))
    with pytest.raises(UserError, match="on every node"):
        complete("hardware=2x8xa100", machine=Machine(8, True))


def test_help_lists_the_choices_without_importing_torch():
    code = "import sys, exp.run; exp.run.main(['--help']); assert 'torch' not in sys.modules"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(choice.split("=")[1] in out for choice in EVERY_CHOICE)


@pytest.mark.parametrize(("name", "expected"), [("rm", "hidden by the built-in"), ("second", "its own name: second")])
def test_a_user_file_that_hydra_would_lose_is_refused(cli, tmp_path, name, expected):
    (tmp_path / "mine" / "reward").mkdir(parents=True)
    (tmp_path / "mine" / "reward" / f"{name}.yaml").write_text("rm: {}")
    result = cli("--config-dir", "mine")
    assert (result.status, expected in result.err) == (2, True)
