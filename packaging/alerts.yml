# SPDX-License-Identifier: GPL-2.0
# Prometheus rules for `rvctl metrics`, run as root on every node. `instance` must name the node.
#
# A node that is cut off loses all of its peers, and each of them loses that node. So the rules
# count who is lost, not who loses. The causes no_job, settings and program are users' doing,
# and no rule looks at them.

groups:
  - name: rv
    rules:
      # The node that has each address. One that no longer answers keeps its addresses for a day,
      # unless another has them now.
      - record: peer_node:rv_address:info
        expr: |
          group by (peer, node) (
            topk by (peer) (1,
              label_replace(
                label_replace(
                  rv_port_address_info * 2 or last_over_time(rv_port_address_info[1d]),
                  "peer", "$1", "address", "(.*)"),
                "node", "$1", "instance", "(.*)")))

      # What each node has against each address. These go by the timestamps, since increase()
      # would miss a counter that first appears above 0.
      - record: instance_peer:rv_complaint:info
        labels: {kind: lost}
        expr: |
          group by (instance, peer) (
            time() - rv_peer_last_failure_timestamp_seconds{cause=~"unreachable|peer"} < 15 * 60)

      - record: instance_peer:rv_complaint:info
        labels: {kind: interrupted}
        expr: |
          group by (instance, peer) (
            time() - rv_peer_last_recovery_timestamp_seconds{cause=~"unreachable|peer"} < 15 * 60)

      - record: instance_job_peer:rv_peer_write_seconds:mean5m
        expr: |
          sum by (instance, rv_job, peer) (rate(rv_peer_write_seconds_sum[5m]))
          / (sum by (instance, rv_job, peer) (rate(rv_peer_write_seconds_count[5m])) > 0)

      # Jobs differ in the size of their writes, so a peer is compared with the same job's others.
      - record: instance_peer:rv_complaint:info
        labels: {kind: slow}
        expr: |
          group by (instance, peer) (
            (instance_job_peer:rv_peer_write_seconds:mean5m > 0.001)
            > on (instance, rv_job) group_left ()
            5 * quantile by (instance, rv_job) (0.5, instance_job_peer:rv_peer_write_seconds:mean5m))

      - record: instance:rv_local_faults:increase15m
        expr: |
          sum by (instance) (increase(rv_fault_failures_total{cause="local"}[15m]))
          + sum by (instance) (increase(rv_fault_recoveries_total{cause="local"}[15m]))

      # The same against each node. An address that no node has reported stands for its node.
      - record: instance_node:rv_complaint:info
        expr: |
          group by (instance, node, kind) (
            instance_peer:rv_complaint:info * on (peer) group_left (node) peer_node:rv_address:info
            or label_replace(
              instance_peer:rv_complaint:info unless on (peer) peer_node:rv_address:info,
              "node", "$1", "peer", "(.*)"))

      - record: node:rv_complaints:count
        expr: count by (node, kind) (instance_node:rv_complaint:info)

      # The peers that blame each node. A complaint does not count if its maker has a fault of its
      # own, or draws as many complaints. Otherwise two nodes that are cut off would blame all others.
      - record: instance:rv_blaming_peers:count
        expr: |
          sum by (instance, kind) (label_replace(
            count by (node, kind) (
              instance_node:rv_complaint:info
              unless on (instance) instance:rv_local_faults:increase15m > 0
              unless on (instance, node, kind) (
                instance_node:rv_complaint:info * on (node, kind) group_left () node:rv_complaints:count
                <= on (instance, kind) group_left ()
                label_replace(node:rv_complaints:count, "instance", "$1", "node", "(.*)"))),
            "instance", "$1", "node", "(.*)"))

      # `for` gives the nodes time to report, which they do not all do at once.
      - alert: RvNodeLost
        expr: sum by (instance) (instance:rv_blaming_peers:count{kind="lost"}) >= 2
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} peers have lost {{ $labels.instance }} for good"
          description: Jobs have failed or hang. Drain the node, check its link, and run `rvctl doctor` there.

      - alert: RvNodeInterrupted
        expr: sum by (instance) (instance:rv_blaming_peers:count{kind="interrupted"}) >= 2
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} peers have had to reconnect to {{ $labels.instance }}"
          description: It stopped answering for a while, and jobs went on. Check its cable and switch port.

      - alert: RvNodeSlow
        expr: sum by (instance) (instance:rv_blaming_peers:count{kind="slow"}) >= 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} peers find writes to {{ $labels.instance }} slow"
          description: They take five times as long as a job's other writes. Its link may be losing packets.

      - alert: RvLocalFault
        expr: instance:rv_local_faults:increase15m > 0
        labels: {severity: warning}
        annotations:
          summary: The port, device or driver of {{ $labels.instance }} has broken lanes
          description: Read `dmesg` and run `rvctl doctor` there.

      - alert: RvDown
        expr: max by (instance) (rv_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: rv does not answer on {{ $labels.instance }}
          description: Jobs there run without it. `rvctl doctor` says why.
