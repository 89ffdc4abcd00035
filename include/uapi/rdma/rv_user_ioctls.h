/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The interface of /dev/rv: RDMA writes over connections that the ranks of a
 * job share, and a cache of memory registrations. docs/abi.md describes what
 * each command does and how it fails.
 *
 * No structure here has implicit padding. Members called pad* or resv* are
 * ignored on input and zero on output; those called reserved or flags must be
 * zero on input.
 *
 * Most read-write commands take a union of "in" and "out". Success overwrites
 * the start of the input with the output, and failure writes nothing.
 */
#ifndef _UAPI_RDMA_RV_USER_IOCTLS_H
#define _UAPI_RDMA_RV_USER_IOCTLS_H

#include <linux/ioctl.h>
#include <linux/types.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>

#define RV_FILE_NAME "/dev/rv"

#define RV_ABI_VER_MAJOR 1
#define RV_ABI_VER_MINOR 6

#define RV_ABI_VERSION(major, minor) (((major) << 16) + (minor))
#define RV_ABI_VERSION_CURRENT RV_ABI_VERSION(RV_ABI_VER_MAJOR, RV_ABI_VER_MINOR)

/* Libfabric up to 2.3 tests for these to learn which revisions it can use. */
#define RV_ABI_VER_MAJOR_1 1
#define RV_ABI_VER_MINOR_1 1
#define RV_ABI_VER_MINOR_2 2
#define RV_ABI_VER_MINOR_3 3
#define RV_ABI_VER_MINOR_4 4
#define RV_ABI_VER_MINOR_5 5

/* What concerns GPU memory has a version of its own. */
#define RV_GPU_ABI_VER_MAJOR 1
#define RV_GPU_ABI_VER_MINOR 5

#define RV_GPU_ABI_VERSION(major, minor) RV_ABI_VERSION(major, minor)
#define RV_GPU_ABI_VERSION_CURRENT \
	RV_GPU_ABI_VERSION(RV_GPU_ABI_VER_MAJOR, RV_GPU_ABI_VER_MINOR)

#define RV_GPU_ABI_VER_MAJOR_1 1
#define RV_GPU_ABI_VER_MINOR_0 0
#define RV_GPU_ABI_VER_MINOR_1 1
#define RV_GPU_ABI_VER_MINOR_2 2

/* Versions and capabilities */

#define RV_CAP_USER_MR		(1ULL << 0)	/* MRs in the caller's own PD */
#define RV_CAP_EVICT		(1ULL << 1)	/* RV_IOCTL_EVICT */
/* Extensions that Intel's module lacks */
#define RV_CAP_POST_BATCH	(1ULL << 32)	/* RV_IOCTL_POST_BATCH */
#define RV_CAP_POLL		(1ULL << 33)	/* poll(2) and epoll(7) */
#define RV_CAP_CONN_RELEASE	(1ULL << 34)	/* RV_IOCTL_CONN_RELEASE */
#define RV_CAP_STATUS		(1ULL << 35)	/* RV_IOCTL_STATUS */
#define RV_CAP_REFUSAL		(1ULL << 36)	/* RV_IOCTL_GET_REFUSAL */
#define RV_CAP_HISTORY		(1ULL << 37)	/* RV_IOCTL_HISTORY, RV_IOCTL_WATCH */
/* A caller that sets any of these declares its GPU version too. */
#define RV_CAP_INTEL_GPU	(1ULL << 61)	/* GPU memory is named by a dma-buf */
#define RV_CAP_NVIDIA_GPU	(1ULL << 62)	/* by its address alone: never offered */
#define RV_CAP_GPU_DIRECT	(1ULL << 63)	/* the GPU cache and its commands */
#define RV_CAP_GPU_MASK \
	(RV_CAP_INTEL_GPU | RV_CAP_NVIDIA_GPU | RV_CAP_GPU_DIRECT)

struct rv_capability_params {
	__u16 major_rev;	/* in: the caller's version; out: the module's */
	__u16 minor_rev;
	__u16 gpu_major_rev;	/* likewise */
	__u16 gpu_minor_rev;
	__u64 capability;	/* RV_CAP_*; in: only RV_CAP_GPU_MASK matters */
	__u64 resv2[6];		/* handed back unchanged */
};

/* Attaching a file to a device */

#define RV_RDMA_MODE_USER	0	/* cache MRs of the caller's PD, no more */
#define RV_RDMA_MODE_KERNEL	1	/* also join a job and post writes */
#define RV_RDMA_MODE_GPU_ONLY	2	/* no device: only map GPU memory */
#define RV_RDMA_MODE_MAX	2
#define RV_RDMA_MODE_MASK	3
#define RV_RDMA_MODE_UPSIZE_CPU	0x20	/* flag: take the larger default cache */
#define RV_RDMA_MODE_UPSIZE_GPU	0x40	/* flag: the same for the GPU cache */
#define RV_RDMA_MODE_GPU	0x80	/* flag: have a GPU cache */

