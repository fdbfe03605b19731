import io
import tracemalloc
import zipfile

import openpyxl
import pytest

from seq2seq_jax import UserError, read_pairs
from tests.data.support import SAMPLE_PAIRS, build_workbook, read_sources, write_file


def write_formula_workbook(cell_xml, is_calculated):
    """Writes a workbook whose cell B2 has the attributes and content in `cell_xml`."""
    template = zipfile.ZipFile(io.BytesIO(build_workbook([("a", "b"), ("c", "X")])))
    with zipfile.ZipFile("a.xlsx", "w") as workbook:
        for name in template.namelist():
            content = template.read(name).decode()
            if '<c r="B2"' in content:
                prefix = content.partition('<c r="B2"')[0]
                content = f'{prefix}<c r="B2" {cell_xml}</c></row></sheetData></worksheet>'
            if is_calculated:
                content = content.replace('fullCalcOnLoad="1"', "")
            workbook.writestr(name, content)
    return "a.xlsx"


def test_control_character_escapes_are_decoded():
    workbook = build_workbook([("one_x000D_\ntwo", "a_x0009_b"), ("m_x2024_n", "c")])
    assert read_pairs(write_file("a.xlsx", workbook)) == [("one two", "a b"), ("m_x2024_n", "c")]


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [
        ('t="str"><f>UPPER(A2)</f><v>C</v>', "C"),
        ("><f>1-1</f><v>0</v>", "0"),
        ('t="str"><f>""</f><v></v>', ""),
    ],
)
def test_formula_gives_its_stored_result(cell_xml, expected):
    path = write_formula_workbook(cell_xml, is_calculated=True)
    assert read_pairs(path) == [("a", "b"), ("c", expected)]


@pytest.mark.parametrize("value_xml", ["", "<v></v>", "<v>0</v>"])
def test_uncalculated_formula_is_rejected_only_if_its_column_is_used(value_xml):
    path = write_formula_workbook(f"><f>UPPER(A2)</f>{value_xml}", is_calculated=False)
    with pytest.raises(UserError, match=r"a\.xlsx.*target is a formula with no stored result.*B2"):
        read_pairs(path)
    assert read_sources(path) == ["a", "c"]


def test_distant_formatted_cell_does_not_increase_memory():
    workbook = openpyxl.load_workbook(io.BytesIO(build_workbook(SAMPLE_PAIRS)))
    workbook["page0"]["XFD100000"].number_format = "0.00"
    workbook.save("a.xlsx")
    tracemalloc.start()
    sources = read_sources("a.xlsx")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sources == [source for source, _ in SAMPLE_PAIRS]
    assert peak_bytes < 5e6


def test_line_length_limit_applies_to_rows(monkeypatch):
    monkeypatch.setattr("seq2seq_jax.data.readers.text.MAX_LINE_LENGTH", 20)
    with pytest.raises(UserError, match="line 2: has over 20 characters"):
        read_pairs(write_file("a.xlsx", build_workbook([("a", "b"), ("c" * 21, "d")])))
