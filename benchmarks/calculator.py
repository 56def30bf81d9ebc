"""Teach SmolLM2-135M to use a calculator, and score the export under `transformers serve` in the same agent.

    python -m benchmarks.calculator outputs/calculator [--sft OVERRIDE ...] [--grpo OVERRIDE ...]

Stages that are done are not run again.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from exp.data.named.products import load_products
from exp.environments.agents.calculator import solve


class Teacher(BaseHTTPRequestHandler):
    """It multiplies any two of the question's numbers, so it shows the form of a call, and not what to put in it."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]
        numbers = re.findall(r"\d+", last["content"])
        chosen = random.Random(last["content"]).choice(list(combinations(numbers, min(2, len(numbers)))))
        arguments = json.dumps({"expression": " * ".join(chosen)})
        call = {"id": "call", "type": "function", "function": {"name": "calculator", "arguments": arguments}}
        message = {"content": f"The answer is {last['content']}."} if last["role"] == "tool" else {"tool_calls": [call]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def scripted_teacher() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


@contextmanager
def served(model: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    with (model.parent.parent / "serve.log").open("w") as log:
        command = [str(program), "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        while not _listens(port):
            if server.poll() is not None:
                raise SystemExit(f"transformers serve has stopped. See {log.name}.")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def run_stage(folder: Path, *overrides: str) -> None:
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "exp.run", *overrides, f"run_dir={folder}"], check=True)
    print(f"{folder.name} took {time.monotonic() - began:.0f} s")


def read_rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


async def score_export(run: Path, url: str) -> None:
    """On the questions of the run's last evaluation."""
    rows, right, same = read_rows(run / "evals" / "after.jsonl"), 0, 0
    answers = {row["prompt"]: row["answer"] for row in _problems(run)}
    for row in rows:
        answer = await solve({"prompt": row["prompt"]}, url, "unused", str(run / "final_model"))
        right += re.findall(r"\d+", answer.replace(",", ""))[-1:] == [answers[row["prompt"]]]
        same += answer.strip() == row["completion"].strip()
    print(f"under transformers serve: {right / len(rows):.2f}, with {same} of {len(rows)} answers the same")


def _problems(run: Path) -> list[dict[str, str]]:
    dataset = yaml.safe_load((run / "config.yaml").read_text())["dataset"]
    return load_products(**{name: dataset[name] for name in ("asides", "size", "eval_size", "seed") if name in dataset})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for stage in ("episodes", "sft", "grpo"):
        parser.add_argument(f"--{stage}", nargs="*", default=[], metavar="OVERRIDE")
    given = parser.parse_args()
    episodes, sft, grpo, start = (given.folder.resolve() / name for name in ("episodes", "sft", "grpo", "start"))
    if not (episodes / "demonstrations.jsonl").exists():
        with scripted_teacher() as url:
            run_stage(episodes, "experiment=calculator_episodes", f"algo.url={url}", *given.episodes)
    run_stage(sft, "experiment=calculator_sft", f"dataset.path={episodes}", *given.sft)
    run_stage(grpo, "experiment=calculator_grpo", f"model.path={sft}", "export.merge=true", *given.grpo)
    run_stage(
        start, "experiment=calculator_grpo", "algo=eval", *(one for one in given.grpo if one.startswith("dataset."))
    )
    for name, run, label in (
        ("at first", start, "after"),
        ("after SFT", grpo, "before"),
        ("after GRPO", grpo, "after"),
    ):
        rows = read_rows(run / "evals" / f"{label}.jsonl")
        print(f"{name}: {sum(row['reward'] for row in rows) / len(rows):.2f} on {len(rows)} questions")
    with served(grpo / "final_model") as url:
        asyncio.run(score_export(grpo, url))


if __name__ == "__main__":
    main()
