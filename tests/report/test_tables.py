"""The formatting of comparison tables."""

import pytest

from seq2seq_jax.metrics.significance import Difference
from seq2seq_jax.report.tables import Comparison, ComparisonRow


@pytest.mark.parametrize(
    ("style", "expected_name"),
    [
        ("text", "[a]_b|<i>&50%$"),
        ("markdown", r"\[a\]\_b\|\<i\>\&50%\$"),
        ("latex", r"{}[a]\_b\textbar{}\ensuremath{<}i\ensuremath{>}\&50\%\$"),
    ],
)
def test_table_escapes_system_names(style, expected_name):
    baseline = ComparisonRow(
        run="007",
        seeds=1,
        values={"exact_match": 50},
        interval=(40, 60),
        difference=None,
        ensemble=None,
    )
    system = baseline._replace(run="[a]_b|<i>&50%$", difference=Difference(1, (-2, 4), p=0.5))
    table = Comparison(["exact_match"], [baseline, system]).table(style)
    assert expected_name in table
    assert "007" in table
    assert "+1.00 (-2.00 to +4.00)" in table
