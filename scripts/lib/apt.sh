# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Downloads from the root's mirror, with backports and sources added. The lists
# are private to the caller, so the root's toolchain never comes from backports.

root_mirror() {
	awk '$1 == "deb" { print $(NF - 2); exit }' /etc/apt/sources.list
}

# fetch_package_lists deb|deb-src SUITE...: points apt at fresh lists.
fetch_package_lists() {
	local type=$1 state mirror suite
	shift
	state=$(mktemp -d)
	mkdir -p "$state"/{lists/partial,empty}
	mirror=$(root_mirror)
	for suite; do
		echo "$type $mirror $suite main"
	done >"$state/sources.list"
	cat >"$state/apt.conf" <<-EOF
		Dir::Etc::SourceList "$state/sources.list";
		Dir::Etc::SourceParts "$state/empty";
		Dir::State::Lists "$state/lists";
		Dir::Cache "$state";
		APT::Sandbox::User "root";
	EOF
	export APT_CONFIG=$state/apt.conf
	apt-get update --error-on=any
}

# The versions of a package that the lists offer.
offered_versions() {
	apt-cache madison "$1" | awk '{ print $3 }'
}
