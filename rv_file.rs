// SPDX-License-Identifier: GPL-2.0

//! `/dev/rv`: the only code that knows the layouts of the ABI. `docs/abi.md` describes each command.

mod attach;
mod connection;
mod gpu;
mod history;
mod memory;
mod post;
mod refusal;
mod ring;
mod series;
mod stats;
mod status;

use crate::{
    abstractions::{
        actor::Actor,
        misc_device::{Operations, Readiness},
        rv::uapi::{self, rv_capability_params},
        shared::Shared,
    },
    rv_attachment::Attachment,
    rv_error::ExtResult,
    rv_history::Watch,
    rv_log::limited,
    rv_node::Node,
    rv_open_files::OpenFileEntry,
    rv_params::{self, GPU_ENABLED},
    rv_quota::{Charge, Resource},
    rv_ring::Ring,
};
use kernel::{
    fs,
    mm::virt::VmaNew,
    prelude::*,
    sync::{
        atomic::{Atomic, AtomicFlag, Relaxed},
        poll::PollTable,
        SetOnce,
    },
};

/// An ABI version, as a number that can be compared.
const fn version(major: u16, minor: u16) -> u32 {
    ((major as u32) << u16::BITS) | minor as u32
}

/// The last version without CAPABILITY.
const QUERY_VERSION: u32 = version(1, 2);
/// The last GPU version without it.
const QUERY_GPU_VERSION: u32 = version(1, 1);

/// One `open` of the device.
pub(crate) struct File {
    attachment: SetOnce<Shared<Attachment>>,
    watch: SetOnce<Watch>,
    /// Set while the file is attaching or subscribing, and for good once it has.
    claimed: AtomicFlag,
    /// What the process has declared, or 0.
    version: Atomic<u32>,
    /// The same for the GPU version.
    gpu_version: Atomic<u32>,
    ring: Actor<Ring>,
    node: Node,
    entry: OpenFileEntry,
    _charge: Charge,
}

impl File {
    /// The state check.
    #[inline]
    fn attached(&self) -> Result<&Attachment> {
        let attachment = self.attachment.as_ref().ok_or(EINVAL)?;
        if attachment.is_detached() {
            return Err(ENXIO);
        }
        Ok(attachment)
    }

    /// The state check and the owner check.
    #[inline]
    fn owned(&self) -> Result<&Attachment> {
        let attachment = self.attached()?;
        attachment
            .cache
            .is_owner()
            .then_some(attachment)
            .ok_or(EINVAL)
    }

    fn capability(&self, argument: UserPtr) -> Result {
        let params: rv_capability_params = uapi::read(argument)?;
        let declared = version(params.major_rev, params.minor_rev);
        let has_gpu = GPU_ENABLED && params.capability & uapi::RV_CAP_GPU_MASK as u64 != 0;
        let gpu = has_gpu.then(|| version(params.gpu_major_rev, params.gpu_minor_rev));
        if declared <= QUERY_VERSION || gpu.is_some_and(|gpu| gpu <= QUERY_GPU_VERSION) {
            return Err(EINVAL);
        }
        self.introduce(declared, gpu, params, argument)
    }

    fn query(&self, argument: UserPtr) -> Result {
        let gpu = Some(QUERY_GPU_VERSION);
        self.introduce(QUERY_VERSION, gpu, Default::default(), argument)
    }

    /// Tells the process what the module is, and records what the process is.
    fn introduce(
        &self,
        declared: u32,
        declared_gpu: Option<u32>,
        mut params: rv_capability_params,
        argument: UserPtr,
    ) -> Result {
        let mut capability = u64::from(uapi::RV_CAP_EVICT)
            | uapi::RV_CAP_POST_BATCH
            | uapi::RV_CAP_POLL
            | uapi::RV_CAP_STATUS
            | uapi::RV_CAP_REFUSAL
            | uapi::RV_CAP_HISTORY
            | uapi::RV_CAP_CONN_RELEASE;
        if rv_params::user_mrs_enabled() {
            capability |= u64::from(uapi::RV_CAP_USER_MR);
        }
        if GPU_ENABLED {
            // Never NVIDIA's bit: the CUDA build of PSM3 passes no dma-buf.
            capability |= uapi::RV_CAP_GPU_DIRECT as u64 | uapi::RV_CAP_INTEL_GPU;
            params.gpu_major_rev = uapi::RV_GPU_ABI_VER_MAJOR as u16;
            params.gpu_minor_rev = uapi::RV_GPU_ABI_VER_MINOR as u16;
        }
        let params = rv_capability_params {
            major_rev: uapi::RV_ABI_VER_MAJOR as u16,
            minor_rev: uapi::RV_ABI_VER_MINOR as u16,
            capability,
            ..params
        };
        uapi::write(argument, &params)?;
        self.version.store(declared, Relaxed);
        if let Some(gpu) = declared_gpu {
            self.gpu_version.store(gpu, Relaxed);
        }
        Ok(())
    }

