import pytest

from batten_invoke.gate.related_tests import MAX_COMMIT_PATHS, TestRelations, infer_new_files

FILES = [
    "unit: tests/test_console.py",
    "unit: tests/test_console_markup.py",
    "unit: tests/test_table.py",
    "unit: tests/toml/dates.txt",
    "web: [jest] src/dateParsers.test.js",
]


def rank_files(*paths, commits=(), catches=None):
    return list(TestRelations(FILES, commits, catches or {}).score_files(paths))


@pytest.mark.parametrize(
    ("path", "expected_indexes"),
    [
        ("rich/console.py", [0, 1]),
        ("rich/table/__init__.py", [2]),
        ("src/date-parser.js", [4, 3]),
        ("lexers/toml.py", [3]),
        ("README.md", []),
    ],
)
def test_files_are_related_by_name(path, expected_indexes):
    assert rank_files(path) == [FILES[index] for index in expected_indexes]


def test_only_an_edited_file_scores_one():
    commits = [["table.py", "tests/test_table.py"]] * 99
    relations = TestRelations(FILES, commits, {"table.py": [FILES[2]]})
    scores = relations.score_files(["table.py", "tests/test_console.py"])
    assert list(scores) == [FILES[0], FILES[2]] and scores[FILES[0]] == 1 > scores[FILES[2]]


def test_files_are_related_by_their_commits_except_sweeping_ones():
    sweeping = ["a.py", "tests/toml/dates.txt", *map(str, range(MAX_COMMIT_PATHS))]
    commits = [["a.py", "tests/test_table.py"]] * 2 + [["a.py", "tests/test_console.py"], sweeping]
    assert rank_files("a.py", commits=commits) == [FILES[2], FILES[0]]


def test_a_file_that_caught_a_path_outranks_its_namesake():
    assert rank_files("table.py", catches={"table.py": [FILES[4], "deleted"]}) == [
        FILES[4],
        FILES[2],
    ]


def test_a_new_file_is_recognised_by_its_siblings():
    paths = ["tests/test_new.py", "tests/conftest.js", "src/new.js", "src/new.test.js"]
    expected = ["unit: tests/test_new.py", "web: [jest] src/new.test.js"]
    assert list(infer_new_files(FILES, paths)) == expected
