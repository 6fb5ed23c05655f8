"""Saving and loading checkpoints: file objects, metadata and state format version 3."""

import copy
import gzip
import io
import json
import pickle
from types import MappingProxyType

import numpy as np
import pytest
from support.helpers import ROOT, assert_same_state
from support.states import FIXTURE_ARGUMENTS, WINDOW_KINDS, update_window

from slrfast import Moments

METADATA = {"offset": 2**70, "partitions": {"0": [1, 0.1, None, True]}, "topic": "Zürich\0"}


class UnbufferedPipe(io.RawIOBase):
    """A non-seekable file that transfers at most 100 bytes per call."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data[:100]
        return len(data[:100])

    def readinto(self, buffer):
        data = self.content[: min(len(buffer), 100)]
        buffer[: len(data)] = data
        del self.content[: len(data)]
        return len(data)


def create_state(kind="keyed"):
    return Moments().update(**FIXTURE_ARGUMENTS[kind])


def save_to_bytes(state, **options):
    state.save(file := io.BytesIO(), **options)
    return file.getvalue()


def create_checkpoint(metadata=METADATA):
    return Moments.load(io.BytesIO(save_to_bytes(create_state(), metadata=metadata)))


def get_format(content):
    with np.load(io.BytesIO(content)) as archive:
        return archive["slrfast_format"]


@pytest.mark.parametrize("kind", FIXTURE_ARGUMENTS)
def test_round_trip_through_non_seekable_file_preserves_the_state(kind):
    create_state(kind).save(pipe := UnbufferedPipe(), metadata=METADATA)
    restored_state = Moments.load(pipe)
    assert_same_state(restored_state, create_state(kind))
    assert restored_state.metadata == METADATA
    assert not pipe.closed


def test_round_trip_through_compressed_file_preserves_the_state(tmp_path):
    with gzip.open(tmp_path / "state.gz", "wb") as file:
        create_state().save(file)
    with gzip.open(tmp_path / "state.gz") as file:
        assert_same_state(Moments.load(file), create_state())


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_file_object_is_flushed_and_loads_by_path(tmp_path, mode):
    with open(tmp_path / "state.npz", mode) as file:
        create_state().save(file)
        assert_same_state(Moments.load(tmp_path / "state.npz"), create_state())


def test_load_starts_at_the_current_position():
    file = io.BytesIO(b"header" + save_to_bytes(create_state()))
    file.read(len(b"header"))
    assert_same_state(Moments.load(file), create_state())


def test_file_at_its_end_is_rejected_with_advice():
    create_state().save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"source\.seek\(0\)"):
        Moments.load(file)
    file.seek(0)
    assert_same_state(Moments.load(file), create_state())


def test_truncated_and_concatenated_files_are_rejected():
    content = save_to_bytes(create_state())
    with pytest.raises(ValueError, match="source is truncated"):
        Moments.load(io.BytesIO(content[:-1]))
    with pytest.raises(ValueError, match="several archives"):
        Moments.load(io.BytesIO(content + save_to_bytes(create_state("plain"))))


@pytest.mark.parametrize("file", [io.StringIO(), b"PK", None, 3])
def test_other_types_of_file_are_rejected(file):
    with pytest.raises(TypeError, match="target must be a path or a binary file object"):
        create_state().save(file)
    with pytest.raises(TypeError, match="source must be a path or a binary file object"):
        Moments.load(file)


@pytest.mark.parametrize(("metadata", "version"), [(None, 2), ({}, 3), (METADATA, 3)])
def test_format_3_is_used_only_for_metadata(metadata, version):
    content = save_to_bytes(create_state(), metadata=metadata)
    assert get_format(content) == version
    assert Moments.load(io.BytesIO(content)).metadata == metadata


def test_metadata_accepts_numpy_scalars_tuples_and_any_mapping():
    metadata = frozendict(a=np.int64(2**62 + 1), b=(np.float32(0.5), np.True_))
    restored_state = create_checkpoint(MappingProxyType({"nested": metadata}))
    assert restored_state.metadata == {"nested": {"a": 2**62 + 1, "b": [0.5, True]}}


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ([1], TypeError, "metadata must be a mapping or None; got list"),
        ({"offsets": {0: 5}}, TypeError, r"keys of metadata\['offsets'\] must be str; got 0"),
        ({"a": [1, {2}]}, TypeError, r"metadata\['a'\]\[1\] must be a str, .* got set"),
        ({"a": np.datetime64(1, "ns")}, TypeError, "got datetime64"),
        ({"a": np.nan}, ValueError, r"metadata\['a'\] must be finite"),
    ],
)
def test_invalid_metadata_is_rejected_before_any_write(tmp_path, metadata, error, message):
    create_state().save(path := tmp_path / "state.npz", metadata=METADATA)
    for target in (path, file := io.BytesIO()):
        with pytest.raises(error, match=message):
            create_state().save(target, metadata=metadata)
    assert (Moments.load(path).metadata, file.getvalue()) == (METADATA, b"")


def test_updates_copies_and_pickles_keep_metadata():
    state = create_checkpoint().update(**FIXTURE_ARGUMENTS["keyed"])
    state.metadata["partitions"].clear()
    for result in (state, state.copy(), copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert result.metadata == METADATA


def test_merges_and_selections_have_no_metadata():
    state, total_state = create_checkpoint(), create_checkpoint()
    total_state += state
    results = [
        total_state,
        state + state,
        sum([state]),
        state[:1],
        state.regroup(),
        state.fit().moments,
    ]
    assert [result.metadata for result in results] == [None] * len(results)
    assert state.metadata == METADATA


def test_save_never_writes_the_metadata_of_an_earlier_checkpoint():
    """A stale stream offset in the metadata would make a resumed consumer add rows twice."""
    state = create_checkpoint().update(**FIXTURE_ARGUMENTS["keyed"])
    assert Moments.load(io.BytesIO(save_to_bytes(state))).metadata is None


# The following tests cover states with a sliding window.

parametrize_window = pytest.mark.parametrize("kind", WINDOW_KINDS)
ROUND_TRIPS = {
    "file": lambda state: Moments.load(io.BytesIO(save_to_bytes(state))),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "deepcopy": copy.deepcopy,
}


def create_window(kind, row_count=23):
    state = Moments(window=WINDOW_KINDS[kind][0])
    return update_window(state, kind, 0, row_count) if row_count else state


def assert_same_after_updates(actual, expected, kind, start=23):
    """Assert that both states stay bitwise equal as updates evict the saved window rows."""
    assert actual.window == expected.window
    for index in range(start, start + 15, 5):
        assert_same_state(
            *(update_window(state, kind, index, index + 5) for state in (actual, expected))
        )


@parametrize_window
@pytest.mark.parametrize("row_count", [0, 1, 23])
@pytest.mark.parametrize("round_trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_window_resumes_bit_for_bit(kind, row_count, round_trip):
    state = create_window(kind, row_count)
    assert get_format(save_to_bytes(state)) == 3
    assert_same_after_updates(round_trip(round_trip(state)), state, kind, row_count)


def test_window_unpickles_from_read_only_unaligned_buffers():
    buffers, state = [], create_window("duration")
    content = pickle.dumps(state, protocol=5, buffer_callback=buffers.append)
    shifted_buffers = [memoryview(b"\0" + bytes(buffer))[1:] for buffer in buffers]
    assert_same_after_updates(pickle.loads(content, buffers=shifted_buffers), state, "duration")


def test_fit_of_a_window_is_saved_in_format_2():
    assert get_format(save_to_bytes(create_window("rows").fit().moments)) == 2


@parametrize_window
@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_format_3_fixture_loads_and_resumes(kind, suffix):
    path = ROOT / "tests" / "fixtures" / f"format3_{kind}.{suffix}"
    loaded_state = Moments.load(path) if suffix == "npz" else pickle.loads(path.read_bytes())
    new_state = create_window(kind)
    assert (loaded_state.window, loaded_state.metadata) == (new_state.window, METADATA)
    for index in range(23, 33):
        for name in ("n", "n_missing", "slope", "intercept", "sigma"):
            actual, expected = (getattr(state.fit(), name) for state in (loaded_state, new_state))
            np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-15)
        for state in (loaded_state, new_state):
            update_window(state, kind, index, index + 1)


def replace_entries(description, **entries):
    return np.frombuffer(json.dumps(json.loads(bytes(description)) | entries).encode(), np.uint8)


@pytest.mark.parametrize(
    ("name", "corrupt_archive"),
    [
        ("window_rows", lambda rows: rows[1:]),
        ("window_rows", lambda rows: rows.astype(np.float32)),
        ("window_counts", lambda counts: counts[:, :1]),
        ("window_counts", np.ravel),
        ("window_counts", lambda counts: counts + np.array([0, 9])),
        ("description", lambda text: replace_entries(text, window={"rows": 2})),
        ("description", lambda text: replace_entries(text, window=5)),
        ("description", lambda text: replace_entries(text, metadata=[1])),
    ],
)
def test_inconsistent_format_3_is_rejected(name, corrupt_archive):
    with np.load(io.BytesIO(save_to_bytes(create_window("rows")))) as archive:
        np.savez(file := io.BytesIO(), **(dict(archive) | {name: corrupt_archive(archive[name])}))
    with pytest.raises(ValueError, match="source is corrupt"):
        Moments.load(io.BytesIO(file.getvalue()))
