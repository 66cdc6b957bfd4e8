"""`memplan pack` and its CSV format."""

import csv
import io

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from memplan.cli.main import main
from memplan.packing.trace import read_trace

CLEAN = "id,lower,upper,size\na,0,2,1024\nb,1,3,8\nc,2,4,1024\n"
PACKED = "id,lower,upper,size,offset\na,0,2,1024,0\nb,1,3,8,1024\nc,2,4,1024,0\n"


@pytest.fixture
def pack_text(tmp_path, monkeypatch):
    """Returns a function that packs CSV text and returns the output, or None on failure."""
    monkeypatch.chdir(tmp_path)

    def pack_text(text, *flags):
        (tmp_path / "in.csv").write_bytes(text.encode())
        (tmp_path / "out.csv").write_text("earlier")
        status = main(["pack", "--input=in.csv", "--output=out.csv", *flags])
        output = (tmp_path / "out.csv").read_bytes().decode()
        assert (output == "earlier") == (status != 0)
        return None if status else output

    return pack_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("id,lower", "ID,Lower"),
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "Buffers, by size;;;\n\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1024", "1024.00"),
        CLEAN.replace("1024", "1\u00a0024"),
        CLEAN.replace("1024", "0x400"),
        CLEAN.replace("1024", "1.024E+03").replace(",0,", ",0E+00,"),
        CLEAN.rstrip(),
    ],
)
def test_spreadsheet_forms_pack_like_a_clean_file(pack_text, text):
    assert pack_text(text) == PACKED


def test_other_columns_and_row_order_are_kept(pack_text):
    text = 'Note,offset,buffer,size,start,upper,hint\n"x, ""y""",,é,4,0,2,7\n,0,a,4,1,2,-1\n'
    assert pack_text(text) == text.replace(",,é", ",4,é")


def test_end_is_inclusive(pack_text):
    assert pack_text("buffer_id,begin,end,size\na,0,1,4\nb,1,1,2\n").endswith("b,1,1,2,4\n")
    assert pack_text("id,begin,end,size,gaps\na,0,5,4,1-2\nb,1,2,2,\n").endswith("b,1,2,2,,0\n")


def test_gaps_and_alignment(pack_text):
    text = "id,lower,upper,size,alignment,gaps\na,0,10,8,,3-5 7-9\nb,7,9,8,1,\nc,0,10,1,5,\n"
    offsets = [row.split(",")[-1] for row in pack_text(text, "--minimize").splitlines()[1:]]
    assert offsets == ["1", "1", "0"]


def test_gap_with_a_window_is_treated_as_live(pack_text, caplog):
    assert pack_text("id,lower,upper,size,gaps\na,0,9,16,3-5@0:8\nb,3,5,9,\n").endswith(",16\n")
    assert "in.csv:2: note: a gap with a window" in caplog.text


def test_truncated_last_row_is_reported(pack_text, capsys, caplog):
    start, last = "id,lower,upper,size,alignment\na,0,2,1024,64\n", "b,1,3,4096,64"
    for prefix_length in range(1, last.rindex(",") + 1):
        for ending in ("", "\n"):
            assert pack_text(start + last[:prefix_length] + ending) is None
            error = capsys.readouterr().err
            assert error.startswith("in.csv:3: error: ") and ("cut short" in error or "''" in error)
    assert pack_text(start + last + "\n") and not caplog.text
    assert pack_text(start + last[:-1])
    assert "in.csv:3: note: the last line has no line ending" in caplog.text


def test_trailing_cells_may_be_omitted_only_in_all_rows(pack_text, capsys):
    text = "id,lower,upper,size,gaps\na,0,1,4\nb,1,2,4\n"
    assert pack_text(text) == "id,lower,upper,size,gaps,offset\na,0,1,4,,0\nb,1,2,4,,0\n"
    assert pack_text(text.rstrip()) is None
    assert "in.csv:3: error: expected 5 cells, got 4" in capsys.readouterr().err
    assert pack_text(text.rstrip() + ",\n") is None
    assert "in.csv:2: error: expected 5 cells, got 4" in capsys.readouterr().err


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text('a\r\n",; \t\\\0\u2028é', max_size=6))
@example("\r")
def test_any_id_and_note_are_read_back(pack_text, middle):
    names = [f"a{middle}b", f"\rc{middle}\r", f"\nd{middle}\n"]
    text = io.StringIO()
    csv.writer(text).writerows(
        [["id", "lower", "upper", "size", "note"], *([name, 0, 1, 4, name] for name in names)]
    )
    packed = pack_text(text.getvalue())
    rows = list(csv.DictReader(io.StringIO(packed, newline="")))
    assert [row["id"] for row in rows] == [row["note"] for row in rows] == names
    assert pack_text(packed) == packed


