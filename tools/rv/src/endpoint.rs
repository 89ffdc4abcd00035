// SPDX-License-Identifier: GPL-2.0

//! One process's attachment to a job.

use crate::{
    Capability, Config, Errno, Error, Module, Port, Result, Version, error::Doing, raw, sys::*,
    write::InFlight,
};
use slab::Slab;
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// An open `/dev/rv` that has joined a job, with its registration cache and its event ring.
///
/// Clones are the same endpoint, and threads may use it at once. It closes, which waits for its
/// writes in flight, when the last clone, connection and registration have been dropped. A forked
/// child must open its own.
///
/// Its descriptor can join an event loop: it is readable while there is an event to read.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

struct Shared {
    // Both the ring and the file hold the kernel's file open. They are dropped first, so that the
    // writes have ended before `in_flight` frees their sources.
    ring: raw::Ring,
    file: raw::File,
    /// Its lock also makes the holder the ring's one reader.
    in_flight: Mutex<Slab<InFlight>>,
    port: Port,
    index_bits: u8,
    capabilities: u64,
    rank: u32,
    max_registration: u64,
    has_gpu_cache: bool,
}

/// The rank, and the largest registration or 0.
type Attached = Result<(u32, u64)>;

const ATTACH: &str = "attach to the device";

fn attach_refused(module: &Module, command: u32, errno: Errno) -> Error {
    Error::new(ATTACH, errno).explained(&module.file, module.capabilities, command)
}

fn attach_without_gpu_cache(module: &Module, params: rv_attach_params_in) -> Attached {
    let is_at_least = |minor| module.version() >= Version { major: 1, minor };
    let (command, out) = if is_at_least(6) {
        (RV_IOCTL_ATTACH, module.file.attach(params))
    } else {
        (RV_IOCTL_ATTACH_R5, module.file.attach_r5(params))
    };
    let out = out.map_err(|errno| attach_refused(module, command, errno))?;
    let max_registration = if is_at_least(4) { out.max_fmr_size } else { 0 };
    Ok((out.rv_index, max_registration))
}

fn attach_with_gpu_cache(module: &Module, params: rv_attach_params_in) -> Attached {
    if !module.has(Capability::GpuMemory) {
        return Err(Error::new(ATTACH, Errno::EOPNOTSUPP));
    }
    module.file.negotiate_gpu().doing(ATTACH)?;
    let out = module.file.attach_gpu(params);
    let out = out.map_err(|errno| attach_refused(module, RV_IOCTL_ATTACH, errno))?;
    Ok((out.rv_index, out.max_fmr_size))
}

impl Endpoint {
    /// Joins the job that `config` names on this port, or starts it.
    pub fn open(port: &Port, config: &Config) -> Result<Self> {
        Self::attach(port, config, None)
    }

    /// The same, with a second cache for [`GpuMemory`](crate::GpuMemory). `gpu_cache_mib` is its
    /// limit, or 0 for the module's default.
    ///
    /// Fails with `EOPNOTSUPP` if the module lacks [`Capability::GpuMemory`].
    pub fn open_with_gpu(port: &Port, config: &Config, gpu_cache_mib: u32) -> Result<Self> {
        Self::attach(port, config, Some(gpu_cache_mib))
    }

    fn attach(port: &Port, config: &Config, gpu_cache_mib: Option<u32>) -> Result<Self> {
        let mut params = raw::attach_params(port, config).doing("use these settings")?;
        params.gpu_cache_size = gpu_cache_mib.unwrap_or(0);
        let module = Module::open()?;
        let (rank, max_registration) = match gpu_cache_mib {
            Some(_) => attach_with_gpu_cache(&module, params),
            None => attach_without_gpu_cache(&module, params),
        }?;
        let file = module.file;
        Ok(Self(Arc::new(Shared {
            ring: raw::Ring::map(&file, config.ring_slots).doing("map the event ring")?,
            file,
            in_flight: Mutex::default(),
            port: port.clone(),
            index_bits: config.index_bits,
            capabilities: module.capabilities,
            rank,
            max_registration,
            has_gpu_cache: gpu_cache_mib.is_some(),
        })))
    }

    /// The number that tells this endpoint from the job's others on its port.
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// The port that it was opened on.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The most bytes that one registration may cover, in whole pages, if the module says.
    pub fn max_registration(&self) -> Option<u64> {
        Some(self.0.max_registration).filter(|&size| size != 0)
    }

    /// The largest [tag](crate::Write::tag).
    pub fn max_tag(&self) -> u32 {
        u32::MAX >> self.0.index_bits
    }

    /// Whether the module can do this.
    pub fn has(&self, capability: Capability) -> bool {
        self.supports(capability.into())
    }

    /// Whether the module has all of these `RV_CAP_*` bits of [`sys`](crate::sys).
    pub fn supports(&self, capabilities: u64) -> bool {
        self.0.capabilities & capabilities == capabilities
    }

    /// [`Endpoint::cache_counters`], as the header's structure.
    pub fn cache_stats(&self) -> Result<rv_cache_stats_params_out> {
        self.file().cache_stats().doing("read cache counters")
    }

    /// [`Endpoint::event_counters`], as the header's structure.
    pub fn event_stats(&self) -> Result<rv_event_stats_params_out> {
        self.file().event_stats().doing("read event counters")
    }

    pub(crate) fn file(&self) -> &raw::File {
        &self.0.file
    }

    /// The error of a `command` that the module can give its reason for.
    pub(crate) fn refused(&self, action: &'static str, command: u32, errno: Errno) -> Error {
        Error::new(action, errno).explained(self.file(), self.0.capabilities, command)
    }

    pub(crate) fn has_gpu_cache(&self) -> bool {
        self.0.has_gpu_cache
    }

    pub(crate) fn ring(&self) -> &raw::Ring {
        &self.0.ring
    }

    pub(crate) fn index_bits(&self) -> u8 {
        self.0.index_bits
    }

    pub(crate) fn in_flight(&self) -> MutexGuard<'_, Slab<InFlight>> {
        // No panic can leave the table half changed.
        let table = self.0.in_flight.lock();
        table.unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}
