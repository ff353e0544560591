"""The schemas that pydantic, zod and people write are taken, and only valid values come out."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field

from forerun import LLM, ForerunError, SamplingParams, StructuredOutputsParams
from support.grammars import random_text, start_of, takes
from support.runs import plain, use_free_rows


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    tricks: set[Colour] = set()


class Tree(BaseModel):
    label: str = Field(max_length=3)
    left: "Tree | None" = Field(None, description="a keyword beside a reference")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field([], max_length=2)


def text_like(pattern):
    return Annotated[str, Field(pattern=re.compile(pattern))]


TYPES = {
    "times": (datetime.date, datetime.time, pydantic.AwareDatetime, datetime.timedelta),
    "ids": (uuid.UUID, pydantic.UUID1, pydantic.UUID4, pydantic.UUID5),
    "urls": (pydantic.AnyUrl, pydantic.HttpUrl),
    "addresses": (ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyAddress),
    "networks": (ipaddress.IPv4Network, ipaddress.IPv6Network, pydantic.IPvAnyInterface),
    "texts": (pathlib.Path, pydantic.SecretStr, bytes, pydantic.Base64Bytes, fractions.Fraction),
    "patterns": (text_like(r"^(?=.*\d)(?=.*[A-Z])(?!.*\s)[ -~]{4,8}$"), text_like(r"^\W\S\D$")),
    "integers": (
        Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
        Annotated[int, Field(gt=2**62, lt=2**64)],
        Annotated[int, Field(gt=-3, lt=40, multiple_of=7)],
        Literal[2**53 + 1, -(2**62) - 1, True, None],
    ),
    "floats": (
        Annotated[float, Field(gt=0, lt=0.5)],
        Annotated[float, Field(ge=-1.7e308, le=1.7e308)],
        pydantic.NegativeFloat,
    ),
    "tuples": (tuple[int, Colour], tuple[()], tuple[bool, ...], list[Any]),
    "sets": (
        set[Colour],
        frozenset[bool | None],
        Annotated[set[Annotated[int, Field(ge=1, le=7)]], Field(min_length=2, max_length=3)],
    ),
    "dicts": (
        dict[Colour, int],
        dict[Annotated[str, Field(pattern="^x[a-c]+$", max_length=3)], bool],
        dict[uuid.UUID, None],
        Annotated[dict[str, Cat], Field(min_length=1, max_length=2)],
    ),
    "unions": (Annotated[Cat | Dog, Field(discriminator="kind")], Cat | int | None),
    "trees": (Tree,),
}
MODELS = {
    name: pydantic.create_model(name, **{f"f{at}": (kind, ...) for at, kind in enumerate(kinds)})
    for name, kinds in TYPES.items()
}


def validator_of(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


@pytest.mark.parametrize("name", MODELS)
def test_random_walks_fit_the_pydantic_model(name):
    model = MODELS[name]
    for schema, closed in (model.model_json_schema(), True), (to_strict_json_schema(model), False):
        start = start_of(json=schema, disable_additional_properties=closed)
        for seed in range(8):
            text = random_text(start, seed)
            validator_of(schema).validate(json.loads(text))
            model.model_validate_json(text)


def test_a_model_writes_valid_answers_that_drafts_do_not_change(tiny):
    off, on = plain(tiny, threads=1), use_free_rows(LLM(tiny, threads=1))
    ids = off.get_tokenizer().convert_tokens_to_ids(list('",]}@.:'))
    options = {"n": 2, "seed": 5, "max_tokens": 900, "logit_bias": dict.fromkeys(ids, 4)}
    forms = [{"json": model, "disable_additional_properties": True} for model in MODELS.values()]
    params = [SamplingParams(structured_outputs=form, **options) for form in forms]
    expected, found = (
        llm.generate(["a"] * len(forms), params, use_tqdm=False) for llm in (off, on)
    )
    for model, plainly, drafted in zip(MODELS.values(), expected, found, strict=True):
        for one, other in zip(plainly.outputs, drafted.outputs, strict=True):
            assert one.token_ids == other.token_ids
            validator_of(model.model_json_schema()).validate(json.loads(one.text))
            model.model_validate_json(one.text)
        assert sum(one.spec_decode_metrics.num_accepted_draft_tokens for one in drafted.outputs) > 0


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def string(**keywords):
    return {"type": "string", **keywords}


INT, TEXT, FLAG = {"type": "integer"}, string(), {"type": "boolean"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
BASE = {"$defs": {"base": record("id", id=INT, note=TEXT)}}
EXTENSION = record("size", size=INT, big=FLAG)
# Each schema with values that it must be possible to write, and values that it must not.
SCHEMAS = {
    "record": ({"type": "object", "propertyNames": TEXT, "additionalProperties": INT},
               [{}, {"a": 1, "": 2}], [{"a": "b"}]),
    "key pattern": (record(id=INT) | {"propertyNames": {"pattern": "^[a-z]+$"},
                    "additionalProperties": FLAG}, [{"id": 1, "x": True}], [{"X": True}]),

                            "overlapping keys": ({"type": "object", "patternProperties": {"^a": INT,
                         "^.z": {"minimum": 5}}}, [{"a": 1, "az": 5}], [{"az": 4}]),
    "optional": (record(a={"anyOf": [{"not": {}}, TEXT]}, b={"not": {}}), [{"a": "x"}], [{"b": 1}]),
    "nulls": (record(a=TEXT | {"enum": None, "format": None}) | {"required": None}, [{}], []),
    "annotations": (string(format="isbn", nullable=True, deprecated=True, examples=[{"not": 1}],
                    contentSchema={"not": {}}, uniqueItems=False, **{"x-own": 1, "if": {}}),
                    ["x"], [1]),
    "keywords as names": (record("not", **{"not": INT, "$ref": TEXT}),
                          [{"not": 1, "$ref": ""}], []),
    "decimal": (string(pattern=DECIMAL), ["12.50", "-0.5", "7"], ["", "+.", "x"]),
    "email": (string(format="email",
              pattern=r"^(?!\.)(?!.*\.\.)[\w'+\-\.]*\w@([a-z\d\-]+\.)+[a-z]{2,}$"),
              ["a.b@mail.example.org"], ["a..b@c.org", ".a@c.org"]),
    "host": (string(pattern=r"^(?=.{1,9}$)((?!-)[a-z-]{1,5}(?<!-)\.)+[a-z]{2}$"),
             ["a-b.c.de"], ["a-.de", "abcd.abcd.de"]),
    "javascript": (string(pattern=r"^\_\/[[\]{][^](?<n>\u00e9|\u{1F600})a{$"), ["_/[\néa{"], ["_"]),
    "quotes": (string(pattern='^(?!a)["\\\\\\na]+$'), ['"\\\na'], ["a"]),
    "url": (string(format="url"), ["https://a.example/b?c=1#d", "file:///tmp/x", "mailto:a@b.org",
            "s3://my-bucket/key", "http://localhost:8000", "http://10.0.0.1/"], ["a b", "http://"]),
    "date": (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
    "time without a zone": (string(format="time", pattern=r"^\d\d:\d\d$"), ["09:30"], ["29:30"]),
    "safe integer": (INT | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1}, [2**53 - 1], [2**53]),
    "int64": (INT | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 9 * 10**18], [2**63]),
    "huge counts": ({"type": "array", "maxItems": 10**6, "items": string(maxLength=2**53)},
                    [[], ["a", "b"]], [[1]]),
    "draft 4": (DRAFT_4 | INT | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3,
                "exclusiveMaximum": False}, [2, 3], [1]),

                   "draft 7": (DRAFT_7 | record(a={"type": "array", "items": [INT, TEXT],
                "additionalItems": False}, b={"$ref": "#/properties/a/items/1"}),
                [{"a": [1, "x"], "b": "y"}], [{"a": [1, 2]}]),
    "anchors": ({"$id": "http://x.example/a", "anyOf": [{"$ref": "#n"}, {"$ref": "b"},
                {"$ref": "#/$defs/c~1d%20e"}], "$defs": {"a": INT | {"$anchor": "n"},
                "b": FLAG | {"$id": "b"}, "c/d e": {"type": "null"}}}, [1, True, None], ["a"]),
    "all of": (BASE | {"allOf": [{"$ref": "#/$defs/base"}, EXTENSION]},
               [{"id": 1, "note": "", "size": 2, "big": True}, {"id": 1, "size": 2}], [{"id": 1}]),
    "beside a reference": (BASE | {"$ref": "#/$defs/base"} | EXTENSION,
                           [{"id": 1, "note": "", "size": 2, "big": True}], [{"size": 2}]),
    "beside a union": (record("id", id=INT) | {"anyOf": [record("a", a=INT), record("b", b=INT)]},
                       [{"id": 1, "a": 2}, {"id": 1, "b": 2}], [{"id": 1}]),
    "unevaluated": (BASE | {"allOf": [{"$ref": "#/$defs/base"}, EXTENSION],
                    "unevaluatedProperties": False}, [{"id": 1, "size": 2}],
                    [{"id": 1, "size": 2, "x": 3}]),
    "named only in a test": ({"type": "object", "not": record("a", a=INT),
                             "unevaluatedProperties": FLAG}, [{"a": True}], [{"a": "x"}]),
    "required but unlisted": (record("a", "b", a=INT), [{"a": 1, "b": [2]}], [{"a": 1}]),
    "tags with defaults": ({"oneOf": [record(t={"const": 1}, x=INT),
                           record(t={"const": 2}, x=INT)]},
                           [{"t": 2, "x": 0}], [{"x": 0}]),
    "one key of two": (record(a=INT, b=INT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
                       [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    "overlapping numbers": ({"oneOf": [INT | {"maximum": 5}, INT | {"minimum": 3}]}, [2, 6], [4]),
    "titled choices": ({"oneOf": [{"const": n, "title": "n"} for n in range(600)]}, [599], [600]),
    "not": ({"type": ["string", "integer"], "not": {"enum": ["a", 0]}}, ["ab", "", -1, 1],
            ["a", 0]),
    "if": (record("t", t=FLAG, n=INT) | {"if": {"properties": {"t": {"const": True}}},
           "then": {"required": ["n"]}}, [{"t": False}, {"t": True, "n": 1}], [{"t": True}]),
    "dependency": (record(a=INT, b=INT) | {"dependentRequired": {"a": ["b"]}},
                   [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "counted keys": (record(a=INT, b=INT, c=INT) | {"minProperties": 2, "maxProperties": 2,
                     "additionalProperties": False}, [{"a": 1, "c": 1}, {"b": 1, "c": 1}],
                     [{"a": 1}, {"a": 1, "b": 1, "c": 1}]),
    "set": ({"type": "array", "uniqueItems": True, "minItems": 1, "items": {"enum": [*range(64)]}},
            [[63, 1, 10], [5]], [[], [1, 2, 1]]),
    "listed values": ({"enum": [[1, {"a": None}], {"b": []}, "x", "long", 1.5], "maxLength": 2},
                      [[1, {"a": None}], {"b": []}, "x", 1.5], [[1], {}, "long"]),
}  # fmt: skip
# Python's validator cannot read these.
BEYOND_THE_ORACLE = {"nulls", "javascript", "time without a zone"}


@pytest.mark.parametrize("closed", [False, True], ids=["answer", "tool"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_what_can_be_written(name, closed):
    schema, good, bad = SCHEMAS[name]
    start = start_of(json=schema, disable_additional_properties=closed)
    writable = [
        value for value in good + bad if takes(start, json.dumps(value, ensure_ascii=False))
    ]
    assert writable == good
    if name not in BEYOND_THE_ORACLE:
        for value in good + [json.loads(random_text(start, seed)) for seed in range(6)]:
            validator_of(schema).validate(value)


@pytest.mark.parametrize("name", ["all of", "beside a reference", "beside a union"])
def test_closing_an_object_forbids_only_keys_that_no_part_lists(name):
    schema, [value, *_], _ = SCHEMAS[name]
    text = json.dumps(value | {"other": 1})
    assert takes(start_of(json=schema), text)
    assert not takes(start_of(json=schema, disable_additional_properties=True), text)


@pytest.mark.parametrize("indent", [None, 2])
def test_free_blanks_around_what_llguidance_cannot_compile(indent):
    schema = {"anyOf": [record("s", s=SCHEMAS["set"][0], n=INT), record("t", t=TEXT), INT]}
    start = start_of(json=schema, disable_any_whitespace=False)
    for value in ({"s": [2, 1], "n": 2, "more": {"a": [1]}}, {"t": "x"}, 7):
        assert takes(start, json.dumps(value, indent=indent))
    assert not takes(start, '{"t":' + " " * 90 + '""}')


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "keyword uniqueItems"),
        ({"type": "array", "contains": INT}, "keyword contains"),
        ({"not": {"multipleOf": 2}}, "keyword not"),
        ({"if": {"items": INT}, "then": False}, "keyword if"),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "keyword oneOf"),
        (string(pattern=r"(a)\1"), "keyword pattern"),
        (string(pattern=r"(?<=ab)c"), "keyword pattern"),
        (string(pattern=r"\p{Nonsense}"), "keyword pattern"),
        (string(pattern="^abc$", maxLength=2), "fits its pattern"),
        (INT | {"minimum": 1, "maximum": 6, "multipleOf": 7}, "multipleOf"),
        (INT | {"minimum": 2**64}, "keyword minimum"),
        ({"$dynamicRef": "#a"}, "keyword $dynamicRef"),
        (record("a", a={"not": {}}), "'a' is required"),
        ({"dependentRequired": {str(n): ["a"] for n in range(40)}}, "too complex"),
        ({"oneOf": [{"minimum": n} for n in range(3000)]}, "too complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(schema, words):
    with pytest.raises(ForerunError, match=re.escape(words)):
        StructuredOutputsParams(json=schema).json_rule()
