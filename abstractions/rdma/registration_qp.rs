// SPDX-License-Identifier: GPL-2.0

//! Fast registration on a queue pair of its own, so that it does not wait behind payload.
//!
//! C header: `include/rdma/ib_verbs.h`

use super::{
    address::Address,
    cq::{RawCq, Status},
    mr::{Access, FastMr, MappedPages, PageRegion, Region},
    pd::ProtectionDomain,
    qp::{Depth, RawQp},
};
use crate::abstractions::{bindings, shared::Shared, wait::TimedCompletion};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    time::{Delta, Instant, Monotonic},
};

/// A device that is being reset completes nothing, and its removal waits for the caller.
pub(super) const REMOVAL_CHECK: Delta = Delta::from_millis(200);

/// A local operation usually ends within this, which is less than an interrupt and a wake-up cost.
const POLLING: Delta = Delta::from_micros(10);

/// A queue pair that is connected to itself, and carries one local operation at a time.
///
/// One failed operation breaks it for good. Everything here sleeps, and so does dropping it.
///
/// # Invariants
///
/// Between calls, `qp` is either ready to send and idle, or gone.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{
///     interval_tree::Interval,
///     rdma::{
///         mr::{Access, FastMr, MappedPages, PageRegion},
///         pd::ProtectionDomain,
///         registration_qp::RegistrationQp,
///     },
///     shared::Shared,
///     user_pages::{MemlockCharge, PinnedPages},
/// };
///
/// /// Lets peers write to whole pages of the calling process, under the region's remote key.
/// fn expose(
///     qp: &mut RegistrationQp,
///     pd: &Shared<ProtectionDomain>,
///     range: Interval,
/// ) -> Result<PageRegion> {
///     let pinned = PinnedPages::new(MemlockCharge::new(range).ok_or(ENOMEM)?, true)?;
///     let mr = FastMr::new(pd, pinned.ids().len().try_into()?)?;
///     qp.register(mr, MappedPages::new(pd.device(), pinned, Access::REMOTE_WRITE)?)
/// }
///
/// /// Dropping the region would end the access too, but would not leave an MR for the next.
/// fn withdraw(qp: &mut RegistrationQp, region: PageRegion) -> Option<FastMr> {
///     qp.invalidate(region)
/// }
/// ```
pub(crate) struct RegistrationQp {
    // Dropped in this order.
    qp: Option<RawQp>,
    cq: RawCq,
    done: Pin<KBox<TimedCompletion>>,
    timeout: Delta,
}

impl RegistrationQp {
    /// Creates one for `pd`. It sends no packet, but has to have an `address`.
    ///
    /// An operation that takes longer than `timeout` fails. One that meets the removal gives `ENXIO`.
    pub(crate) fn new(
        pd: &Shared<ProtectionDomain>,
        address: &Address,
        timeout: Delta,
    ) -> Result<Self> {
        /// # Safety
        ///
        /// `done` must be a live `TimedCompletion`.
        unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, done: *mut c_void) {
            // SAFETY: Guaranteed by the caller.
            unsafe { &*done.cast::<TimedCompletion>() }.complete();
        }

