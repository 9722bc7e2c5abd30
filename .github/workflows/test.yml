# This workflow has not run: it has only been checked with actionlint.
#
# The wheels and the test bundles are made on x86-64 Linux. Each system then installs its wheel and runs
# tests/portable, which needs no PyTorch, since Windows on Arm has none.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  PYTHON_VERSION: "3.13"

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - run: python -m pip install --upgrade "pip>=25.1"
      - run: python -m pip install --group release
      - run: python -m tools.wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - name: Install PyTorch without CUDA's libraries, which would fill the disk
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
      - run: bash .ci/test
      - name: Export the bundles, and record their tokens
        run: .venv/bin/python -m tools.checks.portable prepare "$RUNNER_TEMP/portable"
      - uses: actions/upload-artifact@v4
        with:
          name: portable
          path: ${{ runner.temp }}/portable
          if-no-files-found: error
          retention-days: 1

  systems:
    name: ${{ matrix.platform }}
    needs: [wheels, quick]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: manylinux_2_28_x86_64, runner: ubuntu-24.04 }
          - { platform: manylinux_2_28_aarch64, runner: ubuntu-24.04-arm }
          - { platform: win_amd64, runner: windows-2025 }
          - { platform: win_arm64, runner: windows-11-arm }
          - { platform: macosx_14_0_arm64, runner: macos-15 }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - uses: actions/download-artifact@v5
        with:
          name: portable
          path: ${{ runner.temp }}/portable
      - name: Install the wheel
        env:
          PLATFORM: ${{ matrix.platform }}
        run: |
          wheel=$(ls dist/*-"$PLATFORM".whl)
          python -m pip install --only-binary :all: "${wheel}[cpu,serve,json,images]" httpx psutil pyinstaller pytest
      - name: Test the wheel, with the long tests too
        env:
          SPECDEC_TEST_PORTABLE: ${{ runner.temp }}/portable
        run: python -m pytest -m "" tests/portable
      - name: Build from source, and test that
        env:
          SPECDEC_REQUIRE_KERNEL: "1"
          SPECDEC_TEST_PORTABLE: ${{ runner.temp }}/portable
        run: |
          python -m pip install --verbose --force-reinstall --no-deps dist/*.tar.gz
          python -m pytest tests/portable/test_library.py
