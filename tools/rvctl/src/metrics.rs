// SPDX-License-Identifier: GPL-2.0

//! `rvctl metrics`: Prometheus's text format.

use crate::{
    cli,
    model::{GpuCache, Health, Node, Peer, Rank},
    module::Module,
    print,
};
use anyhow::{Context, Result};
use std::{
    fmt::Write as _,
    fs::{self, File},
    io::{self, Write as _},
    path::Path,
};

/// A name, its help, and how to read it from a `T`. A name that ends in `_total` is a counter's.
type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

#[rustfmt::skip]
const NODE: &[Family<Node>] = &[
    ("rv_lane_recoveries_total", "Lanes that were connected again after a fault.", |n| n.recoveries),
    ("rv_lane_failures_total", "Lanes that failed for good.", |n| n.failures),
];

#[rustfmt::skip]
const PEER: &[Family<Peer>] = &[
    ("rv_peer_recoveries_total", "Recoveries of the lanes to the peer.", Peer::recoveries),
    ("rv_peer_sent_bytes_total", "Bytes posted to the peer.", |p| p.traffic().sent_bytes),
    ("rv_peer_sent_writes_total", "Writes posted to the peer.", |p| p.traffic().sent_writes),
    ("rv_peer_failed_writes_total", "Writes to the peer that failed.", |p| p.traffic().failed_writes),
    ("rv_peer_received_bytes_total", "Bytes from the peer.", |p| p.traffic().received_bytes),
    ("rv_peer_received_writes_total", "Writes from the peer.", |p| p.traffic().received_writes),
];

#[rustfmt::skip]
const RANK: &[Family<Rank>] = &[
    ("rv_rank_sent_bytes_total", "Bytes that the rank has sent.", |r| r.traffic.sent_bytes),
    ("rv_rank_received_bytes_total", "Bytes that it has received.", |r| r.traffic.received_bytes),
    ("rv_rank_held_events", "Events that wait for room in its ring.", |r| r.held_events.into()),
    ("rv_rank_lost_events_total", "Events dropped since it did not read them.", |r| r.lost_events),
    ("rv_cache_bytes", "Memory that the rank's cache pins.", |r| r.cache.bytes),
    ("rv_cache_limit_bytes", "The most that it may pin.", |r| r.cache.limit_bytes),
    ("rv_cache_hits_total", "Registrations found in the cache.", |r| r.cache.hits),
    ("rv_cache_misses_total", "Registrations added to it.", |r| r.cache.misses),
    ("rv_cache_evictions_total", "Entries evicted.", |r| r.cache.evictions),
    ("rv_cache_invalidations_total", "Idle entries whose pages went.", |r| r.cache.invalidations),
    ("rv_cache_refusals_total", "Registrations that failed or found no room.", |r| r.cache.refusals),
];

#[rustfmt::skip]
const GPU: &[Family<GpuCache>] = &[
    ("rv_gpu_sent_bytes_total", "Bytes posted from GPU memory.", |g| g.sent_bytes),
    ("rv_gpu_cache_bytes", "GPU memory in the process's cache.", |g| g.cache.bytes),
    ("rv_gpu_cache_limit_bytes", "The most that it may hold.", |g| g.cache.limit_bytes),
    ("rv_gpu_cache_hits_total", "MRs and mappings found in the cache.", |g| g.cache.hits),
    ("rv_gpu_cache_misses_total", "MRs and mappings added to it.", |g| g.cache.misses),
    ("rv_gpu_cache_evictions_total", "Entries evicted.", |g| g.cache.evictions),
    ("rv_gpu_cache_invalidations_total", "Idle entries whose allocation went.", |g| g.cache.invalidations),
    ("rv_gpu_cache_refusals_total", "Requests that failed or found no room.", |g| g.cache.refusals),
];

