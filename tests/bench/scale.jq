# SPDX-License-Identifier: GPL-2.0
# The rows `ranks` and `peers` as lines of SWEEP/QUANTITY, COUNT, RV and VERBS, for scale.gp.

.[]
| (.name | capture("^(?<sweep>ranks|peers)/(?<count>[0-9]+)/(?<quantity>qps|memory|time)$")) as $at
| ["\($at.sweep)/\($at.quantity)", $at.count, .rv.median, .baseline.median]
| @tsv
