"""`make chaos`: kill runs with SIGKILL at seeded random moments, resume them, and compare with uninterrupted ones."""

import argparse
import json
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import tiny
from cluster import wait_until
from exp.runs.files import last_row
from harness import assert_same_run, execute, finish, start

LAYOUTS = {"one": [], "ddp": ["hardware.processes=2"], "zero3": ["hardware.processes=2", "hardware/deepspeed=zero3"]}
ALGORITHMS = {
    "grpo": ["trainer.num_generations=4", "trainer.num_iterations=2"],
    "ppo": ["algo=ppo", "algo.critic=policy", "trainer.adap_kl_ctrl=true"],
}
SCENARIOS = {f"{a}-{b}": ALGORITHMS[a] + LAYOUTS[b] for a in ALGORITHMS for b in LAYOUTS}
STEPS_PER_KILL = 6


def settings(home, scenario, kills):
    return [
        *("hardware=cpu", f"model.path={home / 'policy'}", "dataset=file", f"dataset.path={home / 'prompts.json'}"),
        *("dataset.size=20", "reward=custom", "reward.custom.function=user_rewards.varied", "eval.every=4"),
        *("trainer.per_device_train_batch_size=4", "trainer.max_completion_length=6", "trainer.learning_rate=0.003"),
        *(f"trainer.max_steps={STEPS_PER_KILL * kills + 4}", "trainer.save_steps=2", "eval.samples=1"),
        *SCENARIOS[scenario],
    ]


def kill_once(process, folder, number, draw):
    """Every other kill is aimed at a save. The rest come a random while after a step."""
    step = STEPS_PER_KILL * number + draw.choice([2, 4, 6])
    if number % 2 == 0:
        is_due, delay = (folder / "checkpoints" / f"checkpoint-{step}").exists, draw.uniform(0, 0.02)
    else:
        is_due, delay = lambda: last_row(folder / "metrics.jsonl").get("step", 0) >= step - 1, draw.uniform(0, 0.3)
    wait_until(lambda: is_due() or process.poll() is not None, pause=0.002)
    assert process.poll() is None, process.communicate()
    parent = psutil.Process(process.pid)
    ranks = parent.children()
    name, victims = draw.choice(
        [("everything", [*ranks, parent]), ("the parent", [parent]), ("one rank", [draw.choice(ranks or [parent])])]
    )
    time.sleep(delay)
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    assert finish(process).returncode != 0, "the run had finished"
    torn = any(not (path / "complete.json").exists() for path in folder.glob("checkpoints/checkpoint-*"))
    logged = last_row(folder / "metrics.jsonl").get("step", 0)
    print(f"  killed {name if ranks else 'the only process'}, at step {logged}{', in a save' * torn}", flush=True)
    return torn


def survive(home, scenario, kills, seed):
    print(scenario, flush=True)
    whole, cut, draw = home / f"{scenario}-whole", home / scenario, random.Random(f"{seed} {scenario}")
    result = execute(*settings(home, scenario, kills), f"run_dir={whole}")
    assert result.returncode == 0, result.stderr
    process, in_saves = start(*settings(home, scenario, kills), f"run_dir={cut}"), 0
    for number in range(kills):
        in_saves += kill_once(process, cut, number, draw)
        listed = execute("ls", cut, module="exp").stdout
        assert "interrupted" in listed or "failed" in listed, listed
        process = start("resume", cut, module="exp")
    result = finish(process)
    assert result.returncode == 0, result.stderr
    assert_same_run(cut, whole)
    print("  identical: weights, samples, metrics, evaluations and TensorBoard", flush=True)
    return in_saves


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--kills", type=int, default=5, help="in each scenario")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        tiny.save(home / "policy", tiny.causal_lm())
        (home / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in tiny.PROMPTS]))
        in_saves = sum(survive(home, scenario, options.kills, options.seed) for scenario in options.only)
    print(f"All {options.kills * len(options.only)} kills were survived; {in_saves} left a checkpoint half written.")


if __name__ == "__main__":
    main()
