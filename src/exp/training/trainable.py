"""Load the model that a run trains, and say what of it is trained."""

import json
import re
import shlex

from peft import PeftModel
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import PreTrainedModel

from exp.config.components import import_object
from exp.config.schema import Lora
from exp.data.encoding import PromptEncoder
from exp.errors import UserError
from exp.job import Job
from exp.models.lora import describe_reach, lora_config
from exp.models.policy import PolicyLoader
from exp.models.sharding import unsharded
from exp.models.tokenizer import declared_end_ids
from exp.models.towers import tower_names
from exp.runs.checkpoints import latest_checkpoint

Lines = list[tuple[str, str]]


def load_trainable(job: Job, loader: PolicyLoader) -> PreTrainedModel:
    # A run that began with its towers among the trainable weights has them in its optimizer's state.
    if loader.is_multimodal and not job.folder.read_record().get("frozen_towers"):
        loader.freezes_towers = latest_checkpoint(job.folder.checkpoints) is None
    return loader.load_trainable()


def describe_trainable(loader: PolicyLoader, model: PreTrainedModel) -> Lines:
    """For the plan."""
    inner, lines = model.get_base_model() if isinstance(model, PeftModel) else model, []
    if lora := loader.config.lora:
        lines.append(("lora", describe_reach(inner)))
        if lora.tokens:
            lines.append(("", f"and trains the embeddings of {', '.join(lora.tokens)}"))
    if rounded := loader.rounding.describe():
        lines.append(("note", f"model.path is merged into its base: {rounded}"))
    if towers := [name.rpartition(".")[2] for name in tower_names(inner)]:
        lines.append(("note", f"it is trained as a text model, without {', '.join(towers)}"))
    return lines


def check_tokens(loader: PolicyLoader, encoder: PromptEncoder) -> Lines:
    """Some released tokenizers have a token or two more than their model, which no plain text holds."""
    tokenizer, embedded = loader.tokenizer, loader.architecture.vocab_size
    if len(tokenizer) <= embedded:
        return []
    if beyond := [token for token in (*encoder.encode("a"), *encoder.end_ids) if token >= embedded]:
        raise UserError(
            f"The template writes {tokenizer.convert_ids_to_tokens(beyond[0])}, which model.path has no embedding for. "
            "Give a model that was saved with its added tokens, or another dataset.template."
        )
    first, count = tokenizer.convert_ids_to_tokens(embedded), len(tokenizer) - embedded
    return [("warning", f"the model lacks {count} of its tokenizer's tokens, such as {first}, and fails on them")]


def warn_of_unlearnt_end(loader: PolicyLoader, encoder: PromptEncoder) -> Lines:
    """A base model doesn't stop at its template's end of turn, and LoRA leaves that token's output row as it is."""
    lora, declared = loader.config.lora, declared_end_ids(loader.source)
    end = loader.tokenizer.convert_ids_to_tokens(encoder.end_ids[0])
    if lora is None or end in lora.tokens or not declared or encoder.end_ids[0] in declared:
        return []
    fix = shlex.quote(f"model.lora.tokens={json.dumps([*lora.tokens, end], ensure_ascii=False)}")
    if embeddings := _targeted_embeddings(loader, lora):  # peft can't do both to one layer
        fix = f"{fix}, with {embeddings} left out of model.lora.targets"
    if loader.is_sharded:
        fix = f"model.lora=null, or hardware/deepspeed=zero2 {fix}"
    problem = f"replies end in {end}, which the model doesn't list as a stop token and may never have learnt"
    return [("warning", f"{problem}. LoRA alone can't teach it, and the model would not stop. To train it: {fix}")]


def _targeted_embeddings(loader: PolicyLoader, lora: Lora) -> str | None:
    """The name of the input embeddings, if `lora.targets` reaches them."""
    if lora.targets == "all-linear":
        return None
    named = loader.config.model_class
    model_class = import_object(named, "model.model_class") if named else loader.auto_class
    with unsharded():
        model = loader.source.skeleton(model_class, loader.precision.weights)
    name = next(name for name, layer in model.named_modules() if layer is model.get_input_embeddings())
    try:
        is_target = check_target_module_exists(lora_config(lora, model, tower_names(model), []), name)
    except re.error:  # loading the model reports it
        return None
    return name.rpartition(".")[2] if is_target else None
