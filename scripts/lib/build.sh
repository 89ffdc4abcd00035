# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Builds what is in this checkout. Runs in the build root.

# Optimised, since guests are slow, but quick to compile. Given here and not in
# Cargo.toml because it serves the rig alone.
CARGO_PROFILE=(
	--profile guest
	--config 'profile.guest.inherits="dev"'
	--config profile.guest.opt-level=1
	--config profile.guest.debug=false
)
# shellcheck disable=SC2034 # For the caller.
TOOLS=$OUT/cargo/guest

# build_module [MAKE ARGUMENT...]: builds against KERNEL, and sets MODULE.
# Clippy has its own output, or each run would undo the other's.
build_module() {
	local output=$OUT/module-${KERNEL##*/}
	[[ $* != *CLIPPY=1* ]] || output+=-clippy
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
	workspace_cargo build --workspace --bins "${CARGO_PROFILE[@]}"
}

lint_tools() {
	workspace_cargo clippy --workspace --all-targets -- -D warnings
}
