# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The suites that run on the stand-in for NICs. tests/suites.sh lists them, and reads this file.

# selftests_on PROFILE ARGUMENT...
selftests_on() {
	ktap scripts/vm --nic "$1" -- rv-selftests --seed "${SEED:-$SRANDOM}" "${@:2}"
}

# The stand-in group adds devices of each profile by itself.
test_stand_in_debug() {
	selftests_on irdma --group basic,disruptive,stand-in --times irdma. mlx5. nic. infiniband. hfi1 \
		dead_keys. gpu_mrs.data gpu_mrs.user_mr gpu_exporter.mrs gpu_exporter.revocation_kills
}

# Those of SLOW_ON_DEBUG in which a device goes under traffic, and that need no Ethernet.
TEARDOWN=(teardown.device_deleted_under_traffic teardown.device_fails_under_traffic)

soak_profiles_debug() {
	local profile selection
	for profile in irdma mlx5 awkward infiniband; do
		selection=("${SLOW_ON_DEBUG[@]/#/--exclude=}")
		# Its keys come round again, which mlx5.reused_user_key checks.
		[[ $profile != mlx5 ]] || selection+=(--exclude user_dead_keys.after_the_mr_is_reused)
		# It needs more MRs than the device has.
		[[ $profile != awkward ]] || selection+=(--exclude cache.spare_mrs_follow)
		# They add a device on Ethernet, and this profile gives it InfiniBand.
		[[ $profile != infiniband ]] || selection+=(--exclude queued_writes.)
		selftests_on "$profile" --group basic,disruptive "${selection[@]}"
		selftests_on "$profile" --group disruptive "${TEARDOWN[@]}"
		check scripts/vm --nic "$profile" -- rvctl doctor --strict
	done
	selftests_on hfi1 user_dead_keys. user_invalidation.
	selftests_on awkward --group stand-in awkward.
}

soak_profile_campaigns_debug() {
	local profile
	for profile in irdma mlx5 awkward infiniband; do
		selftests_on "$profile" --soak 60 fuzz. lane_failures.
	done
	selftests_on irdma --group stand-in --soak 30
}

soak_profile_psm3_debug() {
	local profile
	for profile in irdma mlx5; do
		ktap scripts/vm --nodes 2 --cpus 1 --nic "$profile" -- \
			tests/psm3/run transfer:{default:300001,rdma3:300001,rdma1:5000003}
	done
}

soak_breakages_debug() {
	ktap tests/stand-in/break-rv
}
