# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Builds what is in this checkout. Runs in the build root.

# Optimised, since guests are slow, but quick to compile. Changing the dev profile,
# and not adding one, lets build scripts and macros be shared with clippy.
GUEST_PROFILE=(--config profile.dev.opt-level=1 --config profile.dev.debug=false)
# shellcheck disable=SC2034 # For the caller.
TOOLS=$OUT/cargo/debug
# A script of one checkout can run those of another.
export CARGO_TARGET_DIR=$OUT/cargo

# build_module [MAKE ARGUMENT...]: builds against KERNEL, and sets MODULE.
# Each set of arguments has its own output, or one build would undo another.
build_module() {
	local output=$OUT/module-${KERNEL##*/}
	(($# == 0)) || output+=-$(digest <<<"$*")
	mkdir -p "$output"
	# shellcheck disable=SC2034 # For the caller.
	MODULE=$output/rv.ko
	locked "${OUT##*/}-${output##*/}" \
		"${KERNEL_MAKE[@]}" --no-print-directory -j"$(nproc)" M="$CHECKOUT" MO="$output" "$@" modules
}

# workspace_cargo SUBCOMMAND ARGUMENT...
workspace_cargo() {
	cargo "$1" --manifest-path "$CHECKOUT/tools/Cargo.toml" "${@:2}"
}

build_tools() {
	workspace_cargo build --workspace --bins "${GUEST_PROFILE[@]}"
}

# test_tools ARGUMENT...: in the guests' profile, so that no dependency is compiled twice.
test_tools() {
	workspace_cargo test "${GUEST_PROFILE[@]}" "$@"
}

lint_tools() {
	workspace_cargo clippy --workspace --all-targets -- -D warnings
}
