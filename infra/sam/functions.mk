# Builds the two functions for `sam build`. CHECKOUT names Muster's source.

ARCHITECTURE = $(shell grep -q '"FunctionArchitecture": "arm64"' template.json && echo --arm64 || echo --x86-64)

.PHONY: functions build-WebhookFunction build-ReconcilerFunction build-ConfigLayer

# Always both: built alone, each would enable other features and compile the dependencies again.
functions:
	cd "$(CHECKOUT)" && cargo lambda build --release --locked $(ARCHITECTURE) \
		-p muster-webhook -p muster-reconciler --lambda-dir target/lambda

build-WebhookFunction: functions
	cp "$(CHECKOUT)/target/lambda/muster-webhook/bootstrap" "$$ARTIFACTS_DIR/"

build-ReconcilerFunction: functions
	cp "$(CHECKOUT)/target/lambda/muster-reconciler/bootstrap" "$$ARTIFACTS_DIR/"
