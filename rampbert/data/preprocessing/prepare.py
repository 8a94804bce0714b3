"""Turn text into a prepared directory: a tokenizer, a manifest, and token shards for each split."""

import os
import shutil
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders
from tqdm import tqdm

from rampbert.config import DataConfig
from rampbert.config.schema import PREPROCESSING_KEYS
from rampbert.data.preprocessing.batch_tokenizer import CachingTokenizer
from rampbert.data.preprocessing.discovery import describe_skipped_files, find_sources
from rampbert.data.preprocessing.documents import (
    DEFAULT_SPLIT,
    SPLITS,
    DocumentChunk,
    choose_default_split,
    read_document_chunks,
)
from rampbert.data.preprocessing.layout import detect_layouts
from rampbert.data.preprocessing.shard_writer import JOURNAL_FILENAME, ShardWriter, read_committed_state
from rampbert.data.preprocessing.sources import PREPARATION_VERSION, Source
from rampbert.data.preprocessing.tokenizer_training import check_vocab_size, sample_text, train_tokenizer
from rampbert.data.shards import FORMAT_VERSION, MANIFEST_FILENAME, is_prepared, read_manifest
from rampbert.data.tokenizer import (
    SpecialIds,
    check_unknown_fraction,
    compute_tokenizer_fingerprint,
    get_shard_dtype,
    get_vocab_size,
    load_tokenizer,
)
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import (
    acquire_file_lock,
    check_directory_empty,
    compute_json_hash,
    write_json,
    write_text,
)
from rampbert.utils.logging import log_info

BATCH_BYTES = 1 << 22
BATCH_CHUNKS = 1 << 15
COMMIT_INTERVAL_SECONDS = 2.0
NEGLIGIBLE_UNKNOWN_FRACTION = 1e-3
COVERAGE_SAMPLE_BYTES = 1 << 20
type IndexedChunk = tuple[int, DocumentChunk]  # the index of the chunk's source, and the chunk
type ChunkBatch = list[IndexedChunk]
type ChunkStream = Iterator[IndexedChunk]
type TokenizedBatch = tuple[ChunkBatch, list[bytes]]  # with each chunk's token ids


def prepare_directory(config: DataConfig, output_directory: Path, version: int = PREPARATION_VERSION) -> dict[str, Any]:
    """Write `output_directory` and return its manifest. Idempotent; a repeated call resumes an interrupted one."""
    output_directory = output_directory.resolve()
    if is_prepared(output_directory) and _is_up_to_date(manifest := read_manifest(output_directory), config, version):
        return manifest
    sources, skipped_files = find_sources(config, version)
    check_directory_empty(output_directory)
    if not config.tokenizer:
        check_vocab_size(config)
        if pipe := next((source for source in sources if source.is_pipe), None):
            raise UserError(f"{pipe.name} is a pipe, which tokenizer training reads twice; pass a file or --tokenizer")
    if skipped_files:
        log_info(describe_skipped_files(skipped_files))
    preprocessing_hash = compute_preprocessing_hash(config, sources, version)
    detect_layouts(sources, config)

    # Keyed by the settings and source names only, so that fixing an invalid record keeps the progress before it.
    staging_key = compute_json_hash([compute_preprocessing_hash(config, [], version), [s.name for s in sources]])
    staging_root = output_directory.with_name(f".{output_directory.name}.partial")
    staging_directory = staging_root / staging_key
    with acquire_file_lock(staging_root / "lock", f"another process is preparing {output_directory}"):
        for attempt in staging_root.glob("[0-9a-f]" * 16):
            if attempt != staging_directory or not read_committed_state(staging_directory):
                shutil.rmtree(attempt)
        try:
            config = replace(config, split=config.split or choose_default_split(sources, config))
            manifest = _build_directory(config, sources, staging_directory, version)
            manifest |= {
                "recipe": preprocessing_hash,
                "skipped_files": skipped_files,
                "document_unit": config.documents,
            }
            tokenizer_name = config.tokenizer or f"trained at data.vocab_size={config.vocab_size}"
            data_name = ", ".join(config.sources)
            check_unknown_fraction(
                manifest["unknown_text_fraction"], data_name, tokenizer_name, config.max_unknown_fraction
            )
        except UserError:
            if not any((read_committed_state(staging_directory) or {}).get("documents", {}).values()):
                shutil.rmtree(staging_root)
            raise
        write_json(staging_directory / MANIFEST_FILENAME, manifest)
        staging_directory.replace(output_directory)
        (output_directory / JOURNAL_FILENAME).unlink()
        shutil.rmtree(staging_root, ignore_errors=True)
    return manifest