#define RV_MAX_DEV_NAME_LEN	64	/* with the NUL */
#define RV_MAX_NUM_CONN		16
#define RV_MAX_INDEX_BITS	12
#define RV_MAX_JOB_KEY_LEN	16
#define RV_MAX_CQ_ENTRIES	10000

/*
 * The input of ABI 1.6. Members from port_num on are for KERNEL mode, except
 * that a GPU cache needs gpu_cache_size, port_num and loc_gid_index.
 */
struct rv_attach_params_in {
	char dev_name[RV_MAX_DEV_NAME_LEN];
	__u32 mr_cache_size;	/* MiB; 0 for the default */
	__u8 rdma_mode;		/* RV_RDMA_MODE_* */
	__u8 port_num;		/* from 1 */
	__u8 num_conn;		/* lanes per connection; 0 for the default */
	__u8 resv1;
	__u32 loc_addr;		/* picks client or server where there is no GRH */
	__u8 index_bits;	/* top bits of immediate data that hold rv_index */
	__u8 resv2;
	__u16 loc_gid_index;
	__u8 loc_gid[16];	/* must be the GID at loc_gid_index */
	__u8 job_key[RV_MAX_JOB_KEY_LEN];
	__u8 job_key_len;
	__u8 resv3[3];
	__u32 gpu_cache_size;	/* MiB; 0 for the default */
	__u64 service_id;	/* host order; 0 for the default */
	__u64 context;		/* unused */
	__u32 cq_entries;	/* slots in the event ring; 0 for no ring */
	__u32 q_depth;		/* writes per connection; 0 for the default */
	__u32 reconnect_timeout; /* seconds; 0 for no recovery */
	__u32 hb_interval;	/* milliseconds; 0 for no heartbeats */
	__u32 fr_page_list_len;	/* pages per pooled MR; 0 for the default */
	__u32 resv4;
};

/* The input up to ABI 1.5: the same, without fr_page_list_len. */
struct rv_attach_params_in_r5 {
	char dev_name[RV_MAX_DEV_NAME_LEN];
	__u32 mr_cache_size;
	__u8 rdma_mode;
	__u8 port_num;
	__u8 num_conn;
	__u8 resv1;
	__u32 loc_addr;
	__u8 index_bits;
	__u8 resv2;
	__u16 loc_gid_index;
	__u8 loc_gid[16];
	__u8 job_key[RV_MAX_JOB_KEY_LEN];
	__u8 job_key_len;
	__u8 resv3[3];
	__u32 gpu_cache_size;
	__u64 service_id;
	__u64 context;
	__u32 cq_entries;
	__u32 q_depth;
	__u32 reconnect_timeout;
	__u32 hb_interval;
};

struct rv_attach_params_out {
	__u32 rv_index;		/* within the job; 0xffff in USER mode */
	__u32 mr_cache_size;	/* this and the next two: the values in force */
	__u32 q_depth;
	__u32 reconnect_timeout;
	__u64 max_fmr_size;	/* largest kernel MR; stored from ABI 1.4 on */
};

/* The output for a file that has a GPU cache */
struct rv_attach_params_out_gpu {
	__u32 rv_index;
	__u32 mr_cache_size;
	__u32 q_depth;
	__u32 reconnect_timeout;
	__u32 gpu_cache_size;	/* the value in force */
	__u32 resv;
	__u64 max_fmr_size;	/* largest kernel MR, and largest GPU MR */
};

struct rv_attach_params {
	union {
		struct rv_attach_params_in in;
		struct rv_attach_params_out out;
		struct rv_attach_params_out_gpu out_gpu;
	};
};

struct rv_attach_params_r5 {
	union {
		struct rv_attach_params_in_r5 in;
		struct rv_attach_params_out out;
		struct rv_attach_params_out_gpu out_gpu;
	};
};

/* The registration cache */

/* Joins the verbs access bits to ask for an MR in the job's PD. */
#define IBV_ACCESS_KERNEL 0x80000000
/* Joins them to name memory of the GPU cache. */
#define IBV_ACCESS_IS_GPU_ADDR 0x10000000

/*
 * ibv_pd_handle, cmd_fd_int, ulen and udata are for user MRs. ipc_handle,
 * alloc_id and base_addr are for GPU memory.
 */
struct rv_mem_params_in {
	__u32 ibv_pd_handle;	/* uverbs handle of the PD */
	__u32 cmd_fd_int;	/* uverbs command descriptor that owns it */
	__u64 addr;
	__u64 length;
	__u32 access;
	__u32 ipc_handle;	/* descriptor of the allocation's dma-buf */
	__u64 ulen;		/* bytes at udata */
	void *udata;		/* private input for the device's driver */
	__u64 alloc_id;		/* tells allocations at one address apart */
	__u64 base_addr;	/* the address of the dma-buf's first byte */
};

/* ABI 1.2 to 1.4 */
struct rv_mem_params_in_r4 {
	__u32 ibv_pd_handle;
	__u32 cmd_fd_int;
	__u64 addr;
	__u64 length;
	__u32 access;
	__u32 pad;
	__u64 ulen;
	void *udata;
	__u64 pad2;
};

