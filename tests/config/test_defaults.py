"""With default settings, a run does what its user meant, or is refused."""

import json
import unicodedata
from functools import cache

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from exp.config.parts import set_settings
from exp.config.scale import plan_batch
from exp.launch.command import Command
from exp.launch.fitting import complete_config, fitted_config
from exp.launch.hardware import declared_machine
from exp.rewards.verifiable import Accuracy
from exp.training.estimates.facts import Facts, PartFacts, ReplyLength
from harness import ONE_DEVICE, complete, compose, read

GUARDED = ["rm", "own_words", "length", "repetition", "relevance"]
SHORT = ["trainer.max_steps=2", "trainer.max_completion_length=5", "trainer.num_generations=4"]
VARIED = ["reward=custom", "reward.custom.function=user_rewards.varied"]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture
def on_rows(policy, tmp_path):
    """The overrides for a file of the tiny prompts with these further columns."""

    def overrides(rows=None, **columns):
        path = write(tmp_path / "rows.jsonl", rows or [{"prompt": prompt, **columns} for prompt in tiny.PROMPTS])
        return ["hardware=cpu", f"model.path={policy}", "dataset=file", f"dataset.path={path}"]

    return overrides


def fitted(*overrides):
    config = compose(*overrides, "dry_run=true")
    return fitted_config(config, declared_machine(config.hardware))


# The demonstration


@pytest.mark.parametrize("command", ["", "algo=grpo reward=rm", "dataset=reviews"])
def test_a_command_without_data_is_the_guarded_demonstration(command):
    config, recipe = (
        complete(*words).model_dump(exclude={"name"}) for words in (command.split(), ["experiment=quickstart"])
    )
    assert config == recipe
    assert list(config["reward"]) == GUARDED and config["reward"]["relevance"]["at_least"] == -5


def test_a_list_of_rewards_with_no_reward_model_adds_to_the_demonstration():
    config = complete("reward=[rm,finished,length]", "reward.length.target=30")
    assert config.dataset.target.endswith("load_reviews") and set(config.reward) == {*GUARDED, "finished"}
    assert config.reward["length"].arguments["target"] == 30


def test_the_label_that_the_user_sets_wins_over_the_demonstrations():
    assert complete().reward["rm"].arguments["label"] == "NEGATIVE"
    assert complete("reward.rm.label=POSITIVE").reward["rm"].arguments["label"] == "POSITIVE"


@pytest.mark.parametrize("command", ["reward=sentiment", "reward.rm.path=someone/judge", "reward=length"])
def test_a_reward_of_the_users_choice_gets_the_complaints(command):
    assert complete(command).dataset.target.endswith("load_complaints")


@pytest.mark.parametrize("algo", ["ppo", "rloo", "gspo"])
def test_the_demonstration_keeps_its_guards_under_other_algorithms(algo):
    assert list(complete(f"algo={algo}").reward) == GUARDED


def test_what_the_user_sets_wins_over_the_demonstration():
    config = complete(
        "trainer.beta=0.02", "trainer.num_train_epochs=1", "reward.relevance.at_least=-2", "model.lora=null"
    )
    assert (config.trainer["beta"], config.trainer["learning_rate"], "max_steps" in config.trainer) == (
        0.02,
        1e-6,
        False,
    )
    assert config.reward["relevance"].at_least == -2


def test_another_model_gets_the_task_without_the_small_models_sizes():
    config = complete("model=llama3.2_1b")
    assert (list(config.reward), config.scale) == (GUARDED, "auto")


@pytest.mark.parametrize("command", ["dataset=gsm8k", "reward=sentiment", "reward.rm.path=someone/judge"])
def test_other_data_or_another_reward_leaves_the_demonstration_behind(command):
    config = complete(command)
    assert (len(config.reward), config.scale, config.dataset.template) == (1, "auto", None)
    assert not config.dataset.target.endswith("load_reviews")


# What data brings


@pytest.mark.parametrize(
    ("columns", "reward", "column"),
    [
        ({"answer": "4"}, "accuracy", "answer"),
        ({"reward_model": {"ground_truth": "4"}}, "accuracy", "reward_model.ground_truth"),
        ({"test_list": ["assert f(1) == 2"], "answer": "def f(x): return 2"}, "code", None),
    ],
)
def test_a_file_with_right_answers_or_tests_brings_its_reward(on_rows, columns, reward, column):
    config = fitted(*on_rows(**columns))
    assert (list(config.reward), config.reward[reward].arguments["column"]) == ([reward], column)


