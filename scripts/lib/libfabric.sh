# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Debian's libfabric source, unmodified, built with PSM3's rv support, which no
# binary package has. Runs in the build root.

. "$CHECKOUT/scripts/lib/apt.sh"

LIBFABRIC_SOURCE=$CACHE/libfabric-source
LIBFABRIC_OPTIONS=(--enable-only --enable-psm3 --with-psm3-rv --disable-static CFLAGS=-O2)

download_libfabric() {
	cd "$1" || return
	fetch_package_lists deb-src "$SUITE"
	apt-get source --tar-only libfabric
	mkdir source
	tar -xf libfabric_*.orig.tar.* --no-same-owner --strip-components=1 -C source
	sha256sum libfabric_*.orig.tar.* >version
	grep -rhoE '\w+' source/prov/psm3 | sort -u >words
	(cd source && ./autogen.sh)
}

# build_libfabric DIR [OPTION...]
build_libfabric() {
	local dir=$1
	# A copy, in case the checkout changes during the build.
	install -D -t "$dir/build/uapi/rdma" "$CHECKOUT/include/uapi/rdma/rv_user_ioctls.h"
	cd "$dir/build" || return
	"$LIBFABRIC_SOURCE/source/configure" --prefix="$dir" "${LIBFABRIC_OPTIONS[@]}" "${@:2}" \
		CPPFLAGS="-I$dir/build/uapi"
	make -j"$(nproc)" install
	cd .. && rm -r build
}

# The part of our header that can affect PSM3: no comments, and no declaration
# that it does not name, directly or through another.
header_as_psm3_sees_it() {
	sed -z 's/\\\n//g' "$CHECKOUT/include/uapi/rdma/rv_user_ioctls.h" |
		gcc -fpreprocessed -dD -E -P -w - |
		awk -f "$CHECKOUT/scripts/lib/reachable.awk" "$LIBFABRIC_SOURCE/words" -
}

# need_libfabric [OPTION...]: sets LIBFABRIC to the prefix where it is installed.
# shellcheck disable=SC2120 # level-zero.sh gives options.
need_libfabric() {
	local key
	cached "$LIBFABRIC_SOURCE" "fetching libfabric" download_libfabric
	key="$(<"$LIBFABRIC_SOURCE/version") ${LIBFABRIC_OPTIONS[*]}$*"
	key+=$(package_versions gcc libibverbs-dev)
	key+=$(header_as_psm3_sees_it)
	LIBFABRIC=$CACHE/libfabric-$(digest <<<"$key")
	cached "$LIBFABRIC" "building libfabric" build_libfabric "$@"
}