/* ABI 1.1 */
struct rv_mem_params_in_r1 {
	__u32 ibv_pd_handle;
	__u32 cmd_fd_int;
	__u64 addr;
	__u64 length;
	__u32 access;
	__u32 pad;
	__u64 ulen;
	void *udata;
};

struct rv_mem_params_out {
	__u64 mr_handle;	/* the same for every hit on a cache entry */
	__u64 iova;		/* where the NIC sees the byte at addr */
	__u32 lkey;
	__u32 rkey;
};

struct rv_mem_params {
	union {
		struct rv_mem_params_in in;
		struct rv_mem_params_out out;
	};
};

struct rv_mem_params_r4 {
	union {
		struct rv_mem_params_in_r4 in;
		struct rv_mem_params_out out;
	};
};

struct rv_mem_params_r1 {
	union {
		struct rv_mem_params_in_r1 in;
		struct rv_mem_params_out out;
	};
};

/* addr, length and access repeat what RV_IOCTL_REG_MEM was given. */
struct rv_dereg_params_in {
	__u64 mr_handle;
	__u64 addr;
	__u64 length;
	__u32 access;
	__u32 resv;
};

#define RV_EVICT_TYPE_SEARCH_EXACT	1	/* one entry that holds the range */
#define RV_EVICT_TYPE_SEARCH_RANGE	2	/* all entries that overlap it */
#define RV_EVICT_TYPE_AMOUNT		3	/* the longest idle */
#define RV_EVICT_TYPE_GPU_SEARCH_RANGE	65	/* the last two, for the GPU cache */
#define RV_EVICT_TYPE_GPU_AMOUNT	66

struct rv_evict_search {
	__u64 addr;
	__u64 length;
	__u32 access;		/* RV_EVICT_TYPE_SEARCH_EXACT only */
	__u32 resv;
};

struct rv_evict_amount {
	__u64 bytes;
	__u32 count;
	__u32 resv[3];
};

struct rv_evict_params_in {
	__u8 type;		/* RV_EVICT_TYPE_* */
	__u8 pad[7];
	union {
		struct rv_evict_search search;
		struct rv_evict_amount amount;
	};
};

struct rv_evict_params_out {
	__u64 bytes;
	__u32 count;
	__u32 resv;
};

struct rv_evict_params {
	union {
		struct rv_evict_params_in in;
		struct rv_evict_params_out out;
	};
};

/* Each max_ member is the peak of the one that it is named after. */
struct rv_cache_stats_params_out {
	__u64 cache_size;	/* bytes in all entries */
	__u64 max_cache_size;
	__u32 limit_cache_size;	/* MiB */
	__u32 count;		/* entries */
	__u32 max_count;
	__u32 inuse;		/* entries that have a reference */
	__u32 max_inuse;
	__u32 resv1;
	__u64 inuse_bytes;
	__u64 max_inuse_bytes;
	__u32 max_refcount;	/* of any one entry, writes included */
	__u32 resv2;
	__u64 hit;
	__u64 miss;
	__u64 full;		/* registrations refused for lack of room */
	__u64 failed;		/* registrations that went wrong */
	__u64 remove;		/* idle entries whose pages were replaced */
	__u64 evict;
};

/* GPU memory */

/* Maps an allocation for the CPU, until its entry leaves the GPU cache. */
struct rv_gpu_mem_params_in {
	__u64 gpu_buf_size;
	__u64 gpu_buf_addr;	/* the address of the dma-buf's first byte */
	__u32 access;		/* must have IBV_ACCESS_IS_GPU_ADDR */
	__u32 ipc_handle;	/* this and the next: as for RV_IOCTL_REG_MEM */
	__u64 alloc_id;
};

/* GPU ABI 1.0, which the module refuses */
struct rv_gpu_mem_params_in_r0 {
	__u64 gpu_buf_size;
	__u64 gpu_buf_addr;
	__u32 access;
	__u32 ipc_handle;
};

struct rv_gpu_mem_params_out {
	__u64 host_buf_addr;	/* where the CPU sees the byte at gpu_buf_addr */
	__u64 phys_addr;	/* always 0 */
};

struct rv_gpu_mem_params {
	union {
		struct rv_gpu_mem_params_in in;
		struct rv_gpu_mem_params_out out;
	};
};

struct rv_gpu_mem_params_r0 {
	union {
		struct rv_gpu_mem_params_in_r0 in;
		struct rv_gpu_mem_params_out out;
	};
};

/*
 * The names are those of rv_cache_stats_params_out. With _reg they count only
 * MRs, and with _mmap only mappings. No entry is both, so these are always 0:
 * the members with _both, hit_add_reg and hit_add_mmap.
 */
