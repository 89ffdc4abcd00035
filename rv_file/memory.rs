// SPDX-License-Identifier: GPL-2.0

//! The commands of the registration cache.

use super::{refusal::bad_address, size_of_argument, File};
use crate::{
    abstractions::{
        interval_tree::Interval,
        rv::uapi::{
            self, rv_dereg_params_in, rv_evict_params_in, rv_evict_params_out, rv_mem_params_in,
            rv_mem_params_out,
        },
    },
    rv_attachment::Attachment,
    rv_error::{ExtError, ExtResult, Obstacle},
    rv_mr_cache::{Amount, Keys, MrParams},
    rv_params,
};
use kernel::{page::PAGE_SIZE, prelude::*};

/// The whole pages that `len` bytes from `address` touch, unless there are none or they wrap.
#[inline]
pub(super) fn pages(address: u64, len: u64) -> Option<Interval> {
    let last = address.checked_add(len.checked_sub(1)?)?;
    Some(Interval {
        start: address as usize & !(PAGE_SIZE - 1),
        last: last as usize | (PAGE_SIZE - 1),
    })
}

/// The pages of a registration.
#[inline]
pub(super) fn pages_to_register(input: &rv_mem_params_in) -> ExtResult<Interval> {
    let message = "the range is empty, or passes the end of memory";
    pages(input.addr, input.length).ok_or(Obstacle::Argument.error(EFAULT, message))
}

/// What `input` asks for, unless the file cannot have that kind of MR.
pub(super) fn mr_params(attachment: &Attachment, input: &rv_mem_params_in) -> ExtResult<MrParams> {
    match input.access & uapi::IBV_ACCESS_KERNEL {
        0 if !rv_params::user_mrs_enabled() => return Err(rv_params::no_user_mrs()),
        1.. if attachment.rank.is_none() => {
            let message = "a kernel MR needs a file in KERNEL mode";
            return Err(Obstacle::State.error(EINVAL, message));
        }
        _ => {}
    }
    Ok(MrParams {
        range: pages_to_register(input)?,
        access: input.access,
        #[cfg(CONFIG_INFINIBAND_RV_USER_MR)]
        user_pd: crate::rv_mr_cache::UserPd {
            command_fd: input.cmd_fd_int,
            handle: input.ibv_pd_handle,
            input: crate::abstractions::rdma::uverbs::DriverInput {
                address: UserPtr::from_addr(input.udata as usize),
                len: input.ulen as usize,
            },
        },
    })
}

impl File {
    /// Out of line, so that a hit spends nothing on the causes of refusals.
    #[cold]
    #[inline(never)]
    pub(super) fn refuse_reg_mem(&self, command: u32, error: ExtError) -> Error {
        self.refuse(command, fmt!("register memory"), error)
    }

    #[inline(never)]
    fn miss(
        &self,
        command: u32,
        attachment: &Attachment,
        input: &rv_mem_params_in,
    ) -> Result<Keys> {
        let (cache, sharers) = (&attachment.cache.host, self.node.sharers_of(attachment));
        let keys = mr_params(attachment, input).and_then(|request| cache.miss(&request, &sharers));
        keys.map_err(|error| self.refuse_reg_mem(command, error))
    }

    /// Takes back a registration of which the process could not be told.
    #[cold]
    fn undo(attachment: &Attachment, input: &rv_mem_params_in, handle: u64) {
        if let Some(range) = pages(input.addr, input.length) {
            let _ = attachment.cache.deregister(handle, range, input.access);
        }
    }

    #[inline]
    pub(super) fn reg_mem(&self, command: u32, argument: UserPtr) -> Result {
        let refuse = |error| self.refuse_reg_mem(command, error);
        let input = uapi::read_prefix(argument, size_of_argument(command));
        let input: rv_mem_params_in = input.map_err(|errno| refuse(bad_address(errno)))?;
        let attachment = self
            .owned()
            .map_err(|errno| refuse(self.state_error(errno)))?;
        // What the file may not register is not in its cache, so only a miss checks that.
        let keys = if input.access & uapi::IBV_ACCESS_IS_GPU_ADDR != 0 {
            self.reg_gpu_mem(command, attachment, &input)?
        } else {
            let range = pages(input.addr, input.length);
            match range.and_then(|range| attachment.cache.host.hit(range, input.access)) {
                Some(keys) => keys,
                None => self.miss(command, attachment, &input)?,
            }
        };
        let output = rv_mem_params_out {
            mr_handle: keys.handle,
            iova: input.addr,
            lkey: keys.local,
            rkey: keys.remote,
        };
        uapi::write(argument, &output).map_err(|errno| {
            Self::undo(attachment, &input, keys.handle);
            refuse(bad_address(errno))
        })
    }

    #[inline]
    pub(super) fn dereg_mem(&self, argument: UserPtr) -> Result {
        let input: rv_dereg_params_in = uapi::read(argument)?;
        let cache = &self.owned()?.cache;
        let range = pages(input.addr, input.length).ok_or(EINVAL)?;
        cache.deregister(input.mr_handle, range, input.access)
    }

    pub(super) fn evict(&self, argument: UserPtr) -> Result {
        let input: rv_evict_params_in = uapi::read(argument)?;
        let (search, amount, type_) = (input.search(), input.amount(), u32::from(input.type_));
        let cache = self.owned()?.cache.select(match type_ {
            uapi::RV_EVICT_TYPE_SEARCH_EXACT => search.access & uapi::IBV_ACCESS_IS_GPU_ADDR != 0,
            uapi::RV_EVICT_TYPE_GPU_SEARCH_RANGE | uapi::RV_EVICT_TYPE_GPU_AMOUNT => true,
            _ => false,
        })?;
        let Amount { bytes, count } = match type_ {
            uapi::RV_EVICT_TYPE_SEARCH_EXACT => {
                let range = pages(search.addr, search.length).ok_or(ENOENT)?;
                if !cache.evict_one(range, search.access) {
                    return Err(ENOENT);
                }
                Amount {
                    bytes: search.length,
                    count: 1,
                }
            }
            uapi::RV_EVICT_TYPE_SEARCH_RANGE | uapi::RV_EVICT_TYPE_GPU_SEARCH_RANGE => {
                // A range that runs past the end of memory means all that is left of it.
                let range = pages(search.addr, search.length.min(u64::MAX - search.addr));
                range
                    .map(|range| cache.evict_range(range))
                    .unwrap_or_default()
            }
            uapi::RV_EVICT_TYPE_AMOUNT | uapi::RV_EVICT_TYPE_GPU_AMOUNT => {
                let evicted = cache.evict_oldest(amount.bytes, amount.count);
                (evicted.count != 0).then_some(evicted).ok_or(ENOENT)?
            }
            _ => return Err(EINVAL),
        };
        let (count, resv) = (count.try_into().unwrap_or(u32::MAX), 0);
        uapi::write(argument, &rv_evict_params_out { bytes, count, resv })
    }
}
