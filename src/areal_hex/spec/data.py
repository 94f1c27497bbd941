"""A job's `data` section."""

from pydantic import Field

from areal_hex.spec.documents import FilePath, Section


class Data(Section):
    train: FilePath | None = None
    eval: FilePath | None = None
    max_prompt_tokens: int = Field(1024, ge=1, le=1_000_000)
    chat_template: bool = True
