"""`algo.advantage` and `algo.loss`, and algorithms that subclass a trainer."""

import re

import pytest
import torch

import parity
from exp.algos.grpo import GRPO, GRPOTrainer
from exp.algos.ppo.trainer import PPOTrainer
from exp.algos.rloo import RLOOTrainer
from exp.errors import UserError
from exp.training.experience.source import BatchSource
from harness import ROOT, logged_steps, read
from parity import REUSED, assert_same_update, ours, stock
from rig import build_trainer, collect, gradients, watch_rollouts

CONSTANT = ["reward.custom.function=user_rewards.constant", "reward.custom.kwargs.value=1", "trainer.beta=0"]
ONE_BATCH = ["model.lora=null", "trainer.gradient_accumulation_steps=1"]


@pytest.fixture
def settings(small):
    return [*small, *parity.SETTINGS]


@pytest.mark.parametrize("overrides", ["trainer.loss_type=grpo", "model.lora=null", "algo.fast=false"])
def test_grpo_written_by_a_user_is_stock_trls(settings, tmp_path, overrides):
    shared = [*settings, *REUSED.split(), overrides]
    own = ["algo.advantage=user_objectives.standard", "algo.loss=user_objectives.grpo", "algo.loss_kwargs.epsilon=0.02"]
    actual = ours(tmp_path, *shared, *own, "algo.loss_kwargs.beta=0.5", "trainer.beta=0")  # it gets a reference anyway
    expected = stock(tmp_path, actual["start"], *shared, "trainer.beta=0.5")
    assert actual["packs"] == ("fast" not in overrides)
    assert_same_update(actual, expected)
    assert [row["loss"] for row in actual["logs"]] == pytest.approx([row["loss"] for row in expected["logs"]], abs=1e-5)


@pytest.mark.parametrize(
    ("algo", "own"),
    [
        ("algo=rloo trainer.beta=0.5", "algo.loss=user_objectives.reinforce"),
        (
            " ".join(parity.PPO) + " trainer.cliprange=0.02",
            "algo.loss=user_objectives.grpo algo.loss_kwargs.epsilon=0.02",
        ),
    ],
)
def test_rloo_and_ppo_take_a_loss_too(settings, tmp_path, algo, own):
    assert_same_update(ours(tmp_path, *settings, *algo.split(), *own.split()), ours(tmp_path, *settings, *algo.split()))


class LikelihoodTrainer(GRPOTrainer):
    def token_losses(self, batch):
        return super().token_losses(batch) - batch.log_probs


class WithLikelihood(GRPO):
    trainer_class = LikelihoodTrainer


def by_hand(model, rollouts, token_loss):
    total = 0
    for rollout in rollouts:
        ids = torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]])
        all_tokens = model(ids).logits[0, len(rollout.prompt_ids) - 1 : -1].log_softmax(-1)
        chosen = all_tokens.gather(1, torch.tensor(rollout.completion_ids)[:, None])[:, 0]
        total += token_loss(chosen, -(all_tokens.exp() * all_tokens).sum(-1)).sum()
    weight = model.model.layers[0].mlp.up_proj.weight
    return torch.autograd.grad(total / sum(len(rollout.completion_ids) for rollout in rollouts), weight)[0]


@pytest.mark.parametrize(
    ("override", "token_loss"),
    [
        ("algo.loss=user_objectives.entropy_bonus", lambda _, entropy: -entropy),
        ("algo.loss=user_objectives.likelihood", lambda log_probs, _: -log_probs),
        ("algo.loss=user_objectives.Scaled algo.loss_kwargs.factor=2", lambda log_probs, _: -2 * log_probs),
        ("algo._target_=test_own_objective.WithLikelihood", lambda log_probs, _: -log_probs),
        ("algo.loss=user_objectives.log_entropy", lambda _, entropy: entropy.log()),
        ("algo.advantage=user_objectives.same_for_all", lambda log_probs, _: -log_probs),
    ],
)
def test_no_shortcut_loses_a_gradient_where_all_rewards_are_equal(settings, tmp_path, override, token_loss):
    trainer = build_trainer(
        tmp_path, *settings, *CONSTANT, *ONE_BATCH, *override.split(), completions=parity.completion
    )
    trainer.choose_paths()
    rollouts = watch_rollouts(trainer)
    batch = collect(trainer, [{"prompt": "a day"}] * 4)
    expected = by_hand(trainer.model, rollouts, token_loss)
    assert trainer.passes.packs and expected.abs().max() > 1e-3
    torch.testing.assert_close(
        gradients(trainer, batch)["model.layers.0.mlp.up_proj.weight"], expected, atol=1e-6, rtol=1e-4
    )


