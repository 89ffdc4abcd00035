# SPDX-License-Identifier: GPL-2.0
# Shares out each measurement's instructions among the functions that perf found running.
#
# The first file has rv-bench's windows, in order: START END INSTRUCTIONS OPERATIONS LABEL.
# The second has perf's samples, in order: TIME: ADDRESS FUNCTION (OBJECT).

NR == FNR {
	start[NR] = $1
	end[NR] = $2
	label[NR] = name = $5 ($6 ? " " $6 : "")
	if (!(name in operations))
		order[++labels] = name
	instructions[name] += $3
	operations[name] += $4
	windows = NR
	next
}

{
	time = $1 + 0
	while (window <= windows && time > end[window + 0])
		window++
	if (window > windows || time < start[window])
		next
	name = label[window]
	object = gensub(/^\((.*\/)?\[?|(\.ko)?\]?\)$/, "", "g", $NF)
	sub(/^kernel.*/, "kernel", object)
	$1 = $2 = $NF = ""
	gsub(/^ +| +$/, "")
	samples[name]++
	by_object[name][object]++
	by_function[name][sprintf("%-10s %s", object, $0)]++
}

END {
	PROCINFO["sorted_in"] = "@val_num_desc"
	for (i = 1; i <= labels; i++) {
		name = order[i]
		if (!samples[name])
			continue
		each = instructions[name] / operations[name] / samples[name]
		printf "\n%s: %.0f instructions, %d samples\n", name, each * samples[name], samples[name]
		for (object in by_object[name])
			printf "  %s %.0f", object, each * by_object[name][object]
		print ""
		for (place in by_function[name]) {
			count = by_function[name][place]
			printf "%10.0f %5.1f%%  %s\n", each * count, 100 * count / samples[name], place
		}
	}
}
