"""What is saved behaves as what was trained: tied embeddings, added tokens and stop tokens."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

import tiny
from as_trained import assert_saved_as_trained, loader, logits, recording
from exp.models.tokenizer import declared_end_ids
from exp.rollout.fast_layers import replaced_forwards
from exp.rollout.fused_linears import fused_linears
from harness import read
from loading import write

END = tiny.SPECIAL.index("<end>")
TOKENS = "model.lora.tokens=['<end>']"
TWO_REWARDS = ["reward=[custom,length]", "reward.custom.function=user_rewards.varied", "eval.grid=2"]


@pytest.fixture(autouse=True)
def recorded():
    with recording():
        yield


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tied"), tiny.causal_lm(tie_word_embeddings=True))


@pytest.fixture
def stage(cli, tmp_path):
    write(tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": "very good", "rejected": "bad"} for p in tiny.PROMPTS])

    def call(model, *overrides, name="run"):
        data = ["dataset=file", "dataset.path=pairs.jsonl", "dataset.eval_size=2", "trainer.learning_rate=0.01"]
        call.last = cli("hardware=cpu", "algo=sft", f"model.path={model}", *data, f"run_dir={name}", *overrides)
        assert call.last.status == 0, call.last.err
        return tmp_path / name

    return call


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("setting", ["model.lora.targets=[embed_tokens,q_proj]", TOKENS])
def test_tied_embeddings_are_saved_as_trained(stage, tied, setting, merge):
    first = stage(tied, setting, "model.lora.end_token=false", f"export.merge={merge}")
    assert_saved_as_trained(first, tied)
    if not merge:
        assert_saved_as_trained(stage(first, "model.lora=null", name="later"), tied)


@pytest.mark.parametrize("algo", ["grpo", "ppo"])
def test_tokens_train_on_policy_against_the_untouched_reference(run, tied, algo):
    folder = run(f"algo={algo}", f"model.path={tied}", TOKENS, "trainer.learning_rate=0.01")
    assert_saved_as_trained(folder, tied)
    rows = loader(folder).load_start().lm_head.weight != loader(tied).load_start().lm_head.weight
    assert rows.any(1).nonzero().tolist() == [[END]]


def foreign_adapter(base, folder, added=0, **settings):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    if added:
        tokenizer.add_tokens([f"<new{n}>" for n in range(added)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings))
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name or "tokens_delta" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    tiny.save(folder, adapted, tokenizer)
    return adapted


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "added": 2},
        {"target_modules": ["q_proj"], "added": 2, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "added": 2, "trainable_token_indices": [25, 26]},
    ],
)
def test_an_adapter_from_elsewhere_is_trained_on_from_as_it_is(stage, tied, tmp_path, settings):
    expected = logits(foreign_adapter(tied, tmp_path / "adapter", **settings))
    stage("adapter", "dry_run=true")
    saved = stage("adapter", "trainer.learning_rate=0", "trainer.max_steps=1") / "final_model"
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(saved)), expected, atol=1e-4, rtol=1e-4)


def test_the_sampler_does_not_fold_an_output_layers_adapter_into_the_embeddings(tied, tmp_path):
    adapted = foreign_adapter(tied, tmp_path, target_modules=["lm_head", "q_proj"])
    expected = logits(adapted)
    with torch.no_grad(), replaced_forwards(fused_linears(adapted, torch.float32)):
        torch.testing.assert_close(logits(adapted), expected, atol=1e-5, rtol=0)


def test_a_soup_of_adapters_on_a_tied_output_layer(run, tied, tmp_path):
    first, second = (foreign_adapter(tied, tmp_path / name, target_modules=["lm_head"]) for name in "ab")
    first.save_pretrained(tmp_path / "a", save_embedding_layers=False)
    second.save_pretrained(tmp_path / "b", save_embedding_layers=False)
    soup = ["algo=soup", "algo.runs=[a,b]", "preference=0.25", "export.merge=true", *TWO_REWARDS]
    saved = AutoModelForCausalLM.from_pretrained(run(*soup, f"model.path={tied}") / "final_model")
    torch.testing.assert_close(logits(saved), 0.25 * logits(first) + 0.75 * logits(second), atol=1e-5, rtol=0)


@pytest.mark.parametrize("setting", ["export.merge=false", "export.merge=true", "model.lora=null"])
def test_stop_tokens_are_saved_and_read_back(run, setting):
    folder = run(setting, "trainer.generation_kwargs.eos_token_id=9", "trainer.max_steps=1")
    assert GenerationConfig.from_pretrained(folder / "final_model").eos_token_id == [2, END, 9]
    for path in (folder, folder / "checkpoints" / "checkpoint-1"):
        assert declared_end_ids(loader(path).source) == {2, END, 9}


def test_a_model_with_sampling_settings_that_transformers_will_not_save_is_saved(run, tmp_path):
    folder = tiny.save(tmp_path / "base", tiny.causal_lm())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.6}))
    saved = run(f"model.path={folder}", "export.merge=true", "trainer.max_steps=1") / "final_model"
    assert read(saved / "generation_config.json")["eos_token_id"] == [2, END]


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_base_model_learns_to_stop(stage, exp, tmp_path, is_tied):
    model = tiny.causal_lm(tie_word_embeddings=is_tied)
    model.lm_head.weight.data[END] = model.lm_head.weight.data[0]  # untrained rows are alike, and a tie goes to 0
    base, steps = tiny.save(tmp_path / "base", model), ["trainer.max_steps=40"]

    def replies(folder):
        rows = exp("generate", folder, "--file", "pairs.jsonl", "--temperature", 0, "--max-new-tokens", 6).out
        return {(row["completion"].strip(), row["stop"]) for row in map(json.loads, rows.splitlines())}

    unfixed = stage(base, *steps, "model.lora.end_token=false", name="unfixed")
    assert {stop for _, stop in replies(unfixed)} == {"length"}
    fixed = stage(base, *steps, name="fixed")
    assert "warning" not in stage.last.out
    assert replies(fixed) == {("very good", "end_token")}
    model = AutoModelForCausalLM.from_pretrained(fixed / "final_model")
    asked = torch.tensor([tiny.tokenizer().encode("user a day <end> assistant")])
    assert tiny.tokenizer().decode(model.generate(asked, do_sample=False)[0, asked.shape[1] :]) == "very good<end>"


@pytest.mark.parametrize("targets", ["[q_proj,embed_tokens]", "embed_tokens", "'.*(embed_tokens|q_proj)'"])
def test_targets_that_keep_the_end_from_being_learnt_are_refused(stage, tied, targets):
    with pytest.raises(AssertionError, match=r"reaches model\.embed_tokens"):
        stage(tied, f"model.lora.targets={targets}", "dry_run=true")
    assert stage.last.status == 2


def test_a_soup_averages_the_trained_rows(run, stage, tied):
    models = [loader(stage(tied, f"seed={seed}", name=name)).load_start() for seed, name in enumerate("ab")]
    soup = run("algo=soup", "algo.runs=[a,b]", "preference=0.25", *TWO_REWARDS, f"model.path={tied}", name="soup")
    first, second = (model.lm_head.weight[END] for model in models)
    assert not torch.equal(first, second)
    torch.testing.assert_close(loader(soup).load_start().lm_head.weight[END], 0.25 * first + 0.75 * second)


def test_a_token_that_the_model_lacks_is_refused_where_it_stands(cli, small, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"])
    model = f"model.path={tiny.save(tmp_path / 'base', tiny.causal_lm(), tokenizer)}"
    result = cli(*small, model, "dry_run=true")
    assert (result.status, "<image>" in result.out) == (0, False), result.err
    write(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in [*tiny.PROMPTS, "a <image> day"]])
    result = cli(*small, model, "dataset.path=rows.jsonl", "dry_run=true")
    assert (result.status, "41: it holds <image>, which model.path has no" in result.err) == (2, True), result.err


@pytest.mark.parametrize("algo", [["algo=dpo"], ["algo=ric", *TWO_REWARDS]])
def test_dpo_and_ric_train_the_end_too_unless_the_model_stops_there(stage, policy, tmp_path, algo):
    stage(policy, *algo, "dry_run=true")
    assert "trains the embeddings of <end>" in stage.last.out and "reaches 14 layers" in stage.last.out
    stage(tiny.save(tmp_path / "chat", tiny.causal_lm(eos_token_id=[2, END])), *algo, "dry_run=true")
    assert "trains the embeddings" not in stage.last.out


@pytest.mark.parametrize("algo", ["dpo", "reward_model"])
def test_tokens_train_from_preferences(stage, policy, algo):
    folder = stage(policy, f"algo={algo}", TOKENS)
    evaluation = read(folder / "eval.json")
    before, after = (evaluation[moment]["metrics"]["margin"]["mean"] for moment in ("before", "after"))
    assert before == pytest.approx(0, abs=1e-5) and after > 0.01
