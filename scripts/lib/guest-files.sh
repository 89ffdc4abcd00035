# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What a guest boots from, besides its kernel. Runs in the build root.

BOOT_MODULES=(9pnet_virtio 9p overlay virtio_net ib_uverbs ib_cm rdma_rxe)
# For RV_KUNIT. No other build has the tests, so this one lints them too.
KUNIT_BUILD=(CONFIG_INFINIBAND_RV_KUNIT_TEST=y CLIPPY=1 KRUSTFLAGS=-Dwarnings)

# Lays out the kernel's modules under directory $1, as kmod's tools expect them.
link_module_tree() {
	local tree=$1/lib/modules/$RELEASE
	mkdir -p "$tree/updates"
	ln -s "$KERNEL"/modules/modules.{order,builtin,builtin.modinfo} "$tree"
	[[ ! -d $KERNEL/modules/kernel ]] || ln -s "$KERNEL/modules/kernel" "$tree"
}

index_modules() {
	local base
	base=$(mktemp -d)
	link_module_tree "$base"
	cp "$MODULE" "$base/lib/modules/$RELEASE/updates"
	depmod --basedir "$base" "$RELEASE"
	cp "$base/lib/modules/$RELEASE"/modules.* "$1"
}

# Sets MODULE_INDEX to depmod's files for KERNEL with rv added, for modprobe.
need_module_index() {
	local key
	key=$(modinfo "$MODULE" | grep -E '^(depends|softdep|alias):')
	MODULE_INDEX=$KERNEL/index-$(digest <<<"$KERNEL $key")
	cached "$MODULE_INDEX" "indexing modules" index_modules
}

build_initramfs() {
	local tree count=10 module
	tree=$(mktemp -d)
	mkdir "$tree"/{bin,dev,layers,modules,proc,sys}
	cp /usr/bin/busybox "$tree/bin"
	cp "$CHECKOUT/scripts/guest/init" "$tree"
	if [[ -d $KERNEL/modules/kernel ]]; then
		modprobe --dirname "$KERNEL" --set-version "$RELEASE" --show-depends --all "${BOOT_MODULES[@]}" |
			awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
			while read -r module; do
				count=$((count + 1))
				xz -dcf "$module" >"$tree/module"
				# Checking type information and signatures takes an emulated CPU seconds.
				objcopy --remove-section=.BTF "$tree/module" "$tree/modules/$count-$(basename "$module" .xz)"
				rm "$tree/module"
			done
	fi
	(cd "$tree" && find . | cpio --quiet -o -H newc -R 0:0) >"$1/initramfs"
}

# Sets INITRAMFS for KERNEL.
need_initramfs() {
	local dir
	dir=$KERNEL/boot-$({
		echo "$KERNEL ${BOOT_MODULES[*]}"
		declare -f build_initramfs
		without_comments "$CHECKOUT/scripts/guest/init"
	} | digest)
	cached "$dir" "making the initramfs" build_initramfs
	# shellcheck disable=SC2034 # For the caller.
	INITRAMFS=$dir/initramfs
}

build_test_modules() {
	"${KERNEL_MAKE[@]}" M="$CHECKOUT/tests/kselftest/test_modules" MO="$1" modules
}

# Sets TEST_MODULES to the directory of the selftests' own modules for KERNEL.
need_test_modules() {
	TEST_MODULES=$KERNEL/test-modules-$(cat "$CHECKOUT"/tests/kselftest/test_modules/* | digest)
	cached "$TEST_MODULES" "building the test modules" build_test_modules
}

# quietly COMMAND...: shows the output only if COMMAND fails.
quietly() {
	local log
	log=$(mktemp)
	"$@" &>"$log" || { cat "$log" >&2 && return 1; }
}

# Brings up to date all that guests of one kernel need.
need_guest_files() {
	need_kernel "$1"
	RELEASE=$(<"$KERNEL/release")
	if [[ $GPU ]]; then need_level_zero; else need_libfabric; fi
	need_initramfs
	need_test_modules
	[[ $1 != debug && -z $NIC ]] || need_rxe
	quietly "build${RV_COVERAGE:+_instrumented}_module" ${RV_KUNIT:+"${KUNIT_BUILD[@]}"} ||
		die "the module does not build"
	quietly build_tools || die "the tools do not build"
	need_module_index
}

# Copies what the checkout built to directory $1, so that a rebuild leaves
# running guests alone.
copy_build_products() {
	mkdir "$1/bin"
	cp "$MODULE" ${RXE_MODULE:+"$RXE_MODULE"} "$1"
	find "$TOOLS" -maxdepth 1 -type f -executable ! -name '*.so' -exec cp -t "$1/bin" {} +
}
