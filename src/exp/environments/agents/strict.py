"""`strict` on a tool promises that every call meets its schema. Sampling isn't constrained, so calls are checked."""

import json
from functools import lru_cache
from typing import Any

from exp.environments.agents.requests import ApiError


def check_schemas(tools: list[dict[str, Any]]) -> None:
    for function in _strict(tools):
        _validator(function["name"], _schema_of(function))


def keeps_promise(call: dict[str, Any], tools: list[dict[str, Any]]) -> bool:
    """Beside a strict tool, a call must also name one that exists."""
    if not (strict := _strict(tools)):
        return True
    from referencing.exceptions import Unresolvable

    name, schemas = call["name"], (_schema_of(function) for function in strict if function["name"] == call["name"])
    try:
        is_valid = all(_validator(name, schema).is_valid(call["arguments"]) for schema in schemas)
    except Unresolvable as error:
        raise ApiError(f"The strict tool {name} refers to {error.ref}, outside its schema.", param="tools") from None
    return is_valid and any(tool["function"]["name"] == name for tool in tools)


def _strict(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [tool["function"] for tool in tools if tool["function"].get("strict")]


def _schema_of(function: dict[str, Any]) -> str:
    return json.dumps(function.get("parameters") or {})


@lru_cache(maxsize=1024)
def _validator(name: str, text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError  # which few runs need
    from referencing import Registry

    try:
        Draft202012Validator.check_schema(schema := json.loads(text))
    except SchemaError as error:
        raise ApiError(f"The strict tool {name} has no valid schema: {error.message:.200}", param="tools") from None
    return Draft202012Validator(schema, registry=Registry())  # its usual registry would download what a $ref names
