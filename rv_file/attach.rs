// SPDX-License-Identifier: GPL-2.0

//! ATTACH.

use super::{refusal::bad_address, size_of_argument, version, File};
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
    rv_error::{ExtError, ExtResult, Obstacle},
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
    str::BStr,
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

/// Refuses a member that is above its limit.
fn check_at_most(message: &'static str, value: impl Into<u32>, limit: u32) -> ExtResult {
    match value.into() {
        value if value > limit => Err(ExtError::invalid(message).above(value, limit)),
        _ => Ok(()),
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
    fn parse(input: &rv_attach_params_in) -> ExtResult<Self> {
        let name = CStr::from_bytes_until_nul(&input.dev_name)
            .ok()
            .filter(|name| !name.is_empty());
        let name = name.ok_or(ExtError::invalid("dev_name is empty, or has no NUL"))?;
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
            uapi::RV_RDMA_MODE_USER => return Err(rv_params::no_user_mrs()),
            _ => {
                let error = Obstacle::Unsupported.error(EINVAL, "the module has no such rdma_mode");
                return Err(error.value(mode));
            }
        };
        let needs_port = job.is_some() || (device_name.is_some() && mode & GPU_FLAGS != 0);
        if needs_port && input.port_num == 0 {
            return Err(ExtError::invalid("port_num is 0, and ports count from 1"));
        }
        let has_gpu_cache = device_name.is_none() || mode & uapi::RV_RDMA_MODE_GPU != 0;
        let timeout_ms = u64::from(input.reconnect_timeout) * 1000;
        if (1..=input.hb_interval.into()).contains(&timeout_ms) {
            let message = "hb_interval is not less than reconnect_timeout, in milliseconds";
            return Err(ExtError::invalid(message).above(input.hb_interval, timeout_ms - 1));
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

    fn parse_job(input: &rv_attach_params_in) -> ExtResult<JobParams> {
        check_at_most(
            "num_conn is too high",
            input.num_conn,
            uapi::RV_MAX_NUM_CONN,
        )?;
        check_at_most(
            "index_bits is too high",
            input.index_bits,
            uapi::RV_MAX_INDEX_BITS,
        )?;
        check_at_most(
            "cq_entries is too high",
            input.cq_entries,
            uapi::RV_MAX_CQ_ENTRIES,
        )?;
        let key = JobKey::new(&input.job_key, input.job_key_len).ok_or_else(|| {
            let error = ExtError::invalid("job_key_len is too high");
            error.above(input.job_key_len, uapi::RV_MAX_JOB_KEY_LEN)
        })?;
        Ok(JobParams {
            port: input.port_num,
            gid_index: input.loc_gid_index,
            loc_addr: input.loc_addr,
            key,
            gid: Gid(input.loc_gid),
            settings: Settings {
                num_conn: or_default(input.num_conn, rv_params::default_lanes()),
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
    pub(super) fn attach(&self, command: u32, argument: UserPtr) -> Result {
        let args = self.read_attach_args(argument, size_of_argument(command));
        let args = args.map_err(|error| self.refuse(command, fmt!("attach"), error))?;
        self.attach_as(&args, argument).map_err(|error| {
            let name = args.device_name.as_ref();
            match name.and_then(|name| CStr::from_bytes_until_nul(name).ok()) {
                Some(name) => {
                    // This escapes what is not printable.
                    let name = BStr::from_bytes(name.to_bytes());
                    self.refuse(command, fmt!("attach to {name}"), error)
                }
                None => self.refuse(command, fmt!("attach"), error),
            }
        })
    }

    fn read_attach_args(&self, argument: UserPtr, size: usize) -> ExtResult<AttachArgs> {
        if self.version.load(Relaxed) == 0 {
            return Err(Obstacle::State.error(EINVAL, "CAPABILITY has not been called"));
        }
        let args = AttachArgs::parse(&uapi::read_prefix(argument, size).map_err(bad_address)?)?;
        if args.gpu.is_some() && self.gpu_version.load(Relaxed) < GPU_CACHE_VERSION {
            let message = "a GPU cache needs CAPABILITY to have declared GPU ABI 1.3 or later";
            return Err(Obstacle::State.error(EINVAL, message));
        }
        Ok(args)
    }

    fn attach_as(&self, args: &AttachArgs, argument: UserPtr) -> ExtResult {
        if self.claimed.xchg(true, Full) {
            return Err(Obstacle::State.error(EBUSY, "the file is attached already, or watches"));
        }
        self.attach_claimed(args, argument)
            .inspect_err(|_| self.claimed.store(false, Release))
    }

    fn attach_claimed(&self, args: &AttachArgs, argument: UserPtr) -> ExtResult {
        let no_size = |message| Err(Obstacle::CacheSize.error(EINVAL, message).value(0));
        if args.device_name.is_some() && args.cache_mib == 0 {
            return no_size(
                "no cache size was given, and the module's mr_cache_size (or mr_cache_size_gpu) is",
            );
        }
        if args.gpu.as_ref().is_some_and(|gpu| gpu.cache_mib == 0) {
            return no_size("no GPU cache size was given, and the module's gpu_cache_size (or gpu_rdma_cache_size) is");
        }
        let quota = self.node.quotas.of_current_user();
        let (attachment, output) = self.join(args, quota)?;
        // The node can detach the file by now, so a page fault here does not hold up its device.
        self.store(output, args, argument).map_err(|errno| {
            // Here and now, so that a retry does not find this attempt's index still taken.
            attachment.release();
            self.node.forget(&attachment);
            bad_address(errno)
        })?;
        self.entry.file.activity.lock().attached_as = Some(attachment.id.serial);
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
    ) -> ExtResult<(Shared<Attachment>, rv_attach_params_out)> {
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
            accountable_uid: None,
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
        let account = self
            .node
            .pinned
            .open(job.map(|job| job.endpoint.record.pinned.clone()))?;
        let host = Cache::new(id.serial, args.cache_mib, owner, backend(None), account)?;
        let cache = FileCache::new(host, gpu.map(gpu_cache).transpose()?);
        let attachment = Attachment::new(id, member, &self.ring, args.ring_slots, cache)?;
        let remembered = self.node.remember(&attachment, room);
        remembered.inspect_err(|_| attachment.release())?;
        Ok((attachment, output))
    }
}
