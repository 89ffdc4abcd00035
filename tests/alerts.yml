# SPDX-License-Identifier: GPL-2.0
# Tests of packaging/alerts.yml, for `promtool test rules`. Node nI has the address 192.0.2.I.
# Time starts at 0, and `_x5 300x30` is a fault at 300 s whose series appears only then.

rule_files: [../packaging/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a node that is cut off is named for a while, and its peers are not
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvNodeLost", instance="n3"}', value: 1}
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples: []
    alert_rule_test:
      - alertname: RvNodeLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: n3, severity: critical}
            exp_annotations:
              summary: 2 peers have lost n3 for good
              description: Jobs have failed or hang. Drain the node, check its link, and run `rvctl doctor` there.

  - name: two nodes that are cut off do not blame the others
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n4", address="192.0.2.4"}', values: 1x35}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.4", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n4", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.4", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n4", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.4", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n4", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvNodeLost", instance="n3"}', value: 1}
          - {labels: '{alertname="RvNodeLost", instance="n4"}', value: 1}

  - name: nodes whose own ports went down do not blame their one peer
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n3", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_fault_failures_total{instance="n1", cause="local"}', values: 0x35}
      - {series: 'rv_fault_recoveries_total{instance="n1", cause="local"}', values: 0x35}
      - {series: 'rv_fault_failures_total{instance="n2", cause="local"}', values: 0x4 4x30}
      - {series: 'rv_fault_recoveries_total{instance="n2", cause="local"}', values: 0x35}
      - {series: 'rv_fault_failures_total{instance="n3", cause="local"}', values: 0x35}
      - {series: 'rv_fault_recoveries_total{instance="n3", cause="local"}', values: 0x4 4x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvLocalFault", instance="n2"}', value: 1}
          - {labels: '{alertname="RvLocalFault", instance="n3"}', value: 1}
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: two nodes that lose only each other are not named, on however many rails
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.102"}', values: 1x35}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.102", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.2", cause="peer"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: one peer is not enough
    input_series:
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 10m
        exp_samples: []

  - name: a node is one node on both rails, and is named though it is no longer scraped
    input_series:
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1 stale}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.103"}', values: 1 stale}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.103", cause="peer"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvNodeLost", instance="n3"}', value: 1}

  - name: an address that has moved names its new node, and an unknown one itself
    input_series:
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1 stale}
      - {series: 'rv_port_address_info{instance="n4", address="192.0.2.3"}', values: _ 1x34}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.9", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.9", cause="unreachable"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvNodeLost", instance="n4"}', value: 1}
          - {labels: '{alertname="RvNodeLost", instance="192.0.2.9"}', value: 1}

  - name: users' mistakes raise nothing
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="no_job"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="no_job"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="settings"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="settings"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="program"}', values: _x5 300x30}
      - {series: 'rv_peer_last_failure_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="program"}', values: _x5 300x30}
      # A write with a bad key, as its writer and as its target see it.
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="program"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="program"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="qp"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="qp"}', values: _x5 300x30}
      - {series: 'rv_fault_failures_total{instance="n1", cause="settings"}', values: 0+4x35}
      - {series: 'rv_fault_recoveries_total{instance="n1", cause="program"}', values: 0+4x35}
      - {series: 'rv_killed_ranks_total{instance="n1"}', values: 0+4x35}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples: []

  - name: a node that comes back is only a warning
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n1", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n3", peer="192.0.2.1", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n2", peer="192.0.2.3", cause="unreachable"}', values: _x5 300x30}
      - {series: 'rv_peer_last_recovery_timestamp_seconds{instance="n3", peer="192.0.2.2", cause="unreachable"}', values: _x5 300x30}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RvNodeInterrupted", instance="n3"}', value: 1}
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples: []

  - name: a slow node is named, but not one that only gets larger writes from another job
    input_series:
      - {series: 'rv_port_address_info{instance="n1", address="192.0.2.1"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n2", address="192.0.2.2"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n3", address="192.0.2.3"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n4", address="192.0.2.4"}', values: 1x35}
      - {series: 'rv_port_address_info{instance="n5", address="192.0.2.5"}', values: 1x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n1", rv_job="1", peer="192.0.2.2"}', values: 0+0.02x35}
      - {series: 'rv_peer_write_seconds_count{instance="n1", rv_job="1", peer="192.0.2.2"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n1", rv_job="1", peer="192.0.2.3"}', values: 0+0.03x35}
      - {series: 'rv_peer_write_seconds_count{instance="n1", rv_job="1", peer="192.0.2.3"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n1", rv_job="1", peer="192.0.2.4"}', values: 0+2x35}
      - {series: 'rv_peer_write_seconds_count{instance="n1", rv_job="1", peer="192.0.2.4"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n2", rv_job="1", peer="192.0.2.1"}', values: 0+0.02x35}
      - {series: 'rv_peer_write_seconds_count{instance="n2", rv_job="1", peer="192.0.2.1"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n2", rv_job="1", peer="192.0.2.3"}', values: 0+0.03x35}
      - {series: 'rv_peer_write_seconds_count{instance="n2", rv_job="1", peer="192.0.2.3"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n2", rv_job="1", peer="192.0.2.4"}', values: 0+2x35}
      - {series: 'rv_peer_write_seconds_count{instance="n2", rv_job="1", peer="192.0.2.4"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n4", rv_job="1", peer="192.0.2.1"}', values: 0+2x35}
      - {series: 'rv_peer_write_seconds_count{instance="n4", rv_job="1", peer="192.0.2.1"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n4", rv_job="1", peer="192.0.2.2"}', values: 0+2x35}
      - {series: 'rv_peer_write_seconds_count{instance="n4", rv_job="1", peer="192.0.2.2"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n4", rv_job="1", peer="192.0.2.3"}', values: 0+2x35}
      - {series: 'rv_peer_write_seconds_count{instance="n4", rv_job="1", peer="192.0.2.3"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n1", rv_job="2", peer="192.0.2.5"}', values: 0+3x35}
      - {series: 'rv_peer_write_seconds_count{instance="n1", rv_job="2", peer="192.0.2.5"}', values: 0+100x35}
      - {series: 'rv_peer_write_seconds_sum{instance="n2", rv_job="2", peer="192.0.2.5"}', values: 0+3x35}
      - {series: 'rv_peer_write_seconds_count{instance="n2", rv_job="2", peer="192.0.2.5"}', values: 0+100x35}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: []
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="RvNodeSlow", instance="n4"}', value: 1}

  - name: a module that is gone is reported, and a reload is not
    input_series:
      - {series: 'rv_up{instance="n1"}', values: 1 0x34}
      - {series: 'rv_up{instance="n2"}', values: 1 0x3 1x30}
      - {series: 'rv_fault_failures_total{instance="n2", cause="local"}', values: 8 _x4 0x30}
      - {series: 'rv_fault_recoveries_total{instance="n2", cause="local"}', values: 0x35}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="RvDown", instance="n1"}', value: 1}
