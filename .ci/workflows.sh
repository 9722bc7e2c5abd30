#!/bin/sh
# Lints .github/workflows, and the shell commands in them. Run it from the repository's root. It needs micromamba.
set -eu
tools="$PWD/.venv-actionlint"
[ -x "$tools/bin/actionlint" ] || micromamba create --yes --quiet --prefix "$tools" --channel conda-forge actionlint shellcheck
"$tools/bin/actionlint" -shellcheck "$tools/bin/shellcheck" .github/workflows/*.yml
