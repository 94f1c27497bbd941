"""YAML files become typed records, or an error that names the file, the place and the fix."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from areal_hex.spec.errors import InputError, suggestion

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000
SHORT_FORMS = {"algorithm": "preset"}  # a section written as one word, and the key that it means

# What pasting leaves behind. YAML takes a non-breaking space for a letter, often without an error.
NO_BREAK = {rb"^ *([\w-]+:)?\xc2\xa0": "has a non-breaking space; type a plain one"}
TAB_OR_FENCE = {rb"^ *\t": "indent with spaces, not tabs", rb"^```": "remove the ``` lines"}
WANTED = {
    **dict.fromkeys(("dict_type", "model_type"), "should hold `key: value` lines of its own"),
    "tuple_type": "should be a list, in [brackets]",
    "int_parsing": "should be a whole number, without units or commas",
    "float_parsing": "should be a number such as 2.5, without units or commas",
}


class Section(BaseModel):
    """A mapping in a user's file. Keys ignore case, and one without a value counts as absent."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def _meant(cls, key: str) -> str:
        if key.isdigit():
            return "a comma splits a number, so write it as 27648 or 0.001"
        inner = key.rpartition(".")[2]
        for name, field in cls.model_fields.items():
            if inner in getattr(field.annotation, "model_fields", ()):
                return f"write `{inner}:` indented under `{name}:`"
        return suggestion(key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {}
        for written, value in given.items():
            key = str(written).strip().lower()
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{written}'; {cls._meant(key)}")
            if key in values:
                raise ValueError(f"'{key}' is given twice")
            wanted = cls.model_fields[key].annotation
            if isinstance(value, bool) and {wanted, *get_args(wanted)} & {int, float}:
                raise ValueError(f"'{key}' needs a number, not {str(value).lower()}")
            values[key] = value
        return {key: value for key, value in values.items() if value is not None}


def beside_file(path: str | Path, info: ValidationInfo) -> Path:
    """Relative paths count from the file that holds them."""
    folder = info.context["folder"] if info.context else Path.cwd()
    return (folder / os.path.expanduser(path)).absolute()


FilePath = Annotated[Path, AfterValidator(beside_file)]
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads `4:00:00` in base 60, `010` in base 8 and `1e-6` as text. People mean none of it.
_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, rule) for tag, rule in rules if not tag.endswith((":int", ":float", ":timestamp"))
    ]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _rule in (
    ("int", r"[-+]?(0|[1-9][0-9_]{0,30})$"),
    ("float", r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?$"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_rule), "+-.0123456789")


class _Dumper(yaml.SafeDumper):
    """Quotes exactly the text that `_Loader` would take for something else."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


def to_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def _check_size(text: bytes | str, source: str) -> None:
    """Count what aliases would expand to, before anything is built."""
    total = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise InputError(
                f"{source}: past the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values"
            )


def parse_yaml(text: bytes | str, source: str) -> Any:
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        no_colon = error.problem == "could not find expected ':'"
        mark = error.context_mark if no_colon else error.problem_mark
        line = f" line {mark.line + 1}:" if mark else ""
        problem = "write `key: value`, with a space after the colon" if no_colon else error.problem
        problem = f"{error.context}, {problem}" if str(problem).startswith("but ") else problem
        raise InputError(f"{source}:{line} {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{source}: not a text file in UTF-8; save it as UTF-8") from None


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > limit:
        raise InputError(f"{path}: larger than the limit of {limit:,} bytes")
    return content


def _check_pasted(content: bytes, path: Path, traces: dict[bytes, str]) -> None:
    for pattern, fix in traces.items():
        if found := re.search(pattern, content, re.M):
            line = len(content[: found.end()].splitlines())
            raise InputError(f"{path}: line {line}: {fix}")


def read_mapping(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        values = parse_yaml(content, str(path))
    except InputError:
        _check_pasted(content, path, TAB_OR_FENCE | NO_BREAK)
        raise
    _check_pasted(content, path, NO_BREAK)
    if not isinstance(values, dict):
        problem = "is empty" if values is None else "must hold `key: value` lines"
        raise InputError(f"{path}: the file {problem}")
    return values


def override(values: dict[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    """Apply `--set a.b=value` settings, in place."""
    for setting in settings:
        dotted, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--set {setting}: write it as key=value, such as steps=10")
        *parents, last = dotted.strip().lower().split(".")
        section = values
        for key in (*parents, last):
            key = next((written for written in section if str(written).lower() == key), key)
            parent = section
            if (meant := SHORT_FORMS.get(key.lower())) and isinstance(parent.get(key), str):
                parent[key] = {meant: parent[key]}
            section = dict(parent[key]) if isinstance(parent.get(key), dict) else {}
            parent[key] = section
        parent[key] = parse_yaml(text, f"--set {dotted}")
    return values


def validate[Record: BaseModel](kind: type[Record], values: Any, path: Path) -> Record:
    try:
        return kind.model_validate(values, context={"folder": path.parent.absolute()})
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            if problem["type"] == "value_error":
                message = str(problem["ctx"]["error"])
            elif problem["type"] == "missing":
                message = "is required"
            else:
                wanted = WANTED.get(problem["type"]) or problem["msg"].removeprefix("Input ")
                message = f"{wanted}; got {problem['input']!r:.60}"
            place = ".".join(map(str, problem["loc"]))
            problems.append(": ".join(filter(None, (str(path), place, message))))
        raise InputError("\n".join(problems)) from None
