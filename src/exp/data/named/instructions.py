"""`dataset=instructions`, which adds verifiable constraints to another dataset's prompts, and `dataset=ifeval`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from exp.config.components import import_object
from exp.config.parts import data_key
from exp.config.rules import Rules
from exp.data.chat.transcripts import ASSISTANT, HUMAN, RAW_PROMPT, is_transcript
from exp.data.files import load_benchmark
from exp.data.files.locations import DataPath
from exp.data.named.constraints import KINDS, Constrained, Constraints, Kinds, conflict
from exp.data.named.rewriting import Reply, are_followed, fitted, rewritten
from exp.data.records import Text, as_plain, as_reply, final_message, is_prefilled, sampled_stop, thought_of
from exp.data.rows import BadRow, Example, Kind, LeftOut, Record, Row, Source, Table, written_out
from exp.data.splits import as_source
from exp.data.thoughts import without_thoughts
from exp.errors import UserError
from exp.verifiers.ifeval import BadInstruction, Instruction, require_checkers

IDS, ARGUMENTS = "instruction_id_list", "kwargs"
_TITLE = "detectable_format:title"
_ATTEMPTS = 20  # at drawing constraints that a reply can follow


def load_instructions(
    prompts: str,
    loader: dict[str, str],
    kinds: Kinds | None = None,
    hold_out: Kinds | None = None,
    min_instructions: PositiveInt = 1,
    max_instructions: PositiveInt = 3,
    max_words: Annotated[int, Field(ge=20)] = 60,
    variants: PositiveInt = 1,
    seed: int = 0,
    *,
    setting: str = "dataset",
    **settings: Any,
) -> Source:
    """Constraints of IFEval's 25 kinds, in model-written wording, are added to the user's last message.

    They are drawn from `dataset.seed` and the prompt's text. A prompt never gets two that conflict, though one may
    conflict with what the prompt itself asks.

    For `algo=sft` the rows need replies. Simple rules put each reply into the form that is asked for: they change its
    case, drop its commas, divide it, end it sooner, or add a title. Constraints are drawn until the reply passes all
    their checks, so a kind with no rule, such as a keyword, appears only where the reply happens to follow it. A reply
    with code or a table is never changed, and any other loses quotation marks around its whole. A row may have
    instructions already, if `algo=pairs` answered this dataset. It is kept if its reply follows them, and gets further
    ones where they fit. A reply that was cut off gets only constraints that need no end, and is learnt only with
    `algo.keep_unfinished`, unless it is running text that a limit on its length ends at a sentence.

    The kinds, by family:

    - `keywords`: `existence`, `frequency`, `forbidden_words`, `letter_frequency`
    - `length_constraints`: `number_words`, `number_sentences`, `number_paragraphs`, `nth_paragraph_first_word`
    - `detectable_format`: `number_bullet_lists`, `number_highlighted_sections`, `multiple_sections`, `json_format`,
      `title`, `constrained_response`
    - `detectable_content`: `number_placeholders`, `postscript`
    - `change_case`: `english_lowercase`, `english_capital`, `capital_word_frequency`
    - `combination`: `two_responses`, `repeat_prompt`
    - `startend`: `end_checker`, `quotation`
    - `punctuation`: `no_comma`
    - `language`: `response_language`

    Args:
        prompts: The choice of dataset that gives the prompts. Its keys go beside these, and its system prompt is not
            used. `null` takes `file` if there is a `path`, and otherwise `complaints`.
        kinds: The kinds or families to draw from, such as `[no_comma,title,keywords]`. `null` takes all.
        hold_out: Kinds that are never drawn. Hold some out to see whether the model follows instructions that it was
            not trained on.
        min_instructions: The fewest constraints in a prompt.
        max_instructions: The most constraints in a prompt.
        max_words: The most words that a constraint asks for. Allow about two tokens a word in
            `trainer.max_completion_length`.
        variants: Copies of each prompt, with different constraints. They stay on one side of the held-out split, and
            `eval_size` counts them as one.
        loader: Filled in by the run, with the `_target_` of `prompts`.
    """
    if not (used := [kind for kind in (KINDS if kinds is None else kinds) if kind not in (hold_out or ())]):
        raise UserError(
            f"{data_key()}.kinds and {data_key()}.hold_out leave no kind of instruction. Hold fewer out, or add kinds."
        )
    if min_instructions > max_instructions:
        raise UserError(
            f"{data_key()}.min_instructions is above {data_key()}.max_instructions={max_instructions}. Lower it."
        )
    require_checkers()
    load = import_object(loader["_target_"], f"{data_key()}.prompts")
    shared = {n: v for n, v in {"seed": seed, "setting": setting}.items() if n in inspect.signature(load).parameters}
    source = as_source(load(**settings, **shared))
    if source.curriculum:
        raise UserError(f"dataset=instructions can't follow {prompts}'s curriculum. Set {data_key()}.curriculum=false.")
    constraints = Constraints(used, min_instructions, max_instructions, max_words, held_out=hold_out or ())
    return replace(
        source,
        variants=partial(_constrained, constraints, [f"{seed} {number}" for number in range(variants)]),
        one_prompt_per_group=source.one_prompt_per_group and variants == 1,
    )


def _constrained(
    constraints: Constraints, seeds: Sequence[str], example: Example, kind: Kind, rules: Rules
) -> list[Example]:
    constraints = replace(constraints, is_varied=rules.varies_wording)
    record, prompt = example.record, example.record["prompt"]
    if kind == "pair":
        raise UserError("dataset=instructions has no pairs. Have them written with algo=pairs.")
    if record.get(IDS) and kind != "demonstration":
        raise UserError(
            f"The prompts have instructions already, in {IDS}. If they are IFEval's, name dataset=ifeval in eval.sets "
            "and train on others. If they are your own, use dataset=file."
        )
    drawn = (_demonstrations if kind == "demonstration" else _prompts)(record, constraints, seeds)
    if not (different := {as_plain(each["prompt"]): each for each in drawn}):
        raise LeftOut(
            "replies that follow none of the constraints drawn for them"
            if kind == "demonstration"
            else f"fewer than {data_key()}.min_instructions={constraints.fewest} of the kinds suit them and each other"
        )
    group = example.group or as_plain(prompt)
    return [replace(example, record=each, group=group, question=prompt) for each in different.values()]


def _prompts(record: Record, constraints: Constraints, seeds: Sequence[str]) -> Iterator[Record]:
    drawn = (constraints.add_to(_request(record["prompt"]), seed) for seed in seeds)
    return (_with(record, constrained) for constrained in drawn if constrained)


def _demonstrations(record: Record, constraints: Constraints, seeds: Sequence[str]) -> Iterator[Record]:
    """Each with the first constraints drawn that its reply follows, once that is put into their form."""
    request, message = _request(record["prompt"]), final_message(record["completion"])
    text = (message.get("content") or "").strip()
    has_thought = thought_of(message) or without_thoughts(text) != text
    if has_thought or message.get("tool_calls") or is_prefilled(record["prompt"]) or not (text and request.strip()):
        raise LeftOut("rows that are not a request in words and a whole reply with no thought or tool call")
    reply = Reply(text, is_finished=sampled_stop(record, "completion") != "length")
    own = _own_instructions(record, reply, constraints.held_out)
    for seed in seeds:
        for added in _additions(constraints, own, request, seed, text):
            asked = [*own, *map(Instruction.read, added.kinds, added.arguments)]
            if made := rewritten(reply, request, asked):
                whole = Constrained(added.request, [each.kind for each in asked], [dict(e.arguments) for e in asked])
                stop = {"completion_stop": "end_token"} if made.is_finished != reply.is_finished else {}
                yield {**_with(record, whole), "completion": as_reply({**message, "content": made.text}), **stop}
                break


def _own_instructions(record: Record, reply: Reply, held_out: Sequence[str]) -> list[Instruction]:
    if not record.get(IDS):
        return []
    try:
        own = read_instructions(record[IDS], record.get(ARGUMENTS))
    except BadInstruction as problem:
        raise BadRow(f"it {problem}") from None
    if any(each.kind in held_out for each in own):
        raise LeftOut(f"rows with an instruction in {data_key()}.hold_out")
    if not ((start := fitted(reply, own)) and are_followed(own, start.text)):
        raise LeftOut("replies that don't follow their row's own instructions")
    return own


def _additions(
    constraints: Constraints, own: Sequence[Instruction], request: str, seed: str, reply: str
) -> Iterator[Constrained]:
    """To try in turn. A row with instructions of its own may go without, and gets no title made of their words."""
    fitting = [kind for kind in constraints.kinds if not any(conflict(kind, e.kind) or kind == _TITLE for e in own)]
    further = replace(constraints, kinds=fitting)
    for attempt in range(_ATTEMPTS):
        if not (added := further.add_to(request, f"{seed} {attempt}", reply)):
            break
        yield added
    if own:
        yield Constrained(request, [], [])


def read_instructions(kinds: Any, arguments: Any) -> list[Instruction]:
    """From a row's two cells."""
    kinds, arguments = as_list(kinds), as_list(arguments)
    if not (isinstance(kinds, list) and kinds):
        raise BadInstruction(f"has no list in {IDS}. Fill it in, or remove the row.")
    if not (isinstance(arguments, list) and len(arguments) == len(kinds)):
        raise BadInstruction(f"needs a list in {ARGUMENTS}, with an object for each of its instructions.")
    return list(map(Instruction.read, kinds, arguments))


