"""`exp report`, on folders written here with known scores."""

import csv
import os
import shutil
import statistics
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml

from exp.runs.files import write_json, write_rows
from harness import read

HOSTILE = '</div><script>document.title="run"</script><img src=x onerror=alert(1)> $x^ \x1b[2J \ud83d'
SCORES = [0.1, 0.5, 0.2, 0.9, 0.4, 0.3]


@pytest.fixture
def made(tmp_path):
    def call(
        name, scores=SCORES, status="finished", label="after", held_out="a", first=0, text="ok", saved=None, **settings
    ):
        """`scores` has a number for each prompt, or one for each of the rewards a and b."""
        folder = tmp_path / "runs" / name
        (folder / "evals").mkdir(parents=True)
        rewards = [dict(zip("ab", s if isinstance(s, tuple) else [s], strict=False)) for s in scores]
        config = {"format_version": 1, "seed": 0, "name": name, "algo": {"_target_": "exp.algos.grpo.GRPO"}}
        config |= {"reward": {key: {"weight": 1.0} for key in rewards[0]}, "trainer": {"beta": 0.1}, **settings}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        write_json(folder / "run.json", {"status": status, "error": "It broke.\nHere." * (status == "failed")})
        write_json(
            folder / "eval.json", {"fingerprint": held_out, "after": saved} if saved else {"fingerprint": held_out}
        )
        steps = [{"step": n, "reward": n / 9, "kl": n / 99, "completions/mean_length": 5 + n} for n in range(1, 9)]
        write_rows(folder / "metrics.jsonl", steps)
        rows = [
            {"prompt_id": n, "prompt": f"{text} {first + n}", "completion": text, "stop": "length", "rewards": each}
            for n, each in enumerate(rewards)
        ]
        for moment in ("before", label):
            write_rows(folder / f"evals/{moment}.jsonl", [{**r, "reward": sum(r["rewards"].values())} for r in rows])
        return folder

    return call


@pytest.fixture
def report(exp, tmp_path):
    def call(*options):
        call.result = exp("report", "runs", "--json", "r.json", *options)
        assert call.result.status == 0, call.result.err
        return read(tmp_path / "r.json")

    return call


def test_runs_that_measured_other_scales_are_compared_on_the_first_ones(made, report):
    rewards = {"a": {"weight": 2.0, "normalize": "measured"}, "b": {"weight": 1.0}}
    for name, mean, std, gain in [("0", 1, 2, 0), ("1", -3, 4, 1)]:
        scores = [((raw + gain - mean) / std, 0.5) for raw in SCORES]
        folder = made(name, scores, reward=rewards, preference=[0.25, 0.75], trainer={"beta": gain})
        write_json(folder / "normalization.json", {"a": {"mean": mean, "std": std}})
        rows = read(folder / "evals/after.jsonl")
        write_rows(folder / "evals/after.jsonl", [{**r, "reward": r["rewards"]["a"] / 2 + 0.375} for r in rows])
    found = report()
    first, second = ({name: s["after"]["mean"] for name, s in group["scores"].items()} for group in found["groups"])
    assert (first["a"], second["a"]) == pytest.approx((-0.3, 0.2))
    assert (first["reward"], second["reward"]) == pytest.approx((0.225, 0.475))
    assert found["groups"][1]["scores"]["a"]["verdict"] == "better"
    assert not found["fronts"]  # both have the same preference
    assert "different scales for reward.a" in found["warnings"][0]


def test_the_table_says_which_run_won(made, report):
    made("0", SCORES * 2)
    made("1", [s + 0.05 + n / 1000 for n, s in enumerate(SCORES * 2)], trainer={"beta": 0.2})
    for seed, luck in enumerate([0.3, -0.1, 0.2]):
        made(f"2-{seed}", [s + luck for s in SCORES * 2], trainer={"beta": 0.3}, seed=seed)
    groups = report()["groups"]
    assert [group["settings"] for group in groups] == [{"trainer.beta": beta} for beta in (0.1, 0.2, 0.3)]
    assert [group["scores"]["reward"]["verdict"] for group in groups] == ["baseline", "better", "no clear difference"]
    assert groups[2]["seeds"] == [0, 1, 2]
    assert groups[2]["scores"]["reward"]["after"]["mean"] == pytest.approx(statistics.mean(SCORES) + 0.4 / 3)
    assert "no clear difference" in report.result.out
    assert report("--baseline", "runs/1")["groups"][0]["scores"]["reward"]["verdict"] == "worse"