def test_empty_trace_and_zero_size_buffer(pack_text):
    assert pack_text("id,lower,upper,size\n") == "id,lower,upper,size,offset\n"
    assert pack_text("id,lower,upper,size\na,0,1,0\n", "--capacity=0").endswith("a,0,1,0,0\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,0,1,4", "duplicate id 'a', first used on line 3"),
        ("b,0,1,-4", "must not be negative"),
        ("b,0,1,4.5", "got '4.5'"),
        ("b,0,1,4.000", "got '4.000'"),
        ('b,0,1,"1,024"', "got '1,024'"),
        ("b,0,1,1.05E+06", "plain digits"),
        ("b,0,1,1.0245E+03", "plain digits"),
        ("b,0,1", "cut short before 'size'"),
        ("b,0,1,", "for size, got ''"),
        (",0,1,4", "id is empty"),
        ("b,2,1,4", "reversed"),
        ("b,0,1,4,2", "overlap 'a' of line 3"),
        ("b,0,9,4,,3:5", "got '3:5'"),
        ("b,0,1,4,,,9", "expected 6 cells"),
        ('b,0,1,4,,"3-5\nc,0,1,4', "unexpected end"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(pack_text, capsys, row, message):
    assert pack_text(f"Title\nid,lower,upper,size,offset,gaps\na,0,1,4,0\n\n{row}\n") is None
    error = capsys.readouterr().err
    assert error.startswith("in.csv:5: error: ") and message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is none"),
        (CLEAN + "Total,3,9,2056\n", "in.csv:5: error: this row is the sum"),
        ("id,lower,upper\n", "size is missing"),
        ("id,lower,upper,end,size\n", "upper and end mean the same"),
        ("id,start,end,size\na,2,1,4\n", "reversed"),
    ],
)
def test_a_bad_table(pack_text, capsys, text, message):
    assert pack_text(text) is None
    assert message in capsys.readouterr().err


def test_exhausted_budget_and_infeasible_capacity_give_different_errors(pack_text, capsys):
    text = "id,lower,upper,size,alignment\na,0,1,3,2\nb,0,1,3,5\n"
    assert pack_text(text, "--capacity=6", "--effort=0") is None
    assert "not found within the budget" in capsys.readouterr().err
    assert pack_text(text, "--capacity=6") is None
    assert "cannot fit in 6 bytes: at least 7" in capsys.readouterr().err
    assert pack_text(text, "--capacity=7").endswith("a,0,1,3,2,4\nb,0,1,3,5,0\n")


def test_without_an_output_the_table_is_printed(tmp_path, capsys):
    (tmp_path / "in.csv").write_text(CLEAN)
    assert main(["pack", str(tmp_path / "in.csv")]) == 0
    assert capsys.readouterr() == (PACKED, "3 buffers in 1032 bytes, which is optimal\n")


def format_trace(ids):
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(
        [["id", "lower", "upper", "size"], *([name, 0, 1, 4] for name in ids)]
    )
    return text.getvalue()


@pytest.mark.parametrize(
    ("ids", "expected_cells"),
    [
        (["=1+1", "+a", "-1", "@a", "\r=a", "\uff1da"], None),
        (["=a", "'=a", "''=a"], None),
        (["a=b", "'a", "'"], ["a=b", "'a", "'"]),
    ],
)
def test_formula_ids_are_written_as_text_and_read_back(pack_text, tmp_path, ids, expected_cells):
    packed = pack_text(format_trace(ids))
    cells = [row["id"] for row in csv.DictReader(io.StringIO(packed, newline=""))]
    assert cells == (expected_cells or [f"'{name}" for name in ids])
    trace = read_trace(tmp_path / "out.csv")
    assert [trace.get_id(index) for index in range(len(ids))] == ids
    assert pack_text(packed) == packed


def test_formulas_in_other_cells_are_written_as_text(pack_text):
    packed = pack_text('id,lower,upper,size,gaps,=note,hint\na,-4,1,4,-3--1," =1+1",-1.5\n')
    assert packed == (
        "id,lower,upper,size,gaps,'=note,hint,offset\na,-4,1,4,'-3--1,' =1+1,-1.5,0\n"
    )
    assert pack_text(packed) == packed
