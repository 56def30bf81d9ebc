"""`dataset=hh`: Anthropic's helpful and harmless dialogues (Bai et al., 2022)."""

from pathlib import Path
from typing import Literal, get_args

from exp.data.files import usual_sides
from exp.data.files.locations import DataPath, Tables, download, is_local, open_local, subset_of
from exp.data.parsing.layouts import KNOWN_COLUMNS
from exp.data.rows import Source, Table

Subset = Literal["harmless-base", "helpful-base", "helpful-online", "helpful-rejection-sampled", "red-team-attempts"]
_WITH_PAIRS = get_args(Subset)[:4]


def load_hh(
    path: DataPath = "Anthropic/hh-rlhf", subset: Subset | list[Subset] | None = None, eval_path: DataPath | None = None
) -> Source:
    """HH-RLHF (Bai et al., 2022), which has offensive text. The test split is held out.

    The prompt runs up to the assistant's last turn that both transcripts share. Its raw form is in the column
    `raw_transcript`, which is what a reward model without a chat template reads. A reply stops at a line that begins
    with `Human:` or `Assistant:`.

    Args:
        path: A hub id, or a local copy of any part.
        subset: One subset or a list. `null` takes the four that hold pairs.
        eval_path: Another file or dataset to hold out.
    """
    subsets = list(dict.fromkeys([subset] if isinstance(subset, str) else subset or []))
    root = Path(path) if is_local(path) else download(path, [f"{name}/*.jsonl.gz" for name in subsets or _WITH_PAIRS])
    subsets = subsets or [name for name in _WITH_PAIRS if (root / name).is_dir()]
    places = [subset_of(root, name) for name in subsets] or [root]
    return Source(*usual_sides(_merged([open_local(place, KNOWN_COLUMNS) for place in places]), "test", eval_path))


def _merged(parts: list[Tables]) -> Tables:
    merged: dict[str, list[Table]] = {}
    for part in parts:
        for split, tables in part.items():
            merged.setdefault(split, []).extend(tables)
    return merged
