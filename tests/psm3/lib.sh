# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Runs PSM3 programs in two guests and reads their counters.
#
# PSM3 falls back to plain datagrams without a word, so a run proves nothing
# until the counters that it writes at exit show that rv did the work.

. "${BASH_SOURCE[0]%/*}/../ktap.sh"

LANES=4
OUTAGE_SECONDS=12
PSM3_SETTINGS=(
	FI_PROVIDER=psm3 PSM3_HAL=verbs 'PSM3_NIC=rxe*' PSM3_NIC_SPEED=any PSM3_IDENTIFY=1
	PSM3_PRINT_STATS=-1 PSM3_PRINT_STATSMASK=0x1fffff "PSM3_RV_QP_PER_CONN=$LANES"
)
export JOB_KEY=0f0e0d0c-0b0a-0908-0706-050403020100
# PSM3 polls, which must not take the CPU from soft-RoCE's threads.
POLLER=(chrt --idle 0)
# Above this size PSM3 uses rendezvous, which is when it uses RDMA. PSM3_RDMA=0 never does.
export RENDEZVOUS_SIZE=64000
# Far above what a run needs, even on a busy host.
RUN_LIMIT=${RUN_LIMIT:-600}

on_both() {
	on n1 "$@"
	on n2 "$@"
}

# Frames are jumbo, since emulated CPUs pay by the packet. The qdiscs that faults use come now
# and stay: adding or removing one refuses packets, and rxe then loses its QP 1 for good.
prepare_network() {
	on_both 'ip link set eth0 mtu 9000 &&
		tc qdisc replace dev eth0 root netem && tc qdisc replace dev eth0 ingress'
}

# Adds rxe1 until the case ends. rxe refuses a VLAN, so it is on a macvlan, with a subnet of its own.
add_second_rail() {
	local node
	trap 'on_both "rdma link del rxe1; ip link del rail1"' EXIT
	for node in 1 2; do
		# Or eth0 would answer ARP for the new address too.
		on "n$node" "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore &&
			ip link add rail1 link eth0 up type macvlan &&
			ip address add 198.51.100.$node/24 dev rail1 &&
			rdma link add rxe1 type rxe netdev rail1"
	done
}

# strike silence|link-down VICTIM RECEIVER PACKETS: cuts VICTIM off in the middle of a write to
# RECEIVER, once that has had so many packets of writes.
strike() {
	on "$3" tests/psm3/hold-writes "$4" "$OUTAGE_SECONDS"
	on "$2" tests/psm3/outage "$1" "$OUTAGE_SECONDS"
}

# Makes a directory of the same name in both guests, and prints the name.
new_job() {
	local job=/tmp/job-$SRANDOM
	on_both mkdir -m 777 "$job"
	echo "$job"
}

# PSM3's settings for a mode: rdma1, rdma2, rdma3, rdma0+sdma or rdma1+sdma.
mode_settings() {
	[[ $1 =~ ^rdma([0-3])(\+sdma)?$ ]] || fail "no mode '$1'"
	echo "PSM3_RDMA=${BASH_REMATCH[1]}${BASH_REMATCH[2]:+ PSM3_SDMA=1}"
}

# pingpong JOB SIZE ROUNDS [SETTING...]: libfabric's ping-pong, checking every
# byte unless CHECK is empty. n1 sends first. PORT and AS (a command prefix) set jobs apart.
pingpong() {
	local job=$1 size=$2 rounds=$3 port=${PORT:-7471} ends=() first status=0 command
	shift 3
	command="cd $job && echo \$\$ >pid && exec timeout $RUN_LIMIT ${POLLER[*]} ${AS:-}"
	command+=" env ${PSM3_SETTINGS[*]} PSM3_DEVICES=self,nic $*"
	command+=" fi_pingpong -p psm3 -e rdm -m tagged ${CHECK--c} -S $size -I $rounds"
	on n2 "$command -B $port" >"$job/n2.log" &
	ends+=($!)
	on n2 "until [[ \$(</proc/net/tcp) == *':$(printf %04X "$port") 00000000:0000 0A'* ]]; do
		((SECONDS < $RUN_LIMIT)) && sleep 0.3 || exit; done" || fail "no server: $(<"$job/n2.log")"
	on n1 "$command -P $port n2" >"$job/n1.log" &
	ends+=($!)
	wait -n -p first "${ends[@]}" && wait "${ends[first == ends[0]]}" || status=$?
	if ((status)); then
		# The end that is left would poll until its time is up.
		on_both "kill \$(<$job/pid) 2>/dev/null; true"
		fail "fi_pingpong ended with status $status: $(last_words "$job"/n?.log)"
	fi
	collect_counters "$job"
}

last_words() {
	grep -av PSM3_IDENTIFY "$@" | tail -n 40
}

# A QP that rv keeps for registering memory is connected to itself, and receives nothing.
connected_qps() {
	rdma resource show qp | awk '/type RC .*state RTS/ && !/ rq-psn 0 /'
}

# Gathers the counters of a job's processes as lines of "HOST DEVICE NAME VALUE".
collect_counters() {
	local host
	for host in n1 n2; do
		on "$host" "awk -v host=$host -f tests/psm3/counters.awk $1/psm3-perf-stat-*" ||
			fail "PSM3 left no counters on $host"
	done >"$1/counters"
}

# counter JOB HOST[/DEVICE] NAME: the sum over the processes there.
counter() {
	awk -v place="$2" -v name="$3" '
		($1 == place || $1 "/" $2 == place) && $3 == name { sum += $4 }
		END { printf "%.0f\n", sum }' "$1/counters"
}

# expect JOB HOST[/DEVICE] NAME OPERATOR VALUE
expect() {
	local value
	value=$(counter "$1" "$2" "$3")
	test "$value" "$4" "$5" || fail "$2: $3 is $value, which is not $4 $5"
}

# expect_both JOB NAME OPERATOR VALUE
expect_both() {
	expect "$1" n1 "${@:2}"
	expect "$1" n2 "${@:2}"
}

# show_counters JOB NAME...
show_counters() {
	local job=$1 name
	shift
	printf '%-28s %12s %12s\n' counter n1 n2
	for name; do
		printf '%-28s %12s %12s\n' "$name" "$(counter "$job" n1 "$name")" "$(counter "$job" n2 "$name")"
	done
}

# The bytes that RDMA must carry each way in a ping-pong of $2 rounds of size $1.
# PSM3 may copy the first message, if it is quicker than the connection.
rdma_share() {
	echo $(($1 * ($2 - 1)))
}

# expect_rv_writes JOB BYTES: rv wrote at least that much each way, from its own MRs.
expect_rv_writes() {
	expect_both "$1" rv_miss -gt 0
	expect_both "$1" event.send_write_bytes -ge "$2"
	expect_both "$1" event.recv_write_bytes -ge "$2"
}
