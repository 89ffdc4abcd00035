# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Starts guests, keeps them in step and judges their logs. Uses the options of
# scripts/vm. The other end of the conversation is scripts/guest/supervisor.

KERNEL_TROUBLE='WARNING:|BUG:|\bOops\b|kernel BUG|Kernel panic|panicked at|Call Trace:|cut here'
KERNEL_TROUBLE+='|KASAN:|UBSAN:|INFO: (task|rcu|trying)|new suspected memory leaks'

# Seconds between a guest's signs of life, and without one until it counts as hung.
HEARTBEAT=10
SILENCE_LIMIT=600

# Passes on a growing file, in whole lines, until process $2 ends.
relay_lines() {
	tail --bytes=+1 --follow --sleep-interval=0.1 --pid="$2" "$1" |
		grep --text --line-buffered '' || true
}

start_guest() {
	local node=$1 dir=$RUN/n$1 guest
	mkdir "$dir"
	touch "$dir"/{console,stdout,stderr}
	mkfifo "$dir/control.in"
	ln -s ../reports "$dir/control.out"
	{
		run_qemu "$node" || true
		echo "$node exited" >&"$reports"
	} <&0 &
	guest=$!
	relay_lines "$dir/stdout" "$guest" &
	relay_lines "$dir/stderr" "$guest" >&2 &
}

tell_guests() {
	local node
	for ((node = 1; node <= NODES; node++)); do
		echo "$1" 1<>"$RUN/n$node/control.in"
	done
}

# Wakes await_guests now and then. A timeout on its `read` could split a line.
start_ticker() {
	while sleep 5; do echo tick; done 2>/dev/null 1>&"$reports" &
	ticker=$!
}

# Waits until each guest has reported $1. Sets `problem` if one never will.
await_guests() {
	local waiting=$NODES node report detail
	while ((waiting)); do
		read -r -u "$reports" node report detail
		if [[ $node != tick ]]; then
			heard[node]=$SECONDS
			[[ $report != "$1" ]] || waiting=$((waiting - 1))
			[[ $report != ready ]] || boot_lines[node]=$(($(wc -l <"$RUN/n$node/console") + 1))
			[[ $report != exited ]] || problem="n$node stopped unexpectedly"
			if [[ $report == 'done' && $detail != 0 ]]; then
				failures+=("the command failed on n$node with status $detail")
				status=$detail
			fi
		fi
		for node in "${!heard[@]}"; do
			((!HEARTBEAT || SECONDS - heard[node] < SILENCE_LIMIT)) ||
				problem="n$node hangs: it has been silent for $SILENCE_LIMIT s"
		done
		((!TIME_LIMIT || SECONDS < TIME_LIMIT)) ||
			problem="the guests are still busy after $TIME_LIMIT s (RV_VM_TIMEOUT)"
		[[ -z $problem ]] || return 1
	done
}

stop_guests() {
	local file
	[[ -z ${ticker:-} ]] || kill "$ticker"
	ticker=''
	for file in "$RUN"/n*/pid; do
		[[ ! -s $file ]] || kill "$(<"$file")" 2>/dev/null || true
	done
	wait
}

show_logs() {
	local node dir
	for ((node = 1; node <= NODES; node++)); do
		dir=$RUN/n$node
		if grep -qaE "$KERNEL_TROUBLE" "$dir/console"; then
			failures+=("the kernel of n$node reported trouble")
			# The first report is the cause, and the rest are often its effects.
			grep -aE -m 1 -B 20 -A 300 "$KERNEL_TROUBLE" "$dir/console" | tr -d '\r' | sed "s/^/n$node console: /"
		elif ((${#failures[@]})); then
			tail -n "+${boot_lines[node]:-1}" "$dir/console" | tail -n 40 | tr -d '\r' | sed "s/^/n$node console: /"
		fi
		[[ -z $problem ]] || sed "/terminating on signal/d; s/^/n$node qemu: /" "$dir/qemu.log"
		cp "$dir/console" "$OUT/console-n$node.log"
	done >&2
}

# Returns the status for scripts/vm.
run_guests() {
	local node reports heard=() boot_lines=() failures=() problem='' status=0 failure
	mkfifo "$RUN/reports"
	exec {reports}<>"$RUN/reports"
	SECONDS=0
	start_ticker
	for ((node = 1; node <= NODES; node++)); do
		heard[node]=0
		start_guest "$node"
	done
	await_guests ready && tell_guests start &&
		await_guests 'done' && tell_guests stop &&
		await_guests end || failures+=("$problem")
	stop_guests
	show_logs
	[[ -z ${RV_COVERAGE:-} || $problem ]] || save_coverage
	for failure in "${failures[@]}"; do
		say "$failure"
	done
	((${#failures[@]} == 0)) || return $((status ? status : 1))
}
