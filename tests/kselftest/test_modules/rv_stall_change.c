// SPDX-License-Identifier: GPL-2.0
/*
 * Holds up a change to one page of a process, between the notice and the change itself.
 * No system call can be made to stop there.
 */

#include <linux/delay.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>
#include <linux/pid.h>
#include <linux/sched/mm.h>
#include <linux/sched/task.h>

enum { IDLE, ARMED, STALLED };

#define MOST_SECONDS 60

static int pid;
module_param(pid, int, 0);
MODULE_PARM_DESC(pid, "The process");

static unsigned long address;
module_param(address, ulong, 0);
MODULE_PARM_DESC(address, "Where the change must start");

static int state;
module_param(state, int, 0600);
MODULE_PARM_DESC(state, "Write 1 to stall the next change. It is 2 during that; write 0 to go on");

static int stall(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	unsigned long end = jiffies + MOST_SECONDS * HZ;

	if (range->start != address || !mmu_notifier_range_blockable(range) ||
	    cmpxchg(&state, ARMED, STALLED) != ARMED)
		return 0;
	while (READ_ONCE(state) == STALLED && time_before(jiffies, end))
		msleep(10);
	WRITE_ONCE(state, IDLE);
	return 0;
}

static const struct mmu_notifier_ops ops = { .invalidate_range_start = stall };
static struct mmu_notifier notifier = { .ops = &ops };

static int __init stall_change_init(void)
{
	struct pid *number = find_get_pid(pid);
	struct task_struct *task = get_pid_task(number, PIDTYPE_PID);
	struct mm_struct *mm;
	int error;

	put_pid(number);
	if (!task)
		return -ESRCH;
	mm = get_task_mm(task);
	put_task_struct(task);
	if (!mm)
		return -ESRCH;
	error = mmu_notifier_register(&notifier, mm);
	mmput(mm);
	return error;
}
module_init(stall_change_init);

static void __exit stall_change_exit(void)
{
	mmu_notifier_unregister(&notifier, notifier.mm);
}
module_exit(stall_change_exit);

MODULE_DESCRIPTION("Slow change of an address space for rv's selftests");
MODULE_LICENSE("GPL");
