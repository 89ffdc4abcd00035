# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Paths, messages and the cache. Every script of the rig starts from here.

set -euo pipefail
shopt -s inherit_errexit

CHECKOUT=$(realpath "${BASH_SOURCE[0]%/*}/../..")
CACHE=$(realpath -m "${RV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rv}")

say() {
	printf 'rv: %s\n' "$*" >&2
}

die() {
	say "$@"
	exit 1
}

# Prints the comment at the top of the calling script.
usage() {
	sed -En '3,/^$/s/^# ?//p' "$0" >&2
	exit 2
}

# A short hash of standard input.
digest() {
	local sum
	sum=$(sha256sum)
	echo "${sum:0:12}"
}

# The lines of a list that count, so that editing a comment changes no key.
without_comments() {
	sed -E '/^\s*(#|$)/d' "$@"
}

# What this checkout builds. Everything else in the cache is shared.
OUT=$CACHE/checkouts/${CHECKOUT##*/}-$(digest <<<"$CHECKOUT")
mkdir -p "$OUT" "$CACHE"/{cargo,locks,logs}

# locked NAME COMMAND...: runs COMMAND while no other run holds lock NAME.
locked() {
	local name=$1
	shift
	(
		if ! flock -n 9; then
			say "waiting for another run to finish $name"
			flock 9
		fi
		"$@"
	) 9>"$CACHE/locks/$name"
}

# Sets `cpu` to the seconds of CPU that this shell's finished children have used.
read_cpu_time() {
	local stat
	read -ra stat <"/proc/$BASHPID/stat"
	cpu=$(((stat[15] + stat[16]) / 100))
}

# with_progress WHAT LOG COMMAND...: runs a long step with its output in LOG,
# showing a line of it now and then, and its end on failure.
with_progress() {
	local what=$1 log=$2 start=$SECONDS shown=$SECONDS line status cpu used
	shift 2
	read_cpu_time
	used=$cpu
	say "$what (log: $log)"
	# A pipeline that is tested would run with errexit off, so read PIPESTATUS.
	set +e
	(
		set -e
		"$@"
	) 2>&1 </dev/null | tee "$log" | while IFS= read -r line; do
		if ((SECONDS - shown >= 30)); then
			shown=$SECONDS
			say "$what, $((SECONDS - start)) s: ${line:0:70}"
		fi
	done
	status=${PIPESTATUS[0]}
	set -e
	if ((status)); then
		tail -n 40 "$log" >&2
		die "failed: $what"
	fi
	read_cpu_time
	say "$what took $((SECONDS - start)) s, and $((cpu - used)) s of CPU"
}

# cached DIR WHAT RECIPE ARGS...: runs `RECIPE DIR ARGS...` unless DIR is
# complete. DIR's name holds the key. The mark is written last, so what an
# interrupted run leaves is thrown away.
cached() {
	[[ -e $1/.complete ]] || locked "${1##*/}" fill_cache_entry "$@"
}

fill_cache_entry() {
	local dir=$1 what=$2 recipe=$3
	shift 3
	[[ ! -e $dir/.complete ]] || return 0
	rm -rf --one-file-system "$dir"
	mkdir -p "$dir"
	with_progress "$what" "$CACHE/logs/${dir##*/}.log" "$recipe" "$dir" "$@"
	touch "$dir/.complete"
}
