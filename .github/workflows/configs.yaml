name: configs

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    env:
      BASE: ${{ github.event.pull_request.base.sha || github.event.before }}
    steps:
    - uses: actions/checkout@v6
      with:
        fetch-depth: 0  # the changelog rule needs the base
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - run: pip install .
    - name: Check what is new since the base, and show what it costs
      run: |
        # A first or a forced push has no commit before it.
        if git cat-file -e "$BASE^{commit}" 2>/dev/null; then set -- --base "$BASE"; fi
        if [ $# -gt 0 ]; then
          { rollcall plan "$@" --online --format markdown && echo; } >> "$GITHUB_STEP_SUMMARY" || true
        fi
        rollcall check "$@" --format markdown >> "$GITHUB_STEP_SUMMARY" || true
        rollcall check "$@" --format github
