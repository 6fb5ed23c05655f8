"""Saving, loading and pickling states."""

import io
import pickle
import subprocess
import zipfile

import numpy as np
import pytest
from support.helpers import (
    ROOT,
    STATE_ATTRIBUTES,
    assert_same_state,
    build_python_command,
    get_bits,
)
from support.routes import save_and_load
from support.states import FIXTURE_ARGUMENTS, MONTHS_CSV, make_labelled_arguments

from slrfast import Moments

parametrize_kind = pytest.mark.parametrize("kind", FIXTURE_ARGUMENTS)
parametrize_round_trip = pytest.mark.parametrize(
    "round_trip",
    [save_and_load, lambda create_state: pickle.loads(pickle.dumps(create_state))],
    ids=["file", "pickle"],
)


def create_empty_state(kind):
    # Only the "shaped" kind has a datetime x.
    return Moments(time_unit="W" if kind == "shaped" else None)


def create_state(kind):
    return create_empty_state(kind).update(**FIXTURE_ARGUMENTS[kind])


@pytest.fixture
def path(tmp_path):
    """The path of a saved scalar state."""
    create_state("plain").save(tmp_path / "state.npz")
    return tmp_path / "state.npz"


@parametrize_kind
@parametrize_round_trip
def test_round_trip_is_bitwise_exact_and_updatable(kind, round_trip):
    restored_state = round_trip(create_state(kind))
    assert_same_state(restored_state, create_state(kind))
    assert_same_state(
        restored_state.update(**FIXTURE_ARGUMENTS[kind]),
        create_state(kind).update(**FIXTURE_ARGUMENTS[kind]),
    )


@parametrize_kind
@parametrize_round_trip
def test_empty_state_remains_identity_after_round_trip(kind, round_trip):
    assert_same_state(
        round_trip(create_empty_state(kind)).update(**FIXTURE_ARGUMENTS[kind]), create_state(kind)
    )


@parametrize_round_trip
def test_round_trip_preserves_scalar_updates_and_large_counts(round_trip):
    moments = Moments.from_centered(n=2**40 + 1, mean_x=1, mean_y=2, sxx=3, sxy=1, syy=5)
    assert round_trip(moments.update(1.0, 2.0)).n == 2**40 + 2


@parametrize_round_trip
def test_round_trip_preserves_text_keys(round_trip):
    keys = ["", "None", "a", "a\0", "a ", "nan", "\N{SNOWMAN}\n", None]
    moments = Moments().update(np.arange(24), np.arange(24) ** 2, by=keys * 3)
    assert round_trip(moments).groups["group"].tolist() == keys


def load_fixture(name):
    path = ROOT / "tests" / "fixtures" / name
    return Moments.load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())


@parametrize_kind
@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_format_1_loads(kind, suffix):
    loaded_state, new_state = load_fixture(f"format1_{kind}.{suffix}"), create_state(kind)
    for label in ("shape", "x_name", "y_name", "weighted", "x_kind", "groups"):
        assert repr(getattr(loaded_state, label)) == repr(getattr(new_state, label))
    assert loaded_state.x_kind == "number" or loaded_state.time_unit == "W"
    merged_state, doubled_fit = (loaded_state + new_state).fit(), (new_state + new_state).fit()
    for name in ("n", "n_missing", "slope", "intercept", "sigma", "loglik"):
        np.testing.assert_allclose(
            getattr(merged_state, name), getattr(doubled_fit, name), rtol=1e-13
        )


@parametrize_kind
def test_file_contains_no_pickled_objects(kind, path):
    create_state(kind).save(path)
    with np.load(path, allow_pickle=False) as archive:
        assert not any(archive[name].dtype.hasobject for name in archive.files)


@parametrize_kind
def test_pickle_is_independent_of_instruction_set(kind):
    pickle_bytes = pickle.dumps(create_state(kind)) + pickle.dumps(create_state(kind).fit())
    assert not [name for name in (b"baseline", b"avx", b"x86") if name in pickle_bytes]


def test_save_writes_only_the_given_path(tmp_path):
    for kind in FIXTURE_ARGUMENTS:
        create_state(kind).save(str(tmp_path / "today"))
    assert [file.name for file in tmp_path.iterdir()] == ["today"]
    assert_same_state(Moments.load(str(tmp_path / "today")), create_state("keyed"))


def test_missing_file_or_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        Moments.load(tmp_path / "absent.npz")
    with pytest.raises(FileNotFoundError):
        create_state("plain").save(tmp_path / "absent" / "state.npz")


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_truncated_file_is_rejected(path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(ValueError, match=r"truncated|empty"):
        Moments.load(path)


def test_corrupted_byte_is_detected_or_has_no_effect(path):
    content, expected, messages = (
        path.read_bytes(),
        get_bits(create_state("plain"), STATE_ATTRIBUTES),
        [],
    )
    for offset in range(0, len(content), 3):
        corrupted_bytes = bytearray(content)
        corrupted_bytes[offset] ^= 0x55
        path.write_bytes(corrupted_bytes)
        try:
            assert get_bits(Moments.load(path), STATE_ATTRIBUTES) == expected
        except ValueError as error:
            messages.append(str(error).replace(str(path), ""))
    assert sum("corrupt" in message for message in messages) > len(messages) / 2


def rewrite_archive(path, transform):
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **transform(arrays))


