# For the pool of samples/configs/docker-no-daemon.toml: compile in the job, then add the result to a base image.
name: Build an image on Fargate
on: push

permissions:
  contents: read
  packages: write

jobs:
  image:
    runs-on: images
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version: stable
      - run: go install github.com/google/go-containerregistry/cmd/crane@v0.20.6
      - name: Make the layer
        run: |
          CGO_ENABLED=0 go build -o layer/app .
          tar --create --file layer.tar --directory layer app
      - name: Push the image
        env:
          TOKEN: ${{ github.token }}
        run: |
          printf %s "$TOKEN" | crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          crane mutate gcr.io/distroless/static:nonroot --append layer.tar --entrypoint /app \
            --tag "ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_SHA"
