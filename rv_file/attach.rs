// SPDX-License-Identifier: GPL-2.0

//! ATTACH.

use super::{version, File};
use crate::{
    abstractions::{
        rdma::{
            address::{Address, Gid},
            device::NAME_SIZE,
        },
        rv::uapi::{self, rv_attach_params_in, rv_attach_params_out, rv_attach_params_out_gpu},
        shared::Shared,
    },
    rv_attachment::Attachment,
    rv_conn::{JobKey, Settings},
    rv_device::{Adapter, JobParams},
    rv_job,
    rv_mr_cache::{Backend, Cache, FileCache, GpuCache, Owner, Reclaimer},
    rv_node::{NodeSharers, Reservation},
    rv_params::{self, GPU_ENABLED},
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
/// The first GPU version that may have a GPU cache.
const GPU_CACHE_VERSION: u32 = version(1, 3);
/// The `rv_index` of a file that is in no job.
const NO_INDEX: u32 = 0xffff;
const GPU_FLAGS: u32 = uapi::RV_RDMA_MODE_GPU | uapi::RV_RDMA_MODE_UPSIZE_GPU;

/// Zero selects the default.
fn or_default<T: Default + PartialEq>(value: T, default: T) -> T {
    if value == T::default() {
        default
    } else {
        value
    }
}

/// What an argument says of the GPU cache.
struct GpuArgs {
    cache_mib: u32,
    /// This and the next give a file in USER mode the address for a queue pair.
    port: u8,
    gid_index: u16,
}

/// An argument that has passed its checks, with the defaults applied.
struct AttachArgs {
    /// Padded with NULs. `None` in GPU_ONLY mode.
    device_name: Option<[u8; NAME_SIZE]>,
    cache_mib: u32,
    gpu: Option<GpuArgs>,
    /// `None` unless in KERNEL mode.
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
        let flags = match GPU_ENABLED {
            true => uapi::RV_RDMA_MODE_UPSIZE_CPU | GPU_FLAGS,
            false => uapi::RV_RDMA_MODE_UPSIZE_CPU,
        };
        let (device_name, job) = match mode & !flags {
            uapi::RV_RDMA_MODE_KERNEL => (Some(device_name), Some(Self::parse_job(input)?)),
            uapi::RV_RDMA_MODE_USER if rv_params::user_mrs_enabled() => (Some(device_name), None),
            uapi::RV_RDMA_MODE_GPU_ONLY if GPU_ENABLED => (None, None),
            _ => return Err(EINVAL),
        };
        if device_name.is_some() && mode & GPU_FLAGS != 0 && input.port_num == 0 {
            return Err(EINVAL);
        }
        let has_gpu_cache = device_name.is_none() || mode & uapi::RV_RDMA_MODE_GPU != 0;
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
            gpu: has_gpu_cache.then(|| Self::parse_gpu(input)),
            ring_slots: job.as_ref().map_or(0, |_| input.cq_entries),
            job,
            most_pooled_pages: or_default(input.fr_page_list_len, default_pages),
        })
    }

    fn parse_gpu(input: &rv_attach_params_in) -> GpuArgs {
        let default = match u32::from(input.rdma_mode) & uapi::RV_RDMA_MODE_UPSIZE_GPU {
            0 => rv_params::gpu_cache_size.get(),
            _ => rv_params::gpu_rdma_cache_size.get(),
        };
        GpuArgs {
            cache_mib: or_default(input.gpu_cache_size, default),
            port: input.port_num,
            gid_index: input.loc_gid_index,
        }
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
        if args.gpu.is_some() && self.gpu_version.load(Relaxed) < GPU_CACHE_VERSION {
            return Err(EINVAL);
        }
        if self.claimed.xchg(true, Full) {
            return Err(EBUSY);
        }
        self.attach_claimed(&args, quota, argument)
            .inspect_err(|_| self.claimed.store(false, Release))
    }

    fn attach_claimed(&self, args: &AttachArgs, quota: UserQuota, argument: UserPtr) -> Result {
        let needs_cache = args.device_name.is_some();
        if (needs_cache && args.cache_mib == 0)
            || args.gpu.as_ref().is_some_and(|gpu| gpu.cache_mib == 0)
        {
            return Err(EINVAL);
        }
        let (attachment, output) = self.join(args, quota)?;
        // The node can detach the file by now, so a page fault here does not hold up its device.
        self.store(output, args, argument).inspect_err(|_| {
            // Here and now, so that a retry does not find this attempt's index still taken.
            attachment.release();
            self.node.forget(&attachment);
        })?;
        self.attachment.populate(attachment);
        Ok(())
    }

    /// Gives the process `output` in the form that it expects.
    fn store(&self, output: rv_attach_params_out, args: &AttachArgs, argument: UserPtr) -> Result {
        if let Some(gpu) = &args.gpu {
            let output = rv_attach_params_out_gpu {
                rv_index: output.rv_index,
                mr_cache_size: output.mr_cache_size,
                q_depth: output.q_depth,
                reconnect_timeout: output.reconnect_timeout,
                gpu_cache_size: gpu.cache_mib,
                resv: 0,
                max_fmr_size: output.max_fmr_size,
            };
            return uapi::write(argument, &output);
        }
        let size = match self.version.load(Relaxed) {
            FMR_SIZE_VERSION.. => size_of_val(&output),
            _ => offset_of!(rv_attach_params_out, max_fmr_size),
        };
        uapi::write_prefix(argument, &output, size)
    }

    fn join(
        &self,
        args: &AttachArgs,
        quota: UserQuota,
    ) -> Result<(Shared<Attachment>, rv_attach_params_out)> {
        let owner = Owner::current()?;
        let gpu = args
            .gpu
            .as_ref()
            .map(|gpu| Owner::current().map(|owner| (gpu, owner)));
        let gpu = gpu.transpose()?;
        let (adapter, id) = match &args.device_name {
            Some(name) => self
                .node
                .find(name)
                .map(|(adapter, id)| (Some(adapter), id))?,
            None => (None, self.node.id_without_device()),
        };
        let room = Reservation::new(GFP_KERNEL_ACCOUNT)?;
        let sharers = &NodeSharers {
            node: &self.node,
            device: id.device,
            job: None,
        };
        let reclaimer = Reclaimer { own: None, sharers };
        let join =
            |(adapter, job)| Adapter::join(adapter, job, quota.clone(), reclaimer, &self.ring);
        let member = adapter
            .as_ref()
            .zip(args.job.as_ref())
            .map(join)
            .transpose()?;

        let device = adapter.as_ref().map(|adapter| adapter.device());
        let job = member.as_ref().map(|member| &member.job);
        let most_pages = device.map_or(0, |device| device.limits().fast_reg_pages);
        let output = rv_attach_params_out {
            rv_index: member.as_ref().map_or(NO_INDEX, |member| member.index),
            mr_cache_size: args.cache_mib,
            q_depth: job.map_or(0, |job| job.q_depth()),
            reconnect_timeout: job.map_or(0, |job| job.endpoint.settings.reconnect_timeout),
            max_fmr_size: u64::from(most_pages) * PAGE_SIZE as u64,
        };
        let backend = |address| {
            let pool = job.map(|job| job.pool.clone());
            Some(Backend::new(device?, pool, args.most_pooled_pages, address))
        };
        let gpu_cache = |(gpu, owner): (&GpuArgs, _)| {
            let own = || Address::at(device?, gpu.port.into(), gpu.gid_index).ok();
            let address = job.map(|job| job.endpoint.address.clone());
            let backend =
                backend(address.or_else(|| own().filter(rv_job::is_in_callers_namespace)));
            let direct = self.node.direct.clone().ok_or(EINVAL)?;
            GpuCache::new(id.serial, gpu.cache_mib, owner, backend, quota, direct)
        };
        let host = Cache::new(id.serial, args.cache_mib, owner, backend(None))?;
        let cache = FileCache::new(host, gpu.map(gpu_cache).transpose()?);
        let attachment = Attachment::new(id, member, &self.ring, args.ring_slots, cache)?;
        let remembered = self.node.remember(&attachment, room);
        remembered.inspect_err(|_| attachment.release())?;
        Ok((attachment, output))
    }
}
