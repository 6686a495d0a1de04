"""GitHub's own schemas of its REST and GraphQL APIs. They validate shapes, not behaviour."""

import json
from functools import cache

import graphql
from openapi_schema_validator import OAS30Validator

from tests.tools import require_tool

_PLACEHOLDERS = {"string": "x", "integer": 1, "number": 1, "boolean": False, "array": []}


@cache
def load_rest_schema():
    document = json.loads(require_tool("schemas/api.github.com.json").read_text())
    # GitHub returns these too, although its schema omits them.
    conclusion = document["components"]["schemas"]["check-run"]["properties"]["conclusion"]
    conclusion["enum"] += [None, "stale", "startup_failure"]
    return document


@cache
def load_graphql_schema():
    source = require_tool("schemas/schema.graphql").read_text()
    return graphql.build_schema(source, assume_valid=True, no_location=True)


@cache
def parse_graphql_query(query):
    document = graphql.parse(query)
    assert not graphql.validate(load_graphql_schema(), document)
    return document


def validate_request(method, template, query, body):
    operation = load_rest_schema()["paths"][template][method.lower()]
    parameters = map(_resolve_reference, operation["parameters"])
    schemas = {each["name"]: _resolve_reference(each["schema"]) for each in parameters}
    for name, value in query.items():
        assert value in schemas[name].get("enum", [value]), (name, value)
    if body is not None:
        schema = _get_json_schema(operation["requestBody"])
        assert body.keys() <= schema["properties"].keys(), body
        _validate_value(schema, body)


def complete_response(method, template, status, body):
    """Return `body`, validated, with placeholders for the required fields that it omits."""
    return _complete_response(method.lower(), template, str(status), json.dumps(body))


@cache
def _complete_response(method, template, status, text):
    schema = _get_json_schema(load_rest_schema()["paths"][template][method]["responses"][status])
    body = _complete_value(schema, json.loads(text))
    _validate_value(schema, body)
    return body


def _complete_value(schema, value):
    schema = _resolve_reference(schema)
    if isinstance(value, list):
        return [_complete_value(schema["items"], item) for item in value]
    if not isinstance(value, dict) or "properties" not in schema:
        return value
    fields = schema["properties"]
    # The schemas allow additional fields, so a misspelt one would pass validation.
    assert value.keys() <= fields.keys(), value.keys() - fields.keys()
    required = [name for name in schema.get("required", []) if name in fields]
    placeholders = {name: _create_placeholder(fields[name]) for name in required}
    return placeholders | {name: _complete_value(fields[name], v) for name, v in value.items()}


def _create_placeholder(schema):
    schema = _resolve_reference(schema)
    if "enum" in schema:
        return schema["enum"][0]
    if "oneOf" in schema:
        return _create_placeholder(schema["oneOf"][0])
    if schema.get("nullable"):
        return None
    if schema.get("format") == "date-time":
        return "2020-01-01T00:00:00Z"
    if schema.get("type") in _PLACEHOLDERS:
        return _PLACEHOLDERS[schema["type"]]
    return _complete_value(schema, {})


def _validate_value(schema, value):
    OAS30Validator({**schema, "components": load_rest_schema()["components"]}).validate(value)


def _get_json_schema(node):
    return _resolve_reference(_resolve_reference(node)["content"]["application/json"]["schema"])


def _resolve_reference(node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return load_rest_schema()["components"][section][name]
