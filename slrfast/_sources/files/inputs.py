"""Input files: the expansion of paths, `key=value` directories, and blocks of UTF-8 lines."""

import codecs
import io
import os
import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, date, datetime
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple, cast
lazy import bz2
lazy import glob
lazy import gzip
lazy import lzma
lazy from compression import zstd
lazy from urllib.parse import unquote

lazy import polars as pl

from slrfast import _kernel as kernel
from slrfast._sources.files.options import END_OF_FILE, Options, format_option

STDIN = "-"

_COMPRESSION_SUFFIX = r"(\.(gz|bz2|xz|zstd?|zip|lz4|lzma|lzo|br|snappy|deflate|7z|rar|z))?$"
_TABLE_SUFFIXES = frozendict(
    Parquet=re.compile(rf"(?i)\.(parquet|parq|pq){_COMPRESSION_SUFFIX}"),
    Arrow=re.compile(rf"(?i)\.(arrows?|feather|ipc){_COMPRESSION_SUFFIX}"),
    CSV=re.compile(rf"(?i)\.(csv|tsv){_COMPRESSION_SUFFIX}"),
)
_JSON_LINES_SUFFIX = re.compile(rf"(?i)\.(jsonl|ndjson){_COMPRESSION_SUFFIX}")
_JOB_MARKERS = "_SUCCESS", "_metadata", "_common_metadata"
_ICEBERG_LOG = re.compile(r"(v\d+|\d+-[-0-9a-f]{36})(\.gz)?\.metadata\.json(\.gz)?")

type PartitionDtypes = Mapping[str, pl.DataType]
type PartitionValue = str | int | date | None

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # No leading zeros, so "007" stays text.
# The year must be first, because 01-02-2026 is ambiguous.
_DATE = re.compile(
    r"(\d{4})([-/.])(\d\d?)\2(\d\d?)([ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6}0*)?)?(?:Z|[-+][\d:]+)?)?"
)

MAX_LINE_BYTES = 16 << 20
FIRST_BLOCK_BYTES = 64 << 10
BLOCK_BYTES = 8 << 20  # Each block has about 1 ms of overhead; larger blocks add page faults.
PIPE_LOOKAHEAD_BLOCKS = 6
FIRST_BLOCK_LINES = 1050  # Enough lines for the header search (1,000) and the sample of rows.

_UNSUPPORTED_FORMATS = {
    (
        b"PK\x03\x04",
    ): "is a workbook or a zip archive; save the sheet as CSV, or unpack the archive",
    (b"\x04\x22\x4d\x18",): "is compressed with LZ4; pipe it in through lz4cat",
    (b"\xd0\xcf\x11\xe0",): "is an Excel workbook; save the sheet as CSV",
    (b"SQLite format 3\0",): "is an SQLite database; export the table as CSV or, in Python, "
    "pass sqlite3.connect(path).execute(query) as data",
    (
        b"PAR1",
        b"ARROW1",
        b"\xff" * 4,
    ): "is Parquet or Arrow, which must be an uncompressed file on disk",
}

type _Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor

_READ_BYTES = 64 << 10
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    # The magic number of a block or of the end of the stream follows the level digit.
    rb"|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ)"
    # The magic number of a data frame or of a skippable frame.
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)


def expand_paths(paths: list[str]) -> list[str]:
    """Expand directories and globs in `paths` to a list of files.

    Several `paths` may be a glob that the shell expanded, so uncommitted and duplicate files are
    dropped from them too.
    """
    files = [file for path in paths for file in _expand_path(path)]
    if len(paths) == 1:
        return files
    committed_files = [file for file in files if not _is_uncommitted(file)] or files
    selected_paths = set(_select_files([file for file in committed_files if file != STDIN]))
    if files.count(STDIN) > 1:
        raise ValueError(
            f"path must name standard input, '-', only once; got it {files.count(STDIN)} times"
        )
    # Overlapping patterns count a file once, but a path that the list repeats counts each time.
    remaining_counts, result = Counter(paths) | Counter(set(files)), []
    for file in files:
        if remaining_counts[file] and (file in selected_paths or file == STDIN):
            remaining_counts[file] -= 1
            result.append(file)
    return result


def _expand_path(path: str) -> list[str]:
    if path == STDIN:
        return [path]
    if not os.path.exists(path):
        path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _select_files(_list_directory(path))
    if os.path.exists(path):
        return [path]
    if "://" in path:
        raise FileNotFoundError(f"path must be a local file; got {path!r}, so download it first")
    if not re.search(r"[*?\[]", path):
        raise FileNotFoundError(f"no such file: {path!r}")
    return _select_files(_expand_glob(path))


