name: gate

on:
  pull_request:
    types: [opened, synchronize, reopened, ready_for_review]
  push:
    branches: [main, "sluice/try/**"]

permissions: {}

jobs:
  gate:
    if: ${{ !github.event.pull_request.draft }}
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    permissions:
      contents: read
      actions: write # The first step cancels its own run.
    steps:
      - name: Stop if another branch holds the landing lease
        if: github.event_name == 'pull_request' && github.event.action != 'closed'
        continue-on-error: true
        timeout-minutes: 4
        shell: bash
        working-directory: .
        env:
          BATTEN_TOKEN: ${{ github.token }}
          BATTEN_DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        run: |
          login=$(printf 'x-access-token:%s' "$BATTEN_TOKEN" | base64 | tr -d '\n')
          export GIT_DIR="$RUNNER_TEMP/batten-$$" GIT_TERMINAL_PROMPT=0 GIT_CONFIG_COUNT=1
          export GIT_CONFIG_KEY_0=http.extraHeader GIT_CONFIG_VALUE_0="Authorization: Basic $login"
          export GIT_HTTP_LOW_SPEED_LIMIT=1 GIT_HTTP_LOW_SPEED_TIME=15
          leases='refs/heads/batten-land-lock*'
          git init -q --bare --initial-branch=trunk &&
            git remote add origin "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" &&
            git fetch -q --no-tags --depth=1 --filter=blob:none origin \
              "refs/heads/$GITHUB_BASE_REF:refs/trunk" "$leases:$leases" &&
            git cat-file blob refs/trunk:.github/batten/precondition.py >"$GIT_DIR/run.py" &&
            python3 -I "$GIT_DIR/run.py" ||
            echo "::warning::Could not look at the landing lease, so this job runs."
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
