"""`merge` of states with several keys, named series or a half-life."""

import shlex

import pytest

import slrfast


def save_state(cli, name, flags):
    cli.run_successfully("fit", "sales.csv", *flags.split(), "--save", name)


def get_column(fits, name):
    return [fit[name] for fit in fits]


def test_regrouped_states_match_a_direct_fit(cli, sales):
    save_state(cli, "fine.npz", "-x price -y a -y b --by month --by site")
    for merge_flags, fit_flags in (("--by site --compare",) * 2, ("--total", "")):
        fits = cli.run_json("merge", "fine.npz", *f"{merge_flags} --inverse 20".split())
        flags = f"-x price -y a -y b {fit_flags} --inverse 20"
        expected = cli.run_json("fit", "sales.csv", *flags.split())
        for fit, direct_fit in zip(fits, expected, strict=True):
            assert fit.pop("inverse")[0] == pytest.approx(direct_fit.pop("inverse")[0])
            assert fit == pytest.approx(direct_fit)


def test_regrouped_total_cannot_overwrite_a_state_with_more_keys(cli, sales):
    save_state(cli, "fine.npz", "-x price -y a --by month --by site")
    save_state(cli, "sites.npz", "-x price -y a --by site")
    arguments = "merge", "sites.npz", "fine.npz", "--by", "site", "--save"
    assert "drops key columns" in cli.run_failing(*arguments, "fine.npz")
    assert slrfast.Moments.load("fine.npz").shape == (24,)
    cli.run_successfully(*arguments, "sites.npz")
    assert slrfast.Moments.load("sites.npz").n.tolist() == [240, 240]
    assert "sites.npz: --by must name keys of the state" in cli.run_failing(
        "merge", "sites.npz", "--by", "month"
    )


@pytest.mark.parametrize("flag", ["--total", "--compare", "--by site"])
def test_group_flags_reject_an_ungrouped_state(cli, sales, flag):
    save_state(cli, "one.npz", "-x price -y a")
    assert "requires groups" in cli.run_failing("merge", "one.npz", *flag.split())


def test_series_merge_by_name_and_keep_their_names_when_x_is_renamed(cli, sales):
    save_state(cli, "ab.npz", "-x price -y a -y b")
    slrfast.Moments().update("price", ["b", "a"], data=sales).rename(x="cost").save("ba.npz")
    suggested_flags = shlex.split(
        cli.run_failing("merge", "ab.npz", "ba.npz").rpartition("add ")[2]
    )
    fits = cli.run_json("merge", "ab.npz", "ba.npz", *suggested_flags)
    assert (get_column(fits, "series"), get_column(fits, "n")) == (["a", "b"], [480, 480])
    assert get_column(fits, "slope") == pytest.approx(slrfast.Moments.load("ab.npz").fit().slope)
    assert "--rename X -" in cli.run_failing("merge", "ab.npz", "--rename", "price", "y")


def test_predict_is_rejected_if_one_x_series_is_transformed(cli, sales):
    slrfast.Moments().update(["price", "log(price)"], "a", data=sales).save("xs.npz")
    assert "one series at a time" in cli.run_failing("merge", "xs.npz", "--predict", "3")


def test_discounted_states_merge_and_regroup(cli, sales):
    def build_state(rows, by):
        return slrfast.Moments(halflife="30D").update("price", "a", data=rows, times="day", by=by)

    build_state(sales[:100], ["site", "month"]).save("old.npz")
    build_state(sales[100:], ["site", "month"]).save("new.npz")
    fits = cli.run_json("merge", "new.npz", "old.npz", "--by", "site")
    assert get_column(fits, "slope_stderr") == pytest.approx(
        build_state(sales, "site").fit().slope_stderr
    )
    assert "discounted" in cli.run_failing("merge", "new.npz", "--compare")
