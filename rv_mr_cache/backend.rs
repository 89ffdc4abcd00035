// SPDX-License-Identifier: GPL-2.0

//! Giving memory keys: in the job's PD or the process's own, and from pages or a dma-buf.

use super::{
    gpu::Import,
    mr::{Kind, Mr},
    pool::Pool,
    reclaim::{Limit, Reclaimer, Refusal},
};
use crate::abstractions::{
    interval_tree::Interval,
    rdma::{
        address::Address,
        device::Device,
        dma_buf_mr::DmaBufPages,
        mr::{Access, MappedPages, PageRegion},
    },
    rv::uapi::{IBV_ACCESS_IS_GPU_ADDR, IBV_ACCESS_KERNEL},
    shared::Shared,
    user_pages::{MemlockCharge, PinnedPages},
};
use crate::{
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_pinned::PinnedCharge,
    rv_quota::Charge,
};
use kernel::{page::PAGE_SIZE, prelude::*};
#[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
use {
    super::user::{UserPd, UserQp},
    crate::abstractions::{
        rdma::{dma_buf_mr::DmaBufRegion, mr::FastMr},
        user_pages::Memlock,
    },
};

/// What a cache registers memory with.
pub(crate) struct Backend {
    pub(super) device: Device,
    pool: Option<Shared<Pool>>,
    most_pooled_pages: u32,
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(dead_code))]
    address: Option<Address>,
    /// Made for the first user MR of GPU memory.
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    user_qp: Option<UserQp>,
}

/// A registration that a process has asked for.
pub(crate) struct MrParams {
    /// Whole pages.
    pub(crate) range: Interval,
    /// Verbs access bits, `IBV_ACCESS_KERNEL` and `IBV_ACCESS_IS_GPU_ADDR`.
    pub(crate) access: u32,
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    pub(crate) user_pd: UserPd,
}

impl MrParams {
    /// Whether it is for the process's own PD. The driver pins host memory for that itself.
    pub(super) fn is_user_mr(&self) -> bool {
        cfg!(CONFIG_INFINIBAND_RV_USER_MR) && self.access & IBV_ACCESS_KERNEL == 0
    }

    pub(super) fn verbs_access(&self) -> ExtResult<Access> {
        let message = "access has an unknown bit, or a remote change without local write";
        Access::new(self.access & !(IBV_ACCESS_KERNEL | IBV_ACCESS_IS_GPU_ADDR))
            .map_err(|_| ExtError::invalid(message).value(self.access))
    }

    /// Reads all that the registration needs of the process's memory, and pins its pages. That can
    /// take for ever, so the caller must not be keeping a device.
    pub(super) fn pin(&self, reclaimer: Reclaimer<'_>) -> ExtResult<PinnedPages> {
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if self.is_user_mr() {
            self.user_pd.check_input()?;
        }
        let refusal = || Refusal::Full(Limit::Memlock(self.range.len()));
        let charge = reclaimer.retry(|| MemlockCharge::new(self.range).ok_or_else(refusal))?;
        PinnedPages::new(charge, self.verbs_access()?.is_writable()).map_err(pin_error)
    }
}

#[cold]
fn pin_error(errno: Error) -> ExtError {
    let message =
        "the range is not all mapped with that access, or is of a kind that cannot stay pinned";
    match errno {
        ENOMEM => errno.into(),
        // The process is being killed, which is no refusal.
        EINTR => ERESTARTNOINTR.into(),
        _ => Obstacle::Pages.error(EFAULT, message),
    }
}

/// The few numbers that REG_MEM has for memory that the device cannot register.
#[cold]
fn registration_error(error: ExtError) -> ExtError {
    match error.errno {
        ENOMEM | ENXIO => error,
        _ => error.with_errno(EFAULT),
    }
}

/// What it means that the driver would not make an MR.
fn refusal(device: &Device, error: Error) -> Refusal {
    if device.is_exhaustion(error) {
        Refusal::Full(Limit::Device)
    } else {
        error.into()
    }
}

impl Backend {
    /// A USER-mode file has no `pool`, which keeps MRs of up to `most_pooled_pages`. Only user MRs of
    /// GPU memory need an `address`.
    pub(crate) fn new(
        device: &Device,
        pool: Option<Shared<Pool>>,
        most_pooled_pages: u32,
        address: Option<Address>,
    ) -> Self {
        Self {
            device: device.clone(),
            pool,
            most_pooled_pages,
            address,
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            user_qp: None,
        }
    }

    fn pool(&self) -> Result<&Shared<Pool>> {
        self.pool.as_ref().ok_or(EINVAL)
    }

    /// Refuses an access or a size that could never be registered.
    pub(super) fn check(&self, request: &MrParams) -> ExtResult {
        request.verbs_access()?;
        let mut most = self.device.limits().fast_reg_pages;
        let mut message =
            "the range's pages have more bytes than one MR of this device (max_fmr_size)";
        if !request.is_user_mr() {
            self.pool()?;
        } else if request.access & IBV_ACCESS_IS_GPU_ADDR == 0 {
            return Ok(());
        } else {
            most = most.min(self.device.quirks().max_user_pd_fast_reg_pages);
            message =
                "the range's pages have more bytes than a user MR of GPU memory on this device";
        }
        if request.range.len() / PAGE_SIZE > most as usize {
            let error = Obstacle::MrSize.error(EINVAL, message);
            return Err(error.above(request.range.len(), u64::from(most) * PAGE_SIZE as u64));
        }
        Ok(())
    }

