# SPDX-License-Identifier: GPL-2.0
# Builds the selftests in a kernel tree, as tools/testing/selftests/rv.

CARGO ?= cargo

TEST_GEN_PROGS := rv-selftests
TEST_GEN_MODS_DIR := test_modules
EXTRA_CLEAN = $(OUTPUT)/target

include ../lib.mk

$(OUTPUT)/rv-selftests: FORCE
	$(CARGO) build --manifest-path tools/Cargo.toml --target-dir $(OUTPUT)/target --bin rv-selftests
	cp $(OUTPUT)/target/debug/rv-selftests $@

.PHONY: FORCE
