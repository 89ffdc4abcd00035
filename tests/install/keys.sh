# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Keys for signing modules, made as docs/install.md says.

# make_key PATH: makes PATH.key and PATH.der, whose signer is the last part of PATH.
make_key() {
	openssl req -quiet -new -x509 -newkey rsa:2048 -noenc -days 36500 -subj "/CN=${1##*/}" \
		-addext extendedKeyUsage=codeSigning -keyout "$1.key" -outform DER -out "$1.der"
}
