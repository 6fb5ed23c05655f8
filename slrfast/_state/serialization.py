"""States as named arrays, in pickles and .npz archives. See docs/saved-states.md."""

import contextlib
import io
import itertools
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from slrfast import _kernel as kernel
from slrfast._columns.column import Column
from slrfast._columns.keys import UNKNOWN, KeyType, LevelSubset
from slrfast._columns.names import UNNAMED, SeriesNames, Unnamed
from slrfast._state import decay
from slrfast._state.state import (
    FIELDS,
    AmbiguousName,
    Labels,
    State,
    expand_fields,
    get_field_names,
)
from slrfast._state.windows import Window, WindowRows, validate_rows
from slrfast._util.atomic_write import open_atomic
from slrfast._util.time_units import check_time_unit
from slrfast._util.types import Array, PathOrFile

_FORMAT_ARRAY = "slrfast_format"
_ZIP_MAGIC = b"PK\x03\x04"
_TABLE_SUFFIX_PATTERN = (
    r"(?i)\.(parquet|parq|pq|arrows?|feather|ipc|orc|avro|[ct]sv|json|jsonl|ndjson|xlsx?|ods"
    r"|db|sqlite3?|duckdb)(\.(gz|bz2|xz|zstd?|zip|lz4))?$"
)
BASE_FORMAT, LATEST_FORMAT = 2, 3

# The saved fields are listed here, so that changing the in-memory layout cannot change the format.
_SAVED_FIELDS = (
    *("n", "n_missing", "mean_x", "mean_x_low", "mean_y", "mean_y_low", "slope", "slope_low"),
    *("sxx", "rss", "weight", "log_weight", "weight_low", "sxx_low", "rss_low", "log_weight_low"),
)
_KEY_TYPE_FIELDS = "kind", "detail", "categorical", "levels", "arrow_backed"
assert FIELDS == _SAVED_FIELDS, "changing FIELDS requires a new format version and a migration"


class Checkpoint(NamedTuple):
    """The contents of a state file or pickle."""

    state: State
    window_rows: WindowRows | None
    metadata: str | None  # `metadata` is the user's mapping, encoded as JSON.


