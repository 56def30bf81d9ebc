"""A slow service as a tool and as a reward: `python -m benchmarks.waiting --against COMMIT`.

A call takes 2 s, and one in twenty takes 12 s. The model is tiny, so a step is nearly all waiting, and the two
comparisons run side by side. Only the steps are timed.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_USUAL, _SLOW, _ONE_IN = 2, 12, 20
_CALLS = [f'<tool_call>{{"name": "look_up", "arguments": {{"key": {key}}}}}</tool_call>' for key in range(8)]
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}{{ m.role }} "
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %} <end> {% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)
_COMMON = (
    *("hardware=cpu", "hardware.threads=1", "model.path=model", "dataset=file", "dataset.path=prompts.json"),
    *("dataset.eval_size=2", "eval.samples=1", "reward=custom", "trainer.max_completion_length=4"),
    *("trainer.num_generations=8", "trainer.per_device_train_batch_size=8", "trainer.gradient_accumulation_steps=2"),
)
_AS_TOOL = (
    *("env=tools", "env.functions=[benchmarks.waiting.look_up]", "env.max_turns=4", "trainer.max_steps=2"),
    "reward.custom.function=benchmarks.waiting.by_tokens",
)
_AS_REWARD = ("reward.custom.function=benchmarks.waiting.ask_about_each", "trainer.max_steps=24")


async def look_up(key: int) -> str:
    """Ask the service.

    Args:
        key: What to ask for.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["SERVICE_PORT"]))
    writer.write(f"GET /{key} HTTP/1.0\r\n\r\n".encode())
    await reader.read()
    writer.close()
    return "found"


def by_tokens(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 8 / 8 for ids in completion_ids]


async def ask_about_each(completion_ids: list[list[int]]) -> list[float]:
    await asyncio.gather(*(look_up(ids[0]) for ids in completion_ids))
    return by_tokens(completion_ids)


@contextmanager
def service(seed: int, scale: float) -> Iterator[list[int]]:
    """Yields its port, followed by the number of each call that it gets. The seed says which of them are slow."""
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            seen.append(number := next(numbers))
            block, place = divmod(number, _ONE_IN)
            time.sleep(scale * (_SLOW if place == random.Random(f"{seed} {block}").randrange(_ONE_IN) else _USUAL))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        seen = [server.server_port]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield seen
        server.shutdown()


def save_model(folder: Path) -> None:
    """Each of its replies is one of a few calls of the tool. Its layers add nothing, so each token decides the next."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = ["<end>", "<unk>", "assistant", *_CALLS]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj, model.lm_head):
        layer.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(words), 32))
    model.lm_head.weight[3:, 2] = model.lm_head.weight[0, 3 : len(words)] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def timed(home: Path, source: str, settings: Sequence[str], options: argparse.Namespace) -> tuple[float, int]:
    """The mean seconds of a step, and the calls that the service got."""
    folder, paths = Path(tempfile.mkdtemp(dir=home)) / "run", os.pathsep.join([source, str(Path.cwd())])
    with service(options.seed, options.scale) as seen:
        environment = {**os.environ, "PYTHONPATH": paths, "SERVICE_PORT": str(seen[0])}
        command = [sys.executable, "-m", "exp.run", *_COMMON, *settings, f"run_dir={folder}"]
        result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return statistics.fmean(row["time/step"] for row in rows if "time/step" in row), len(seen) - 1


def main() -> None:
    from benchmarks.rivals import source_at

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", required=True)
    parser.add_argument("--lags", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--scale", type=float, default=1, help="a factor on the service's delays")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_model((home := Path(scratch)) / "model")
        (home / "prompts.json").write_text(json.dumps([{"prompt": f"question {n}"} for n in range(64)]))
        then, now = source_at(options.against, home), str(Path("src").resolve())

        def compare(use: str, settings: Sequence[str], variants: Sequence[Sequence[str]]) -> list[str]:
            runs = {options.against: timed(home, then, settings, options)}
            runs |= {" ".join(["now", *more]): timed(home, now, [*settings, *more], options) for more in variants}
            first = runs[options.against][0]
            return [f"| {use} | {name} | {calls} | {s:.1f} | {first / s:.1f} |" for name, (s, calls) in runs.items()]

        lags = [[f"algo.lag={lag}"] for lag in options.lags]
        with ThreadPoolExecutor() as pool:
            tables = pool.map(compare, ("a tool", "a reward"), (_AS_TOOL, _AS_REWARD), ([[]], lags))
            print("| The service as | exp | Calls | s/step | Speed |\n|---|---|---|---|---|")
            print(*itertools.chain(*tables), sep="\n")


if __name__ == "__main__":
    main()
