"""`make chaos`: kill runs and give them other seeded faults, resume them, and compare with uninterrupted ones."""

import argparse
import json
import os
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import chaos_delays
import chaos_jobs
import chaos_network
import chaos_storage
import chaos_user_code
import tiny
from cluster import wait_until
from exp.runs.files import last_row
from harness import assert_same_run, execute, finish, start

LAYOUTS = {"one": [], "ddp": ["hardware.processes=2"], "zero3": ["hardware.processes=2", "hardware/deepspeed=zero3"]}
ALGORITHMS = {
    "grpo": ["trainer.num_generations=4", "trainer.num_iterations=2"],
    "ppo": ["algo=ppo", "algo.critic=policy", "trainer.adap_kl_ctrl=true"],
    "lagged": ["trainer.num_generations=4", "algo.lag=3", chaos_delays.AWAITED],
}
SCENARIOS = {f"{a}-{b}": ALGORITHMS[a] + LAYOUTS[b] for a in ALGORITHMS for b in LAYOUTS}
SCENARIOS["lagged-sampler"] = [*ALGORITHMS["lagged"], "hardware.samplers=1"]
SCENARIOS["lagged-sampler-zero3"] = [*SCENARIOS["lagged-sampler"], "hardware.processes=3", "hardware/deepspeed=zero3"]
FAULTS = chaos_storage.FAULTS | chaos_user_code.FAULTS | chaos_jobs.FAULTS | chaos_network.FAULTS | chaos_delays.FAULTS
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
    ranks = [child for child in parent.children() if "exp.worker" in child.cmdline()]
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


def endure(home, fault, seed):
    """How each of its cases ended."""
    print(fault, flush=True)
    endings = []
    for line in FAULTS[fault](home, random.Random(f"{seed} {fault}")):
        print(f"  {line}", flush=True)
        endings.append(line.split()[-1])
    assert set(endings) <= {"identical", "refused"}
    return endings


def prepared(home):
    tiny.save(home / "policy", tiny.causal_lm())
    (home / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in tiny.PROMPTS]))
    return home


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SCENARIOS, *FAULTS], default=[*SCENARIOS, *FAULTS])
    parser.add_argument("--kills", type=int, default=5, help="in each scenario")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scenarios, faults = ([name for name in options.only if name in known] for known in (SCENARIOS, FAULTS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_STATE_HOME=scratch, MOST_DELAY="0.3")  # which `waiting_rewards` reads
        in_saves = sum(survive(prepared(Path(scratch, n)), n, options.kills, options.seed) for n in scenarios)
        endings = [ending for n in faults for ending in endure(prepared(Path(scratch, n)), n, options.seed)]
    print(f"All {options.kills * len(scenarios)} kills were survived; {in_saves} left a checkpoint half written.")
    identical, refused = endings.count("identical"), endings.count("refused")
    print(f"Of {len(endings)} other faults, {identical} ended in the uninterrupted run, and {refused} in a refusal.")


if __name__ == "__main__":
    main()
