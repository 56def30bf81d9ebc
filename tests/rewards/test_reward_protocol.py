"""What a reward declares, and what follows from it."""

import pytest
import torch

from exp.config.schema import RewardConfig
from exp.errors import UserError
from exp.rewards.combined import Rewards
from exp.rewards.protocol import RewardFunction
from exp.rewards.ranges import NO_RANGE, SHARE, Range
from exp.rewards.reward import Reward
from exp.rewards.verifiable import Accuracy
from exp.tasks.scores import Evaluation
from harness import complete, read
from test_reward_calls import rollout

CUSTOM = "exp.rewards.function.from_function"


def length_of(completions):
    return [len(completion) for completion in completions]


def with_attributes(completions, **columns):
    return [0] * len(completions)


with_attributes.columns, with_attributes.form_only = ["topic"], True


class WordCount:
    def __init__(self, range: tuple[int, int]):
        self.range = range

    def __call__(self, completions):
        return [float(self.range[0] <= len(text.split()) <= self.range[1]) for text in completions]


class Polite(RewardFunction):
    range, shares = (-1, 1), ["polite/*"]

    def __call__(self, completions, log_extra):
        log_extra("polite/please", ["please" in text for text in completions])
        log_extra("words", [1] * len(completions))
        return [-1] * len(completions)

    def check_row(self, record):
        return "a row is rude"


def loaded(columns=("prompt",), **settings):
    return Rewards.load({"it": RewardConfig(**settings)}, columns, torch.device("cpu"))


def evaluated(rewards, record, text):
    rows = rewards.score_rows([record] * 30, [rollout(text)] * 30)
    rows = [{**row, "prompt_id": n, "reward": rewards.total(row["rewards"])} for n, row in enumerate(rows)]
    return Evaluation.of(rows, rewards.ranges)


def test_the_built_in_rewards_declare_themselves(small):
    expected = {
        **dict.fromkeys(("accuracy", "code", "instructions"), (SHARE, False)),
        **dict.fromkeys(("format", "finished", "own_words"), (SHARE, True)),
        **dict.fromkeys(("overlong", "repetition"), (Range(-1, 0), True)),
        **{"length": (NO_RANGE, True), "custom": (NO_RANGE, False), "env": (NO_RANGE, False)},
    }
    configs = complete(*small, f"reward=[{','.join(expected)}]").reward
    rewards = (Reward.load(name, config, torch.device("cpu")) for name, config in configs.items())
    assert {reward.name: (reward.range, reward.function.shapes) for reward in rewards} == expected


def test_a_range_follows_normalization_weight_and_preference():
    settings = {"function": f"{__name__}.length_of", "range": [1, 5], "normalize": {"mean": 2, "std": 2}, "weight": -4}
    ranges = loaded(_target_=CUSTOM, **settings).with_preference({"it": 0.5}).ranges
    assert ranges == {"rewards/it": Range(-0.5, 1.5), "reward": Range(-3, 1)}


def test_a_score_outside_the_range_is_an_error():
    rewards = loaded(_target_=CUSTOM, function=f"{__name__}.length_of", range=[0, 2], normalize={"std": 10})
    assert rewards.score([{"prompt": "a"}], [rollout("so")]) == [{"it": 0.2}]
    with pytest.raises(UserError, match=r"reward.it returned 4, outside its range of 0 to 2.*reward.it.range="):
        rewards.score([{"prompt": "a"}], [rollout("good")])


def test_a_functions_attributes_are_read_and_its_settings_come_first():
    settings = {"_target_": CUSTOM, "function": f"{__name__}.with_attributes"}
    assert [loaded(["topic"], **settings, shapes=shapes).each[0].function.shapes for shapes in (None, False)] == [1, 0]
    with pytest.raises(UserError, match="takes 'topic', which is not a column"):
        loaded(**settings)


def price_of(completions, price_usd):
    return list(map(float, price_usd))


def test_a_spreadsheets_header_is_a_parameter():
    rewards = loaded(["prompt", "price (usd)"], _target_=CUSTOM, function=f"{__name__}.price_of")
    assert rewards.score([{"prompt": "a", "price (usd)": "2.5"}], [rollout("so")]) == [{"it": 2.5}]


def test_a_target_that_has_its_own_range_still_gets_it():
    rewards = loaded(_target_=f"{__name__}.WordCount", range=[2, 9])
    assert rewards.score([{"prompt": "a"}], [rollout("so")]) == [{"it": 0}]
    assert rewards.each[0].range == NO_RANGE


@pytest.mark.parametrize(
    "settings", [{"_target_": f"{__name__}.Polite"}, {"_target_": CUSTOM, "function": f"{__name__}.Polite"}]
)
def test_a_subclass_declares_its_range_and_shares(settings):
    rewards = loaded(**settings)
    evaluation = evaluated(rewards, {"prompt": "a"}, "so")
    assert evaluation.reward["high"] == pytest.approx(-1 + 2 * 0.1157, abs=1e-3)
    assert [metric["high"] for metric in evaluation.metrics.values()] == [pytest.approx(0.1157, abs=1e-4), None]
    assert rewards.each[0].function.checks_rows


def test_none_right_of_30_may_be_one_in_nine():
    evaluation = evaluated(Rewards([Reward("accuracy", 1, Accuracy())]), {"prompt": "a", "answer": "4"}, "so")
    for summary in (evaluation.reward, evaluation.rewards["accuracy"], evaluation.metrics["accuracy/exact"]):
        assert (summary["low"], summary["high"]) == pytest.approx((0, 0.1157), abs=1e-4)


def test_a_run_saves_its_ranges_and_the_report_repeats_its_intervals(run, exp, tmp_path):
    folder = run(
        "reward=[custom,length]", "reward.custom.range=[0,9]", "reward.custom.normalize=measured", "trainer.max_steps=1"
    )
    after, scale = read(folder / "eval.json")["after"], read(folder / "normalization.json")["custom"]
    assert after["ranges"]["rewards/custom"]["high"] == pytest.approx((9 - scale["mean"]) / scale["std"])
    assert (after["ranges"]["reward"]["is_open"], "rewards/length" in after["ranges"]) == (True, False)
    assert exp("report", folder, "--json", "r.json").status == 0
    scores = read(tmp_path / "r.json")["groups"][0]["scores"]
    for name, summary in {"reward": after["reward"], **after["rewards"]}.items():
        assert scores[name]["after"] == pytest.approx(summary)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("reward.custom.range=[1,0]", "lowest score and then the highest"),
        ("reward=[custom,finished] reward.finished.at_least=95", "scores from 0 to 1, so its mean can never be"),
    ],
)
def test_a_mistake_is_refused_before_training(cli, small, settings, message):
    result = cli(*small, *settings.split(), "dry_run=true")
    assert (result.status, message in " ".join(result.err.split())) == (2, True), result.err
