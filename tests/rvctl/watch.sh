# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# status, metrics and top, on a job of 128 ranks.

OWNER=65001
# A terminal, JSON and Prometheus each have a use for some of these bytes.
COMMAND_NAME=$'a\e[2J\n"\\\xff\xc2\x9b'
COMMAND_SHOWN='a\x1b[2J\x0a"\\\xff\xc2\x9b'
DEVICE_NAME=$'r\e[7m\x22e'
DEVICE_SHOWN='r\x1b[7m"e'

need_crowd() {
	[[ ! -e $WORK/crowd ]] || return 0
	ln -sf "$(command -v rv-crowd)" "$WORK/$COMMAND_NAME"
	(exec setpriv --reuid $OWNER "$WORK/$COMMAND_NAME" 128 192.0.2.1 192.0.2.101) &>"$WORK/crowd.log" &
	echo $! >"$WORK/crowd"
	eventually test -s "$WORK/crowd.log"
	expect 0 '^ready$' cat "$WORK/crowd.log"
}

need_no_crowd() {
	[[ -e $WORK/crowd ]] || return 0
	kill "$(<"$WORK/crowd")"
	rm "$WORK/crowd"
	eventually grep -qx 0 /sys/module/rv/refcnt
}

# Until the case ends.
rename_device() {
	rdma dev set rxe0 name "$DEVICE_NAME"
	trap 'rdma dev set "$DEVICE_NAME" name rxe0' EXIT
}

# shows_as_text NAME...: the output has each, and no byte that a terminal would act on.
shows_as_text() {
	local name
	for name; do
		grep -qF -- "$name" "$OUTPUT" || fail "no '$name' in: $(head -n 40 "$OUTPUT")"
	done
	! LC_ALL=C grep -qa '[^ -~]' "$OUTPUT" || fail "raw bytes in: $(cat -v "$OUTPUT")"
}

case_idle() {
	need_no_crowd
	expect 0 '^device rxe0: 0 jobs$' rvctl status
}

# shellcheck disable=SC2016 # The variables are jq's.
case_status() {
	need_crowd
	rename_device
	expect 0 "of $OWNER on port 1, 192.0.2.1: 128 ranks, 1 peer$" rvctl status
	printed '192.0.2.101 +0 +connected +credits .* 1 +[0-9]+[sm] ago: .'
	shows_as_text "$COMMAND_SHOWN" "device $DEVICE_SHOWN:"

	expect 0 '"schema": 1' rvctl status --json
	json_is_documented status
	json_holds --arg device "$DEVICE_SHOWN" --arg command "$COMMAND_SHOWN" --argjson pid "$(<"$WORK/crowd")" '
		.recoveries >= 2 and .devices[0].name == $device and (.devices[0].jobs[1] |
			[.ranks[].index] == [range(128)] and .ranks[0].pid == $pid and
			([.ranks[].pid] | unique | length) == 128 and
			all(.ranks[]; .command == $command) and all(.ranks[1:][]; .cache.bytes > 0) and
			[.peers[0].lanes[] | [.health, .recoveries]] == [["up", 1], ["up", 0], ["up", 0], ["up", 0]])'
}

case_visibility() {
	need_crowd
	expect 0 'showing all jobs' rvctl status
	printed '^device rxe0: 2 jobs$'
	expect 0 'showing your jobs' as $OWNER rvctl status
	printed '^device rxe0: 2 jobs$'
	expect 0 '^device rxe0: 0 jobs$' as 65002 rvctl status
}

case_metrics() {
	need_crowd
	rename_device
	local device=${DEVICE_SHOWN//\\/\\\\} command=${COMMAND_SHOWN//\\/\\\\}
	mkdir "$WORK/textfile"
	rvctl metrics --output "$WORK/textfile/rv.prom"
	[[ $(ls -A "$WORK/textfile") == rv.prom ]] || fail "other files were left"
	promtool check metrics <"$WORK/textfile/rv.prom"
	expect 0 '^rv_up 1$' cat "$WORK/textfile/rv.prom"
	printed '^rv_job_ranks\{.*address="192.0.2.1"\} 128$'
	printed '^rv_peer_lanes\{.*peer="192.0.2.101".*health="up"\} 4$'
	printed '^rv_peer_failed_writes_total\{.*peer="192.0.2.101".*\} 1$'
	shows_as_text "device=\"${device//\"/\\\"}\"" "command=\"${command//\"/\\\"}\""
	[[ -z $(grep -v '^#' "$OUTPUT" | sed 's/ [0-9]*$//' | sort | uniq -d) ]] || fail "a series is repeated"
	expect 1 'not a regular file' rvctl metrics --output "$WORK/textfile"
}

screen_shows() {
	tmux capture-pane -p >"$OUTPUT"
	(printed "$1")
}

case_top() {
	need_crowd
	# shellcheck disable=SC2016 # For the shell in the terminal.
	tmux -f /dev/null new-session -d -x 80 -y 24 \
		'before=$(stty -g); rvctl top; echo "status $?"; [ $(stty -g) = $before ] && echo restored; exec cat' \
		&>/dev/null
	eventually screen_shows '^ +[0-9]+ +1 +[0-9]+ +[0-9.]+K +0B .* a\\x1b\[2J\\x0a"'
	printed 'Ranks: 1-[0-9]+ of 129'
	printed '192.0.2.101 +#### +[0-9.]+K'
	tmux send-keys s End
	eventually screen_shows 'Ranks: [0-9]+-129 of 129'
	eventually screen_shows '^ +[0-9]+ +127 '
	tmux resize-window -x 132 -y 50
	eventually screen_shows 'FEATURES +WRITES/s'
	tmux send-keys q
	eventually screen_shows '^restored'
	printed '^status 0'
	tmux kill-server
}
