// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that Rust cannot call. bindgen reads this file,
 * and Kbuild drops the rv_helper_ and RV_CONST_ prefixes from the bindings.
 */

#include <linux/cgroup.h>
#include <linux/cgroup_rdma.h>
#include <linux/interval_tree.h>
#include <linux/irq_poll.h>
#include <linux/irq_work.h>
#include <linux/memcontrol.h>
#include <linux/mmu_notifier.h>
#include <linux/random.h>
#include <linux/rtnetlink.h>
#include <linux/sched/mm.h>
#include <linux/user_namespace.h>
#include <linux/vmalloc.h>
#include <linux/wait_bit.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_verbs.h>

#include "dma_buf_helpers.c"
#ifdef CONFIG_INFINIBAND_RV_USER_MR
#include "uverbs_helpers.c"
#endif

#ifdef __BINDGEN__
const __poll_t RV_CONST_EPOLLIN = EPOLLIN | EPOLLRDNORM;
const __poll_t RV_CONST_EPOLLHUP = EPOLLHUP;
const unsigned int RV_CONST_IB_ACCESS_OPTIONAL_RANGE = IB_ACCESS_OPTIONAL;
#endif

/* Locks and work items */

void rv_helper_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}

int rv_helper_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}

void rv_helper_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}

void rv_helper_atomic_dec_and_wake_up(atomic_t *count)
{
	atomic_dec_and_wake_up(count);
}

void rv_helper_wait_until_zero(atomic_t *count)
{
	wait_var_event(count, !atomic_read_acquire(count));
}

struct workqueue_struct *rv_helper_alloc_unbound_workqueue(const char *name)
{
	return alloc_workqueue("%s", WQ_UNBOUND, 0, name);
}

void rv_helper_init_work(struct work_struct *work, work_func_t func,
			 struct lock_class_key *key)
{
	__INIT_WORK_KEY(work, func, 0, key);
}

void rv_helper_init_delayed_work(struct delayed_work *work, work_func_t func)
{
	INIT_DELAYED_WORK(work, func);
}

bool rv_helper_queue_work(struct workqueue_struct *wq, struct work_struct *work)
{
	return queue_work(wq, work);
}

bool rv_helper_queue_local_work(struct work_struct *work)
{
	return schedule_work(work);
}

void rv_helper_init_irq_work(struct irq_work *work,
			     void (*func)(struct irq_work *))
{
	init_irq_work(work, func);
}

/* Also where softirqs are merely disabled, as in a threaded handler. */
bool rv_helper_in_interrupt(void)
{
	return irq_count();
}

void rv_helper_local_bh_disable(void)
{
	local_bh_disable();
}

void rv_helper_local_bh_enable(void)
{
	local_bh_enable();
}

bool rv_helper_mod_delayed_work(struct workqueue_struct *wq,
				struct delayed_work *work, unsigned long delay)
{
	return mod_delayed_work(wq, work, delay);
}

/* Memory and processes */

void *rv_helper_vzalloc_accounted(unsigned long size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN);
}

struct mmu_notifier *rv_helper_mmu_notifier_get(const struct mmu_notifier_ops *ops,
						struct mm_struct *mm)
{
	return mmu_notifier_get(ops, mm);
}

void rv_helper_block_signals(sigset_t *before)
{
	sigset_t catchable;

	siginitsetinv(&catchable, sigmask(SIGKILL) | sigmask(SIGSTOP));
	sigprocmask(SIG_BLOCK, &catchable, before);
}

void rv_helper_restore_signals(sigset_t *before)
{
	bool was_pending = task_sigpending(current);

	sigprocmask(SIG_SETMASK, before, NULL);
	/* SIGCONT can take back a SIGSTOP, and a system call restarts only with this flag. */
	if (was_pending)
		set_thread_flag(TIF_SIGPENDING);
}

int rv_helper_pin_pages_long_term(unsigned long start, int count, bool writable,
				  struct page **pages)
{
	unsigned long untagged = untagged_addr(start);

	/* MMU notifiers report addresses without their tags. */
	if (untagged != start)
		return -EFAULT;
	return pin_user_pages_fast(start, count, FOLL_LONGTERM | (writable ? FOLL_WRITE : 0),
				   pages);
}

/* Callers only compare the addresses of the pages. */
static long put_found(struct page **pages, long found)
{
	for (long i = 0; i < found; i++)
		put_page(pages[i]);
	return found;
}

long rv_helper_find_accessible_pages(unsigned long start, int count, struct page **pages)
{
	return put_found(pages, get_user_pages_fast_only(start, count, 0, pages));
}

long rv_helper_find_mapped_pages(struct mm_struct *mm, unsigned long start,
				 unsigned long count, struct page **pages)
{
	return put_found(pages, get_user_pages_remote(mm, start, count,
						      FOLL_NOFAULT | FOLL_FORCE, pages, NULL));
}

