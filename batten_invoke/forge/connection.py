"""Connect to a remote's forge: find its API, and decide which token may be sent to it."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from threading import Event
from urllib.parse import SplitResult, unquote, urlsplit

from batten_invoke.config import CONFIG_FILENAME, ChecksConfig
from batten_invoke.errors import InvalidRequestError
from batten_invoke.forge.gitea import Gitea
from batten_invoke.forge.github import GitHub
from batten_invoke.forge.interface import Forge
from batten_invoke.forge.transport import ApiClient, ForgeAddress
from batten_invoke.git.trunk import Trunk
from batten_invoke.messages import redact_credentials

_TOKEN_VARIABLES = {"github": ("GH_TOKEN", "GITHUB_TOKEN"), "gitea": ("GITEA_TOKEN",)}
_HOST_VARIABLES = {"github": ("GH_HOST", "GITHUB_API_URL"), "gitea": ("GITEA_HOST",)}


@contextmanager
def connect_to_forge(
    trunk: Trunk,
    config: ChecksConfig,
    stop: Event | None = None,
    retry_timeout: float | None = None,
) -> Iterator[Forge]:
    """Yield the forge of `trunk`. A request is retried until `stop` or `retry_timeout`."""
    retry_timeout = config.patience if retry_timeout is None else retry_timeout
    address = resolve_address(_get_remote_url(trunk), config)
    forge_type = GitHub if config.forge == "github" else Gitea
    with closing(ApiClient(address, stop or Event(), retry_timeout, forge_type.page_size)) as api:
        yield forge_type(api, trunk, config)


def resolve_address(remote_url: str, config: ChecksConfig) -> ForgeAddress:
    """Return the API and the repository of `remote_url`, with a token if the API is trusted."""
    remote = _parse_remote_url(remote_url)
    *prefix, owner, repository = ["", *remote.path.rstrip("/").removesuffix(".git").split("/")]
    path_prefix = "".join(f"/{part}" for part in prefix if part)
    default_api_url = _derive_api_url(remote, config.forge, path_prefix)
    api_url = config.api or default_api_url
    if not (api_url and owner and repository):
        raise InvalidRequestError(
            f"Cannot derive the forge from the remote {redact_credentials(remote_url)}. Its path "
            f"must end in OWNER/NAME, and without a host it needs checks.api in {CONFIG_FILENAME}."
        )
    api = _split_url(api_url)
    if not re.fullmatch(r"https?://[^/@?#\s]+[^@?#\s]*", api_url):
        raise InvalidRequestError(
            f"checks.api in {CONFIG_FILENAME} must be an https:// URL, with no user or password."
        )
    if _is_trusted_api(api, default_api_url, config.forge):
        token, remediation = _find_token(config.forge, _get_site_name(api))
    else:
        host = _get_site_name(api) if api.scheme == "https" else f"http://{api.netloc}"
        token = None
        remediation = (
            f"No token was sent, because {api_url} is not on the remote's host. "
            f"If you trust it, run: export {_HOST_VARIABLES[config.forge][0]}={shlex.quote(host)}"
        )
    return ForgeAddress(
        api_url.rstrip("/"), unquote(owner), unquote(repository), token, remediation
    )


def _get_remote_url(trunk: Trunk) -> str:
    if trunk.is_local:
        raise InvalidRequestError(
            f"[checks] needs a remote on a forge. Add one, or remove it from {CONFIG_FILENAME}."
        )
    url = trunk.git("remote", "get-url", "--", trunk.remote.name)
    if _parse_remote_url(url).hostname:
        return url
    # `insteadOf` redirects git to a local mirror, and the configured URL names the forge.
    return trunk.git("config", f"remote.{trunk.remote.name}.url")


def _parse_remote_url(url: str) -> SplitResult:
    scp_style = "://" not in url and re.fullmatch(r"([^/:]+):(.*)", url)
    return _split_url(f"ssh://{scp_style[1]}/{scp_style[2]}" if scp_style else url)


def _split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        raise InvalidRequestError(
            f"{redact_credentials(url)} is not a valid URL. Correct it."
        ) from None
    return parts


def _derive_api_url(remote: SplitResult, forge: str, path_prefix: str) -> str | None:
    host = remote.hostname
    if not host:
        return None
    if forge == "github" and host in ("github.com", "www.github.com", "ssh.github.com"):
        return "https://api.github.com"
    if forge == "github" and host.endswith(".ghe.com"):
        return f"https://api.{host}"
    base_url = f"https://{host}"
    if remote.scheme in ("http", "https"):
        base_url = f"{remote.scheme}://{remote.netloc.rpartition('@')[2]}{path_prefix}"
    return f"{base_url}/api/v3" if forge == "github" else f"{base_url}/api/v1"


def _get_site_name(api: SplitResult) -> str:
    """Return the host name by which users and `gh` refer to `api`."""
    host = api.hostname or ""
    return host.removeprefix("api.") if host.endswith((".github.com", ".ghe.com")) else host


def _is_trusted_api(api: SplitResult, default_api_url: str | None, forge: str) -> bool:
    """Return whether `api`, which any committer can set, is the remote's or the user's choice."""
    names = [default_api_url, *map(os.environ.get, _HOST_VARIABLES[forge])]
    urls = [_split_url(name if "://" in name else f"https://{name}") for name in names if name]
    return any(
        _get_site_name(url) == _get_site_name(api) and api.scheme in ("https", url.scheme)
        for url in urls
    )


def _find_token(forge: str, site: str) -> tuple[str | None, str]:
    """Return the user's token for `site`, and the remediation in case it is rejected."""
    for variable in _TOKEN_VARIABLES[forge]:
        if token := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise InvalidRequestError(
                    f"{variable} contains characters that are invalid in a token. Set it again."
                )
            return token, f"Set {variable} to a token that can write to this repository."
    if forge == "gitea":
        return None, "Set GITEA_TOKEN to a token that can write to this repository."
    return _read_gh_token(site), f"Set GH_TOKEN, or run: gh auth login --hostname {site}"


def _read_gh_token(site: str) -> str | None:
    argv = ["gh", "auth", "token", "--hostname", site]
    with suppress(OSError, subprocess.SubprocessError):
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20, check=True
        )
        return result.stdout.strip() or None
    return None
