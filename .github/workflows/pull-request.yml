name: pull request
on:
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          DISABLED_TESTS_FILE: ${{ github.workspace }}/tools/disabled.json
          PR_BODY: ${{ github.event.pull_request.body }}
