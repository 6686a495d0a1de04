"""Running the gate on the CI of GitHub or Gitea."""
