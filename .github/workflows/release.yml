# Builds and checks the wheels. A tag such as v0.2.0 also gets a draft release that holds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag names the version, and that its interface is recorded
        if: github.ref_type == 'tag'
        run: |
          grep --fixed-strings --line-regexp "__version__ = \"${GITHUB_REF_NAME#v}\"" python/tilewright/__init__.py
          ls "tests/compatibility/releases/${GITHUB_REF_NAME#v}/interface.json"
      - uses: mamba-org/setup-micromamba@v2
      - run: tools/release/build
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  check:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include: # every wheel, and each torch from the oldest to the newest
          - { python: "3.10", torch: "2.11.0" }
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.12", torch: "2.11.0" }
          - { python: "3.13", torch: "2.12.0" }
          - { python: "3.14", torch: "2.14.1" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: tools/release/check python ${{ matrix.torch }}
        env:
          PIP_NO_CACHE_DIR: "1" # torch's CUDA libraries nearly fill the runner's disk

  draft:
    if: github.ref_type == 'tag'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
