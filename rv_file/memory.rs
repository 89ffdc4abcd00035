// SPDX-License-Identifier: GPL-2.0

//! The commands of the registration cache.

use super::File;
use crate::{
    abstractions::{
        interval_tree::Interval,
        rv::uapi::{
            self, rv_dereg_params_in, rv_evict_params_in, rv_evict_params_out, rv_mem_params_in,
            rv_mem_params_out,
        },
    },
    rv_mr_cache::{Amount, MrParams},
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

impl File {
    #[inline]
    pub(super) fn reg_mem(&self, argument: UserPtr, size: usize) -> Result {
        let input: rv_mem_params_in = uapi::read_prefix(argument, size)?;
        let is_kernel_mr = input.access & uapi::IBV_ACCESS_KERNEL != 0;
        if !is_kernel_mr && !rv_params::user_mrs_enabled() {
            return Err(EINVAL);
        }
        let attachment = self.owned()?;
        if is_kernel_mr && attachment.rank.is_none() {
            return Err(EINVAL);
        }
        let request = MrParams {
            range: pages(input.addr, input.length).ok_or(EFAULT)?,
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
        };
        let cache = &attachment.cache;
        let keys = match cache.hit(&request) {
            Some(keys) => keys,
            None => cache.miss(&request, &self.node.sharers_of(attachment))?,
        };
        let output = rv_mem_params_out {
            mr_handle: keys.handle,
            iova: input.addr,
            lkey: keys.local,
            rkey: keys.remote,
        };
        uapi::write(argument, &output).inspect_err(|_| {
            let _ = cache.deregister(keys.handle, request.range, request.access);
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
        let cache = &self.owned()?.cache;
        let (search, amount) = (input.search(), input.amount());
        let Amount { bytes, count } = match u32::from(input.type_) {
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
            uapi::RV_EVICT_TYPE_SEARCH_RANGE => {
                // A range that runs past the end of memory means all that is left of it.
                let range = pages(search.addr, search.length.min(u64::MAX - search.addr));
                range
                    .map(|range| cache.evict_range(range))
                    .unwrap_or_default()
            }
            uapi::RV_EVICT_TYPE_AMOUNT => {
                let evicted = cache.evict_oldest(amount.bytes, amount.count);
                (evicted.count != 0).then_some(evicted).ok_or(ENOENT)?
            }
            _ => return Err(EINVAL),
        };
        let (count, resv) = (count.try_into().unwrap_or(u32::MAX), 0);
        uapi::write(argument, &rv_evict_params_out { bytes, count, resv })
    }
}
