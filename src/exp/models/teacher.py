"""Load the teacher of `algo=distill`: first what shows whether it fits the student, and its weights only when asked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.config.schema import HardwareConfig, ModelConfig
from exp.errors import UserError
from exp.models.adapter import merge_adapter
from exp.models.policy import PolicyLoader
from exp.models.stand_in_tokenizer import is_stand_in
from exp.models.tokenizer import declared_end_ids

_TEACHERS_WORDING = {
    "model.path": "algo.teacher",
    "model.trust_remote_code": "algo.teacher_trust_remote_code",
    "The policy must": "The teacher must",
}


class TeacherLoader:
    def __init__(
        self, config: ModelConfig, student: PolicyLoader, hardware: HardwareConfig, device: torch.device
    ) -> None:
        with _errors_naming_teacher():
            self._loader = loader = PolicyLoader(config, hardware, device)
            own_ends = _end_ids(loader)
        self.source, self._student = loader.source, student
        _check_vocabulary(student.tokenizer, loader.tokenizer, config.path)
        # Rows beyond the tokens only pad the embeddings, to a size that differs within one family.
        self.vocabulary = min(min(_size(one.tokenizer), one.architecture.vocab_size) for one in (student, loader))
        self.end_ids = frozenset(end for end in own_ends if end < self.vocabulary)
        self._ends_alike = own_ends == _end_ids(student) or is_stand_in(student.tokenizer, loader.tokenizer)

    def check_context(self, longest_sequence: int) -> None:
        if (context := self._loader.context_length) and context < longest_sequence:
            raise UserError(
                f"algo.teacher reads at most {context} tokens, and a prompt and its reply may have {longest_sequence}. "
                "Lower trainer.max_completion_length or dataset.max_prompt_tokens."
            )

    def joined_ends(self, stops: frozenset[int]) -> list[int]:
        """Of the tokens that stop a reply, those that count as one. None do if both models end in the same way."""
        return [] if self._ends_alike else sorted(end for end in stops if end < self.vocabulary)

    def load(self) -> PreTrainedModel:
        loader = self._loader
        with _errors_naming_teacher():
            model = loader.load_start() if loader.is_sharded else loader.load_for_sampling()
        if isinstance(model, PeftModel):  # the output layer's weights are read directly, past any adapter
            model = (
                merge_adapter(model) if isinstance(model.get_output_embeddings(), LoraLayer) else model.get_base_model()
            )
        return model.requires_grad_(False).eval()

    def describe(self, joined_ends: Sequence[int]) -> list[tuple[str, str]]:
        """Lines for the plan."""
        loader = self._loader
        lines = [("teacher", f"{loader.config.path} in {loader.precision.describe()}")]
        if rounded := loader.rounding.describe():
            lines.append(("note", f"algo.teacher is merged into its base: {rounded}"))
        if len(joined_ends) > 1:
            names = ", ".join(loader.tokenizer.convert_ids_to_tokens(list(joined_ends)))
            lines.append(("", f"the models' end tokens differ, so these all stop a reply and count as one: {names}"))
        if loader.tokenizer.chat_template not in (None, self._student.tokenizer.chat_template):
            lines.append(("note", "the teacher has another chat template, but reads the prompts as the student does"))
        return lines


def _check_vocabulary(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, path: str) -> None:
    """The teacher reads the student's tokens as they are. It may know more, and the student may have added a pad."""
    if is_stand_in(student, teacher):
        return
    theirs, size = teacher.get_vocab(), _size(teacher)
    added_pad = student.pad_token if size <= student.pad_token_id != student.eos_token_id else None
    own = student.get_vocab().items()
    if differing := [(number, token) for token, number in own if theirs.get(token) != number and token != added_pad]:
        number, token = min(differing)
        raise UserError(
            f"algo.teacher={path} has another vocabulary than model.path: it differs in {len(differing):,} of the "
            f"student's tokens, such as {token!r} (number {number}). Choose a teacher of the student's family, or "
            "have this one write replies for algo=sft."
        )


def _size(tokenizer: PreTrainedTokenizerBase) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _end_ids(loader: PolicyLoader) -> frozenset[int]:
    return declared_end_ids(loader.source) | {loader.tokenizer.eos_token_id}


@contextmanager
def _errors_naming_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        text = str(error)
        for students, teachers in _TEACHERS_WORDING.items():
            text = text.replace(students, teachers)
        raise UserError(text if "algo.teacher" in text else f"algo.teacher: {text}") from error