struct rv_gpu_cache_stats_params_out {
	__u64 cache_size;
	__u64 cache_size_reg;
	__u64 cache_size_mmap;
	__u64 cache_size_both;
	__u64 max_cache_size;
	__u64 max_cache_size_reg;
	__u64 max_cache_size_mmap;
	__u64 max_cache_size_both;
	__u32 limit_cache_size;
	__u32 count;
	__u32 count_reg;
	__u32 count_mmap;
	__u32 count_both;
	__u32 max_count;
	__u32 max_count_reg;
	__u32 max_count_mmap;
	__u32 max_count_both;
	__u32 inuse;
	__u32 inuse_reg;
	__u32 inuse_mmap;
	__u32 inuse_both;
	__u32 max_inuse;
	__u32 max_inuse_reg;
	__u32 max_inuse_mmap;
	__u32 max_inuse_both;
	__u32 max_refcount;
	__u32 max_refcount_reg;
	__u32 max_refcount_mmap;
	__u32 max_refcount_both;
	__u32 pad;
	__u64 inuse_bytes;
	__u64 inuse_bytes_reg;
	__u64 inuse_bytes_mmap;
	__u64 inuse_bytes_both;
	__u64 max_inuse_bytes;
	__u64 max_inuse_bytes_reg;
	__u64 max_inuse_bytes_mmap;
	__u64 max_inuse_bytes_both;
	__u64 hit;
	__u64 hit_reg;
	__u64 hit_add_reg;
	__u64 hit_mmap;
	__u64 hit_add_mmap;
	__u64 miss;
	__u64 miss_reg;
	__u64 miss_mmap;
	__u64 full;
	__u64 full_reg;
	__u64 full_mmap;
	__u64 failed_pin;	/* the dma-buf could not be had for the device */
	__u64 failed_reg;
	__u64 failed_mmap;
	__u64 remove;
	__u64 remove_reg;
	__u64 remove_mmap;
	__u64 remove_both;
	__u64 evict;
	__u64 evict_reg;
	__u64 evict_mmap;
	__u64 evict_both;
	__u64 inval_mr;		/* MRs that were stale or revoked while in use */
	__u64 post_write;	/* all of the file's writes */
	__u64 post_write_bytes;
	__u64 gpu_post_write;	/* those from GPU memory */
	__u64 gpu_post_write_bytes;
};

/* Connections. A connection is made of lanes, which member names call sconn. */

struct rv_conn_create_params_in {
	struct ib_uverbs_ah_attr ah;
	__u32 rem_addr;		/* the peer's loc_addr */
	__u32 resv;
	__u64 context;		/* unused */
};

struct rv_conn_create_params_out {
	__u64 handle;		/* for this file's later calls; never 0 */
	__u64 conn_handle;	/* what the connection's events carry */
};

struct rv_conn_create_params {
	union {
		struct rv_conn_create_params_in in;
		struct rv_conn_create_params_out out;
	};
};

struct rv_conn_connect_params_in {
	__u64 handle;
	struct ib_user_path_rec path;
};

struct rv_conn_connected_params_in {
	__u64 handle;
};

struct rv_conn_get_conn_count_params_in {
	__u64 handle;
	__u8 index;		/* lane */
	__u8 resv[7];
};

struct rv_conn_get_conn_count_params_out {
	__u32 count;		/* times that the lane has become connected */
};

struct rv_conn_get_conn_count_params {
	union {
		struct rv_conn_get_conn_count_params_in in;
		struct rv_conn_get_conn_count_params_out out;
	};
};

struct rv_conn_release_params {
	__u64 handle;
	__u32 flags;
	__u32 reserved;
};

#define RV_CONN_STATS_AGGREGATE 255

#define RV_CONN_STAT_FLAG_SERVER	0x01	/* on any lane */
#define RV_CONN_STAT_FLAG_CLIENT	0x02	/* on any lane */
#define RV_CONN_STAT_FLAG_WAS_CONNECTED	0x04	/* on every lane */

struct rv_conn_get_stats_params_in {
	__u64 handle;		/* 0 for all of the file's connections */
	__u8 index;		/* a lane, or RV_CONN_STATS_AGGREGATE */
	__u8 resv[7];
};

/* Over several lanes, counts add up and times (microseconds) are the longest. */
struct rv_conn_get_stats_params_out {
	__u8 index;
	__u8 flags;		/* RV_CONN_STAT_FLAG_* */
	__u16 resv1;
	__u32 num_conn;		/* lanes counted */

	/* Events from the connection manager */
	__u32 req_error;
	__u32 req_recv;
	__u32 rep_error;
	__u32 rep_recv;
	__u32 rtu_recv;
	__u32 established;
	__u32 dreq_error;
	__u32 dreq_recv;
	__u32 drep_recv;
	__u32 timewait;
	__u32 mra_recv;
	__u32 rej_recv;
	__u32 lap_error;
	__u32 lap_recv;
	__u32 apr_recv;
	__u32 unexp_event;

	/* Messages handed to it */
	__u32 req_sent;
	__u32 rep_sent;
	__u32 rtu_sent;
	__u32 rej_sent;
	__u32 dreq_sent;
	__u32 drep_sent;

	/* The first connection, except that connected_time covers them all */
	__u64 wait_time;
	__u64 resolve_time;
	__u64 connect_time;
	__u64 connected_time;
	__u32 resolve;
	__u32 resolve_fail;

