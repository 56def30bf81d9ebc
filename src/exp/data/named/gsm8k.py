"""`dataset=gsm8k`: grade-school word problems (Cobbe et al., 2021)."""

import re
from pathlib import Path

from exp.data.files import usual_sides
from exp.data.files.locations import DataPath, download, is_local, open_local, subset_if_any
from exp.data.parsing.cells import text_in
from exp.data.parsing.layouts import KNOWN_COLUMNS, example_of
from exp.data.rows import BadRow, Example, Layout, Record, Source, Wanted
from exp.errors import UserError


def load_gsm8k(path: DataPath = "openai/gsm8k", eval_path: DataPath | None = None) -> Source:
    """GSM8K (Cobbe et al., 2021). The column `answer` holds the final number, and the test split is held out.

    Args:
        path: A hub id, or a local copy.
        eval_path: Another file or dataset to hold out.
    """
    root = subset_if_any(Path(path) if is_local(path) else download(path, ["main/*"]), "main")
    return Source(*usual_sides(open_local(root, KNOWN_COLUMNS), "test", eval_path), _layout)


def _layout(wanted: Wanted) -> Layout:
    if wanted.kind == "pair":
        raise UserError("dataset=gsm8k has one solution to each question, and so no pairs. Choose another dataset.")

    def read(row: Record) -> Example:
        working, mark, answer = text_in(row, "answer").rpartition("####")
        if not mark:
            raise BadRow("the answer has no #### before its result. For plain answers, use dataset=file.")
        working, answer = re.sub(r"<<[^<>]*>>", "", working).strip(), answer.strip()  # notes for a calculator
        reply = f"<think>{working}</think>\n<answer>{answer}</answer>"
        return Example(example_of({"answer": answer}, text_in(row, "question"), [reply], wanted.kind))

    return Layout("questions with worked answers", read)
