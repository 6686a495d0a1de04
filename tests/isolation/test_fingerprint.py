"""Which environments are equivalent, and when a captured one is no longer intact."""

import json
import shutil
import sys

import pytest

from batten_invoke.isolation.environment import capture_environment, is_environment_intact
from tests.isolation.isolation_fixture import (
    create_policy,
    create_python_project,
    create_virtualenv,
    get_site_directory,
    install_package,
    prepend_to_path,
    render_pyproject,
    run_pip_install,
)
from tests.sandbox import write_script


class Agent:
    """A submitter with its own worktree, virtualenv, TMPDIR, shims, node_modules and .env."""

    def __init__(self, repo, name, **virtualenv_options):
        self.worktree = repo.add_worktree(name)
        self.root = self.worktree.path
        self.prefix = create_virtualenv(self.root / ".venv", "library-1", **virtualenv_options)
        self.site = get_site_directory(self.prefix)
        self.install_project(f"1.dev0+{name}")
        self.session = repo.sandbox.make_unique_path("session")
        self.shims = write_script(self.session / "shims/yarn", 'exec /opt/yarn "$@"').parent
        (self.shims / "node").symlink_to("/opt/node-20/node")
        (self.session / "fnm").symlink_to("/usr")
        write_script(self.root / "node_modules/.bin/eslint", "true")
        self.write_node_record(name, "9")
        self.worktree.write_files({".env": "A=1"})
        self.policy = create_policy(pass_env=("MODE", "ENV_FILE", "DATA", "VIRTUAL_ENV"))
        self.path = [
            *(self.prefix / "bin", self.root / "node_modules/.bin", self.root / "bin"),
            *(self.shims, self.session / "fnm/bin", self.session / "missing"),
        ]
        self.variables = {
            **dict.fromkeys(("TMPDIR", "XDG_RUNTIME_DIR"), self.session),
            **dict.fromkeys(("XDG_SESSION_ID", "WITHHELD"), name),
            "PYTHONPATH": self.root / "src",
            "VIRTUAL_ENV": self.prefix,
            "ENV_FILE": self.root / ".env",
            "DATA": self.root / "pyproject.toml",
            "MODE": "first",
        }

    def install_project(self, version):
        """Write what `pip install -e .` does, which would take a second."""
        metadata = self.site / f"shop-{version}.dist-info"
        metadata.mkdir()
        origin = {"url": self.root.as_uri(), "dir_info": {"editable": True}}
        (metadata / "direct_url.json").write_text(json.dumps(origin))
        (self.site / f"__editable__.shop-{version}.pth").write_text(str(self.root / "src"))

    def write_node_record(self, name, eslint_version):
        record = {"name": name, "packages": {"node_modules/eslint": {"version": eslint_version}}}
        (self.root / "node_modules/.package-lock.json").write_text(json.dumps(record))

    def capture_environment(self):
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name, value in {**self.variables, "PATH": prepend_to_path(*self.path)}.items():
                monkeypatch.setenv(name, str(value))
            return capture_environment(self.root, [self.policy])


def replace_symlink(path, target):
    path.unlink()
    path.symlink_to(target)


def upgrade_library(agent):
    shutil.rmtree(agent.site / "library-1.dist-info")
    install_package(agent.prefix, "library-2")


def write_metadata(agent, pattern, filename, text):
    (next(agent.site.glob(pattern)) / filename).write_text(text)


FILE_CHANGES = {
    "added-package": lambda agent: install_package(agent.prefix, "other-1"),
    "upgraded-package": upgrade_library,
    "package-from-git": lambda agent: write_metadata(
        agent, "library-*", "direct_url.json", '{"url": "x", "vcs_info": {"commit_id": "1"}}'
    ),
    "entry-point": lambda agent: write_metadata(agent, "shop-*", "entry_points.txt", "[pytest11]"),
    "interpreter": lambda agent: replace_symlink(agent.prefix / "bin/python3", "/bin/sh"),
    "virtualenv-tool": lambda agent: write_script(agent.prefix / "bin/tool", "true"),
    "deleted-virtualenv": lambda agent: shutil.rmtree(agent.prefix),
    "node-package": lambda agent: agent.write_node_record("name", "10"),
    "shim-target": lambda agent: replace_symlink(agent.shims / "node", "/opt/node-22/node"),
    "shim-script": lambda agent: write_script(agent.shims / "yarn", 'exec /opt/yarn4 "$@"'),
    "multishell-target": lambda agent: replace_symlink(agent.session / "fnm", agent.session),
    "untracked-file": lambda agent: agent.worktree.write_files({".env": "A=2"}),
}
VARIABLE_CHANGES = {
    "passed-value": lambda agent: agent.variables.update(MODE="second"),
    "unset-variable": lambda agent: agent.variables.pop("MODE"),
    "time-zone": lambda agent: agent.variables.update(TZ="Asia/Tokyo"),
    "pythonpath": lambda agent: agent.variables.update(PYTHONPATH="tests"),
    "path-order": lambda agent: agent.path.reverse(),
}


