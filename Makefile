# SPDX-License-Identifier: GPL-2.0
# Entry points for people. The kernel's build system reads Kbuild instead.

KDIR ?= /lib/modules/$(shell uname -r)/build
# Objects stay out of the source directory, which the guests' kernels build from too.
BUILD_DIR ?= $(CURDIR)/build
# Where Rust metadata is kept, for headers that come without.
METADATA_DIR ?= $(BUILD_DIR)/headers
kbuild = headers=$$(scripts/complete-headers "$(KDIR)" "$(METADATA_DIR)") && \
	$(MAKE) -C "$$headers" $$(scripts/kernel-tools "$(KDIR)") M="$(CURDIR)" MO="$(abspath $(BUILD_DIR))"
release = $$(/sbin/modinfo --field vermagic rv.ko | cut -d " " -f 1)
# Unless KDIR is given, the packages' module is built in the build root, for the guests' kernel.
kernel_chosen = $(filter-out file,$(origin KDIR))

.PHONY: modules install clean deb rpm demo demo-mpi demo-gpu test soak coverage bench help

modules:
	@scripts/check-kernel "$(KDIR)"
	+@$(kbuild) modules
	cp "$(BUILD_DIR)/rv.ko" .

install: modules
	+@$(kbuild) modules_install
ifeq ($(INSTALL_MOD_PATH),)
	@/sbin/depmod $(release)
	@scripts/which-rv $(release)
endif

clean:
	rm -rf "$(BUILD_DIR)" rv.ko

deb rpm: $(if $(kernel_chosen),modules)
	@scripts/$@ $(if $(kernel_chosen),--module rv.ko) $(if $(SIGN_KEY),--key "$(SIGN_KEY)") \
		$(if $(SIGN_CERT),--certificate "$(SIGN_CERT)") "$(BUILD_DIR)/$@"

demo:
	@scripts/vm --nodes 2 -- tests/psm3/demo

demo-mpi:
	@scripts/vm --nodes 2 --cpus 1 -- tests/mpi/run netpipe hpcc

demo-gpu:
	@scripts/vm --nodes 2 --cpus 1 --gpu -- tests/psm3/demo gpu

test:
	@scripts/test $(SUITES)

soak:
	@scripts/soak $(if $(SEED),--seed $(SEED)) $(if $(MINUTES),--minutes $(MINUTES)) $(SUITES)

coverage:
	@scripts/coverage $(SUITES)

bench:
	@scripts/bench $(ROWS)

help:
	@echo 'make [KDIR=DIR]   build rv.ko for the running kernel, or the one in DIR'
	@echo 'make install      install it (INSTALL_MOD_PATH=DIR stages it)'
	@echo 'make clean        remove what was built here'
	@echo 'make deb          build the packages in build/deb [KDIR=DIR] [SIGN_KEY=FILE SIGN_CERT=FILE]'
	@echo 'make rpm          the same as RPMs, in build/rpm'
	@echo 'make demo         run PSM3 through rv between two guests'
	@echo 'make demo-mpi     run NetPIPE and HPC Challenge on Open MPI likewise'
	@echo 'make demo-gpu     run PSM3 between device buffers, with udmabuf for a GPU'
	@echo 'make test         run the checks and tests [SUITES="NAME..."]'
	@echo 'make soak         run the long tests [SUITES="NAME..."] [SEED=N] [MINUTES=N]'
	@echo 'make coverage     report the code that the tests miss [SUITES="NAME..."]'
	@echo 'make bench        measure rv beside plain verbs [ROWS="NAME..."]'
