"""A folder of checkpoints. One gets its name only when it is whole, and loses it before it goes."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from opweave.torch._errors import CheckpointError

MANIFEST = "checkpoint.json"
_FORMAT, _VERSION = "opweave checkpoint", 1
_NAME = re.compile(r"save-(\d+)")
# Of a checkpoint that is being written or removed.
_PARTIAL = ".opweave-partial-"
# What a run leaves beside its checkpoints. Anything else may be another program's.
_HARMLESS = re.compile(r"\.(log|out|err|txt|md|csv|tsv|jsonl?|ya?ml|toml|py|sh|png|svg)$|tfevents")
_SUSPECT = re.compile(r"checkpoint|ckpt|manifest|metadata|state|latest")


def newest(folder: Path) -> Path | None:
    if (folder / MANIFEST).exists():
        return folder
    if not os.path.lexists(folder):
        return None
    if numbered := _numbered(folder):
        return numbered[max(numbered)]
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in sorted(name for name in files if not name.startswith(".")):
            is_log = name.endswith((".log", ".out", ".err"))
            if not _HARMLESS.search(name) or (_SUSPECT.search(name) and not is_log):
                raise CheckpointError(
                    f"{folder} has no checkpoint of opweave's, but has {Path(place, name)}",
                    hint="name an empty folder to start afresh. `Pipeline.from_pretrained` and "
                    "`load_state_dict` take other programs' weights",
                )
    return None


def begin(folder: Path) -> Path:
    """Makes the place to write to, and clears those of saves that were cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(stale, ignore_errors=True)
    (partial := _new_partial(folder)).mkdir()
    return partial


def commit(partial: Path, contents: dict[str, Any], keep: int) -> Path:
    for name, (size, _) in contents["files"].items():
        if (partial / name).stat().st_size != size:
            raise OSError(f"{partial / name} is not as its rank wrote it")
    manifest = {"format": _FORMAT, "version": _VERSION, "crc32": _crc(contents), **contents}
    (partial / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    for path in (partial / MANIFEST, partial):
        sync(path)
    folder = partial.parent
    numbered = _numbered(folder)
    whole = partial.rename(folder / f"save-{max(numbered, default=0) + 1:06}")
    sync(folder)
    for number in sorted(numbered, reverse=True)[keep - 1 :]:
        if (numbered[number] / MANIFEST).exists():
            shutil.rmtree(numbered[number].rename(_new_partial(folder)), ignore_errors=True)
    return whole


def read(checkpoint: Path) -> dict[str, Any]:
    """The contents that `commit` was given."""
    try:
        contents = json.loads((checkpoint / MANIFEST).read_bytes())
        kind, version, crc = (contents.pop(key) for key in ("format", "version", "crc32"))
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise damaged(checkpoint, f"its {MANIFEST} is missing, or is not opweave's") from error
    if kind != _FORMAT:
        raise damaged(checkpoint, f"its {MANIFEST} is not opweave's")
    if version != _VERSION:
        raise CheckpointError(
            f"{checkpoint} has format version {version!r}, and this opweave reads {_VERSION}",
            hint="load it with the release that saved it, or a later one",
        )
    if crc != _crc(contents):
        raise damaged(checkpoint, f"its {MANIFEST} has changed")
    if any(Path(name).name != name for name in contents["files"]):
        raise damaged(checkpoint, "it names a file outside itself")
    return contents


def fingerprint(path: Path) -> list[int]:
    """Its size and checksum."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def damaged(checkpoint: Path, why: str) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint {checkpoint} is damaged: {why}",
        hint="move it away to resume from the one before, if there is one",
    )


def _numbered(folder: Path) -> dict[int, Path]:
    return {
        int(found[1]): path for path in folder.iterdir() if (found := _NAME.fullmatch(path.name))
    }


def _new_partial(folder: Path) -> Path:
    return folder / f"{_PARTIAL}{uuid.uuid4().hex}"


def _crc(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())
