import json

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

import tiny
from exp.config.components import checked
from exp.config.schema import DatasetConfig
from exp.data.complaints import load_complaints
from exp.data.encoding import PromptEncoder
from exp.data.files import load_file
from exp.data.splits import load_splits
from exp.errors import UserError

ROWS = [{"prompt": "a day", "answer": "007"}, {"prompt": "the cats", "note": 1}]
READ = [{"prompt": "a day", "answer": "007", "note": None}, {"prompt": "the cats", "answer": None, "note": 1}]
ENCODER = PromptEncoder(tiny.tokenizer(chat=False))


def listed(prompts):
    return [{"prompt": prompt} for prompt in prompts]


def split(prompts, room=None, **settings):
    return load_splits(DatasetConfig(_target_="test_data.listed", prompts=prompts, **settings), ENCODER, room)


def test_every_file_form_gives_the_same_rows(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    (tmp_path / "b.jsonl").write_text("\r\n\r\n".join(map(json.dumps, ROWS)), encoding="utf-8-sig")
    (tmp_path / "c.json").write_text("\n".join(map(json.dumps, ROWS)), encoding="utf-16")
    Dataset.from_list(READ).save_to_disk(tmp_path / "d")
    DatasetDict(train=Dataset.from_list(READ), test=Dataset.from_list(READ[:1])).save_to_disk(tmp_path / "e")
    for path in tmp_path.iterdir():
        assert load_file(path).to_list() == READ


def test_an_instruction_keeps_its_input(tmp_path):
    path = tmp_path / "alpaca.json"
    path.write_text(json.dumps([{"instruction": "Fix it", "input": "teh"}, {"instruction": "Sing", "input": ""}]))
    assert list(load_file(path)["prompt"]) == ["Fix it\n\nteh", "Sing"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ('{"prompt": "a"}\n{"question": "b"}', "line 2 has no prompt or instruction column, only .'question'"),
        ('[{"prompt": "a"}, {"prompt": " "}]', "row 2: the prompt is ' '"),
        ('[{"prompt": "a"}, {"prompt": [{"role": "user", "content": "b"}]}]', "row 2: some prompts are text"),
        ('[{"prompt": "a", "x": 1}, {"prompt": "b", "x": "y"}]', "column 'x'"),
        ('["a"]', "row 1: expected an object"),
        ("", "no rows"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, expected):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(UserError, match=expected):
        load_file(tmp_path / "bad.json")


@given(st.lists(st.sampled_from(tiny.PROMPTS[:12]), min_size=1).map(lambda more: more + tiny.PROMPTS[:4]))
def test_no_prompt_is_on_both_sides_and_every_row_is_accounted_for(prompts):
    splits = split(prompts, eval_size=3, size=5)
    held_out = list(splits.held_out["prompt"])
    assert len(set(held_out)) == 3
    assert not set(held_out) & set(splits.train["prompt"])
    assert len(splits.train) + 3 + sum(splits.left_out.values()) == len(prompts)
    assert [prompts[row] for row in splits.held_out_ids] == held_out


def test_the_held_out_set_follows_the_dataset_seed_and_not_the_size():
    fingerprint = split(tiny.PROMPTS).fingerprint
    assert split(tiny.PROMPTS, size=4).fingerprint == fingerprint != split(tiny.PROMPTS, seed=1).fingerprint


def test_a_long_prompt_is_an_error_unless_a_limit_is_set():
    prompts = [*tiny.PROMPTS, "cats " * 50]
    with pytest.raises(UserError, match=r"row 41 has 51 tokens.*max_prompt_tokens=20"):
        split(prompts, room=20)
    assert "1 left out (over dataset.max_prompt_tokens=20)" in split(prompts, room=20, max_prompt_tokens=20).describe()


@pytest.mark.parametrize(
    ("form", "prompt", "tokens"),
    [
        ("text", "a day", "<s> ▁a ▁day"),
        ("text", "<s> a day", "<s> ▁a ▁day"),
        ("auto", "a day", "<s> ▁user ▁a ▁day <end> ▁assistant"),
        ("chat", [{"role": "system", "content": "so"}], "<s> ▁system ▁so <end> ▁assistant"),
        ("chat", [{"role": "assistant", "content": "so"}], "<s> ▁assistant ▁so"),
    ],
)
def test_a_prompt_has_exactly_one_bos(form, prompt, tokens):
    encoder = PromptEncoder(tiny.tokenizer(), form)
    assert encoder.tokenizer.convert_ids_to_tokens(encoder.encode(prompt)) == tokens.split()


def test_messages_need_a_chat_template():
    with pytest.raises(UserError, match="chat template"):
        ENCODER.encode([{"role": "user", "content": "a"}])


def test_the_shipped_prompts_are_distinct():
    assert len({row["prompt"] for row in load_complaints()}) == 160


def sized(size=10, seed=0):
    return [{"prompt": "a " * n + "day", "seed": seed} for n in range(size)]


def test_a_source_with_its_own_size_and_seed_gets_the_datasets():
    config = checked(DatasetConfig(_target_="test_data.sized", size=30, seed=3, eval_size=2), "dataset")
    assert list(load_splits(config, ENCODER, None).train["seed"]) == [3] * 28