	/* Recoveries */
	__u32 conn_recovery;
	__u32 resv2;
	__u64 rewait_time;
	__u64 reresolve_time;
	__u64 reconnect_time;
	__u64 max_rewait_time;
	__u64 max_reresolve_time;
	__u64 max_reconnect_time;
	__u32 reresolve;
	__u32 reresolve_fail;

	/* Writes */
	__u64 post_write;
	__u64 post_write_fail;
	__u64 post_write_bytes;
	__u32 outstand_send_write;
	__u32 resv3;
	__u64 send_write_cqe;
	__u64 send_write_cqe_fail;
	__u64 recv_write_cqe;
	__u64 recv_write_bytes;
	__u64 recv_cqe_fail;

	/* Heartbeats */
	__u64 post_hb;
	__u64 post_hb_fail;
	__u64 send_hb_cqe;
	__u64 send_hb_cqe_fail;
	__u64 recv_hb_cqe;
};

struct rv_conn_get_stats_params {
	union {
		struct rv_conn_get_stats_params_in in;
		struct rv_conn_get_stats_params_out out;
	};
};

/* Writes */

struct rv_post_write_params_in {
	__u64 handle;		/* the connection */
	__u64 loc_addr;		/* the source: a virtual address, not an iova */
	__u64 loc_mr_handle;
	__u64 loc_mr_addr;	/* this and the next two: as given to REG_MEM */
	__u64 loc_mr_length;
	__u32 loc_mr_access;
	__u32 rkey;
	__u64 rem_addr;		/* the destination: an iova of the peer */
	__u64 length;
	__u64 wr_id;		/* comes back in the event */
	__u32 immed;		/* host order; the top bits are the peer's rv_index */
	__u32 resv;
};

struct rv_post_write_params_out {
	__u8 sconn_index;	/* the lane that took the write */
	__u8 resv[3];
	__u32 conn_count;	/* that lane's count at the time */
};

struct rv_post_write_params {
	union {
		struct rv_post_write_params_in in;
		struct rv_post_write_params_out out;
	};
};

#define RV_MAX_BATCH 1024

struct rv_batch_write {
	__u64 handle;
	__u64 mr_handle;
	__u64 loc_addr;
	__u64 rem_addr;
	__u64 wr_id;
	__u32 length;
	__u32 rkey;
	__u32 immed;
	__u32 flags;
};

struct rv_batch_result {
	__u32 error;		/* a positive errno, for the first write refused */
	__u32 sconn_index;
	__u32 conn_count;
	__u32 reserved;
};

/*
 * As with sendmmsg(2), the call accepts some prefix of the writes and returns
 * its length. It fails only if it accepts none.
 */
struct rv_post_batch_params {
	__u64 writes;		/* address of struct rv_batch_write[count] */
	__u64 results;		/* address of struct rv_batch_result[count] */
	__u32 count;		/* 1 to RV_MAX_BATCH */
	__u32 flags;
};

/* The event ring, which mmap(2) at offset 0 creates */

#define RV_WC_RDMA_WRITE		0	/* one of our writes has ended */
#define RV_WC_RECV_RDMA_WITH_IMM	1	/* a peer's write has arrived */

struct rv_wc {
	__u8 status;		/* enum ib_wc_status; 0 is success */
	__u16 resv1;
	__u32 imm_data;		/* receive events; host order */
	__u8 pad1;
	__u64 wr_id;		/* send events */
	__u64 conn_handle;
	__u32 byte_len;
	__u32 resv2;
	__u8 pad2[32];
} __attribute__((packed));

/* 65 bytes, not 64: no member of a slot in the ring is reliably aligned. */
struct rv_event {
	__u8 event_type;	/* RV_WC_* */
	struct rv_wc wc;
} __attribute__((packed));

/*
 * The indexes run from 0 to cq_entries - 1, and are equal when the ring is
 * empty. Load tail with acquire ordering, and store head with release ordering.
 * They are volatile because PSM3 polls them with plain accesses.
 */
struct rv_ring_header {
	volatile __u32 head;	/* next slot to read; the process moves it */
	volatile __u32 tail;	/* next slot to fill; the module moves it */
	volatile __u64 overflow_cnt;	/* events lost */
	__u64 pad[6];
	struct rv_event entries[];
};

#define RV_RING_ALLOC_LEN(n) \
	(sizeof(struct rv_ring_header) + sizeof(struct rv_event) * (n))

/* Events stored in this file's ring */
struct rv_event_stats_params_out {
	__u64 send_write_cqe;
	__u64 send_write_cqe_fail;
	__u64 send_write_bytes;
	__u64 recv_write_cqe;
	__u64 recv_write_cqe_fail;
	__u64 recv_write_bytes;
};

/* Why ATTACH, REG_MEM, CONN_CREATE or CONN_CONNECT has failed */

