"""`dataset=file`: a file, a folder or a hub id, in any of the layouts that `parsing/layouts.py` knows."""

import io
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from exp.config.parts import data_key
from exp.data.files.locations import DataPath, Tables, is_local, open_hub, open_local, split_of, subset_of
from exp.data.parsing.layouts import KNOWN_COLUMNS
from exp.data.rows import Source, Table
from exp.errors import UserError


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("Python knows no such encoding of text; try windows-1252, latin-1 or shift_jis") from None
    return name


def load_file(
    path: DataPath,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    eval_path: DataPath | None = None,
    eval_split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None,
) -> Source:
    """The first row's columns decide the layout. Every column also reaches the rewards.

    A JSON file holds a list of rows, or one on each line. A CSV may be separated by commas, semicolons, tabs or bars.
    Its column names become lower case, and its cells stay text, so `007` is unchanged. A `.txt` file has one prompt on
    each line. Any of these may end in `.gz`. In a folder, `train`, `test` or `validation` in a name gives that file's
    split.

    Args:
        path: A file, a folder, a hub id, or the folder of a run of `algo=pairs`.
        split: The split to train on. `null` takes `train`.
        subset: A hub dataset's configuration, or a subfolder.
        revision: A commit, tag or branch on the hub. For a dataset that has only a loading script, use
            `refs/convert/parquet`.
        eval_path: Another file or dataset to hold out.
        eval_split: The split to hold out. `null` takes `test` or `validation` if there is one, unless you name a
            `split`.
        encoding: The encoding of text files that have no byte order mark, such as `windows-1252`. It is never guessed,
            and `null` reads Unicode.
    """
    mapped = [name.strip().lower() for name in (columns or {}).values()]
    known = {*KNOWN_COLUMNS, *mapped, *(name.partition(".")[0] for name in mapped)}
    if encoding and not any(map(is_local, filter(None, [path, eval_path]))):
        raise UserError(f"{data_key()}.encoding is for files on this machine, and {path} is a hub id. Remove it.")
    if not is_local(path):
        tables = open_hub(path, subset, revision)
    elif revision:
        raise UserError(f"{data_key()}.revision is for a hub id, and {path} is on this machine. Remove it.")
    else:
        tables = open_local(subset_of(Path(path), subset) if subset else Path(path), known, encoding)
    train = split_of(tables, split or "train", "split", path)
    if not (split or eval_split or eval_path):
        eval_split = next((name for name in ("test", "validation") if name in tables), None)
    if eval_path:
        return Source(train, eval_tables(eval_path, eval_split, known, encoding))
    if eval_split == (split or "train"):
        raise UserError(
            f"{data_key()}.eval_split={eval_split} is the split that is trained on. Remove it, or name another."
        )
    return Source(train, split_of(tables, eval_split, "eval_split", path) if eval_split else ())


def load_benchmark(path: DataPath, split: str | None = None) -> Source:
    """These rows can only be evaluated on.

    Args:
        path: A hub id, or a local copy.
        split: The split to read. `null` takes the only one, or else `test`.
    """
    return Source(eval_tables(path, split, setting="split"), is_benchmark=True)


def eval_tables(
    path: str,
    split: str | None = None,
    known: Collection[str] = KNOWN_COLUMNS,
    encoding: str | None = None,
    setting: str = "eval_split",
) -> Sequence[Table]:
    tables = open_local(Path(path), known, encoding) if is_local(path) else open_hub(path, None, None)
    return split_of(tables, split or (next(iter(tables)) if len(tables) == 1 else "test"), setting, path)


def usual_sides(tables: Tables, eval_split: str, eval_path: str | None) -> tuple[Sequence[Table], Sequence[Table]]:
    """For a named dataset, of which a local copy may be any part. A lone split serves both sides."""
    train = tables.get("train") or [table for split in tables.values() for table in split]
    if eval_path:
        return train, eval_tables(eval_path)
    return train, tables.get(eval_split, ()) if "train" in tables else ()
