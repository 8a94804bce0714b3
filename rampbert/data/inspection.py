"""`rampbert inspect`: statistics and sample text of a shard or a directory of shards."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from rampbert.data.shard_formats import Shard
from rampbert.data.shards import find_shards, get_prepared_directories, group_files_by_split, is_prepared, read_manifest
from rampbert.data.tokenizer import load_tokenizer

SCAN_TOKENS = 1 << 28
BLOCK_TOKENS = 1 << 20
SAMPLE_TOKENS = 32


def inspect_shards(path: Path, tokenizer_source: str | None = None) -> dict[str, Any]:
    """Return each split's format, counts and id range, and samples, decoded if a tokenizer is available."""
    manifest = read_manifest(path) if is_prepared(path) else None
    splits, samples = {}, []
    for split in [split for split, files in group_files_by_split(path).items() if files]:
        shards = [shard for shard in find_shards(path, split) if shard.token_count]
        counts = [shard.document_count for shard in shards if shard.document_count is not None]
        splits[split] = {
            "format": ", ".join(sorted({f"{shard.format} {shard.dtype.name}" for shard in shards})),
            "shards": len(shards),
            "documents": manifest["parts"][split]["documents"] if manifest else sum(counts) if counts else None,
            "tokens": sum(shard.token_count for shard in shards),
        } | _scan_id_range(shards)
        source = tokenizer_source or next(iter(get_prepared_directories(shards)), None)
        tokenizer = load_tokenizer(source) if source else None
        for shard, fraction in zip(shards[:1] + shards[-1:], [0, 0.5], strict=False):
            samples.append(
                {"part": split, "sample": _decode_sample(shard, int(fraction * shard.token_count), tokenizer)}
            )
    return {"tokens": sum(summary["tokens"] for summary in splits.values()), "parts": splits, "samples": samples}


def _scan_id_range(shards: list[Shard]) -> dict[str, Any]:
    """Scan every token up to SCAN_TOKENS, and evenly spaced blocks of a larger corpus."""
    blocks = [(shard, start) for shard in shards for start in range(0, shard.token_count, BLOCK_TOKENS)]
    token_count = sum(shard.token_count for shard in shards)
    minima, maxima, scanned_count = [], [], 0
    for shard, start in blocks[:: 1 + token_count // SCAN_TOKENS]:
        ids = shard.read(start, BLOCK_TOKENS)
        minima.append(int(ids.min()))
        maxima.append(int(ids.max()))
        scanned_count += len(ids)
    return {"min_id": min(minima, default=None), "max_id": max(maxima, default=None), "tokens_scanned": scanned_count}


def _decode_sample(shard: Shard, start: int, tokenizer: Tokenizer | None) -> str:
    ids = shard.read(start, SAMPLE_TOKENS).tolist()
    if tokenizer is None or min(ids) < 0:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=False).strip("\ufffd")  # the slice may split a character