#define RV_REFUSED_ARGUMENT	1	/* no call could succeed with it */
#define RV_REFUSED_STATE	2	/* the file is not ready for this call */
#define RV_REFUSED_UNSUPPORTED	3	/* by the device, or the module's settings */
#define RV_REFUSED_NO_DEVICE	4	/* it is unknown, or has been removed */
#define RV_REFUSED_ADDRESS	5	/* the port does not have that GID */
#define RV_REFUSED_NAMESPACE	6	/* it belongs to another network namespace */
#define RV_REFUSED_MISMATCH	7	/* another rank has asked for something else */
#define RV_REFUSED_MR_SIZE	8	/* max_fmr_size */
#define RV_REFUSED_CACHE_SIZE	9	/* mr_cache_size or gpu_cache_size */
#define RV_REFUSED_MEMLOCK	10	/* RLIMIT_MEMLOCK */
#define RV_REFUSED_CGROUP	11	/* hca_object in rdma.max */
#define RV_REFUSED_LIMIT	12	/* one of rv's own, such as mr_user_limit */
#define RV_REFUSED_PAGES	13	/* the memory cannot be pinned */
#define RV_REFUSED_NO_MEMORY	14	/* the kernel or the memory cgroup has none */
#define RV_REFUSED_DRIVER	15	/* the device is full, or has failed */

/* Which of its numbers a refusal has. Its message gives their unit. */
#define RV_NUMBERS_NONE		0
#define RV_NUMBERS_VALUE	1	/* value alone */
#define RV_NUMBERS_LIMIT	2	/* value is above limit */
#define RV_NUMBERS_EXPECTED	3	/* value must equal limit */

/* All of it is zero if there has been none. */
struct rv_refusal {
	__u64 count;		/* how many there have been; this is the latest */
	__u64 time_ns;		/* since boot */
	__u64 value;
	__u64 limit;
	__u32 numbers;		/* RV_NUMBERS_* */
	__u32 command;		/* the RV_IOCTL_* as it was called */
	__u32 error;		/* a positive errno */
	__u32 cause;		/* RV_REFUSED_* */
	__u32 tid;		/* the thread that was refused, as it knows itself */
	__u32 resv;
	char message[128];	/* one of a fixed set, in words that may change */
};

/* Why a lane has lost its connection, or has not got one */

#define RV_FAULT_UNREACHABLE	1	/* the peer does not answer */
#define RV_FAULT_LOCAL		2	/* this node's port, device or driver */
#define RV_FAULT_PEER		3	/* the peer has reported a fault of its own */
#define RV_FAULT_QP		4	/* any other error of the QP */
#define RV_FAULT_NO_JOB		5	/* the job is not, or no longer, at the peer */
#define RV_FAULT_SETTINGS	6	/* the two ends were started with different ones */
#define RV_FAULT_PROGRAM	7	/* a process has used a bad key or address */

/* All of it is zero if there has been none. */
struct rv_fault {
	__u64 time_ns;		/* since boot */
	__u8 rem_gid[16];	/* this and the next: as in rv_status_conn */
	__u32 rem_lid;
	__u32 cause;		/* RV_FAULT_* */
	char message[160];	/* in words that may change */
};

/*
 * The state of the node, as a series of records. Each belongs to the latest one
 * of its parent's type. Skip unknown types, and the unknown end of a record.
 */
#define RV_STATUS_VERSION 1	/* changes only if such a reader would break */

#define RV_STATUS_NODE		1	/* the first record */
#define RV_STATUS_DEVICE	2
#define RV_STATUS_JOB		3	/* of a device */
#define RV_STATUS_RANK		4	/* of a job */
#define RV_STATUS_CONN		5	/* of a job */
#define RV_STATUS_LANE		6	/* of a connection */
#define RV_STATUS_CACHE		7	/* of a device: a rank in USER mode */
#define RV_STATUS_GPU_CACHE	8	/* of the node */
#define RV_STATUS_FILE		9	/* of the node */
#define RV_STATUS_FAULTS	10	/* of the node */
#define RV_STATUS_SUMMARY	11	/* of a job or a notice; in HISTORY, of the node */
#define RV_STATUS_NOTICE	12	/* of the node, in WATCH */

struct rv_status_record {
	__u32 type;		/* RV_STATUS_* */
	__u32 size;		/* with this header; a multiple of 8 */
};

struct rv_status_node {
	struct rv_status_record record;
	__u32 version;
	__u32 all_users;	/* 1 with CAP_NET_ADMIN; 0 for the caller's own */
	__u64 time_ns;		/* since boot, as is error_time_ns */
	__u64 recoveries;	/* of any user's lanes, since the module loaded */
	__u64 failures;		/* likewise: for good, other than by a close */
	__u64 killed_ranks;	/* likewise: those that a signal has ended */
	__u64 mr_user_limit;	/* that parameter, in bytes */
};

struct rv_status_device {
	struct rv_status_record record;
	char name[RV_MAX_DEV_NAME_LEN];
};

struct rv_status_job {
	struct rv_status_record record;
	__u64 id;		/* never used again, like a rank's */
	__u8 loc_gid[16];
	__u32 uid;		/* uids and pids are of the caller's namespaces */
	__u32 q_depth;
	__u32 reconnect_timeout;
	__u32 hb_interval;
	__u32 port_num;
	__u32 num_conn;
};

