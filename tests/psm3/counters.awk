# SPDX-License-Identifier: GPL-2.0
# Turns PSM3's statistics files into lines of "HOST DEVICE NAME VALUE".
# rv's two sets of counters share some names, so each gets a prefix.

/^ [A-Za-z]/ {
	group = FILENAME $0
	prefix = $1 ~ /^RV_Shared_Conn/ ? "conn." : $1 ~ /^RV_User_Event/ ? "event." : ""
	device = match($0, /rxe[0-9]+/) ? substr($0, RSTART, RLENGTH) : "-"
}

# A file can list a group more than once; the last values count.
/^    [^ ]+ [0-9]+ \(/ {
	line[group, $1] = host " " device " " prefix $1 " " $2
}

END {
	for (key in line)
		print line[key]
}