def _expand_glob(pattern: str) -> list[str]:
    # An existing directory is taken literally, although `run[1]` would also match `run1`.
    root = os.path.dirname(pattern)
    while root != os.path.dirname(root) and not os.path.isdir(root):
        root = os.path.dirname(root)
    paths = glob.glob(glob.escape(root) + pattern[len(root) :], recursive=True)
    if not _is_uncommitted(pattern):
        paths = [path for path in paths if not _is_uncommitted(path)]
    if "**" in pattern:  # "**" already matches the files inside each matched directory.
        paths = [path for path in paths if not os.path.isdir(path)]
    if not os.path.basename(pattern).startswith("_"):
        paths = [path for path in paths if os.path.basename(path) not in _JOB_MARKERS]
    if not paths:
        raise FileNotFoundError(f"no file matches {pattern!r}")
    return [
        file
        for path in sorted(paths, key=_get_natural_sort_key)
        for file in (_list_directory(path) if os.path.isdir(path) else [path])
    ]


def _is_uncommitted(path: str) -> bool:
    """Return whether `path` is inside the directory of a Spark job's uncommitted output."""
    return "_temporary" in path.split(os.sep)


def _select_files(paths: list[str]) -> list[str]:
    """Deduplicate `paths` by inode, preferring fewer symlinks, and reject versioned tables."""
    resolve_directory = cache(os.path.realpath)
    paths_by_inode: dict[object, list[str]] = {}
    directories = set()
    for path in dict.fromkeys(paths):
        directory, name = os.path.split(path)
        if os.path.islink(path):
            real_path = os.path.realpath(path)
        else:
            real_path = os.path.join(resolve_directory(directory), name)
        status = os.stat(path)  # `st_ino` identifies hard links, but is 0 on some file systems.
        paths_by_inode.setdefault((status.st_dev, status.st_ino or real_path), []).append(path)
        if not _TABLE_SUFFIXES["CSV"].search(real_path):
            directories.add(os.path.dirname(real_path))
    for ancestor in {*_list_ancestors(path) for path in directories}:
        _reject_versioned_table(ancestor)
    selected_paths = {
        min(aliases, key=_count_symlinks) if len(aliases) > 1 else aliases[0]
        for aliases in paths_by_inode.values()
    }
    return [path for path in dict.fromkeys(paths) if path in selected_paths]


def _list_ancestors(path: str) -> list[Path]:
    return [Path(path), *Path(path).parents]


def _count_symlinks(path: str) -> int:
    return sum(ancestor.is_symlink() for ancestor in _list_ancestors(path))


def _reject_versioned_table(directory: Path) -> None:
    if os.path.isdir(directory / "_delta_log"):
        kind, reader = "a Delta", "polars.scan_delta"
    elif os.path.isdir(directory / ".hoodie"):
        kind, reader = "a Hudi", "a Hudi reader"
    elif os.access(metadata := directory / "metadata", os.R_OK) and any(
        _ICEBERG_LOG.fullmatch(file.name) for file in metadata.glob("*.json*")
    ):
        kind, reader = "an Iceberg", "polars.scan_iceberg"
    else:
        return
    raise ValueError(
        f"{str(directory)!r} is {kind} table, whose files include deleted rows; "
        f"in Python, pass as data the result of {reader}, "
        "or of polars.scan_parquet on its live files"
    )


def _list_directory(directory: str) -> list[str]:
    """List the data files at any depth, in natural order."""

    def raise_error(error: OSError) -> None:
        raise error

    files = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        subdirectories[:] = [
            name
            for name in subdirectories
            if (_is_visible(name) or re.match("_.*=", name))
            and not _is_symlink_to_ancestor(parent, name)
        ]
        files += [os.path.join(parent, name) for name in names if _is_visible(name)]
    if not files:
        raise FileNotFoundError(f"the directory {directory!r} contains no data files")
    files_by_format = {
        name: matches
        for name, suffix in _TABLE_SUFFIXES.items()
        if (matches := list(filter(suffix.search, files)))
    }
    if len(files_by_format) > 1:
        raise ValueError(
            f"the directory {directory!r} contains {' and '.join(files_by_format)} files; "
            "select one format with a glob such as '**/*.parquet'"
        )
    # Next to another format, JSON Lines files are typically logs or manifests.
    selected_paths = next(iter(files_by_format.values()), None)
    selected_paths = selected_paths or list(filter(_JSON_LINES_SUFFIX.search, files))
    return sorted(selected_paths or files, key=_get_natural_sort_key)


