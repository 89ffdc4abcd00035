// SPDX-License-Identifier: GPL-2.0

//! Holds the header to the layouts that clients built for Intel's module use. The module, this
//! crate and the selftests all follow the header, so nothing else would notice a member that moved.

use super::*;
use std::mem::offset_of;

macro_rules! assert_layout {
    ($($type:ident $size:literal { $($member:ident $offset:literal)* })*) => {$(
        assert_eq!(size_of::<$type>(), $size, stringify!($type));
        $(assert_eq!(offset_of!($type, $member), $offset, stringify!($type.$member));)*
    )*};
}

#[test]
fn attaching() {
    assert_layout! {
        rv_capability_params 64 { major_rev 0 minor_rev 2 capability 8 resv2 16 }
        rv_attach_params_in 160 {
            dev_name 0 mr_cache_size 64 rdma_mode 68 port_num 69 num_conn 70 loc_addr 72
            index_bits 76 loc_gid_index 78 loc_gid 80 job_key 96 job_key_len 112 service_id 120
            context 128 cq_entries 136 q_depth 140 reconnect_timeout 144 hb_interval 148
            fr_page_list_len 152
        }
        rv_attach_params_in_r5 152 {
            dev_name 0 mr_cache_size 64 rdma_mode 68 port_num 69 num_conn 70 loc_addr 72
            index_bits 76 loc_gid_index 78 loc_gid 80 job_key 96 job_key_len 112 service_id 120
            context 128 cq_entries 136 q_depth 140 reconnect_timeout 144 hb_interval 148
        }
        rv_attach_params_out 24 {
            rv_index 0 mr_cache_size 4 q_depth 8 reconnect_timeout 12 max_fmr_size 16
        }
    }
}

#[test]
fn memory() {
    assert_layout! {
        rv_mem_params_in 64 { ibv_pd_handle 0 cmd_fd_int 4 addr 8 length 16 access 24 ulen 32 udata 40 }
        rv_mem_params_in_r4 56 { ibv_pd_handle 0 cmd_fd_int 4 addr 8 length 16 access 24 ulen 32 udata 40 }
        rv_mem_params_in_r1 48 { ibv_pd_handle 0 cmd_fd_int 4 addr 8 length 16 access 24 ulen 32 udata 40 }
        rv_mem_params_out 24 { mr_handle 0 iova 8 lkey 16 rkey 20 }
        rv_dereg_params_in 32 { mr_handle 0 addr 8 length 16 access 24 }
        rv_evict_params_in 32 { type_ 0 __bindgen_anon_1 8 }
        rv_evict_search 24 { addr 0 length 8 access 16 }
        rv_evict_amount 24 { bytes 0 count 8 }
        rv_evict_params_out 16 { bytes 0 count 8 }
        rv_cache_stats_params_out 112 {
            cache_size 0 max_cache_size 8 limit_cache_size 16 count 20 max_count 24 inuse 28
            max_inuse 32 inuse_bytes 40 max_inuse_bytes 48 max_refcount 56 hit 64 miss 72 full 80
            failed 88 remove 96 evict 104
        }
    }
}

#[test]
fn connections() {
    assert_layout! {
        rv_conn_create_params_in 48 { ah 0 rem_addr 32 context 40 }
        rv_conn_create_params_out 16 { handle 0 conn_handle 8 }
        rv_conn_connect_params_in 72 { handle 0 path 8 }
        rv_conn_connected_params_in 8 { handle 0 }
        rv_conn_get_conn_count_params_in 16 { handle 0 index 8 }
        rv_conn_get_conn_count_params_out 4 { count 0 }
        rv_conn_get_stats_params_in 16 { handle 0 index 8 }
        rv_conn_get_stats_params_out 312 {
            index 0 flags 1 num_conn 4 req_error 8 req_recv 12 rep_error 16 rep_recv 20 rtu_recv 24
            established 28 dreq_error 32 dreq_recv 36 drep_recv 40 timewait 44 mra_recv 48
            rej_recv 52 lap_error 56 lap_recv 60 apr_recv 64 unexp_event 68 req_sent 72 rep_sent 76
            rtu_sent 80 rej_sent 84 dreq_sent 88 drep_sent 92 wait_time 96 resolve_time 104
            connect_time 112 connected_time 120 resolve 128 resolve_fail 132 conn_recovery 136
            rewait_time 144 reresolve_time 152 reconnect_time 160 max_rewait_time 168
            max_reresolve_time 176 max_reconnect_time 184 reresolve 192 reresolve_fail 196
            post_write 200 post_write_fail 208 post_write_bytes 216 outstand_send_write 224
            send_write_cqe 232 send_write_cqe_fail 240 recv_write_cqe 248 recv_write_bytes 256
            recv_cqe_fail 264 post_hb 272 post_hb_fail 280 send_hb_cqe 288 send_hb_cqe_fail 296
            recv_hb_cqe 304
        }
    }
}

