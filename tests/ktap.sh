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

# run_cases NAME...: each is a call of function case_NAME.
run_cases() {
	local number=0 failed=0 name status start
	echo "KTAP version 1"
	echo "1..$#"
	for name; do
		start=$SECONDS
		# Testing the pipeline would turn errexit off inside the case.
		set +e
		(
			set -e
			"case_${name//-/_}"
		) 2>&1 | sed -u 's/^/# /'
		status=${PIPESTATUS[0]}
		set -e
		((status == 0)) || { failed=1 && printf 'not '; }
		echo "ok $((++number)) $name # $((SECONDS - start)) s"
	done
	return "$failed"
}