def test_seeds_that_differ_only_in_speed_are_pooled(made, report):
    server = {"_target_": "exp.rewards.http.HttpReward", "weight": 1.0, "url": "http://127.0.0.1:1"}
    made("0", seed=0, reward={"a": server})
    made("1", seed=1, reward={"a": server}, algo={"_target_": "exp.algos.grpo.GRPO", "token_budget": 512})
    made("2", seed=2, reward={"a": server | {"threads": 2}}, hardware={"threads": 4})
    made("3", seed=3, reward={"a": server | {"url": "http://127.0.0.1:2"}})
    made("4", seed=4, reward={"a": server | {"threads": 3}}, trainer={"beta": 0.2})
    groups = report()["groups"]
    assert [group["seeds"] for group in groups] == [[0, 1, 2], [3], [4]]
    assert [group["scores"]["reward"]["verdict"] for group in groups[1:]] == ["another measure", "no clear difference"]


def test_what_cant_be_compared_is_not(made, report):
    made("0")
    made("1", [*SCORES[2:], 9, 9], held_out="b", first=2, dataset={"seed": 1})
    made("2", reward={"a": {"weight": 1.0, "path": "another judge"}})
    made("3", eval={"temperature": 0})
    found = report()
    assert "evaluated with different eval.temperature" in report.result.out
    shifted, other = (group["scores"]["reward"] for group in found["groups"][1:3])
    assert (shifted["difference"]["mean"], shifted["difference"]["n"]) == (0, 4)
    assert other["verdict"] == "another measure"
    assert "held-out sets differ, in #2 and" in report.result.out


def test_a_saved_range_serves_the_runs_that_saved_none_in_their_difference(made, report):
    ranges = {name: {"low": 0, "high": 1, "is_open": False} for name in ("reward", "rewards/a")}
    made("0", [0] * 30)
    made("1", [0] * 30, saved={"reward": {"mean": 0}, "ranges": ranges}, reward={"a": {"weight": 1.0, "range": [0, 1]}})
    old, new = (group["scores"]["reward"] for group in report()["groups"])
    assert (old["after"]["high"], new["after"]["high"]) == (None, pytest.approx(0.1157, abs=1e-4))
    assert (new["verdict"], new["difference"]["low"]) == ("no clear difference", pytest.approx(-0.1157, abs=1e-4))


def test_a_range_is_converted_with_its_scores(made, report):
    rewards = {"a": {"weight": 2.0, "normalize": "measured"}}
    for name, mean, std in [("0", 0.5, 0.25), ("1", 0.1, 0.5)]:
        ranges = {"rewards/a": {"low": -mean / std, "high": (1 - mean) / std, "is_open": False}}
        saved = {"reward": {"mean": 0}, "ranges": ranges}
        folder = made(name, [-mean / std] * 30, saved=saved, reward=rewards, trainer={"beta": mean})
        write_json(folder / "normalization.json", {"a": {"mean": mean, "std": std}})
        write_rows(
            folder / "evals/after.jsonl", [r | {"reward": 2 * r["reward"]} for r in read(folder / "evals/after.jsonl")]
        )
    highs = [group["scores"]["reward"]["after"]["high"] for group in report()["groups"]]
    assert highs == pytest.approx([2 * (0.1157 - 0.5) / 0.25] * 2, abs=1e-3)


def test_runs_of_other_algorithms_are_compared_on_the_same_prompts(made, report):
    made("0")
    sft = made(
        "1", [s + 0.1 for s in SCORES], held_out="b", algo={"_target_": "exp.algos.offline.sft.SFT"}, format_version=2
    )
    rows = read(sft / "evals/after.jsonl")
    as_chat = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}], "prompt_id": 9 - row["prompt_id"]}
        for row in rows
    ]
    write_rows(sft / "evals/after.jsonl", as_chat)
    found = report()
    score = found["groups"][1]["scores"]["reward"]
    assert (score["verdict"], score["difference"]["n"], found["warnings"]) == ("better", 6, [])