struct rv_status_rank {
	struct rv_status_record record;
	__u64 id;
	char comm[16];		/* at the time of RV_IOCTL_ATTACH */
	__u32 pid;		/* 0 if the caller cannot see it */
	__u32 uid;
	__u32 rv_index;
	__u32 held;		/* events that wait for room in the ring */
	__u64 overflow_cnt;
	struct rv_cache_stats_params_out cache;
	struct rv_event_stats_params_out events;
};

/* A file in GPU_ONLY mode has no other record. */
struct rv_status_gpu_cache {
	struct rv_status_record record;
	__u64 id;		/* this and the next three: as in rv_status_rank */
	char comm[16];
	__u32 pid;
	__u32 uid;
	struct rv_gpu_cache_stats_params_out cache;
};

struct rv_status_conn {
	struct rv_status_record record;
	__u64 id;		/* conn_handle: unique within the job */
	__u8 rem_gid[16];	/* zero where there is no GRH */
	__u32 rem_lid;		/* zero where there is one */
	__u32 resv;
};

#define RV_LANE_INIT		0
#define RV_LANE_WAITING		1
#define RV_LANE_RESOLVING	2
#define RV_LANE_CONNECTING	3
#define RV_LANE_CONNECTED	4
#define RV_LANE_DISCONNECTING	5
#define RV_LANE_DELAY		6
#define RV_LANE_ERROR		7
#define RV_LANE_CLOSED		8	/* by either end, in good order */

#define RV_LANE_FEATURE_CREDITS	(1U << 0)

struct rv_status_lane {
	struct rv_status_record record;
	__u32 state;		/* RV_LANE_INIT and so on */
	__u32 features;		/* RV_LANE_FEATURE_*, as agreed with the peer */
	__u64 error_time_ns;	/* 0 if there has been no error */
	char error[96];		/* the last one, in words that may change */
	struct rv_conn_get_stats_params_out stats;
	/* A sample of the writes that succeeded, from the QP's post to completion */
	__u64 timed_writes;
	__u64 write_time_ns;	/* of all of those together */
	__u64 max_write_time_ns;
};

#define RV_FILE_CALLER		(1U << 0)	/* it is making this call */
#define RV_FILE_WATCHING	(1U << 1)	/* RV_IOCTL_WATCH */

/* An open file. Each keeps the module loaded. */
struct rv_status_file {
	struct rv_status_record record;
	__u64 id;		/* as in rv_status_rank; 0 unless it has attached */
	char comm[16];		/* this and the next two: of whoever opened it */
	__u32 pid;
	__u32 uid;
	__u32 flags;		/* RV_FILE_* */
	__u32 resv;
	struct rv_refusal refusal;
};

#define RV_MAX_FAULT_PEERS 256

/*
 * The lanes of any user that have recovered or failed for one cause. There is a
 * record for each cause, with all peers together. CAP_NET_ADMIN also gets the
 * RV_MAX_FAULT_PEERS pairs of a peer and a cause that were counted most lately.
 */
struct rv_status_faults {
	struct rv_status_record record;
	__u8 rem_gid[16];	/* this and the next: both zero for all peers */
	__u32 rem_lid;
	__u32 cause;		/* RV_FAULT_* */
	__u64 recoveries;
	__u64 failures;
	__u64 recovery_time_ns;	/* of the latest, since boot; 0 if none */
	__u64 failure_time_ns;
};

#define RV_SUMMARY_DEVICE_REMOVED (1U << 0)

/* What is remembered of a job. */
struct rv_status_summary {
	struct rv_status_record record;
	__u64 id;		/* this and the next three: as in rv_status_job */
	__u8 loc_gid[16];
	__u32 uid;
	__u32 port_num;
	char device[RV_MAX_DEV_NAME_LEN];
	char comm[16];		/* this and the next: of its first rank */
	char cgroup[256];	/* cut short if need be */
	__u64 start_time_ns;	/* since boot */
	__u64 end_time_ns;	/* 0 while it runs */
	__u32 flags;		/* RV_SUMMARY_* */
	__u32 ranks;		/* that have ever attached */
	__u64 max_pinned;	/* bytes of host memory, of all ranks at once */
	/* Of each connection as it began to close, so of all once the job has ended */
	__u64 connections;
	__u64 sent_writes;
	__u64 sent_bytes;
	__u64 failed_writes;
	__u64 recv_writes;
	__u64 recv_bytes;
	__u64 recoveries;	/* of lanes, as in rv_status_node */
	__u64 failures;
	__u32 killed_ranks;
	__u32 kill_signal;	/* this and the next: of the first of those */
	__u64 kill_time_ns;
	struct rv_fault first_failure;	/* for good */
	struct rv_fault last_fault;	/* the latest that a lane tried to recover from */
	struct rv_refusal refusal;	/* of any attached rank; a routine one hides no other */
};

#define RV_NOTICE_STARTED	1
#define RV_NOTICE_ENDED		2
#define RV_NOTICE_RECOVERED	3	/* all lanes to a peer are back */
#define RV_NOTICE_FAILED	4	/* the first lane to a peer, for good */

