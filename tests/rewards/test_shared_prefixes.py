"""Judges and reward models read what their texts share once, and score each as if it were alone."""

import pytest
import torch

import judges
import tiny
from exp.models.source import find_source
from exp.rewards.judge.local import LocalJudge
from exp.rewards.judge.questions import Fence, to_score
from exp.rewards.model import BatchedClassifier

WINDOWED = {"kind": "mistral", "sliding_window": 20}
RESCALED = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}}


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize(("changes", "shares"), [({}, True), (WINDOWED, True), (RESCALED, False)])
def test_a_judge_reads_the_rubric_and_each_conversation_once(tmp_path, changes, shares):
    model = judges.random_judge(**changes)
    source = find_source("reward.judge", str(judges.save(tmp_path, model)), None, False)
    judge = LocalJudge(source, torch.device("cpu"), "float32", 4, 0, {}, ["bad", "good"])
    talks = [Fence().conversation([{"role": "user", "content": f"{word} day " * 50}]) for word in ("a", "the")]
    questions = [to_score("so good " * 50, talk, reply, "12", False) for talk in talks for reply in ("I", "we", "it")]
    alone = [answer for question in questions for _, answer in judge.answers([question])]
    counts = count_tokens(judge.model)
    assert [answer for _, answer in judge.answers(questions)] == alone
    verdicts, total = judge.tokenizer.convert_tokens_to_ids(["▁bad", "▁good"]), 0
    for question, answer in zip(questions, alone, strict=True):
        ids = judge.tokenizer.encode(judge.rendered(question) + " Verdict:", add_special_tokens=False)
        expected = model(torch.tensor([ids])).logits[0, -1].softmax(-1)[verdicts]
        assert answer.probabilities == pytest.approx(expected.tolist(), abs=1e-6)
        total += len(ids)
    assert sum(counts) <= total - (5 + 4) * 100 if shares else sum(counts) == total


@pytest.mark.parametrize(("pad", "at_last_token"), [(None, False), (2, False), (2, True)])
@pytest.mark.parametrize("changes", [{}, WINDOWED])
def test_a_reward_model_reads_each_prompt_once(changes, pad, at_last_token):
    model = tiny.classifier(labels=("a", "b"), pad_token_id=pad, **changes)
    texts = [[1, *[word] * 30, *reply] for reply in ([8, 2], [9, 8, 2], [10], [8, 2]) for word in (11, 12)]
    classifier = BatchedClassifier(model, 16, at_last_token, {"input_ids": [1, 8, 9]})
    classifier.logits([{"input_ids": [1, 8]}])
    counts = count_tokens(model)
    logits = classifier.logits([{"input_ids": ids} for ids in texts])
    assert sum(counts) <= 1 + 2 * (30 + 6)
    model.config.pad_token_id = None if at_last_token else pad
    torch.testing.assert_close(logits, torch.cat([model(torch.tensor([ids])).logits for ids in texts]).detach())