/* It never overshoots, so a request that fails makes no other one fail. */
bool rv_helper_try_charge_pinned(struct mm_struct *mm, unsigned long pages)
{
	unsigned long limit = rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT;
	s64 pinned = atomic64_read(&mm->pinned_vm);

	do {
		if (pinned + pages > limit && !capable(CAP_IPC_LOCK))
			return false;
	} while (!atomic64_try_cmpxchg(&mm->pinned_vm, &pinned, pinned + pages));
	return true;
}

void rv_helper_uncharge_pinned(struct mm_struct *mm, unsigned long pages)
{
	atomic64_sub(pages, &mm->pinned_vm);
}

struct mm_struct *rv_helper_current_mm(void)
{
	return current->mm;
}

s64 rv_helper_pinned_pages(struct mm_struct *mm)
{
	return atomic64_read(&mm->pinned_vm);
}

unsigned long rv_helper_memlock_limit(void)
{
	return rlimit(RLIMIT_MEMLOCK);
}

bool rv_helper_may_exceed_memlock(void)
{
	return ns_capable_noaudit(&init_user_ns, CAP_IPC_LOCK);
}

bool rv_helper_is_network_admin(void)
{
	return ns_capable_noaudit(&init_user_ns, CAP_NET_ADMIN);
}

u32 rv_helper_uid_for_current(u32 uid)
{
	return from_kuid_munged(current_user_ns(), KUIDT_INIT(uid));
}

u32 rv_helper_accountable_uid(void)
{
	struct user_namespace *ns = current_user_ns();
	kuid_t uid = current_uid();

	for (; ns->parent; ns = ns->parent)
		if (!uid_eq(ns->owner, GLOBAL_ROOT_UID))
			uid = ns->owner;
	return __kuid_val(uid);
}

pid_t rv_helper_current_tid(void)
{
	return task_pid_vnr(current);
}

/* As wait(2) has it, the low seven bits of the code are the signal. */
u32 rv_helper_fatal_signal(void)
{
	return current->flags & PF_EXITING ? current->exit_code & 0x7f : 0;
}

void rv_helper_current_cgroup_path(char *path, size_t size)
{
#ifdef CONFIG_CGROUPS
	struct cgroup *cgroup;

	guard(rcu)();
	cgroup = task_dfl_cgroup(current);
#ifdef CONFIG_MEMCG
	if (!cgroup_subsys_on_dfl(memory_cgrp_subsys))
		cgroup = task_cgroup(current, memory_cgrp_id);
#endif
	cgroup_path(cgroup, path, size);
#endif
}

struct pid *rv_helper_get_current_tgid(void)
{
	return get_pid(task_tgid(current));
}

void rv_helper_get_process_comm(char (*name)[16])
{
	get_task_comm(*name, current->group_leader);
}

unsigned long rv_helper_totalram_pages(void)
{
	return totalram_pages();
}

struct mem_cgroup *rv_helper_get_current_memcg(void)
{
	return get_mem_cgroup_from_mm(current->mm);
}

void rv_helper_mem_cgroup_put(struct mem_cgroup *memcg)
{
	mem_cgroup_put(memcg);
}

struct mem_cgroup *rv_helper_set_active_memcg(struct mem_cgroup *memcg)
{
	return set_active_memcg(memcg);
}

struct net *rv_helper_current_net(void)
{
	return current->nsproxy ? current->nsproxy->net_ns : &init_net;
}

void rv_helper_synchronize_rcu_tasks(void)
{
	synchronize_rcu_tasks();
}

struct net *rv_helper_dev_net_rcu(const struct net_device *ndev)
{
	return dev_net_rcu(ndev);
}

int rv_helper_dev_ifindex(const struct net_device *ndev)
{
	return READ_ONCE(ndev->ifindex);
}

/* The carrier is first to go. The operational state is last to return, with the qdisc. */
bool rv_helper_dev_has_link(const struct net_device *ndev)
{
	return netif_running(ndev) && netif_carrier_ok(ndev) && netif_oper_up(ndev);
}

u64 rv_helper_net_cookie(const struct net *net)
{
	return net->net_cookie;
}

int rv_helper_numa_node_id(void)
{
	return cpu_to_node(raw_smp_processor_id());
}

u32 rv_helper_get_random_u32(void)
{
	return get_random_u32();
}

/* RDMA */

bool rv_helper_rdma_is_port_valid(const struct ib_device *device, u32 port)
{
	return rdma_is_port_valid(device, port);
}

u32 rv_helper_rdma_start_port(const struct ib_device *device)
{
	return rdma_start_port(device);
}

bool rv_helper_rdma_protocol_roce(const struct ib_device *device, u32 port)
{
	return rdma_protocol_roce(device, port);
}

bool rv_helper_rdma_cap_ib_cm(const struct ib_device *device, u32 port)
{
	return rdma_cap_ib_cm(device, port);
}

bool rv_helper_rdma_cap_ib_sa(const struct ib_device *device, u32 port)
{
	return rdma_cap_ib_sa(device, port);
}