def _with(record: Record, constrained: Constrained) -> Record:
    texts = {name: _asking(record[name], constrained.request) for name in ("prompt", RAW_PROMPT) if record.get(name)}
    return {**record, **texts, IDS: constrained.kinds, ARGUMENTS: constrained.arguments}


def _request(prompt: Text) -> str:
    """What the user said last."""
    if isinstance(prompt, str):
        return prompt.rpartition(HUMAN)[2].partition(ASSISTANT)[0] if is_transcript(prompt) else prompt
    return str(prompt[_last_from_user(prompt)]["content"])


def _asking(prompt: Text, request: str) -> Text:
    if not isinstance(prompt, str):
        place = _last_from_user(prompt)
        return [*prompt[:place], {**prompt[place], "content": request}, *prompt[place + 1 :]]
    if not is_transcript(prompt):
        return request
    earlier, _, last = prompt.rpartition(HUMAN)
    return f"{earlier}{HUMAN} {request}{ASSISTANT}{last.partition(ASSISTANT)[2]}"


def _last_from_user(messages: Sequence[Mapping[str, Any]]) -> int:
    if not (places := [place for place, message in enumerate(messages) if message["role"] == "user"]):
        raise BadRow("the conversation has no message from the user to add instructions to. Add one.")
    return places[-1]


