// SPDX-License-Identifier: GPL-2.0

//! The state of the whole node, as the header's records. [`snapshot`](crate::snapshot) has Rust types.
//!
//! ```no_run
//! let node = rv::status::Node::read(&rv::raw::File::open()?)?;
//! for job in node.devices.iter().flat_map(|device| &device.jobs) {
//!     println!("job {} has {} ranks", job.record.id, job.ranks.len());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use crate::{Errno, Result, error::Doing, raw, sys::*};
use std::ffi::c_char;

/// Room for a few jobs, so that most readings take one call.
const FIRST_GUESS: usize = 64 << 10;

/// What the caller may see: its user's jobs, or with `CAP_NET_ADMIN` all.
///
/// The module stops nothing to take it, so its parts are from slightly different moments.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Node {
    pub record: rv_status_node,
    pub devices: Vec<Device>,
}

/// A whole answer of STATUS, HISTORY or WATCH.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Series {
    pub node: Node,
    pub gpu_caches: Vec<rv_status_gpu_cache>,
    pub files: Vec<rv_status_file>,
    pub faults: Vec<rv_status_faults>,
    /// Of the jobs in `node`, of those that have ended, or one for each of `notices`.
    pub summaries: Vec<rv_status_summary>,
    pub notices: Vec<rv_status_notice>,
}

/// An RDMA device that the module can use, even if it is idle.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Device {
    pub record: rv_status_device,
    pub jobs: Vec<Job>,
    /// Files in USER mode, which have a cache and no job.
    pub caches: Vec<rv_status_rank>,
}

/// One job on one local address.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Job {
    pub record: rv_status_job,
    pub ranks: Vec<rv_status_rank>,
    pub connections: Vec<Connection>,
}

/// A job's connection to one peer.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Connection {
    pub record: rv_status_conn,
    pub lanes: Vec<rv_status_lane>,
}

/// STATUS, HISTORY or WATCH.
type Call = fn(&raw::File, &mut [u8]) -> raw::Result<usize>;

impl Series {
    /// STATUS, which needs `RV_CAP_STATUS`. The file need not be attached.
    pub fn read(file: &raw::File) -> Result<Self> {
        Self::fetch(file, raw::File::status).doing("read the node's status")
    }

    /// HISTORY, which needs `RV_CAP_HISTORY`.
    pub fn read_history(file: &raw::File) -> Result<Self> {
        Self::fetch(file, raw::File::history).doing("read the history")
    }

    /// WATCH, which needs `RV_CAP_HISTORY`. It does not wait.
    pub fn read_notices(file: &raw::File) -> Result<Self> {
        Self::fetch(file, raw::File::watch).doing("watch the jobs")
    }

    fn fetch(file: &raw::File, call: Call) -> raw::Result<Self> {
        let mut buffer = vec![0; FIRST_GUESS];
        loop {
            let len = call(file, &mut buffer)?;
            match buffer.get(..len) {
                Some(series) => return Self::parse(series).ok_or(Errno::EPROTO),
                // The node may grow again before the next call.
                None => buffer = vec![0; len + len / 4],
            }
        }
    }

    /// Decodes a series of records. Gives `None` if it is malformed or of another version.
    pub fn parse(mut series: &[u8]) -> Option<Self> {
        let (kind, first) = take_record(&mut series)?;
        let record: rv_status_node = decode(first)?;
        if kind != RV_STATUS_NODE || record.version != RV_STATUS_VERSION {
            return None;
        }
        let mut whole = Self::default();
        whole.node.record = record;
        while !series.is_empty() {
            match take_record(&mut series)? {
                (RV_STATUS_GPU_CACHE, bytes) => whole.gpu_caches.push(decode(bytes)?),
                (RV_STATUS_FILE, bytes) => whole.files.push(decode(bytes)?),
                (RV_STATUS_FAULTS, bytes) => whole.faults.push(decode(bytes)?),
                (RV_STATUS_SUMMARY, bytes) => whole.summaries.push(decode(bytes)?),
                (RV_STATUS_NOTICE, bytes) => whole.notices.push(decode(bytes)?),
                (kind, bytes) => whole.node.add(kind, bytes)?,
            }
        }
        (whole.notices.is_empty() || whole.notices.len() == whole.summaries.len()).then_some(whole)
    }
}

