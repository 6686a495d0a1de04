"""What GitHub's rulesets and classic branch protection allow landing to do. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from batten_invoke.config import ChecksConfig
from batten_invoke.errors import Diagnostic
from batten_invoke.forge.check_status import RequiredCheck
from batten_invoke.forge.interface import DismissalRule

# The part of classic protection that any user can read.
CLASSIC_RULES_QUERY = """
query($owner: String!, $repository: String!, $branch: String!, $ref: String!) {
  repository(owner: $owner, name: $repository) {
    merge_queue: mergeQueue(branch: $branch) { id }
    ref(qualifiedName: $ref) {
      rule: refUpdateRule {
        approval_count: requiredApprovingReviewCount
        requires_code_owners: requiresCodeOwnerReviews
        requires_resolved_threads: requiresConversationResolution
        requires_signatures: requiresSignatures
        can_push: viewerCanPush
      }
    }
  }
}"""

# The rule types that reject our pushes, with their labels in the repository's settings.
_TRUNK_BLOCKERS = {"update": "Restrict updates", "merge_queue": "Require merge queue"}
_TRY_BRANCH_BLOCKERS = {
    "creation": "Restrict creations",
    "required_deployments": "Require deployments to succeed",
}
_BOOKKEEPING_BLOCKERS = {
    **_TRUNK_BLOCKERS,
    **_TRY_BRANCH_BLOCKERS,
    "non_fast_forward": "Block force pushes",
    "pull_request": "Require a pull request before merging",
    "required_signatures": "Require signed commits",
    "required_status_checks": "Require status checks to pass",
}
_TRY_PREFIX = "sluice/try/"


class _StatusCheck(Struct, frozen=True):
    context: str
    app_id: int | None = None  # In classic protection, where -1 means any app.
    integration_id: int | None = None  # In a ruleset.

    def to_required_check(self) -> RequiredCheck:
        app_id = self.app_id or self.integration_id
        return RequiredCheck(self.context, app_id if app_id and app_id > 0 else None)


class _RuleParameters(Struct, frozen=True):
    required_status_checks: tuple[_StatusCheck, ...] = ()
    required_approving_review_count: int = 0
    dismiss_stale_reviews_on_push: bool = False
    require_code_owner_review: bool = False
    require_last_push_approval: bool = False
    required_review_thread_resolution: bool = False

    @property
    def invalidates_approvals(self) -> bool:
        needs_approval = self.required_approving_review_count or self.require_code_owner_review
        dismisses = bool(needs_approval) and self.dismiss_stale_reviews_on_push
        return dismisses or self.require_last_push_approval


class Ruleset(Struct, frozen=True):
    name: str
    current_user_can_bypass: str = "never"

    @property
    def can_bypass(self) -> bool:
        return self.current_user_can_bypass in ("always", "exempt")


class Rule(Struct, frozen=True):
    type: str
    ruleset_id: int = 0
    parameters: _RuleParameters = _RuleParameters()
    ruleset: Ruleset = Ruleset("")  # Not in the response: it takes another request.


class _StatusChecks(Struct, frozen=True):
    contexts: tuple[str, ...] = ()
    checks: tuple[_StatusCheck, ...] = ()


class _ProtectionSummary(Struct, frozen=True):
    required_status_checks: _StatusChecks = _StatusChecks()


class Branch(Struct, frozen=True):
    protected: bool
    protection: _ProtectionSummary = _ProtectionSummary()

    def collect_required_checks(self, rules: Sequence[Rule]) -> set[RequiredCheck]:
        """Return the checks that classic protection or any of `rules` requires."""
        classic = self.protection.required_status_checks
        checks = [*(classic.checks or map(_StatusCheck, classic.contexts))]
        checks += [check for rule in rules for check in rule.parameters.required_status_checks]
        return {check.to_required_check() for check in checks}


class _Setting(Struct, frozen=True):
    enabled: bool = False


class _ReviewSettings(Struct, frozen=True):
    dismiss_stale_reviews: bool = False
    require_last_push_approval: bool = False


class ClassicProtection(Struct, frozen=True):
    """The part of classic protection that only an admin can read."""

    required_pull_request_reviews: _ReviewSettings = _ReviewSettings()
    enforce_admins: _Setting = _Setting()
    lock_branch: _Setting = _Setting()


class _RefUpdateRule(Struct, frozen=True):
    approval_count: int | None = None
    requires_code_owners: bool = False
    requires_resolved_threads: bool = False
    requires_signatures: bool = False
    can_push: bool = True


class _Ref(Struct, frozen=True):
    rule: _RefUpdateRule | None = None


class ClassicRules(Struct, frozen=True):
    merge_queue: dict[str, str] | None = None
    ref: _Ref | None = None


@dataclass(frozen=True)
class TrunkRules:
    """All rules on one trunk. Review rules apply even to a user who could bypass them."""

    trunk_name: str
    rules: Sequence[Rule]
    classic: ClassicRules
    protection: ClassicProtection | None  # None if it is absent or the token cannot read it.
    is_admin: bool

    @property
    def required_approval_count(self) -> int:
        counts = [rule.parameters.required_approving_review_count for rule in self.rules]
        return max(counts, default=0)

    @property
    def requires_resolved_threads(self) -> bool:
        return self._classic_rule.requires_resolved_threads or any(
            rule.parameters.required_review_thread_resolution for rule in self.rules
        )

    @property
    def requires_signatures(self) -> bool:
        is_classic = self._classic_rule.requires_signatures and not self._can_bypass_classic
        return is_classic or self._is_enforced("required_signatures")

    def find_dismissal_rule(self, push_keeps_approvals: bool) -> DismissalRule | None:
        """Return the rule that invalidates approvals on a push, if there is or may be one.

        `push_keeps_approvals` is the user's statement about a rule that the token cannot read.
        """
        classic = self._classic_rule
        has_classic_reviews = bool(classic.approval_count or classic.requires_code_owners)
        can_bypass = not self._is_enforced("pull_request") and (
            self._can_bypass_classic or not has_classic_reviews
        )
        for rule in self.rules:
            if rule.parameters.invalidates_approvals:
                return DismissalRule(f'the ruleset "{rule.ruleset.name}"', can_bypass)
        if self.protection is None:
            is_assumed = has_classic_reviews and not push_keeps_approvals
            return DismissalRule(None, can_bypass) if is_assumed else None
        reviews = self.protection.required_pull_request_reviews
        if reviews.require_last_push_approval or (
            has_classic_reviews and reviews.dismiss_stale_reviews
        ):
            return DismissalRule("its branch protection rule", can_bypass)
        return None

    def find_push_blockers(self) -> Iterator[Diagnostic]:
        """Yield the rules that reject every push of the token's user to trunk."""
        yield from _find_blocking_rules(
            self.trunk_name,
            self.rules,
            _TRUNK_BLOCKERS,
            'Turn that rule off, or add the users who land to its bypass list as "Always".',
        )
        is_ruleset_queue = any(rule.type == "merge_queue" for rule in self.rules)
        classic_blockers = {
            "Restrict who can push to matching branches": not self._classic_rule.can_push,
            "Require merge queue": self.classic.merge_queue and not is_ruleset_queue,
            "Lock branch": self.protection and self.protection.lock_branch.enabled,
        }
        for label, is_set in classic_blockers.items():
            if is_set and not self._can_bypass_classic:
                yield Diagnostic(
                    f'"{label}" in its branch protection rule rejects pushes to {self.trunk_name}.',
                    "Turn that setting off, or exempt the users who land from it.",
                )

    @property
    def _classic_rule(self) -> _RefUpdateRule:
        return (self.classic.ref and self.classic.ref.rule) or _RefUpdateRule()

    @property
    def _can_bypass_classic(self) -> bool:
        return self.is_admin and bool(
            self.protection and not self.protection.enforce_admins.enabled
        )

    def _is_enforced(self, rule_type: str) -> bool:
        return any(rule.type == rule_type and not rule.ruleset.can_bypass for rule in self.rules)


