"""The policy's tokenizer, and the tokens that end its turn."""

import copy
import json
from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from exp.config.lacking import Lack, can_do_without
from exp.config.run_paths import is_run
from exp.config.schema import ModelConfig
from exp.errors import UserError
from exp.models.source import Location, ModelSource, find_source
from exp.models.stand_in_tokenizer import StandInTokenizer, is_stand_in

_OWN_TEMPLATE = "own_template.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def read_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    with source.explaining_errors():
        own = source.adapter if source.adapter and source.adapter.file("tokenizer_config.json") else source.base
        try:
            tokenizer = AutoTokenizer.from_pretrained(own.path, **source.options(own))
        except (OSError, ValueError, TypeError, ImportError):  # each family fails in its own way for lack of files
            if any(own.file(name, download=False) for name in _TOKENIZER_FILES) or not _can_stand_in(source):
                raise
            return StandInTokenizer()
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        if _can_stand_in(source):
            return StandInTokenizer()
        raise UserError(f"{source.setting}.path={own.path} has no tokenizer files. Save its tokenizer there too.")
    # A run's settings say how its model is prompted. A copy has only its exported template to say so.
    if (saved := Path(own.path, _OWN_TEMPLATE)).is_file() and is_run(saved.parent.parent):
        tokenizer.chat_template = json.loads(saved.read_bytes())["chat_template"]
        tokenizer.init_kwargs.pop("chat_template", None)
    return tokenizer


def _can_stand_in(source: ModelSource) -> bool:
    """Only for a model that exists, which a misspelt name does not."""
    path, unchecked = source.named.path, "the chat template, special tokens and counts of tokens, which are guessed"
    has_config = source.base.file(CONFIG_NAME, download=False)
    return bool(has_config) and can_do_without(Lack(f"the tokenizer of {path}", unchecked, path))


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, template: str | dict[str, str] | None) -> None:
    """With `template` for other tools, if one is given, and its own beside that for `read_tokenizer`."""
    exported, own = copy.copy(tokenizer), folder / _OWN_TEMPLATE
    exported.chat_template = template or tokenizer.chat_template
    exported.save_pretrained(folder)
    own.unlink(missing_ok=True)
    if exported.chat_template != tokenizer.chat_template:
        own.write_text(json.dumps({"chat_template": tokenizer.chat_template}), encoding="utf-8")


def load_tokenizer(config: ModelConfig, source: ModelSource, needs_eos: bool = True) -> PreTrainedTokenizerBase:
    if config.tokenizer:
        try:
            tokenizer = read_tokenizer(find_source("model", config.tokenizer, None, config.trust_remote_code))
        except UserError as error:
            raise UserError(str(error).replace("model.path", "model.tokenizer", 1)) from error
    else:
        tokenizer = read_tokenizer(source)
    if is_stand_in(tokenizer):
        tokenizer.add_tokens([*config.special_tokens.values(), *(config.lora.tokens if config.lora else ())], True)
    vocabulary = tokenizer.get_vocab()
    for role, token in config.special_tokens.items():
        if token not in vocabulary:
            raise UserError(f"model.special_tokens.{role}={token!r} is not in the vocabulary. Name a token that is.")
        setattr(tokenizer, role, token)
    if needs_eos and tokenizer.eos_token is None:
        raise UserError("The tokenizer has no end-of-text token. Name one with model.special_tokens.eos_token=...")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # harmless, since masks come from lengths
    return tokenizer


def declared_end_ids(source: ModelSource) -> frozenset[int]:
    """Models often end a text with other tokens than the tokenizer's EOS too, and an adapter may have learnt more."""
    if source.base.file(GENERATION_CONFIG_NAME):
        declared = saved_end_ids(source.base)
    else:
        declared = _as_set(getattr(source.read_config().get_text_config(), "eos_token_id", None))
    return declared | saved_end_ids(source.adapter) if source.adapter else declared


def saved_end_ids(place: Location) -> frozenset[int]:
    if not place.file(GENERATION_CONFIG_NAME):
        return frozenset()
    return _as_set(GenerationConfig.from_pretrained(place.path, revision=place.revision).eos_token_id)


def _as_set(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset(ids if isinstance(ids, list) else [] if ids is None else [ids])