ib_sa_comp_mask rv_helper_path_by_gids_mask(void)
{
	return IB_SA_PATH_REC_DGID | IB_SA_PATH_REC_SGID | IB_SA_PATH_REC_PKEY |
	       IB_SA_PATH_REC_NUMB_PATH | IB_SA_PATH_REC_REVERSIBLE;
}

bool rv_helper_ib_uses_virt_dma(struct ib_device *device)
{
	return ib_uses_virt_dma(device);
}

/* Drivers spread their vectors over the CPUs in this order. */
int rv_helper_vector_to_node(struct ib_device *device, u32 vector)
{
	unsigned int cpu = cpumask_local_spread(vector, ibdev_to_node(device));

	/* It finds none if a CPU goes offline meanwhile. */
	return cpu < nr_cpu_ids ? cpu_to_node(cpu) : NUMA_NO_NODE;
}

enum rdma_ah_attr_type rv_helper_rdma_ah_find_type(struct ib_device *device,
						   u32 port)
{
	return rdma_ah_find_type(device, port);
}

void rv_helper_rdma_ah_set_dlid(struct rdma_ah_attr *attr, u32 dlid)
{
	rdma_ah_set_dlid(attr, dlid);
}

void rv_helper_rdma_gid2ip(struct sockaddr *out, const union ib_gid *gid)
{
	rdma_gid2ip(out, gid);
}

__be32 rv_helper_sa_path_get_slid(struct sa_path_rec *rec)
{
	return sa_path_get_slid(rec);
}

__be32 rv_helper_sa_path_get_dlid(struct sa_path_rec *rec)
{
	return sa_path_get_dlid(rec);
}

/* bindgen misplaces bit-fields that follow narrower members. */

bool rv_helper_req_uses_srq(const struct ib_cm_req_event_param *req)
{
	return req->srq;
}

u8 rv_helper_req_rnr_retry_count(const struct ib_cm_req_event_param *req)
{
	return req->rnr_retry_count;
}

bool rv_helper_rep_uses_srq(const struct ib_cm_rep_event_param *rep)
{
	return rep->srq;
}

struct ib_pd *rv_helper_ib_alloc_pd(struct ib_device *device)
{
	return ib_alloc_pd(device, 0);
}

void rv_helper_ib_dealloc_pd(struct ib_pd *pd)
{
	ib_dealloc_pd(pd);
}

struct ib_cq *rv_helper_ib_create_cq(struct ib_device *device,
				     ib_comp_handler completed,
				     void (*event)(struct ib_event *, void *),
				     void *context,
				     const struct ib_cq_init_attr *attr)
{
	return ib_create_cq(device, completed, event, context, attr);
}

void rv_helper_ib_destroy_cq(struct ib_cq *cq)
{
	ib_destroy_cq(cq);
}

int rv_helper_ib_poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	return ib_poll_cq(cq, count, wc);
}

int rv_helper_ib_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return ib_req_notify_cq(cq, flags);
}

struct ib_qp *rv_helper_ib_create_qp(struct ib_pd *pd,
				     struct ib_qp_init_attr *attr)
{
	return ib_create_qp(pd, attr);
}

int rv_helper_ib_post_send(struct ib_qp *qp, const struct ib_send_wr *wr,
			   const struct ib_send_wr **bad_wr)
{
	return ib_post_send(qp, wr, bad_wr);
}

int rv_helper_ib_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr,
			   const struct ib_recv_wr **bad_wr)
{
	return ib_post_recv(qp, wr, bad_wr);
}

void rv_helper_ib_update_fast_reg_key(struct ib_mr *mr, u8 key)
{
	ib_update_fast_reg_key(mr, key);
}

/* These two map pages as ib_umem_get() does. */

int rv_helper_ib_dma_map_pages(struct ib_device *device, struct sg_table *table,
			       struct page **pages, unsigned int count)
{
	int error;

	if (device->cc_dma_bounce)
		return -EOPNOTSUPP;
	error = sg_alloc_table_from_pages_segment(table, pages, count, 0,
						  (unsigned long)count << PAGE_SHIFT,
						  ib_dma_max_seg_size(device), GFP_KERNEL);
	if (!error)
		error = ib_dma_map_sgtable_attrs(device, table, DMA_BIDIRECTIONAL,
						 DMA_ATTR_REQUIRE_COHERENT);
	if (error)
		sg_free_table(table);
	return error;
}

void rv_helper_ib_dma_unmap_pages(struct ib_device *device, struct sg_table *table)
{
	ib_dma_unmap_sgtable_attrs(device, table, DMA_BIDIRECTIONAL, DMA_ATTR_REQUIRE_COHERENT);
	sg_free_table(table);
}

#ifdef CONFIG_CGROUP_RDMA
u64 rv_helper_current_rdma_cgroup_id(void)
{
	guard(rcu)();
	return task_css(current, rdma_cgrp_id)->serial_nr;
}
#endif
