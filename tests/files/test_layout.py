"""Detection of separators, headers and non-data rows in text files."""

import gzip

import pytest
from support.helpers import build_column_specs

from slrfast import scan

pytestmark = pytest.mark.usefixtures("any_block_size")

CLEAN = {"x": [1, 2, 4], "y": [2.5, -3, 7]}
VARIANTS = {
    "clean": "x,y\n1,2.5\n2,-3\n4,7\n",
    "no last line end": "x,y\n1,2.5\n2,-3\n4,7",
    "CRLF and BOM": "\ufeffx,y\r\n1,2.5\r\n2,-3\r\n4,7\r\n",
    "CR": "x,y\r1,2.5\r2,-3\r4,7\r",
    "mixed line ends": "x,y\r\n1,2.5\r2,-3\n4,7\r",
    "CR CR LF": "x,y\r\r\n1,2.5\r\r\n2,-3\r\r\n4,7\r\r\n",
    "semicolons": "x;y\n1;2,5\n2;-3\n4;7\n",
    "tabs": "x\ty\n1\t2.5\n2\t-3\n4\t7\n",
    "bars": "| x | y |\n| 1 | 2.5 |\n| 2 | -3 |\n| 4 | 7 |\n",
    "spaces": "  x     y\n  1   2.5\n\n  2\t-3\n  4     7  \n",
    "spaces and quotes": 'n x y\n"a b" 1 2.5\n"" 2 -3\nc 4 7\n',
    "wide spaces": "the site  x  y\nNew York  1  2.5\nRome      2  -3\nLa Paz    4  7\n",
    "wide spaces, shifted": "my id  x  y  at\n9  1  2.5  a b\n9  2  -3  a b\n9  4  7  a b\n",
    "blank lines": "\n\nx,y\n\n1,2.5\n   \n2,-3\n\n4,7\n\n\n",
    "bare separators": ",,\nx,y,z\n1,2.5,a\n,,\n2,-3,b\n4,7,c\n,,\n , ,\n,,,,,\n",
    "trailing separators": "x,y,\n1,2.5,\n2,-3,\n4,7,\n",
    "only the rows trail": "x,y\n1,2.5,\n2,-3,,\n4,7\n",
    "only the header trails": "x,y,,\n1,2.5\n2,-3\n4,7\n",
    "unnamed notes": "x,y,\n1,2.5,\n2,-3,check\n4,7,\n",
    "short rows": "x,y,note\n1,2.5\n2,-3\n4,7,late\n",
    "quoted": '"x","y"\n"1","2.5"\n"2","-3"\n"4","7"\n',
    "padded": ' X , Y \n 1 , 2.5 \n2, "-3"\n" 4 ",7\t\n',
    "padded quotes": 'a, x, y\nk, 1, 2.5\n "b, c", 2, -3\nk, 4, 7\n',
    "titles": "Plot of x and y\nExported,2024-01-01\n\nx,y\n1,2.5\n2,-3\n4,7\n",
    "title with the names": "y against x\nid x y\n9 1 2.5\n9 2 -3\n9 4 7\n",
    "title with a quote": 'The 5" pipe\n"open\nx,y\n1,2.5\n2,-3\n4,7\n',
    "sep line": "sep=;\nx;y\n1;2.5\n2;-3\n4;7\n",
    "comments": "# x, y, and more\nx,y\n1,2.5\n# a, b, c\n#3,9\n2,-3\n4,7\n# end\n",
    "comment with an open quote": 'x,y\n1,2.5\n# see,"this\n2,-3\n# and that"\n4,7\n',
    "row commented out": "id,x,y\n1,1,2.5\n#2,5,5\n3,2,-3\n4,4,7\n",
    "hashes as labels": "id,x,y\n#1,1,2.5\n# a note\n#2,2,-3\n#3,4,7\n",
    "hash as a name": "#,x,y\n1,1,2.5\n2,2,-3\n3,4,7\n",
    "header in a comment": "# y against x\n# id x y\n9 1 2.5\n9 2 -3\n9 4 7\n",
    "header in a tight comment": "#x,y\n1,2.5\n2,-3\n4,7\n",
    "name on two lines": '"a\nb",x,y\nk,1,2.5\nk,2,-3\nk,4,7\n',
    "cell on two lines": 'x,y,n\n1,2.5,"a\n5,5\nb"\n2,-3,""""\n4,7,c\n',
    "inch marks": 'x,y,n\n1,2.5,5" pipe\n2,-3,a\n4,7,6" pipe\n',
    "one inch mark": 'x,y,n\n1,2.5,5" pipe\n2,-3,"a\nb"\n4,7,c\n',
    "rows that start like zlib": "n,x,y\nx^,1,2.5\nx^,2,-3\nx^,4,7\n",
    "total": "n,x,y\na,1,2.5\nb,2,-3\nc,4,7\nTotal,7,6.5\n",
    "total for x": "x,y\n1,2.5\n2,-3\n4,7\nTOTAL:,6.5\n",
    "total of y": "n,x,y\na,1,2.5\nb,2,-3\nc,4,7\nGrand total,,6.5\n,,\n\n",
    "total, many notes": "n,x,y\na,1,2.5\nb,2,-3\nc,4,7\nTotal,7,6.5\n" + "A note\n" * 30,
    "Max as a name": "n,x,y\nAnn,1,2.5\nBo,2,-3\nMax,4,7\nTotal,7,6.5\n",
    "Total as a label, with flags": "n,x,y,f\na,1,2.5,N\nTotal,2,-3,N\nc,4,7,N\n",
    "no last label": "n,x,y\na,1,2.5\nb,2,-3\n,4,7\n",
    "Total as a label": "n,x,y\na,1,2.5\nTotal,2,-3\nc,4,7\n",
    "total in every row": "n,x,y\nSex: total,1,2.5\nSex: total,2,-3\nSex: total,4,7\n",
    "old header in a comment": "x,y\n# y,x\n1,2.5\n2,-3\n4,7\n",
    "wide, with blank lines": "x,y" + ",n" * 20 + "\n1,2.5\n" + "\n" * 30 + "2,-3\n4,7\n",
    "units": "x,y\nmg,ml\n1,2.5\n2,-3\n4,7\n",
    "a rule under the header": "x y\n-------\n1 2.5\n2 -3\n4 7\n",
    "markdown": "| x | y |\n|---|---:|\n| 1 | 2.5 |\n| 2 | -3 |\n| 4 | 7 |\n",
    "dashes for units": "n,x,y\n,-,-\na,1,2.5\nb,2,-3\nc,4,7\n",
    "row names": '"x" "y"\n"1" 1 2.5\n"2" 2 -3\n"3" 4 7\n',
    "row names and commas": '"x","y"\n"a",1,2.5\n"b",2,-3\n"c",4,7\n',
    "a note in every row": "x y\n1 2.5 ok\n2 -3 ok\n4 7 checked twice\n",
    "a note in the first column": "x,y\n1,2.5\n2,-3\n4,7\nSource: us\n",
    "files joined": "Log\nx,y\nmg,ml\n1,2.5\nLog\nx,y\nmg,ml\n2,-3\n\ufeffx,y\n4,7\n",
    "header with a prefix": "Gauge\n\nData:  y  x\n  2.5  1\n  -3  2\n  7  4\n",
    "upper-case formats": "x\ty\tflag\n12N\t12N\t1S\n1\t2.5\t*\n2\t-3\t*\n4\t7\t*\n",
    "units with digits": "x,y\nm2,s-1\n1,2.5\n2,-3\n4,7\n",
    "padded note": "n,x,y\na,1,2.5\nb,2,-3\nc,4,7\nSource: us,,\n",
    "aligned grand total": "n x y\na 1 2.5\nb 2 -3\nc 4 7\n-----\nGrand Total 7 6.5\n",
    "hash as a unit": "\tn\tx\ty\n\t#\ts\tA\n\t0\t1\t2.5\n\t1\t2\t-3\n\t2\t4\t7\n",
    "note after missing cells": "x y z\n1 2.5 ---\n2 -3 ---\n4 7 8 Provisional\n",
    "hash in a label": "n,x,y\n# of visits,1,2.5\nb,2,-3\n# 1,4,7\n",
    "commented row under comments": "# log\nn,x,y\na,1,2.5\n# moved,5,5\n#c,5,5\nb,2,-3\nc,4,7\n",
    "padded comment": "n,x,y\na,1,2.5\n# moved,,\nb,2,-3\nc,4,7\n",
    "closing note with a year": "x,y\n1,2.5\n2,-3\n4,7\nSource: the register, 2020\n",
    "closing row count": "x,y\n1,2.5\n2,-3\n4,7\n\n(3 rows)\nExported 2024-01-31 10:00\n",
    "currency": 'x,y\n1%,$2.5\n2 %,($3)\n4%,"$ 7"\n',
    "hash in the first name": "#channel,x,y\n#general,1,2.5\n#random,2,-3\ndm,4,7\n",
    "hash as a word of the first name": "# of store,x,y\n#1,1,2.5\nb,2,-3\nc,4,7\n",
    "hash as a name and in every label": "#,x,y\n#1,1,2.5\n#2,2,-3\n#3,4,7\n",
    "hash in most labels": "id,x,y\n#1,1,2.5\n#2,2,-3\n3,4,7\n",
    "note with two numbers": "x,y\n1,2.5\n2,-3\n4,7\nSource: Table 3 2024\nTel 020 7946 0958\n",
    "note with two numbers under labels": "n,x,y\na,1,2.5\nb,2,-3\nc,4,7\nSource: Table 3 2024\n",
    "units with powers of ten": "x,y\n[1000 t],10^3 m3\n1,2.5\n2,-3\n4,7\n",
    "units of thousands": "x,y\n(000s),$000\n1,2.5\n2,-3\n4,7\n",
    "rates as units": "x,y\nper 1000,per 100\n1,2.5\n2,-3\n4,7\n",
    "average as a grade": "n,x,y\nPoor,1,2.5\nGood,2,-3\nAverage,4,7\n",
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variant_equals_clean_file(read_columns, text):
    assert read_columns(text) == CLEAN


def test_compressed_variant_equals_clean_file(read_columns):
    assert read_columns(gzip.compress(VARIANTS["CR"].encode())) == CLEAN


INVALID_FILES = [
    ("x,y,z\n1,2,3\n1,5,2,3\n2,3,4\n", r"data.csv, line 3: .*more fields.*'3'"),
    ("x,y,z\n1,5,2,3\n", r"line 2: .*more fields"),
    ("x,y\n1,2\n2,3\n3,4,,9\n", r"line 4: .*more fields.*'9'"),
    ("x,y,\n1,2,\n1,5,2,\n3,4,\n", r"line 3: .*more fields"),
    ("x y z\n1 2 3\n2   4\n3 4 5\n", r"line 3: the row has 2 fields, but .* must have 3"),
    ("x y\n1 2\n2 3 4\n3 4\n", r"line 3: the row has 3 fields"),
    ('x,y,n\n1,2,"a\n2,3,b\n', r"line 2: a quote .* never closed"),
    ('t\n\nx,y,n\n1,2,"a\nb"\n\n2,oops,c\n', r"line 7, column 'y': 'oops' is not a number"),
    ("x,y\r\n1,2\r\n\r\n2,\x1b[0m\r\n", r"line 4, column 'y': '\\x1b\[0m'"),
    ("x,y\n1,2\nmg,ml\n1,2\n", r"line 3, column 'x': 'mg'"),
    ("n,x,y\na,1,2\n#b,12 litres,30 euros\nc,2,5\n", r"line 3, column 'x': '12 litres'"),
    ("x,y\n1,2\n#DIV/0!,3\n", r"line 3, column 'x': '#DIV/0!'"),
    ("n,x,y\na,1,2\nb,2,3\nTotal,9,9\n", r"line 4: the row is labelled as a total"),
    ('x,y,n\n1,2,"a\n2,3,b\n3,4,"c"\n', r"line 2: a quote .* never closed"),
    ("n,x,y\na,1,2\nb,2,3\nc,4,5\n,7,10\n", r"line 5: the row equals the column sums"),
    ("x\ty\n1\t950\n2\t1.200\n", r"line 3, column 'y': '1.200' could have a decimal point"),
    ("x,y\n1,10,2\n2,20,3\n", r"line 2: .* row names"),
    ("y against x\ndose,y\n1,2\n2,3\n", r"no column 'x'"),
    ("x,y,y\n1,2,3\n", r"columns 2 and 3 all match the name 'y'"),
    ("x,Y,Y \n1,2,3\n", r"columns 2 and 3"),
    ("Title\ndose,y\n1,2\n", r"no column 'x'; its columns are 'dose', 'y'"),
    ("1,2\n3,4\n", r"no header.*numbered from 1"),
    ("x:y\n1:2\n", r"--sep"),
    ("", r"is empty"),
    ("x,y\n1,2\n2,5\n4;8\n5;9\n", r"line 4: '4;8' does not have the table's separator"),
    ("x,y\n1;2\n2,5\n4,8\n5,9\n", r"line 2: '1;2' does not have the table's separator"),
    ("x;y\n1;2\n2;5\n4\t8\n", r"line 4: .* does not have the table's separator"),
    ("x;y\n1;2\n2;5\n4.5,8.5\n", r"line 4: .* does not have the table's separator"),
    ("n,x,y\na,1,2\nb,2,5\nSalt Lake City Hall;4;8\n", r"line 4: .* table's separator"),
    ("n,x,y\na,1,2\nb 4 8\nc,2,5\n", r"line 3: .* table's separator"),
    ("x;y\n1;2\n2;5\n4,8\n", r"line 4: .* table's separator"),
    ("n x y\na 1 2\nSparkle Total 2 5\nc 4 8\n", r"line 3: the row has 4 fields"),
    ("x,y\n1000 t,100 kg\n1,2\n2,5\n", r"'1000 t' is not a value; if the line .*lines 2\)$"),
    ("x,y\n12E,13E\n1,2\n2,5\n", r"line 2, .* has a flag; .*--strip E\)$"),
    ("x,y\n5M,3B\n4M,2B\n2,5\n3,6\n", r"line 2, .* has a flag; .*--strip BM\)$"),
    ("x,y\n<0.1,<0.5\n1,2\n2,5\n", r"line 2, .* has a flag; .*--strip '<'\)$"),
    ("x,y\n1,2\n2,5\nUSD 12.50,USD 30.10\n", r"line 4, .* has a flag"),
    ("x,y\nUSD 12.50,USD 30.10\n1,2\n2,5\n", r"line 2, .* has a flag"),
    ("n,x,y\na,1,2\nb,2,5\nd,12 litres,30 euros\n", r"line 4, column 'x': '12 litres'"),
    ("x,y\n1,2\n2,5\napprox 12,about 30\n", r"line 4, column 'x': 'approx 12'"),
    ("x,y\n1,2\n2,5\nNA 4 8\n", r"line 4: .* table's separator"),
    ("x y\n1 2\n2 5\n4,8\n", r"line 4"),
    ("x,y\n1,2\n2,5\n4 p,8 p\n", r"line 4, column 'x': '4 p' has a flag"),
    ("n,x,y\n1,1,2\n2,2,5\n3,ERR,ERR\n", r"line 4, column 'x': 'ERR'"),
]


@pytest.mark.parametrize(("text", "message"), INVALID_FILES)
def test_errors_name_the_cause(read_columns, text, message):
    with pytest.raises(ValueError, match=message):
        read_columns(text)


def test_repeated_total_key_is_a_group(read_columns):
    text = "k,x,y\nMale,1,1\nTotal,1,2\nMale,2,3\nTotal,2,6\n"
    assert read_columns(text, keys=["k"])["y"] == [1, 2, 3, 6]


def test_key_that_starts_with_hash_is_data(read_columns):
    text = "id,x,y\n1,1,2\n1,7,2\n#3,2,5\n5,3,6\n5,4,9\n"
    assert read_columns(text, keys=["id"])["id"] == ["1", "1", "#3", "5", "5"]


def test_closing_rows_keep_missing_values(read_columns):
    assert read_columns("n,x,y\na,1,2\nN,2,3\nb,NA,NA\n,4,5\n")["y"] == [2, 3, None, 5]


def test_row_equal_to_numeric_header_is_data(read_columns):
    assert read_columns("0,1\n0,1\n1,1\n0,1\n", "0", "1") == {"0": [0, 1, 0], "1": [1, 1, 1]}
    assert read_columns("c,10,20\na,5,6\nc,10,20\nc,7,8\n", "10", "20") == {
        "10": [5, 7],
        "20": [6, 8],
    }


def test_exact_name_takes_precedence(read_columns):
    assert read_columns("X,x,y\n9,1,2\n") == {"x": [1], "y": [2]}


def test_given_separator_is_used(read_columns):
    assert read_columns("x:y\n1:2\n", sep=":") == {"x": [1], "y": [2]}


def test_header_without_rows_gives_empty_columns(read_columns):
    assert read_columns("x,y\n") == {"x": [], "y": []}


def test_first_matching_candidate_name_takes_precedence(write_file, read_frames):
    request = build_column_specs(x=("log(x)", "x"), y=("log(y)", "y"), weights=("W",))
    (frame,) = read_frames(scan(write_file("x,y,log(y),w\n1,2,3,4\n")), request)
    assert frame.to_dicts() == [{"x": 1, "log(y)": 3, "W": 4}]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "text", ["3,5.5\n1,2\n", "# note\n3 5.5\n1 2\n", "3;5,5\n1;2\n", "Title\n3\t5,5\n1\t2\n"]
)
def test_columns_are_selected_by_position(read_columns, text, header):
    assert read_columns(text, "1", "2", header=header) == {"1": [3, 1], "2": [5.5, 2]}


