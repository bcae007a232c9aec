# For the pool of samples/configs/docker.toml. The role must trust GitHub's OIDC provider and may push to the repository.
name: Build an image and push it to ECR
on:
  push:
    branches: [main]

permissions:
  contents: read
  id-token: write

jobs:
  image:
    runs-on: docker
    steps:
      - uses: actions/checkout@v5
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: arn:aws:iam::123456789012:role/push-to-ecr
          aws-region: us-east-1
      - uses: aws-actions/amazon-ecr-login@v2
        id: ecr
      - name: Build and push
        env:
          IMAGE: ${{ steps.ecr.outputs.registry }}/app:${{ github.sha }}
        run: docker buildx build --push --tag "$IMAGE" .
