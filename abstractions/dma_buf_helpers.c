// SPDX-License-Identifier: GPL-2.0
/*
 * The helpers of dma_buf.rs, rdma/dma_buf_mr.rs and rdma/virtual_dma.rs.
 * helpers.c includes this file.
 */

#include <linux/device/faux.h>
#include <linux/dma-buf.h>
#include <linux/dma-resv.h>
#include <linux/iommu-dma.h>
#include <linux/memory_hotplug.h>
#include <linux/mman.h>
#include <linux/module.h>

MODULE_IMPORT_NS("DMA_BUF");

size_t rv_helper_dma_buf_size(const struct dma_buf *dmabuf)
{
	return dmabuf->size;
}

bool rv_helper_dma_buf_allows(const struct dma_buf *dmabuf, bool write)
{
	fmode_t needed = FMODE_READ | (write ? FMODE_WRITE : 0);

	return (dmabuf->file->f_mode & needed) == needed;
}

void *rv_helper_dma_buf_vm_mmap(struct dma_buf *dmabuf, unsigned long len)
{
	return (void *)vm_mmap(dmabuf->file, 0, len, PROT_READ | PROT_WRITE, MAP_SHARED, 0);
}

void rv_helper_dma_buf_lock(struct dma_buf *dmabuf)
{
	dma_resv_lock(dmabuf->resv, NULL);
}

void rv_helper_dma_buf_unlock(struct dma_buf *dmabuf)
{
	dma_resv_unlock(dmabuf->resv);
}

long rv_helper_dma_buf_wait_for_kernel_fences(struct dma_buf *dmabuf, unsigned long timeout)
{
	return dma_resv_wait_timeout(dmabuf->resv, DMA_RESV_USAGE_KERNEL, true, timeout);
}

void rv_helper_dma_buf_init_attach_ops(struct dma_buf_attach_ops *ops, bool peer2peer,
				       void (*invalidate)(struct dma_buf_attachment *))
{
	*ops = (struct dma_buf_attach_ops) {
		.allow_peer2peer = peer2peer,
		.invalidate_mappings = invalidate,
	};
}

void *rv_helper_dma_buf_importer_priv(const struct dma_buf_attachment *attach)
{
	return attach->importer_priv;
}

/* Lets an attachment outlive its importer. The reservation lock must be held. */
void rv_helper_dma_buf_abandon(struct dma_buf_attachment *attach)
{
	get_dma_buf(attach->dmabuf);
	get_device(attach->dev);
	attach->importer_ops = NULL;
	attach->importer_priv = NULL;
}

struct scatterlist *rv_helper_sg_next(struct scatterlist *sg)
{
	return sg_next(sg);
}

u64 rv_helper_sg_dma_address(struct scatterlist *sg)
{
	return sg_dma_address(sg);
}

u32 rv_helper_sg_dma_len(struct scatterlist *sg)
{
	return sg_dma_len(sg);
}

void rv_helper_sg_set_dma(struct scatterlist *sg, u64 address, u32 len)
{
	sg_dma_address(sg) = address;
	sg_dma_len(sg) = len;
}

/* Behind an IOMMU whole pages never bounce, and dma_need_sync() cannot tell. */
bool rv_helper_ib_dma_is_coherent(struct ib_device *device, u64 address)
{
	if (device->cc_dma_bounce)
		return false;
	return use_dma_iommu(device->dma_device) || !dma_need_sync(device->dma_device, address);
}

struct device *rv_helper_create_direct_dma_device(const char *name)
{
	static struct device_dma_parameters parameters = { .max_segment_size = UINT_MAX };
	struct faux_device *faux = faux_device_create(name, NULL, NULL);
	int error;

	if (!faux)
		return ERR_PTR(-ENODEV);
	faux->dev.dma_parms = &parameters;
	error = dma_coerce_mask_and_coherent(&faux->dev, DMA_BIT_MASK(64));
	if (error) {
		faux_device_destroy(faux);
		return ERR_PTR(error);
	}
	return &faux->dev;
}

void rv_helper_destroy_direct_dma_device(struct device *dev)
{
	dev->dma_parms = NULL;
	faux_device_destroy(to_faux_device(dev));
}

/* An address that needs syncing is bounced, translated, or not coherent. */
void *rv_helper_direct_dma_to_virt(struct device *dev, u64 address)
{
	struct page *page = pfn_to_online_page(PHYS_PFN(address));

	if (!page || PageReserved(page) || dma_need_sync(dev, address))
		return NULL;
	return page_address(page);
}