        if pd.device().is_being_removed() {
            return Err(ENXIO);
        }
        let done = KBox::pin_init(TimedCompletion::new(), GFP_KERNEL_ACCOUNT)?;
        let context = ptr::from_ref::<TimedCompletion>(&done).cast();
        // SAFETY: `done` is dropped after `cq`, here and in the result.
        let cq = unsafe { RawCq::new(pd.device(), 2, 0, on_completion, None, context) }?;
        let depth = Depth {
            sends: 1,
            receives: 1,
        };
        // SAFETY: `cq` is dropped after `qp`, here and in the result. There is no handler.
        let qp = unsafe { RawQp::new(pd, &cq, depth, None, ptr::null()) }?;
        connect_to_itself(&qp, address)?;
        // INVARIANT: It is in RTS, with nothing posted.
        Ok(Self {
            qp: Some(qp),
            cq,
            done,
            timeout,
        })
    }

    /// Whether an operation has failed.
    pub(crate) fn is_broken(&self) -> bool {
        self.qp.is_none()
    }

    /// Makes `pages` accessible through `mr`, under its next key.
    pub(crate) fn register(&mut self, mr: FastMr, pages: MappedPages) -> Result<PageRegion> {
        let region = PageRegion::prepare(mr, pages)?;
        // SAFETY: The region's MR has just been loaded, with pages that are pinned for that access.
        unsafe { self.activate(region.mr(), &region, region.access()) }?;
        Ok(region)
    }

    /// Makes the keys of `region` valid. They may be so even after an error.
    ///
    /// # Safety
    ///
    /// `region` must come from the last load of `mr`, whose memory must allow `access`.
    pub(super) unsafe fn activate(
        &mut self,
        mr: &FastMr,
        region: &Region,
        access: Access,
    ) -> Result {
        let request = bindings::ib_reg_wr {
            wr: signalled(bindings::IB_WR_REG_MR),
            mr: mr.as_raw(),
            key: region.remote_key(),
            access: access.bits(),
        };
        // SAFETY: It is a whole `REG_MR` request for `region`.
        unsafe { self.execute(ptr::from_ref(&request).cast(), region) }
    }

    /// Kills the keys of `region` and unpins its pages. Returns its MR if that can be used again.
    pub(crate) fn invalidate(&mut self, region: PageRegion) -> Option<FastMr> {
        if !region.is_recyclable() {
            return None;
        }
        let mut request = signalled(bindings::IB_WR_LOCAL_INV);
        request.ex.invalidate_rkey = region.remote_key();
        // SAFETY: It is a whole `LOCAL_INV` request for `region`.
        unsafe { self.execute(&request, &region) }.ok()?;
        // SAFETY: The key has just been invalidated, and the region is recyclable.
        Some(unsafe { region.recycle() })
    }

    /// Posts a request and waits for it. The device has finished with it even on an error.
    ///
    /// # Safety
    ///
    /// `request` must be one well-formed, signalled request that touches only `region`.
    unsafe fn execute(&mut self, request: *const bindings::ib_send_wr, region: &Region) -> Result {
        // INVARIANT: It is put back only on success, and destroyed otherwise.
        let qp = self.qp.take().ok_or(EIO)?;
        if !Shared::ptr_eq(qp.pd(), region.pd()) {
            return Err(EINVAL);
        }
        // SAFETY: The queue pair is ready, and the caller answers for the request.
        to_result(unsafe { bindings::ib_post_send(qp.as_raw(), request, ptr::null_mut()) })?;

        let mut buffer = [bindings::ib_wc::default()];
        let start = Instant::<Monotonic>::now();
        let status = loop {
            if let [completion] = self.cq.poll(&mut buffer) {
                break completion.status();
            }
            if self.cq.device().is_being_removed() {
                return Err(ENXIO);
            }
            let left = self.timeout - start.elapsed();
            if left.is_negative() {
                return Err(ETIMEDOUT);
            }
            if self.timeout - left < POLLING {
                if self.cq.device().quirks().reports_completions_from_thread {
                    // SAFETY: This may sleep. The device's thread may need this very CPU.
                    unsafe { kernel::bindings::yield_() };
                }
            } else if !self.cq.arm() {
                // A stale signal only costs one more turn.
                self.done.wait(left.min(REMOVAL_CHECK));
            }
        };
        if status != Status::SUCCESS {
            return Err(EIO);
        }
        self.qp = Some(qp);
        Ok(())
    }
}

fn signalled(opcode: bindings::ib_wr_opcode) -> bindings::ib_send_wr {
    bindings::ib_send_wr {
        opcode,
        send_flags: bindings::IB_SEND_SIGNALED as c_int,
        ..Default::default()
    }
}

/// Takes `qp` from RESET to RTS, with itself as its peer.
fn connect_to_itself(qp: &RawQp, address: &Address) -> Result {
    use bindings::*;

    if !address.device().is(qp.pd().device()) {
        return Err(EINVAL);
    }
    let (device, port) = (address.device().as_raw(), address.port());
    let entry = address.entry()?;
    let link = address.link()?;

    let mut attr = ib_qp_attr {
        port_num: port,
        qp_access_flags: 0,
        path_mtu: link.mtu.into(),
        dest_qp_num: qp.number(),
        min_rnr_timer: 14,
        timeout: 14,
        ..Default::default()
    };
    let vector = &mut attr.ah_attr;
    vector.port_num = port;
    // SAFETY: An address has a valid device and port.
    vector.type_ = unsafe { rdma_ah_find_type(device, port) };
    // RoCE needs a GRH, and so do the virtual ports of InfiniBand.
    vector.ah_flags = IB_AH_GRH as u8;
    vector.grh.sgid_attr = entry.as_raw();
    // SAFETY: `entry` holds the GID entry.
    vector.grh.sgid_index = unsafe { (*entry.as_raw()).index }.try_into()?;
    vector.grh.dgid = address.gid().to_raw();
    vector.grh.hop_limit = u8::MAX;
    if address.is_roce() {
        // SAFETY: As above, and `dmac` has room for a MAC address.
        to_result(unsafe {
            let mac = &raw mut vector.__bindgen_anon_1.roce.dmac;
            rdma_read_gid_l2_fields(entry.as_raw(), ptr::null_mut(), mac.cast())
        })?;
    } else {
        // SAFETY: The vector's type has been set.
        unsafe { rdma_ah_set_dlid(vector, link.lid) };
    }

    let init = IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS;
    let peer = IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN;
    let receive = IB_QP_RQ_PSN | IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER;
    let send = IB_QP_SQ_PSN | IB_QP_MAX_QP_RD_ATOMIC;
    let retry = IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY;
    for (state, mask) in [
        (IB_QPS_INIT, init),
        (IB_QPS_RTR, peer | receive),
        (IB_QPS_RTS, send | retry),
    ] {
        attr.qp_state = state;
        // SAFETY: The vector's GID entry is `entry`.
        unsafe { qp.modify(&mut attr, IB_QP_STATE | mask) }?;
    }
    Ok(())
}
