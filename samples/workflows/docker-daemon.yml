# For the pool of samples/configs/docker.toml, docker-ec2.toml or docker-managed-instances.toml.
name: Test against Postgres, then build an image
on: push

jobs:
  build:
    runs-on: docker
    services:
      postgres:
        image: public.ecr.aws/docker/library/postgres:17
        env:
          POSTGRES_PASSWORD: test
        ports: ["5432:5432"]
        options: --health-cmd pg_isready --health-interval 2s --health-retries 30
    steps:
      - uses: actions/checkout@v5
      - run: docker exec "${{ job.services.postgres.id }}" psql --username postgres --command 'select 1'
      - run: docker build --tag "app:$GITHUB_SHA" .
