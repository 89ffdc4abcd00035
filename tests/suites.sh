# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What `make test` and `make soak` run. To add a suite, write its function and
# put its name in the list. scripts/lib/results.sh has `check`, `cargo_tests` and `ktap`.

# Suites on the debug kernel come last, since it is built while the others run.
GUEST_SUITES=(
	selftests numa two-node rvctl psm3 mpi
	selftests-debug stand-in-debug
)
# shellcheck disable=SC2034 # scripts/test reads it.
TEST_SUITES=(rustfmt shellcheck alerts clippy oldest-kernel no-user-mr host crate make "${GUEST_SUITES[@]}" kunit)
# shellcheck disable=SC2034 # scripts/soak reads it.
SOAK_SUITES=(
	models campaigns slow-debug two-node-debug campaigns-debug fuzz-debug
	psm3-modes psm3-jobs psm3-faults psm3-gpu no-kernel-mode-debug mpi rvctl
	profiles-debug profile-campaigns-debug profile-psm3-debug breakages-debug
	older-kernel interim-kernels newest-rustc packages rpm in-tree long-term-kernel clone vm
)

. "${BASH_SOURCE[0]%/*}/stand-in/suites.sh"

test_rustfmt() {
	check scripts/lint rustfmt
}

test_shellcheck() {
	check scripts/lint shellcheck
}

test_alerts() {
	check promtool test rules tests/alerts.yml
}

test_clippy() {
	check scripts/build --clippy tools
	check scripts/build --clippy module
}

# lint_for_series SERIES
lint_for_series() {
	check env "RV_KERNEL_SERIES=$1" scripts/build --kernel headers --clippy module
}

test_oldest_kernel() {
	lint_for_series 6.18
}

test_no_user_mr() {
	check tests/install/no-user-mr
}

test_host() {
	cargo_tests test_tools --workspace --no-fail-fast
}

# selftests KERNEL ARGUMENT...
selftests() {
	ktap scripts/vm --kernel "$1" -- rv-selftests "${@:2}"
}

# The same in two guests. Both report each test, so the second's lines become comments.
two_node_selftests() {
	# shellcheck disable=SC2016 # The guests expand it.
	ktap scripts/vm --nodes 2 --kernel "$1" -- bash -o pipefail -c \
		'if ((RV_NODE == 1)); then "$@"; else "$@" | sed -u "s/^/# n2: /"; fi' \
		bash rv-selftests --group two-node "${@:2}"
}

# real_clients psm3|mpi CASE...: ranks poll, so more CPUs than the host has only slow them.
real_clients() {
	ktap scripts/vm --nodes 2 --cpus $(($(nproc) < 4 ? 1 : 2)) -- env "SEED=${SEED:-0}" "tests/$1/run" "${@:2}"
}

test_crate() {
	ktap tests/install/crate
}

test_make() {
	ktap tests/install/make
}

test_selftests() {
	selftests stock --group basic,disruptive
}

test_numa() {
	ktap scripts/vm --cpus 4 --numa -- rv-selftests --group numa
}

test_two_node() {
	two_node_selftests stock
}

test_rvctl() {
	ktap scripts/vm --nodes 2 -- tests/rvctl/run
}

test_psm3() {
	real_clients psm3 transfer:{default:1048577,rdma1:16385} speeds:{100:25,25:100} \
		mtus:{9000:1500,1500:9000} qp-timeouts:536870:134217 outage:silence:n1:n2
}

test_mpi() {
	real_clients mpi netpipe:262144
}

# These start many programs or make thousands of writes, which takes minutes on an emulated
# debug kernel. `make soak` runs them there.
SLOW_ON_DEBUG=(
	addresses. allocation_failures.in_{create,a_post} connect.ranks_and_nodes credits.overloaded credits.window
	data.largest extremes.every_field in_flight. late_acks. leaving.close leaving.last limits. link.
	module. negotiation. observing. queued_writes.{q,r,they_o,they_a} slow_readers. strangers. teardown.close teardown.device
	teardown.reloading waiting.removal
)

test_selftests_debug() {
	selftests debug --group basic,disruptive,debug --times "${SLOW_ON_DEBUG[@]/#/--exclude=}"
}

test_kunit() {
	RV_KUNIT=1 ktap scripts/vm --kernel debug -- tests/kunit
}

# The model checks with larger bounds. Only the property tests depend on the seed.
soak_models() {
	RV_SOAK=1 PROPTEST_RNG_SEED=$SEED cargo_tests test_tools -p rv-host-tests -- --show-output
}

soak_campaigns() {
	selftests stock --group basic,disruptive --soak 20 --seed "$SEED"
	two_node_selftests stock --soak 20 --seed "$SEED"
}

soak_slow_debug() {
	selftests debug --group basic,disruptive,debug --seed "$SEED" "${SLOW_ON_DEBUG[@]}"
}

soak_two_node_debug() {
	two_node_selftests debug --seed "$SEED"
}

# A hundred reloads and the limits take too long here, and the fuzzer has a suite of its own.
soak_campaigns_debug() {
	selftests debug --group basic,disruptive,debug --soak 30 --seed "$SEED" \
		--exclude a_hundred_reloads --exclude limits. --exclude fuzz.
}

soak_fuzz_debug() {
	selftests debug fuzz. --soak 1800 --seed "$SEED"
}

soak_psm3_modes() {
	real_clients psm3 transfer:{rdma1,rdma2,rdma3,rdma0+sdma,rdma1+sdma}:{16385,64001,1048576,5000003}
}

soak_no_kernel_mode_debug() {
	ktap scripts/vm --nodes 2 --nic hfi1 -- tests/psm3/run no-kernel-mode
}

soak_psm3_jobs() {
	real_clients psm3 same-key two-users multi-rail cgroup
}

# link-down comes last: it sets eth0 down, after which rxe0 may have no QP 1.
soak_psm3_faults() {
	real_clients psm3 loss:5 loss:5 outage:{silence,link-down}:{n1,n2}:{n1,n2}
}

soak_psm3_gpu() {
	ktap scripts/vm --nodes 2 --cpus 1 --gpu -- env "SEED=$SEED" tests/psm3/run \
		gpu:{pingpong,bw}:{rdma1,rdma3}:{100,2000,300000} gpu:pingpong:rdma1:{8,8000} \
		gpu:reallocated:{rdma1:100,rdma1:2000,rdma1:300000,rdma3:300000} gpu:ignored-id:{100,300000} \
		gpu:{staged:rdma1,sockets,copied,outage} transfer:default:300001
}

soak_mpi() {
	real_clients mpi netpipe hpcc netpipe-outage
}

soak_rvctl() {
	ktap scripts/vm --nodes 2 -- tests/rvctl/run lossy-link
}

soak_older_kernel() {
	local series name
	for series in 6.18 7.0 7.2; do
		for name in selftests numa two_node psm3; do
			RV_KERNEL_SERIES=$series "test_$name"
		done
	done
}

soak_interim_kernels() {
	lint_for_series 6.19
	lint_for_series 7.1
}

soak_newest_rustc() {
	check tests/install/newest-rustc
}

soak_packages() {
	ktap tests/install/packages
	ktap tests/install/image
}

soak_rpm() {
	ktap tests/install/rpm
}

soak_in_tree() {
	check tests/install/in-tree
}

soak_long_term_kernel() {
	ktap tests/install/long-term-kernel
}

soak_clone() {
	ktap tests/install/clone
}

soak_vm() {
	ktap tests/vm
}