@pytest.mark.parametrize(
    ("columns", "more", "expected"),
    [
        ({}, [], "the reward is yours to choose"),
        ({"answer": "it is a very good day and so we like it"}, [], "the reward is yours to choose"),
        ({}, ["hardware=8xa100", "dry_run=true"], "the reward is yours to choose"),
        ({"answer": "4"}, ["reward=rm"], "reward.rm.path needs a value"),
    ],
)
def test_other_data_with_no_reward_is_refused_and_leaves_nothing(cli, on_rows, tmp_path, columns, more, expected):
    result = cli(*on_rows(**columns), *more)
    assert (result.status, expected in result.err) == (2, True), result.err
    assert not (tmp_path / "outputs").exists()


def test_named_datasets_bring_their_rewards_and_environments():
    assert list(complete("dataset=gsm8k", "hardware=cpu", "scale=full").reward) == ["accuracy"]
    squad = complete("dataset=squad")
    assert (list(squad.reward), squad.env.target) == (["env"], "exp.environments.pruning.ContextPruning")
    assert not complete("dataset=gsm8k", "algo=sft").reward


def test_each_source_of_a_mix_brings_its_own(on_rows, policy, tmp_path):
    sums, code = (
        write(tmp_path / f"{name}.jsonl", [{"prompt": f"{prompt} {word}", **columns} for prompt in tiny.PROMPTS])
        for name, word, columns in [("sums", "so", {"answer": "4"}), ("code", "it", {"test": "assert f(1)"})]
    )
    sources = f"dataset.sources={{a:{{dataset:file,path:{sums}}},b:{{dataset:file,path:{code}}}}}"
    config = fitted(f"model.path={policy}", "dataset=mix", sources)
    assert [source["rewards"] for source in config.dataset.arguments["sources"].values()] == [["accuracy"], ["code"]]


@pytest.mark.parametrize("name", ["math500", "aime"])
@pytest.mark.parametrize("reward", [[], ["reward=accuracy"]])
def test_a_benchmark_is_sampled_and_scored_alike_however_it_is_named(name, reward):
    alone, as_set = (
        complete("algo=eval", f"dataset={name}", *reward),
        complete(f"eval.sets.{name}={{}}").eval.sets[name],
    )
    assert (alone.eval.temperature, alone.eval.max_new_tokens) == (as_set.temperature, as_set.max_new_tokens)
    assert alone.reward["accuracy"].arguments.items() <= as_set.reward["accuracy"].items()
    assert scores(alone, "Add.", "025", r"So \boxed{25}.", "<answer>25</answer>", r"\boxed{26}") == [1, 1, 0]


def test_a_benchmark_takes_none_of_trainings_filters_however_it_is_named():
    filters = "trainer.min_p=0.1", "trainer.top_k=5"
    alone, as_set = complete("algo=eval", "dataset=aime", *filters), complete("eval.sets.aime={}", *filters)
    for sampling in (alone.eval, set_settings(as_set, "aime").eval):
        assert (sampling.min_p, sampling.top_k) == (None, 0)


def scores(config, prompt, answer, *replies):
    reward, n = Accuracy(**config.reward["accuracy"].arguments), len(replies)
    return reward([prompt] * n, list(replies), lambda *_: None, answer=[answer] * n, rendered_prompts=[prompt] * n)


def test_an_answer_needs_no_mark_but_one_in_words_is_asked_for_one(on_rows):
    asked = fitted(*on_rows([{"prompt": rf"{prompt} in \boxed{{}}", "answer": "42"} for prompt in tiny.PROMPTS]))
    assert scores(asked, r"in \boxed{}", "42", r"\boxed{42}", "It is 42") == [1, 1]
    assert scores(fitted(*on_rows(answer="42")), "6 x 7?", "42", r"\boxed{42} or so", "It is 42.", "41") == [1, 1, 0]
    assert r"\boxed{}" in fitted(*on_rows(answer="Paris")).dataset.system_prompt
    own = fitted(*on_rows(answer="Paris"), "dataset.system_prompt=good")
    assert (own.dataset.system_prompt, scores(own, "?", "Paris", "Paris", "Rome")) == ("good", [1, 0])


# Sizes


@cache
def on_gsm8k(*overrides):
    return compose("dataset=gsm8k", *overrides)


def sized(*overrides, prompts=7000, held_out=1319, parameters=135e6, tokens=512):
    part = PartFacts(prompts, held_out, ReplyLength(tokens, 0, "why"), None, False, {}, True, False)
    config = on_gsm8k(*overrides).model_copy(deep=True)
    return complete_config(config, declared_machine(config.hardware), Facts(int(parameters), {"": part}))


