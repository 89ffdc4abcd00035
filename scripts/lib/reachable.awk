# SPDX-License-Identifier: GPL-2.0
# Reads a list of words, then a C header without comments. Prints the header
# less the macros and structures that those words do not lead to.

NR == FNR { used[$0]; next }

{ text = text $0 " " }

# A directive, or a semicolon in an unindented line, ends a declaration.
/^[^ \t].*;/ || (/^#/ && text == $0 " ") {
	declaration[++count] = text
	split(text, word, /[^A-Za-z0-9_]+/)
	if (text ~ /^#define|^struct [a-z0-9_]+ \{/)
		name[count] = word[text ~ /^#/ ? 3 : 2]
	text = ""
}

END {
	do {
		grew = 0
		for (i = 1; i <= count; i++) {
			if (i in kept || (i in name && !(name[i] in used)))
				continue
			kept[i]
			grew = 1
			for (j = split(declaration[i], word, /[^A-Za-z0-9_]+/); j; j--)
				used[word[j]]
		}
	} while (grew)
	for (i = 1; i <= count; i++)
		if (i in kept)
			print declaration[i]
}
