# For pool `small` of samples/configs/two-forges.toml. Save it under .gitea/workflows/.
name: Matrix on Muster
on: push

jobs:
  test:
    runs-on: ecs-small
    strategy:
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - run: echo "Shard ${{ matrix.shard }} has a runner to itself"

  report:
    # Its runner is launched once the shards are done, not before.
    needs: test
    runs-on: ecs-small
    steps:
      - run: echo "Every shard passed"