@pytest.fixture
def repo(sandbox):
    return create_python_project(sandbox)


def test_agents_with_equal_packages_and_tools_are_equivalent(repo):
    agents = Agent(repo, "first"), Agent(repo, "second")
    (agents[1].site / "pip-99.dist-info").mkdir()
    agents[1].worktree.commit_files({"pyproject.toml": render_pyproject(version="2")})

    first, second = (agent.capture_environment() for agent in agents)

    assert (first.fingerprint, first.packages_digest) == (
        second.fingerprint,
        second.packages_digest,
    )
    assert is_environment_intact(first)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["setuptools.build_meta", "hatchling.build"])
def test_real_editable_installs_of_different_versions_are_equivalent(repo, backend, monkeypatch):
    fingerprints = set()
    for version in ("1.dev1+gabc", "1.dev2+gdef"):
        files = {"pyproject.toml": render_pyproject(backend, version=version)}
        worktree = repo.add_worktree(version, files)
        prefix = create_virtualenv(worktree.path / ".venv")
        with monkeypatch.context() as submitter:
            submitter.setenv("PATH", prepend_to_path(prefix / "bin"))
            run_pip_install(worktree, "-e", ".")
            fingerprints.add(capture_environment(worktree.path, ()).fingerprint)

    assert len(fingerprints) == 1


@pytest.mark.parametrize("change", [*FILE_CHANGES, *VARIABLE_CHANGES])
def test_a_different_package_tool_or_value_is_not_equivalent(repo, change):
    agent = Agent(repo, "agent")
    original = agent.capture_environment()

    (FILE_CHANGES | VARIABLE_CHANGES)[change](agent)

    assert agent.capture_environment().fingerprint != original.fingerprint
    assert is_environment_intact(original) == (change in VARIABLE_CHANGES)


def test_equal_scripts_that_depend_on_their_location_are_not_equivalent(repo):
    agents = Agent(repo, "first"), Agent(repo, "second")
    for agent in agents:
        write_script(agent.shims / "mvn", 'exec java -jar "$(dirname "$0")/../lib/maven.jar"')

    assert len({agent.capture_environment().fingerprint for agent in agents}) == 2


def test_node_modules_is_irrelevant_if_setup_creates_it(repo):
    agent = Agent(repo, "agent")
    agent.policy = create_policy(setup="npm ci")
    environment = agent.capture_environment()

    shutil.rmtree(agent.root / "node_modules")

    assert is_environment_intact(environment)


@pytest.mark.parametrize("gate", ["'{home}/venv/bin/pytest'", "~/venv/bin/python -m x", "make"])
def test_an_environment_that_the_gate_names_by_path_is_covered(sandbox, repo, gate):
    prefix = create_virtualenv(sandbox.home / "venv")
    repo.write_files({"Makefile": "VENV := $(HOME)/venv\n"})
    policies = [create_policy(gate.format(home=sandbox.home))]
    original = capture_environment(repo.path, policies)

    install_package(prefix, "other-1")

    assert not is_environment_intact(original)
    assert capture_environment(repo.path, policies).packages_digest != original.packages_digest


def test_reinstalling_the_project_from_a_new_worktree_keeps_an_environment_intact(repo, virtualenv):
    pth_file = get_site_directory(virtualenv) / "shop.pth"
    pth_file.write_text(str(repo.path / "src"))
    environment = capture_environment(repo.path, ())

    pth_file.write_text(str(repo.add_worktree("later").path / "src"))

    assert is_environment_intact(environment)


def test_the_packages_digest_depends_on_packages_only(sandbox, repo):
    local = Agent(repo, "local")
    remote = Agent(sandbox.create_clone(), "remote", symlinks=False)
    for installer in ("pip-1", "setuptools-1", "wheel-1", "uv-1"):
        install_package(remote.prefix, installer)
    remote.variables.update(MODE="second", HOME=sandbox.path)
    remote.path.append(sys.base_prefix + "/bin")
    digest = local.capture_environment().packages_digest

    assert remote.capture_environment().packages_digest == digest
    upgrade_library(remote)
    assert remote.capture_environment().packages_digest != digest
