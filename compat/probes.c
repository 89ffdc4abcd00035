// SPDX-License-Identifier: GPL-2.0
/*
 * Each block is compiled alone. If it compiles, linux.h gets HAVE_ and its name.
 */

#ifdef PROBE_CC_DMA_BOUNCE
#include <rdma/ib_verbs.h>
static_assert(sizeof(+((struct ib_device *)NULL)->cc_dma_bounce));
#endif

#ifdef PROBE_INVALIDATE_MAPPINGS
#include <linux/dma-buf.h>
static_assert(sizeof_field(struct dma_buf_attach_ops, invalidate_mappings));
#endif