def list_internal_branches(trunk_name: str, trunk_slug: str, config: ChecksConfig) -> list[str]:
    """Return one branch of each kind that landing on `trunk_name` pushes for itself."""
    try_branches = [f"{_TRY_PREFIX}{trunk_name}/1"] if config.via == "try-branch" else []
    return ["batten-land-lock", f"batten-state/{trunk_slug}", *try_branches]


def find_internal_branch_blockers(branch: str, rules: Sequence[Rule]) -> Iterator[Diagnostic]:
    """Yield those of `rules` that reject our pushes to the internal `branch`."""
    labels = _TRY_BRANCH_BLOCKERS if branch.startswith(_TRY_PREFIX) else _BOOKKEEPING_BLOCKERS
    remediation = f"Exclude batten-*, batten-*/**/* and {_TRY_PREFIX}**/* from its target branches."
    return _find_blocking_rules(branch, rules, labels, remediation)


def _find_blocking_rules(
    branch: str, rules: Sequence[Rule], labels: Mapping[str, str], remediation: str
) -> Iterator[Diagnostic]:
    """Yield each of `rules` whose type is in `labels`, and that the token's user cannot bypass."""
    for rule in rules:
        if rule.type in labels and not rule.ruleset.can_bypass:
            source = f'"{labels[rule.type]}" in the ruleset "{rule.ruleset.name}"'
            yield Diagnostic(f"{source} rejects pushes to {branch}.", remediation)
