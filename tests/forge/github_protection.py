"""The stand-in's rulesets and classic branch protection, and their enforcement on pushes."""

from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

ACTIONS_APP_ID = 15368

# The parameters that GitHub's schema requires of each rule type.
_DEFAULT_PARAMETERS = {
    "update": {"update_allows_fetch_and_merge": False},
    "required_status_checks": {"strict_required_status_checks_policy": False},
    "pull_request": {
        "required_approving_review_count": 1,
        "dismiss_stale_reviews_on_push": False,
        "require_code_owner_review": False,
        "require_last_push_approval": False,
        "required_review_thread_resolution": False,
    },
    "merge_queue": {
        "check_response_timeout_minutes": 60,
        "grouping_strategy": "ALLGREEN",
        "max_entries_to_build": 5,
        "max_entries_to_merge": 5,
        "merge_method": "REBASE",
        "min_entries_to_merge": 1,
        "min_entries_to_merge_wait_minutes": 5,
    },
}


@dataclass
class Ruleset:
    rule: dict
    branch_pattern: str
    can_bypass: bool


class Protection:
    def __init__(self, github):
        self._github = github
        self._is_suspended = False
        self.rulesets = []  # Each has one rule, and its index as its id.
        self.has_rulesets_feature = True
        self.max_refs_per_push = None
        self.is_admin = False
        # Classic protection of main.
        self.required_checks = {"gate": ACTIONS_APP_ID}  # An app id of -1 accepts any source.
        self.requires_approval = False
        self.dismisses_stale_reviews = False
        self.requires_signatures = False
        self.restricts_pushes = False
        self.is_locked = False
        self.enforces_admins = True

    def add_rule(self, type, branch_pattern="main", can_bypass=False, **parameters):
        parameters = _DEFAULT_PARAMETERS.get(type, {}) | parameters
        rule = {"type": type, "ruleset_id": len(self.rulesets)}
        rule |= {"parameters": parameters} if parameters else {}
        self.rulesets.append(Ruleset(rule, branch_pattern, can_bypass))

    def add_review_rule(self, **options):
        self.add_rule("pull_request", **options)

    @contextmanager
    def suspend_rules(self):
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    @property
    def dismisses_approvals(self):
        return self.dismisses_stale_reviews or any(
            rule.get("parameters", {}).get(name)
            for rule in self.list_rules("main")
            for name in ("dismiss_stale_reviews_on_push", "require_last_push_approval")
        )

    # The API's view

    def list_rules(self, branch):
        return [each.rule for each in self.rulesets if fnmatchcase(branch, each.branch_pattern)]

    def describe_ruleset(self, ruleset_id):
        bypass = "always" if self.rulesets[ruleset_id].can_bypass else "never"
        return {"id": ruleset_id, "name": f"rules {ruleset_id}", "current_user_can_bypass": bypass}

    def describe_branch(self, name):
        checks = [{"context": c, "app_id": app_id} for c, app_id in self.required_checks.items()]
        required = {"contexts": list(self.required_checks), "checks": checks}
        is_protected = bool(self.required_checks or self.requires_approval)
        protection = {"required_status_checks": required}
        return {"name": name, "protected": is_protected, "protection": protection}

    def describe_classic_settings(self):
        reviews = {"dismiss_stale_reviews": self.dismisses_stale_reviews}
        return {
            "enforce_admins": {"enabled": self.enforces_admins},
            "lock_branch": {"enabled": self.is_locked},
        } | ({"required_pull_request_reviews": reviews} if self.requires_approval else {})

    def describe_graphql_repository(self):
        has_queue = any(rule["type"] == "merge_queue" for rule in self.list_rules("main"))
        rule = {
            "requiredApprovingReviewCount": int(self.requires_approval),
            "requiresCodeOwnerReviews": False,
            "requiresConversationResolution": False,
            "requiresSignatures": self.requires_signatures,
            "viewerCanPush": not self.restricts_pushes,
        }
        return {"mergeQueue": {"id": "MQ_1"} if has_queue else None, "ref": {"refUpdateRule": rule}}

    # Enforcement

    def find_violations(self, updates, quarantine_directory):
        """Return GitHub's reasons for rejecting a push of `updates`, each (old, new, ref)."""
        if self._is_suspended:
            return []
        if len(updates) > (self.max_refs_per_push or len(updates)):
            return [f"Pushes can not update more than {self.max_refs_per_push} branches or tags."]
        return [
            f"GH013: Repository rule violations found for {ref}: {rule['type']}"
            for old, new, ref in updates
            if new.strip("0")
            for rule in self._list_enforced_rules(ref.removeprefix("refs/heads/"))
            if not self._is_satisfied(rule, old, new, quarantine_directory)
        ]

    def _list_enforced_rules(self, branch):
        rules = [
            r for r in self.list_rules(branch) if not self.rulesets[r["ruleset_id"]].can_bypass
        ]
        if branch != "main" or (self.is_admin and not self.enforces_admins):
            return rules
        checks = [{"context": c, "integration_id": id} for c, id in self.required_checks.items()]
        classic = {
            "update": self.restricts_pushes or self.is_locked,
            "pull_request": self.requires_approval,
            "required_signatures": self.requires_signatures,
            "required_status_checks": True,
            "non_fast_forward": True,
        }
        parameters = {"required_status_checks": checks, "required_approving_review_count": 1}
        return rules + [{"type": t, "parameters": parameters} for t, on in classic.items() if on]

    def _is_satisfied(self, rule, old, new, quarantine_directory):
        def run_git(*arguments):
            return self._github.run_git(*arguments, extra_objects=quarantine_directory)

        is_creation, parameters = not old.strip("0"), rule.get("parameters")
        match rule["type"]:
            case "creation":
                return not is_creation
            case "update" | "merge_queue":
                return is_creation
            case "non_fast_forward":
                return (
                    is_creation or not run_git("merge-base", "--is-ancestor", old, new).returncode
                )
            case "required_signatures":
                excluded = "--branches" if is_creation else old
                commits = run_git("rev-list", "--header", new, "--not", excluded).stdout
                return all("\ngpgsig" in commit for commit in commits.split("\0")[:-1])
            case "required_status_checks":
                return all(self._has_passed(new, c) for c in parameters["required_status_checks"])
            case "pull_request":
                needs_approval = parameters["required_approving_review_count"] > 0
                return any(
                    each.state == "open" and (each.review == "APPROVED" or not needs_approval)
                    for each in self._github.pull_requests.values()
                    if each.head == new and each.review != "CHANGES_REQUESTED"
                )
        return True

    def _has_passed(self, sha, check):
        name, app_id = check["context"], check.get("integration_id", -1)
        conclusions = [
            each["conclusion"]
            for each in self._github.check_runs
            if (each["head_sha"], each["name"]) == (sha, name) and app_id in (-1, each["app"]["id"])
        ]
        states = [
            status["state"]
            for status_sha, status, login in self._github.statuses
            if (status_sha, status["context"]) == (sha, name)
            and (app_id == -1 or login == f"app-{app_id}[bot]")
        ]
        latest = conclusions[-1:] + states[-1:]
        return bool(latest) and set(latest) <= {"success", "neutral", "skipped"}