@parametrize_kind
def test_archive_with_missing_member_is_rejected(kind, path):
    create_state(kind).save(path)
    with zipfile.ZipFile(path) as archive:
        members = [name.removesuffix(".npy") for name in archive.namelist()]
    for member in members:
        create_state(kind).save(path)
        rewrite_archive(
            path, lambda arrays, member=member: {k: v for k, v in arrays.items() if k != member}
        )
        with pytest.raises(ValueError, match=r"corrupt|not a"):
            Moments.load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"x,y\n1,2\n3,4\n" * 20),
        lambda file: np.save(file, np.arange(9)),
        lambda file: np.savez(file, x=np.arange(9)),
        lambda file: pickle.dump(create_state("plain"), file),
    ],
    ids=["text", "npy", "unrelated npz", "pickle"],
)
def test_non_state_file_is_rejected(path, write):
    write(content := io.BytesIO())
    path.write_bytes(content.getvalue())
    with pytest.raises(ValueError, match="not a"):
        Moments.load(path)


def test_newer_format_is_rejected(path):
    rewrite_archive(path, lambda arrays: arrays | {"slrfast_format": np.array(4)})
    with pytest.raises(ValueError, match="newer"):
        Moments.load(path)


BLOCKING_SAVE_SCRIPT = """
import os, time
import numpy as np, slrfast

def block_fsync(descriptor):
    print("written", flush=True)
    time.sleep(120)

os.fsync = block_fsync
slrfast.Moments().update(np.arange(3), np.ones((3, 5000))).save(os.environ["TARGET"])
"""


def test_process_killed_during_save_preserves_old_file(path):
    command = build_python_command(BLOCKING_SAVE_SCRIPT, TARGET=str(path))
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        process.kill()
    assert first_line == "written\n"
    assert_same_state(Moments.load(path), create_state("plain"))


def test_failed_save_preserves_old_file_and_removes_temporary_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        create_state("keyed").save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_state(Moments.load(path), create_state("plain"))


@parametrize_round_trip
def test_round_trip_preserves_explicit_name_y(round_trip):
    table = {"x": [1, 2], "y": [1, 3], "kwh": [2, 5]}
    with pytest.raises(ValueError, match="rename"):
        round_trip(Moments().update("x", "y", data=table)).update("x", "kwh", data=table)


def test_format_1_treats_y_as_unnamed_unless_other_state_uses_column_y():
    format_1_state = load_fixture("format1_keyed.npz")
    assert (format_1_state + create_state("keyed").rename(y="kwh")).y_name == "kwh"
    with pytest.raises(ValueError, match="rename"):
        format_1_state + create_state("keyed").rename(y="log(y)")


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_format_1_merges_with_csv_keys_and_frames(suffix, tmp_path):
    pandas = pytest.importorskip("pandas")
    (tmp_path / "rows.csv").write_text(MONTHS_CSV)
    months = load_fixture(f"format1_months.{suffix}").update(
        "t", "kwh", by="month", data=tmp_path / "rows.csv"
    )
    assert (months.groups["month"].tolist(), months.n.tolist()) == (["2", "10"], [4, 4])
    assert months.fit().slope.tolist() == [2, 1]
    frame = pandas.DataFrame({"a": [0, 1], "b": [0, 2]})
    assert load_fixture(f"format1_frame.{suffix}").update([0, 1], frame).fit()["b"].slope == 2


@pytest.mark.parametrize("suffix", ["npz", "pickle"])
def test_format_2_loads(suffix):
    pytest.importorskip("pandas")
    loaded_state, new_state = (
        load_fixture(f"format2_labelled.{suffix}"),
        Moments().update(**make_labelled_arguments()),
    )
    assert loaded_state._get_state().labels == new_state._get_state().labels
    merged_state, doubled_fit = (
        (loaded_state + new_state).fit().to_pandas(),
        (new_state + new_state).fit().to_pandas(),
    )
    assert merged_state[["size", "day", "series", "n"]].equals(
        doubled_fit[["size", "day", "series", "n"]]
    )
    np.testing.assert_allclose(merged_state.slope, doubled_fit.slope, rtol=1e-13)


def test_format_1_merges_with_parquet_period_keys(tmp_path):
    pandas = pytest.importorskip("pandas")
    months = pandas.PeriodIndex(["2024-01", "2024-01", "2024-10", None], freq="M")
    pandas.DataFrame({"x": range(4), "y": range(4), "m": months}).to_parquet(tmp_path / "f.parquet")
    merged_state = load_fixture("format1_periods.npz").update(
        "x", "y", by="m", data=tmp_path / "f.parquet"
    )
    assert (merged_state.groups["m"].tolist(), merged_state.n.tolist()) == (
        ["2024-01", "2024-10", None],
        [4, 2, 2],
    )


@pytest.mark.parametrize("name", ["s.parquet", "s.PQ", "s.csv.gz", "s.feather", "s.json", "s.db"])
def test_save_rejects_table_suffix_and_keeps_the_file(name, tmp_path):
    (tmp_path / name).write_text("rows")
    with pytest.raises(ValueError, match=rf"table suffix '{name[1:]}'.*to_dict\(\)"):
        create_state("plain").save(tmp_path / name)
    assert (tmp_path / name).read_text() == "rows"
    with pytest.raises(ValueError, match=r"read a table with Moments\.from_dict"):
        Moments.load(tmp_path / name)


@pytest.mark.parametrize("name", ["rows.csv.npz", "state", "rows.csv.state"])
def test_save_accepts_other_suffixes(name, tmp_path):
    create_state("plain").save(tmp_path / name)
    assert_same_state(Moments.load(tmp_path / name), create_state("plain"))


def test_archive_with_table_suffix_loads(path):
    assert_same_state(
        Moments.load(path.rename(path.with_suffix(".parquet"))), create_state("plain")
    )
