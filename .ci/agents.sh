# shellcheck shell=bash
# Source this from the repository's root, with the `dev` extra installed and Node.js 22 or newer on the path.
# It installs the coding agents that tests/server/test_real_agents.py runs, which take about 2 GB.
export SPECDEC_TEST_AGENTS="$PWD/.venv-agents"
python -m uv venv --quiet --allow-existing "$SPECDEC_TEST_AGENTS"
python -m uv pip install --quiet --python "$SPECDEC_TEST_AGENTS" aider-chat
npm install --silent --no-audit --no-fund --prefix "$SPECDEC_TEST_AGENTS" \
    @anthropic-ai/claude-code @openai/codex opencode-ai ai @ai-sdk/openai @ai-sdk/anthropic zod
