"""The model's small files and the checked data go into the run, so no role needs a network."""

import collections
import shutil
from pathlib import Path
from typing import Any

from areal_hex.data.checking import Check, Tell
from areal_hex.data.lengths import Ruler
from areal_hex.data.templates import TOKENIZER_FILES, Template, load_tokenizer
from areal_hex.launcher.checks import check_model
from areal_hex.rewards.observations import Observations
from areal_hex.spec import fingerprints
from areal_hex.spec.errors import InputError
from areal_hex.spec.model import model_folder, read_json
from areal_hex.spec.plan import Plan
from areal_hex.spec.prompts import write_prompts
from areal_hex.spec.records import RunInfo
from areal_hex.spec.run import RunFolder

CONFIG_FILES = ("config.json", "generation_config.json")
MODEL_FILES = [
    *CONFIG_FILES,
    *TOKENIZER_FILES,
    "model*.safetensors",
    "model.safetensors.index.json",
]
SGLANG_SPARE_POSITIONS = 8  # it refuses or shortens a sequence that reaches the context's very end


def _small_files(plan: Plan) -> Path:
    """Without the weights, so that bad data is refused before a long download."""
    folder = model_folder(plan.job.model, [*CONFIG_FILES, *TOKENIZER_FILES])
    if not (folder / "tokenizer.json").exists():
        raise InputError(f"model: {folder} has no tokenizer.json")
    return folder


def prompt_room(plan: Plan) -> int:
    """What the model's context leaves beside the longest response."""
    spare = SGLANG_SPARE_POSITIONS * any(replica.engine == "sglang" for replica in plan.generators)
    return plan.shape.max_position_embeddings - plan.job.generation.max_new_tokens - spare


def _tools(plan: Plan, tokenizer: Any) -> tuple[Template, Ruler]:
    job, room = plan.job, prompt_room(plan)
    limit = min(job.data.max_prompt_tokens, room)
    fix = "raise data.max_prompt_tokens" if limit < room else "lower generation.max_new_tokens"
    ruler = Ruler(tokenizer.backend_tokenizer, plan.shape.vocab_size, limit, fix)
    if job.environment:
        Observations(tokenizer, job)  # it refuses a template that cannot carry on
    return Template(tokenizer, job.data), ruler


def check_data(plan: Plan, tell: Tell) -> None:
    """As `prepare` does, but it writes nothing, and does what it can without the model."""
    try:
        folder = _small_files(plan)
    except InputError as error:
        tell(f"warning: the prompts' lengths are not checked, for want of a tokenizer. {error}")
        folder = None
    check = Check(plan.job, tell, _tools(plan, load_tokenizer(folder)) if folder else None)
    for held_out in (False, True):
        collections.deque(check.entries(held_out), maxlen=0)
    check.finish()


def prepare(plan: Plan, draft: RunFolder, tell: Tell) -> RunInfo:
    model = _small_files(plan)
    tokenizer = load_tokenizer(model)
    data_files = {
        f"{key}/{place}": fingerprints.of_source(source, draft.path)
        for key in ("train", "eval")
        for place, source in enumerate(getattr(plan.job.data, key))
    }
    check = Check(plan.job, tell, _tools(plan, tokenizer))
    write_prompts(draft.data, check.entries(held_out=False), tokenizer.backend_tokenizer)
    if plan.job.data.eval:
        write_prompts(draft.eval_data, check.entries(held_out=True), tokenizer.backend_tokenizer)
    check.finish()
    stop_tokens = {tokenizer.eos_token_id}
    for pattern in (*CONFIG_FILES, *TOKENIZER_FILES):
        for file in model.glob(pattern):
            (copy := draft.model / file.relative_to(model)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
            listed = read_json(file).get("eos_token_id") if pattern in CONFIG_FILES else None
            stop_tokens.update(listed if isinstance(listed, list) else [listed])
    stops = sorted(stop_tokens - {None})
    return RunInfo(model_folder=str(model), stop_tokens=stops, data_files=data_files)


def add_weights(info: RunInfo, plan: Plan) -> None:
    """Downloads and checks them, last of all."""
    check_model(folder := model_folder(plan.job.model, MODEL_FILES), plan.shape)
    info.weight_files = fingerprints.of_weights(folder)
