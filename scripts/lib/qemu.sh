# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# QEMU's command line. Uses the options of scripts/vm, and keeps its files in RUN.

# /dev/kvm can also come from a software hypervisor, which runs only kernels
# made for it at speed, so ask for the hardware too.
kvm_works() {
	[[ -z ${RV_NO_KVM:-} && -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo
}

# The second node has half of the CPUs, and no memory of its own.
add_numa_nodes() {
	qemu+=(
		-smp "sockets=$CPUS" -object "memory-backend-ram,id=memory,size=${RV_VM_MEMORY:-2G}"
		-numa "node,memdev=memory,cpus=0-$((CPUS / 2 - 1))" -numa "node,cpus=$((CPUS / 2))-$((CPUS - 1))"
	)
}

add_processor() {
	if [[ $ICOUNT ]]; then
		qemu+=(-accel tcg -cpu max -icount 'shift=0,sleep=off')
	elif kvm_works; then
		qemu+=(-accel kvm -accel tcg -cpu max)
	else
		qemu+=(-accel tcg -cpu 'max,la57=off')
	fi
	qemu+=(-smp "$CPUS" -m "${RV_VM_MEMORY:-2G}")
	[[ -z $NUMA ]] || add_numa_nodes
}

add_kernel() {
	local node=$1
	# A kernel that is past saving ends QEMU at once. Stalls get a long limit,
	# because an emulated CPU on a busy host has harmless short ones.
	local options=(
		console=ttyS0 loglevel=5 panic=-1 oops=panic hung_task_panic=1 net.ifnames=0
		nosoftlockup rcupdate.rcu_cpu_stall_timeout=120 no_timer_check cryptomgr.notests
		"RV_NODE=$node" "${RV_KERNEL_OPTIONS:-}"
	)
	# Emulated CPUs on a busy host can hang in early boot, probably while they wait for each
	# other. So one boots alone, the supervisor adds the rest, and their clocks are not compared.
	[[ $ICOUNT ]] || options+=(maxcpus=1 tsc=reliable)
	# On a busy host a guest can misjudge its TSC, which is the host's, by a factor of 27. On x86,
	# BogoMIPS are twice its MHz.
	[[ $ICOUNT ]] || options+=("tsc_early_khz=$(awk '/^bogomips/ { print int($3 * 500); exit }' /proc/cpuinfo)")
	# Instruction counts are to be those of a kernel as shipped.
	[[ $ICOUNT ]] || options+=(mitigations=off)
	[[ -z $NIC ]] || options+=(intel_iommu=on iommu.strict=1)
	qemu+=(-kernel "$KERNEL/vmlinux" -initrd "$INITRAMFS" -append "${options[*]}")
}

# add_share TAG DIRECTORY on|off (read-only)
add_share() {
	qemu+=(
		-fsdev "local,id=$1,path=${2//,/,,},readonly=$3,security_model=none,multidevs=remap"
		-device "virtio-9p-pci,fsdev=$1,mount_tag=$1"
	)
}

add_ports() {
	local dir=$RUN/n$1 stream
	qemu+=(
		-serial "file:$dir/console"
		-device 'virtio-serial-pci,max_ports=4,ioeventfd=off'
		-chardev "pipe,id=control,path=$dir/control"
		-device 'virtserialport,chardev=control,name=control'
	)
	for stream in stdout stderr; do
		qemu+=(
			-chardev "file,id=$stream,path=$dir/$stream,append=on"
			-device "virtserialport,chardev=$stream,name=$stream"
		)
	done
	if [[ $INTERACTIVE && $1 == 1 ]]; then
		qemu+=(-chardev 'stdio,id=shell,signal=off' -device 'virtconsole,chardev=shell')
	fi
}

# Each other guest has a socket to the first, which joins them in a hub.
add_network() {
	local node=$1 peer socket=addr.type=unix,addr.path=$RUN/wire
	if ((node > 1)); then
		qemu+=(-netdev "stream,id=eth0,server=off,reconnect-ms=100,$socket$node")
	elif ((NODES == 1)); then
		# Sending to a socket that does not exist drops the frame. A lone hub port would keep it.
		qemu+=(-netdev "dgram,id=eth0,local.type=unix,local.path=$RUN/wire,remote.type=unix,remote.path=$RUN/nobody")
	elif ((NODES == 2)); then
		qemu+=(-netdev "stream,id=eth0,server=on,${socket}2")
	else
		qemu+=(-netdev 'hubport,id=eth0,hubid=0')
		for ((peer = 2; peer <= NODES; peer++)); do
			qemu+=(
				-netdev "stream,id=wire$peer,server=on,$socket$peer"
				-netdev "hubport,id=port$peer,hubid=0,netdev=wire$peer"
			)
		done
	fi
	qemu+=(-device "virtio-net-pci,netdev=eth0,romfile=,mac=52:54:00:00:00:$(printf %02x "$node")")
}

run_qemu() {
	local node=$1
	local qemu=(qemu-system-x86_64 -machine 'q35,sata=off,smbus=off,i8042=off' -nodefaults -display none -no-reboot)
	add_processor
	# The IOMMU has to come before all PCI devices. Only the stand-in's DMA goes through it.
	[[ -z $NIC ]] || qemu+=(-device 'intel-iommu,intremap=off' -device pci-testdev)
	add_kernel "$node"
	add_ports "$node"
	add_network "$node"
	add_share root "$ROOT" on
	add_share cache "$CACHE" on
	add_share checkout "$CHECKOUT" on
	add_share run "$RUN/files" on
	[[ -z $SHARE ]] || add_share share "$SHARE" off
	[[ -z ${RV_COVERAGE:-} ]] || add_share coverage "$RUN/coverage" off
	"${qemu[@]}" -pidfile "$RUN/n$node/pid" 2>"$RUN/n$node/qemu.log"
}