    /// The commands that are not on the path of every message.
    #[inline(never)]
    fn control(&self, command: u32, argument: UserPtr) -> Result<isize> {
        let explain = |act: &str, result: ExtResult| {
            result.map_err(|error| self.refuse(command, fmt!("{act}"), error))
        };
        match command {
            uapi::CAPABILITY => self.capability(argument),
            uapi::QUERY_R2 => self.query(argument),
            uapi::ATTACH | uapi::ATTACH_R5 => self.attach(command, argument),
            uapi::EVICT => self.evict(argument),
            uapi::GET_CACHE_STATS => self.cache_stats(argument),
            uapi::GPU_PIN_MMAP => self.gpu_pin_mmap(argument),
            uapi::GPU_GET_CACHE_STATS => self.gpu_cache_stats(argument),
            uapi::GET_EVENT_STATS => self.event_stats(argument),
            uapi::CONN_CREATE => explain("create a connection", self.conn_create(argument)),
            uapi::CONN_CONNECT => explain("connect", self.conn_connect(argument)),
            uapi::CONN_CONNECTED => return self.conn_connected(argument).map(isize::from),
            uapi::CONN_GET_CONN_COUNT => self.conn_count(argument),
            uapi::CONN_GET_STATS => self.conn_stats(argument),
            uapi::CONN_RELEASE => self.conn_release(argument),
            uapi::STATUS => return self.status(argument),
            uapi::GET_REFUSAL => self.get_refusal(argument),
            uapi::HISTORY => return self.history(argument),
            uapi::WATCH => return self.watch(argument),
            // Not `ENOTTY`: clients know this answer from the reference.
            _ => Err(EINVAL),
        }
        .map(|()| 0)
    }
}

/// Tells the variants of a command apart.
#[inline]
fn size_of_argument(command: u32) -> usize {
    kernel::ioctl::_IOC_SIZE(command)
}

impl Operations for File {
    type Context = Node;

    fn open(node: &Node) -> Result<Pin<KBox<Self>>> {
        let quota = node.quotas.of_current_user();
        let charge = quota.charge(Resource::Files, 1).map_err(|error| {
            limited!(pr_warn!("user {}: cannot open: {error}\n", quota.uid()));
            error.errno
        })?;
        let file = Self {
            _charge: charge,
            entry: node.open_files.add()?,
            watch: SetOnce::new(),
            attachment: SetOnce::new(),
            claimed: AtomicFlag::new(false),
            version: Atomic::new(0),
            gpu_version: Atomic::new(0),
            ring: Ring::new()?,
            node: node.clone(),
        };
        Ok(KBox::pin(file, GFP_KERNEL_ACCOUNT)?)
    }

    #[inline]
    fn ioctl(&self, command: u32, argument: UserPtr) -> Result<isize> {
        match command {
            uapi::REG_MEM | uapi::REG_MEM_R4 | uapi::REG_MEM_R1 => {
                self.reg_mem(command, argument)?;
            }
            uapi::DEREG_MEM => self.dereg_mem(argument)?,
            uapi::POST_RDMA_WR_IMMED => self.post(argument)?,
            uapi::POST_BATCH => return self.post_batch(argument),
            _ => return self.control(command, argument),
        }
        Ok(0)
    }

    fn mmap(&self, vma: &VmaNew) -> Result {
        let attachment = self.attached().map_err(|_| EINVAL)?;
        self.ring.map(attachment.ring_slots, ring::write_slot, vma)
    }

    fn poll(&self, file: &fs::File, table: PollTable<'_>) -> Readiness {
        let mut state = self.ring.poll(file, table);
        state.readable |= self.watch.as_ref().is_some_and(Watch::is_readable);
        state
    }
}

impl Drop for File {
    fn drop(&mut self) {
        Ring::close(&self.ring);
        if let Some(attachment) = self.attachment.as_ref() {
            if let Ok(gpu) = attachment.cache.gpu() {
                gpu.unmap_all();
            }
            attachment.detach();
            self.node.forget(attachment);
        }
    }
}
