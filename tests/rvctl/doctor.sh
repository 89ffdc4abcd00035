# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# doctor, with each fault caused.

# finds VERDICT CHECK PATTERN COMMAND...: that is all that COMMAND finds, and it gives a remedy.
finds() {
	local status=0
	[[ $1 != PROBLEM ]] || status=1
	expect "$status" "^$1 +$2 +.*$3" "${@:4}"
	printed '^ {20}.'
	(($(grep -cE '^(PROBLEM|warning)' "$OUTPUT") == 1)) || fail "more was found: $(<"$OUTPUT")"
}

is_healthy() {
	expect 0 '^Nothing here' as 65001 rvctl doctor
	(($(grep -c '^ok' "$OUTPUT") == 6)) || fail "not all is well: $(<"$OUTPUT")"
}

case_doctor_limits() {
	is_healthy
	finds PROBLEM memlock '8192 KiB' as 65001 prlimit --memlock=$((8 << 20)) rvctl doctor
	finds warning memlock 'full cache' as 65001 prlimit --memlock=$((64 << 20)) rvctl doctor
	finds warning memlock 'root is exempt' prlimit --memlock=$((8 << 20)) rvctl doctor
	expect 1 '"schema": 1' as 65001 prlimit --memlock=0 rvctl doctor --json
	json_is_documented doctor
	json_holds '.ok == false and [.checks[] | select(.verdict == "problem").name] == ["memlock"]'
}

case_doctor_libfabric() {
	local directory=/usr/lib/x86_64-linux-gnu debians
	# Guests use another build, but Debian's is still there.
	debians=("$directory"/libfabric.so.1.*)
	mkdir "$WORK/lib"
	ln -s "${debians[0]}" "$WORK/lib/libfabric.so.1"
	finds PROBLEM libfabric 'has no PSM3' env LD_LIBRARY_PATH="$WORK/lib" rvctl doctor
	finds PROBLEM libfabric 'cannot read' rvctl doctor --libfabric "$WORK/none"

	# This stands in for a second build, which would take minutes.
	LC_ALL=C sed 's|/dev/rv|/dev/xx|g' "$directory/libfabric.so.1" >"$WORK/libpsm3-fi.so"
	finds PROBLEM libfabric 'without rv support' rvctl doctor --libfabric "$WORK/libpsm3-fi.so"
	finds PROBLEM libfabric 'libpsm3-fi.so has PSM3 without' env FI_PROVIDER_PATH="$WORK" rvctl doctor
}

case_doctor_module() {
	need_no_crowd
	# The answer to CAPABILITY is replaced with that of Intel's module: ABI 1.6, bits 0 and 1.
	local intels=(strace -o /dev/null -P /dev/rv -e trace=ioctl
		-e inject=ioctl:poke_exit=@arg3=01000600000000000300000000000000)
	finds warning module "probably Intel's" "${intels[@]}" rvctl doctor
	expect 3 "probably Intel's" "${intels[@]}" rvctl status

	chmod 600 /dev/rv
	finds PROBLEM module 'Permission denied' as 65001 rvctl doctor

	rmmod rv
	finds PROBLEM module 'not loaded' rvctl doctor
	expect 3 'not loaded' rvctl status
	expect 3 'not loaded' rvctl ping n2
	expect 3 '^rv_up 0$' rvctl metrics
	insmod "$RV_MODULE"
	is_healthy
}

# It leaves the guest without a network, so it comes last.
case_doctor_fabric() {
	need_no_crowd
	chmod 600 /dev/infiniband/uverbs*
	finds PROBLEM device 'cannot open /dev/infiniband/uverbs' as 65001 rvctl doctor

	ip -4 address flush dev eth0
	eventually bash -c '! grep -qs ffff: /sys/class/infiniband/rxe0/ports/1/gids/[0-3]'
	finds PROBLEM gid 'rxe0/1 has no usable GID' rvctl doctor

	ip link set eth0 down
	eventually grep -q DOWN /sys/class/infiniband/rxe0/ports/1/state
	finds PROBLEM port 'rxe0/1 is down' rvctl doctor

	rdma link delete rxe0
	finds PROBLEM device 'no RDMA device' rvctl doctor
	expect 0 '^no RDMA device$' rvctl status
}
