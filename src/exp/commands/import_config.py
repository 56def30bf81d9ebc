"""`exp import`: print the experiment that does what an EasyDistill or TRL config did."""

import json
from pathlib import Path
from typing import Any

import yaml

from exp.errors import Exit, UserError, first_line
from exp.importing.easydistill import from_easydistill
from exp.importing.trl_keys import from_trl
from exp.report.text import print_error


def import_config(file: Path, algo: str | None) -> Exit:
    old = _read(file)
    try:
        experiment = (from_easydistill if "job_type" in old else from_trl)(old, algo)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    print(experiment.to_yaml(), end="")
    for remark in experiment.remarks():
        print_error(remark)
    print_error("Save this as DIR/experiment/NAME.yaml, and run: python -m exp.run --config-dir DIR experiment=NAME")
    return Exit.DONE


def _read(file: Path) -> dict[str, Any]:
    """Errors say where, and quote nothing: the line may hold a key."""
    try:
        old = (json.loads if file.suffix.lower() == ".json" else yaml.safe_load)(file.read_bytes())
    except OSError as error:
        raise UserError(f"{file} can't be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{file}, line {line} is not valid YAML.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{file} is not valid JSON or YAML: {first_line(error)}") from None
    if not isinstance(old, dict):
        raise UserError(f"{file} must hold one object of settings.")
    return old
