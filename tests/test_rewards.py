import pytest
import torch

import tiny
import user_rewards
from exp.errors import UserError
from exp.rewards import model as reward_model
from exp.rewards.combined import Reward, Rewards
from exp.rewards.inputs import InputEncoder
from exp.rewards.model import RewardModel
from exp.rollout.record import Rollout
from harness import complete

CPU = torch.device("cpu")
PROMPTS, REPLIES = ["the day", "I like cats and so", "a"], ["good", "very bad day it was", ""]


def load(tmp_path, model, tokenizer=None, **settings):
    return RewardModel(str(tiny.save(tmp_path, model, tokenizer)), device=CPU, **settings)


def by_hand(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def rollouts(*texts):
    return [Rollout((1,), (5,), (True,), 0, "length", text) for text in texts]


@pytest.mark.parametrize("pad_id", [None, 0, 4])
def test_a_chat_reward_model_scores_as_it_would_one_conversation_at_a_time(tmp_path, pad_id):
    model, tokenizer = tiny.classifier(pad_token_id=pad_id), tiny.tokenizer(pad=None, words=tiny.WORDS[::-1])
    expected = []
    for prompt, reply in zip(PROMPTS, REPLIES, strict=True):
        conversation = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        ids = tokenizer.apply_chat_template(conversation)["input_ids"]
        assert ids.count(tokenizer.bos_token_id) == 1
        expected.append(by_hand(model, ids)[0].item())
    assert load(tmp_path, model, tokenizer)(PROMPTS, REPLIES) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("form", "prompt", "tokens"),
    [
        ("chat", "the day", "<s> ▁user ▁the ▁day <end> ▁assistant ▁good <end>"),
        ("text", "the day", "<s> ▁the ▁day ▁good"),
        ("text", "<s> the day", "<s> ▁the ▁day ▁good"),
        ("pair", "the day", "<s> ▁the ▁day </s> ▁good"),
        ("reply", "the day", "<s> ▁good"),
    ],
)
def test_each_form_has_exactly_one_bos(form, prompt, tokens):
    tokenizer = tiny.tokenizer()
    encoding, cut = InputEncoder(tokenizer, form, 64).encode(prompt, "good")
    assert (tokenizer.convert_ids_to_tokens(encoding["input_ids"]), cut) == (tokens.split(), False)


def test_a_long_input_loses_the_start_of_its_prompt():
    tokenizer = tiny.tokenizer()
    encoding, cut = InputEncoder(tokenizer, "pair", 5).encode("I like the cats", "very good")
    assert (tokenizer.convert_ids_to_tokens(encoding["input_ids"]), cut) == ("<s> ▁cats </s> ▁very ▁good".split(), True)


def test_label_and_score_pick_the_output(tmp_path):
    model, tokenizer = tiny.classifier(labels=("sad", "glad")), tiny.tokenizer()
    logits = by_hand(model, tokenizer("good")["input_ids"])
    glad = load(tmp_path, model, input="reply", label="glad", score="probability")
    assert glad(["a"], ["good"]) == pytest.approx([logits.softmax(-1)[1].item()])
    assert load(tmp_path, model, input="reply", label=0)(["a"], ["good"]) == pytest.approx([logits[0].item()])
    with pytest.raises(UserError, match=r"reward.rm.label.*sad, glad"):
        load(tmp_path, model)


def test_another_path_does_not_inherit_how_the_default_is_read(tmp_path):
    assert reward_model._KNOWN_USAGE[complete().reward["rm"].arguments["path"]].form == "reply"
    tiny.save(tmp_path, tiny.classifier(), tiny.tokenizer(chat=False))
    reward = RewardModel(**complete(f"reward.rm.path={tmp_path}").reward["rm"].arguments, device=CPU)
    assert reward.description.endswith("reads prompt and reply as one text; logit")
    first, second = reward(["the day", "the cats"], ["good", "good"])
    assert first != second


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    with pytest.raises(UserError, match="give a sequence classifier"):
        load(tmp_path / "lm", tiny.causal_lm())
    with pytest.raises(UserError, match="scores would be random"):
        load(tmp_path / "trunk", tiny.classifier().model)


def test_a_custom_class_is_used(tmp_path):
    plain = load(tmp_path, tiny.classifier())(PROMPTS, REPLIES)
    doubled = load(tmp_path, tiny.classifier(), model_class="tiny.DoubledClassifier")(PROMPTS, REPLIES)
    assert doubled == pytest.approx([2 * score for score in plain])


def test_a_function_gets_replies_in_the_form_of_their_prompts():
    seen = []
    rewards = Rewards([Reward("spy", 1, lambda completions, answer: seen.append((completions, answer)) or [0])])
    rewards.score([{"prompt": "a", "answer": "007"}], rollouts("b"))
    rewards.score([{"prompt": [{"role": "user", "content": "a"}], "answer": 1}], rollouts("b"))
    assert seen == [(["b"], ["007"]), ([[{"role": "assistant", "content": "b"}]], [1])]


def test_the_total_is_weighted_and_ignores_what_is_only_logged():
    rewards = Rewards([Reward("a", 2, user_rewards.asynchronous), Reward("b", 0, user_rewards.constant)])
    (scores,) = rewards.score([{"prompt": "p"}], rollouts("abc"))
    assert (scores, rewards.total(scores)) == ({"a": 3, "b": 1}, 6)
    assert rewards.total({"a": None, "b": 1}) is None


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1], "1 values for 2"), (1.0, "must return a list"), ("12", "must"), ([0, 1e999], "infinity")],
)
def test_a_wrong_return_value_names_the_reward(values, expected):
    with pytest.raises(UserError, match=f"reward.mine returned.*{expected}"):
        Rewards([Reward("mine", 1, lambda **_: values)]).score([{"prompt": "p"}] * 2, rollouts("a", "b"))
