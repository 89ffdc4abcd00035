/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the C helpers use and an older kernel lacks. probes.c finds out what that is.
 */

#ifndef RV_COMPAT_LINUX_H
#define RV_COMPAT_LINUX_H

#include <linux/cc_platform.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_std_types.h>

#ifndef HAVE_CC_DMA_BOUNCE
/* Makes `if (device->cc_dma_bounce)` the test with which newer kernels set that field. */
#define cc_dma_bounce dma_device && cc_platform_has(CC_ATTR_GUEST_MEM_ENCRYPT)
#endif

#ifndef DMA_ATTR_REQUIRE_COHERENT
#include <linux/iommu-dma.h>

#define DMA_ATTR_REQUIRE_COHERENT 0

/*
 * Nothing syncs the pages of an MR, so a bounce buffer would lose their data.
 * Behind an IOMMU whole pages never bounce, and dma_need_sync() cannot tell.
 */
static inline int rv_dma_map_coherent(struct ib_device *device, struct sg_table *table,
				      enum dma_data_direction direction, unsigned long attrs)
{
	int error = ib_dma_map_sgtable_attrs(device, table, direction, attrs);
	struct scatterlist *segment;
	int i;

	if (error || ib_uses_virt_dma(device) || use_dma_iommu(device->dma_device))
		return error;
	for_each_sgtable_dma_sg(table, segment, i) {
		if (dma_need_sync(device->dma_device, sg_dma_address(segment))) {
			ib_dma_unmap_sgtable_attrs(device, table, direction,
						   attrs | DMA_ATTR_SKIP_CPU_SYNC);
			return -EIO;
		}
	}
	return 0;
}
#define ib_dma_map_sgtable_attrs rv_dma_map_coherent
#endif

#ifndef HAVE_INVALIDATE_MAPPINGS
/* It too is called under the reservation lock, for a pinned buffer only to revoke it. */
#define invalidate_mappings move_notify
#endif

#ifndef HAVE_EXPORTED_LOOKUP_PUT
/* The real one calls rdma_lookup_put_uobject(), which does this unless the object is a file. */
static inline void rv_uobj_put_read(struct ib_uobject *uobj)
{
	atomic_dec(&uobj->usecnt);
	uverbs_uobject_put(uobj);
}
#define uobj_put_read rv_uobj_put_read
#endif

#endif