def encode_metadata(metadata: object) -> str | None:
    """Return `metadata` as JSON, or raise if it would not load as an equal mapping."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping or None; got {type(metadata).__name__}")
    return json.dumps(_to_json_value(metadata, "metadata"))


def _to_json_value(value: object, label: str) -> object:
    """Convert `value` to built-in JSON types. `label` is its name in error messages."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, Mapping):
        for key in value:
            # JSON would convert `key` to a str, so a lookup by `key` would fail after loading.
            if not isinstance(key, str):
                raise TypeError(
                    f"the keys of {label} must be str; got {key!r}. Convert each with str(key)"
                )
        return {key: _to_json_value(item, f"{label}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, f"{label}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{label} must be finite, as JSON requires; got {value}")
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{label} must be a str, number, bool, None, list or mapping; got "
            f"{type(value).__name__}"
        )
    return value


def describe_state(state: State) -> dict[str, Any]:
    """Return the JSON-serializable metadata of `state`, which excludes values and key values."""
    labels, series = state.labels, state.labels.series
    names = {"x_name": labels.x_name, "y_name": labels.y_name, "weights_name": labels.weights_name}
    return {
        "time_unit": labels.time_unit,
        "x_kind": labels.x_kind,
        **{label: None if isinstance(name, Unnamed) else name for label, name in names.items()},
        "weighted": labels.weighted,
        "from_table": labels.from_table,
        "grid": labels.grid,
        "series": series and {"x": series.x, "y": series.y},
        "keys": None if state.keys is None else [*state.keys],
        "key_types": {
            name: {field: getattr(key_type, field) for field in _KEY_TYPE_FIELDS}
            for name, key_type in labels.key_types.items()
        },
        "level_subsets": {
            name: type_.level_subset
            for name, type_ in labels.key_types.items()
            if type_.level_subset
        },
        "halflife": labels.halflife,
        "planes": get_field_names(labels),
    }


def parse_labels(description: Mapping[str, Any]) -> Labels:
    """Return the Labels for a `description` in the current format."""

    def get_column_name(role: str) -> str:
        saved_name = description[f"{role}_name"]
        return UNNAMED[role] if saved_name is None else saved_name

    def to_tuple(items: list[Any] | None) -> tuple[Any, ...] | None:
        return None if items is None else tuple(items)

    series = description["series"]
    subsets = {
        key: LevelSubset(checksum, tuple(indexes))
        for key, (checksum, indexes) in description.get("level_subsets", {}).items()
    }
    labels = Labels(
        time_unit=description["time_unit"],
        x_kind=description["x_kind"],
        x_name=get_column_name("x"),
        y_name=get_column_name("y"),
        weighted=description["weighted"],
        weights_name=get_column_name("weights"),
        from_table=description["from_table"],
        grid=description["grid"],
        series=series and SeriesNames(to_tuple(series["x"]), to_tuple(series["y"])),
        key_types={
            key: KeyType(
                **attributes
                | {"levels": to_tuple(attributes["levels"]), "level_subset": subsets.get(key)}
            )
            for key, attributes in description["key_types"].items()
        },
        halflife=description["halflife"],
    )
    check_time_unit(labels.time_unit)
    if labels.halflife is not None and not decay.is_valid(labels.halflife):
        raise ValueError(
            "halflife must be a positive, finite float in 'rows' or 'nanoseconds'; "
            f"got {labels.halflife!r}"
        )
    if tuple(description["planes"]) != get_field_names(labels):
        raise ValueError(
            f"the saved fields must be {get_field_names(labels)}; got {description['planes']}"
        )
    return labels


def _upgrade_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a format 1 `description`, adding defaults for the labels that it lacks."""
    ambiguous_names = {
        f"{role}_name": AmbiguousName(role) for role in "xy" if description[f"{role}_name"] == role
    }
    defaults: dict[str, object] = {
        "weights_name": None,
        "series": None,
        "from_table": True,
        "grid": None,
        "key_types": dict.fromkeys(description["keys"] or (), UNKNOWN._asdict()),
        "halflife": None,
    }
    return {**description, **ambiguous_names, **defaults, "planes": _SAVED_FIELDS}


def choose_format(state: State) -> int:
    """Return the oldest format that holds `state`. Scaled discounted states require format 3."""
    is_scaled = state.labels.halflife and (state.values[FIELDS.index("log_weight")] < 0).any()
    return LATEST_FORMAT if is_scaled else BASE_FORMAT


def to_arrays(checkpoint: Checkpoint) -> dict[str, Array]:
    """Return the arrays of `checkpoint`, in the oldest format that can hold it."""
    state, window_rows, metadata = checkpoint
    extra_entries = {} if metadata is None else {"metadata": json.loads(metadata)}
    if window_rows is not None:
        extra_entries["window"] = window_rows.window
    description = describe_state(state) | extra_entries
    arrays = {
        _FORMAT_ARRAY: np.array(LATEST_FORMAT if extra_entries else choose_format(state)),
        "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
        "states": expand_fields(state.values),
    }
    if window_rows is not None:
        arrays |= {"window_counts": window_rows.counts, "window_rows": window_rows.rows}
    for index, column in enumerate((state.keys or {}).values()):
        values = column.values
        if values.dtype.kind == "O":
            arrays[f"key_{index}_lengths"] = np.fromiter(map(len, values), np.int64, len(values))
            values = np.frombuffer("".join(values).encode("utf-8", "surrogatepass"), np.uint8)
        arrays[f"key_{index}"] = values
        empty_mask = np.zeros(column.n_rows, bool)
        arrays[f"key_{index}_missing"] = empty_mask if column.mask is None else column.mask
    return arrays


def from_arrays(arrays: Mapping[str, Array], source: str) -> Checkpoint:
    """Return the checkpoint in `arrays`. `source` is their name in error messages."""
    if _FORMAT_ARRAY not in arrays:
        raise ValueError(
            f"{source} is not a saved slrfast state: it must contain the array {_FORMAT_ARRAY!r}, "
            "but does not"
        )
    with report_corruption(source):
        version = int(arrays[_FORMAT_ARRAY])
    check_version(version, source, range(1, LATEST_FORMAT + 1))
    with report_corruption(source):
        description = json.loads(arrays["description"].tobytes())
        if version == 1:
            description = _upgrade_format_1(description)
        state = _read_state(arrays, description)
        window_rows = _read_window_rows(arrays, description.get("window"), state)
        return Checkpoint(state, window_rows, encode_metadata(description.get("metadata")))


@contextlib.contextmanager
def report_corruption(source: str) -> Iterator[None]:
    """Re-raise a decoding error as a ValueError that reports `source` as corrupt."""
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{source} is corrupt: {cause}") from None


def check_version(version: int, source: str, supported_versions: range) -> None:
    if version < supported_versions.start:
        raise ValueError(
            f"{source} is corrupt: its format version must be at least {supported_versions.start}; "
            f"got {version}"
        )
    if version not in supported_versions:
        raise ValueError(
            f"{source} has format {version}, from a newer slrfast; this version reads formats up "
            f"to {supported_versions[-1]}, so upgrade slrfast"
        )


def _read_state(arrays: Mapping[str, Array], description: Mapping[str, Any]) -> State:
    labels, key_names = parse_labels(description), description["keys"]
    # A network buffer may be unaligned.
    values = np.require(arrays["states"], np.float64, ["C", "A"])
    if len(values) != (field_count := len(get_field_names(labels))):
        raise ValueError(f"the states array must have {field_count} fields; got {len(values)}")
    if kernel.collect_state_flags(values[: len(FIELDS)]) & kernel.OUT_OF_RANGE:
        raise ValueError(
            "the states array must have finite sums of squares below 1e290 and non-negative "
            f"counts; got out-of-range values, from {values[: len(FIELDS)].min():g} to "
            f"{values[: len(FIELDS)].max():g}"
        )
    series_shapes = {
        (len(series_names),) for series_names in labels.series or () if series_names is not None
    }
    if labels.series and series_shapes != {values.shape[1 + (key_names is not None) :][-1:]}:
        raise ValueError(
            "the number of series names must match the last axis of the states array, of shape "
            f"{values.shape}; got {sorted(series_shapes)}"
        )
    if key_names is None:
        return State(values, labels)
    keys = {name: _read_key(arrays, f"key_{index}") for index, name in enumerate(key_names)}
    key_shapes = {array.shape for key in keys.values() for array in key[:2] if array is not None}
    if values.ndim < 2 or key_shapes != {values.shape[1:2]}:
        raise ValueError(
            f"the number of keys must match axis 1 of the states array, of shape {values.shape}; "
            f"got key shapes {sorted(key_shapes)}"
        )
    return State(values, labels, keys)


def _read_window_rows(
    arrays: Mapping[str, Array], window: Window | None, state: State
) -> WindowRows | None:
    if window is None:
        return None
    counts, rows = (_to_native_array(arrays[name]) for name in ("window_counts", "window_rows"))
    window_rows = WindowRows(window, counts, rows)
    validate_rows(window_rows, state)
    return window_rows


def _to_native_array(values: Array) -> Array:
    """Return `values` as the kernel needs them: contiguous, aligned and in native byte order."""
    return np.require(values, values.dtype.newbyteorder("="), ["C", "A"])


def _read_key(arrays: Mapping[str, Array], name: str) -> Column:
    values = arrays[name]
    if values.dtype == np.uint8:
        text = values.tobytes().decode("utf-8", "surrogatepass")
        bounds = itertools.pairwise([0, *np.cumsum(arrays[f"{name}_lengths"]).tolist()])
        values = np.array([text[start:stop] for start, stop in bounds], object)
    null_mask = arrays[f"{name}_missing"]
    return Column.from_array(_to_native_array(values), null_mask if null_mask.any() else None)


# These functions write and read the arrays as an .npz archive.


def find_table_suffix(path: str | os.PathLike[str]) -> str | None:
    """Return the suffix of `path` if it denotes a table format, such as ".csv.gz"."""
    match = re.search(_TABLE_SUFFIX_PATTERN, os.fsdecode(path))
    return match[0] if match else None


def describe_source(source: PathOrFile) -> str:
    """Return the name of `source` for error messages."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "source"


def _require_binary_file(file: object, parameter: str, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        advice = f"open it with mode '{method[0]}b'"
    elif not hasattr(file, method):
        advice = "to keep a state in memory, pass an io.BytesIO"
    else:
        return
    raise TypeError(
        f"{parameter} must be a path or a binary file object; got {type(file).__name__}: {advice}"
    )


def write_archive(arrays: Mapping[str, Any], target: PathOrFile) -> None:
    if not isinstance(target, str | os.PathLike):
        _require_binary_file(target, "target", "write")
        # zipfile seeks back to complete its headers, which corrupts a file in append mode.
        np.savez(buffer := io.BytesIO(), **arrays)
        _write_bytes(target, buffer.getvalue())
        return
    if suffix := find_table_suffix(target):
        raise ValueError(
            f"the path must not have the table suffix {suffix!r}, because save writes an .npz "
            f"archive; got {os.fspath(target)!r}. Use the suffix '.npz', or write the table that "
            "to_dict() returns, as in polars.DataFrame(state.to_dict())"
            ".write_parquet('state.parquet'), and read it with Moments.from_dict"
        )
    with open_atomic(target) as file:
        np.savez(file, **arrays)


def _write_bytes(file: IO[bytes], content: bytes) -> None:
    """Write all of `content` and flush it. `file` stays open."""
    if isinstance(file, io.RawIOBase):  # An unbuffered write may accept only some of the bytes.
        remaining_bytes = memoryview(content)
        while remaining_bytes:
            if (byte_count := file.write(remaining_bytes)) is None:
                raise BlockingIOError("target must be in blocking mode; got a non-blocking file")
            remaining_bytes = remaining_bytes[byte_count:]
    else:
        file.write(content)
    if hasattr(file, "flush"):
        file.flush()


def read_archive(source: PathOrFile) -> dict[str, Array]:
    """Return the arrays in `source`, or {} for a valid archive that has no _FORMAT_ARRAY."""
    name = describe_source(source)
    if isinstance(source, str | os.PathLike):
        advice = "; read a table with Moments.from_dict" if find_table_suffix(source) else ""
        with open(source, "rb") as file:
            return _read_seekable_file(file, name, advice)
    _require_binary_file(source, "source", "read")
    if not (content := source.read()):
        raise ValueError(
            "source must contain a saved state, but is empty from its current position; if it was "
            "just written, call source.seek(0) first"
        )
    return _read_seekable_file(io.BytesIO(content), name)


def _read_seekable_file(file: IO[bytes], name: str, advice: str = "") -> dict[str, Array]:
    if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))):
        raise ValueError(
            f"{name} is not a saved slrfast state: it must be an .npz archive, but has no zip "
            f"signature{advice}"
        )
    if not zipfile.is_zipfile(file):
        raise ValueError(
            f"{name} is truncated: an .npz archive must end with a zip directory, but the zip "
            "directory is missing"
        )
    try:
        with zipfile.ZipFile(file) as archive:
            if f"{_FORMAT_ARRAY}.npy" not in archive.namelist():
                if corrupt_member := archive.testzip():
                    raise ValueError(
                        f"archive member {corrupt_member!r} must match its CRC-32 checksum, but "
                        "does not"
                    )
                return {}
            # zipfile reads only the last of several concatenated archives.
            if min(member.header_offset for member in archive.infolist()) > 0:
                raise ValueError(
                    "the file must contain one zip archive, but has several archives; save each "
                    "state to a separate file"
                )
            return dict(_read_members(archive))
    except MemoryError:
        raise
    except Exception as error:  # zipfile raises many exception types on corrupt data.
        raise ValueError(f"{name} is corrupt: {error}") from None


def _read_members(archive: zipfile.ZipFile) -> Iterator[tuple[str, Array]]:
    for name in archive.namelist():
        with archive.open(name) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # Reading to the end makes zipfile verify the CRC.
                raise ValueError(
                    f"archive member {name!r} must contain only an array, but has trailing bytes"
                )
        yield name.removesuffix(".npy"), array