def test_a_narrow_lead_is_not_clear_as_one_of_many(made, report):
    made("0")
    made("1", [s + 0.1 for s in SCORES], trainer={"beta": 1})
    assert report()["groups"][1]["scores"]["reward"]["verdict"] == "better"  # by chance, once in 32 times
    made("2", trainer={"beta": 2})
    assert [group["scores"]["reward"]["verdict"] for group in report()["groups"][1:]] == ["no clear difference"] * 2


def test_a_repeated_seed_is_told_of_only_if_it_came_out_otherwise(made, report):
    made("0")
    made("1")
    assert not report()["warnings"]
    made("2", SCORES[::-1])
    assert "runs of one seed whose scores differ" in report()["warnings"][0]


def test_unfinished_and_damaged_runs_are_shown_as_such(made, report, exp):
    made("0", status="failed", label="step-4")
    with (made("1", status="running", label="before", trainer={}) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "rew')
    (made("2") / "config.yaml").write_text("{")
    (made("3") / "evals/after.jsonl").write_text("")
    statuses = [group["status"] for group in report()["groups"]]
    assert statuses == ["failed, scores from step 4", "interrupted, scores from before training", *["unreadable"] * 2]
    assert "runs/0 is failed: It broke." in report.result.out
    for options in (["--json", "runs/0/eval.json"], ["--output", "no/r.html"], ["--reference", "a=1,b=2"]):
        assert exp("report", "runs", *options).status == 2


def test_the_front_and_its_hypervolume(made, report):
    for share, (a, b) in {0: (1, 4), 0.25: (0.5, 2), 0.5: (2, 3), 1: (4, 1)}.items():
        made(str(share), [(a - 0.1, b), (a + 0.1, b)], preference=[share, 1 - share])
    (method,) = report("--reference", "a=0,b=0")["fronts"][0]["methods"]
    assert [point["is_optimal"] for point in method["points"]] == [True, False, True, True]
    assert method["hypervolume"] == pytest.approx(1 * 4 + 1 * 3 + 2 * 1)
    assert (method["control"]["a"]["correlation"], method["control"]["a"]["range"]) == pytest.approx((0.8, 3.5))
    assert report()["fronts"][0]["reference"] == pytest.approx({"a": 0.15, "b": 0.7})


def test_a_method_with_a_guard_shares_its_front_with_one_without(made, report):
    guarded = {"a": {"weight": 1.0}, "b": {"weight": 1.0}, "guard": {"weight": 0.0, "at_least": 0.9}}
    for share in (0, 1):
        made(f"plain{share}", [(share, 1), (0.5, 0)], preference=[share, 1 - share])
        folder = made(f"guarded{share}", [(share, 2), (0.5, 0)], preference=[share, 1 - share], reward=guarded)
        for file in folder.glob("evals/*.jsonl"):
            write_rows(file, [row | {"rewards": row["rewards"] | {"guard": 1}} for row in read(file)])
    assert [len(fronts["methods"]) for fronts in report()["fronts"]] == [2]


def test_soups_are_grouped_by_their_runs_seeds_and_count_each_run_once(made, report):
    pairs = [(0, 1), (1, 0)]
    for seed in (1, 2):
        runs = [str(made(f"../for_{n}_{seed}", pairs, seed=seed, preference=[n, 1 - n]).resolve()) for n in (1, 0)]
        for share in (0.2, 0.8):
            soup = made(
                f"{seed}-{share}", pairs, preference=[share, 1 - share], algo={"_target_": "Soup", "runs": runs}
            )
            write_json(soup / "compute.json", {"devices": 2, "seconds": 5})
            write_json(soup / "run.json", {"status": "finished", "inherited_device_seconds": dict.fromkeys(runs, 100)})
    found = report()
    assert [group["seeds"] for group in found["groups"]] == [["1,1", "2,2"]] * 2
    assert [method["device_seconds"] for method in found["fronts"][0]["methods"]] == [2 * 100 + 2 * 10]


def test_text_is_inert_in_a_spreadsheet_and_a_terminal(made, report, tmp_path):
    made("0", dataset={"system_prompt": "=HYPERLINK(1)"})
    made("1", [-1, -2], dataset={"system_prompt": " @x\x1b[2J"})
    report("--csv", "r.csv")
    rows = list(csv.DictReader((tmp_path / "r.csv").open(newline="")))
    assert [row["dataset.system_prompt"][:3] for row in rows] == ["'=H", "' @"]
    assert float(rows[1]["after_mean"]) == -1.5
    assert "\x1b" not in report.result.out


def test_warnings_and_the_names_of_metrics_stay_text(made, report, tmp_path):
    text = "=1+1 <script>[red]\x1b[2J"
    folder = made("0", saved={"reward": {"mean": 0.4}, "metrics": {text: {"mean": 1}}})
    write_rows(folder / "warnings.jsonl", [{"step": 1, "text": text}])
    assert report("--csv", "r.csv")["groups"][0]["warnings"] == [text]
    page, (row,) = (tmp_path / "report.html").read_text(), csv.DictReader((tmp_path / "r.csv").open())
    assert (page.count("&lt;script&gt;"), "<script" in page, row["warnings"][:2]) == (2, False, "'=")
    assert report.result.out.count("[red]\\x1b[2J") == 2


def shifted(by):
    return [score + by for score in SCORES * 3]


def test_runs_are_ranked_and_a_lead_that_is_not_clear_is_a_tie(made, report, tmp_path):
    noise = [0.05 * (-1) ** n for n in range(18)]
    made("0", shifted(0))
    made("1", [s + luck for s, luck in zip(shifted(1), noise, strict=True)], trainer={"beta": 1})
    made("2", shifted(1.01), trainer={"beta": 2})
    made("3", shifted(0.5), trainer={"beta": 3})
    made("4", shifted(9), trainer={"beta": 4}, status="failed", label="step-4")
    made("5", shifted(9), reward={"a": {"weight": 1.0, "path": "another judge"}})
    found = report("--csv", "r.csv")
    assert found["rankings"] == [{"measure": "held-out reward", "places": [[3, 2], [4], [1]]}]
    ranks = [(4, False), (1, True), (1, True), (3, False), (None, False), (None, False)]
    assert [(group["rank"], group["tied"]) for group in found["groups"]] == ranks
    assert [row["rank"] for row in csv.DictReader((tmp_path / "r.csv").open())] == ["4", "1", "1", "3", "", ""]
    for text in (report.result.out, (tmp_path / "report.html").read_text()):
        assert "#3 and #2 are tied for first" in text and text.count("1 (tied)") == 2


def test_the_ranking_follows_the_runs_own_measure_and_their_bounds(made, report):
    settings = {"reward": {"a": {"weight": 1.0}, "b": {"weight": -1.0}}, "eval": {"measure": "b"}}
    for name, (a, b) in {"0": (9, 2), "1": (0, 1), "2": (-9, 0)}.items():
        folder = made(name, [(s + a, s + b) for s in SCORES * 3], trainer={"beta": b}, **settings)
    assert report()["rankings"] == [{"measure": "held-out b", "places": [[3], [2], [1]]}]
    bounds = {"a": {"at_least": -1, "at_most": None}}
    write_json(folder / "eval.json", {"fingerprint": "a", "before": {"reward": {"mean": 0}, "bounds": bounds}})
    assert report()["rankings"][0]["places"] == [[2], [1], [3]]
    assert "misses its bound on a" in report.result.out


def test_a_tiny_lead_is_shown_and_rounding_is_none(made, report):
    for name, lead in {"0": 0, "1": 0.0002, "2": 1e-15}.items():
        made(name, shifted(lead), trainer={"beta": lead})
    verdicts = [group["scores"]["reward"]["verdict"] for group in report()["groups"]]
    assert verdicts == ["baseline", "better", "no clear difference"]
    (line,) = (line for line in report.result.out.splitlines() if "better" in line)
    assert "0.0002 [" in line


def test_a_winner_of_an_earlier_release_that_loops_is_told_of(made, report, tmp_path):
    made("0", shifted(0))
    saved = {"reward": {"mean": 1.4}, "rewards": {"a": {"mean": 1.4}}, "metrics": {"words": {"mean": 77.25}}}
    replies = made("1", shifted(1), saved=saved, trainer={"beta": 1}) / "evals/after.jsonl"
    write_rows(replies, [row | {"completion": "So good. " * 9} for row in read(replies)])
    plain, winner = report()["groups"]
    assert (plain["warnings"], winner["rank"], winner["metrics"]) == ([], 1, {"words": 77.25})
    for text in (report.result.out, (tmp_path / "report.html").read_text()):
        assert "18 of 18 held-out replies were cut off in a loop" in text and "77.250" in text
        assert "Read the warnings of #2" in text


def test_every_run_has_its_value_for_a_setting_that_differs(made, report):
    grpo = {"_target_": "exp.algos.grpo.GRPO"}
    made("0", trainer={"epsilon": 0.3}, algo=grpo | {"lag": 2}, dataset={"system_prompt": "Be brief."})
    for seed, trainer in enumerate([{}, {"epsilon": 0.2}]):
        folder = made(f"1-{seed}", trainer=trainer, seed=seed, dataset={"system_prompt": None})
        write_json(folder / "trainer_defaults.json", {"epsilon": 0.2, "delta": None})
    made("2-0", trainer={}, dataset={"system_prompt": None})
    groups = report()["groups"]
    assert [group["settings"] for group in groups] == [
        {"trainer.epsilon": 0.3, "algo.lag": 2, "dataset.system_prompt": "Be brief."},
        {"trainer.epsilon": 0.2, "algo.lag": 0, "dataset.system_prompt": None},
        {"trainer.epsilon": "default", "algo.lag": 0, "dataset.system_prompt": None},
    ]
    assert groups[1]["seeds"] == [0, 1]


def test_held_out_sets_differ_by_their_questions_and_not_by_their_files(made, report):
    def rewrite(folder, change):
        write_rows(folder / "evals/after.jsonl", [row | change(row) for row in read(folder / "evals/after.jsonl")])

    def as_chat(row):
        return {
            "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["prompt"] + " "}]
        }

    made("0", dataset={"path": "questions.csv", "system_prompt": "Be brief."})
    other_file = made("1", held_out="b", dataset={"path": "more_columns.csv"})
    sft = made("2", held_out="c", algo={"_target_": "exp.algos.offline.sft.SFT"}, format_version=2)
    rewrite(sft, as_chat)
    found = report()
    assert (found["warnings"], found["groups"][2]["scores"]["reward"]["difference"]["n"]) == ([], 6)
    rewrite(other_file, lambda row: {"extra": {"a/expected": "another answer"}})
    made("3", held_out="edited", dataset={"path": "questions.csv", "system_prompt": "Be brief."}, trainer={"beta": 1})
    assert "held-out sets differ, in #2, #4 and" in report()["warnings"][0]


def test_the_page_opens_in_chromium_with_text_as_text(made, tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("EXP_REQUIRE_CHROMIUM"):
        pytest.skip("Chromium is not installed")
    for share in (0, 1):
        made(str(share), [(share, 1), (0.5, 0)], text=HOSTILE, preference=[share, 1 - share], note=f"<b>{share}")
    code = "import sys; from exp.__main__ import main; sys.exit(main(['report', 'runs']) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    quiet = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = ["--headless", *quiet.split(), f"--user-data-dir={tmp_path / 'p'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [chromium, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    page, elements, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, values: elements.append((tag, dict(values))), texts.append
    page.feed(subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout)
    pictures = [values["alt"] for tag, values in elements if tag == "img" and values["src"].startswith("data:")]
    assert pictures == ["a against b", "Training reward", "Reward against KL", "Reply length, in tokens"]
    assert sum(tag in ("img", "script", "link") for tag, _ in elements) == len(pictures)
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\ud83d", "\\ud83d")
    assert "exp report" in texts and shown in texts and any("note=<b>1" in text for text in texts)
