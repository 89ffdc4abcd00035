# SPDX-License-Identifier: GPL-2.0
# Extends the slopes of the rows `ranks` and `peers` to one node of a large job.

1000 as $nodes | 128 as $ranks | ($nodes - 1) as $peers
| INDEX(.name) as $figures
| def rv($name): $figures[$name].rv.median // 0;
  def project($quantity):
    rv("peers/handle/\($quantity)") as $handle
    | ((rv("ranks/128/\($quantity)") - rv("ranks/1/\($quantity)")) / 127) as $rank
    # Each peer of that row came with a connection and 15 further handles.
    | ((rv("peers/80/\($quantity)") - rv("peers/1/\($quantity)")) / 79 - 15 * $handle) as $peer
    | [
        rv("ranks/1/\($quantity)") + ($ranks - 1) * $rank
          + ($peers - 1) * ($peer + ($ranks - 1) * $handle),
        $figures["ranks/1/\($quantity)"].baseline.median * $ranks * $ranks * $peers
      ];
  def line($quantity; $scale; $unit):
    project($quantity) | map(. / $scale * 10 | round / 10)
    | "  \($quantity): \(.[0]) \($unit) with rv, \(.[1]) with a QP per rank pair";
  "\nA projection, not a measurement: one of \($nodes) nodes with \($ranks) ranks each",
  line("qps"; 1; "QPs"), line("memory"; 1048576; "GiB"), line("time"; 1000; "s")
