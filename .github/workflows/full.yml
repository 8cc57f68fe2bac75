# Every tier and every mode, which take too long for each push.
name: full

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  full:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        command:
          - pytest -m "not (ecosystem or ray)"
          - nox -s ecosystem
          - nox -s modes
          - nox -s generated
          - nox -s macos
          - nox -s colab
          - nox -s installs
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the namespaces that keep the libraries and Ray on loopback
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Make room for a second copy of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install --no-cache-dir -e ".[test,browser]" nox
      - run: ${{ matrix.command }}