/// Without a module it still writes `rv_up 0`, so that old values do not linger in the file.
pub fn run(options: &cli::Metrics) -> Result<()> {
    let node = Module::open().map_err(Into::into);
    let node = node.and_then(|module| module.snapshot());
    let page = render(node.as_ref().ok());
    match &options.output {
        Some(path) => {
            replace(path, &page).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => print(&page)?,
    }
    node.map(drop)
}

fn replace(path: &Path, page: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // The collector reads only names that end in .prom.
    let draft = path.with_extension(format!("{:08x}.tmp", fastrand::u32(..)));
    let written = File::create_new(&draft)?.write_all(page.as_bytes());
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn render(node: Option<&Node>) -> String {
    let mut page = Page::default();
    let up = [(String::new(), node.is_some().into())];
    page.family("rv_up", "Whether the module answered.", up);
    if let Some(node) = node {
        page.families(NODE, &[(String::new(), node)]);
        page.jobs(node);
        page.peers(node);
        page.ranks(node);
        page.gpu_caches(node);
    }
    page.0
}

/// Formats `name = value` pairs. The values are printable, so they hold no line break.
macro_rules! labels {
    ($($name:ident = $value:expr),+) => {
        [$(format!(
            concat!(stringify!($name), "=\"{}\""),
            $value.to_string().replace('\\', r"\\").replace('"', "\\\"")
        )),+].join(",")
    };
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn jobs(&mut self, node: &Node) {
        let devices = node.devices.iter();
        let jobs = devices.map(|device| (labels!(device = device.name), device.jobs.len() as u64));
        self.family("rv_device_jobs", "Jobs on the device.", jobs);

        // Prometheus itself sets the label `job`.
        let ranks = node.jobs().map(|(device, job)| {
            let labels = labels!(
                device = device.name,
                rv_job = job.id,
                user = job.user,
                address = job.address
            );
            (labels, job.ranks.len() as u64)
        });
        self.family("rv_job_ranks", "Ranks of the job on this node.", ranks);
    }

    fn peers(&mut self, node: &Node) {
        let peers = node.peers().map(|(device, job, peer)| {
            let labels = labels!(
                device = device.name,
                rv_job = job.id,
                peer = peer.address,
                id = peer.id
            );
            (labels, peer)
        });
        let peers: Vec<_> = peers.collect();
        let lanes = peers.iter().flat_map(|(labels, peer)| {
            Health::ALL.map(|health| {
                let labels = format!("{labels},{}", labels!(health = health.name()));
                (labels, peer.lanes_that_are(health) as u64)
            })
        });
        self.family("rv_peer_lanes", "Lanes to the peer, by health.", lanes);
        self.families(PEER, &peers);
    }

    fn ranks(&mut self, node: &Node) {
        let ranks = node.ranks().map(|(device, job, rank)| {
            let labels = labels!(
                device = device.name,
                rv_job = or_empty(job.map(|job| job.id)),
                pid = or_empty(rank.pid),
                command = rank.command,
                id = rank.id
            );
            (labels, rank)
        });
        self.families(RANK, &ranks.collect::<Vec<_>>());
    }

    fn gpu_caches(&mut self, node: &Node) {
        let caches = node.gpu_caches.iter().map(|gpu| {
            let labels = labels!(pid = or_empty(gpu.pid), command = gpu.command, id = gpu.id);
            (labels, gpu)
        });
        self.families(GPU, &caches.collect::<Vec<_>>());
    }

    fn families<T>(&mut self, families: &[Family<T>], subjects: &[(String, &T)]) {
        for (name, help, read) in families {
            let samples = subjects
                .iter()
                .map(|(labels, it)| (labels.clone(), read(it)));
            self.family(name, help, samples);
        }
    }

    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) {
        let counts = name.ends_with("_total");
        let kind = if counts { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in samples {
            let _ = match labels.as_str() {
                "" => writeln!(self.0, "{name} {value}"),
                _ => writeln!(self.0, "{name}{{{labels}}} {value}"),
            };
        }
    }
}