def test_a_laptop_gets_minutes_of_work_and_a_node_a_real_run():
    laptop, node = sized("hardware=cpu"), sized("hardware=8xa100", parameters=7e9)
    assert (laptop.trainer["max_steps"], laptop.dataset.eval_size, laptop.eval.max_new_tokens) == (10, 32, 512)
    assert (plan_batch(node.trainer, 8).per_step, node.trainer["max_steps"], node.dataset.eval_size) == (512, 437, None)
    assert node.trainer["learning_rate"] == 1e-5 < sized("hardware=cpu", parameters=2e9).trainer["learning_rate"] < 5e-4
    assert sized("hardware=cpu", "algo=eval").dataset.eval_size is None


@given(
    st.sampled_from(["cpu", "1xa100", "8xa100"]),
    st.sampled_from(["algo=grpo", "algo=ppo", "algo=dapo", "trainer.num_generations=6"]),
    st.integers(64, 1_000_000),
)
def test_fitted_sizes_make_whole_groups_that_the_data_can_fill_and_never_wear_it_out(hardware, choice, prompts):
    config = sized(f"hardware={hardware}", choice, prompts=prompts)
    batch, steps = plan_batch(config.trainer, config.hardware.world_size), config.trainer["max_steps"]
    assert batch.prompts <= prompts and 1 <= steps * batch.per_step / batch.group_size / prompts * 1e9 <= 20e9


def test_the_users_sizes_win_and_the_plan_says_where_the_others_came_from(cli, on_rows):
    result = cli(*on_rows(answer="4"), "trainer.max_steps=7", "dry_run=true")
    assert "7 steps" in result.out and "max_steps" not in result.out and "warning" not in result.out
    assert "what the model's context has room for: trainer.max_completion_length=64" in result.out
    assert "the data's columns call for it: reward.accuracy" in result.out


def test_a_run_that_is_under_way_keeps_its_sizes(cli, on_rows, tmp_path, monkeypatch):
    command = [*on_rows(), *VARIED, "trainer.max_completion_length=4", "run_dir=run"]
    monkeypatch.setattr("exp.training.estimates.sizes._CPU_SAMPLING", 0)
    assert cli(*command).status == 0
    monkeypatch.undo(), monkeypatch.chdir(tmp_path)
    assert (saved(tmp_path / "run")["trainer"]["max_steps"], "already finished" in cli(*command).out) == (5, True)


@pytest.mark.parametrize("algo", ["gspo", "dapo"])
@pytest.mark.parametrize("scale", ["auto", "quick", "full"])
def test_a_sampled_batch_serves_two_steps_whatever_the_accumulation(algo, scale):
    trainer = complete(f"algo={algo}", f"scale={scale}", "trainer.gradient_accumulation_steps=4").trainer
    assert trainer["steps_per_generation"] == 8


def test_a_run_that_never_had_a_gradient_fails_and_exports_nothing(cli, exp, on_rows, tmp_path):
    result = cli(*on_rows(answer="4"), *SHORT, "trainer.save_steps=1", "run_dir=run")
    assert (result.status, "none was rewarded above another" in result.err) == (1, True), result.err
    assert exp("resume", "run").status == 1
    assert read(tmp_path / "run/run.json")["status"] == "failed" and not (tmp_path / "run/final_model").exists()


# What is learnt


def learnt(result):
    return [line.split("and learns ")[1] for line in result.out.splitlines() if "and learns" in line]


def test_sft_learns_every_turn_of_a_conversation_and_only_the_completion_of_a_prompt(cli, on_rows):
    turns = [[("user", p), ("assistant", "good"), ("user", "so"), ("assistant", "bad")] for p in tiny.PROMPTS]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
    whole = cli(*on_rows([{"messages": chat} for chat in chats]), "algo=sft", "dry_run=true")
    apart = cli(*on_rows([{"prompt": chat[:3], "completion": chat[3:]} for chat in chats]), "algo=sft", "dry_run=true")
    assert (learnt(whole), learnt(apart)) == (["'good<end>'", "'bad<end>'"], ["'bad<end>'"])


def test_no_reply_is_learnt_cut(cli, on_rows, tmp_path):
    roomy = tiny.save(tmp_path / "roomy", tiny.causal_lm(max_position_embeddings=2048))
    rows = [{"prompt": p, "completion": "good " * (3000 if n < 3 else 1500)} for n, p in enumerate(tiny.PROMPTS)]
    result = cli(*on_rows(rows), f"model.path={roomy}", "algo=sft", "dry_run=true")
    assert "3 left out (rows longer than trainer.max_length=2048)" in result.out
    assert learnt(result)[0].count("good") == 1500 and learnt(result)[0].endswith("<end>'")


