# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Cases in which the network fails under PSM3. Needs lib.sh.

# outage:silence|link-down:SENDER:VICTIM
# The fault strikes VICTIM's interface while SENDER is inside a message. The
# addresses fix which end of a lane listens, so the two senders cover both roles.
case_outage() {
	local kind=$1 sender=$2 victim=$3 size=$((8 << 20)) rounds=2 job receiver=n1 fault nic=rxe0
	job=$(new_job)
	[[ $sender != n1 ]] || receiver=n2
	if [[ $kind == link-down ]]; then
		add_second_rail
		nic=rxe1
	fi
	strike "$kind" "$victim" "$receiver" $((50 + CASE_SEED * 97 % 500)) &
	fault=$!
	pingpong "$job" "$size" "$rounds" PSM3_RDMA=1 PSM3_NIC=$nic
	wait "$fault"
	show_counters "$job" conn.conn_recovery event.send_write_cqe_fail 'rdma_rexmit_(*)'
	expect "$job" "$sender" event.send_write_cqe_fail -gt 0
	expect_both "$job" conn.conn_recovery -gt 0
	expect_rv_writes "$job" $((size * (rounds - 1) / 2))
}

# dropped_by HOST
dropped_by() {
	on "$1" tc -s qdisc show dev eth0 root | sed -En 's/.*\(dropped ([0-9]+),.*/\1/p'
}

# loss:PERCENT
# Retransmission usually hides this from rv, so no recovery is required.
case_loss() {
	local size=$((256 << 10)) rounds=4 job host dropped
	local -A before
	job=$(new_job)
	trap 'on_both tc qdisc change dev eth0 root netem loss 0%' EXIT
	for host in n1 n2; do
		before[$host]=$(dropped_by "$host")
		on "$host" tc qdisc change dev eth0 root netem loss "$1%" seed "$((CASE_SEED * 2 + ${host#n}))"
	done
	pingpong "$job" "$size" "$rounds" PSM3_RDMA=1
	for host in n1 n2; do
		dropped=$(($(dropped_by "$host") - before[$host]))
		echo "$host dropped $dropped packets"
		((dropped > 0)) || fail "nothing was lost"
	done
	show_counters "$job" conn.conn_recovery event.send_write_cqe_fail
	expect_rv_writes "$job" "$(rdma_share "$size" "$rounds")"
}