def test_first_row_equal_to_positions(read_columns):
    assert read_columns("1,2\n3,4\n", "1", "2", header=False) == {"1": [1, 3], "2": [2, 4]}
    assert read_columns("0,1,2\n5,3,4\n", "1", "2") == {"1": [3], "2": [4]}
    with pytest.raises(ValueError, match="--no-header"):
        read_columns("1,2\n3,4\n", "1", "2")


def test_generated_names_are_positions(write_file, read_frames):
    source = scan(write_file("1,2\n3,4\n"))
    x, y = source.column_names()
    (frame,) = read_frames(source, build_column_specs(x=(x,), y=(y,)))
    assert frame.rows() == [(1, 2), (3, 4)]


def test_numeric_names_do_not_match_data_rows(read_columns):
    assert read_columns("n,1960,2014\na,1,2\n", "1960", "2014") == {"1960": [1], "2014": [2]}
    with pytest.raises(ValueError, match="no column '1960'"):
        read_columns("a,b\n1,2\n1960,2014\n3,4\n", "1960", "2014")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a,b\n1,2\n", ["a", "b"]),
        ("a,b,\n1,2,\n", ["a", "b"]),
        ("Title\nMade by,me\n\nthe dose;b\n1,5;2\n2,5;3\n3;4\n", ["the dose", "b"]),
        ("Rows,3\na,b\n1,2\n2,3\n3,4\n", ["a", "b"]),
        ("# note\n# a b\n1 2\n2 3\n", ["a", "b"]),
        ("% a b\n1 2 3\n2 3 4\n", ["1", "2", "3"]),
        ("day,b\n2024-01-01,2\n", ["day", "b"]),
        ("2024-01-01,NA\n2024-01-02,2\n", ["1", "2"]),
        ("1,5 2,5\n2,5 3,5\n", ["1", "2"]),
        ("a,b\n", ["a", "b"]),
    ],
)
def test_column_names_are_read_from_the_header(write_file, text, names):
    assert scan(write_file(text)).column_names() == names
