# SPDX-License-Identifier: GPL-2.0
# Turns the examples in doc comments into a KUnit suite. Each is a function that is
# named after its file and line. One that is marked no_run is only compiled.

BEGIN {
	print "#[kunit_tests(rv_examples)]\nmod cases {\nuse super::*;"
}

!sub(/^ *\/\/[\/!] ?/, "") {
	next
}

/^```/ && !name {
	name = FILENAME
	gsub(/^.*\/|\.rs$/, "", name)
	name = name "_line_" FNR
	attribute = /no_run/ ? "#[allow(dead_code)]" : "#[test]"
	body = ""
	next
}

/^```/ {
	result = index(body, "Ok::<(), Error>(())") ? " -> Result" : ""
	print attribute "\nfn " name "()" result " {\n" body "}"
	name = ""
}

name {
	sub(/^# /, "")
	body = body $0 "\n"
}

END {
	print "}"
}
