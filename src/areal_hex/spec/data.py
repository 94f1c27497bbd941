"""A job's `data` section."""

import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from areal_hex.spec.documents import Section, beside_file, parse_yaml, validate
from areal_hex.spec.reward import Reward

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|gz|zstd?|bz2|xz|zip)$", re.I)


class Source(Section):
    """`path` is absolute, or else the id of a data set on the hub."""

    path: str = Field(min_length=1)
    weight: float | None = Field(None, gt=0)
    reward: Reward | None = None
    prompt: str | None = None
    answer: str | None = None
    split: str | None = None
    subset: str | None = None

    @field_validator("path")
    @classmethod
    def _local_or_hub(cls, path: str, info: ValidationInfo) -> str:
        local = beside_file(path, info)
        on_hub = HUB_ID.fullmatch(path) and not DATA_FILE.search(path)
        return path if on_hub and not os.path.isdir(local.parent) else str(local)


class Data(Section):
    train: tuple[Source, ...] = Field((), max_length=1000)
    eval: tuple[Source, ...] = Field((), max_length=1000)
    max_prompt_tokens: int = Field(1024, ge=1, le=1_000_000)
    skip_unusable: bool = False
    chat_template: bool = True
    template_options: dict[str, JsonValue] = Field(default_factory=dict)
    system_prompt: str | None = None
    prompt_suffix: str = ""

    @property
    def eval_names(self) -> list[str]:
        """A name for each, with as much of the path as tells them apart."""
        for depth in range(1, 10):
            names = [
                ":".join(filter(None, ("/".join(s.path.split("/")[-depth:]), s.subset, s.split)))
                for s in self.eval
            ]
            if len(set(names)) == len(names):
                return names
        return [f"{Path(source.path).name}#{place}" for place, source in enumerate(self.eval)]

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        listed = given if isinstance(given, list | tuple) else [given]
        return [one if isinstance(one, dict | Source) else {"path": str(one)} for one in listed]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every file in `train` a weight, or none of them")
        if any(source.weight for source in self.eval):
            raise ValueError("the files in `eval` take no weight, as each row counts once")
        if self.system_prompt and not self.chat_template:
            raise ValueError("a system_prompt needs the chat_template")
        return self


def sources_typed(key: str, text: str) -> Any:
    """What `--set data.train=` was given, with its paths counted from the current folder."""
    structured = text.startswith(("[", "{")) or text in ("", "null")
    given = parse_yaml(text, f"--set data.{key}") if structured else text
    return validate(Data, {key: given}, Path("--set")).model_dump(mode="json")[key]