def test_an_unscored_reply_gets_no_advantage(settings, tmp_path):
    own = ["algo.advantage=user_objectives.same_for_all", "reward.custom.function=user_rewards.skips_some"]
    batch = collect(build_trainer(tmp_path, *settings, *ONE_BATCH, *own), [{"prompt": "a day"}] * 4)
    assert batch.advantages[:, 0].tolist() == (~batch.rewards.isnan()).tolist() != [True] * 4


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algo.loss=user_objectives.one_for_each_reply", r"returned the shape \[5\].*\[replies, tokens\]"),
        ("algo.loss=user_objectives.mean_of_all", "another loss or gradient beside other replies"),
        ("algo.loss=user_objectives.over_the_padding", "more padding"),
        ("algo.loss=user_objectives.coupled_gradient", "another loss or gradient beside other replies"),
        ("algo.loss=user_objectives.no_gradient", "has no gradient"),
        ("algo.loss=user_objectives.root_of_zero", "NaN or infinite gradient"),
        ("algo.advantage=user_objectives.nothing", "only NaN"),
        ("algo.loss=user_objectives.broken", "raised ZeroDivisionError"),
        ("algo.loss=user_objectives.grpo algo.loss_kwargs.bta=1", "algo.loss_kwargs.*bta"),
        ("algo.loss=user_objectives.grop", "grpo"),
        ("algo.loss_kwargs.beta=1", "Set algo.loss="),
        ("algo.advantage=user_objectives.flat", r"returned the shape \[8\].*\[groups, samples\], here \[2, 4\]"),
        ("algo.advantage=user_objectives.infinite", "returned infinity"),
        ("algo=ppo algo.advantage=user_objectives.standard", "come from its critic"),
        ("algo.advantage=user_objectives.standard trainer.multi_objective_aggregation=normalize_then_sum", "summed"),
    ],
)
def test_a_wrong_function_is_refused_in_the_dry_run(cli, small, overrides, expected):
    result = cli(*small, *overrides.split(), "dry_run=true")
    assert result.status == 2 and re.search(expected, " ".join(result.err.split())), result.err


def test_a_loss_that_couples_replies_only_on_real_values_stops_the_run(cli, small):
    result = cli(*small, "algo.loss=user_objectives.coupled_on_real_values", "algo.token_budget=16")
    assert (result.status, "beside other replies" in " ".join(result.err.split())) == (2, True)


@pytest.fixture
def documented(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    blocks = re.findall(r"```python\n(# my_objectives.py\n.*?)```", page, re.DOTALL)
    functions = re.findall(r"^def .*?(?=\n\n\n|\Z)", "\n\n".join(blocks), re.DOTALL | re.MULTILINE)
    assert len(functions) == 2 and all(len(function.splitlines()) < 10 for function in functions)
    (tmp_path / "my_objectives.py").write_text("\n".join(blocks))
    monkeypatch.syspath_prepend(tmp_path)


def test_the_manuals_rank_advantage(documented):
    from my_objectives import by_rank

    rewards = torch.tensor([[0.1, 900, 0.2], [1, 1, 1], [1, torch.nan, 0]])
    assert by_rank(rewards).nan_to_num(0).tolist() == [[-1, 1, 0], [0, 0, 0], [1, 0, -1]]


def test_the_manuals_objectives_learn_and_keep_entropy_up(documented, run):
    shared = ["reward.custom.function=user_rewards.good_words", "trainer.learning_rate=0.01", "model.lora=null"]
    shared += ["algo.advantage=my_objectives.by_rank", "algo.loss=my_objectives.with_entropy", "trainer.max_steps=15"]
    plain, spread = (run(*shared, f"algo.loss_kwargs.bonus={bonus}", name=f"run{bonus}") for bonus in (0, 2))
    result = read(plain / "eval.json")
    assert result["after"]["reward"]["low"] > result["before"]["reward"]["high"]
    assert logged_steps(spread)[-1]["entropy"] > logged_steps(plain)[-1]["entropy"] + 0.5


@pytest.mark.slow
def test_a_sweep_over_a_functions_setting(cli, small, tmp_path):
    own = ["algo.advantage=user_objectives.same_for_all", "algo.advantage_kwargs.value=1,-2", "trainer.beta=0"]
    assert cli("-m", *small, *own, "trainer.max_steps=1", "run_dir=sweep").status == 0
    assert [logged_steps(tmp_path / "sweep" / job)[0]["loss"] for job in "01"] == pytest.approx([-1, 2])


@pytest.mark.parametrize(
    ("name", "advice"),
    [("_compute_loss", "Use algo.loss"), ("get_off_policy_mask", "Use algo.loss"), ("sample", "set source_class")],
)
def test_an_override_that_nothing_calls_is_refused(name, advice):
    with pytest.raises(UserError, match=f"Mine.{name} .*would never be called.*{advice}"):
        type("Mine", (RLOOTrainer,), {name: lambda *_: None}).check_overrides()


def test_so_is_one_in_a_trainer_that_the_algorithm_builds_itself():
    with pytest.raises(UserError, match=r"Mine\.epoch_order would never be called"):
        type("Mine", (PPOTrainer,), {"epoch_order": lambda _: None})(None, None, None, None)


class Counting(GRPO):
    class Trainer(GRPOTrainer):
        class source_class(BatchSource):
            calls = 0

            def draw_prompts(self):
                self.calls += 1
                return torch.full([self.prompts_per_batch], self.calls)

            def state_dict(self):
                return super().state_dict() | {"calls": self.calls}

            def load_state_dict(self, state):
                super().load_state_dict(state)
                self.calls = state["calls"]

    trainer_class = Trainer


def test_a_trainer_may_bring_its_own_source_whose_state_is_kept(run):
    for steps in (1, 2):
        folder = run("algo._target_=test_own_objective.Counting", f"trainer.max_steps={steps}")
    drawn = {(row["step"], row["prompt_id"]) for row in read(folder / "samples.jsonl")}
    assert len(drawn) == len({prompt for _, prompt in drawn}) == 2


class Unchanged(GRPO):
    """A user's subclass takes none of the built-in shortcuts."""

    trainer_class = type("Trainer", (GRPOTrainer,), {"__module__": __name__})
