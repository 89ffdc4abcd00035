# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What `scripts/vm --gpu` adds: a second build of libfabric, since a PSM3 for GPUs
# treats host memory differently too, fabtests, and tests/level-zero. Runs in the
# build root.

# Not installed in the root, where the plain libfabric would link to Level Zero unasked.
LEVEL_ZERO_HEADERS=$CACHE/level-zero-headers
FABTESTS_PROGRAMS=(benchmarks/fi_rdm_tagged_{pingpong,bw})

download_level_zero_headers() {
	cd "$1" || return
	fetch_package_lists deb "$SUITE"
	apt-get download libze-dev
	dpkg-deb --fsys-tarfile libze-dev_*.deb | tar -x --no-same-owner --strip-components=2 ./usr/include
}

# The tree stays, since our own program is built on its library.
build_fabtests() {
	cp -r "$LIBFABRIC_SOURCE/source/fabtests/." "$1"
	cd "$1" || return
	./autogen.sh
	./configure --with-libfabric="$LIBFABRIC" --with-ze="$LEVEL_ZERO_HEADERS" CFLAGS=-O1
	make -j"$(nproc)" "${FABTESTS_PROGRAMS[@]}"
}

build_level_zero_tests() {
	gcc -O1 -Wall -Werror -D_GNU_SOURCE -DHAVE_CONFIG_H -o "$OUT/fi_reallocate" \
		-isystem "$FABTESTS" -isystem "$FABTESTS/include" -isystem "$LIBFABRIC/include" \
		-isystem "$LEVEL_ZERO_HEADERS/include" \
		"$CHECKOUT/tests/level-zero/reallocate.c" "$FABTESTS/.libs/libfabtests.a" \
		-L"$LIBFABRIC/lib" -lfabric &&
		workspace_cargo build --package ze-loader "${GUEST_PROFILE[@]}"
}

# Sets LIBFABRIC and FABTESTS.
need_level_zero() {
	cached "$LEVEL_ZERO_HEADERS" "fetching Level Zero's headers" download_level_zero_headers
	need_libfabric --with-ze="$LEVEL_ZERO_HEADERS" --enable-ze-dlopen CFLAGS=-O1
	FABTESTS=$CACHE/fabtests-$(digest <<<"$LIBFABRIC ${FABTESTS_PROGRAMS[*]}")
	cached "$FABTESTS" "building fabtests" build_fabtests
	quietly build_level_zero_tests || die "tests/level-zero does not build"
}

# Adds to what copy_build_products has put in directory $1.
copy_level_zero_files() {
	cp "${FABTESTS_PROGRAMS[@]/#/$FABTESTS/}" "$OUT/fi_reallocate" "$1/bin"
	install -D "$TOOLS/libze_loader.so" "$1/lib/libze_loader.so.1"
}
