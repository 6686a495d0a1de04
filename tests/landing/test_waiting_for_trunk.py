from tests.landing.driver_fixture import DriverFixture


def test_a_submission_waits_without_the_lease_until_trunk_is_fixed(sandbox):
    fixture = DriverFixture(sandbox, {"bad": ""})
    fixture.submit_branch("waiting", wait_for_trunk=True)
    fixture.submit_branch("other")
    fixer, run_counts = sandbox.create_clone(), []

    def fix_trunk():
        run_counts.append(len(fixture.requests))
        if len(run_counts) == 4:
            fixer.run_inv("lock", "acquire")
            fixer.commit_files({"bad": None})
            fixer.run_git("push", "-q")
            fixer.run_inv("lock", "release")

    fixture.on_wait = fix_trunk
    assert fixture.run_driver() == {"waiting": "landed", "other": "trunk-failing"}
    assert fixture.tested_branches[run_counts[0] :] == [["waiting"]]


def test_a_queued_fix_of_trunk_resumes_a_waiting_submission(sandbox):
    fixture = DriverFixture(sandbox, {"bad": ""})
    fixture.submit_branch("waiting", wait_for_trunk=True)
    fixes = ["fix"]
    fixture.on_wait = lambda: fixes and fixture.submit_branch(fixes.pop(), files={"bad": None})
    assert fixture.run_driver() == {"waiting": "landed", "fix": "landed"}