/* Something that has happened to the job whose summary follows. */
struct rv_status_notice {
	struct rv_status_record record;
	__u64 time_ns;		/* since boot */
	__u64 lost;		/* notices that this file has missed, in all */
	__u32 kind;		/* RV_NOTICE_* */
	__u32 resv;
	struct rv_fault fault;	/* for the last two kinds */
};

/* A buffer for WATCH must be at least so long. */
#define RV_MIN_WATCH_SIZE 4096

/*
 * Each call returns the length of its series. STATUS and HISTORY store it only
 * if it fits. WATCH takes as many waiting notices as fit, and never waits: its
 * first call subscribes the file, which poll(2) then finds readable while any
 * wait. A file cannot both watch and attach.
 */
struct rv_status_params {
	__u64 buffer;		/* address */
	__u32 size;
	__u32 flags;
};

/* Commands. A suffix _Rn marks the form that was last used by ABI 1.n. */

#define RV_MAGIC 0x1b	/* shared with the rest of RDMA */

#define RV_IOCTL_ATTACH		_IOWR(RV_MAGIC, 0xf1, struct rv_attach_params)
#define RV_IOCTL_ATTACH_R5	_IOWR(RV_MAGIC, 0xf1, struct rv_attach_params_r5)
#define RV_IOCTL_REG_MEM	_IOWR(RV_MAGIC, 0xf3, struct rv_mem_params)
#define RV_IOCTL_REG_MEM_R4	_IOWR(RV_MAGIC, 0xf3, struct rv_mem_params_r4)
#define RV_IOCTL_REG_MEM_R1	_IOWR(RV_MAGIC, 0xf3, struct rv_mem_params_r1)
#define RV_IOCTL_DEREG_MEM	_IOW(RV_MAGIC, 0xf4, struct rv_dereg_params_in)
#define RV_IOCTL_EVICT		_IOWR(RV_MAGIC, 0xf6, struct rv_evict_params)
#define RV_IOCTL_GET_CACHE_STATS \
	_IOR(RV_MAGIC, 0xf7, struct rv_cache_stats_params_out)
#define RV_IOCTL_CONN_CREATE \
	_IOWR(RV_MAGIC, 0xf8, struct rv_conn_create_params)
#define RV_IOCTL_CONN_CONNECT \
	_IOW(RV_MAGIC, 0xf9, struct rv_conn_connect_params_in)
/* Returns 1 once connected, and 0 before. */
#define RV_IOCTL_CONN_CONNECTED \
	_IOW(RV_MAGIC, 0xfa, struct rv_conn_connected_params_in)
#define RV_IOCTL_POST_RDMA_WR_IMMED \
	_IOWR(RV_MAGIC, 0xfb, struct rv_post_write_params)
#define RV_IOCTL_CAPABILITY	_IOWR(RV_MAGIC, 0xfc, struct rv_capability_params)
#define RV_IOCTL_QUERY_R2	_IOR(RV_MAGIC, 0xfc, struct rv_capability_params)
#define RV_IOCTL_CONN_GET_STATS \
	_IOWR(RV_MAGIC, 0xfd, struct rv_conn_get_stats_params)
#define RV_IOCTL_GET_EVENT_STATS \
	_IOR(RV_MAGIC, 0xfe, struct rv_event_stats_params_out)
#define RV_IOCTL_CONN_GET_CONN_COUNT \
	_IOWR(RV_MAGIC, 0xff, struct rv_conn_get_conn_count_params)

/* With RV_CAP_GPU_DIRECT. Number 0xee had a meaning up to GPU ABI 1.1. */
#define RV_IOCTL_GPU_PIN_MMAP	_IOWR(RV_MAGIC, 0xf5, struct rv_gpu_mem_params)
#define RV_IOCTL_GPU_PIN_MMAP_R0 \
	_IOWR(RV_MAGIC, 0xf5, struct rv_gpu_mem_params_r0)
#define RV_IOCTL_GPU_GET_CACHE_STATS \
	_IOR(RV_MAGIC, 0xef, struct rv_gpu_cache_stats_params_out)

/* Extensions: test the matching RV_CAP_* bit first. */
#define RV_IOCTL_POST_BATCH	_IOW(RV_MAGIC, 0xd0, struct rv_post_batch_params)
#define RV_IOCTL_CONN_RELEASE	_IOW(RV_MAGIC, 0xd1, struct rv_conn_release_params)
#define RV_IOCTL_STATUS		_IOW(RV_MAGIC, 0xd2, struct rv_status_params)
#define RV_IOCTL_GET_REFUSAL	_IOR(RV_MAGIC, 0xd3, struct rv_refusal)
#define RV_IOCTL_HISTORY	_IOW(RV_MAGIC, 0xd4, struct rv_status_params)
#define RV_IOCTL_WATCH		_IOW(RV_MAGIC, 0xd5, struct rv_status_params)

/* The names that libfabric 1.18 and older use. */
#define RV_IOCTL_QUERY		RV_IOCTL_QUERY_R2
#define rv_query_params_out	rv_capability_params

#endif /* _UAPI_RDMA_RV_USER_IOCTLS_H */