impl Node {
    /// [`Series::read`], with only the devices.
    pub fn read(file: &raw::File) -> Result<Self> {
        Series::read(file).map(|series| series.node)
    }

    /// [`Series::parse`], with only the devices.
    pub fn parse(series: &[u8]) -> Option<Self> {
        Series::parse(series).map(|series| series.node)
    }

    fn add(&mut self, kind: u32, bytes: &[u8]) -> Option<()> {
        match kind {
            RV_STATUS_DEVICE => self.devices.push(Device {
                record: decode(bytes)?,
                ..Default::default()
            }),
            RV_STATUS_CACHE => self.devices.last_mut()?.caches.push(decode(bytes)?),
            RV_STATUS_JOB => self.devices.last_mut()?.jobs.push(Job {
                record: decode(bytes)?,
                ..Default::default()
            }),
            RV_STATUS_RANK => self.last_job()?.ranks.push(decode(bytes)?),
            RV_STATUS_CONN => self.last_job()?.connections.push(Connection {
                record: decode(bytes)?,
                lanes: Vec::new(),
            }),
            RV_STATUS_LANE => {
                let connection = self.last_job()?.connections.last_mut()?;
                connection.lanes.push(decode(bytes)?);
            }
            _ => {}
        }
        Some(())
    }

    fn last_job(&mut self) -> Option<&mut Job> {
        self.devices.last_mut()?.jobs.last_mut()
    }
}

/// The bytes of a name in a record, up to its NUL. A user may have chosen any.
pub fn name_bytes(name: &[c_char]) -> Vec<u8> {
    let bytes = name.iter().map(|byte| byte.to_ne_bytes()[0]);
    bytes.take_while(|&byte| byte != 0).collect()
}

/// A structure that holds only integers.
trait Record: Copy {
    /// Its size in the first release. Members that an older module lacks read as 0.
    const MIN_SIZE: usize;
}

impl Record for rv_status_record {
    const MIN_SIZE: usize = 8;
}
impl Record for rv_status_node {
    const MIN_SIZE: usize = 40;
}
impl Record for rv_status_device {
    const MIN_SIZE: usize = 72;
}
impl Record for rv_status_job {
    const MIN_SIZE: usize = 56;
}
impl Record for rv_status_rank {
    const MIN_SIZE: usize = 216;
}
impl Record for rv_status_gpu_cache {
    const MIN_SIZE: usize = 472;
}
impl Record for rv_status_conn {
    const MIN_SIZE: usize = 40;
}
impl Record for rv_status_lane {
    const MIN_SIZE: usize = 432;
}
impl Record for rv_status_file {
    const MIN_SIZE: usize = 232;
}
impl Record for rv_status_faults {
    const MIN_SIZE: usize = 64;
}
impl Record for rv_status_summary {
    const MIN_SIZE: usize = 1056;
}
impl Record for rv_status_notice {
    const MIN_SIZE: usize = 224;
}

fn decode<T: Record>(bytes: &[u8]) -> Option<T> {
    bytes.get(..T::MIN_SIZE)?;
    let mut whole = vec![0; size_of::<T>()];
    whole
        .iter_mut()
        .zip(bytes)
        .for_each(|(to, from)| *to = *from);
    // SAFETY: There are enough bytes, and any are valid for the types above.
    Some(unsafe { whole.as_ptr().cast::<T>().read_unaligned() })
}

