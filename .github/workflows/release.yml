# This workflow has not run: it has only been checked with actionlint.
#
# A tag such as v1.2.3 publishes the files that test.yml has built and tested. It needs no stored token. PyPI must
# list this repository, this file's name and the environment `pypi` as a trusted publisher of specdec-onnx.
name: release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  test:
    uses: ./.github/workflows/test.yml
    permissions:
      contents: read

  version:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Check that the tag is the version
        run: |
          if [ ! -f "dist/specdec_onnx-${GITHUB_REF_NAME#v}.tar.gz" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the sdist is $(ls dist/*.tar.gz). Tag the version."
            exit 1
          fi

  # The only job that may publish runs none of this repository's code.
  publish:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
