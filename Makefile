# SPDX-License-Identifier: GPL-2.0
# Entry points for people. The kernel's build system reads Kbuild instead.

KDIR ?= /lib/modules/$(shell uname -r)/build
# Objects stay out of the source directory, which the guests' kernels build from too.
BUILD_DIR ?= $(CURDIR)/build
kbuild = $(MAKE) -C "$(KDIR)" M="$(CURDIR)" MO="$(abspath $(BUILD_DIR))"

.PHONY: modules install clean demo demo-mpi test soak help

modules:
	@scripts/check-kernel "$(KDIR)"
	+$(kbuild) modules
	cp "$(BUILD_DIR)/rv.ko" .

install: modules
	+$(kbuild) modules_install

clean:
	rm -rf "$(BUILD_DIR)" rv.ko

demo:
	@scripts/vm --nodes 2 -- tests/psm3/demo

demo-mpi:
	@scripts/vm --nodes 2 -- tests/mpi/run netpipe hpcc

test:
	@scripts/test $(SUITES)

soak:
	@scripts/soak $(if $(SEED),--seed $(SEED)) $(if $(MINUTES),--minutes $(MINUTES)) $(SUITES)

help:
	@echo 'make [KDIR=DIR]   build rv.ko for the running kernel, or the one in DIR'
	@echo 'make install      install it (INSTALL_MOD_PATH=DIR stages it)'
	@echo 'make clean        remove what those two built here'
	@echo 'make demo         run PSM3 through rv between two guests'
	@echo 'make demo-mpi     run NetPIPE and HPC Challenge on Open MPI likewise'
	@echo 'make test         run the checks and tests [SUITES="NAME..."]'
	@echo 'make soak         run the long tests [SUITES="NAME..."] [SEED=N] [MINUTES=N]'
