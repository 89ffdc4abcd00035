# SPDX-License-Identifier: GPL-2.0
#
# rpmbuild takes these with --define:
#   kernel_version             the kernel of the kmod package, by default the running one
#   kernel_headers             its headers, by default those of kernel-devel
#   signing_key, signing_cert  what to sign the module with
#   built_module               an rv.ko to package as it is
# and --without kmod or --without tools.

%bcond_without kmod
%bcond_without tools

%{!?kernel_version: %global kernel_version %(uname -r)}
%{!?kernel_headers: %global kernel_headers /usr/src/kernels/%{kernel_version}}
%global kmod kmod-rv-%{kernel_version}
%global modules %{_prefix}/lib/modules/%{kernel_version}
%global modules_load %{_prefix}/lib/modules-load.d
%global dkms_source %{_usrsrc}/rv-%{version}

# Stripping would remove the module's signature. Neither it nor rvctl has debug information.
%global debug_package %{nil}
%global __strip /bin/true

# A kernel's release may have more dashes than rpm allows in a version.
%global _wrong_version_format_terminate_build 0

%global about %{expand:
rv lets the processes of an MPI job on a node share a few kernel-owned queue
pairs per peer, caches their memory registrations and reconnects after faults.}

Name:           rv
Version:        0.1.1
Release:        1%{?dist}
Summary:        RDMA rendezvous kernel module for PSM3
License:        GPL-2.0-only
Source0:        rv-%{version}.tar.gz
ExclusiveArch:  x86_64

%if %{with tools}
BuildRequires:  cargo >= 1.85
%endif
%if %{with kmod} && %{undefined built_module}
BuildRequires:  bindgen-cli
BuildRequires:  gcc
BuildRequires:  kernel-devel-uname-r = %{kernel_version}
BuildRequires:  make
BuildRequires:  rust
BuildRequires:  rust-src
%endif

%description %{about}

%package dkms
Summary:        RDMA rendezvous kernel module for PSM3 (DKMS source)
BuildArch:      noarch
Requires:       bindgen-cli
Requires:       dkms
Requires:       rust
Requires:       rust-src
Requires(posttrans): dkms
Requires(preun): dkms
Recommends:     rv-tools

%description dkms %{about}

This package builds the module for each installed kernel that supports Rust,
and loads it at boot.

%if %{with kmod}
%package -n %{kmod}
Summary:        RDMA rendezvous kernel module for PSM3 (built module)
Provides:       rv-kmod = %{version}-%{release}
Provides:       rv-modules-%{kernel_version} = %{version}-%{release}
# The second is what a kernel's own binrpm-pkg provides.
Requires:       (kernel-uname-r = %{kernel_version} or kernel-%{kernel_version})
Requires(post): findutils
Requires(post): kmod
Requires(postun): kmod
Recommends:     rv-tools
Conflicts:      rv-dkms

%description -n %{kmod} %{about}

This package has the module for one kernel, and loads it at boot. It needs no
compiler.
%endif

%if %{with tools}
%package tools
Summary:        Inspect, test and diagnose the RDMA rendezvous module
# For setpriv.
Requires:       util-linux
Recommends:     iproute

%description tools %{about}

This package has the program that shows jobs and connections, measures the path
to another node, exports metrics and explains why a job would not run. It also
has a node check for Slurm, and alert rules for Prometheus.
%endif

%package devel
Summary:        Header for clients of the RDMA rendezvous module
License:        GPL-2.0-only WITH Linux-syscall-note
BuildArch:      noarch
Requires:       kernel-headers

%description devel %{about}

This package has the header that is needed to build PSM3 with rv support.

%prep
%autosetup

%build
%if %{with kmod}
%if %{defined built_module}
cp "%{built_module}" rv.ko
%else
%make_build KDIR="%{kernel_headers}"
strip --strip-debug rv.ko
%if %{defined signing_key}
"%{kernel_headers}/scripts/sign-file" sha256 "%{signing_key}" "%{signing_cert}" rv.ko
%endif
%endif
%endif

%if %{with tools}
cargo build --manifest-path tools/Cargo.toml --locked --release --bin rvctl
strip -o rvctl "${CARGO_TARGET_DIR:-tools/target}/release/rvctl"
%endif