def as_list(cell: Any) -> Any:
    """A CSV holds a list as text."""
    return written_out(cell) if isinstance(cell, str) else cell


def load_ifeval(path: DataPath, split: str | None = None, kinds: Kinds | None = None) -> Source:
    """It is scored by the published checkers, and sampled as in lm-eval, so that figures compare with others'.

    Unlike lm-eval, it leaves a reply's reasoning out, reads a keyword as text and not as a regular expression, seeds
    the detection of a language, and counts the `#` or `!` that two prompts ask for.

    Args:
        path: A hub id, or a local copy such as `input_data.jsonl`.
        split: The split to read. `null` takes the only one, or else `test`.
        kinds: Keep only the prompts that have one of these kinds of instruction, and score those instructions alone.
    """
    source = load_benchmark(path, split)
    if kinds is None:
        return source

    def rows(table: Table) -> Iterator[Row]:
        return (row._replace(values=_with_only(kinds, row.values)) for row in table.rows())

    return replace(source, train=[replace(table, rows=partial(rows, table)) for table in source.train])


def _with_only(kinds: Sequence[str], row: Any) -> Any:
    """A row of another shape is left for the reward to explain."""
    ids, arguments = (as_list(row.get(name)) if isinstance(row, Mapping) else None for name in (IDS, ARGUMENTS))
    if not (isinstance(ids, list) and isinstance(arguments, list) and len(ids) == len(arguments)):
        return row
    if not (places := [place for place, kind in enumerate(ids) if kind in kinds]):
        return LeftOut(f"with none of {data_key()}.kinds")
    return {**row, IDS: [ids[place] for place in places], ARGUMENTS: [arguments[place] for place in places]}