/// Gives the type and the bytes of the first record.
fn take_record<'a>(series: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let header: rv_status_record = decode(series)?;
    let (record, rest) = series.split_at_checked(header.size as usize)?;
    *series = rest;
    (record.len() >= size_of_val(&header)).then_some((header.type_, record))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A record whose first member after the header is `first`.
    fn record(kind: u32, size: usize, first: u32) -> Vec<u8> {
        let mut bytes = [kind, size as u32, first].map(u32::to_ne_bytes).concat();
        bytes.resize(size.max(8), 0);
        bytes
    }

    fn node(version: u32) -> Vec<u8> {
        record(RV_STATUS_NODE, size_of::<rv_status_node>(), version)
    }

    #[test]
    fn a_later_module_may_add_members_and_types() {
        let series = [
            node(RV_STATUS_VERSION),
            record(RV_STATUS_DEVICE, size_of::<rv_status_device>() + 16, 0),
            record(99, 24, 0),
            record(RV_STATUS_JOB, size_of::<rv_status_job>() + 8, 7),
            record(RV_STATUS_RANK, size_of::<rv_status_rank>(), 8),
        ];
        let node = Node::parse(&series.concat()).unwrap();
        let job = &node.devices[0].jobs[0];
        assert_eq!((job.record.id, job.ranks[0].id), (7, 8));
    }

    #[test]
    fn a_gpu_cache_needs_no_device() {
        let cache = record(RV_STATUS_GPU_CACHE, size_of::<rv_status_gpu_cache>(), 9);
        let series = Series::parse(&[node(RV_STATUS_VERSION), cache].concat()).unwrap();
        assert_eq!((series.node.devices.len(), series.gpu_caches[0].id), (0, 9));
    }

    #[test]
    fn a_summary_between_a_job_and_its_ranks_does_not_part_them() {
        let series = [
            record(RV_STATUS_NODE, 40, RV_STATUS_VERSION),
            record(RV_STATUS_DEVICE, size_of::<rv_status_device>(), 0),
            record(RV_STATUS_JOB, size_of::<rv_status_job>(), 7),
            record(RV_STATUS_SUMMARY, size_of::<rv_status_summary>(), 7),
            record(RV_STATUS_RANK, size_of::<rv_status_rank>(), 8),
            record(RV_STATUS_FILE, size_of::<rv_status_file>(), 8),
            record(RV_STATUS_FAULTS, size_of::<rv_status_faults>(), 0),
        ];
        let series = Series::parse(&series.concat()).unwrap();
        assert_eq!(series.node.devices[0].jobs[0].ranks[0].id, 8);
        assert_eq!((series.summaries[0].id, series.files[0].id), (7, 8));
        assert_eq!(series.faults.len(), 1);
    }

    #[test]
    fn a_notice_needs_its_summary() {
        let notice = record(RV_STATUS_NOTICE, size_of::<rv_status_notice>(), 5);
        let summary = record(RV_STATUS_SUMMARY, size_of::<rv_status_summary>(), 7);
        let series = [node(RV_STATUS_VERSION), notice, summary];
        let whole = Series::parse(&series.concat()).unwrap();
        assert_eq!((whole.notices[0].time_ns, whole.summaries[0].id), (5, 7));
        assert!(Series::parse(&series[..2].concat()).is_none());
    }

    impl Record for [u8; 4] {
        const MIN_SIZE: usize = 2;
    }

    #[test]
    fn members_that_an_older_module_lacks_are_zero() {
        assert_eq!(decode(&[1, 2]), Some([1, 2, 0, 0]));
        assert_eq!(decode::<[u8; 4]>(&[1]), None);
    }

    #[test]
    fn a_malformed_series_is_refused() {
        let device = record(RV_STATUS_DEVICE, size_of::<rv_status_device>(), 0);
        let orphan = record(RV_STATUS_LANE, size_of::<rv_status_lane>(), 0);
        let (short, endless) = (record(RV_STATUS_DEVICE, 16, 0), record(99, 0, 0));
        for tail in [&device[..40], &orphan, &short, &endless] {
            assert!(Node::parse(&[&node(RV_STATUS_VERSION), tail].concat()).is_none());
        }
        assert!(Node::parse(&node(RV_STATUS_VERSION + 1)).is_none());
        assert!(Node::parse(&device).is_none());
    }
}
