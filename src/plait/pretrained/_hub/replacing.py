"""Puts a new model in the place of a folder's old one, so that nobody reads a mix of the two."""

import contextlib
import filecmp
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from plait.pretrained._hub.folder import TOKENIZER_EXTRAS, read_json
from plait.pretrained._hub.pooling import INPUT_FILES, MODEL_FILE
from plait.pretrained._hub.weights import INDEX, WHOLE

# Every reader starts from these, and fails without them.
_ENTRIES = ["config.json", "modules.json", "adapter_config.json"]
# Left from an earlier model, one of these would change what the new one means.
_STALE = [*_ENTRIES, MODEL_FILE, *INPUT_FILES, *TOKENIZER_EXTRAS, "generation_config.json"]
_STALE += [WHOLE, INDEX, "model-[0-9]*-of-*[0-9].safetensors"]
_IDLE_SECONDS = 3600  # A draft of this age was left by a process that was killed.


@contextlib.contextmanager
def replacing_model(target: Path, of_adapters: bool = False) -> Iterator[Path]:
    """An empty folder to write the model in. If the block raises, the target is as it was."""
    is_new = not target.exists()
    if not is_new:
        (_check_has_no_model if of_adapters else _check_replaceable)(target)
    # A folder that exists may be a mount point, so its draft lies inside it.
    scratch = (target.parent if is_new else target) / f".plait-{secrets.token_hex(8)}"
    _remove_abandoned_drafts(scratch.parent)
    (draft := scratch / "new").mkdir(parents=True)
    try:
        yield draft
        files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        for name in files:
            with (draft / name).open("rb") as file:
                os.fsync(file.fileno())
        if is_new:
            with contextlib.suppress(OSError):  # Another process may have made it meanwhile.
                draft.rename(target.resolve())
        if draft.exists():
            _rename_all(
                _moves(draft, files, target, scratch / "old", [] if of_adapters else _STALE)
            )
        shutil.rmtree(scratch / "old", ignore_errors=True)
    finally:
        # If the old files could not be put back, they are the only copies.
        if not any(path.is_file() for path in scratch.glob("old/**/*")):
            shutil.rmtree(scratch, ignore_errors=True)


def _check_replaceable(target: Path) -> None:
    if not target.is_dir():
        raise NotADirectoryError(f"[pretrained.save] expected a folder, got the file {target}")
    config = target / "config.json"
    is_foreign = config.exists() and "model_type" not in read_json(config)
    if is_foreign or (target / "adapter_config.json").exists():
        raise FileExistsError(
            f"[pretrained.save] expected a new folder or a whole model's, got {target}, which has "
            f"{'a config.json of something else' if is_foreign else 'an adapter'}"
        )


def _check_has_no_model(target: Path) -> None:
    """`transformers` would put the adapters on a model that lies beside them."""
    if not target.is_dir() or (target / "config.json").exists():
        raise FileExistsError(
            f"[save_adapters] expected a folder for adapters, got a file or a model at {target}"
        )


def _remove_abandoned_drafts(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for draft in folder.glob(".plait-*/new"):
            if time.time() - draft.stat().st_mtime > _IDLE_SECONDS:
                shutil.rmtree(draft)
                draft.parent.rmdir()


def _moves(
    draft: Path, files: list[Path], target: Path, old: Path, stale_names: list[str]
) -> list[tuple[Path, Path]]:
    """One rename if only the weights differ. Otherwise the entries leave first and come last."""
    present = [name for name in files if (target / name).is_file()]
    same = {name for name in present if filecmp.cmp(draft / name, target / name, shallow=False)}
    found = (path for name in stale_names for path in target.glob(name) if path.is_file())
    stale = {path.relative_to(target) for path in found} - set(files)
    for name in present:
        shutil.copymode(target / name, draft / name)
    if len(changed := set(files) - same) <= 1 and not stale:
        return [(draft / name, target / name) for name in changed]
    changed |= {name for name in files if name.name in _ENTRIES}
    order = sorted(changed | stale, key=_rank)
    leaving = [(target / name, old / name) for name in order[::-1] if (target / name).is_file()]
    return leaving + [(draft / name, target / name) for name in order if name in changed]


def _rank(name: Path) -> tuple[bool, int, bool]:
    return name.name in _ENTRIES, -len(name.parts), name.name == "config.json"


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """All or none, whatever exception comes between."""
    for _, to in moves:
        to.parent.mkdir(parents=True, exist_ok=True)
    try:
        for source, to in moves:
            source.replace(to)
    except BaseException:
        for source, to in reversed(moves) if len(moves) > 1 else ():
            if not source.exists() and to.exists():
                to.replace(source)
        raise
