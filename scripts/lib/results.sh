# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs suites and counts their results. A suite is a function that calls
# `check`, `cargo_tests` or `ktap` once or more.

passed=0
failures=()

# logged COMMAND...: shows the output and keeps it in $log. Sets `status`.
logged() {
	set +e
	(
		set -e
		"$@"
	) 2>&1 </dev/null | tee "$log"
	status=${PIPESTATUS[0]}
	set -e
}

# check COMMAND...: one test, which passes if COMMAND does.
check() {
	logged "$@"
	if ((status)); then failures+=("$suite: $*"); else passed=$((passed + 1)); fi
}

# tally PASS FAIL: counts the lines of the log that match each pattern. A run
# that fails without naming a test, or that names none at all, is one failure.
tally() {
	local good line before=${#failures[@]}
	good=$(grep -aE "$1" "$log" | grep -acvE "$2") || true
	passed=$((passed + good))
	while IFS= read -r line; do
		failures+=("$suite: $line")
	done < <(grep -aE "$2" "$log")
	if ((${#failures[@]} == before)); then
		if ((status)); then
			failures+=("$suite: exit status $status")
		elif ((good == 0)); then
			failures+=("$suite: ran no test")
		fi
	fi
}

# cargo_tests COMMAND...: for Rust's test harness. An ignored test has failed.
cargo_tests() {
	logged "$@"
	tally '^test .* \.\.\. ok$' '^test .* \.\.\. (FAILED|ignored)'
}

# ktap COMMAND...: for KTAP. A skipped test has failed, and so has a missing one.
ktap() {
	local planned reported
	logged "$@"
	tally '^ok ' '^not ok |^ok .*# *(SKIP|skip)'
	planned=$(awk -F '[.][.]' '/^1\.\.[0-9]+/ { sum += $2 } END { print sum + 0 }' "$log")
	reported=$(grep -acE '^(not )?ok ' "$log") || true
	((planned == reported)) || failures+=("$suite: $reported results of $planned planned")
}

# select_suites PREFIX KNOWN-ARRAY NAME...: sets `selected`, to all if none is named.
select_suites() {
	local prefix=$1 name
	local -n known=$2
	shift 2
	for name; do
		declare -F "${prefix}_${name//-/_}" >/dev/null || die "no suite '$name'; there are: ${known[*]}"
	done
	selected=("$@")
	(($#)) || selected=("${known[@]}")
}

# run_suite PREFIX NAME [LABEL]
run_suite() {
	local suite=${3:-$2} log=$OUT/$1-$2.log start=$SECONDS before=${#failures[@]} status verdict=passed
	local cpu used
	read_cpu_time
	used=$cpu
	echo "=== $suite"
	"$1_${2//-/_}"
	((${#failures[@]} == before)) || verdict=FAILED
	read_cpu_time
	echo "=== $suite $verdict in $((SECONDS - start)) s, and $((cpu - used)) s of CPU"
}

# The debug kernel is most of a cold run, so it takes the CPU that other suites leave.
start_debug_kernel() {
	[[ ${selected[*]} == *debug* ]] || return 0
	nice -n 19 "$CHECKOUT/scripts/build" --kernel debug kernel >/dev/null &
}

print_summary() {
	((${#failures[@]} == 0)) || printf 'FAILED %s\n' "${failures[@]}"
	echo "$passed passed, ${#failures[@]} failed"
	((${#failures[@]} == 0))
}
