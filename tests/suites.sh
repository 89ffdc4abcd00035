# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What `make test` and `make soak` run. To add a suite, write its function and
# put its name in the list. scripts/lib/results.sh has `check`, `cargo_tests` and `ktap`.

# Suites on the debug kernel come last, since it is built while the others run.
# shellcheck disable=SC2034 # scripts/test reads it.
TEST_SUITES=(rustfmt shellcheck clippy host)
# shellcheck disable=SC2034 # scripts/soak reads it.
SOAK_SUITES=(models)

test_rustfmt() {
	check scripts/lint rustfmt
}

test_shellcheck() {
	check scripts/lint shellcheck
}

test_clippy() {
	check scripts/build --clippy tools
	check scripts/build --clippy module
}

test_host() {
	cargo_tests workspace_cargo test --workspace --no-fail-fast
}

# The model checks with larger bounds. Only the property tests depend on the seed.
soak_models() {
	RV_SOAK=1 PROPTEST_RNG_SEED=$SEED cargo_tests workspace_cargo test -p rv-host-tests -- --show-output
}
