# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# ping and bw, from the first guest to a server in the second.

RELAY_PORT=7000

need_server() {
	need_no_crowd
	[[ ! -e $WORK/server.log ]] || return 0
	on n2 rvctl serve --timeout 180 &>"$WORK/server.log" &
	eventually grep -q '^listening' "$WORK/server.log"
}

# What the second guest's device has taken in, in packets.
packets_received() {
	on n2 cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts
}

case_ping() {
	need_server
	expect 0 '^20 round trips: min .*; all data was correct$' rvctl ping -w 180 -c 20 n2
	printed '^192.0.2.1 to 192.0.2.2 on rxe0/1, GID index 1,'
	expect 0 '"schema": 1' rvctl ping -w 180 -c 3 -s 5000 --from 192.0.2.101 --json 192.0.2.102
	json_is_documented ping
	json_holds '[.address, .peer, .gid_index, .round_trips] == ["192.0.2.101", "192.0.2.102", 2, 3] and
		0 < .min_microseconds and .min_microseconds <= .median_microseconds and
		.median_microseconds <= .max_microseconds'
}

case_bw() {
	local before
	need_server
	before=$(packets_received)
	expect 0 '"schema": 1' rvctl bw -w 180 -t 1 -s 32K -d 4 --json 192.0.2.2
	json_is_documented bw
	json_holds ".writes > 0 and .bytes == .writes * 32768 and .seconds >= 1 and
		.bytes / .mtu <= $(($(packets_received) - before))"
	eventually grep -qx "192.0.2.1: answered $(jq .writes "$OUTPUT") writes" "$WORK/server.log"
}

# relay SED-SCRIPT: passes one caller's messages on to the server, changed.
relay() {
	echo "sed -u '$1' | socat - TCP:n2:18520" >"$WORK/relay"
	socat "TCP-LISTEN:$RELAY_PORT,bind=192.0.2.1,reuseaddr" "EXEC:bash $WORK/relay" &>/dev/null &
	eventually grep -q ":$(printf %04X $RELAY_PORT) 00000000:0000 0A" /proc/net/tcp
}

# The server is made to expect other data, and then to answer a ping with other data.
case_wrong_data() {
	need_server
	relay 's/"seed":[0-9]*/"seed":1/'
	expect 1 'arrived with the wrong data' rvctl bw -w 180 -s 4K -d 1 -p $RELAY_PORT n1
	relay 's/"echo":true/"echo":false/'
	expect 1 'ping 1 came back with the wrong data' rvctl ping -w 180 -p $RELAY_PORT n1
}

case_refusals() {
	need_server
	expect 1 'nothing listens on 192.0.2.2:9; run .rvctl serve' rvctl ping -p 9 n2
	expect 1 'no RDMA device has the address 192.0.2.77' rvctl ping --from 192.0.2.77 n2
	expect 1 'the device takes less than 2.0M' rvctl bw -s 2M n2
	expect 1 'must be one user, not (65001 and 0|0 and 65001)' as 65001 rvctl ping -w 180 n2
	expect 0 'not rvctl' socat -t 180 - TCP:n2:18520 <<<'GET / HTTP/1.0'
	relay 's/"depth":1/"depth":0/'
	expect 1 'the other node says: .* out of range' rvctl ping -w 180 -p $RELAY_PORT n1
	# None of that has stopped the server.
	expect 0 'all data was correct' rvctl bw -w 180 -t 0.1 -s 1 n2
}