#[test]
fn writes_and_events() {
    assert_layout! {
        rv_post_write_params_in 80 {
            handle 0 loc_addr 8 loc_mr_handle 16 loc_mr_addr 24 loc_mr_length 32 loc_mr_access 40
            rkey 44 rem_addr 48 length 56 wr_id 64 immed 72
        }
        rv_post_write_params_out 8 { sconn_index 0 conn_count 4 }
        rv_ring_header 64 { head 0 tail 4 overflow_cnt 8 entries 64 }
        rv_event 65 { event_type 0 wc 1 }
        rv_wc 64 { status 0 imm_data 3 wr_id 8 conn_handle 16 byte_len 24 }
        rv_event_stats_params_out 48 {
            send_write_cqe 0 send_write_cqe_fail 8 send_write_bytes 16
            recv_write_cqe 24 recv_write_cqe_fail 32 recv_write_bytes 40
        }
    }
}

/// These are our own, and as fixed as the others.
#[test]
fn extensions() {
    assert_eq!(RV_IOCTL_POST_BATCH, 0x4018_1bd0);
    assert_eq!(RV_IOCTL_CONN_RELEASE, 0x4010_1bd1);
    assert_layout! {
        rv_post_batch_params 24 { writes 0 results 8 count 16 flags 20 }
        rv_batch_write 56 {
            handle 0 mr_handle 8 loc_addr 16 rem_addr 24 wr_id 32 length 40 rkey 44 immed 48 flags 52
        }
        rv_batch_result 16 { error 0 sconn_index 4 conn_count 8 reserved 12 }
        rv_conn_release_params 16 { handle 0 flags 8 reserved 12 }
    }
}

#[test]
fn gpu_memory() {
    assert_eq!(RV_IOCTL_GPU_PIN_MMAP, 0xc020_1bf5);
    assert_eq!(RV_IOCTL_GPU_PIN_MMAP_R0, 0xc018_1bf5);
    assert_eq!(RV_IOCTL_GPU_GET_CACHE_STATS, 0x81b0_1bef);
    assert_layout! {
        rv_attach_params_out_gpu 32 {
            rv_index 0 mr_cache_size 4 q_depth 8 reconnect_timeout 12 gpu_cache_size 16
            max_fmr_size 24
        }
        rv_gpu_mem_params_in 32 { gpu_buf_size 0 gpu_buf_addr 8 access 16 ipc_handle 20 alloc_id 24 }
        rv_gpu_mem_params_out 16 { host_buf_addr 0 phys_addr 8 }
        rv_gpu_cache_stats_params_out 432 {
            cache_size 0 cache_size_reg 8 cache_size_mmap 16 cache_size_both 24 max_cache_size 32
            limit_cache_size 64 count 68 max_count 84 inuse 100 max_inuse 116 max_refcount 132
            inuse_bytes 152 max_inuse_bytes 184 hit 216 hit_reg 224 hit_add_reg 232 hit_mmap 240
            hit_add_mmap 248 miss 256 full 280 failed_pin 304 failed_reg 312 failed_mmap 320
            remove 328 evict 360 inval_mr 392 post_write 400 post_write_bytes 408
            gpu_post_write 416 gpu_post_write_bytes 424
        }
    }
}

#[test]
fn padding_keeps_its_names_beside_those_for_gpus() {
    assert_layout! {
        rv_capability_params 64 { pad 4 }
        rv_attach_params_in 160 { pad 116 }
        rv_attach_params_in_r5 152 { pad 116 }
        rv_mem_params_in 64 { pad 28 pad2 48 pad3 56 }
    }
    let version = rv_capability_params::default().with_gpu_version(0x0101, 0x0505);
    assert_eq!(version.pad.to_ne_bytes(), [1, 1, 5, 5]);
    assert_eq!(rv_attach_params_in::default().with_gpu_cache_size(7).pad, 7);
    let expected = rv_mem_params_in {
        pad: 1,
        pad2: 2,
        pad3: 3,
        ..Default::default()
    };
    assert_eq!(
        rv_mem_params_in::default().with_allocation(1, 2, 3),
        expected
    );
}
