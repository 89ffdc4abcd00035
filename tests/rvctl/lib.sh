# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What the tests of rvctl share.

. "${BASH_SOURCE[0]%/*}/../ktap.sh"

WORK=$(mktemp -d)
chmod 777 "$WORK"
# What the last command under `expect` printed.
OUTPUT=$WORK/output

# as UID COMMAND...
as() {
	setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"
}

# expect STATUS PATTERN COMMAND...: checks how COMMAND exits, and that it prints PATTERN.
expect() {
	local status=0
	"${@:3}" &>"$OUTPUT" || status=$?
	((status == $1)) || fail "${*:3}: status $status, not $1: $(head -n 40 "$OUTPUT")"
	printed "$2"
}

printed() {
	grep -qE -- "$1" "$OUTPUT" || fail "no '$1' in: $(head -n 40 "$OUTPUT")"
}

# json_holds [JQ-OPTION...] CONDITION
json_holds() {
	jq -e "$@" "$OUTPUT" >/dev/null || fail "not true: ${*: -1}; in: $(head -n 80 "$OUTPUT")"
}

# json_is_documented HEADING: that section names exactly the members of the output.
json_is_documented() {
	diff <(jq -r '[paths | last | strings] - ["schema"] | unique[]' "$OUTPUT") \
		<(awk -F '|' -v heading="## $1" '/^## / { on = $0 == heading } on { print $2 }' \
			docs/rvctl-json.md | grep -oP '\x60\K\w+' | sort -u) ||
		fail "the output (<) and docs/rvctl-json.md (>) differ"
}

# eventually COMMAND...
eventually() {
	local end=$((SECONDS + 180))
	until "$@" &>/dev/null; do
		((SECONDS < end)) || { "$@" || fail "gave up waiting for: $*"; }
		sleep 0.2
	done
}
