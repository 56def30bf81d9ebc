"""`dataset=summarize`: OpenAI's comparisons of summaries of Reddit posts (Stiennon et al., 2020)."""

import re
from functools import partial
from pathlib import Path

from pydantic import NonNegativeInt

from exp.data.files import usual_sides
from exp.data.files.locations import DataPath, download, is_local, open_local, subset_if_any
from exp.data.parsing.layouts import KNOWN_COLUMNS, example_of
from exp.data.rows import BadRow, Example, Layout, LeftOut, Record, Source, Wanted

_FRAME = "### Instruction: Generate a one-sentence summary of this post. ### Input: ", " ### Response:"
_CONVERTED = "refs/convert/parquet"  # the main branch has only a loading script


def load_summarize(
    path: DataPath = "openai/summarize_from_feedback",
    min_characters: NonNegativeInt = 100,
    max_characters: NonNegativeInt = 1200,
    eval_path: DataPath | None = None,
) -> Source:
    """From Stiennon et al. (2020): posts of the Webis TL;DR corpus, with summaries judged by OpenAI's labellers.

    The post is also in the column `post`, and a reply stops at `###`. As prompts, each post counts once. As pairs,
    every comparison counts. Up to 2,000 posts of the validation split are held out.

    Args:
        path: A hub id, or a local copy of any part.
        min_characters: Leave out posts that are shorter.
        max_characters: Leave out posts that are longer.
        eval_path: Another file or dataset to hold out.
    """
    root = Path(path) if is_local(path) else download(path, ["comparisons/*"], _CONVERTED)
    train, held_out = usual_sides(
        open_local(subset_if_any(root, "comparisons"), KNOWN_COLUMNS), "validation", eval_path
    )

    def layout(wanted: Wanted) -> Layout:
        read = partial(_example, range(min_characters, max_characters + 1), wanted, not held_out)
        return Layout("comparisons of summaries", read, stop_strings=("###",), frame=_FRAME)

    return Source(train, held_out, layout, one_prompt_per_group=True, most_held_out=2000)


def _example(lengths: range, wanted: Wanted, rows_name_their_split: bool, row: Record) -> Example:
    try:
        post, post_id, choice = row["info"].get("post"), str(row["info"]["id"]), {0: 0, 1: 1}[row["choice"]]
        replies = [row["summaries"][index]["text"] + "" for index in (choice, 1 - choice)]
    except (LookupError, TypeError, AttributeError):
        raise BadRow(
            "expected a comparison: info with an id and a post, two summaries, and a choice of 0 or 1."
        ) from None
    if not isinstance(post, str):
        raise LeftOut("news articles, not posts")
    if len(post) not in lengths:
        raise LeftOut(f"posts outside {lengths.start}-{lengths.stop - 1} characters")
    post = re.sub(r"\r\n|[\r\n]", " ", post)
    replies = [reply.strip() if wanted.chat else reply for reply in replies]
    record = example_of({"id": post_id, "post": post}, post.join(_FRAME), replies, wanted.kind)
    return Example(record, post_id, rows_name_their_split and str(row.get("split")).startswith("valid"))
