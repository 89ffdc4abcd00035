// SPDX-License-Identifier: GPL-2.0

//! ATTACH.

use super::{version, File};
use crate::{
    abstractions::{
        rdma::{address::Gid, device::NAME_SIZE},
        rv::uapi::{self, rv_attach_params_in, rv_attach_params_out},
        shared::Shared,
    },
    rv_attachment::Attachment,
    rv_conn::{JobKey, Settings},
    rv_device::{Adapter, JobParams},
    rv_mr_cache::{Backend, Cache, Owner, Reclaimer},
    rv_node::{NodeSharers, Reservation},
    rv_params,
    rv_quota::UserQuota,
};
use core::mem::offset_of;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Full, Relaxed, Release},
};

/// The first version whose output has `max_fmr_size`.
const FMR_SIZE_VERSION: u32 = version(1, 4);
/// The `rv_index` of a file in USER mode.
const NO_INDEX: u32 = 0xffff;

/// Zero selects the default.
fn or_default<T: Default + PartialEq>(value: T, default: T) -> T {
    if value == T::default() {
        default
    } else {
        value
    }
}

/// An argument that has passed its checks, with the defaults applied.
struct AttachArgs {
    /// Padded with NULs.
    device_name: [u8; NAME_SIZE],
    cache_mib: u32,
    /// `None` in USER mode.
    job: Option<JobParams>,
    ring_slots: u32,
    most_pooled_pages: u32,
}

impl AttachArgs {
    fn parse(input: &rv_attach_params_in) -> Result<Self> {
        let name = CStr::from_bytes_until_nul(&input.dev_name).map_err(|_| EINVAL)?;
        if name.is_empty() {
            return Err(EINVAL);
        }
        let mut device_name = [0; NAME_SIZE];
        let bytes = device_name.iter_mut().zip(name.to_bytes());
        bytes.for_each(|(to, from)| *to = *from);

        let mode = u32::from(input.rdma_mode);
        let job = match mode & !uapi::RV_RDMA_MODE_UPSIZE_CPU {
            uapi::RV_RDMA_MODE_KERNEL => Some(Self::parse_job(input)?),
            uapi::RV_RDMA_MODE_USER if rv_params::user_mrs_enabled() => None,
            _ => return Err(EINVAL),
        };
        let timeout_ms = u64::from(input.reconnect_timeout) * 1000;
        if (1..=input.hb_interval.into()).contains(&timeout_ms) {
            return Err(EINVAL);
        }
        let default_cache = match mode & uapi::RV_RDMA_MODE_UPSIZE_CPU {
            0 => rv_params::mr_cache_size.get(),
            _ => rv_params::mr_cache_size_gpu.get(),
        };
        let default_pages = rv_params::fr_page_list_len.get();
        Ok(Self {
            device_name,
            cache_mib: or_default(input.mr_cache_size, default_cache),
            ring_slots: job.as_ref().map_or(0, |_| input.cq_entries),
            job,
            most_pooled_pages: or_default(input.fr_page_list_len, default_pages),
        })
    }

    fn parse_job(input: &rv_attach_params_in) -> Result<JobParams> {
        if input.port_num == 0
            || u32::from(input.num_conn) > uapi::RV_MAX_NUM_CONN
            || u32::from(input.index_bits) > uapi::RV_MAX_INDEX_BITS
            || input.cq_entries > uapi::RV_MAX_CQ_ENTRIES
        {
            return Err(EINVAL);
        }
        let default_lanes = rv_params::num_conn.get().clamp(1, uapi::RV_MAX_NUM_CONN);
        Ok(JobParams {
            port: input.port_num,
            gid_index: input.loc_gid_index,
            loc_addr: input.loc_addr,
            key: JobKey::new(&input.job_key, input.job_key_len).ok_or(EINVAL)?,
            gid: Gid(input.loc_gid),
            settings: Settings {
                num_conn: or_default(input.num_conn, default_lanes as u8),
                index_bits: input.index_bits,
                service_id: or_default(input.service_id, rv_params::service_id.get() as u64),
                q_depth: or_default(input.q_depth, rv_params::q_depth.get().max(1)),
                reconnect_timeout: input.reconnect_timeout,
                hb_interval: input.hb_interval,
            },
        })
    }
}

impl File {
    pub(super) fn attach(&self, argument: UserPtr, size: usize) -> Result {
        if self.version.load(Relaxed) == 0 {
            return Err(EINVAL);
        }
        let quota = self.node.quotas.of_current_user();
        let args = AttachArgs::parse(&uapi::read_prefix(argument, size)?)?;
        if self.claimed.xchg(true, Full) {
            return Err(EBUSY);
        }
        self.attach_claimed(&args, quota, argument)
            .inspect_err(|_| self.claimed.store(false, Release))
    }

    fn attach_claimed(&self, args: &AttachArgs, quota: UserQuota, argument: UserPtr) -> Result {
        if args.cache_mib == 0 {
            return Err(EINVAL);
        }
        let (attachment, output) = self.join(args, quota)?;
        let output_size = match self.version.load(Relaxed) {
            FMR_SIZE_VERSION.. => size_of_val(&output),
            _ => offset_of!(rv_attach_params_out, max_fmr_size),
        };
        // The node can detach the file by now, so a page fault here does not hold up its device.
        uapi::write_prefix(argument, &output, output_size).inspect_err(|_| {
            // Here and now, so that a retry does not find this attempt's index still taken.
            attachment.release();
            self.node.forget(&attachment);
        })?;
        self.attachment.populate(attachment);
        Ok(())
    }

    fn join(
        &self,
        args: &AttachArgs,
        quota: UserQuota,
    ) -> Result<(Shared<Attachment>, rv_attach_params_out)> {
        let owner = Owner::current()?;
        let (adapter, id) = self.node.find(&args.device_name)?;
        let room = Reservation::new(GFP_KERNEL_ACCOUNT)?;
        let sharers = &NodeSharers {
            node: &self.node,
            device: id.device,
            job: None,
        };
        let reclaimer = Reclaimer { own: None, sharers };
        let join = |job| Adapter::join(&adapter, job, quota, reclaimer, &self.ring);
        let member = args.job.as_ref().map(join).transpose()?;

        let job = member.as_ref().map(|member| &member.job);
        let output = rv_attach_params_out {
            rv_index: member.as_ref().map_or(NO_INDEX, |member| member.index),
            mr_cache_size: args.cache_mib,
            q_depth: job.map_or(0, |job| job.q_depth()),
            reconnect_timeout: job.map_or(0, |job| job.endpoint.settings.reconnect_timeout),
            max_fmr_size: u64::from(adapter.device().limits().fast_reg_pages) * PAGE_SIZE as u64,
        };
        let backend = Backend {
            device: adapter.device().clone(),
            pool: job.map(|job| job.pool.clone()),
            most_pooled_pages: args.most_pooled_pages,
        };
        let cache = Cache::new(id.serial, args.cache_mib, owner, backend)?;
        let attachment = Attachment::new(id, member, &self.ring, args.ring_slots, cache)?;
        let remembered = self.node.remember(&attachment, room);
        remembered.inspect_err(|_| attachment.release())?;
        Ok((attachment, output))
    }
}
