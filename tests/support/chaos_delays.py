"""Faults for `make chaos` that only change timing: rewards that answer after random delays, with and without a lag."""

from chaos_user_code import attempt
from harness import assert_same_run

AWAITED = "reward.custom.function=waiting_rewards.awaited"
BY_GROUP = ["reward.custom.function=waiting_rewards.blocking", "reward.custom.concurrency=4"]
LAGGED = {
    "a lag of 1": ["algo.lag=1", AWAITED],
    "a lag of 4, by groups, with dynamic sampling": ["algo.lag=4", *BY_GROUP, "algo.dynamic_sampling.rounds=1"],
    "PPO with a lag of 2, on two ranks": ["algo=ppo", "algo.lag=2", AWAITED, "hardware.processes=2"],
}


def finished(home, name, *overrides, most_delay=0):
    settings = [
        *("hardware=cpu", f"model.path={home / 'policy'}", "dataset=file", f"dataset.path={home / 'prompts.json'}"),
        *("dataset.size=20", "reward=custom", "eval.every=4", "eval.samples=1", "trainer.max_steps=10"),
        *("trainer.per_device_train_batch_size=4", "trainer.num_generations=4", "trainer.max_completion_length=6"),
    ]
    result = attempt(*settings, *overrides, f"run_dir={home / name}", MOST_DELAY=most_delay)
    assert result.returncode == 0, result.stderr
    return home / name


def no_lag(home, draw):
    plain = finished(home, "plain", "reward.custom.function=user_rewards.varied")
    by_group = ["reward.custom.function=waiting_rewards.quietly", "reward.custom.concurrency=4"]
    assert_same_run(finished(home, "zero", "algo.lag=0", *by_group, most_delay=draw.uniform(0.1, 0.5)), plain)
    yield "a lag of 0, with groups scored at once after random delays, against the plain run: identical"


def delays(home, draw):
    for number, (name, overrides) in enumerate(LAGGED.items()):
        prompt, most = finished(home, f"prompt-{number}", *overrides), draw.uniform(0.2, 1)
        assert_same_run(finished(home, f"delayed-{number}", *overrides, most_delay=most), prompt)
        yield f"{name}, and rewards up to {most:.1f} s late: identical"


FAULTS = {"no-lag": no_lag, "delays": delays}
