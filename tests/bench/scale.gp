# SPDX-License-Identifier: GPL-2.0
# Draws scale.svg from scale.tsv, in the current directory.

set terminal svg size 960,620 dynamic font "sans-serif,13" background "white"
set output "scale.svg"
set multiplot layout 2,3 margins 0.07,0.97,0.18,0.93 spacing 0.08,0.17
set logscale xy
set grid linetype 1 linecolor "#e4e4e4"
set border 3 linecolor "#808080"
set tics nomirror scale 0.5,0 textcolor "#404040"
set format y "%.0s%c"
set style line 1 linecolor "#0072b2" linewidth 2 pointtype 7 pointsize 0.5
set style line 2 linecolor "#d55e00" linewidth 2 dashtype 2

array sweeps = ["ranks", "peers"]
array axes = ["ranks on each of two nodes", "peers, with 16 ranks on each node"]
array most = [128, 80]
array quantities = ["qps", "memory", "time"]
array titles = ["QPs on one node", "Kernel memory on one node (bytes)", "Set-up time on one node (s)"]
array scales = [1, 1024, 1e-3]

do for [row = 1:2] {
	do for [column = 1:3] {
		series = sprintf("< grep ^%s/%s scale.tsv", sweeps[row], quantities[column])
		set title titles[column] offset 0,-0.5
		set xlabel axes[row]
		set xrange [1:most[row]]
		set xtics (1, 4, 16, most[row])
		set key off
		if (row == 2 && column == 3) {
			set key on at screen 0.5,0.045 center center vertical Left reverse
		}
		plot series using 2:($3 * scales[column]) with linespoints linestyle 1 title "rv", \
			series using 2:($4 * scales[column]) with lines linestyle 2 \
			title "verbs: the measured cost of one RC QP × pairs of ranks"
	}
}
unset multiplot
