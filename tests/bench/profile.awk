# SPDX-License-Identifier: GPL-2.0
# Shares out each measurement's instructions among the functions that perf found running.
# perf misplaces the symbols of modules when it is not on the kernel that it sampled.
#
# The first file is kallsyms, sorted: ADDRESS TYPE FUNCTION [MODULE].
# The second has rv-bench's windows, in order: START END INSTRUCTIONS OPERATIONS LABEL.
# The third has perf's samples, in order: TIME: ADDRESS.

# Kernel addresses are compared as strings, since they do not fit a number.
function find_symbol(address,    low, high, middle) {
	if (length(address) < 16)
		return 0
	low = 0
	high = symbols
	while (low < high) {
		middle = int((low + high + 1) / 2)
		if (symbol_address[middle] <= "x" address)
			low = middle
		else
			high = middle - 1
	}
	return low
}

BEGIN {
	symbol_object[0] = "user"
	symbol_name[0] = "(user space)"
}

ARGIND == 1 {
	symbol_address[++symbols] = "x" $1
	symbol_name[symbols] = $3
	symbol_object[symbols] = $4 ? substr($4, 2, length($4) - 2) : "kernel"
	next
}

ARGIND == 2 {
	start[++windows] = $1
	end[windows] = $2
	label[windows] = name = $5 ($6 ? " " $6 : "")
	if (!(name in operations))
		order[++labels] = name
	instructions[name] += $3
	operations[name] += $4
	next
}

{
	time = $1 + 0
	while (window <= windows && time > end[window + 0])
		window++
	if (window > windows || time < start[window])
		next
	name = label[window]
	symbol = find_symbol($2)
	samples[name]++
	by_object[name][symbol_object[symbol]]++
	by_symbol[name][symbol]++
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
		for (symbol in by_symbol[name]) {
			count = by_symbol[name][symbol]
			printf "%10.0f %5.1f%%  %-10s %s\n", each * count, 100 * count / samples[name],
				symbol_object[symbol], symbol_name[symbol]
		}
	}
}