    /// Refuses a user MR that names no PD.
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(unused_variables))]
    pub(super) fn check_pd(&self, request: &MrParams) -> ExtResult {
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if request.is_user_mr() {
            return request.user_pd.check(&self.device);
        }
        Ok(())
    }

    /// Gives pinned pages their keys.
    pub(super) fn register(
        &self,
        pages: PinnedPages,
        pinned: PinnedCharge,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<Shared<Mr>> {
        let charge = reclaimer.charge_object(&self.device)?;
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        if request.is_user_mr() {
            let (local_key, remote_key, kind) =
                self.register_in_user_pd(pages, request, reclaimer)?;
            return Ok(Shared::new(Mr {
                local_key,
                remote_key,
                allocation: 0,
                kind,
                _charge: Some(charge),
                _pinned: Some(pinned.confirm()),
            })?);
        }
        let pool = self.pool()?;
        let region = self.register_in_pool(pool, pages, request, reclaimer)?;
        // In place, since copying it about would show in the cost of a miss.
        Ok(Shared::pin_init(init!(Mr {
            local_key: region.local_key(),
            remote_key: region.remote_key(),
            allocation: 0,
            kind: Kind::Kernel {
                region,
                pool: pool.clone(),
                most_pooled_pages: self.most_pooled_pages,
            },
            _charge: Some(charge),
            _pinned: Some(pinned.confirm()),
        }))?)
    }

    /// Gives pages of an allocation their keys.
    pub(super) fn register_dma_buf(
        &mut self,
        pages: DmaBufPages<Import>,
        request: &MrParams,
        allocation: u64,
        page_list: Charge,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<Shared<Mr>> {
        let (device, address) = (&self.device, request.range.start);
        let count = (request.range.len() / PAGE_SIZE)
            .try_into()
            .map_err(Error::from)?;
        let charge = reclaimer.charge_object(device)?;
        let region = match request {
            #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
            _ if request.is_user_mr() => {
                let message =
                    "a user MR of GPU memory needs ATTACH to have named a GID of this namespace";
                let own = self
                    .address
                    .as_ref()
                    .ok_or(Obstacle::Address.error(EINVAL, message))?;
                let (qp, pd) = UserQp::get(&mut self.user_qp, &request.user_pd, own, reclaimer)?;
                let new = || FastMr::new(pd, count).map_err(|error| refusal(device, error));
                DmaBufRegion::new(qp, reclaimer.retry(new)?, pages, address)?
            }
            _ => {
                let pool = self.pool()?;
                let get = || pool.get(count).map_err(|error| refusal(device, error));
                pool.register_dma_buf(reclaimer.retry(get)?, pages, address)?
            }
        };
        Ok(Shared::new(Mr {
            local_key: region.local_key(),
            remote_key: region.remote_key(),
            allocation,
            kind: Kind::DmaBuf {
                region,
                is_user_mr: request.is_user_mr(),
                _page_list: page_list,
            },
            _charge: Some(charge),
            _pinned: None,
        })?)
    }

    fn register_in_pool(
        &self,
        pool: &Pool,
        pages: PinnedPages,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<PageRegion> {
        let count = pages.ids().len().try_into().map_err(Error::from)?;
        // No lane takes atomics, and mlx5 may refuse the right with a warning.
        let access = request.verbs_access()?.without_atomics();
        let register = || {
            let pages = MappedPages::new(&self.device, pages, access)?;
            let mr = reclaimer.retry(|| {
                pool.get(count)
                    .map_err(|error| refusal(&self.device, error))
            })?;
            Ok(pool.register(mr, pages)?)
        };
        register().map_err(registration_error)
    }

    /// The driver pins the range again. It takes no page fault unless `pages` have been replaced.
    #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
    fn register_in_user_pd(
        &self,
        mut pages: PinnedPages,
        request: &MrParams,
        reclaimer: Reclaimer<'_>,
    ) -> ExtResult<(u32, u32, Kind)> {
        let (range, access) = (request.range, request.verbs_access()?);
        pages.uncharge();
        let region = reclaimer.retry(|| {
            let file = request.user_pd.open(&self.device)?;
            let region = request.user_pd.register(file, range, access);
            region.map_err(|error| match Memlock::current() {
                // The process has freed the PD since it was checked.
                _ if error == EBADF => Refusal::Failed(super::user::no_pd()),
                _ if matches!(error, EINVAL | EOPNOTSUPP) => {
                    let message = "the driver does not accept this udata or access";
                    Obstacle::Argument.error(error, message).into()
                }
                _ if error == EINTR => ERESTARTNOINTR.into(),
                // Another thread has taken the room since it was given back.
                Some(memlock) if error == ENOMEM && memlock.excess(range.len()) != 0 => {
                    Refusal::Full(Limit::Memlock(range.len()))
                }
                _ => refusal(&self.device, error),
            })
        })?;
        // Pages that are there before and after are the ones that the driver has.
        let pages = match pages.are_mapped() {
            true => pages.unpin(),
            false => KVVec::new(),
        };
        let (local_key, remote_key) = (region.local_key(), region.remote_key());
        Ok((local_key, remote_key, Kind::User { region, pages }))
    }
}
