// SPDX-License-Identifier: GPL-2.0
/*
 * Adds up the counters of an instrumented rv.ko each time that it is unloaded,
 * and offers the sum in debugfs as rv.profraw. ../profile.lds has the layout.
 */

#include <linux/cleanup.h>
#include <linux/debugfs.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/slab.h>

static DEFINE_MUTEX(sum_lock);
static struct debugfs_blob_wrapper sum;

/* Of the rv.ko that is loaded. */
static u64 *start, *counters, *names, *end;

static u64 *find_symbol_of(struct module *mod, const char *name)
{
	struct mod_kallsyms *symbols = rcu_dereference_raw(mod->kallsyms);

	for (unsigned int i = 0; i < symbols->num_symtab; i++)
		if (!strcmp(symbols->strtab + symbols->symtab[i].st_name, name))
			return (u64 *)symbols->symtab[i].st_value;
	return NULL;
}

/* The sum is allocated now, so that no test takes it for memory that rv has leaked. */
static int find_profile(struct module *mod)
{
	start = find_symbol_of(mod, "rv_profile_start");
	counters = find_symbol_of(mod, "rv_profile_counters");
	names = find_symbol_of(mod, "rv_profile_names");
	end = find_symbol_of(mod, "rv_profile_end");
	if (!start || sum.data)
		return 0;

	sum.data = kvmemdup(start, (end - start) * sizeof(*start), GFP_KERNEL);
	if (!sum.data)
		return -ENOMEM;
	sum.size = (end - start) * sizeof(*start);
	return 0;
}

static void add_counters(void)
{
	u64 *total = sum.data;

	if (!start || WARN_ON((end - start) * sizeof(*start) != sum.size))
		return;
	for (u64 *counter = counters; counter < names; counter++)
		total[counter - start] += *counter;
}

static int on_module_event(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *mod = data;

	if (strcmp(mod->name, "rv"))
		return NOTIFY_DONE;

	guard(mutex)(&sum_lock);
	if (state == MODULE_STATE_COMING)
		return notifier_from_errno(find_profile(mod));
	/* This follows the module's exit function, or its failure to load. */
	if (state == MODULE_STATE_GOING)
		add_counters();
	return NOTIFY_OK;
}

static struct notifier_block notifier = { .notifier_call = on_module_event };

static int __init profile_init(void)
{
	int err = register_module_notifier(&notifier);

	if (!err)
		debugfs_create_blob("rv.profraw", 0400, NULL, &sum);
	return err;
}
module_init(profile_init);

MODULE_DESCRIPTION("Keeps rv's coverage counters across unloads");
MODULE_LICENSE("GPL");
