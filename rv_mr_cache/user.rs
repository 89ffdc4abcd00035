// SPDX-License-Identifier: GPL-2.0

//! User MRs: registrations in a PD that the process has made through verbs.

use crate::{
    abstractions::{
        interval_tree::Interval,
        rdma::{
            device::Device,
            mr::Access,
            uverbs::{CommandFile, DriverInput, Unusable, UserRegion},
        },
    },
    rv_log::limited,
};
use kernel::{fs::LocalFile, prelude::*};

/// How REG_MEM names the PD of a user MR. Only a miss looks at it.
pub(crate) struct UserPd {
    pub(crate) command_fd: u32,
    pub(crate) handle: u32,
    pub(crate) input: DriverInput,
}

impl UserPd {
    /// Its uverbs file, which must be one of `device`.
    pub(super) fn open(&self, device: &Device) -> Result<CommandFile> {
        let file = LocalFile::fget(self.command_fd).map_err(|_| EFAULT)?;
        CommandFile::new(file, device).map_err(|reason| match reason {
            Unusable::Foreign => EINVAL,
            Unusable::LoadOrder => {
                limited!(pr_warn!(
                    "no user MRs, since ib_uverbs was loaded after rv: reload rv\n"
                ));
                EOPNOTSUPP
            }
        })
    }

    /// Refuses what names no PD on `device`.
    pub(super) fn check(&self, device: &Device) -> Result {
        let has_pd = self.open(device)?.has_pd(self.handle);
        has_pd.then_some(()).ok_or(EINVAL)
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
