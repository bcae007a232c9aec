# `sam build` runs these targets. `make` alone renders template.json from muster.toml.

CHECKOUT = ../..
# Set MUSTER=muster to use an installed program of this version instead of compiling one.
MUSTER ?= cargo run --quiet --locked --package muster --

.PHONY: render
render:
	@rendering=$$($(MUSTER) synth --config muster.toml) && printf '%s\n' "$$rendering" >template.json

include functions.mk

build-ConfigLayer:
	@rendering=$$($(MUSTER) synth --config muster.toml --bundle "$$ARTIFACTS_DIR") || exit; \
	printf '%s\n' "$$rendering" | cmp -s - template.json || { \
		echo 'template.json is not what muster.toml renders to. Run `make` beside it, then build again.' >&2; \
		exit 1; \
	}
