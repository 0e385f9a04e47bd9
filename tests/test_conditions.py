import pytest

from curator import CuratorError
from curator.conditions import evaluate_conditions, parse_condition

CELLS = {
    "caller": ["ann", "Bo Li", "007", "7", ""],
    "day": ["2026-12-30", "2027-01-04T09:30:00", "2027-01-04 23:59", "2027-01-05", ""],
    "euro": ["30.12.2026", "04.01.2027", "04.01.2027", "05.01.2027", ""],
    "ambiguous": ["01/02/2027", "03/04/2027", "", "", ""],
    "p": ["0.02", "0.001", "5e-4", "1,5E-03", ""],
    "risk score": ["9", "10", "0,5", "100.0", ""],
}


def find_matching_rows(text):
    return "".join(
        str(row) for row, is_match in enumerate(evaluate_conditions([parse_condition(text)], CELLS, 5)) if is_match
    )


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("caller=ann", "0"),
        ("caller == 'bo li'", "1"),
        ("caller = Bo Li OR caller = ann", "01"),
        ("caller = 007", "2"),
        ("caller = 7", "3"),
        ("caller != ann", "1234"),
        ("caller = ''", "4"),
        ("caller in ('ann', 7)", "03"),
        ("caller not in [ann, 7]", "124"),
        ("caller like 'b*'", "1"),
        ("caller = \"x' or '1' = '1\"", ""),
        ("risk score > 9", "13"),
        ("`risk score` <= 0.5", "2"),
        ("risk score = 100", "3"),
        ("day >= 2027-01-01 and day <= '2027-01-04'", "12"),
        ("p > 1e-3", "03"),
        ("p <= 1.0E-3", "12"),
        ("p = 1e-3", "1"),
        ("risk score >= 1e+1", "13"),
        ("caller = nothing or caller = android", ""),
        ("not " * 5001 + "caller = ann", "1234"),
        ("day = 2027-01-04", "12"),
        ("day > 2027-01-04 10:00", "23"),
        ("euro >= 2027-01-01 & euro < 2027-01-05", "12"),
        ("caller = ann or caller = 7 and risk score > 50", "03"),
        ("not (caller = ann or caller = 7) and day != ''", "12"),
    ],
    ids=lambda value: value[:30],
)
def test_condition_selects_matching_rows(text, rows):
    assert find_matching_rows(text) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("caller", "expected one of"),
        ("caller = ", "expected a value"),
        ("(caller = ann", "closing bracket"),
        ("caller = 'ann", "expected a value"),
        ("__import__('os').system('true')", "expected one of"),
        ("caller > 3", "holds 'ann'"),
        ("ambiguous > 2027-01-15", "day or the month first"),
        ("caller > 2027-01-15", "not all dates"),
        ("day > 01/02/2027", "year-month-day"),
        ("day > 2027-13-45", "not a date"),
        ("caller in ann", "expected a list in brackets, but found 'ann'"),
        ("caller = ann)", "expected `and` or `or`"),
        ("caller = ann 'bo'", "expected `and` or `or`"),
        ("(" * 5000, "expected a column, but found the end"),
        ("(" * 100_001, "at most 100,000"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_condition_error_names_the_cause(text, message):
    with pytest.raises(CuratorError, match=message):
        find_matching_rows(text)
