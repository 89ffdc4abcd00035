/* SPDX-License-Identifier: GPL-2.0 */
/* The tracepoints that trace.rs calls. None may record a job key or an rkey. */

/* The name rv belongs to runtime verification. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM rdma_rv

#if !defined(_RDMA_RV_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _RDMA_RV_TRACE_H

#include <linux/tracepoint.h>
#include <trace/misc/rdma.h>

#define RV_LANE_FIELDS	__field(u64, job) __field(u64, conn) __field(u8, lane)
#define RV_LANE_ASSIGN \
	(__entry->job = job, __entry->conn = conn, __entry->lane = lane)
#define RV_LANE_FORMAT	"job=%llu conn=%llu lane=%u"
#define RV_LANE_VALUES	__entry->job, __entry->conn, __entry->lane

TRACE_EVENT(rv_lane_state,
	TP_PROTO(u64 job, u64 conn, u8 lane, const char *peer, const char *from,
		 const char *to, const char *cause),
	TP_ARGS(job, conn, lane, peer, from, to, cause),
	TP_STRUCT__entry(
		RV_LANE_FIELDS
		__string(peer, peer)
		__string(from, from)
		__string(to, to)
		__string(cause, cause)
	),
	TP_fast_assign(
		RV_LANE_ASSIGN;
		__assign_str(peer);
		__assign_str(from);
		__assign_str(to);
		__assign_str(cause);
	),
	TP_printk(RV_LANE_FORMAT " peer=%s from=%s to=%s cause=%s",
		  RV_LANE_VALUES, __get_str(peer), __get_str(from),
		  __get_str(to), __get_str(cause))
);

DECLARE_EVENT_CLASS(rv_cm_class,
	TP_PROTO(u64 job, u64 conn, u8 lane, const char *message),
	TP_ARGS(job, conn, lane, message),
	TP_STRUCT__entry(
		RV_LANE_FIELDS
		__string(message, message)
	),
	TP_fast_assign(
		RV_LANE_ASSIGN;
		__assign_str(message);
	),
	TP_printk(RV_LANE_FORMAT " message=%s", RV_LANE_VALUES,
		  __get_str(message))
);

#define RV_CM_EVENT(name)						\
	DEFINE_EVENT(rv_cm_class, name,					\
		TP_PROTO(u64 job, u64 conn, u8 lane, const char *message), \
		TP_ARGS(job, conn, lane, message))

RV_CM_EVENT(rv_cm_send);
RV_CM_EVENT(rv_cm_receive);

TRACE_EVENT(rv_cm_refuse,
	TP_PROTO(const char *peer, const char *reason),
	TP_ARGS(peer, reason),
	TP_STRUCT__entry(
		__string(peer, peer)
		__string(reason, reason)
	),
	TP_fast_assign(
		__assign_str(peer);
		__assign_str(reason);
	),
	TP_printk("peer=%s reason=%s", __get_str(peer), __get_str(reason))
);

TRACE_EVENT(rv_post,
	TP_PROTO(u64 job, u64 conn, u8 lane, u64 wr_id, u32 len, u32 imm),
	TP_ARGS(job, conn, lane, wr_id, len, imm),
	TP_STRUCT__entry(
		RV_LANE_FIELDS
		__field(u32, len)
		__field(u64, wr_id)
		__field(u32, imm)
	),
	TP_fast_assign(
		RV_LANE_ASSIGN;
		__entry->len = len;
		__entry->wr_id = wr_id;
		__entry->imm = imm;
	),
	TP_printk(RV_LANE_FORMAT " wr_id=0x%llx len=%u imm=0x%x",
		  RV_LANE_VALUES, __entry->wr_id, __entry->len, __entry->imm)
);

TRACE_EVENT(rv_send_done,
	TP_PROTO(u64 job, u64 conn, u8 lane, u64 wr_id, u32 len, u8 status),
	TP_ARGS(job, conn, lane, wr_id, len, status),
	TP_STRUCT__entry(
		RV_LANE_FIELDS
		__field(u8, status)
		__field(u32, len)
		__field(u64, wr_id)
	),
	TP_fast_assign(
		RV_LANE_ASSIGN;
		__entry->status = status;
		__entry->len = len;
		__entry->wr_id = wr_id;
	),
	TP_printk(RV_LANE_FORMAT " wr_id=0x%llx len=%u status=%s",
		  RV_LANE_VALUES, __entry->wr_id, __entry->len,
		  rdma_show_wc_status(__entry->status))
);

TRACE_EVENT(rv_receive,
	TP_PROTO(u64 job, u64 conn, u8 lane, u32 len, u32 imm),
	TP_ARGS(job, conn, lane, len, imm),
	TP_STRUCT__entry(
		RV_LANE_FIELDS
		__field(u32, len)
		__field(u32, imm)
	),
	TP_fast_assign(
		RV_LANE_ASSIGN;
		__entry->len = len;
		__entry->imm = imm;
	),
	TP_printk(RV_LANE_FORMAT " len=%u imm=0x%x", RV_LANE_VALUES,
		  __entry->len, __entry->imm)
);

DECLARE_EVENT_CLASS(rv_cache_class,
	TP_PROTO(u64 rank, u64 start, u64 len),
	TP_ARGS(rank, start, len),
	TP_STRUCT__entry(
		__field(u64, rank)
		__field(u64, start)
		__field(u64, len)
	),
	TP_fast_assign(
		__entry->rank = rank;
		__entry->start = start;
		__entry->len = len;
	),
	TP_printk("rank=%llu start=0x%llx len=%llu", __entry->rank,
		  __entry->start, __entry->len)
);

#define RV_CACHE_EVENT(name)						\
	DEFINE_EVENT(rv_cache_class, name,				\
		TP_PROTO(u64 rank, u64 start, u64 len),			\
		TP_ARGS(rank, start, len))

RV_CACHE_EVENT(rv_cache_hit);
RV_CACHE_EVENT(rv_cache_miss);
RV_CACHE_EVENT(rv_cache_evict);
RV_CACHE_EVENT(rv_cache_invalidate);

#endif /* _RDMA_RV_TRACE_H */

#undef TRACE_INCLUDE_PATH
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
