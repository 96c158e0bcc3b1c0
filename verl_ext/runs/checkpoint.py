"""Whether a checkpoint's files are as they were saved."""

import json
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from verl_ext.common.files import replacing

FORMAT_VERSION = 2
SEAL = "verl_ext_files.json"
_SAMPLED_BLOCKS, _BLOCK_BYTES = 16, 1 << 20
# Reading and zlib both release the GIL, and a large checkpoint has a file for each rank.
_THREADS = 16


def seal(checkpoint: Path, prompt_order: Mapping[str, object] | None = None) -> None:
    """Write its manifest. That follows the step's record, so a manifest also proves that there was one."""
    files = [file for file in sorted(checkpoint.rglob("*")) if file.is_file() and file.name != SEAL]
    with ThreadPoolExecutor(_THREADS) as pool:
        sums = pool.map(_checksum, files)
        listed = {str(file.relative_to(checkpoint)): found for file, found in zip(files, sums, strict=True)}
    manifest = {"format_version": FORMAT_VERSION, "prompt_order": prompt_order, "files": listed}
    with replacing(checkpoint / SEAL) as file:
        file.write(json.dumps(manifest, indent=1).encode())


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Empty for a checkpoint that has none."""
    file = checkpoint / SEAL
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def find_damage(checkpoint: Path, needed: Iterable[str]) -> str | None:
    """Read every byte, and return a sentence on the first file at fault."""
    try:
        manifest = read_manifest(checkpoint)
        version, listed = (int(manifest["format_version"]), dict(manifest["files"])) if manifest else (0, {})
    except (ValueError, KeyError, TypeError):
        return f"{checkpoint / SEAL} is damaged."
    if version > FORMAT_VERSION:
        return f"{checkpoint / SEAL} has format version {version}, which needs a later verl_ext."
    for name in (*needed, *listed):
        if not (checkpoint / name).exists():
            return f"{checkpoint / name} is missing."
    files = [checkpoint / name for name in listed]
    # Version 1 sampled a large file. There, and without a manifest, torch's own checksums cover the rest.
    archives = [] if version == FORMAT_VERSION else sorted(checkpoint.rglob("*.pt"))
    with ThreadPoolExecutor(_THREADS) as pool:
        sums = pool.map(_checksum if version == FORMAT_VERSION else _sampled_checksum, files)
        for file, found, saved in zip(files, sums, listed.values(), strict=True):
            if found != saved:
                return f"{file} is not as it was saved."
        for file, sound in zip(archives, pool.map(_is_sound_archive, archives), strict=True):
            if not sound:
                return f"{file} is damaged."
    return None


def digest_of_weights(folder: Path) -> str:
    """Tell a model from another that has taken its place. Two models differ throughout, so a sample does."""
    kinds = ("*.safetensors", "*.bin", "model_*.pt", "*/*.distcp", "huggingface/*.safetensors")
    sums = [_sampled_checksum(file) for kind in kinds for file in sorted(folder.glob(kind))]
    return f"{zlib.crc32(json.dumps(sums).encode()):08x}"


def _checksum(file: Path) -> list[int]:
    """The size and the CRC-32."""
    checksum = 0
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return [file.stat().st_size, checksum]


def _sampled_checksum(file: Path) -> list[int]:
    size, checksum = file.stat().st_size, 0
    with file.open("rb") as opened:
        for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            opened.seek(start)
            checksum = zlib.crc32(opened.read(_BLOCK_BYTES), checksum)
    return [size, checksum]


def _is_sound_archive(file: Path) -> bool:
    """torch writes a checksum for each tensor, and never reads it."""
    try:
        with ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:
        return False
