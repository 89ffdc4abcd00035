# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# KTAP for shell tests.

set -euo pipefail
shopt -s inherit_errexit nullglob

fail() {
	echo "$*" >&2
	exit 1
}

# refused PATTERN COMMAND...: COMMAND fails, and says why in a line that matches.
refused() {
	local output
	! output=$("${@:2}" 2>&1) || fail "succeeded: ${*:2}"
	grep -E "$1" <<<"$output" || fail "no line matches '$1': $(tail -n 30 <<<"$output")"
}

# Leaves the other guests idle. They stay up, and `on` reaches them.
drive_from_first_guest() {
	((${RV_NODES:-0} == 2)) || fail "run this under: scripts/vm --nodes 2 --"
	((RV_NODE == 1)) || exit 0
}

# run_cases NAME[:ARGUMENT...]...: each is a call of function case_NAME, with a
# CASE_SEED of its own that follows from SEED.
run_cases() {
	local number=0 failed=0 name words status start
	echo "KTAP version 1"
	echo "1..$#"
	for name; do
		IFS=: read -ra words <<<"$name"
		start=$SECONDS
		export CASE_SEED=$((${SEED:-0} * 1000 + number))
		# Testing the pipeline would turn errexit off inside the case.
		set +e
		(
			set -e
			"case_${words[0]//-/_}" "${words[@]:1}"
		) 2>&1 | sed -u 's/^/# /'
		status=${PIPESTATUS[0]}
		set -e
		((status == 0)) || { failed=1 && printf 'not '; }
		echo "ok $((++number)) $name # $((SECONDS - start)) s"
	done
	return "$failed"
}
