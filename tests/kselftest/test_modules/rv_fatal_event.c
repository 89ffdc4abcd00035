// SPDX-License-Identifier: GPL-2.0
/*
 * Reports a fatal error of one RDMA device as it is loaded. Soft-RoCE never does so itself.
 */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

static char *device = "";
module_param(device, charp, 0);
MODULE_PARM_DESC(device, "Name of the RDMA device");

static int report_failure(struct ib_device *ibdev)
{
	struct ib_event event = { .device = ibdev, .event = IB_EVENT_DEVICE_FATAL };

	if (!strcmp(dev_name(&ibdev->dev), device))
		ib_dispatch_event(&event);
	return 0;
}

static struct ib_client client = { .name = KBUILD_MODNAME, .add = report_failure };

static int __init fatal_event_init(void)
{
	return ib_register_client(&client);
}
module_init(fatal_event_init);

static void __exit fatal_event_exit(void)
{
	ib_unregister_client(&client);
}
module_exit(fatal_event_exit);

MODULE_DESCRIPTION("Fatal RDMA device event for rv's selftests");
MODULE_LICENSE("GPL");
