// SPDX-License-Identifier: GPL-2.0

//! Completing a path with what only the network knows: the peer's MAC address on RoCE, and its
//! LID on InfiniBand.
//!
//! C header: `include/rdma/ib_addr.h`

use super::{
    address::{Address, GidEntry},
    device::Device,
    path::Path,
    path_query::PathQuery,
};
use crate::abstractions::{actor::Waker, bindings};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
    task::might_sleep,
    types::Opaque,
};

/// A path that a REQ can be sent on. Dropping never sleeps.
///
/// # Invariants
///
/// `record` is made from a valid [`Path`], and `source` is an entry of `device`.
pub(crate) struct Route {
    pub(super) record: bindings::sa_path_rec,
    pub(super) source: GidEntry,
    pub(super) device: Device,
}

impl Route {
    /// The LID that it leads to, or 0 on RoCE.
    pub(crate) fn remote_lid(&self) -> u32 {
        Path::from_raw(self.record).remote_lid
    }
}

/// Not a status that the core reports.
const PENDING: i32 = 1;

/// What the core uses while it looks.
///
/// # Invariants
///
/// The core is done with `found` once `status` is no longer [`PENDING`].
struct Resolution {
    found: Opaque<bindings::rdma_dev_addr>,
    status: Atomic<i32>,
    waker: Waker,
}

/// A request that the core may know of. Dropping sleeps, and cancels it.
struct Submitted(Pin<KBox<Resolution>>);

impl Drop for Submitted {
    fn drop(&mut self) {
        might_sleep();
        // SAFETY: This takes any address, and waits for a callback that is running.
        unsafe { bindings::rdma_addr_cancel(self.0.found.get()) };
    }
}

/// A lookup in progress. Dropping sleeps, and cancels it.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{
///     actor::Waker,
///     rdma::{
///         address::Address,
///         path::Path,
///         route::{Lookup, Route},
///     },
/// };
///
/// fn start(address: &Address, path: Path, waker: Waker) -> Result<Lookup> {
///     let (ask_for_lid, timeout_ms) = (false, 2000);
///     Lookup::start(address, path, ask_for_lid, timeout_ms, waker)
/// }
///
/// /// For each run of the actor that `waker` wakes, which may have other reasons to run.
/// fn take_route(lookup: &mut Option<Lookup>) -> Option<Result<Route>> {
///     lookup.take_if(|lookup| lookup.is_finished()).map(Lookup::finish)
/// }
/// ```
pub(crate) struct Lookup {
    /// At most one of the two is under way. They are dropped before the route, which they use.
    request: Option<Submitted>,
    query: Option<PathQuery>,
    route: Route,
}

// SAFETY: A lookup may be read and cancelled from any thread.
unsafe impl Send for Lookup {}

impl Lookup {
    /// Starts to resolve `path` from `address`. `waker` is woken when that has finished.
    ///
    /// On InfiniBand the path's LID stands, unless `ask_for_lid` brings an answer.
    pub(crate) fn start(
        address: &Address,
        path: Path,
        ask_for_lid: bool,
        timeout_ms: u32,
        waker: Waker,
    ) -> Result<Self> {
        if !path.is_valid() {
            return Err(EINVAL);
        }
        // INVARIANT: Checked above, and the entry is the address's own.
        let mut route = Route {
            record: path.to_raw(),
            source: address.entry()?,
            device: address.device().clone(),
        };
        if !address.is_roce() {
            let ask = || PathQuery::start(address, route.record, timeout_ms, waker.clone()).ok();
            let query = ask_for_lid.then(ask).flatten();
            waker.wake();
            return Ok(Self {
                request: None,
                query,
                route,
            });
        }
        route.record.__bindgen_anon_1 = Default::default();
        route.record.rec_type = match address.gid_type() {
            bindings::IB_GID_TYPE_ROCE_UDP_ENCAP => bindings::SA_PATH_REC_TYPE_ROCE_V2,
            _ => bindings::SA_PATH_REC_TYPE_ROCE_V1,
        };

        let request = Resolution {
            found: Opaque::new(bindings::rdma_dev_addr {
                // Only a placeholder: the core takes the namespace from the GID entry.
                net: (&raw mut bindings::init_net).cast(),
                sgid_attr: route.source.as_raw(),
                ..Default::default()
            }),
            status: Atomic::new(PENDING),
            waker,
        };
        let request = Submitted(KBox::pin(request, GFP_KERNEL_ACCOUNT)?);
        let mut ends = [bindings::sockaddr_in6::default(); 2];
        let [local, remote] = ends.each_mut().map(|end| ptr::from_mut(end).cast());
        // SAFETY: A `sockaddr_in6` has room for either family, and both are copied. The request
        // and its GID entry live until it has been cancelled.
        to_result(unsafe {
            bindings::rdma_gid2ip(local, &route.record.sgid);
            bindings::rdma_gid2ip(remote, &route.record.dgid);
            bindings::rdma_resolve_ip(
                local,
                remote,
                request.0.found.get(),
                timeout_ms as c_ulong,
                Some(Self::on_result),
                true,
                ptr::from_ref::<Resolution>(&request.0).cast_mut().cast(),
            )
        })?;
        Ok(Self {
            request: Some(request),
            query: None,
            route,
        })
    }

    /// Whether there is a result.
    pub(crate) fn is_finished(&self) -> bool {
        let pending = |request: &Submitted| request.0.status.load(Acquire) == PENDING;
        !self.request.as_ref().is_some_and(pending)
            && self.query.as_ref().is_none_or(PathQuery::is_finished)
    }

    /// The result, or `EBUSY` if there is none yet. Sleeps.
    pub(crate) fn finish(mut self) -> Result<Route> {
        if let Some(request) = self.request.take() {
            match request.0.status.load(Acquire) {
                PENDING => return Err(EBUSY),
                status => to_result(status)?,
            }
            // SAFETY: By the invariant of `Resolution`, the core is done with it.
            let found = unsafe { &*request.0.found.get() };
            let [a, b, c, d, e, f, ..] = found.dst_dev_addr;
            self.route.record.__bindgen_anon_1.roce = bindings::sa_path_rec_roce {
                route_resolved: true,
                dmac: [a, b, c, d, e, f],
            };
            self.route.record.hop_limit = found.hoplimit as u8;
        }
        let answer = |query: PathQuery| query.lid(self.route.remote_lid());
        if let Some(lid) = self.query.take().and_then(answer) {
            self.route.record.__bindgen_anon_1.ib.dlid = (lid as u16).to_be();
        }
        Ok(self.route)
    }

    /// # Safety
    ///
    /// `request` must be a live [`Resolution`].
    unsafe extern "C" fn on_result(
        status: c_int,
        _source: *mut bindings::sockaddr,
        _found: *mut bindings::rdma_dev_addr,
        request: *mut c_void,
    ) {
        // SAFETY: Guaranteed by the caller.
        let request = unsafe { &*request.cast::<Resolution>() };
        // INVARIANT: The callback is the last thing that the core does with the request.
        request.status.store(status.min(0), Release);
        request.waker.wake();
    }
}
