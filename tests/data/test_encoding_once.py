"""A prompt is rendered and tokenized once for all of its replies."""

from unittest import mock

import tiny
from exp.algos.offline.dpo import Pairs
from exp.config.schema import DatasetConfig
from exp.data.chat.encoding import PromptEncoder


def new_encoder():
    return PromptEncoder(tiny.tokenizer(), DatasetConfig.model_validate({"_target_": ""}))


def test_a_pairs_prompt_is_tokenized_once():
    encoder = new_encoder()
    record = {"prompt": [{"role": "user", "content": "cats like a day"}], "chosen": "very good", "rejected": "bad"}
    with mock.patch.object(encoder, "tokenize", wraps=encoder.tokenize) as tokenize:
        columns = Pairs(encoder, 100)(record)
    assert sum("cats" in text for call in tokenize.call_args_list for text in call.args[0]) == 1
    texts = {"prompt": "<s> user cats like a day <end> assistant", "chosen": "very good <end>", "rejected": "bad <end>"}
    for name, text in texts.items():
        assert columns[f"{name}_ids"] == encoder.tokenizer.encode(text, add_special_tokens=False)


def test_what_a_caller_changes_in_place_is_not_kept():
    encoder, prompt = new_encoder(), [{"role": "user", "content": "good"}]
    encoder.encode(prompt).clear()
    assert encoder.encode(prompt) == new_encoder().encode(prompt)
    prompt[0]["content"] = "bad"
    assert encoder.encode(prompt) == new_encoder().encode(prompt)