def _is_symlink_to_ancestor(parent: str, name: str) -> bool:
    path = os.path.join(parent, name)
    return os.path.islink(path) and Path(parent).resolve().is_relative_to(Path(path).resolve())


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))


def _get_natural_sort_key(path: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares digits as integers: `part-2` precedes `part-10`."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def parse_partitions(path: str) -> frozendict[str, str | None]:
    """Return the columns that the `key=value` directories in `path` define, as text."""
    return _parse_directory(os.path.dirname(path) if "=" in path else "")


@lru_cache(maxsize=1024)
def _parse_directory(directory: str) -> frozendict[str, str | None]:
    names = os.path.normpath(directory).split(os.sep)
    return frozendict(
        (unquote(key), None if value in ("", "__HIVE_DEFAULT_PARTITION__") else unquote(value))
        for key, value in (name.split("=", 1) for name in names if "=" in name)
    )


def format_path(path: str) -> str:
    """Format `path` for a message."""
    if path == STDIN:
        return "standard input"
    return path if path.isprintable() else repr(path)


def infer_partition_dtypes(paths: Iterable[str]) -> PartitionDtypes:
    """Return the common dtype of each partition key's values, or String if their dtypes differ."""
    dtypes = defaultdict(set)
    for key, text in {*parse_partitions(path).items() for path in paths}:
        dtypes[key].update([] if text is None else [_get_dtype(parse_partition_value(text))])
    return {
        key: pl.String() if len(candidates) > 1 else next(iter(candidates), pl.Int64())
        for key, candidates in dtypes.items()
    }


def convert_partition_value(text: str | None, dtype: pl.DataType) -> PartitionValue:
    """Convert the value in a directory name to the inferred `dtype` of its key."""
    return text if text is None or dtype == pl.String else parse_partition_value(text)


def convert_partition_dates(cells: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert a text column of partition values if `dtype` is a date or datetime type."""
    if not dtype.is_temporal():
        return cells
    values = {text: parse_partition_value(text) for text in cells.unique().drop_nulls()}
    return cells.replace_strict(values, default=None, return_dtype=dtype)


def parse_partition_value(text: str) -> PartitionValue:
    """Parse `text` as an integer, a date or a datetime, or else return it unchanged."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if match := _DATE.fullmatch(text):
        year, _, month, day, time = match.groups("")
        with suppress(ValueError, OverflowError):
            value = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
            if not time:
                return value.date()
            return value.astimezone(UTC) if value.tzinfo else value
    return text


def _get_dtype(value: PartitionValue) -> pl.DataType:
    match value:
        case datetime():
            return pl.Datetime("us", "UTC" if value.tzinfo else None)
        case date():
            return pl.Date()
        case int():
            return pl.Int64()
        case _:
            return pl.String()


class ByteCounts(NamedTuple):
    """Counts of the bytes that determine how a block must be parsed.

    `padding` is whitespace other than line ends and separators, and a lone return is a CR with no
    LF. `letter_pairs` are adjacent bytes from "A" up, without which a block has no words.
    """

    lines: int
    separators: int
    quotes: int
    hashes: int
    padding: int
    non_ascii: int
    lone_returns: int
    letter_pairs: int


def count_bytes(block: bytes, sep: str = ",") -> ByteCounts:
    return ByteCounts(*kernel.count_bytes(block, ord(sep[0]), 0))


class File:
    """An input file or pipe. A pipe can be read only once, so `peek_blocks` buffers its blocks."""

    def __init__(self, path: str, options: Options) -> None:
        self.path = path
        self.label = format_path(path)
        self.partitions = parse_partitions(path)
        self.is_pipe = path == STDIN or not os.path.isfile(path)
        self._encoding = options.encoding
        self._skip_lines = ranges = options.skip_lines
        # A `skip_lines` range that starts at line 1 is removed, and `first_line` is the line after
        # it. Other skipped lines are replaced by blank lines, to preserve line numbers.
        self.first_line = ranges[0].stop if ranges and 1 in ranges[0] else 1
        self._peeked_blocks: list[bytes] = []
        self._pipe_blocks: Iterator[bytes] | None = None
        self._is_consumed = False

    def peek_blocks(self) -> Iterator[bytes]:
        """Yield all blocks of a file on disk, or the first blocks of a pipe, which are buffered."""
        if not self.is_pipe or self._is_consumed:
            yield from self.iter_blocks()
            return
        self._pipe_blocks = self._pipe_blocks or self._open_blocks()
        yield from self._peeked_blocks
        for block in islice(self._pipe_blocks, PIPE_LOOKAHEAD_BLOCKS - len(self._peeked_blocks)):
            self._peeked_blocks.append(block)
            yield block

    def peek_first_block(self) -> bytes:
        """Return the first block without consuming a pipe."""
        return next(self.peek_blocks())

    def iter_blocks(self) -> Iterator[bytes]:
        """Return an iterator over all blocks.

        The first block has at least FIRST_BLOCK_LINES lines, if available, and no BOM or lone CR.
        """
        if self._is_consumed:
            raise ValueError(f"{self.label} can be read only once; save it to a file first")
        self._is_consumed = self.is_pipe
        peeked_blocks, self._peeked_blocks = self._peeked_blocks, []
        return chain(peeked_blocks, self._pipe_blocks or self._open_blocks())

    def _open_blocks(self) -> Iterator[bytes]:
        blocks, first_block = self._read_blocks(), b""
        for block in blocks:
            first_block += replace_lone_returns(block)
            if (
                first_block.count(b"\n") >= FIRST_BLOCK_LINES
                or len(first_block) >= 2 * MAX_LINE_BYTES
            ):
                break
        first_block = first_block.removeprefix(codecs.BOM_UTF8)
        if not first_block.strip():
            qualifier = " apart from skip_lines (--skip-lines)" if self._skip_lines else ""
            raise ValueError(f"{self.label} is empty{qualifier}")
        return chain([first_block], blocks)

    def read_small_file(self, max_bytes: int) -> bytes:
        """Return the UTF-8 text, or b"" for a pipe, a file over `max_bytes` or a read error."""
        try:
            if self.is_pipe or os.path.getsize(self.path) > max_bytes:
                return b""
            with open(self.path, "rb", buffering=0) as stream:
                text = stream.read()
            if decompressed := open_decompressed(io.BytesIO(text), text):
                text = decompressed.read(max_bytes + 1)
            if len(text) > max_bytes:
                return b""
            if self._encoding != "utf-8":
                text = text.decode(self._encoding).encode()
        except UnicodeError:
            return b""
        except get_decompression_errors():
            return b""
        text = text if text.endswith(b"\n") else text + b"\n"
        return replace_lone_returns(text).removeprefix(codecs.BOM_UTF8)

    def decode_block(self, block: bytes, first_line: int) -> str:
        """Decode a block that starts at `first_line`, or raise with the invalid line's number."""
        try:
            return block.decode()
        except UnicodeDecodeError as error:
            line = first_line + block.count(b"\n", 0, error.start)
            raise self._make_encoding_error(f"{self.label}, line {line}") from None

    def _make_encoding_error(self, location: str) -> ValueError:
        return ValueError(
            f"{location}: the text is not {self._encoding}; give its encoding, such as "
            f"{format_option('encoding', 'cp1252')} or {format_option('encoding', 'utf-16')}"
        )

    def _read_blocks(self) -> Iterator[bytes]:
        """Yield non-empty blocks with `skip_lines` applied."""
        next_line = 1
        for block in self._align_to_lines(self._read_chunks()):
            start = next_line
            if self._skip_lines:
                block = replace_lone_returns(block)
                next_line += block.count(b"\n")
            overlaps = (
                range(max(skipped_range.start, start), min(skipped_range.stop, next_line))
                for skipped_range in self._skip_lines
            )
            if spans := list(filter(None, overlaps)):
                lines = block.splitlines(keepends=True)
                for span in spans:
                    replacement = b"\n" if span.start > self.first_line else b""
                    lines[span.start - start : span.stop - start] = [replacement] * len(span)
                block = b"".join(lines)
            if block:
                yield block
            if any(next_line in span and span.stop == END_OF_FILE for span in self._skip_lines):
                return

    def _align_to_lines(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        remainder = b""
        for chunk in chunks:
            text = remainder + chunk
            # A line over MAX_LINE_BYTES contains an aligned range of `step` bytes with no LF.
            step = MAX_LINE_BYTES // 2
            if any(
                text.find(b"\n", stop - step, stop) < 0 for stop in range(step, len(text) + 1, step)
            ) and (max(map(len, text.splitlines())) > MAX_LINE_BYTES):
                raise ValueError(
                    f"{self.label} must be text with lines of at most 16 MB; got a longer line"
                )
            end = text.rfind(b"\n") + 1
            end = max(end, text.rfind(b"\r", end, -1) + 1)  # A final CR may be half of a CRLF.
            remainder = text[end:]
            yield text[:end]
        if remainder:
            yield remainder + b"\n"

    def _read_chunks(self) -> Iterator[bytes]:
        try:
            with ExitStack() as stack:
                chunks = _read_stream(*self._open_stream(stack))
                first = next(chunks, b"")
                for magic, reason in _UNSUPPORTED_FORMATS.items():
                    if first.startswith(magic):
                        raise ValueError(f"{self.label} {reason}")
                chunks = chain([first], chunks)
                if self._encoding not in ("utf-8", "utf-8-sig"):
                    chunks = map(str.encode, codecs.iterdecode(chunks, self._encoding))
                yield from chunks
        except UnicodeError:
            raise self._make_encoding_error(self.label) from None
        except get_decompression_errors() as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise ValueError(f"{self.label} is corrupt or truncated: {error}") from None

    def _open_stream(self, stack: ExitStack) -> tuple[IO[bytes], bool]:
        """Return the decompressed stream, and whether it can seek cheaply."""
        stream: IO[bytes]
        if self.path != STDIN:
            stream = stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
        elif sys.stdin is None:
            raise ValueError("path '-' requires an open standard input, but it is closed")
        else:
            stream = sys.stdin.buffer
        if not isinstance(stream, io.BufferedReader):
            stream = io.BufferedReader(stream)  # type: ignore[type-var]
            stack.callback(stream.detach)
        if decompressed := open_decompressed(stream, stream.peek(10)):
            return stack.enter_context(decompressed), False
        return stream, not self.is_pipe


def _read_stream(stream: IO[bytes], can_seek: bool) -> Iterator[bytes]:
    """Yield chunks that grow from FIRST_BLOCK_BYTES to BLOCK_BYTES."""
    size = FIRST_BLOCK_BYTES
    while True:
        line_remainder = 0
        if can_seek:  # Extend the chunk to a line end, so that `_align_to_lines` need not copy it.
            start = stream.tell()
            stream.seek(start + size)
            line_remainder = len(stream.readline(FIRST_BLOCK_BYTES))
            stream.seek(start)
        if not (chunk := stream.read(size + line_remainder)):
            return
        yield chunk
        if len(chunk) >= size:
            size = min(size * 8, BLOCK_BYTES)


def replace_lone_returns(text: bytes) -> bytes:
    """Convert all line ends to LF if `text` has a CR without an LF, which Polars does not split."""
    if b"\r" in text and count_bytes(text).lone_returns:
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text


def detect_compression(magic: bytes) -> str | None:
    """Return the codec of a file that starts with `magic`, or None if it is not compressed."""
    match = _MAGIC.match(magic)
    return match.lastgroup if match else None


def open_decompressed(stream: IO[bytes], magic: bytes) -> IO[bytes] | None:
    """Wrap `stream`, which starts with `magic`. Return None if it is not compressed."""
    match detect_compression(magic):
        case "gzip":
            return cast(IO[bytes], gzip.open(stream))
        case "bzip2":
            streams = _MultiStreamReader(stream, bz2.BZ2Decompressor, b"\0")
        case "xz":
            streams = _MultiStreamReader(
                stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), b"\0"
            )
        case "zstd":
            streams = _MultiStreamReader(stream, _create_zstd_decompressor, b"")
        case _:
            return None
    return io.BufferedReader(streams)


def _create_zstd_decompressor() -> zstd.ZstdDecompressor:
    # The default limit on the window size rejects the output of `zstd --long=31`.
    parameter = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={parameter: parameter.bounds()[1]})


def get_decompression_errors() -> tuple[type[Exception], ...]:
    """Return the exception types for corrupt data, without importing an unused codec."""
    names = ("lzma", "LZMAError"), ("compression.zstd", "ZstdError")
    loaded_types = (
        getattr(sys.modules[module], name) for module, name in names if module in sys.modules
    )
    return (EOFError, OSError, zlib.error, *loaded_types)


class _MultiStreamReader(io.RawIOBase):
    """Concatenated compressed streams, between which the bytes in `padding` are allowed.

    `bz2.open` and `lzma.open` stop without an error at padding or at a corrupt later stream.
    """

    def __init__(
        self, source: IO[bytes], create_decompressor: Callable[[], _Decompressor], padding: bytes
    ) -> None:
        self._source = source
        self._create_decompressor = create_decompressor
        self._padding = padding
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        output = memoryview(buffer)
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._decompressor.unused_data
                while not (data := data.lstrip(self._padding)):
                    if not (data := self._source.read(_READ_BYTES)):
                        return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (data := self._source.read(_READ_BYTES)):
                raise EOFError("the compressed data ends before its end-of-stream marker")
            if decompressed := self._decompressor.decompress(data, len(output)):
                output[: len(decompressed)] = decompressed
                return len(decompressed)