def test_pairs_with_equal_scores_are_left_out_and_counted(cli, on_rows):
    pair = {"chosen": "good", "rejected": "bad", "score_chosen": 8.0}
    rows = [{"prompt": p, **pair, "score_rejected": 8 if n < 5 else 3} for n, p in enumerate(tiny.PROMPTS)]
    assert "5 left out (pairs with equal scores)" in cli(*on_rows(rows), "algo=dpo", "dry_run=true").out


# Scores


def test_held_out_prompts_stay_out_of_training_in_any_case_spacing_or_form(cli, on_rows, tmp_path):
    asked = ["a café day", "the cats", "I like it", "very good"]
    held = [unicodedata.normalize("NFD", asked[0]), asked[1].upper(), asked[2].replace(" ", " \u00a0"), "not asked"]
    path = write(tmp_path / "held.jsonl", [{"prompt": prompt} for prompt in held])
    overrides = [*on_rows([{"prompt": p} for p in asked + tiny.PROMPTS]), *VARIED, "dry_run=true"]
    for way in ([f"dataset.eval_path={path}"], ["eval.sets.a.dataset=file", f"eval.sets.a.path={path}"]):
        assert ", 3 left out (" in cli(*overrides, *way, "dataset.eval_size=2").out


def test_an_instruction_that_rows_share_is_no_repeat_of_a_held_out_prompt(cli, on_rows):
    rows = [{"system": prompt, "prompt": "so it is"} for prompt in tiny.PROMPTS]
    assert "32 prompts to train on, 8 held out\n" in cli(*on_rows(rows), *VARIED, "dry_run=true").out


def test_evaluation_samples_as_training_does():
    config = complete("reward=sentiment", "trainer.temperature=0.6", "trainer.top_p=0.9")
    assert (config.eval.temperature, config.eval.top_p) == (0.6, 0.9)
    assert complete("trainer.temperature=0.6", "eval.temperature=0").eval.temperature == 0


def test_eval_takes_all_rows_but_those_that_the_models_run_trained_on(cli, on_rows, tmp_path):
    task = [*on_rows(), *VARIED, *SHORT, "dataset.system_prompt=cats", "trainer.temperature=0.6", "eval.samples=2"]
    assert cli(*task, "algo=eval", "run_dir=base").status == cli(*task, "run_dir=run").status == 0
    assert read(tmp_path / "base/eval.json")["after"]["reward"]["n"] == 40

    assert cli("algo=eval", "model.path=run", "run_dir=own").status == 0
    assert read(tmp_path / "own/evals/after.jsonl") == read(tmp_path / "run/evals/after.jsonl")

    copy = write(tmp_path / "copy.jsonl", [{"question": p.upper()} for p in [*tiny.PROMPTS, "we", "you"]])
    other = ["algo=eval", "model.path=run", "dataset=file", f"dataset.path={copy}", *VARIED]
    result = cli(*other, "run_dir=other")
    assert "10 prompts, all held out, 32 left out (model.path was trained on them)" in result.out
    assert saved(tmp_path / "other")["dataset"]["system_prompt"] == "cats"


def test_a_later_stage_holds_out_nothing_that_an_earlier_one_trained_on(cli, on_rows, tmp_path):
    data = on_rows(completion="good")
    assert cli(*data, "algo=sft", "dataset.size=10", "run_dir=sft").status == 0
    assert cli(*data, *VARIED, *SHORT, "model.path=sft", "dataset.eval_size=16", "run_dir=grpo").status == 0
    first, both = (np.load(tmp_path / run / "trained_questions.npy") for run in ("sft", "grpo"))
    assert (len(first), len(both)) == (10, 24)  # so none of the 10 is among the 16


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_sft_and_dpo_are_scored_on_named_rewards_as_grpo_is(cli, on_rows, tmp_path, algo):
    task = [*on_rows(chosen="good", rejected="bad"), *VARIED, *SHORT[:2]]
    assert cli(*task, "run_dir=grpo").status == cli(*task, f"algo={algo}", "run_dir=given").status == 0
    assert read(tmp_path / "given/evals/before.jsonl") == read(tmp_path / "grpo/evals/before.jsonl")
    mine, theirs = (read(tmp_path / run / "eval.json") for run in ("given", "grpo"))
    assert mine["fingerprint"] == theirs["fingerprint"] and mine["after"]["metrics"]["loss"]["mean"] > 0


