"""What a run does that no setting says. One that an earlier release began keeps that release's rules to its end.

The migration writes that release's number into the saved config. Other code asks for a rule, and never for the release.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rules:
    release: int | None = None  # None is today's
    note: str = ""  # for the plan
    keeps_saved_defaults: bool = False  # its first command gets the saved settings, and no size follows the data
    reads_text_alone: bool = False  # see `exp.data.reading`
    takes_any_answer: bool = False  # reward=accuracy refuses no row for its right answer
    reads_cells_as_typed: bool = False  # without choices, passages, starter code, ratings and decimal commas
    trains_on_near_repeats: bool = False  # of held-out prompts, in another case, spacing or Unicode form
    holds_out_trained_prompts: bool = False  # those that the run of its `model.path` trained on
    shares_tokenizer: bool = False  # among all sources and sets, whatever their templates
    allows_impossible_bounds: bool = False  # outside the range of their reward
    rounds_merged_adapter: bool = False  # model.dtype=auto is 16 bits even for one that was merged in float32
    trains_on_ties: bool = False  # pairs whose replies have equal scores
    cuts_replies: bool = False  # that are over the length limit, in place of leaving them out
    skips_missing_scores: bool = False  # in a sum, in place of leaving the reply unscored
    is_flat_by_task: bool = True  # for dynamic sampling, whatever the rewards that only shape a reply say
    checks_tool_arguments: bool = True  # against the function's signature
    weighs_sources: bool = True  # by their shares, when the best step of a mix is picked
    varies_wording: bool = True  # of the constraints of dataset=instructions, beyond two or three for each
    searches_by_trained_reward: bool = False  # whatever eval.measure says, and names a winner however small its lead


_SECOND = Rules(
    release=2,
    note="it is read as when this run began, and a new run may leave out other rows, or show more of each",
    keeps_saved_defaults=True,
    reads_cells_as_typed=True,
    trains_on_near_repeats=True,
    holds_out_trained_prompts=True,
    shares_tokenizer=True,
    allows_impossible_bounds=True,
    rounds_merged_adapter=True,
    trains_on_ties=True,
    cuts_replies=True,
    skips_missing_scores=True,
    is_flat_by_task=False,
    checks_tool_arguments=False,
    weighs_sources=False,
    varies_wording=False,
    searches_by_trained_reward=True,
)
_FIRST = replace(
    _SECOND,
    release=1,
    note="it is read as when this run began, with any tools, tool calls, thoughts, labels and weights passed over; a "
    "new run obeys them. Rewards still get replies without special tokens, but reward=accuracy now checks answers by "
    "the corrected rules",
    reads_text_alone=True,
    takes_any_answer=True,
)
RULES = {rules.release: rules for rules in (Rules(), _FIRST, _SECOND)}
