# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The build root: a Debian tree with the compilers, QEMU and the guests' programs.

SUITE=trixie
ROOT=$CACHE/root-$SUITE

as_superuser() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_host_tools() {
	local missing=()
	command -v bwrap >/dev/null || missing+=(bubblewrap)
	if [[ ! -e $ROOT/.complete ]]; then
		command -v mmdebstrap >/dev/null || missing+=(mmdebstrap)
		[[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] ||
			missing+=(debian-archive-keyring)
		[[ -e /etc/ssl/certs/ca-certificates.crt ]] || missing+=(ca-certificates)
	fi
	((${#missing[@]})) || return 0
	command -v apt-get >/dev/null || die "please install: ${missing[*]}"
	say "installing ${missing[*]}"
	# One unreachable third-party source should not stop the installation.
	as_superuser apt-get -qq update >&2 || true
	as_superuser env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq install --no-install-recommends "${missing[@]}" >&2
}

# The host's proxy, and its leniency about dates if its mirror is a snapshot.
host_apt_options() {
	echo 'Acquire::Retries "3";'
	echo 'Acquire::Languages "none";'
	if command -v apt-config >/dev/null; then
		apt-config dump | grep -Ei '^Acquire::(Check-(Date|Valid-Until)|https?::Proxy)' || true
	fi
}

bootstrap_root() {
	as_superuser rm -rf --one-file-system "$ROOT"
	as_superuser mmdebstrap --mode=root --variant=apt --verbose \
		--skip=chroot/mount --skip=cleanup/apt/lists \
		--aptopt="$(host_apt_options)" \
		--dpkgopt=force-unsafe-io \
		--dpkgopt='path-exclude=/usr/share/doc/*' \
		--dpkgopt='path-exclude=/usr/share/locale/*' \
		"$SUITE" "$ROOT"
	as_superuser touch "$ROOT/.complete"
}

install_root_packages() {
	local list=$1 stamp=$2 packages
	mapfile -t packages < <(without_comments "$list" | xargs -n 1)
	# shellcheck disable=SC2016 # The shell in the root expands these.
	as_superuser bwrap --bind "$ROOT" / --dev /dev --proc /proc --tmpfs /tmp \
		--unshare-pid --die-with-parent --chdir / \
		--ro-bind-try /etc/resolv.conf /etc/resolv.conf \
		--ro-bind-try /etc/hosts /etc/hosts \
		env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
		${http_proxy:+"http_proxy=$http_proxy"} sh -ec '
			chmod 1777 /tmp
			printf "#!/bin/sh\nexit 101\n" >/usr/sbin/policy-rc.d
			chmod +x /usr/sbin/policy-rc.d
			dpkg --configure -a || apt-get install -y --fix-broken
			apt-get update
			apt-get install -y --no-install-recommends --no-upgrade "$@"
			apt-get clean' sh "${packages[@]}"
	as_superuser touch "$stamp"
}

update_root() {
	local list=$1 stamp=$2
	# Ask for the password now, not from behind a log file.
	as_superuser true
	[[ -e $ROOT/.complete ]] ||
		with_progress "making the build root" "$CACHE/logs/root.log" bootstrap_root
	[[ -e $stamp ]] ||
		with_progress "installing packages in the build root" \
			"$CACHE/logs/root-packages.log" install_root_packages "$list" "$stamp"
}

# need_root LIST: packages are only ever added, so checkouts with different lists share a root.
need_root() {
	local list=$CHECKOUT/scripts/$1 stamp
	stamp=$ROOT/.packages-$(without_comments "$list" | digest)
	install_host_tools
	[[ -e $stamp ]] || locked root update_root "$list" "$stamp"
}

# enter_root COMMAND...: replaces this shell with COMMAND in the root, which is
# read-only. The checkout, the cache and the paths in RV_BIND (separated by
# colons) are writable and keep their names.
enter_root() {
	local mounts=() extra path
	need_root root-packages
	for path in usr etc var; do
		mounts+=(--ro-bind "$ROOT/$path" "/$path")
	done
	for path in bin sbin lib lib64; do
		mounts+=(--symlink "usr/$path" "/$path")
	done
	mounts+=(
		--dev /dev --dev-bind-try /dev/kvm /dev/kvm --proc /proc --ro-bind /sys /sys
		--tmpfs /tmp --tmpfs /var/tmp --tmpfs /run --dir /run/home
		--ro-bind-try /etc/resolv.conf /etc/resolv.conf
		--ro-bind-try /etc/hosts /etc/hosts
		--ro-bind-try "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}"
		/etc/ssl/certs/ca-certificates.crt
		--bind "$CACHE" "$CACHE" --ro-bind "$ROOT" "$ROOT" --bind "$CHECKOUT" "$CHECKOUT"
	)
	IFS=: read -ra extra <<<"${RV_BIND:-}"
	for path in "${extra[@]}"; do
		[[ -z $path ]] || mounts+=(--bind "$path" "$path")
	done
	# In its own PID namespace, nothing that COMMAND starts can outlive it.
	exec bwrap "${mounts[@]}" --unshare-pid --die-with-parent --chdir "$CHECKOUT" \
		/usr/bin/env -u MAKEFLAGS -u MAKELEVEL -u MFLAGS -u TMPDIR -u LD_LIBRARY_PATH \
		-u SSL_CERT_FILE -u SSL_CERT_DIR -u CURL_CA_BUNDLE -u GIT_SSL_CAINFO \
		PATH=/usr/sbin:/usr/bin HOME=/run/home LC_ALL=C.UTF-8 \
		CARGO_HOME="$CACHE/cargo" CARGO_TARGET_DIR="$OUT/cargo" \
		RV_CACHE="$CACHE" RV_IN_ROOT=1 "$@"
}

# run_in_root "$@": starts the calling script again in the root, if it is outside.
run_in_root() {
	[[ -n ${RV_IN_ROOT:-} ]] || enter_root "$(realpath "$0")" "$@"
}

# The same, with the packages that `make test` does without.
run_in_extended_root() {
	[[ -n ${RV_IN_ROOT:-} ]] || need_root root-packages-extended
	run_in_root "$@"
}

# The installed versions of some packages, for cache keys. Works in the root.
package_versions() {
	dpkg-query --show "$@"
}
