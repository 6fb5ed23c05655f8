import os
import shlex

import numpy as np
import pytest

import slrfast


def test_state_with_constant_x_is_saved_and_merges(subprocess_cli):
    status, stdout, stderr = subprocess_cli.run(
        "fit", "-", "--save", "total.npz", "--format", "json", text="x,y\n1,1\n1,3\n"
    )
    assert (status, stdout.split()) == (0, ["[", "]"])
    assert "saved total.npz" in stderr
    subprocess_cli.run_successfully("fit", "-", "--save", "today.npz", text="x,y\n2,4\n3,7\n")
    (fit,) = subprocess_cli.run_json("merge", "total.npz", "today.npz", "--save", "total.npz")
    expected = slrfast.fit([1, 1, 2, 3], [1, 3, 4, 7])
    assert [fit["slope"], fit["sigma"]] == pytest.approx([expected.slope, expected.sigma])
    assert slrfast.Moments.load(subprocess_cli.directory / "total.npz").n == 4


@pytest.mark.parametrize("x", ["t", "it's t", "-t", "x"])
def test_rename_advice_works_as_printed(cli, x):
    slrfast.Moments().update(x, "kwh", data={x: [1, 2], "kwh": [2, 4]}).save("a.npz")
    slrfast.Moments().update("u", "use", data={"u": [3], "use": [6]}).save("b.npz")
    suggested_flags = shlex.split(cli.run_failing("merge", "a.npz", "b.npz").rpartition(" add ")[2])
    (fit,) = cli.run_json("merge", "a.npz", "b.npz", *suggested_flags, "--save", "total.npz")
    assert (fit["n"], fit["slope"]) == (3, 2)
    total_fit = slrfast.Moments.load("total.npz").fit()
    assert (total_fit.x_name, total_fit.y_name) == ("u" if x == "x" else x, "kwh")


def test_rename_is_not_advised_for_a_group_mismatch(cli):
    table = {"t": [1, 2], "a": [2, 4], "b": [1, 1]}
    slrfast.Moments().update("t", "a", data=table).save("a.npz")
    slrfast.Moments().update("t", "b", data=table, by="a").save("b.npz")
    message = cli.run_failing("merge", "a.npz", "b.npz")
    assert "groups" in message
    assert "rename" not in message


def test_groups_merge_by_key(subprocess_cli):
    slrfast.Moments().update([1, 2, 1], [1, 3, 5], by=[7, 7, 9]).save(
        subprocess_cli.directory / "a.npz"
    )
    slrfast.Moments().update([2], [4], by=[9]).save(subprocess_cli.directory / "b.npz")
    fits = subprocess_cli.run_json("merge", "a.npz", "b.npz", "--predict", "0")
    assert [(fit["group"], fit["predictions"][0]["estimate"]) for fit in fits] == [(7, -1), (9, 6)]


def test_failed_merge_names_the_state_and_preserves_the_total(subprocess_cli):
    total_fit = subprocess_cli.directory / "total.npz"
    slrfast.Moments().update([1, 2, 3], [1, 3, 2]).save(total_fit)
    slrfast.Moments().update([1], [1], by=[7]).save(subprocess_cli.directory / "keyed.npz")
    original_bytes = total_fit.read_bytes()
    assert "keyed.npz" in subprocess_cli.run_failing(
        "merge", total_fit, "keyed.npz", "--save", total_fit
    )
    assert "data.csv" in subprocess_cli.run_failing(
        "merge", total_fit, "data.csv", "--save", total_fit
    )
    slrfast.Moments().update([4], [5]).save(subprocess_cli.directory / "today.npz")
    assert "not dates" in subprocess_cli.run_failing(
        "merge", total_fit, "today.npz", "--save", total_fit, "--predict", "2030-01"
    )
    assert "input file" in subprocess_cli.run_failing("merge", total_fit, "-o", total_fit)
    assert total_fit.read_bytes() == original_bytes


def test_predict_takes_durations_in_the_time_unit(subprocess_cli):
    hours = np.array([1, 2, 4], dtype="m8[h]")
    slrfast.Moments(time_unit="h").update(hours, [10, 20, 40]).save(
        subprocess_cli.directory / "a.npz"
    )
    (fit,) = subprocess_cli.run_json("merge", "a.npz", "--predict", "-1.5", "1e8")
    assert [point["estimate"] for point in fit["predictions"]] == pytest.approx([-15, 1e9])


@pytest.mark.parametrize("alias", ["a.npz", "./a.npz", "symbolic.npz", "hard.npz"])
def test_state_listed_twice_is_rejected(cli, alias):
    slrfast.Moments().update([1, 2], [1, 3]).save("a.npz")
    slrfast.Moments().update([1, 2], [1, 3]).save("b.npz")
    os.symlink("a.npz", "symbolic.npz")
    os.link("a.npz", "hard.npz")
    message = cli.run_failing("merge", "a.npz", "b.npz", alias, "--save", "total.npz")
    assert f"a.npz and {alias} are the same state file" in message
    assert not os.path.exists("total.npz")
    assert cli.run_json("merge", "a.npz", "b.npz")[0]["n"] == 4
