# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The guests' kernels. Runs in the build root. A kernel's cache entry holds:
#   build/    the tree to build modules against
#   vmlinux   the image
#   modules/  its /lib/modules directory
#   release   its `uname -r`

. "$CHECKOUT/scripts/lib/apt.sh"

SERIES=${RV_KERNEL_SERIES:-7.3}
PACKAGES=$CACHE/linux-$SERIES-packages
# Backports has only the source of these, or an image from a rustc that it no longer has.
SOURCE_ONLY_SERIES=(6.18 6.19 7.0 7.1)

# Part of each key. Raise one when its recipe starts to give a different result.
STOCK_RECIPE=1
DEBUG_RECIPE=2
SMALL_RECIPE=1

# What KASAN instruments, besides modules: the code that is handed rv's memory.
# With all of the kernel instrumented, an emulated guest is too slow for the selftests.
SANITIZED='rust/% drivers/infiniband/% fs/eventpoll.o fs/select.o mm/gup.o mm/mmu_notifier.o'
SANITIZED+=' kernel/irq_work.o kernel/sched/build_utility.o kernel/time/timer.o kernel/workqueue.o'
SANITIZED+=' lib/interval_tree.o lib/irq_poll.o lib/list_debug.o lib/scatterlist.o lib/usercopy.o'

RXE_PATCHES=("$CHECKOUT"/tests/stand-in/patches/*.patch)

# Prints the release and package version of the newest signed kernel whose
# source is on offer. The newest source is often ahead of the newest image.
newest_kernel() {
	local release version
	for release in $(apt-cache pkgnames linux-binary- |
		sed -En "s/^linux-binary-(${SERIES/./\\.}(\.[0-9]+)?\+deb[0-9.]+-amd64)$/\1/p" | sort -rV); do
		for version in $(offered_versions "linux-headers-$release"); do
			if grep -qxF "$version" <(offered_versions "linux-source-$SERIES") &&
				grep -qxF "$version" <(offered_versions "linux-binary-$release"); then
				echo "$release $version"
				return
			fi
		done
	done
	die "$SUITE-backports has no signed Linux $SERIES with matching source; set RV_KERNEL_SERIES"
}

download_kernel() {
	local dir=$1 newest release version package
	fetch_package_lists deb "$SUITE-backports"
	newest=$(newest_kernel)
	read -r release version <<<"$newest"
	cd "$dir" || return
	for package in linux-{binary,modules,base,headers}-"$release" \
		"linux-headers-${release%-amd64}-common" "linux-kbuild-${release%-amd64}" \
		"linux-source-$SERIES"; do
		apt-get download "$package=$version"
	done
	mkdir source
	dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO --wildcards '*/linux-source-*.tar.xz' |
		tar -xJ --no-same-owner --strip-components=1 -C source
	rm linux-source-*.deb
	echo "$release" >release
	echo "$version" >version
}

# Gives the rxe of an older series what the selftests need.
backport() {
	patch --directory="$PACKAGES/source" --strip=1 --input="$CHECKOUT/tests/stand-in/backports/$1.patch"
}

download_source() {
	local dir=$1 version
	fetch_package_lists deb-src "$SUITE-backports"
	version=$(offered_versions linux | grep "^${SERIES/./\\.}\." | sort -V | tail -n 1) ||
		die "$SUITE-backports has no source of Linux $SERIES"
	cd "$dir" || return
	apt-get source --download-only "linux=$version"
	dpkg-source --no-copy --extract linux_*.dsc source
	rm linux_*
	cd source/drivers/infiniband/sw/rxe || return
	[[ -e rxe_ns.c ]] || backport namespaces
	! grep -q 'iova + length > ' rxe_mr.c || backport wrapping-range
	grep -q 'pkt ? RESPST_CLEANUP' rxe_resp.c || backport repeated-packet
	echo "$version" >"$dir/version"
}

