"""A state propagates the skipped lines of its text files to its fits."""

import pickle

from slrfast import Moments


def test_skipped_lines_propagate_through_merge_and_selection(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for path in paths:
        path.write_text("dose,response,site\nmg,ml,\n1,2,a\n2,4,a\n3,7,a\n")
    merged_state = sum(Moments().update("dose", "response", by="site", data=path) for path in paths)
    expected = tuple(f"{path}, line 2: head" for path in paths)
    for state in (
        merged_state,
        merged_state[:1],
        merged_state.group("a"),
        merged_state.regroup(),
        merged_state.rename(x="x"),
    ):
        assert state.fit()._line.skipped_lines == expected
    assert pickle.loads(pickle.dumps(merged_state)).fit()._line.skipped_lines == ()