def test_each_source_and_set_keeps_its_own_template(cli, on_rows, policy, tmp_path):
    path, parts = on_rows()[-1].partition("=")[2], {"dataset.sources.a": "cats", "dataset.sources.b": "day"}
    command = [f"model.path={policy}", "dataset=mix", *VARIED, "dry_run=true"]
    for part, word in parts.items():
        (tmp_path / f"{word}.jinja").write_text(f"{word} {word} {{{{ messages[-1].content }}}}")
        command += [f"{part}.dataset=file", f"{part}.path={path}", f"{part}.template={word}.jinja"]
    out = cli(*command, "eval.sets.c.dataset=file", f"eval.sets.c.path={path}", "eval.sets.c.eval_size=2").out
    assert all(
        f"{name}: the policy reads '{start}" in out
        for name, start in [("a", "cats cats"), ("b", "day day"), ("c", "<s>")]
    )


def test_a_later_stage_holds_out_as_many_prompts_as_the_first(cli, on_rows):
    data = on_rows(completion="good")
    assert cli(*data, "algo=sft", "run_dir=sft").status == 0
    assert "32 prompts to train on, 8 held out" in cli("model.path=sft", *VARIED, "dry_run=true").out


def test_sft_is_never_asked_for_a_box_that_its_replies_lack(on_rows):
    config = fitted(*on_rows(answer="Paris"), "algo=sft", "reward=accuracy")
    assert (config.dataset.system_prompt, scores(config, "?", "Paris", "Paris")) == (None, [1])


def test_the_request_for_a_box_is_not_passed_on_to_other_data(cli, on_rows, tmp_path):
    assert cli(*on_rows(answer="Paris"), *VARIED[1:], "reward=[accuracy,custom]", *SHORT, "run_dir=run").status == 0
    assert r"\boxed{}" in saved(tmp_path / "run")["dataset"]["system_prompt"]
    assert (
        complete(f"model.path={tmp_path / 'run'}", "dataset=complaints", "reward=length").dataset.system_prompt is None
    )


def test_a_set_of_another_kind_brings_its_reward_and_gets_the_users_system_prompt(on_rows, cli, tmp_path):
    path = write(tmp_path / "sums.jsonl", [{"prompt": f"we {word}", "answer": "4"} for word in tiny.WORDS])
    command = [
        *on_rows(),
        *VARIED,
        *SHORT,
        "dataset.system_prompt=good",
        "eval.sets.a.dataset=file",
        f"eval.sets.a.path={path}",
    ]
    assert cli(*command, "run_dir=run").status == 0 and "already finished" in cli(*command, "run_dir=run").out
    part = saved(tmp_path / "run")["eval"]["sets"]["a"]
    assert (part["rewards"], part["system_prompt"]) == (["accuracy"], "good")
    assert complete("dataset.system_prompt=good", "eval.sets.ifeval={}").eval.sets["ifeval"].system_prompt is None


def test_a_folders_test_split_is_what_is_held_out(cli, on_rows, tmp_path):
    (tmp_path / "data").mkdir()
    for name, prompts in {"train": tiny.PROMPTS, "test": tiny.PROMPTS[:5]}.items():
        write(tmp_path / f"data/{name}.jsonl", [{"prompt": prompt} for prompt in prompts])
    command = [*on_rows(), *VARIED, "dataset.path=data", "dry_run=true"]
    assert "35 prompts to train on, 5 held out, 5 left out" in cli(*command).out
    assert "5 prompts, all held out" in cli(*command, "algo=eval").out
    assert "40 prompts, all held out" in cli(*command, "algo=eval", "dataset.split=train").out


def test_a_system_message_that_all_rows_share_is_the_exports_default(cli, on_rows, tmp_path):
    command = [*on_rows(system="cats day", completion="good"), "algo=sft"]
    assert cli(*command, "dry_run=true").out.count("cats day") == 1
    assert cli(*command, "run_dir=run").status == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/final_model")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "so"}], tokenize=False).count("cats day") == 1


def test_warm_up_follows_the_users_length():
    assert [sized("hardware=8xa100", f"trainer.max_steps={n}").trainer["warmup_steps"] for n in (8, 50)] == [0, 5]


def test_a_sweep_over_the_temperature_evaluates_all_jobs_alike(small, tmp_path):
    configs = []
    Command(
        ["-m", *small, "trainer.temperature=0.5,2", "dry_run=true"],
        lambda config: configs.append(complete_config(config, ONE_DEVICE)),
    ).execute()
    assert [config.eval.temperature for config in configs] == [1, 1]