build_stock_kernel() {
	local dir=$1 release package headers
	release=$(<"$PACKAGES/release")
	for package in "$PACKAGES"/*.deb; do
		dpkg-deb --extract "$package" "$dir"
	done
	ln -s usr/lib "$dir/lib"
	headers=$dir/usr/src/linux-headers-$release
	# The packages expect to be installed in /usr.
	sed -i -E "s,([ =])/usr/src/,\1$dir/usr/src/,g" "$headers/Makefile"
	"$CHECKOUT/scripts/rust-metadata" "$PACKAGES/source" "$headers" "$headers"
	depmod --basedir "$dir" "$release"
	# Unpacked here once, not by an emulated CPU at every boot.
	"$PACKAGES/source/scripts/extract-vmlinux" "$dir/lib/modules/$release/vmlinuz" >"$dir/vmlinux"
	ln -s "usr/src/linux-headers-$release" "$dir/build"
	ln -s "usr/lib/modules/$release" "$dir/modules"
	echo "$release" >"$dir/release"
}

# check_config FRAGMENT DIR: Kconfig says nothing when an option's dependencies are missing.
check_config() {
	local dropped
	if dropped=$(without_comments "$1" | grep -vxFf "$2/build/.config"); then
		die "Kconfig dropped: $dropped"
	fi
}

small_config() {
	sed '/^# Checks/,$d; /IOMMU/d' "$CHECKOUT/scripts/debug-kernel.config" |
		without_comments - "$CHECKOUT/scripts/small-kernel.config"
	# What older series call SYSCTL. Newer ones drop it, so it cannot be among the options that are checked.
	echo CONFIG_PROC_SYSCTL=y
}

# prepare_small_kernel DIR [MAKE ARGUMENT...]
prepare_small_kernel() {
	local dir=$1
	local make=(make -C "$PACKAGES/source" O="$dir/build" -j"$(nproc)")
	small_config >"$dir/fragment"
	"${make[@]}" KCONFIG_ALLCONFIG="$dir/fragment" allnoconfig
	check_config "$CHECKOUT/scripts/small-kernel.config" "$dir"
	"${make[@]}" "${@:2}" modules_prepare
	cp "$dir/build/include/config/kernel.release" "$dir/release"
}

# Its own code never runs, so it is not worth optimising.
build_headers_kernel() {
	prepare_small_kernel "$1" KRUSTFLAGS=-Copt-level=0
}

build_small_kernel() {
	local dir=$1
	local make=(make -C "$dir/build" -j"$(nproc)")
	prepare_small_kernel "$dir"
	"${make[@]}" vmlinux modules
	"${make[@]}" INSTALL_MOD_PATH="$dir" modules_install
	ln -s build/vmlinux "$dir/vmlinux"
	ln -s "lib/modules/$(<"$dir/release")" "$dir/modules"
}

build_debug_kernel() {
	local dir=$1 fragment=$CHECKOUT/scripts/debug-kernel.config
	local make=(make -C "$PACKAGES/source" O="$dir/build" LLVM=1 -j"$(nproc)")
	"${make[@]}" KCONFIG_ALLCONFIG="$fragment" allnoconfig
	check_config "$fragment" "$dir"
	# Looking for warnings takes a tenth of the time. Modules are built with them.
	"${make[@]}" KCFLAGS=-w "KASAN_SANITIZE=\$(if \$(filter $SANITIZED,\$@),,n)" vmlinux modules
	cp "$dir/build/include/config/kernel.release" "$dir/release"
	ln -s build/vmlinux "$dir/vmlinux"
	mkdir "$dir/modules"
	cp "$dir"/build/modules.{order,builtin,builtin.modinfo} "$dir/modules"
}

# need_kernel stock|debug|headers: sets KERNEL to the cache entry, and KERNEL_MAKE to the
# command that builds against it. `headers` cannot boot, and does not know what is exported.
need_kernel() {
	local flavour=$1 download=download_kernel key flags=()
	if [[ " ${SOURCE_ONLY_SERIES[*]} " == *" $SERIES "* ]]; then
		[[ $flavour != debug ]] || die "there is no debug kernel of Linux $SERIES"
		download=download_source
		flavour=${flavour/stock/small}
	fi
	cached "$PACKAGES" "fetching Linux $SERIES" "$download"
	case $flavour in
	stock)
		key=$STOCK_RECIPE$(package_versions rustc bindgen gcc)
		;;
	small | headers)
		key=$SMALL_RECIPE$(rustc --version)$(package_versions bindgen gcc)$(small_config)
		[[ $flavour == small ]] || flags=(KBUILD_MODPOST_WARN=1)
		;;
	debug)
		key=$DEBUG_RECIPE$SANITIZED$(package_versions rustc bindgen clang)
		key+=$(without_comments "$CHECKOUT/scripts/debug-kernel.config" | sort)
		flags=(LLVM=1)
		;;
	*) die "no kernel is called '$flavour': choose stock, debug or headers" ;;
	esac
	KERNEL=$CACHE/linux-$SERIES-$flavour-$(digest <<<"$(<"$PACKAGES/version") $key")
	cached "$KERNEL" "building the $flavour kernel" "build_${flavour}_kernel"
	# shellcheck disable=SC2034 # For the caller.
	KERNEL_MAKE=(make -C "$KERNEL/build" "${flags[@]}")
}

build_rxe() {
	local dir=$1 patch
	cp -r "$PACKAGES/source/drivers/infiniband/sw/rxe/." "$dir"
	for patch in "${RXE_PATCHES[@]}"; do
		patch --directory="$dir" --strip=5 --input="$patch"
	done
	"${KERNEL_MAKE[@]}" -j"$(nproc)" M="$dir" CONFIG_RDMA_RXE=m modules
}

# Sets RXE_MODULE to the patched rxe. The debug kernel has no other.
# It is built apart so that a changed patch does not cost a kernel.
need_rxe() {
	local dir
	[[ $KERNEL != "$CACHE/linux-$SERIES-small-"* ]] || die "there is no stand-in for Linux $SERIES"
	dir=$KERNEL/rxe-$(cat "${RXE_PATCHES[@]}" | digest)
	cached "$dir" "building rxe" build_rxe
	# shellcheck disable=SC2034 # For the caller.
	RXE_MODULE=$dir/rdma_rxe.ko
}