%install
install -d %{buildroot}%{dkms_source}
cp -a --parents $(cat packaging/dkms-files) %{buildroot}%{dkms_source}
sed 's/#MODULE_VERSION#/%{version}/' packaging/dkms.conf >%{buildroot}%{dkms_source}/dkms.conf
install -Dpm 644 -t %{buildroot}%{modules_load} packaging/rv.conf
install -Dpm 644 -t %{buildroot}%{_datadir}/dkms/modules_to_force_install packaging/rv.force
install -Dpm 644 -t %{buildroot}%{_includedir}/rdma include/uapi/rdma/rv_user_ioctls.h

%if %{with kmod}
install -Dpm 644 -t %{buildroot}%{modules}/updates rv.ko
install -Dpm 644 packaging/rv.conf %{buildroot}%{modules_load}/rv-%{kernel_version}.conf
install -Dp -t %{buildroot}%{_libexecdir}/%{kmod} scripts/which-rv
%endif

%if %{with tools}
install -Dp -t %{buildroot}%{_bindir} rvctl
install -Dp -t %{buildroot}%{_libexecdir}/rv-tools packaging/node-check
install -Dpm 644 -t %{buildroot}%{_datadir}/rv-tools packaging/alerts.yml
install -d %{buildroot}%{_mandir}/man1
install -d %{buildroot}%{_datadir}/bash-completion/completions
install -d %{buildroot}%{_datadir}/fish/vendor_completions.d
install -d %{buildroot}%{_datadir}/zsh/site-functions
./rvctl generate man %{buildroot}%{_mandir}/man1
./rvctl generate completions bash >%{buildroot}%{_datadir}/bash-completion/completions/rvctl
./rvctl generate completions fish >%{buildroot}%{_datadir}/fish/vendor_completions.d/rvctl.fish
./rvctl generate completions zsh >%{buildroot}%{_datadir}/zsh/site-functions/_rvctl
%endif

%check
%if %{with kmod}
grep -qa "vermagic=%{kernel_version} " rv.ko
%endif

# A scriptlet cannot undo the installation, so a kernel that cannot take rv is only reported.
# This one follows the old package's removal, which may be of the same version.
%posttrans dkms
dkms add -m rv -v %{version} || :
for headers in /lib/modules/*/build; do
    release=$(basename "$(dirname "$headers")")
    %{dkms_source}/scripts/check-kernel "$headers" &&
        dkms install -m rv -v %{version} -k "$release" &&
        %{dkms_source}/scripts/which-rv "$release" || :
done

%preun dkms
dkms remove -m rv -v %{version} --all || :

# An upgrade keeps the kernels' Rust metadata, which takes minutes to make.
%postun dkms
if [ "$1" -eq 0 ] && [ -d %{_localstatedir}/cache/rv-dkms ]; then
    find %{_localstatedir}/cache/rv-dkms -delete
fi

%if %{with kmod}
# There is no call of weak-modules: a Rust module fits only the kernel that it was built for.
%post -n %{kmod}
depmod %{kernel_version} && %{_libexecdir}/%{kmod}/which-rv %{kernel_version} || :

%postun -n %{kmod}
if [ -e %{modules}/modules.dep ]; then
    depmod %{kernel_version} || :
fi
%endif

%files dkms
%license LICENSES/GPL-2.0
%doc docs/install.md
%{dkms_source}
%{modules_load}/rv.conf
%{_datadir}/dkms

%if %{with kmod}
%files -n %{kmod}
%license LICENSES/GPL-2.0
%doc docs/install.md
%{modules}/updates/rv.ko
%{modules_load}/rv-%{kernel_version}.conf
%{_libexecdir}/%{kmod}
%endif

%if %{with tools}
%files tools
%license LICENSES/GPL-2.0
%{_bindir}/rvctl
%{_libexecdir}/rv-tools
%{_datadir}/rv-tools
%{_mandir}/man1/rvctl*.1*
%{_datadir}/bash-completion
%{_datadir}/fish
%{_datadir}/zsh
%endif

%files devel
%license LICENSES/GPL-2.0 LICENSES/Linux-syscall-note
%doc docs/abi.md
%{_includedir}/rdma/rv_user_ioctls.h

%changelog
* Tue Dec 29 2026 The rv developers <rv@example.org> - 0.1.1-1
- First packaged version.
