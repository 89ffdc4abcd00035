// SPDX-License-Identifier: GPL-2.0
/*
 * Exports dma-bufs that do what a GPU's can, and udmabuf's cannot: they are pinned, have
 * fences, refuse importers and are revoked.
 */

#include <linux/dma-buf.h>
#include <linux/dma-fence.h>
#include <linux/dma-resv.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>

/* EXPORT takes a number of pages and returns a descriptor. The others take that. */
#define EXPORT		_IO('x', 0)
#define REVOKE		_IO('x', 1)
#define BEGIN_MOVE	_IO('x', 2)
#define END_MOVE	_IO('x', 3)

#define MOST_PAGES	4096
#define POISON		0xdd

static int attach_error, pin_error, map_error, mmap_error;
module_param(attach_error, int, 0600);
module_param(pin_error, int, 0600);
module_param(map_error, int, 0600);
module_param(mmap_error, int, 0600);
MODULE_PARM_DESC(attach_error, "A positive errno with which to refuse; likewise the other three");

static unsigned int misalign;
module_param(misalign, uint, 0600);
MODULE_PARM_DESC(misalign, "Bytes to leave out at the start of a mapping");

static atomic_t attachments, pins, mappings, peer2peer;
module_param_named(attachments, attachments.counter, int, 0400);
module_param_named(pins, pins.counter, int, 0400);
module_param_named(mappings, mappings.counter, int, 0400);
module_param_named(peer2peer, peer2peer.counter, int, 0400);
MODULE_PARM_DESC(attachments, "How many there are now; likewise pinned ones, and mappings");
MODULE_PARM_DESC(peer2peer, "How many of the attachments allow peer-to-peer DMA");

/* What changes is under the reservation lock. */
struct buffer {
	struct dma_fence *move;
	unsigned int mappings;
	unsigned int pins;
	bool is_revoked;
	unsigned int count;
	struct page *pages[];
};

static int exporter_attach(struct dma_buf *dmabuf, struct dma_buf_attachment *attach)
{
	int error = READ_ONCE(attach_error);

	if (error)
		return -error;
	atomic_inc(&attachments);
	atomic_add(attach->peer2peer, &peer2peer);
	return 0;
}

static void exporter_detach(struct dma_buf *dmabuf, struct dma_buf_attachment *attach)
{
	atomic_dec(&attachments);
	atomic_sub(attach->peer2peer, &peer2peer);
}

/* Returns the attachment's earlier count. Some kernels add a pin of their own for each mapping. */
static long count_pin(struct dma_buf_attachment *attach, int change)
{
	long count = (long)attach->priv;

	attach->priv = (void *)(count + change);
	return count;
}

static int exporter_pin(struct dma_buf_attachment *attach)
{
	struct buffer *buffer = attach->dmabuf->priv;
	int error = buffer->is_revoked ? ENODEV : READ_ONCE(pin_error);

	if (error)
		return -error;
	/* As xe does when it moves a buffer to where it can be pinned. */
	if (!buffer->pins++)
		dma_buf_invalidate_mappings(attach->dmabuf);
	if (!count_pin(attach, 1))
		atomic_inc(&pins);
	return 0;
}

static void exporter_unpin(struct dma_buf_attachment *attach)
{
	struct buffer *buffer = attach->dmabuf->priv;

	WARN_ON(!buffer->pins--);
	if (count_pin(attach, -1) == 1)
		atomic_dec(&pins);
}

static struct sg_table *exporter_map(struct dma_buf_attachment *attach,
				     enum dma_data_direction direction)
{
	struct buffer *buffer = attach->dmabuf->priv;
	unsigned int offset = READ_ONCE(misalign) % PAGE_SIZE;
	int error = -READ_ONCE(map_error);
	struct sg_table *table;

	WARN_ON(!buffer->pins);
	if (error)
		return ERR_PTR(error);
	table = kzalloc(sizeof(*table), GFP_KERNEL);
	if (!table)
		return ERR_PTR(-ENOMEM);
	error = sg_alloc_table_from_pages(table, buffer->pages, buffer->count, offset,
					  attach->dmabuf->size - offset, GFP_KERNEL) ?:
		dma_map_sgtable(attach->dev, table, direction, 0);
	if (error) {
		sg_free_table(table);
		kfree(table);
		return ERR_PTR(error);
	}
	buffer->mappings++;
	atomic_inc(&mappings);
	return table;
}

static void exporter_unmap(struct dma_buf_attachment *attach, struct sg_table *table,
			   enum dma_data_direction direction)
{
	struct buffer *buffer = attach->dmabuf->priv;

	dma_unmap_sgtable(attach->dev, table, direction, 0);
	sg_free_table(table);
	kfree(table);
	atomic_dec(&mappings);
	/* The memory is ours again from this moment, so any later write shows. */
	if (!--buffer->mappings && buffer->is_revoked)
		for (unsigned int i = 0; i < buffer->count; i++)
			memset(page_address(buffer->pages[i]), POISON, PAGE_SIZE);
}

