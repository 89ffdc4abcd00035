# SPDX-License-Identifier: GPL-2.0
# The same for the selftests' own modules.

ifeq ($(shell grep -sw dma_buf_invalidate_mappings $(objtree)/Module.symvers),)
ccflags-y += -Ddma_buf_invalidate_mappings=dma_buf_move_notify
endif
