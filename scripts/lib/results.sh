# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs suites. A suite is a function that calls `check`, `cargo_tests` or `ktap`
# once or more. tests/tally judges what those print.

failed_runs=0

# Takes a copy of rv-tally, so that a rebuild leaves this run alone.
start_tally() {
	TALLY=$(mktemp -d)
	trap 'rm -rf "$TALLY"' EXIT
	workspace_cargo build --quiet --package rv-tally "${GUEST_PROFILE[@]}" ||
		{ printf 'FAILED building rv-tally\n0 passed, 1 failed\n' && exit 1; }
	cp "$TOOLS/rv-tally" "$TALLY"
	touch "$TALLY/results"
}

# record FORMAT LABEL COMMAND...: shows the output, and adds it to the suite's log.
record() {
	local status
	set +e
	(
		set -e
		"${@:3}"
	) 2>&1 </dev/null | tee "$TALLY/output" | tee --append "$log"
	status=${PIPESTATUS[0]}
	set -e
	runs_of_suite=$((runs_of_suite + 1))
	"$TALLY/rv-tally" "$1" "$2" "$status" <"$TALLY/output" >>"$TALLY/results" ||
		failed_runs=$((failed_runs + 1))
}

# check COMMAND...: one test, which passes if COMMAND does.
check() {
	record check "$suite: $*" "$@"
}

# cargo_tests COMMAND...: for Rust's test harness.
cargo_tests() {
	record cargo "$suite" "$@"
}

# ktap COMMAND...
ktap() {
	record ktap "$suite" "$@"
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
	local suite=${3:-$2} log=$OUT/$1-$2.log start=$SECONDS before=$failed_runs verdict=passed
	local cpu used runs_of_suite=0
	read_cpu_time
	used=$cpu
	echo "=== $suite"
	: >"$log"
	"$1_${2//-/_}"
	((runs_of_suite)) || ktap true
	((failed_runs == before)) || verdict=FAILED
	read_cpu_time
	echo "=== $suite $verdict in $((SECONDS - start)) s, and $((cpu - used)) s of CPU"
}

# The debug kernel is most of a cold run, so it takes the CPU that other suites leave.
start_debug_kernel() {
	[[ ${selected[*]} == *debug* ]] || return 0
	nice -n 19 "$CHECKOUT/scripts/build" --kernel debug kernel >/dev/null &
}

print_summary() {
	"$TALLY/rv-tally" summary <"$TALLY/results" && ((failed_runs == 0))
}