static int exporter_mmap(struct dma_buf *dmabuf, struct vm_area_struct *vma)
{
	struct buffer *buffer = dmabuf->priv;

	return -READ_ONCE(mmap_error) ?: vm_map_pages(vma, buffer->pages, buffer->count);
}

static int end_move(struct buffer *buffer)
{
	if (!buffer->move)
		return -EINVAL;
	dma_fence_signal(buffer->move);
	dma_fence_put(buffer->move);
	buffer->move = NULL;
	return 0;
}

static void free_buffer(struct buffer *buffer)
{
	end_move(buffer);
	while (buffer->count)
		__free_page(buffer->pages[--buffer->count]);
	kfree(buffer);
}

static void exporter_release(struct dma_buf *dmabuf)
{
	free_buffer(dmabuf->priv);
}

static const struct dma_buf_ops buffer_ops = {
	.attach = exporter_attach,
	.detach = exporter_detach,
	.pin = exporter_pin,
	.unpin = exporter_unpin,
	.map_dma_buf = exporter_map,
	.unmap_dma_buf = exporter_unmap,
	.mmap = exporter_mmap,
	.release = exporter_release,
};

static int export(unsigned long count)
{
	DEFINE_DMA_BUF_EXPORT_INFO(info);
	struct buffer *buffer;
	struct dma_buf *dmabuf;
	int fd;

	if (!count || count > MOST_PAGES)
		return -EINVAL;
	buffer = kzalloc(struct_size(buffer, pages, count), GFP_KERNEL);
	if (!buffer)
		return -ENOMEM;
	for (; buffer->count < count; buffer->count++) {
		buffer->pages[buffer->count] = alloc_page(GFP_KERNEL | __GFP_ZERO);
		if (!buffer->pages[buffer->count]) {
			free_buffer(buffer);
			return -ENOMEM;
		}
	}
	/* The mapping must have several segments, whatever the allocator gives. */
	swap(buffer->pages[0], buffer->pages[count / 2]);

	info.ops = &buffer_ops;
	info.size = count * PAGE_SIZE;
	info.flags = O_RDWR;
	info.priv = buffer;
	dmabuf = dma_buf_export(&info);
	if (IS_ERR(dmabuf)) {
		free_buffer(buffer);
		return PTR_ERR(dmabuf);
	}
	fd = dma_buf_fd(dmabuf, O_CLOEXEC);
	if (fd < 0)
		dma_buf_put(dmabuf);
	return fd;
}

static const char *fence_name(struct dma_fence *fence)
{
	return KBUILD_MODNAME;
}

static const struct dma_fence_ops fence_ops = {
	.get_driver_name = fence_name,
	.get_timeline_name = fence_name,
};

static int begin_move(struct dma_buf *dmabuf)
{
	static DEFINE_SPINLOCK(fence_lock);
	struct buffer *buffer = dmabuf->priv;
	int error = buffer->move ? -EBUSY : dma_resv_reserve_fences(dmabuf->resv, 1);

	if (error)
		return error;
	buffer->move = kzalloc(sizeof(*buffer->move), GFP_KERNEL);
	if (!buffer->move)
		return -ENOMEM;
	dma_fence_init(buffer->move, &fence_ops, &fence_lock, dma_fence_context_alloc(1), 1);
	dma_resv_add_fence(dmabuf->resv, buffer->move, DMA_RESV_USAGE_KERNEL);
	return 0;
}

/* EBUSY unless every importer has let go by the time that it has been told. */
static int revoke(struct dma_buf *dmabuf)
{
	struct buffer *buffer = dmabuf->priv;

	buffer->is_revoked = true;
	dma_buf_invalidate_mappings(dmabuf);
	return buffer->mappings || buffer->pins ? -EBUSY : 0;
}

static long exporter_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct dma_buf *dmabuf;
	int result = -EINVAL;

	if (command == EXPORT)
		return export(argument);
	dmabuf = dma_buf_get(argument);
	if (IS_ERR(dmabuf))
		return PTR_ERR(dmabuf);
	if (dmabuf->ops == &buffer_ops) {
		dma_resv_lock(dmabuf->resv, NULL);
		if (command == REVOKE)
			result = revoke(dmabuf);
		else if (command == BEGIN_MOVE)
			result = begin_move(dmabuf);
		else if (command == END_MOVE)
			result = end_move(dmabuf->priv);
		dma_resv_unlock(dmabuf->resv);
	}
	dma_buf_put(dmabuf);
	return result;
}

static const struct file_operations fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = exporter_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &fops,
};
module_misc_device(device);

MODULE_IMPORT_NS("DMA_BUF");
MODULE_DESCRIPTION("Exporter of dma-bufs for rv's selftests");
MODULE_LICENSE("GPL");
