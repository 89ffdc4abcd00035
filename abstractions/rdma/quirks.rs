// SPDX-License-Identifier: GPL-2.0

//! Where drivers differ in ways that verbs does not report. No other file asks which driver it is.

use crate::abstractions::bindings;

/// What is known of a device's driver.
#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    /// The longest page list that a fast registration gets right, whatever the device claims.
    pub(crate) max_fast_reg_pages: u32,
    /// The same in a process's PD.
    pub(crate) max_user_pd_fast_reg_pages: u32,
    /// A local invalidation can complete while a peer's write is still being copied. Only
    /// deregistration waits for that.
    pub(crate) invalidation_leaves_copies_running: bool,
    /// Having no MR left gives `EINVAL`.
    pub(crate) calls_exhaustion_invalid: bool,
    /// Completions are reported by the thread that does the device's work, not by an interrupt.
    pub(crate) reports_completions_from_thread: bool,
    /// Packets need routes and a qdisc, which return under the RTNL after the port is active again.
    pub(crate) sends_through_network_stack: bool,
    /// Flush completions that it makes in software stay in the CQ when their QP is destroyed, and
    /// polling them reads that QP.
    pub(crate) completions_outlive_qp: bool,
    /// A QP's minimum RNR timer may be the device's own, whatever is asked for.
    pub(crate) ignores_rnr_timer: bool,
    /// In a kernel PD, remote key 0 names any kernel address.
    pub(crate) key_zero_reaches_all_memory: bool,
}

impl Quirks {
    /// # Safety
    ///
    /// `device` must be registered.
    pub(super) unsafe fn of(device: *mut bindings::ib_device) -> Self {
        // SAFETY: The device is valid, and so is its first port.
        let (driver, is_software, is_roce) = unsafe {
            (
                (*device).ops.driver_id,
                bindings::ib_uses_virt_dma(device),
                bindings::rdma_protocol_roce(device, bindings::rdma_start_port(device)),
            )
        };
        Self {
            max_fast_reg_pages: match driver {
                // It may give a longer list two levels, but tells the device that it has one.
                bindings::RDMA_DRIVER_IRDMA => 512,
                _ => u32::MAX,
            },
            max_user_pd_fast_reg_pages: match driver {
                // It reads a longer list with the PD's DMA key, which only a kernel PD has.
                bindings::RDMA_DRIVER_MLX5 => 8,
                _ => u32::MAX,
            },
            invalidation_leaves_copies_running: is_software,
            calls_exhaustion_invalid: driver == bindings::RDMA_DRIVER_RXE,
            reports_completions_from_thread: is_software,
            sends_through_network_stack: is_software && is_roce,
            completions_outlive_qp: driver == bindings::RDMA_DRIVER_IRDMA,
            // Up to the E810, that is.
            ignores_rnr_timer: driver == bindings::RDMA_DRIVER_IRDMA,
            // That is rdmavt, under hfi1 and qib.
            key_zero_reaches_all_memory: is_software && !is_roce,
        }
    }
}
