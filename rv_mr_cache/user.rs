// SPDX-License-Identifier: GPL-2.0

//! User MRs: registrations in a PD that the process has made through verbs.

use super::{pool::TIMEOUT, reclaim::Reclaimer};
use crate::{
    abstractions::{
        interval_tree::Interval,
        rdma::{
            address::Address,
            cgroup::ObjectCharge,
            device::Device,
            mr::Access,
            pd::ProtectionDomain,
            registration_qp::RegistrationQp,
            uverbs::{CommandFile, DriverInput, Unusable, UserRegion},
        },
        shared::Shared,
    },
    rv_error::{ExtError, ExtResult, Obstacle},
};
use kernel::{fs::LocalFile, prelude::*};

/// How REG_MEM names the PD of a user MR. Only a miss looks at it.
pub(crate) struct UserPd {
    pub(crate) command_fd: u32,
    pub(crate) handle: u32,
    pub(crate) input: DriverInput,
}

/// The error for a handle that names none.
pub(super) fn no_pd() -> ExtError {
    ExtError::invalid("ibv_pd_handle names no PD of that uverbs file")
}

impl UserPd {
    /// Its uverbs file, which must be one of `device`.
    pub(super) fn open(&self, device: &Device) -> ExtResult<CommandFile> {
        let closed = |_| Obstacle::Argument.error(EFAULT, "cmd_fd_int is not open");
        let file = LocalFile::fget(self.command_fd).map_err(closed)?;
        CommandFile::new(file, device).map_err(|reason| match reason {
            Unusable::Foreign => ExtError::invalid("cmd_fd_int is no uverbs file of the device"),
            Unusable::LoadOrder => {
                let message = "no user MRs, since ib_uverbs was loaded after rv: reload rv";
                Obstacle::Unsupported.error(EOPNOTSUPP, message)
            }
        })
    }

    /// Refuses what names no PD on `device`.
    pub(super) fn check(&self, device: &Device) -> ExtResult {
        let has_pd = self.open(device)?.has_pd(self.handle);
        has_pd.then_some(()).ok_or_else(no_pd)
    }

    /// Refuses input that the driver must not get.
    pub(super) fn check_input(&self) -> ExtResult {
        let message = "udata is longer than a page, cannot be read, or is not all zero";
        let error = |errno| Obstacle::Argument.error(errno, message);
        self.input.check().map_err(error)
    }

    /// Has the driver pin pages of the calling process and give them keys, which it does in one step.
    pub(super) fn register(
        &self,
        file: CommandFile,
        range: Interval,
        access: Access,
    ) -> Result<UserRegion> {
        let (start, len) = (range.start, range.len());
        UserRegion::new(file, self.handle, start, len, access, self.input)
    }
}

/// Makes fast registrations in a process's PD, for which a driver need not know of dma-bufs.
///
/// Dropping sleeps, and lets the process free its PD unless an MR is left in that.
pub(super) struct UserQp {
    qp: RegistrationQp,
    /// Dropped after `qp`.
    pd: ReleasedPd,
    /// For the queue pair and its CQ.
    _charges: [ObjectCharge; 2],
}

/// Gives up its reference in place, and not through the workqueue.
struct ReleasedPd(Option<Shared<ProtectionDomain>>);

impl Drop for ReleasedPd {
    fn drop(&mut self) {
        self.0.take().map(Shared::release);
    }
}

impl UserQp {
    /// The one in `slot` if that works and is in `user_pd`, and else a new one there.
    pub(super) fn get<'a>(
        slot: &'a mut Option<Self>,
        user_pd: &UserPd,
        address: &Address,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<(&'a mut RegistrationQp, &'a Shared<ProtectionDomain>)> {
        let (device, handle) = (address.device(), user_pd.handle);
        let file = user_pd.open(device)?;
        let is_in_pd = |this: &Self| this.pd.0.as_ref().is_some_and(|pd| file.is_pd(handle, pd));
        slot.take_if(|this| this.qp.is_broken() || !is_in_pd(this));
        if slot.is_none() {
            let charge = || reclaimer.charge_object(device);
            let _charges = [charge()?, charge()?];
            // The process may have freed the PD since it was checked.
            let pd = file.borrow_pd(handle);
            let pd = ReleasedPd(Some(pd.map_err(|e| {
                if e == EBADF {
                    no_pd()
                } else {
                    e.into()
                }
            })?));
            let qp = RegistrationQp::new(pd.0.as_ref().ok_or(EINVAL)?, address, TIMEOUT)?;
            *slot = Some(Self { qp, pd, _charges });
        }
        let this = slot.as_mut().ok_or(EINVAL)?;
        Ok((&mut this.qp, this.pd.0.as_ref().ok_or(EINVAL)?))
    }
}
