# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What scripts/deb and scripts/rpm share.

. "$CHECKOUT/scripts/lib/root.sh"

# start_packaging ENTER "$@": reads the options, and calls ENTER to get into the build root.
# Sets DESTINATION and VERSION, and MODULE and RELEASE to the finished module and its kernel.
start_packaging() {
	local enter=$1 options=() built='' key='' certificate=''
	shift
	while [[ ${1:-} == -* ]]; do
		(($# > 1)) || usage
		case $1 in
		--module) built=$2 ;;
		--key) key=$2 ;;
		--certificate) certificate=$2 ;;
		*) usage ;;
		esac
		[[ -f $2 && -r $2 ]] || die "$1: $2 is not a readable file"
		shift 2
	done
	[[ $# == [12] ]] || usage
	[[ ${2:-} =~ ^(\+[a-z0-9.+]+)?$ ]] || die "a suffix is a + and then lower-case letters, digits and dots"
	[[ ${key:+given} == "${certificate:+given}" ]] || die "signing takes both a key and its certificate"
	mkdir -p "$1"
	DESTINATION=$(realpath "$1")

	# As descriptors, since they may be in /etc or /var, which the build root hides.
	[[ -z $built ]] || { exec 6<"$built" && options+=(--module /dev/fd/6); }
	[[ -z $key ]] || { exec 7<"$key" 8<"$certificate" && options+=(--key /dev/fd/7 --certificate /dev/fd/8); }
	RV_BIND=$DESTINATION "$enter" "${options[@]}" "$DESTINATION" "${@:2}"

	. "$CHECKOUT/scripts/lib/kernel.sh"
	. "$CHECKOUT/scripts/lib/build.sh"
	need_kernel stock
	VERSION=$(sed -n 's/^RV_VERSION := //p' Kbuild)${2:-}
	if [[ -z $built ]]; then
		build_module ${2:+"RV_VERSION=$VERSION"} >&2
		built=$MODULE
	fi
	MODULE=$(mktemp -d)/rv.ko
	# Stripping would remove a signature, so it comes first.
	strip --strip-debug -o "$MODULE" "$built"
	[[ $(modinfo --field name "$MODULE") == rv && $(modinfo --field version "$MODULE") == "$VERSION" ]] ||
		die "the module is not rv $VERSION; build it with make RV_VERSION=$VERSION"
	[[ -z $key ]] || "$KERNEL/build/scripts/sign-file" sha256 "$key" "$certificate" "$MODULE" ||
		die "cannot sign the module: the key must be in PEM, and be that of the certificate"
	exec 6<&- 7<&- 8<&-
	RELEASE=$(modinfo --field vermagic "$MODULE")
	RELEASE=${RELEASE%% *}
}

# copy_source DIRECTORY: the checkout with VERSION in it. The files keep their dates, so that
# cargo need not rebuild.
copy_source() {
	mkdir -p "$1"
	tar -c --exclude-vcs --exclude=./build --exclude=./rv.ko --exclude=target . | tar -x --no-same-owner -C "$1"
	sed -i "s/^RV_VERSION := .*/RV_VERSION := $VERSION/" "$1/Kbuild"
}