def compute_preprocessing_hash(config: DataConfig, sources: list[Source], version: int) -> str:
    """Hash everything that determines the prepared output: version, settings, tokenizer and source signatures."""
    settings = {name: value for name, value in asdict(config).items() if name in PREPROCESSING_KEYS}
    tokenizer = config.tokenizer and _load_given_tokenizer(config, version).to_str()
    return compute_json_hash([version, settings, tokenizer, [source.get_signature() for source in sources]])


def _is_up_to_date(manifest: dict[str, Any], config: DataConfig, version: int) -> bool:
    if manifest["format_version"] == 1:
        version_1_defaults = DataConfig(documents="line", tokenizer_type="wordpiece", split=DEFAULT_SPLIT)
        config, version = config.with_defaults_from(version_1_defaults), 1
    return manifest.get("recipe") == compute_preprocessing_hash(config, find_sources(config, version)[0], version)


def _measure_unknown_fraction(
    manifest: dict[str, Any], tokenizer: Tokenizer, sources: list[Source], config: DataConfig
) -> float:
    """Return the fraction of the characters that became [UNK] or were dropped. One [UNK] can replace a long word."""
    token_count = sum(manifest["shards"].values())
    separator_count = sum(counts["documents"] for counts in manifest["parts"].values())
    token_fraction = manifest["unknown_share"] * token_count / (token_count - separator_count)
    unknown_id = SpecialIds.from_tokenizer(tokenizer).unk
    # Otherwise the unknown token has another name, or the tokenizer drops the characters that it lacks.
    counts_all_losses = unknown_id is not None or isinstance(tokenizer.decoder, decoders.ByteLevel)
    if (counts_all_losses and token_fraction < NEGLIGIBLE_UNKNOWN_FRACTION) or any(
        source.is_pipe for source in sources
    ):
        return token_fraction
    if unknown_name := getattr(tokenizer.model, "unk_token", None):
        unknown_id = tokenizer.token_to_id(unknown_name)
    texts, kept_length = sample_text(sources, replace(config, split=[1, 0, 0]), COVERAGE_SAMPLE_BYTES), 0
    for text, encoding in zip(texts, tokenizer.encode_batch(texts, add_special_tokens=False), strict=True):
        spans = {span for token_id, span in zip(encoding.ids, encoding.offsets, strict=True) if token_id != unknown_id}
        kept_length += sum(len("".join(text[start:end].split())) for start, end in spans)
    return max(0.0, 1 - kept_length / sum(len("".join(text.split())) for text in texts))


def _load_given_tokenizer(config: DataConfig, version: int) -> Tokenizer:
    return load_tokenizer(str(config.tokenizer), config.cased if version > 1 else None)


def _build_directory(config: DataConfig, sources: list[Source], directory: Path, version: int) -> dict[str, Any]:
    sample = [] if config.tokenizer else sample_text(sources, config)
    # The split and the trained tokenizer depend on all sources, even those that an interrupted attempt never reached.
    inputs_hash = compute_json_hash([config.split, sum(zlib.crc32(text.encode()) for text in sample)])
    if not (tokenizer_path := directory / "tokenizer.json").exists():
        if config.tokenizer:
            tokenizer = _load_given_tokenizer(config, version)
        else:
            tokenizer = train_tokenizer(sample, config.vocab_size, config.tokenizer_type, config.cased)
        write_text(tokenizer_path, tokenizer.to_str())
    del sample
    tokenizer = load_tokenizer(tokenizer_path)
    batch_tokenizer = CachingTokenizer(tokenizer, match_added_tokens=version > 1)
    separator = np.array(SpecialIds.from_tokenizer(tokenizer).sep, batch_tokenizer.dtype).tobytes()
    with closing(ShardWriter(directory, separator, config.deduplicate)) as writer:
        is_unchanged = writer.state.setdefault("inputs_hash", inputs_hash) == inputs_hash
        chunks = _resume_chunks(sources, config, writer.state) if is_unchanged else None
        if chunks is not None:
            _write_shards(chunks, sources, batch_tokenizer, writer)
    if chunks is None:
        log_info("the sources have changed since the interrupted attempt, so preparation restarts")
        shutil.rmtree(directory)
        return _build_directory(config, sources, directory, version)
    if not any(writer.state["documents"].values()):
        raise UserError(f"{', '.join(config.sources)}: no text (0 documents)")
    manifest = _create_manifest(directory, tokenizer, writer.state)
    manifest["unknown_text_fraction"] = _measure_unknown_fraction(manifest, batch_tokenizer.tokenizer, sources, config)
    return manifest


