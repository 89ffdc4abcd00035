// SPDX-License-Identifier: GPL-2.0
/*
 * The helpers of rdma/uverbs.rs. helpers.c includes this file.
 */

#include <linux/cdev.h>
#include <linux/fs.h>
#include <linux/module.h>
#include <rdma/uverbs_std_types.h>

MODULE_IMPORT_NS("rdma_core");

/* Clients hear of a device's removal in the reverse order of their loading. */
MODULE_SOFTDEP("pre: ib_uverbs");

/*
 * The file operations of uverbs are private, so its command files are known by
 * other means. As a module it has no other character devices. Built in, it has
 * no name, but always holds the numbers that devices.txt gives it.
 */
static bool is_uverbs_file(const struct file *file)
{
	const struct inode *inode = file_inode(file);
	struct module *owner = file->f_op->owner;

	if (!S_ISCHR(inode->i_mode))
		return false;
	if (IS_BUILTIN(CONFIG_INFINIBAND_USER_ACCESS))
		return in_range(inode->i_rdev, MKDEV(231, 192), 32) &&
		       inode->i_cdev && file->f_op == inode->i_cdev->ops;
	return owner && !strcmp(module_name(owner), "ib_uverbs");
}

struct ib_uverbs_file *rv_helper_to_uverbs_file(const struct file *file)
{
	return is_uverbs_file(file) ? file->private_data : NULL;
}

bool rv_helper_uobject_get_unless_zero(struct ib_uobject *uobj)
{
	return kref_get_unless_zero(&uobj->ref);
}

void rv_helper_uobj_put_read(struct ib_uobject *uobj)
{
	uobj_put_read(uobj);
}

bool rv_helper_uobject_is_pd(struct ib_uobject *uobj)
{
	return uobj_get_object_id(uobj) == UVERBS_OBJECT_PD;
}

void rv_helper_pd_add_user(struct ib_pd *pd)
{
	atomic_inc(&pd->usecnt);
}

void rv_helper_pd_remove_user(struct ib_pd *pd)
{
	smp_mb__before_atomic();
	atomic_dec(&pd->usecnt);
}

/* Drivers find the context through the bundle that surrounds a udata. */
#define PD_ATTR_BUNDLE(pd) \
	{ .ufile = (pd)->uobject->ufile, .context = (pd)->uobject->context }

struct ib_mr *rv_helper_reg_user_mr(struct ib_pd *pd, u64 start, u64 length,
				    int access, const void __user *input,
				    size_t input_len)
{
	struct uverbs_attr_bundle attrs = PD_ATTR_BUNDLE(pd);

	/* Not every kernel's ib_umem_get() refuses memory that would be bounced. */
	if (pd->device->cc_dma_bounce)
		return ERR_PTR(-EOPNOTSUPP);
	attrs.driver_udata.inbuf = input;
	attrs.driver_udata.inlen = input_len;
	return pd->device->ops.reg_user_mr(pd, start, length, start, access,
					   NULL, &attrs.driver_udata);
}

int rv_helper_dereg_user_mr(struct ib_mr *mr)
{
	struct uverbs_attr_bundle attrs = PD_ATTR_BUNDLE(mr->pd);

	return ib_dereg_mr_user(mr, &attrs.driver_udata);
}
