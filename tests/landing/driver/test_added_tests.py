from batten_invoke.git.cli import Git
from batten_invoke.landing.driver.added_tests import find_adding_commits

OLD_TESTS = "def test_old(): ...\ndef test_moved(): ...\n"
EXPECTED_INDEXES = {
    "test_a.py::test_new": [1],
    "test_a.py::Case::test_new[a::b]": [1],
    "package.test_a.Case.test_new": [1],
    "[unittest] test_a.py > Case.test_new": [1],
    "test_a.Case#test_new()": [1],
    "test_b.py::test_old": [2],  # Another file has a test of that name.
    "[jest] sum.test.js > sum > adds two numbers": [2],
    "sum.test.js": [2],
    "[go] example.com/sum TestSum/negative": [2],
    "test_a.py::test_old": [],
    "test_a.py::test_old[test_new]": [],
    "test_b.py::test_moved": [],
    "test_c.py::test_mentioned": [],
    "test_c.py": [],
    "flaky": [],
    "renamed.test.js": [],
    "an id in no known format": [],
}


def test_a_test_is_added_by_the_first_commit_that_defines_it(sandbox):
    files = {"test_a.py": OLD_TESTS, "test_c.py": "def test_mentioned(): ...\n", "old.js": "old"}
    repo = sandbox.create_project({**files, "test_d.py": "def test_moved(): ...\n"}, remote=False)
    base_sha = repo.get_sha("main")
    repo.run_git("mv", "old.js", "renamed.test.js")
    repo.run_git("rm", "-q", "test_d.py")
    changes = [
        {"CHANGELOG": "test_mentioned is flaky", "flaky": ""},
        {"test_a.py": OLD_TESTS + "def test_new(): ...\n"},
        {"test_b.py": OLD_TESTS, "sum.test.js": "adds two numbers", "sum_test.go": "TestSum"},
    ]
    shas = [repo.commit_files(files) for files in changes]

    def find_indexes(*test_ids):
        return find_adding_commits(Git(repo.path), base_sha, shas, test_ids)

    assert {test_id: find_indexes(test_id) for test_id in EXPECTED_INDEXES} == EXPECTED_INDEXES
    assert find_indexes("test_a.py::test_new", "test_a.py::test_old") == []
