# SPDX-License-Identifier: GPL-2.0

obj-m := rv_exporter.o rv_fatal_event.o rv_stall_change.o

ifeq ($(KERNELRELEASE),)
KDIR ?= /lib/modules/$(shell uname -r)/build

modules clean:
	$(if $(wildcard $(KDIR)),$(MAKE) -C $(KDIR) M=$(CURDIR) $@,@echo "no $(KDIR): set KDIR for the test modules")
else
include $(src)/../../../compat/test_modules.mk
endif
