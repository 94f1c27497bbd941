"""A job's `reward` and `environment`: where the user's code is, and how much each part counts."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    ConfigDict,
    Field,
    RootModel,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from areal_hex.spec.documents import AnyCase, FilePath, Section, beside_file

BUILT_IN = ("math", "code", "auto")
VERL_FUNCTION = "compute_score"
Form = Literal["ours", "verl", "trl", "areal", "slime"]


class Located(Section):
    """`use` names something of the user's. A dotted name is looked for in `folder` first."""

    use: str
    folder: FilePath | None = None
    args: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def _locate(cls, use: str, info: ValidationInfo) -> dict[str, Any]:
        file, _, name = use.rpartition(":")
        if file.endswith(".py") and name.isidentifier():
            return {"use": f"{beside_file(file, info)}:{name}"}
        if use.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*[.:]\w+", use):
            return {}
        top = beside_file(re.split("[.:]", use)[0], info)
        beside = top.is_dir() or top.with_suffix(".py").is_file()
        return {"use": use.replace(":", ".")} | ({"folder": top.parent} if beside else {})

    @classmethod
    def _understood(cls, use: str, info: ValidationInfo) -> dict[str, Any]:
        raise NotImplementedError

    @model_validator(mode="wrap")
    @classmethod
    def _from_text(cls, given: Any, build: Any, info: ValidationInfo) -> Any:
        written = build({"use": given} if isinstance(given, str) else given)
        found = cls._understood(written.use.strip(), info)
        return written.model_copy(update=found | {"folder": written.folder or found.get("folder")})

    @property
    def file(self) -> Path | None:
        file = self.use.rpartition(":")[0]
        return Path(file) if file.startswith("/") else None

    @property
    def home(self) -> Path | None:
        """The folder that its imports count from, which the reward server must see."""
        return self.folder or (self.file and self.file.parent)

    @property
    def attribute(self) -> str:
        return re.split("[.:]", self.use)[-1]


class Part(Located):
    name: str | None = Field(None, pattern=r"^[\w./-]+$")
    weight: float = 1.0
    form: Annotated[Form | None, AnyCase] = None
    group: bool | None = None
    key: str | None = None
    token_variable: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    concurrency: int | None = Field(None, ge=1, le=65_536)

    @classmethod
    def _understood(cls, use: str, info: ValidationInfo) -> dict[str, Any]:
        if use.lower() in BUILT_IN:
            return {"use": use.lower()}
        if use.lower().startswith(("http://", "https://")):
            if (url := urlsplit(use)).username or url.password:
                raise ValueError("a URL is stored in the plan, so it may hold no password; "
                                 "name a variable in `token_variable`")  # fmt: skip
            if url.hostname and url.port != 0:
                return {"use": url.geturl()}
        if found := cls._locate(use + f":{VERL_FUNCTION}" * use.endswith(".py"), info):
            return found
        raise ValueError(
            f"'{use}' is not a reward; write `math`, `code`, `auto`, `file.py:function`, "
            "`package.module.function` or a URL"
        )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        idle = ["token_variable"]
        if self.use.lower() in BUILT_IN:
            idle += ["form", "group", "key", "concurrency"]
        elif self.remote:
            idle = ["group", *["form"] * (self.form != "slime")]
        if given := [key for key in idle if getattr(self, key) is not None]:
            raise ValueError(f"`{given[0]}` does not apply to {self.use}; remove it")
        for name, value in self.args.items() if self.use.lower() in BUILT_IN else ():
            if not isinstance(value, int if name.endswith("_mb") else int | float) or value <= 0:
                raise ValueError(f"args.{name} should be a number above 0; got {value!r:.40}")
        return self

    @property
    def remote(self) -> bool:
        return self.use.lower().startswith(("http://", "https://"))

    @property
    def label(self) -> str:
        return self.name or ("remote" if self.remote else self.attribute)


class Reward(RootModel[tuple[Part, ...]]):
    """A weighted sum, most often of one part."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def of(cls, written: Any) -> Self:
        return cls.model_validate(written)

    @model_validator(mode="wrap")
    @classmethod
    def _one_or_many(cls, given: Any, build: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str):  # so that an error's place is the key, with no index
            given = Part._understood(given.strip(), info)
        reward = build([given] if isinstance(given, dict | Part) else given)
        labels = [part.label for part in reward.root]
        if not 1 <= len(labels) <= 32:
            raise ValueError("a list of rewards needs 1 to 32 parts")
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two parts are called '{twice[0]}'; give each its own `name`")
        return reward

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        first, *others = self.root
        return dump(self) if others or first != Part.model_construct(use=first.use) else first.use

    def __hash__(self) -> int:
        return hash(tuple(part.use for part in self.root))

    def __str__(self) -> str:
        return " + ".join(part.use for part in self.root)

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.root

    def uses(self, *built_in: str) -> bool:
        return any(part.use in built_in for part in self.root)

    @property
    def reads_tests(self) -> bool:
        """Whether a row's tests are run, if it has any."""
        return self.uses("code", "auto")

    @property
    def needs_tests(self) -> bool:
        return self.uses("code")

    @property
    def needs_answer(self) -> bool:
        """Of a row without tests."""
        return self.uses("math", "auto")


class Environment(Located):
    max_turns: int = Field(8, ge=1, le=10_000)
    role: Annotated[Literal["user", "tool"], AnyCase] = "user"

    @classmethod
    def _understood(cls, use: str, info: ValidationInfo) -> dict[str, Any]:
        if found := cls._locate(use, info):
            return found
        raise ValueError(f"'{use}' is not an environment; write `file.py:Class`")