def _resume_chunks(sources: list[Source], config: DataConfig, state: dict[str, Any]) -> ChunkStream | None:
    """Return the chunks after the writer's last commit, or None if the input before that commit has changed."""
    resume_index = state["source"]
    signatures = [compute_json_hash(source.get_signature()) for source in sources]
    resumed_chunks, checksum = read_document_chunks(sources[resume_index], config), 0
    for chunk in islice(resumed_chunks, state["pieces"]):
        checksum = zlib.crc32(chunk.digest, checksum)
    committed_signatures = state.get("signatures", signatures)
    if checksum != state["checksum"] or committed_signatures[:resume_index] != signatures[:resume_index]:
        return None
    if state["pieces"]:
        log_info(f"resuming at {sources[resume_index].name}, after {sum(state['documents'].values()):,} documents")
    state["signatures"] = signatures
    return (
        (index, chunk)
        for index in range(resume_index, len(sources))
        for chunk in (resumed_chunks if index == resume_index else read_document_chunks(sources[index], config))
    )


def _write_shards(chunks: ChunkStream, sources: list[Source], tokenize: CachingTokenizer, writer: ShardWriter) -> None:
    offsets = np.cumsum([0, *(source.size for source in sources)]).tolist()
    last_commit_time = time.monotonic()
    with tqdm(desc="tokenizing", total=offsets[-1] or None, unit="B", unit_scale=True, disable=None) as progress:
        for batch, ids in _tokenize_batches(_group_into_batches(chunks), tokenize):
            is_commit_due = time.monotonic() - last_commit_time >= COMMIT_INTERVAL_SECONDS
            for (source_index, chunk), chunk_ids in zip(batch, ids, strict=True):
                writer.write(source_index, chunk, chunk_ids)
                if is_commit_due and chunk.ends_document:
                    writer.commit()
                    is_commit_due, last_commit_time = False, time.monotonic()
            offset = offsets[source_index] + sources[source_index].get_bytes_read()
            progress.update(offset - progress.n if progress.total else sum(len(chunk.text) for _, chunk in batch))
    writer.commit()


def _group_into_batches(chunks: ChunkStream) -> Iterator[ChunkBatch]:
    batch, byte_count = [], 0
    for indexed_chunk in chunks:
        batch.append(indexed_chunk)
        byte_count += len(indexed_chunk[1].text)
        if byte_count >= BATCH_BYTES or len(batch) == BATCH_CHUNKS:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def _tokenize_batches(batches: Iterable[ChunkBatch], tokenize: CachingTokenizer) -> Iterator[TokenizedBatch]:
    """Tokenize in a thread pool, in order and with bounded prefetch. The tokenizer itself also uses every core."""
    thread_count = min(os.cpu_count() or 1, 4)
    pending: deque[tuple[ChunkBatch, Future[list[bytes]]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for batch in batches:
            pending.append((batch, pool.submit(tokenize, [chunk.text for _, chunk in batch])))
            if len(pending) > thread_count:
                batch, future = pending.popleft()
                yield batch, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


def _create_manifest(directory: Path, tokenizer: Tokenizer, state: dict[str, Any]) -> dict[str, Any]:
    dtype, unknown_id = get_shard_dtype(tokenizer), SpecialIds.from_tokenizer(tokenizer).unk
    splits, shards, unknown_count = {}, {}, 0
    for split in SPLITS:
        for path in sorted((directory / split).iterdir()):
            token_count = path.stat().st_size // dtype.itemsize
            for start in range(0, token_count if unknown_id is not None else 0, 1 << 24):
                ids = np.fromfile(path, dtype, 1 << 24, offset=dtype.itemsize * start)
                unknown_count += int(np.count_nonzero(ids == unknown_id))
            if token_count:
                shards[f"{split}/{path.name}"] = token_count
            else:
                path.unlink()
        split_bytes = sum(state["shard_bytes"][split])
        splits[split] = {"documents": state["documents"][split], "tokens": split_bytes // dtype.itemsize}
    return {
        "format_version": FORMAT_VERSION,
        "tokenizer": compute_tokenizer_fingerprint(tokenizer),
        "vocab_size": get_vocab_size(tokenizer),
        "dtype": dtype.name,
        "skipped_records": state["skipped_records"],
        "duplicates": state["duplicates"],
        "unknown_share": unknown_count / sum(shards.values()),
        "parts": splits,
        "shards": shards,
    }
