import pytest

from slidelake.errors import InputError
from slidelake.workflows.study.study_file import load_study


def load(folder, line):
    (folder / "study.yaml").write_text(f"patients: SELECT 1\ntask: regression\ngrid: {{extractor: a}}\n{line}\n")
    return load_study(folder / "study.yaml")


@pytest.mark.parametrize(
    "name", ["2024-13-45", "2024-01-05", "2024-01-05 25:00:00", "1.10", "010", "1:30", "no", "0x_"]
)
def test_a_name_is_the_text_that_was_written(tmp_path, name):
    assert load(tmp_path, f"name: {name}").name == name


def test_a_date_is_text_anywhere(tmp_path):
    study = load(tmp_path, "name: s\nexternal: {2024-02-30: SELECT 2}\ngroup_by: 2024-01-05")
    assert (study.external, study.group_by) == ({"2024-02-30": "SELECT 2"}, "2024-01-05")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("folds: 0x_", "not a valid int.*line 5"),
        ("folds: !!bool maybe", "not a valid bool"),
        ("folds: !!map x", "expected a mapping"),
        ("seeds: &own [*own]", "recursive"),
        pytest.param("seeds: " + "[" * 600 + "]" * 600, "nested too deeply", id="deep"),
        (r'slides: "\ud800"', "backslash"),
        (r'slides: "\U99999999"', "backslash"),
        ("split: ''", "split"),
    ],
)
def test_a_value_that_cannot_be_read_is_refused_with_its_file(tmp_path, line, message):
    with pytest.raises(InputError, match=rf"(?s)study\.yaml.*{message}"):
        load(tmp_path, f"name: s\n{line}")
