# For pool `linux` of samples/configs/two-forges.toml. Save it under .github/workflows/.
name: Matrix on Muster
on: [push, workflow_dispatch]

permissions:
  contents: read

jobs:
  test:
    # `self-hosted` alone matches nothing: a job must ask for a label particular to the pool.
    runs-on: [self-hosted, fargate]
    strategy:
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v5
      - run: echo "Shard ${{ matrix.shard }} has $RUNNER_NAME to itself"

  report:
    # Its runner is launched once the shards are done, not before.
    needs: test
    runs-on: [self-hosted, fargate]
    steps:
      - run: echo "Every shard passed"
